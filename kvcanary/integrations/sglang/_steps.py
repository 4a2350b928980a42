"""Describes a forward to the canaries.

The overlap scheduler may rewrite `req_to_token` once attention has read it. So every check of the table is launched
before the forward, and only the new slots are read after it. A decode step whose lists are known leaves the table
alone, and is checked through those, after the forward.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from kvcanary import Batch, Canary, StateBatch
from kvcanary.serving.captured_checks import CapturedChecks
from kvcanary.serving.windows import WindowList

from ._lists import FlatList
from ._mrope import AXES, Axes
from ._pools import Pool, Survey
from ._requests import expectations
from ._trees import parents_of

Fields = dict[str, Any]  # those that every kind of batch has


class Steps:
    def __init__(self, runner: Any, found: Survey, canaries: dict[Pool, Canary], most_drafts: int) -> None:
        self._runner, self._found, self._canaries = runner, found, canaries
        self._table, full = runner.req_to_token_pool.req_to_token, canaries[found.full]
        rows, self._device = len(self._table), full.device
        self._carried = torch.zeros((len(canaries), rows, most_drafts, 2), dtype=torch.int64, device=self._device)
        self._carried_in = dict(zip(canaries, self._carried, strict=True))
        if found.window:
            self._mapping = runner.token_to_kv_pool.full_to_swa_index_mapping
            self._window = runner.sliding_window_size + 1  # SGLang's does not count the query
            most_tokens = canaries[found.window].num_slots
            self._list = WindowList(self._table, self._mapping, self._window, most_tokens, full.backend == "triton")
        self._axes = Axes(rows, self._device) if found.checks_axes else None
        # A decode step's slots in a listed window; slots, rows, lengths, tokens, positions and axes. Zeros are padding.
        self._staged = torch.zeros((6 + AXES * found.checks_axes, rows), dtype=torch.int64, device=self._device)
        self._in_use = list(self._staged[:, :0])
        self._ones = torch.ones(rows, dtype=torch.int64, device=self._device)
        self._state_slots = torch.zeros(rows, dtype=torch.int32, device=self._device)
        self._open: dict[int | None, list[AbstractContextManager[None]]] = {}
        self._decoding, self._had_beams = 0, False
        self._late: Fields | None = None
        self._tree: Fields | None = None
        self._checkpoints: tuple[torch.Tensor, torch.Tensor, bool] | None = None
        captures = self._device.type == "cuda" and full.backend == "triton"
        self._listed = [pool for pool in (found.full, found.window) if pool and found.lists]
        self._unlisted = [pool for pool in canaries if pool not in self._listed]
        self._graph_buffer = found.lists.graph_buffer() if found.lists else None
        self._list_replays: CapturedChecks | None = None
        with torch.inference_mode():  # a capture writes to torch's generator, which may have been set up in this mode
            self._replays = CapturedChecks(self._begin_decode, self._end, rows, captures) if self._unlisted else None
            if found.lists and self._graph_buffer is not None:
                lists = found.lists.in_graphs()
                most = min(rows, len(lists[0].bounds) - 1)
                self._list_replays = CapturedChecks(None, partial(self._check_lists, lists), most, captures)

    def before(self, batch: Any, forward: Any, late: bool) -> None:
        """`batch` is the scheduler's, and `forward` the runner's. With `late`, all is left to `after`."""
        self._tree, self._decoding = None, 0
        if forward.forward_mode.is_decode():
            if batch.beam_tail is not None or self._had_beams:  # beams trade rows, and leave their digests behind
                self._had_beams = batch.beam_tail is not None
                self._carried.zero_()
                if self._axes:
                    self._axes.forget()
            self._stage(forward)
            self._decoding = forward.batch_size
            if self._replays:
                self._replays.before(self._decoding)
            if self._found.states and any(batch.mamba_track_mask_cpu or ()):
                self._checkpoints = (forward.mamba_track_mask, forward.mamba_track_indices, True)
            return
        fields = {name: getattr(forward, name) for name in ("req_pool_indices", "input_ids", "positions")}
        fields["out_cache_loc"] = forward.out_cache_loc
        if forward.forward_mode.is_target_verify():
            drafts = forward.spec_info
            counts = self._ones[: forward.batch_size] * drafts.draft_token_num
            fields |= {"prefix_lens": forward.seq_lens, "extend_seq_lens": counts}
            if drafts.topk > 1:
                fields["parents"] = parents_of(drafts.retrieve_next_token, drafts.retrieve_next_sibling)
                self._tree = fields
        else:
            fields |= {"prefix_lens": forward.extend_prefix_lens, "extend_seq_lens": forward.extend_seq_lens}
            fields["prefix_digests"], fields["expected_tokens"] = expectations(batch, self._device)
            if self._axes:
                fields["positions"] = self._axes.of_prefill(batch, forward)
        if late:  # a model may change these two in place
            self._late = fields | {name: fields[name].clone() for name in ("input_ids", "positions")}
        else:
            self._begin(None, fields, forward)

    def after(self, forward: Any, ran_in_a_graph: bool) -> None:
        if self._decoding:
            self._end_decode(self._decoding, ran_in_a_graph)
        elif self._late:
            fields, self._late = self._late, None
            self._begin(None, fields, forward, early=False)
            self._end(None)
            self._runner.shared_read_done_event = None  # so that the scheduler waits for these reads too
        else:
            self._end(None)
        if self._checkpoints and self._found.states:
            (mask, slots, is_copy), self._checkpoints = self._checkpoints, None
            canary, own = self._canaries[self._found.states], self._state_slots[: len(mask)]
            canary.restore(slots.masked_fill(~mask, -1), canary.save(own), check_bytes=is_copy)

    def _stage(self, forward: Any) -> None:
        """One launch, or two with a listed window, whatever the size of the batch."""
        if (size := forward.batch_size) != (last := len(self._in_use[0])):
            if size < last:
                self._staged[:, size:last].zero_()
            self._in_use = list(self._staged[:, :size])
        given = [forward.out_cache_loc, forward.req_pool_indices, forward.seq_lens, forward.input_ids]
        given += [forward.positions, *(forward.mrope_positions if self._axes else ())]
        torch._foreach_copy_(self._in_use[1:], given)
        if len(self._listed) > 1:  # the scheduler may rewrite the mapping too
            torch.index_select(self._mapping, 0, self._in_use[1], out=self._in_use[0])

    def _decode_fields(self, size: int, with_axes: bool) -> Fields:
        slots, rows, lengths, tokens, positions = self._staged[1:6, :size]
        if self._axes and with_axes:
            positions = self._axes.of_decode(rows, positions, self._staged[6:, :size])
        fields = {"req_pool_indices": rows, "prefix_lens": lengths - 1, "extend_seq_lens": self._ones[:size]}
        return fields | {"input_ids": tokens, "positions": positions, "out_cache_loc": slots}

    def _begin_decode(self, size: int) -> None:
        self._begin(size, self._decode_fields(size, with_axes=not self._listed))

    def _end_decode(self, size: int, ran_in_a_graph: bool) -> None:
        if self._replays:
            self._replays.after(size)
        if not (lists := self._found.lists):
            return
        if not ran_in_a_graph:
            self._check_lists(lists.of_last_eager_forward(), size)
        elif self._list_replays and lists.graph_buffer() is self._graph_buffer:
            self._list_replays.after(size)
        else:  # ours hold the addresses of buffers that SGLang has replaced
            self._list_replays = self._graph_buffer = None
            self._check_lists(lists.in_graphs(), size)

    def _check_lists(self, lists: list[FlatList], size: int) -> None:
        """Past the real requests the bounds may be stale. Those rows are padding, so theirs count for nothing."""
        fields = self._decode_fields(size, with_axes=True)
        for pool, (slots, bounds, window) in zip(self._listed, lists, strict=True):
            writes = fields["out_cache_loc"] if pool is self._found.full else self._staged[0, :size]
            own: Fields = fields | {"out_cache_loc": writes, "carried_digests": self._carried_in[pool]}
            batch = Batch(req_to_token=slots, kv_indptr=bounds[: size + 1], sliding_window=window, **own)
            with self._canaries[pool].step(batch):
                pass

    def _begin(self, key: int | None, fields: Fields, prefill: Any = None, early: bool = True) -> None:
        """`key` is the size of a decode step. A captured one's tensors stay alive until its end is captured too."""
        self._open[key] = []
        for pool in self._canaries if key is None else self._unlisted:
            own = fields | {"carried_digests": self._carried_in[pool]}
            if pool is self._found.full:
                batch: Batch | StateBatch = Batch(req_to_token=self._table, **own)
            else:
                batch = self._windowed(own) if pool is self._found.window else self._stateful(own, prefill)
            self._open[key].append(step := self._canaries[pool].step(batch, early=early))
            step.__enter__()

    def _end(self, key: int | None) -> None:
        for step in self._open.pop(key):
            step.__exit__(None, None, None)

    def _windowed(self, fields: Fields) -> Batch:
        rows, listed = fields["req_pool_indices"], self._list
        listed.fill(rows, fields["prefix_lens"], fields["extend_seq_lens"])
        fields["out_cache_loc"] = self._mapping[fields["out_cache_loc"]]
        bounds = listed.bounds[: len(rows) + 1]
        return Batch(req_to_token=listed.slots, kv_indptr=bounds, sliding_window=self._window, **fields)

    def _stateful(self, fields: Fields, prefill: Any) -> StateBatch:
        """A request's last token leaves its state where it loaded it. Any token may also leave a checkpoint."""
        rows, counts, tokens = fields["req_pool_indices"], fields["extend_seq_lens"], len(fields["input_ids"])
        slot_of = self._runner.req_to_token_pool.req_index_to_mamba_index_mapping
        own = slots = torch.index_select(slot_of, 0, rows, out=self._state_slots[: len(rows)])
        if prefill is not None:
            ends, slots = counts.cumsum(0), own.new_full((tokens + 1,), -1)  # the last place takes what is not wanted
            if any(prefill.mamba_prefill_track_mask_cpu or ()):
                mask, tracks = prefill.mamba_track_mask, prefill.mamba_track_indices
                kept = prefill.mamba_track_aligned_lens()  # how many of the new tokens the checkpoint has seen
                within = mask & (kept > 0) & (kept < counts)
                slots.scatter_(0, torch.where(within, ends - counts + kept - 1, tokens), tracks.to(slots.dtype))
                # Another kernel writes these, and need not round as the first did.
                self._checkpoints = (mask & (kept == counts), tracks, False)
            slots = slots.scatter_(0, ends - 1, own)[:tokens]
        return StateBatch(state_slots=own, **fields | {"out_cache_loc": slots})

    def follow_move(self, pool: Pool, targets: torch.Tensor, sources: torch.Tensor) -> None:
        """The accepted path of a draft tree has moved to the front of its request's new slots."""
        self._canaries[pool].copy(sources, targets)
        if pool is self._found.full and (tree := self._tree):
            # A step carries no digest out of a tree, since it does not know the path.
            rows, depth = tree["req_pool_indices"][:, None], self._carried.shape[2]
            chains = self._canaries[pool].save(tree["out_cache_loc"])[:, 1].view(len(rows), -1)
            columns = tree["prefix_lens"][:, None] + torch.arange(chains.shape[1], device=self._device)
            self._carried[:, rows, columns % depth] = torch.stack([columns + 1, chains], 2)
