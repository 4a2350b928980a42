"""Gives ordinary models SGLang's pools whose tokens are not rows. SGLang's own kernels write them."""

from importlib import import_module

import torch


def shuffle_pages():
    """AMD's layout. Only kernels that the tests do not have can read it."""
    pool = import_module("sglang.srt.mem_cache.memory_pool").MHATokenToKVPool
    create = pool._create_buffers

    def create_shuffled(self):
        if self.page_size == 16:  # and not in the pools that tests build by themselves
            self.kv_cache_layout, self._kv_vector_x = "vectorized_5d", 16 // self.store_dtype.itemsize
        create(self)

    pool._create_buffers = create_shuffled
    pool.get_key_buffer = lambda self, layer: self.k_buffer[layer].permute(0, 3, 1, 2, 4).flatten(3).flatten(0, 1)
    pool.get_value_buffer = lambda self, layer: self.v_buffer[layer].permute(0, 2, 4, 1, 3).flatten(0, 2)


def add_an_indexer():
    """DeepSeek-V3.2's pool. Each token's index key is made from its latent, and attention still reads every token."""
    pools = import_module("sglang.srt.mem_cache.memory_pool")
    configurator = import_module("sglang.srt.mem_cache.kv_cache_configurator").KVCacheConfigurator
    store = pools.DSATokenToKVPool.set_kv_buffer

    def build(self, *, max_total_num_tokens, **options):
        config = self.model_config
        shape = {"kv_lora_rank": config.kv_lora_rank, "qk_rope_head_dim": config.qk_rope_head_dim}
        return pools.DSATokenToKVPool(
            max_total_num_tokens,
            page_size=64,
            dtype=self.kv_cache_dtype,
            layer_num=2,
            device=self.device,
            index_head_dim=128,
            enable_memory_saver=False,
            kv_cache_dim=sum(shape.values()),
            **shape,
        )

    def store_with_keys(pool, layer, where, latents, *args):
        store(pool, layer, where, latents, *args)
        slots, keys = pools.unwrap_write_loc(where)[0], latents.flatten(1)[:, :128].to(torch.float8_e4m3fn)
        pool.set_index_k_scale_buffer(layer.layer_id, slots.contiguous(), keys, torch.ones(len(keys), 1))

    configurator._build_mla_kv_pool, pools.DSATokenToKVPool.set_kv_buffer = build, store_with_keys
