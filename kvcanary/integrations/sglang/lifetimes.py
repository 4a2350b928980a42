"""Follows slots between forwards: frees, allocations, copies of states, and trips to the host.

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
from kvcanary.records import RECORD_WORDS
from kvcanary.serving.guard import Guard
from kvcanary.serving.patches import Hook

from .pools import CacheSurvey, CheckedPool
from .release import AttentionPool, HostTier, SglangPool, SglangScheduler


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
    tell: Callable[..., None]  # a canary's method
    arguments: tuple[torch.Tensor, ...]  # which must not change, as a view of the table may


class SlotLifetimes:
    def __init__(self, found: CacheSurvey, canaries: Mapping[CheckedPool[SglangPool], Canary], guard: Guard) -> None:
        self._guard, self._keeper = guard, TensorKeeper(canaries[found.full].device)
        self.noted: list[_SlotEvent] = []
        if found.states:
            copy = canaries[found.states].copy

            def copied(result: None, sources: torch.Tensor, targets: torch.Tensor) -> None:
                self.note(copy, sources.clone(), targets.clone())

            guard.patches.follow(*found.states.own.copy, copied)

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


class _Load(NamedTuple):
    slots: torch.Tensor
    places: torch.Tensor  # on the host


class HostTrips:
    """Follows KV to HiCache's host tier and back. Its records stay on the device meanwhile."""

    def __init__(self, scheduler: SglangScheduler, tier: HostTier, canary: Canary, lifetimes: SlotLifetimes) -> None:
        self._scheduler, self._tier, self._canary, self._lifetimes = scheduler, tier, canary, lifetimes
        self._records = torch.zeros((tier.num_slots, RECORD_WORDS), dtype=torch.int64, device=canary.device)
        self._keeper = TensorKeeper(canary.device)
        self.loads: list[_Load] = []  # those under way

    def write(self, original: Hook, device_indices: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        places = original(device_indices, *args, **kwargs)
        if places is not None and len(places):
            self._lifetimes.note(self._save, self._on_device(device_indices), self._on_device(places))
        return places

    def note_loads(self) -> bool:
        """Note those that are about to start, and say if there are any. Until they end, no sweep reads their slots."""
        new = [_Load(self._on_device(slots), self._on_device(places)) for slots, places in self._tier.queued_loads()]
        for load in new:
            self._lifetimes.note(self._canary.allocate, load.slots)
        self.loads += new
        return bool(new)

    def end_loads(self) -> None:
        """Call after the forward, during which the layers arrive."""
        loads, self.loads = self.loads, []
        self._scheduler.hold_forward_stream_for(self._tier.load_stream)  # a forward waits only for those that it reads
        with self._keeper.keeping(loads):
            for load in loads:
                self._canary.restore(load.slots, self._records[load.places])

    def _save(self, slots: torch.Tensor, places: torch.Tensor) -> None:
        self._records[places] = self._canary.save(slots)

    def _on_device(self, indices: torch.Tensor) -> torch.Tensor:
        """A copy."""
        device = self._canary.device
        return indices.clone() if indices.device == device else indices.pin_memory().to(device, non_blocking=True)
