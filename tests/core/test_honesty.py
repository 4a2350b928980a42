"""A clean verdict means that something was checked, and a canary says what it does not cover."""

import json
import uuid

import numpy as np
import pytest
import torch
from toy import Toy

from kvcanary import CanaryViolation, Reason, Report, reference, violation_log


@pytest.mark.parametrize("requests", [[(0, 0, 0)], [(-1, 0, 1)]], ids=["no tokens", "padding"])
def test_steps_with_no_real_token_vouch_for_nothing(toy, requests):
    toy = toy()
    toy.step(*requests, out_cache_loc=toy.ints(*[-1] * requests[0][2]))
    assert "nothing was checked" in str(toy.canary.report())
    with pytest.raises(CanaryViolation, match="none of its 1 steps held a token of a real request"):
        toy.canary.assert_clean()


def test_a_reset_leaves_a_trace(toy):
    toy = toy()
    for _ in range(2):
        toy.step((0, 1, 1))
        toy.canary.reset()
    report = toy.canary.report()
    assert (report.violations, report.before_reset.steps) == ((), 2)
    assert "2 violations were found before the last reset" in str(report)
    assert len(report.to_dict()["before_reset"]["violations"]) == 2


def test_a_write_that_is_skipped_on_a_first_use_is_found(toy):
    toy = toy(layers=2, poison=True, track_allocations=True)
    toy.canary.allocate(toy.table[0])
    with toy.canary.step(toy.batch((0, 0, 3))):
        toy.kv[0][:3], toy.kv[1][:2] = 1, 1
    assert toy.found() == [(Reason.KV_NOT_WRITTEN, 0, 2, 2)]


def test_poison_harms_no_kv_that_is_adopted_or_already_written(toy):
    toy = toy(layers=2, poison=True, track_allocations=True)
    toy.canary.allocate(toy.table[0])
    toy.canary.write(toy.batch((0, 0, 2)))
    toy.kv[0][2], toy.kv[1][2] = 1, 1  # a forward that ran before its step
    before = [layer.clone() for layer in toy.kv]
    toy.step((0, 2, 1))
    assert all(map(torch.equal, toy.kv, before))
    toy.canary.assert_clean()
    toy.canary.verify(toy.batch((0, 3, 0)))
    assert "without step, poison does not cover a slot until it has been freed" in toy.canary.report().notes


def test_what_poison_cannot_do_is_said(toy, kvcanary_device):
    narrow = torch.zeros(32, 1, dtype=torch.bfloat16, device=kvcanary_device)
    assert toy(kv=[narrow], poison=True).canary.report().notes == (
        "poison does not cover KV whose rows are under 4 bytes",
        "without track_allocations, poison does not cover a slot until it has been freed",
    )
    memory = torch.ones(64, device=kvcanary_device)
    for shared in (memory[:4].expand(32, 4), memory.as_strided((32, 4), (1, 1))):
        toy(kv=[shared])
        with pytest.raises(ValueError, match=r"kv\[0\], whose elements share memory"):
            toy(kv=[shared], poison=True)


def test_on_violation_hears_of_each_once(toy):
    heard = []
    toy = toy(on_violation=heard.append)
    toy.step((0, 1, 1), (1, 1, 1))
    assert toy.canary.report().violations == tuple(heard)
    assert len(heard) == 2


def test_a_lasting_fault_is_logged_once_and_then_counted(kvcanary_device, caplog):
    toy = Toy(kvcanary_device, "reference", width=128, layers=1)
    toy.step((0, 0, 4))
    toy.kv[0][2] += 1
    for prefix in range(4, 104):
        toy.step((0, prefix, 1))
    assert caplog.text.count("Likely cause") == 1
    assert len(caplog.messages) == 8
    assert caplog.messages[-1].endswith("64 KV_CHANGED")
    assert len(toy.canary.report().violations) == 100


def test_a_fault_that_keeps_moving_is_logged_in_full_a_few_times_a_minute(kvcanary_device, caplog, monkeypatch):
    toy, clock = Toy(kvcanary_device, "reference", width=64), [0.0]
    monkeypatch.setattr(violation_log.time, "monotonic", lambda: clock[0])
    for prefix in range(60):
        clock[0] = 61.0 * (prefix >= 57)
        toy.step((0, prefix, 1), positions=toy.ints(-1))
    assert caplog.text.count("Likely cause") == 13


