"""A healthy engine is never reported; a wrong read always is, with the right slot."""

from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument, NoSuchExample
from hypothesis.stateful import run_state_machine_as_test

from kvcanary import Canary
from kvcanary.simulator import Inject
from kvcanary.simulator._behaviours import BEHAVIOURS
from kvcanary.simulator._faults import COMMON_FAULTS, FAULTS
from kvcanary.strategies._engines.machines import simulator_machine
from kvcanary.strategies._engines.simulations import (
    check_simulation,
    faulty_simulations,
    healthy_simulations,
    simulation_edges,
)

GENERATE_200 = settings(max_examples=200, phases=[Phase.generate])
MODERN = {"state", "sinks"}


@settings(max_examples=8)
@given(case=healthy_simulations())
def test_a_healthy_engine_is_never_reported(case, kvcanary_device):
    check_simulation(case, kvcanary_device)


@settings(max_examples=4)
@given(case=healthy_simulations(), other=st.sampled_from(["full", "sinks", "draft", "ring"]))
def test_nor_is_one_with_recurrent_states(case, other, kvcanary_device):
    check_simulation(replace(case, config=replace(case.config, groups=("state", other))), kvcanary_device)


@given(faulty_simulations())
def test_states_and_sinks_are_drawn_only_for_a_fault_that_is_named(case):
    assert not MODERN & set(case.config.groups)
    assert [event.fault in COMMON_FAULTS for event in case.events if isinstance(event, Inject)] == [True]


@settings(max_examples=8)
@given(case=faulty_simulations())
def test_a_wrong_read_is_reported_with_the_right_slot(case, kvcanary_device):
    check_simulation(case, kvcanary_device)


@pytest.mark.parametrize("faulty", [False, True])
def test_the_state_machine(faulty, kvcanary_device):
    machine = simulator_machine(faulty=faulty, device=kvcanary_device)
    run_state_machine_as_test(machine, settings=settings(max_examples=6, stateful_step_count=12))


def test_the_state_machine_prints_its_failing_simulation(monkeypatch):
    monkeypatch.setattr(Canary, "allocate", lambda self, slots: None)  # so a tracked engine writes to free slots
    quick = settings(max_examples=50, stateful_step_count=4, phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises(AssertionError, match="false alarm") as failure:
        run_state_machine_as_test(simulator_machine(faulty=False, max_requests=1), settings=quick)
    (note,) = (note for note in failure.value.__notes__ if note.startswith("# For check_simulation: "))
    assert "Simulation(config=SimulatorConfig(" in note
    assert "lifetimes='tracked'" in note


def test_each_healthy_behaviour_is_reached_within_200_examples():
    missing = {name for name, each in BEHAVIOURS.items() if not MODERN & set(each.setting.get("groups", ()))}

    def completes_the_set(case):
        missing.difference_update(simulation_edges(case))
        return not missing

    with suppress(NoSuchExample):
        find(healthy_simulations(), completes_the_set, settings=GENERATE_200)
    assert not missing


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_fires_within_200_examples(fault):
    case = find(
        faulty_simulations(fault=fault), lambda case: f"fault {fault}" in simulation_edges(case), settings=GENERATE_200
    )
    check_simulation(case)


def test_bounds_past_the_simulators_are_refused():
    with pytest.raises(InvalidArgument, match=r"too large for the simulator: .*max_seq_len"):
        find(healthy_simulations(max_prompt_len=5000), bool, settings=GENERATE_200)


def test_an_unknown_fault_is_refused():
    with pytest.raises(InvalidArgument, match="fault must be one of"):
        faulty_simulations(fault="gremlin")
