"""Disaggregation: a prefill worker seals each request's KV, and a decode worker holds what arrives to that seal.

The sums in a seal are of the fingerprints that the canaries have anyway, so neither side reads the KV a second time.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from kvcanary import Canary, Reason, Violation, prefix_digest
from kvcanary.records import SAMPLED
from kvcanary.serving.guard import Guard
from kvcanary.serving.receipts import ArrivedKV, GroupReader

from . import release, release_transfers, seals
from .aborts import MESSAGE
from .arrivals import RequestArrivals
from .host_trips import HostTrips
from .pools import CheckedPool
from .recording import TrafficFeed
from .release import SglangBatch, SglangPool, SglangRequest
from .release_transfers import DecodeRole, PrefillRole
from .requests import ServedRequests, adopted_records
from .seals import ABSENT, HandOverSeal, SealedPart
from .spans import SpanFinder
from .steps import PoolBatches
from .weights import WeightUpdates

CaughtUp = Callable[[], AbstractContextManager[None]]  # enters the forward's stream, with the canaries told of all


class _Fingerprints(NamedTuple):
    """Of one request."""

    by_position: dict[CheckedPool[SglangPool], np.ndarray]
    of_state: np.ndarray | None


class Sealer:
    def __init__(
        self,
        batches: PoolBatches,
        canaries: Mapping[CheckedPool[SglangPool], Canary],
        spans: SpanFinder,
        arrivals: RequestArrivals,
        served: ServedRequests,
        weights: WeightUpdates,
    ) -> None:
        self._scheduler, self._found, self._canaries = batches.scheduler, batches.found, canaries
        self.spans, self.arrivals, self._served, self._weights = spans, arrivals, served, weights
        self._layouts = {
            pool: (group.first_head, [(layer, str(view.dtype), view.row_shape) for layer, view in group.views])
            for pool, group in spans.groups.items()
        }
        # A canary has only a sample of a large state.
        self._state_reader = GroupReader(spans.groups[self._found.states]) if self._found.states else None

    def row_of(self, request: SglangRequest, end: int) -> torch.Tensor:
        """Its slots in the full pool, from position 0 on."""
        return self._scheduler.table[release.table_row(request), :end].clamp(0, self._found.full.spec.num_slots - 1)

    def slots_of(self, request: SglangRequest, end: int) -> dict[CheckedPool[SglangPool], torch.Tensor]:
        """In each pool of attention, from position 0 on."""
        found, slots = self._found, self.row_of(request, end)
        by_pool: dict[CheckedPool[SglangPool], torch.Tensor] = {found.full: slots}
        if found.window:
            by_pool[found.window] = self._scheduler.window_slots()[slots]
        return by_pool | ({found.draft: slots} if found.draft else {})

    def read(self, request: SglangRequest, end: int) -> _Fingerprints:
        """This waits for the current stream. Whatever wrote the request's KV must be ordered before that, or over."""
        slots, state = self.slots_of(request, end), None
        if self._state_reader:
            (state,) = self._state_reader.read([self.spans.of_state(release.state_slot(request), end)])
        recorded = torch.stack([self._canaries[pool]._fingerprints(own) for pool, own in slots.items()]).cpu().numpy()
        return _Fingerprints(dict(zip(slots, recorded, strict=True)), state and state.fingerprints()["whole"].ravel())

    def seal(self, request: SglangRequest, read: _Fingerprints, positions: range) -> HandOverSeal:
        found, identity = self._found, self.arrivals.identity_of(request)
        sent = {pool: own[positions.start : positions.stop] for pool, own in read.by_position.items()}
        if found.window:  # only what the next token reads is sure to be sent
            sent[found.window] = sent[found.window][max(0, len(positions) - (self._scheduler.window() - 1)) :]
        # A request that spans an update of the weights may rightly have KV from either.
        model = self.arrivals.model() if self._weights.computed_all_of(self._served.note(request)) else None
        return HandOverSeal(
            owner=seals.word_of(identity["salt"]),
            tokens=0 if identity["has_media"] else prefix_digest(identity["tokens"][: positions.stop]),
            model=seals.word_of(model) if model else 0,
            attention=self._part({pool: sent[pool] for pool in found.attention_pools}),
            state=self._part({found.states: read.of_state}) if found.states and read.of_state is not None else ABSENT,
            draft=self._part({found.draft: sent[found.draft]}) if found.draft else ABSENT,
        )

    def _part(self, fingerprints: Mapping[CheckedPool[SglangPool], np.ndarray]) -> SealedPart:
        form = seals.form_of([self._layouts[pool] for pool in fingerprints])
        return SealedPart(form, seals.total_of(np.concatenate(list(fingerprints.values()))))


