"""In the scheduler's process: fails the requests that workers name, and keeps their KV from being used again."""

from collections import OrderedDict, deque
from functools import partial
from typing import Any

import torch

from kvcanary.serving.patches import ReportingPatches
from kvcanary.serving.status_files import Victims

from . import needs
from .notes import holds_any
from .release import VllmRequest, VllmScheduler, largest_among_twins

# A finding may name a request that has already finished. The openings of so many requests are remembered.
_REMEMBERED = 1 << 14
# It may also name one that has just been cancelled or preempted. The blocks of so many are remembered.
_REMEMBERED_BLOCK_LISTS = 1024


class Aborter:
    """In "raise" mode too it reads what the workers send, since vLLM may only log what a worker raises."""

    def __init__(self, scheduler: VllmScheduler, patches: ReportingPatches, mode: str) -> None:
        if mode == "abort":
            needs.require(needs.ABORTS)
        self._scheduler = scheduler
        self._victims = Victims(scheduler.deployment.key)
        self._has_twins = mode == "abort" and scheduler.deployment.has_twin_schedulers
        self._quarantine = Quarantine(scheduler, patches) if mode == "abort" and scheduler.has_connector else None
        self._failed: list[VllmRequest] = []
        self._given_up: deque[tuple[str, tuple[list[int], ...]]] = deque(maxlen=_REMEMBERED_BLOCK_LISTS)
        if mode == "abort":
            for site in (scheduler.finish, scheduler.preempt):
                patches.follow(*site, before=self._giving_up_blocks)

    def _giving_up_blocks(self, raw: Any, *args: Any, **kwargs: Any) -> None:
        name = VllmRequest(raw).name
        self._given_up.append((name, self._scheduler.blocks_of(name)))

    def fail_victims(self) -> None:
        """Call it before a step's tokens are handed out. All of a victim's pages go: what it computed is in doubt."""
        scheduler = self._scheduler
        names, pages = self._victims.take()
        if self._has_twins:
            names, pages = self._agree_with_twins(names, pages)
        if not (names or pages):
            return
        names |= self._readers_of(names)
        pages.update(*(blocks for name, by_group in self._given_up if name in names for blocks in by_group))
        for name in names:
            if self._quarantine:
                self._quarantine.add(name)
            if scheduler.request(name):
                pages.update(*scheduler.blocks_of(name))
        self._failed += scheduler.fail(names)
        scheduler.evict(pages)

    def _readers_of(self, victims: set[str]) -> set[str]:
        """vLLM caches a block as it schedules it, so others may have hit what a victim is still computing."""
        scheduler = self._scheduler
        spoiled = set[int]().union(*(scheduler.blocks_in_flight(name) for name in victims if scheduler.request(name)))
        if not spoiled:
            return set()
        return {name for name in scheduler.names() if holds_any(scheduler.blocks_of(name), spoiled)}

    def drop_kv(self, name: str, pages: set[int]) -> None:
        """Of a request that has finished."""
        if self._quarantine:
            self._quarantine.add(name)
        self._scheduler.evict(pages)

    def tell_clients(self, outputs: dict[int, Any]) -> None:
        if self._failed:
            self._scheduler.add_failures(outputs, self._failed)
            self._failed = []

    def _agree_with_twins(self, names: set[str], pages: set[int]) -> tuple[set[str], set[int]]:
        """What any rank has found, all must act on in the same step. Each rank has its own name for a request."""
        if not largest_among_twins(torch.tensor([len(names) + len(pages)], device="cpu")):
            return names, pages
        requests = self._scheduler.names()
        marks = torch.zeros(len(requests) + self._scheduler.num_blocks, dtype=torch.int32, device="cpu")
        marks[[place for place, name in enumerate(requests) if name in names]] = 1
        marks[[len(requests) + page for page in pages]] = 1
        marked = largest_among_twins(marks).nonzero().flatten().tolist()
        running = {requests[place] for place in marked if place < len(requests)}
        return names | running, {place - len(requests) for place in marked if place >= len(requests)}


class Quarantine:
    """A connector may have stored a victim's KV, and cannot be told to drop it. So none of that is loaded again.

    A store's key covers a prefix, and may leave out salts. So this holds for every prompt that begins with the same
    block of tokens as a victim's, until the store is reset. Such a prompt is computed here, and cached as usual.
    """

    def __init__(self, scheduler: VllmScheduler, patches: ReportingPatches) -> None:
        needs.require(needs.QUARANTINE)
        self._scheduler = scheduler
        self._openings: set[tuple[int, ...]] = set()
        self._recent: OrderedDict[str, tuple[int, ...]] = OrderedDict()
        patches.follow(*scheduler.add_request, before=self._arriving)
        self._stores = scheduler.reset_stores
        self._unreset: set[int] = set()  # the stores that may still hold a victim's KV
        for number, site in enumerate(self._stores):
            patches.follow(*site, after=partial(self._lift, number))

    def add(self, name: str) -> None:
        victim, self._unreset = self._scheduler.request(name), set(range(len(self._stores)))
        opening = self._opening(victim) if victim else self._recent.get(name)
        if opening is not None and opening not in self._openings:
            self._openings.add(opening)
            for request in filter(None, map(self._scheduler.request, self._scheduler.names())):
                self._keep_from_loading(request)

    def _opening(self, request: VllmRequest) -> tuple[int, ...]:
        return tuple(request.tokens[: self._scheduler.smallest_hit])

    def _keep_from_loading(self, request: VllmRequest) -> None:
        if self._opening(request) in self._openings and not request.is_prefilled_elsewhere:
            request.forbid_loads()

    def _arriving(self, raw: Any) -> None:
        request = VllmRequest(raw)
        self._recent[request.name] = self._opening(request)
        if len(self._recent) > _REMEMBERED:
            self._recent.popitem(last=False)
        self._keep_from_loading(request)

    def _lift(self, store: int, was_reset: bool | None) -> None:
        if was_reset is True:  # None is from a connector that cannot be reset
            self._unreset.discard(store)
        if not self._unreset:
            self._openings.clear()
