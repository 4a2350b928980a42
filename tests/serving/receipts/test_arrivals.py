"""What is made of an arrival, beside the receipts of the same worker or the note of another."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from serving.receipts.workers import HEADS, LAYERS, LAYOUTS, WIDTH, Worker, computed, flipped, rounded_otherwise, text

from kvcanary import KVView
from kvcanary.serving.receipts import ArrivedKV, HeldKV, fingerprints, model_digest
from kvcanary.serving.recompute import LayerGroup, Span

TOKENS, KV = text(48), computed(48)
quickly = settings(max_examples=40, deadline=None, derandomize=True)


@pytest.fixture
def worker(kvcanary_device):
    worker = Worker(device=kvcanary_device)
    worker.write(TOKENS, KV)
    return worker


def test_what_comes_back_unchanged_is_good_in_whole_and_in_part(worker):
    assert worker.load(TOKENS, KV) == worker.load(TOKENS, KV[:, :32], start=16) == "GOOD"
    assert worker.load(TOKENS, KV, first=32) == "GOOD"  # a window
    assert +worker.totals == {"arrivals_good": 3, "tokens_arrived": 48 + 16 + 48}
    assert not worker.checker.is_busy


@quickly
@given(
    st.integers(0, KV.numel() - 1),
    st.integers(0, 31),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float8_e4m3fn]),
)
def test_any_flipped_bit_is_found_in_its_run(element, bit, dtype):
    worker, kv = Worker(dtype=dtype), computed(48, dtype=dtype)
    worker.write(TOKENS, kv)
    assert worker.load(TOKENS, flipped(kv, element, bit % (8 * dtype.itemsize)), pages=[7]) == "ARRIVAL_CHANGED"
    (violation,) = worker.violations
    assert (violation.position, violation.count) == (element // (HEADS * WIDTH) % 48 // 16 * 16, 1)
    assert (violation.request_id, worker.dropped) == ("reader", [7])


def replaced(where, values):
    kv = KV.clone()
    kv[where] = values[where]
    return kv


ZEROS, OTHER, ALL = torch.zeros_like(KV), computed(48, seed=1), slice(None)
DAMAGE = {
    "zeros": ZEROS,
    "leftovers": OTHER,
    "NaN": torch.full_like(KV, torch.nan),
    "negated": -KV,
    "a layer that came late": replaced(2, OTHER),
    "the last layer came late": replaced(LAYERS - 1, OTHER),
    "the last layer, zeroed": replaced(LAYERS - 1, ZEROS),
    "half a page of the last layer": replaced((LAYERS - 1, slice(32, 40)), OTHER),
    "half the layers came late": replaced(slice(2, None), OTHER),
    "half a page": replaced((ALL, slice(40, None)), OTHER),
    "one token": replaced((ALL, 20), OTHER),
    "the last token, zeroed": replaced((ALL, 47), ZEROS),
    "one head": replaced((ALL, ALL, 1), OTHER),
    "layers out of order": KV[[1, 0, 2, 3]],
    "heads out of order": KV[:, :, [1, 0, 3, 2]],
    "tokens shifted": KV.roll(1, 1),
    "K for V": KV.roll(WIDTH // 2, 3),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_bad_even_where_other_engines_write_too(damage):
    worker = Worker(unknown_writers=True)
    worker.write(TOKENS, KV)
    assert worker.load(TOKENS, DAMAGE[damage]) == "ARRIVAL_CHANGED"


def quantised(bits):
    step = KV.float().abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    return ((KV / step).round() * step).bfloat16()


HARMLESS = {
    "another batch": rounded_otherwise(KV),
    "another last chunk": rounded_otherwise(KV, first_token=46),
    "rounding that begins in the last layer": replaced(LAYERS - 1, rounded_otherwise(KV)),
    "fp8": KV.to(torch.float8_e4m3fn).bfloat16(),
    "4 bits": quantised(4),
    "3 bits": quantised(3),
}


@pytest.mark.parametrize("ranks", [1, HEADS])
@pytest.mark.parametrize("change", HARMLESS)
def test_other_rounding_and_compression_are_unverified_and_announced(change, ranks):
    worker = Worker(ranks=ranks)
    worker.write(TOKENS, KV)
    assert worker.load(TOKENS, HARMLESS[change]) == "UNVERIFIED"
    assert worker.totals["tokens_unverified"] == (16 if change == "another last chunk" else 48)
    assert "only close to their receipts" in worker.gaps[0]


def test_every_computation_of_the_same_tokens_is_good_and_each_is_held_to_its_own_bytes(worker):
    worker.write(TOKENS, again := rounded_otherwise(KV))
    assert worker.load(TOKENS, KV) == worker.load(TOKENS, again) == "GOOD"
    assert worker.load(TOKENS, flipped(KV, 5)) == worker.load(TOKENS, flipped(again, 5)) == "ARRIVAL_CHANGED"


def test_another_prompts_kv_is_foreign_whether_or_not_its_own_was_ever_computed(worker):
    assert worker.load(text(48, seed=1), KV) == "FOREIGN_ARRIVAL"
    worker.write(text(48, seed=1), OTHER)
    assert worker.load(text(48, seed=1), KV) == "FOREIGN_ARRIVAL"
    assert worker.load(TOKENS, KV.roll(16, 1)) == "FOREIGN_ARRIVAL"  # its own pages, out of order


def test_another_tenants_kv_is_foreign_until_an_unknown_writer_shows(worker):
    assert worker.load(TOKENS, KV, salt="b") == "FOREIGN_ARRIVAL"
    worker.write(TOKENS, KV, salt="b")
    assert worker.load(TOKENS, KV, salt="b") == "GOOD"
    assert worker.load(text(48, seed=1), OTHER) == "UNVERIFIED"
    assert worker.load(TOKENS, KV, salt="c") == "UNVERIFIED"
    assert "another tenant's" in worker.gaps[-1]


@pytest.mark.parametrize(("allowed", "outcome"), [(False, "STALE_WEIGHTS"), (True, "GOOD")])
def test_kv_from_weights_that_were_replaced(allowed, outcome):
    worker = Worker(allow_stale_weights=allowed)
    worker.write(TOKENS, KV, weights=b"old")
    assert worker.load(TOKENS, KV, weights=b"new") == outcome
    assert worker.load(TOKENS, OTHER, weights=b"new") == "UNVERIFIED"  # an old receipt convicts nobody
    assert worker.load(TOKENS, KV, weights=b"old") == "GOOD"


def test_receipts_stay_within_their_bound_and_a_forgotten_one_raises_no_alarm():
    worker = Worker(receipt_bytes=12_000)
    for seed in range(6):
        worker.write(text(48, seed), computed(48, seed))
    assert worker.load(text(48, 5), computed(48, 5)) == "GOOD"
    assert worker.load(text(48, 5), computed(48, 5), salt="b") == worker.load(TOKENS, KV) == "UNVERIFIED"
    kept = worker.checker._local._values.values()
    assert sum(len(value) for values in kept for value in values) <= 12_000


def test_the_edges_of_a_run_are_unverified_unless_they_match(worker):
    assert worker.load(TOKENS, KV, start=5) == "GOOD"
    assert worker.load(TOKENS, replaced((ALL, slice(5)), OTHER), start=5) == "UNVERIFIED"  # the first five are a hit
    assert worker.load(TOKENS, KV[:, :40]) == "UNVERIFIED"
    assert worker.load(TOKENS, KV, first=13) == "UNVERIFIED"
    assert worker.totals["tokens_unverified"] == 11 + 8 + 3
    worker.write(TOKENS, KV[:, :40])
    assert worker.load(TOKENS, KV[:, :40]) == "GOOD"


def test_a_writer_does_not_vouch_for_runs_that_it_did_not_compute():
    worker = Worker()
    worker.write(TOKENS, KV, start=32)
    assert (worker.load(TOKENS, KV, start=32), worker.load(TOKENS, KV)) == ("GOOD", "UNVERIFIED")


def test_a_state_is_checked_whole(kvcanary_device):
    worker = Worker()
    states = [torch.randn(4, *shape, device=kvcanary_device) for shape in [(3, 7), (2, 9, 11)] * 2]
    group = LayerGroup("state", [(number // 2, KVView(each)) for number, each in enumerate(states)], is_state=True)

    def load(slot, length=37):
        spans = [Span(group, torch.tensor([slot], device=kvcanary_device), length - 1)]
        worker.checker.arrived([ArrivedKV(request_id="r", tokens=TOKENS, spans=spans)])
        return worker.settle()

    spans = [Span(group, torch.tensor([1], device=kvcanary_device), 36)]
    worker.checker.wrote([HeldKV(request_id="w", tokens=TOKENS, spans=spans)])
    for each in states:
        each[2], each[0] = each[1], 0
    assert (load(2), load(0), load(3), load(2, 32)) == ("GOOD", "ARRIVAL_CHANGED", "ARRIVAL_CHANGED", "FOREIGN_ARRIVAL")
    states[3][2] = flipped(states[3][2], 2 * 9 * 11 - 1)
    assert load(2) == "ARRIVAL_CHANGED"


shardings = st.fixed_dictionaries(
    {"ranks": st.sampled_from([1, 2, 4]), "page": st.sampled_from([1, 8, 16, 64]), "layout": st.sampled_from(LAYOUTS)}
)


@quickly
@given(shardings, shardings, st.integers(1, 48), st.data())
def test_a_note_and_a_seal_hold_across_shardings_page_sizes_and_layouts(sender, receiver, length, data):
    kv = KV[:, :length].contiguous()
    senders, receivers = ([Worker(rank, **each) for rank in range(each["ranks"])] for each in (sender, receiver))
    note = json.loads(json.dumps([part for each in senders for part in each.send(TOKENS, kv)]))
    assert {each.load(TOKENS, kv, note=note) for each in receivers} == {"GOOD"}
    damaged = flipped(kv, data.draw(st.integers(0, kv.numel() - 1)))
    outcomes = sorted(each.load(TOKENS, damaged, note=note) for each in receivers)
    assert outcomes == ["ARRIVAL_CHANGED"] + ["GOOD"] * (len(receivers) - 1)


def test_fingerprints_do_not_depend_on_how_the_work_is_cut_up(worker, monkeypatch):
    monkeypatch.setattr(fingerprints, "_BATCH_BYTES", 1)
    assert worker.load(TOKENS, KV) == "GOOD"


def test_a_hand_over_must_be_exact_and_the_requests_own():
    note, receiver = Worker().send(TOKENS, KV, salt="a", weights=b"packed one way"), Worker()
    assert receiver.load(TOKENS, KV, note=note, salt="a", weights=b"packed another way") == "GOOD"
    assert receiver.load(TOKENS, rounded_otherwise(KV), note=note, salt="a") == "ARRIVAL_CHANGED"
    assert receiver.load(TOKENS, KV, note=note, salt="b") == "FOREIGN_ARRIVAL"
    assert receiver.load([*TOKENS[:47], 0], KV, note=note, salt="a") == "FOREIGN_ARRIVAL"
    assert receiver.load([*TOKENS[:47], 0], KV, note=note, salt="a", has_media=True) == "GOOD"
    assert Worker(model=b"another").load(TOKENS, KV, note=note, salt="a") == "STALE_WEIGHTS"
    assert Worker(dtype=torch.float16).load(TOKENS, KV.half(), note=note, salt="a") == "UNVERIFIED"


def test_a_hand_over_from_weights_that_are_allowed_to_be_old_must_still_be_exact():
    note, receiver = Worker(model=b"old").send(TOKENS, KV), Worker(allow_stale_weights=True)
    assert receiver.load(TOKENS, KV, note=note) == "GOOD"
    assert receiver.load(TOKENS, flipped(KV, 0), note=note) == "ARRIVAL_CHANGED"
    assert receiver.load(TOKENS, KV, note=Worker(ranks=2, model=b"old").send(TOKENS, KV)) == "UNVERIFIED"


@quickly
@given(st.recursive(st.none() | st.text() | st.integers(), st.lists) | st.integers(0, 200))
def test_a_note_that_cannot_be_read_leaves_its_arrival_unverified(note):
    if isinstance(note, int):
        note = [Worker().send(TOKENS, KV)[0][: note % 200]]
    assert Worker().load(TOKENS, KV, note=note) == "UNVERIFIED"


def test_a_models_digest_is_of_what_every_rank_holds_alike():
    def digest(norm, rank):
        sharded = {
            "layers.0.mlp.up.weight": torch.full((8, 8), rank),
            "layers.0.mixer.norm.weight": torch.full((8,), rank),
        }
        return model_digest([("layers.0.input_layernorm.weight", torch.full((8,), norm)), *sharded.items()], 8)

    assert digest(1.0, 0) == digest(1.0, 1) != digest(1.5, 0)
    assert model_digest([("wte.weight", torch.ones(LAYERS, 8))], 8) is None


def test_a_run_of_two_writers_pages_is_no_alarm_where_the_store_may_mix_them():
    worker, tokens, kv = Worker(), text(32), computed(32)
    worker.write(tokens, kv)
    mixed = kv.clone()
    mixed[:, 16:19] = rounded_otherwise(kv)[:, 16:19]
    assert worker.load(tokens, mixed, may_mix_writers=True) == "UNVERIFIED"
    assert worker.load(tokens, mixed) == "ARRIVAL_CHANGED"
    assert worker.load(tokens, flipped(kv, 5), may_mix_writers=True) == "ARRIVAL_CHANGED"


def test_each_request_that_has_read_a_bad_arrival_is_named():
    worker, tokens, kv = Worker(), text(32), computed(32)
    worker.write(tokens, kv)
    assert worker.load(tokens, kv, other_readers=lambda position: ["second"]) == "GOOD"
    worker.load(tokens, flipped(kv, kv.numel() - 1), other_readers=lambda position: [f"holder of {position}"])
    assert [each.request_id for each in worker.violations] == ["reader", "holder of 16"]


def test_zeros_are_bad_with_no_receipt_unless_the_model_wrote_them():
    worker = Worker()
    assert worker.load(TOKENS, ZEROS) == "ARRIVAL_CHANGED"
    worker.write(TOKENS, ZEROS)
    assert worker.load(TOKENS, ZEROS) == "GOOD"


@pytest.mark.parametrize(("loaded", "later"), [(KV, "GOOD"), (ZEROS, "UNVERIFIED")], ids=["good", "bad"])
def test_what_was_computed_from_a_bad_arrival_gets_no_receipt(loaded, later):
    worker = Worker()
    worker.write(TOKENS, KV[:, :32])
    worker.begin_to_load(TOKENS, loaded[:, :32])
    worker.checker.wrote([HeldKV(request_id="reader", tokens=TOKENS, spans=worker.hold(KV), start=32)])
    worker.settle()
    assert worker.load(TOKENS, KV) == later


def test_a_good_hand_over_can_be_stored_and_loaded_again():
    worker = Worker()
    assert worker.load(TOKENS, KV, note=Worker().send(TOKENS, KV), issues_receipts=True) == "GOOD"
    assert (worker.load(TOKENS, KV), worker.load(TOKENS, flipped(KV, 0))) == ("GOOD", "ARRIVAL_CHANGED")


def test_an_arrival_that_was_read_only_in_part_is_never_good(worker):
    assert worker.load(TOKENS, KV, is_whole=False) == "UNVERIFIED"
    assert worker.load(TOKENS, ZEROS, is_whole=False) == "ARRIVAL_CHANGED"


def test_a_request_that_resumes_may_load_its_kv_from_before_new_weights():
    worker = Worker()
    worker.write(TOKENS, KV, weights=b"old")
    assert worker.load(TOKENS, KV, weights=b"new", may_be_stale=True) == "GOOD"
