"""The engine's GPU-only modes, for real, on the Triton backend."""

import pytest
import torch
from integrations.transformers import faults
from integrations.transformers.checks import check_caught, check_clean
from integrations.transformers.rig import EVERY_CHECK, PROMPTS, Setup, decoding, tiny_model

from kvcanary import Reason
from kvcanary.integrations.transformers import attach

pytestmark = pytest.mark.gpu

GRAPHS = {"graphs": True}
ASYNC = {"graphs": True, "asynchronous": True}


@pytest.mark.parametrize(
    ("setup", "samples"),
    [
        pytest.param(Setup(), 1, id="eager"),
        pytest.param(Setup(**GRAPHS), 2, id="graphs-forks"),
        pytest.param(Setup(**ASYNC), 1, id="async"),
        pytest.param(Setup(**GRAPHS, offload=True), 1, id="graphs-offload"),
        pytest.param(Setup("sliding", **ASYNC), 1, id="sliding-async"),
        pytest.param(Setup("hybrid", **GRAPHS), 2, id="hybrid-graphs-forks"),
        pytest.param(Setup("hybrid", **ASYNC, offload=True), 1, id="hybrid-async-offload"),
    ],
)
def test_clean(setup, samples, kvcanary_device):
    check_clean(setup, kvcanary_device, samples)


@pytest.mark.parametrize(
    ("fault", "reason", "setup"),
    [
        pytest.param(faults.flipped_bit, Reason.KV_CHANGED, Setup(**ASYNC), id="bit-async"),
        pytest.param(faults.swapped_reads, Reason.MISPLACED, Setup(**GRAPHS), id="reads-graphs"),
        pytest.param(faults.stale_reload, Reason.KV_CHANGED, Setup(offload=True), id="reload"),
        pytest.param(faults.ring_off_by_one, Reason.MISPLACED, Setup("hybrid", **ASYNC), id="ring-hybrid-async"),
    ],
)
def test_caught(fault, reason, setup, kvcanary_device):
    check_caught(fault(), reason, setup, kvcanary_device)


def test_generate_batch_gives_the_pool_back(kvcanary_device):
    model, config = tiny_model("full", kvcanary_device), Setup().config(num_pages=1 << 18)
    pool_bytes = (1 << 18) * 4 * 256  # pages, tokens a page, bytes a token; well above cuBLAS's workspace
    with attach(**EVERY_CHECK) as canary:
        before = torch.cuda.memory_allocated(kvcanary_device)
        model.generate_batch(PROMPTS, decoding(), config)
        assert torch.cuda.memory_allocated(kvcanary_device) - before < pool_bytes
    canary.assert_clean()
