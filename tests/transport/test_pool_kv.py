"""KV and its records, from one canary's slots to another's."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from toy import Toy

from kvcanary import Batch, Canary, CanaryLaunchCapacities, CanaryViolation, KVView, Reason, prefix_digest
from kvcanary.transport import StaleHandleError, receive_kv, send_kv

TOKENS = [5, 6, 7, 8, 9]
LAYOUTS = {  # three layers of 16 slots with 2 heads of 8: the shape, then the page and token dimensions of one layer
    "flat": ((3, 16, 2, 8), 0, None),
    "heads before tokens": ((3, 4, 2, 4, 8), 0, 2),
    "heads before pages": ((3, 2, 8, 2, 8), 1, 2),
}


def engine(device, layout="flat", dtype=torch.bfloat16, **options):
    shape, page_dim, token_dim = LAYOUTS.get(layout, layout)
    kv = [KVView(layer, page_dim, token_dim) for layer in torch.zeros(shape, dtype=dtype, device=device)]
    capacities = CanaryLaunchCapacities.from_args(req_to_token_pool_size=1, max_seq_len_per_req=16, pool_slot_count=16)
    return Canary(num_slots=16, capacities=capacities, kv=kv, **options)


def batch(slots, prefix, new):
    return Batch(
        req_pool_indices=slots.new_tensor([0]),
        prefix_lens=slots.new_tensor([len(prefix)]),
        extend_seq_lens=slots.new_tensor([len(new)]),
        req_to_token=slots[None],
        input_ids=slots.new_tensor(new),
        out_cache_loc=slots[len(prefix) :],
        prefix_digests=slots.new_tensor([prefix_digest(prefix)]),
    )


def prefilled(device, layout="flat"):
    canary, slots = engine(device, layout), torch.tensor([3, 0, 9, 10, 15], device=device)
    values = torch.randn(3, 5, 2, 8, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    with canary.step(batch(slots, [], TOKENS)):
        for view, rows in zip(canary.kv, values, strict=True):
            view.write(slots, rows)
    return canary, slots, values


@pytest.fixture
def targets(device):
    return torch.tensor([12, 1, 2, 7, 4], device=device)


@pytest.mark.parametrize(("sent", "received"), list(zip(LAYOUTS, [*LAYOUTS, "flat"][1:], strict=True)))
def test_kv_arrives_in_another_layout_and_decoding_goes_on(pool, attach, device, targets, sent, received):
    source, slots, values = prefilled(device, sent)
    handle, target = send_kv(pool, source, slots), engine(device, received)
    receive_kv(attach(handle), handle, target, targets)
    assert torch.equal(torch.stack([view.read(targets) for view in target.kv]), values)
    target.verify(batch(targets, TOKENS, []))
    target.assert_clean()
    assert target.report().entries_verified == len(TOKENS)
    assert pool.recycle() == 1


@pytest.mark.parametrize("damage", ["a stale layer", "a bit in the pool"])
def test_damage_is_raised_on_arrival(pool, attach, device, targets, damage):
    source, slots, values = prefilled(device)
    if damage == "a stale layer":
        source.kv[1].write(slots[3:4], values[1, :1])
    handle = send_kv(pool, source, slots)
    if damage == "a bit in the pool":
        region = pool._lifetime.parts.region
        region._view(handle.offset, handle._placements[-1]).view(torch.int16)[3, 1, 7] ^= 1
    with pytest.raises(CanaryViolation) as caught:
        receive_kv(attach(handle), handle, engine(device, "heads before tokens"), targets)
    assert [(each.reason, each.slot, each.count) for each in caught.value.violations] == [(Reason.KV_CHANGED, 7, 1)]


def test_an_empty_request_and_a_canary_that_is_off(pool, attach, device, targets):
    source, slots, values = prefilled(device)
    nothing, handle = send_kv(pool, source, slots[:0]), send_kv(pool, source, slots)
    consumer, target = attach(handle), engine(device, mode="none")
    receive_kv(consumer, nothing, engine(device), targets[:0])
    receive_kv(consumer, handle, target, targets)
    assert torch.equal(target.kv[2].read(targets), values[2])
    assert pool.recycle() == 2


def test_a_refused_transfer_changes_nothing(pool, attach, device, targets):
    source, slots, _ = prefilled(device)
    handle, target = send_kv(pool, source, slots), engine(device)
    consumer = attach(handle)
    for canary, wrong, message in (
        (target, targets[:4], "slots length must be 5, got 4"),
        (target, targets + 4, "slots must be from 0 to 15, got 16"),
        (target, targets - 2, "slots must be from 0 to 15, got -1"),
        (target, targets // 4, "slots must not repeat"),
        (engine(device, dtype=torch.float16), targets, r"kv\[0\] must have rows of torch.bfloat16"),
        (engine(device, ((3, 16, 8, 2), 0, None)), targets, r"shape \(2, 8\), got torch.bfloat16 and \(8, 2\)"),
        (engine(device, ((2, 16, 2, 8), 0, None)), targets, "canary.kv length must be 3, got 2"),
    ):
        with pytest.raises(ValueError, match=message):
            receive_kv(consumer, handle, canary, wrong)
    with pytest.raises(ValueError, match="must come from send_kv"):
        receive_kv(consumer, pool.publish(slots), target, targets)
    with pytest.raises(ValueError, match="slots must be from 0 to 15, got 16"):
        send_kv(pool, source, slots + 1)
    assert pool.recycle() == 0
    pool.cancel(handle)
    with pytest.raises(StaleHandleError):
        receive_kv(consumer, handle, target, targets)
    assert not any(view.tensor.any() for view in target.kv)


def test_the_example(kvcanary_device):
    example = Path(__file__).parents[2] / "examples" / "prefill_decode.py"
    run = subprocess.run([sys.executable, example, kvcanary_device.type], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith("healthy: 10 tokens arrived intact, and 3 decode steps are clean\nstale layer: caught")
    assert "slot 32" in run.stdout


def test_a_row_may_be_split_as_in_paged_keys(device, pool, attach):
    sender = Toy(device, "auto", layers=1, mode="raise")
    keys = torch.zeros(8, 2, 2, 4, 2, device=device)  # [pages, heads, head_dim / x, tokens, x]
    receiver = Toy(device, "auto", kv=[KVView(keys, page_dim=0, token_dim=3)], mode="raise")
    sender.step((0, 0, 6))
    handle = send_kv(pool, sender.canary, sender.table[0, :6])
    receive_kv(attach(handle), handle, receiver.canary, receiver.table[0, :6])
    receiver.step((0, 6, 0))
    receiver.canary.assert_clean()
    assert torch.equal(keys[1, :, :, 1].flatten(1), sender.kv[0][5])


def test_a_canary_with_opaque_layers_is_refused(pool, device):
    toy = Toy(device, "reference", layers=1, opaque_kv=[torch.zeros(8, 4, device=device)], opaque_page_size=4)
    with pytest.raises(ValueError, match="canary must have no opaque_kv"):
        send_kv(pool, toy.canary, toy.ints(0))
