"""vLLM's Triton kernels. In this folder:

kvcanary fuzz --attention vllm_kernels:attention
kvcanary fuzz --kv-write vllm_kernels:store_kv
"""

import os

import torch

from kvcanary.strategies import supports

if not torch.cuda.is_available():  # vLLM would turn Triton off, and asks which GPU it has
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.cuda.get_device_capability = lambda device=None: (9, 0)

from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash
from vllm.v1.attention.ops.triton_unified_attention import unified_attention
from vllm.v1.kv_cache_interface import KVQuantMode

DTYPES = [torch.float16, torch.bfloat16, (torch.bfloat16, torch.float8_e4m3fn)]
SPLITS = 16


@supports(dtypes=DTYPES, page_sizes=[16, 64])
def attention(q, k_cache, v_cache, table, starts, seq_lens, window, sinks=None, alibi_slopes=None, soft_cap=0):
    out, one = torch.empty_like(q), torch.ones(1, device=q.device)
    # Given this scratch space, it splits the keys of a short query between programs.
    sums, maxima, totals = (one.new_empty(64, q.shape[1], SPLITS, *dim) for dim in ([q.shape[2]], [], []))
    unified_attention(
        *(q, k_cache, v_cache, out, starts, int(starts.diff().max()), seq_lens, int(seq_lens.max())),
        *(q.shape[2] ** -0.5, True, (window - 1, 0) if window else (-1, -1), table, soft_cap, one, one, one),
        *(64, SPLITS, sums, maxima, totals, alibi_slopes),
        sinks=sinks,
        kv_quant_mode=KVQuantMode.FP8_PER_TENSOR if k_cache.itemsize == 1 else KVQuantMode.NONE,
    )
    return out


@supports(dtypes=DTYPES if torch.cuda.is_available() else DTYPES[:2])  # it stores fp8 on a GPU only
def store_kv(k, v, k_cache, v_cache, slot_mapping):
    kind, one = "fp8" if k_cache.itemsize == 1 else "auto", torch.ones(1, device=k.device)
    triton_reshape_and_cache_flash(k, v, k_cache, v_cache, slot_mapping, kind, one, one)
