"""What each check needs of SGLang. It is looked for in SGLang's source, so this module imports none of it.

A release that lacks a name loses the checks that list it, and says so. `a|b` is a name that differs between releases.
"""

from kvcanary.serving.versions import ESSENTIAL, Release

FEATURES = "that no unsupported feature is on"
FREES = "reads of freed slots"
WINDOWS = "the sliding-window layers"
STATES = "recurrent state"
MOVED_STATES = "recurrent state, with speculation or HiCache"
LISTS = "the lists that the decode kernel reads"
MROPE = "M-RoPE's axes"
PACKED_POOLS = "an engine with a sparse, DeepSeek-V4, MXFP8 or FP4 latent pool"
DRAFTS = "an engine that speculates"
HOST_TIER = "an engine with HiCache"
DRAFT_KV = "the draft model's KV"
STORAGE = "an engine with HiCache's storage"
HAND_OVERS = "an engine with disaggregation"
WEIGHTS = "hits on KV from old weights"
RECOMPUTE = "that the KV is what its tokens give"
ABORT = "an engine in abort mode"
METRICS = "that its metrics are in /metrics"
RAY = "workers that Ray starts"
HOSTS = "ranks on other hosts, in this host's summary"
SHUTDOWN = "the last requests, if the engine is shut down at once"
TRAFFIC = "which traffic came before an incident"
MEMORY = "that the pools leave room for its own memory"


def _in(owner: str, members: str = "") -> list[str]:
    """`owner` is a module or a class, below `sglang.srt`. A member that holds a colon is a whole name by itself."""
    separator = "." if ":" in owner else ":"
    return [
        " | ".join(f"sglang.srt.{each if ':' in each else owner + separator + each}" for each in member.split("|"))
        for member in members.split()
    ]


def _request(members: str) -> list[str]:
    return _in("managers.scheduler:Req", members)


def _moved_in_1_0(module: str, name: str, members: str) -> list[str]:
    """Members of a class that 0.5.23 has in `schedule_batch`."""
    either = [f"{member}|managers.schedule_batch:{name}.{member}" for member in members.split()]
    return _in(f"managers.{module}:{name}", " ".join(either))


def _request_kv(members: str) -> list[str]:
    return _moved_in_1_0("req", "ReqKvInfo", members)


def _setting(group: str, members: str) -> list[str]:
    module = "exec_" if group.startswith("Exec") else group.lower()
    return _in(f"arg_groups.fields.{module}:{group}", members)


_SCHEDULER = "managers.scheduler:Scheduler"
_RUNNER = "model_executor.model_runner:ModelRunner"
_BATCH = "managers.schedule_batch:ScheduleBatch"
_FORWARD = "model_executor.forward_batch_info:ForwardBatch"
_MODEL = "configs.model_config:ModelConfig"
_ROWS = "mem_cache.memory_pool:ReqToTokenPool"
_HYBRID_ROWS = "mem_cache.memory_pool:HybridReqToTokenPool"
_WINDOW_POOL = "mem_cache.swa_memory_pool:SWAKVPool"
_WINDOW_ALLOCATOR = "mem_cache.allocator.swa:SWATokenToKVPoolAllocator"
_TOKEN_ALLOCATOR = "mem_cache.allocator.token:TokenToKVPoolAllocator"
_PAGED_ALLOCATOR = "mem_cache.allocator.paged:PagedTokenToKVPoolAllocator"
_TREE = "mem_cache.unified_radix_cache:UnifiedRadixCache"
_TRITON = "layers.attention.triton_backend:TritonAttnBackend"
_FLASHINFER = "layers.attention.flashinfer_backend"
_V4 = "mem_cache.deepseek_v4_memory_pool"
_LINEAR = "layers.attention.hybrid_linear_attn_backend:HybridLinearAttnBackend"
_MEDIA = "managers.scheduler:MultimodalInputs"
_UPDATER = "model_executor.model_runner_components.weight_updater:WeightUpdater"
_RECEIVER = "managers.scheduler_components.request_receiver:SchedulerRequestReceiver"

