"""The properties that `kvcanary fuzz` runs. xdist spreads tests and not examples, so the slow ones are sharded."""

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from kvcanary import reference
from kvcanary.strategies._forward.step_case import Damage, RequestGroup, StepCase
from kvcanary.strategies._selftest.oracles.differential import BackendPair
from kvcanary.strategies._selftest.oracles.step_checks import check_step
from kvcanary.strategies._selftest.properties import PROPERTIES
from kvcanary.strategies._selftest.random_steps import random_step

NARROW_STEPS = st.randoms(use_true_random=True).map(lambda random: random_step(12, random))
ERRORS = ["capacities", "capacity errors", "batch errors"]
SHARDS = [
    (name, shard) for name, each in PROPERTIES.items() if name not in ERRORS for shard in range(1 + (each.weight >= 10))
]


def check(name, shard, device):
    tested = PROPERTIES[name]
    cheap = device.type == "cuda" or tested.weight == 1

    @settings(max_examples=settings.default.max_examples * (6 if cheap else 1))
    @given(NARROW_STEPS if name == "wide batches" else tested.cases())
    def holds(case):
        tested.run(case, device)

    (seed(shard)(holds) if settings.default.derandomize else holds)()


@pytest.mark.parametrize("name", ERRORS)
def test_errors(name, kvcanary_device):
    check(name, 0, kvcanary_device)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shard"), SHARDS)
def test_property(name, shard, kvcanary_device):
    check(name, shard, kvcanary_device)


@pytest.mark.parametrize("pinned_len", [1, 3, 4])
@pytest.mark.parametrize("first_wins", [False, True])
def test_either_of_two_stores_to_one_slot_may_win(first_wins, pinned_len, kvcanary_device, monkeypatch):
    """One of the two references must differ from the kernels, whichever store wins in those."""
    if first_wins:
        last_of_each = reference._last_of_each
        monkeypatch.setattr(reference, "_last_of_each", lambda *both: last_of_each(*(each.flip(0) for each in both)))
    monkeypatch.setattr(BackendPair, "_races", lambda self: True)
    group = RequestGroup(prefix_len=2, extend_len=2, pinned_len=pinned_len, damage=(Damage(kind="write_conflict"),))
    assert check_step(StepCase(requests=(group,)), kvcanary_device)["write_conflict"] == 1
