"""A healthy engine is never reported; a wrong read always is, with the right slot."""

from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument, NoSuchExample

from kvcanary.simulator import simulate
from kvcanary.simulator._behaviours import BEHAVIOURS
from kvcanary.simulator._faults import FAULTS
from kvcanary.strategies._engines.simulations import (
    check_simulation,
    faulty_simulations,
    healthy_simulations,
    simulation_situations,
)

GENERATE_200 = settings(max_examples=200, phases=[Phase.generate])


@settings(max_examples=8)
@given(case=healthy_simulations())
def test_a_healthy_engine_is_never_reported(case, kvcanary_device):
    check_simulation(case, kvcanary_device)


@settings(max_examples=4)
@given(case=healthy_simulations(), other=st.sampled_from(["full", "sinks", "draft", "ring"]))
def test_nor_is_one_with_recurrent_states(case, other, kvcanary_device):
    check_simulation(replace(case, config=replace(case.config, groups=("state", other))), kvcanary_device)


@pytest.mark.parametrize("group", ["state", "sinks"])
@pytest.mark.parametrize("strategy", [healthy_simulations, faulty_simulations])
def test_hybrid_engines_and_sinks_are_drawn_unasked(strategy, group):
    assert find(strategy(), lambda case: group in case.config.groups, settings=GENERATE_200)


def test_a_wrong_read_is_reported_with_the_right_slot(kvcanary_device):
    wrong_reads = []

    @settings(max_examples=8)
    @given(faulty_simulations().filter(lambda case: "wrong read" in simulation_situations(case)))
    def check(case):
        outcome = simulate(case, kvcanary_device)
        assert outcome.problem() is None
        wrong_reads.extend(outcome.wrong_reads)

    check()
    assert wrong_reads


@pytest.mark.slow
def test_each_healthy_behaviour_is_reached_within_300_examples():
    missing = set(BEHAVIOURS)

    def completes_the_set(case):
        missing.difference_update(simulation_situations(case))
        return not missing

    with suppress(NoSuchExample):
        find(healthy_simulations(), completes_the_set, settings=settings(GENERATE_200, max_examples=300))
    assert not missing


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_fires_within_200_examples(fault):
    case = find(
        faulty_simulations(fault=fault),
        lambda case: f"fault {fault}" in simulation_situations(case),
        settings=GENERATE_200,
    )
    check_simulation(case)


def test_bounds_past_the_simulators_are_refused():
    with pytest.raises(InvalidArgument, match=r"too large for the simulator: .*max_seq_len"):
        find(healthy_simulations(max_prompt_len=5000), bool, settings=GENERATE_200)


def test_an_unknown_fault_is_refused():
    with pytest.raises(InvalidArgument, match="fault must be one of"):
        faulty_simulations(fault="gremlin")
