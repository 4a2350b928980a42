"""State machines in which Hypothesis decides, event by event, what happens to a running engine."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from hypothesis import note
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from kvcanary.engine import Cancel, Coverage, Engine, EngineDriver, Launch, Request, Sizing, Step, Submit, Workload
from kvcanary.simulator import COMMON_FAULTS, FAULTS, Event, Inject, Run, Simulation, SimulatorConfig

from .simulations import DISTURBANCES, simulator_bounds, simulator_configs
from .sources import Source, drawn, removable
from .workloads import Bounds, Traffic


def _engine(bounds: Bounds, source: Source) -> tuple[Sizing, st.SearchStrategy[Request]]:
    """A sizing, and requests cut down to fit it: a machine must choose its pool before it knows them."""
    traffic = Traffic(bounds, source)
    sizing, page_size = traffic.sizing, traffic.sizing.page_size
    pages = source.integer(-(-2 // page_size), bounds.most_pages(page_size))

    def fit(request: Request) -> Request:
        prompt = request.prompt[: pages * page_size - 1]
        new_tokens = min(request.max_new_tokens, pages * page_size - len(prompt))
        stop_after = request.stop_after and min(request.stop_after, new_tokens)
        single = replace(request, prompt=prompt, max_new_tokens=new_tokens, samples=1, stop_after=stop_after)
        return replace(
            single, samples=min(request.samples, sizing.max_running, pages // single.pages_needed(page_size))
        )

    return replace(sizing, num_pages=pages + bounds.min_spare_pages), drawn(traffic.request).map(fit)


def _machine(options: dict[str, Any]) -> tuple[Any, st.SearchStrategy[Sizing]]:
    """A machine that submits, cancels and steps, and its sizing. Subclasses start an engine and `apply` events."""
    for name in {"min_requests", "max_spare_pages"} & options.keys():
        raise InvalidArgument(f"{name} does not apply to a state machine, which picks its pool first")
    spare = options.get("min_spare_pages", 0)
    bounds = Bounds.of({"min_requests": 0, "max_requests": 1 << 20, "max_spare_pages": spare, **options})
    engines = st.shared(drawn(partial(_engine, bounds)))

    @st.composite
    def next_request(draw: st.DrawFn) -> Request:
        return replace(draw(draw(engines)[1]), id=draw(st.runner()).submitted)

    class Machine(RuleBasedStateMachine):
        def __init__(self) -> None:
            super().__init__()
            self.events: list[Any] = []
            self.submitted = 0
            self.healthy = False  # started, and no event has raised

        def apply(self, event: Any) -> None:
            raise NotImplementedError

        def send(self, event: Any) -> None:
            self.events.append(event)
            self.healthy = False
            self.apply(event)
            self.healthy = True

        @precondition(lambda self: self.submitted < bounds.max_requests)
        @rule(request=removable(next_request()))
        def submit(self, request: Request | None) -> None:
            if request:
                self.submitted += 1
                self.send(Submit(request))

        @precondition(lambda self: self.submitted and bounds.cancels)
        @rule(back=st.integers(0, 3))
        def cancel(self, back: int) -> None:
            self.send(Cancel(max(0, self.submitted - 1 - back)))

        @precondition(lambda self: bounds.in_flight)
        @rule()
        def launch(self) -> None:
            self.send(Launch())

        @rule(count=st.integers(1, 8))
        def step(self, count: int) -> None:
            self.send(Step(count))

    return Machine, engines.map(lambda engine: engine[0])


def engine_machine(
    factory: Callable[[Sizing], Engine], *, coverage: Coverage | None = None, **bounds: Any
) -> type[RuleBasedStateMachine]:
    """A state machine that drives `factory`'s engines; assign its `.TestCase` to a name that pytest collects.

    `bounds` are those of `workloads`, but for `min_requests` and `max_spare_pages`. A failure raises what
    `run_workload` does, and prints a `Workload` that `run_workload` replays. `coverage` gathers what the clean runs
    reached.
    """
    base, sizings = _machine(bounds)

    class EngineMachine(base):  # type: ignore[misc, valid-type]
        driver: EngineDriver | None = None

        @initialize(sizing=sizings)
        def start(self, sizing: Sizing) -> None:
            self.sizing, self.driver, self.healthy = sizing, EngineDriver(factory, sizing, coverage), True

        def apply(self, event: Submit | Cancel | Step | Launch) -> None:
            assert self.driver
            self.driver.apply(event)

        def teardown(self) -> None:
            if self.driver:
                note(f"# For run_workload: {Workload(self.sizing, tuple(self.events))}")
                with closing(self.driver):
                    if self.healthy:
                        self.driver.finish()

    return EngineMachine


def simulator_machine(
    *, faulty: bool, device: torch.device | str = "cpu", **bounds: Any
) -> type[RuleBasedStateMachine]:
    """A state machine for the simulated engine, which also orders transfers, run-ahead steps and preemptions.

    A failure prints a `Simulation` that `check_simulation` replays.

    Args:
        faulty: Whether it turns one fault on at some point.
        device: Where the engine's pool and canary lie.
        bounds: Those of `engine_machine`.
    """
    base, sizings = _machine(simulator_bounds(bounds))

    class SimulatorMachine(base):  # type: ignore[misc, valid-type]
        run: Run | None = None

        @initialize(
            config=sizings.flatmap(lambda sizing: simulator_configs(sizing, budgets=not faulty)),
            fault=st.sampled_from(list(COMMON_FAULTS)) if faulty else st.just(""),
        )
        def start(self, config: SimulatorConfig, fault: str) -> None:
            self.config, self.fault = FAULTS[fault].enable(config) if fault else config, fault
            self.run, self.healthy = Run(self.config, device), True

        def apply(self, event: Any) -> None:
            assert self.run
            self.run.apply(event)

        @rule(event=DISTURBANCES)
        def disturb(self, event: Event) -> None:
            self.send(event)

        @precondition(lambda self: self.fault)
        @rule(seed=st.integers(0, 255))
        def inject(self, seed: int) -> None:
            self.send(Inject(self.fault, seed))
            self.fault = ""

        def teardown(self) -> None:
            if self.run:
                note(f"# For check_simulation: {Simulation(self.config, tuple(self.events))}")
                if self.healthy and (problem := self.run.finish().problem()):
                    raise AssertionError(problem)

    return SimulatorMachine
