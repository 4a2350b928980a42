"""Calls a user's kernel, and tells its failures from those of what it runs on."""

import inspect
import os
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from importlib.util import find_spec
from typing import Any

import torch


class WrongResult(AssertionError):
    """The kernel is at fault."""

    def __init__(self, probe: str, text: str) -> None:
        super().__init__(probe, text)
        self.probe = probe

    def __str__(self) -> str:
        return "kv-canary: [{}] {}".format(*self.args)


class CannotRun(ValueError):
    """Nothing is known about the kernel, since it could not be run here."""


def takes(kernel: Callable[..., Any], name: str) -> bool:
    try:
        return name in inspect.signature(kernel).parameters
    except ValueError:  # compiled, with no signature
        return False


def _interpreter() -> AbstractContextManager[None]:
    if os.environ.get("TRITON_INTERPRET", "0") == "0" or find_spec("triton") is None:
        return nullcontext()
    from kvcanary.kernels.cpu.foreign import faithful_interpreter

    return faithful_interpreter()


def _modules_in(error: Exception) -> set[str]:
    return {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)}


def call(kernel: Callable[..., Any], device: torch.device, *arguments: Any, **keywords: Any) -> Any:
    with ExitStack() as stack:
        try:
            stack.enter_context(_interpreter())
        except (AttributeError, ImportError) as error:
            raise CannotRun(f"kv-canary: this Triton's interpreter is unknown; install 3.6 to 3.9: {error}") from error
        stack.enter_context(torch.cuda.device(device) if device.type == "cuda" else nullcontext())
        try:
            return kernel(*arguments, **keywords)
        except Exception as error:
            modules = _modules_in(error)
            # The interpreter raises one type for what it lacks and for what a compiler would refuse too.
            if "triton.runtime.interpreter" in modules:
                advice = "Triton's interpreter cannot run this kernel, so try it on a GPU"
            elif device.type == "cpu" and any(name.startswith("triton.runtime") for name in modules):
                advice = "Triton asks for a GPU; set TRITON_INTERPRET=1 before it is imported, and do not autotune"
            else:
                raise
            raise CannotRun(f"kv-canary: {advice}: {error}") from error
