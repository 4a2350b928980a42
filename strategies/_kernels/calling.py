"""Calls a user's kernel, and tells its failures from those of what it runs on."""

import inspect
import os
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

import torch

Kernel = Callable[..., Any]


class WrongResult(AssertionError):
    """The kernel is at fault. `diagnose` says more, at the cost of launches, so it is called only for a report."""

    def __init__(self, probe: str, text: str, diagnose: Callable[[], str] | None = None) -> None:
        super().__init__(probe, text)
        self.probe, self.text, self.diagnose = probe, text, diagnose

    def __str__(self) -> str:
        return f"kv-canary: [{self.probe}] {self.text}"

    def diagnosis(self) -> str:
        """What to add to the message."""
        return f": {self.diagnose()}" if self.diagnose else ""


class CannotRun(ValueError):
    """Nothing is known about the kernel, since it could not be run here."""


def takes(kernel: Kernel, *names: str) -> bool:
    """Whether the kernel has all of these parameters."""
    try:
        return set(names) <= inspect.signature(kernel).parameters.keys()
    except (TypeError, ValueError):  # it has no signature
        return False


def requires(kernel: Kernel, name: str) -> bool:
    """Whether the kernel has this parameter, and no default for it."""
    return takes(kernel, name) and inspect.signature(kernel).parameters[name].default is inspect.Parameter.empty


def _interpreter() -> AbstractContextManager[None]:
    """Where Triton interprets kernels, it computes as a GPU would inside this block."""
    if os.environ.get("TRITON_INTERPRET", "0") == "0" or find_spec("triton") is None:
        return nullcontext()
    from kvcanary.kernels.cpu.foreign import faithful_interpreter

    return faithful_interpreter()


@contextmanager
def dirty_allocations() -> Iterator[None]:
    """Inside the block, `torch.empty` and its kin give NaN, as memory that was used before may hold.

    That is a part of torch's deterministic mode. The public switch for it imports the compiler, which takes seconds.
    """
    enabled, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*[dD]eterministic")
            yield
    finally:
        torch._C._set_deterministic_algorithms(enabled, warn_only=warns)


def _modules_in(error: BaseException) -> list[str]:
    return [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]


def root_of(error: Exception) -> Exception:
    """Triton wraps an error once for each function that it passes through."""
    while type(error).__module__.startswith("triton") and isinstance(error.__cause__, Exception):
        error = error.__cause__
    return error


def _a_compiler_would_refuse_it(error: Exception) -> bool:
    """The interpreter wraps every error alike. The language's own checks, and assertions, hold on a GPU too."""
    root = root_of(error)
    if "@triton.jit" in str(root) or isinstance(root, NotImplementedError):
        return False
    last_module, last_function = _modules_in(root)[-1], traceback.extract_tb(root.__traceback__)[-1].name
    if last_module.startswith("triton.language"):
        return isinstance(root, ValueError | AssertionError)
    return isinstance(root, AssertionError) and ("assert" in last_function or not last_module.startswith("triton"))


def _why_triton_cannot_run(error: Exception, device: torch.device) -> str | None:
    modules = _modules_in(error)
    if "triton.runtime.interpreter" in modules:
        if _a_compiler_would_refuse_it(error):
            return None
        return f"Triton's interpreter cannot run this kernel, so try it on a GPU: {root_of(error)!r}"
    if device.type == "cpu" and any(name.startswith("triton.runtime") for name in modules):
        return f"Triton asks for a GPU; set TRITON_INTERPRET=1 before it is imported: {error}"
    return None


def call(kernel: Kernel, device: torch.device, /, *arguments: Any, **keywords: Any) -> Any:
    with ExitStack() as stack:
        try:
            stack.enter_context(_interpreter())
        except (AttributeError, ImportError) as error:
            raise CannotRun(f"kv-canary: this Triton's interpreter is unknown; install 3.6 to 3.9: {error}") from error
        stack.enter_context(torch.cuda.device(device) if device.type == "cuda" else nullcontext())
        try:
            return kernel(*arguments, **keywords)
        except Exception as error:
            if reason := _why_triton_cannot_run(error, device):
                raise CannotRun(f"kv-canary: {reason}") from error
            raise
