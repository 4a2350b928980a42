"""What each check needs of transformers. This imports nothing of it, so `kvcanary doctor` can read it quickly.

No check is essential to all the others, since a program may use either way of generating alone.
"""

import functools

from kvcanary.serving.optional_checks import OptionalChecks
from kvcanary.serving.versions import Release

BATCHING = "each step of continuous batching"
OLD_WEIGHTS = "hits on KV from old weights"
RECOMPUTATION = "that the KV is what its tokens give"
GENERATE = "plain generate()"
TRAFFIC = "which traffic came before an incident"

_PACKAGE = "transformers.generation.continuous_batching"
_API, _CACHE, _IO = f"{_PACKAGE}.continuous_api", f"{_PACKAGE}.cache:PagedAttentionCache", f"{_PACKAGE}.input_outputs"
_STATE, _OFFLOADER = f"{_PACKAGE}.requests:RequestState", f"{_PACKAGE}.offloading_manager:OffloadingManager"
_MIXIN, _CACHES = "transformers.generation.utils:GenerationMixin", "transformers.cache_utils"
# The first two are of 5.17's layout, and the others of the layout in sectors.
_BLOCKS, _OLD_ALLOCATOR = f"{_PACKAGE}.cache_manager:BlockManager", f"{_PACKAGE}.cache_manager:CacheAllocator"
_ALLOCATORS = f"{_PACKAGE}.cache_allocators"
_ALLOCATOR, _POOL = f"{_ALLOCATORS}.cache_allocator:CacheAllocator", f"{_ALLOCATORS}.cache_pool:CachePool"
_IN_SECTORS, _IN_SHARED_TENSORS = f"{_CACHE}.cache_allocators", f"{_CACHE}.key_cache"


def _members(owner: str, *names: str, unless: str | None = None) -> list[str]:
    """With `unless`, they are needed only by a release that lacks that name."""
    return [f"{owner}.{name}" + (f" | {unless}" if unless else "") for name in names]


