"""In "abort" mode: fails the requests that any rank names, and keeps later ones from the damage."""

import json
from http import HTTPStatus
from typing import Any

from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.runtime_context import get_parallel

from kvcanary.serving.patches import Hook, Patches
from kvcanary.serving.status_files import Victims

from ._requests import own_key

_MESSAGE = "kv-canary: this request read damaged KV; a retry is computed afresh"


class _ExactAbort(AbortReq):
    def matches(self, rid: str) -> bool:
        """SGLang's own also takes every id that begins with this one."""
        return rid == self.rid


class Aborts:
    """The radix tree cannot drop a slot, and others may hold a damaged node. So later requests get new keys."""

    def __init__(self, scheduler: Any, key: str, patches: Patches) -> None:
        self._scheduler, self._key, self._victims = scheduler, key, Victims(key)
        self._alone, self._epoch = get_parallel().attn_tp_size == 1, 0
        self.failing: set[Any] = set()
        patches.wrap(scheduler, "_add_request_to_queue", self._enqueue)
        if not self._alone and get_parallel().attn_tp_rank == 0:
            patches.wrap(type(scheduler.request_receiver), "_recv_and_broadcast", self._tell_all_ranks)

    def poll(self) -> None:
        """Between steps, on every rank alike."""
        if self.failing and not any(request.kv.holds_kv for request in self.failing):
            self.failing.clear()
            self._evict()
        if self._alone and any(taken := self._victims.take()):
            self._fail(taken[0])

    def _tell_all_ranks(self, original: Hook, receiver: Any, aborts: list[Any] | None) -> list[Any]:
        """Ranks must drop a request in the same step, so the first sends the names along with the new requests."""
        if any(taken := self._victims.take()):
            aborts = [*(aborts or ()), AbortReq(rid=self._key, abort_message=json.dumps(list(taken[0])))]
        return original(receiver, aborts)

    def receive(self, message: Any) -> bool:
        """Act on it, if it is the broadcast."""
        if is_ours := isinstance(message, AbortReq) and message.rid == self._key:
            self._fail(set(json.loads(message.abort_message)))
        return is_ours

    def _fail(self, names: set[str]) -> None:
        scheduler, reason = self._scheduler, FINISH_ABORT(_MESSAGE, HTTPStatus.SERVICE_UNAVAILABLE).to_json()
        known = scheduler.collect_inflight_reqs()  # SGLang's own abort misses a prefill that was only just launched
        launched = {request for step in scheduler.inflight_steps for request in step.batch.reqs}
        for request in (known | launched) - self.failing:
            if request.rid in names and not request.finished():
                self.failing.add(request)
                # An aborted request would still hand out this step's tokens, and leave its KV in the cache.
                request.finished_len, request.skip_radix_cache_insert = len(request.output_ids), True
                if request not in known:
                    request.request_finish(FINISH_ABORT(_MESSAGE, HTTPStatus.SERVICE_UNAVAILABLE))
        for name in sorted(names):
            scheduler.abort_request(_ExactAbort(rid=name, abort_message=_MESSAGE, finished_reason=reason))
        self._epoch += 1
        for request in scheduler.waiting_queue:
            self._rename(request)
        self._evict()

    def _enqueue(self, original: Hook, request: Any, *args: Any, **kwargs: Any) -> None:
        if self._epoch:
            self._rename(request)
        original(request, *args, **kwargs)

    def _rename(self, request: Any) -> None:
        request.extra_key = f"{own_key(request) or ''}|kv-canary {self._epoch}"

    def _evict(self) -> None:
        """Nothing can hit the old keys, and a sweep would find their damage again."""
        self._scheduler.tree_cache.evict(EvictParams(num_tokens=self._scheduler.tree_cache.full_evictable_size()))