def test_the_reference_takes_prefixes_a_few_requests_at_a_time(monkeypatch):
    def run():
        toy = Toy(torch.device("cpu"), "reference", layers=1, verify=9)
        toy.step((0, 0, 7), (1, 0, 2), (2, 0, 0), (3, 0, 6))
        toy.table[0, 3], toy.table[3, 1] = toy.table[3, 3], toy.table[0, 1]
        for _ in range(4):
            toy.step((0, 7, 0), (1, 2, 0), (2, 0, 0), (3, 6, 0))
        return toy.canary.report()

    whole, sizes = run(), []
    verify = reference.ReferenceBackend._verify_requests
    monkeypatch.setattr(reference, "_CHUNK_ENTRIES", 4)
    monkeypatch.setattr(
        reference.ReferenceBackend, "_verify_requests", lambda *given: (sizes.append(len(given[3])), verify(*given))
    )
    assert run() == whole
    assert whole.violations
    assert sizes[:3] == [7, 2, 6]


def test_a_violation_outlives_a_request_id_of_that_raises(toy, caplog):
    toy = toy(request_id_of=lambda violation: {}[violation.row])
    toy.step((0, 1, 1))
    toy.step((1, 1, 1))
    assert caplog.text.count("request_id_of raised") == 1
    with pytest.raises(CanaryViolation, match="2 violations"):
        toy.canary.assert_clean()


@pytest.mark.parametrize("warm_up", [False, True])
def test_a_canary_that_only_wrote_vouches_for_nothing(toy, warm_up):
    toy = toy()
    if warm_up:
        toy.step((1, 0, 1))
    toy.canary.write(toy.batch((0, 4, 1)))  # this prefix was never written
    assert ("write was called without verify" if warm_up else "nothing was checked") in str(toy.canary.report())
    with pytest.raises(CanaryViolation, match="write was called without verify"):
        toy.canary.assert_clean()


@pytest.mark.parametrize("calls", [("write", "verify"), ("verify", "write")])
def test_a_prefill_by_callbacks_is_clean_in_either_order(toy, calls):
    toy = toy()
    for call in calls:
        getattr(toy.canary, call)(toy.batch((0, 0, 4)))
    toy.canary.assert_clean()


def test_a_write_may_not_replace_carried_digests_that_were_not_verified(toy, kvcanary_device):
    toy, carried = toy(), torch.zeros(4, 1, 2, dtype=torch.int64, device=kvcanary_device)
    prefill = toy.batch((0, 0, 4), (1, 0, 4), carried_digests=carried)
    toy.canary.verify(prefill)
    toy.canary.write(prefill)
    toy.table[1, :4] = toy.table[0, :4]
    decode = toy.batch((1, 4, 1), carried_digests=carried, prefix_digests=None)
    with pytest.raises(ValueError, match="with carried_digests, call verify before write"):
        toy.canary.write(decode)
    toy.canary.verify(decode)
    assert toy.found() == [(Reason.WRONG_PREFIX, 1, 3, 3)]


@pytest.mark.parametrize(("first_token", "is_named"), [(0, True), (1, False)])
def test_a_salted_request_whose_first_digest_is_0_is_told_so(toy, first_token, is_named):
    toy = toy()
    toy.step((0, 0, 2), prefix_digests=toy.ints(0), input_ids=toy.ints(first_token, 1))
    toy.step((0, 2, 1), salt="tenant")
    (violation,) = toy.canary.report().violations
    assert ("own tokens, but was written with no salt" in str(violation)) == is_named
    assert ("first step gave a digest of 0, and not prefix_digest([], salt)" in str(violation)) == is_named


@pytest.mark.parametrize(
    ("name", "in_json"),
    [("a", "a"), (7, 7), (np.int64(7), 7), (uuid.UUID(int=1), str(uuid.UUID(int=1))), ((1, b"x"), "(1, b'x')")],
)
def test_a_step_names_its_requests_with_ids_of_any_type(toy, name, in_json):
    toy = toy(request_id_of=lambda violation: "fallback")
    for request_ids in ({2: name}, [None, "second", name], None):
        with toy.canary.step(toy.batch((1, 1, 0), (2, 1, 0)), request_ids=request_ids):
            pass
    report = toy.canary.report()
    assert [each.request_id for each in report.violations] == ["fallback", name, "second", name, "fallback", "fallback"]
    assert json.loads(json.dumps(report.to_dict()))["violations"][1]["request_id"] == in_json
    with pytest.raises(ValueError, match="request_ids must be a mapping or a sequence, got str"):
        toy.canary.step(toy.batch((1, 1, 0)), request_ids="ab")


def test_recomputed_requests_count_as_checked():
    report = Report(requests_recomputed=2, tokens_recomputed=1200)
    assert str(report).startswith("kv-canary: no violations")
    assert "recomputed: 2 requests, 1,200 tokens" in str(report)
