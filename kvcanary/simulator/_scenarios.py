"""The fixed simulations behind the fault matrix: one busy workload, under each fault and each healthy behaviour."""

from __future__ import annotations

from dataclasses import replace

from kvcanary.engine import Cancel, Request, Sizing, Step, Submit

from ._behaviours import Behaviour
from ._config import SimulatorConfig
from ._engine import Action, Event, Inject, Simulation, Transfer
from ._faults import Fault

_SIZING = Sizing(page_size=4, num_pages=14, chunk_size=12, max_running=5, max_seq_len=64, vocab_size=1000)
_A, _B, _C = (tuple(range(start, start + length)) for start, length in ((100, 8), (200, 18), (300, 10)))

_OPENING: tuple[Event, ...] = (
    Submit(Request(0, _A, 6)),
    Submit(Request(1, _A, 8)),  # finds in the cache what request 0 writes in the same step
    Submit(Request(2, _B, 12)),  # longer than a chunk
    Step(2),
)
_BUSY: tuple[Event, ...] = (
    Step(3),
    Submit(Request(6, _A, 1)),  # a full hit
    Submit(Request(3, _C, 5, samples=2)),  # forks inside a page
    Step(3),
    Action("preempt"),
    Step(2),
    Transfer(),
    Submit(Request(4, _A, 6, salt="another adapter")),
    Submit(Request(5, _A, 6)),
    Step(2),
    Action("run-ahead"),
    Action("run-ahead"),
    Cancel(4),
    Step(3),
    Submit(Request(7, (*_B[:12], *_C), 4)),
    Submit(Request(8, _C[:3], 4)),
    Submit(Request(9, _C[:3], 4)),  # says what request 8 says, in a page of its own
    Step(100),
    Step(),  # an idle engine that pads runs a batch of nothing but padding
)

# Long decodes, so that the batch is steady and holds many times the entries that a step may verify.
_OVERFLOWING = SimulatorConfig(replace(_SIZING, num_pages=96, max_running=8), verify_capacity=8)
_LONG_OPENING: tuple[Event, ...] = (Submit(Request(0, _B, 44)), Submit(Request(1, _C, 44)), Step(4))
_LONG: tuple[Event, ...] = (
    Step(),
    Submit(Request(2, _B, 40, samples=2)),
    Step(2),
    Submit(Request(3, _A, 40)),
    Submit(Request(4, _B, 40, salt="another adapter")),
    Step(3),
    Action("preempt"),
    Step(2),
    Action("run-ahead"),
    Cancel(1),
)


def fault_scenario(fault: Fault, seed: int = 0) -> Simulation:
    config = fault.enable(SimulatorConfig(_SIZING, view_per_layer=True))
    return Simulation(config, (*_OPENING, Inject(fault.name, seed), *_BUSY))


def overflow_scenario(fault: Fault) -> Simulation:
    return Simulation(fault.enable(_OVERFLOWING), (*_LONG_OPENING, Inject(fault.name), *_LONG))


def healthy_scenario(behaviour: Behaviour) -> Simulation:
    """Every optional check is on."""
    strict = SimulatorConfig(_SIZING, expected_tokens=True, lifetimes="tracked", poison=True)
    return Simulation(replace(strict, **behaviour.setting), (*_OPENING, *_BUSY))
