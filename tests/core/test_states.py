"""Recurrent states, with the right answers spelled out."""

import contextlib

import pytest
import torch
from toy import capacities, tokens_of

from kvcanary import Canary, Reason, StateBatch, prefix_digest
from kvcanary.records import sampled_elements

UNSAMPLED = min(set(range(40_000)) - set(sampled_elements(160_000, 4).tolist()))  # of a state of 40,000 floats


def states(toy, *requests, **changes):
    """Each request is (row, prefix length, the slot loaded, the slot that each new token leaves a state in)."""
    return StateBatch(
        **{
            "req_pool_indices": toy.ints(*(each[0] for each in requests)),
            "prefix_lens": toy.ints(*(each[1] for each in requests)),
            "extend_seq_lens": toy.ints(*(len(each[3]) for each in requests)),
            "state_slots": toy.ints(*(each[2] for each in requests)),
            "input_ids": toy.ints(*(100 * row + old + i for row, old, _, new in requests for i in range(len(new)))),
            "out_cache_loc": toy.ints(*(slot for each in requests for slot in each[3])),
            "prefix_digests": toy.ints(*(prefix_digest(tokens_of(row, old)) for row, old, _, _ in requests)),
        }
        | changes
    )


def forward(toy, *requests, **changes):
    with toy.canary.step(states(toy, *requests, **changes)):
        for view in toy.canary.kv:
            view.tensor[[slot for each in requests for slot in each[3] if slot >= 0]] += 1


@pytest.fixture
def running(toy):
    """Requests 0 and 1 have run four tokens, into slots 1 and 2. Request 0 left a checkpoint after two, in slot 3."""
    toy = toy(layers=2, reserved_slots=[0], kv_audit_bytes=0)
    forward(toy, (0, 0, -1, [-1, 3, -1, 1]), (1, 0, -1, [-1, -1, -1, 2]))
    return toy


def test_decodes_checkpoints_forks_drafts_offload_and_padding_are_clean(running):
    toy = running
    forward(toy, (0, 4, 1, [1]), (-1, 9, 0, [0]), (1, 4, 2, [2, 4, 5]))
    for layer in toy.kv:
        layer[6], layer[7], layer[8] = layer[3], layer[1], 0
    toy.canary.copy(toy.ints(3), toy.ints(6))
    toy.canary.restore(toy.ints(7), toy.canary.save(toy.ints(1)).cpu())
    forward(toy, (0, 2, 6, [6]), (0, 5, 7, [7]), (1, 6, 4, [2]), (2, 0, 8, [8]), prefix_digests=None)
    forward(toy, (0, 3, 6, [6]), (1, 7, 2, [2]), (2, 1, 8, [8]))
    toy.canary.sweep()
    report = toy.canary.report()
    assert (report.violations, report.steps, report.entries_audited, report.digests_checked) == ((), 4, 8, 5)


@pytest.mark.parametrize(
    ("request_", "found"),
    [
        ((0, 4, -1), (Reason.STATE_NOT_LOADED, 0, 3, None)),
        ((2, 0, 1), (Reason.STALE_STATE, 2, 0, 1)),
        ((0, 4, 3), (Reason.MISPLACED, 0, 3, 3)),
        ((0, 4, 2), (Reason.WRONG_PREFIX, 0, 3, 2)),
        ((0, 4, 0), (Reason.RESERVED_SLOT, 0, 3, 0)),
        ((0, 4, 9), (Reason.UNWRITTEN, 0, 3, 9)),
        ((0, 4, 32), (Reason.BAD_SLOT, 0, 3, 32)),
        ((0, -1, 1), (Reason.BAD_LENGTH, 0, None, None)),
    ],
)
def test_a_wrong_state_is_reported_before_the_forward(running, request_, found):
    forward(running, (*request_, [10]))
    assert running.found() == [found]


def test_two_requests_that_leave_their_states_in_one_slot(running):
    forward(running, (0, 4, 1, [1]), (1, 4, 2, [1]))
    assert [found[::3] for found in running.found()] == [(Reason.WRITE_CONFLICT, 1)]


@pytest.mark.parametrize("layer", [0, 17, 35])
def test_a_stale_layer_of_a_large_state_is_seen_whatever_the_budget(toy, kvcanary_device, layer):
    pool = torch.randn(36, 32, 1024, device=kvcanary_device).transpose(0, 1)  # all layers in one view
    toy = toy(kv=[pool], kv_audit_bytes=1)
    forward(toy, (0, 0, -1, [1]), (1, 0, -1, [2]))
    toy.canary.sweep()
    pool[2, layer] = pool[3, layer]
    forward(toy, (0, 1, 1, [1]), (1, 1, 2, [2]))
    assert toy.found() == [(Reason.KV_CHANGED, 1, 0, 2)]


