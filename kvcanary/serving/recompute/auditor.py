"""In each worker: keeps the sketches of served requests, compares their reruns with them, and reports a mismatch."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from ...violations import Reason, Violation
from ..requests import Stretch
from .judging import Judge, Levels, Numerics, errors_between, noise_in
from .planner import Stage, Ticket, Verdict
from .sketches import Sketch, Span, coarsen, sketch_each

_REMEMBERED_CONTROLS = 9
# One request in this many gets control runs though it seems sound, so that one bad measure of the noise does not last.
_CONTROL_EVERY = 128
_FRESH_ALONE_MARGIN = 2
# While the kept sketches take this much of the host's memory, no more are taken, and those requests are not compared.
MAX_KEPT_BYTES = 1 << 30


class Recipient(Protocol):
    """What an auditor needs of a `Guard`."""

    @property
    def steps(self) -> int: ...

    def found(self, violation: Violation) -> None: ...


@dataclass
class _Case:
    ticket: Ticket
    served: dict[str, Sketch]
    reruns: dict[Stage, dict[str, Sketch]] = field(default_factory=dict)


class _GroupResult(NamedTuple):
    violation: Violation | None
    is_far_off: bool  # from the plain reruns. It is known only after the control runs


class Auditor:
    """Every call runs on the current stream. Noise is learned from reruns alone, and never from served KV."""

    def __init__(self, guard: Recipient, numerics: Numerics) -> None:
        self._guard, self._numerics = guard, numerics
        self._cases: dict[int, _Case] = {}
        self._noise: dict[str, deque[Levels]] = {}  # of the last control runs, by layer group
        self._since_control = self._kept_bytes = 0

    def keep(self, requests: Sequence[tuple[Ticket, Sequence[Span]]]) -> None:
        """Sketch what chosen requests hold, before their slots are used again. This does not wait for the device."""
        kept = []
        for given, spans in requests:
            if self._kept_bytes < MAX_KEPT_BYTES:
                self._kept_bytes += sum(span.sketch_bytes for span in spans)
                kept.append((Ticket(*given), spans))
        for (ticket, _), served in zip(kept, sketch_each([spans for _, spans in kept]), strict=True):
            self._cases[ticket.number] = _Case(ticket, served)

    def coarsen(self, spans: Sequence[Span]) -> None:
        """Call it after each forward of a rerun that `coarsens`, with all that the rerun has written so far."""
        coarsen(spans, self._numerics.precision)

    def compare(self, reruns: Sequence[tuple[int, int, Sequence[Span]]]) -> list[Verdict]:
        """Each is a ticket's number, a `Stage`, and what that rerun holds at its end. This waits for the device."""
        verdicts = []
        for (number, stage, _), sketches in zip(reruns, sketch_each([spans for *_, spans in reruns]), strict=True):
            if (case := self._cases.get(number)) is None:  # it is another rank's suspect
                verdicts.append(Verdict.AGREES if stage != Stage.FRESH else Verdict.NOT_COMPARED)
                continue
            case.reruns[Stage(stage)] = sketches
            verdicts.append(self._judge(case, Stage(stage)))
            if verdicts[-1] is not Verdict.SUSPECT:
                self.forget([number])
        return verdicts

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if case := self._cases.pop(number, None):
                self._kept_bytes -= sum(sketch.values.nbytes for sketch in case.served.values())

    def _judge(self, case: _Case, stage: Stage) -> Verdict:
        if stage is Stage.CONTROL:
            return Verdict.SUSPECT
        shared = [group for group in case.served if _is_shared(case, group)]
        finite = [group for group in shared if _reruns_are_finite(case, group)]
        results = [self._judge_group(case, group) for group in finite]
        found = [each.violation for each in results if each.violation]
        if not found and (finite != shared or not shared):
            return Verdict.TOO_NOISY if stage is Stage.COARSE and finite != shared else Verdict.NOT_COMPARED
        if stage is Stage.FRESH:
            self._since_control += 1
            is_stale = bool(self._noise) and self._since_control % _CONTROL_EVERY == 0
            return Verdict.SUSPECT if found or is_stale else Verdict.AGREES
        self._since_control = 0
        if not found:
            return Verdict.TOO_NOISY if any(each.is_far_off for each in results) else Verdict.AGREES
        self._guard.found(min(found, key=lambda violation: (violation.layer, violation.position)))
        return Verdict.CONFIRMED

    def _judge_group(self, case: _Case, group: str) -> _GroupResult:
        served, (start, end) = case.served[group], _shared_positions(case, group)
        values = served.between(start, end)
        reruns = {stage: sketches[group].between(start, end) for stage, sketches in case.reruns.items()}
        judge = Judge(served.parts, self._numerics, served.is_state, case.ticket.has_media)
        stretches = [Stretch(*each) for each in case.ticket.stretches]
        bounds = sorted({0, end - start, *(each.start - start for each in stretches if start < each.start < end)})
        errors, usual = errors_between(values, reruns[Stage.FRESH]), self._usual_noise(group)
        if Stage.COARSE not in reruns:
            excess, is_far_off = judge.first_excess(errors, bounds, judge.limits(usual, is_own=False)), False
        else:
            between_controls = errors_between(reruns[Stage.COARSE], reruns[Stage.CONTROL])
            own = noise_in(between_controls)
            if not judge.is_far_off(between_controls, bounds):  # or a fault would excuse the next requests' errors
                self._noise.setdefault(group, deque(maxlen=_REMEMBERED_CONTROLS)).append(own)
            limits = judge.limits(Levels(*np.maximum(own, usual or own)), is_own=True)
            from_both = np.minimum(errors, errors_between(values, reruns[Stage.CONTROL]))
            is_far_off = judge.is_far_off(np.maximum(from_both, errors / _FRESH_ALONE_MARGIN), bounds)
            excess = judge.first_excess(from_both, bounds, limits)
            # A chunked run reads the cache too, and may share the request's bug. So the fresh run alone can convict.
            excess = excess or judge.first_excess(errors, bounds, Levels(*np.multiply(limits, _FRESH_ALONE_MARGIN)))
        if excess is None:
            return _GroupResult(None, is_far_off)
        position = start + excess.offset
        violation = Violation(
            Reason.RECOMPUTE_MISMATCH,
            self._guard.steps,
            position=position,
            count=excess.tokens,
            request_id=case.ticket.request_id,
            layer=excess.layer,
            origin=_origin(stretches, position, served.is_state),
            error=excess.error,
            limit=excess.limit,
        )
        return _GroupResult(violation, is_far_off)

    def _usual_noise(self, group: str) -> Levels | None:
        return Levels(*np.median(self._noise[group], axis=0)) if group in self._noise else None


def _origin(stretches: Sequence[Stretch], position: int, is_state: bool) -> str:
    """A state has seen every stretch. If it began as a cached or a loaded one, that is the likeliest to be wrong."""
    if is_state and (brought := [each.origin for each in stretches if each.origin in ("prefix hit", "load")]):
        return brought[-1]
    return next((each.origin for each in stretches if position < each.end), "prefill")


def _shared_positions(case: _Case, group: str) -> tuple[int, int]:
    """The start and the end of the positions that the request and each of its reruns all held."""
    sketches = [case.served[group], *(each[group] for each in case.reruns.values())]
    return max(each.start for each in sketches), min(each.end for each in sketches)


def _is_shared(case: _Case, group: str) -> bool:
    if any(group not in each for each in case.reruns.values()):
        return False
    start, end = _shared_positions(case, group)
    return start < end


def _reruns_are_finite(case: _Case, group: str) -> bool:
    """A rerun that is itself NaN proves nothing, and the canary reports NaN that was served."""
    positions = _shared_positions(case, group)
    return all(np.isfinite(each[group].between(*positions)).all() for each in case.reruns.values())
