"""Every name that the live adapter takes from SGLang: imports, the methods that it hooks, and attribute paths.

The other modules hold SGLang's objects only to hand them back to this one. needs.py lists these names by the check that
needs them. Only the essential ones are imported at the top, so that a name that has moved ends only its own check.

No name here has a default. Where `hasattr` tells releases apart, each branch reads a name of its own release.
"""

import copy
import dataclasses
import inspect
import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache, partial
from http import HTTPStatus
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
import zmq  # type: ignore[import-not-found, unused-ignore]
from sglang.srt import runtime_context as context
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.managers import scheduler as scheduler_module
from sglang.srt.managers.scheduler import FINISH_ABORT, Req, Scheduler, require_mlp_sync
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, HybridReqToTokenPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.runtime_context import get_device, get_exec, get_memory, get_parallel, get_spec

from kvcanary import KVView
from kvcanary.serving.patches import HookSite, ReportingPatches
from kvcanary.serving.recompute import Numerics
from kvcanary.serving.setups import EngineSetup, read_settings

SglangRequest: TypeAlias = Any  # a Req
SglangBatch: TypeAlias = Any  # a ScheduleBatch, which the scheduler builds
SglangForward: TypeAlias = Any  # a ForwardBatch, which the model is given

_DECODE_WORKER_TOKENS = 2048  # a worker that only decodes leaves memory for the activations of at least so many
# In such a worker these backends leave out the part that attends to a long prefix, and a prefill that has one raises.
_UNFIT_TO_PREFILL = ("FlashInferMLAAttnBackend", "FlashMLABackend")


def _those_that_apply(conditions: dict[str, object]) -> list[str]:
    return [text for text, applies in conditions.items() if applies]


# In every process

BUILD_SCHEDULER = HookSite(Scheduler, "__init__")
MEET_OTHER_RANKS = HookSite(Scheduler, "init_tp_model_worker")


def measure_free_memory() -> HookSite:
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

    return HookSite(KVCacheConfigurator, "_profile_available_bytes")


def start_workers() -> HookSite:
    """In the launcher. It also names the folder of SGLang's metrics."""
    return HookSite(import_module("sglang.srt.entrypoints.engine"), "_set_envs_and_config")


def kill_schedulers() -> list[HookSite]:
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.managers import tokenizer_manager

    return [HookSite(Engine, "shutdown"), HookSite(tokenizer_manager, "kill_process_tree")]


def render_metrics() -> HookSite | None:
    """None in 0.5.23, whose server renders its metrics itself, with prometheus_client's own application."""
    if find_spec(module := "sglang.srt.observability.prometheus_exposition") is None:
        return None
    return HookSite(import_module(module).PrometheusExpositionProcess, "render")


def spans_hosts() -> bool:
    return get_parallel().nnodes > 1


class PoolSizes(NamedTuple):
    """In slots."""

    full: int
    window: int
    host: float  # HiCache's
    draft: int
    window_reach: int
    most_requests: int | None  # None if SGLang chooses


def pool_sizes(configurator: Any, budget: int) -> PoolSizes:
    """What SGLang would build from `budget` bytes."""
    from sglang.srt.model_executor.pool_configurator import create_memory_pool_configurator

    schedule, memory = context.get_schedule(), get_memory()
    sizes = create_memory_pool_configurator(configurator).calculate_pool_sizes(budget, schedule.page_size)
    full, window = sizes.full_max_total_num_tokens or sizes.max_total_num_tokens, sizes.swa_max_total_num_tokens or 0
    host = 0.0
    if memory.enable_hierarchical_cache:
        host = full * (memory.hicache_size * 1e9 / budget if memory.hicache_size > 0 else memory.hicache_ratio)
    draft = int(full + host) if get_spec().speculative_algorithm not in (None, "NGRAM") else 0
    reach = min(configurator.sliding_window_size, configurator.model_config.context_len) if window else 0
    return PoolSizes(full, window, host, draft, reach, schedule.max_running_requests)


def ray_launcher() -> ModuleType | None:
    """SGLang imports this module only to launch its schedulers through Ray."""
    return sys.modules.get("sglang.srt.ray.engine")


def kill_ray_schedulers(launcher: Any) -> HookSite:
    return HookSite(launcher.RayEngine, "shutdown")


def prepare_ray_schedulers(launcher: Any, prepare: Callable[[], None]) -> None:
    """Make each actor call `prepare` and then load the plugins, which SGLang's own actor never does."""
    from sglang.srt.plugins import load_plugins

    class SchedulerActor(launcher.SchedulerActor.__ray_actor_class__):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            prepare()
            load_plugins()
            super().__init__(*args, **kwargs)

    launcher.SchedulerActor = launcher.ray.remote(SchedulerActor)


# Ranks


class RankPlace(NamedTuple):
    name: str
    number: int  # among all of the engine's
    ranks: int
    queue: str  # shared by the ranks that schedule the same requests
    shares_queue: bool
    leads_queue: bool


def rank_place(port_args: Any) -> RankPlace:
    parallel = get_parallel()
    replica = parallel.dp_rank or 0
    replicas = 1 if parallel.attn_dp_enabled else parallel.dp_size  # data-parallel attention is within the tensor ranks
    replica_size, in_replica = (
        parallel.pp_size * parallel.tp_size,
        parallel.pp_rank * parallel.tp_size + parallel.tp_rank,
    )
    name = f"rank {parallel.tp_rank}"
    name += f" of stage {parallel.pp_rank}" if parallel.pp_size > 1 else ""
    name += f" of engine {replica}" if parallel.dp_size > 1 else ""
    return RankPlace(
        name=name,
        number=in_replica + (replica * replica_size if replicas > 1 else 0),
        ranks=replica_size * replicas,
        queue=f"sglang-{port_args.instance_id}-{replica}-{parallel.attn_dp_rank}",
        shares_queue=parallel.attn_tp_size > 1,
        leads_queue=parallel.attn_tp_rank == 0 and parallel.pp_rank == 0,
    )


def highest_among_ranks(*values: int) -> list[int]:
    """Each value's highest among the tensor-parallel ranks. They must all ask at the same point."""
    group = get_parallel().tp_group
    if group.world_size == 1:
        return list(values)
    highest = torch.tensor(values, dtype=torch.int64, device="cpu")
    torch.distributed.all_reduce(highest, torch.distributed.ReduceOp.MAX, group=group.cpu_group)
    return highest.tolist()


# Pools


class SglangPool:
    """One space of slots. `layers` has the model's layer of each view."""

    kind: str
    views: list[KVView]
    layers: list[int]
    num_slots: int
    page_size: int = 1


class _PoolContents(NamedTuple):
    """All the tensors of a cache."""

    rows: Sequence[tuple[int, KVView]] = ()  # those in which a token is a row, each with its layer
    opaque: Sequence[tuple[torch.Tensor, int]] = ()  # the others, each with the slots that one of its rows serves
    is_compressed: bool = False  # several tokens give one entry, by way of a state that is kept elsewhere


def _rows(layers: Sequence[int], *parts: Sequence[torch.Tensor], **view: Any) -> list[tuple[int, KVView]]:
    """Each part has a tensor for every layer. That of a layer which shares another's is empty."""
    each = (pair for part in parts for pair in zip(layers, part, strict=True))
    return [(layer, KVView(tensor, **view)) for layer, tensor in each if len(tensor)]


