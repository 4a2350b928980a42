"""Which releases of vLLM are tested, and what each check needs of one. This imports nothing of vLLM.

A release that lacks a name is not refused by its number. Only the checks that list that name are turned off, aloud.
"""

import functools
from typing import NamedTuple

from kvcanary.serving.optional_checks import OptionalChecks
from kvcanary.serving.versions import ESSENTIAL, Release, unsupported

BYTES = "the bytes of attention layers"
SCALES = "the scales of fp8 KV"
STATES = "recurrent state"
DRAFTED_STATES = "recurrent state under speculation"
AXES = "M-RoPE's axes"
WEIGHTS = "hits on KV from old weights"
ADAPTERS = "hits on KV from an adapter that was reloaded"
RERUNS = "finished requests by recomputing them"
RECEIPTS = "the KV that a connector brings"
LISTS = "whether a backend derives page lists of its own"
RAY = "engines on a Ray cluster that is already up"
OTHER_HOSTS = "workers on other hosts"
TRAFFIC = "which traffic came before an incident"
REPLICAS = "data-parallel engines on other hosts"
# An engine that has one of these features on cannot be guarded without it. Any other engine loses nothing.
CONNECTORS = "an engine with a KV connector"
ABORTS = "an engine in abort mode"
QUARANTINE = "an engine with a KV connector in abort mode"
SYNC_CHECK = "an engine under VLLM_GPU_SYNC_CHECK"
EXTENSIBLE = "an engine on a GPU, whose pool may be extensible"


def _of(owner: str, members: str) -> list[str]:
    """`members` are parted by spaces. `a|b` needs either."""
    return [" | ".join(f"vllm.{owner}.{each}" for each in member.split("|")) for member in members.split()]


def _since_0_35(names: list[str]) -> list[str]:
    """0.34.0 is known by a class that only it has, and never by a name that it lacks."""
    return [f"{name} | vllm.v1.kv_cache_interface:KVCacheGroupSpec" for name in names]


def _since_0_36(names: list[str]) -> list[str]:
    earlier = "vllm.model_executor.layers.mamba.checkpoint:MambaPrefillCheckpointMetadata.block_cols"
    return [f"{name} | {earlier}" for name in names]


def _before_0_35(names: list[str]) -> list[str]:
    return [f"{name} | vllm.v1.kv_cache_interface:KVCacheGroup" for name in names]


_CONFIG, _PARALLEL = "config.vllm:VllmConfig", "config.parallel:ParallelConfig"
_CACHE, _MODEL = "config.cache:CacheConfig", "config.model:ModelConfig"
_CORE, _LOOP = "v1.engine.core:EngineCore", "v1.engine.core:EngineCoreProc"
_SCHEDULER, _REQUEST = "v1.core.sched.scheduler:Scheduler", "v1.request:Request"
_MANAGER, _POOL = "v1.core.kv_cache_manager:KVCacheManager", "v1.core.block_pool:BlockPool"
_STEP, _NEW = "v1.core.sched.output:SchedulerOutput", "v1.core.sched.output:NewRequestData"
_WORKER, _RUNNER = "v1.worker.gpu_worker:Worker", "v1.worker.gpu.model_runner:GPUModelRunner"
_SPECS, _MEDIA = "v1.kv_cache_interface", "multimodal.inputs:MultiModalFeatureSpec"
_CONNECTORS = "distributed.kv_transfer.kv_connector.v1"
_CONNECTOR = f"{_CONNECTORS}.base:KVConnectorBase_V1"
_STATE_COPIES = "vllm.model_executor.layers.mamba.mamba_utils"
_TRANSFERRED_DELTA = "vllm.distributed.kv_transfer.kv_connector.utils:get_transferred_mrope_position_delta"

_TWINS = [f"vllm.distributed.parallel_state:{name}" for name in ("get_tp_group", "GroupCoordinator.cpu_group")]

