"""A step's device time with digests on and no KV, beside SGLang's where that is installed."""

from dataclasses import replace

import peer
import pytest
import torch
from shapes import SHAPES, Shape, Workbench
from timing import captured, device_times, kernel_times, microseconds, read_peak, step

from kvcanary import Reason, kernels, reference
from kvcanary.kernels.tuning import current_tuning, tuned


def assert_catches_a_fault(bench, canary, replay):
    """The very graph that was timed must have been clean, and must see a bad table entry."""
    canary.assert_clean()
    prefix, table = bench.shape.prefix_lens[-1], bench.batch.req_to_token
    column = max(prefix - 20, 0) // bench.batch.page_size
    good = table[-1, column].clone()
    table[-1, column] = 0
    replay()
    table[-1, column] = good
    reasons = {violation.reason for violation in canary.report().violations if violation.row == len(table) - 1}
    assert (Reason.RESERVED_SLOT if prefix else Reason.WRITE_SLOT_MISMATCH) in reasons


def time_step(bench):
    canary = bench.canary()
    replay = captured(lambda: step(canary, bench.batch))
    samples = device_times(replay)
    assert_catches_a_fault(bench, canary, replay)
    return samples


def profile(bench):
    """Each kernel's time with no overlap, and its memory floor."""
    with tuned(replace(current_tuning(), overlap=False)):
        canary = bench.canary()
    times = kernel_times(captured(lambda: step(canary, bench.batch)))
    sizes = bench.shape.floor_bytes()
    if "write" not in times:  # a short step's first launch does that too
        sizes["begin"] += sizes.pop("write")
    floors = {name: size / read_peak(bench.device) * 1e6 for name, size in sizes.items()}
    return {f"{name}_us": times[name] for name in floors} | {f"{name}_floor_us": floors[name] for name in floors}


@pytest.mark.parametrize("name", SHAPES)
def test_step(name, measure, tiny, kvcanary_device):
    bench = Workbench(SHAPES[name].shrunk() if tiny else SHAPES[name], kvcanary_device)
    samples = time_step(bench)
    extra = profile(bench) if kvcanary_device.type == "cuda" else {}
    if peer.installed():
        other = peer.Peer(bench)
        extra["sglang_us"] = microseconds(device_times(captured(other.step)))
        extra["speedup"] = extra["sglang_us"] / microseconds(samples)
        assert other.violations() == 0
    measure(samples, **extra)


@pytest.mark.parametrize("grows", ["prefixes", "requests", "new tokens"])
def test_growth_at_ten_times_the_size(grows, measure, tiny, kvcanary_device):
    unit = 4 if tiny else 256
    shapes = {
        "prefixes": lambda times: Shape((16 * unit * times,) * unit),
        "requests": lambda times: Shape((unit,) * (16 * unit * times)),
        "new tokens": lambda times: Shape((0,), 64 * unit * times),
    }
    small, large = (time_step(Workbench(shapes[grows](times), kvcanary_device)) for times in (1, 10))
    measure(large, growth=microseconds(large) / microseconds(small))


def test_the_plan_alone(measure, tiny, kvcanary_device):
    """It is too small a part of any step for the gate to see it slow down there."""
    size, generator = 40 if tiny else 40960, torch.Generator().manual_seed(0)
    lengths = torch.randint(128, (2, size), generator=generator).to(kvcanary_device)
    arguments = {
        "req_pool_indices": torch.arange(size, device=kvcanary_device),
        "prefix_lens": lengths[0],
        "extend_seq_lens": lengths[1],
        "req_to_token": torch.zeros((size, 256), dtype=torch.int32, device=kvcanary_device),
        "num_tokens": int(lengths[1].sum()),
    }
    kinds = {"verify_plan": kernels.VerifyPlan, "write_plan": kernels.WritePlan}
    ours, expected = ({name: kind.allocate(size, kvcanary_device) for name, kind in kinds.items()} for _ in range(2))
    samples = device_times(captured(lambda: kernels.launch_plan_offsets_kernel(**arguments, **ours)))
    reference.launch_plan_offsets_kernel(**arguments, **expected)
    for name in kinds:
        torch.testing.assert_close(vars(ours[name]), vars(expected[name]))
    measure(samples)
