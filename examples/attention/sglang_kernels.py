"""SGLang's Triton kernels. In this folder:

kvcanary fuzz --attention sglang_kernels:decode      # or extend, decode_mla or decode_as_served
kvcanary fuzz --kv-write sglang_kernels:store_kv
kvcanary fuzz --kv-copy sglang_kernels:copy_pages
"""

import torch
from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd
from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd
from sglang.kernels.ops.attention.kv_indices import create_flashinfer_kv_indices_triton
from sglang.kernels.ops.kvcache import copy_pages as page_copies
from sglang.kernels.ops.kvcache.cache_ops import launch_reshape_and_cache_flash
from sglang_window_bug import backend_indices
from torch.nn.functional import pad

from kvcanary.strategies import supports

DTYPES = [torch.float16, torch.bfloat16, (torch.bfloat16, torch.float8_e4m3fn)]
SPLITS = 8
# Its attention takes a cache as a flat list of slots, so a page's stride must be that of its slots together.
FLAT = ["packed", "fused", "fused heads", "sliced table"]


def kv_indices(table, page_size, ends, most):
    """SGLang's flat list of slots: for each request, the `most` positions before its end, or all of them."""
    lengths, rows = ends if most is None else ends.clamp(max=most), torch.arange(len(table), device=table.device)
    indptr = pad(lengths.cumsum(0), (1, 0)).int()
    indices = rows.new_empty(int(indptr[-1]) + 1)
    create_flashinfer_kv_indices_triton[len(rows),](
        table, rows, lengths, indptr, ends - lengths, indices, table.stride(0), ENTRY_PAGE_SIZE=page_size
    )
    return indptr, indices


@supports(dtypes=DTYPES, strides=FLAT, max_extend_len=1)
def decode(
    q,
    k_cache,
    v_cache,
    table,
    starts,
    seq_lens,
    window,
    softmax_scale,
    k_scale=1.0,
    v_scale=1.0,
    sinks=None,
    soft_cap=0.0,
    gather=kv_indices,
):
    (_, size, _, dim), q = v_cache.shape, q[: int(starts[-1])]
    out, logits = q.new_empty(*q.shape[:2], dim), torch.empty(*q.shape[:2], SPLITS, dim, device=q.device)
    decode_attention_fwd(
        *(q, k_cache.flatten(0, 1), v_cache.flatten(0, 1), out, *gather(table, size, seq_lens, window)),
        *(logits, logits.new_empty(logits.shape[:3]), torch.full_like(seq_lens, SPLITS), SPLITS),
        *(softmax_scale, k_scale, v_scale, soft_cap, sinks),
        has_mla=dim < q.shape[2],
        page_size=size,
    )
    return out


@supports(dtypes=[torch.bfloat16], shapes=[(16, 1, 576, 512)], strides=FLAT, max_extend_len=1, windows=False)
def decode_mla(*arguments, softmax_scale):
    return decode(*arguments, softmax_scale)


@supports(strides=FLAT, max_extend_len=1)
def decode_as_served(*arguments, softmax_scale):
    """With the slots that SGLang's own backend gathers for a window. In 1.0.1 this fails."""
    return decode(*arguments, softmax_scale, gather=backend_indices if arguments[-1] else kv_indices)


@supports(dtypes=DTYPES, strides=FLAT)
def extend(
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
    parents=None,
    sinks=None,
    soft_cap=0.0,
):
    """The new tokens' K and V come beside the cache, and SGLang's window leaves the query out."""
    size, counts, out, reach = k_cache.shape[1], starts.diff(), q.new_empty(q.shape), window and window - 1
    new = kv_indices(table, size, seq_lens, counts)[1][:-1]
    k, v = k_cache.flatten(0, 1), v_cache.flatten(0, 1)
    mask, mask_indptr = (None, None) if parents is None else tree_mask(parents, starts, seq_lens)
    extend_attention_fwd(
        *(q, k[new].to(q.dtype) * k_scale, v[new].to(q.dtype) * v_scale, out, k, v, starts),
        *(*kv_indices(table, size, seq_lens - counts, reach), mask, True, mask_indptr, int(counts.max())),
        *(k_scale, v_scale, softmax_scale),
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


# It takes the heads of a new token to be contiguous.
@supports(dtypes=DTYPES, strides=["interleaved", "packed", "hnd", "padded", "unequal", "fused", "fused v"])
def store_kv(k, v, k_cache, v_cache, slot_mapping, k_scale, v_scale):
    scales = [torch.tensor([each], device=k.device) for each in (k_scale, v_scale)] if k_cache.itemsize == 1 else []
    launch_reshape_and_cache_flash(k, v, k_cache, v_cache, slot_mapping, None, *scales)


@supports(strides=["sliced table"], probes=["values"])
def copy_pages(source, destination, source_pages, destination_pages):
    """It copies within one buffer, so both caches are put into one. That rules out other strides, and "far"."""
    both = torch.cat([destination.view(torch.uint8), source.view(torch.uint8)])
    page_copies.copy_pages(
        both.flatten(), destination_pages, source_pages + len(destination), len(both), both[0].numel()
    )
    destination.view(torch.uint8).copy_(both[: len(destination)])
