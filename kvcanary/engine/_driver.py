"""Runs a workload on an engine, and gives the verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from itertools import pairwise
from typing import TypeVar

from ..report import Report, merged, require_clean
from ..validation import error, instance
from ..violations import CanaryViolation
from ._protocol import Checker, Engine
from ._workloads import Cancel, Request, Sizing, Step, Submit, Workload

T = TypeVar("T")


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


def _shared(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def _require_checked(requests: Iterable[Request], report: Report) -> None:
    """However well an engine caches, it computes each distinct prefix of its prompts at least once."""
    require_clean(report, "is the canary attached to the forward, in 'raise' or 'log' mode?")
    if not report.steps:
        raise CanaryViolation("kv-canary: no step was checked; the engine calls write, but neither step nor verify")
    prompts = sorted(request.prompt for request in requests)
    least = sum(len(prompt) - _shared(before, prompt) for before, prompt in pairwise([(), *prompts]))
    if report.tokens_written < least:
        raise CanaryViolation(
            f"kv-canary: a request was not checked: the prompts need at least {least} tokens to be computed, and the "
            f"canary saw {report.tokens_written}. The engine dropped a request, or ran a forward without the canary"
        )


class Driver:
    """Feeds one engine its events one at a time, and tells a violation from a crash."""

    def __init__(self, factory: Callable[[Sizing], Engine], sizing: Sizing) -> None:
        if not callable(factory):
            raise error(f"factory must be a class or function that takes a Sizing, got {factory!r}")
        try:
            self.engine = factory(sizing)
        except Exception as crash:
            raise EngineCrash(f"kv-canary: the engine crashed while being built for {sizing}: {crash!r}") from crash
        self._uncancelled: dict[int, Request] = {}
        self._patience = Patience()
        self._closing_canary: Checker | None = None  # kept because an engine may let go of it in `close`
        self._failed = False  # an event or `finish` raised
        try:
            self._check_wiring()
        except Exception:
            self._close_quietly()
            raise

    def _check_wiring(self) -> None:
        for member in ("canary", "submit", "cancel", "step"):
            if getattr(self.engine, member, None) is None:
                raise error(f"the engine, a {type(self.engine).__name__}, has no {member!r}")
        if not isinstance(canary := self.engine.canary, Checker):
            raise error(f"the engine's canary must be a Canary, got {type(canary).__name__}")

    def _judged(self, doing: object, call: Callable[[], T]) -> T:
        """Corruption often ends in a crash, so whatever the canary saw first is the verdict.

        Every violation is raised from one place, with no context, so that Hypothesis takes them all for one bug.
        """
        try:
            return call()
        except Exception as crash:
            failure = crash
        self._raise_violations()
        if isinstance(failure, CanaryViolation):
            raise failure
        raise EngineCrash(f"kv-canary: the engine crashed in {doing}: {failure!r}") from failure

    def _raise_violations(self) -> None:
        canary = self._closing_canary or self.engine.canary
        if (report := merged([canary.report()])).violations:  # a reset hides nothing here
            require_clean(report, "")

    def apply(self, event: Submit | Cancel | Step) -> None:
        self._failed = True
        if isinstance(event, Submit):
            self._uncancelled[event.request.id] = event.request
            self._patience.allow_for(event.request)
            self._judged(f"submit({event.request})", lambda: self.engine.submit(event.request))
        elif isinstance(event, Cancel):
            self._uncancelled.pop(event.id, None)
            self._judged(f"cancel({event.id})", lambda: self.engine.cancel(event.id))
        else:
            self._step(event.count)
        self._failed = False

    def _step(self, limit: int) -> bool:
        """Step until idle, at most `limit` times. Return whether work remains."""
        for _ in range(limit):
            if (busy := self._judged("step()", self.engine.step)) is None:
                raise error("step() must return whether any request is unfinished, got None")
            if not busy:
                return False
        return True

    def finish(self) -> Report:
        self._failed = True
        if self._step(self._patience.steps):
            self._raise_violations()
            raise self._patience.exhausted()
        self._judged("finish()", getattr(self.engine, "finish", lambda: None))
        self._raise_violations()
        report = self.engine.canary.report()
        if self._uncancelled:
            _require_checked(self._uncancelled.values(), merged([report]))
        self._failed = False
        return report

    def close(self) -> None:
        if self._failed:
            self._close_quietly()
        else:
            self._closing_canary = self.engine.canary
            self._judged("close()", getattr(self.engine, "close", lambda: None))
            self._raise_violations()

    def _close_quietly(self) -> None:
        """A broken engine often fails to close too, which must not hide why it broke."""
        with suppress(Exception):
            getattr(self.engine, "close", lambda: None)()


def run_workload(factory: Callable[[Sizing], Engine], workload: Workload) -> Report:
    """Run `workload` to its end on a new engine, `factory(workload.sizing)`, and return its canary's clean report.

    Raises `CanaryViolation` if the canary saw a violation, or did not see every request that was not cancelled. Raises
    `EngineCrash`, which is no `AssertionError`, if the engine raised or got stuck with no violation.
    """
    instance("workload", workload, Workload)
    with closing(Driver(factory, workload.sizing)) as driver:
        for event in workload.events:
            driver.apply(event)
        return driver.finish()
