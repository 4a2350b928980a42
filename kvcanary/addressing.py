"""How any kind of batch finds a position's slot, in the few numbers that both backends work from."""

from enum import IntEnum
from typing import NamedTuple

import torch

from .batch import Batch, StateBatch
from .records import MAX_POSITIONS


class Rows(IntEnum):
    """Where a request's entries lie in the table."""

    BY_ROW = 0
    IN_A_LIST = 1  # from its element of `kv_indptr`
    BY_REQUEST = 2  # its one entry is at its place in the batch


class Addressing(NamedTuple):
    table: torch.Tensor
    rows: Rows
    height: int  # every good row is below it; of a flat table, its length
    columns: int  # how many positions a row has room for
    longest: int  # the most tokens of a request. Pinned positions can lower it to `columns`
    page_size: int
    ring: int  # its size, or 0
    reach: int  # the most prefix entries that a request reads, pinned ones aside


def addressing_of(batch: Batch | StateBatch) -> Addressing:
    if isinstance(batch, StateBatch):
        return _of_states(batch)
    return _of_a_table(batch) if batch.kv_indptr is None else _of_flat_lists(batch)


def _of_a_table(batch: Batch) -> Addressing:
    ring = (batch.ring_size or batch.sliding_window or 0) if batch.ring else 0
    height, width = batch.req_to_token.shape
    columns = min(width * batch.page_size, MAX_POSITIONS)
    return Addressing(
        table=batch.req_to_token,
        rows=Rows.BY_ROW,
        height=height,
        columns=columns,
        longest=MAX_POSITIONS if 0 < ring <= columns else columns,
        page_size=batch.page_size,
        ring=ring,
        reach=_reach(batch, ring),
    )


def _of_flat_lists(batch: Batch) -> Addressing:
    return Addressing(
        table=batch.req_to_token,
        rows=Rows.IN_A_LIST,
        height=batch.req_to_token.numel(),
        columns=MAX_POSITIONS,
        longest=MAX_POSITIONS,
        page_size=batch.page_size,
        ring=0,
        reach=_reach(batch, ring=0),
    )


def _of_states(batch: StateBatch) -> Addressing:
    """A state is a ring of one slot, in which only the last position is read. Any row is a good one."""
    return Addressing(
        table=batch.state_slots,
        rows=Rows.BY_REQUEST,
        height=(1 << 63) - 1,
        columns=1,
        longest=MAX_POSITIONS,
        page_size=1,
        ring=1,
        reach=1,
    )


def _reach(batch: Batch, ring: int) -> int:
    if batch.sliding_window is not None:
        return batch.sliding_window - 1
    if not ring:
        return MAX_POSITIONS
    # `read_from` may ask for more than the ring holds, and one entry more is enough to show that.
    return ring - 1 if batch.read_from is None else ring + 1