_ESSENTIAL = [
    *_in("runtime_context", "get_device get_exec get_memory get_parallel get_spec max_speculative_num_draft_tokens"),
    *_setting("Parallel", "nnodes tp_size pp_size dp_size tp_rank pp_rank dp_rank tp_group"),
    *_setting("Parallel", "attn_dp_enabled attn_dp_rank attn_tp_size attn_tp_rank"),
    *_setting("Memory", "enable_hierarchical_cache"),
    *_in("runtime_context", "get_disagg"),
    *_setting("Disagg", "disaggregation_mode"),
    *_setting("Spec", "speculative_algorithm"),
    *_setting("Device", "sleep_on_idle"),
    *_setting("ExecFeatures", "enable_memory_saver"),
    *_in("server_args:PortArgs", "instance_id"),
    *_in("distributed.parallel_state:GroupCoordinator", "world_size cpu_group"),
    *_in("managers.scheduler", "resolve_forward_inputs FINISH_ABORT require_mlp_sync"),
    *_in(_SCHEDULER, "__init__(server_args,port_args) process_batch_result(batch,result) on_idle tp_worker tree_cache"),
    *_in(_SCHEDULER, "release_host_resources device_module forward_stream schedule_stream idle_sleeper"),
    *_in(_SCHEDULER, "inflight_steps|result_queue init_streams|enable_overlap process_input_requests"),
    *_in("managers.io_struct", "PauseGenerationReqInput ShutdownReq"),
    *_in("managers.tp_worker:TpModelWorker", "model_runner"),
    *_in("managers.utils:GenerationBatchResult", "copy_done"),
    *_in(_RUNNER, "forward model model_config req_to_token_pool token_to_kv_pool token_to_kv_pool_allocator"),
    *_in("model_executor.model_runner:ModelRunnerOutput", "can_run_graph"),
    *_in(_MODEL, "is_multimodal model_is_mrope"),
    *_in(_ROWS, "req_to_token"),
    *_in("mem_cache.memory_pool", "HybridReqToTokenPool"),
    *_in("mem_cache.memory_pool:MHATokenToKVPool", "k_buffer v_buffer dtype layer_num start_layer kv_cache_layout"),
    *_in("mem_cache.memory_pool:MHATokenToKVPool", "is_quantized_kv_cache quant_method k_scale_buffer v_scale_buffer"),
    *_in("mem_cache.memory_pool:MHATokenToKVPool", "native_k_scale_buffer native_v_scale_buffer size page_size"),
    *_in("mem_cache.memory_pool:MLATokenToKVPool", "kv_buffer"),
    *_in("mem_cache.memory_pool:HybridLinearKVPool", "full_kv_pool full_attention_layer_id_mapping"),
    *_in(_WINDOW_POOL, "full_kv_pool swa_kv_pool layers_mapping"),
    *_in(_WINDOW_ALLOCATOR, "full_attn_allocator swa_attn_allocator"),
    *_in(_TOKEN_ALLOCATOR, "size page_size clear"),
    *_in(_PAGED_ALLOCATOR, "size page_size clear"),
    *_in(_TREE, "claim_kv_row(req)"),
    *_in("layers.radix_attention:RadixAttention", "k_scale v_scale"),
    *_request("rid origin_input_ids output_ids output_ids_through_stop extra_key _user_cache_salt|cache_salt lora_id"),
    *_request("input_embeds positional_embed_overrides session kv finished finished_reason beam_group"),
    *_request("retraction_count materialized_host_hit_len"),
    *_request_kv("holds_kv req_pool_idx kv_committed_len"),
    *_in("session.session_controller:Session", "streaming"),
    *_in(_BATCH, "reqs decoding_reqs prefix_lens extend_lens forward_mode req_pool_indices_cpu beam_tail"),
    *_in("beam_search.batch_tail", "BeamTail.entries BeamTailEntry.leader_idx BeamTailEntry.start BeamTailEntry.end"),
    *_in(_FORWARD, "forward_mode batch_size rids input_ids positions out_cache_loc req_pool_indices seq_lens"),
    *_in(_FORWARD, "extend_prefix_lens extend_seq_lens"),
    *_in("model_executor.forward_batch_info:ForwardMode", "is_idle is_decode is_target_verify"),
]

_FEATURES = [
    *_setting("Parallel", "dcp_size attn_cp_size"),
    *_setting("ExecMoe", "elastic_ep_backend"),
    *_setting("ExecFeatures", "enable_encoder_swa_bounded_replay enable_decoder_swa_bounded_replay"),
    *_setting("Memory", "enable_unified_memory enable_hisparse enable_lmcache"),
    *_setting("Memory", "enable_unified_cache_external_linker"),
    *_in("mem_cache.memory_pool:KVCache", "post_capture_active"),
    *_in(_MODEL, "is_encoder_decoder"),
    *_in(_SCHEDULER, "dllm_config uocr_runtime|result_queue"),  # the releases with a result_queue have no Unlimited-OCR
]

