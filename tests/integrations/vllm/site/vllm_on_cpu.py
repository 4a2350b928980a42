"""A platform with no GPU, on which vLLM still runs its GPU model runner and its Triton kernels, interpreted."""

from types import SimpleNamespace

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum


class Interpreted(CpuPlatform):
    ray_device_key = "NPU"  # Ray hands out GPUs only if CUDA_VISIBLE_DEVICES names some

    @classmethod
    def import_kernels(cls):
        """PyPI's wheel has no CPU extension."""
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.ops._C.gelu_quick = None  # looked up, and never called

    @classmethod
    def register_triton_kernel_overrides(cls):
        """Keep the kernels that a GPU runs."""

    @classmethod
    def check_and_update_config(cls, config):
        """The parent's would turn async scheduling off."""
        config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"

    @classmethod
    def get_attn_backend_cls(cls, selected, attn_selector_config, **kwargs):
        from vllm.v1.attention.backends import triton_attn

        triton_attn.unified_attention, triton_attn.triton_reshape_and_cache_flash = attend, store
        backends = AttentionBackendEnum
        return (backends.TRITON_MLA if attn_selector_config.use_mla else backends.TRITON_ATTN).get_path()


def use_the_gpus_convolution():
    """Unlike the CPU's layer, it leaves checkpoints inside a prefill. Its arithmetic is vLLM's own in torch."""
    from vllm.model_executor.layers.mamba import short_conv
    from vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d import causal_conv1d_update_torch

    def update(inputs, states, weights, bias, activation, conv_state_indices, **drafts):
        if drafts:
            return update_with_drafts(inputs, states, weights, bias, conv_state_indices[:, 0], **drafts)
        own = states[slots := conv_state_indices.flatten()].contiguous()
        outputs = causal_conv1d_update_torch(inputs[..., None], own, weights, bias, activation=activation)
        states[slots] = own
        return outputs[..., 0]

    short_conv.current_platform, short_conv.causal_conv1d_update = SimpleNamespace(is_cpu=lambda: False), update


def update_with_drafts(inputs, states, weights, bias, slots, num_accepted_tokens, query_start_loc, max_query_len):
    """A state keeps the inputs of the last step's drafts too, and how many were accepted says which of them count."""
    width, starts, outputs = weights.shape[1], query_start_loc.tolist(), torch.zeros_like(inputs)
    for slot, accepted, start, end in zip(slots, num_accepted_tokens.tolist(), starts, starts[1:], strict=False):
        if start < end:
            seen = torch.cat([states[slot].narrow(1, accepted - 1, width - 1), inputs[start:end].T], 1)
            outputs[start:end] = (seen.unfold(1, width, 1) * weights[:, None]).sum(2).T + (0 if bias is None else bias)
            states[slot, :, : seen.shape[1] - 1] = seen[:, 1:]
    return outputs


def store(keys, values, key_cache, value_cache, slots, *others):
    """vLLM's KV write. Interpreted, it takes a program for each token."""
    real, page_size = (slots >= 0).nonzero()[:, 0], key_cache.shape[1]
    for new, cache in ((keys, key_cache), (values, value_cache)):
        cache[slots[real] // page_size, slots[real] % page_size] = new[real]


def attend(*, q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, window_size, **others):
    """vLLM's attention kernel, from the same tables. Interpreted, it takes a second for each layer."""
    starts, page_size = cu_seqlens_q.tolist(), k.shape[1]
    for pages, length, start, end in zip(block_table, seqused_k.tolist(), starts, starts[1:], strict=False):
        read = torch.arange(length)
        keys, values = (cache[pages[read // page_size].long(), read % page_size].to(out.dtype) for cache in (k, v))
        behind = read[length - (end - start) :, None] - read
        seen = (behind >= 0) & (behind <= (window_size[0] if window_size[0] >= 0 else length))
        keys, values = (each.masked_fill(~seen.any(0)[:, None, None], 0) for each in (keys, values))
        heads = (each.transpose(0, 1) for each in (q[start:end].to(out.dtype), keys, values))
        out[start:end] = scaled_dot_product_attention(*heads, seen, scale=softmax_scale, enable_gqa=True).transpose(
            0, 1
        )
