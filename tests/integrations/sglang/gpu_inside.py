"""Runs in an engine's process, where SGLang's settings exist, on parts that are made to act as they do on a GPU."""

from types import SimpleNamespace
from unittest import mock

import torch

from kvcanary import Canary, CanaryLaunchCapacities
from kvcanary.serving.patches import HookSite, ReportingPatches

SLOTS, ROWS = 16, 4


def _canary():
    capacities = CanaryLaunchCapacities(
        per_forward_verify_capacity=SLOTS, per_forward_write_req_capacity=ROWS, per_forward_write_entry_capacity=SLOTS
    )
    return Canary(num_slots=SLOTS, capacities=capacities, reserved_slots=[0], padding_row=0, device="cpu")


def _survey(*kinds):
    from kvcanary.integrations.sglang.pools import CacheSurvey, CheckedPool

    found = CacheSurvey(**{kind: CheckedPool(SimpleNamespace(), None) for kind in kinds})
    return found, {pool: _canary() for pool in found.pools}


def idle_after_captures(engine):
    """A rank's first step has no request. Gives how often the draft model's canary is then given records."""
    from kvcanary.integrations.sglang import steps
    from kvcanary.integrations.sglang.drafts import DraftKV

    found, canaries = _survey("full", "draft")
    scheduler = SimpleNamespace(table=torch.zeros(ROWS, 8, dtype=torch.int32), most_drafts=2, speculates=True)
    batches = steps.PoolBatches(scheduler, found, canaries)
    with mock.patch.object(steps, "CapturedChecks", lambda before, after, most, captures: (before(most), after(most))):
        steps.DecodeSteps(batches)
    with mock.patch.object(canaries[found.draft], "restore") as restore:
        DraftKV(batches, canaries[found.draft]).record(SimpleNamespace(accept_lens=torch.empty(0, dtype=torch.int32)))
    return restore.call_count


def copy_a_state(engine):
    """Gives what the scheduler's stream is told to do, in order."""
    from kvcanary.integrations.sglang.lifetimes import SlotLifetimes

    (found, canaries), calls = _survey("full", "states"), []
    pool = SimpleNamespace(copy_from=lambda src_indices, dst_indices: calls.append("copy"))
    found.states.own.copy = HookSite(pool, "copy_from")
    scheduler = SimpleNamespace(hold_scheduler_for_forward_stream=lambda: calls.append("wait"))
    SlotLifetimes(scheduler, found, canaries, SimpleNamespace(patches=ReportingPatches(print, harmless=False)))
    pool.copy_from(torch.tensor([1]), torch.tensor([2]))
    return calls


def obstacles_to_reruns(engine, role, prefill_backend, decode_backend):
    """The backends are given by the names of their classes."""
    from sglang.srt.layers.attention.hybrid_attn_backend import HybridAttnBackend

    from kvcanary.integrations.sglang.release import SglangScheduler

    backend = type(prefill_backend, (), {})()
    if decode_backend != prefill_backend:
        parts = {"prefill_backend": backend, "decode_backend": type(decode_backend, (), {})()}
        vars(backend := object.__new__(HybridAttnBackend)).update(parts)
    runner = SimpleNamespace(attn_backend=backend, model=torch.nn.Module(), model_config=SimpleNamespace(context_len=8))
    scheduler = object.__new__(SglangScheduler)
    vars(scheduler).update(
        _runner=runner, _scheduler=SimpleNamespace(is_generation=True), role=role, is_pipelined=False
    )
    return scheduler.features_that_forbid_reruns()
