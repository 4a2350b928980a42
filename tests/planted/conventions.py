"""An attention kernel that takes every optional parameter, with a switch that plants one bug."""

from itertools import pairwise

import torch
from planted.torch_attention import attention_with

from kvcanary.strategies import supports

_workspace = {}


def visible(positions, length, window, causal, chunk_size, bug):
    keys = torch.arange(length)
    seen = (keys <= positions) | (not causal and bug != "always causal")
    if window:
        seen &= keys > positions - window
    if chunk_size:
        seen &= keys >= positions[0 if bug == "first query's chunk" else slice(None)] // chunk_size * chunk_size
    return seen


def full_attention_with(bug=None):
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
        causal=True,
        chunk_size=None,
    ):
        size, group = k_cache.shape[1], q.shape[1] // k_cache.shape[2]
        out, lse = q.new_empty(*q.shape[:2], v_cache.shape[3]), q.new_empty(q.shape[:2], dtype=torch.float32)
        if bug == "table taken as contiguous":
            table = table.as_strided(table.shape, (table.shape[1], 1))
        if bug == "q taken as contiguous":
            q = q.as_strided(q.shape, (q[0].numel(), q.shape[2], 1))
        if bug == "cache taken as NHD":
            k_cache = k_cache.as_strided(k_cache.shape, (k_cache.stride(0), k_cache[0, 0].numel(), q.shape[2], 1))
        group = 1 << (group - 1).bit_length() if bug == "group rounded up" else group
        scale = (q.shape[2] ** -0.5 if bug == "given scale ignored" else softmax_scale) * k_scale
        for row, (first, last) in enumerate(pairwise(starts.tolist())):
            if (first == last and bug == "stops at an empty row") or (row == 128 and bug == "at most 128 rows"):
                break
            if first == last:
                continue
            length = int(seq_lens[row])
            keys = torch.arange(length, device=q.device)
            offsets = keys & (size - 1) if bug == "page size taken as a power of two" else keys % size
            if bug == "a page is whole tiles of 128" and size > 128:
                offsets = offsets % (size // 128 * 128)
            if bug == "a prefill's large pages end at 4,096 keys" and size > 128 and last - first > 1:
                offsets = offsets * (keys < 4096)
            k, v = (each[table[row, keys // size].long(), offsets].float() for each in (k_cache, v_cache))
            positions = torch.arange(length - (last - first), length)[:, None]
            seen = visible(positions, length, window, causal, chunk_size, bug).to(q.device)
            kv_head = torch.arange(q.shape[1], device=q.device) // group
            k, v = k[:, kv_head], v[:, kv_head].masked_fill(~seen.any(0)[:, None, None], 0)
            scores = (torch.einsum("thd,nhd->thn", q[first:last].float(), k) * scale).masked_fill(
                ~seen[:, None], -torch.inf
            )
            result = torch.einsum("thn,nhd->thd", scores.softmax(-1), v) * (1 if bug == "v_scale ignored" else v_scale)
            if bug == "stale workspace":
                old_length, old = _workspace.get(row, (0, 0))
                _workspace[row] = length, result.mean()
                result = result + (old if old_length > length else 0)
            if bug == "scratch taken as zeroed":
                result = result + 0 * torch.empty_like(result).clamp(-1, 1)
            out[first:last] = result
            lse[first:last] = scores.logsumexp(-1) * (1.4427 if bug == "log-sum-exp in base 2" else 1)
        return out, lse

    return attention


def dense_or_sparse_attention_with(bug=None):
    dense, sparse = attention_with(bug), sparse_attention_with()

    @supports(top_k=[32])
    def attention(q, k_cache, v_cache, table, starts, seq_lens, window, top_k_slots=None):
        arguments = q, k_cache, v_cache, table, starts, seq_lens, window
        return dense(*arguments) if top_k_slots is None else sparse(*arguments, top_k_slots)

    return attention


def sparse_attention_with(bug=None):
    @supports(top_k=[32])
    def attention(q, k_cache, v_cache, table, starts, seq_lens, window, top_k_slots):
        tokens, size, group = int(starts[-1]), k_cache.shape[1], q.shape[1] // k_cache.shape[2]
        slots = top_k_slots[:tokens].long()
        holes = (slots < 0).cumsum(1) > 0 if bug == "stops at the first hole" else slots < 0
        slots = slots.clamp(min=0)
        k, v = (each[slots // size, slots % size].float() for each in (k_cache, v_cache))
        queries = q[:tokens].float().unflatten(1, (-1, group))
        scores = torch.einsum("thgd,tnhd->thgn", queries, k) * q.shape[2] ** -0.5
        scores = scores.masked_fill(holes[:, None, None], 0 if bug == "a hole scores 0" else -torch.inf)
        out = torch.einsum("thgn,tnhd->thgd", scores.softmax(-1), v.masked_fill(holes[..., None, None], 0))
        return out.flatten(1, 2).to(q.dtype)

    return attention
