"""Kernel arguments, in groups. Every one is a run-time integer, so no batch or capacity can cause a compile."""

from typing import Annotated, Any, NamedTuple

import torch

from ..addressing import Addressing, Rows
from ..batch import Batch, StateBatch

# An int on the host and a tensor in a kernel. The metadata is its type in the compiled kernel's signature.
I32 = Annotated[Any, "i32"]
I64 = Annotated[Any, "i64"]
Words = Annotated[Any, "*i64"]
# The address of an engine's index tensor, plus 1 if it is int64. 0 is a tensor that was not given.
Indices = Annotated[Any, "i64"]


def indices(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr() | (tensor.dtype is torch.int64)


class RequestArgs(NamedTuple):
    rows: Indices  # if none, request i is row i
    prefix_lens: Indices
    extend_lens: Indices
    cumulative: I32  # those two are seq_lens and query_start_loc
    size: I32
    num_tokens: I32
    mean_tokens: I32  # a request, rounded down, and at least 1
    height: I64
    longest: I32
    reach: I32  # the most prefix entries that a request reads
    padding_row: I64
    read_from: Indices
    pinned_lens: Indices
    list_bounds: Indices
    page_size: I32
    ring: I32
    columns: I32
    pinned_part: I32  # only the pinned positions that a gap parts from the rest


class TableArgs(NamedTuple):
    entries: Indices
    row_stride: I64
    by_request: I32  # a request's row is its place in the batch
    page_size: I32
    page_multiplier: I64
    page_shift: I32
    ring: I32  # the size of a ring; 0 for a plain table
    num_slots: I32
    num_pages: I32


class TokenArgs(NamedTuple):
    ids: Indices
    slots: Indices
    positions: Indices
    expected: Indices
    parents: Indices


class DigestArgs(NamedTuple):
    given: Indices
    carried: Words  # (length, digest) pairs
    rows: Indices
    height: I64
    depth: I32


class UnownedArgs(NamedTuple):
    """What is searched for NaN besides new tokens."""

    reserved: Indices
    num_reserved: I32
    due: I32  # of those, in this step
    tail: I32  # the most unwritten slots in a request's last page


class ConstantArgs(NamedTuple):
    pieces: Words
    num_pieces: I64
    offsets: Words
    fingerprints: Words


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
    words: I32  # of those three tables, which follow each other


def request_args(batch: Batch | StateBatch, table: Addressing, num_tokens: int, padding_row: int) -> RequestArgs:
    rows, lengths, ranged = batch.req_pool_indices, batch.seq_lens, not isinstance(batch, StateBatch)
    size = (batch.prefix_lens if lengths is None else lengths).numel()
    return RequestArgs(
        indices(rows),
        indices(batch.prefix_lens if lengths is None else lengths),
        indices(batch.extend_seq_lens if lengths is None else batch.query_start_loc),
        int(lengths is not None),
        size,
        num_tokens,
        num_tokens // (size or 1) or 1,
        table.height,
        table.longest,
        table.reach,
        -1 if rows is None else padding_row,
        *((indices(batch.read_from), indices(batch.pinned_lens), indices(batch.kv_indptr)) if ranged else (0, 0, 0)),  # type: ignore[union-attr]
        table.page_size,
        table.ring,
        table.columns,
        0,
    )


def table_args(table: Addressing, num_slots: int) -> TableArgs:
    # column // page_size as a multiplication, exact for columns below 2^30 (Granlund and Montgomery, 1994).
    size = table.page_size
    shift = 30 + (size - 1).bit_length()
    multiplier, pages, by_request = -(-(1 << shift) // size), -(-num_slots // size), int(table.rows is Rows.BY_REQUEST)
    entries = table.table
    return TableArgs(
        indices(entries), entries.stride(0), by_request, size, multiplier, shift, table.ring, num_slots, pages
    )


def digest_args(batch: Batch | StateBatch) -> DigestArgs:
    if (carried := batch.carried_digests) is None:
        return DigestArgs(indices(batch.prefix_digests), 0, 0, 0, 0)
    return DigestArgs(
        indices(batch.prefix_digests), carried.data_ptr(), indices(batch.carried_rows), *carried.shape[:2]
    )


def token_args(batch: Batch | StateBatch) -> TokenArgs:
    return TokenArgs(
        indices(batch.input_ids),
        indices(batch.out_cache_loc),
        indices(batch.positions),
        indices(batch.expected_tokens),
        indices(batch.parents),
    )
