"""Where each request's recurrent state lies, and how vLLM moves it from block to block.

A forward works in one column of the request's blocks: with prefix caching that of its last token, and otherwise the
first. With drafts it leaves a state after the last certain token, at offset 0, and one after each draft, at offsets 1
and up. The next forward loads the offset of the last draft that was accepted.

The records are moved as the states should be, going by the request's lengths alone. So a copy of the wrong state shows
as changed bytes, and a load of the wrong one as a misplaced record.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kvcanary import Canary
from kvcanary.serving.uploads import upload

from .release import CacheGroup, ForwardBatch, VllmWorker


class StatePlace(NamedTuple):
    """Of one state of each request."""

    column: torch.Tensor
    offset: torch.Tensor | int = 0


class StateSlots(NamedTuple):
    """What a forward does in one group. -1 is no slot."""

    loads: torch.Tensor  # by request
    writes: torch.Tensor  # by new token. A spare place at the end takes whatever padding and unused offsets scatter
    spoils: torch.Tensor | None = None  # windows that overlap the written ones, and so hold no state afterwards


def _slots_at(group: CacheGroup, table: torch.Tensor, rows: torch.Tensor, place: StatePlace) -> torch.Tensor:
    """A convolution has all its offsets in one block. Any other state has each in the next block of the row."""
    if group.states_per_block == 1:
        return table[rows, (place.column + place.offset).clamp(0, table.shape[1] - 1)].long()
    return table[rows, place.column.clamp(0, table.shape[1] - 1)].long() * group.states_per_block + place.offset


def _copy(
    canary: Canary, group: CacheGroup, sources: torch.Tensor, targets: torch.Tensor, is_copied: torch.Tensor
) -> None:
    """The `targets` are at offset 0."""
    sources, targets = sources.masked_fill(~is_copied, -1), targets.masked_fill(~is_copied, -1)
    if group.states_per_block > 1:
        # The later windows overlap the first, so they are overwritten too, and get no record.
        offsets = torch.arange(group.states_per_block, device=targets.device)
        sources = torch.where(offsets == 0, sources[:, None], -1).flatten()
        targets = torch.where(is_copied[:, None], targets[:, None] + offsets, -1).flatten()
    canary.copy(sources, targets)


class _States:
    def __init__(self, worker: VllmWorker, canaries: dict[Canary, list[CacheGroup]], rows: torch.Tensor) -> None:
        """`rows` has the row in vLLM's tables of each place in the forward."""
        self._groups = [(canary, group) for canary, groups in canaries.items() for group in groups]
        self._buffers, self._caches_states, self._rows = worker.buffers(), worker.caches_prefixes, rows
        self._places = torch.arange(worker.most_requests, device=worker.device)

    def _lengths(self, requests: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Each request's length, that of its prefix, and where its new tokens end among the forward's."""
        lengths, starts = self._buffers.seq_lens[:requests].long(), self._buffers.query_start_loc[: requests + 1].long()
        return lengths, lengths - starts.diff(), starts[1:]

    def _column(self, group: CacheGroup, lengths: torch.Tensor) -> torch.Tensor:
        return (lengths - 1) // group.block_size if self._caches_states else torch.zeros_like(lengths)


class PlainStates(_States):
    """In an engine that does not speculate, a forward leaves one state for each request."""

    def before(self, requests: int, tokens: int) -> dict[CacheGroup, StateSlots]:
        """Follow the states that vLLM has moved to their new blocks, and say which the forward loads and leaves."""
        lengths, prefixes, ends = self._lengths(requests)
        places, continues = self._places[:requests], prefixes > 0
        last_tokens = (ends - 1).masked_fill(lengths == 0, tokens).clamp(0, tokens)
        slots = {}
        for canary, group in self._groups:
            table = self._buffers.block_tables[group.index]
            blocks = _slots_at(group, table, places, StatePlace(self._column(group, lengths)))
            if self._caches_states:
                sources = _slots_at(group, table, places, StatePlace(self._column(group, prefixes)))
                _copy(canary, group, sources, blocks, continues & (sources != blocks))
            writes = blocks.new_full((tokens + 1,), -1).scatter_(0, last_tokens, blocks)
            slots[group] = StateSlots(blocks.masked_fill(~continues, -1), writes)
        return slots


class DraftedStates(_States):
    """With speculation. All the groups then have blocks of one size."""

    def __init__(self, worker: VllmWorker, canaries: dict[Canary, list[CacheGroup]], rows: torch.Tensor) -> None:
        super().__init__(worker, canaries, rows)
        self._draft_buffers, self._any_group = worker.draft_buffers(), self._groups[0][1]
        self._offsets = torch.arange(worker.most_drafts + 1, device=worker.device)
        self._spare_row = worker.most_requests  # padding writes to it
        # By row: the column of its last forward, and how many tokens the state at offset 0 there has seen.
        self._columns, self._seen = torch.zeros((2, self._spare_row + 1), dtype=torch.int64, device=worker.device)
        self._sampled_rows = torch.full_like(self._places, -1)

    def note_prefills(self, batch: ForwardBatch) -> None:
        """A prefix hit, a load and an earlier chunk all leave a state in the block of its last token, at offset 0."""
        places = batch.is_prefilling_np.nonzero()[0]
        lists = (batch.idx_mapping_np[places].tolist(), batch.num_computed_prefill_tokens_np[places].tolist())
        rows, prefixes = upload(lists, self._seen.device)
        self._columns[rows], self._seen[rows] = self._column(self._any_group, prefixes), prefixes

    def before(self, requests: int, tokens: int) -> dict[CacheGroup, StateSlots]:
        """As for `PlainStates`."""
        lengths, prefixes, ends = self._lengths(requests)
        places, rows, continues = self._places[:requests], self._rows[:requests], prefixes > 0
        most_drafts = len(self._offsets) - 1
        # With no state to go on from, the kernels prefill, and leave one state: after all the tokens that they get.
        drafts = (lengths - self._buffers.known_lens[rows]).clamp(0, most_drafts).masked_fill(~continues, 0)
        column = self._column(self._any_group, lengths)
        if self._caches_states:
            due = StatePlace(self._columns[rows], (prefixes - self._seen[rows]).clamp(0, most_drafts))
            self._follow_copies(self._buffers.block_tables, places, due, column, continues & (due.column != column))
            real_rows = rows.masked_fill(lengths == 0, self._spare_row)
            self._columns[real_rows], self._seen[real_rows] = column, lengths - drafts

        # The kernels load vLLM's own offset, which it has reset to 0 if it moved the state. A wild one names no state.
        offset = self._draft_buffers.accepted[rows] - 1
        loads_a_state = continues & (offset >= 0) & (offset <= most_drafts)
        is_real, is_reached = (lengths > 0)[:, None], self._offsets <= drafts[:, None]
        is_left, is_spoiled = is_real & is_reached, is_real & ~is_reached
        leaving_tokens = torch.where(is_left, (ends - 1 - drafts)[:, None] + self._offsets, tokens).clamp(0, tokens)
        slots = {}
        for _, group in self._groups:
            table = self._buffers.block_tables[group.index]
            left = _slots_at(group, table, places[:, None], StatePlace(column[:, None], self._offsets))
            writes = left.new_full((tokens + 1,), -1).scatter_(0, leaving_tokens.flatten(), left.flatten())
            loads = _slots_at(group, table, places, StatePlace(column, offset)).masked_fill(~loads_a_state, -1)
            spoils = left.masked_fill(~is_spoiled, -1).flatten() if group.states_per_block > 1 else None
            slots[group] = StateSlots(loads, writes, spoils)
        return slots

    def note_sampled(self, rows: torch.Tensor) -> None:
        """The requests of these rows have just had their drafts accepted or rejected. -1 is no row."""
        self._sampled_rows[: len(rows)] = rows

    def follow_cached_states(self, requests: int) -> None:
        """Where the accepted tokens have filled a block, vLLM has copied the state after its last token into it."""
        is_real, rows = self._sampled_rows[:requests] >= 0, self._sampled_rows[:requests].clamp(min=0)
        block_size, column, seen = self._any_group.block_size, self._columns[rows], self._seen[rows]
        filled = self._draft_buffers.computed[rows].long() // block_size
        edge = filled * block_size
        at_the_edge = StatePlace(column, (edge - seen).clamp(0, len(self._offsets) - 1))
        stays_in_its_block = column == filled - 1
        is_copied = is_real & (edge >= seen) & ~(stays_in_its_block & (edge == seen))
        self._follow_copies(self._draft_buffers.tables_by_row, rows, at_the_edge, filled - 1, is_copied)
        # A copy within the running block puts the accepted state at offset 0, and vLLM then counts from there.
        self._seen[rows.masked_fill(~(is_copied & stays_in_its_block), self._spare_row)] = edge
        self._sampled_rows.fill_(-1)

    def _follow_copies(
        self,
        tables: Sequence[torch.Tensor],
        rows: torch.Tensor,
        source: StatePlace,
        target_column: torch.Tensor,
        is_copied: torch.Tensor,
    ) -> None:
        for canary, group in self._groups:
            sources = _slots_at(group, tables[group.index], rows, source)
            targets = _slots_at(group, tables[group.index], rows, StatePlace(target_column))
            _copy(canary, group, sources, targets, is_copied)
