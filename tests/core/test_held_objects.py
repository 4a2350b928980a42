"""Nothing that a user holds can make a canary read the wrong memory, or lie: it follows the change, or refuses."""

import copy
import dataclasses
import pickle

import pytest
import torch
from torch._subclasses import FakeTensorMode
from toy import Toy

from kvcanary import Batch, CanaryViolation, KVView, Reason

MOVES = {
    "set_": lambda layer: layer.set_(layer.clone()),
    "data": lambda layer: setattr(layer, "data", layer.clone()),
    "other strides": lambda layer: layer.set_(layer.transpose(0, 2).contiguous().transpose(0, 2)),
    "storage": lambda layer: layer.untyped_storage().resize_(1 << 20),
}


@pytest.mark.parametrize("move", MOVES)
def test_kv_that_moves_is_followed(toy, move):
    toy = toy(layers=2)
    toy.step((0, 0, 4))
    before = toy.kv[1].data_ptr()
    MOVES[move](toy.kv[1])
    assert toy.kv[1].data_ptr() != before
    toy.step((0, 4, 1))
    assert toy.found() == []
    toy.kv[1][2] += 1
    toy.step((0, 5, 1))
    assert toy.found() == [(Reason.KV_CHANGED, 0, 2, 2)]


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda layer: layer.untyped_storage().resize_(0), "must hold its data"),
        (lambda layer: layer.set_(layer[:4].clone()), r"was \(32, 2, 4\) .* is now \(4, 2, 4\)"),
        (lambda layer: setattr(layer, "data", layer.half()), "is now .* torch.float16"),
    ],
)
def test_kv_that_cannot_be_followed_is_refused(toy, change, text):
    toy = toy(layers=1, poison=True)
    toy.step((0, 0, 4))
    change(toy.kv[0])
    for call in (lambda: toy.step((0, 4, 1)), toy.canary.sweep, lambda: toy.canary.free(toy.ints(0))):
        with pytest.raises(ValueError, match=text):
            call()


@pytest.mark.gpu
def test_kv_that_moves_under_a_captured_graph_is_refused(kvcanary_device):
    toy = Toy(kvcanary_device, "triton", layers=1)
    batch = toy.batch((0, 0, 4))
    with torch.cuda.graph(torch.cuda.CUDAGraph()), toy.canary.step(batch):
        pass
    toy.kv[0].set_(toy.kv[0].clone())
    with pytest.raises(RuntimeError, match="moved under a captured graph"):
        toy.canary.poll()


@pytest.mark.parametrize(
    ("name", "change", "text"),
    [
        ("prefix_lens", lambda tensor: tensor.resize_(1), "prefix_lens length must be 2, got 1"),
        ("req_pool_indices", lambda tensor: tensor.resize_(9), "prefix_lens length must be 9, got 2"),
        ("input_ids", lambda tensor: tensor.untyped_storage().resize_(0), "input_ids must hold its data"),
        ("req_to_token", torch.Tensor.t_, "req_to_token must be contiguous"),
    ],
)
def test_a_batch_whose_tensors_were_spoilt_is_refused(toy, name, change, text):
    toy = toy()
    batch = toy.batch((0, 0, 2), (1, 0, 2))
    with pytest.raises(ValueError, match=text), toy.canary.step(batch):
        change(getattr(batch, name))
    assert toy.canary.report().steps == 0


def test_a_batch_follows_rebound_tensors_and_survives_pickling(toy):
    toy = toy()
    batch = pickle.loads(pickle.dumps(toy.batch((0, 0, 2))))
    batch.out_cache_loc.set_(batch.out_cache_loc.flip(0))
    toy.canary.write(batch)
    assert toy.found() == [(Reason.WRITE_SLOT_MISMATCH, 0, 0, 1)]


def test_tensors_that_are_not_their_bytes_are_refused(toy):
    toy = toy()
    with FakeTensorMode() as mode:
        fake = mode.from_tensor(toy.ints(0, 1))
    odd = torch.frombuffer(bytearray(17), dtype=torch.int64, offset=1)
    for tensor, text in ((fake, "must be a plain tensor"), (odd, "must be aligned")):
        for call in (lambda x: toy.batch((0, 0, 2), input_ids=x), toy.canary.free, toy.canary.save):
            with pytest.raises(ValueError, match=text):
                call(tensor)
    with pytest.raises(ValueError, match="must be a plain tensor"):
        KVView(fake)
    with pytest.raises(ValueError, match="saved must hold its data"):
        toy.canary.restore(toy.ints(0), torch.zeros(1, 4, dtype=torch.int64, device="meta"))


