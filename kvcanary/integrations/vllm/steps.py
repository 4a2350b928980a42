"""Describes a forward to the canaries, from the very buffers that vLLM's kernels read."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from kvcanary import Batch, Canary, StateBatch
from kvcanary.serving.pages import forget_records
from kvcanary.serving.tokens import TokenTable

from .mrope import RotaryAxes
from .release import CacheGroup, Checkpoints, ForwardBatch, VllmWorker
from .states import DraftedStates, PlainStates, StateSlots


class Extras(NamedTuple):
    """What a step brings that a captured one has no place for."""

    ids: torch.Tensor | None = None  # in place of its tokens
    digests: Sequence[torch.Tensor] = ()  # by layer group


NO_EXTRAS = Extras()


class ForwardChecks:
    """Past the real requests and tokens, vLLM keeps its buffers padded. So `tokens` may be any larger number."""

    def __init__(self, worker: VllmWorker, canaries: dict[Canary, list[CacheGroup]], checks_axes: bool) -> None:
        self._most_requests = worker.most_requests
        self._buffers = buffers = worker.buffers()
        self._of_states = {canary: groups for canary, groups in canaries.items() if groups[0].is_state}
        self._of_attention = {canary: groups for canary, groups in canaries.items() if not groups[0].is_state}
        self._table = TokenTable(
            buffers.all_tokens,
            buffers.known_lens,
            buffers.query_start_loc,
            buffers.seq_lens,
            worker.most_tokens,
            compiled=next(iter(canaries)).backend == "triton",
        )
        self.axes = RotaryAxes(worker, self._table.rows) if checks_axes else None
        kind = DraftedStates if worker.most_drafts else PlainStates
        self.states = kind(worker, self._of_states, self._table.rows) if self._of_states else None
        shape = (worker.most_requests, worker.most_drafts + 2, 2)
        groups = [group for each in canaries.values() for group in each]
        self._carried = {group: torch.zeros(shape, dtype=torch.int64, device=worker.device) for group in groups}
        self._open_steps: dict[int, list[AbstractContextManager[None]]] = {}  # by their tokens
        self._rows = b""
        self._state_writes: dict[CacheGroup, torch.Tensor] = {}  # the slot that each new token writes

    def note_rows(self, batch: ForwardBatch) -> None:
        """Note each request's row in vLLM's tables. From one decode step to the next they seldom change."""
        if (rows := batch.idx_mapping_np.tobytes()) != self._rows:
            self._rows = rows
            self._table.rows[: batch.num_reqs] = batch.idx_mapping[: batch.num_reqs]

    def read_expected(self, tokens: int) -> torch.Tensor:
        self._table.read(self._table.rows[: min(tokens, self._most_requests)])
        return self._table.expected

    def before(self, tokens: int, extras: Extras = NO_EXTRAS, checkpoints: Sequence[Checkpoints] = ()) -> None:
        """Check the states that the forward will load."""
        self._open_steps[tokens] = []
        if self.states is None:
            return
        slots = self.states.before(self._requests(tokens, extras), tokens)
        self._state_writes = {group: own.writes for group, own in slots.items()}
        for each in checkpoints:
            self.add_checkpoints(each)
        for canary, groups in self._of_states.items():
            step = canary.step(
                *(self._state_batch(slots[group], self._shared(group, tokens, extras)) for group in groups)
            )
            self._open_steps[tokens].append(step)
            step.__enter__()
            for group in groups:  # only now, since the state that was loaded may be among these
                if (spoils := slots[group].spoils) is not None:
                    forget_records(canary, spoils)

    def add_checkpoints(self, checkpoints: Checkpoints) -> None:
        """The forward that `before` has begun also leaves these states."""
        tokens = self._buffers.query_start_loc[checkpoints.places].long() + checkpoints.offsets - 1
        for group, slots in self._state_writes.items():
            if group.index == checkpoints.group:
                own = tokens.masked_fill(checkpoints.offsets == 0, len(slots) - 1)
                slots.scatter_(0, own, checkpoints.blocks * group.states_per_block)

    def after(self, tokens: int, extras: Extras = NO_EXTRAS) -> None:
        """The forward is launched and sampling is not, so every buffer still describes it."""
        if extras.ids is None:  # else the stand-ins are among the expected tokens by now
            self.read_expected(tokens)
        for step in self._open_steps.pop(tokens, ()):
            step.__exit__(None, None, None)
        rotary = {"positions": self.axes.positions(tokens)} if self.axes else {}
        for canary, groups in self._of_attention.items():
            batches = [self._batch(group, self._shared(group, tokens, extras) | rotary) for group in groups]
            with canary.step(*batches):
                pass  # the forward is already launched

    def _requests(self, tokens: int, extras: Extras) -> int:
        """How many places the batches have, padding included."""
        return len(extras.digests[0]) if extras.digests else min(tokens, self._most_requests)

    def _shared(self, group: CacheGroup, tokens: int, extras: Extras) -> dict[str, Any]:
        """The arguments that both kinds of batch take."""
        buffers, digests = self._buffers, extras.digests[group.index] if extras.digests else None
        requests = self._requests(tokens, extras)
        return {
            "query_start_loc": buffers.query_start_loc[: requests + 1],
            "seq_lens": buffers.seq_lens[:requests],
            "input_ids": buffers.input_ids[:tokens] if extras.ids is None else extras.ids,
            "positions": buffers.positions[:tokens],
            "expected_tokens": self._table.expected[:tokens],
            "prefix_digests": digests,
            "carried_digests": self._carried[group],
            "carried_rows": self._table.rows[:requests],
        }

    def _batch(self, group: CacheGroup, shared: dict[str, Any]) -> Batch:
        if group.chunk:
            shared["read_from"] = _prefix_lens(shared) // group.chunk * group.chunk
        return Batch.from_block_table(
            block_table=self._buffers.block_tables[group.index],
            page_size=group.block_size,
            slot_mapping=self._buffers.slot_mappings[group.index, : len(shared["input_ids"])],
            sliding_window=group.window,
            **shared,
        )

    @staticmethod
    def _state_batch(slots: StateSlots, shared: dict[str, Any]) -> StateBatch:
        return StateBatch(state_slots=slots.loads, out_cache_loc=slots.writes[:-1], **shared)


def _prefix_lens(shared: dict[str, Any]) -> torch.Tensor:
    return shared["seq_lens"] - shared["query_start_loc"].diff()
