"""Reads each new token's expected id from an engine's own table of tokens. `serving.tokens` has the twin."""

from collections.abc import Callable

import torch
import triton.language as tl

from . import launch
from .arguments import I32, I64, Indices, Words, indices
from .launch import Kernel
from .overlap import await_previous
from .primitives import load_index

_TILE = 1024  # the table may lie in host memory, where each trip is slow


@Kernel
def expected_tokens_kernel(
    rows: Indices,
    table: Indices,
    row_stride: I64,
    height: I64,
    width: I64,
    known_lens: Indices,
    starts: Indices,
    seq_lens: Indices,
    kept_rows: Words,
    expected: Words,
    most_tokens: I32,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous(OVERLAP)
    request = tl.program_id(0)
    always = request >= 0
    row, length = load_index(rows, request, always), load_index(seq_lens, request, always)
    start, end = tl.maximum(load_index(starts, request, always), 0), load_index(starts, request + 1, always)
    known = tl.minimum(load_index(known_lens, row, (row >= 0) & (row < height)), width)
    tl.store(kept_rows + request, row)
    while start < tl.minimum(end, most_tokens):
        token = start + tl.arange(0, TILE)
        position, inside = token - end + length, token < tl.minimum(end, most_tokens)
        certain = inside & (position >= 0) & (position < known)
        tl.store(
            expected + token, tl.where(certain, load_index(table, row * row_stride + position, certain), -1), inside
        )
        start += TILE


def reader(
    table: torch.Tensor,
    known_lens: torch.Tensor,
    starts: torch.Tensor,
    seq_lens: torch.Tensor,
    kept_rows: torch.Tensor,
    expected: torch.Tensor,
) -> Callable[[torch.Tensor], None]:
    """The caller keeps these tensors alive, and where they are."""
    (run,), stream = (
        launch.load([expected_tokens_kernel.variant(TILE=_TILE, OVERLAP=True)], expected.device),
        launch.stream_getter(expected.device),
    )
    fixed = (indices(table), table.stride(0), *table.shape, *map(indices, (known_lens, starts, seq_lens)))
    fixed += (kept_rows.data_ptr(), expected.data_ptr(), len(expected))
    return lambda rows: run(rows.numel(), stream(), indices(rows), *fixed)
