"""Describes a forward to the canaries, from the very buffers that vLLM's kernels read."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from kvcanary import Batch, Canary, StateBatch
from kvcanary.serving.tokens import TokenTable

from ._groups import Group
from ._mrope import Axes


class Steps:
    """Past the real requests and tokens, vLLM keeps its buffers padded. So `tokens` may be any larger number."""

    def __init__(self, runner: Any, canaries: dict[Canary, list[Group]], checks_axes: bool) -> None:
        self._canaries, self._most_requests = canaries, runner.max_num_reqs
        self._buffers, self._tables, states = runner.input_buffers, runner.block_tables, runner.req_states
        self._caches_states = runner.cache_config.enable_prefix_caching
        self.table = TokenTable(
            states.all_token_ids.gpu,
            states.total_len.gpu,
            self._buffers.query_start_loc,
            self._buffers.seq_lens,
            runner.max_num_tokens,
            compiled=next(iter(canaries)).backend == "triton",
        )
        self.axes = Axes(runner, self.table.rows) if checks_axes else None
        shape = (runner.max_num_reqs, runner.num_speculative_steps + 2, 2)
        groups = [group for each in canaries.values() for group in each]
        self._carried = {group.index: torch.zeros(shape, dtype=torch.int64, device=runner.device) for group in groups}
        self._open: dict[int, list[AbstractContextManager[None]]] = {}
        self._rows = b""
        self._state_writes: dict[Group, torch.Tensor] = {}

    def seat(self, batch: Any) -> None:
        """Note each request's row in vLLM's tables. From one decode step to the next they seldom change."""
        if (rows := batch.idx_mapping_np.tobytes()) != self._rows:
            self._rows = rows
            self.table.rows[: batch.num_reqs] = batch.idx_mapping[: batch.num_reqs]

    def read_expected(self, tokens: int) -> torch.Tensor:
        self.table.read(self.table.rows[: min(tokens, self._most_requests)])
        return self.table.expected

    def before(self, tokens: int, ids: torch.Tensor | None = None, digests: Sequence[torch.Tensor] = ()) -> None:
        """Check the states that the forward will load. `ids` replace its tokens, and `digests` go by group."""
        self._open[tokens] = []
        for canary, groups in self._canaries.items():
            if groups[0].is_state:
                batches = [
                    self._state_batch(canary, group, self._shared(group, tokens, ids, digests)) for group in groups
                ]
                self._open[tokens].append(step := canary.step(*batches))
                step.__enter__()

    def checkpoint(self, block_size: int, rows: torch.Tensor, offsets: torch.Tensor, columns: torch.Tensor) -> None:
        """In the forward that `before` has begun, these requests also leave a state so many tokens in, unless 0."""
        for group, slots in self._state_writes.items():
            if group.block_size == block_size:
                blocks = self._tables.input_block_tables[group.index][rows, columns].long()
                tokens = self._buffers.query_start_loc[rows].long() + offsets - 1
                slots.scatter_(0, tokens.masked_fill(offsets == 0, len(slots) - 1), blocks)

    def after(self, tokens: int, ids: torch.Tensor | None = None, digests: Sequence[torch.Tensor] = ()) -> None:
        """The forward is launched and sampling is not, so every buffer still describes it."""
        if ids is None:  # else the stand-ins are among them by now
            self.read_expected(tokens)
        for step in self._open.pop(tokens, ()):
            step.__exit__(None, None, None)
        rotary = {"positions": self.axes.positions(tokens)} if self.axes else {}
        for canary, groups in self._canaries.items():
            if not groups[0].is_state:
                batches = [self._batch(group, self._shared(group, tokens, ids, digests) | rotary) for group in groups]
                with canary.step(*batches):
                    pass

    def _shared(self, group: Group, tokens: int, ids: torch.Tensor | None, digests: Sequence[torch.Tensor]) -> Any:
        buffers, requests = self._buffers, len(digests[0]) if digests else min(tokens, self._most_requests)
        return {
            "query_start_loc": buffers.query_start_loc[: requests + 1],
            "seq_lens": buffers.seq_lens[:requests],
            "input_ids": buffers.input_ids[:tokens] if ids is None else ids,
            "positions": buffers.positions[:tokens],
            "expected_tokens": self.table.expected[:tokens],
            "prefix_digests": digests[group.index] if digests else None,
            "carried_digests": self._carried[group.index],
            "carried_rows": self.table.rows[:requests],
        }

    def _batch(self, group: Group, shared: dict[str, Any]) -> Batch:
        if group.chunk:
            shared["read_from"] = _prefix_lens(shared) // group.chunk * group.chunk
        return Batch.from_block_table(
            block_table=self._tables.input_block_tables[group.index],
            page_size=group.block_size,
            slot_mapping=self._tables.slot_mappings[group.index, : len(shared["input_ids"])],
            sliding_window=group.window,
            **shared,
        )

    def _state_batch(self, canary: Canary, group: Group, shared: dict[str, Any]) -> StateBatch:
        """With prefix caching, the state lies in the block of its last token, and vLLM copies it on at each edge."""
        lengths, prefixes, tokens = shared["seq_lens"], _prefix_lens(shared), len(shared["input_ids"])
        table = self._tables.input_block_tables[group.index][: len(lengths)]

        def block_after(length: torch.Tensor) -> torch.Tensor:
            column = (length.long() - 1).clamp(min=0) // group.block_size * self._caches_states
            return table.gather(1, column.clamp(max=table.shape[1] - 1)[:, None]).view(-1).long()

        blocks, continues = block_after(lengths), prefixes > 0
        if self._caches_states:
            moved = continues & ((sources := block_after(prefixes)) != blocks)
            canary.copy(sources.masked_fill(~moved, -1), blocks.masked_fill(~moved, -1))
        # Only each request's last token leaves a state. Padding goes to a spare place past the end.
        last = (shared["query_start_loc"][1:].long() - 1).masked_fill(lengths == 0, tokens).clamp(0, tokens)
        slots = self._state_writes[group] = blocks.new_full((tokens + 1,), -1).scatter_(0, last, blocks)
        absent: dict[str, Any] = dict.fromkeys(("req_pool_indices", "prefix_lens", "extend_seq_lens"))
        return StateBatch(
            state_slots=blocks.masked_fill(~continues, -1), out_cache_loc=slots[:tokens], **absent, **shared
        )


def _prefix_lens(shared: dict[str, Any]) -> torch.Tensor:
    return shared["seq_lens"] - shared["query_start_loc"].diff()