_BATCHING = [
    *_members(f"{_API}:ContinuousBatchingManager", "stop", "join", "destroy", "is_running", "model"),
    *_members(f"{_API}:ContinuousBatchingManager", "batch_processor", "output_router", "background_thread_status"),
    *_members(f"{_API}:ContinuousBatchProcessor", "prepare_next_batch", "has_pending_requests", "cache", "scheduler"),
    *_members(f"{_API}:ContinuousBatchProcessor", "inputs_and_outputs", "model_runner", "offloading_manager"),
    *_members(f"{_API}:ContinuousBatchProcessor", "distributed_helper", "cb_config", "max_batch_tokens"),
    *_members(f"{_API}:ContinuousBatchProcessor", "input_queue", "output_router", "background_thread_status"),
    f"{_API}:ContinuousMixin.generate_batch",
    f"{_API}:BackgroundThreadStatus.fatal_error",
    *_members(f"{_PACKAGE}.model_runner:ModelRunner", "compute_batch", "warmup"),
    *_members(f"{_PACKAGE}.scheduler:Scheduler", "finish_request(request_id)", "active_requests"),
    *_members(f"{_IO}:ContinuousBatchingIOs", "requests_in_batch", "compute_stream", "prepare_batch_update"),
    *_members(f"{_IO}:ContinuousBatchingAsyncIOs", "io_pairs", "current_pair", "prepare_batch_update"),
    *_members(f"{_IO}:PagedAttentionArgs", "input_ids", "position_ids", "block_table", "cu_seq_lens_k"),
    *_members(f"{_IO}:PagedAttentionArgs", "read_index", "write_index"),
    *_members(f"{_PACKAGE}.requests:FutureRequestState", "state", "query_length"),
    *_members(_STATE, "request_id", "initial_tokens", "generated_tokens", "position_offset"),
    *_members(_STATE, "status", "lifespan", "is_cpu_offloaded"),
    *_members(_OFFLOADER, "_offload_to_cpu", "restore_scheduled_requests"),
    f"{_CACHE}.free_blocks(request_id)",
    *_members(_CACHE, "key_cache", "value_cache", "block_size", "num_blocks", "copy_cache", unless=_IN_SECTORS),
    *_members(_CACHE, "_block_manager", "group_cache_managers", "layer_index_to_group_indices", unless=_IN_SECTORS),
    *_members(_BLOCKS, "_init_block_ids", "_uninit_block_ids", unless=_IN_SECTORS),
    *_members(_OLD_ALLOCATOR, "block_table", unless=_IN_SECTORS),
    *_members(_CACHE, "pool", unless=_IN_SHARED_TENSORS),
    *_members(_POOL, "free_blocks", "get_free_blocks", unless=_IN_SHARED_TENSORS),
    *_members(_ALLOCATOR, "block_table", "ledger", "copy_blocks", "num_blocks", unless=_IN_SHARED_TENSORS),
    *_members(_ALLOCATOR, "tokens_per_page", "block_physical_stride", unless=_IN_SHARED_TENSORS),
    *_members(f"{_ALLOCATORS}.cache_allocator:BlockLedger", "cached_blocks", "reset", unless=_IN_SHARED_TENSORS),
    *_members(
        f"{_ALLOCATORS}.full_attention:FullAttentionCacheAllocator",
        "_copy_view",
        "_kv_token_views",
        unless=_IN_SHARED_TENSORS,
    ),
]
_OLD_WEIGHTS = [
    f"{_STATE}._true_initial_tokens",
    f"{_API}:BackgroundThreadStatus.pause_and_wait | {_IN_SHARED_TENSORS}",
]
_TRAFFIC = [
    *_members(_STATE, "max_new_tokens"),
    f"{_PACKAGE}.scheduler:Scheduler.request_is_cancelled(request_id)",
]
_RECOMPUTATION = [
    *_members(_MIXIN, "prepare_inputs_for_generation(is_first_iteration)", "_supports_default_dynamic_cache"),
    *_members("transformers.configuration_utils:PreTrainedConfig", "get_text_config(decoder)"),
    *_members("transformers.configuration_utils:PreTrainedConfig", "_attn_implementation_internal"),
    f"{_CACHES}:DynamicCache.__init__(config)",
    f"{_CACHES}:Cache.layers",
    *_members(f"{_CACHES}:CacheLayerMixin", "keys", "values", "get_seq_length"),
]
_GENERATE = [
    *_RECOMPUTATION,
    *(
        f"{_MIXIN}.{loop}(input_ids, generation_config, synced_gpus)"
        for loop in ("_sample", "_beam_search", "_assisted_decoding")
    ),
    f"{_MIXIN}._update_model_kwargs_for_generation(outputs, model_kwargs, is_encoder_decoder, num_new_tokens)",
    f"{_MIXIN}._get_running_beams_for_next_iteration",
    "transformers.generation.configuration_utils:GenerationConfig.is_assistant",
    f"{_CACHES}:Cache.offloading",
    f"{_CACHES}:QuantizedLayer",
    *_members(f"{_CACHES}:EncoderDecoderCache", "self_attention_cache", "cross_attention_cache"),
    *_members(f"{_CACHES}:LinearAttentionLayer", "conv_states", "recurrent_states", "conv_kernel_size"),
    f"{_CACHES}:LinearAttentionLayer.has_previous_state",
]

RELEASE = Release(
    "transformers",
    "5.17.0 to 5.27.1",
    "the extra [transformers] brings it",
    needs={
        BATCHING: _BATCHING,
        OLD_WEIGHTS: _OLD_WEIGHTS,
        RECOMPUTATION: _RECOMPUTATION,
        GENERATE: _GENERATE,
        TRAFFIC: _TRAFFIC,
    },
)


@functools.cache
def checks_that_are_off() -> dict[str, str]:
    """Each with a phrase that completes "does not check:". The release is probed once in a process."""
    phrases: list[str] = []
    OptionalChecks(RELEASE, phrases.append)
    return {check: phrase for check in RELEASE.needs for phrase in phrases if phrase.startswith(check)}
