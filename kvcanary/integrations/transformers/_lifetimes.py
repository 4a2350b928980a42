"""Collect the pages that the engine frees and allocates between two forwards into as few canary calls as possible."""

from collections.abc import Iterable
from typing import NamedTuple


class Round(NamedTuple):
    """Pages to free, then pages to allocate."""

    freed: set[int]
    allocated: set[int]


class Lifetimes:
    """Keeps each page's own events in order, repeats included: a double free must reach the canary as two."""

    def __init__(self) -> None:
        self._rounds: list[Round] = []

    def free(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self._rounds or page in self._rounds[-1].freed or page in self._rounds[-1].allocated:
                self._rounds.append(Round(set(), set()))
            self._rounds[-1].freed.add(page)

    def allocate(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self._rounds or page in self._rounds[-1].allocated:
                self._rounds.append(Round(set(), set()))
            self._rounds[-1].allocated.add(page)

    def reuses_a_page(self) -> bool:
        """Whether a page may have been freed and then allocated again."""
        return len(self._rounds) > 1 or any(not pages.freed.isdisjoint(pages.allocated) for pages in self._rounds)

    def take(self) -> list[Round]:
        rounds, self._rounds = self._rounds, []
        return rounds
