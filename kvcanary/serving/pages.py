"""Queues the pages that an engine frees and allocates, and tells a canary of them in as few calls as possible."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ..canary import Canary
from ..records import RECORD_WORDS
from .uploads import slots_of, upload


class Round(NamedTuple):
    """Pages to free, then pages to allocate."""

    freed: set[int]
    allocated: set[int]


class PageQueue:
    """Keeps each page's own events in order, repeats included: a double free must reach the canary as two."""

    def __init__(self, canary: Canary, page_size: int) -> None:
        self._canary, self._page_size = canary, page_size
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

    def __bool__(self) -> bool:
        return bool(self._rounds)

    def slots(self, *page_lists: Sequence[int]) -> tuple[torch.Tensor, ...]:
        return upload([slots_of(pages, self._page_size) for pages in page_lists], self._canary.device)

    def flush(self) -> None:
        """A free may fill its slots with poison, so this must run before their next owner writes to them."""
        rounds, self._rounds = self._rounds, []
        for pages in rounds:
            freed, allocated = self.slots(list(pages.freed), list(pages.allocated))
            if pages.freed:
                self._canary.free(freed)
            if pages.allocated:
                self._canary.allocate(allocated)


def forget_records(canary: Canary, slots: torch.Tensor) -> None:
    """For states that are overwritten where no step sees it, as by a rerun.

    Freeing them is not enough. A later forward may rightly leave the very bytes that are there, and a record of other
    tokens would make it seem to have written nothing.
    """
    blank = torch.zeros((len(slots), RECORD_WORDS), dtype=torch.int64, device=slots.device)
    canary.restore(slots, blank, check_bytes=False)


def poison_pool(canary: Canary) -> None:
    """For a pool that holds nothing yet: a step that follows its forward cannot poison a slot's first use."""
    canary.allocate(slots := torch.arange(canary.num_slots, device=canary.device))
    canary.free(slots)
