"""The options that say what a canary checks. This needs no torch, since every process of a live engine reads it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Checks:
    """Each field is a keyword of `Canary`, which explains it, and an option of `kvcanary run`."""

    track_allocations: bool = False
    check_finite: bool = False
    check_unowned: bool = True
    poison: bool = False
    kv_audit_bytes: int = 64 << 20
    on_overflow: Literal["rotate", "skip"] = "rotate"
    backend: Literal["auto", "triton", "reference"] = "auto"
