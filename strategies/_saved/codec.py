"""Turns cases into JSON values and back. Only annotated types are ever built, and they check their own bounds."""

import functools
import math
from collections.abc import Sequence
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from .._fields import annotations_of
from .registry import name_in_files

_TAG = "type"
_NAMES = {NoneType: "null", bool: "true or false", int: "an integer", float: "a number", str: "a string"}


def encode(value: Any) -> Any:
    if is_dataclass(value):
        kind: Any = type(value)
        return {_TAG: kind.__name__} | {name: encode(getattr(value, name)) for name in annotations_of(kind)}
    return [encode(item) for item in value] if isinstance(value, tuple | list) else value


def shown(value: Any) -> str:
    """A value from a file, short and with control characters escaped."""
    text = "a list" if isinstance(value, list) else "an object" if isinstance(value, dict) else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def decode(value: Any, kinds: Sequence[Any], where: str) -> Any:
    """Build the first of `kinds` that `value` fits, or raise a ValueError that says where in the file it does not."""
    if type(value) in kinds and (type(value) is not float or math.isfinite(value)):
        return value
    for kind in kinds:
        if get_origin(kind) is Literal and isinstance(value, str) and value in get_args(kind):
            return value
        if get_origin(kind) is tuple and isinstance(value, list):
            return _decode_tuple(value, kind, where)
    if isinstance(value, dict) and (classes := [kind for kind in kinds if is_dataclass(kind)]):
        return _decode_object(value, _class_of(value, classes, where), where)
    # Editors and other languages write 2.0 for 2, and the reverse.
    if type(value) in (int, float) and abs(value) <= 2**53:
        if float in kinds:
            return float(value)
        if int in kinds and value == int(value):
            return int(value)
    raise ValueError(f"{where} must be {' or '.join(dict.fromkeys(map(_describe, kinds)))}, got {shown(value)}")


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(map(repr, get_args(kind)))
    return "a list" if get_origin(kind) is tuple else _NAMES.get(kind, "an object")


@functools.cache
def _kinds_of(annotation: Any) -> Sequence[Any]:
    """The types that an annotation allows, without their bounds."""
    if get_origin(annotation) is Annotated:
        return _kinds_of(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [kind for member in get_args(annotation) for kind in _kinds_of(member)]
    return [annotation]


@functools.cache
def _most_items(annotation: Any) -> float:
    """The `max_length` in an annotation, or infinity."""
    if get_origin(annotation) is Annotated:
        rules = [rule for field in get_args(annotation)[1:] for rule in field.metadata]
        return min((rule.max_length for rule in rules if hasattr(rule, "max_length")), default=math.inf)
    if get_origin(annotation) in (Union, UnionType):
        return min(map(_most_items, get_args(annotation)))
    return math.inf


def _decode_tuple(value: list[Any], kind: Any, where: str) -> tuple[Any, ...]:
    items = get_args(kind)
    if items[-1] is Ellipsis:
        kinds = [_kinds_of(items[0])] * len(value)
    elif len(items) == len(value):
        kinds = [_kinds_of(item) for item in items]
    else:
        raise ValueError(f"{where} must have {len(items)} items, got {len(value)}")
    return tuple(decode(item, kinds[index], f"{where}[{index}]") for index, item in enumerate(value))


def _class_of(value: dict[str, Any], classes: list[Any], where: str) -> Any:
    if _TAG not in value and len(classes) == 1:
        return classes[0]
    names = [name_in_files(each) for each in classes]
    if value.get(_TAG) not in names:
        found = f"is {shown(value[_TAG])}" if _TAG in value else "is missing"
        raise ValueError(f"{where}.{_TAG} {found}, and must be one of {', '.join(names)}")
    return classes[names.index(value[_TAG])]


def _decode_object(value: dict[str, Any], kind: Any, where: str) -> Any:
    annotations = annotations_of(kind)
    if unknown := sorted(value.keys() - annotations.keys() - {_TAG}):
        known = ", ".join(annotations)
        raise ValueError(f"{where} has no field {shown(unknown[0])}; {name_in_files(kind)} has {known}")
    for field in fields(kind):
        if field.name not in value and field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"{where} lacks the field {field.name!r}")
        # A list that is too long is refused before any of its items is built.
        if isinstance(items := value.get(field.name), list):
            most = _most_items(annotations[field.name])
            if len(items) > most:
                raise ValueError(f"{where}.{field.name} must have at most {most} items, got {len(items)}")
    arguments = {
        name: decode(value[name], _kinds_of(annotation), f"{where}.{name}")
        for name, annotation in annotations.items()
        if name in value
    }
    try:
        return kind(**arguments)
    except ValueError as error:
        raise refusal(where, error) from None


def refusal(where: str, error: ValueError) -> ValueError:
    """A case's own complaint, with its place in the file."""
    return ValueError(f"{where}: {str(error).removeprefix('kv-canary: ')[:300]}")
