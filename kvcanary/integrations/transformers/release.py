"""Every name that kvcanary takes from transformers, for each generation of it. No other module knows the release.

In order: the paged cache, the engine of continuous batching, and models with their plain `generate`.
"""

import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch

from kvcanary import KVView
from kvcanary.serving.patches import Hook, Patches, ReportingPatches
from kvcanary.serving.versions import Release, unsupported

from .pools import LayerGroup, PagedPool, PageListener

TRANSFORMERS = Release("transformers", "5.17.0 to 5.27.1", "the extra [transformers] brings it")
BATCHING_MODULE = "transformers.generation.continuous_batching.continuous_api"
GENERATE_MODULE = "transformers.generation.utils"
UNKNOWN_TOKEN = -1

# The paged cache

_FULL, _SLIDING = "full_attention", "sliding_attention"
_LAYER_TYPES = {
    "FullAttentionCacheAllocator": _FULL,
    "MLACacheAllocator": _FULL,
    "SlidingAttentionCacheAllocator": _SLIDING,
}


class CacheLayout(ABC):
    """Where one generation of the engine keeps its KV and its pages."""

    pools: list[PagedPool]
    groups: list[LayerGroup]  # in the order of the engine's `read_index` and `write_index`

    @abstractmethod
    def cached_pages(self, pool: int) -> list[int]:
        """Pages that no request holds, kept for their prefix."""

    @abstractmethod
    def subscribe(self, patches: Patches, offloader: Any, listener: PageListener) -> None: ...

    def holds_kv(self) -> bool:
        return any(any(group.tables.values()) or self.cached_pages(group.pool) for group in self.groups)


def _layout_of(cache: Any) -> CacheLayout:
    return _Sectors(cache) if hasattr(cache, "cache_allocators") else _SharedTensors(cache)


def _group(pool: int, allocator: Any) -> LayerGroup:
    name = type(allocator).__name__
    if name not in _LAYER_TYPES:
        raise unsupported(f"layers kept by {name}", "only full, sliding and latent attention are known")
    layer_type = _LAYER_TYPES[name]
    window = allocator.sliding_window if layer_type == _SLIDING else None
    return LayerGroup(pool, layer_type, window, allocator.block_table)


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


class _SharedTensors(CacheLayout):
    """As in 5.17: every group takes its pages from the same `[slots, heads, dim]` tensors, dummy pages last."""

    def __init__(self, cache: Any) -> None:
        self._cache, self._manager = cache, cache._block_manager
        keys, values = [*map(KVView, cache.key_cache)], [*map(KVView, cache.value_cache)]
        num_pages = len(cache.key_cache[0]) // cache.block_size
        dummy_pages = range(cache.num_blocks, num_pages)
        self.pools = [PagedPool((*keys, *values), num_pages, cache.block_size, cache.block_size, dummy_pages)]
        self.groups = [_group(0, allocator) for allocator in cache.group_cache_managers]
        for layer, (group, place) in cache.layer_index_to_group_indices.items():
            self.groups[group].layers[layer] = (keys[place], values[place])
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
                if state.is_cpu_offloaded:  # else there was no room, and it will start again
                    listener.offloaded(state, [group.tables.get(state.request_id, []) for group in self.groups])
            return result

        patches.wrap(self._cache, "copy_cache", copy)
        patches.wrap(offloader, "_offload_to_cpu", offload)
        # This one stays after `undo`, silent: the engine's thread may be using the queue at that moment.
        self._manager._uninit_block_ids = _FreeList(self._manager._uninit_block_ids, patches, listener)


