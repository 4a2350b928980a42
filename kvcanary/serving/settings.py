"""The switch, as the environment spells it. This imports nothing heavy: every process of an engine reads it."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints
from urllib.parse import urlsplit

from ..checks import Checks

MODE, OPTIONS, EVENTS = "KVCANARY", "KVCANARY_OPTIONS", "KVCANARY_EVENTS"
MODES = ("log", "raise", "abort")
_OFF = ("", "0", "off", "none")
_FLAGS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Settings:
    """The mode and the options of one guarded engine. docs/serving.md explains each."""

    mode: str
    chosen_checks: Mapping[str, Any] = field(default_factory=dict)  # the fields of `Checks` that the user gave
    events: str | None = None
    recompute: float | None = None  # None is an opening allowance, and then a share that costs next to nothing
    allow_stale_weights: bool = False
    receipts: str | None = field(default=None, repr=False)  # the URL of a server, which may hold a password
    receipt_bytes: int = 256 << 20
    unknown_writers: bool = False
    exit_audit: bool = True
    sweep_bytes: int = 64 << 20
    stats_seconds: float = 10.0
    incidents: str | None = None  # the folder. None is a new temporary one
    plant_at_step: int | None = None
    plant_on_file: str | None = None

    def checks(self, **engine_defaults: Any) -> Checks:
        """What the user chose, over an engine's own defaults, over kvcanary's."""
        return Checks(**{**engine_defaults, **self.chosen_checks})


class _Syntax(NamedTuple):
    wanted: str  # completes "the option must be"
    read: Callable[[str], Any]  # raises KeyError or ValueError


def _count(text: str) -> int:
    if not text.replace("_", "").isdecimal():
        raise ValueError
    return int(text)


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError
    return float(text)


def _share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ValueError
    return float(text)


def _folder(text: str) -> str:
    """It need not exist yet."""
    if os.path.exists(text) and not os.path.isdir(text):
        raise ValueError
    return os.path.abspath(text)


def _server(text: str) -> str:
    url = urlsplit(text)
    if url.scheme not in ("redis", "rediss", "unix") or not (url.hostname or url.path) or url.port == 0:
        raise ValueError
    return text


def _syntax_of(kind: Any) -> _Syntax:
    """For `int`, and for `bool`, a `Literal` of words, or a union of those two."""
    if kind is int:
        return _Syntax("a whole number", _count)
    names: list[str] = []
    values: dict[str, Any] = {}
    for part in get_args(kind) or [kind]:
        if part is bool:
            names += ["true", "false"]
            values |= _FLAGS
        else:
            words = get_args(part) if get_origin(part) is Literal else [part]
            names += words
            values |= {word: word for word in words}
    return _Syntax(" or ".join(names), lambda text: values[text.lower()])


_OF_CHECKS = {name: _syntax_of(kind) for name, kind in get_type_hints(Checks).items()}
SYNTAX = _OF_CHECKS | {
    "recompute": _Syntax("a share from 0 to 1", _share),
    "allow_stale_weights": _syntax_of(bool),
    "receipts": _Syntax("a URL that begins with redis://, rediss:// or unix://", _server),
    "receipt_bytes": _syntax_of(int),
    "unknown_writers": _syntax_of(bool),
    "exit_audit": _syntax_of(bool),
    "sweep_bytes": _syntax_of(int),
    "stats_seconds": _Syntax("a positive number", _seconds),
    "incidents": _Syntax("the path of a folder", _folder),
    "plant_at_step": _syntax_of(int),
    "plant_on_file": _Syntax("a path", os.path.abspath),
}


def parse_options(pairs: Iterable[str]) -> dict[str, Any]:
    options = {}
    for pair in filter(str.strip, pairs):
        name, equals, text = (part.strip() for part in pair.partition("="))
        if name not in SYNTAX:
            named = repr(name) if name.replace("-", "_").isidentifier() else "of that name"  # it may be a part of a URL
            raise ValueError(f"kv-canary: there is no option {named}; the options are {', '.join(SYNTAX)}")
        wanted, read = SYNTAX[name]
        try:
            if not (equals and text):
                raise ValueError
            options[name] = read(text)
        except (KeyError, ValueError):
            given = "" if read is _server else f", got {pair.strip()!r}"  # a URL may hold a password
            raise ValueError(f"kv-canary: the option {name} must be {wanted}{given}") from None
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
    checks = {name: options.pop(name) for name in _OF_CHECKS if name in options}
    events = os.environ.get(EVENTS)
    return Settings(chosen, checks, os.path.abspath(events) if events else None, **options)
