"""The table of live chunks, in host memory that the producer and its consumers all map.

A row holds a chunk's generation (0 while the row is idle or the chunk is being written), the digest of its place and
shapes, and for each consumer the last generation that it acknowledged there. Each is one aligned 64-bit word, and no
lock is shared, so a process that stops or dies at any instruction holds nobody up.
"""

import io
from contextlib import ExitStack

import numpy as np

from .. import validation
from ._handle import MAX_CHUNKS, Handle
from ._region import map_file

_GENERATION, _DIGEST, _FIRST_ACK = range(3)


def table_bytes(consumer_count: int) -> int:
    """The table's size. Only the pages of rows that have been used take memory."""
    return MAX_CHUNKS * (_FIRST_ACK + consumer_count) * 8


class ChunkTable:
    """The table in `file`, for a pool with `consumer_count` consumers."""

    def __init__(self, file: io.FileIO, consumer_count: int, resources: ExitStack) -> None:
        self._width = _FIRST_ACK + consumer_count
        self._words = map_file(file, table_bytes(consumer_count)).numpy().data.cast("q")
        resources.callback(delattr, self, "_words")

    def open_row(self, handle: Handle) -> None:
        self._words[handle.row * self._width + _DIGEST] = handle._digest
        self._words[handle.row * self._width + _GENERATION] = handle.generation

    def close_row(self, row: int) -> None:
        self._words[row * self._width + _GENERATION] = 0

    def is_open(self, row: int) -> bool:
        return self._words[row * self._width + _GENERATION] != 0

    def is_live(self, handle: Handle) -> bool:
        """Whether the chunk is still there. A handle that names a live chunk but misdescribes it is a ValueError."""
        # The digest is read first: if the generation still matches afterwards, the digest was this chunk's.
        digest = self._words[handle.row * self._width + _DIGEST]
        if self._words[handle.row * self._width + _GENERATION] != handle.generation:
            return False
        if digest != handle._digest:
            raise validation.error("handle's offset, dtypes or shapes are not those that were published")
        return True

    def is_acknowledged(self, handle: Handle, rank: int) -> bool:
        return self._words[handle.row * self._width + _FIRST_ACK + rank] == handle.generation

    def acknowledge(self, handle: Handle, rank: int) -> None:
        self._words[handle.row * self._width + _FIRST_ACK + rank] = handle.generation

    def acknowledge_all(self, rows_used: int, rank: int) -> None:
        rows = self._rows(rows_used)
        rows[:, _FIRST_ACK + rank] = rows[:, _GENERATION]

    def finished_rows(self, rows_used: int) -> list[int]:
        """The live rows that every consumer has acknowledged."""
        rows = self._rows(rows_used)
        live = rows[:, _GENERATION].nonzero()[0]
        return live[(rows[live, _FIRST_ACK:] == rows[live, _GENERATION, None]).all(axis=1)].tolist()

    def _rows(self, count: int) -> np.ndarray:
        return np.frombuffer(self._words, np.int64, count * self._width).reshape(count, self._width)
