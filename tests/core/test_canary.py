"""What `Canary` promises about steps, modes and reports, on each backend."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from toy import Toy

from kvcanary import CanaryViolation, Reason, Violation, prefix_digest


def step_and_wait(toy, *requests):
    toy.step(*requests)
    if toy.device.type == "cuda":
        torch.cuda.synchronize()
        toy.canary.poll()


def test_a_violation_names_everything_and_is_raised_once(toy):
    toy = toy(mode="raise")
    toy.step((0, 0, 4))
    toy.step((2, 0, 4))
    toy.table[0, 1] = toy.table[2, 3]
    with pytest.raises(CanaryViolation) as raised:
        step_and_wait(toy, (0, 4, 1))
    expected = Violation(Reason.MISPLACED, 2, 0, 1, 19, expected=1, found=3, writer_step=1, writer_row=2)
    assert raised.value.violations == (expected,)
    assert (
        "MISPLACED in step 2, request row 0, position 1, slot 19: expected the KV of position 1, found that of "
        "position 3. The slot was last written by row 2 in step 1. Likely cause: a slot given to two requests"
    ) in str(raised.value)
    toy.canary.poll()
    toy.canary.close()
    report = toy.canary.report()
    assert report.violations == (expected,)
    assert json.loads(json.dumps(report.to_dict()))["violations"][0]["reason"] == "MISPLACED"
    with pytest.raises(CanaryViolation, match="MISPLACED"):
        toy.canary.assert_clean()


@pytest.mark.parametrize("reason", Reason)
def test_every_reason_has_a_sentence(reason):
    text = str(Violation(reason, 1, 2, 3, 4, 5, 6, 7, 8, count=3, layer=0, origin="load"))
    assert all(part in text for part in (reason.name, "row 2", "position 3", "slot 4", "row 8 in step 7", "2 more"))
    assert "None" not in text


def test_log_mode_logs_and_goes_on(toy, caplog):
    toy = toy()
    step_and_wait(toy, (1, 2, 1))
    assert "UNWRITTEN in step 0, request row 1, position 0, slot 8" in caplog.text
    assert toy.canary.report().violations[0].count == 2


def test_close_raises_what_was_never_polled_and_ends_the_canary(toy):
    toy = toy(mode="raise")
    with pytest.raises(CanaryViolation, match="UNWRITTEN"), toy.canary as canary:
        canary.verify(toy.batch((1, 2, 1)))
    with pytest.raises(RuntimeError, match="closed"):
        toy.step((0, 0, 1))
    assert "the canary is closed" in str(canary.report())


def test_none_mode_does_nothing_and_vouches_for_nothing(toy):
    toy = toy(mode="none")
    toy.step((1, 2, 1))
    toy.canary.free(toy.ints(99))
    assert toy.canary.save(toy.ints(1)).tolist() == [[0, 0, 0, 0]]
    assert not any(isinstance(value, torch.Tensor) for value in vars(toy.canary).values())
    assert "nothing was checked" in str(toy.canary.report())
    with pytest.raises(CanaryViolation, match="mode is 'none'"):
        toy.canary.assert_clean()


def test_a_canary_that_is_not_running_says_so(toy, caplog):
    toy = toy()
    with pytest.raises(CanaryViolation, match="no step was checked"):
        toy.canary.assert_clean()
    toy.step((0, 0, 1))
    assert "no step has run" not in str(toy.canary.report())
    assert "no step has run since the last report" in str(toy.canary.report())
    for _ in range(1100):
        toy.canary.poll()
    assert caplog.text.count("is it still attached?") == 1


def test_the_report_counts_what_was_not_checked(toy):
    toy = toy(layers=2, kv_audit_bytes=3 * 64)
    toy.step((0, 0, 4), (1, 0, 3), prefix_digests=None)
    toy.step((0, 4, 1), (1, 3, 2), prefix_digests=toy.ints(prefix_digest(range(4)), 0))
    assert str(toy.canary.report()).splitlines() == [
        "kv-canary: no violations",
        "checked: 2 steps, 10 new tokens, 1 prefix digests, 7 prefix entries, the KV bytes of 3",
        "note: 4 entries' KV bytes went unaudited",
        "note: 1 prefixes had no digest, so their identity went unchecked",
    ]


def test_a_failed_forward_leaves_its_slots_unwritten(toy):
    toy = toy()
    toy.step((0, 0, 3))
    with pytest.raises(ZeroDivisionError), toy.canary.step(toy.batch((0, 2, 1))):
        raise ZeroDivisionError
    toy.step((0, 3, 0))
    assert toy.found() == [(Reason.UNWRITTEN, 0, 2, 2)]


def test_layer_groups_share_one_slot_space(toy):
    toy = toy(layers=1)

    def groups(prefix, second_row):
        table = toy.table[second_row:]
        second = toy.batch((0, prefix, 1), salt=1, req_to_token=table, out_cache_loc=table[0, prefix : prefix + 1])
        return toy.batch((0, prefix, 1), salt=0), second

    for prefix in range(2):
        with toy.canary.step(*groups(prefix, second_row=1)):
            pass
    assert toy.found() == []
    with toy.canary.step(*groups(2, second_row=0)):
        pass
    assert {Reason.WRITE_CONFLICT, Reason.WRONG_PREFIX} == {reason for reason, *_ in toy.found()}
    assert toy.canary.report().steps == 3


def test_a_ring_is_verified_before_the_forward_overwrites_it(toy):
    toy = toy(layers=1)
    ring = {"sliding_window": 3, "ring": True}
    toy.step((0, 0, 3), **ring)
    with toy.canary.step(toy.batch((0, 3, 2), out_cache_loc=toy.ints(0, 1), **ring)):
        toy.kv[0][:2] += 1
    toy.step((0, 5, 0), **ring)
    toy.canary.assert_clean()


@pytest.mark.parametrize("budget", ["verify", "audit"])
def test_rotation_reaches_every_entry_within_its_bound(kvcanary_device, budget):
    """On the reference; the properties hold the kernels to the same runs."""
    options = {"verify": 5} if budget == "verify" else {"layers": 1, "kv_audit_bytes": 5 * 32}
    for slot in range(23):
        toy = Toy(kvcanary_device, "reference", width=23, **options)
        toy.canary.write(toy.batch((0, 0, 23)))
        toy.canary.free(toy.ints(slot)) if budget == "verify" else toy.kv[0][slot].neg_()
        for _ in range(3 * math.ceil(23 / 5)):
            toy.canary.verify(toy.batch((0, 23, 0), prefix_digests=None))
        assert {found[3] for found in toy.found()} == {slot}


def test_skipping_on_overflow_warns_and_still_checks_digests(toy, caplog):
    toy = toy(verify=5, on_overflow="skip")
    toy.step((0, 0, 4), (1, 0, 4))
    toy.canary.free(toy.ints(1))
    toy.step((0, 4, 0), (1, 4, 0))
    assert toy.found() == []
    assert "exceeded per_forward_verify_capacity=5" in caplog.text
    toy.step((0, 4, 0), (1, 4, 0), prefix_digests=toy.ints(0, 7))
    assert toy.found() == [(Reason.WRONG_PREFIX, 1, 3, 11)]
    assert (toy.canary.report().entries_skipped, toy.canary.report().overflow_steps) == (16, 2)


def test_reset_starts_afresh(toy):
    toy = toy(reserved_slots=[31])
    toy.step((0, 1, 2))
    toy.canary.reset()
    assert toy.canary.report().steps == 0
    toy.table[0, 2] = 31
    toy.step((0, 3, 0))
    assert toy.found() == [(Reason.UNWRITTEN, 0, 0, 0), (Reason.RESERVED_SLOT, 0, 2, 31)]


def test_it_works_in_and_out_of_inference_mode(toy):
    with torch.inference_mode():
        toy = toy(layers=1, poison=True)
        toy.step((0, 0, 2))
    toy.canary.free(toy.ints(5))
    toy.canary.reset()
    toy.step((0, 0, 1))
    toy.canary.assert_clean()


@pytest.mark.parametrize(
    ("addressing", "longest"),
    [
        ({}, 8),
        ({"page_size": 2}, 16),
        ({"sliding_window": 4}, 8),
        ({"sliding_window": 9, "ring": True}, 8),
        ({"sliding_window": 8, "ring": True}, 2**30),
    ],
)
def test_a_row_holds_as_many_tokens_as_its_table_can_address(toy, addressing, longest):
    toy = toy()
    toy.canary.verify(toy.batch((0, 0, 0), prefix_lens=toy.ints(2**30 + 1), **addressing))
    assert [(v.reason, v.expected) for v in toy.canary.report().violations] == [(Reason.BAD_LENGTH, longest)]


def test_canaries_in_two_threads_do_not_disturb_each_other(toy):
    toys = [toy(), toy()]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda each: [each.step((0, prefix, 1)) for prefix in range(2)], toys))
    assert [(each.canary.report().steps, each.found()) for each in toys] == [(2, [])] * 2
