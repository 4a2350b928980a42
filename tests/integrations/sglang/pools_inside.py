"""Runs in an engine's process, where SGLang's settings exist, on pools that no model can use without a GPU."""

from types import SimpleNamespace

import torch

from kvcanary import Batch, Canary, CanaryLaunchCapacities

PAGE, SLOTS, LAYERS = 256, 1024, 2
_USUAL = {"size": SLOTS, "page_size": PAGE, "device": "cpu", "enable_memory_saver": False}
_HEADS = {"head_num": 1, "head_dim": 64}
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "layer_num": LAYERS}


def _deepseek_v4():
    from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool

    sizes = {"swa_size": SLOTS, "c4_size": SLOTS // 4, "c128_size": SLOTS // 128, "full_size": SLOTS}
    states = {f"c{ratio}_state_pool_size": 64 for ratio in (4, 128)}
    states |= {f"c{ratio}_state_dtype": torch.float32 for ratio in (4, 128)}
    shape = {"qk_nope_head_dim": 448, "qk_rope_head_dim": 64, "indexer_head_dim": 128, "dtype": torch.float8_e4m3fn}
    layers = {"layer_num": 3, "compression_ratios": [0, 4, 128]}
    usual = {"page_size": PAGE, "swa_page_size": PAGE, "device": "cpu", "enable_memory_saver": False}
    return DeepSeekV4TokenToKVPool(max_num_reqs=2, **sizes, **states, **shape, **layers, **usual)


def _build(kind):
    from sglang.srt.layers.quantization.fp4_kv_cache_quant_method import NVFP4KVCacheMethod
    from sglang.srt.mem_cache import memory_pool as pools

    if kind == "nvfp4":
        method = NVFP4KVCacheMethod(LAYERS, "cpu", PAGE, native_scale_layout=True)
        return pools.MHATokenToKVPool(
            dtype=torch.float4_e2m1fn_x2, layer_num=LAYERS, quant_method=method, **_HEADS, **_USUAL
        )
    if kind == "mxfp8":
        return pools.MHATokenToKVPoolMXFP8(dtype=torch.float8_e4m3fn, layer_num=LAYERS, **_HEADS, **_USUAL)
    if kind == "fp4 latent":
        return pools.MLATokenToKVPoolFP4(dtype=torch.float4_e2m1fn_x2, **_LATENT, **_USUAL)
    if kind == "fp8 dsa":
        options = {"index_head_dim": 128, "kv_cache_dim": 656, "skip_topk_layers": [False, True]}
        return pools.DSATokenToKVPool(dtype=torch.float8_e4m3fn, **options, **_LATENT, **_USUAL | {"page_size": 64})
    if kind == "minimax":
        layers = {"dense_layer_ids": [0], "sparse_layer_ids": [1, 2], "disable_value_sparse_layer_ids": [2]}
        layers |= {"start_layer": 0, "end_layer": 3}
        return pools.MiniMaxSparseKVPool(dtype=torch.bfloat16, idx_head_dim=32, **layers, **_HEADS, **_USUAL)
    return _deepseek_v4()


def _allocator_for(cache):
    from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
    from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator

    usual = {"page_size": cache.page_size, "dtype": cache.dtype, "device": "cpu", "kvcache": cache, "need_sort": False}
    if hasattr(cache, "swa_kv_pool"):
        return SWATokenToKVPoolAllocator(SLOTS, SLOTS, **usual)
    return PagedTokenToKVPoolAllocator(SLOTS, **usual)


def _finds_damage(pool, tensor):
    """A request fills the last page. Whether a change to that page's first byte in `tensor` is then found."""
    slots = torch.arange(pool.num_slots - pool.page_size, pool.num_slots)
    capacities = CanaryLaunchCapacities(
        per_forward_verify_capacity=SLOTS, per_forward_write_req_capacity=1, per_forward_write_entry_capacity=SLOTS
    )
    layers = {"kv": pool.views, "opaque_kv": pool.opaque_pages, "opaque_page_size": pool.page_size}
    canary = Canary(num_slots=pool.num_slots, capacities=capacities, mode="log", backend="reference", **layers)
    zero = torch.zeros(1, dtype=torch.int64)
    lengths = {"req_pool_indices": zero, "prefix_lens": zero, "extend_seq_lens": zero + len(slots)}
    with canary.step(Batch(req_to_token=slots[None], input_ids=slots, out_cache_loc=slots, **lengths)):
        pass
    canary.sweep(slots)
    assert not canary.report().violations
    row = int(slots[0]) if len(tensor) >= SLOTS else int(slots[0]) // pool.page_size
    tensor[row].view(-1).view(torch.uint8)[0] ^= 1
    canary.sweep(slots)
    return bool(canary.report().violations)


def _tensors_in(holder, seen):
    """Every list of tensors in a pool and in the pools within it, whatever kvcanary knows of them."""
    for name, value in vars(holder).items():
        for each in value.values() if isinstance(value, dict) else [value]:
            is_an_alias = name == "_kv_fused"  # of K and V together
            if isinstance(each, list) and each and isinstance(each[0], torch.Tensor) and not is_an_alias:
                yield from ((name, tensor) for tensor in each if len(tensor))
            elif type(each).__name__.endswith(("Pool", "KeyCache")) and id(each) not in seen:
                seen.add(id(each))
                yield from _tensors_in(each, seen)


def damage_each_tensor(engine, kind):
    """The names of the tensors in which damage is found, and of those in which it is not."""
    from kvcanary.integrations.sglang import release

    cache = _build(kind)
    runner = SimpleNamespace(token_to_kv_pool=cache, token_to_kv_pool_allocator=_allocator_for(cache))
    parts = release._attention_parts(runner)
    assert [release.pool_obstacles(part.cache, part.allocator) for part in parts.values()] == [[]] * len(parts)
    pools = [release.AttentionPool(reach, *part) for reach, part in parts.items()]
    found, missed = [], []
    for name, tensor in _tensors_in(cache, {id(cache)}):
        (found if any(_finds_damage(pool, tensor) for pool in pools) else missed).append(name)
    return found, missed
