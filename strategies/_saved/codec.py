"""Turns cases into JSON values and back. Only annotated types are ever built."""

import math
from collections.abc import Sequence
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from .._fields import hints_of, item_options, options_of

_TAG = "type"
_NAMES = {NoneType: "null", bool: "true or false", int: "an integer", float: "a number", str: "a string"}


def encode(value: Any) -> Any:
    if is_dataclass(value):
        kept = [x.name for x in fields(value) if "added" not in x.metadata or getattr(value, x.name) != x.default]
        return {_TAG: type(value).__name__} | {name: encode(getattr(value, name)) for name in kept}
    return [encode(item) for item in value] if isinstance(value, tuple | list) else value


def shown(value: Any) -> str:
    """A value from a file, short and with control characters escaped."""
    text = "a list" if isinstance(value, list) else "an object" if isinstance(value, dict) else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(map(repr, get_args(kind)))
    return "a list" if get_origin(kind) is tuple else _NAMES.get(kind, "an object")


def decode(value: Any, kinds: Sequence[Any], where: str) -> Any:
    """Build the first of `kinds` that `value` fits, or raise a ValueError that says where in the file it does not."""
    if type(value) in kinds and (type(value) is not float or math.isfinite(value)):
        return value
    for kind in kinds:
        if get_origin(kind) is Literal and isinstance(value, str) and value in get_args(kind):
            return value
        if get_origin(kind) is tuple and isinstance(value, list):
            options = item_options(kind, len(value), where)
            return tuple(decode(item, options[index], f"{where}[{index}]") for index, item in enumerate(value))
    if isinstance(value, dict) and (classes := [kind for kind in kinds if is_dataclass(kind)]):
        return _decode_object(value, _class_of(value, classes, where), where)
    # Editors and other languages write 2.0 for 2, and the reverse.
    if type(value) in (int, float) and abs(value) <= 2**53:
        if float in kinds:
            return float(value)
        if int in kinds and value == int(value):
            return int(value)
    raise ValueError(f"{where} must be {' or '.join(dict.fromkeys(map(_describe, kinds)))}, got {shown(value)}")


def _class_of(value: dict[str, Any], classes: list[Any], where: str) -> Any:
    if _TAG not in value and len(classes) == 1:
        return classes[0]
    names = [each.__name__ for each in classes]
    if value.get(_TAG) not in names:
        found = f"is {shown(value[_TAG])}" if _TAG in value else "is missing"
        raise ValueError(f"{where}.{_TAG} {found}, and must be one of {', '.join(names)}")
    return classes[names.index(value[_TAG])]


def _decode_object(value: dict[str, Any], kind: Any, where: str) -> Any:
    known = {field.name: field for field in fields(kind)}
    for name in sorted(value.keys() - known.keys() - {_TAG}):
        raise ValueError(f"{where} has no field {shown(name)}; {kind.__name__} has {', '.join(known)}")
    for name, field in known.items():
        if name not in value and field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"{where} lacks the field {name!r}")
        if isinstance(items := value.get(name), list) and len(items) > (most := field.metadata.get("most", len(items))):
            raise ValueError(f"{where}.{name} must have at most {most} items, got {len(items)}")
    hints = hints_of(kind)
    arguments = {
        name: decode(value[name], options_of(hints[name]), f"{where}.{name}") for name in known if name in value
    }
    try:
        return kind(**arguments)
    except ValueError as error:
        raise ValueError(f"{where}: {str(error).removeprefix('kv-canary: ')[:300]}") from None
