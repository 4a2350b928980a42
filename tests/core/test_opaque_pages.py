"""Layers in which a token's bytes may lie anywhere in its page."""

import contextlib
import json
from pathlib import Path
from random import Random

import pytest
import torch
from toy import tokens_of

from kvcanary import Reason, StateBatch
from kvcanary.opaque import ShareView

PAGE = 4


class Engine:
    """A toy whose pool has one layer of rows, and one laid out as `[pages, dim, tokens]`."""

    def __init__(self, make_toy, device, rows=1, **options):
        self.pages = torch.randn(8, 6, PAGE, device=device)
        self.toy = make_toy(layers=rows, opaque_kv=[self.pages], opaque_page_size=PAGE, **options)
        self.canary = self.toy.canary

    def write(self, slots):
        slots = slots.long()
        self.pages[slots // PAGE, :, slots % PAGE] = torch.randn(len(slots), 6, device=slots.device)
        for layer in self.toy.kv:
            layer[slots] += 1

    def step(self, *requests, how="around"):
        batch = self.toy.batch(*requests)
        if how in ("after", "callbacks after"):
            self.write(batch.out_cache_loc)
        if how.startswith("callbacks"):
            self.canary.verify(batch)
            if how == "callbacks":
                self.write(batch.out_cache_loc)
            self.canary.write(batch)
            return
        with self.canary.step(batch, early=how == "early"):
            if how != "after":
                self.write(batch.out_cache_loc)

    def move_tokens(self, sources, targets):
        self.pages[targets // PAGE, :, targets % PAGE] = self.pages[sources // PAGE, :, sources % PAGE]
        for layer in self.toy.kv:
            layer[targets] = layer[sources]

    def move_page(self, source, target):
        within = torch.arange(PAGE, device=self.pages.device)
        self.move_tokens(source * PAGE + within, target * PAGE + within)


HOWS = ["around", "after", "early", "callbacks", "callbacks after"]


@pytest.fixture
def engine(toy, kvcanary_device):
    return lambda **options: Engine(toy, kvcanary_device, **options)


@pytest.mark.parametrize("rows", [0, 1])
@pytest.mark.parametrize("how", HOWS)
def test_filling_a_page_is_clean_and_a_stray_write_to_a_full_one_names_its_request(engine, how, rows):
    engine = engine(rows=rows)
    engine.step((0, 0, 2), (1, 0, 3), how=how)
    for prefix in range(2, 5):
        engine.step((0, prefix, 1), (1, prefix + 1, 1), how=how)
    engine.canary.sweep()
    assert engine.toy.found() == []
    engine.pages[2, 5, 0] += 1  # a byte of position 0, in the share of position 3
    engine.step((0, 5, 1), (1, 6, 1), how=how)
    assert engine.toy.found() == [(Reason.KV_CHANGED, 1, 3, 11)]


def test_the_rows_of_a_page_that_is_being_filled_are_still_checked(engine):
    engine = engine()
    engine.step((0, 0, 2))
    engine.toy.kv[0][1, 0, 0] += 1
    engine.step((0, 2, 1))
    assert engine.toy.found() == [(Reason.KV_CHANGED, 0, 1, 1)]


@pytest.mark.parametrize("seed", range(3))
def test_drafts_moves_forks_offloads_and_failed_forwards_raise_no_alarm(engine, seed):
    engine, random, length = engine(), Random(seed), 1
    toy, canary = engine.toy, engine.canary
    engine.step((0, 0, 1))
    for _ in range(12):
        match random.choice(["drafts", "drafts", "tokens", "page", "offload", "adopt", "fail"]):
            case "drafts":  # some are rolled back, and their slots written again
                length = min(length, 5)
                engine.step((0, length, 3), how=random.choice(HOWS))
                length += random.randint(1, 3)
            case "tokens":  # to another place in another page, beside tokens that stay
                source, target = toy.table[0, random.randrange(length)][None].long(), toy.ints(random.randrange(16, 24))
                engine.move_tokens(source, target)
                canary.copy(source, target)
            case "page":
                engine.move_page(0, 4)
                canary.copy(toy.ints(0), toy.ints(4), page_size=PAGE)
            case "offload":  # saved by pages or by slots, and restored either way
                ways = [(toy.ints(0), toy.ints(5), PAGE), (toy.ints(0, 1, 2, 3), toy.ints(20, 21, 22, 23), 1)]
                (source, _, saved_size), (_, target, size) = random.choices(ways, k=2)
                saved = canary.save(source, page_size=saved_size).cpu()
                engine.move_page(0, 5)
                canary.restore(target, saved, page_size=size)
            case "adopt":
                engine.write(toy.ints(26))
                canary.adopt(toy.table[3], tokens_of(3, 3), start=2)
            case "fail":
                length = min(length, 7)
                with contextlib.suppress(ZeroDivisionError), canary.step(batch := toy.batch((0, length, 1))):
                    engine.write(batch.out_cache_loc)
                    raise ZeroDivisionError
        canary.sweep()
    canary.assert_clean()


@pytest.mark.parametrize(
    ("page_size", "damaged", "found"), [(PAGE, "page", 16), (PAGE, "row", 17), (1, "page", None), (1, "row", 17)]
)
def test_a_copy_by_pages_checks_the_opaque_bytes_and_one_by_slots_only_the_rows(engine, page_size, damaged, found):
    engine = engine()
    engine.step((0, 0, 4))
    engine.move_page(0, 4)
    (engine.pages[4] if damaged == "page" else engine.toy.kv[0][17])[0, 0] += 1
    sources = engine.toy.ints(*range(PAGE // page_size))
    engine.canary.copy(sources, sources + 16 // page_size, page_size=page_size)
    assert engine.toy.found() == ([] if found is None else [(Reason.KV_CHANGED, None, None, found)])


def test_records_saved_by_slots_pass_between_canaries_with_and_without_opaque_layers(engine, toy):
    engine = engine()
    plain, slots = toy(kv=engine.toy.kv), engine.toy.ints(0, 1, 2, 3)
    engine.step((0, 0, 4))
    plain.step((0, 0, 4))
    assert torch.equal(engine.canary.save(slots), plain.canary.save(slots))
    engine.canary.restore(slots, plain.canary.save(slots))
    engine.pages[0, 0, 0] += 1
    engine.canary.sweep()
    assert [(each.reason, each.slot, each.count) for each in engine.canary.report().violations] == [
        (Reason.KV_CHANGED, 0, 1)
    ]


def holding_the_sample(toy, device):
    """Page 2 has the bytes that release 0.3.0 saved records-v2.json over, so never change these formulas."""
    rows, uneven, split = (torch.arange(size, device=device) / 4 for size in (32 * 3, 8 * 13, 2 * 8 * 8))
    layers = [rows.view(32, 3), uneven.view(8, 13), split.view(2, 8, 8).transpose(0, 1)]  # all of K, then all of V
    return toy(kv=layers[:1], opaque_kv=layers[1:], opaque_page_size=PAGE), layers


@pytest.mark.parametrize(
    ("layer", "element", "slots"),
    [(None, None, []), (0, (9, 2), [9]), (1, (2, 12), [11]), (1, (2, 4), [9]), (2, (2, 1, 4), [10])],
    ids=["unchanged", "a row", "the last share", "a middle share", "a page with a gap"],
)
def test_the_sample_of_version_2_still_vouches_for_the_same_bytes(toy, kvcanary_device, layer, element, slots):
    saved = json.loads((Path(__file__).parents[1] / "samples/records-v2.json").read_text())["saved"]
    toy, layers = holding_the_sample(toy, kvcanary_device)
    if layer is not None:
        layers[layer].view(torch.int32)[element] ^= 1
    toy.canary.restore(toy.ints(2), torch.tensor(saved), page_size=PAGE)
    if layer is None:
        toy.step((1, PAGE, 1), salt="sample")
    assert toy.found() == [(Reason.KV_CHANGED, None, None, slot) for slot in slots]


@pytest.mark.parametrize(
    "lay_out",
    [
        lambda memory: memory[:24].view(2, 3, 4),
        lambda memory: memory[:26].view(2, 13),  # not a multiple of the page size
        lambda memory: memory[:4].view(2, 2),  # fewer elements than slots
        lambda memory: memory[:48].view(2, 2, 3, 4).permute(1, 3, 0, 2),  # all of K, and then all of V
        lambda memory: memory[1:81].view(2, 5, 8)[:, :, :6:2],
        lambda memory: memory[:2],
    ],
)
def test_the_shares_cover_a_page_and_nothing_else(lay_out):
    pages = lay_out(torch.arange(100))
    shares = ShareView(pages, slots_per_page=PAGE).read(torch.arange(PAGE, 2 * PAGE))
    assert set(shares.flatten().tolist()) == set(pages[1].flatten().tolist())


def test_what_opaque_layers_cannot_do_is_said(engine, toy, kvcanary_device):
    pages = torch.full((8, 16), torch.nan, device=kvcanary_device)
    for options, text in [
        ({"poison": True}, "poison cannot be used with opaque_kv"),
        ({"opaque_page_size": None}, "opaque_page_size must be an integer"),
        ({"opaque_page_size": 2}, r"opaque_kv\[0\] length must be >= 16, got 8"),
        ({"opaque_kv": pages}, "opaque_kv must be a list of tensors"),
        ({"opaque_kv": [pages[:, :0]]}, r"opaque_kv\[0\] must be a \[pages, ...\] tensor of real numbers"),
    ]:
        with pytest.raises(ValueError, match=text):
            toy(**{"opaque_kv": [pages], "opaque_page_size": PAGE} | options)
    opaque = toy(opaque_kv=[pages], opaque_page_size=PAGE)
    opaque.step((0, 0, 1))
    assert opaque.found() == []
    assert opaque.canary.report().notes[0].startswith("opaque layers are not searched for NaN")
    one = opaque.ints(1)
    lengths = {"req_pool_indices": one, "prefix_lens": one, "extend_seq_lens": one}
    with pytest.raises(ValueError, match="a pool of recurrent states has no pages"):
        opaque.canary.step(StateBatch(**lengths, input_ids=one, state_slots=one, out_cache_loc=one))
