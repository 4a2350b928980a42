"""Lifetimes, copies and saved records, with the right answers spelled out."""

import json
from pathlib import Path

import pytest
import torch

from kvcanary import CanaryViolation, Reason

SAMPLE = Path(__file__).parents[1] / "samples" / "records-v1.json"


def slots_found(toy):
    return [(v.reason, v.slot, v.count) for v in toy.canary.report().violations]


def test_by_default_free_is_idempotent_and_a_write_revives(toy):
    toy = toy()
    toy.canary.free(toy.ints(0, 0, 1, -1))
    toy.step((0, 0, 2))
    toy.step((0, 2, 0))
    toy.canary.assert_clean()
    with pytest.raises(CanaryViolation, match="LEAK before step 2, slot 0"):
        toy.canary.assert_empty()


def test_tracked_allocations(toy):
    toy = toy(track_allocations=True, reserved_slots=[31])
    toy.canary.assert_empty()
    toy.canary.allocate(toy.ints(0, 1, 2, 2, 31, 31))
    toy.canary.free(toy.ints(1, 1, 5, 32, 31))
    with pytest.raises(CanaryViolation, match="LEAK"):
        toy.canary.assert_empty()
    assert set(slots_found(toy)) == {
        (Reason.DOUBLE_ALLOCATION, 2, 1),
        (Reason.DOUBLE_FREE, 1, 2),
        (Reason.BAD_SLOT, 32, 1),
        (Reason.LEAK, 0, 2),
    }


def test_copy_reads_all_sources_first_and_checks_the_bytes(toy):
    toy = toy(layers=2)
    toy.step((0, 0, 3))
    source, target = toy.ints(0, 1, 2, 3), toy.ints(1, 2, 0, 9)
    before = toy.canary.save(source)
    for layer in toy.kv:
        layer[target] = layer[source]
    toy.canary.copy(source, target)
    assert torch.equal(toy.canary.save(target), before)
    assert slots_found(toy) == []
    toy.kv[0][20] = toy.kv[0][1]
    toy.canary.copy(toy.ints(1), toy.ints(20))
    assert slots_found(toy) == [(Reason.KV_CHANGED, 20, 1)]


def test_sweep_names_an_idle_slot_of_each_writer(toy):
    toy = toy(layers=1)
    toy.step((0, 0, 3), (2, 0, 3))
    toy.kv[0][[1, 2, 17, 30]] += 1
    toy.canary.sweep()
    assert slots_found(toy) == [(Reason.KV_CHANGED, 1, 2), (Reason.KV_CHANGED, 17, 1)]


def test_the_sample_of_saved_records_still_opens(toy):
    sample = json.loads(SAMPLE.read_text())
    toy = toy(layers=1)
    toy.kv[0][8:11] = torch.tensor(sample["kv"], device=toy.device)
    toy.canary.restore(toy.ints(8, 9, 10), torch.tensor(sample["saved"]))
    toy.step((1, 3, 1), salt="sample")
    toy.canary.assert_clean()
    assert toy.canary.save(toy.ints(8, 9, 10)).tolist() == sample["saved"]


def test_records_of_a_newer_format_are_refused(toy):
    toy = toy()
    saved = torch.tensor(json.loads(SAMPLE.read_text())["saved"])
    saved[:, 3] += 1 << 60
    toy.canary.restore(toy.ints(8, 9, 10), saved)
    (violation,) = toy.canary.report().violations
    assert (violation.reason, violation.expected, violation.found, violation.count) == (Reason.BAD_RECORD, 1, 2, 3)
    assert not toy.canary.save(toy.ints(8, 9, 10)).any()


def test_restore_without_checking_bytes_takes_fresh_fingerprints(toy):
    sender, receiver = toy(layers=2), toy(layers=1)
    sender.step((0, 0, 2))
    receiver.canary.restore(receiver.ints(0, 1), sender.canary.save(sender.ints(0, 1)), check_bytes=False)
    receiver.step((0, 2, 0))
    receiver.canary.assert_clean()
    receiver.kv[0][1] += 1
    receiver.step((0, 2, 0))
    assert receiver.found() == [(Reason.KV_CHANGED, 0, 1, 1)]


def test_a_record_that_is_not_live_must_be_all_zeros(toy):
    toy = toy()
    toy.canary.restore(toy.ints(0, 1, 2, 3, 4), torch.eye(5, 4, dtype=torch.int64))
    assert slots_found(toy) == [(Reason.BAD_RECORD, 0, 4)]


def test_adopted_bytes_are_searched_for_poison_and_nan(toy):
    sender, receiver = toy(layers=1), toy(layers=2, poison=True, check_finite=True)
    sender.step((0, 0, 3))
    slots = sender.ints(0, 1, 2)
    receiver.canary.free(slots)
    receiver.kv[0][:3], receiver.kv[1][0], receiver.kv[1][2] = 1, 1, torch.nan
    receiver.canary.restore(slots, sender.canary.save(slots), check_bytes=False)
    assert slots_found(receiver) == [(Reason.KV_NOT_WRITTEN, 1, 1), (Reason.NON_FINITE, 2, 1)]


def test_the_default_device_does_not_matter(toy):
    with torch.device("meta"):
        toy = toy(layers=1, poison=True)
        toy.step((0, 0, 2))
        toy.canary.free(toy.ints(1, 99))
        toy.canary.sweep()
        assert slots_found(toy) == [(Reason.BAD_SLOT, 99, 1)]
