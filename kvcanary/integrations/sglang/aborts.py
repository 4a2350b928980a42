"""In "abort" mode: fails the requests that any rank names, and keeps later ones from the damage."""

import json
from collections import deque
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

from kvcanary import prefix_digest
from kvcanary.serving.patches import Hook, ReportingPatches
from kvcanary.serving.status_files import Victims

from . import release, release_transfers
from .release import RankPlace, SglangRequest, SglangScheduler
from .requests import ServedRequests

MESSAGE = "kv-canary: this request read damaged KV; a retry is computed afresh"
_REMEMBERED_PROMPTS = 1024


class RequestAborter:
    """The radix tree cannot drop a slot, and others may hold a damaged node. So later requests get new keys."""

    def __init__(
        self, scheduler: SglangScheduler, place: RankPlace, served: ServedRequests, patches: ReportingPatches
    ) -> None:
        self._scheduler, self._place, self._served = scheduler, place, served
        self._victims = Victims(place.queue)
        self._generation = 0  # of the cache's keys
        self._sessions: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # the generation of each one's KV
        self.failing: set[SglangRequest] = set()
        self._failed_prompts: deque[int] = deque(maxlen=_REMEMBERED_PROMPTS)
        self._unsent: set[str] | None = None  # the names that the leading rank has yet to see broadcast
        sites = scheduler.sites()
        patches.follow(*sites.match_prefix, before=self.give_new_key)
        if place.shares_queue:
            patches.wrap(*sites.receive, self._receive)
        if place.shares_queue and place.leads_queue:
            patches.wrap(*scheduler.broadcast_site(), self._tell_all_ranks)

    def poll(self) -> None:
        """Call between steps, on every rank alike."""
        if self.failing and not any(map(release.holds_kv, self.failing)):
            self.failing.clear()
            self._scheduler.evict_all()
        if not self._place.shares_queue:
            names, pages = self._victims.take()
            if names or pages:
                self._fail(names)

    def agree_on_victims(self, requests: list[SglangRequest]) -> None:
        """Fail those that any rank has named, with no step's delay. Every rank must call this at the same point."""
        are_named = release_transfers.any_in_queue([self._served.is_reported(request) for request in requests])
        if victims := set(map(release.request_name, compress(requests, are_named))):
            self._fail(victims)

    def is_a_retry(self, request: SglangRequest) -> bool:
        return bool(self._failed_prompts) and prefix_digest(release.prompt_tokens(request)) in self._failed_prompts

    def drop_cache(self) -> None:
        self._generation += 1
        self._scheduler.evict_all()  # nothing can hit the old keys, and a sweep would find their damage again

    def _tell_all_ranks(self, original: Hook, receiver: Any, local_reqs: list[Any] | None = None) -> list[Any]:
        """Ranks must drop a request in the same step, so the first sends the names along with the new requests."""
        names, pages = self._victims.take()
        if names or pages:
            self._unsent = names | (self._unsent or set())
        if self._unsent is None:
            return original(receiver, local_reqs)
        messages = original(receiver, [*(local_reqs or ()), release.victims_message(json.dumps(list(self._unsent)))])
        if messages:  # SGLang may be set to receive only every few steps
            self._unsent = None
        return messages

    def _receive(self, original: Hook, messages: list[Any]) -> None:
        others = []
        for message in messages:
            if (text := release.victims_text(message)) is None:
                others.append(message)
            else:
                self._fail(set(json.loads(text)))
        original(others)

    def _fail(self, names: set[str]) -> None:
        failed = self._scheduler.fail_requests(names, MESSAGE)
        self.failing.update(failed)
        self._failed_prompts.extend(sorted(prefix_digest(release.prompt_tokens(request)) for request in failed))
        self.drop_cache()

    def give_new_key(self, request: SglangRequest, *args: Any, **kwargs: Any) -> None:
        if not self._generation or release.holds_kv(request):
            return
        release.set_cache_key(request, f"{self._served.own_key(request) or ''}|kv-canary {self._generation}")
        if turn := release.session_record(request):  # it would go on from its session's KV, whatever its key
            session, _ = turn
            if self._sessions.get(session) != self._generation:
                self._sessions[session] = self._generation
                self._scheduler.drop_session_kv(request)

    def with_own_key(self, original: Hook, request: SglangRequest) -> Any:
        """For a call that describes the request to another worker. To that one, the new key is another tenant's."""
        key = release.cache_key(request)
        release.set_cache_key(request, self._served.own_key(request))
        try:
            return original(request)
        finally:
            release.set_cache_key(request, key)
