"""Checks on a strategy's bounds, and integers that favour their edges."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from kvcanary import validation

T = TypeVar("T")


@contextmanager
def as_invalid_argument(context: str = "") -> Iterator[None]:
    """Strategies refuse their arguments as Hypothesis's own do."""
    try:
        yield
    except ValueError as error:
        raise InvalidArgument(context + str(error).removeprefix("kv-canary: ")) from None


def check_bounds(name: str, low: int, high: int, least: int, most: int) -> None:
    """`low` and `high` are the strategy's `min_{name}` and `max_{name}`."""
    for side, value in (("min", low), ("max", high)):
        check_bound(f"{side}_{name}", value, least, most)
    if low > high:
        raise InvalidArgument(f"min_{name}={low} is above max_{name}={high}")


def check_bound(name: str, value: int, least: int, most: int) -> None:
    with as_invalid_argument():
        validation.bounded_field(name, value, least, most)


def check_flags(**flags: bool) -> None:
    with as_invalid_argument():
        for name, value in flags.items():
            validation.flag(name, value)


def listed(name: str, values: Iterable[T]) -> list[T]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InvalidArgument(f"{name}={values!r} must be a list, such as [{values!r}]")
    return list(values)


def check_subset(name: str, chosen: Iterable[T], known: Iterable[T]) -> list[T]:
    chosen, known = listed(name, chosen), list(known)
    if not chosen or any(item not in known for item in chosen):
        raise InvalidArgument(f"{name}={chosen!r} must be one or more of {known!r}")
    return chosen


def sizes(low: int, high: int, units: Iterable[int] = ()) -> st.SearchStrategy[int]:
    """Any integer in range, but mostly small ones and those next to a bound or to a multiple of one of `units`.

    It is one draw, mapped in order, so that it shrinks well. Hypothesis deletes at most five neighbouring draws at a
    time: a list only gets shorter if each of its items takes four or fewer.
    """
    near = {unit * times + off for unit in units for times in (1, 2) for off in (-1, 0, 1)}
    edges, span = {low, high} | {value for value in near if low <= value <= high}, high - low + 1
    extra = Counter(dict.fromkeys(range(low, min(high, low + 12) + 1), span // 8))
    extra.update(dict.fromkeys(edges, 2 * span // len(edges)))
    favoured = sorted(extra.items())

    def value_of(draw: int) -> int:
        for value, copies in favoured:
            if draw <= value + copies:
                return min(draw, value)
            draw -= copies
        return draw

    return st.integers(low, high + extra.total()).map(value_of)


def rarely(value: T, otherwise: T) -> st.SearchStrategy[T]:
    return st.sampled_from([otherwise] * 4 + [value])


SEEDS = st.integers(0, 2**32 - 1)
