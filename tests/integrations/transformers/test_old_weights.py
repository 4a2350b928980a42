"""A request that comes after the weights have changed must not read KV from before. Those in flight carry on."""

import copy
from unittest import mock

import pytest
import torch
from integrations.transformers import faults
from integrations.transformers.rig import CPU, PROMPTS, ROOMY, TIGHT, Setup, decoding, running_on, tiny_model
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor

from kvcanary import Reason
from kvcanary.integrations.transformers import attach, weights

PROMPT = [1, 2, 3, 4, 5, 6]


@pytest.fixture
def model():
    with running_on(CPU):
        yield copy.deepcopy(tiny_model("full"))


def run(model, prompts=(PROMPT,), setup=Setup(), num_pages=ROOMY):  # noqa: B008
    config = setup.config(num_pages=num_pages)
    return model.generate_batch(list(prompts), decoding(), config, progress_bar=False, persistent_manager=True)


def attention(model):
    return model.model.layers[0].self_attn


@torch.no_grad()
def an_optimisers_step(model):
    attention(model).v_proj.weight.mul_(-1)


def a_write_that_torch_does_not_count(model):
    attention(model).v_proj.weight.data.mul_(-1)


def a_new_parameter(model):
    attention(model).v_proj.weight = torch.nn.Parameter(-attention(model).v_proj.weight)


def another_adapter(model):
    attention(model).v_proj._active_adapter = ["another"]


@pytest.mark.parametrize(
    "change", [an_optimisers_step, a_write_that_torch_does_not_count, a_new_parameter, another_adapter]
)
def test_a_hit_after_a_change_is_found_once(model, change):
    with attach("log") as canary:
        run(model)
        change(model)
        run(model, [[9, 9, 9, 9, 9], PROMPT])
        run(model, [[9, 9, 9, 9, 9]])  # a hit on what the new weights computed
    (violation,) = canary.report().violations
    assert (violation.reason, violation.request_id, violation.position) == (Reason.STALE_WEIGHTS, "req_2", 0)


@pytest.mark.parametrize("change", [an_optimisers_step, a_write_that_torch_does_not_count])
def test_a_hit_after_a_change_to_a_busy_engine_is_found(model, change):
    updates = iter(range(1000))

    def update_batch(original, processor):
        original(processor)
        if next(updates) == 3:
            change(model)
            manager.add_request(PROMPT, "late")

    with attach("log") as canary, mock.patch.object(weights, "_SHARE_OF_TIME", 1):
        manager = model.init_continuous_batching(decoding(), Setup().config(num_pages=ROOMY))
        manager.add_request(PROMPT, "early")
        with faults.wrapped(ContinuousBatchProcessor, "update_batch", update_batch):
            manager.start()
            assert [manager.get_result(timeout=60).request_id for _ in range(2)] == ["early", "late"]
            manager.stop()
    assert [(each.reason, each.request_id) for each in canary.report().violations] == [(Reason.STALE_WEIGHTS, "late")]


def test_it_can_be_allowed(model):
    with attach(allow_stale_weights=True) as canary:
        run(model)
        an_optimisers_step(model)
        run(model)
    canary.assert_clean()


def test_a_prefix_cache_that_was_emptied_raises_no_alarm(model):
    with attach() as canary:
        run(model)
        an_optimisers_step(model)
        faults.empty_the_prefix_cache(model._cached_continuous_batching_manager.batch_processor.cache)
        run(model)
        run(model)
    canary.assert_clean()


@pytest.mark.parametrize("change", [an_optimisers_step, a_write_that_torch_does_not_count])
@pytest.mark.parametrize("offload", [False, True])
def test_requests_in_flight_carry_on_through_preemption(model, change, offload):
    updates = iter(range(1000))

    def update_batch(original, processor):
        original(processor)
        if next(updates) == 3:
            change(model)

    prompts = [[first, *PROMPTS[0][:3]] for first in range(10, 14)]
    with faults.wrapped(ContinuousBatchProcessor, "update_batch", update_batch), attach() as canary:
        run(model, prompts, Setup(offload=offload), TIGHT)
    assert next(updates) > 8  # they did not all fit at once
    canary.assert_clean()
