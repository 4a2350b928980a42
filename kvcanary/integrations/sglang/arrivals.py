"""Describes requests to the checker of receipts, for a store and for a hand-over alike."""

from collections.abc import Sequence
from typing import Any

from kvcanary.serving.guard import Guard
from kvcanary.serving.receipts import ArrivalChecker, ArrivalOutcome, ArrivedKV, HeldKV, model_digest
from kvcanary.serving.recompute import Span
from kvcanary.serving.requests import RequestId, Standing

from . import release, release_transfers
from .release import SglangRequest, SglangScheduler
from .requests import RequestNote, ServedRequests
from .weights import WeightUpdates


class RequestArrivals:
    def __init__(
        self, scheduler: SglangScheduler, guard: Guard, served: ServedRequests, weights: WeightUpdates
    ) -> None:
        self._scheduler, self._served, self._weights = scheduler, served, weights
        self._guard, self.checker = guard, ArrivalChecker(guard)
        self.has_store = False
        self._changes: tuple[int, int] | None = None  # of the weights, when the checker's digest was taken
        self._unjudged: dict[RequestId, RequestNote] = {}

    def model(self) -> bytes | None:
        """Names the checkpoint. After an update of the weights, this waits for the device."""
        if self._changes != (changes := (self._weights.version, self._weights.unseen_changes)):
            self._changes = changes
            self.checker.model = model_digest(*release_transfers.named_weights(self._scheduler))
        return self.checker.model

    def identity_of(self, request: SglangRequest) -> dict[str, Any]:
        """The fields of a `HeldKV` that say whose it is."""
        self.model()
        return {
            "request_id": release.request_name(request),
            "tokens": release.own_tokens(request),
            "salt": release_transfers.owner_of(self._scheduler, request, self._served.own_key(request)),
            "weights": self._weights.digest,
            "has_media": release.has_media(request),
        }

    def deserves_receipts(self, request: SglangRequest) -> bool:
        """Not if the weights changed while it ran, since its KV would later pass for that of the new ones."""
        return self._weights.computed_all_of(self._served.note(request))

    def may_have_a_bad_load(self, request: SglangRequest) -> bool:
        is_unjudged = release.request_name(request) in self._unjudged
        return self.has_store and (is_unjudged or self._served.is_reported(request))

    def held(self, request: SglangRequest, spans: Sequence[Span], start: int) -> HeldKV:
        standing = self._served.note(request).standing or Standing()
        return HeldKV(**self.identity_of(request), standing=standing, spans=spans, start=start)

    def begin_judging(self, arrivals: Sequence[tuple[ArrivedKV, RequestNote]]) -> None:
        """Call on the forward's stream."""
        for arrival, note in arrivals:
            self._unjudged[arrival.request_id], arrival.standing = note, note.standing or Standing()
        self.checker.arrived([arrival for arrival, _note in arrivals])

    def count_as_unverified(self, note: RequestNote, tokens: int) -> None:
        """For an arrival that the checker has no receipts for."""
        self._guard.add_to_totals(arrivals_unverified=1, tokens_arrived=tokens, tokens_unverified=tokens)
        note.has_unverified_load = True

    def settle(self) -> None:
        """Judge what has reached the host by now."""
        if self.checker.is_busy:
            self._take(self.checker.settle(wait=False))

    def drain(self) -> None:
        self._take(self.checker.drain())

    def _take(self, outcomes: list[tuple[RequestId, ArrivalOutcome]]) -> None:
        for name, outcome in outcomes:
            if (note := self._unjudged.pop(name, None)) and outcome is ArrivalOutcome.UNVERIFIED:
                note.has_unverified_load = True
