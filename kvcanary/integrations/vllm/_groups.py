"""Reads vLLM's layer groups: which can be checked, with what views, and why the others cannot."""

from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from kvcanary import KVView
from kvcanary.serving.versions import unsupported

_ATTENTION_SPECS = ("AttentionSpec", "MLAAttentionSpec")
_ATTENTION_MANAGERS = {
    "FullAttentionManager": "full attention",
    "SlidingWindowManager": "sliding-window attention",
    "ChunkedLocalAttentionManager": "chunked-local attention",
}
_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@dataclass(frozen=True, eq=False)
class Group:
    index: int
    kind: str
    kv: tuple[KVView, ...]
    block_size: int  # tokens. A block of recurrent state is one slot
    is_state: bool = False
    window: int | None = None
    chunk: int | None = None

    @property
    def page_size(self) -> int:
        return 1 if self.is_state else self.block_size

    @property
    def memory(self) -> tuple[Any, ...]:
        """Equal for groups that overlay the same bytes in the same way, and so can share a canary."""
        places = frozenset((view.tensor.data_ptr(), view.row_shape, view.byte_strides) for view in self.kv)
        return self.is_state, self.page_size, places


@dataclass
class Survey:
    groups: list[Group] = field(default_factory=list)
    constants: list[torch.Tensor] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)
    checks_axes: bool = False  # M-RoPE's


def refuse_what_cannot_be_checked(runner: Any, mode: str) -> None:
    parallel = runner.vllm_config.parallel_config
    refused = {
        "pipeline parallelism": runner.use_pp,
        "context parallelism": runner.use_dcp or runner.pcp_manager is not None,
        "an encoder-decoder model": runner.is_encoder_decoder,
        "microbatches": parallel.use_ubatching,
        "HiSparse": runner.vllm_config.attention_config.hisparse_config is not None,
    }
    for feature in (name for name, is_on in refused.items() if is_on):
        raise unsupported(feature, "run without it, or unset KVCANARY")
    if mode == "abort" and (parallel.nnodes > 1 or parallel.distributed_executor_backend == "ray"):
        raise unsupported("an engine on several hosts, or on Ray, in abort mode", "use raise or log")


def survey(runner: Any) -> Survey:
    found, config = Survey(), runner.vllm_config
    layers, cache_dtype = config.compilation_config.static_forward_context, config.cache_config.cache_dtype
    drafter = set(getattr(runner.speculator, "draft_attn_layer_names", ()))
    if drafter:
        found.not_covered.append("the draft model's KV, which is written after the check")
    for index, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        if not (names := [name for name in group.layer_names if name not in drafter]):
            continue
        if obstacle := _obstacle(runner, group):
            found.not_covered.append(f"layer group {index} ({len(names)} layers): {obstacle}")
        elif isinstance(group.distinct_specs[0], MambaSpec):
            kv = tuple(KVView(state) for name in names for state in layers[name].kv_cache)
            found.groups.append(Group(index, "recurrent state", kv, group.block_size, is_state=True))
        else:
            # [blocks, heads, tokens, K and V]
            caches = [runner.kv_caches_by_layer[name] for name in names]
            dtype = _FP8.get(cache_dtype) if caches[0].dtype is torch.uint8 and not torch.version.hip else None
            kv, reach = tuple(KVView(cache, 0, 2, dtype) for cache in caches), group.sliding_window_reach  # type: ignore[arg-type]
            chunk = getattr(group.manager_config.params, "attention_chunk_size", None)
            kind = _ATTENTION_MANAGERS[group.manager_cls.__name__]
            window = reach + 1 if reach and not chunk else None
            found.groups.append(Group(index, kind, kv, group.block_size, window=window, chunk=chunk))
            if cache_dtype in _FP8:
                scales = (getattr(layers[name], scale, None) for name in names for scale in ("_k_scale", "_v_scale"))
                found.constants += [scale for scale in scales if scale is not None and scale.device == runner.device]
    if not found.groups:
        raise unsupported("this model", "; ".join(found.not_covered) or "it has no KV cache")
    if runner.model_config.uses_mrope:
        obstacle = _obstacle_to_axes(runner.model_state, found.groups)
        found.checks_axes = obstacle is None
        found.not_covered += [f"M-RoPE's axes, with {obstacle}"] * bool(obstacle)
    if config.kv_transfer_config is not None:
        found.not_covered.append("the transfer of KV that a connector brings; it is checked from its arrival on")
    if config.lora_config is not None:
        found.not_covered.append("hits on KV from before an adapter was reloaded from the same path")
    return found


def _obstacle(runner: Any, group: Any) -> str | None:
    config, specs = runner.vllm_config, group.distinct_specs
    if all(isinstance(spec, MambaSpec) for spec in specs):
        moved_unseen = {
            "speculation": config.speculative_config is not None,
            "ReplaySSM": config.cache_config.use_replayssm,
            "a KV connector": config.kv_transfer_config is not None,
        }
        return next((f"recurrent state with {name}" for name, is_on in moved_unseen.items() if is_on), None)
    if strange := [type(spec).__name__ for spec in specs if type(spec).__name__ not in _ATTENTION_SPECS]:
        return f"a cache of kind {strange[0]}"
    if any(spec.tokens_per_state != 1 for spec in specs):
        return "a compressed cache"
    if group.manager_cls.__name__ not in _ATTENTION_MANAGERS or not group.uses_slot_mapping or group.host_resident:
        return f"a cache kept by {group.manager_cls.__name__}"
    return "a window that is replayed" if group.prefix_replay_tokens else None


def _obstacle_to_axes(state: Any, groups: list[Group]) -> str | None:
    if type(state).prepare_inputs is not DefaultModelState.prepare_inputs:
        return "a model that prepares its own inputs"
    if all(group.is_state for group in groups):
        return "no checked group of attention layers"
    return "media that are pruned" if state.positions_depend_on_encoder else None


def records_share(layer_configs: Any) -> float:
    """At most how many bytes of records there are for each byte of KV, before the layers have been grouped."""
    kinds: dict[Any, float] = {}
    for layer in layer_configs.values():
        kind = (layer.manager_config, type(layer.spec))
        slots = 1 if isinstance(layer.spec, MambaSpec) else layer.spec.block_size
        kinds[kind] = kinds.get(kind, 0) + layer.spec.page_size_bytes / slots
    return 32 * len(kinds) / min(kinds.values()) if kinds else 0
