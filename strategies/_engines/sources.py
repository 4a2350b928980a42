"""Two sources of choices, so that workloads are described once.

Hypothesis's choices shrink by themselves, but drawing a workload from them takes longer than running it. A campaign
draws from a plain generator, and shrinks the workload itself.
"""

from collections.abc import Callable, Sequence
from random import Random
from typing import Protocol, TypeVar

from hypothesis import strategies as st

T = TypeVar("T")


class Source(Protocol):
    def integer(self, low: int, high: int) -> int: ...

    def choice(self, options: Sequence[T]) -> T:
        """The first option is the simplest."""

    def records(self, make: Callable[["Source"], T], least: int, most: int) -> list[T]: ...


class Seeded:
    def __init__(self, random: Random) -> None:
        self._random = random

    def integer(self, low: int, high: int) -> int:
        return self._random.randint(low, high)

    def choice(self, options: Sequence[T]) -> T:
        return self._random.choice(options)

    def records(self, make: Callable[[Source], T], least: int, most: int) -> list[T]:
        """Mostly few, as Hypothesis draws them: most bugs need only two or three requests."""
        return [make(self) for _ in range(min(self.integer(least, most), self.integer(least, most)))]


class _Drawn:
    def __init__(self, draw: st.DrawFn) -> None:
        self._draw = draw

    def integer(self, low: int, high: int) -> int:
        return self._draw(st.integers(low, high))

    def choice(self, options: Sequence[T]) -> T:
        return options[self.integer(0, len(options) - 1)]

    def records(self, make: Callable[[Source], T], least: int, most: int) -> list[T]:
        records = self._draw(st.lists(removable(drawn(make)), min_size=least, max_size=most))
        kept = [record for record in records if record is not None]
        return kept + [make(self) for _ in range(least - len(kept))]


@st.composite
def drawn(draw: st.DrawFn, make: Callable[[Source], T]) -> T:
    """What `make` builds, as a strategy."""
    return make(_Drawn(draw))


@st.composite
def removable(draw: st.DrawFn, values: st.SearchStrategy[T]) -> T | None:
    """Nearly always a value. The shrinker deletes only short records, but can zero any; a zeroed one is None."""
    return draw(values) if draw(st.sampled_from([False] + [True] * 7)) else None
