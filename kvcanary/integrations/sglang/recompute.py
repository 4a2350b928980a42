"""Chooses finished requests, finds the time to run them again, and keeps the tensor-parallel ranks in step.

A rerun's forward needs every rank. So the hooks that start one stay on even after this rank's guard has failed, and
they are called at points that do not depend on the guard. At each, the ranks first agree on whether to go ahead.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from kvcanary.serving.guard import Guard
from kvcanary.serving.patches import Hook, Patches
from kvcanary.serving.recompute import Auditor, Numerics, Planner, Rerun, Span, Stage, Ticket, Verdict
from kvcanary.serving.requests import FinishedRequest
from kvcanary.serving.tokens import StandIns

from . import needs, release
from .lifetimes import TensorKeeper
from .pools import CacheSurvey
from .release import RankPlace, RerunInput, SglangRequest, SglangScheduler
from .requests import RequestNote, ServedRequests
from .reruns import HiddenPrefill
from .shutdown import WorkFlag
from .spans import SpanFinder
from .weights import WeightUpdates

# A busy engine asks this often whether reruns are due. With several ranks, asking is a collective on the host.
_STEPS_BETWEEN_TURNS = 64
# An idle engine waits this long first, since a client's next request often follows its last one at once.
_LULL_SECONDS = 0.02
# And it puts at most this many tokens into a forward, so that a request which comes meanwhile waits little.
_IDLE_TOKENS = 2048
# Under the default budget, a busy engine leaves a rerun of more than this many forwards for when it is idle, since it
# would stop all decoding meanwhile. It keeps only a few of those.
_MOST_FORWARDS_WHILE_BUSY, _MOST_LEFT_FOR_LATER = 2, 2
# SGLang gives each image ids of its own, so no token needs a stand-in. This only says that there are media.
_HAS_MEDIA = StandIns(np.empty(0, dtype=np.int64), np.empty(0, dtype=np.int64))

Result = TypeVar("Result")


class CanaryChores(Protocol):
    """What reruns need of the adapter."""

    def catch_up(self, hidden: list[SglangRequest]) -> None:
        """On the forward's stream: check and forget what these reruns' slots held before."""

    def deliver(self) -> None:
        """Deliver the findings that have reached the host."""

    def hear_other_hosts(self) -> None:
        """Write down what ranks on other hosts have sent."""

    def drop_cache(self) -> None:
        """In "abort" mode, keep later requests from all that is cached."""


class _Occasion(Enum):
    BUSY = auto()  # those that are due: under the default budget one batch of them, and then a real step
    IDLE = auto()  # one forward's worth
    LAST_CHANCE = auto()  # all, since the engine is about to stop, or its weights to change


class _RerunSource(NamedTuple):
    given: RerunInput | None  # None if this rank cannot keep the request's media
    note: RequestNote


class _UnsketchedRequest(NamedTuple):
    ticket: Ticket
    spans: list[Span]


def start_reruns_on_all_ranks(recomputer: "Recomputer | None") -> None:
    """Every rank calls this once. One whose guard could not be attached has no recomputer."""
    (is_missing_somewhere,) = release.highest_among_ranks(recomputer is None)
    if recomputer is None or recomputer.obstacle:
        return
    if is_missing_somewhere:
        recomputer.give_up("since a rank is not guarded")
    else:
        recomputer.hook()


class Recomputer:
    def __init__(
        self,
        scheduler: SglangScheduler,
        found: CacheSurvey,
        place: RankPlace,
        guard: Guard,
        served: ServedRequests,
        weights: WeightUpdates,
        chores: CanaryChores,
        obstacle: str | None,
    ) -> None:
        """With an `obstacle` it only counts the requests that are not recomputed, with that as the cause."""
        self._scheduler, self._place, self._guard, self._chores = scheduler, place, guard, chores
        self._served, self._weights = served, weights
        self.obstacle = obstacle
        self._planner, self._spans = Planner(guard.settings.recompute), SpanFinder(scheduler, found)
        self._auditor = Auditor(guard, Numerics(torch.float32) if obstacle else scheduler.numerics())
        self._keeper, self._has_states = TensorKeeper(scheduler.table.device), found.states is not None
        self._patches, self._owes_reruns = Patches(), WorkFlag("rerunning")
        self.unsketched: list[_UnsketchedRequest] = []
        self._left_for_later: list[Rerun] = []
        self._gave_way: set[int] = set()  # the reruns that were broken off once for a real request
        self._told_at = 0.0
        self._idle_since = 0.0  # 0 while it is busy
        # These three are the same on every rank, whatever has become of its guard.
        self._steps = self._next_turn = 0
        self._may_have_work = False

    # Choosing

    def keep_media(self, chunks: list[release.PrefillChunk]) -> None:
        """Call after a prefill, by when SGLang has moved its media to the host, where they stay until it ends."""
        if self.obstacle:
            return
        for chunk in chunks:
            if release.has_media(chunk.request):
                self._served.note(chunk.request).media_items = release.copy_media_items(chunk.request)

    def offer(self, request: SglangRequest) -> None:
        """Call for a request that has run to its end, before it gives up its KV."""
        note = self._served.note(request)
        if cause := self.obstacle or self._cause_to_skip(request, note):
            self._planner.skip(release.cached_length(request), cause)
            return
        tokens = release.own_tokens(request)[: self._scheduler.length_at_exit(request)]
        finished = FinishedRequest(
            id=release.request_name(request),
            tokens=tokens,
            stand_ins=_HAS_MEDIA if release.has_media(request) else None,
            hit_end=note.hit_end,
            load_end=note.load_end,
            prefill_end=note.prefill_end,
            was_preempted=note.retractions > 0,
            was_speculated=release.was_speculated(request),
            has_adapter=release.adapter_of(request) is not None,
            # Ranks must choose the same reruns, and one rank's judgement of an arrival says nothing of another's.
            has_unverified_load=note.has_unverified_load and not self._place.shares_queue,
        )
        if (ticket := self._planner.offer(finished, self._steps)) is None:
            return
        finished.source = _RerunSource(release.rerun_input(request, len(tokens), note.media_items), note)
        self.unsketched.append(_UnsketchedRequest(ticket, self._spans.spans_of(request, len(tokens))))
        if not self._owes_reruns.is_set:
            self._owes_reruns.set()
        if self._has_states:  # the scheduler may copy another request's state into this slot, on its own stream
            with self._scheduler.on_forward_stream():
                self.sketch_chosen()
            self._scheduler.hold_scheduler_for_forward_stream()

    def _cause_to_skip(self, request: SglangRequest, note: RequestNote) -> str | None:
        if note.is_made_up:
            return "with KV that SGLang made up"
        if note.weights_version != self._weights.version:
            return "across an update of the weights"
        return next((f"with {feature}" for feature in self._scheduler.features_that_forbid_a_rerun(request)), None)

    def sketch_chosen(self) -> None:
        """Call on the forward's stream, before anything writes to their slots."""
        chosen, self.unsketched = self.unsketched, []
        with self._keeper.keeping(chosen):
            self._auditor.keep(chosen)

    def tell_progress(self) -> None:
        self._told_at = time.monotonic()
        if self._place.leads_queue:
            self._guard.recomputed(self._planner.progress())

    def _tell_progress_now_and_then(self) -> None:
        if time.monotonic() >= self._told_at + self._guard.settings.stats_seconds:
            self.tell_progress()

    # Finding the time

    def hook(self) -> None:
        sites, weight_sites, wrap = self._scheduler.sites(), self._scheduler.weight_sites(), self._patches.wrap
        wrap(*sites.process_result, self._process_result)
        wrap(*sites.idle, self._idle)
        if self._scheduler.role != "null":
            wrap(*sites.release, self._release)
        wrap(*sites.sleep, self._sleep)
        wrap(*sites.receive, self._receive)
        for site in (*weight_sites.whole_updates, weight_sites.begin, *weight_sites.departures):
            wrap(*site, self._before_weights_change)

    def give_up(self, cause: str) -> None:
        self.obstacle = cause
        self._patches.undo()
        self._take_up_those_left()
        self._auditor.forget(self._planner.drop_all(cause))
        self._owes_reruns.clear()
        self._guard.does_not_check(f"{needs.RECOMPUTE}, {cause}")

    def _process_result(self, original: Hook, batch: Any, result: Any) -> None:
        original(batch, result)
        self._steps += 1
        self._may_have_work, self._idle_since = True, 0.0
        # In a full engine a row is free only now, between a request's end and the next one's admission.
        if self._steps >= self._next_turn and self._scheduler.can_interrupt():
            self._next_turn = self._steps + _STEPS_BETWEEN_TURNS
            self._take_turn(_Occasion.BUSY)

    def _release(self, original: Hook, *args: Any, **kwargs: Any) -> Any:
        """With disaggregation a request may end with no step: once its KV is sent, or as soon as that has arrived."""
        self._may_have_work = True
        return original(*args, **kwargs)

    def _idle(self, original: Hook) -> None:
        if self._may_have_work:
            self._idle_since = self._idle_since or time.monotonic()
            self._take_turn(_Occasion.IDLE)
        original()

    def _sleep(self, original: Hook) -> None:
        if not self._may_have_work:
            original()

    def _receive(self, original: Hook, messages: list[Any]) -> None:
        original(messages)
        if messages and release.stop_the_loop(messages):
            self._take_turn(_Occasion.LAST_CHANCE)

    def _before_weights_change(self, original: Hook, *args: Any, **kwargs: Any) -> Any:
        if self._may_have_work:
            self._take_turn(_Occasion.LAST_CHANCE)
        return original(*args, **kwargs)

    def _take_turn(self, occasion: _Occasion) -> None:
        if occasion is not _Occasion.BUSY:
            self._take_up_those_left()
        goes_on = True
        while goes_on and self._all_ranks_want_to(occasion):
            had_room = self._guarded(partial(self._run_next, occasion), True)
            self._guarded(self._after_reruns, None)
            if had_room and self._is_sparing(occasion):
                self._next_turn = self._steps + 1
            goes_on = had_room and occasion is not _Occasion.IDLE and not self._is_sparing(occasion)
        if occasion is _Occasion.BUSY:
            self._guarded(self._tell_progress_now_and_then, None)

    def _is_sparing(self, occasion: _Occasion) -> bool:
        """Whether real requests are waiting, and the user has asked for no share that must be kept up with."""
        return occasion is _Occasion.BUSY and self._guard.settings.recompute is None

    def _take_up_those_left(self) -> None:
        self._planner.put_back(self._left_for_later)
        self._left_for_later = []

    def _all_ranks_want_to(self, occasion: _Occasion) -> bool:
        waiting = len(self._planner) + len(self._left_for_later)
        if occasion is _Occasion.IDLE:
            is_time = time.monotonic() >= self._idle_since + _LULL_SECONDS
        else:
            is_time = occasion is _Occasion.LAST_CHANCE or self._planner.is_due(self._steps)
        has_failed, most, least_negated, is_time_somewhere = release.highest_among_ranks(
            not self._guard.patches.active, waiting, -waiting, is_time
        )
        if has_failed or most != -least_negated:
            self.give_up("since a rank is not guarded")
            return False
        self._may_have_work = waiting > 0
        return self._may_have_work and bool(is_time_somewhere)

    def _after_reruns(self) -> None:
        if self._planner or self._left_for_later:
            self._tell_progress_now_and_then()
        else:
            self._chores.hear_other_hosts()
            self.tell_progress()  # the launcher may kill this process as soon as the flag is gone
            self._owes_reruns.clear()
            self._gave_way.clear()
        self._guard.poll()

    # Running. What may fail on one rank alone is guarded by itself, so that the rank keeps step until the next vote.

    def _guarded(self, work: Callable[[], Result], otherwise: Result) -> Result:
        """Do it on the same terms as a hook. The result is `otherwise` if this rank's guard has failed, or now does."""
        results: list[Result] = []
        self._guard.patches.run(lambda: results.append(work()))
        return results[0] if results else otherwise

    def _run_next(self, occasion: _Occasion) -> bool:
        """False if there is no room now."""
        self._owes_reruns.set()
        most_tokens = self._scheduler.most_prefill_tokens()
        if occasion is _Occasion.IDLE:
            most_tokens = min(most_tokens, _IDLE_TOKENS)
        self._guarded(self._deliver_exit_checks, None)
        reruns = self._those_still_fit(self._planner.take(most_tokens, len(self._scheduler.table)))
        if not reruns:
            return True
        if self._is_sparing(occasion) and len(reruns[0].request.tokens) > _MOST_FORWARDS_WHILE_BUSY * most_tokens:
            self._left_for_later += reruns  # it is alone
            if len(self._left_for_later) > _MOST_LEFT_FOR_LATER:
                self._give_up(self._left_for_later.pop(0), "too long for a busy engine")
            return True
        alignment = self._scheduler.chunk_alignment()
        chunk_size = min(reruns[0].chunk_size or most_tokens, self._scheduler.most_prefill_tokens())
        chunk_size = max(alignment, chunk_size // alignment * alignment)
        while len(reruns) > 1 and not self._can_share_forwards(reruns, chunk_size):
            self._planner.put_back([reruns.pop()])
        if self._scheduler.has_room_for(_inputs_of(reruns), chunk_size) and self._run(reruns, chunk_size, occasion):
            return True
        if occasion is _Occasion.BUSY:
            self._planner.put_back(reruns)
            return False
        for rerun in reruns:
            self._give_up(rerun, "with no room in the pool")
        return True

    def _deliver_exit_checks(self) -> None:
        with self._scheduler.on_forward_stream():
            self._chores.catch_up([])
        self._scheduler.wait_for_forward_stream()
        self._chores.deliver()

    def _those_still_fit(self, reruns: list[Rerun]) -> list[Rerun]:
        """Drops those that some rank has a cause to."""
        if reruns[0].stage is Stage.COARSE:  # the last look before a suspect is confirmed
            self._guarded(self._weights.look_for_unseen_change, False)
        causes = ("already reported", "across an update of the weights", "with media that could not be kept")
        votes = []
        for rerun in reruns:
            given, note = rerun.request.source
            is_reported = note.standing is not None and note.standing.is_reported
            votes += [is_reported, not self._weights.computed_all_of(note), given is None]
        agreed, fit = iter(release.highest_among_ranks(*votes)), []
        for rerun in reruns:
            if applying := [cause for cause in causes if next(agreed)]:
                self._drop(rerun, applying[0])
            else:
                fit.append(rerun)
        return fit

    def _can_share_forwards(self, reruns: list[Rerun], chunk_size: int) -> bool:
        inputs = _inputs_of(reruns)
        return all(each.embeddings is None for each in inputs) and self._scheduler.has_room_for(inputs, chunk_size)

    def _run(self, reruns: list[Rerun], chunk_size: int, occasion: _Occasion) -> bool:
        """False if there was no room after all."""
        prefill = HiddenPrefill(self._scheduler, _inputs_of(reruns), chunk_size, self._before_writing)
        with prefill.holding_slots():
            while not prefill.is_done:
                if not prefill.run_chunk():
                    return False
                if reruns[0].coarsens:
                    self._guarded(partial(self._coarsen, prefill), None)
                if not prefill.is_done and occasion is _Occasion.IDLE and self._gives_way(reruns[0]):
                    self._planner.put_back(reruns)
                    return True
            verdicts = self._guarded(partial(self._compare, reruns, prefill), [Verdict.NOT_COMPARED] * len(reruns))
        verdicts_of_all = release.highest_among_ranks(*verdicts)
        for rerun, verdict in reversed(list(zip(reruns, verdicts_of_all, strict=True))):  # suspects go to the front
            self._planner.finish(rerun, verdict)
        if Verdict.CONFIRMED in verdicts_of_all:
            self._chores.drop_cache()
        return True

    def _gives_way(self, rerun: Rerun) -> bool:
        """To a message that has come meanwhile. Only once, or steady health checks could starve a long rerun."""
        if rerun.number in self._gave_way or not any(release.highest_among_ranks(self._scheduler.has_messages())):
            return False
        self._gave_way.add(rerun.number)
        return True

    @contextmanager
    def _before_writing(self, hidden: list[SglangRequest]) -> Iterator[None]:
        self._owes_reruns.set()
        with self._scheduler.on_forward_stream():
            self._guarded(partial(self._chores.catch_up, hidden), None)
            yield

    def _coarsen(self, prefill: HiddenPrefill) -> None:
        with self._scheduler.on_forward_stream():
            for request in prefill.requests:
                self._auditor.coarsen(self._spans.spans_of(request, release.cached_length(request)))
        self._scheduler.hold_scheduler_for_forward_stream()  # the next chunk frees what has left the window

    def _compare(self, reruns: list[Rerun], prefill: HiddenPrefill) -> list[Verdict]:
        with self._scheduler.on_forward_stream():
            spans = [self._spans.spans_of(request, release.cached_length(request)) for request in prefill.requests]
            return self._auditor.compare([(run.number, run.stage, own) for run, own in zip(reruns, spans, strict=True)])

    def _drop(self, rerun: Rerun, cause: str) -> None:
        self._planner.drop(rerun, cause)
        self._auditor.forget([rerun.number])

    def _give_up(self, rerun: Rerun, cause: str) -> None:
        self._planner.give_up(rerun, cause)
        self._auditor.forget([rerun.number])


def _inputs_of(reruns: list[Rerun]) -> list[RerunInput]:
    return [rerun.request.source.given for rerun in reruns]
