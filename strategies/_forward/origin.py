"""Moves a small batch to high page numbers, rows and positions, where 16 or 32 bits no longer hold its offsets."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from kvcanary import prefix_digest
from kvcanary.records import MAX_POSITIONS, MAX_SLOTS, mix, signed
from kvcanary.validation import bounded_field

from .._fields import check_types
from .batch_fields import BatchFields
from .memory import placed, vast
from .placement import BatchTensors

_MOST_SWEPT = 40_000


@dataclass(frozen=True)
class Origin:
    """What comes before a batch's own pages, rows and positions. None of it is used.

    Args:
        page, row: Pages of the pool, and rows of the table.
        position: Positions of each request, at most. It needs a sliding window that every request fills.
        row_stride: The least distance between the table's rows, in entries.
    """

    page: int = 0
    row: int = 0
    position: int = 0
    row_stride: int = 0

    def __post_init__(self) -> None:
        check_types(self)
        for name, value in vars(self).items():
            bounded_field(name, value, 0, MAX_SLOTS)
        bounded_field("row times row_stride", self.row * self.row_stride, 0, 1 << 36)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def can_be_swept(self, case: BatchFields) -> bool:
        """Whether a call on every slot of the pool is quick. Tracking allocations begins with one."""
        return self.page * case.page_size <= _MOST_SWEPT

    def check(self, case: BatchFields) -> None:
        bounded_field("the pool's slots", self.page * case.page_size + case._most_slots, 0, MAX_SLOTS)
        bounded_field("the table's rows", self.row + len(case.requests), 0, MAX_SLOTS - 2)
        real = [request.prefix_len for request in case.requests if not request.padding]
        if case.sliding_window is None or any(prefix < case.sliding_window for prefix in real):
            bounded_field("position, without a window that every request fills,", self.position, 0, 0)

    def first_position(self, case: BatchFields) -> int:
        """A whole number of pages, or of laps of a ring."""
        unit = case.sliding_window if case.ring and case.sliding_window else case.page_size
        longest = max((request.prefix_len + request.extend_len for request in case.requests), default=0)
        return min(self.position, MAX_POSITIONS - longest) // unit * unit

    def first_column(self, case: BatchFields) -> int:
        return 0 if case.ring else self.first_position(case) // (1 if case.convention == "sglang" else case.page_size)

    def table(self, used: torch.Tensor, case: BatchFields, device: torch.device) -> torch.Tensor:
        """A table that ends in the entries `used`."""
        height, width = self.row + len(used), self.first_column(case) + used.shape[1]
        if not self:
            return placed(torch.nn.functional.pad(used, (0, case.seed % 3)).contiguous(), device)[:, :width]
        table = vast((height, max(width, self.row_stride)), used.dtype, device)[:, :width]
        table[self.row :, self.first_column(case) :] = used.to(device)
        return table

    def moved(self, tensors: BatchTensors, case: BatchFields) -> BatchTensors:
        """`tensors` are what `case` lays out. They are changed too."""
        batch, history, shift = tensors.batch, tensors.history, self.first_position(case)
        first_slot, reserved, table = self.page * case.page_size, len(tensors.reserved_slots), batch.req_to_token
        for slots in (batch.out_cache_loc, history.out_cache_loc):
            slots[slots >= reserved] += first_slot
        table[table * batch.page_size >= reserved] += first_slot // batch.page_size
        real = torch.tensor(list(tensors._sequences), dtype=torch.int64, device=table.device)
        for each in (batch, history):
            each.req_pool_indices[real] += self.row
            each.prefix_lens[real] += shift
        if batch.positions is not None:
            batch.positions.add_(shift)
        sequences: dict[int, Any] = {}
        for index, laid in tensors._sequences.items():
            sequences[index] = replace(laid, row=laid.row + self.row, slots=laid.slots + first_slot)
            if shift and laid.digest and batch.prefix_digests is not None:
                content = np.arange(shift, shift + laid.prefix_len) << 32 | laid.tokens[: laid.prefix_len]
                chain = prefix_digest([], laid.salt) + int(mix(torch.from_numpy(content)).sum())
                batch.prefix_digests[index] = signed(chain)
        table = self.table(table, case, table.device)
        batch, history = replace(batch, req_to_token=table), replace(history, req_to_token=table)
        num_slots = tensors.num_slots + first_slot
        return replace(tensors, batch=batch, history=history, num_slots=num_slots, _sequences=sequences)


NEAR = Origin()
