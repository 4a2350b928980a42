"""FlashAttention 3, as vLLM bundles it. It needs a Hopper GPU. In this folder:

kvcanary fuzz --attention flash_attention:attention
"""

import torch
from vllm.vllm_flash_attn import flash_attn_varlen_func

from kvcanary.strategies import supports

DTYPES = [torch.float16, torch.bfloat16, (torch.bfloat16, torch.float8_e4m3fn)]


# Not "poison": it loads whole tiles of V and multiplies by 0, so it needs unused slots to be finite.
@supports(dtypes=DTYPES, page_sizes=[16, 1, 48, 256], probes=["values", "keys", "far", "reference", "extreme"])
def attention(
    q, k_cache, v_cache, table, starts, seq_lens, window, softmax_scale, k_scale, v_scale, causal, soft_cap=0.0
):
    descales = {}
    if k_cache.itemsize == 1:
        if q.shape[2] % 16:
            raise NotImplementedError("with fp8, the head size must be a multiple of 16")
        ones = torch.ones(len(seq_lens), k_cache.shape[2], device=q.device)
        descales = {"q_descale": ones, "k_descale": ones * k_scale, "v_descale": ones * v_scale}
    out, log_sum_exp = flash_attn_varlen_func(
        *(q.to(k_cache.dtype), k_cache, v_cache, int(starts.diff().max()), starts, int(seq_lens.max())),
        seqused_k=seq_lens,
        block_table=table,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=[window - 1, 0] if window else None,
        softcap=soft_cap,
        return_softmax_lse=True,
        fa_version=3,
        **descales,
    )
    return out, log_sum_exp.T
