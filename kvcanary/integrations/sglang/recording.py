"""Feeds the guard's `TrafficRecorder`."""

from typing import Any

from kvcanary.serving.guard import Guard
from kvcanary.serving.recorder import RecordedRequest

from . import release
from .release import SglangRequest, SglangScheduler
from .requests import ServedRequests


class TrafficFeed:
    def __init__(self, scheduler: SglangScheduler, served: ServedRequests, guard: Guard) -> None:
        self._served, self._guard, self._recorder = served, guard, guard.recorder
        guard.patches.follow(*scheduler.eviction_site(), before=self._evicted)

    def _evicted(self, num_evicted: int, *args: Any, **kwargs: Any) -> None:
        self._recorder.situations["eviction"] += num_evicted > 0

    def admitted(self, request: SglangRequest) -> None:
        note, adapter = self._served.note(request), release.adapter_of(request)
        # SGLang appends the adapter's id to the client's own key.
        tenant = ((note.own_key or "").removesuffix(adapter or ""), release.cache_salt(request))
        recorded = RecordedRequest(
            id=release.request_name(request),
            prompt=release.prompt_tokens(request),
            most_new_tokens=release.most_new_tokens(request),
            salt=tenant if any(tenant) else None,
            adapter=adapter,
            hit_end=note.hit_end,
            load_end=note.load_end,
            has_media=release.has_media(request) or release.is_embedded(request),
        )
        self._recorder.admit(recorded, self._guard.steps, is_resumed=note.retractions > 0)

    def released(self, request: SglangRequest, is_a_victim: bool) -> None:
        name = release.request_name(request)
        if release.has_ended(request):
            was_cancelled = not (release.is_completed(request) or is_a_victim)
            self._recorder.end(name, release.output_length(request), was_cancelled)
        else:
            self._recorder.release(name)
