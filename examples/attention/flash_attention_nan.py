"""FlashAttention 3 lets NaN through from slots that no query reads. This needs a Hopper GPU, and no kvcanary."""

import torch
from vllm.vllm_flash_attn import flash_attn_varlen_func

torch.set_default_device("cuda")
for new_tokens, window, slot in ((1, None, 201), (130, None, 201), (1, 128, 72), (130, 7, 64)):
    q, k, v = (torch.ones(*shape, 1, 128).half() for shape in ([new_tokens], [1, 256], [1, 256]))
    v[0, slot] = torch.nan
    starts, length, table = (torch.tensor(each, dtype=torch.int32) for each in ([0, new_tokens], [201], [[0]]))
    out = flash_attn_varlen_func(
        *(q, k, v, new_tokens, starts, 201),
        seqused_k=length,
        block_table=table,
        causal=True,
        window_size=[window - 1, 0] if window else None,
        fa_version=3,
    )
    print(f"{new_tokens} new of 201 tokens, window {window}, NaN in unread slot {slot}: the output sums to {out.sum()}")
