"""Describes a forward to the canaries, from the very buffers that vLLM's kernels read."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from kvcanary import Batch, Canary, StateBatch
from kvcanary.serving.tokens import TokenTable

from .mrope import RotaryAxes
from .release import CacheGroup, Checkpoints, ForwardBatch, VllmWorker


class Extras(NamedTuple):
    """What a step brings that a captured one has no place for."""

    ids: torch.Tensor | None = None  # in place of its tokens
    digests: Sequence[torch.Tensor] = ()  # by layer group


NO_EXTRAS = Extras()


class ForwardChecks:
    """Past the real requests and tokens, vLLM keeps its buffers padded. So `tokens` may be any larger number."""

    def __init__(self, worker: VllmWorker, canaries: dict[Canary, list[CacheGroup]], checks_axes: bool) -> None:
        self._most_requests, self._caches_states = worker.most_requests, worker.caches_prefixes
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
        shape = (worker.most_requests, worker.most_drafts + 2, 2)
        groups = [group for each in canaries.values() for group in each]
        self._carried = {group.index: torch.zeros(shape, dtype=torch.int64, device=worker.device) for group in groups}
        self._open_steps: dict[int, list[AbstractContextManager[None]]] = {}  # by their tokens
        self._rows = b""
        self._state_writes: dict[int, torch.Tensor] = {}  # by layer group, the slot that each new token writes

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
        for canary, groups in self._of_states.items():
            batches = [self._state_batch(canary, group, self._shared(group, tokens, extras)) for group in groups]
            for each in checkpoints:
                if any(each.group == group.index for group in groups):
                    self.add_checkpoints(each)
            step = canary.step(*batches)
            self._open_steps[tokens].append(step)
            step.__enter__()

    def add_checkpoints(self, checkpoints: Checkpoints) -> None:
        """The forward that `before` has begun also leaves these states."""
        slots = self._state_writes[checkpoints.group]
        tokens = self._buffers.query_start_loc[checkpoints.places].long() + checkpoints.offsets - 1
        slots.scatter_(0, tokens.masked_fill(checkpoints.offsets == 0, len(slots) - 1), checkpoints.blocks)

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

    def _shared(self, group: CacheGroup, tokens: int, extras: Extras) -> dict[str, Any]:
        """The arguments that both kinds of batch take."""
        buffers, digests = self._buffers, extras.digests[group.index] if extras.digests else None
        requests = min(tokens, self._most_requests) if digests is None else len(digests)
        return {
            "query_start_loc": buffers.query_start_loc[: requests + 1],
            "seq_lens": buffers.seq_lens[:requests],
            "input_ids": buffers.input_ids[:tokens] if extras.ids is None else extras.ids,
            "positions": buffers.positions[:tokens],
            "expected_tokens": self._table.expected[:tokens],
            "prefix_digests": digests,
            "carried_digests": self._carried[group.index],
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

    def _state_batch(self, canary: Canary, group: CacheGroup, shared: dict[str, Any]) -> StateBatch:
        """With prefix caching, the state lies in the block of its last token, and vLLM copies it on at each edge."""
        lengths, prefixes, tokens = shared["seq_lens"], _prefix_lens(shared), len(shared["input_ids"])
        table = self._buffers.block_tables[group.index][: len(lengths)]

        def block_after(length: torch.Tensor) -> torch.Tensor:
            if not self._caches_states:
                return table[:, 0].long()
            column = ((length.long() - 1) // group.block_size).clamp(0, table.shape[1] - 1)
            return table.gather(1, column[:, None]).view(-1).long()

        blocks, continues = block_after(lengths), prefixes > 0
        if self._caches_states:
            moved = continues & ((sources := block_after(prefixes)) != blocks)
            canary.copy(sources.masked_fill(~moved, -1), blocks.masked_fill(~moved, -1))
        # Only each request's last token leaves a state. Padding goes to a spare place past the end.
        last = (shared["query_start_loc"][1:].long() - 1).masked_fill(lengths == 0, tokens).clamp(0, tokens)
        slots = self._state_writes[group.index] = blocks.new_full((tokens + 1,), -1).scatter_(0, last, blocks)
        return StateBatch(state_slots=blocks.masked_fill(~continues, -1), out_cache_loc=slots[:tokens], **shared)


def _prefix_lens(shared: dict[str, Any]) -> torch.Tensor:
    return shared["seq_lens"] - shared["query_start_loc"].diff()
