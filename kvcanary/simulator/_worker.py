"""The device side: forwards run in the order planned, and reloads and arrivals land when they are told to."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kvcanary import Batch, StateBatch

from ._arrivals import Shipment, SimulatedArrivals
from ._attention import WrongRead, attend, load_states, new_states
from ._behaviours import BehaviourSpotter
from ._config import Blueprint
from ._faults import FaultInjector
from ._memory import HostCopy, Memory
from ._model import kv_values
from ._pages import PagePool
from ._plan import Plan
from ._sample import SINKS, Sample
from ._states import skip_a_state, zero_new_states
from ._tamper import tamper_with_output, tamper_with_prefix


@dataclass(frozen=True)
class _Reload:
    owner: Sample
    pages: list[int]
    land: Callable[[], None]


class SimulatedWorker:
    def __init__(
        self, config: Blueprint, memory: Memory, pool: PagePool, injector: FaultInjector, reached: set[str]
    ) -> None:
        self._config, self.memory, self._pool, self._injector, self._reached = config, memory, pool, injector, reached
        self._spotter = BehaviourSpotter(config, memory, reached)
        self.arrivals = None if config.arrivals == "none" else SimulatedArrivals(config, memory, injector, reached)
        self.queue: deque[Plan] = deque()
        self.reloads: list[_Reload] = []
        self.steps = 0
        self.wrong_reads: list[WrongRead] = []
        self.most_entries = 0  # prefix entries in one forward

    @property
    def next_step(self) -> int:
        """The step of the next plan."""
        return self.steps + len(self.queue)

    def synchronize(self) -> bool:
        """Finish all queued work. Return whether there was any."""
        busy = bool(self.queue or self.reloads)
        while self.queue:
            self.run_next()
        while self.reloads:
            self.land_reload(0)
        return busy

    def start_reload(self, owner: Sample, pages: list[int], host: HostCopy) -> None:
        def land() -> None:
            self._reached.add("offload")
            self.memory.reload(self._config.slots_of(*pages), host)

        self._pool.pin(pages)
        self.reloads.append(_Reload(owner, pages, land))

    def start_arrival(self, owner: Sample, pages: list[int], shipments: list[Shipment]) -> None:
        def land() -> None:
            assert self.arrivals
            self.arrivals.land(owner.request.id, shipments, self.steps)

        self._pool.pin(pages)
        self.reloads.append(_Reload(owner, pages, land))

    def pending_reload(self, owner: Sample) -> list[int]:
        """The slots that `owner` is still waiting for."""
        return [slot for job in self.reloads if job.owner is owner for slot in self._config.slots_of(*job.pages)]

    def land_reload(self, index: int) -> None:
        job = self.reloads.pop(index)
        job.land()
        self._pool.unpin(job.pages)

    def run_next(self) -> None:
        plan, memory, step = self.queue.popleft(), self.memory, self.steps
        planning, self._injector.now = self._injector.now, step
        round_up = step % 2 == 1
        self._spotter.observe(plan, round_up)
        memory.copy(plan.copies, for_fork=True)
        zero_new_states(plan, memory, self._injector, self._reached)
        tamper_with_prefix(plan, self._config, self._pool, memory, self._injector)
        self.most_entries = max(self.most_entries, len(plan.prefix_slots))
        self.steps += 1
        with memory.canary.step(*(self._batch(plan, group) for group in range(len(plan.batches)))):
            judge_inputs = self._config.expected_tokens
            self.wrong_reads += load_states(plan, memory, step)
            self.wrong_reads += attend(plan, memory, step, rings=True, judge_inputs=judge_inputs)
            self._write_kv(plan, round_up)
            self.wrong_reads += attend(plan, memory, step, rings=False, judge_inputs=judge_inputs)
        self._injector.now = self.steps
        memory.copy(plan.moves)
        self._pool.unpin(plan.pinned)
        self._injector.now = max(planning, self.steps)

    def _write_kv(self, plan: Plan, round_up: bool) -> None:
        entries = [entry for batch in plan.batches for entry in batch]
        writes = [
            (slot, state)
            for entry in entries
            for slot, state in zip(entry.slots, new_states(entry, entry.tokens, entry.positions), strict=True)
            if slot >= 0
        ]
        # Of several writes to one slot, any may win on a GPU, and not always the one whose record the canary keeps.
        states = dict(reversed(writes) if round_up else writes)
        if states:
            slots, values = list(states), kv_values(list(states.values()), round_up)
            tamper_with_output(slots, values, self._config, self.memory, self._injector)
            skip_a_state(plan, slots, values, self.memory, self._injector)
            self.memory.write(slots, values)
            self.memory.live.update(slot for slot in slots if slot != self._config.dummy)

    def _batch(self, plan: Plan, group: int) -> Batch | StateBatch:
        config, indices = self._config, self.memory.indices
        entries, table, page_size = plan.batches[group], plan.tables[group], config.sizing.page_size
        rows = [entry for entry in entries if entry.row is not None]
        if config.slot_table:
            table = (table[:, :, None] * page_size + np.arange(page_size)).reshape(len(table), -1)
        digests = [entry.stream.tracker.digest_at(entry.true_prefix_len) if entry.stream else 0 for entry in rows]
        wide_digests = torch.tensor(digests, dtype=torch.int64, device=self.memory.device)

        def per_token(name: str) -> torch.Tensor:
            return indices([value for entry in entries for value in getattr(entry, name)])

        shared: dict[str, Any] = {
            "req_pool_indices": indices([entry.row for entry in entries if entry.row is not None]),
            "prefix_lens": indices([entry.prefix_len for entry in rows]),
            "extend_seq_lens": indices([len(entry.tokens) for entry in rows]),
            "input_ids": per_token("tokens"),
            "out_cache_loc": per_token("slots"),
            "prefix_digests": wide_digests if config.digests else None,
            "positions": per_token("positions"),
            "expected_tokens": per_token("true_tokens") if config.expected_tokens else None,
            "parents": per_token("parents") if config.tree else None,
        }
        if (kind := config.groups[group]) == "state":
            return StateBatch(state_slots=indices([entry.loads for entry in rows]), **shared)
        return Batch(
            **shared,
            req_to_token=indices(table),
            pinned_lens=indices([SINKS] * len(rows)) if kind == "sinks" else None,
            page_size=1 if config.slot_table else page_size,
            sliding_window=config.window if kind in ("sliding", "sinks", "ring") else None,
            ring=kind == "ring",
        )