_FREES = [
    *_in(_TOKEN_ALLOCATOR, "alloc alloc_extend alloc_decode free free_group"),
    *_in(_PAGED_ALLOCATOR, "alloc alloc_extend alloc_decode _release_page_ids"),
]

_PACKED_POOLS = [
    *_in("mem_cache.memory_pool", "MHATokenToKVPoolMXFP8 MLATokenToKVPoolFP4.kv_scale_buffer"),
    *_in("mem_cache.memory_pool:DSATokenToKVPool", "index_k_with_scale_buffer index_key_cache index_kpool"),
    *_in("mem_cache.memory_pool:DSATokenToKVPool", "dsa_kv_cache_store_fp8"),
    *_in("mem_cache.index_key_cache", "IndexKeyCache"),
    *_in("mem_cache.memory_pool:MiniMaxSparseKVPool", "main_pool index_kv_pool index_kv_layer_id_mapping"),
    *_in("mem_cache.memory_pool:MiniMaxSparseKVPool", "index_k_pool index_k_layer_id_mapping"),
    *_in(f"{_V4}:DeepSeekV4TokenToKVPool", "kv_pools index_pools swa_kv_pool swa_req_ring_size"),
    *_in(f"{_V4}:DeepSeekV4TokenToKVPool", "full_to_swa_index_mapping"),
    *_in(_V4, "DeepSeekV4SingleKVPool.kv_buffer DeepSeekV4IndexerPool.contiguous_page_row_buffers"),
]

_WINDOWS = [*_in(_RUNNER, "sliding_window_size"), *_in(_WINDOW_POOL, "full_to_swa_index_mapping")]

_STATES = [
    *_setting("ExecMamba", "enable_linear_replayssm enable_linear_replayssm_spec"),
    *_in(_HYBRID_ROWS, "mamba_pool mamba_ckpt_pool req_index_to_mamba_index_mapping"),
    *_in("mem_cache.memory_pool:MambaPool", "mamba_cache mamba_layer_ids copy_from _slot_siblings"),
    *_in(_TOKEN_ALLOCATOR, f"state|{_SCHEDULER}.result_queue"),
    *_in("mem_cache.kv.state_storage:StateStorage", f"own_state|{_SCHEDULER}.result_queue"),
    *_in(_RUNNER, "_maybe_execute_deferred_mamba_cow_and_clear"),
    *_in(_BATCH, "mamba_track_mask_cpu"),
    *_in(_FORWARD, "mamba_track_mask mamba_track_indices mamba_prefill_track_mask_cpu mamba_track_aligned_lens"),
]

_MOVED_STATES = [
    *_in(_LINEAR, "linear_attn_backend update_mamba_state_after_mtp_verify(last_correct_step_indices)"),
    *_in(_LINEAR, "update_mamba_state_after_mtp_verify(mamba_track_indices,mamba_steps_to_track)"),
    *_in("layers.attention.hybrid_linear_attn_backend:MambaAttnBackendBase", "accept_count|accept_lens_pool"),
    *_in("environ", "envs"),
    *_in("kernel_plugins.nvidia.binding", f"built_megakernel|{_SCHEDULER}.result_queue"),
    *_in(_TREE, f"_mamba_host_only_checkpoint|{_SCHEDULER}.result_queue"),
    *_in("mem_cache.pool_host.group:HostPoolGroup", "get_pool"),
]

_BACKENDS = [
    *_in(_RUNNER, "attn_backend"),
    *_in("layers.attention.hybrid_attn_backend:HybridAttnBackend", "decode_backend prefill_backend"),
    *_in(_LINEAR, "full_attn_backend"),
]

_LISTS = [
    *_BACKENDS,
    *_in(_TRITON, "kv_indptr cuda_graph_kv_indices forward_metadata window_kv_indptr cuda_graph_window_kv_indices"),
    *_in(_TRITON, "window_lengths|sliding_window_size window_write_sub_pools|sliding_window_size"),
    *_in("layers.attention.triton_backend:ForwardMetadata", "kv_indices kv_indptr windows|window_kv_indices"),
    *_in(f"{_FLASHINFER}:FlashInferAttnBackend", "decode_wrappers kv_indptr cuda_graph_kv_indices"),
    *_in(
        _FLASHINFER, "FlashInferAttnBackend.indices_updater_decode FlashInferIndicesUpdaterDecode.sliding_window_size"
    ),
]

