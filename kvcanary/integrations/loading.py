"""Import an engine and try it out, or say clearly why it cannot be driven."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from kvcanary.engine import Cancel, Engine, EngineCrash, Request, Sizing, Step, Submit, Workload, run_workload
from kvcanary.serving.versions import Release
from kvcanary.violations import CanaryViolation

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


def refusing_mismatches(release: Release) -> AbstractContextManager[None]:
    """Raise ImportError if the engine or something it needs is missing, and ValueError if its internals differ."""
    release.require()
    return release.expecting_internals((Exception,))


def with_options(factory: Any, **options: Any) -> Any:
    """A factory like one that has been tried out, with other options that are known to be valid, and no new trial."""
    other = copy.copy(factory)
    vars(other).update(options)
    return other


def try_out(factory: Callable[[Sizing], Engine]) -> None:
    """Raise what a changed interface raises. Anything else is a finding, which the caller's workloads will report."""
    factory(_TRIAL.sizing)  # no request is involved yet, so any failure is one of set-up, whatever its type
    try:
        with suppress(CanaryViolation):
            run_workload(factory, _TRIAL)
    except EngineCrash as crash:
        if isinstance(crash.__cause__, _MISMATCHES):
            raise crash.__cause__ from None