class OutgoingHandOvers:
    """In a prefill worker. It works on the scheduler's stream, so a hand-over need not wait for the next prefill."""

    def __init__(
        self, role: PrefillRole, guard: Guard, sealer: Sealer, served: ServedRequests, trips: HostTrips | None
    ) -> None:
        self._role, self._guard, self._sealer, self._served, self._trips = role, guard, sealer, served, trips
        guard.patches.follow(*role.fill_row, after=self._seal)

    def _seal(self, result: None, request: SglangRequest, *args: Any, **kwargs: Any) -> None:
        if release_transfers.is_made_up(request):
            return
        sealer, positions = self._sealer, self._role.sent_positions(request)
        if self._trips:  # the prefix cache may just have given it slots that the next prefill is loading
            self._trips.wait_for_loads_into(sealer.row_of(request, positions.stop))
        seal = sealer.seal(request, sealer.read(request, positions.stop), positions)
        if sealer.arrivals.may_have_a_bad_load(request):  # whose fingerprints were taken of the bytes that came
            seal = seal._replace(attention=ABSENT)
        self._role.send(request, seal.pack(release_transfers.room_of(request)))
        if self._guard.settings.receipts and sealer.arrivals.deserves_receipts(request):
            self._issue_receipts(request, positions)

    def _issue_receipts(self, request: SglangRequest, positions: range) -> None:
        """For a decode worker that is sharded differently."""
        arrivals, start = self._sealer.arrivals, positions.start
        if arrivals.has_store:  # all that the prefix cache gave it may have come from there
            note = self._served.note(request)
            start = max(start, note.load_end, note.replaced_end)
        arrivals.checker.wrote([arrivals.held(request, self._sealer.spans.spans_of(request, positions.stop), start)])
        arrivals.drain()


