"""Kernel arguments, in groups. Every one is a run-time integer, so no batch or capacity can cause a compile."""

from typing import Annotated, Any, NamedTuple

import torch

from ..addressing import Addressing, Rows
from ..batch import Batch, StateBatch

# An int on the host and a tensor in a kernel. The metadata is its type in the compiled kernel's signature.
I32 = Annotated[Any, "i32"]
I64 = Annotated[Any, "i64"]
Words = Annotated[Any, "*i64"]
# The address of an engine's index tensor, plus 1 if it is int64 and not int32. 0 is a tensor that was not given.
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


class PinArgs(NamedTuple):
    remembered: Words  # the tensor of `backend.Pins`
    recalled: Words  # for each request: the chain that its last pinned position must have, or 0
    passed_on: Words  # for each request: the one that its new tokens remember, or 0


class WatchArgs(NamedTuple):
    """A list of the states that a forward must change."""

    size: Words
    slots: Words
    token_ids: Words
    old_chains: Words
    sums_before: Words  # a fingerprint of all of the state, less its base
    sums_after: Words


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
    cumulative, ranged = batch.seq_lens is not None, batch if isinstance(batch, Batch) else None
    return RequestArgs(
        rows=indices(batch.req_pool_indices),
        prefix_lens=indices(batch.seq_lens if cumulative else batch.prefix_lens),
        extend_lens=indices(batch.query_start_loc if cumulative else batch.extend_seq_lens),
        cumulative=int(cumulative),
        size=batch.size,
        num_tokens=num_tokens,
        mean_tokens=num_tokens // (batch.size or 1) or 1,
        height=table.height,
        longest=table.longest,
        reach=table.reach,
        padding_row=-1 if batch.req_pool_indices is None else padding_row,
        read_from=0 if ranged is None else indices(ranged.read_from),
        pinned_lens=0 if ranged is None else indices(ranged.pinned_lens),
        list_bounds=0 if ranged is None else indices(ranged.kv_indptr),
        page_size=table.page_size,
        ring=table.ring,
        columns=table.columns,
        pinned_part=0,
    )


def table_args(table: Addressing, num_slots: int) -> TableArgs:
    # column // page_size as a multiplication, exact for columns below 2^30 (Granlund and Montgomery, 1994).
    size = table.page_size
    shift = 30 + (size - 1).bit_length()
    return TableArgs(
        entries=indices(table.table),
        row_stride=table.table.stride(0),
        by_request=int(table.rows is Rows.BY_REQUEST),
        page_size=size,
        page_multiplier=-(-(1 << shift) // size),
        page_shift=shift,
        ring=table.ring,
        num_slots=num_slots,
        num_pages=-(-num_slots // size),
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
