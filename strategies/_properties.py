"""Everything that `kvcanary fuzz` checks, and that `kvcanary replay` can run again."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from hypothesis import strategies as st

from kvcanary.simulator import Simulation

from . import _arithmetic, _journal, _pools
from ._batch_case import BatchCase
from ._batches import Lengths, batch_edges, prefix_extend_lengths
from ._capacity_configs import (
    CapacityConfig,
    InvalidCapacityConfig,
    capacity_configs,
    capacity_edges,
    invalid_capacity_configs,
)
from ._faults import FaultCase, faults
from ._invalid_batches import InvalidBatch, invalid_batches
from ._kv_layouts import KVLayout, kv_layouts, layout_edges
from ._lifetimes import LifetimeCase, check_lifetimes, lifetime_edges, lifetimes
from ._simulations import check_simulation, faulty_simulations, healthy_simulations, simulation_edges
from ._steps import StepCase, check_fault, check_step, fault_edges, step_edges, steps


@dataclass(frozen=True)
class Property:
    name: str
    accepts: tuple[type, ...]
    cases: Callable[[], st.SearchStrategy[Any]]
    check: Callable[[Any, torch.device], None]
    edges: Callable[[Any], set[str]]
    weight: int  # its share of a campaign's time

    def run(self, case: Any, device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # so that a lost context is blamed on the case that lost it
        with _journal.pinned(case):
            self.check(case, device)


def _no_edges(case: Any) -> set[str]:
    return set()


def _length_edges(lengths: Lengths) -> set[str]:
    return batch_edges(lengths.as_batch())


# fmt: off
_PORTABLE = [
    Property("healthy steps", (StepCase, BatchCase), lambda: steps(garbage=False), check_step, step_edges, 10),
    Property("planted faults", (FaultCase,), faults, check_fault, fault_edges, 12),
    Property("garbage indices", (StepCase,), lambda: steps(garbage=True), check_step, step_edges, 12),
    Property("slot lifetimes", (LifetimeCase,), lifetimes, check_lifetimes, lifetime_edges, 6),
    Property("kv layouts", (KVLayout,), kv_layouts, _arithmetic.check_layout, layout_edges, 6),
    Property("plans", (Lengths,), prefix_extend_lengths, _arithmetic.check_plan, _length_edges, 2),
    Property("capacities", (CapacityConfig,), capacity_configs, _arithmetic.check_capacities, capacity_edges, 1),
    Property("capacity errors", (InvalidCapacityConfig,), invalid_capacity_configs,
             _arithmetic.check_invalid_capacities, _no_edges, 1),
    Property("batch errors", (InvalidBatch,), invalid_batches, _arithmetic.check_invalid_batch, _no_edges, 2),
    Property("healthy engines", (Simulation,), healthy_simulations, check_simulation, simulation_edges, 6),
    Property("faulty engines", (Simulation,), faulty_simulations, check_simulation, simulation_edges, 6),
]
_LINUX_ONLY = [
    Property("transport pools", (_pools.PoolCase,), _pools.pool_cases, _pools.check_pool, _pools.pool_edges, 2),
    Property("pool errors", (_pools.InvalidPoolConfig,), _pools.invalid_pool_configs, _pools.check_invalid_pool_config,
             _no_edges, 1),
]
# fmt: on
PROPERTIES = {each.name: each for each in _PORTABLE + (_LINUX_ONLY if sys.platform == "linux" else [])}
