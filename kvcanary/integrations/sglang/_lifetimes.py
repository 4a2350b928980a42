"""Follows slots between forwards: frees, finished requests, copies of states, and trips to the host.

The scheduler does these on a stream of its own, while a forward is still running. So they are only noted then, and
told to the canaries on the forward's stream, before the next forward writes.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch

from kvcanary import Canary
from kvcanary.records import RECORD_WORDS
from kvcanary.serving.guard import Guard
from kvcanary.serving.patches import Hook

from ._pools import Pool, Survey


class Lifetimes:
    def __init__(self, runner: Any, found: Survey, canaries: dict[Pool, Canary], guard: Guard) -> None:
        self._runner, self._found, self._canaries, self._guard = runner, found, canaries, guard
        self._full = canaries[found.full]
        self._noted: list[tuple[Callable[..., None], tuple[torch.Tensor, ...]]] = []
        self._ended: dict[Canary, dict[Any, list[torch.Tensor]]] = {}
        self._kept: deque[tuple[torch.cuda.Event, object]] = deque()
        self.loads: list[tuple[torch.Tensor, torch.Tensor]] = []  # under way: slots, and their places on the host
        for pool in filter(None, (found.full, found.window)):
            self._follow_allocator(pool.allocator, canaries[pool])
        if found.states:
            copy = canaries[found.states].copy
            self._after(found.states.cache, "copy_from", lambda _, *slots: self._note(copy, *map(torch.clone, slots)))

    def _after(self, owner: Any, name: str, note: Callable[..., object]) -> None:
        self._guard.patches.follow(owner, name, lambda *args, **kwargs: note(*args))

    def _note(self, tell: Callable[..., None], *tensors: torch.Tensor) -> None:
        """The tensors must not change. A view of the table may."""
        self._noted.append((tell, tensors))

    def _follow_allocator(self, allocator: Any, canary: Canary) -> None:
        size = allocator.page_size
        free, allocate = partial(canary.free, page_size=size), partial(canary.allocate, page_size=size)

        def freed(_: None, slots: torch.Tensor) -> None:
            if allocator.free_group is None and slots.numel():  # a group's come this way again, at its end
                self._note(free, slots.clone())

        def taken(slots: torch.Tensor | None, *_: Any) -> None:
            if slots is not None:
                self._note(allocate, torch.where(slots % size == 0, slots // size, -1))

        if hasattr(allocator, "_release_page_ids"):
            self._after(allocator, "_release_page_ids", lambda _, *pages: self._note(free, torch.cat(pages)))
        else:
            self._after(allocator, "free", freed)
        if self._guard.settings.canary.get("track_allocations"):
            for name in ("alloc", "alloc_extend", "alloc_decode"):
                self._after(allocator, name, taken)

    def follow_host(self, controller: Any) -> None:
        """HiCache. Records stay on the device while their KV is on the host."""
        shape, device = (controller.mem_pool_host.logical_size, RECORD_WORDS), self._full.device
        self._on_host = torch.zeros(shape, dtype=torch.int64, device=device)
        self._load_stream = controller.l2_transfer_engine.host_to_device_stream

        def write(original: Hook, device_indices: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            places = original(device_indices, *args, **kwargs)
            if places is not None and len(places):
                self._note(self._save, *self._copies(device_indices, places))
            return places

        self._guard.patches.wrap(controller, "write", write)

    def _copies(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        device = self._full.device
        return [
            each.clone() if each.device == device else each.pin_memory().to(device, non_blocking=True)
            for each in tensors
        ]

    def _save(self, slots: torch.Tensor, places: torch.Tensor) -> None:
        self._on_host[places] = self._full.save(slots)

    def note_loads(self, operations: list[Any]) -> None:
        """These are about to start. Until `end_loads`, no sweep may read their slots."""
        for each in (each for each in operations if len(each.host_indices)):
            slots, places = self._copies(each.device_indices, each.host_indices)
            self._note(self._full.allocate, slots)
            self.loads.append((slots, places))

    def end_loads(self) -> None:
        """After the forward, during which the layers arrive."""
        loads, self.loads = self.loads, []
        self._runner.forward_stream.wait_stream(self._load_stream)  # a forward waits only for those that it reads
        with self._keeping(loads):
            for slots, places in loads:
                self._full.restore(slots, self._on_host[places])

    def note_exit(self, request: Any) -> None:
        """Before its row is rewritten: the prefix cache may swap its slots for equal ones."""
        if self._guard.settings.exit_audit and request.kv.holds_kv:
            row = self._runner.req_to_token_pool.req_to_token[request.kv.req_pool_idx, : request.kv.kv_committed_len]
            self._ended.setdefault(self._full, {}).setdefault(request.rid, []).append(row.clone())
            if self._found.window:
                slots = self._runner.token_to_kv_pool.full_to_swa_index_mapping[row]
                self._ended.setdefault(self._canaries[self._found.window], {}).setdefault(request.rid, []).append(slots)

    def tell(self) -> None:
        """Call on the forward's stream, once that has waited for the scheduler's."""
        if not (self._ended or self._noted):
            return
        ended, noted, self._ended, self._noted = self._ended, self._noted, {}, []
        with self._keeping(ended, noted):
            self._guard.audit_exits(ended)
            for tell, run in groupby(noted, key=lambda each: each[0]):
                calls = [tensors for _, tensors in run]
                if len(calls) > 1 and len(calls[0]) == 1:  # an eviction frees node by node
                    calls = [(torch.cat([slots for (slots,) in calls]),)]
                for tensors in calls:
                    tell(*tensors)

    @contextmanager
    def _keeping(self, *holders: object) -> Iterator[None]:
        """Keeps tensors of another stream's from reuse until the current one has done the block's work.

        `record_stream` would cost an event for each tensor, and an eviction brings hundreds.
        """
        try:
            yield
        finally:
            if self._full.device.type == "cuda":
                self._kept.append((torch.cuda.current_stream().record_event(), holders))
            while self._kept and self._kept[0][0].query():
                self._kept.popleft()