def test_a_large_state_is_checked_on_arrival_by_a_canary_that_has_run_no_step(toy, kvcanary_device):
    sender, receiver = (toy(kv=[torch.randn(32, 8192, device=kvcanary_device) for _ in range(2)]) for _ in range(2))
    forward(sender, (0, 0, -1, [1, 2]))
    for source, target in zip(sender.canary.kv, receiver.canary.kv, strict=True):
        target.tensor[5:7] = source.tensor[1:3]
    target.tensor[6] = 0
    receiver.canary.restore(receiver.ints(5, 6), sender.canary.save(sender.ints(1, 2)))
    assert receiver.found() == [(Reason.KV_CHANGED, None, None, 6)]
    assert receiver.canary.report().violations[0].writer_step == 0


def test_poison_spares_the_zeros_that_a_new_request_loads(backend, kvcanary_device):
    states, one = torch.zeros(4, 16, device=kvcanary_device), torch.ones(1, dtype=torch.int64, device=kvcanary_device)
    canary = Canary(
        num_slots=4, capacities=capacities(), kv=[states], track_allocations=True, poison=True, backend=backend
    )
    lengths = {"req_pool_indices": one, "prefix_lens": one - 1, "extend_seq_lens": one}
    canary.allocate(one)
    with canary.step(StateBatch(**lengths, input_ids=one, state_slots=one, out_cache_loc=one)):
        states[1] += 7
    assert states[1].tolist() == [7] * 16
    canary.assert_clean()


@pytest.mark.parametrize(("width", "found", "unaudited"), [(8, [(Reason.KV_CHANGED, 1, 2, 2)], 0), (8192, [], 2)])
def test_an_adopted_state_is_no_false_alarm(toy, kvcanary_device, width, found, unaudited):
    """A large one is sampled, so its bytes are checked only from its next write on."""
    pool = torch.randn(32, width, generator=torch.Generator().manual_seed(0)).to(kvcanary_device)
    toy = toy(kv=[pool])
    for row in (0, 1):
        toy.canary.adopt(toy.ints(-1, -1, row + 1), tokens_of(row, 3))
    pool[2] += 1
    forward(toy, (0, 3, 1, [1]), (1, 3, 2, [2]))
    assert (toy.found(), toy.canary.report().entries_unaudited) == (found, unaudited)
    pool[1] += 1
    forward(toy, (0, 4, 1, [1]))
    assert toy.found()[-1] == (Reason.KV_CHANGED, 0, 3, 1)


def test_a_large_state_is_taken_on_trust_by_writing_its_last_token(toy, kvcanary_device):
    toy = toy(kv=[pool := torch.randn(32, 8192, device=kvcanary_device)])
    for row in (0, 1):
        lengths = {"req_pool_indices": toy.ints(row), "prefix_lens": toy.ints(2), "extend_seq_lens": toy.ints(1)}
        last = {"input_ids": toy.ints(100 * row + 2), "prefix_digests": toy.ints(prefix_digest(tokens_of(row, 2)))}
        toy.canary.write(StateBatch(**lengths, **last, state_slots=toy.ints(-1), out_cache_loc=toy.ints(row)))
    pool[1] += 1
    forward(toy, (0, 3, 0, [0]), (1, 3, 1, [1]))
    assert toy.found() == [(Reason.KV_CHANGED, 1, 2, 1)]


@pytest.mark.parametrize("large_layers", [1, 3])
def test_a_transposed_bf16_state_beside_a_large_one(toy, kvcanary_device, large_layers):
    """Its bytes are gathered one by one, by more threads than it has pieces."""
    conv = torch.zeros(32, 3, 256, dtype=torch.bfloat16, device=kvcanary_device).transpose(1, 2)
    toy = toy(kv=[conv, *torch.zeros(large_layers, 32, 8192, device=kvcanary_device)])
    forward(toy, (0, 0, 1, [1]), (1, 0, 2, [2]))
    forward(toy, (0, 1, 1, [1]), (1, 1, 2, [2]))
    toy.canary.assert_clean()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.complex64])
def test_a_state_of_negative_zeros_is_nothing(toy, kvcanary_device, dtype):
    values = torch.full((32, 16), -0.0, dtype=dtype.to_real(), device=kvcanary_device)
    tiny = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}[values.element_size()]
    values.view(tiny)[2, 5] += 1  # the smallest negative number
    values.view(torch.uint8)[3, 3] ^= 0x80 if dtype is torch.float64 else 0x01  # in float64, not the sign
    toy = toy(kv=[values.view(dtype)], check_state_writes=False)
    with toy.canary.step(states(toy, (0, 0, 1, [1]), (1, 0, 2, [2]), (2, 0, 3, [3]))):
        pass
    assert toy.found() == [(Reason.STALE_STATE, 1, 0, 2), (Reason.STALE_STATE, 2, 0, 3)]


def test_the_lowest_integer_is_not_nothing(toy, kvcanary_device):
    toy = toy(kv=[torch.full((32, 4), -128, dtype=torch.int8, device=kvcanary_device)])
    forward(toy, (0, 0, 1, [1]))
    assert toy.found() == [(Reason.STALE_STATE, 0, 0, 1)]


