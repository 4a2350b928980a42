"""Turns cases into JSON values and back, by their annotations. Only the types that those name are ever built."""

import functools
from collections.abc import Sequence
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

_TAG = "type"
_NAMES = {NoneType: "null", bool: "true or false", int: "an integer", float: "a number", str: "a string"}


def encode(value: Any) -> Any:
    if is_dataclass(value):
        return {_TAG: type(value).__name__} | {
            field.name: encode(getattr(value, field.name)) for field in fields(value)
        }
    return [encode(item) for item in value] if isinstance(value, tuple | list) else value


def shown(value: Any) -> str:
    """A value from a file, short and with control characters escaped."""
    text = "a list" if isinstance(value, list) else "an object" if isinstance(value, dict) else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _options(kind: Any) -> Sequence[Any]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(map(repr, get_args(kind)))
    return "a list" if get_origin(kind) is tuple else _NAMES.get(kind) or f'an object of "type" {kind.__name__}'


def decode(value: Any, kinds: Sequence[Any], where: str) -> Any:
    """Build the first of `kinds` that `value` fits, or raise a ValueError that says where in the file it does not."""
    for kind in kinds:
        if type(value) is kind:
            return value
        if get_origin(kind) is Literal:
            if isinstance(value, str) and value in get_args(kind):
                return value
        elif get_origin(kind) is tuple:
            if isinstance(value, list):
                return _decode_tuple(value, get_args(kind), where)
        elif is_dataclass(kind) and isinstance(value, dict):
            alone = sum(map(is_dataclass, kinds)) == 1
            if value.get(_TAG, kind.__name__ if alone else None) == kind.__name__:  # type: ignore[union-attr]
                return _decode_object(value, kind, where)
    # Editors and other languages write 2.0 for 2, and the reverse.
    if type(value) in (int, float) and abs(value) <= 2**53:
        if float in kinds:
            return float(value)
        if int in kinds and value == int(value):
            return int(value)
    raise ValueError(f"{where} must be {' or '.join(map(_describe, kinds))}, got {shown(value)}")


def _decode_tuple(values: list[Any], kinds: tuple[Any, ...], where: str) -> tuple[Any, ...]:
    if kinds[-1] is Ellipsis:
        options = [_options(kinds[0])] * len(values)
    elif len(kinds) == len(values):
        options = [_options(kind) for kind in kinds]
    else:
        raise ValueError(f"{where} must have {len(kinds)} items, got {len(values)}")
    return tuple(decode(value, options[index], f"{where}[{index}]") for index, value in enumerate(values))


_hints = functools.cache(get_type_hints)


def _decode_object(value: dict[str, Any], kind: Any, where: str) -> Any:
    known = {field.name: field for field in fields(kind)}
    for name in value.keys() - known.keys() - {_TAG}:
        raise ValueError(f"{where} has no field {shown(name)}; {kind.__name__} has {', '.join(known)}")
    for name, field in known.items():
        if name not in value and field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"{where} lacks the field {name!r}")
    hints = _hints(kind)
    arguments = {name: decode(value[name], _options(hints[name]), f"{where}.{name}") for name in known if name in value}
    try:
        return kind(**arguments)
    except ValueError as error:
        raise ValueError(f"{where}: {str(error).removeprefix('kv-canary: ')[:300]}") from None
