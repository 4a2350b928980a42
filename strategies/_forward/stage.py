"""A batch with its KV pool and a stand-in for the model, on one device."""

import copy
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, Self

import numpy as np
import torch

from kvcanary import Batch, Canary, KVView, StateBatch

from .batch_case import BatchCase
from .kv_layouts import KVLayout, random_values
from .memory import placed
from .origin import NEAR, Origin
from .placement import BatchTensors

AnyBatch = Batch | StateBatch
# A layer, a slot, and what changes the bytes of that row.
Edit = tuple[int, int, Callable[[np.ndarray], Any]]


class Stage:
    def __init__(
        self,
        case: BatchCase,
        layout: KVLayout,
        device: torch.device,
        origin: Origin = NEAR,
        spare_slots: int = 0,
        split_pages: bool = False,
        tensors: BatchTensors | None = None,
    ) -> None:
        """`origin`, `spare_slots` and `split_pages` are as in `WideCase`. `tensors` replace those of `case`."""
        self.case, self.layout, self.device, self.origin, self._split_pages = case, layout, device, origin, split_pages
        tensors = tensors or (origin.moved(case.build(device), case) if origin else case.build(device))
        self.tensors = replace(tensors, num_slots=tensors.num_slots + spare_slots)
        self.batch = self.tensors.batch
        # With the pool's first page, these are all that the batch has to do with.
        self.used = range(origin.page * case.page_size, self.tensors.num_slots)
        self.kv = layout._fill(self._views(), self.watched())
        self.options: dict[str, Any] = self.tensors._canary_arguments() | {"kv": self.kv, "mode": "log"}
        self.options["check_unowned"] = True
        self.after_forward: list[Edit] = []
        self.skipped_writes: list[tuple[int, int]] = []  # layers and slots
        self._generator = torch.Generator().manual_seed(layout.seed ^ 1)
        self._first_column = origin.first_column(case)

    @property
    def table(self) -> torch.Tensor:
        """From the column of each request's first token."""
        return self.batch.req_to_token[:, self._first_column :]

    def tensor(self, name: str) -> torch.Tensor:
        """An optional tensor of the batch that this case is known to have."""
        return getattr(self.batch, name)

    def slots(self, values: Any, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return placed(torch.as_tensor(values, dtype=dtype), self.device)

    def watched(self) -> torch.Tensor:
        """The slots that must be alike on two stages, in order and on the CPU."""
        first_page = min(self.case.page_size, self.used.start)
        return torch.cat([torch.arange(first_page), torch.arange(self.used.start, self.used.stop)])

    def adopt(self, canary: Canary) -> None:
        """Tell the canary of the batch's past."""
        canary.allocate(torch.arange(self.used.start, self.used.stop, device=self.device))
        canary.write(self.tensors.history)

    def write_slots(self) -> torch.Tensor:
        """Those inside the pool, on the CPU."""
        slots = self.batch.out_cache_loc.cpu().long().unique()
        return slots[(slots >= 0) & (slots < self.tensors.num_slots)]

    def forward(self) -> None:
        """Write fresh KV to every write slot inside the pool."""
        slots = self.write_slots().to(self.device)
        skipped = [(self.kv[layer], self.slots([slot])) for layer, slot in self.skipped_writes]
        stale = [view.read(slot) for view, slot in skipped]
        for view in self.kv:
            values = random_values((len(slots), *view.row_shape), view.tensor.dtype, self._generator)
            view.write(slots, values.to(self.device))
        for (view, slot), row in zip(skipped, stale, strict=True):
            view.write(slot, row)
        self.edit(self.after_forward)

    def edit(self, edits: list[Edit]) -> None:
        for layer in {edit[0] for edit in edits}:
            places = {slot: None for each, slot, _ in edits if each == layer}
            view, slots = self.kv[layer], self.slots(list(places))
            rows = view.read(slots).cpu()
            data = dict(zip(places, rows.view(len(rows), -1).view(torch.uint8).numpy(), strict=True))
            for each, slot, change in edits:
                if each == layer:
                    change(data[slot])
            view.write(slots, rows.to(self.device))

    def _views(self) -> list[KVView]:
        views, size = self.layout._allocate(self.used, self.device), self.layout.page_size
        if not self._split_pages:
            return views
        inner = next((factor for factor in range(2, size) if size % factor == 0), 1)
        return [KVView(view.tensor.unflatten(1, (inner, -1)), page_dim=0, token_dim=(2, 1)) for view in views]

    def twin(self, device: torch.device) -> Self:
        """A stage on `device` that does nothing itself, but follows this one, which is on the CPU."""
        twin = copy.copy(self)
        twin.device = device
        twin.kv = twin._views()
        twin.options = self.options | {"kv": twin.kv, "device": device}
        return twin

    def copy_of(self, batch: AnyBatch) -> AnyBatch:
        """On this twin's device. The batch is its leader's, or is made from that."""
        copies: dict[str, Any] = {}
        for field in fields(batch):
            if (tensor := getattr(batch, field.name)) is self.batch.req_to_token:
                copies[field.name] = self.origin.table(self.table[self.origin.row :], self.case, self.device)
            elif isinstance(tensor, torch.Tensor):
                copies[field.name] = placed(tensor.clone(memory_format=torch.contiguous_format), self.device)
        return replace(batch, **copies)

    def follow_kv(self, leader: "Stage", slots: torch.Tensor) -> None:
        for ours, theirs in zip(self.kv, leader.kv, strict=True):
            ours.write(slots.to(self.device), theirs.read(slots).to(self.device))
