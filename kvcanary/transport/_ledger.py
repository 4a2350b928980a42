"""The producer's account of its chunks: reserved, live, and free again."""

import threading
from typing import NamedTuple

from ._allocator import Allocator
from ._errors import PoolFullError
from ._handle import MAX_CHUNKS, Handle
from ._table import ChunkTable


class Reservation(NamedTuple):
    row: int
    generation: int
    offset: int


class Ledger:
    """Safe to call from any thread. A reserved chunk is invisible to consumers, and to recycling, until committed."""

    def __init__(self, size: int, table: ChunkTable) -> None:
        self._table = table
        self._allocator = Allocator(size)
        self._lock = threading.Lock()
        self._chunks: dict[int, tuple[int, int]] = {}
        self._idle_rows: list[int] = []
        self._generation = 0

    def reserve(self, nbytes: int) -> Reservation:
        with self._lock:
            offset = self._allocate(nbytes)
            if offset is None and self._recycle():
                offset = self._allocate(nbytes)
            if offset is None:
                raise PoolFullError(
                    f"kv-canary: the pool has no room for {nbytes} bytes: {self._allocator.free_bytes} are free, the "
                    f"largest gap is {self._allocator.largest_gap}, and {len(self._chunks)} of at most {MAX_CHUNKS} "
                    "chunks are in use"
                )
            row = self._idle_rows.pop() if self._idle_rows else len(self._chunks)
            self._chunks[row] = offset, nbytes
            self._generation += 1
            return Reservation(row, self._generation, offset)

    def commit(self, handle: Handle) -> None:
        with self._lock:
            self._table.open_row(handle)

    def abandon(self, reservation: Reservation) -> None:
        with self._lock:
            self._free(reservation.row)

    def cancel(self, handle: Handle) -> bool:
        with self._lock:
            live = self._table.is_live(handle)
            if live:
                self._free(handle.row)
            return live

    def recycle(self) -> int:
        with self._lock:
            return self._recycle()

    def reclaim(self, rank: int) -> int:
        with self._lock:
            self._table.acknowledge_all(self._rows_used, rank)
            return self._recycle()

    def usage(self) -> tuple[int, int, int]:
        """Free bytes, the largest gap and the number of chunks, all at one moment."""
        with self._lock:
            return self._allocator.free_bytes, self._allocator.largest_gap, len(self._chunks)

    @property
    def _rows_used(self) -> int:
        return len(self._chunks) + len(self._idle_rows)

    def _allocate(self, nbytes: int) -> int | None:
        return self._allocator.allocate(nbytes) if len(self._chunks) < MAX_CHUNKS else None

    def _recycle(self) -> int:
        rows = self._table.finished_rows(self._rows_used) if self._chunks else []
        for row in rows:
            self._free(row)
        return len(rows)

    def _free(self, row: int) -> None:
        # The generation goes before the bytes can be reused: a reader that still sees it has read nothing newer.
        self._table.close_row(row)
        self._allocator.free(*self._chunks.pop(row))
        self._idle_rows.append(row)
