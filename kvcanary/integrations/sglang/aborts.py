"""In "abort" mode: fails the requests that any rank names, and keeps later ones from the damage."""

import json
from typing import Any

from kvcanary.serving.patches import Hook, Patches
from kvcanary.serving.status_files import Victims

from . import release
from .release import RankPlace, SglangRequest, SglangScheduler
from .requests import ServedRequests

_MESSAGE = "kv-canary: this request read damaged KV; a retry is computed afresh"


class RequestAborter:
    """The radix tree cannot drop a slot, and others may hold a damaged node. So later requests get new keys."""

    def __init__(self, scheduler: SglangScheduler, place: RankPlace, served: ServedRequests, patches: Patches) -> None:
        self._scheduler, self._place, self._served = scheduler, place, served
        self._victims = Victims(place.queue)
        self._generation = 0  # of the cache's keys
        self.failing: set[SglangRequest] = set()
        sites = scheduler.sites()
        patches.wrap(*sites.enqueue, self._enqueue)
        if place.shares_queue and place.leads_queue:
            patches.wrap(*sites.broadcast, self._tell_all_ranks)

    def poll(self) -> None:
        """Call between steps, on every rank alike."""
        if self.failing and not any(map(release.holds_kv, self.failing)):
            self.failing.clear()
            self._scheduler.evict_all()
        if not self._place.shares_queue:
            names, pages = self._victims.take()
            if names or pages:
                self._fail(names)

    def receive(self, message: Any) -> bool:
        """Act on it, and return True, if it is the leading rank's broadcast."""
        if (text := release.broadcast_text(message, self._place.queue)) is not None:
            self._fail(set(json.loads(text)))
        return text is not None

    def _tell_all_ranks(self, original: Hook, receiver: Any, messages: list[Any] | None) -> list[Any]:
        """Ranks must drop a request in the same step, so the first sends the names along with the new requests."""
        names, pages = self._victims.take()
        if names or pages:
            messages = [*(messages or ()), release.broadcast_message(self._place.queue, json.dumps(list(names)))]
        return original(receiver, messages)

    def _fail(self, names: set[str]) -> None:
        self.failing.update(self._scheduler.fail_requests(names, _MESSAGE))
        self.drop_cache()

    def drop_cache(self) -> None:
        self._generation += 1
        for request in self._scheduler.waiting_requests():
            self._give_new_key(request)
        self._scheduler.evict_all()  # nothing can hit the old keys, and a sweep would find their damage again

    def _enqueue(self, original: Hook, request: SglangRequest, *args: Any, **kwargs: Any) -> None:
        if self._generation:
            self._give_new_key(request)
        original(request, *args, **kwargs)

    def _give_new_key(self, request: SglangRequest) -> None:
        release.set_cache_key(request, f"{self._served.own_key(request) or ''}|kv-canary {self._generation}")
