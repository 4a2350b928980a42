"""Best-fit allocation of byte ranges."""

from bisect import bisect_left, insort
from collections.abc import Iterable


class Allocator:
    """Hands out ranges of `[0, size)` and merges the ones that come back. The caller does the locking.

    `taken` gives the offset and length of each range that is in use from the start.
    """

    def __init__(self, size: int, taken: Iterable[tuple[int, int]] = ()) -> None:
        self.free_bytes = 0
        self._by_size: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        start = 0
        for offset, nbytes in (*sorted(taken), (size, 0)):
            if start < offset:
                self._add_gap(start, offset)
            start = offset + nbytes

    @property
    def largest_gap(self) -> int:
        return self._by_size[-1][0] if self._by_size else 0

    def allocate(self, nbytes: int) -> int | None:
        """The offset of `nbytes` taken from the smallest gap that holds them, or None."""
        index = bisect_left(self._by_size, (nbytes, 0))
        if index == len(self._by_size):
            return None
        start = self._by_size.pop(index)[1]
        end, rest = self._end_of.pop(start), start + nbytes
        if rest < end:
            insort(self._by_size, (end - rest, rest))
            self._end_of[rest], self._start_of[end] = end, rest
        else:
            del self._start_of[end]
        self.free_bytes -= nbytes
        return start

    def free(self, offset: int, nbytes: int) -> None:
        start, end = offset, offset + nbytes
        if start in self._start_of:
            start = self._start_of[start]
            self._remove_gap(start)
        if end in self._end_of:
            end = self._remove_gap(end)
        self._add_gap(start, end)

    def _add_gap(self, start: int, end: int) -> None:
        insort(self._by_size, (end - start, start))
        self._end_of[start], self._start_of[end] = end, start
        self.free_bytes += end - start

    def _remove_gap(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._by_size[bisect_left(self._by_size, (end - start, start))]
        self.free_bytes -= end - start
        return end
