"""The pools of continuous batching, and what happens to their pages between forwards."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from kvcanary import Canary, KVView
from kvcanary.serving.adapter import PoolSpec
from kvcanary.serving.pages import PageQueue
from kvcanary.serving.uploads import slots_of


@dataclass(frozen=True)
class PagedPool:
    """One slot space. The canary's slot is `page * page_size + offset`; the engine's, `page * stride + offset`."""

    kv: tuple[KVView, ...]
    num_pages: int
    page_size: int
    stride: int
    dummy_pages: range

    @property
    def num_slots(self) -> int:
        return self.num_pages * self.page_size

    def to_slots(self, indices: torch.Tensor) -> torch.Tensor:
        """The engine's indices as slots. One that falls between pages becomes a slot past the end."""
        if self.stride == self.page_size:
            return indices
        offsets = indices % self.stride
        slots = offsets.add(indices // self.stride, alpha=self.page_size)
        return slots.masked_fill_(offsets >= self.page_size, self.num_slots)

    def to_pages(self, block_table: torch.Tensor) -> torch.Tensor:
        if self.stride == self.page_size:
            return block_table
        return self.to_slots(block_table.long() * self.page_size) // self.page_size

    def spec(self, groups: Iterable["TableGroup"], max_requests: int, max_new_tokens: int) -> PoolSpec:
        layers = [pair for group in groups for pair in group.layers.items()]
        return PoolSpec(
            num_slots=self.num_slots,
            page_size=self.page_size,
            max_requests=max_requests,
            max_new_tokens=max_new_tokens,
            kv=self.kv,
            layers=[[number for number, views in layers if any(view is each for each in views)] for view in self.kv],
            reserved_slots=slots_of(self.dummy_pages, self.page_size),
            default_checks={"track_allocations": True},
        )


@dataclass(frozen=True)
class TableGroup:
    """Layers that share one page table a request. With a window, the table's slots are a ring of that length."""

    pool: int
    layer_type: str
    window: int | None
    tables: dict[Any, list[int]]  # by request id; the engine's own
    layers: dict[int, tuple[KVView, KVView]] = field(default_factory=dict)  # K and V, by the model's number for it


class _OffloadedPage(NamedTuple):
    records: list[torch.Tensor]  # for each group
    weight_changes: int  # how many there had been


class PageListener:
    """Hears what the engine does to pages, and tells the canaries. It also knows which hold KV from old weights."""

    def __init__(
        self,
        pools: Sequence[PagedPool],
        groups: Sequence[TableGroup],
        canaries: Sequence[Canary],
        exclusive: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._groups, self._canaries, self._exclusive = groups, canaries, exclusive
        self._queues = [PageQueue(canary, pool.page_size) for canary, pool in zip(canaries, pools, strict=True)]
        self._offloaded: dict[int, _OffloadedPage] = {}  # by the id of the request's state
        self._weight_changes = 0
        self.stale: list[set[int]] = [set() for _ in pools]

    def freed(self, pool: int, pages: Sequence[int]) -> None:
        self._queues[pool].free(pages)
        self.stale[pool].difference_update(pages)

    def allocated(self, pool: int, pages: Iterable[int]) -> None:
        self._queues[pool].allocate(pages)

    def reuses_a_page(self) -> bool:
        return any(queue.reuses_a_page() for queue in self._queues)

    def flush(self) -> None:
        """Tell the canaries of the frees and allocations so far."""
        for queue in filter(None, self._queues):
            with self._exclusive():
                queue.flush()

    def copy(self, move: Callable[[], None], pool: int, sources: list[int], targets: list[int]) -> None:
        """`move` makes the engine copy the bytes."""
        with self._exclusive():
            self.flush()
            move()
            self._canaries[pool].copy(*self._queues[pool].slots(sources, targets))
        stale = self.stale[pool]
        stale.update([target for source, target in zip(sources, targets, strict=True) if source in stale])

    def offloaded(self, state: Any, tables: list[list[int]]) -> None:
        """This does not flush, since the engine may free the pages before it copies them out."""
        with self._exclusive():
            records = [
                self._canaries[group.pool].save(*self._queues[group.pool].slots(pages))
                for group, pages in zip(self._groups, tables, strict=True)
            ]
        is_stale = any(self.stale[group.pool] for group in self._groups)  # its own pages may have been freed
        self._offloaded[id(state)] = _OffloadedPage(records, -1 if is_stale else self._weight_changes)
        weakref.finalize(state, self._offloaded.pop, id(state), None)

    def restore(self, move: Callable[[], None], scheduled: Mapping[Any, Any]) -> None:
        """`move` makes the engine bring back those of the scheduled states, given by request id, that it offloaded."""
        returning = {name: state for name, state in scheduled.items() if id(state) in self._offloaded}
        if not returning:
            return move()
        with self._exclusive():
            self.flush()
            move()
            for name, state in returning.items():
                saved = self._offloaded.pop(id(state))
                for group, records in zip(self._groups, saved.records, strict=True):
                    pages = group.tables.get(name, [])
                    (slots,) = self._queues[group.pool].slots(pages)
                    self._canaries[group.pool].restore(slots[: len(records)], records[: len(slots)])
                    if saved.weight_changes != self._weight_changes:
                        self.stale[group.pool].update(pages)

    def weights_changed(self, written: Sequence[set[int]]) -> None:
        """`written` has, for each pool, the pages that hold KV at this moment."""
        self._weight_changes += 1
        self.stale = list(written)

    def first_stale_page(self, request_id: Any) -> tuple[TableGroup, int] | None:
        """A group, and the place in the request's table there."""
        for group in self._groups:
            stale = self.stale[group.pool]
            if stale and not stale.isdisjoint(table := group.tables.get(request_id, ())):
                return group, next(place for place, page in enumerate(table) if page in stale)
        return None
