"""A step's KV pool on one device, and a stand-in for the model that writes to it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from kvcanary import KVView

from .kv_layouts import KVLayout, random_values
from .memory import placed

# A shorter row of random values could equal the row before, which in a state looks like a missing write.
_LONG_ENOUGH_TO_DIFFER = 8


class Edit(NamedTuple):
    layer: int
    slot: int
    change: Callable[[np.ndarray], Any]  # It gets the bytes of that row, to change in place.


class KVPool:
    """Only its `watched` slots hold values, since the rest of it may be gigabytes that nothing touches.

    Args:
        used: The slots that the batch has to do with. The pool ends where they do.
        page_size: The batch's. Its first page is watched too, since dummy entries name it.
        split_pages: Whether the views split each page's tokens in two dimensions.
    """

    def __init__(self, layout: KVLayout, used: range, page_size: int, split_pages: bool, device: torch.device) -> None:
        self.used, self.device = used, device
        self.watched = torch.cat([torch.arange(min(page_size, used.start)), torch.arange(used.start, used.stop)])
        self.views = [_split(view) if split_pages else view for view in layout._allocate(used, device)]
        self.after_forward: list[Edit] = []
        self.skipped_writes: list[tuple[int, int]] = []  # layers and slots
        self._layout, self._generator = layout, torch.Generator().manual_seed(layout.seed ^ 1)

    def fill(self) -> None:
        if self.views:
            self._layout._fill(self.views, self.watched)

    def copy_from(self, other: "KVPool", slots: torch.Tensor) -> None:
        for ours, theirs in zip(self.views, other.views, strict=True):
            ours.write(slots.to(self.device), theirs.read(slots).to(self.device))

    def slots(self, values: Any, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return placed(torch.as_tensor(values, dtype=dtype), self.device)

    def row_bytes(self, layer: int, slot: int) -> bytes:
        return self.views[layer].read(self.slots([slot])).cpu().view(-1).view(torch.uint8).numpy().tobytes()

    def edit(self, edits: Iterable[Edit]) -> None:
        """With one read and one write for each layer."""
        by_layer: dict[int, list[Edit]] = defaultdict(list)
        for each in edits:
            by_layer[each.layer].append(each)
        for layer, own in by_layer.items():
            distinct = list(dict.fromkeys(each.slot for each in own))
            view, slots = self.views[layer], self.slots(distinct)
            rows = view.read(slots).cpu()
            data = dict(zip(distinct, rows.view(len(rows), -1).view(torch.uint8).numpy(), strict=True))
            for each in own:
                each.change(data[each.slot])
            view.write(slots, rows.to(self.device))

    def forward(self, write_slots: torch.Tensor) -> None:
        """Change these slots to fresh values, but for what damage has asked."""
        slots = write_slots.to(self.device)
        skipped = [(self.views[layer], self.slots([slot])) for layer, slot in self.skipped_writes]
        stale = [view.read(slot) for view, slot in skipped]
        for view in self.views:
            values = random_values((len(slots), *view.row_shape), view.tensor.dtype, self._generator)
            if view.row_bytes < _LONG_ENOUGH_TO_DIFFER and len(slots):
                _make_differ(values, view.read(slots).cpu())
            view.write(slots, values.to(self.device))
        for (view, slot), row in zip(skipped, stale, strict=True):
            view.write(slot, row)
        self.edit(self.after_forward)


def _make_differ(rows: torch.Tensor, old_rows: torch.Tensor) -> None:
    """An element whose low byte is 1 or 2 is as finite as it was, in every type."""
    new, old = (each.view(len(each), -1).view(torch.uint8) for each in (rows, old_rows))
    same = (new == old).all(1)
    new[same, 0] = (old[same, 0] == 1).to(torch.uint8) + 1


def _split(view: KVView) -> KVView:
    """The inner dimension comes first in the tensor. A layer that is split already stays as it is."""
    if isinstance(view.token_dim, tuple):
        return view
    inner = next((factor for factor in range(2, view.page_size) if view.page_size % factor == 0), 1)
    return KVView(view.tensor.unflatten(1, (inner, -1)), page_dim=0, token_dim=(2, 1))
