"""Cases for the simulated engine, and the two properties that hold on them."""

from __future__ import annotations

from typing import Any, get_args

import torch
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from kvcanary.engine import Cancel, Launch, Sizing, Step, Workload
from kvcanary.simulator import (
    FAULTS,
    SLOT_BYTES,
    Action,
    Event,
    Inject,
    Lifetimes,
    Simulation,
    SimulatorConfig,
    Transfer,
    simulate,
    simulate_unchecked,
)
from kvcanary.validation import instance

from .._bounds import as_invalid_argument
from .._saved.registry import saved_as
from .workloads import workloads

saved_as("healthy engines", "faulty engines")(Simulation)

_GROUPS = ["full", "full", "sliding", "sliding", "state", "state", "draft", "ring", "sinks"]
# Run-ahead is listed twice because it takes two in a row to overlap steps.
_DISTURBANCES: st.SearchStrategy[Event] = st.sampled_from(
    [Action("run-ahead"), Action("run-ahead"), Action("preempt"), Transfer(0), Transfer(1), Action("sweep")]
)


def _simulator_bounds(bounds: dict[str, Any]) -> dict[str, Any]:
    for name in ("early_stops", "in_flight"):
        if bounds.get(name):
            raise InvalidArgument(f"{name} does not apply to the simulator")
    return bounds


def _simulator_configs(sizing: Sizing, *, budgets: bool) -> st.SearchStrategy[SimulatorConfig]:
    """Each run enables its own subset of features."""
    with as_invalid_argument("these bounds are too large for the simulator: "):
        SimulatorConfig(sizing)
    return st.builds(
        SimulatorConfig,
        sizing=st.just(sizing),
        groups=st.lists(st.sampled_from(_GROUPS), min_size=1, max_size=2).map(tuple),
        window=st.integers(1, 12),
        prefix_cache=st.sampled_from([True, True, True, False]),
        merge_duplicates=st.booleans(),
        draft_tokens=st.sampled_from([0, 0, 0, 1, 2, 3, 5, 8]),
        tree=st.sampled_from([False, True, True]),
        offload=st.booleans(),
        arrivals=st.sampled_from(["none", "none", "none", "store", "open-store", "hand-over"]),
        padding=st.just(0) | st.integers(0, 4),
        idle_rows=st.booleans(),
        reserve_zero=st.booleans(),
        slot_table=st.booleans(),
        view_per_layer=st.sampled_from([False, False, False, True]),
        seed=st.integers(0, 255),
        digests=st.sampled_from([True, True, True, False]),
        expected_tokens=st.booleans(),
        lifetimes=st.sampled_from(get_args(Lifetimes)),
        poison=st.booleans(),
        check_finite=st.booleans(),
        verify_capacity=st.none() | st.integers(1, 16) if budgets else st.none(),
        kv_audit_bytes=st.none() | st.integers(1, 16 * SLOT_BYTES) if budgets else st.none(),
    )


@st.composite
def _events(draw: st.DrawFn, workload: Workload) -> list[Event]:
    """The workload's events and a tail of steps, with run-ahead, preemption, transfers and sweeps among them."""
    events: list[Event] = []
    between = st.lists(_DISTURBANCES | st.builds(Step, st.integers(1, 3)), max_size=4)
    for event in workload.events:
        assert not isinstance(event, Launch)
        if isinstance(event, Cancel) and draw(st.booleans()):  # cancelled while its next forward is queued
            events.append(Action("run-ahead"))
        events.append(event)
        if draw(st.booleans()):
            events += draw(between | st.just([Step(), Action("preempt")]))
    return events + draw(st.lists(_DISTURBANCES | st.just(Step()), max_size=12))


@st.composite
def _simulations(draw: st.DrawFn, workload: st.SearchStrategy[Workload], faults: list[str]) -> Simulation:
    fault = FAULTS[draw(st.sampled_from(faults))] if faults else None
    drawn = draw(workload)
    config, events = draw(_simulator_configs(drawn.sizing, budgets=not fault)), draw(_events(drawn))
    if fault:
        config = fault.enable(config)
        events.insert(draw(st.just(0) | st.integers(0, len(events))), Inject(fault.name, draw(st.integers(0, 255))))
    return Simulation(config, tuple(events))


def healthy_simulations(**bounds: Any) -> st.SearchStrategy[Simulation]:
    """A healthy simulated engine with any features and budgets, under a workload within `workloads`' `bounds`."""
    return _simulations(workloads(**_simulator_bounds(bounds)), [])


def faulty_simulations(*, fault: str | None = None, **bounds: Any) -> st.SearchStrategy[Simulation]:
    """A simulated engine in which `fault`, or any one, is turned on; its canary is told what the fault needs.

    The canary's budgets are ample, since the bound on a rotating check holds only for a steady batch.

    Args:
        fault: The name of a fault that `kvcanary faults` lists, or None for any.
        bounds: Those of `workloads`.
    """
    if fault is not None and fault not in list(FAULTS):
        raise InvalidArgument(f"fault must be one of {', '.join(FAULTS)}; got {fault!r}")
    return _simulations(workloads(**_simulator_bounds(bounds)), [fault] if fault else list(FAULTS))


def check_simulation(case: Simulation, device: torch.device | str = "cpu") -> None:
    """Run `case` on `device`. Assert that it is reported only if it reads wrongly: in time, and at the right slot."""
    instance("case", case, Simulation)
    if problem := simulate(case, device).problem():
        raise AssertionError(problem)


def simulation_situations(case: Simulation) -> set[str]:
    """The healthy behaviours that take place in a case, and the fault that fires. Runs it, with the canary off."""
    outcome = simulate_unchecked(case)
    situations = set(outcome.behaviours)
    if outcome.fault:
        situations.add(f"fault {outcome.fault}")
    if outcome.wrong_reads:
        situations.add("wrong read")
    return situations
