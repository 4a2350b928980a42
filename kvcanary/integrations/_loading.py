"""Import an engine and try it out, or say clearly why it cannot be driven."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from kvcanary.engine import Cancel, Engine, EngineCrash, Request, Sizing, Step, Submit, Workload, run_workload
from kvcanary.violations import CanaryViolation

_RECIPE = "docs/vllm-sglang.md has the recipe for an install without a GPU"
# What Python raises when a module, name or signature has changed.
_MISMATCHES = (ImportError, AttributeError, TypeError)

# A chunked prompt, a cache hit, a cancel and an eviction: every call that an adapter makes in a roomy pool.
_TRIAL = Workload(
    Sizing(page_size=2, num_pages=8, chunk_size=4),
    (
        Submit(Request(0, (1, 2, 3, 4, 5), max_new_tokens=3)),
        Step(6),
        Submit(Request(1, (1, 2, 3, 4, 5), max_new_tokens=8)),
        Step(2),
        Cancel(1),
    ),
)


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:  # a checkout on sys.path
        return "(unknown version)"


@contextmanager
def refusing_mismatches(package: str, tested: str) -> Iterator[None]:
    """Raise ImportError if the engine or something it needs is missing, and ValueError if its internals differ."""
    if find_spec(package) is None:
        raise ModuleNotFoundError(f"kv-canary: {package} is not installed (tested: {tested}); {_RECIPE}", name=package)
    try:
        yield
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name and error.name.partition(".")[0] != package:
            message = f"kv-canary: {package} needs the module {error.name}, which is not installed; {_RECIPE}"
            raise ModuleNotFoundError(message, name=error.name) from error
        raise ValueError(
            f"kv-canary: the internals of {package} {_version(package)} are not the ones that this integration "
            f"drives (tested: {tested}): {error!r}"
        ) from error


def try_out(factory: Callable[[Sizing], Engine]) -> None:
    """Raise what a changed interface raises. Anything else is a finding, which the caller's workloads will report."""
    factory(_TRIAL.sizing)  # no request is involved yet, so any failure is one of set-up, whatever its type
    try:
        with suppress(CanaryViolation):
            run_workload(factory, _TRIAL)
    except EngineCrash as crash:
        if isinstance(crash.__cause__, _MISMATCHES):
            raise crash.__cause__ from None