@pytest.mark.parametrize("slots", [None, (2, 1, -1)])
def test_a_sweep_finds_nan_outside_the_sample_and_the_report_admits_the_sample(toy, kvcanary_device, slots):
    toy = toy(kv=[pool := torch.ones(32, 40_000, device=kvcanary_device)])
    forward(toy, (0, 0, -1, [1]), (1, 0, -1, [2]))
    pool[1, UNSAMPLED] = pool[1, -1] = pool[3, UNSAMPLED] = torch.nan
    toy.canary.copy(toy.ints(1), toy.ints(1))
    assert toy.found() == []
    toy.canary.sweep(slots and toy.ints(*slots))
    report = toy.canary.report()
    assert [(each.reason, each.slot, each.count) for each in report.violations] == [(Reason.NON_FINITE, 1, 1)]
    assert report.notes[0].startswith("recurrent states are sampled")


# A forward must change the states that it leaves.


@pytest.fixture(params=[16, 40_000], ids=["small", "sampled"])
def zeroed(request, toy, kvcanary_device):
    return toy(kv=[torch.zeros(32, request.param, device=kvcanary_device)], reserved_slots=[0])


@pytest.mark.parametrize("how", ["step", "early", "callbacks"])
@pytest.mark.parametrize(("skipped", "found"), [(1, (0, 4, 1)), (2, (1, 3, 2)), (3, (1, 1, 3))])
def test_a_state_or_checkpoint_that_is_never_written_is_found(zeroed, how, skipped, found):
    toy, canary = zeroed, zeroed.canary
    forward(toy, (0, 0, -1, [-1, -1, -1, 1]))
    batch = states(toy, (0, 4, 1, [1]), (1, 0, -1, [-1, 3, -1, 2]), (-1, 0, 0, [0]))
    written = [slot for slot in (1, 2, 3) if slot != skipped]
    if how == "callbacks":
        canary.verify(batch)
        canary.kv[0].tensor[written] += 1
        canary.write(batch)
    else:
        with canary.step(batch, early=how == "early"):
            canary.kv[0].tensor[written] += 1
    assert toy.found() == [(Reason.STATE_NOT_WRITTEN, *found)]
    assert canary.report().violations[0].step == (2 if how == "callbacks" else 1)


def test_a_state_that_goes_to_another_requests_slot_is_found(zeroed):
    """A kernel's address wraps, and the other request's own update hides the damage there."""
    forward(zeroed, (0, 0, -1, [1]))
    with zeroed.canary.step(states(zeroed, (0, 1, 1, [1]), (1, 0, -1, [-1, 5]))):
        zeroed.canary.kv[0].tensor[1] += 2
    assert zeroed.found() == [(Reason.STATE_NOT_WRITTEN, 1, 1, 5)]


def test_a_state_may_stay_under_a_repeated_token(zeroed):
    """As a convolution's window does, or a bf16 state at a fixed point."""
    forward(zeroed, (0, 0, -1, [1]), input_ids=zeroed.ints(7), prefix_digests=None)
    for prefix in (1, 2):
        with zeroed.canary.step(states(zeroed, (0, prefix, 1, [1]), input_ids=zeroed.ints(7), prefix_digests=None)):
            pass
    zeroed.canary.assert_clean()


@pytest.mark.parametrize("between", ["nothing", "free", "reset", "a failed forward"])
def test_a_slot_may_already_hold_the_very_same_state(zeroed, between):
    toy, pool = zeroed, zeroed.canary.kv[0].tensor
    forward(toy, (2, 0, -1, [1]))
    prefill = states(toy, (0, 0, -1, [-1, 1]))
    with contextlib.suppress(ZeroDivisionError), toy.canary.step(prefill):
        pool[1] = 5
        if between == "a failed forward":
            raise ZeroDivisionError
    if between == "free":
        toy.canary.free(toy.ints(1))
    if between == "reset":
        toy.canary.reset()
    with toy.canary.step(prefill):
        pool[1] = 5
    toy.canary.assert_clean()


def test_a_change_that_the_sample_misses_is_still_a_write(toy, kvcanary_device):
    toy = toy(kv=[pool := torch.zeros(32, 40_000, device=kvcanary_device)])
    for prefix in range(2):
        with toy.canary.step(states(toy, (0, prefix, 1, [1]))):
            pool[1, UNSAMPLED] += 1
    toy.canary.assert_clean()


@pytest.mark.parametrize(("budget", "steps"), [(0, [0]), (160_000, [0, 2, 4]), (320_000, [0, 1, 2, 3, 4])])
def test_large_states_of_decodes_take_turns_and_that_of_a_prefill_does_not(toy, kvcanary_device, budget, steps):
    toy = toy(kv=[torch.zeros(32, 40_000, device=kvcanary_device)], kv_audit_bytes=budget)
    for request in [(1, 0, -1, [-1, 1]), *((1, prefix, 1, [1]) for prefix in range(2, 6))]:
        with toy.canary.step(states(toy, request)):
            pass
    assert [each.step for each in toy.canary.report().violations] == steps


def test_a_state_may_not_be_verified_after_its_own_write(running):
    """The write has replaced the record that the request loaded, which would give a false alarm."""
    batch = states(running, (0, 4, 1, [1]))
    running.canary.write(batch)
    with pytest.raises(ValueError, match="call verify before the forward and write after it"):
        running.canary.verify(batch)