_MROPE = [
    *_setting("ExecDeterministic", "rl_on_policy_target"),
    *_request("multimodal_inputs seqlen"),
    *_in(_MEDIA, "mrope_positions mrope_position_delta"),
    *_in(_FORWARD, "mrope_positions"),
]

_DRAFTS = [
    *_request("grammar seqlen"),
    *_in("constrained.base_grammar_backend:BaseGrammarObject", "is_terminated"),
    *_in(_FORWARD, "spec_info"),
    *_in("speculative.eagle_info:EagleVerifyInput", "draft_token_num tree_topk retrieve_next_token"),
    *_in("speculative.eagle_info:EagleVerifyInput", "retrieve_next_sibling"),
    *_in("speculative.ngram_info:NgramVerifyInput", "draft_token_num tree_topk retrieve_next_token"),
    *_in("mem_cache.memory_pool:MHATokenToKVPool", "move_kv_cache(tgt_loc,src_loc)"),
]

_HOST_TIER = [
    *_FREES,
    *_in(_TREE, "cache_controller attach_storage_backend"),
    *_in("managers.cache_controller:HiCacheController", "write(device_indices) start_loading load_queue"),
    *_in("managers.cache_controller:HiCacheController", "mem_pool_host l2_transfer_engine"),
    *_in("mem_cache.l2_transfer:L2TransferEngine", "host_to_device_stream"),
    *_in("mem_cache.pool_host.base:HostKVCache", "logical_size"),
    *_in("managers.cache_controller:CacheOperation", "device_indices host_indices pool_transfers"),
    *_in("mem_cache.hybrid_cache.hybrid_cache_controller:HybridCacheController", "write(extra_pools)"),
    *_in("mem_cache.hicache_storage:PoolTransfer", "name device_indices host_indices"),
    *_setting("Memory", "hicache_storage_backend"),
    *_in(_RUNNER, "shared_read_done_event"),
]

_DRAFT_KV = [
    *_FREES,
    *_in(_SCHEDULER, "model_worker"),
    *_in("speculative.base_spec_worker:BaseSpecWorker", "_draft_model_runners"),
    *_in("speculative.eagle_worker_v2:EAGLEWorkerV2", "forward_batch_generation"),
    *_in("managers.utils:GenerationBatchResult", "accept_lens"),
]

_ARRIVALS = [
    *_FREES,
    *_setting("Parallel", "attn_tp_group"),
    *_in(_RUNNER, "lora_manager use_mla_backend"),
    *_in(_MODEL, "hidden_size get_total_num_kv_heads"),
    *_in("lora.lora_manager:LoRAManager", "lora_refs"),
    *_in("lora.lora_registry:LoRARef", "lora_name"),
    *_request("multimodal_inputs"),
    *_request_kv("cache_protected_len mamba_pool_idx mamba_ping_pong_track_buffer"),
]

_STORAGE = [
    *_ARRIVALS,
    *_setting("Memory", "hicache_host_memory_mode"),
    *_in(_SCHEDULER, "_prefetch_kvcache(req) collect_inflight_reqs waiting_queue chunked_req"),
    *_in(_TREE, "checkpoint(req) _handle_prefetch_result(operation) ongoing_prefetch tree_core insert"),
    *_in("mem_cache.base_prefix_cache:InsertResult", "prefix_len mamba_exist"),
    *_in("mem_cache.unified_radix_cache:_OngoingPrefetch", "operation host_indices"),
    *_in("mem_cache.hybrid_cache.hybrid_cache_controller:PrefetchOperation", "handle completed_tokens storage_start"),
    *_in("mem_cache.unified_cache.unified_tree_core:UnifiedTreeCore", "get_component_device_value"),
    *_in("mem_cache.unified_cache.component_type:ComponentType", "MAMBA"),
    *_request("cache_request_handle last_node"),
]

