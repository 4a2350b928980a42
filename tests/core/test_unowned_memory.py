"""Memory that no request owns, constants, and views of unusual layouts."""

import pytest
import torch

from kvcanary import KVView, Reason, reference


def in_pages_of_four(toy, *requests):
    toy.step(*requests, req_to_token=toy.table[:, ::4] // 4, page_size=4)


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize(("slot", "seen"), [(31, True), (6, True), (7, True), (11, True), (12, False), (16, False)])
def test_nan_in_a_dummy_slot_or_the_rest_of_a_page_is_reported_at_its_source(toy, layer, slot, seen):
    toy = toy(layers=2, check_unowned=True, reserved_slots=[31])
    toy.kv[layer][slot, 1, 3] = torch.nan
    in_pages_of_four(toy, (0, 0, 6), (1, 0, 1), (2, 0, 0))
    assert toy.found() == [(Reason.NON_FINITE, None, None, slot)] * seen


def test_a_sweep_searches_the_dummy_slots_and_only_with_check_finite(toy):
    for finite in (False, True):
        each = toy(layers=1, check_finite=finite, check_unowned=True, reserved_slots=[31])
        each.kv[0][30:] = torch.inf
        each.canary.sweep()
        assert each.found() == [(Reason.NON_FINITE, None, None, 31)] * finite


def test_a_view_can_say_that_its_bytes_are_fp8(toy, kvcanary_device):
    cache = torch.zeros(32, 8, dtype=torch.uint8, device=kvcanary_device)
    cache[1, 2] = 0x7F
    toy = toy(kv=[KVView(cache, dtype=torch.float8_e4m3fn)], check_finite=True)
    toy.step((0, 0, 2))
    assert (toy.found(), toy.canary.report().notes[:-1]) == ([(Reason.NON_FINITE, 0, 1, 1)], ())
    with pytest.raises(ValueError, match="dtype must be a torch dtype of the same size"):
        KVView(cache, dtype=torch.float16)


@pytest.mark.parametrize("check", ["step", "sweep"])
@pytest.mark.parametrize("changed", [0, 1, 2])
def test_a_constant_that_changes_is_named(toy, kvcanary_device, check, changed):
    memory = torch.ones(3000, device=kvcanary_device)
    constants = [memory[0], memory[1:2001].view(2, -1).t(), memory[2001::2]]
    toy = toy(constants=constants, poison=True, layers=1)
    toy.canary.free(toy.ints(20))
    memory[2002] = 5  # between the elements of the last
    toy.step((0, 0, 1))
    assert toy.found() == []
    memory[[0, 2000, 2999][changed]] = 0.03
    toy.step((0, 1, 1)) if check == "step" else toy.canary.sweep()
    (violation,) = toy.canary.report().violations
    assert f"CONSTANT_CHANGED before step 1: expected constants[{changed}] to stay" in str(violation)
    toy.canary.reset()
    for _ in range(2):  # a reset leaves it wrong, so the first sweep finds it
        toy.canary.sweep()
        toy.canary.accept_constants()
    assert len(toy.found()) == 1


def test_a_constant_is_followed_when_it_moves(toy, kvcanary_device):
    scale = torch.ones(4, device=kvcanary_device)
    toy = toy(constants=[scale, scale[:0]])
    for value in (1, 2):
        scale.set_(torch.full_like(scale, value))
        toy.canary.sweep()
    assert toy.found() == [(Reason.CONSTANT_CHANGED, None, None, None)]


@pytest.mark.parametrize("dims", [(2, 4), (4, 2)])
def test_a_split_token_dimension(toy, kvcanary_device, dims):
    tiled = torch.randn(4, 3, 2, 5, 4, device=kvcanary_device)  # [pages, heads, page / x, dim, x]
    view, slots = KVView(tiled, 0, dims), torch.arange(32, device=kvcanary_device)
    plain = tiled.permute(0, *dims, 1, 3).flatten(0, 2)
    assert torch.equal(view.read(slots), plain)
    toy = toy(kv=[view], poison=True)
    toy.step((1, 0, 8))
    assert torch.equal(toy.canary.save(slots[8:16])[:, 2], reference.fingerprint([KVView(plain)], slots[8:16]))
    toy.canary.free(toy.ints(13))
    assert (view.read(slots) != plain).flatten(1).any(1).nonzero().tolist() == [[13]]


def test_the_tails_of_pages_can_be_searched_without_the_dummy_slots(toy):
    toy = toy(layers=1, reserved_slots=[31], check_unowned="tails")
    toy.kv[0][3] = toy.kv[0][31] = torch.nan
    in_pages_of_four(toy, (0, 0, 2))
    toy.canary.sweep()
    assert [(each.slot, each.count) for each in toy.canary.report().violations] == [(3, 1)]


def test_by_default_nan_is_found_only_in_kv_that_a_request_wrote(toy):
    toy = toy(layers=1, reserved_slots=[31])
    toy.kv[0][3] = toy.kv[0][31] = torch.nan
    toy.step((0, 0, 3), req_to_token=toy.ints(0)[None], page_size=8)
    toy.canary.sweep()
    toy.step((1, 0, 1), req_to_token=toy.ints(3, 3)[:, None], out_cache_loc=toy.ints(3))
    assert toy.found() == [(Reason.NON_FINITE, 1, 0, 3)]


def test_a_step_after_the_forward_leaves_kv_alone_that_equals_what_the_pool_began_with(toy):
    """As when an engine is built again in the same memory, and is given the same prompt."""
    toy = toy(layers=1, track_allocations=True, poison=True)
    first, slots = toy.kv[0].clone(), toy.ints(0, 1)
    for call in (toy.canary.allocate, toy.canary.free, toy.canary.allocate):
        call(slots)
    toy.kv[0].copy_(first)
    toy.step((0, 0, 2))
    assert (toy.found(), torch.equal(toy.kv[0], first)) == ([], True)
