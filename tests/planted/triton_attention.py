"""Triton kernels as people write them for a GPU, with all that the plain interpreter gets wrong."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda.libdevice import fast_expf

tl_exp2 = tl.exp2


@triton.jit
def _attend(
    out_ptr,
    q_ptr,
    k_ptr,
    v_ptr,
    pages_ptr,
    length,
    window,
    scale,
    page_stride: tl.int64,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    BUG: tl.constexpr,
):
    """One query, and the heads of one KV head."""
    kv_head, rows, dims = tl.program_id(0), tl.arange(0, 16), tl.arange(0, DIM)
    heads = (kv_head * GROUP + rows)[:, None] * DIM + dims[None, :]
    q = tl.load(q_ptr + heads, mask=(rows < GROUP)[:, None], other=0.0)
    oldest, end = tl.maximum(length - window, 0), length
    if BUG == "last tile" and length % TILE == 1:
        end = tl.maximum(length - 1, 1)
    if BUG == "inline assembly":
        q = tl.inline_asm_elementwise("mov.b16 $0, $1;", "=h,h", [q], dtype=q.dtype, is_pure=True, pack=1)
    top, total, sums = tl.full([16], -1e30, tl.float32), tl.zeros([16], tl.float32), tl.zeros([16, DIM], tl.float32)
    for start in range(oldest, end, TILE):
        positions = start.to(tl.int32) + tl.arange(0, TILE)
        inside = positions < end
        page = tl.load(pages_ptr + positions // PAGE, mask=inside, other=0)
        base = page * (page_stride.to(tl.int32) if BUG == "32-bit offset" else page_stride)
        cells = (base + (positions % PAGE * KV_HEADS + kv_head) * DIM)[:, None] + dims[None, :]
        k = tl.load(k_ptr + cells, mask=inside[:, None], other=0.0).to(q.dtype)
        loaded = positions < tl.cdiv(end, PAGE) * PAGE if BUG == "tail" else inside
        v = tl.load(v_ptr + cells, mask=loaded[:, None], other=0.0).to(q.dtype)
        scores = tl.where(inside[None, :], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        sums = sums * fade[:, None] + tl.dot(weights.to(v.dtype), v)
        top, total = new_top, total * fade + tl.sum(weights, 1)
    tl.store(out_ptr + heads, sums / total[:, None], mask=(rows < GROUP)[:, None])


def decode_with(bug=None):
    def decode(q, k_cache, v_cache, table, starts, seq_lens, window):
        (_, size, kv_heads, dim), out = k_cache.shape, torch.empty_like(q)
        for row, length in enumerate(seq_lens[: int(starts[-1])].tolist()):
            _attend[kv_heads,](
                *(out[row], q[row], k_cache, v_cache, table[row], length, window or length, dim**-0.5),
                *(k_cache.stride(0), q.shape[1] // kv_heads, kv_heads, dim, size, 64, bug),
            )
        return out

    return decode


@triton.jit
def narrow_arithmetic(out_ptr, x_ptr, y_ptr):
    at = tl.arange(0, 16)
    x, y = tl.load(x_ptr + at), tl.load(y_ptr + at)
    tl.store(out_ptr + at, x * y)
    tl.store(out_ptr + 16 + at, -x + 0.5)
    tl.store(out_ptr + 32 + at, tl.where(x < y, x, y))
    tl.store(out_ptr + 48 + at, (x.to(tl.float32) * 1000).to(tl.float8e4nv).to(tl.float32))
    tl.store(out_ptr + 64 + at, tl.sum(tl.where(at < 2, x, 0.0)) + tl.zeros([16], tl.bfloat16))
    tl.store(out_ptr + 80 + at, at.to(tl.bfloat16))


@triton.autotune([triton.Config({"SIZE": 16}, num_warps=warps) for warps in (1, 2)], key=[])
@triton.jit
def by_other_names(out_ptr, x_ptr, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    x = tl.load(x_ptr + at)
    tl.store(out_ptr + at, tl_exp2(x))
    tl.store(out_ptr + SIZE + at, libdevice.tanh(x))
    tl.store(out_ptr + 2 * SIZE + at, fast_expf(x))
    tl.store(out_ptr + 3 * SIZE + at, tl.extra.cuda.libdevice.pow(x, 2.0))


@triton.jit
def add(out_ptr, x_ptr, y_ptr, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(out_ptr + at, tl.load(x_ptr + at) + tl.load(y_ptr + at))