_HAND_OVERS = [
    *_ARRIVALS,
    *_setting("Disagg", "enable_pd_role_switch disaggregation_decode_enable_offload_kvcache"),
    *_setting("Disagg", "disaggregation_decode_retraction_backup"),
    *_in(_SCHEDULER, "disagg_metadata_buffers disagg_decode_prealloc_queue disagg_decode_transfer_queue"),
    *_in(_SCHEDULER, "_verify_kv_checksums(batch) output_streamer request_retirer|result_queue"),
    *_in("disaggregation.utils", "_is_fake_transfer prepare_abort(status_code)"),
    *_in("disaggregation.utils:MetadataBuffers", "set_buf(req) bootstrap_room"),
    *_in("disaggregation.decode", "DecodePreallocQueue._pre_alloc(req) DecodeTransferQueue._commit_transfer_to_req"),
    *_in("disaggregation.decode:DecodePreallocQueue", "_match_prefix_and_lock(req)"),
    *_in("disaggregation.decode:DecodeRequest", "req metadata_buffer_index"),
    *_in("managers.scheduler_components.output_streamer:SchedulerOutputStreamer", "stream_output"),
    *_in("managers.scheduler_components.request_retirer:RequestRetirer", f"release|{_SCHEDULER}.result_queue"),
    *_in("mem_cache.common", "release_kv_cache(checkpoint)"),
    *_in(_BATCH, "filter_batch(keep_indices)"),
    *_request("bootstrap_room metadata_buffer_index disagg_decode_prefix_len finished_len return_logprob"),
    *_request("build_rebootstrap_payload"),
]

_WEIGHTS = [
    *_in(_UPDATER, "update_weights_from_disk update_weights_from_ipc update_weights_from_tensor"),
    *_in(_UPDATER, "load_weights_from_distributed begin_weight_update end_weight_update(run_post_load)"),
    *_in(_RUNNER, "weight_updater unload_lora_adapter check_weights"),
    *_in(_SCHEDULER, "weight_updater memory_saver_adapter"),
    *_in("utils.torch_memory_saver_adapter:TorchMemorySaverAdapter", "pause resume"),
]

_RECOMPUTE = [
    # Without these two, a rerun would overwrite slots that count as live, or run with other weights.
    *_FREES,
    *_WEIGHTS,
    *_BACKENDS,
    *_in("runtime_context", "get_lora"),
    *_setting("Lora", "enable_lora_overlap_loading"),
    *_in(_SCHEDULER, "maybe_sleep_on_idle is_generation future_map request_receiver"),
    *_in(_SCHEDULER, "chunked_prefill_size max_prefill_tokens truncation_align_size max_running_requests"),
    *_in(_SCHEDULER, "ngram_embedding_manager feed_watchdog|result_queue"),
    *_in("model_executor.model_runner_components.ngram_embedding_manager:NgramEmbeddingManager", "prepare_for_forward"),
    *_in("managers.overlap_utils", "resolve_forward_inputs"),
    *_in("managers.tp_worker:TpModelWorker", "set_hicache_consumer"),
    *_in("managers.utils:GenerationBatchResult", f"delay_sample_func|{_SCHEDULER}.inflight_steps"),
    *_in(_RECEIVER, "recv_from_tokenizer"),
    *_in(_RUNNER, "lora_manager shared_read_done_event sliding_window_size"),
    *_in(_MODEL, "context_len dtype quantization"),
    *_in(_ROWS, "available_size"),
    *_in(_HYBRID_ROWS, "mamba_allocator mamba_initial_tracking_slots enable_mamba_extra_buffer"),
    *_in(_TOKEN_ALLOCATOR, "available_size check_decode_capacity(num_tokens,tree_cache)"),
    *_in(_WINDOW_ALLOCATOR, "full_available_size swa_available_size"),
    *_in(_TREE, "full_evictable_size mamba_evictable_size window_evictable_size|swa_evictable_size"),
    *_in(_TREE, "window_lengths|swa_evictable_size mem_cache.allocation:retire_window|evict_sliding_windows"),
    *_in("mem_cache.allocation", "ensure_mamba_capacity(req_to_token_pool,reqs,tree_cache)"),
    *_in("mem_cache.common", "release_kv_cache(checkpoint)"),
    *_in("lora.lora_manager:LoRAManager", "validate_lora_batch"),
    *_in("layers.moe.topk", "TopK"),
    *_in("layers.rotary_embedding.rope_variant:Phi3LongRoPEScaledRotaryEmbedding", "original_max_position_embeddings"),
    *_in("eplb.expert_distribution", "get_global_expert_distribution_recorder"),
    *_in("eplb.expert_distribution:ExpertDistributionRecorder", "disable_this_region"),
    *_in("sampling.sampling_params:SamplingParams", "normalize"),
    *_in("speculative.spec_info:SpeculativeAlgorithm", "NONE"),
    *_in(_BATCH, "init_new(spec_algorithm) prepare_for_extend hicache_consumer_index"),
    *_in(_FORWARD, "init_new(return_hidden_states_before_norm)"),
    *_request("init_next_round_input prefix_len extend_end extend_len logprob_start_len skip_radix_cache_insert"),
    *_request("multimodal_inputs seqlen spec_verify_ct token_type_ids multi_item_delimiter_indices"),
    *_request(f"bidir_prefix_len|{_SCHEDULER}.result_queue"),
    *_request_kv("mamba_pool_idx mamba_ping_pong_track_buffer"),
    *_in(_MEDIA, "mm_items mrope_positions mrope_position_delta"),
    *_moved_in_1_0("req_types", "MultimodalDataItem", "feature precomputed_embeddings"),
]

