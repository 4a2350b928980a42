"""Pairs the calls of an engine that uses `write` and `verify` apart, and holds it to an order that checks something."""

from . import validation
from .batch import Batch, StateBatch
from .report import Report

_MOST_OPEN_BATCHES = 64


def overwrites_its_past(batch: Batch | StateBatch) -> bool:
    return isinstance(batch, StateBatch) or batch.ring


class CallOrder:
    def __init__(self) -> None:
        self.was_verify_called = False
        # Writes since the last `step` or `verify`. Each `verify` also answers for one write that follows it.
        self.unverified_writes = 0
        self._last_written: Batch | StateBatch | None = None  # if it overwrote its own past
        self._verified_digests: set[int] = set()  # the addresses of carried digests that a write may now replace
        # What the backend read of each state batch that was verified, for the write of the same batch.
        self._watched: dict[StateBatch, object] = {}

    def before_verify(self, batch: Batch | StateBatch) -> None:
        if self.unverified_writes > 0 and batch is self._last_written:
            raise validation.error("for a ring or a recurrent state, call verify before the forward and write after it")

    def after_verify(self, batch: Batch | StateBatch) -> None:
        self.was_verify_called = True
        self.unverified_writes = min(self.unverified_writes, 0) - 1
        if batch.carried_digests is not None:
            self._verified_digests.add(batch.carried_digests.data_ptr())

    def before_write(self, batch: Batch | StateBatch) -> None:
        """A write replaces the carried digests, so a `verify` after it would have none to hold the prefixes to."""
        if batch.carried_digests is not None:
            if (address := batch.carried_digests.data_ptr()) not in self._verified_digests:
                raise validation.error("with carried_digests, call verify before write, which replaces them")
            self._verified_digests.remove(address)
        self.unverified_writes += 1
        self._last_written = batch if overwrites_its_past(batch) else None

    def keep_watched(self, batch: StateBatch, watched: object) -> None:
        self._watched[batch] = watched
        if len(self._watched) > _MOST_OPEN_BATCHES:  # an engine may verify batches that it never writes
            del self._watched[next(iter(self._watched))]

    def watched_for(self, batch: Batch | StateBatch) -> object | None:
        return self._watched.pop(batch, None) if isinstance(batch, StateBatch) else None

    def only_wrote(self, report: Report) -> bool:
        """Whether writes went by with no `verify`, and nothing that they wrote was ever read back."""
        return self.unverified_writes > 0 and not (report.entries_verified or report.digests_checked)
