"""Moves a small batch to high page numbers, rows and positions, where 16 or 32 bits no longer hold its offsets."""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from kvcanary import Batch, prefix_digest, validation
from kvcanary.records import MAX_POSITIONS, MAX_SLOTS, mix, signed

from .._fields import Checked
from .batch_fields import BatchFields
from .memory import placed, vast
from .placement import BatchTensors, PlacedRequest
from .state_placement import StateTensors

_MOST_SWEPT = 40_000
_Offset = Annotated[int, Field(ge=0, le=MAX_SLOTS)]


@dataclass(frozen=True)
class Origin(Checked):
    """What comes before a batch's own pages, rows and positions. None of it is used.

    Args:
        page, row: Pages of the pool, and rows of the table.
        position: Positions of each request, at most. It needs a sliding window that every request fills.
        row_stride: The least distance between the table's rows, in entries.
    """

    page: _Offset = 0
    row: _Offset = 0
    position: _Offset = 0
    row_stride: _Offset = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.bounded("row times row_stride", self.row * self.row_stride, 0, 1 << 36)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def can_be_swept(self, page_size: int) -> bool:
        """Whether a call on every slot of the pool is quick. Tracking allocations begins with one."""
        return self.page * page_size <= _MOST_SWEPT

    def check(self, case: BatchFields) -> None:
        validation.bounded("the pool's slots", self.page * case.page_size + case._most_slots, 0, MAX_SLOTS)
        validation.bounded("the table's rows", self.row + len(case.requests), 0, MAX_SLOTS - 2)
        real = [request.prefix_len for request in case.requests if not request.padding]
        if self.position and (case.sliding_window is None or any(prefix < case.sliding_window for prefix in real)):
            raise validation.error("position needs a window that every request fills")

    def first_position(self, case: BatchFields) -> int:
        """A whole number of pages, or of laps of a ring."""
        unit = case.sliding_window if case.ring and case.sliding_window else case.page_size
        longest = max((request.prefix_len + request.extend_len for request in case.requests), default=0)
        return min(self.position, MAX_POSITIONS - longest) // unit * unit

    def first_column(self, case: BatchFields) -> int:
        return 0 if case.ring else self.first_position(case) // (1 if case.convention == "sglang" else case.page_size)

    def table(self, used: torch.Tensor, case: BatchFields, slack: int, device: torch.device) -> torch.Tensor:
        """A table that ends in the entries `used`. A near one has `slack` unused entries after each row."""
        height, width = self.row + len(used), self.first_column(case) + used.shape[1]
        if not self:
            return placed(torch.nn.functional.pad(used, (0, slack)).contiguous(), device)[:, :width]
        table = vast((height, max(width, self.row_stride)), used.dtype, device)[:, :width]
        table[self.row :, self.first_column(case) :] = used.to(device)
        return table

    def moved(self, tensors: BatchTensors, case: BatchFields) -> BatchTensors:
        """`tensors` are what `case` lays out. They are changed too."""
        first_slot, reserved = self.page * case.page_size, len(tensors.reserved_slots)
        for slots in (tensors.batch.out_cache_loc, tensors.history.out_cache_loc):
            slots[slots >= reserved] += first_slot
        requests = {index: self._moved_request(each, first_slot) for index, each in tensors._sequences.items()}
        tensors = replace(tensors, num_slots=tensors.num_slots + first_slot, _sequences=requests)
        if isinstance(tensors, StateTensors):
            tensors.batch.state_slots[tensors.batch.state_slots >= reserved] += first_slot
            return replace(tensors, zeroed_slots=tuple(slot + first_slot for slot in tensors.zeroed_slots))

        batch, history, table = tensors.batch, tensors.history, tensors.batch.req_to_token
        table[table * batch.page_size >= reserved] += first_slot // batch.page_size
        real, shift = torch.tensor(list(requests), dtype=torch.int64, device=table.device), self.first_position(case)
        for each in (batch, history):
            each.req_pool_indices[real] += self.row
            each.prefix_lens[real] += shift
        if shift:
            _shift_positions(batch, requests, shift)
        table = self.table(table, case, 0, table.device)
        return replace(tensors, batch=replace(batch, req_to_token=table), history=replace(history, req_to_token=table))

    def _moved_request(self, request: PlacedRequest, first_slot: int) -> PlacedRequest:
        slots = np.where(request.slots < 0, request.slots, request.slots + first_slot)
        return replace(request, row=request.row + self.row, slots=slots)


def _shift_positions(batch: Batch, requests: dict[int, PlacedRequest], shift: int) -> None:
    """Each digest becomes that of a prefix whose first `shift` positions add nothing to its chain."""
    if batch.positions is not None:
        batch.positions.add_(shift)
    for index, request in requests.items():
        if request.digest and batch.prefix_digests is not None:
            content = np.arange(shift, shift + request.prefix_len) << 32 | request.tokens[: request.prefix_len]
            chain = prefix_digest([], request.salt) + int(mix(torch.from_numpy(content)).sum())
            batch.prefix_digests[index] = signed(chain)


NEAR = Origin()
