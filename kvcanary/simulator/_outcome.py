"""Run a simulation, and hold what the canary said against what the simulator knows."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import torch

from kvcanary import CanaryViolation, Reason, Report, Violation
from kvcanary.engine import Patience, Step, Submit
from kvcanary.validation import instance
from kvcanary.violation_log import quiet
from kvcanary.violations import OF_A_READ

from ._attention import WrongRead
from ._config import SimulatorConfig
from ._engine import Event, SimulatedEngine, Simulation
from ._faults import FAULTS
from ._model import SLOT_BYTES

_OF_AN_ARRIVAL = (Reason.ARRIVAL_CHANGED, Reason.FOREIGN_ARRIVAL)
_ROTATIONS = 3  # a rotating check covers a steady batch within this many times total / budget steps


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What the canary reported, beside what the simulator knows to have happened.

    Attributes:
        report: The engine's.
        wrong_reads: Those that the simulator found, without the canary.
        behaviours: The healthy behaviours that took place.
        fault, fired_at: The name of the fault and its step, if one fired.
        damaged_slots: The slots that it touched.
        grace: How many steps the canary's budgets allow it to be late.
        unverified: How many arrivals could not be judged, though each of their writers had left receipts.
    """

    report: Report
    wrong_reads: tuple[WrongRead, ...]
    behaviours: frozenset[str]
    fault: str | None
    fired_at: int | None
    damaged_slots: frozenset[int]
    grace: int
    unverified: int = 0

    @property
    def first_violations(self) -> tuple[Violation, ...]:
        """Those of the earliest step. Later ones may be about damage that has spread."""
        first = min((violation.step for violation in self.report.violations), default=None)
        return tuple(violation for violation in self.report.violations if violation.step == first)

    def problem(self) -> str | None:
        """How the canary failed, or None if it raised no false alarm, missed nothing and blamed the right slots."""
        if self.fault is None:
            if self.wrong_reads:
                return f"the simulator is at fault: with no fault on, attention made a {self.wrong_reads[0]}"
            if self.unverified:
                return f"{self.unverified} healthy arrivals were left unverified"
            return f"false alarm on a healthy engine: {self.report.violations[0]}" if self.report.violations else None
        if not self.report.violations:
            if self.wrong_reads and self.report.steps > self.wrong_reads[0].step + self.grace:
                return f"missed {self.fault}: nothing was reported, though attention made a {self.wrong_reads[0]}"
            if FAULTS[self.fault].unread:
                return f"missed {self.fault}: nothing was reported of slots {sorted(self.damaged_slots)}"
            return None
        step = self.first_violations[0].step
        if self.wrong_reads and step > self.wrong_reads[0].step + self.grace:
            return f"late on {self.fault}: first reported in step {step}, after a {self.wrong_reads[0]}"
        return self._wrong_blame([read for read in self.wrong_reads if read.step == step])

    def _wrong_blame(self, reads: list[WrongRead]) -> str | None:
        violations = self.first_violations
        raced = any(violation.reason is Reason.WRITE_CONFLICT for violation in violations)
        if any(violation.reason in _OF_AN_ARRIVAL for violation in violations):  # which names a run, and no reader
            reads = [read for read in reads if read.slot not in self.damaged_slots]
        if not self.grace:
            for row in sorted({read.row for read in reads}):
                own = [read for read in reads if read.row == row]
                if not any(_explains(v, read) or _counts(v, read, reads) for v in violations for read in own):
                    return f"wrong slot: no violation names what row {row} read: {own[0]}; got {violations[0]}"
        for violation in violations:
            same_slot = [read for read in reads if read.row == violation.row and _explains(violation, read)]
            if not same_slot and violation.slot not in self.damaged_slots:
                return f"wrong slot: the fault did not touch it, and the request read nothing wrong there: {violation}"
            misplaced = same_slot and violation.position not in [read.position for read in same_slot]
            if misplaced and violation.reason in OF_A_READ and not raced:  # a race leaves either position's record
                return f"wrong position: the request made a {same_slot[0]}; got {violation}"
        return None


