"""Sets up the checks of KV that leaves its slots: for the host, a store or another worker.

An engine that does none of that has no `Transfers`, and pays nothing for them.
"""

from collections.abc import Mapping
from typing import Any

from kvcanary import Canary
from kvcanary.serving.guard import Guard
from kvcanary.serving.optional_checks import OptionalChecks
from kvcanary.serving.patches import Hook

from . import pools, release, release_transfers
from .aborts import RequestAborter
from .arrivals import RequestArrivals
from .hand_overs import CaughtUp, IncomingHandOvers, OutgoingHandOvers, Sealer
from .host_trips import HostTrips
from .lifetimes import SlotLifetimes
from .pools import CheckedPool
from .recording import TrafficFeed
from .release import ForwardKind, SglangBatch, SglangPool, SglangRequest
from .release_transfers import DecodeRole, HostTier, PrefillRole
from .requests import ServedRequests
from .spans import SpanFinder
from .steps import PoolBatches
from .storage import StoredPages
from .weights import WeightUpdates


class Transfers:
    def __init__(
        self,
        guard: Guard,
        optional: OptionalChecks,
        batches: PoolBatches,
        canaries: Mapping[CheckedPool[SglangPool], Canary],
        served: ServedRequests,
        weights: WeightUpdates,
        lifetimes: SlotLifetimes,
        aborter: RequestAborter | None,
        traffic: TrafficFeed | None,
        caught_up: CaughtUp,
    ) -> None:
        self._guard, self._optional, self._served, self._weights = guard, optional, served, weights
        self._lifetimes, self._aborter, self._caught_up = lifetimes, aborter, caught_up
        self._scheduler = scheduler = batches.scheduler
        self._spans = SpanFinder(scheduler, batches.found)
        self._arrivals: RequestArrivals | None = None  # until KV can come from outside this worker
        self._trips: HostTrips | None = None
        self._incoming: IncomingHandOvers | None = None
        if scheduler.offloads:
            tier = HostTier(scheduler)
            self._trips = HostTrips(scheduler, tier, batches.found, canaries, lifetimes)
            guard.patches.wrap(*tier.write, self._trips.write)
            guard.patches.follow(*tier.start_loading, before=self._start_loading)
            guard.patches.wrap(*tier.attach_storage, self._attach_storage)
            if release_transfers.has_storage():
                self._follow_storage()
        if scheduler.role != "null":
            sealer = Sealer(batches, canaries, self._spans, self._request_arrivals(), served, weights)
            if scheduler.role == "prefill":
                OutgoingHandOvers(PrefillRole(scheduler), guard, sealer, served, self._trips)
            else:
                role = DecodeRole(scheduler)
                parts = (batches, canaries, served, weights, traffic, caught_up)
                self._incoming = IncomingHandOvers(role, guard, sealer, *parts)
                if aborter:
                    guard.patches.follow(*role.match_prefix, before=aborter.give_new_key)
                    guard.patches.wrap(*role.ask_for_another_prefill, aborter.with_own_key)

    def _request_arrivals(self) -> RequestArrivals:
        self._arrivals = self._arrivals or RequestArrivals(self._scheduler, self._guard, self._served, self._weights)
        return self._arrivals

    def _follow_storage(self) -> None:
        if (trips := self._trips) and not trips.stored:
            parts = (self._served, self._request_arrivals(), self._spans, self._lifetimes, self._aborter)
            trips.stored = StoredPages(self._scheduler, self._guard, *parts, trips.expect)

    def _attach_storage(self, original: Hook, *args: Any, **kwargs: Any) -> tuple[bool, str]:
        """If it cannot be checked, the call fails, or in "log" mode the checks end."""
        try:
            pools.refuse_unchecked_storage(self._scheduler, self._optional)
        except ValueError as refusal:
            if self._guard.settings.mode == "log":
                raise
            return False, str(refusal)
        succeeded, message = original(*args, **kwargs)
        if succeeded:
            self._follow_storage()
        return succeeded, message

    def _start_loading(self) -> None:
        """Loads wait for the forward's stream and then overwrite freed slots, so those must be audited first."""
        if self._trips and self._trips.note_loads():
            with self._caught_up():
                pass

    # For the adapter's own hooks

    @property
    def is_loading(self) -> bool:
        return bool(self._trips and self._trips.loads)

    def end_loads(self) -> None:
        if self._trips:
            self._trips.end_loads()

    def may_have_read_storage(self, batch: SglangBatch) -> bool:
        """Every rank gives the same answer."""
        if not (self._trips and self._trips.stored) or release.kind_of(batch) is not ForwardKind.PREFILL:
            return False
        return any(map(release.loaded_tokens, release_transfers.requests_of(batch)))

    def released(self, request: SglangRequest) -> None:
        if self._incoming:
            self._incoming.released(request)

    def settle(self) -> None:
        if self._arrivals:
            self._arrivals.settle()

    def drain(self) -> None:
        if self._arrivals:
            self._arrivals.drain()

    def close(self) -> None:
        if self._arrivals:
            self._arrivals.checker.close()
