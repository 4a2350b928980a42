"""The simulated engine, and the events that drive it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch

from kvcanary import Canary, Report
from kvcanary.configure import checked_device
from kvcanary.engine import MAX_SIZE, Cancel, Request, Step, Submit, Workload
from kvcanary.validation import bounded_field, choice, error, instance

from ._config import Blueprint, SimulatorConfig
from ._faults import FAULTS, FaultInjector
from ._memory import Memory
from ._pages import PagePool
from ._scheduler import SimulatedScheduler
from ._tamper import tamper_with_idle_page
from ._worker import SimulatedWorker

_MAX_QUEUED = 3

ActionKind = Literal["run-ahead", "preempt", "sweep"]


@dataclass(frozen=True)
class Action:
    """Something that the engine does between steps.

    Args:
        kind: "run-ahead" plans a step and only queues it, "preempt" preempts the youngest request, and "sweep" checks
            the bytes of the whole pool.
    """

    kind: ActionKind

    def __post_init__(self) -> None:
        choice("kind", self.kind, get_args(ActionKind))


@dataclass(frozen=True)
class Transfer:
    """One of the reloads or arrivals in flight lands: number `index`, modulo how many there are."""

    index: int = 0

    def __post_init__(self) -> None:
        bounded_field("index", self.index, 0, MAX_SIZE)


@dataclass(frozen=True)
class Inject:
    """Turn a fault on. It fires at its first chance; `seed` picks its victim."""

    fault: str
    seed: int = 0

    def __post_init__(self) -> None:
        choice("fault", self.fault, FAULTS)
        bounded_field("seed", self.seed, 0, 1 << 32)


Event = Submit | Cancel | Step | Action | Transfer | Inject
_EVENT_NAMES = ", ".join(kind.__name__ for kind in get_args(Event))


@dataclass(frozen=True)
class Simulation:
    """An engine, and what happens to it. It is healthy unless an `Inject` is among its events.

    Args:
        config: The engine's features.
        events: In order. After the last, the engine runs until it is idle.
    """

    config: SimulatorConfig
    events: tuple[Event, ...]

    def __post_init__(self) -> None:
        instance("config", self.config, SimulatorConfig)
        if not isinstance(self.events, tuple) or not all(isinstance(event, Event) for event in self.events):
            raise error(f"events must be a tuple of {_EVENT_NAMES}")
        Workload(self.config.sizing, tuple(event for event in self.events if isinstance(event, Submit | Cancel | Step)))
        faults = [FAULTS[event.fault] for event in self.events if isinstance(event, Inject)]
        if len(faults) > 1:
            raise error(f"events may hold one Inject, got {len(faults)}")
        for fault in faults:
            for name, value in fault.unmet_needs(self.config).items():
                raise error(f"{fault.name} can be seen only with {name}={value!r} in config")


class SimulatedEngine:
    """A whole engine in miniature, with its own canary. It implements `kvcanary.engine.Engine`.

    Args:
        config: Its features, and what it tells its canary.
        device, backend, mode: As in `Canary`.
    """

    def __init__(
        self,
        config: SimulatorConfig,
        *,
        device: torch.device | str = "cpu",
        backend: Literal["auto", "triton", "reference"] = "auto",
        mode: Literal["raise", "log", "none"] = "raise",
    ) -> None:
        self._config = config = Blueprint.of(config)
        self._reached: set[str] = set()
        self._injector = FaultInjector()
        self._memory = Memory(config, self._injector, checked_device(device, ()), backend=backend, mode=mode)
        self._pool = PagePool(config, self._memory, self._injector, self._reached)
        self._worker = SimulatedWorker(config, self._memory, self._pool, self._injector, self._reached)
        self._scheduler = SimulatedScheduler(config, self._pool, self._worker, self._injector, self._reached)

    @property
    def canary(self) -> Canary:
        return self._memory.canary

    def report(self) -> Report:
        """The canary's, with the bad arrivals that receipts have found."""
        report, arrivals = self.canary.report(), self._worker.arrivals
        if not (arrivals and arrivals.findings.violations):
            return report
        violations = sorted([*arrivals.findings.violations, *report.violations], key=lambda violation: violation.step)
        return replace(report, violations=tuple(violations))

    def submit(self, request: Request) -> None:
        """Queue `request`, or raise ValueError if it could never run."""
        Workload(self._config.sizing, (Submit(request),))  # refuses a request that can never run
        self._scheduler.submit(request)

    def cancel(self, request_id: int) -> None:
        """Abort the request whose id is `request_id`, if it is still there."""
        self._scheduler.cancel(request_id)

    def step(self) -> bool:
        """Run the oldest queued forward, or plan and run a new one. With nothing to run, wait for the reloads."""
        worker = self._worker
        stalled = not worker.queue and not self._plan()
        if worker.queue:
            worker.run_next()
        if stalled:
            worker.synchronize()
        return bool(self._scheduler.has_work or worker.queue or worker.reloads)

    def finish(self) -> None:
        """Check the idle pages, drop them, and check that nothing else is held."""
        self._sweep()
        for page in self._pool.idle_pages:
            self._pool.discard(page)
        if self._config.lifetimes != "untold":
            self.canary.assert_empty()

    def apply(self, event: Event) -> None:
        """Carry out one event. A run-ahead with a full queue, or a transfer with none in flight, does nothing."""
        if not isinstance(event, Event):
            raise error(f"event must be one of {_EVENT_NAMES}, got {type(event).__name__}")
        match event:
            case Submit(request):
                self.submit(request)
            case Cancel(request_id):
                self.cancel(request_id)
            case Step(count):
                all(self.step() for _ in range(count))
            case Action("run-ahead") if len(self._worker.queue) < _MAX_QUEUED:
                if self._plan() and len(self._worker.queue) > 1:
                    self._reached.add("run-ahead")
            case Action("preempt"):
                self._scheduler.preempt_youngest()
            case Action("sweep"):
                self._sweep()
            case Transfer(index) if self._worker.reloads:
                self._worker.land_reload(index % len(self._worker.reloads))
            case Inject(fault, seed):
                self._injector.turn_on(FAULTS[fault], seed)

    def _plan(self) -> bool:
        """Queue a forward, unless its batch is empty. Return whether it computes anything."""
        plan = self._scheduler.plan()
        if plan.batches[0]:
            self._worker.queue.append(plan)
        return plan.has_tokens

    def _sweep(self) -> None:
        tamper_with_idle_page(self._config, self._pool, self._memory, self._injector)
        self.canary.sweep()
