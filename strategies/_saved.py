"""Saved cases: versioned JSON files."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from kvcanary import validation
from kvcanary.engine import Workload

from ._codec import decode, encode, shown
from ._pools import InvalidPoolConfig, PoolConfig
from ._properties import PROPERTIES

FORMAT, VERSION = "kvcanary-case", 1
MAX_FILE_BYTES = 16 << 20

_KEYS = ("format", "version", "property", "case")
_REPLAYABLE = [kind for each in PROPERTIES.values() for kind in each.accepts]
_CASE_TYPES = tuple(dict.fromkeys([*_REPLAYABLE, InvalidPoolConfig, PoolConfig, Workload]))


def dumps(case: Any, property_name: str | None = None) -> str:
    if type(case) not in _CASE_TYPES:
        raise ValueError(f"case must come from one of kvcanary's strategies, got {type(case).__name__}")
    document = {"format": FORMAT, "version": VERSION, "property": property_name, "case": encode(case)}
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise ValueError(f"the key {shown(name)} appears twice")
        members[name] = value
    return members


def loads(data: bytes) -> tuple[Any, str | None]:
    """The case, and the property that it was saved for. JSON's reader detects UTF-8, a BOM, UTF-16 and UTF-32."""
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it is not a saved case: "format" must be "{FORMAT}"')
    if (version := decode(document.get("version"), [int], "version")) != VERSION:
        advice = "; upgrade kvcanary" if version > VERSION else ""
        raise ValueError(f"it has format version {shown(version)}, and this kvcanary reads version {VERSION}{advice}")
    for key in sorted(document.keys() - _KEYS):
        raise ValueError(f"it has the unknown key {shown(key)}; a saved case has {', '.join(_KEYS)}")
    case, name = decode(document.get("case"), _CASE_TYPES, "case"), document.get("property")
    if name is not None and name not in properties_of(case):
        raise ValueError(f"property must be null or one of {properties_of(case)} for this case, got {shown(name)}")
    return case, name


def properties_of(case: Any) -> list[str]:
    return [name for name, each in PROPERTIES.items() if type(case) in each.accepts]


def read(path: str | os.PathLike[str]) -> tuple[Any, str | None]:
    try:
        with Path(path).open("rb") as file:
            return loads(file.read(MAX_FILE_BYTES + 1))
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise validation.error(f"cannot read {os.fspath(path)!r}: {cause}") from None


def load_case(path: str | os.PathLike[str]) -> Any:
    """Read a saved case. A file that is not one raises ValueError."""
    return read(path)[0]


def save_case(case: Any, path: str | os.PathLike[str]) -> None:
    """Write a case from any of the strategies as versioned JSON. One that would not load again raises ValueError."""
    try:
        loads(data := dumps(case).encode())
    except (TypeError, ValueError) as error:
        raise validation.error(f"cannot save this case: {error}") from None
    Path(path).write_bytes(data)


def save_finding(folder: Path, case: Any, property_name: str | None) -> Path:
    """Under a name made from its content, so that workers cannot overwrite each other's."""
    data = dumps(case, property_name).encode()
    stem = (property_name or "case").replace(" ", "-")
    path = folder / f"{stem}-{hashlib.sha256(data).hexdigest()[:10]}.json"
    folder.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path
