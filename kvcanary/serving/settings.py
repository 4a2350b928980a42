"""The switch, as the environment spells it. This imports nothing heavy: every process of an engine reads it."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

_Kind = tuple[str, Callable[[str], Any]]  # what an option must be, and how it is read

MODE, OPTIONS, EVENTS = "KVCANARY", "KVCANARY_OPTIONS", "KVCANARY_EVENTS"
MODES = ("log", "raise", "abort")
_OFF = ("", "0", "off", "none")
_FLAGS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def _count(text: str) -> int:
    if not text.replace("_", "").isdecimal():
        raise ValueError
    return int(text)


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError
    return float(text)


def _one_of(*words: str) -> _Kind:
    return " or ".join(words), lambda text: words[words.index(text.lower())]


_FLAG: _Kind = ("true or false", lambda text: _FLAGS[text.lower()])
_COUNT: _Kind = ("a whole number", _count)
_OF_A_CANARY: dict[str, _Kind] = {
    "track_allocations": _FLAG,
    "check_finite": _FLAG,
    "check_unowned": _FLAG,
    "poison": _FLAG,
    "kv_audit_bytes": _COUNT,
    "on_overflow": _one_of("rotate", "skip"),
    "backend": _one_of("auto", "triton", "reference"),
}
_KINDS: dict[str, _Kind] = _OF_A_CANARY | {
    "exit_audit": _FLAG,
    "sweep_bytes": _COUNT,
    "stats_seconds": ("a positive number", _seconds),
    "plant_at_step": _COUNT,
    "plant_on_file": ("a path", os.path.abspath),
}


@dataclass(frozen=True)
class Settings:
    mode: str
    canary: dict[str, Any]  # the options that are `Canary`'s
    events: str | None = None
    exit_audit: bool = True
    sweep_bytes: int = 64 << 20
    stats_seconds: float = 10.0
    plant_at_step: int | None = None
    plant_on_file: str | None = None


def parse_options(pairs: Iterable[str]) -> dict[str, Any]:
    options = {}
    for pair in filter(str.strip, pairs):
        name, equals, text = (part.strip() for part in pair.partition("="))
        if name not in _KINDS:
            raise ValueError(f"kv-canary: there is no option {name!r}; the options are {', '.join(_KINDS)}")
        wanted, read = _KINDS[name]
        try:
            if not (equals and text):
                raise ValueError
            options[name] = read(text)
        except (KeyError, ValueError):
            raise ValueError(f"kv-canary: the option {name} must be {wanted}, got {pair.strip()!r}") from None
    return options


def mode() -> str | None:
    """None if the switch is off. A value that cannot be read raises ValueError."""
    if (given := os.environ.get(MODE, "").strip().lower()) not in MODES + _OFF:
        raise ValueError(f"kv-canary: {MODE} must be {', '.join(MODES)} or empty, got {os.environ[MODE]!r}")
    return given if given in MODES else None


def from_environment() -> Settings | None:
    """None if the switch is off. A value that cannot be read raises ValueError."""
    if (chosen := mode()) is None:
        return None
    options = parse_options(os.environ.get(OPTIONS, "").split(","))
    canary = {name: options.pop(name) for name in _OF_A_CANARY if name in options}
    events = os.environ.get(EVENTS)
    return Settings(chosen, canary, os.path.abspath(events) if events else None, **options)
