"""Holds a case's fields to their annotations."""

import dataclasses
import functools
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import MISSING
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from kvcanary import validation

hints_of: Callable[[Any], dict[str, Any]] = functools.cache(get_type_hints)


@functools.cache
def options_of(kind: Any) -> Sequence[Any]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def item_options(kind: Any, count: int, where: str) -> list[Sequence[Any]]:
    """What each of `count` items may be, in a tuple of this kind."""
    items = get_args(kind)
    if items[-1] is Ellipsis:
        return [options_of(items[0])] * count
    if len(items) != count:
        raise ValueError(f"{where} must have {len(items)} items, got {count}")
    return [options_of(item) for item in items]


def at_most(count: int, default: Any = MISSING) -> Any:
    """A tuple field. A file that overfills it is refused before any of its items is built."""
    return dataclasses.field(default=default, metadata={"most": count})


def added(default: Any) -> Any:
    """A field that a released case lacked. A file leaves it out at its default, and so still opens in that release."""
    return dataclasses.field(default=default, metadata={"added": True})


def check_types(case: Any) -> None:
    """For cases written by hand: one that holds a list or a NumPy integer could not be hashed or saved."""
    try:
        for name, kind in hints_of(type(case)).items():
            _check_type(getattr(case, name), options_of(kind), name)
    except ValueError as error:
        raise validation.error(str(error)) from None


def _check_type(value: Any, kinds: Sequence[Any], where: str) -> None:
    if type(value) in kinds:
        return
    for kind in kinds:
        if get_origin(kind) is Literal and type(value) is str:  # the case checks which
            return
        if get_origin(kind) is tuple and type(value) is tuple:
            for index, options in enumerate(item_options(kind, len(value), where)):
                _check_type(value[index], options, f"{where}[{index}]")
            return
    names = ["str" if get_origin(kind) is Literal else "None" if kind is NoneType else kind.__name__ for kind in kinds]
    raise ValueError(f"{where} must be of type {' or '.join(names)}, got {reprlib.repr(value)}")
