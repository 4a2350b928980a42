"""What a release with version 1 of the format saved. It wrote the samples, so never edit one to make a test pass."""

import hashlib
import json
from pathlib import Path

import pytest
import torch

from kvcanary.strategies import BatchCase, InvalidBatch, RequestCase
from kvcanary.strategies._forward.batch_form import BatchForm
from kvcanary.strategies._forward.step_case import Damage, RequestGroup, StepCase
from kvcanary.strategies._saved.files import parse
from kvcanary.strategies._saved.registry import CASE_TYPES
from kvcanary.strategies._selftest.properties import PROPERTIES

SAMPLES = Path(__file__).parents[2] / "samples"
BATCHES, STEPS, EVERY_TYPE = (
    json.loads((SAMPLES / f"{name}-v1.json").read_text()) for name in ("batches", "steps", "every-case")
)
BATCH_FIELDS = ("req_pool_indices", "prefix_lens", "extend_seq_lens", "req_to_token", "input_ids", "out_cache_loc")
BATCH_FIELDS += ("prefix_digests", "positions", "expected_tokens", "parents", "page_size", "sliding_window", "ring")


def loaded(case):
    return parse(json.dumps({"format": "kvcanary-case", "version": 1, "case": case}).encode()).case


def digest_of(case):
    """Of every tensor that the case builds, with its dtype, shape and strides."""
    built, hashed = case.build(), hashlib.sha256()
    values = [getattr(batch, name) for batch in (built.batch, built.history) for name in BATCH_FIELDS]
    values += [*case.to_sglang().values(), *case.to_vllm().values(), built.num_slots, built.reserved_slots]
    for value in values:
        if isinstance(value, torch.Tensor):
            value = (value.dtype, tuple(value.shape), value.stride() if value.numel() else (), value.tolist())
        hashed.update(repr(value).encode())
    return hashed.hexdigest()[:16]


def test_a_batch_builds_the_tensors_that_it_did():
    assert [digest_of(loaded(each["document"]["case"])) for each in BATCHES] == [each["digest"] for each in BATCHES]


@pytest.mark.slow
@pytest.mark.parametrize("document", STEPS + EVERY_TYPE, ids=lambda each: each["case"]["type"])
def test_a_case_of_kvcanary_itself_replays(document, kvcanary_device):
    case, name, _ = parse(json.dumps(document).encode())
    if tested := PROPERTIES.get(name or next(iter(CASE_TYPES[type(case)]), None)):
        tested.run(case, kvcanary_device)
    else:  # It needs a user's code or an engine, or Triton, or it has no property.
        assert type(case) in CASE_TYPES


def test_a_step_keeps_its_requests_options_and_garbage():
    batch = {"requests": [{"prefix_len": 9, "salt": 4}, {"padding": True}], "page_size": 2, "int32": True, "seed": 5}
    garbage = [{"target": "positions", "seed": 6, "count": 2, "value": -3, "relative": True}]
    old = {
        "type": "StepCase",
        "batch": batch,
        "garbage": garbage,
        "verify_budget": 24,
        "strict": True,
        "callbacks": True,
    }
    damage = Damage("garbage_added", place=6, variant=7, hits=2, value=-3)
    assert loaded(old) == StepCase(
        (RequestGroup(9, 1, (damage,), salt=4), RequestGroup(0, 1, padding=True, salt=None)),
        form=BatchForm(table_int32=True, table_slack=2),
        page_size=2,
        int32=True,
        vocab_size=32000,
        seed=5,
        calls="callbacks",
        verify_budget=4,  # It was taken modulo one more than the 9 entries.
        track_allocations=True,
        check_finite=True,
        poison=True,
    )


def test_a_wide_step_keeps_its_victims_ranges_and_form():
    member = {"prefix_len": 7, "extend_len": 2, "damage": "freed_slot", "place": 1, "count": 3}
    member |= {"read_from": 4, "slip": "carried_digest", "variant": 8}
    spelling = {"form": "ring", "ring_size": 6, "window": 5, "carried": 2, "early": True}
    damage = (Damage("freed_slot", place=1, variant=8), Damage("bad_carried_digest", variant=3))
    assert loaded({"type": "WideCase", "members": [member], "spelling": spelling, "seed": 1}) == StepCase(
        (RequestGroup(7, 2, damage, count=3, read_from=4),),
        form=BatchForm(table_slack=1, ring_size=6, carried=2),
        sliding_window=5,
        ring=True,
        seed=1,
        calls="early",
    )


@pytest.mark.parametrize(("seed", "length"), [(0, 2), (1, 4)])
def test_an_invalid_batch_keeps_the_length_that_its_seed_chose(seed, length):
    valid = {"requests": [{}], "seed": seed}
    case = loaded({"type": "InvalidBatch", "valid": valid, "defect": "length", "name": "prefix_lens"})
    assert case == InvalidBatch(BatchCase((RequestCase(),), seed=seed), "length", "prefix_lens", too_long=length > 3)
    assert case.message == f"kv-canary: prefix_lens length must be 3, got {length}"


def test_a_step_that_was_never_valid_is_refused_with_its_place():
    with pytest.raises(ValueError, match=r"^case: kind must be one of"):
        loaded({"type": "WideCase", "members": [{"damage": "gremlins"}]})
