"""The KV pool and its canary: every move of bytes outside a forward, with the call that reports it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from kvcanary import Canary, CanaryLaunchCapacities

from ._config import Blueprint
from ._faults import FaultInjector
from ._model import KV_SHAPE, SLOT_BYTES, Values, same_bits


@dataclass(frozen=True)
class HostCopy:
    values: Values
    records: torch.Tensor
    live: list[bool]


class Memory:
    def __init__(self, config: Blueprint, injector: FaultInjector, device: torch.device, **canary_options: Any) -> None:
        self._config, self._injector, self.device = config, injector, device
        self.kv = torch.zeros(KV_SHAPE[0], config.num_slots, *KV_SHAPE[1:], dtype=torch.float32, device=device)
        self.live: set[int] = set()  # slots written, and not declared free or new since
        self.ever_written: set[int] = set()
        sizing, groups = config.sizing, len(config.groups)
        most_entries = groups * sizing.max_running * config.table_shape[1] * sizing.page_size
        most_tokens = sizing.chunk_size + sizing.max_running * config.drafts + 2 * config.padding
        self._marks: list[tuple[str, int]] = []  # ("allocate" or "free", slot), not yet told to the canary
        self._canary = Canary(
            num_slots=config.num_slots,
            capacities=CanaryLaunchCapacities(
                per_forward_verify_capacity=config.verify_capacity or most_entries,
                per_forward_write_req_capacity=groups * (sizing.max_running + config.padding),
                per_forward_write_entry_capacity=groups * most_tokens,
            ),
            kv=self.kv.unbind() if config.view_per_layer else self.kv.transpose(0, 1).chunk(2, dim=1),
            reserved_slots=config.slots_of(0) if config.reserve_zero else (),
            padding_row=0 if config.reserve_zero else None,
            track_allocations=config.lifetimes == "tracked",
            check_finite=config.check_finite,
            poison=config.poison,
            kv_audit_bytes=config.kv_audit_bytes or most_entries * SLOT_BYTES,
            device=device,
            **canary_options,
        )
        if config.poison:  # only `free` poisons, so a new pool is freed once
            pages = range(config.first_real, config.num_pages)
            self.allocate(config.slots_of(*pages))
            self.free(config.slots_of(*pages))
        self._blank = self.read([config.num_slots - 1])

    @property
    def canary(self) -> Canary:
        self._flush()
        return self._canary

    def _flush(self) -> None:
        """Report each run of allocations, or of frees, in one call."""
        marks, self._marks = self._marks, []
        for method, run in groupby(marks, key=itemgetter(0)):
            getattr(self._canary, method)(self.indices([slot for _, slot in run]))

    def indices(self, values: Sequence[int] | np.ndarray) -> torch.Tensor:
        dtype = np.int64 if self._config.slot_table else np.int32
        return torch.from_numpy(np.array(values, dtype=dtype)).to(self.device)

    def read(self, slots: Sequence[int]) -> Values:
        self._flush()  # a free may poison
        return self.kv[:, self.indices(slots)].cpu().numpy()

    def write(self, slots: Sequence[int], values: Values) -> None:
        self._flush()
        self.ever_written.update(slots)
        self.kv[:, self.indices(slots)] = torch.from_numpy(values).to(self.device)

    def is_blank(self, slots: Sequence[int]) -> list[bool]:
        """For each slot, whether it holds what an unused slot does."""
        return list(same_bits(self.read(slots), self._blank))

    def allocate(self, slots: Sequence[int]) -> None:
        if self._config.lifetimes == "tracked":
            self.live.difference_update(slots)
            self._marks += [("allocate", slot) for slot in slots]

    def free(self, slots: Sequence[int]) -> None:
        if self._config.lifetimes != "untold":
            self.live.difference_update(slots)
            self._marks += [("free", slot) for slot in slots]

    def copy(self, pairs: Sequence[tuple[int, int]], *, for_fork: bool = False) -> None:
        if not pairs:
            return
        sources, targets = zip(*pairs, strict=True)
        values, live = self.read(sources), [slot in self.live for slot in sources]
        if for_fork and self._injector.fires("skipped-copy", targets):
            return
        if for_fork and self._injector.armed == "lost-copy":
            values = self._keep_stale(targets, values, live, slice(None))
        self._land(targets, values, live)
        self.canary.copy(self.indices(sources), self.indices(targets))

    def offload(self, slots: Sequence[int]) -> HostCopy:
        records = self.canary.save(self.indices(slots)).cpu()
        return HostCopy(self.read(slots), records, [slot in self.live for slot in slots])

    def reload(self, slots: Sequence[int], host: HostCopy) -> None:
        values = host.values
        if self._injector.armed == "stale-layer":
            layer = self._injector.random.randrange(len(values))
            values = self._keep_stale(slots, values, host.live, slice(layer, layer + 1))
        self._land(slots, values, host.live)
        self.canary.restore(self.indices(slots), host.records)

    def adopt(self, slots: Sequence[int], values: Values, records: torch.Tensor) -> None:
        """The canary takes these on trust."""
        self._land(slots, values, [True] * len(slots))
        self.canary.restore(self.indices(slots), records, check_bytes=False)

    def _land(self, slots: Sequence[int], values: Values, live: list[bool]) -> None:
        self.write(slots, values)
        self.live.difference_update(slots)
        self.live.update(slot for slot, is_live in zip(slots, live, strict=True) if is_live)

    def _keep_stale(self, slots: Sequence[int], values: Values, live: list[bool], layers: slice) -> Values:
        """Leave `layers` of `slots` as they are, provided that this changes a live slot."""
        stale = values.copy()
        stale[layers] = self.read(slots)[layers]
        changed = [slots[i] for i in np.flatnonzero(np.array(live) & ~same_bits(stale, values)).tolist()]
        if not changed:
            return values
        self._injector.fire(changed)
        return stale
