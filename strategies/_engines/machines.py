"""A state machine in which Hypothesis decides, event by event, what happens to a running engine."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from hypothesis import note
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from kvcanary.engine import (
    MAX_SIZE,
    Cancel,
    Coverage,
    Engine,
    EngineDriver,
    Event,
    Launch,
    Request,
    Sizing,
    Step,
    Submit,
    Workload,
)

from .sources import Source, drawn, removable
from .workloads import Bounds, draw_engine


class _Setup(NamedTuple):
    sizing: Sizing
    requests: st.SearchStrategy[Request]


def _draw_setup(bounds: Bounds, source: Source) -> _Setup:
    """Requests are cut down to fit the sizing, since a machine must choose its pool before it knows them."""
    sizing, clients = draw_engine(bounds, source)
    page_size = sizing.page_size
    pages = source.integer(-(-2 // page_size), bounds.most_pages(page_size))

    def fit(request: Request) -> Request:
        prompt = request.prompt[: pages * page_size - 1]
        new_tokens = min(request.max_new_tokens, pages * page_size - len(prompt))
        stop_after = request.stop_after and min(request.stop_after, new_tokens)
        single = replace(request, prompt=prompt, max_new_tokens=new_tokens, samples=1, stop_after=stop_after)
        return replace(
            single, samples=min(request.samples, sizing.max_running, pages // single.pages_needed(page_size))
        )

    return _Setup(replace(sizing, num_pages=pages + bounds.min_spare_pages), drawn(clients.request).map(fit))


def engine_machine(
    factory: Callable[[Sizing], Engine], *, coverage: Coverage | None = None, **bounds: Any
) -> type[RuleBasedStateMachine]:
    """A state machine that drives `factory`'s engines; assign its `.TestCase` to a name that pytest collects.

    `bounds` are those of `workloads`, but for `min_requests` and `max_spare_pages`. A failure raises what
    `run_workload` does, and prints a `Workload` that `run_workload` replays. `coverage` gathers what the clean runs
    reached.
    """
    if refused := sorted({"min_requests", "max_spare_pages"} & bounds.keys()):
        raise InvalidArgument(f"{refused[0]} does not apply to a state machine, which picks its pool first")
    spare = bounds.get("min_spare_pages", 0)
    limits = Bounds.of({"min_requests": 0, "max_requests": MAX_SIZE, "max_spare_pages": spare, **bounds})
    setups = st.shared(drawn(partial(_draw_setup, limits)))

    @st.composite
    def next_request(draw: st.DrawFn) -> Request:
        return replace(draw(draw(setups).requests), id=draw(st.runner()).submitted)

    class EngineMachine(RuleBasedStateMachine):
        def __init__(self) -> None:
            super().__init__()
            self.driver: EngineDriver | None = None
            self.events: list[Event] = []
            self.submitted = 0
            self.healthy = False  # started, and no event has raised

        @initialize(sizing=setups.map(lambda setup: setup.sizing))
        def start(self, sizing: Sizing) -> None:
            self.sizing, self.driver, self.healthy = sizing, EngineDriver(factory, sizing, coverage), True

        def send(self, event: Event) -> None:
            assert self.driver
            self.events.append(event)
            self.healthy = False
            self.driver.apply(event)
            self.healthy = True

        @precondition(lambda self: self.submitted < limits.max_requests)
        @rule(request=removable(next_request()))
        def submit(self, request: Request | None) -> None:
            if request:
                self.submitted += 1
                self.send(Submit(request))

        @precondition(lambda self: self.submitted and limits.cancels)
        @rule(back=st.integers(0, 3))
        def cancel(self, back: int) -> None:
            self.send(Cancel(max(0, self.submitted - 1 - back)))

        @precondition(lambda self: limits.in_flight)
        @rule()
        def launch(self) -> None:
            self.send(Launch())

        @rule(count=st.integers(1, 8))
        def step(self, count: int) -> None:
            self.send(Step(count))

        def teardown(self) -> None:
            if self.driver:
                note(f"# For run_workload: {Workload(self.sizing, tuple(self.events))}")
                with closing(self.driver):
                    if self.healthy:
                        self.driver.finish()

    return EngineMachine