_ABORT = [
    *_in(_SCHEDULER, "request_receiver collect_inflight_reqs waiting_queue chunked_req"),
    *_in(_RECEIVER, "recv_requests(local_reqs)"),
    *_in("managers.io_struct:AbortReq", "abort_message"),
    *_in("mem_cache.base_prefix_cache:EvictParams", "num_tokens"),
    *_in(_TREE, "evict full_evictable_size release_session"),
    *_in("session.session_controller:Session", "session_id"),
    *_request("init_next_round_input to_finish finished_len skip_radix_cache_insert"),
]

_MEMORY = [
    *_in("runtime_context", "get_schedule"),
    *_setting("Schedule", "page_size max_running_requests"),
    *_setting("Memory", "hicache_size hicache_ratio"),
    *_in("mem_cache.kv_cache_configurator:KVCacheConfigurator", "_profile_available_bytes sliding_window_size"),
    *_in("model_executor.pool_configurator", "create_memory_pool_configurator"),
    *_in("model_executor.pool_configurator:MemoryPoolConfigurator", "calculate_pool_sizes"),
    *_in("model_executor.pool_configurator:MemoryPoolConfig", "max_total_num_tokens full_max_total_num_tokens"),
    *_in("model_executor.pool_configurator:MemoryPoolConfig", "swa_max_total_num_tokens"),
]

_STARTS_WORKERS = _in("entrypoints.engine", "_set_envs_and_config")

RELEASE = Release(
    "sglang",
    "0.5.23 and 1.0.1",
    "docs/vllm-sglang.md has the recipe for an install without a GPU",
    needs={
        ESSENTIAL: _ESSENTIAL,
        FEATURES: _FEATURES,
        FREES: _FREES,
        WINDOWS: _WINDOWS,
        STATES: _STATES,
        MOVED_STATES: _MOVED_STATES,
        LISTS: _LISTS,
        MROPE: _MROPE,
        PACKED_POOLS: _PACKED_POOLS,
        DRAFTS: _DRAFTS,
        HOST_TIER: _HOST_TIER,
        DRAFT_KV: _DRAFT_KV,
        STORAGE: _STORAGE,
        HAND_OVERS: _HAND_OVERS,
        WEIGHTS: _WEIGHTS,
        RECOMPUTE: _RECOMPUTE,
        ABORT: _ABORT,
        MEMORY: _MEMORY,
        TRAFFIC: [
            *_request("sampling_params multimodal_inputs"),
            *_in("sampling.sampling_params:SamplingParams", "max_new_tokens"),
            *_in(_TREE, "update_eviction_metrics(num_evicted)"),
        ],
        METRICS: [
            *_STARTS_WORKERS,
            *_in(
                "observability.prometheus_exposition:PrometheusExpositionProcess",
                "render(accept,accept_encoding,params)|utils.common:add_prometheus_middleware",
            ),
        ],
        RAY: [
            *_STARTS_WORKERS,
            *_in("ray.engine", "SchedulerActor RayEngine.shutdown"),
            *_in("plugins", "load_plugins"),
        ],
        HOSTS: _in(_SCHEDULER, "init_tp_model_worker"),
        SHUTDOWN: [
            *_in("entrypoints.engine:Engine", "shutdown"),
            *_in("managers.tokenizer_manager", "kill_process_tree"),
        ],
    },
)
