"""Bugs planted in the real engine are caught, and blamed on the right thing."""

import pytest
from integrations.transformers import faults
from integrations.transformers.checks import check_caught
from integrations.transformers.rig import KINDS, Setup

from kvcanary import Reason

ALONE = {"prompts": [[1, 2, 3, 4, 5]]}
DISTINCT = {"prompts": [[first, 2, 3, 4] for first in (7, 8, 9)]}

CASES = [
    (faults.swapped_reads, Reason.MISPLACED, Setup(), {}),
    (faults.swapped_reads, Reason.MISPLACED, Setup("hybrid", graphs=True), {}),
    (faults.foreign_block_table_entry, Reason.MISPLACED, Setup(block_table=True), ALONE),
    (faults.shifted_positions, Reason.WRONG_POSITION, Setup(), {}),
    (faults.wrong_input_token, Reason.WRONG_TOKEN, Setup(), {}),
    (faults.padding_written_to_a_real_slot, Reason.PADDING_WRITE, Setup(graphs=True), DISTINCT),
    (faults.not_a_number, Reason.NON_FINITE, Setup(), {}),
    (faults.skipped_write, Reason.KV_NOT_WRITTEN, Setup(sharing=False), {}),
    (faults.colliding_cache_keys, Reason.WRONG_PREFIX, Setup(), DISTINCT),
    (faults.skipped_fork_copy, Reason.KV_CHANGED, Setup(), {"prompts": [[1, 2, 3]], "samples": 2}),
    (faults.skipped_fork_copy, Reason.KV_CHANGED, Setup("sliding"), {**ALONE, "samples": 2}),
    (faults.stale_reload, Reason.KV_CHANGED, Setup(offload=True), {}),
    (faults.ring_off_by_one, Reason.MISPLACED, Setup("sliding"), ALONE),
    (faults.ring_off_by_one, Reason.MISPLACED, Setup("hybrid"), ALONE),
    (faults.wrong_carry_over, Reason.WRONG_PREFIX, Setup(asynchronous=True), DISTINCT),
    (faults.early_free, Reason.FREED, Setup(), {"prompts": [[1, 2]]}),
    (faults.double_free, Reason.DOUBLE_FREE, Setup(sharing=False), ALONE),
    (faults.leaked_page, Reason.LEAK, Setup(), ALONE),
]


@pytest.mark.parametrize(
    ("fault", "reason", "setup", "workload"), CASES, ids=[f"{case[0].__name__}-{case[2].kind}" for case in CASES]
)
def test_planted_bug(fault, reason, setup, workload):
    check_caught(fault(), reason, setup, **workload)


@pytest.mark.parametrize(("kind", "group"), [*((kind, -1) for kind in KINDS), ("hybrid", 0)])
def test_flipped_bit_names_its_request_and_position(kind, group):
    error = check_caught(faults.flipped_bit(group), Reason.KV_CHANGED, Setup(kind), prompts=[[1]])
    violation, *repeats = error.violations
    assert {(each.reason, each.slot) for each in repeats} == {(Reason.KV_CHANGED, violation.slot)}  # by the exit audit
    assert (violation.row, violation.position, violation.writer_step) == (0, 0, 0)
    assert (violation.request_id, "'req_0'" in str(error)) == ("req_0", True)
