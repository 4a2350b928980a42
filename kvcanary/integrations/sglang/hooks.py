"""In each scheduler, which is also a worker: the adapter, and the hooks that follow every forward.

docs/sglang.md has their timeline.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from kvcanary import Canary
from kvcanary.serving.adapter import Survey
from kvcanary.serving.guard import Guard
from kvcanary.serving.optional_checks import OptionalChecks
from kvcanary.serving.pages import forget_records
from kvcanary.serving.settings import Settings
from kvcanary.serving.versions import refuse

from . import hosts, needs, pools, release, release_transfers
from .aborts import RequestAborter
from .drafts import AcceptedStates, DraftKV
from .exits import ExitChecks
from .lifetimes import SlotLifetimes
from .needs import RELEASE
from .read_backs import ReadBacks
from .recompute import Recomputer, start_reruns_on_all_ranks
from .recording import TrafficFeed
from .release import ForwardKind, RankPlace, SglangBatch, SglangForward, SglangRequest, SglangScheduler
from .release_transfers import DraftModel, StateCommits
from .requests import ServedRequests
from .shutdown import WorkFlag
from .steps import DecodeSteps, EndOfStep, PoolBatches, PrefillSteps, VerifySteps
from .transfers import Transfers
from .weights import WeightUpdates

_IDLE_SWEEP_SECONDS = 1
# Settling takes milliseconds, just when a client's next request comes. An engine that does not sleep waits for a lull.
_LULL_SECONDS = 0.02
# Rank 0 settles last, so that it has the other hosts' findings before the launcher may kill it.
_LULL_FOR_OTHER_HOSTS_SECONDS = 0.5

# Looking a member up on its enum takes longer than the rest of some hooks.
_DECODE, _IDLE = ForwardKind.DECODE, ForwardKind.IDLE


def guard_for(port_args: Any, settings: Settings) -> Guard:
    place = release.rank_place(port_args)
    relay = hosts.relay_to_rank_zero() if release.spans_hosts() else None
    return Guard(settings, RELEASE.name(), place.name, scheduler=place.queue, relay=relay)


def attach(scheduler: Any, port_args: Any, guard: Guard) -> None:
    place, spans_hosts = release.rank_place(port_args), release.spans_hosts()
    listener = hosts.HostListener(guard.settings, place.queue) if spans_hosts and place.number == 0 else None
    ranks_are_alike = not spans_hosts or hosts.all_have_the_switch(guard.settings)
    recomputer = None
    with guard.attaching(), RELEASE.expecting_internals():
        optional = OptionalChecks(RELEASE, guard.does_not_check)
        adapter = SglangAdapter(SglangScheduler(scheduler), place, guard, optional, listener, ranks_are_alike)
        guard.attach(adapter)
        recomputer = adapter.recomputer
    if ranks_are_alike:  # otherwise some rank would never answer
        start_reruns_on_all_ranks(recomputer)


class SglangAdapter:
    def __init__(
        self,
        scheduler: SglangScheduler,
        place: RankPlace,
        guard: Guard,
        optional: OptionalChecks,
        listener: hosts.HostListener | None,
        ranks_are_alike: bool,
    ) -> None:
        """`ranks_are_alike` says that every rank has the switch on, with the same mode and share of reruns."""
        self._scheduler, self._place, self._guard, self._optional = scheduler, place, guard, optional
        self._listener, self._ranks_are_alike = listener, ranks_are_alike
        self._served, self._busy = ServedRequests(guard), WorkFlag("busy")
        guard.after_breakdown = self._busy.clear  # or the launcher would wait for checks that have ended
        self._lull_seconds = 0 if scheduler.sleeps_when_idle else _LULL_SECONDS
        if listener:
            self._lull_seconds = _LULL_FOR_OTHER_HOSTS_SECONDS
        self._batch: SglangBatch = None  # the last that was launched, until the engine is idle
        self._end_step: EndOfStep | None = None  # during a forward that has requests
        self._settles_at: float | None = 0.0  # None while the engine is busy

    def survey(self) -> Survey:
        settings = self._guard.settings
        unlike = settings.mode == "abort" and not self._ranks_are_alike
        refuse({"ranks that are not all in abort mode": unlike}, "give every host the same KVCANARY variables")
        self._found = found = pools.survey(self._scheduler, settings, self._optional)
        self._obstacle_to_reruns = self._find_obstacle_to_reruns()
        if self._obstacle_to_reruns is None:
            found.covered.append(f"{needs.RECOMPUTE}, in the requests that are recomputed")
        elif self._optional.is_on(needs.RECOMPUTE):
            found.not_covered.append(f"{needs.RECOMPUTE}, {self._obstacle_to_reruns}")
        return replace(found.for_the_guard(self._place), setup=self._scheduler.setup(found.full.spec.num_slots))

    def _find_obstacle_to_reruns(self) -> str | None:
        """Why no request of this engine is recomputed, in words that can follow a number of requests."""
        if self._guard.settings.recompute == 0:
            return "since recompute is 0"
        if not self._optional.is_on(needs.RECOMPUTE):
            return "in this release of SGLang"
        if not self._ranks_are_alike:
            return "since the hosts' KVCANARY variables differ"
        if not any(view.dtype.is_floating_point for view in self._found.full.spec.kv):
            return "with KV that is packed in blocks"
        return next((f"with {feature}" for feature in self._scheduler.features_that_forbid_reruns()), None)

    def connect(self, canaries: Sequence[Canary]) -> None:
        scheduler, found, guard = self._scheduler, self._found, self._guard
        self._canaries = by_pool = dict(zip(found.pools, canaries, strict=True))
        self._full = by_pool[found.full]
        self._batches = batches = PoolBatches(scheduler, found, by_pool)
        self._prefills, self._decodes = PrefillSteps(batches, self._served), DecodeSteps(batches)
        self._verifies = VerifySteps(batches)
        self._lifetimes, self._read_backs = SlotLifetimes(scheduler, found, by_pool, guard), ReadBacks(self._full)
        self._weights = WeightUpdates(scheduler, self._served, guard, self._full)
        self._exits = ExitChecks(scheduler, found, by_pool, guard, self._weights, self._read_backs)
        self.recomputer = Recomputer(
            scheduler, found, self._place, guard, self._served, self._weights, self, self._obstacle_to_reruns
        )
        self._traffic = TrafficFeed(scheduler, self._served, guard) if self._optional.is_on(needs.TRAFFIC) else None
        self._aborter = None
        if guard.settings.mode == "abort":
            self._aborter = RequestAborter(scheduler, self._place, self._served, guard.patches)
        self._transfers = None
        if scheduler.offloads or scheduler.role != "null":
            parts = (batches, by_pool, self._served, self._weights, self._lifetimes, self._aborter, self._traffic)
            self._transfers = Transfers(guard, self._optional, *parts, self._caught_up)
        self._hook()
        scheduler.wait_for_device()  # from here on, all runs on the forward's stream

    def _hook(self) -> None:
        sites, follow = self._scheduler.sites(), self._guard.patches.follow
        follow(*sites.launch, before=self._launch)
        follow(*sites.forward, before=self._before_forward, after=self._after_forward)
        follow(*sites.process_result, before=self._process_result)
        follow(*sites.release, before=self._release)
        follow(*sites.idle, before=self._idle)
        follow(*sites.receive, after=self._received)
        follow(*sites.flush, before=self._flush)
        follow(*sites.exit, before=self._exit)
        for pool in self._found.attention_pools:
            if self._optional.is_on(needs.FREES):
                self._lifetimes.follow_allocator(pool.own, self._canaries[pool])
            if self._scheduler.speculates and pool.own.move:
                follow(*pool.own.move, after=partial(self._moved, pool))
        if self._found.lists:
            self._found.lists.hook(self._guard.patches)
        if self._scheduler.speculates:
            self._hook_drafts()
        if self._optional.is_on(needs.WEIGHTS):
            self._weights.hook(self._settle)

    def _hook_drafts(self) -> None:
        found, follow = self._found, self._guard.patches.follow
        if found.states:
            commits = StateCommits(self._scheduler)
            follow(*commits.site, after=commits.follower(AcceptedStates(self._batches, commits).follow))
        if found.draft:
            self._lifetimes.follow_allocator(found.draft.own, self._canaries[found.draft])
            follow(*DraftModel(self._scheduler).step, after=DraftKV(self._batches, self._canaries[found.draft]).record)

    # On the forward's stream, which has waited for the scheduler's

    def _tell_canaries(self) -> None:
        """Of all that the scheduler has done. Exits come first, since their slots have been freed since."""
        if self._exits.noted:
            self._exits.check()
        if self.recomputer.unsketched:
            self.recomputer.sketch_chosen()
        if self._lifetimes.noted:
            self._lifetimes.tell()

    def _launch(self, batch: SglangBatch, *args: Any) -> None:
        if self._batch is None:
            self._busy.set()
        if self._settles_at is not None and self.recomputer.obstacle is None:
            self._weights.look_after_idling()
        self._batch, self._settles_at = batch, None
        self._tell_canaries()
        if release.kind_of(batch) is not _IDLE:
            self._guard.saw_forward()

    def _before_forward(self, forward: SglangForward, *args: Any, **kwargs: Any) -> None:
        kind, guard, batch = release.kind_of(forward), self._guard, self._batch
        if kind is _IDLE:
            return
        if self._weights.may_have_new_scales:
            self._weights.accept_scales()
        if guard.wants_a_fault() and kind is not ForwardKind.PREFILL:
            guard.plant(self._full, int(self._scheduler.table[release.last_prefix_entry(forward)]))
        if self._scheduler.speculates:
            self._batches.new_slots = release.new_slots(forward)
        if kind is _DECODE:
            guard.begin_step(release.request_namer(batch, forward))
            self._end_step = self._decodes.begin(batch, forward)
        elif kind is ForwardKind.VERIFY:
            guard.begin_step(release.request_namer(batch, forward))
            guard.recorder.situations["speculation"] += 1
            self._end_step = self._verifies.begin(forward)
        else:
            self._end_step = self._begin_prefill(batch, forward)

    def _begin_prefill(self, batch: SglangBatch, forward: SglangForward) -> EndOfStep:
        transfers = self._transfers
        if self._found.states:
            if transfers and transfers.is_loading:  # the forward overwrites a state, so that must be checked before it
                transfers.end_loads()
            self._scheduler.prepare_states(forward)
            self._tell_canaries()
        chunks, table, weights = release.prefill_chunks(batch), self._scheduler.table, self._weights
        admitted = self._served.saw_prefill(chunks, weights.version, weights.unseen_changes)
        if self._traffic:
            for request in admitted:
                self._traffic.admitted(request)
        stale_checks = [
            weights.check_of(request, table[release.table_row(request), :start].clone())
            for request, start, _length in chunks
            if start and weights.could_read_stale_kv(request)
        ]
        is_loading = transfers is not None and transfers.is_loading
        self._guard.begin_step(release.request_namer(batch, forward))
        self._guard.prefilling({release.table_row(each): release.request_name(each) for each, _, _ in chunks})
        end_prefill = self._prefills.begin(batch, forward, chunks, loads=is_loading)

        def end(ran_in_a_graph: bool) -> None:
            if transfers and is_loading:
                transfers.end_loads()
            end_prefill(ran_in_a_graph)
            self._read_backs.start(stale_checks)
            self.recomputer.keep_media(chunks)

        return end

    def _after_forward(self, output: Any, *args: Any, **kwargs: Any) -> None:
        if end_step := self._end_step:
            self._end_step = None
            end_step(release.ran_in_a_graph(output))
            self._guard.poll()

    def _moved(self, pool: Any, result: None, tgt_loc: Any, src_loc: Any) -> None:
        self._verifies.follow_move(pool, tgt_loc, src_loc)

    # On the scheduler's stream

    @contextmanager
    def _caught_up(self) -> Iterator[None]:
        """On the forward's stream, with the canaries told of all that the scheduler has done."""
        with self._scheduler.on_forward_stream():
            self._tell_canaries()
            yield

    def _process_result(self, batch: SglangBatch, result: Any) -> None:
        """By the time that a step's tokens reach the host, so has all that its checks found. Look before they leave."""
        self._scheduler.being_answered = release_transfers.requests_of(batch)
        self._scheduler.wait_for_result(result)
        self.deliver()
        if self._aborter:
            if self._place.shares_queue and self._transfers and self._transfers.may_have_read_storage(batch):
                self._aborter.agree_on_victims(release_transfers.requests_of(batch))
            self._aborter.poll()

    def _release(self, request: SglangRequest, *args: Any, **kwargs: Any) -> None:
        if release.is_hidden(request):
            return
        is_a_victim = self._aborter is not None and request in self._aborter.failing
        if self._traffic:
            self._traffic.released(request, is_a_victim)
        if not is_a_victim:
            if self._transfers:
                self._transfers.released(request)
                self._busy.set()  # with disaggregation, a request may end in an engine that is idle
                self._settles_at = None
            self._exits.note(request)
            if release.is_completed(request):
                self.recomputer.offer(request)

    def _idle(self) -> None:
        now = time.monotonic()
        if self._settles_at is None:
            self._settles_at = now + self._lull_seconds
        if now >= self._settles_at:
            self._settle()
            self._scheduler.being_answered = ()
            self._batch, self._settles_at = None, time.monotonic() + _IDLE_SWEEP_SECONDS
            self._busy.clear()
        if self._aborter:
            self._aborter.poll()

    def _received(self, result: None, messages: list[Any]) -> None:
        """An engine that is paused never falls idle, and may be killed where it stands."""
        if messages and release.stop_the_loop(messages):
            self._settle()

    def _finish_read_backs(self) -> None:
        if self._transfers:
            self._transfers.drain()
        if self._read_backs.under_way:
            self._scheduler.wait_for_forward_stream()
            self._read_backs.check_arrived()

    def _settle(self) -> None:
        with self._caught_up():
            self._finish_read_backs()
            self.recomputer.tell_progress()
            self._guard.idle()
        self.hear_other_hosts()

    def _flush(self) -> None:
        with self._caught_up():
            self._finish_read_backs()
            self._guard.reset()
        self._weights.cache_flushed()

    def _exit(self) -> None:
        with self._caught_up():
            self._finish_read_backs()
            if self._transfers:
                self._transfers.close()
            self.recomputer.tell_progress()
            self._guard.close()

    # For the hooks above, and as the recomputer's `CanaryChores`

    def catch_up(self, hidden: list[SglangRequest]) -> None:
        # The allocator of states is not followed, so the records of these slots would outlive their bytes.
        if states := self._found.states:
            for request in hidden:
                slots = release.all_state_slots(request)
                self._lifetimes.note(partial(forget_records, self._canaries[states]), slots)
                self._lifetimes.note(self._canaries[states].free, slots)
        self._tell_canaries()

    def deliver(self) -> None:
        if self._read_backs.under_way:
            self._read_backs.check_arrived()
        if self._transfers:
            self._transfers.settle()
        self._guard.poll()

    def hear_other_hosts(self) -> None:
        if self._listener:
            self._listener.collect()

    def drop_cache(self) -> None:
        if self._aborter:
            self._aborter.drop_cache()
