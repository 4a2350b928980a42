"""Configure a vLLM scheduler for a model that does not exist."""

import json
from functools import cache, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from vllm import ModelRegistry
from vllm.config import CacheConfig, DeviceConfig, ModelConfig, SchedulerConfig, SpeculativeConfig, VllmConfig
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.structured_output import StructuredOutputManager

from kvcanary.engine import Sizing

from .options import VllmOptions


class KvCanaryForCausalLM(torch.nn.Module):
    """Never built. vLLM looks for these signatures to decide that a model generates text."""

    def __init__(self, vllm_config: Any, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: Any) -> None: ...
    def forward(self, input_ids: Any, positions: Any) -> None: ...
    def compute_logits(self, hidden_states: Any) -> None: ...


@cache
def _model_folder() -> TemporaryDirectory[str]:
    """A local path keeps vLLM away from the model hub. The folder is removed when the process ends."""
    name = KvCanaryForCausalLM.__name__
    ModelRegistry.register_model(name, KvCanaryForCausalLM)
    folder = TemporaryDirectory(prefix="kvcanary-vllm-")
    config = {"model_type": "llama", "architectures": [name], "max_position_embeddings": 1 << 30}
    Path(folder.name, "config.json").write_text(json.dumps(config))
    return folder


@lru_cache(maxsize=8)
def _model_config(max_seq_len: int) -> Any:
    return ModelConfig(model=_model_folder().name, skip_tokenizer_init=True, max_model_len=max_seq_len, dtype="float32")


def _layer_groups(page_size: int, window: int | None) -> list[Any]:
    shape = {"block_size": page_size, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if hasattr(specs, "KVCacheGroupSpec"):  # in 0.34.0, a spec also says how its blocks are managed
        layers = {"full": specs.FullAttentionSpec(**shape)}
        if window is not None:
            layers["sliding"] = specs.SlidingWindowSpec(**shape, sliding_window=window)
        return [specs.KVCacheGroupSpec([name], spec) for name, spec in layers.items()]
    layers = {"full": FullAttentionManager.layer_config(specs.AttentionSpec(**shape))}
    if window is not None:
        layers["sliding"] = SlidingWindowManager.layer_config(specs.AttentionSpec(**shape), sliding_window=window)
    return [specs.KVCacheGroup.from_layers({name: layer}) for name, layer in layers.items()]


def build_scheduler(sizing: Sizing, options: VllmOptions) -> Any:
    draft_tokens = options.draft_tokens
    # With no room for a token and its drafts, vLLM never schedules a prompt that is cached but for its last token.
    budget = max(min(sizing.chunk_size, sizing.max_running * sizing.max_seq_len), draft_tokens + 1)
    drafting = {"method": "ngram", "num_speculative_tokens": draft_tokens}
    config = VllmConfig(
        model_config=_model_config(sizing.max_seq_len),
        device_config=DeviceConfig("cpu"),
        cache_config=CacheConfig(block_size=sizing.page_size, enable_prefix_caching=options.prefix_caching),
        speculative_config=SpeculativeConfig(**drafting) if draft_tokens else None,
        scheduler_config=SchedulerConfig(
            max_num_batched_tokens=budget,
            max_num_seqs=min(sizing.max_running, budget),  # vLLM refuses more sequences than tokens
            max_model_len=sizing.max_seq_len,
            is_encoder_decoder=False,
            async_scheduling=options.async_scheduling,
            policy=options.policy,
            long_prefill_token_threshold=min(options.long_prefill_threshold, sizing.max_seq_len),
        ),
    )
    groups = _layer_groups(sizing.page_size, options.sliding_window)
    # Each group takes pages of its own, drafts run past a request's end, and block 0 is the null block.
    num_blocks = len(groups) * (sizing.num_pages + -(-draft_tokens // sizing.page_size)) + 1
    config.cache_config.num_gpu_blocks = num_blocks
    return config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=specs.KVCacheConfig(
            num_blocks=num_blocks,
            kv_cache_tensors=[],
            kv_cache_groups=groups,
            prefix_cache_retention_interval=config.cache_config.prefix_cache_retention_interval,
        ),
        structured_output_manager=StructuredOutputManager(config),
        block_size=sizing.page_size,
    )
