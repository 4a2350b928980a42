"""Where a run starts, for more entries than a test's batch could hold."""

import pytest
import torch

tl = pytest.importorskip("triton.language", reason="Triton is not available on this platform")

from kvcanary.kernels import launch  # noqa: E402
from kvcanary.kernels.arguments import I64, Words, WorkArgs  # noqa: E402
from kvcanary.kernels.workspace import run_start  # noqa: E402


@launch.Kernel
def start_kernel(work: WorkArgs, total: I64, out: Words) -> None:
    tl.store(out, run_start(work, total))


@pytest.mark.parametrize("total", [1, 2**31 - 1, 2**31, 3 * 2**44 + 12345])
@pytest.mark.parametrize("step", [1, 2**40 + 7])
def test_the_start_is_a_golden_fraction_of_the_total(total, step, kvcanary_device):
    words = torch.tensor([step, -1], device=kvcanary_device)
    (run,) = launch.load([start_kernel.variant()], kvcanary_device)
    run(1, launch.stream_getter(kvcanary_device)(), WorkArgs(words.data_ptr(), 0, 0, 0), total, words[1:].data_ptr())
    assert int(words[1]) == total * (step * 0x9E3779B97F4A7C15 % 2**64 >> 33) >> 31