class IncomingHandOvers:
    """In a decode worker. A retracted request's KV goes to the host and back, and is held to its own earlier self."""

    def __init__(
        self,
        role: DecodeRole,
        guard: Guard,
        sealer: Sealer,
        batches: PoolBatches,
        canaries: Mapping[CheckedPool[SglangPool], Canary],
        served: ServedRequests,
        weights: WeightUpdates,
        traffic: TrafficFeed | None,
        caught_up: CaughtUp,
    ) -> None:
        self._role, self._guard, self._sealer, self._batches = role, guard, sealer, batches
        self._canaries, self._served, self._weights, self._caught_up = canaries, served, weights, caught_up
        self._scheduler, self._states, self._traffic = batches.scheduler, batches.found.states, traffic
        self._expected: WeakKeyDictionary[SglangRequest, HandOverSeal | _Fingerprints | None] = WeakKeyDictionary()
        guard.patches.follow(*role.set_slots_aside, after=self._clear_the_way)
        guard.patches.follow(*role.end_transfer, before=self._take_seal)
        guard.patches.follow(*role.admit, after=self._admit)

    def _clear_the_way(self, result: object, request: SglangRequest, *args: Any, **kwargs: Any) -> None:
        """No stream orders another host's writes, so the checks of what these slots held must be over before them."""
        self._served.begin(request, self._weights.version, self._weights.unseen_changes)
        with self._caught_up():
            if self._states:
                self._canaries[self._states].free(release.all_state_slots(request))
        self._scheduler.wait_for_forward_stream()

    def _take_seal(self, transfer: object) -> None:
        request, words = self._role.received(transfer)
        self._expected[request] = HandOverSeal.unpack(words, release_transfers.room_of(request))

    def released(self, request: SglangRequest) -> None:
        """Call before it gives up its KV."""
        if release_transfers.is_retracted_at_release(request) and not release_transfers.is_made_up(request):
            with self._caught_up():
                self._expected[request] = self._sealer.read(request, release.cached_length(request))

    def _admit(self, result: None, batch: SglangBatch) -> None:
        if not (requests := release_transfers.requests_of(batch)):
            return
        with self._caught_up():
            is_bad = [self._take_in(request) for request in requests]
        self._scheduler.wait_for_forward_stream()  # the scheduler is about to rewrite the rows that were read
        if self._guard.settings.mode == "abort" and any(is_bad := release_transfers.any_in_queue(is_bad)):
            self._role.turn_away(batch, is_bad, MESSAGE)
        self._guard.poll()

    def _take_in(self, request: SglangRequest) -> bool:
        """Whether its KV is bad."""
        sealer, expected = self._sealer, self._expected.pop(request, None)
        positions = range(release_transfers.shared_length(request), release.cached_length(request))
        self._adopt(request, positions)
        note = self._served.note(request)
        if not isinstance(expected, _Fingerprints):
            note.hit_end, note.load_end, note.prefill_end = positions.start, positions.stop, positions.stop
        note.retractions, note.is_made_up = release.retractions(request), release_transfers.is_made_up(request)
        if self._traffic:
            self._traffic.admitted(request)
        if note.is_made_up:
            return False
        found = sealer.seal(request, sealer.read(request, positions.stop), positions)
        sent = (
            self._seal_of_retraction(request, expected, positions) if isinstance(expected, _Fingerprints) else expected
        )
        if self._guard.settings.allow_stale_weights:
            found = found._replace(model=0)
        if sent and (reason := seals.fault_in(found, sent)):
            self._report(request, reason, positions)
            return True
        if sent and seals.vouches_for_the_bytes(found, sent):
            self._guard.add_to_totals(arrivals_good=1, tokens_arrived=len(positions))
            return False
        return self._judge_by_receipts(request, positions, is_sealed=sent is not None)

    def _seal_of_retraction(self, request: SglangRequest, held: _Fingerprints, positions: range) -> HandOverSeal:
        seal = self._sealer.seal(request, held, positions)
        return seal if release_transfers.retraction_keeps_drafts() else seal._replace(draft=ABSENT)

    def _adopt(self, request: SglangRequest, positions: range) -> None:
        """Give its slots the request's own records, with the fingerprints of what lies there now."""
        tokens = release.own_tokens(request)[: positions.stop]
        saved = adopted_records(tokens, self._served.salt(request), self._guard.steps)
        for pool, slots in self._sealer.slots_of(request, positions.stop).items():
            self._canaries[pool].restore(slots[positions.start :], saved[positions.start :], check_bytes=False)
        self._batches.carry(release.table_row(request), positions.stop, int(saved[-1, 1]))
        if self._states:
            of_state = saved[-1:].clone()
            of_state[:, 3] |= SAMPLED
            self._canaries[self._states].restore(release.state_slot(request), of_state, check_bytes=False)

    def _report(self, request: SglangRequest, reason: Reason, positions: range) -> None:
        """A seal cannot tell which position is wrong, so the violation names the first that arrived."""
        first = min(positions.start, positions.stop - 1)
        slot, name = int(self._scheduler.table[release.table_row(request), first]), release.request_name(request)
        self._guard.add_to_totals(arrivals_bad=1, tokens_arrived=len(positions))
        self._guard.found(Violation(reason, self._guard.steps, position=first, slot=slot, request_id=name), [slot])

    def _judge_by_receipts(self, request: SglangRequest, positions: range, is_sealed: bool) -> bool:
        guard, arrivals, note = self._guard, self._sealer.arrivals, self._served.note(request)
        if guard.settings.receipts:
            spans = self._sealer.spans.spans_of(request, positions.stop)
            arrivals.begin_judging(
                [(ArrivedKV(**arrivals.identity_of(request), spans=spans, start=positions.start), note)]
            )
            return False  # the server's answer comes later, and a bad one fails the request as any violation does
        arrivals.count_as_unverified(note, len(positions))
        guard.does_not_check(
            "the bytes of hand-overs between workers whose shards or checked layers differ, unless they share receipts"
            if is_sealed
            else "hand-overs from a prefill worker that is not guarded"
        )
        return False
