"""Fingerprints runs of KV for receipts, in one launch. `serving.receipts.fingerprints` has the twin, and the rules."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton.language as tl

from . import launch
from .arguments import I32, I64, Words
from .launch import Kernel, jit

_TILE = 32  # words of each half of a row. That is all of a half for a head of 128 in bf16, with K beside V


class RowArgs(NamedTuple):
    """Views that differ only in their address. Strides count words."""

    addresses: Words
    num_views: I32
    num_slots: I64
    page_size: I32
    inner_size: I32
    page_stride: I64
    outer_stride: I64
    inner_stride: I64
    head_stride: I64
    heads: I32
    half_words: I32  # of one head's row


class KeyArgs(NamedTuple):
    of_words: Words  # [half_words]
    of_parts: Words  # [views, RUN, 2]
    sampled_views: Words  # [RUN]


@jit
def _row_starts(rows: RowArgs, slots: tl.tensor, head: tl.tensor) -> tl.tensor:
    offset = slots % rows.page_size
    in_page = offset // rows.inner_size * rows.outer_stride + offset % rows.inner_size * rows.inner_stride
    return slots // rows.page_size * rows.page_stride + in_page + head * rows.head_stride


@Kernel
def run_sums_kernel(
    rows: RowArgs, keys: KeyArgs, slots: Words, filled: Words, out: Words, RUN: tl.constexpr, TILE: tl.constexpr
) -> None:
    """One program takes one head of one run, through every view."""
    program = tl.program_id(0).to(tl.int64)
    run, head = program // rows.heads, program % rows.heads
    position, half = tl.arange(0, RUN), tl.arange(0, 2)
    slot = tl.load(slots + run * RUN + position)
    is_read = (position < tl.load(filled + run)) & (slot >= 0) & (slot < rows.num_slots)
    row = _row_starts(rows, slot, head)
    half_starts = row[:, None] + half[None, :] * rows.half_words
    own = out + program * 2 * (RUN + rows.num_views)

    by_position, view = tl.zeros([RUN], tl.int64), 0
    while view < rows.num_views:
        base = tl.load(rows.addresses + view).to(tl.pointer_type(tl.int64))
        products, first = tl.zeros([RUN, 2, TILE], tl.int64), 0
        while first < rows.half_words:
            word = first + tl.arange(0, TILE)
            in_half = word < rows.half_words
            mask = is_read[:, None, None] & in_half[None, None, :]
            words = tl.load(base + half_starts[:, :, None] + word[None, None, :], mask, other=0)
            products += words * tl.load(keys.of_words + word, in_half, other=0)[None, None, :]
            first += TILE
        parts = tl.sum(products, 2)
        parts ^= (parts >> 32) & 0xFFFFFFFF
        parts *= tl.load(keys.of_parts + (view * RUN + position[:, None]) * 2 + half[None, :])
        by_position += tl.sum(parts, 1)
        tl.store(own + 2 * (RUN + view) + half, tl.sum(parts, 0))
        view += 1
    tl.store(own + position, by_position)

    sampled = tl.load(rows.addresses + tl.load(keys.sampled_views + position)).to(tl.pointer_type(tl.int64))
    middle_of_second_half = rows.half_words + rows.half_words // 2
    tl.store(own + RUN + position, tl.load(sampled + row + middle_of_second_half, is_read, other=0))


def summer(
    first_view: torch.Tensor, word_keys: torch.Tensor, part_keys: torch.Tensor, sampled_views: torch.Tensor
) -> Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]:
    """`first_view` is `[pages, outer, inner, heads, words]`, and only its layout is used.

    The result takes the views' addresses, contiguous slots as `[runs, RUN]`, and how many of each run's are filled.
    """
    device, run_length = first_view.device, len(sampled_views)
    (run,) = launch.load([run_sums_kernel.variant(RUN=run_length, TILE=_TILE)], device)
    stream = launch.stream_getter(device)
    pages, outer, inner, heads, words = first_view.shape
    page_stride, outer_stride, inner_stride, head_stride, _ = first_view.stride()
    layout = RowArgs(
        addresses=0,
        num_views=0,
        num_slots=pages * outer * inner,
        page_size=outer * inner,
        inner_size=inner,
        page_stride=page_stride,
        outer_stride=outer_stride,
        inner_stride=inner_stride,
        head_stride=head_stride,
        heads=heads,
        half_words=words // 2,
    )

    def sum_up(addresses: torch.Tensor, slots: torch.Tensor, filled: torch.Tensor) -> torch.Tensor:
        rows = layout._replace(addresses=addresses.data_ptr(), num_views=len(addresses))
        keys = KeyArgs(word_keys.data_ptr(), part_keys.data_ptr(), sampled_views.data_ptr())
        out = slots.new_empty(len(slots), heads, 2 * (run_length + len(addresses)))
        run(len(slots) * heads, stream(), rows, keys, slots.data_ptr(), filled.data_ptr(), out.data_ptr())
        return out

    return sum_up
