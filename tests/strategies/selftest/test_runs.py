"""Under a budget, the kernels check the very entries that the reference does."""

from dataclasses import replace

import pytest
import torch
from toy import Toy

from kvcanary import Reason
from kvcanary.strategies import BatchCase, KVLayout, LayerCase, RequestCase
from kvcanary.strategies._forward.step_case import StepCase
from kvcanary.strategies._selftest.oracles.differential import BackendPair

GOLDEN = (5**0.5 - 1) / 2


def bad_entry_is_seen(case, entry, device):
    """Damage one entry, counted across the batch, and hold the backends equal."""
    pair = BackendPair(replace(case, small_tiles=True), device)

    def damage_and_verify(built, canary):
        slots = [slot for placed in built.tensors._sequences.values() for slot in placed.slots]
        chosen = torch.tensor([slots[entry % len(slots)]], device=built.device)
        if views := built.pool.views:
            views[0].write(chosen, -views[0].read(chosen))
        else:
            canary.free(chosen)
        canary.verify(built.batch)

    pair.run(damage_and_verify)
    return bool(pair.compare().violations)


@pytest.mark.parametrize("budget", ["verify", "audit"])
@pytest.mark.parametrize("step", [1, 8, 12345])
def test_a_run_has_exactly_its_ends(budget, step, kvcanary_device):
    lengths = (20, 0, 35, 3, 21)
    case = StepCase.of(BatchCase(tuple(RequestCase(length, 0, digest=False) for length in lengths)), step=step)
    if budget == "verify":
        case = replace(case, verify_budget=24)
    else:
        case = replace(case, kv=KVLayout((LayerCase(),)), audit_budget=24)
    start = int(sum(lengths) * (step * GOLDEN % 1))
    seen = [bad_entry_is_seen(case, start + offset, kvcanary_device) for offset in (-1, 0, 23, 24)]
    assert seen == [False, True, True, False]


@pytest.mark.parametrize("step", [1, 2, 5])
def test_a_run_that_comes_round_to_its_first_tile_leaves_out_just_the_gap(step, kvcanary_device):
    lengths = (70, 0, 9, 40)
    requests = tuple(RequestCase(length, 0, digest=False) for length in lengths)
    case = StepCase.of(BatchCase(requests), step=step, verify_budget=sum(lengths) - 1)
    start = int(sum(lengths) * (step * GOLDEN % 1))
    assert [bad_entry_is_seen(case, start + offset, kvcanary_device) for offset in (-2, -1, 0)] == [True, False, True]


@pytest.mark.parametrize(("budget", "seen"), [(24, False), (25, True), (None, True)])
def test_skip_leaves_out_only_a_batch_that_overflows(budget, seen, kvcanary_device):
    case = StepCase.of(BatchCase((RequestCase(25, 0),)), verify_budget=budget, on_overflow="skip")
    assert bad_entry_is_seen(case, 7, kvcanary_device) == seen


@pytest.mark.parametrize("budget", [None, 1])
def test_every_suspect_of_one_program_is_diagnosed(budget, kvcanary_device):
    """With a budget, only their digests give them away."""
    requests = tuple(RequestCase(3, 0, digest=bool(budget)) for _ in range(20))
    pair = BackendPair(StepCase.of(BatchCase(requests), verify_budget=budget, small_tiles=True), kvcanary_device)

    def free_and_verify(built, canary):
        canary.free(built.batch.req_to_token[built.batch.req_pool_indices.long(), 2])
        canary.verify(built.batch)

    pair.run(free_and_verify)
    assert len({violation.row for violation in pair.compare().violations}) == len(requests)


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("step", [1, 4])
def test_a_run_is_cut_at_its_ends_alone(window, step, kvcanary_device):
    """Each request has one bad entry, further in than the one before's."""
    batch = BatchCase(tuple(RequestCase(60, 0, digest=False) for _ in range(12)), sliding_window=window)
    pair = BackendPair(StepCase.of(batch, verify_budget=300, step=step, small_tiles=True), kvcanary_device)

    def free_and_verify(built, canary):
        columns = torch.arange(12, device=built.device) + (21 if window else 0)
        canary.free(built.batch.req_to_token[built.batch.req_pool_indices.long(), columns])
        canary.verify(built.batch)

    pair.run(free_and_verify)
    assert len(pair.compare().violations) in ({7, 8} if window else {5, 6})


def test_a_window_of_two_is_held_to_its_digest(backend, kvcanary_device):
    toy = Toy(kvcanary_device, backend)
    toy.step((1, 0, 4))
    toy.step((1, 4, 1), sliding_window=2, salt="another")
    assert toy.found() == [(Reason.WRONG_PREFIX, 1, 3, 11)]


def test_the_audit_reads_no_slot_outside_the_batch(backend, kvcanary_device):
    toy = Toy(kvcanary_device, backend, layers=1)
    toy.step((0, 0, 3), (1, 0, 3))
    toy.kv[0][:3] += 1
    toy.step((1, 3, 1))
    toy.canary.assert_clean()


def blame_for(runs, digest, device):
    """The positions reported when a request of 33 tokens borrows these runs of entries from another."""
    case = StepCase.of(BatchCase((RequestCase(33, 0, digest=digest), RequestCase(33, 0, salt=5))))
    pair = BackendPair(replace(case, small_tiles=True), device)

    def borrow_and_verify(built, canary):
        victim, stranger = built.batch.req_pool_indices.tolist()
        for start, end in runs:
            built.batch.req_to_token[victim, start:end] = built.batch.req_to_token[stranger, start:end]
        canary.verify(built.batch)

    pair.run(borrow_and_verify)
    return {violation.position for violation in pair.compare().violations}


@pytest.mark.parametrize("runs", [[(0, 3), (30, 33)], [(0, 3), (9, 20)], [(2, 3), (9, 33)], [(2, 5), (9, 12)]])
def test_with_a_digest_only_foreign_entries_are_blamed(runs, kvcanary_device):
    blamed = blame_for(runs, True, kvcanary_device)
    assert blamed
    assert blamed <= {position for run in runs for position in range(*run)}


@pytest.mark.parametrize("foreign", [(0, 1), (0, 16), (15, 16), (16, 17), (16, 33), (7, 20), (32, 33)])
@pytest.mark.parametrize("digest", [True, False])
def test_a_foreign_run_is_blamed_at_its_ends(foreign, digest, kvcanary_device):
    start, end = foreign
    blamed = blame_for([foreign], digest, kvcanary_device)
    if digest or 0 < start < end < 33:
        assert blamed == {start or end - 1, end - 1}
    else:  # one break, and nothing to say which side is wrong
        assert blamed == {(start or end) - 1, start or end}
