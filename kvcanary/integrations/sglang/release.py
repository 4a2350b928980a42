"""Every name that the live adapter takes from SGLang: imports, the methods that it hooks, and attribute paths.

The other modules hold SGLang's objects only to hand them back to this one. Nothing here has a default for a name that
is missing, so a rename raises, and the worker says that it is not guarded.
"""

import copy
import dataclasses
import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from http import HTTPStatus
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import zmq
from sglang.srt.entrypoints import engine
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.layers.dp_attention import require_mlp_sync
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding.rope_variant import Phi3LongRoPEScaledRotaryEmbedding
from sglang.srt.managers import io_struct, tokenizer_manager
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components import request_retirer
from sglang.srt.mem_cache.allocation import ensure_mamba_capacity, retire_window
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.capacity import check_decode_capacity
from sglang.srt.mem_cache.common import release_kv_cache
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MambaPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.pool_configurator import create_memory_pool_configurator
from sglang.srt.observability.prometheus_exposition import PrometheusExpositionProcess
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import (
    get_device,
    get_disagg,
    get_exec,
    get_lora,
    get_memory,
    get_parallel,
    get_schedule,
    get_spec,
    max_speculative_num_draft_tokens,
)
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

SglangRequest: TypeAlias = Any  # a Req
SglangBatch: TypeAlias = Any  # a ScheduleBatch, which the scheduler builds
SglangForward: TypeAlias = Any  # a ForwardBatch, which the model is given


class HookSite(NamedTuple):
    """A method or function, as `Patches` takes it."""

    owner: Any
    name: str


def _those_that_apply(conditions: dict[str, object]) -> list[str]:
    return [text for text, applies in conditions.items() if applies]


# In every process

BUILD_SCHEDULER = HookSite(Scheduler, "__init__")
MEASURE_FREE_MEMORY = HookSite(KVCacheConfigurator, "_profile_available_bytes")
RENDER_METRICS = HookSite(PrometheusExpositionProcess, "render")
START_WORKERS = HookSite(engine, "_set_envs_and_config")
KILL_SCHEDULERS = (HookSite(engine.Engine, "shutdown"), HookSite(tokenizer_manager, "wait_for_schedulers_to_exit"))


def spans_hosts() -> bool:
    return get_parallel().nnodes > 1


class PoolSizes(NamedTuple):
    """In slots."""

    full: int
    window: int
    host: float  # HiCache's
    window_reach: int
    most_requests: int | None  # None if SGLang chooses


def pool_sizes(configurator: Any, budget: int) -> PoolSizes:
    """What SGLang would build from `budget` bytes."""
    schedule, memory = get_schedule(), get_memory()
    sizes = create_memory_pool_configurator(configurator).calculate_pool_sizes(budget, schedule.page_size)
    full, window = sizes.full_max_total_num_tokens or sizes.max_total_num_tokens, sizes.swa_max_total_num_tokens or 0
    host = 0.0
    if memory.enable_hierarchical_cache:
        host = full * (memory.hicache_size * 1e9 / budget if memory.hicache_size > 0 else memory.hicache_ratio)
    reach = min(configurator.sliding_window_size, configurator.model_config.context_len) if window else 0
    return PoolSizes(full, window, host, reach, schedule.max_running_requests)


def ray_launcher() -> ModuleType | None:
    """SGLang imports this module only to launch its schedulers through Ray."""
    return sys.modules.get("sglang.srt.ray.engine")


def kill_ray_schedulers(launcher: Any) -> HookSite:
    return HookSite(launcher.RayEngine, "shutdown")


def prepare_ray_schedulers(launcher: Any, prepare: Callable[[], None]) -> None:
    """Make each actor call `prepare` and then load the plugins, which SGLang's own actor never does."""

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
    count: int
    queue: str  # shared by the ranks that schedule the same requests
    shares_queue: bool
    leads_queue: bool


