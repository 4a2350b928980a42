"""Where each generation of the engine keeps its KV and its pages. Nothing else depends on the version."""

import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from kvcanary import KVView
from kvcanary.serving.patches import Hook, Patches
from kvcanary.serving.versions import Release, unsupported

TRANSFORMERS = Release("transformers", "5.17.0 to 5.27.1", "the extra [transformers] brings it")
_FULL, _SLIDING = "full_attention", "sliding_attention"
_LAYER_TYPES = {
    "FullAttentionCacheAllocator": _FULL,
    "MLACacheAllocator": _FULL,
    "SlidingAttentionCacheAllocator": _SLIDING,
}


@dataclass(frozen=True)
class Pool:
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


@dataclass(frozen=True)
class Group:
    """Layers that share one page table a request."""

    pool: int
    layer_type: str
    window: int | None
    tables: dict[str, list[int]]  # by request id; the engine's own


class PageListener(Protocol):
    """Hears what the engine does to pages. `move` makes the engine move the bytes."""

    def freed(self, pool: int, pages: Iterable[int]) -> None: ...

    def allocated(self, pool: int, pages: Iterable[int]) -> None: ...

    def copy(self, move: Callable[[], None], pool: int, sources: list[int], targets: list[int]) -> None: ...

    def offloaded(self, state: Any, tables: list[list[int]]) -> None: ...


class Layout(ABC):
    pools: list[Pool]
    groups: list[Group]  # in the order of the engine's `read_index` and `write_index`

    @abstractmethod
    def cached_pages(self, pool: int) -> list[int]:
        """Pages that no request holds, kept for their prefix."""

    @abstractmethod
    def subscribe(self, patches: Patches, offloader: Any, listener: PageListener) -> None: ...

    def holds_kv(self) -> bool:
        return any(any(group.tables.values()) or self.cached_pages(group.pool) for group in self.groups)


def layout_of(cache: Any) -> Layout:
    return _Sectors(cache) if hasattr(cache, "cache_allocators") else _SharedTensors(cache)


def _group(pool: int, allocator: Any) -> Group:
    name = type(allocator).__name__
    if name not in _LAYER_TYPES:
        raise unsupported(f"layers kept by {name}", "only full, sliding and latent attention are known")
    layer_type = _LAYER_TYPES[name]
    return Group(pool, layer_type, allocator.sliding_window if layer_type == _SLIDING else None, allocator.block_table)


class _FreeList(deque[int]):
    """The engine's queue of free pages, telling a listener of what goes in and out."""

    def __init__(self, pages: Iterable[int], patches: Patches, listener: PageListener) -> None:
        super().__init__(pages)
        self.patches, self.listener = patches, weakref.proxy(listener)  # the engine may outlive the canary

    def append(self, page: int) -> None:
        self.extend((page,))

    def extend(self, pages: Iterable[int]) -> None:
        pages = list(pages)
        super().extend(pages)
        if self.patches.active:
            self.listener.freed(0, pages)

    def popleft(self) -> int:
        page = super().popleft()
        if self.patches.active:
            self.listener.allocated(0, (page,))
        return page


class _SharedTensors(Layout):
    """As in 5.17: every group takes its pages from the same `[slots, heads, dim]` tensors, dummy pages last."""

    def __init__(self, cache: Any) -> None:
        self._cache, self._manager = cache, cache._block_manager
        kv = tuple(KVView(tensor) for tensor in (*cache.key_cache, *cache.value_cache))
        num_pages = len(cache.key_cache[0]) // cache.block_size
        self.pools = [Pool(kv, num_pages, cache.block_size, cache.block_size, range(cache.num_blocks, num_pages))]
        self.groups = [_group(0, allocator) for allocator in cache.group_cache_managers]
        if any(group.window == 1 for group in self.groups):
            raise unsupported("sliding_window=1", "this release of transformers takes it to mean no window")

    def cached_pages(self, pool: int) -> list[int]:
        return list(self._manager._init_block_ids)

    def subscribe(self, patches: Patches, offloader: Any, listener: PageListener) -> None:
        def copy(original: Hook, sources: list[int], targets: list[int]) -> None:
            listener.copy(lambda: original(sources, targets), 0, sources, targets)

        def offload(original: Hook, victims: list[Any]) -> Any:
            result = original(victims)
            for state in victims:
                listener.offloaded(state, [group.tables.get(state.request_id, []) for group in self.groups])
            return result

        patches.wrap(self._cache, "copy_cache", copy)
        patches.wrap(offloader, "_offload_to_cpu", offload)
        # This one stays after `undo`, silent: the engine's thread may be using the queue at that moment.
        self._manager._uninit_block_ids = _FreeList(self._manager._uninit_block_ids, patches, listener)


class _Sectors(Layout):
    """As in 5.27: each layer type cuts one byte tensor into pages of its own size, so each is a slot space."""

    def __init__(self, cache: Any) -> None:
        self._cache, self._allocators = cache, list(cache.cache_allocators.values())
        self.groups = [_group(pool, allocator) for pool, allocator in enumerate(self._allocators)]
        self.pools = [self._pool(allocator) for allocator in self._allocators]

    @staticmethod
    def _pool(allocator: Any) -> Pool:
        page_size, stride = allocator.tokens_per_page, allocator.block_physical_stride
        num_pages = len(allocator._copy_view)
        layers = getattr(allocator, "_latent_token_views", None) or allocator._kv_token_views
        paged = (
            rows.as_strided((num_pages, page_size, *rows.shape[1:]), (stride * rows.stride(0), *rows.stride()))
            for pair in layers.values()
            for rows in pair
        )
        kv = tuple(KVView(tensor, page_dim=0, token_dim=1) for tensor in paged)
        return Pool(kv, num_pages, page_size, stride, range(num_pages - allocator.num_blocks))

    def cached_pages(self, pool: int) -> list[int]:
        return list(self._allocators[pool].ledger.cached_blocks)

    def subscribe(self, patches: Patches, offloader: Any, listener: PageListener) -> None:
        def free(original: Hook, pool: int, pages: list[int]) -> None:
            original(pool, pages)
            listener.freed(pool, pages)

        def allocate(original: Hook, pool: int, count: int) -> list[int]:
            pages = original(pool, count)
            listener.allocated(pool, pages)
            return pages

        def offload(original: Hook, victims: list[Any], tables: dict[str, dict[str, list[int]]]) -> Any:
            result = original(victims, tables)
            for state in victims:
                listener.offloaded(state, list(tables[state.request_id].values()))
            return result

        def release(original: Hook) -> None:
            raise unsupported("pause(release_memory=True)", "the pool may come back at another address")

        patches.wrap(self._cache.pool, "free_blocks", free)
        patches.wrap(self._cache.pool, "get_free_blocks", allocate)
        patches.wrap(offloader, "_offload_to_cpu", offload)
        if hasattr(self._cache, "release_memory"):
            patches.wrap(self._cache, "release_memory", release)
        for pool in range(len(self.pools)):
            self._subscribe_to_allocator(patches, listener, pool)

    def _subscribe_to_allocator(self, patches: Patches, listener: PageListener, pool: int) -> None:
        def copy(original: Hook, sources: list[int], targets: list[int]) -> None:
            listener.copy(lambda: original(sources, targets), pool, sources, targets)

        def forget_prefixes(original: Hook) -> None:
            listener.freed(pool, self.cached_pages(pool))
            original()

        patches.wrap(self._allocators[pool], "copy_blocks", copy)
        patches.wrap(self._allocators[pool].ledger, "reset", forget_prefixes)