def _explains(violation: Violation, read: WrongRead) -> bool:
    """Whether the violation names the slot that was read, or where its KV was sent; or else the bad row."""
    if read.slot is None:
        return violation.row == read.row and violation.slot is None
    same_token = (violation.row, violation.position) == (read.row, read.position)
    return violation.slot == read.slot or (
        same_token and read.write_slot is not None and violation.slot == read.write_slot
    )


def _counts(violation: Violation, read: WrongRead, reads: list[WrongRead]) -> bool:
    """Whether the violation names a run of bad writes, of which `read` met one.

    A run goes by its first write. In the reader's own run, that one's slot may by chance hold the right KV.
    """
    if violation.reason in OF_A_READ or violation.position is None:
        return False
    run = range(violation.position, violation.position + violation.count)
    if violation.row == read.row:
        return read.write_slot is not None and read.position in run[1:]
    return any(bad.row == violation.row and bad.position in run and bad.write_slot == read.slot for bad in reads)


class SimulationRun:
    """Applies events until the canary reports a fault, or has had its chance to."""

    def __init__(
        self,
        config: SimulatorConfig,
        device: torch.device | str,
        backend: Literal["auto", "triton", "reference"] = "auto",
        checked: bool = True,
    ) -> None:
        self._engine = SimulatedEngine(config, device=device, backend=backend, mode="log" if checked else "none")
        self._patience = Patience()
        self.over = False

    def apply(self, event: Event) -> None:
        if isinstance(event, Submit):
            self._patience.allow_for(event.request)
        with quiet():
            if isinstance(event, Step):
                self._step(event.count)
            elif not self.over:
                self._engine.apply(event)

    def play(self, events: tuple[Event, ...]) -> Outcome:
        for event in events:
            self.apply(event)
        return self.finish()

    def _step(self, limit: int) -> bool:
        """Return whether there is more to do."""
        engine, worker = self._engine, self._engine._worker
        for _ in range(limit):
            if engine._injector.fired_at is not None and not self.over:  # a healthy run never waits for the canary
                overdue = bool(worker.wrong_reads) and worker.steps > worker.wrong_reads[0].step + self._grace()
                self.over = overdue or bool(engine.report().violations)
            if self.over or not engine.step():
                return False
        return True

    def _grace(self) -> int:
        config, entries = self._engine._config, self._engine._worker.most_entries
        audited = config.kv_audit_bytes and max(1, config.kv_audit_bytes // SLOT_BYTES)
        budget = min(config.verify_capacity or entries, audited or entries)
        return _ROTATIONS * -(-entries // budget) if budget < entries else 0

    def finish(self) -> Outcome:
        engine, injector, arrivals = self._engine, self._engine._injector, self._engine._worker.arrivals
        with quiet():
            if self._step(self._patience.steps):
                raise self._patience.exhausted()
            if not self.over:
                with suppress(CanaryViolation):  # a leak; the report has it too
                    engine.finish()
            report = engine.report()
        return Outcome(
            report=report,
            wrong_reads=tuple(engine._worker.wrong_reads),
            behaviours=frozenset(engine._reached),
            fault=injector.fault.name if injector.fault and injector.fired_at is not None else None,
            fired_at=injector.fired_at,
            damaged_slots=frozenset(injector.slots),
            grace=self._grace(),
            unverified=arrivals.unverified if arrivals and engine._config.arrivals != "open-store" else 0,
        )


def simulate(
    simulation: Simulation,
    device: torch.device | str = "cpu",
    *,
    backend: Literal["auto", "triton", "reference"] = "auto",
) -> Outcome:
    """Run `simulation` to its end, or to the first report of its fault. `device` and `backend` are `Canary`'s."""
    instance("simulation", simulation, Simulation)
    return SimulationRun(simulation.config, device, backend).play(simulation.events)


def simulate_unchecked(simulation: Simulation) -> Outcome:
    """What happens, found quickly with the canary off. The outcome's `problem` means nothing."""
    return SimulationRun(simulation.config, "cpu", checked=False).play(simulation.events)
