"""Describes a forward to the canaries.

The overlap scheduler may rewrite `req_to_token` once attention has read it. So every check of the table is launched
before the forward, and only the new slots are read after it. A decode step whose lists are known leaves the table
alone, and is checked through those, after the forward.

Each kind of step has a `begin`, which returns what to call when the forward has been launched.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch

from kvcanary import Batch, Canary, StateBatch
from kvcanary.serving.captured_checks import CapturedChecks
from kvcanary.serving.windows import WindowList

from . import release
from .mrope import AXES, MropeCheck
from .pools import CacheSurvey, CheckedPool
from .release import FlatList, PrefillChunk, SglangBatch, SglangForward, SglangPool, SglangScheduler, StateCheckpoints
from .requests import ServedRequests
from .trees import parents_of

BatchFields = dict[str, Any]  # those that every kind of batch has
EndOfStep = Callable[[bool], None]  # it is told whether the forward ran in one of SGLang's graphs
OpenSteps = list[AbstractContextManager[None]]


class PoolBatches:
    """Turns a step's fields into each pool's own batch, and keeps the digests that pass from step to step."""

    def __init__(
        self, scheduler: SglangScheduler, found: CacheSurvey, canaries: Mapping[CheckedPool[SglangPool], Canary]
    ) -> None:
        self.scheduler, self.found = scheduler, found
        self._draft = canaries[found.draft] if found.draft else None
        self.canaries = canaries = {pool: canaries[pool] for pool in found.served_pools}
        # Of the last forward, in an engine that speculates. `open` must not set this, since a capture calls it too.
        self.new_slots: torch.Tensor | None = None
        full, self._table = canaries[found.full], scheduler.table
        self.rows, self.device = len(self._table), full.device
        shape = (len(canaries), self.rows, scheduler.most_drafts, 2)
        self.carried = torch.zeros(shape, dtype=torch.int64, device=self.device)
        self.carried_in = dict(zip(canaries, self.carried, strict=True))
        self.mrope = MropeCheck(self.rows, self.device) if found.checks_mrope else None
        self._own_states = torch.zeros(self.rows, dtype=torch.int32, device=self.device)
        if found.window:
            self.window_slots, self._window = scheduler.window_slots(), scheduler.window()
            most_tokens, compiled = found.window.spec.num_slots, full.backend == "triton"
            self._window_list = WindowList(self._table, self.window_slots, self._window, most_tokens, compiled)

    def open(
        self,
        pools: Iterable[CheckedPool[SglangPool]],
        fields: BatchFields,
        state_writes: Callable[[torch.Tensor], torch.Tensor] | None = None,
        early: bool = True,
    ) -> OpenSteps:
        """`state_writes` gives each token's write slot from each request's state slot, where they differ."""
        steps = []
        if self._draft:  # first, since the steps replace the carried digests
            carried = self.carried_in[self.found.full]
            self._draft.verify(Batch(req_to_token=self._table, carried_digests=carried, **fields))
        for pool in pools:
            own = fields | {"carried_digests": self.carried_in[pool]}
            if pool is self.found.full:
                batch: Batch | StateBatch = Batch(req_to_token=self._table, **own)
            elif pool is self.found.window:
                batch = self._of_window(own)
            else:
                batch = self._of_states(own, state_writes)
            steps.append(step := self.canaries[pool].step(batch, early=early))
            step.__enter__()
        return steps

    def _of_window(self, fields: BatchFields) -> Batch:
        rows, listed = fields["req_pool_indices"], self._window_list
        listed.fill(rows, fields["prefix_lens"], fields["extend_seq_lens"])
        fields["out_cache_loc"] = self.window_slots[fields["out_cache_loc"]]
        bounds = listed.bounds[: len(rows) + 1]
        return Batch(req_to_token=listed.slots, kv_indptr=bounds, sliding_window=self._window, **fields)

    def _of_states(self, fields: BatchFields, writes: Callable[[torch.Tensor], torch.Tensor] | None) -> StateBatch:
        rows = fields["req_pool_indices"]
        own = torch.index_select(self.scheduler.state_slots(), 0, rows, out=self._own_states[: len(rows)])
        return StateBatch(state_slots=own, **fields | {"out_cache_loc": writes(own) if writes else own})

    def own_states(self, count: int) -> torch.Tensor:
        """The state slots of the last step's requests."""
        return self._own_states[:count]

    def carry(self, row: int, length: int, digest: int) -> None:
        """A request whose first `length` tokens were computed elsewhere takes this row."""
        self.carried[:, row] = 0
        entry = self.carried[:, row, (length - 1) % self.scheduler.most_drafts]
        entry[:, 0], entry[:, 1] = length, digest

    def follow_checkpoints(self, checkpoints: StateCheckpoints, are_copies: bool) -> None:
        """The step that has just ended left these requests' final states in a second slot too."""
        assert self.found.states
        canary, own = self.canaries[self.found.states], self.own_states(len(checkpoints.taken))
        canary.restore(checkpoints.slots.masked_fill(~checkpoints.taken, -1), canary.save(own), check_bytes=are_copies)


