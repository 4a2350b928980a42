"""Runs a workload on an engine, and gives the verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import replace
from typing import TypeVar

from ..backend import observer
from ..report import Report, merged, require_clean
from ..validation import error, instance
from ..violations import CanaryViolation, summarise
from . import _coverage, _outputs, _trace
from ._coverage import Coverage
from ._history import Diagnosis, diagnose
from ._protocol import Checker, Engine
from ._runs import RequestRuns
from ._stacks import place, source_line, stack_lines, stack_of_error
from ._traffic import Cancel, Event, Launch, Request, Step, Submit
from ._workloads import Sizing, Workload

T = TypeVar("T")
E = TypeVar("E", bound=Exception)

_UNSEEN = "the harness could not follow every forward, so more may have come up, and a dropped request may have passed"


class EngineCrash(Exception):
    """The engine raised, or stopped making progress, and the canary had seen nothing wrong."""


class Patience:
    """How many steps an engine may take over the requests so far, preemptions included, before it counts as stuck."""

    def __init__(self) -> None:
        self.steps = 100

    def allow_for(self, request: Request) -> None:
        self.steps += 100 + 16 * request.samples * request.max_len

    def exhausted(self) -> EngineCrash:
        return EngineCrash(f"kv-canary: the engine still had work after {self.steps} more steps")


def diagnosed(failure: E, diagnosis: Diagnosis) -> E:
    vars(failure)["_diagnosis"] = diagnosis
    return failure


def diagnosis_of(failure: Exception) -> Diagnosis:
    return vars(failure).get("_diagnosis") or Diagnosis((), (type(failure).__name__,))


def _crash(doing: str, crash: BaseException) -> EngineCrash:
    stack = stack_of_error(crash)
    headline, cause = f"kv-canary: the engine crashed {doing}: {crash!r}", type(crash).__name__
    if stack:
        headline += f" at {place(stack[0])}: {source_line(stack[0])}".removesuffix(": ")
        cause += f" at {place(stack[0])}"
    return diagnosed(EngineCrash("\n".join([headline, *stack_lines(stack[1:])])), Diagnosis((), (cause,)))


class EngineDriver:
    """Feeds one engine its events one at a time, and tells a violation from a crash."""

    def __init__(self, factory: Callable[[Sizing], Engine], sizing: Sizing, coverage: Coverage | None = None) -> None:
        if not callable(factory):
            raise error(f"factory must be a class or function that takes a Sizing, got {factory!r}")
        self._sizing, self._coverage = sizing, Coverage() if coverage is None else coverage
        instance("coverage", self._coverage, Coverage)
        self.trace = _trace.Trace()
        try:
            self.engine = self._observed(lambda: factory(sizing))
        except (Exception, SystemExit) as crash:
            raise _crash(f"while being built for {sizing}", crash) from crash
        self._in_flight = False
        self._uncancelled: dict[int, Request] = {}
        self._patience = Patience()
        self._closing_canary: Checker | None = None  # kept because an engine may let go of it in `close`
        self._failed = False  # an event or `finish` raised
        try:
            self._check_wiring()
        except Exception:
            self.close_quietly()
            raise

    def _check_wiring(self) -> None:
        for member in ("canary", "submit", "cancel", "step"):
            if getattr(self.engine, member, None) is None:
                raise error(f"the engine, a {type(self.engine).__name__}, has no {member!r}")
        if not isinstance(canary := self.engine.canary, Checker):
            raise error(f"the engine's canary must be a Canary, got {type(canary).__name__}")

    def _observed(self, call: Callable[[], T]) -> T:
        """An engine may build a canary or a model in any call."""
        tokens = observer.set(self.trace.observe), _trace.current.set(self.trace)
        try:
            return call()
        finally:
            observer.reset(tokens[0])
            _trace.current.reset(tokens[1])

    def _judged(self, doing: object, call: Callable[[], T]) -> T:
        """Corruption often ends in a crash, so whatever the canary saw first is the verdict.

        Every violation is raised from one place, with no context, so that Hypothesis takes them all for one bug.
        """
        try:
            return self._observed(call)
        except (Exception, SystemExit) as crash:
            failure = crash
        self._raise_violations()
        if isinstance(failure, CanaryViolation):
            raise failure
        raise _crash(f"in {doing}", failure) from failure

    def _raise_violations(self) -> None:
        canary = self._closing_canary or self.engine.canary
        found = merged([self._observed(canary.report)]).violations  # a reset hides nothing here
        # An engine may have further canaries that only log, as for a draft model's pool.
        if found := found or tuple(violation for each in self.trace.recorders for violation, _ in each.found):
            violations, diagnosis = diagnose(self.trace, found)
            text = "\n".join([summarise(violations), *diagnosis.lines])
            raise diagnosed(CanaryViolation(text, violations), diagnosis)

    def apply(self, event: Event) -> None:
        self._failed = True
        self.trace.events.append(event)
        if isinstance(event, Submit):
            self._uncancelled[event.request.id] = event.request
            self._patience.allow_for(event.request)
            self._judged(f"submit({event.request})", lambda: self.engine.submit(event.request))
        elif isinstance(event, Cancel):
            self._uncancelled.pop(event.id, None)
            self._judged(f"cancel({event.id})", lambda: self.engine.cancel(event.id))
        elif isinstance(event, Launch):
            self._launch()
        else:
            self._step(event.count)
        self._failed = False

    def _launch(self) -> None:
        if (launch := getattr(self.engine, "launch", None)) is None:
            raise error(f"the workload has a Launch, and the engine, a {type(self.engine).__name__}, has no 'launch'")
        if not self._in_flight:
            self._in_flight = True
            self._judged("launch()", launch)

    def _step(self, limit: int) -> bool:
        """Step until idle, at most `limit` times. Return whether work remains."""
        self._in_flight = False
        for _ in range(limit):
            self.trace.turns += 1
            if (busy := self._judged("step()", self.engine.step)) is None:
                raise error("step() must return whether any request is unfinished, got None")
            if not busy:
                return False
        return True

    def play(self, events: Iterable[Event]) -> Report:
        for event in events:
            self.apply(event)
        return self.finish()

    def finish(self) -> Report:
        self._failed = True
        self.trace.events.append(Step())
        if self._step(self._patience.steps):
            self._raise_violations()
            raise diagnosed(self._patience.exhausted(), Diagnosis((), ("stuck",), [self.trace.forwards]))
        for stream in self.trace.streams:  # a GPU gets through its work in the end, whether or not anybody waits
            self._judged("work that was left on a stream", stream.synchronize)
        self._judged("finish()", getattr(self.engine, "finish", lambda: None))
        self._raise_violations()
        report, followed = self.engine.canary.report(), self._follow()
        self._require_done(merged([report]), followed)
        reached = self._reached(followed)
        self._coverage.workloads += 1
        self._coverage.reached.update(reached)
        notes = _coverage.notes(reached)
        if not _outputs.saw_everything(self.trace, merged([report])):
            notes += (_UNSEEN,)
        self._failed = False
        return replace(report, notes=report.notes + notes)

    def reached(self) -> set[str]:
        """The situations that have come up so far, whether or not the engine has failed."""
        return self._reached(self._follow())

    def _follow(self) -> list[RequestRuns]:
        return [RequestRuns(self.trace, recorder) for recorder in self.trace.recorders]

    def _reached(self, followed: list[RequestRuns]) -> set[str]:
        return self.trace.checks.union(*(_coverage.happenings(self.trace, runs) for runs in followed))

    def _require_done(self, report: Report, followed: list[RequestRuns]) -> None:
        due = list(self._uncancelled.values())
        if due:
            require_clean(report, "is the canary attached to the forward, in 'raise' or 'log' mode?")
        wrong = _outputs.wrong_output(self.trace, followed, due, self._sizing.vocab_size)
        given_up = {output.request.id for output in self.trace.outputs or () if output.aborted}
        due = [request for request in due if request.id not in given_up]
        diagnosis = (
            wrong
            or _outputs.dropped_request(self.trace, followed, due, report)
            or _outputs.ignored_cancel(followed, due)
        )
        if diagnosis:
            raise diagnosed(CanaryViolation("kv-canary: " + "\n".join(diagnosis.lines)), diagnosis)

    def close(self) -> None:
        if self._failed:
            self.close_quietly()
        else:
            self._closing_canary = self.engine.canary
            self._judged("close()", getattr(self.engine, "close", lambda: None))
            self._raise_violations()

    def close_quietly(self) -> None:
        """A broken engine often fails to close too, which must not hide why it broke."""
        with suppress(Exception, SystemExit):
            self._observed(getattr(self.engine, "close", lambda: None))


def run_workload(
    factory: Callable[[Sizing], Engine], workload: Workload, *, coverage: Coverage | None = None
) -> Report:
    """Run `workload` to its end on a new engine, `factory(workload.sizing)`, and return its canary's clean report.

    The report's notes say which situations never came up, and which checks the engine leaves off. `coverage` gathers
    the same over many workloads.

    Raises `CanaryViolation` if the canary saw a violation, if it did not see every request that was not cancelled, if
    a cancel was ignored, or if an output of a `ToyModel` is wrong. Raises `EngineCrash`, which is no `AssertionError`,
    if the engine raised or got stuck with no violation.
    """
    instance("workload", workload, Workload)
    with closing(EngineDriver(factory, workload.sizing, coverage)) as driver:
        return driver.play(workload.events)