def test_a_parameter_and_unaligned_records_are_read(toy):
    toy = toy()
    toy.step((0, 0, 2), input_ids=torch.nn.Parameter(toy.ints(0, 1), requires_grad=False))
    saved = torch.frombuffer(bytearray(65), dtype=torch.int64, offset=1).view(2, 4)
    toy.canary.restore(toy.ints(8, 9), saved.copy_(toy.canary.save(toy.ints(0, 1))))
    toy.step((0, 2, 0), req_to_token=toy.table[1:])
    toy.canary.assert_clean()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda canary: pickle.loads(pickle.dumps(canary))])
def test_a_duplicate_checks_its_own_kv_or_is_refused(toy, duplicate, backend):
    toy = toy(layers=1)
    toy.step((0, 0, 4))
    if backend == "triton":
        with pytest.raises(TypeError, match="cannot be pickled or copied"):
            duplicate(toy.canary)
        return
    toy.canary = duplicate(toy.canary)
    toy.canary.kv[0].tensor[2] += 1
    toy.step((0, 4, 1))
    assert toy.found() == [(Reason.KV_CHANGED, 0, 2, 2)]


def test_attributes_cannot_be_made_to_lie(toy):
    canary = toy(layers=1).canary
    for owner in (canary, canary.kv[0]):
        for name in [name for name in dir(owner) if name[0] != "_" and name != "mode"]:
            if not callable(getattr(owner, name)):
                with pytest.raises(AttributeError):
                    setattr(owner, name, 1)


def test_the_mode_changes_only_between_raise_and_log(toy):
    watching = toy(mode="log")
    watching.canary.mode = "raise"
    watching.canary.free(watching.ints(99))
    with pytest.raises(CanaryViolation, match="BAD_SLOT"):
        watching.canary.wait()
    for canary, mode in ((watching.canary, "none"), (toy(mode="none").canary, "raise")):
        with pytest.raises(ValueError, match="mode must be one of"):
            canary.mode = mode


def test_a_view_takes_negative_slots_for_padding():
    view = KVView(torch.ones(4, 2))
    view.write(torch.tensor([-1, 1]), torch.tensor([[7.0, 7.0], [5.0, 6.0]]))
    assert view.read(torch.tensor([1, -1, 3])).tolist() == [[5, 6], [0, 0], [1, 1]]
    with pytest.raises(ValueError, match="slots must be below 4, got 4"):
        view.read(torch.tensor([4]))


def test_a_step_inside_torch_compile_warns(toy):
    toy = toy()

    @torch.compile(backend="eager")
    def forward(x: torch.Tensor, batch: Batch):
        with toy.canary.step(batch):
            return x.sin()

    with pytest.warns(UserWarning, match="put the block around the compiled call"):
        forward(torch.ones(2), toy.batch((0, 0, 2)))
    toy.canary.assert_clean()


def test_batches_in_the_same_memory_are_told_apart_by_all_else(toy):
    """The launches of a step that repeats are remembered."""
    toy = toy()
    toy.step((0, 0, 4))
    batch, seven, wide = toy.batch((0, 4, 1)), toy.ints(7), toy.table.view(torch.int64).as_strided((2, 8), (8, 1))
    variants = [{}, {"sliding_window": 2}, {"positions": seven}, {"expected_tokens": seven}, {}]
    for changes in [*variants, {"req_to_token": toy.table[:2]}, {"req_to_token": wide}]:
        with toy.canary.step(dataclasses.replace(batch, **changes)):
            pass
    report = toy.canary.report()
    found = [(each.step, each.reason) for each in report.violations]
    assert found[:2] == [(3, Reason.WRONG_POSITION), (4, Reason.WRONG_TOKEN)]
    assert (report.entries_verified, {step for step, _ in found[2:]}) == (25, {7})