class _Sectors(CacheLayout):
    """As in 5.27: each layer type cuts one byte tensor into pages of its own size, so each is a slot space."""

    def __init__(self, cache: Any) -> None:
        self._cache, self._allocators = cache, list(cache.cache_allocators.values())
        self.pools, self.groups = [], []
        for number, allocator in enumerate(self._allocators):
            self.groups.append(group := _group(number, allocator))
            rows_by_layer = getattr(allocator, "_latent_token_views", None) or allocator._kv_token_views
            for layer, (keys, values) in rows_by_layer.items():
                group.layers[layer] = (self._paged(allocator, keys), self._paged(allocator, values))
            kv = tuple(view for pair in group.layers.values() for view in pair)
            num_pages, stride = len(allocator._copy_view), allocator.block_physical_stride
            dummy_pages = range(num_pages - allocator.num_blocks)
            self.pools.append(PagedPool(kv, num_pages, allocator.tokens_per_page, stride, dummy_pages))

    @staticmethod
    def _paged(allocator: Any, rows: torch.Tensor) -> KVView:
        """The other layers' rows lie between one page of this layer and the next."""
        shape = (len(allocator._copy_view), allocator.tokens_per_page, *rows.shape[1:])
        strides = (allocator.block_physical_stride * rows.stride(0), *rows.stride())
        return KVView(rows.as_strided(shape, strides), page_dim=0, token_dim=1)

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
                if state.is_cpu_offloaded:  # else there was no room, and it will start again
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


# The engine of continuous batching. A "state" is its record of one request.


def request_id(state: Any) -> Any:
    return state.request_id


def prompt_length(state: Any) -> int:
    """After a preemption, that includes what it had generated."""
    return len(state.initial_tokens)


def scheduled_length(state: Any) -> int:
    """How many tokens' KV it has once every forward that is scheduled has run."""
    return state.position_offset


def token_count(state: Any) -> int:
    return len(state.initial_tokens) + len(state.generated_tokens)


def tokens(state: Any, start: int, stop: int) -> list[int]:
    prompt_len = len(state.initial_tokens)
    generated = state.generated_tokens[max(start - prompt_len, 0) : max(stop - prompt_len, 0)]
    known = [*map(int, state.initial_tokens[start:stop]), *generated]  # a prompt may hold 0-d tensors
    # In async batching, the newest is still on the device.
    return known + [UNKNOWN_TOKEN] * (stop - start - len(known))


def was_preempted(state: Any) -> bool:
    return bool(state._true_initial_tokens)


def has_output(state: Any) -> bool:
    """A fork has some from its start, and so has a request that starts again after a preemption."""
    return bool(state.generated_tokens or state._true_initial_tokens)


def _is_complete(state: Any) -> bool:
    """The state that a preemption discards is marked as finished too, but is given no time of ending."""
    return state.status.name == "FINISHED" and state.lifespan[1] >= 0


class ScheduledRequest(NamedTuple):
    state: Any
    prefix_len: int
    extend_len: int


class ForwardInputs:
    """The tensors that the model is given. Those of a group come in the order of `CacheLayout.groups`."""

    def __init__(self, inputs: dict[str, Any]) -> None:
        self.input_ids: torch.Tensor = inputs["input_ids"]  # [1, tokens], as are the positions
        self.positions: torch.Tensor = inputs["position_ids"]
        self.page_tables: torch.Tensor | None = inputs["block_table"]  # only on flash attention's decode path
        self.read_indices: Sequence[torch.Tensor] = inputs["read_index"]
        self.write_indices: Sequence[torch.Tensor] = inputs["write_index"]
        self._read_bounds = inputs["cu_seq_lens_k"]

    def read_starts(self, group: LayerGroup) -> torch.Tensor:
        """Where each request's part of the group's read indices begins."""
        bounds = self._read_bounds
        return bounds[group.layer_type] if isinstance(bounds, dict) else bounds


