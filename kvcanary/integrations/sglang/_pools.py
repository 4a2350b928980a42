"""Reads SGLang's settings and pools: which can be checked, with what views, and why the others cannot."""

from dataclasses import dataclass, field
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_disagg, get_exec, get_memory, get_parallel, get_spec

from kvcanary import KVView
from kvcanary.serving.settings import Settings
from kvcanary.serving.versions import unsupported

from ._lists import DecodeLists, decode_lists

# By exact name, since a subclass may keep its bytes, or hand out its slots, in any other way.
_POOLS = {"MHATokenToKVPool": "attention", "MLATokenToKVPool": "latent attention"}
_ALLOCATORS = ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator")
_SPECULATION = (None, "EAGLE", "EAGLE3", "STANDALONE")


@dataclass(frozen=True, eq=False)
class Pool:
    """One space of slots."""

    kind: str
    cache: Any
    allocator: Any
    kv: tuple[KVView, ...]
    reserved: int  # how many of the first slots are for padding


@dataclass
class Survey:
    full: Pool
    window: Pool | None = None
    states: Pool | None = None
    lists: DecodeLists | None = None
    checks_axes: bool = False  # M-RoPE's
    constants: list[torch.Tensor] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)

    @property
    def pools(self) -> list[Pool]:
        return [pool for pool in (self.full, self.window, self.states) if pool]


def refuse_what_cannot_be_checked(scheduler: Any, settings: Settings) -> None:
    parallel, memory, features, runner = get_parallel(), get_memory(), get_exec().features, _runner(scheduler)
    algorithm = get_spec().speculative_algorithm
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
        f"a prefix cache of kind {(kind := type(scheduler.tree_cache).__name__)}": kind != "UnifiedRadixCache",
        "windows that are replayed": features.enable_encoder_swa_bounded_replay
        or features.enable_decoder_swa_bounded_replay,
        "an encoder-decoder model": runner.model_config.is_encoder_decoder,
        "a diffusion language model": scheduler.dllm_config is not None,
        "Unlimited-OCR's document windows": scheduler.uocr_runtime is not None,
        f"speculation by {algorithm}": algorithm not in _SPECULATION,
    }
    for feature in (name for name, is_on in refused.items() if is_on):
        raise unsupported(feature, "run without it, or unset KVCANARY")
    if settings.mode == "abort" and parallel.nnodes > 1:
        raise unsupported("an engine on several hosts in abort mode", "use raise or log")
    unseen = {
        "HiCache": memory.enable_hierarchical_cache,
        "a sliding-window pool": hasattr(runner.token_to_kv_pool, "swa_kv_pool"),
        "the memory saver": features.enable_memory_saver,
    }
    for option in filter(settings.canary.get, ("track_allocations", "poison")):
        for feature in (name for name, is_on in unseen.items() if is_on):
            raise unsupported(f"{feature} with {option}", f"turn {option} off")


def survey(scheduler: Any, settings: Settings) -> Survey:
    runner = _runner(scheduler)
    cache, allocator = runner.token_to_kv_pool, runner.token_to_kv_pool_allocator
    offloads, speculates = get_memory().enable_hierarchical_cache, get_spec().speculative_algorithm is not None
    if (type(cache).__name__, type(allocator).__name__) == ("SWAKVPool", "SWATokenToKVPoolAllocator"):
        found = Survey(_attention("full", cache.full_kv_pool, allocator.full_attn_allocator))
        if offloads:
            found.not_covered.append("the sliding-window layers, with HiCache")
        else:
            found.window = _attention("sliding-window", cache.swa_kv_pool, allocator.swa_attn_allocator)
    else:
        is_hybrid = type(cache).__name__ == "HybridLinearKVPool"
        found = Survey(_attention("full", cache.full_kv_pool if is_hybrid else cache, allocator))
    if runner.req_to_token_pool.holds_state_slots:
        state = allocator.state
        moved_unseen = {
            "speculation": speculates,
            "HiCache": offloads,
            "ReplaySSM": get_exec().mamba.enable_linear_replayssm,
            "int8 checkpoints": state.ckpt_pool is not None,
            "a model that keeps its own": state.own_state is not None or type(state.pool).__name__ != "MambaPool",
        }
        if obstacle := next((name for name, is_on in moved_unseen.items() if is_on), None):
            found.not_covered.append(f"recurrent state, with {obstacle}")
        else:
            tensors = (*state.pool.mamba_cache.conv, state.pool.mamba_cache.temporal)  # each [layers, slots, ...]
            kv = tuple(KVView(layer) for tensor in tensors if tensor.numel() for layer in tensor)
            found.states = Pool("recurrent state", state.pool, state.slots, kv, 1)
            found.not_covered += ["state that is kept beside the recurrent state"] * bool(state.pool._slot_siblings)
    if found.full.kv[0].element_bytes == 1:
        layers = [layer for layer in runner.model.modules() if isinstance(layer, RadixAttention)]
        scales = [scale for layer in layers for scale in (layer.k_scale, layer.v_scale)]
        device = found.full.kv[0].tensor.device
        found.constants = [scale for scale in scales if isinstance(scale, torch.Tensor) and scale.device == device]
    found.lists, unlisted = decode_lists(runner, found.window is not None)
    found.not_covered += unlisted
    is_mrope = runner.model_config.model_is_mrope
    found.checks_axes = is_mrope and not speculates and get_exec().deterministic.rl_on_policy_target is None
    blind_to = {
        "that a decode step is fed the token that was sampled; a later cache hit shows it": True,
        "the draft model's KV": speculates,
        "M-RoPE's axes, with speculation or an on-policy target": is_mrope and not found.checks_axes,
        "which image or sound a prefix holds, beyond its placeholder ids": runner.model_config.is_multimodal,
        "NaN in the unwritten rest of a page": settings.canary.get("check_finite") and allocator.page_size > 1,
    }
    found.not_covered += [text for text, applies in blind_to.items() if applies]
    return found


def _runner(scheduler: Any) -> Any:
    return scheduler.tp_worker.model_runner


def _attention(reach: str, cache: Any, allocator: Any) -> Pool:
    name, layout = type(cache).__name__, getattr(cache, "kv_cache_layout", "nhd")
    strange = {
        f"a KV pool of kind {name}": name not in _POOLS,
        f"an allocator of kind {type(allocator).__name__}": type(allocator).__name__ not in _ALLOCATORS,
        f"KV in the layout {layout}": layout != "nhd",
        "KV that is quantised in blocks": getattr(cache, "is_quantized_kv_cache", False),
        "a model with no layer of full attention": not cache.layer_num,
    }
    for feature in (text for text, applies in strange.items() if applies):
        raise unsupported(feature, "unset KVCANARY")
    tensors = cache.kv_buffer if name == "MLATokenToKVPool" else [*cache.k_buffer, *cache.v_buffer]
    kv = tuple(KVView(tensor, dtype=cache.dtype) for tensor in tensors)
    return Pool(f"{reach} {_POOLS[name]}", cache, allocator, kv, allocator.page_size)