def _plain_contents(cache: Any, layers: Sequence[int]) -> _PoolContents:
    """fp8 is stored as bytes, so a view is told its type."""
    values = (cache.k_buffer, cache.v_buffer)
    if cache.is_quantized_kv_cache:
        scales = (cache.k_scale_buffer, cache.v_scale_buffer)
        if cache.quant_method.name == "fp4_mx_block16":
            return _PoolContents(_rows(layers, *values, *scales, dtype=torch.uint8))
        return _opaque_contents(cache, *values, *scales, cache.native_k_scale_buffer, cache.native_v_scale_buffer)
    if cache.kv_cache_layout == "nhd":
        return _PoolContents(_rows(layers, *values, dtype=cache.dtype))
    if cache.kv_cache_layout == "hnd":  # [pages, heads, tokens, dimensions]
        return _PoolContents(_rows(layers, *values, token_dim=2, dtype=cache.dtype))
    return _opaque_contents(cache, *values)


def _opaque_contents(cache: Any, *parts: Sequence[torch.Tensor] | None) -> _PoolContents:
    """Whether a tensor is counted in slots or in pages, a kernel may arrange each page as it likes."""
    tensors = [tensor for part in parts for tensor in part or ()]
    return _PoolContents(opaque=[(tensor, 1 if len(tensor) >= cache.size else cache.page_size) for tensor in tensors])


def _mxfp8_contents(cache: Any, layers: Sequence[int]) -> _PoolContents:
    return _opaque_contents(cache, cache.k_buffer, cache.v_buffer, cache.k_scale_buffer, cache.v_scale_buffer)


def _latent_contents(cache: Any, layers: Sequence[int]) -> _PoolContents:
    return _PoolContents(_rows(layers, cache.kv_buffer, dtype=cache.dtype))


def _fp4_latent_contents(cache: Any, layers: Sequence[int]) -> _PoolContents:
    return _PoolContents(_rows(layers, cache.kv_buffer, cache.kv_scale_buffer, dtype=torch.uint8))


def _dsa_contents(cache: Any, layers: Sequence[int]) -> _PoolContents:
    """An fp8 latent has its scales within its row. A page of the indexer has all its keys, and then their scales."""
    rows = _rows(layers, cache.kv_buffer, dtype=torch.uint8 if cache.dsa_kv_cache_store_fp8 else cache.dtype)
    keys = [(tensor, cache.page_size) for tensor in cache.index_k_with_scale_buffer]
    return _PoolContents(rows, keys, is_compressed=cache.index_kpool > 1)


def _minimax_contents(cache: Any, layers: Sequence[int]) -> _PoolContents:
    main = _plain_contents(cache.main_pool, layers)
    rows, opaque = list(main.rows), list(main.opaque)
    if cache.index_kv_pool is not None:
        index = _plain_contents(cache.index_kv_pool, list(cache.index_kv_layer_id_mapping))
        rows, opaque = [*rows, *index.rows], [*opaque, *index.opaque]
    if (keys := cache.index_k_pool) is not None:
        rows += _rows(list(cache.index_k_layer_id_mapping), keys.k_buffer, dtype=keys.dtype)
    return _PoolContents(rows, opaque)


def _v4_compressed_contents(cache: Any, layers: Sequence[int]) -> _PoolContents:
    """The entry for slot `n` is number `n // ratio` of its pool, so the pages of all the pools line up."""
    by_ratio = [(ratio, pool, pool.kv_buffer) for ratio, pool in cache.kv_pools.items()]
    by_ratio += [(ratio, pool, pool.contiguous_page_row_buffers()) for ratio, pool in cache.index_pools.items()]
    opaque = [(tensor, ratio * pool.page_size) for ratio, pool, tensors in by_ratio for tensor in tensors]
    return _PoolContents(opaque=opaque, is_compressed=True)


def _v4_window_contents(cache: Any, layers: Sequence[int]) -> _PoolContents:
    return _PoolContents(opaque=[(tensor, cache.page_size) for tensor in cache.kv_buffer])


_V4_POOL = "DeepSeekV4TokenToKVPool"
_SPARSE_POOLS = ("DSATokenToKVPool", "MiniMaxSparseKVPool")
# A kind must match exactly, since a subclass may keep its bytes in any other way.
_CONTENTS = {
    "MHATokenToKVPool": _plain_contents,
    "MHATokenToKVPoolMXFP8": _mxfp8_contents,
    "MLATokenToKVPool": _latent_contents,
    "MLATokenToKVPoolFP4": _fp4_latent_contents,
    "DSATokenToKVPool": _dsa_contents,
    "MiniMaxSparseKVPool": _minimax_contents,
    _V4_POOL: _v4_compressed_contents,
    "DeepSeekV4SingleKVPool": _v4_window_contents,
    "DeepSeekV4UniformFP8KVPool": _v4_window_contents,
}


