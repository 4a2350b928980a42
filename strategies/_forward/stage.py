"""A batch with its KV pool and a stand-in for the model, on one device."""

from collections.abc import Callable
from typing import Any

import torch

from kvcanary import Canary

from .batch_case import BatchCase
from .kv_layouts import KVLayout, random_values


class Stage:
    def __init__(self, case: BatchCase, layout: KVLayout, device: torch.device) -> None:
        self.case, self.device = case, device
        self.tensors = case.build(device)
        self.batch = self.tensors.batch
        self.kv = layout.build(self.tensors.num_slots, device)
        self.options: dict[str, Any] = self.tensors._canary_arguments() | {"kv": self.kv, "mode": "log"}
        self.after_forward: Callable[[], None] = lambda: None
        self._generator = torch.Generator().manual_seed(layout.seed ^ 1)

    def tensor(self, name: str) -> torch.Tensor:
        """An optional tensor of the batch that this case is known to have."""
        return getattr(self.batch, name)

    def adopt(self, canary: Canary) -> None:
        """Tell the canary of the batch's past."""
        canary.allocate(torch.arange(self.tensors.num_slots, device=self.device))
        canary.write(self.tensors.history)

    def forward(self) -> None:
        """Write fresh KV to every write slot inside the pool."""
        slots = self.batch.out_cache_loc.cpu().long().unique()
        slots = slots[(slots >= 0) & (slots < self.tensors.num_slots)].to(self.device)
        for view in self.kv:
            values = random_values((len(slots), *view.row_shape), view.tensor.dtype, self._generator)
            view.write(slots, values.to(self.device))
        self.after_forward()
