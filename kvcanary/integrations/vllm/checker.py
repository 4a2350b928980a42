"""In each worker: tells the canaries of every forward, and of what becomes of the pool's blocks between forwards."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from kvcanary import Canary, Reason, Violation
from kvcanary.digest import record_of_state
from kvcanary.serving.captured_checks import CapturedChecks
from kvcanary.serving.guard import Guard
from kvcanary.serving.pages import PageQueue, forget_records
from kvcanary.serving.requests import Standing
from kvcanary.serving.uploads import slots_of, upload

from .digests import FirstDigests
from .notes import RequestKV, StepNotes
from .pools import PoolPlan
from .recording import record
from .release import NULL_BLOCK, CacheGroup, Checkpoints, ForwardBatch, ScheduledStep, VllmWorker, adapter_of
from .states import DraftedStates
from .steps import Extras, ForwardChecks
from .weights import StaleHit, Weights, WeightsVersion


class PoolChecker:
    """A step calls `before_step`, then `before_forward` if it has one, and then `after_step`."""

    def __init__(
        self, worker: VllmWorker, guard: Guard, plan: PoolPlan, canaries: dict[Canary, list[CacheGroup]]
    ) -> None:
        self._worker, self._guard, self._canaries = worker, guard, canaries
        self._state_groups = [group for group in plan.checked if group.is_state]
        self._checks = checks = ForwardChecks(worker, canaries, plan.checks_axes)
        self._digests = FirstDigests(worker.num_groups, worker.device)
        self.weights = Weights(worker, plan.known, guard.patches, guard.settings.allow_stale_weights)
        self._pages = [PageQueue(canary, groups[0].page_size) for canary, groups in canaries.items()]
        # A block's records go stale when other layers take it, or it is zeroed or loaded. Otherwise the next write
        # replaces them in time, and a decode step is spared the upload.
        options = guard.settings.checks()
        is_shared = len(canaries) > 1 or len(plan.checked) < worker.num_groups
        is_tracked = options.track_allocations or options.poison
        self._follows_pages = is_shared or is_tracked or worker.zeroes_blocks or worker.has_connector
        captures = worker.device.type == "cuda" and next(iter(canaries)).backend == "triton"
        before = checks.before if self._state_groups else None
        self._captured = CapturedChecks(before, checks.after, worker.most_tokens, captures)
        # With drafts and a prefix cache, states also move after sampling.
        self._drafted = checks.states if isinstance(checks.states, DraftedStates) and worker.caches_prefixes else None
        if self._drafted:
            self._after_sampling = CapturedChecks(
                None, self._drafted.follow_cached_states, worker.most_requests, captures
            )
        self.caches_states_late = self._drafted is not None and not worker.is_last_stage
        self._postponed: Callable[[], None] | None = None

        self._tokens: int | None = None  # of the forward whose checks have begun, if there is one
        self._extras: Extras | None = None  # of that forward, unless the captured checks will do
        self._copies: list[tuple[int, int]] | None = None  # that the step has yet to make
        self._is_in_a_step = False  # and not in a hidden one
        self._was_hidden = False  # whether the last forward was
        self._is_settled = False  # whether the guard has been idle since the last step or audit
        # Of each request that has had a forward and has not finished: what computed its KV, or None for a mixture.
        self.versions: dict[str, WeightsVersion | None] = {}
        self.standings: dict[str, Standing] = {}  # of those, and of the requests whose first load has arrived
        self._audited: set[str] = set()  # requests that have finished, though no step has said so yet

    # Each step

    def before_step(self, step: ScheduledStep, notes: StepNotes) -> None:
        if self.weights.may_have_changed and (step.total_num_scheduled_tokens or notes.starts_a_load or notes.arrived):
            self.weights.look_for_change()
            for canary in self._canaries:
                canary.accept_constants()
        if not notes.is_plain:
            self._take_in(step, notes)
        self._copies, self._tokens, self._is_in_a_step = step.kv_cache_block_copies, None, True

    def _take_in(self, step: ScheduledStep, notes: StepNotes) -> None:
        if step.finished_req_ids or step.preempted_req_ids:
            self.let_go(step.finished_req_ids, step.preempted_req_ids or ())
        if notes.traffic:
            record(self._guard, step, notes.traffic, notes.identities)
        if not self.versions and step.scheduled_new_reqs and self._guard.settings.recompute != 0:
            self.weights.look_after_idling()
        for request in step.scheduled_new_reqs:
            self._digests.admit(request, notes.identities[request.req_id])
            self._audited.discard(request.req_id)
            self.standing_of(request.req_id)
            if self._checks.axes:
                self._checks.axes.admit(request)
        self.once_states_are_cached(lambda: self._follow_blocks_and_loads(notes))

    def _follow_blocks_and_loads(self, notes: StepNotes) -> None:
        if notes.arrived or notes.pages:
            self.follow_blocks(notes)
        if notes.arriving:  # the forward's states are checked ahead of it, and so of these loads
            with self._guard.lock:
                self._adopt(notes.arriving, attention=False)
        # Even a load that the forward waits for may use RDMA or a stream of its own, and so overtake the audits,
        # sketches and receipts that have yet to read what its blocks held.
        if notes.starts_a_load:
            with self._guard.lock:
                next(iter(self._canaries)).wait()

    def once_states_are_cached(self, work: Callable[[], None]) -> None:
        """A pipeline's early stage begins a step by copying states into full blocks, also from blocks that are free."""
        if self.caches_states_late:
            self._postponed = work
        else:
            work()

    def after_late_caching(self, *args: Any, **kwargs: Any) -> None:
        work, self._postponed = self._postponed, None
        if work:
            work()

    def standing_of(self, name: str) -> Standing:
        """A request gets one with its first load or forward, and keeps it when it is preempted."""
        if name not in self.standings:
            self.standings[name] = self._guard.new_standing(name)
        return self.standings[name]

    def before_forward(self, _: None, batch: ForwardBatch, *args: Any, **kwargs: Any) -> None:
        self._was_hidden = not self._is_in_a_step
        if self._was_hidden:
            self._is_settled = False  # `after_step` says so of a real one
            return
        guard = self._guard
        with guard.lock:
            if self._copies:
                self._follow_copies(self._copies)
            if guard.wants_a_fault() and not batch.has_prefill:
                self._plant()
            guard.begin_step(batch.req_ids.__getitem__)
            self._checks.note_rows(batch)
            may_need_extras = batch.has_prefill or self._digests.admitted or self._checks.axes
            self._extras = self._begin_with_extras(batch) if may_need_extras else None
            self._tokens = batch.num_tokens
            if self._state_groups and self._extras is None:
                self._captured.before(batch.num_tokens)

    def _begin_with_extras(self, batch: ForwardBatch) -> Extras | None:
        """Begin the forward's checks if they need more than the captured ones read. If they do not, return None."""
        digests, checks, tokens = self._digests, self._checks, batch.num_tokens
        if batch.has_prefill:
            self._guard.prefilling({row: batch.req_ids[row] for row in batch.is_prefilling_np.nonzero()[0].tolist()})
            if self._drafted:
                self._drafted.note_prefills(batch)
        firsts = digests.take(batch) if digests.admitted else ()
        has_stand_ins = digests.stand_ins and batch.has_prefill
        ids = digests.own_ids(batch, checks.read_expected(tokens)) if has_stand_ins else None
        has_image_positions = checks.axes and checks.axes.take_in(batch)
        may_checkpoint = self._state_groups and batch.has_prefill
        if not (firsts or ids is not None or has_image_positions or may_checkpoint):
            return None
        extras = Extras(ids, firsts)
        checks.before(tokens, extras, self._planned_checkpoints(batch) if may_checkpoint else ())
        return extras

    def after_step(self, step: ScheduledStep, notes: StepNotes) -> None:
        guard, self._is_in_a_step, self._is_settled = self._guard, False, False
        with guard.lock:
            if self._copies:
                self._follow_copies(self._copies)
            tokens, self._tokens = self._tokens, None
            if tokens is None:
                if not self._worker.rows:
                    self.idle()
            elif self._extras is None:
                self._captured.after(tokens)
            else:
                for load in notes.arriving:
                    self._adopt([load], states=self._leaves_its_state(load))
                self._checks.after(tokens, self._extras)
            if step.scheduled_new_reqs or self.weights.changes:
                self._follow_weights(step, notes)
            if step.total_num_scheduled_tokens:
                guard.saw_forward()
            guard.poll()

    def idle(self) -> None:
        """vLLM finds itself idle several times after a request, and the next request would wait for each."""
        if not self._is_settled or self._worker.has_connector:  # a connector's news may come between steps
            self._is_settled = True
            self._guard.idle()

    @property
    def follows_sampling(self) -> bool:
        return self._drafted is not None

    def after_accepting(
        self, _: None, rows: torch.Tensor, sampled: object, num_computed_tokens: torch.Tensor | None = None
    ) -> None:
        """With no lengths, vLLM has copied nothing."""
        if self._drafted and num_computed_tokens is not None and len(rows) and not self._was_hidden:
            with self._guard.lock:
                self._drafted.note_sampled(rows)
                self._after_sampling.after(len(rows))
                self._is_settled = False

    def _planned_checkpoints(self, batch: ForwardBatch) -> list[Checkpoints]:
        planned = []
        for group, by_place in self._worker.planned_checkpoints(batch).items():
            offsets, blocks = zip(*by_place.values(), strict=True)
            planned.append(Checkpoints(group, *upload([list(by_place), offsets, blocks], self._worker.device)))
        return planned

    def add_checkpoints(self, plan: Any, planner: Any, *args: Any, **kwargs: Any) -> None:
        """For a release in which the worker plans them, after `before_forward`."""
        if plan is not None and self._tokens is not None:
            for checkpoints in self._worker.read_checkpoints(planner, plan, self._state_groups):
                self._checks.add_checkpoints(checkpoints)

    def _follow_weights(self, step: ScheduledStep, notes: StepNotes) -> None:
        """A request that was in flight when the weights changed may go on with its old KV, after a preemption too."""
        stale = {hit.request.req_id: hit for hit in self.weights.follow(step, notes)}
        allows_stale = self._guard.settings.allow_stale_weights
        # A store's KV has no age. Recomputing finds it out if it is old, unless that is allowed.
        may_load_stale = allows_stale and self._worker.has_connector and self.weights.changes > 0
        for request in step.scheduled_new_reqs:
            name = request.req_id
            if name in stale and name not in self.versions and not allows_stale:
                self._report_stale(stale[name])
            version = self.weights.version(adapter_of(request))
            may_hit_stale = may_load_stale or self.versions.get(name, version) != version
            is_mixed = name in stale or (may_hit_stale and request.num_computed_tokens > 0)
            self.versions[name] = None if is_mixed else version

    def _report_stale(self, hit: StaleHit) -> None:
        name, slot = hit.request.req_id, hit.block * hit.group.page_size
        violation = Violation(
            Reason.STALE_WEIGHTS, self._guard.steps - 1, position=hit.position, slot=slot, request_id=name
        )
        self._guard.found(violation, [block for blocks in hit.request.block_ids for block in blocks])

    def _plant(self) -> None:
        buffers = self._worker.buffers()
        for canary, (group, *_) in self._canaries.items():
            if canary.kv and not group.is_state:
                column, offset = divmod(int(buffers.positions[0]) - 1, group.block_size)
                self._guard.plant(canary, int(buffers.block_tables[group.index][0, column]) * group.block_size + offset)
                return

    # Blocks

    def follow_blocks(self, notes: StepNotes) -> None:
        with self._guard.lock:
            self._adopt(notes.arrived)
            if not self._follows_pages:
                return
            for queue in self._pages:
                for is_allocated, pages in notes.pages:
                    if is_allocated:
                        queue.allocate(pages)
                    else:
                        queue.free(pages)
                queue.flush()

    def overwrite(self, block_ids: tuple[list[int], ...]) -> None:
        """A hidden step is about to write to these blocks, and no canary will follow it."""
        with self._guard.lock:
            if not self._follows_pages:  # else the notes have said that they were allocated
                for queue in self._pages:
                    queue.allocate(block for blocks in block_ids for block in blocks if block != NULL_BLOCK)
                    queue.flush()
            written = [block for group in self._state_groups for block in block_ids[group.index]]
            for canary, (group, *_) in self._canaries.items():
                if group.is_state:
                    forget_records(canary, *upload([slots_of(written, group.page_size)], self._worker.device))

    def _adopt(self, loads: list[RequestKV], attention: bool = True, states: bool = True) -> None:
        """From now on their KV is checked as any is. Whether it arrived right is for the receipts to say."""
        for load in loads:
            for canary, groups in self._canaries.items():
                for group in groups:
                    blocks, salt = load.block_ids[group.index], (*load.salt, group.index)
                    if group.is_state and states:
                        column = self._worker.state_column(group, len(load.tokens))
                        (slot,) = upload([[blocks[column] * group.states_per_block]], self._worker.device)
                        canary.restore(slot, record_of_state(load.tokens, salt), check_bytes=False)
                    elif attention and not group.is_state:
                        (pages,) = upload([blocks], self._worker.device)
                        canary.adopt(pages, load.tokens, salt=salt, start=load.start, page_size=group.page_size)

    def _leaves_its_state(self, load: RequestKV) -> bool:
        """Whether the forward goes on in another block than the one that the load has filled."""
        length = len(load.tokens)
        return self._worker.caches_prefixes and all(length % group.block_size == 0 for group in self._state_groups)

    def _follow_copies(self, copies: list[tuple[int, int]]) -> None:
        self._copies = None
        sources, targets = upload(list(zip(*copies, strict=True)), self._worker.device)
        for canary, groups in self._canaries.items():
            canary.copy(sources, targets, page_size=groups[0].page_size)

    # Requests that end

    def let_go(self, finished: set[str], preempted: Iterable[str]) -> None:
        """The scheduler has freed their blocks, but nothing has written to them yet."""
        names = finished.union(preempted)
        self._audit(names - self._audited)
        self._audited -= names
        for name in finished:
            self.versions.pop(name, None)
            self.standings.pop(name, None)
        for name in names:
            with self._guard.lock:  # the thread that hands tokens out may be explaining an incident
                self._guard.recorder.release(name)
            self._digests.forget(name)
            if self._checks.axes:
                self._checks.axes.forget(name)

    def audit_the_rest(self) -> None:
        """Every request has finished, though the next step, if there is one, has yet to say so."""
        names = self._worker.rows.keys() - self._audited
        self._audit(names)
        self._audited |= names

    def _audit(self, names: set[str]) -> None:
        rows = self._worker.rows
        ended = {name: rows[name] for name in names if name in rows}
        if not (ended and self._guard.settings.exit_audit):
            return
        pages: dict[Canary, dict[Any, list[torch.Tensor]]] = {}
        for canary, groups in self._canaries.items():
            pages[canary] = {name: [] for name in ended}
            for group in groups:
                blocks = [self._worker.blocks_in_row(group.index, row) for row in ended.values()]
                # One copy for all: the rows are about to be given to other requests.
                for name, own in zip(ended, torch.cat(blocks).split(list(map(len, blocks))), strict=True):
                    pages[canary][name].append(own)
        self._guard.audit_exits(pages)
        self._is_settled = False