def _close(steps: OpenSteps) -> None:
    for step in steps:
        step.__exit__(None, None, None)


class PrefillSteps:
    def __init__(self, batches: PoolBatches, served: ServedRequests) -> None:
        self._batches, self._served = batches, served

    def begin(self, batch: SglangBatch, forward: SglangForward, chunks: list[PrefillChunk], loads: bool) -> EndOfStep:
        """With `loads`, some of the prefix arrives from the host during the forward, so all is checked after it."""
        batches, fields = self._batches, release.prefill_fields(forward)
        expected = self._served.expectations(chunks, release.decoding_count(batch), batches.device)
        fields |= {"prefix_digests": expected.digests, "expected_tokens": expected.tokens}
        if batches.mrope:
            fields["positions"] = batches.mrope.of_prefill(chunks, fields, release.mrope_positions(forward))
        if loads:
            copies = {name: fields[name].clone() for name in ("input_ids", "positions")}  # a model may change these
            return partial(self._check_after_loads, fields | copies)
        if batches.found.states:
            return self._begin_with_states(forward, fields)
        steps = batches.open(batches.canaries, fields)
        return lambda ran_in_a_graph: _close(steps)

    def _check_after_loads(self, fields: BatchFields, ran_in_a_graph: bool) -> None:
        _close(self._batches.open(self._batches.canaries, fields, early=False))
        self._batches.scheduler.hold_scheduler_for_whole_forward()

    def _begin_with_states(self, forward: SglangForward, fields: BatchFields) -> EndOfStep:
        """A request's last token leaves its state where it loaded it. Any token may also leave a checkpoint."""
        counts, tokens = fields["extend_seq_lens"], len(fields["input_ids"])
        ends, checkpoints = counts.cumsum(0), release.prefill_checkpoints(forward)
        writes = counts.new_full((tokens + 1,), -1, dtype=torch.int32)  # the last place takes what is not wanted
        if checkpoints:
            seen = release.checkpoint_lengths(forward)
            inside = checkpoints.taken & (seen > 0) & (seen < counts)
            writes.scatter_(0, torch.where(inside, ends - counts + seen - 1, tokens), checkpoints.slots.int())
            checkpoints = checkpoints._replace(taken=checkpoints.taken & (seen == counts))
        batches = self._batches
        steps = batches.open(batches.canaries, fields, lambda own: writes.scatter_(0, ends - 1, own)[:tokens])

        def end(ran_in_a_graph: bool) -> None:
            _close(steps)
            if checkpoints:  # another kernel writes these, and need not round as the first did
                batches.follow_checkpoints(checkpoints, are_copies=False)

        return end


class VerifySteps:
    """Those in which the served model judges drafts."""

    def __init__(self, batches: PoolBatches) -> None:
        self._batches = batches
        self._last_tree: BatchFields | None = None

    def begin(self, forward: SglangForward) -> EndOfStep:
        fields, self._last_tree = release.verify_fields(forward), None
        if tree := release.draft_tree(forward):
            fields["parents"] = parents_of(*tree)
            self._last_tree = fields
        # The drafts' states go to scratch memory, and none is kept until the step has been judged.
        no_states = partial(torch.full_like, fields["out_cache_loc"], -1)
        steps = self._batches.open(self._batches.canaries, fields, lambda own: no_states(dtype=own.dtype))
        return lambda ran_in_a_graph: _close(steps)

    def follow_move(self, pool: CheckedPool[SglangPool], targets: torch.Tensor, sources: torch.Tensor) -> None:
        """The accepted path of a draft tree has moved to the front of its request's new slots."""
        batches, canary = self._batches, self._batches.canaries[pool]
        canary.copy(sources, targets)
        if pool is batches.found.full and (tree := self._last_tree):
            # A step carries no digest out of a tree, since it does not know the path.
            rows, depth = tree["req_pool_indices"][:, None], batches.scheduler.most_drafts
            _heads, chains, _fingerprints, _writers = canary.save(tree["out_cache_loc"]).unbind(1)
            chains = chains.view(len(rows), -1)
            positions = tree["prefix_lens"][:, None] + torch.arange(chains.shape[1], device=batches.device)
            batches.carried[:, rows, positions % depth] = torch.stack([positions + 1, chains], 2)


class _StagedDecode(NamedTuple):
    """A decode step's inputs, in memory that captured checks can read. Zeros are padding."""

    slots: torch.Tensor  # this and the next four are those of `release.decode_inputs`
    rows: torch.Tensor
    lengths: torch.Tensor
    tokens: torch.Tensor
    positions: torch.Tensor
    window_slots: torch.Tensor


