"""The largest batches, pools and positions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy import Toy, capacities

from kvcanary import Batch, Canary, Reason
from kvcanary.addressing import addressing_of
from kvcanary.strategies import BatchCase, RequestCase
from kvcanary.strategies._forward.step_case import StepCase
from kvcanary.strategies._selftest.oracles.step_checks import check_step
from kvcanary.strategies._selftest.steps import garbage, with_budgets, with_garbage


@pytest.mark.gpu
@pytest.mark.parametrize("size", [33, 257, 4097, 65535, 70000])
def test_many_requests(size, kvcanary_device):
    requests = tuple(RequestCase(index % 7, index % 3, padding=index % 11 == 0) for index in range(size))
    case = with_budgets(StepCase.of(BatchCase(requests)), 2 * size if size % 2 else None, None)
    check_step(with_garbage(case, *(garbage("free", 7919 * place) for place in range(20))), kvcanary_device)


@pytest.mark.gpu
@pytest.mark.parametrize("tree", [False, True])
def test_long_requests(tree, kvcanary_device):
    requests = (
        RequestCase(600_000, 70_000),
        RequestCase(3, 2, parents=(-1, -1) if tree else None),
        RequestCase(0, 50_000),
    )
    check_step(case := StepCase.of(BatchCase(requests, page_size=16)), kvcanary_device)
    check_step(with_garbage(case, garbage("free", 66_000, 9000)), kvcanary_device)


def test_a_layer_past_four_gibibytes(backend, kvcanary_device):
    """On a CPU only the pages that are touched take memory."""
    kv = torch.empty(32, 3 << 26, dtype=torch.uint8, device=kvcanary_device)[:, :64].zero_()
    toy = Toy(kvcanary_device, backend, kv=[kv], poison=True)
    toy.step((3, 0, 8))
    kv[30, 63] = 1
    toy.step((3, 8, 0))
    toy.canary.free(toy.ints(31))
    assert toy.found() == [(Reason.KV_CHANGED, 3, 6, 30)]
    assert kv[31].all()


@pytest.mark.gpu
def test_records_past_four_gibibytes(kvcanary_device):
    toy = Toy(kvcanary_device, "triton")
    toy.canary = Canary(num_slots=(1 << 28) + 32, capacities=capacities(), mode="log", device=kvcanary_device)
    toy.table += 1 << 28
    toy.step((1, 0, 4))
    toy.canary.free(toy.table[1, 2:3])
    toy.step((1, 4, 1))
    assert toy.found() == [(Reason.FREED, 1, 2, (1 << 28) + 10)]


def test_the_last_positions(backend, kvcanary_device):
    toy, last = Toy(kvcanary_device, backend), 2**30 - 1

    def ring(prefix, extend):
        slots = toy.ints(*[(prefix + index) % 3 for index in range(extend)])
        lengths = {"prefix_lens": toy.ints(prefix), "extend_seq_lens": toy.ints(extend), "req_to_token": toy.table}
        return Batch(
            req_pool_indices=toy.ints(0), input_ids=slots, out_cache_loc=slots, sliding_window=3, ring=True, **lengths
        )

    toy.canary.write(ring(last - 1, 2))
    toy.canary.verify(ring(last + 1, 0))
    toy.canary.assert_clean()
    toy.canary.write(ring(last + 1, 1))
    assert toy.found() == [(Reason.BAD_LENGTH, 0, last + 1, None)]


@pytest.mark.parametrize(("page_size", "page", "first_bad"), [(3, 10, 2), (4, 2**30, 0)], ids=["cut short", "wraps"])
def test_a_page_that_leaves_the_pool(page_size, page, first_bad, backend, kvcanary_device):
    """The pool's 32 slots end within the one page. The other's slots, modulo 2^32, are the pool's first."""
    toy = Toy(kvcanary_device, backend)
    toy.canary.verify(toy.batch((0, 3, 0), req_to_token=toy.ints(page).int()[None], page_size=page_size))
    assert (Reason.BAD_SLOT, 0, first_bad, page * page_size + first_bad) in toy.found()


@given(st.integers(1, 2**30), st.integers(0, 2**30 - 1))
def test_dividing_by_multiplying_is_exact(page_size, column):
    arguments = pytest.importorskip("kvcanary.kernels.arguments", reason="Triton is not available on this platform")
    batch = Toy(torch.device("cpu"), "reference").batch((0, 0, 0), page_size=page_size)
    table = arguments.table_args(addressing_of(batch), 1)
    assert table.page_multiplier < 2**32
    for value in (column, 2**30 - 1, 2**30 // page_size * page_size - 1):
        assert value * table.page_multiplier >> table.page_shift == value // page_size


@pytest.mark.parametrize("row", [0, 2])
@pytest.mark.parametrize("lengths", [(2, 0), (0, 1), (0, 2)])
def test_a_batch_as_short_as_a_decode_step_need_not_be_one(row, lengths, backend, kvcanary_device):
    toy = Toy(kvcanary_device, backend)
    requests = [(row if length else 1, 0, length) for length in lengths]
    toy.step(*requests)
    toy.step((row, sum(lengths), 1))
    report = toy.canary.report()
    assert (report.violations, report.entries_verified) == ((), sum(lengths))


def test_every_changed_slot_of_a_long_request_is_counted(backend, kvcanary_device):
    length = 2**15 + 3
    tuning = pytest.importorskip("kvcanary.kernels.tuning", reason="Triton is not available on this platform")
    names = ("write_tile", "carry_block", "verify_tile", "slow_tile", "kv_tile_words")
    tiles = dict.fromkeys(names, 1 << 14)  # for the interpreter's sake
    with tuning.tuned(tuning.Tuning(**tiles if kvcanary_device.type == "cpu" else {})):
        tensors = BatchCase((RequestCase(length, 0),)).build(kvcanary_device)
        kv = torch.zeros((tensors.num_slots, 1), device=kvcanary_device)
        canary = tensors.canary(kv=[kv], backend=backend, mode="log")
    kv += 1
    canary.verify(tensors.batch)
    assert [(each.reason, each.count) for each in canary.report().violations] == [(Reason.KV_CHANGED, length)]
