"""The producer's account of its chunks: reserved, live, and free again."""

import threading
from collections.abc import Callable

from ._allocator import Allocator
from ._errors import PoolFullError
from ._handle import MAX_CHUNKS, Handle
from ._table import ChunkTable
from ._threads import Mutex


class Chunk:
    """The `nbytes` that one `publish` asks for. It holds `writing` from before reserving until the row opens."""

    __slots__ = ("delivered", "generation", "nbytes", "offset", "row", "writing")
    generation: int
    offset: int

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.row = -1
        self.delivered: bool | None = None  # whether the caller got its handle, once that is known
        self.writing = threading.Lock()


class Chunks:
    """The chunks in a pool of `size` bytes. `settle` must return only once no copy into the pool is under way.

    Safe to call from any thread. A reserved chunk is invisible to consumers, and to recycling, until its writer opens
    its row in the table. That takes no lock, since nothing else touches the row meanwhile.

    Only `_by_row` and the table are the truth, and each changes in single steps. All else is worked out from them again
    after a method that was interrupted.
    """

    def __init__(self, size: int, table: ChunkTable, settle: Callable[[], None]) -> None:
        self._size, self._table, self._settle = size, table, settle
        self._by_row: dict[int, Chunk] = {}
        self._recent: set[Chunk] = set()  # those that may yet turn out to be orphans
        self._generation = 0
        self._mutex = Mutex(self._rebuild)
        self._rebuild()

    def reserve(self, chunk: Chunk) -> None:
        """Give the chunk its row, generation and offset."""
        if refusal := self._mutex.run(self._reserve, chunk):
            raise PoolFullError(refusal)

    def abandon(self, chunk: Chunk) -> None:
        """Free the chunk, if it was reserved and is still there."""
        self._mutex.run(self._abandon, chunk)

    def cancel(self, handle: Handle) -> bool:
        return self._mutex.run(self._cancel, handle)

    def recycle(self) -> int:
        return self._mutex.run(self._recycle)

    def reclaim(self, rank: int) -> int:
        return self._mutex.run(self._reclaim, rank)

    def usage(self) -> tuple[int, int, int]:
        """Free bytes, the largest gap and the number of chunks, all at one moment."""
        return self._mutex.run(self._usage)

    def _reserve(self, chunk: Chunk) -> str | None:
        offset = self._allocate(chunk.nbytes)
        if offset is None:
            self._recycle()
            offset = self._allocate(chunk.nbytes)
        if offset is None:
            free_bytes, largest_gap, count = self._usage()
            return (
                f"kv-canary: the pool has no room for {chunk.nbytes} bytes: {free_bytes} are free, the largest gap is "
                f"{largest_gap}, and {count} of at most {MAX_CHUNKS} chunks are in use"
            )
        self._generation += 1
        chunk.generation, chunk.offset = self._generation, offset
        chunk.row = row = self._idle_rows.pop() if self._idle_rows else len(self._by_row)
        self._by_row[row] = chunk
        self._recent.add(chunk)
        return None

    def _abandon(self, chunk: Chunk) -> None:
        if self._by_row.get(chunk.row) is chunk:
            self._free(chunk.row)

    def _cancel(self, handle: Handle) -> bool:
        live = self._table.is_live(handle)
        if live:
            self._free(handle.row)
        return live

    def _reclaim(self, rank: int) -> int:
        self._table.acknowledge_all(self._rows_used, rank)
        return self._recycle()

    def _usage(self) -> tuple[int, int, int]:
        return self._allocator.free_bytes, self._allocator.largest_gap, len(self._by_row)

    @property
    def _rows_used(self) -> int:
        return len(self._by_row) + len(self._idle_rows)

    def _allocate(self, nbytes: int) -> int | None:
        return self._allocator.allocate(nbytes) if len(self._by_row) < MAX_CHUNKS else None

    def _recycle(self) -> int:
        self._free_orphans()
        rows = self._table.finished_rows(self._rows_used) if self._by_row else []
        for row in rows:
            self._free(row)
        return len(rows)

    def _free_orphans(self) -> None:
        """Free what nobody will ever read, because the call that was freeing it was interrupted."""
        if orphans := [chunk.row for chunk in self._recent if self._is_orphan(chunk)]:
            self._settle()
            for row in orphans:
                self._free(row)
        self._recent = {chunk for chunk in self._recent if not chunk.delivered}

    def _is_orphan(self, chunk: Chunk) -> bool:
        return chunk.delivered is False or not (chunk.writing.locked() or self._table.is_open(chunk.row))

    def _free(self, row: int) -> None:
        # The generation goes before the bytes can be reused: a reader that still sees it has read nothing newer.
        self._table.close_row(row)
        chunk = self._by_row.pop(row)
        self._recent.discard(chunk)
        self._allocator.free(chunk.offset, chunk.nbytes)
        self._idle_rows.append(row)

    def _rebuild(self) -> None:
        chunks = self._by_row.values()
        self._allocator = Allocator(self._size, [(chunk.offset, chunk.nbytes) for chunk in chunks])
        self._idle_rows = [row for row in range(max(self._by_row, default=0)) if row not in self._by_row]
        self._recent = set(chunks)
        self._free_orphans()
