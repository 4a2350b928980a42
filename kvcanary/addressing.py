"""How any kind of batch finds a position's slot, in the few numbers that both backends work from."""

from enum import IntEnum
from typing import NamedTuple

import torch

from .batch import Batch, StateBatch
from .plans import PlanInputs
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


def addressing_of(batch: Batch | StateBatch | PlanInputs) -> Addressing:
    if isinstance(batch, StateBatch):  # a ring of one, in which only the last position is read
        return Addressing(batch.state_slots, Rows.BY_REQUEST, (1 << 63) - 1, 1, MAX_POSITIONS, 1, 1, 1)
    table, size, window = batch.req_to_token, batch.page_size, batch.sliding_window
    ring = (batch.ring_size or window or 0) if batch.ring else 0
    if window is not None:
        reach = window - 1
    elif ring:  # `read_from` may ask for more than the ring holds, and one entry more is enough to show that
        reach = ring - 1 if batch.read_from is None else ring + 1
    else:
        reach = MAX_POSITIONS
    if batch.kv_indptr is not None:
        return Addressing(table, Rows.IN_A_LIST, table.numel(), MAX_POSITIONS, MAX_POSITIONS, size, 0, reach)
    height, width = table.shape
    columns = min(width * size, MAX_POSITIONS)
    longest = MAX_POSITIONS if 0 < ring <= columns else columns
    return Addressing(table, Rows.BY_ROW, height, columns, longest, size, ring, reach)
