"""kvcanary's own properties: what `kvcanary fuzz` checks when it is given no target."""

import sys
from dataclasses import replace
from functools import partial

import torch

from kvcanary import validation
from kvcanary.configure import triton_obstacle

from .._engines.simulations import check_simulation, faulty_simulations, healthy_simulations, simulation_situations
from .._forward.batches import Lengths, batch_edges, prefix_extend_lengths
from .._forward.capacity_configs import (
    capacity_configs,
    capacity_edges,
    invalid_capacity_configs,
)
from .._forward.faults import fault_edges, faults
from .._forward.invalid_batches import invalid_batches
from .._forward.kv_layouts import kv_layouts, layout_edges
from .._forward.lifetimes import lifetimes
from .._forward.limits import log_cases, long_cases, plan_cases, token_cases, window_cases
from .._forward.steps import step_edges, steps
from .._forward.swarms import swarm
from .._fuzz.suite import FromSeed, Property, Suite, WorkerConfig
from .._transport.pools import check_invalid_pool_config, check_pool, invalid_pool_configs, pool_cases, pool_edges
from .goals import GOALS, lifetime_goals, log_goals, long_goals, wide_goals
from .oracles.arithmetic import (
    check_capacities,
    check_invalid_batch,
    check_invalid_capacities,
    check_layout,
    check_plan,
)
from .oracles.differential import subject_backend
from .oracles.kernel_checks import check_fault, check_lifetimes, check_step
from .oracles.limit_checks import check_large_plan, check_log, check_long, check_tokens, check_windows
from .oracles.wide_checks import check_wide
from .plan import planned_wide
from .plan.calls import (
    planned_lifetimes,
    planned_logs,
    planned_long,
    planned_plans,
    planned_steps,
    planned_tokens,
    planned_windows,
)

_CPU_MEMBERS, _GPU_MEMBERS = 150, 2000


def _length_edges(lengths: Lengths) -> set[str]:
    return batch_edges(lengths.as_batch())


_PORTABLE = [
    Property("healthy steps", lambda: steps(garbage=False), check_step, 10, step_edges, planned_steps),
    Property("planted faults", faults, check_fault, 8, fault_edges),
    Property("garbage indices", lambda: steps(garbage=True), check_step, 16, step_edges),
    Property("slot lifetimes", lifetimes, check_lifetimes, 12, lifetime_goals, planned_lifetimes),
    Property("kv layouts", kv_layouts, check_layout, 6, layout_edges),
    Property("plans", prefix_extend_lengths, check_plan, 1, _length_edges),
    Property("capacities", capacity_configs, check_capacities, 1, capacity_edges),
    Property("capacity errors", invalid_capacity_configs, check_invalid_capacities, 1),
    Property("batch errors", invalid_batches, check_invalid_batch, 1),
    Property("healthy engines", healthy_simulations, check_simulation, 6, simulation_situations),
    Property("faulty engines", faulty_simulations, check_simulation, 6, simulation_situations),
]
_OF_THE_KERNELS = [
    Property("wide batches", FromSeed(partial(swarm, _CPU_MEMBERS)), check_wide, 100, wide_goals, planned_wide),
    Property("long batches", long_cases, check_long, 3, long_goals, planned_long),
    Property("large plans", plan_cases, check_large_plan, 3, planned=planned_plans),
    Property("token tables", token_cases, check_tokens, 2, planned=planned_tokens),
    Property("window lists", window_cases, check_windows, 2, planned=planned_windows),
    Property("violation log", log_cases, check_log, 2, log_goals, planned_logs),
]
_LINUX_ONLY = [
    Property("transport pools", pool_cases, check_pool, 1, pool_edges),
    Property("pool errors", invalid_pool_configs, check_invalid_pool_config, 1),
]
_HERE = _OF_THE_KERNELS * (subject_backend() == "triton") + _PORTABLE + _LINUX_ONLY * (sys.platform == "linux")
PROPERTIES = {each.name: each for each in _HERE}


def own_suite(job: WorkerConfig, device: torch.device) -> Suite:
    properties = list(PROPERTIES.values())
    if subject_backend() == "reference":
        properties = [
            replace(each, planned=lambda random, device: (), situations=lambda case: ()) for each in properties
        ]
        return Suite(properties, f"the reference alone on {device}: {triton_obstacle(device)}", ["the Triton kernels"])
    if obstacle := triton_obstacle(device):
        raise validation.error(f"the kernels cannot run on {device}: {obstacle}")
    from kvcanary.kernels import launch
    from kvcanary.kernels.triton_backend import all_variants

    # Workers compile a share each, and then find the others' in Triton's cache.
    launch.load(all_variants()[job.index :: job.count], device)
    launch.load(all_variants(), device)
    where = "interpreted on the CPU" if launch.INTERPRETED else f"compiled for {torch.cuda.get_device_name(device)}"
    if device.type == "cuda":  # where a victim costs microseconds, and not milliseconds
        wider = FromSeed(partial(swarm, _GPU_MEMBERS))
        properties = [replace(each, cases=wider) if each.check is check_wide else each for each in properties]
    return Suite(properties, f"Triton {launch.VERSION} kernels, {where}", GOALS)
