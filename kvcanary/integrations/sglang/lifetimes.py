"""Follows slots between forwards: frees, allocations and copies of states.

The scheduler does these on a stream of its own, while a forward is still running. So they are only noted then, and
told to the canaries on the forward's stream, before the next forward writes.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from kvcanary import Canary
from kvcanary.serving.guard import Guard

from .pools import CacheSurvey, CheckedPool
from .release import AttentionPool, SglangPool, SglangScheduler


class TensorKeeper:
    """Keeps tensors of the scheduler's stream from reuse until the forward's stream has read them.

    `record_stream` would cost an event for each tensor, and an eviction brings hundreds.
    """

    def __init__(self, device: torch.device) -> None:
        self._has_streams = device.type == "cuda"
        self._kept: deque[tuple[torch.cuda.Event, object]] = deque()

    @contextmanager
    def keeping(self, holder: object) -> Iterator[None]:
        """Keep `holder` alive until the current stream has done the block's work."""
        try:
            yield
        finally:
            if self._has_streams:
                self._kept.append((torch.cuda.current_stream().record_event(), holder))
            while self._kept:
                done, _holder = self._kept[0]
                if not done.query():
                    break
                self._kept.popleft()


class _SlotEvent(NamedTuple):
    tell: Callable[..., None]  # a canary's method, or other work that must keep its place among those
    arguments: tuple[torch.Tensor, ...]  # which must not change, as a view of the table may


class SlotLifetimes:
    def __init__(
        self,
        scheduler: SglangScheduler,
        found: CacheSurvey,
        canaries: Mapping[CheckedPool[SglangPool], Canary],
        guard: Guard,
    ) -> None:
        self._guard, self._keeper = guard, TensorKeeper(canaries[found.full].device)
        self.noted: list[_SlotEvent] = []
        if found.states:
            copy = canaries[found.states].copy

            def copying(sources: torch.Tensor, targets: torch.Tensor) -> None:
                """A pipeline's stage copies states before it has waited for its last launch, which may sweep them."""
                scheduler.hold_scheduler_for_forward_stream()

            def copied(result: None, sources: torch.Tensor, targets: torch.Tensor) -> None:
                self.note(copy, sources.clone(), targets.clone())

            guard.patches.follow(*found.states.own.copy, before=copying, after=copied)

    def note(self, tell: Callable[..., None], *arguments: torch.Tensor) -> None:
        self.noted.append(_SlotEvent(tell, arguments))

    def follow_allocator(self, pool: AttentionPool, canary: Canary) -> None:
        size, follow = pool.page_size, self._guard.patches.follow
        free, allocate = partial(canary.free, page_size=size), partial(canary.allocate, page_size=size)

        def freed_pages(result: None, *pages: torch.Tensor) -> None:
            self.note(free, torch.cat(pages))

        def freed_slots(result: None, slots: torch.Tensor) -> None:
            if not pool.defers_frees() and slots.numel():
                self.note(free, slots.clone())

        def allocated(slots: torch.Tensor | None, *args: Any, **kwargs: Any) -> None:
            if slots is not None:
                self.note(allocate, torch.where(slots % size == 0, slots // size, -1))

        follow(*pool.free, freed_pages if pool.frees_pages else freed_slots)
        if self._guard.settings.checks().track_allocations:
            for site in pool.allocations:
                follow(*site, allocated)

    def tell(self) -> None:
        """Call on the forward's stream, once that has waited for the scheduler's."""
        noted, self.noted = self.noted, []
        with self._keeper.keeping(noted):
            for tell, run in groupby(noted, key=attrgetter("tell")):
                calls = [event.arguments for event in run]
                if len(calls) > 1 and len(calls[0]) == 1:  # an eviction frees node by node, and one launch serves all
                    calls = [(torch.cat([slots for (slots,) in calls]),)]
                for arguments in calls:
                    tell(*arguments)
