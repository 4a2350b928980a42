"""Shrinks what Hypothesis cannot: a case that it did not draw, or one that kills its process."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass, replace
from itertools import chain, islice
from typing import Any


def simpler(value: Any) -> Iterator[Any]:
    """Valid values that are a little simpler, the boldest first."""
    if is_dataclass(value) and not isinstance(value, type):
        longest_first = sorted(fields(value), key=lambda field: -len(repr(getattr(value, field.name))))
        for field in longest_first:
            item = getattr(value, field.name)
            if item == field.default:
                continue
            defaults = [] if field.default is MISSING else [field.default]
            smaller = () if field.name == "seed" else simpler(item)  # no seed is simpler than another
            for option in chain(defaults, smaller):
                with suppress(ValueError, TypeError, IndexError):  # cases refuse what they cannot hold
                    yield replace(value, **{field.name: option})
    elif isinstance(value, tuple):
        for size in dict.fromkeys(-(-len(value) >> halvings) for halvings in range(1, len(value).bit_length() + 1)):
            yield from (value[:start] + value[start + size :] for start in range(0, len(value), size))
        for index, item in enumerate(value):
            yield from ((*value[:index], option, *value[index + 1 :]) for option in simpler(item))
    elif type(value) is int:
        yield from (value - (value >> shift) for shift in range(max(value, 0).bit_length()))


def shrink(case: Any, fails: Callable[[Any], bool], simpler: Callable[[Any], Iterator[Any]] = simpler) -> None:
    """Offer `fails` ever simpler cases, until none that is simpler than the last to fail does."""
    skipped, improved = 0, False
    while True:
        for index, candidate in enumerate(islice(simpler(case), skipped, None), skipped):
            if fails(candidate):
                case, skipped, improved = candidate, max(0, index - 1), True
                break
        else:
            if not (improved and skipped):
                return
            skipped, improved = 0, False