def _in_pages(tensor: torch.Tensor, rows_per_page: int) -> torch.Tensor:
    return tensor[: len(tensor) // rows_per_page * rows_per_page].unflatten(0, (-1, rows_per_page))


class AttentionPool(SglangPool):
    def __init__(self, reach: str, cache: Any, allocator: Any, layers: Sequence[int]) -> None:
        contents = _CONTENTS[type(cache).__name__](cache, layers)
        self.kind = f"{reach} latent attention" if isinstance(cache, MLATokenToKVPool) else f"{reach} attention"
        self.page_size, self._allocator = allocator.page_size, allocator
        self.layers, self.views = [layer for layer, _ in contents.rows], [view for _, view in contents.rows]
        self.opaque_pages = [_in_pages(each, self.page_size // slots) for each, slots in contents.opaque if len(each)]
        self.is_compressed = contents.is_compressed
        self.num_slots = min((view.num_slots for view in self.views), default=allocator.size + self.page_size)
        # (targets, sources). DeepSeek-V4 cannot move its entries, so its drafts are never a tree.
        self.move = None if type(cache).__name__.startswith("DeepSeekV4") else HookSite(cache, "move_kv_cache")
        self.allocations = [HookSite(allocator, name) for name in ("alloc", "alloc_extend", "alloc_decode")]
        self.frees_pages = type(allocator) is PagedTokenToKVPoolAllocator
        self.free = HookSite(allocator, "_release_page_ids" if self.frees_pages else "free")

    def defers_frees(self) -> bool:
        """SGLang is gathering frees into a group, and will make the call again with all of them."""
        return self._allocator.free_group is not None


class StatePool(SglangPool):
    def __init__(self, pool: Any) -> None:
        stacks = [each for each in (*pool.mamba_cache.conv, pool.mamba_cache.temporal) if each.numel()]
        self.kind, self.views = "recurrent state", [KVView(layer) for stack in stacks for layer in stack]
        self.layers = list(pool.mamba_layer_ids) * len(stacks)
        self.num_slots = min(view.num_slots for view in self.views)
        self.copy = HookSite(pool, "copy_from")  # (sources, targets)
        self.has_other_state = bool(pool._slot_siblings)


def pool_obstacles(cache: Any, allocator: Any) -> list[str]:
    if (kind := type(cache).__name__) not in _CONTENTS:
        return [f"a KV pool of kind {kind}"]
    if kind == _V4_POOL and not _has_paged_window(cache):
        return ["DeepSeek-V4 with its windows in rings"]
    if type(allocator) not in (TokenToKVPoolAllocator, PagedTokenToKVPoolAllocator):
        return [f"an allocator of kind {type(allocator).__name__}"]
    return _those_that_apply(
        {
            "a model with no layer of full attention": not cache.layer_num,
            "DeepSeek-V4 with HiCache": kind == _V4_POOL and get_memory().enable_hierarchical_cache,
            # Its scales lie in tensors of their own.
            "AMD's FP4 indexer": kind == "DSATokenToKVPool" and type(cache.index_key_cache).__name__ != "IndexKeyCache",
        }
    )


def _has_paged_window(cache: Any) -> bool:
    """Of DeepSeek-V4's pool."""
    return cache.swa_kv_pool is not None and cache.swa_req_ring_size is None


class _PoolParts(NamedTuple):
    cache: Any
    allocator: Any
    layers: list[int]


def _attention_parts(runner: Any) -> dict[str, _PoolParts]:
    """By their reach."""
    cache, allocator = runner.token_to_kv_pool, runner.token_to_kv_pool_allocator
    if type(cache) is SWAKVPool and type(allocator) is SWATokenToKVPoolAllocator:
        windowed = [layer for layer, (_, in_window) in cache.layers_mapping.items() if in_window]
        full = [layer for layer in cache.layers_mapping if layer not in windowed]
        return {
            "full": _PoolParts(cache.full_kv_pool, allocator.full_attn_allocator, full),
            "sliding-window": _PoolParts(cache.swa_kv_pool, allocator.swa_attn_allocator, windowed),
        }
    if type(cache).__name__ == _V4_POOL and type(allocator) is SWATokenToKVPoolAllocator and _has_paged_window(cache):
        return {  # every layer has a window, and most have compressed entries for the whole sequence too
            "full": _PoolParts(cache, allocator.full_attn_allocator, []),
            "sliding-window": _PoolParts(cache.swa_kv_pool, allocator.swa_attn_allocator, []),
        }
    if type(cache) is HybridLinearKVPool:
        return {"full": _PoolParts(cache.full_kv_pool, allocator, list(cache.full_attention_layer_id_mapping))}
    return {"full": _PoolParts(cache, allocator, [cache.start_layer + layer for layer in range(cache.layer_num)])}


# The lists that a decode kernel reads


class FlatList(NamedTuple):
    slots: torch.Tensor
    bounds: torch.Tensor
    window: int | None = None  # it counts the query


class DecodeLists(Protocol):
    """The flat lists that a backend copies out of `req_to_token`: the full pool's, and then the window's.

    Each forward fills them anew on its own stream, and the scheduler never writes to them. So, unlike the table, they
    can be read when the forward has been launched.
    """

    leaves_windows_out: bool  # the model has windows whose lists are not among these

    def hook(self, patches: ReportingPatches) -> None: ...

    def graph_buffer(self) -> object | None:
        """None without graphs. If SGLang captures them again, it makes new buffers."""

    def in_graphs(self) -> list[FlatList]: ...

    def of_last_eager_forward(self) -> list[FlatList]: ...


class _TritonLists:
    def __init__(self, backend: Any, with_window: bool) -> None:
        self._backend = backend
        # The backend gains this attribute when graphs are captured.
        self._has_graphs = "cuda_graph_kv_indices" in vars(backend)
        self._window_name: str | None = None  # SGLang's name for the window's pool. 0.5.23 has one window, and no name
        self._window: int | None = None
        if hasattr(backend, "window_lengths"):
            if with_window:
                (self._window_name,) = backend.window_write_sub_pools
                self._window = backend.window_lengths[self._window_name]
            self.leaves_windows_out = len(backend.window_lengths) > int(with_window)
        else:
            self._window = backend.sliding_window_size if with_window else None
            self.leaves_windows_out = (backend.sliding_window_size or 0) > 0 and not with_window

    def hook(self, patches: ReportingPatches) -> None:
        """The backend keeps all that is needed."""

    def graph_buffer(self) -> object | None:
        return self._backend.cuda_graph_kv_indices if self._has_graphs else None

    def in_graphs(self) -> list[FlatList]:
        """A replay leaves the backend's `forward_metadata` as some earlier forward had it."""
        backend, name = self._backend, self._window_name
        lists = [FlatList(backend.cuda_graph_kv_indices, backend.kv_indptr)]
        if self._window is not None:
            slots, bounds = backend.cuda_graph_window_kv_indices, backend.window_kv_indptr
            lists.append(
                FlatList(slots[name], bounds[name], self._window) if name else FlatList(slots, bounds, self._window)
            )
        return lists

    def of_last_eager_forward(self) -> list[FlatList]:
        plan, name = self._backend.forward_metadata, self._window_name
        lists = [FlatList(plan.kv_indices, plan.kv_indptr)]
        if name:
            lists.append(FlatList(plan.windows[name].kv_indices, plan.windows[name].kv_indptr, self._window))
        elif self._window is not None:
            lists.append(FlatList(plan.window_kv_indices, plan.window_kv_indptr, self._window))
        return lists


class _FlashInferLists:
    """A model with windows has two of FlashInfer's wrappers, of which the window's is the first."""

    def __init__(self, backend: Any, with_window: bool) -> None:
        self._backend, self._has_graphs = backend, "cuda_graph_kv_indices" in vars(backend)
        *windowed, full = range(len(backend.decode_wrappers))
        self._windows: dict[int, int | None] = {full: None}  # by wrapper
        if with_window:
            (number,) = windowed
            self._windows[number] = backend.indices_updater_decode.sliding_window_size + 1
        self.leaves_windows_out = bool(windowed) and not with_window
        self._planned: dict[int, FlatList] = {}

    def hook(self, patches: ReportingPatches) -> None:
        """Outside graphs, each step makes new lists, and gives them to the wrappers alone."""
        for number in self._windows:
            patches.follow(self._backend.decode_wrappers[number], "begin_forward", before=partial(self._plan, number))

    def _plan(self, number: int, indptr: torch.Tensor, indices: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        self._planned[number] = FlatList(indices, indptr, self._windows[number])

    def graph_buffer(self) -> object | None:
        return self._backend.cuda_graph_kv_indices if self._has_graphs else None

    def in_graphs(self) -> list[FlatList]:
        slots, bounds = self._backend.cuda_graph_kv_indices, self._backend.kv_indptr
        return [FlatList(slots[number], bounds[number], window) for number, window in self._windows.items()]

    def of_last_eager_forward(self) -> list[FlatList]:
        return [self._planned.pop(number) for number in self._windows]


_LISTS_OF_BACKEND: dict[str, Callable[[Any, bool], DecodeLists]] = {
    "TritonAttnBackend": _TritonLists,
    "FlashInferAttnBackend": _FlashInferLists,
}


# The scheduler

# What an incident says of it, by the group of settings that has each. These only describe, so a release may lack any.
_FLAGS = {
    "get_model": "model_path dtype quantization revision kv_cache_dtype",
    "get_schedule": "page_size chunked_prefill_size enable_mixed_chunk disable_overlap_schedule schedule_policy",
    "get_memory": "disable_radix_cache radix_eviction_policy enable_hierarchical_cache",
    "get_parallel": "tp_size pp_size dp_size",
    "get_spec": "speculative_algorithm speculative_num_draft_tokens speculative_eagle_topk",
    "get_exec": "kernel.attention_backend graph.disable_cuda_graph mamba.mamba_radix_cache_strategy",
    "get_lora": "enable_lora",
}


class SchedulerSites(NamedTuple):
    """What is hooked in a scheduler. The comments give the arguments that the hooks use."""

    receive: HookSite  # (messages), on every pass of the loop
    match_prefix: HookSite  # (request)
    launch: HookSite  # (batch), on the forward's stream
    forward: HookSite  # (forward) -> output
    process_result: HookSite  # (batch, result)
    release: HookSite  # (request), if it holds KV
    idle: HookSite
    sleep: HookSite
    flush: HookSite
    exit: HookSite


class WeightSites(NamedTuple):
    """The calls through which the served model's weights change. A draft model has an updater of its own."""

    whole_updates: list[HookSite]  # -> (succeeded, message)
    begin: HookSite  # of an update in parts
    parts: list[HookSite]  # -> (succeeded, message)
    end: HookSite
    departures: list[HookSite]  # after these, some weights or the pools may be gone
    returns: HookSite


class SglangScheduler:
    """One rank, which is both a scheduler and a worker."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = self.itself = scheduler  # the public names of these two are for release_transfers.py
        self._runner = self.runner = runner = scheduler.tp_worker.model_runner
        self._rows = runner.req_to_token_pool
        self._allocator = runner.token_to_kv_pool_allocator
        self.table: torch.Tensor = self._rows.req_to_token
        self.page_size: int = self._allocator.page_size
        self.most_drafts: int = context.max_speculative_num_draft_tokens() or 1
        self.speculates: bool = get_spec().speculative_algorithm is not None
        self.offloads: bool = get_memory().enable_hierarchical_cache
        self.role: str = context.get_disagg().disaggregation_mode  # "prefill", "decode", or "null" for both
        self.has_draft_model: bool = self.speculates and get_spec().speculative_algorithm != "NGRAM"
        self.is_pipelined: bool = get_parallel().pp_size > 1
        self.saves_memory: bool = get_exec().features.enable_memory_saver
        self.has_state = isinstance(self._rows, HybridReqToTokenPool)
        self.has_window = "sliding-window" in _attention_parts(runner)
        self.is_multimodal: bool = runner.model_config.is_multimodal
        self.is_mrope: bool = runner.model_config.model_is_mrope
        self.sleeps_when_idle: bool = bool(get_device().sleep_on_idle or scheduler.idle_sleeper)
        self.being_answered: Sequence[SglangRequest] = ()  # SGLang itself keeps no list of these
        self._is_before_1_0 = not hasattr(scheduler, "inflight_steps")
        # Before 1.0, an engine that does not run ahead of its forwards leaves their stream unused.
        self._has_one_stream = self._is_before_1_0 and not (scheduler.enable_overlap or self.is_pipelined)

    # What it is made of

    def unsupported_features(self) -> dict[str, Callable[[], object]]:
        """Each with a function that says whether it is on. One that a release has renamed raises AttributeError."""
        scheduler, runner = self._scheduler, self._runner
        parallel, memory, features = get_parallel(), get_memory(), get_exec().features
        algorithm, tree = get_spec().speculative_algorithm, type(scheduler.tree_cache)
        return {
            "speculation with pipeline parallelism": lambda: self.is_pipelined and self.speculates,
            "context parallelism": lambda: parallel.dcp_size > 1 or parallel.attn_cp_size > 1,
            "elastic expert parallelism": lambda: get_exec().moe.elastic_ep_backend,
            "unified memory": lambda: memory.enable_unified_memory,
            "a pool that is sized after graph capture": lambda: runner.token_to_kv_pool.post_capture_active,
            "HiSparse": lambda: memory.enable_hisparse,
            "LMCache": lambda: memory.enable_lmcache,
            "an external prefix cache": lambda: memory.enable_unified_cache_external_linker,
            f"a prefix cache of kind {tree.__name__}": lambda: tree is not UnifiedRadixCache,
            "an encoder's replayed windows": lambda: features.enable_encoder_swa_bounded_replay,
            "a decoder's replayed windows": lambda: features.enable_decoder_swa_bounded_replay,
            "an encoder-decoder model": lambda: runner.model_config.is_encoder_decoder,
            "a diffusion language model": lambda: scheduler.dllm_config is not None,
            "Unlimited-OCR's document windows": lambda: not self._is_before_1_0 and scheduler.uocr_runtime is not None,
            f"speculation by {algorithm}": lambda: algorithm not in (None, "EAGLE", "EAGLE3", "STANDALONE", "NGRAM"),
        }

    def setup(self, pool_slots: int) -> EngineSetup:
        flags: dict[str, Any] = {}
        for group, paths in _FLAGS.items():
            names = {path.split(".")[-1].replace("_", "-"): path for path in paths.split()}
            flags |= read_settings(getattr(context, group, object)(), names)
        sizes = {"page_tokens": self.page_size, "pool_tokens": pool_slots - self.page_size}
        paths_of_sizes = {
            "max_requests": "max_running_requests",
            "max_step_tokens": "chunked_prefill_size"
            if flags.get("chunked-prefill-size", 0) > 0
            else "max_prefill_tokens",
            "context_tokens": "model_config.context_len",
            "vocabulary_tokens": "model_config.vocab_size",
        }
        sizes |= read_settings(self._scheduler, paths_of_sizes)
        return EngineSetup(model=flags.pop("model-path", None), flags=flags, sizes=sizes)

    def unsupported_pools(self) -> list[str]:
        parts = _attention_parts(self._runner).values()
        return [obstacle for part in parts for obstacle in pool_obstacles(part.cache, part.allocator)]

    def has_packed_pool(self) -> bool:
        kinds = {type(part.cache).__name__ for part in _attention_parts(self._runner).values()}
        return not kinds <= {"MHATokenToKVPool", "MLATokenToKVPool"}

    def features_that_forbid_abort(self) -> list[str]:
        """With these, a request's victims cannot be made known to all of its ranks in the same step."""
        return _those_that_apply(
            {
                "pipeline parallelism": self.is_pipelined,
                "data-parallel attention on several hosts": spans_hosts() and get_parallel().attn_dp_enabled,
            }
        )

    def features_that_hide_allocations(self) -> list[str]:
        return _those_that_apply(
            {
                "HiCache": self.offloads,
                "disaggregation": self.role != "null",
                "a sliding-window pool": self.has_window,
                "the memory saver": self.saves_memory,
            }
        )

    def features_that_hide_states(self) -> list[str]:
        """With any of these, SGLang moves recurrent states by calls that are not hooked."""
        from sglang.srt.mem_cache.memory_pool import MambaPool

        has_its_own = not self._is_before_1_0 and self._allocator.state.own_state is not None
        return _those_that_apply(
            {
                "ReplaySSM": get_exec().mamba.enable_linear_replayssm or get_exec().mamba.enable_linear_replayssm_spec,
                "int8 checkpoints": self._rows.mamba_ckpt_pool is not None,
                "a model that keeps its own": has_its_own or type(self._rows.mamba_pool) is not MambaPool,
            }
        )

    def flattens_mrope(self) -> bool:
        return get_exec().deterministic.rl_on_policy_target is not None

    def attention_pool(self, reach: str) -> AttentionPool:
        """`reach` is "full" or "sliding-window"."""
        return AttentionPool(reach, *_attention_parts(self._runner)[reach])

    def state_pool(self) -> StatePool:
        return StatePool(self._rows.mamba_pool)

    def kv_scales(self) -> list[torch.Tensor]:
        layers = [layer for layer in self._runner.model.modules() if isinstance(layer, RadixAttention)]
        scales = [scale for layer in layers for scale in (layer.k_scale, layer.v_scale)]
        return [scale for scale in scales if isinstance(scale, torch.Tensor)]

    def window(self) -> int:
        """How many tokens a query reads, itself included."""
        return self._runner.sliding_window_size + 1

    def window_slots(self) -> torch.Tensor:
        """The sliding-window pool's slot for each slot of the full pool, or 0."""
        return self._runner.token_to_kv_pool.full_to_swa_index_mapping

    def state_slots(self) -> torch.Tensor:
        """The slot of the recurrent state for each row of the table."""
        return self._rows.req_index_to_mamba_index_mapping

    def _attention_backend(self, decodes: bool) -> Any:
        """The one that runs the attention layers of such a step, within any that only choose between others."""
        from sglang.srt.layers.attention.hybrid_attn_backend import HybridAttnBackend
        from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend

        backend = self._runner.attn_backend
        if isinstance(backend, HybridLinearAttnBackend):
            backend = backend.full_attn_backend
        if isinstance(backend, HybridAttnBackend):
            backend = backend.decode_backend if decodes else backend.prefill_backend
        return backend

    def decode_backend_name(self) -> str:
        return type(self._attention_backend(decodes=True)).__name__

    def features_that_hide_lists(self, with_window: bool) -> list[str] | None:
        """None if the backend is not one whose lists are known. Two-batch overlap has a backend of its own."""
        if type(backend := self._attention_backend(decodes=True)).__name__ not in _LISTS_OF_BACKEND:
            return None
        has_several_windows = hasattr(backend, "window_lengths") and len(backend.window_write_sub_pools) != 1
        return _those_that_apply(
            {
                "speculation": self.speculates,
                "batches that are padded to other ranks'": require_mlp_sync(),  # a decode may then run as a prefill
                "these window pools": with_window and has_several_windows,
            }
        )

    def decode_lists(self, with_window: bool) -> DecodeLists:
        return _LISTS_OF_BACKEND[self.decode_backend_name()](self._attention_backend(decodes=True), with_window)

    # Where it is hooked

    def sites(self) -> SchedulerSites:
        scheduler = self._scheduler
        return SchedulerSites(
            receive=HookSite(scheduler, "process_input_requests"),
            match_prefix=HookSite(Req, "init_next_round_input"),
            launch=HookSite(scheduler_module if self._is_before_1_0 else scheduler, "resolve_forward_inputs"),
            forward=HookSite(self._runner, "forward"),
            process_result=HookSite(scheduler, "process_batch_result"),
            release=HookSite(scheduler.tree_cache, "claim_kv_row"),
            idle=HookSite(scheduler, "on_idle"),
            sleep=HookSite(scheduler, "maybe_sleep_on_idle"),
            flush=HookSite(self._allocator, "clear"),
            exit=HookSite(scheduler, "release_host_resources"),
        )

    def eviction_site(self) -> HookSite:
        """(how many tokens), after each round of eviction."""
        return HookSite(self._scheduler.tree_cache, "update_eviction_metrics")

    def broadcast_site(self) -> HookSite:
        """(receiver, messages of the leading rank's own). A receiver is frozen, so its class is hooked."""
        return HookSite(type(self._scheduler.request_receiver), "recv_requests")

    def weight_sites(self) -> WeightSites:
        """An updater is frozen, so its class is hooked. Its methods' first argument goes to `updates_served_model`."""
        updater, saver = type(self._runner.weight_updater), self._scheduler.memory_saver_adapter
        return WeightSites(
            whole_updates=[HookSite(updater, f"update_weights_from_{source}") for source in ("disk", "ipc")],
            begin=HookSite(updater, "begin_weight_update"),
            parts=[HookSite(updater, "load_weights_from_distributed"), HookSite(updater, "update_weights_from_tensor")],
            end=HookSite(updater, "end_weight_update"),
            departures=[
                HookSite(saver, "pause"),
                HookSite(self._runner, "unload_lora_adapter"),
                HookSite(self._runner, "check_weights"),  # which can fill them with noise
            ],
            returns=HookSite(saver, "resume"),
        )

    def weights(self) -> list[torch.Tensor]:
        return [parameter.data for parameter in self._runner.model.parameters()]

    def updates_served_model(self, updater: Any) -> bool:
        return updater is self._runner.weight_updater

    # Streams, and the steps in flight

    @property
    def _forward_stream(self) -> Any:
        return self._scheduler.schedule_stream if self._has_one_stream else self._scheduler.forward_stream

    def _steps_in_flight(self) -> list[tuple[SglangBatch, Any]]:
        """Each that is launched and not yet handed out, with its result."""
        if not self._is_before_1_0:
            return [(step.batch, step.result) for step in self._scheduler.inflight_steps]
        return [] if self._has_one_stream or self.is_pipelined else list(self._scheduler.result_queue)

    def state_may_be_ahead(self, request: SglangRequest) -> bool:
        """Whether speculation may have taken its recurrent state past its `cached_length`."""
        if not self.speculates:
            return False
        is_in_flight = any(request in batch.reqs for batch, _ in self._steps_in_flight())
        may_have_lost_drafts = request.grammar is not None and request.grammar.is_terminated()  # those past the end
        ended_in_a_mixed_step = request.finished() and cached_length(request) < request.seqlen - 1
        return is_in_flight or may_have_lost_drafts or ended_in_a_mixed_step

    def live_requests(self) -> list[SglangRequest]:
        """Those that wait, run, or are in a step that has been launched or is being answered."""
        scheduler = self._scheduler
        launched = [request for batch, _ in self._steps_in_flight() for request in batch.reqs]
        launched += self.being_answered
        everyone = {*scheduler.collect_inflight_reqs(), *launched, *scheduler.waiting_queue, scheduler.chunked_req}
        return [each for each in everyone if each is not None and not each.finished()]

    def length_at_exit(self, request: SglangRequest) -> int:
        """How many tokens a finished request's KV will hold.

        The overlap scheduler may have prepared one more step for it, whose token is its last output. That counts only
        if the step has been launched too.
        """
        length = min(cached_length(request), request.seqlen)
        if length == request.seqlen and request.output_ids:
            return length if any(request in batch.reqs for batch, _ in self._steps_in_flight()) else length - 1
        return length

    @contextmanager
    def on_forward_stream(self) -> Iterator[None]:
        """Run the block on the forward's stream, behind all that the scheduler has launched on its own."""
        devices, stream = self._scheduler.device_module, self._forward_stream
        stream.wait_stream(devices.current_stream())
        with devices.stream(stream):
            yield

    def mark_forward_stream(self) -> torch.cuda.Event:
        """It happens when all that has been launched there is done."""
        done = self._scheduler.device_module.Event()
        done.record(self._forward_stream)
        return done

    def wait_for_forward_stream(self) -> None:
        self.mark_forward_stream().synchronize()

    def wait_for_device(self) -> None:
        self._scheduler.device_module.synchronize()

    def wait_for_result(self, result: Any) -> None:
        """Until a step's tokens have reached the host, as SGLang is about to. A pipeline's stage already has."""
        if not self.is_pipelined:
            (result.copy_done or self._scheduler.schedule_stream).synchronize()

    def hold_forward_stream_for(self, stream: Any) -> None:
        self._forward_stream.wait_stream(stream)

    def hold_scheduler_for_forward_stream(self) -> None:
        """Call on the scheduler's stream. The host does not wait."""
        self._scheduler.device_module.current_stream().wait_stream(self._forward_stream)

    def hold_scheduler_for_whole_forward(self) -> None:
        """Otherwise the scheduler rewrites the table as soon as attention has read it."""
        self._runner.shared_read_done_event = None

    def prepare_states(self, forward: SglangForward) -> None:
        """Copy and clear the states that a prefill starts from, which the forward would otherwise do itself."""
        self._runner._maybe_execute_deferred_mamba_cow_and_clear(forward)

    # Failing requests

    def fail_requests(self, names: set[str], message: str) -> list[SglangRequest]:
        """End them with status 503 when they next get a token, and keep that token and their KV back.

        SGLang's own abort would also take every id that begins with one of these.
        """
        failed = [each for each in self.live_requests() if each.rid in names]
        for request in failed:
            if request.finished_len is None:
                request.finished_len = len(request.output_ids)
            request.to_finish = FINISH_ABORT(message, HTTPStatus.SERVICE_UNAVAILABLE)
            request.skip_radix_cache_insert = True
        return failed

    def drop_session_kv(self, request: SglangRequest) -> None:
        """Of its streaming session, which stays open. This turn then computes all of the session's tokens."""
        self._scheduler.tree_cache.release_session(request.session.session_id)

    def evict_all(self) -> None:
        from sglang.srt.mem_cache.base_prefix_cache import EvictParams

        tree = self._scheduler.tree_cache
        tree.evict(EvictParams(num_tokens=tree.full_evictable_size()))

    # Prefills of our own

    def features_that_forbid_reruns(self) -> list[str]:
        from sglang.srt.layers.rotary_embedding.rope_variant import Phi3LongRoPEScaledRotaryEmbedding

        longest = self._runner.model_config.context_len
        # This one changes every request's rotation as soon as any position in the batch passes its threshold.
        long_ropes = [each for each in self._runner.model.modules() if type(each) is Phi3LongRoPEScaledRotaryEmbedding]
        backend = type(self._attention_backend(decodes=False)).__name__
        return _those_that_apply(
            {
                "pipeline parallelism": self.is_pipelined,
                "batches that are padded to other ranks'": require_mlp_sync(),
                f"{backend} in a decode worker": self.role == "decode" and backend in _UNFIT_TO_PREFILL,
                "a model that does not generate": not self._scheduler.is_generation,
                "LongRoPE": any(longest > each.original_max_position_embeddings for each in long_ropes),
                "adapters that are loaded in the background": context.get_lora().enable_lora_overlap_loading,
            }
        )

    def features_that_forbid_a_rerun(self, request: SglangRequest) -> list[str]:
        is_bidirectional = not self._is_before_1_0 and request.bidir_prefix_len >= 0
        return _those_that_apply(
            {
                "beams": has_beams(request),
                "attention that is not causal": is_bidirectional or request.multi_item_delimiter_indices is not None,
                "token types": request.token_type_ids is not None,
                "media and no chunked prefill": has_media(request) and self._scheduler.chunked_prefill_size is None,
            }
        )

    def numerics(self) -> Numerics:
        from sglang.srt.layers.moe.topk import TopK

        config, modules = self._runner.model_config, self._runner.model.named_modules()
        # Every model routes through TopK or names its experts so, whichever kernels it then uses.
        has_experts = any(isinstance(each, TopK) or name.endswith(".experts") for name, each in modules)
        picks_keys = any(type(part.cache).__name__ in _SPARSE_POOLS for part in _attention_parts(self._runner).values())
        has_scans = self.has_state and self._rows.mamba_pool.mamba_cache.temporal.numel() > 0
        return Numerics(config.dtype, has_experts or picks_keys, config.quantization is not None, has_scans)

    def has_messages(self) -> bool:
        """Whether a request, or any other message, waits to be received. Only the rank that leads a queue can tell."""
        inbox = self._scheduler.request_receiver.recv_from_tokenizer
        return isinstance(inbox, zmq.Socket) and bool(inbox.poll(0))

    def can_interrupt(self) -> bool:
        """Whether a row is free, and no step in flight has yet to sample from logits that a forward would overwrite."""
        if self._is_before_1_0 and any(result.delay_sample_func for _, result in self._steps_in_flight()):
            return False
        return self._rows.available_size() > 0

    def most_prefill_tokens(self) -> int:
        """That SGLang would put into one forward."""
        most = self._scheduler.chunked_prefill_size or self._scheduler.max_prefill_tokens
        return min(most, _DECODE_WORKER_TOKENS) if self.role == "decode" else most

    def chunk_alignment(self) -> int:
        return self._scheduler.truncation_align_size or 1

    def has_room_for(self, prompts: Sequence["RerunInput"], chunk: int) -> bool:
        """Whether they can be prefilled together from what is free or evictable. It evicts nothing."""
        tree, allocator, page = self._scheduler.tree_cache, self._allocator, self.page_size
        if len(prompts) > min(self._rows.available_size(), self._scheduler.max_running_requests):
            return False
        adapters = self._runner.lora_manager
        if adapters is not None and not adapters.validate_lora_batch({prompt.adapter for prompt in prompts}):
            return False
        if self.has_state:
            each = 1 + (self._rows.mamba_initial_tracking_slots if self._rows.enable_mamba_extra_buffer else 0)
            if each * len(prompts) > self._rows.mamba_allocator.available_size() + tree.mamba_evictable_size():
                return False
        slack = 2 * page if page > 1 else 0  # a request's last page, and one more that SGLang asks for
        needed = sum(len(prompt.tokens) + slack for prompt in prompts)
        if not self.has_window:
            return needed <= allocator.available_size() + tree.full_evictable_size()
        in_window = sum(min(len(prompt.tokens), self.window() + page + chunk) + slack for prompt in prompts)
        if hasattr(tree, "window_evictable_size"):
            evictable = sum(tree.window_evictable_size(name) for name, _ in tree.window_lengths())
        else:
            evictable = tree.swa_evictable_size()
        fits = needed <= allocator.full_available_size() + tree.full_evictable_size()
        return fits and in_window <= allocator.swa_available_size() + evictable

    def hidden_request(self, prompt: "RerunInput") -> SglangRequest:
        """A request that has no prefix hit, and that is in none of the scheduler's lists."""
        from sglang.srt.sampling.sampling_params import SamplingParams

        sampling = SamplingParams(temperature=0, max_new_tokens=1)
        sampling.normalize(None)
        request = _RerunReq(
            "kvcanary-rerun",
            "",
            prompt.tokens[: prompt.prompt_len],
            sampling,
            lora_id=prompt.adapter,
            input_embeds=prompt.embeddings,
            positional_embed_overrides=prompt.overrides,
        )
        request.output_ids, request.multimodal_inputs = prompt.tokens[prompt.prompt_len :], prompt.media
        request.logprob_start_len, request.skip_radix_cache_insert = -1, True
        request.init_next_round_input()
        return request

    def allocate_hidden(self, ends: dict[SglangRequest, int]) -> SglangBatch | None:
        """Take the slots for each request's next chunk, which stops at its end. None if there is no room after all."""
        from sglang.srt.managers.schedule_batch import ScheduleBatch
        from sglang.srt.mem_cache import allocation
        from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

        scheduler, tree, page = self._scheduler, self._scheduler.tree_cache, self.page_size
        requests = list(ends)
        for request, end in ends.items():
            request.prefix_len, request.extend_end = request.kv.kv_committed_len, end
            if self.has_window and request.kv.holds_kv:
                if hasattr(allocation, "retire_window"):
                    allocation.retire_window(request, request.prefix_len, tree)
                else:
                    tree.evict_sliding_windows(request, request.prefix_len)
        tokens = sum(request.extend_len + (page if page > 1 else 0) for request in requests)
        if not self._allocator.check_decode_capacity(num_tokens=tokens, tree_cache=tree):
            return None
        state = {"state": self._allocator.state} if _takes(allocation.ensure_mamba_capacity, "state") else {}
        if not allocation.ensure_mamba_capacity(req_to_token_pool=self._rows, reqs=requests, tree_cache=tree, **state):
            return None
        overlap = {"enable_overlap": False} if _takes(ScheduleBatch.init_new, "enable_overlap") else {}
        pools = (self._rows, self._allocator, tree)
        batch = ScheduleBatch.init_new(
            requests, *pools, self._runner.model_config, spec_algorithm=SpeculativeAlgorithm.NONE, **overlap
        )
        batch.prepare_for_extend()
        return scheduler.ngram_embedding_manager.prepare_for_forward(batch, chunked_req=None)

    def forward_hidden(self, batch: SglangBatch) -> None:
        """Run the served model alone, and sample nothing. Call it on the forward's stream."""
        from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
        from sglang.srt.managers.overlap_utils import resolve_forward_inputs

        scheduler, runner = self._scheduler, self._runner
        if not self._is_before_1_0:
            scheduler.feed_watchdog()
        resolve_forward_inputs(batch, scheduler.future_map)
        scheduler.tp_worker.set_hicache_consumer(batch.hicache_consumer_index)
        forward = ForwardBatch.init_new(batch, runner, return_hidden_states_before_norm=False)
        with get_global_expert_distribution_recorder().disable_this_region():
            type(runner).forward(runner, forward)  # through the class, to pass by the hooks that are on the instance
        self.hold_scheduler_for_whole_forward()

    def release_hidden(self, request: SglangRequest) -> None:
        from sglang.srt.mem_cache.common import release_kv_cache

        if request.kv.holds_kv:
            release_kv_cache(request, self._scheduler.tree_cache, checkpoint=False)


@cache
def _takes(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


# Messages

# Only a rank can make a message with this id: a client's is always a string.
_VICTIMS_ID = ("kvcanary", "victims")


def victims_message(text: str) -> Any:
    """A message that SGLang will pass to all the ranks of a queue, along with the new requests."""
    from sglang.srt.managers.io_struct import AbortReq

    return AbortReq(rid=_VICTIMS_ID, abort_message=text)


def victims_text(message: Any) -> str | None:
    """None if it is not one of ours."""
    from sglang.srt.managers.io_struct import AbortReq

    return message.abort_message if isinstance(message, AbortReq) and message.rid == _VICTIMS_ID else None


def stop_the_loop(messages: list[Any]) -> bool:
    """Whether after these the scheduler may neither step nor idle."""
    from sglang.srt.managers.io_struct import PauseGenerationReqInput, ShutdownReq

    return any(isinstance(message, PauseGenerationReqInput | ShutdownReq) for message in messages)


# Requests


class _RerunReq(Req):
    """A rerun."""


def is_hidden(request: SglangRequest) -> bool:
    return isinstance(request, _RerunReq)


def request_name(request: SglangRequest) -> str:
    return request.rid


def own_tokens(request: SglangRequest) -> "array[int]":
    return request.origin_input_ids + request.output_ids


def prompt_tokens(request: SglangRequest) -> "array[int]":
    """The engine's own array."""
    return request.origin_input_ids


def most_new_tokens(request: SglangRequest) -> int | None:
    return request.sampling_params.max_new_tokens


def output_length(request: SglangRequest) -> int:
    return len(request.output_ids_through_stop)


def cache_key(request: SglangRequest) -> str | None:
    return request.extra_key


def set_cache_key(request: SglangRequest, key: str | None) -> None:
    request.extra_key = key


def cache_salt(request: SglangRequest) -> str | None:
    """As the client gave it. From 1.0 on, SGLang derives the salt of its cache's key from that and the media."""
    return request._user_cache_salt if hasattr(request, "_user_cache_salt") else request.cache_salt


def adapter_of(request: SglangRequest) -> str | None:
    """Each load of an adapter gets a new id, so one that is reloaded shares no KV with its old self."""
    return request.lora_id


def is_embedded(request: SglangRequest) -> bool:
    """Whether some of its prompt was given as embeddings."""
    return request.input_embeds is not None or request.positional_embed_overrides is not None


def session_record(request: SglangRequest) -> tuple[object, object] | None:
    """Its streaming session, and the record of the KV that the session's turns hand on."""
    return (request.session, request.kv) if request.session is not None and request.session.streaming else None


def retractions(request: SglangRequest) -> int:
    return request.retraction_count


def loaded_tokens(request: SglangRequest) -> int:
    """How many, at the end of its prefix hit, came from HiCache's host tier."""
    return request.materialized_host_hit_len()


def was_speculated(request: SglangRequest) -> bool:
    return request.spec_verify_ct > 0


def holds_kv(request: SglangRequest) -> bool:
    return request.kv.holds_kv


def table_row(request: SglangRequest) -> int:
    return request.kv.req_pool_idx


def cached_length(request: SglangRequest) -> int:
    """The tokens whose KV and state are in place once the launched forwards have run. Drafts do not count."""
    return request.kv.kv_committed_len


def state_slot(request: SglangRequest) -> torch.Tensor:
    return request.kv.mamba_pool_idx.reshape(1)


def all_state_slots(request: SglangRequest) -> torch.Tensor:
    """Its own, and those that it keeps checkpoints in. A negative one is none."""
    checkpoints = request.kv.mamba_ping_pong_track_buffer
    return state_slot(request) if checkpoints is None else torch.cat([state_slot(request), checkpoints])


def has_ended(request: SglangRequest) -> bool:
    return request.finished()


def is_completed(request: SglangRequest) -> bool:
    """Whether it has run to its end, as opposed to being retracted or aborted."""
    return request.finished() and not isinstance(request.finished_reason, FINISH_ABORT)


def has_media(request: SglangRequest) -> bool:
    return request.multimodal_inputs is not None


def has_beams(request: SglangRequest) -> bool:
    """Beams trade rows, so the row of such a request does not hold its output."""
    return request.beam_group is not None


def prompt_length(request: SglangRequest) -> int:
    return len(request.origin_input_ids)


def fed_output(request: SglangRequest) -> "array[int]":
    """The sampled tokens that went back into the model. The last need not have."""
    return request.output_ids_through_stop[:-1]


class MediaPositions(NamedTuple):
    """M-RoPE's positions, as they came with a request's media."""

    of_prompt: np.ndarray  # [axes, tokens], from the first token on
    delta: int  # a later token's position, less its index


def media_positions(request: SglangRequest) -> MediaPositions | None:
    """None if its positions do not go like that."""
    if (media := request.multimodal_inputs) is None:
        return MediaPositions(np.empty((3, 0), dtype=np.int64), 0)
    positions, delta = media.mrope_positions, media.mrope_position_delta
    if positions is None or delta is None or delta.numel() != 1 or not (positions.is_cpu and delta.is_cpu):
        return None
    # A model that generates images has positions for tokens that are yet to come.
    if len(positions) != 3 or positions.shape[1] > request.seqlen:
        return None
    return MediaPositions(positions.long().numpy(), int(delta))


class RerunInput(NamedTuple):
    """All that a request's KV depends on."""

    tokens: "array[int]"
    prompt_len: int
    adapter: str | None
    embeddings: Any  # of the whole prompt
    overrides: Any  # embeddings at some positions
    media: Any


def _owns_its_data(item: Any) -> bool:
    """Data on the device may be borrowed from a pool that takes it back when the request ends."""
    data = item.precomputed_embeddings if item.feature is None else item.feature
    parts = data if isinstance(data, list) else [data]
    return all(isinstance(part, np.ndarray) or (isinstance(part, torch.Tensor) and part.is_cpu) for part in parts)


def copy_media_items(request: SglangRequest) -> list[Any] | None:
    """SGLang drops the data of its own items just before a request ends. None if that data cannot be kept."""
    items = request.multimodal_inputs.mm_items
    return [copy.copy(item) for item in items] if all(map(_owns_its_data, items)) else None


def rerun_input(request: SglangRequest, length: int, media_items: list[Any] | None) -> RerunInput | None:
    """For its first `length` tokens. None if it has media that cannot be given again."""
    media = request.multimodal_inputs
    if media is not None:
        if media_items is None or (media.mrope_positions is not None and media_positions(request) is None):
            return None
        media = dataclasses.replace(media, mm_items=media_items)
        if media.mrope_positions is not None:
            known = media.mrope_positions[:, :length]
            later = torch.arange(known.shape[1], length, device="cpu") + int(media.mrope_position_delta)
            media.mrope_positions = torch.cat([known, later.expand(3, -1)], 1)
    return RerunInput(
        tokens=own_tokens(request)[:length],
        prompt_len=prompt_length(request),
        adapter=request.lora_id,
        embeddings=request.input_embeds,
        overrides=request.positional_embed_overrides,
        media=media,
    )


# Batches and forwards


class ForwardKind(Enum):
    PREFILL = auto()  # which may end in requests that are decoding
    DECODE = auto()
    VERIFY = auto()  # of drafts
    IDLE = auto()  # it has no request, and only keeps other data-parallel ranks company


def _kind_of_mode(mode: Any) -> ForwardKind:
    if mode.is_idle():
        return ForwardKind.IDLE
    if mode.is_decode():
        return ForwardKind.DECODE
    return ForwardKind.VERIFY if mode.is_target_verify() else ForwardKind.PREFILL


_KINDS = {mode: _kind_of_mode(mode) for mode in ForwardMode}


def kind_of(batch_or_forward: Any) -> ForwardKind:
    return _KINDS[batch_or_forward.forward_mode]


def ran_in_a_graph(output: Any) -> bool:
    return output.can_run_graph


def request_count(forward: SglangForward) -> int:
    return forward.batch_size


def request_namer(batch: SglangBatch, forward: SglangForward) -> Callable[[int], str]:
    """Names the request in a row of the table during this forward, or raises LookupError."""
    names, rows, beams = forward.rids, batch.req_pool_indices_cpu, batch.beam_tail

    def name_in_row(row: int) -> str:
        groups = beams.entries if beams else []  # their rows come after those of the requests
        leaders = [names[group.leader_idx] for group in groups for _ in range(group.start, group.end)]
        return dict(zip(rows.tolist(), names + leaders, strict=False))[row]

    return name_in_row


def batch_has_beams(batch: SglangBatch) -> bool:
    return batch.beam_tail is not None


def last_prefix_entry(forward: SglangForward) -> tuple[torch.Tensor, torch.Tensor]:
    """The row and the column of the table at which the first request's prefix ends, in a decode or a verify step."""
    new_tokens = 1 if kind_of(forward) is ForwardKind.DECODE else 0  # a verify step's lengths leave its drafts out
    return forward.req_pool_indices[0], forward.seq_lens[0] - new_tokens - 1


def new_slots(forward: SglangForward) -> torch.Tensor:
    return forward.out_cache_loc


def decode_inputs(forward: SglangForward) -> list[torch.Tensor]:
    """Write slots, rows, lengths with the new token, tokens and positions."""
    return [forward.out_cache_loc, forward.req_pool_indices, forward.seq_lens, forward.input_ids, forward.positions]


def mrope_positions(forward: SglangForward) -> torch.Tensor:
    return forward.mrope_positions


def _new_tokens(forward: SglangForward) -> dict[str, torch.Tensor]:
    return {
        "req_pool_indices": forward.req_pool_indices,
        "input_ids": forward.input_ids,
        "positions": forward.positions,
        "out_cache_loc": forward.out_cache_loc,
    }


def prefill_fields(forward: SglangForward) -> dict[str, Any]:
    """As `Batch` names them."""
    lengths = {"prefix_lens": forward.extend_prefix_lens, "extend_seq_lens": forward.extend_seq_lens}
    return _new_tokens(forward) | lengths


def verify_fields(forward: SglangForward) -> dict[str, Any]:
    """As `Batch` names them."""
    drafts = torch.full_like(forward.seq_lens, forward.spec_info.draft_token_num)
    return _new_tokens(forward) | {"prefix_lens": forward.seq_lens, "extend_seq_lens": drafts}


def draft_tree(forward: SglangForward) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Each draft's first child and next sibling. None if the drafts are a chain."""
    drafts = forward.spec_info
    return (drafts.retrieve_next_token, drafts.retrieve_next_sibling) if drafts.tree_topk != 1 else None


class PrefillChunk(NamedTuple):
    request: SglangRequest
    start: int
    length: int


def prefill_chunks(batch: SglangBatch) -> list[PrefillChunk]:
    """Those that begin the batch. A mixed batch ends in requests that are decoding, which are left out."""
    requests = batch.reqs[: len(batch.reqs) - decoding_count(batch)]
    return [PrefillChunk(*each) for each in zip(requests, batch.prefix_lens, batch.extend_lens, strict=False)]


def decoding_count(batch: SglangBatch) -> int:
    return len(batch.decoding_reqs or ())


class StateCheckpoints(NamedTuple):
    """The copies of their states that requests leave in this forward, for the prefix cache."""

    taken: torch.Tensor  # whether each request leaves one
    slots: torch.Tensor


def decode_checkpoints(batch: SglangBatch, forward: SglangForward) -> StateCheckpoints | None:
    if not any(batch.mamba_track_mask_cpu or ()):
        return None
    return StateCheckpoints(forward.mamba_track_mask, forward.mamba_track_indices)


def prefill_checkpoints(forward: SglangForward) -> StateCheckpoints | None:
    if not any(forward.mamba_prefill_track_mask_cpu or ()):
        return None
    return StateCheckpoints(forward.mamba_track_mask, forward.mamba_track_indices)


def checkpoint_lengths(forward: SglangForward) -> torch.Tensor:
    """How many of each request's new tokens its checkpoint has seen."""
    return forward.mamba_track_aligned_lens()
