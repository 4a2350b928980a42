"""What SGLang's driver has its rig run inside the engine's processes."""

from unittest import mock

import torch
from integrations.contract.driver import BREAKDOWN, FACTORS_OF_V, scale_the_next_v


def broken_canary(runner, forward, own, other):
    """On a GPU, a decode step replays a graph, and never calls `Canary.step`."""
    mock.patch("kvcanary.integrations.sglang.steps.DecodeSteps.begin", side_effect=MemoryError(BREAKDOWN)).start()


def nan_written(runner, forward, own, other):
    scale_the_next_v(runner.model, own, FACTORS_OF_V["nan_written"])


def wrong_kv_written(runner, forward, own, other):
    scale_the_next_v(runner.model, own, FACTORS_OF_V["wrong_kv_written"])


def nan_in_the_dummy_slot(runner, forward, own, other):
    runner.token_to_kv_pool.v_buffer[-1][0] = torch.nan
