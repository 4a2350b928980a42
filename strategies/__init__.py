"""Hypothesis strategies for KV caches, and the checks that go with them.

Every strategy can be called with no arguments, and gives frozen, plain-Python cases that build their tensors later.
"""

from kvcanary.serving.traffic import ServerTraffic

from . import _case_types  # noqa: F401
from ._engines.machines import engine_machine
from ._engines.simulations import check_simulation, faulty_simulations, healthy_simulations
from ._engines.workloads import workloads
from ._forward.batch_case import BatchCase
from ._forward.batch_fields import RequestCase
from ._forward.batches import Lengths, batches, prefix_extend_lengths
from ._forward.built_step import PlantedFault
from ._forward.capacity_configs import CapacityConfig, InvalidCapacityConfig, capacity_configs, invalid_capacity_configs
from ._forward.faults import FaultCase, faults
from ._forward.invalid_batches import InvalidBatch, invalid_batches
from ._forward.kv_layouts import KVLayout, LayerCase, kv_layouts
from ._forward.placement import BatchTensors
from ._forward.ranges import RangeCase, range_batches
from ._forward.state_placement import StateTensors
from ._forward.states import StateCase, state_batches
from ._kernels.batches import attention_batches
from ._kernels.case import KernelCase
from ._kernels.checks import check_attention, check_kv_copy, check_kv_write, check_state
from ._kernels.kv_copy.case import CopyCase
from ._kernels.own_kernel import check_against_reference
from ._kernels.state.case import StateKernelCase
from ._kernels.support import supports
from ._saved.files import load_case, save_case
from ._servers.live import check_server
from ._servers.traffic import server_traffic
from ._transport.model import PoolConfig
from ._transport.pools import InvalidPoolConfig, invalid_pool_configs, pool_configs

__all__ = [
    "BatchCase",
    "BatchTensors",
    "CapacityConfig",
    "CopyCase",
    "FaultCase",
    "InvalidBatch",
    "InvalidCapacityConfig",
    "InvalidPoolConfig",
    "KVLayout",
    "KernelCase",
    "LayerCase",
    "Lengths",
    "PlantedFault",
    "PoolConfig",
    "RangeCase",
    "RequestCase",
    "ServerTraffic",
    "StateCase",
    "StateKernelCase",
    "StateTensors",
    "attention_batches",
    "batches",
    "capacity_configs",
    "check_against_reference",
    "check_attention",
    "check_kv_copy",
    "check_kv_write",
    "check_server",
    "check_simulation",
    "check_state",
    "engine_machine",
    "faults",
    "faulty_simulations",
    "healthy_simulations",
    "invalid_batches",
    "invalid_capacity_configs",
    "invalid_pool_configs",
    "kv_layouts",
    "load_case",
    "pool_configs",
    "prefix_extend_lengths",
    "range_batches",
    "save_case",
    "server_traffic",
    "state_batches",
    "supports",
    "workloads",
]