class DecodeSteps:
    """The host does the same few things for each, whatever the size of the batch."""

    def __init__(self, batches: PoolBatches) -> None:
        self._batches, self._mrope, found = batches, batches.mrope, batches.found
        self._lists, self._has_states = found.lists, found.states is not None
        self._listed = found.attention_pools if found.lists else []
        self._unlisted = [pool for pool in found.served_pools if pool not in self._listed]
        self._lists_a_window = found.window in self._listed
        height = len(_StagedDecode._fields) + (AXES if self._mrope else 0)
        self._buffer = torch.zeros((height, batches.rows), dtype=torch.int64, device=batches.device)
        self._ones = torch.ones(batches.rows, dtype=torch.int64, device=batches.device)
        self._size, self._had_beams = batches.rows, False
        self._resize(0)
        self._open: dict[int, OpenSteps] = {}  # by size: a captured step stays alive until its end is captured too
        self._graph_buffer = self._lists.graph_buffer() if self._lists else None
        self._table_checks: CapturedChecks | None = None
        self._list_checks: CapturedChecks | None = None
        captures = batches.device.type == "cuda" and batches.canaries[found.full].backend == "triton"
        with torch.inference_mode():  # a capture writes to torch's generator, which may have been set up in this mode
            if self._unlisted:
                self._table_checks = CapturedChecks(self._open_unlisted, self._close_unlisted, batches.rows, captures)
            if self._lists and self._graph_buffer is not None:
                lists = self._lists.in_graphs()
                most = min(batches.rows, len(lists[0].bounds) - 1)
                self._list_checks = CapturedChecks(None, partial(self._check_lists, lists), most, captures)

    def begin(self, batch: SglangBatch, forward: SglangForward) -> EndOfStep:
        if (has_beams := release.batch_has_beams(batch)) or self._had_beams:
            self._forget_rows()
            self._had_beams = has_beams
        if (size := release.request_count(forward)) != self._size:
            self._resize(size)
        given = release.decode_inputs(forward)
        if self._mrope:
            given += release.mrope_positions(forward).unbind()
        torch._foreach_copy_(self._targets, given)
        if self._lists_a_window:  # the scheduler may rewrite this mapping too
            torch.index_select(self._batches.window_slots, 0, self._staged.slots, out=self._staged.window_slots)
        if self._table_checks:
            self._table_checks.before(size)
        if self._has_states and (checkpoints := release.decode_checkpoints(batch, forward)):
            return partial(self._end_with_checkpoints, checkpoints)
        return self._end

    def _end(self, ran_in_a_graph: bool) -> None:
        if self._table_checks:
            self._table_checks.after(self._size)
        if not (lists := self._lists):
            return
        if not ran_in_a_graph:
            self._check_lists(lists.of_last_eager_forward(), self._size)
        elif self._list_checks and lists.graph_buffer() is self._graph_buffer:
            self._list_checks.after(self._size)
        else:  # our graphs hold the addresses of buffers that SGLang has replaced
            self._list_checks = self._graph_buffer = None
            self._check_lists(lists.in_graphs(), self._size)

    def _end_with_checkpoints(self, checkpoints: StateCheckpoints, ran_in_a_graph: bool) -> None:
        self._end(ran_in_a_graph)
        self._batches.follow_checkpoints(checkpoints, are_copies=True)

    def _forget_rows(self) -> None:
        """Beams trade rows, and leave behind what was carried for them."""
        self._batches.carried.zero_()
        if self._mrope:
            self._mrope.forget()

    def _resize(self, size: int) -> None:
        if size < self._size:
            self._buffer[:, size : self._size].zero_()
        self._size = size
        self._staged, axes = self._view(size)
        *inputs, _window_slots = self._staged
        self._targets = [*inputs, *axes]

    def _view(self, size: int) -> tuple[_StagedDecode, torch.Tensor]:
        """Also M-RoPE's axes, which have no rows in a model without them."""
        named = len(_StagedDecode._fields)
        return _StagedDecode(*self._buffer[:named, :size]), self._buffer[named:, :size]

    def _fields(self, staged: _StagedDecode, axes: torch.Tensor | None) -> BatchFields:
        positions = staged.positions
        if self._mrope and axes is not None:
            positions = self._mrope.of_decode(staged.rows, positions, axes)
        return {
            "req_pool_indices": staged.rows,
            "prefix_lens": staged.lengths - 1,
            "extend_seq_lens": self._ones[: len(staged.rows)],
            "input_ids": staged.tokens,
            "positions": positions,
            "out_cache_loc": staged.slots,
        }

    def _open_unlisted(self, size: int) -> None:
        staged, axes = self._view(size)
        fields = self._fields(staged, None if self._listed else axes)  # the axes are checked once, with the lists
        self._open[size] = self._batches.open(self._unlisted, fields)

    def _close_unlisted(self, size: int) -> None:
        _close(self._open.pop(size))

    def _check_lists(self, lists: list[FlatList], size: int) -> None:
        """Past the real requests the bounds may be stale. Those rows are padding, so theirs count for nothing."""
        batches, (staged, axes) = self._batches, self._view(size)
        fields = self._fields(staged, axes)
        for pool, (slots, bounds, window) in zip(self._listed, lists, strict=True):
            writes = staged.slots if pool is batches.found.full else staged.window_slots
            own: BatchFields = fields | {"out_cache_loc": writes, "carried_digests": batches.carried_in[pool]}
            batch = Batch(req_to_token=slots, kv_indptr=bounds[: size + 1], sliding_window=window, **own)
            with batches.canaries[pool].step(batch):
                pass
