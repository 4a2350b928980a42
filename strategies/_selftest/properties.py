"""kvcanary's own properties: what `kvcanary fuzz` checks when it is given no target."""

import sys
from dataclasses import replace
from functools import partial

import torch

from kvcanary import validation
from kvcanary.configure import triton_obstacle

from .._engines.simulations import check_simulation, faulty_simulations, healthy_simulations, simulation_situations
from .._forward.batches import Lengths, batch_situations, prefix_extend_lengths
from .._forward.capacity_configs import capacity_configs, capacity_situations, invalid_capacity_configs
from .._forward.invalid_batches import invalid_batches
from .._forward.kv_layouts import kv_layouts, layout_situations
from .._fuzz.suite import FromSeed, Property, Suite, WorkerConfig
from .._transport.pools import check_invalid_pool_config, check_pool, invalid_pool_configs, pool_cases, pool_situations
from .lifetimes import lifetimes
from .limits import log_cases, long_cases, plan_cases, token_cases, window_cases
from .oracles.arithmetic import (
    check_capacities,
    check_invalid_batch,
    check_invalid_capacities,
    check_layout,
    check_plan,
)
from .oracles.differential import subject_backend
from .oracles.lifetime_checks import check_lifetimes
from .oracles.limit_checks import check_large_plan, check_log, check_long, check_tokens, check_windows
from .oracles.step_checks import check_step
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
from .random_steps import random_step
from .receipts import check_receipts, planned_receipts, receipt_cases
from .recomputation import check_recomputation, recompute_cases
from .situations import SITUATIONS, lifetime_situations, log_situations, long_situations, step_situations
from .steps import fault_steps, garbage_steps, healthy_steps, range_steps, state_steps

# The most requests in a random step. On a GPU a victim costs microseconds, and not milliseconds.
_CPU_REQUESTS, _GPU_REQUESTS = 150, 2000


def _length_situations(lengths: Lengths) -> set[str]:
    return batch_situations(lengths.as_batch())


def _wide_batches(most_requests: int) -> Property:
    cases = FromSeed(partial(random_step, most_requests))
    return Property("wide batches", cases, check_step, 100, step_situations, planned_wide)


_PORTABLE = [
    Property("healthy steps", healthy_steps, check_step, 8, step_situations, planned_steps),
    Property("planted faults", fault_steps, check_step, 7, step_situations),
    Property("garbage indices", garbage_steps, check_step, 15, step_situations),
    Property("ranges", range_steps, check_step, 3, step_situations),
    Property("states", state_steps, check_step, 3, step_situations),
    Property("slot lifetimes", lifetimes, check_lifetimes, 12, lifetime_situations, planned_lifetimes),
    Property("kv layouts", kv_layouts, check_layout, 6, layout_situations),
    Property("recomputed KV", recompute_cases, check_recomputation, 1),
    Property("plans", prefix_extend_lengths, check_plan, 1, _length_situations),
    Property("capacities", capacity_configs, check_capacities, 1, capacity_situations),
    Property("capacity errors", invalid_capacity_configs, check_invalid_capacities, 1),
    Property("batch errors", invalid_batches, check_invalid_batch, 1),
    Property("healthy engines", healthy_simulations, check_simulation, 6, simulation_situations),
    Property("faulty engines", faulty_simulations, check_simulation, 6, simulation_situations),
]
_OF_THE_KERNELS = [
    _wide_batches(_CPU_REQUESTS),
    Property("long batches", long_cases, check_long, 3, long_situations, planned_long),
    Property("large plans", plan_cases, check_large_plan, 3, planned=planned_plans),
    Property("token tables", token_cases, check_tokens, 2, planned=planned_tokens),
    Property("window lists", window_cases, check_windows, 2, planned=planned_windows),
    Property("receipts", receipt_cases, check_receipts, 2, planned=planned_receipts),
    Property("violation log", log_cases, check_log, 2, log_situations, planned_logs),
]
_LINUX_ONLY = [
    Property("transport pools", pool_cases, check_pool, 1, pool_situations),
    Property("pool errors", invalid_pool_configs, check_invalid_pool_config, 1),
]
PROPERTIES = {
    each.name: each
    for each in (
        *(_OF_THE_KERNELS if subject_backend() == "triton" else ()),
        *_PORTABLE,
        *(_LINUX_ONLY if sys.platform == "linux" else ()),
    )
}


def own_suite(config: WorkerConfig, device: torch.device) -> Suite:
    properties = list(PROPERTIES.values())
    if subject_backend() == "reference":
        properties = [
            replace(each, planned=lambda random, device: (), situations=lambda case: ()) for each in properties
        ]
        return Suite(properties, f"the reference alone on {device}: {triton_obstacle(device)}", ["the Triton kernels"])
    if obstacle := triton_obstacle(device):
        raise validation.error(f"the kernels cannot run on {device}: {obstacle}")
    from kvcanary.kernels import launch
    from kvcanary.kernels.catalogue import all_variants
    from kvcanary.kernels.compiling import compile_together

    if not launch.INTERPRETED:
        compile_together(all_variants(), config.count, device)
    launch.load(all_variants(), device)
    where = "interpreted on the CPU" if launch.INTERPRETED else f"compiled for {torch.cuda.get_device_name(device)}"
    if device.type == "cuda":
        properties = [_wide_batches(_GPU_REQUESTS) if each.name == "wide batches" else each for each in properties]
    return Suite(properties, f"Triton {launch.VERSION} kernels, {where}", SITUATIONS)
