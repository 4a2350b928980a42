"""HiCache's storage: issues receipts for all that may go there, and has what comes back judged.

A page goes from the device to the host, and from there to the store. On the way back it is judged when it has reached
the device again, so every leg is covered.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from kvcanary.digest import Salt
from kvcanary.serving.guard import Guard
from kvcanary.serving.patches import Hook
from kvcanary.serving.receipts import RUN, ArrivedKV, HeldKV
from kvcanary.serving.recompute import Span

from . import release, release_transfers
from .aborts import RequestAborter
from .arrivals import RequestArrivals
from .lifetimes import SlotLifetimes
from .release import SglangRequest, SglangScheduler
from .release_transfers import HOST_KV, HOST_STATES, AlreadyCached, HostMove, StorageTier
from .requests import RequestNote, ServedRequests, adopted_records
from .spans import SpanFinder


@dataclass(eq=False)
class _Fetch:
    """One request's call on the store. The request may be gone before another loads what it fetched."""

    identity: dict[str, Any]
    salt: Salt  # of its records
    note: RequestNote


class _FetchedPage(NamedTuple):
    fetch: _Fetch
    position: int


class StoredPages:
    def __init__(
        self,
        scheduler: SglangScheduler,
        guard: Guard,
        served: ServedRequests,
        arrivals: RequestArrivals,
        spans: SpanFinder,
        lifetimes: SlotLifetimes,
        aborter: RequestAborter | None,
        expect: Callable[[str, torch.Tensor, torch.Tensor], None],
    ) -> None:
        """`expect` gives records to places on the host, as `HostTrips.expect` does."""
        self._scheduler, self._guard, self._served, self._arrivals = scheduler, guard, served, arrivals
        self._spans, self._lifetimes, self._aborter, self._expect = spans, lifetimes, aborter, expect
        self._tier, self._page_sizes = StorageTier(scheduler), {HOST_KV: scheduler.page_size, HOST_STATES: 1}
        self._fetches: WeakKeyDictionary[object, _Fetch] = WeakKeyDictionary()
        # The pages on the host that are yet to be judged, by their pool and first place.
        self._unjudged: dict[str, dict[int, _FetchedPage]] = {HOST_KV: {}, HOST_STATES: {}}
        self._already_cached: AlreadyCached | None = None  # when a request last published its KV
        arrivals.has_store = True
        guard.patches.wrap(*self._tier.publish, self._publish)
        guard.patches.follow(*self._tier.insert, after=self._inserted)
        guard.patches.wrap(*self._tier.prefetch, self._prefetch)
        guard.patches.follow(*self._tier.finish_prefetch, before=self._finish_prefetch)

    # On the way out

    def _publish(self, original: Hook, request: SglangRequest, *args: Any, **kwargs: Any) -> None:
        """Vouch only for what the cache takes from the request. What it already had may have come from the store."""
        shared, self._already_cached = release_transfers.shared_length(request), None
        original(request, *args, **kwargs)
        end, cached = release_transfers.shared_length(request), self._already_cached
        if end <= shared or cached is None:
            return
        if cached.length > shared:
            self._served.note(request).replaced_end = cached.length
        if not self._arrivals.deserves_receipts(request):
            return
        start = max(shared, cached.length)
        spans = self._spans.attention_spans(request, start // RUN * RUN, end) if start < end else []
        has_new_state = self._spans.has_states and not cached.has_state
        if has_new_state and (slot := self._tier.shared_state_slot(request)) is not None:
            spans.append(self._spans.of_state(slot, end))
        if spans:
            self._lifetimes.note(partial(self._issue, self._arrivals.held(request, spans, min(start, end - 1))))

    def _inserted(self, insertion: object, *args: Any, **kwargs: Any) -> None:
        if self._already_cached is None:
            self._already_cached = release_transfers.already_cached(insertion)

    def _issue(self, held: HeldKV) -> None:
        self._arrivals.checker.wrote([held])

    # On the way back

    def _prefetch(self, original: Hook, request: SglangRequest, *args: Any, **kwargs: Any) -> Any:
        if self._aborter and self._aborter.is_a_retry(request):
            return None  # a store that ignores the new cache key would give it the same pages again
        result = original(request, *args, **kwargs)
        if (prefetch := self._tier.prefetch_of(request)) is not None:
            served = self._served
            self._fetches[prefetch] = _Fetch(
                self._arrivals.identity_of(request), served.salt(request), served.note(request)
            )
        return result

    def _finish_prefetch(self, prefetch: object) -> None:
        fetch, (start, places, state_place) = self._fetches[prefetch], self._tier.fetched_places(prefetch)
        if not len(places):
            return
        saved = adopted_records(fetch.identity["tokens"][: start + len(places)], fetch.salt, self._guard.steps)
        self._fill(HOST_KV, places, saved[start:], _FetchedPage(fetch, start))
        if state_place is not None and self._spans.has_states:
            self._fill(HOST_STATES, state_place, saved[-1:].clone(), _FetchedPage(fetch, len(saved) - 1))

    def _fill(self, pool: str, places: torch.Tensor, saved: torch.Tensor, first: _FetchedPage) -> None:
        size = self._page_sizes[pool]
        for number, place in enumerate(places[::size].tolist()):
            self._unjudged[pool][place] = _FetchedPage(first.fetch, first.position + number * size)
        self._expect(pool, places, saved)

    def overwritten(self, move: HostMove) -> None:
        """The device's own KV goes to these places."""
        if unjudged := self._unjudged[move.pool]:
            for place in self._first_places(move):
                unjudged.pop(place, None)

    def loaded(self, loads: Sequence[HostMove]) -> None:
        """Call on the forward's stream, behind the loads."""
        by_fetch: defaultdict[_Fetch, list[Span]] = defaultdict(list)
        for load in loads:
            for (fetch, position), slots in self._fetched_stretches(load):
                if load.pool == HOST_KV:
                    by_fetch[fetch] += self._spans.of_slots(slots, position)
                else:
                    by_fetch[fetch].append(self._spans.of_state(slots, position + 1))
        for load in loads:  # only now, since a state is loaded twice: for its request, and for the prefix cache
            self.overwritten(load)
        self._arrivals.begin_judging([(self._arrival(fetch, spans), fetch.note) for fetch, spans in by_fetch.items()])

    def _first_places(self, move: HostMove) -> list[int]:
        return move.places[:: self._page_sizes[move.pool]].tolist()

    def _fetched_stretches(self, load: HostMove) -> Iterator[tuple[_FetchedPage, torch.Tensor]]:
        """The first page of each stretch that one fetch brought, and all of the stretch's slots."""
        size, first = self._page_sizes[load.pool], 0
        pages = map(self._unjudged[load.pool].get, self._first_places(load))
        for _fetch, alike in groupby(pages, lambda page: page and page.fetch):
            page, *others = alike
            end = first + (1 + len(others)) * size
            if page:
                yield page, load.slots[first:end]
            first = end

    def _arrival(self, fetch: _Fetch, spans: list[Span]) -> ArrivedKV:
        start = min(span.start for span in spans)
        return ArrivedKV(
            **fetch.identity,
            spans=spans,
            start=start,
            may_mix_writers=self._scheduler.page_size % RUN != 0,
            other_readers=partial(self._other_readers, fetch),
        )

    def _other_readers(self, fetch: _Fetch, position: int) -> list[str]:
        """What is loaded is in the prefix cache at once, so others may get it before it has been judged.

        One that computed the same page itself is among them, since the cache gives it the loaded one in its place.
        """
        page_size = self._scheduler.page_size
        prefix = fetch.identity["tokens"][: (position // page_size + 1) * page_size]
        return [
            release.request_name(request)
            for request in self._scheduler.live_requests()
            if (note := self._served.note(request)) is not fetch.note
            and release.holds_kv(request)
            and note.prefill_end >= len(prefix)
            and self._served.salt(request) == fetch.salt
            and release.own_tokens(request)[: len(prefix)] == prefix
        ]