class BatchingEngine:
    """The parts of one batch processor. It does not hold the processor, whose end shows that the engine has gone."""

    def __init__(self, processor: Any) -> None:
        self.layout = _layout_of(processor.cache)
        self.device = self.layout.pools[0].kv[0].tensor.device
        self.tensor_parallel_size: int = processor.distributed_helper.tp_size
        self.max_requests: int = processor.cb_config.max_requests_per_batch
        self.max_new_tokens: int = processor.max_batch_tokens
        self._io, self._runner = processor.inputs_and_outputs, processor.model_runner
        self._cache, self._scheduler = processor.cache, processor.scheduler
        self._offloader, self._status = processor.offloading_manager, processor.background_thread_status
        self.stream = self._io.compute_stream
        self.scheduled()  # so that a release which keeps them elsewhere is refused now

    def _batch(self) -> list[Any]:
        io = self._io
        return (io.io_pairs[io.current_pair].host_io if hasattr(io, "io_pairs") else io).requests_in_batch

    def scheduled(self) -> list[ScheduledRequest]:
        """The requests of the next forward, in the order of its rows."""
        return [
            ScheduledRequest(each.state, each.state.position_offset - each.query_length, each.query_length)
            for each in self._batch()
        ]

    def computes_anything(self) -> bool:
        """A batch may hold only a fork, which has no new token."""
        return any(each.query_length for each in self._batch())

    def hook(
        self,
        patches: ReportingPatches,
        pages: PageListener,
        *,
        forward: Hook,
        warm_up: Hook,
        outputs_fetched: Callable[[], None],
        releasing: Callable[[Any], None],
        completing: Callable[[Any], None],
        resumed: Callable[[], None],
    ) -> None:
        """`releasing` gets the id of a request that gives up its pages. `completing` gets a state, just before that."""

        def restore(original: Hook, requests: list[Any]) -> None:
            pages.restore(lambda: original(requests), {each.state.request_id: each.state for each in requests})

        def finishing(request_id: Any) -> None:
            state = self._scheduler.active_requests.get(request_id)
            if state is not None and _is_complete(state):
                completing(state)

        patches.wrap(self._runner, "compute_batch", forward)
        patches.wrap(self._runner, "warmup", warm_up)
        patches.wrap(self._offloader, "restore_scheduled_requests", restore)
        patches.follow(self._io, "prepare_batch_update", after=lambda update: outputs_fetched())
        patches.follow(self._scheduler, "finish_request", before=finishing)
        patches.follow(self._cache, "free_blocks", before=lambda request_id, *_, **__: releasing(request_id))
        if hasattr(self._status, "pause_and_wait"):  # 5.17 cannot pause
            patches.follow(self._status, "pause_and_wait", after=lambda _: resumed())
        self.layout.subscribe(patches, self._offloader, pages)


def hook_batching(
    patches: Patches,
    api: ModuleType,
    *,
    starting: Hook,
    scheduling: Hook,
    stopping: Hook,
    destroying: Hook,
    batch: Hook,
) -> None:
    """`scheduling` wraps a method of the processor, `batch` one of the model, and the others those of the manager."""
    patches.wrap(api.ContinuousBatchingManager, "__init__", starting)
    patches.wrap(api.ContinuousBatchProcessor, "prepare_next_batch", scheduling)
    patches.wrap(api.ContinuousBatchingManager, "stop", stopping)
    patches.wrap(api.ContinuousBatchingManager, "join", stopping)
    patches.wrap(api.ContinuousBatchingManager, "destroy", destroying)
    patches.wrap(api.ContinuousMixin, "generate_batch", batch)


def entry_point(module: ModuleType) -> tuple[type | None, str]:
    """The class and method through which a program first uses one of the two modules, in any release."""
    if module.__name__ == BATCHING_MODULE:
        return getattr(module, "ContinuousBatchingManager", None), "__init__"
    return getattr(module, "GenerationMixin", None), "generate"


def engine_key(manager_or_processor: Any) -> int:
    """The same for a manager and its processor."""
    return id(manager_or_processor.output_router)


class ManagerStatus(NamedTuple):
    is_running: bool
    is_kept: bool  # for another session
    has_served_all: bool
    device: torch.device


def manager_status(manager: Any) -> ManagerStatus:
    processor = manager.batch_processor
    is_busy = processor is not None and processor.has_pending_requests()
    has_crashed = manager.background_thread_status.fatal_error is not None
    return ManagerStatus(
        manager.is_running(), processor is not None, not (is_busy or has_crashed), manager.model.device
    )


# Models


def adapter_choice(module: torch.nn.Module) -> object:
    """What PEFT changes in a layer to switch between adapters, with no change to a weight."""
    own = vars(module)
    return (str(own["_active_adapter"]), own.get("_disable_adapters")) if "_active_adapter" in own else None
