"""Steps with every check on, over Llama-3-8B's pool and Qwen3-Next's recurrent states."""

import gc
import time

import pytest
import torch
from shapes import Shape, Workbench
from timing import captured, device_times, microseconds, read_peak, step

from kvcanary import Batch, Canary, CanaryLaunchCapacities, Reason, StateBatch

SHAPES = {"1x0+4096": Shape((0,), 4096), "1x0+16384": Shape((0,), 16384), "64x4096+1": Shape((4096,) * 64)}


@pytest.fixture(autouse=True)
def _settled(tiny):
    """A benchmark that starts just after tens of GiB were handed back to the driver can read 15% slower."""
    yield
    gc.collect()
    if not tiny:
        torch.cuda.empty_cache()
        time.sleep(1)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("name", SHAPES)
def test_every_check_on(name, layout, measure, tiny, kvcanary_device):
    bench = Workbench(SHAPES[name].shrunk() if tiny else SHAPES[name], kvcanary_device)
    kv = bench.llama_pool(layout, layers=2 if tiny else 32)
    batch = Batch(**bench.arguments, expected_tokens=bench.batch.input_ids.clone())
    canary, bare = bench.canary(kv=kv, track_allocations=True, check_unowned=True, poison=True), bench.canary()
    canary.write(batch)  # no forward runs here, so a first use of these slots would rightly be found unwritten
    replay = captured(lambda: step(canary, batch))
    samples = device_times(replay)
    canary.assert_clean()

    # The fingerprint's time is what KV adds to the step.
    added = microseconds(samples) - microseconds(device_times(captured(lambda: step(bare, batch))))
    report = canary.report()
    read = (bench.shape.tokens + report.entries_audited // report.steps) * sum(view.row_bytes for view in kv)
    floor = read / read_peak(kvcanary_device) * 1e6

    kv[-1].tensor.view(torch.int16).bitwise_xor_(1)
    kv[0].write(batch.out_cache_loc[-1:], torch.full((), torch.nan, dtype=torch.bfloat16, device=kvcanary_device))
    replay()
    expected = {Reason.NON_FINITE} | ({Reason.KV_CHANGED} if bench.shape.entries else set())
    assert {violation.reason for violation in canary.report().violations} == expected
    measure(
        samples,
        fingerprint_us=added,
        fingerprint_floor_us=floor,
        share_of_read_peak=floor / added,
        read_peak_tb_per_s=read_peak(kvcanary_device) / 1e12,
    )


def test_state_step(measure, tiny, kvcanary_device):
    """The samples alone."""
    measure_states(measure, tiny, kvcanary_device, check_state_writes=False)


def test_state_step_with_its_writes_checked(measure, tiny, kvcanary_device):
    """The default. Two small launches stand in for the forward, and are timed too."""
    measure_states(measure, tiny, kvcanary_device, check_state_writes=True)


def measure_states(measure, tiny, kvcanary_device, check_state_writes):
    requests, layers, heads = (2, 2, 1) if tiny else (64, 36, 32)
    with kvcanary_device:
        convolutions = torch.randn(layers, requests, 256 * heads, 3, dtype=torch.bfloat16)
        temporal = torch.randn(layers, requests, heads, 128, 128)
        slots, lengths = torch.arange(requests), torch.ones(requests, dtype=torch.int64)
        common = {"req_pool_indices": slots, "extend_seq_lens": lengths, "out_cache_loc": slots}
        common["input_ids"] = input_ids = slots + 1
        common["carried_digests"] = torch.zeros(requests, 1, 2, dtype=torch.int64)
    capacities = CanaryLaunchCapacities.from_args(
        req_to_token_pool_size=requests, max_seq_len_per_req=1, pool_slot_count=requests
    )
    canary = Canary(
        num_slots=requests,
        capacities=capacities,
        kv=[*convolutions, *temporal],
        mode="log",
        backend="triton",
        check_state_writes=check_state_writes,
    )
    step(canary, StateBatch(prefix_lens=lengths - 1, state_slots=-lengths, **common))
    batch = StateBatch(prefix_lens=(prefix_lens := lengths.clone()), state_slots=slots, **common)

    def decode():
        if check_state_writes:
            input_ids.add_(1)
        with canary.step(batch):
            if check_state_writes:
                temporal[0, :, 0, 0, 0].add_(1)
        prefix_lens.add_(1)  # timed too: a state is good for one step

    samples = device_times(replay := captured(decode))
    canary.assert_clean()
    temporal[-1, -1] = temporal[-1, 0]
    replay()
    assert [(each.reason, each.slot) for each in canary.report().violations] == [(Reason.KV_CHANGED, requests - 1)]
    measure(samples, state_mib=sum(view.row_bytes for view in canary.kv) / 2**20)
