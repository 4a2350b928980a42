"""Best-fit allocation of byte ranges."""

from bisect import bisect_left, insort


class Allocator:
    """Hands out ranges of `[0, size)` and merges the ones that come back. The caller does the locking."""

    def __init__(self, size: int) -> None:
        self.free_bytes = 0
        self._by_size: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._add_gap(0, size)

    @property
    def largest_gap(self) -> int:
        return self._by_size[-1][0] if self._by_size else 0

    def allocate(self, nbytes: int) -> int | None:
        """The offset of `nbytes` taken from the smallest gap that holds them, or None."""
        index = bisect_left(self._by_size, (nbytes, 0))
        if index == len(self._by_size):
            return None
        start = self._by_size[index][1]
        end = self._remove_gap(start)
        if start + nbytes < end:
            self._add_gap(start + nbytes, end)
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