def rank_place(port_args: Any) -> RankPlace:
    parallel = get_parallel()
    replica = parallel.dp_rank or 0
    replicas = 1 if parallel.attn_dp_enabled else parallel.dp_size  # data-parallel attention is within the tensor ranks
    return RankPlace(
        name=f"rank {parallel.tp_rank}" + (f" of engine {replica}" if parallel.dp_size > 1 else ""),
        number=parallel.tp_rank + (replica * parallel.tp_size if replicas > 1 else 0),
        count=parallel.tp_size * parallel.pp_size * replicas,
        queue=f"sglang-{port_args.instance_id}-{replica}-{parallel.attn_dp_rank}",
        shares_queue=parallel.attn_tp_size > 1,
        leads_queue=parallel.attn_tp_rank == 0,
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
    """One space of slots. Each tensor has a row for each slot, and `layers` has the model's layer of each tensor."""

    kind: str
    tensors: list[torch.Tensor]
    layers: list[int]
    dtype: torch.dtype | None = None  # if it is not the tensors' own: fp8 is stored as bytes
    page_size: int = 1


class AttentionPool(SglangPool):
    def __init__(self, reach: str, cache: Any, allocator: Any, layers: Sequence[int]) -> None:
        if type(cache) is MLATokenToKVPool:
            self.kind, self.tensors, self.layers = f"{reach} latent attention", list(cache.kv_buffer), list(layers)
        else:
            self.kind = f"{reach} attention"
            self.tensors, self.layers = [*cache.k_buffer, *cache.v_buffer], [*layers, *layers]
        self.dtype, self.page_size, self._allocator = cache.dtype, allocator.page_size, allocator
        self.move = HookSite(cache, "move_kv_cache")  # (targets, sources)
        self.allocations = [HookSite(allocator, name) for name in ("alloc", "alloc_extend", "alloc_decode")]
        self.frees_pages = type(allocator) is PagedTokenToKVPoolAllocator
        self.free = HookSite(allocator, "_release_page_ids" if self.frees_pages else "free")

    def defers_frees(self) -> bool:
        """SGLang is gathering frees into a group, and will make the call again with all of them."""
        return self._allocator.free_group is not None


class StatePool(SglangPool):
    def __init__(self, state: Any) -> None:
        stacks = [each for each in (*state.pool.mamba_cache.conv, state.pool.mamba_cache.temporal) if each.numel()]
        self.kind, self.tensors = "recurrent state", [layer for stack in stacks for layer in stack]
        self.layers = state.pool.mamba_layer_ids * len(stacks)
        self.copy = HookSite(state.pool, "copy_from")  # (sources, targets)
        self.has_other_state = bool(state.pool._slot_siblings)


def _pool_obstacles(cache: Any, allocator: Any) -> list[str]:
    """Kinds must match exactly, since a subclass may keep its bytes, or hand out its slots, in any other way."""
    if type(cache) not in (MHATokenToKVPool, MLATokenToKVPool):
        return [f"a KV pool of kind {type(cache).__name__}"]
    if type(allocator) not in (TokenToKVPoolAllocator, PagedTokenToKVPoolAllocator):
        return [f"an allocator of kind {type(allocator).__name__}"]
    conditions: dict[str, object] = {"a model with no layer of full attention": not cache.layer_num}
    if type(cache) is MHATokenToKVPool:
        conditions[f"KV in the layout {cache.kv_cache_layout}"] = cache.kv_cache_layout != "nhd"
        conditions["KV that is quantised in blocks"] = cache.is_quantized_kv_cache
    return _those_that_apply(conditions)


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
    if type(cache) is HybridLinearKVPool:
        return {"full": _PoolParts(cache.full_kv_pool, allocator, list(cache.full_attention_layer_id_mapping))}
    return {"full": _PoolParts(cache, allocator, list(range(cache.layer_num)))}


# The lists that a decode kernel reads


class FlatList(NamedTuple):
    slots: torch.Tensor
    bounds: torch.Tensor
    window: int | None = None  # it counts the query


class DecodeLists:
    """The flat lists that the Triton backend copies out of `req_to_token`: the full pool's, and then the window's.

    Each forward fills them anew on its own stream, and the scheduler never writes to them. So, unlike the table, they
    can be read when the forward has been launched.
    """

    def __init__(self, backend: Any, with_window: bool, has_graphs: bool) -> None:
        self._backend, self._has_graphs = backend, has_graphs
        names = backend.window_write_sub_pools if with_window else []
        self._windows = {name: backend.window_lengths[name] for name in names}
        self.leaves_windows_out = len(self._windows) < len(backend.window_lengths)

    def graph_buffer(self) -> torch.Tensor | None:
        """None without graphs. If SGLang captures them again, it makes new buffers."""
        return self._backend.cuda_graph_kv_indices if self._has_graphs else None

    def in_graphs(self) -> list[FlatList]:
        """A replay leaves the backend's `forward_metadata` as some earlier forward had it."""
        backend = self._backend
        return [FlatList(backend.cuda_graph_kv_indices, backend.kv_indptr)] + [
            FlatList(backend.cuda_graph_window_kv_indices[name], backend.window_kv_indptr[name], window)
            for name, window in self._windows.items()
        ]

    def of_last_eager_forward(self) -> list[FlatList]:
        plan = self._backend.forward_metadata
        return [FlatList(plan.kv_indices, plan.kv_indptr)] + [
            FlatList(plan.windows[name].kv_indices, plan.windows[name].kv_indptr, window)
            for name, window in self._windows.items()
        ]


# The scheduler


class SchedulerSites(NamedTuple):
    """What is hooked in a scheduler. The comments give the arguments that the hooks use."""

    receive: HookSite  # (message)
    broadcast: HookSite  # (receiver, aborts), on the rank that leads a queue
    enqueue: HookSite  # (request)
    launch: HookSite  # (batch), on the forward's stream
    forward: HookSite  # (forward) -> output
    process_result: HookSite  # (batch, result)
    release: HookSite  # (request)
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


class HostTier:
    """HiCache."""

    def __init__(self, tree_cache: Any) -> None:
        self._controller = controller = tree_cache.cache_controller
        self.num_slots: int = controller.mem_pool_host.logical_size
        self.load_stream = controller.l2_transfer_engine.host_to_device_stream
        self.write = HookSite(controller, "write")  # (slots) -> their places on the host
        self.start_loading = HookSite(controller, "start_loading")
        self.attach_storage = HookSite(tree_cache, "attach_storage_backend")  # -> (succeeded, message)

    def queued_loads(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The slots of each, and their places on the host."""
        queue = self._controller.load_queue
        return [(each.device_indices, each.host_indices) for each in queue if len(each.host_indices)]


class SglangScheduler:
    """One rank, which is both a scheduler and a worker."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._runner = runner = scheduler.tp_worker.model_runner
        self._rows = runner.req_to_token_pool
        self._allocator = runner.token_to_kv_pool_allocator
        self.table: torch.Tensor = self._rows.req_to_token
        self.page_size: int = self._allocator.page_size
        self.most_drafts: int = max_speculative_num_draft_tokens() or 1
        self.speculates: bool = get_spec().speculative_algorithm is not None
        self.offloads: bool = get_memory().enable_hierarchical_cache
        self.has_state: bool = self._rows.holds_state_slots
        self.has_window: bool = type(runner.token_to_kv_pool) is SWAKVPool
        self.is_multimodal: bool = runner.model_config.is_multimodal
        self.is_mrope: bool = runner.model_config.model_is_mrope
        self.flattens_mrope: bool = get_exec().deterministic.rl_on_policy_target is not None
        self.sleeps_when_idle: bool = bool(get_device().sleep_on_idle or scheduler.idle_sleeper)

    # What it is made of

    def unsupported_features(self) -> list[str]:
        scheduler, runner = self._scheduler, self._runner
        parallel, memory, features = get_parallel(), get_memory(), get_exec().features
        algorithm, tree = get_spec().speculative_algorithm, type(scheduler.tree_cache)
        refused = {
            "disaggregation": get_disagg().disaggregation_mode != "null",
            "pipeline parallelism": parallel.pp_size > 1,
            "context parallelism": parallel.dcp_size > 1 or parallel.attn_cp_size > 1,
            "elastic expert parallelism": get_exec().moe.elastic_ep_backend,
            "unified memory": memory.enable_unified_memory,
            "a pool that is sized after graph capture": runner.token_to_kv_pool.post_capture_active,
            "HiSparse": memory.enable_hisparse,
            "HiCache with a storage backend": memory.hicache_storage_backend,
            "an external prefix cache": memory.enable_lmcache or memory.enable_unified_cache_external_linker,
            f"a prefix cache of kind {tree.__name__}": tree is not UnifiedRadixCache,
            "windows that are replayed": features.enable_encoder_swa_bounded_replay
            or features.enable_decoder_swa_bounded_replay,
            "an encoder-decoder model": runner.model_config.is_encoder_decoder,
            "a diffusion language model": scheduler.dllm_config is not None,
            "Unlimited-OCR's document windows": scheduler.uocr_runtime is not None,
            f"speculation by {algorithm}": algorithm not in (None, "EAGLE", "EAGLE3", "STANDALONE"),
        }
        if found := _those_that_apply(refused):
            return found
        parts = _attention_parts(runner).values()
        return [obstacle for part in parts for obstacle in _pool_obstacles(part.cache, part.allocator)]

    def features_that_hide_allocations(self) -> list[str]:
        saves_memory = get_exec().features.enable_memory_saver
        return _those_that_apply(
            {"HiCache": self.offloads, "a sliding-window pool": self.has_window, "the memory saver": saves_memory}
        )

    def features_that_hide_states(self) -> list[str]:
        """With any of these, SGLang moves recurrent states by calls that are not hooked."""
        state = self._allocator.state
        return _those_that_apply(
            {
                "speculation": self.speculates,
                "HiCache": self.offloads,
                "ReplaySSM": get_exec().mamba.enable_linear_replayssm,
                "int8 checkpoints": state.ckpt_pool is not None,
                "a model that keeps its own": state.own_state is not None or type(state.pool) is not MambaPool,
            }
        )

    def attention_pool(self, reach: str) -> AttentionPool:
        """`reach` is "full" or "sliding-window"."""
        return AttentionPool(reach, *_attention_parts(self._runner)[reach])

    def state_pool(self) -> StatePool:
        return StatePool(self._allocator.state)

    def host_tier(self) -> HostTier:
        return HostTier(self._scheduler.tree_cache)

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

    def decode_backend(self) -> str:
        return type(self._runner.attn_backend.resolve(ForwardMode.DECODE)).__name__

    def features_that_hide_lists(self, with_window: bool) -> list[str] | None:
        """None if the backend is not one whose lists are known."""
        from sglang.srt.layers.attention.tbo_backend import TboAttnBackend
        from sglang.srt.layers.attention.triton_backend import TritonAttnBackend

        backend = self._runner.attn_backend.resolve(ForwardMode.DECODE)
        if type(backend) is not TritonAttnBackend:
            return None
        return _those_that_apply(
            {
                "speculation": self.speculates,
                "two-batch overlap": type(self._runner.attn_backend) is TboAttnBackend,  # each half has its own lists
                "batches that are padded to other ranks'": require_mlp_sync(),  # a decode may then run as a prefill
                "these window pools": with_window and len(backend.window_write_sub_pools) != 1,
            }
        )

    def decode_lists(self, with_window: bool) -> DecodeLists:
        backend = self._runner.attn_backend.resolve(ForwardMode.DECODE)
        # The backend gains this attribute when graphs are captured. If a release renames it, the first replay raises.
        return DecodeLists(backend, with_window, has_graphs="cuda_graph_kv_indices" in vars(backend))

    # Where it is hooked

    def sites(self) -> SchedulerSites:
        scheduler = self._scheduler
        return SchedulerSites(
            receive=HookSite(scheduler, "_process_input_request"),
            broadcast=HookSite(type(scheduler.request_receiver), "_recv_and_broadcast"),
            enqueue=HookSite(scheduler, "_add_request_to_queue"),
            launch=HookSite(scheduler, "resolve_forward_inputs"),
            forward=HookSite(self._runner, "forward"),
            process_result=HookSite(scheduler, "process_batch_result"),
            release=HookSite(request_retirer, "release_kv_cache"),
            idle=HookSite(scheduler, "on_idle"),
            sleep=HookSite(scheduler, "maybe_sleep_on_idle"),
            flush=HookSite(self._allocator, "clear"),
            exit=HookSite(scheduler, "release_host_resources"),
        )

    def weight_sites(self) -> WeightSites:
        """An updater is frozen, so its class is hooked. Its methods' first argument goes to `updates_served_model`."""
        updater, saver = type(self._runner.weight_updater), self._scheduler.weight_updater.memory_saver_adapter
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

    def updates_served_model(self, updater: Any) -> bool:
        return updater is self._runner.weight_updater

    # Streams

    @contextmanager
    def on_forward_stream(self) -> Iterator[None]:
        """Run the block on the forward's stream, behind all that the scheduler has launched on its own."""
        devices, stream = self._scheduler.device_module, self._scheduler.forward_stream
        stream.wait_stream(devices.current_stream())
        with devices.stream(stream):
            yield

    def wait_for_forward_stream(self) -> None:
        done = self._scheduler.device_module.Event()
        done.record(self._scheduler.forward_stream)
        done.synchronize()

    def wait_for_device(self) -> None:
        self._scheduler.device_module.synchronize()

    def wait_for_result(self, result: Any) -> None:
        """Until a step's tokens have reached the host, as SGLang is about to."""
        (result.copy_done or self._scheduler.schedule_stream).synchronize()

    def hold_forward_stream_for(self, stream: Any) -> None:
        self._scheduler.forward_stream.wait_stream(stream)

    def hold_scheduler_for_forward_stream(self) -> None:
        """Call on the scheduler's stream. The host does not wait."""
        self._scheduler.device_module.current_stream().wait_stream(self._scheduler.forward_stream)

    def hold_scheduler_for_whole_forward(self) -> None:
        """Otherwise the scheduler rewrites the table as soon as attention has read it."""
        self._runner.shared_read_done_event = None

    def prepare_states(self, forward: SglangForward) -> None:
        """Copy and clear the states that a prefill starts from, which the forward would otherwise do itself."""
        self._runner._maybe_execute_deferred_mamba_cow_and_clear(forward)

    # Failing requests

    def fail_requests(self, names: set[str], message: str) -> list[SglangRequest]:
        """End them with status 503, and keep their last tokens and their KV back. Gives those that had begun."""
        scheduler = self._scheduler
        known = scheduler.collect_inflight_reqs()
        launched = {request for step in scheduler.inflight_steps for request in step.batch.reqs}
        failed = [request for request in known | launched if request.rid in names and not request.finished()]
        for request in failed:
            if request.finished_len is None:
                request.finished_len = len(request.output_ids)
            request.skip_radix_cache_insert = True
            if request not in known:  # SGLang's own abort misses a prefill that was only just launched
                request.request_finish(FINISH_ABORT(message, HTTPStatus.SERVICE_UNAVAILABLE))
        reason = FINISH_ABORT(message, HTTPStatus.SERVICE_UNAVAILABLE).to_json()
        for name in sorted(names):
            scheduler.abort_request(_ExactAbort(rid=name, abort_message=message, finished_reason=reason))
        return failed

    def waiting_requests(self) -> list[SglangRequest]:
        return list(self._scheduler.waiting_queue)

    def evict_all(self) -> None:
        tree = self._scheduler.tree_cache
        tree.evict(EvictParams(num_tokens=tree.full_evictable_size()))

    # Prefills of our own

    def features_that_forbid_reruns(self) -> list[str]:
        context = self._runner.model_config.context_len
        # This one changes every request's rotation as soon as any position in the batch passes its threshold.
        long_ropes = [each for each in self._runner.model.modules() if type(each) is Phi3LongRoPEScaledRotaryEmbedding]
        return _those_that_apply(
            {
                "batches that are padded to other ranks'": require_mlp_sync(),
                "an engine on several hosts": spans_hosts(),
                "a model that does not generate": not self._scheduler.is_generation,
                "LongRoPE": any(context > each.original_max_position_embeddings for each in long_ropes),
                "adapters that are loaded in the background": get_lora().enable_lora_overlap_loading,
            }
        )

    def features_that_forbid_a_rerun(self, request: SglangRequest) -> list[str]:
        is_causal = request.bidir_prefix_len < 0 and request.multi_item_delimiter_indices is None
        return _those_that_apply(
            {
                "beams": has_beams(request),
                "attention that is not causal": not is_causal,
                "token types": request.token_type_ids is not None,
                "media and no chunked prefill": has_media(request) and self._scheduler.chunked_prefill_size is None,
            }
        )

    def numerics(self) -> tuple[torch.dtype, bool, bool]:
        """The model's type, whether it has experts, and whether it is quantised."""
        config, modules = self._runner.model_config, self._runner.model.modules()
        # Every model routes through TopK or names its experts so, whichever kernels it then uses.
        has_experts = any(isinstance(each, TopK) or "experts" in each._modules for each in modules)
        return config.dtype, has_experts, config.quantization is not None

    def has_messages(self) -> bool:
        """Whether a request, or any other message, waits to be received. Only the rank that leads a queue can tell."""
        inbox = self._scheduler.request_receiver.recv_from_tokenizer
        return isinstance(inbox, zmq.Socket) and bool(inbox.poll(0))

    def has_free_row(self) -> bool:
        return self._rows.available_size() > 0

    def most_prefill_tokens(self) -> int:
        """That SGLang would put into one forward."""
        return self._scheduler.chunked_prefill_size or self._scheduler.max_prefill_tokens

    def chunk_alignment(self) -> int:
        return self._scheduler.truncation_align_size or 1

    def has_room_for(self, prompts: Sequence["RerunInput"], chunk: int) -> bool:
        """Whether they can be prefilled together from what is free or evictable. It evicts nothing."""
        tree, allocator, page = self._scheduler.tree_cache, self._allocator, self.page_size
        if len(prompts) > min(self._rows.available_size(), self._scheduler.get_max_running_requests()):
            return False
        adapters = self._runner.lora_manager
        if adapters is not None and not adapters.validate_lora_batch({prompt.adapter for prompt in prompts}):
            return False
        if self.has_state:
            each = 1 + (self._rows.mamba_initial_tracking_slots if self._rows.enable_mamba_extra_buffer else 0)
            if each * len(prompts) > allocator.state.slots.available_size() + tree.mamba_evictable_size():
                return False
        slack = 2 * page if page > 1 else 0  # a request's last page, and one more that SGLang asks for
        needed = sum(len(prompt.tokens) + slack for prompt in prompts)
        if not self.has_window:
            return needed <= allocator.available_size() + tree.full_evictable_size()
        in_window = sum(min(len(prompt.tokens), self.window() + page + chunk) + slack for prompt in prompts)
        evictable = sum(tree.window_evictable_size(name) for name, _ in tree.window_lengths())
        fits = needed <= allocator.full_available_size() + tree.full_evictable_size()
        return fits and in_window <= allocator.swa_available_size() + evictable

    def hidden_request(self, prompt: "RerunInput") -> SglangRequest:
        """A request that has no prefix hit, and that is in none of the scheduler's lists."""
        request = Req(
            "kvcanary-rerun",
            "",
            prompt.tokens[: prompt.prompt_len],
            SamplingParams(temperature=0, max_new_tokens=1),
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
        scheduler, tree, page = self._scheduler, self._scheduler.tree_cache, self.page_size
        requests = list(ends)
        for request, end in ends.items():
            request.prefix_len, request.extend_end = request.kv.kv_committed_len, end
            if self.has_window and request.kv.holds_kv:
                retire_window(request, request.prefix_len, tree)
        tokens = sum(request.extend_len + (page if page > 1 else 0) for request in requests)
        if not check_decode_capacity(tree, self._allocator, num_tokens=tokens):
            return None
        if not ensure_mamba_capacity(self._rows, self._allocator.state, requests, tree):
            return None
        batch = ScheduleBatch.init_new(
            requests, self._rows, self._allocator, tree, scheduler.model_config, SpeculativeAlgorithm.NONE
        )
        batch.prepare_for_extend()
        return scheduler.ngram_embedding_manager.prepare_for_forward(batch, chunked_req=None)

    def forward_hidden(self, batch: SglangBatch) -> None:
        """Run the served model alone, and sample nothing. Call it on the forward's stream."""
        scheduler, runner = self._scheduler, self._runner
        scheduler.feed_watchdog()
        # These two go through the class, and so pass by the hooks that are on the instance.
        type(scheduler).resolve_forward_inputs(batch, scheduler.future_map)
        scheduler.tp_worker.set_hicache_consumer(batch.hicache_consumer_index)
        forward = ForwardBatch.init_new(batch, runner, return_hidden_states_before_norm=False)
        with get_global_expert_distribution_recorder().disable_this_region():
            type(runner).forward(runner, forward)
        self.hold_scheduler_for_whole_forward()

    def release_hidden(self, request: SglangRequest) -> None:
        if request.kv.holds_kv:
            release_kv_cache(request, self._scheduler.tree_cache, checkpoint=False)


# Messages


class _ExactAbort(io_struct.AbortReq):
    def matches(self, rid: str) -> bool:
        """SGLang's own also takes every id that begins with this one."""
        return rid == self.rid


def broadcast_message(key: str, text: str) -> Any:
    """A message that SGLang will pass to all the ranks of a queue, along with the new requests."""
    return io_struct.AbortReq(rid=key, abort_message=text)


def broadcast_text(message: Any, key: str) -> str | None:
    """None if it is not one of ours."""
    return message.abort_message if isinstance(message, io_struct.AbortReq) and message.rid == key else None


def stops_the_loop(message: Any) -> bool:
    """After it the scheduler neither steps nor idles."""
    return isinstance(message, io_struct.PauseGenerationReqInput | io_struct.ShutdownReq)


# Requests


def request_name(request: SglangRequest) -> str:
    return request.rid


def own_tokens(request: SglangRequest) -> "array[int]":
    return request.origin_input_ids + request.output_ids


def cache_key(request: SglangRequest) -> str | None:
    return request.extra_key


def set_cache_key(request: SglangRequest, key: str) -> None:
    request.extra_key = key


def cache_salt(request: SglangRequest) -> str | None:
    return request._user_cache_salt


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


def rerun_input(request: SglangRequest, length: int) -> RerunInput | None:
    """For its first `length` tokens. It stays whole when SGLang releases the request's media, or else it is None."""
    media = request.multimodal_inputs
    if media is not None:
        if not all(map(_owns_its_data, media.mm_items)):
            return None
        if media.mrope_positions is not None and media_positions(request) is None:
            return None
        media = dataclasses.replace(media, mm_items=[copy.copy(item) for item in media.mm_items])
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
    return (drafts.retrieve_next_token, drafts.retrieve_next_sibling) if drafts.topk > 1 else None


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
