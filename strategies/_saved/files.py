"""Saved cases: versioned JSON files."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from kvcanary import validation

from .codec import decode, encode, refusal, shown
from .registry import CASE_TYPES, VERSION_1_TYPES, types_in

FORMAT, VERSION = "kvcanary-case", 2
MAX_FILE_BYTES = 16 << 20
MAX_EARLIER = 1 << 12

_KEYS = {
    1: ("format", "version", "property", "case"),
    2: ("format", "version", "property", "case", "earlier"),
}

# A case, and the name of the property that it was run for.
NamedCase = tuple[Any, str | None]


class SavedCase(NamedTuple):
    """What a file holds. A finding may show only after the cases `earlier` have run, in order, in its process."""

    case: Any
    property_name: str | None
    earlier: tuple[NamedCase, ...] = ()


def dumps(case: Any, property_name: str | None = None, earlier: Sequence[NamedCase] = ()) -> str:
    document = {"format": FORMAT, "version": VERSION} | _entry(case, property_name)
    if earlier:
        document["earlier"] = [_entry(*each) for each in earlier]
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def _entry(case: Any, property_name: str | None) -> dict[str, Any]:
    if type(case) not in CASE_TYPES:
        raise ValueError(f"case must come from one of kvcanary's strategies, got {type(case).__name__}")
    return {"property": property_name, "case": encode(case)}


def decode_case(encoded: Any, version: int = VERSION, where: str = "case") -> Any:
    case = decode(encoded, types_in(version), where)
    try:
        return case.upgraded() if type(case) in VERSION_1_TYPES else case
    except ValueError as error:
        raise refusal(where, error) from None


def parse(data: bytes) -> SavedCase:
    document = _parsed(data)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it is not a saved case: "format" must be "{FORMAT}"')
    if (version := decode(document.get("version"), [int], "version")) not in _KEYS:
        advice = "; upgrade kvcanary" if version > VERSION else ""
        raise ValueError(f"it has format version {shown(version)}, and this kvcanary reads 1 to {VERSION}{advice}")
    if unknown := sorted(document.keys() - _KEYS[version]):
        raise ValueError(f"it has the unknown key {shown(unknown[0])}; a saved case has {', '.join(_KEYS[version])}")
    return SavedCase(*_named_case(document, version), _earlier_cases(document.get("earlier", []), version))


def _parsed(data: bytes) -> Any:
    """JSON's reader detects UTF-8, a BOM, UTF-16 and UTF-32."""
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise ValueError(f"the key {shown(name)} appears twice")
        members[name] = value
    return members


def _named_case(entry: dict[str, Any], version: int, where: str = "") -> NamedCase:
    case, name = decode_case(entry.get("case"), version, f"{where}case"), entry.get("property")
    if name is not None and name not in (names := list(CASE_TYPES[type(case)])):
        raise ValueError(f"{where}property must be null or one of {names} for this case, got {shown(name)}")
    return case, name


def _earlier_cases(entries: Any, version: int) -> tuple[NamedCase, ...]:
    if not isinstance(entries, list) or len(entries) > MAX_EARLIER:
        raise ValueError(f"earlier must be a list of at most {MAX_EARLIER} cases")
    for index, entry in enumerate(entries):
        if not isinstance(entry, dict) or entry.keys() - {"property", "case"}:
            raise ValueError(f"earlier[{index}] must be an object with the keys property and case")
    return tuple(_named_case(entry, version, f"earlier[{index}].") for index, entry in enumerate(entries))


def read_file(path: str | os.PathLike[str]) -> SavedCase:
    try:
        with Path(path).open("rb") as file:
            return parse(file.read(MAX_FILE_BYTES + 1))
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise validation.error(f"cannot read {os.fspath(path)!r}: {cause}") from None


def load_case(path: str | os.PathLike[str]) -> Any:
    """Read the case saved at `path`. A file that is not one raises ValueError."""
    return read_file(path).case


def save_case(case: Any, path: str | os.PathLike[str]) -> None:
    """Write `case`, from any strategy, to `path` as versioned JSON. One that would not load raises ValueError."""
    try:
        parse(data := dumps(case).encode())
    except (TypeError, ValueError) as error:
        raise validation.error(f"cannot save this case: {error}") from None
    Path(path).write_bytes(data)


def save_finding(folder: Path, case: Any, property_name: str | None, earlier: Sequence[NamedCase] = ()) -> Path:
    """Under a name made from its content, so that workers cannot overwrite each other's."""
    data = dumps(case, property_name, earlier).encode()
    stem = (property_name or "case").replace(" ", "-")
    path = folder / f"{stem}-{hashlib.sha256(data).hexdigest()[:10]}.json"
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as draft:  # so that a full disk or a kill leaves no half of a file
        Path(draft, "case").write_bytes(data)
        Path(draft, "case").replace(path)
    return path
