"""Fingerprints, NaN and poison, for every dtype and way of laying a row out."""

import pytest
import torch
from toy import Toy, capacities

from kvcanary import Canary, KVView, Reason, reference
from kvcanary.backend import FINITE_DTYPES
from kvcanary.strategies import KVLayout, LayerCase
from kvcanary.strategies._selftest.oracles.arithmetic import check_layout

LAYOUTS = {
    "more layers than loads in flight": KVLayout((LayerCase("bfloat16", 2, 16, "phtd"),) * 11, 4),
    "rows of several pieces": KVLayout((LayerCase("float32", 3, 400, "phtd"),) * 2, 2),
    "MLA rows": KVLayout(tuple(LayerCase("uint8", 1, size) for size in (656, 584, 352)), 3),
    "tokens innermost": KVLayout((LayerCase("float16", 2, 5, "phdt"), LayerCase("int64", 2, 3, "dhtp")), 3),
    "misaligned": KVLayout(tuple(LayerCase("float8_e5m2", 2, 16, offset=offset) for offset in (1, 2, 4, 8)), 1),
    "padded": KVLayout(tuple(LayerCase("float32", 2, 4, order, gap=1) for order in ("pthd", "hdtp", "hptd")), 2),
    "one byte": KVLayout((LayerCase("uint8", 1, 1),)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(name, kvcanary_device):
    check_layout(LAYOUTS[name], kvcanary_device)


def test_every_byte_and_every_swap_changes_the_fingerprint():
    kv = LAYOUTS["MLA rows"].build(1) + LAYOUTS["rows of several pieces"].build(1)
    slot = torch.tensor([0])
    seen = {int(reference.fingerprint(kv, slot)), int(reference.fingerprint([*kv[:3], kv[4], kv[3]], slot))}
    edits = [(view, byte) for view in kv for byte in range(view.row_bytes - 1, -1, -37)]
    for view, byte in edits:
        row = view.read(slot)
        row.view(-1).view(torch.uint8)[byte] ^= 0x80
        view.write(slot, row)
        seen.add(int(reference.fingerprint(kv, slot)))
    assert len(seen) == 2 + len(edits)


def test_one_tensor_of_all_layers_is_read_in_place(backend, kvcanary_device):
    pool = torch.randn(2, 3, 8, 4, 2, 8, dtype=torch.complex64, device=kvcanary_device)
    toy = Toy(kvcanary_device, backend, kv=[KVView(pool, page_dim=2, token_dim=-3)])
    toy.step((1, 0, 6))
    pool[1, 2, 3, 1, 1, 7] += 1j
    toy.step((1, 6, 0))
    assert toy.found() == [(Reason.KV_CHANGED, 1, 5, 13)]


@pytest.mark.parametrize("dtype", FINITE_DTYPES, ids=str)
def test_check_finite_knows_every_bit_pattern_of_the_top_byte(dtype, backend, kvcanary_device):
    """Every finite value passes, and each kind of NaN or infinity fails in each place within 16 bytes."""
    size = dtype.itemsize
    tops = torch.arange(1 << min(16, 8 * size))
    bits = (tops << max(0, 8 * size - 16)).to({1: torch.uint8, 2: torch.int16, 4: torch.int32}[size])
    finite = bits.view(dtype).float().isfinite()
    rows = bits[finite].repeat(2)[: max(len(bits), 512)]
    rows = rows.repeat(2)[: len(rows) // 32 // 16 * 16 * 32 or 512].reshape(32, -1).clone()
    kv = rows.to(kvcanary_device)
    toy = Toy(kvcanary_device, backend, kv=[kv.view(dtype)], check_finite=True)
    toy.step(*[(row, 0, 8) for row in range(4)])
    assert toy.found() == []
    bad = bits[~finite]
    for slot in range(16):
        kv[slot, -1 - slot] = bad[slot * (len(bad) - 1) // 15]
    toy.step(*[(row, 0, 8) for row in range(4)])
    assert [(v.reason, v.slot, v.count) for v in toy.canary.report().violations] == [
        (Reason.NON_FINITE, slot, 8) for slot in (0, 8)
    ]


@pytest.mark.parametrize("dtype", [*FINITE_DTYPES, torch.float64], ids=str)
def test_poison_is_finite(dtype):
    toy = Toy(torch.device("cpu"), "reference", kv=[kv := torch.zeros(32, 8).to(dtype)], poison=True)
    toy.canary.free(toy.ints(3))
    assert kv[3].double().isfinite().all()
    assert (kv[3].double() != kv[2].double()).all()


@pytest.mark.parametrize(
    ("words", "rewritten", "caught"),
    [
        (8, [0], True),
        (8, [7], True),
        (8, [3, 4], False),
        (6, [5], True),
        (6, [2], False),
        (2, [], True),
        (2, [1], False),
    ]
    + [(520, range(start, start + 516), True) for start in (0, 4)],
)
def test_sixteen_bytes_of_poison_are_a_missing_write(words, rewritten, caught, backend, kvcanary_device):
    kv = torch.zeros(32, words, device=kvcanary_device)
    toy = Toy(kvcanary_device, backend, kv=[kv], poison=True)
    toy.canary.free(toy.ints(1))
    kv[1, list(rewritten)] = 0
    toy.step((0, 0, 3))
    assert toy.found() == [(Reason.KV_NOT_WRITTEN, 0, 1, 1)] * caught


def test_padding_is_not_poisoned_even_where_every_slot_has_one_address(backend, kvcanary_device):
    kv = torch.zeros(1, 4, device=kvcanary_device)
    canary = Canary(num_slots=1, capacities=capacities(), kv=[kv], poison=True, backend=backend)
    canary.free(torch.tensor([-1], device=kvcanary_device))
    assert not kv.any()
