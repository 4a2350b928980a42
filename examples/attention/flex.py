"""PyTorch's FlexAttention over the whole cache, with the table in its mask. In this folder:

kvcanary fuzz --attention flex:attention
"""

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from kvcanary.strategies import supports

flex = torch.compile(flex_attention, dynamic=True) if torch.cuda.is_available() else flex_attention


# Its mask covers every slot, which rules out "far", and multiplies V by 0, which rules out "poison".
@supports(
    probes=["values", "keys", "reference"], shapes=[(4, 2, 64)], dtypes=[torch.bfloat16], strides=False, max_requests=4
)
def attention(q, k_cache, v_cache, table, starts, seq_lens, window):
    request, size = torch.repeat_interleave(starts.diff().long()), k_cache.shape[1]
    columns = torch.arange(table.shape[1] * size, device=q.device)
    slots = (table[:, columns // size] * size + columns % size)[request]
    distance = (torch.arange(len(request), device=q.device) + (seq_lens - starts[1:])[request])[:, None] - columns
    visible = torch.zeros(len(request), len(k_cache) * size, dtype=torch.bool, device=q.device)
    visible.scatter_(1, slots, (distance >= 0) & (distance < (window or len(columns))))
    mask = create_block_mask(lambda b, h, query, slot: visible[query, slot], None, None, *visible.shape, q.device)
    q, k, v = (x.transpose(0, 1)[None] for x in (q[: len(request)], k_cache.flatten(0, 1), v_cache.flatten(0, 1)))
    return flex(q, k, v, block_mask=mask, enable_gqa=True)[0].transpose(0, 1)
