"""Recomputation in continuous batching, beyond the contract suite. `check_clean` counts it in every mode."""

import copy
import threading
from unittest import mock

import pytest
import torch
from integrations.transformers import faults
from integrations.transformers.rig import CPU, KINDS, PROMPTS, ROOMY, Setup, decoding, generate, running_on, tiny_model
from transformers.generation.continuous_batching import model_runner
from transformers.generation.continuous_batching.continuous_api import (
    ContinuousBatchingManager,
    ContinuousBatchProcessor,
)

from kvcanary import Reason
from kvcanary.integrations.transformers import attach
from kvcanary.integrations.transformers.finished import FinishedRequests
from kvcanary.serving.recompute import planner

PROMPT = list(range(1, 13))


def mask_that_hides_the_first_keys():
    """Every table is right, and the cache keeps just what it is given."""

    def compute(original, runner, model, inputs):
        masks = inputs["attention_mask"]
        for mask in masks.values() if isinstance(masks, dict) else [masks]:
            if inputs["input_ids"].shape[1] == 1:
                mask[..., :3] = torch.finfo(mask.dtype).min if mask.is_floating_point() else False
        original(runner, model, inputs)

    return faults.wrapped(model_runner.ModelRunner, "compute_batch", compute)


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_attention_mask_is_found(kind):
    with mask_that_hides_the_first_keys(), attach("log") as canary:
        generate(Setup(kind), prompts=[PROMPT])
    (violation,) = canary.report().violations
    assert (violation.reason, violation.request_id) == (Reason.RECOMPUTE_MISMATCH, "req_0")
    assert (violation.layer, violation.origin) == (1, "decode")


def test_a_request_that_was_reported_is_not_reported_again():
    with faults.shifted_positions(), attach("log") as canary:
        generate(Setup(), prompts=[PROMPT])
    report = canary.report()
    assert {violation.reason for violation in report.violations} == {Reason.WRONG_POSITION}
    assert report.notes == ("requests not recomputed: 1 that were already reported",)


def reruns_only_in_the_callers_thread():
    def recompute(original, *arguments):
        if threading.current_thread() is threading.main_thread():
            original(*arguments)

    return faults.wrapped(FinishedRequests, "recompute", recompute)


def test_the_callers_autocast_does_not_reach_a_rerun():
    """It never reached the engine's thread."""
    with reruns_only_in_the_callers_thread(), attach() as canary, torch.autocast("cpu", torch.bfloat16):
        generate(Setup(), prompts=[PROMPT])
    assert canary.report().requests_recomputed == 1


def test_a_request_whose_hook_has_gone_by_its_turn_is_left_out():
    model = tiny_model("full")
    with reruns_only_in_the_callers_thread(), running_on(CPU), attach() as canary:
        manager = model.init_continuous_batching(decoding(), Setup().config())
        with model.model.layers[0].mlp.register_forward_hook(lambda module, arguments, output: output + 3):
            manager.add_request(PROMPT)
            manager.start()
            assert manager.get_result(timeout=60)
        manager.stop()
    assert canary.report().notes == ("requests not recomputed: 1 whose model's hooks changed before their turn",)


def steps_of_reruns():
    steps = []

    def batch(original, finished, reruns):
        steps.append(finished._guard.steps)
        return original(finished, reruns)

    with faults.wrapped(FinishedRequests, "batch", batch), running_on(CPU), attach() as canary:
        config = Setup().config(max_running=2)  # so that they end at different steps
        manager = tiny_model("full").init_continuous_batching(decoding(), config)
        manager.add_requests(PROMPTS)
        manager.start()
        assert all(manager.get_result(timeout=60) for _ in PROMPTS)
        manager.stop()
    assert canary.report().requests_recomputed == len(PROMPTS)
    return steps, canary.report().steps


def test_reruns_wait_until_the_engine_is_idle():
    steps, last = steps_of_reruns()
    assert set(steps) == {last}


def test_a_busy_engine_makes_time_for_reruns_that_are_due():
    with mock.patch.object(planner, "_DUE_FORWARDS", 1):
        steps, last = steps_of_reruns()
    assert steps[0] < last


def test_no_rerun_uses_up_the_time_for_which_a_caller_joins_the_engine():
    threads = []

    def batch(original, finished, reruns):
        threads.append(threading.current_thread())
        return original(finished, reruns)

    def join(original, manager, *args, **kwargs):
        is_joining.set()
        original(manager, *args, **kwargs)

    def update_batch(original, processor):
        is_busy.set()
        assert is_joining.wait(60)
        original(processor)

    is_busy, is_joining = threading.Event(), threading.Event()
    with (
        faults.wrapped(FinishedRequests, "batch", batch),
        faults.wrapped(ContinuousBatchingManager, "join", join),
        faults.wrapped(ContinuousBatchProcessor, "update_batch", update_batch),
        attach(),
    ):
        manager = tiny_model("full").init_continuous_batching(decoding(), Setup().config())
        manager.add_request(PROMPT)
        manager.start()
        assert is_busy.wait(60)
        manager.stop()
    assert threads == [threading.current_thread()]


def test_weights_that_change_under_a_waiting_rerun_raise_no_alarm():
    def recompute(original, finished, *arguments):
        model.model.layers[0].self_attn.v_proj.weight.data.add_(1)
        original(finished, *arguments)

    model = copy.deepcopy(tiny_model("full"))
    with running_on(CPU), faults.wrapped(FinishedRequests, "recompute", recompute), attach() as canary:
        model.generate_batch([PROMPT], decoding(), Setup().config(num_pages=ROOMY), progress_bar=False)
    assert canary.report().notes == ("requests not recomputed: 1 whose weights changed before their turn",)