_ESSENTIAL = [
    *_of(_CONFIG, "instance_id parallel_config cache_config model_config scheduler_config compilation_config"),
    *_of(_CONFIG, "attention_config speculative_config lora_config kv_transfer_config"),
    *_of(_PARALLEL, "data_parallel_index data_parallel_size tensor_parallel_size pipeline_parallel_size nnodes"),
    *_of(_PARALLEL, "distributed_executor_backend use_ubatching enable_elastic_ep node_rank_within_dp"),
    *_of(_CACHE, "kv_cache_memory_bytes enable_prefix_caching"),
    *_of(_MODEL, "uses_mrope"),
    *_of("config.attention:AttentionConfig", "hisparse_config"),
    *_of("config.compilation:CompilationConfig", "static_forward_context"),
    # The scheduler
    *_of(_SCHEDULER, "schedule update_from_output requests running pause_state has_unfinished_requests connector"),
    *_of(_SCHEDULER, "kv_cache_manager kv_cache_config vllm_config"),
    *_of(_MANAGER, "block_pool get_block_ids"),
    *_of(_POOL, "get_new_blocks free_blocks reset_prefix_cache"),
    *_of("v1.core.kv_cache_utils:KVCacheBlock", "block_id ref_cnt block_hash is_null"),
    *_of(_REQUEST, "request_id all_token_ids lora_request cache_salt prompt_embeds prompt_is_token_ids mm_features"),
    *_of(_REQUEST, "num_computed_tokens num_preemptions"),
    *_of("lora.request:LoRARequest", "lora_name lora_path lora_int_id"),
    *_of(_MEDIA, "identifier mm_position"),
    *_of("multimodal.inputs:PlaceholderRange", "offset length"),
    *_of(_STEP, "scheduled_new_reqs total_num_scheduled_tokens finished_req_ids preempted_req_ids"),
    *_of(_STEP, "kv_cache_block_copies"),
    *_of(_NEW, "req_id prefill_token_ids num_computed_tokens block_ids lora_request"),
    # A worker
    *_of("v1.worker.worker_base:WorkerWrapperBase", "init_device worker"),
    *_of(_WORKER, "model_runner rank determine_available_memory compile_or_warm_up_model shutdown"),
    *_of(_WORKER, "sample_tokens sleep discard(tags) wake_up(tags)"),
    *_since_0_35(_of(_WORKER, "get_kv_cache_layer_configs")),
    *_before_0_35(_of(_WORKER, "get_kv_cache_spec")),
    *_of(_RUNNER, "execute_model(dummy_run) pool device max_num_reqs max_num_tokens num_speculative_steps"),
    *_of(_RUNNER, "use_dcp pcp_manager is_encoder_decoder is_first_pp_rank speculator kv_cache_config model_state"),
    *_of(_RUNNER, "input_buffers block_tables req_states"),
    *_of("v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator", "draft_attn_layer_names"),
    *_of("v1.worker.gpu.model_states.interface:ModelState", "preprocess_state"),
    *_of("v1.worker.gpu.input_batch:InputBuffers", "input_ids positions query_start_loc seq_lens"),
    *_of("v1.worker.gpu.input_batch:InputBatch", "req_ids num_reqs num_tokens has_prefill input_ids idx_mapping"),
    *_of("v1.worker.gpu.input_batch:InputBatch", "idx_mapping_np query_start_loc_np is_prefilling_np"),
    *_of("v1.worker.gpu.input_batch:InputBatch", "num_computed_prefill_tokens_np"),
    *_of("v1.worker.gpu.block_table:BlockTables", "input_block_tables slot_mappings block_tables num_blocks"),
    *_of("v1.worker.gpu.states:RequestState", "req_id_to_index all_token_ids total_len"),
    *_of("v1.worker.gpu.buffer_utils:StagedWriteTensor", "gpu"),
    *_of("v1.worker.gpu.buffer_utils:UvaBackedTensor", "np"),
    *_of("v1.outputs:AsyncModelRunnerOutput", "get_output get_kv_connector_output"),
    # Layer groups
    *_of(f"{_SPECS}:KVCacheConfig", "num_blocks kv_cache_groups needs_kv_cache_zeroing"),
    *_of(f"{_SPECS}:AttentionSpec", "block_size page_size_bytes tokens_per_state"),
    f"vllm.{_SPECS}:MambaSpec",
    *_since_0_35(_of(f"{_SPECS}:KVCacheGroup", "kv_cache_specs block_size manager_cls manager_config host_resident")),
    *_since_0_35(_of(f"{_SPECS}:KVCacheGroup", "uses_slot_mapping prefix_replay_tokens sliding_window_reach")),
    *_since_0_35(_of(f"{_SPECS}:KVCacheLayerConfig", "spec manager_config")),
    *_since_0_35(_of(f"{_SPECS}:ManagerConfig", "params")),
    *_before_0_35(_of(f"{_SPECS}:KVCacheGroupSpec", "layer_names kv_cache_spec host_resident")),
    *_before_0_35(_of(f"{_SPECS}:UniformTypeKVCacheSpecs", "kv_cache_specs")),
    *_before_0_35(_of(f"{_SPECS}:SlidingWindowSpec", "sliding_window prefix_replay_tokens")),
    *_before_0_35(_of(f"{_SPECS}:ChunkedLocalAttentionSpec", "attention_chunk_size")),
]

