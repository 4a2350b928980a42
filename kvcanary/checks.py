"""The options that say what a canary checks. This needs no torch, since every process of a live engine reads it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

from . import _scalars

Function = TypeVar("Function", bound=Callable[..., object])

# The end of the docstrings of `Checks` and `Canary`.
ARGUMENTS = """    track_allocations: Slots start free, and `allocate` and `free` must be told of each change of hands.
        check_finite: Whether NaN or infinity is a violation in KV that a real request wrote, or that was adopted.
        check_unowned: Where else `check_finite` looks. "tails" is the unwritten rest of each request's last page, and
            True is reserved slots as well.
        check_state_writes: Whether a forward must change each recurrent state that it is to leave.
        poison: Whether to fill unused KV with a pattern, so that a write that never happened shows.
        kv_audit_bytes: How many bytes of old KV are checked again in each batch.
        on_overflow: What a batch over the verify capacity gets: one run of entries ("rotate"), or none ("skip").
        backend: "triton" or "reference". "auto" is the first on a GPU, and the second on a CPU.
    """


@dataclass(frozen=True, kw_only=True)
class Checks:
    __doc__ = f"""Each field is a keyword of `Canary`, and an option of `kvcanary run`. A bad value raises ValueError.

    Args:
    {ARGUMENTS}"""

    track_allocations: bool = False
    check_finite: bool = True
    check_unowned: bool | Literal["tails"] = False
    check_state_writes: bool = True
    poison: bool = False
    kv_audit_bytes: int = 64 << 20
    on_overflow: Literal["rotate", "skip"] = "rotate"
    backend: Literal["auto", "triton", "reference"] = "auto"

    def __post_init__(self) -> None:
        for name in ("track_allocations", "check_finite", "check_state_writes", "poison"):
            _scalars.flag(name, getattr(self, name))
        unowned = self.check_unowned
        if not (isinstance(unowned, bool) or (isinstance(unowned, str) and unowned == "tails")):
            raise _scalars.error(f"check_unowned must be True, False or 'tails', got {unowned!r}")
        object.__setattr__(self, "kv_audit_bytes", _scalars.non_negative("kv_audit_bytes", self.kv_audit_bytes))
        _scalars.choice("on_overflow", self.on_overflow, ("rotate", "skip"))
        _scalars.choice("backend", self.backend, ("auto", "triton", "reference"))


def as_keywords(function: Function) -> Function:
    """Decorate a function that hands its `**options` to `Checks`, so that `help` shows them with their defaults."""
    signature = inspect.signature(function)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    options = inspect.signature(Checks).parameters.values()
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *options])
    return function
