"""What the canary and the harness cost on the host, and in memory."""

import itertools
import time
from random import Random

import peer
import pytest
import torch
from hypothesis import given, settings
from shapes import SHAPES, Shape, Workbench
from timing import HOST_TOLERANCE, host_times, microseconds, step

from kvcanary import Batch, Canary, CanaryLaunchCapacities
from kvcanary.strategies._selftest.properties import PROPERTIES
from kvcanary.strategies._selftest.random_steps import random_step


def test_eager_step(measure, tiny, kvcanary_device):
    bench = Workbench(Shape((40 if tiny else 512,) * 64), kvcanary_device)
    canary, rounds, calls = bench.canary(), *((2, 2) if tiny else (40, 50))
    samples = host_times(lambda: step(canary, Batch(**bench.arguments)), rounds, calls)
    assert canary.report().steps == (rounds + 1) * calls
    canary.assert_clean()
    extra = {}
    if peer.installed():
        extra["sglang_us"] = microseconds(host_times(peer.Peer(bench).step, rounds, calls))
        extra["speedup"] = extra["sglang_us"] / microseconds(samples)
    measure(samples, tolerance=HOST_TOLERANCE, **extra)


def test_construction_and_memory(measure, tiny, kvcanary_device):
    num_slots = 1 << (10 if tiny else 22)
    capacities = CanaryLaunchCapacities.from_args(
        req_to_token_pool_size=256, max_seq_len_per_req=8192, pool_slot_count=num_slots
    )

    def build():
        return Canary(num_slots=num_slots, capacities=capacities, device=kvcanary_device)

    samples, extra = host_times(build, rounds=9, calls=1), {}
    if kvcanary_device.type == "cuda":
        before = torch.cuda.memory_allocated()
        canary = build()
        used = torch.cuda.memory_allocated() - before
        extra = {"bytes_per_slot": used / num_slots, "workspace_bytes": used - 32 * canary.num_slots}
        assert 0 <= extra["workspace_bytes"] < 1 << 20
    measure(samples, tolerance=2 * HOST_TOLERANCE, **extra)


@pytest.mark.parametrize("name", ["32x4096+128", "1x0+4096"])
def test_reference_on_a_cpu(name, measure, tiny):
    bench = Workbench(SHAPES[name].shrunk() if tiny else SHAPES[name], torch.device("cpu"))
    canary, threads = bench.canary(), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        samples = host_times(lambda: step(canary, bench.batch), rounds=2 if tiny else 9, calls=1)
    finally:
        torch.set_num_threads(threads)
    canary.assert_clean()
    measure(samples, tolerance=2 * HOST_TOLERANCE)


@pytest.mark.parametrize("name", ["healthy steps", "planted faults"])
def test_harness_case(name, measure, tiny, kvcanary_device):
    """Drawing a case, building it twice, running both backends and comparing them."""
    stamps = [time.perf_counter()]

    @settings(max_examples=2 if tiny else 100, derandomize=True, database=None)
    @given(PROPERTIES[name].cases())
    def run(case):
        PROPERTIES[name].run(case, kvcanary_device)
        stamps.append(time.perf_counter())

    run()
    samples = [after - before for before, after in itertools.pairwise(stamps)]
    measure(samples, tolerance=2 * HOST_TOLERANCE, cases_per_second=1e6 / microseconds(samples))


def test_harness_victims(measure, tiny, kvcanary_device):
    """Wide cases as a campaign draws them, in one process. Each sample is one pass over the same cases."""
    members = 12 if tiny else 2000 if kvcanary_device.type == "cuda" else 150
    samples, planted = [], 0
    for _ in range(2 if tiny else 3):
        began = time.perf_counter()
        cases = (random_step(members, Random(seed)) for seed in range(2 if tiny else 3))
        planted = sum(PROPERTIES["wide batches"].run(case, kvcanary_device)["planted faults"] for case in cases)
        samples.append(time.perf_counter() - began)
    measure(samples, tolerance=2 * HOST_TOLERANCE, planted_faults_per_second=planted * 1e6 / microseconds(samples))