_WEIGHTS = [
    *_of(_RUNNER, "get_model reload_weights"),
    *_of(_WORKER, "start_weight_update finish_weight_update"),
    *_of(_CONFIG, "offload_config"),
    *_of("config.offload:OffloadConfig", "prefetch"),
    *_of("config.offload:PrefetchOffloadConfig", "offload_group_size"),
    *_of(_STEP, "scheduled_cached_reqs"),
    *_of("v1.core.sched.output:CachedRequestData", "new_block_ids"),
]

_RERUNS = [
    *_WEIGHTS,  # or a request that spanned an update would be a false alarm
    *_of(_CORE, "add_request step_fn post_step shutdown collective_rpc pause_scheduler add_lora remove_lora"),
    *_of(_CORE, "scheduler model_executor batch_queue"),
    *_since_0_35(_of(_CORE, "deferred_step")),
    *_of(_LOOP, "has_work is_running input_queue"),
    "vllm.v1.engine.utils:shutdown(timeout)",
    *_of(_SCHEDULER, "_free_request finish_requests max_num_running_reqs"),
    *_of(_SCHEDULER, "max_num_scheduled_tokens max_num_encoder_input_tokens num_spec_tokens num_lookahead_tokens"),
    *_of(_SCHEDULER, "finished_req_ids reset_preempted_req_ids _get_new_block_ids_to_zero"),
    *_of(_MANAGER, "pop_blocks_for_free reset_prefix_cache"),
    *_of(_MANAGER, "allocate_slots(num_lookahead_tokens,delay_cache_blocks,full_sequence_must_fit,has_scheduled_reqs)"),
    *_of(_POOL, "get_usage get_num_free_blocks num_gpu_blocks free_block_queue"),
    *_of("v1.core.kv_cache_utils:FreeKVCacheBlockQueue", "fake_free_list_head"),
    *_of("v1.core.kv_cache_utils:KVCacheBlock", "next_free_block"),
    *_of(_CONNECTOR, "has_pending_push_work"),
    *_of(_REQUEST, "status num_output_tokens num_in_flight_tokens num_prompt_tokens prompt_token_ids resumable"),
    *_of(_REQUEST, "sampling_params pooling_params append_output_token_ids get_num_encoder_embeds prefill_token_ids"),
    *_of("v1.request:RequestStatus", "RUNNING FINISHED_STOPPED FINISHED_ERROR FINISHED_ABORTED"),
    *_of("sampling_params:SamplingParams", "max_tokens temperature seed extra_args"),
    *_of("pooling_params:PoolingParams", "late_interaction_params"),
    *_of("lora.request:LoRARequest", "load_inplace"),
    *_of(_MEDIA, "data"),
    *_since_0_35([*_of(_MEDIA, "is_metadata_only"), _TRANSFERRED_DELTA]),
    *_of(_STEP, "make_empty num_scheduled_tokens scheduled_encoder_inputs new_block_ids_to_zero"),
    *_of(_STEP, "num_spec_tokens_to_schedule"),
    *_of(_NEW, "from_request"),
    *_of("v1.core.sched.output:CachedRequestData", "req_ids num_computed_tokens num_output_tokens"),
    *_of("config.scheduler:SchedulerConfig", "enable_chunked_prefill max_num_batched_tokens"),
    *_of("config.speculative:SpeculativeConfig", "max_num_new_slots_for_drafting method parallel_drafting"),
    *_of("config.speculative:SpeculativeConfig", "draft_model_config use_multi_module_mtp"),
    *_of("config.lora:LoRAConfig", "max_loras"),
    *_of(_MODEL, "dtype quantization is_moe is_hybrid is_diffusion get_total_num_hidden_layers"),
    *_of(f"{_SPECS}:MambaSpec", "mamba_type"),
    *_of(_CONFIG, "aux_output_config"),
    *_of("config.aux_output:AuxOutputConfig", "enabled"),
    *_of(_WORKER, "execute_model"),
    *_of(f"{_SPECS}:MLAAttentionSpec", "cache_role"),
    *_of(f"{_SPECS}:SparseCacheRole", "INDEXER"),
    *_of(_CACHE, "use_replayssm"),
    *_of(_RUNNER, "kv_connector eplb is_pooling_model sample_tokens finish_requests encoder_cache"),
    *_of("v1.worker.gpu.eplb_utils:EPLBController", "suppress"),
    *_of("v1.worker.gpu.mm.encoder_cache:EncoderCache", "mm_features free_encoder_cache"),
    *_of("v1.worker.gpu.kv_connector:KVConnector", "set_disabled"),
    "vllm.v1.worker.gpu.kv_connector:NO_OP_KV_CONNECTOR",
    *_TWINS,
]

