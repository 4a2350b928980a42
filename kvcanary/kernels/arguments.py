"""Kernel arguments, in groups. Every one is a run-time integer, so no batch or capacity can cause a compile."""

from typing import Annotated, Any, NamedTuple

import torch

from ..batch import Batch, longest_sequence
from ..plans import PlanInputs
from ..records import MAX_POSITIONS

# An int on the host and a tensor in a kernel. The metadata is its type in the compiled kernel's signature.
I32 = Annotated[Any, "i32"]
I64 = Annotated[Any, "i64"]
Words = Annotated[Any, "*i64"]
# The address of an engine's index tensor, plus 1 if it is int64. 0 is a tensor that was not given.
Indices = Annotated[Any, "i64"]


def indices(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr() | (tensor.dtype is torch.int64)


class RequestArgs(NamedTuple):
    rows: Indices
    prefix_lens: Indices
    extend_lens: Indices
    size: I32
    num_tokens: I32
    mean_tokens: I32  # a request, rounded down, and at least 1
    height: I64
    longest: I32
    reach: I32  # the most prefix entries that a request reads
    padding_row: I64


class TableArgs(NamedTuple):
    entries: Indices
    row_stride: I64
    page_size: I32
    page_multiplier: I64
    page_shift: I32
    ring: I32  # the window of a ring; 0 for a plain table
    num_slots: I32
    num_pages: I32


class TokenArgs(NamedTuple):
    ids: Indices
    slots: Indices
    positions: Indices
    expected: Indices
    parents: Indices


class PlanArgs(NamedTuple):
    entry_offsets: Words
    tile_offsets: Words
    token_offsets: Words
    rows: Words
    tile_shift: I32


class WorkArgs(NamedTuple):
    step: Words
    requests: Words
    tokens: Words
    request_capacity: I64
    token_capacity: I64


class PoolArgs(NamedTuple):
    hot: Words
    cold: Words
    num_slots: I32
    tracked: I32
    counters: Words
    tallies: Words
    tickets: Words
    mailbox: Words  # host memory
    log: Words  # host memory
    buckets: I32


class BudgetArgs(NamedTuple):
    verify: I64
    rotate: I32
    audit: I64


class KVArgs(NamedTuple):
    families: Words
    num_families: I32
    pieces: Words  # (address, key) pairs
    offsets: Words


def request_args(batch: Batch | PlanInputs, num_tokens: int, padding_row: int) -> RequestArgs:
    height, width = batch.req_to_token.shape
    size, window = batch.req_pool_indices.numel(), batch.sliding_window
    return RequestArgs(
        indices(batch.req_pool_indices),
        indices(batch.prefix_lens),
        indices(batch.extend_seq_lens),
        size,
        num_tokens,
        num_tokens // (size or 1) or 1,
        height,
        longest_sequence(width, batch.page_size, window, batch.ring),
        MAX_POSITIONS if window is None else window - 1,
        padding_row,
    )


def table_args(batch: Batch, num_slots: int) -> TableArgs:
    # column // page_size as a multiplication, exact for columns below 2^30 (Granlund and Montgomery, 1994).
    shift = 30 + (batch.page_size - 1).bit_length()
    multiplier = -(-(1 << shift) // batch.page_size)
    table, pages = batch.req_to_token, -(-num_slots // batch.page_size)
    ring = batch.sliding_window if batch.ring and batch.sliding_window else 0
    return TableArgs(indices(table), table.stride(0), batch.page_size, multiplier, shift, ring, num_slots, pages)


def token_args(batch: Batch) -> TokenArgs:
    return TokenArgs(
        indices(batch.input_ids),
        indices(batch.out_cache_loc),
        indices(batch.positions),
        indices(batch.expected_tokens),
        indices(batch.parents),
    )
