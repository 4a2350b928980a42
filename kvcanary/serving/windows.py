"""A sliding-window pool that has no table of its own: the engine maps each slot of the full pool's table into it."""

from collections.abc import Callable

import torch


class WindowList:
    """Translates only what a step reads, into flat lists as `Batch.from_kv_indices` takes them.

    `slots` and `bounds` stay where they are, for a captured step to read.
    """

    def __init__(
        self, table: torch.Tensor, mapping: torch.Tensor, window: int, most_tokens: int, compiled: bool
    ) -> None:
        """`table` has a row of slots for each request that can run at once. `window` counts the query itself."""
        self._table, self._mapping, self._reach = table, mapping, min(window - 1, table.shape[1])
        self.bounds = torch.zeros(len(table) + 1, dtype=torch.int64, device=table.device)
        self.slots = self.bounds.new_zeros(len(table) * self._reach + most_tokens)
        self.fill: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None] = self._fill
        if compiled:
            from ..kernels.window_list import lister

            self.fill = lister(table, mapping, self._reach, self.bounds, self.slots)

    def _fill(self, rows: torch.Tensor, prefix_lens: torch.Tensor, extend_lens: torch.Tensor) -> None:
        """The kernel's twin. Impossible lengths give an empty list, and an impossible row or entry gives -1."""
        (height, width), prefix, extend = self._table.shape, prefix_lens.long(), extend_lens.long()
        oldest = (prefix - self._reach).clamp(min=0)
        sound = (prefix >= 0) & (prefix <= width) & (extend >= 0) & (extend <= width - prefix)
        lengths = (prefix + extend - oldest) * sound
        self.bounds[1 : len(rows) + 1] = lengths.cumsum(0)
        request = torch.repeat_interleave(lengths)[: len(self.slots)]
        row, index = rows[request].long(), torch.arange(len(request), device=rows.device) - self.bounds[request]
        inside = (row >= 0) & (row < height)
        entry = self._table[row * inside, oldest[request] + index].long()
        inside &= (entry >= 0) & (entry < len(self._mapping))
        self.slots[: len(request)] = self._mapping[entry * inside].masked_fill(~inside, -1)