RELEASE = Release(
    "vllm",
    "0.34.0 to 0.36.0",
    "docs/vllm-sglang.md has the recipe for an install without a GPU",
    needs={
        ESSENTIAL: _ESSENTIAL,
        BYTES: [
            *_of("model_executor.layers.attention.attention:Attention", "get_attn_backend kv_cache_dtype"),
            *_of(f"{_SPECS}:AttentionSpec", "num_head_slots state_content_bytes kv_quant_mode"),
            *_of(f"{_SPECS}:MLAAttentionSpec", "cache_role cache_dtype_str model_version"),
            *_of(f"{_SPECS}:KVQuantMode", "NONE FP8_PER_TENSOR is_per_token_head"),
            *_of(f"{_SPECS}:SparseCacheRole", "INDEXER"),
            *_of(_RUNNER, "kv_caches_by_layer"),
        ],
        SCALES: _WEIGHTS,  # and `_k_scale` and `_v_scale`, which are registered at run time and are looked for then
        STATES: [
            *_of("model_executor.layers.mamba.abstract:MambaBase", "kv_cache"),
            *_of(_CACHE, "use_replayssm"),
            "vllm.v1.worker.gpu.input_batch:InputBatch.mamba_prefill_checkpoints"
            " | vllm.model_executor.layers.mamba.checkpoint:MambaPrefillCheckpointMetadata.block_cols",
            *_of("model_executor.layers.mamba.checkpoint:MambaPrefillCheckpointBuilder", "build"),
            *_of("model_executor.layers.mamba.checkpoint:MambaPrefillCheckpointMetadata", "checkpoint_offsets"),
            "vllm.v1.worker.gpu.input_batch:InputBatch.mamba_prefill_checkpoints"
            " | vllm.model_executor.layers.mamba.checkpoint:MambaPrefillCheckpointMetadata.request_rows",
        ],
        DRAFTED_STATES: [
            *_of("v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState", "num_accepted_tokens_gpu"),
            *_of("v1.worker.gpu.model_states.interface:ModelState", "postprocess_state(num_computed_tokens)"),
            *_of("v1.worker.gpu.states:RequestState", "num_computed_tokens"),
            *_of("model_executor.models.interfaces:IsHybrid", "get_mamba_state_copy_funcs"),
            *_of(f"{_SPECS}:MambaSpec", "mamba_type"),
            *_of(_RUNNER, "get_model update_pp_decode_requests is_last_pp_rank"),
            *(f"{_STATE_COPIES}:{name}" for name in ("get_conv_copy_spec", "get_temporal_copy_spec")),
            f"{_STATE_COPIES}:is_conv_state_dim_first",
        ],
        AXES: [
            *_of("v1.worker.gpu.model_states.default:DefaultModelState", "prepare_inputs rope_state model"),
            *_since_0_35(_of("v1.worker.gpu.model_states.default:DefaultModelState", "positions_depend_on_encoder")),
            *_before_0_35(_of("v1.worker.gpu.model_states.default:DefaultModelState", "mm_pruner")),
            *_since_0_35([_TRANSFERRED_DELTA]),
            *_of("v1.worker.gpu.mm.rope:RopeState", "positions"),
            *_of("model_executor.models.interfaces:SupportsMRoPE", "get_mrope_input_positions"),
            *_of("v1.worker.gpu.input_batch:InputBatch", "num_scheduled_tokens prefill_len_np"),
            *_of(_NEW, "mm_features sampling_params"),
            *_of(_MEDIA, "modality"),
        ],
        WEIGHTS: _WEIGHTS,
        ADAPTERS: [
            *_WEIGHTS,
            *_of(_RUNNER, "lora_manager"),
            *_of("lora.worker_manager:WorkerLoRAManager", "_load_adapter list_adapters pin_adapter"),
            *_of("lora.lora_model:LoRAModel", "id loras"),
            *_of("lora.lora_weights:LoRALayerWeights", "lora_a lora_b scaling"),
        ],
        RERUNS: _RERUNS,
        RECEIPTS: [
            *_WEIGHTS,
            *_of(_CORE, "add_request scheduler model_executor"),
            *_of("v1.executor.abstract:Executor", "collective_rpc(non_block)"),
            *_of(_SCHEDULER, "_connector_finished _free_request _preempt_request"),
            *_of(_MANAGER, "coordinator"),
            *_of("v1.core.kv_cache_coordinator:KVCacheCoordinator", "cache_blocks"),
            *_of(_REQUEST, "kv_transfer_params status num_in_flight_tokens"),
            *_of("v1.request:RequestStatus", "FINISHED_ERROR"),
            *_of(_STEP, "num_scheduled_tokens"),
            *_of(_CONNECTOR, "get_block_ids_with_load_errors"),
            *_of(f"{_CONNECTORS}.multi_connector:MultiConnector", "_requests_to_connector _connectors"),
            *_since_0_36(_of(f"{_CONNECTORS}.multi_connector:MultiConnector", "_range_load")),
            *_of(_RUNNER, "kv_connector"),
            *_of("v1.worker.gpu.kv_connector:ActiveKVConnector", "kv_connector"),
            *_of("config.kv_transfer:KVTransferConfig", "kv_connector"),
            *_of("config.speculative:SpeculativeConfig", "use_multi_module_mtp"),
            *_of(_CACHE, "use_replayssm"),
            *_of(_MODEL, "use_mla get_total_num_kv_heads get_hidden_size"),
            *_of(f"{_SPECS}:AttentionSpec", "num_kv_heads head_size"),
        ],
        LISTS: [
            *_of(_RUNNER, "attn_groups"),
            *_of("v1.worker.utils:AttentionGroup", "backend kernel_block_size"),
            *_of("v1.attention.backend:AttentionBackend", "get_name"),
        ],
        TRAFFIC: [
            *_of(_REQUEST, "status num_output_tokens max_tokens"),
            *_of("v1.request:RequestStatus", "FINISHED_ABORTED"),
            *_of(_STEP, "scheduled_spec_decode_tokens"),
            *_of(_POOL, "get_new_blocks(num_blocks) free_block_queue"),
            *_of("v1.core.kv_cache_utils:FreeKVCacheBlockQueue", "fake_free_list_head"),
            *_of("v1.core.kv_cache_utils:KVCacheBlock", "next_free_block"),
        ],
        RAY: ["vllm.ray.ray_env:DEFAULT_ENV_VAR_PREFIXES"],
        OTHER_HOSTS: [
            *_of(_CORE, "add_request step_fn shutdown scheduler model_executor"),
            *_of("v1.executor.abstract:Executor", "collective_rpc(non_block)"),
        ],
        REPLICAS: [
            *_of("v1.engine.core_client:DPAsyncMPClient", "get_output_async call_utility_all_async client_index"),
            *_of("v1.engine.core_client:DPAsyncMPClient", "resources"),
            *_of("v1.engine.core_client:BackgroundResources", "engine_dead"),
        ],
        CONNECTORS: [
            *_of(_SCHEDULER, "_update_waiting_for_remote_kv"),
            *_of(_MANAGER, "allocate_slots(num_new_computed_tokens,num_external_computed_tokens)"),
        ],
        ABORTS: [
            *_of(_SCHEDULER, "finish_requests _free_request _preempt_request"),
            *_of(_POOL, "evict_blocks"),
            *_of(_MANAGER, "coordinator"),
            *_of("v1.core.kv_cache_coordinator:KVCacheCoordinator", "single_type_managers"),
            *_of("v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager", "block_size"),
            *_of(_REQUEST, "num_in_flight_tokens"),
            *_of(_REQUEST, "get_finished_reason take_events trace_headers client_index"),
            *_of("v1.request:RequestStatus", "FINISHED_ERROR"),
            *_of("v1.engine:EngineCoreOutput", "request_id new_token_ids finish_reason events trace_headers"),
            *_of("v1.engine:EngineCoreOutputs", "outputs"),
            *_TWINS,
        ],
        QUARANTINE: [
            *_of(_SCHEDULER, "add_request hash_block_size"),
            *_of(_CONNECTOR, "reset_cache"),
            *_of(_REQUEST, "prefix_cache_hit_limit skip_reading_external_kv kv_transfer_params"),
        ],
        SYNC_CHECK: ["vllm.utils.gpu_sync_debug:gpu_sync_allowed"],
        EXTENSIBLE: [
            *_of(_CACHE, "enable_extensible_kv_cache"),
            *_of(_WORKER, "extend_kv_cache"),
            *_of(_RUNNER, "extensible_kv_cache"),
            *_of("v1.worker.extensible_kv_cache:ExtensibleKVCache", "torch_memory_limit set_torch_memory_limit"),
            *_of("v1.worker.extensible_kv_cache:ExtensibleKVCache", "physical_bytes_for"),
            *_of("v1.worker.extensible_kv_cache:ExtensibleKVCache", "bytes_per_block release_physical recommit"),
            *_of("v1.worker.worker_base:CompilationTimes", "num_kv_blocks"),
        ],
    },
)


class Probe(NamedTuple):
    checks: OptionalChecks
    gaps: list[str]  # what is off, and why, for a worker to announce


@functools.cache
def probe() -> Probe:
    """Once in each process, since it takes over a second. Raises ValueError if no check can run."""
    gaps: list[str] = []
    return Probe(OptionalChecks(RELEASE, gaps.append), gaps)


def is_on(check: str) -> bool:
    return probe().checks.is_on(check)


def require(check: str) -> None:
    """For a feature that the engine has on, and that would give false alarms or let victims through without it."""
    if not is_on(check):
        gap = next(gap for gap in probe().gaps if gap.startswith(f"{check}, since"))
        raise unsupported(gap, f"use a tested release ({RELEASE.tested}), or a newer kvcanary")
