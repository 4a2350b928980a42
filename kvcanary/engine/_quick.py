"""A short cut for small, healthy calls on a canary with no KV, where the reference takes twenty times as long.

It finds nothing itself. Whatever is not plainly healthy goes to the reference untouched, and a property test holds the
records and counters of all else to the reference's.
"""

from collections import Counter
from collections.abc import Sequence

from ..backend import CanaryState, Mark
from ..digest import anchor
from ..records import CONTENT_MASK, MAX_POSITIONS, ROW_BITS, ROW_MASK, STATE_SHIFT, STEP_MASK, State
from ..reference import ReferenceBackend
from ._listed import WORD, ListedBatch, ListedRow, contents, link

UNSALTED = anchor(None) & WORD
_LIVE, _FREE = State.LIVE << STATE_SHIFT, State.FREE << STATE_SHIFT
_Record = tuple[int, int, int]  # head, chain, writer


class QuickBackend(ReferenceBackend):
    """Its two methods return whether they did the work."""

    def __init__(self, pool: CanaryState) -> None:
        super().__init__(pool)
        self._heads, self._chains, self._fingerprints, self._writers = (
            words.numpy().view("uint64")[:, column].data for words in (pool.hot, pool.cold) for column in (0, 1)
        )

    def try_mark(self, slots: list[int], mark: Mark) -> bool:
        heads, freeing = self._heads, mark is Mark.FREE
        if mark not in (Mark.ALLOCATE, Mark.FREE) or not self._distinct(slots):
            return False
        allowed = {State.UNWRITTEN, State.LIVE} if freeing else {State.FREE}
        if not {heads[slot] >> STATE_SHIFT for slot in slots} <= allowed:
            return False
        state = _FREE if freeing else 0
        for slot in slots:
            heads[slot] = heads[slot] & CONTENT_MASK | state
        return True

    def try_step(self, batches: Sequence[ListedBatch]) -> bool:
        """Write and verify each batch, and end the step."""
        if not all(batch.usual and batch.window != 1 and _inputs_agree(batch) for batch in batches):
            return False
        rows = [row for batch in batches for row in batch.rows]
        entries = sum(row.start - row.first_read for row in rows)
        if entries > self._pool.verify_budget or not self._distinct([slot for row in rows for slot in row.written]):
            return False
        fresh: dict[int, _Record] = {}
        tables = [(row, row.slots()) for row in rows]
        if not all(self._writes(row, slots, fresh) for row, slots in tables):
            return False
        # A request that reads what this step writes is left to the reference.
        if not all(self._reads(row, slots[row.first_read : row.start], fresh) for row, slots in tables if row.start):
            return False
        for slot, (head, chain, writer) in fresh.items():
            self._heads[slot], self._chains[slot] = head, chain
            self._fingerprints[slot], self._writers[slot] = 0, writer
        totals: Counter[str] = self._totals
        totals["steps"] += 1
        totals["tokens_written"] += len(fresh)
        totals["entries_verified"] += entries
        totals["entries_unaudited"] += entries
        for row in rows:
            totals["digests_checked" if row.digest else "identity_unchecked"] += row.start > 0
        return True

    def _distinct(self, slots: list[int]) -> bool:
        return not slots or (min(slots) >= 0 and max(slots) < self._num_slots and len(set(slots)) == len(slots))

    def _writes(self, row: ListedRow, slots: list[int], fresh: dict[int, _Record]) -> bool:
        read = slots[row.first_read : row.start]
        if slots[row.start :] != row.written or not self._distinct(read) or row.end > MAX_POSITIONS:
            return False
        chain = row.digest or (self._chains[read[-1]] if read else UNSALTED)
        writer = (self._totals["steps"] & STEP_MASK) << ROW_BITS | min(row.number + 1, ROW_MASK)
        for slot, content in zip(row.written, contents(row.tokens, row.start), strict=True):
            if self._heads[slot] >= _FREE:  # or reserved
                return False
            chain = chain + link(content) & WORD
            fresh[slot] = (content | _LIVE, chain, writer)
        return True

    def _reads(self, row: ListedRow, slots: list[int], fresh: dict[int, _Record]) -> bool:
        heads, chains = self._heads, self._chains
        chain = chains[slots[0]] - link(heads[slots[0]] & CONTENT_MASK)
        for place, slot in enumerate(slots, (_LIVE >> 32) + row.first_read):
            head = heads[slot]
            chain = chain + link(head & CONTENT_MASK) & WORD
            if head >> 32 != place or chain != chains[slot]:
                return False
        return row.digest in (0, chain) and fresh.keys().isdisjoint(slots)


def _inputs_agree(batch: ListedBatch) -> bool:
    if batch.positions not in (None, [position for row in batch.rows for position in range(row.start, row.end)]):
        return False
    tokens = (token for row in batch.rows for token in row.tokens)
    return all(expected in (-1, token) for expected, token in zip(batch.expected or (), tokens, strict=False))
