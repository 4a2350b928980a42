"""The fault matrix: each fault and each healthy behaviour, run and judged."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ._behaviours import BEHAVIOURS
from ._faults import FAULTS
from ._outcome import Outcome, simulate
from ._scenarios import fault_scenario, healthy_scenario, overflow_scenario

_OVERFLOW_KIND = 22
_OVERFLOW = "overflow/"


@dataclass(frozen=True)
class MatrixRow:
    name: str
    kind: int | None  # in the fault model
    description: str
    healthy: bool
    outcome: Outcome

    @property
    def overflows(self) -> bool:
        return self.kind == _OVERFLOW_KIND

    @property
    def problem(self) -> str | None:
        """A row also fails if its scenario did not do what it is named for."""
        outcome = self.outcome
        if problem := outcome.problem():
            return problem
        if self.healthy:
            return None if self.name in outcome.behaviours and outcome.report.steps else "it never took place"
        if outcome.fault is None:
            return "the fault never fired"
        if self.overflows and not outcome.report.overflow_steps:
            return "the verify capacity never overflowed"
        return None if outcome.report.violations else "nothing was reported"

    @property
    def reasons(self) -> list[str]:
        return list(dict.fromkeys(violation.reason.name for violation in self.outcome.first_violations))

    def _steps_since(self, step: int | None) -> int | None:
        violations = self.outcome.first_violations
        return max(0, violations[0].step - step) if violations and step is not None else None

    @property
    def steps_after_fault(self) -> int | None:
        return self._steps_since(self.outcome.fired_at)

    @property
    def steps_after_read(self) -> int | None:
        """From the first wrong read to the first report; None if nothing wrong had been read by then."""
        return self._steps_since(self.outcome.wrong_reads[0].step if self.outcome.wrong_reads else None)

    def to_dict(self) -> dict[str, Any]:
        verdict: dict[str, Any] = {"clean": not self.problem}
        if not self.healthy:
            verdict = {
                "kind": self.kind,
                "caught": not self.problem,
                "steps_after_fault": self.steps_after_fault,
                "steps_after_read": self.steps_after_read,
                "reasons": self.reasons,
            }
        report = self.outcome.report.to_dict()
        return {
            "name": self.name,
            "description": self.description,
            **verdict,
            "problem": self.problem,
            "report": report,
        }


def _kinds() -> dict[str, int | None]:
    """Every row's name, in order, with its kind."""
    faults = {name: fault.kind for name, fault in FAULTS.items()}
    return faults | {_OVERFLOW + name: _OVERFLOW_KIND for name in FAULTS} | dict.fromkeys(BEHAVIOURS)


def select(wanted: str | None) -> list[str]:
    """The names of all rows, of one, or of those of one kind, given by its number."""
    names = [name for name, kind in _kinds().items() if wanted in (None, name) or (kind and wanted == str(kind))]
    if not names:
        raise ValueError(
            f"kv-canary: no fault or healthy behaviour is named {wanted!r}. Give a number from 1 to 26; one of the "
            f"faults {', '.join(FAULTS)}, with or without {_OVERFLOW!r} before it; or one of {', '.join(BEHAVIOURS)}"
        )
    return names


def run_row(name: str, device: torch.device | str) -> MatrixRow:
    if behaviour := BEHAVIOURS.get(name):
        return MatrixRow(name, None, behaviour.description, True, simulate(healthy_scenario(behaviour), device))
    fault = FAULTS[name.removeprefix(_OVERFLOW)]
    if name == fault.name:
        return MatrixRow(name, fault.kind, fault.description, False, simulate(fault_scenario(fault), device))
    description = f"{fault.description}, while the verify capacity overflows"
    return MatrixRow(name, _OVERFLOW_KIND, description, False, simulate(overflow_scenario(fault), device))
