"""The registry of damage: each kind is what it declares, and a new one needs nothing but its function."""

import itertools
from random import Random

import pytest
import torch

from kvcanary import Reason
from kvcanary.strategies import BatchCase, FaultCase, KVLayout, LayerCase
from kvcanary.strategies._forward.batch_form import BatchForm
from kvcanary.strategies._forward.built_step import BuiltStep
from kvcanary.strategies._forward.damage.registry import DAMAGE, Need, damage
from kvcanary.strategies._forward.damage.victim import Victim
from kvcanary.strategies._forward.faults import FAULT_KINDS
from kvcanary.strategies._forward.kv_layouts import NO_KV
from kvcanary.strategies._forward.step_case import Damage, RequestGroup, StepCase
from kvcanary.strategies._selftest.oracles import differential
from kvcanary.strategies._selftest.oracles.step_checks import check_step
from kvcanary.strategies._selftest.plan.case_maker import CaseMaker
from kvcanary.strategies._selftest.plan.forms import forms
from kvcanary.strategies._selftest.plan.kinds import alone, kinds
from kvcanary.strategies._selftest.random_steps import random_step

CPU = torch.device("cpu")
KV = KVLayout((LayerCase(),) * 2)
DOCUMENTED = """foreign_entry swapped_entries dummy_entry entry_out_of_range bad_row bad_length wrong_salt
foreign_prefix freed_slot reallocated_slot stolen_slot flipped_bit swapped_layers write_slot_out_of_range
write_slot_mismatch write_conflict padding_write write_to_free bad_parent wrong_position wrong_token non_finite
skipped_write"""


@pytest.fixture
def on_the_reference(monkeypatch):
    """Both sides run the reference, so only what damage says of itself can fail."""
    monkeypatch.setattr(differential, "subject_backend", lambda: "reference")


def test_faults_draws_the_documented_kinds():
    assert sorted(FAULT_KINDS) == sorted(DOCUMENTED.split())


def test_a_fault_can_be_built_for_a_canary_that_checks_nothing():
    planted = FaultCase("write_slot_out_of_range", BatchCase(()), KV).build(mode="none")
    assert planted.batch.out_cache_loc.tolist() == [planted.canary.num_slots]
    assert planted.step().violations == ()


def test_each_kind_has_the_variants_that_it_declares(monkeypatch):
    choose, counts = Victim.choose, dict.fromkeys(DAMAGE, 1)

    def counted(victim, options):
        counts[kind] *= len(options)
        return choose(victim, options)

    monkeypatch.setattr(Victim, "choose", counted)
    for kind, described in DAMAGE.items():
        of_states = Need.STATES in described.needs
        victim = RequestGroup(damage=(Damage(kind),), read_from=None if of_states else 0)
        form = BatchForm("states" if of_states else "list", cumulative=True, carried=1, carried_rows=True)
        built = BuiltStep(StepCase((victim,), KV, form, NO_KV if of_states else KV, convention="vllm"), CPU)
        built.adopt(canary := built.canary())
        assert len(built.plant(canary).blames) == 1, kind
    wrong = [kind for kind, count in counts.items() if count != DAMAGE[kind].variants]
    assert wrong == ["odd_nan", "nearly_non_finite"]  # Theirs depend on the dtype.


@pytest.mark.parametrize("count", [10, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", ["table", "list", "states"])
def test_damage_is_blamed_as_it_says_in_every_form(form, count, on_the_reference):
    drawn = (random_step(14, Random(seed)) for seed in itertools.count())
    cases = list(itertools.islice((case for case in drawn if case.form.kind == form), count))
    assert sum(check_step(case, CPU)["planted faults"] for case in cases) > count // 5  # Some were judged.


@pytest.mark.slow
def test_the_plan_judges_every_kind(on_the_reference):
    pytest.importorskip("triton", reason="the plan follows the kernels' tuning")
    plan = CaseMaker(Random(0), CPU)
    judged = {kind for series in (alone, kinds, forms) for case in series(plan) for kind in check_step(case, CPU)}
    assert [kind for kind in DAMAGE if kind not in judged] == []


@pytest.mark.parametrize("is_right", [True, False])
def test_a_new_kind_is_planned_and_judged(is_right, on_the_reference, monkeypatch):
    pytest.importorskip("triton", reason="the plan follows the kernels' tuning")
    monkeypatch.setitem(DAMAGE, "freed_last_slot", None)  # so that it is taken out again

    @damage(Need.ENTRY)
    def freed_last_slot(victim):
        victim.free(slot := int(victim.request.slots[victim.request.prefix_len - 1]))
        return victim.blame(Reason.FREED if is_right else Reason.MISPLACED, slot=slot)

    planned = alone(CaseMaker(Random(0), CPU))
    case = next(each for each in planned if each.expanded.targets[0].damage.kind == "freed_last_slot")
    if is_right:
        assert check_step(case, CPU)["freed_last_slot"] == 1
    else:
        with pytest.raises(AssertionError, match="freed_last_slot is not reported as MISPLACED"):
            check_step(case, CPU)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"requests": (RequestGroup(pinned_len=1),), "form": BatchForm("states")}, "a batch of states has no ranges"),
        ({"form": BatchForm(window_given=False)}, "only a ring whose ring_size is its window"),
        ({"form": BatchForm(carried=1), "calls": "callbacks"}, "callbacks take one batch"),
        ({"requests": (RequestGroup(count=2**17),) * 2}, "the number of requests must be"),
    ],
)
def test_a_step_that_cannot_be_built_is_refused(fields, message):
    with pytest.raises(ValueError, match=f"^kv-canary: {message}"):
        StepCase(**{"requests": ()} | fields)
