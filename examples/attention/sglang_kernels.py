"""SGLang's Triton kernels. In this folder:

kvcanary fuzz --attention sglang_kernels:decode      # or extend, decode_mla or decode_as_served
kvcanary fuzz --kv-write sglang_kernels:store_kv
"""

import torch
from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd
from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd
from sglang.kernels.ops.attention.kv_indices import create_flashinfer_kv_indices_triton
from sglang.kernels.ops.kvcache.cache_ops import launch_reshape_and_cache_flash
from sglang_window_bug import backend_indices
from torch.nn.functional import pad

from kvcanary.strategies import supports

DTYPES = [torch.float16, torch.bfloat16, (torch.bfloat16, torch.float8_e4m3fn)]
SPLITS = 8


def kv_indices(table, page_size, ends, most):
    """SGLang's flat list of slots: for each request, the `most` positions before its end, or all of them."""
    lengths, rows = ends if most is None else ends.clamp(max=most), torch.arange(len(table), device=table.device)
    indptr = pad(lengths.cumsum(0), (1, 0)).int()
    indices = rows.new_empty(int(indptr[-1]) + 1)
    create_flashinfer_kv_indices_triton[len(rows),](
        table, rows, lengths, indptr, ends - lengths, indices, table.stride(0), ENTRY_PAGE_SIZE=page_size
    )
    return indptr, indices


@supports(dtypes=DTYPES, max_extend_len=1)
def decode(q, k_cache, v_cache, table, starts, seq_lens, window, sinks=None, soft_cap=0.0, gather=kv_indices):
    (_, size, _, dim), q = v_cache.shape, q[: int(starts[-1])]
    out, logits = q.new_empty(*q.shape[:2], dim), torch.empty(*q.shape[:2], SPLITS, dim, device=q.device)
    decode_attention_fwd(
        *(q, k_cache.flatten(0, 1), v_cache.flatten(0, 1), out, *gather(table, size, seq_lens, window)),
        *(logits, logits.new_empty(logits.shape[:3]), torch.full_like(seq_lens, SPLITS), SPLITS),
        *(q.shape[2] ** -0.5, 1.0, 1.0, soft_cap, sinks),
        has_mla=dim < q.shape[2],
        page_size=size,
    )
    return out


@supports(dtypes=[torch.bfloat16], shapes=[(16, 1, 576, 512)], max_extend_len=1, windows=False)
def decode_mla(*arguments):
    return decode(*arguments)


@supports(max_extend_len=1)
def decode_as_served(*arguments):
    """With the slots that SGLang's own backend gathers for a window. In 1.0.1 this fails."""
    return decode(*arguments, gather=backend_indices if arguments[-1] else kv_indices)


@supports(dtypes=DTYPES)
def extend(q, k_cache, v_cache, table, starts, seq_lens, window, parents=None, sinks=None, soft_cap=0.0):
    """The new tokens' K and V come beside the cache, and SGLang's window leaves the query out."""
    size, counts, out, reach = k_cache.shape[1], starts.diff(), torch.empty_like(q), window and window - 1
    new = kv_indices(table, size, seq_lens, counts)[1][:-1]
    k, v = k_cache.flatten(0, 1), v_cache.flatten(0, 1)
    mask, mask_indptr = (None, None) if parents is None else tree_mask(parents, starts, seq_lens)
    extend_attention_fwd(
        *(q, k[new].to(q.dtype), v[new].to(q.dtype), out, k, v, starts),
        *(*kv_indices(table, size, seq_lens - counts, reach), mask, True, mask_indptr, int(counts.max()), 1.0, 1.0),
        logit_cap=soft_cap,
        sliding_window_size=reach or -1,
        sinks=sinks,
        page_size=size,
    )
    return out


def tree_mask(parents, starts, seq_lens):
    """For each request, whether each of its new tokens sees each of its tokens."""
    masks = []
    for first, last, length in zip(starts[:-1].tolist(), starts[1:].tolist(), seq_lens.tolist(), strict=True):
        sees = torch.eye(last - first, dtype=torch.bool)
        for node, parent in enumerate(parents[first:last].tolist()):
            sees[node] |= parent >= 0 and sees[parent]
        masks.append(pad(sees, (length - len(sees), 0), value=True).flatten())
    return torch.cat(masks).to(starts.device), pad((starts.diff() * seq_lens).cumsum(0), (1, 0))


@supports(dtypes=DTYPES)
def store_kv(k, v, k_cache, v_cache, slot_mapping):
    launch_reshape_and_cache_flash(k, v, k_cache, v_cache, slot_mapping)
