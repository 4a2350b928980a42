"""vLLM's kernels for a paged cache. In this folder:

kvcanary fuzz --attention vllm_kernels:attention     # or sparse_mla
kvcanary fuzz --kv-write vllm_kernels:store_kv       # or, on a GPU, store_kv_in_cuda
kvcanary fuzz --kv-copy vllm_kernels:copy_pages      # or, on a GPU, copy_pages_in_cuda
"""

import torch
import vllm_on_any_device  # noqa: F401

# isort: split
from vllm import _custom_ops as ops
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash
from vllm.v1.attention.ops.triton_unified_attention import unified_attention
from vllm.v1.attention.ops.xpu_mla_sparse import triton_bf16_mla_sparse_interface
from vllm.v1.kv_cache_interface import KVQuantMode
from vllm.v1.kv_offload.cpu.platforms import cuda as offload

from kvcanary.strategies import supports

DTYPES = [torch.float16, torch.bfloat16, (torch.bfloat16, torch.float8_e4m3fn)]
SPLITS = 16
# Its writes take K's strides for V's cache, and the heads of a new token to be contiguous.
WRITE_STRIDES = ["interleaved", "packed", "hnd", "padded", "fused", "fused v"]


@supports(dtypes=DTYPES, page_sizes=[16, 64, 48])
def attention(
    q,
    k_cache,
    v_cache,
    table,
    starts,
    seq_lens,
    window,
    softmax_scale,
    k_scale,
    v_scale,
    causal,
    sinks=None,
    alibi_slopes=None,
    soft_cap=0,
):
    if alibi_slopes is not None and not causal:
        raise NotImplementedError("its ALiBi is for causal attention")
    out = q.new_empty(q.shape)
    descales = [torch.tensor([each], device=q.device) for each in (1.0, k_scale, v_scale)]
    # Given this scratch space, it splits the keys of a short query between programs.
    widths = ([1 << (q.shape[2] - 1).bit_length()], [], [])
    sums, maxima, totals = (torch.empty(64, q.shape[1], SPLITS, *width, device=q.device) for width in widths)
    unified_attention(
        *(q, k_cache, v_cache, out, starts, int(starts.diff().max()), seq_lens, int(seq_lens.max())),
        *(softmax_scale, causal, (window - 1, 0) if window else (-1, -1), table, soft_cap, *descales),
        *(64, SPLITS, sums, maxima, totals, alibi_slopes),
        sinks=sinks,
        kv_quant_mode=KVQuantMode.FP8_PER_TENSOR if k_cache.itemsize == 1 else KVQuantMode.NONE,
    )
    return out


@supports(dtypes=[torch.bfloat16], shapes=[(16, 1, 576, 512)], strides=["fused"], max_extend_len=4, top_k=[64])
def sparse_mla(q, k_cache, v_cache, table, starts, seq_lens, window, softmax_scale, top_k_slots):
    """In 0.36.0 this fails the probe "far"."""
    tokens = int(starts[-1])
    return triton_bf16_mla_sparse_interface(
        q[:tokens], k_cache.flatten(0, 1), top_k_slots[:tokens, None], softmax_scale
    )[0]


def store_with(write, k, v, k_cache, v_cache, slot_mapping, *scales):
    scales = [torch.tensor([each], device=k.device) for each in scales]
    write(k, v, k_cache, v_cache, slot_mapping, "fp8" if k_cache.itemsize == 1 else "auto", *scales)


# It stores fp8 on a GPU only.
@supports(dtypes=DTYPES if torch.cuda.is_available() else DTYPES[:2], strides=WRITE_STRIDES)
def store_kv(*arguments, k_scale, v_scale):
    store_with(triton_reshape_and_cache_flash, *arguments, k_scale, v_scale)


@supports(dtypes=DTYPES, strides=WRITE_STRIDES)
def store_kv_in_cuda(*arguments, k_scale, v_scale):
    store_with(ops.reshape_and_cache_flash, *arguments, k_scale, v_scale)


def addresses(source, destination, source_pages, destination_pages):
    """Offloading copies runs of bytes: from, to, and how many."""
    starts = [
        cache.data_ptr() + pages * cache.stride(0) * cache.itemsize
        for cache, pages in ((source, source_pages), (destination, destination_pages))
    ]
    return *starts, torch.full_like(starts[0], source[0].nbytes)


# A page must be one run of bytes, and for this kernel a whole number of 8-byte words.
@supports(strides=["interleaved", "hnd", "padded"], shapes=[(2, 64), (1, 136), (3, 80), (8, 128)])
def copy_pages(source, destination, source_pages, destination_pages):
    runs, programs = addresses(source, destination, source_pages, destination_pages), offload.NUM_SMS
    offload._swap_blocks_kernel[programs,](*runs, len(source_pages), BYTES_PER_CHUNK=8192)


@supports(strides=["interleaved", "hnd", "padded"])
def copy_pages_in_cuda(*arguments):
    runs = [each.cpu() for each in addresses(*arguments)]  # which also waits for the caches to be filled
    with torch.cuda.stream(torch.cuda.Stream()):  # a batch of copies cannot go on the default stream
        ops.swap_blocks_batch(*runs)
    torch.cuda.synchronize()
