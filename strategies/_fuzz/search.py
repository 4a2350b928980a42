"""One worker's part of a campaign: its share of the planned cases, then drawn ones until it reaches its limit."""

import math
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, zip_longest
from random import Random
from typing import Any, NamedTuple

import torch
from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis import strategies as st

from kvcanary import environment
from kvcanary.configure import checked_device
from kvcanary.violation_log import quiet

from . import messages
from .messages import Message, Purpose
from .shrinking import shrink
from .suite import Cause, Failure, FromSeed, Property, Suite, SuiteMaker, Trial, Unchecked, WorkerConfig, attribute_of

SHRINK_SECONDS = 60
# Hypothesis plans its search by the number of examples, and keeps a tree of them all: so run many rounds of this many.
_ROUND = 500
# Properties of this weight or less are cheap, and get their share before the planned cases do.
_LIGHT = 1


class _Stop(BaseException):
    """A limit is reached. Hypothesis lets this through, where it would shrink an Exception."""


class _ContextLost(BaseException):
    """Ends the worker's search."""


class _Limit(NamedTuple):
    """A point in the search, by the seconds and by the cases that it has used."""

    seconds: float
    cases: float


@dataclass
class _Shrinking:
    """A finding that has been reported, and is being made simpler."""

    number: int
    first: Failure
    simplest: Failure


def _failures(tested: Property, trial: Trial, error: Exception) -> list[Failure]:
    if isinstance(error, ExceptionGroup):
        return [failure for member in error.exceptions for failure in _failures(tested, trial, member)]
    cause = tuple(tested.cause(error))
    message = str(error)
    if not (message and isinstance(error, AssertionError)):  # which a check raises with the whole story
        frames = traceback.extract_tb(error.__traceback__)
        source = frames[-1].line if frames else None
        message = ": ".join(filter(None, [cause[0], source and f"`{source}`", message]))
    slots = sorted(slot for slot in attribute_of(error, "slots") if slot is not None)
    return [Failure(trial, message, cause, tuple(slots))]


def _reached_before(error: Exception) -> Counter[str]:
    reached = Counter[str](attribute_of(error, "reached"))
    if isinstance(error, ExceptionGroup):
        for member in error.exceptions:
            reached |= _reached_before(member)
    return reached


class Search:
    def __init__(
        self, suite: Suite, config: WorkerConfig, device: torch.device, send: Callable[[Message], None]
    ) -> None:
        self._suite, self._config, self._device, self._send = suite, config, device, send
        self._properties = {tested.name: tested for tested in suite.properties}
        self._known: set[Cause] = set(config.known)
        self._reported: set[Cause] = set(config.reported)
        self._numbers = count()  # of findings

        self._began = time.monotonic()
        self._seconds_shrinking = 0.0  # which come on top of the limit
        self._cases = 0
        self._limit = _Limit(
            math.inf if config.seconds is None else config.seconds, math.inf if config.cases is None else config.cases
        )

    # The search, and its limits

    def search(self) -> None:
        properties = sorted(self._suite.properties, key=lambda tested: tested.weight)
        first_heavy = min(sum(tested.weight <= _LIGHT for tested in properties), len(properties) - 1)
        for index, tested in enumerate(properties):
            to_come = properties[index:]
            if index == first_heavy:
                self._run_planned(cases_to_leave=len(to_come))
            limit = self._after(share=tested.weight / sum(each.weight for each in to_come))
            if isinstance(tested.cases, FromSeed):
                self._draw_from_a_seed(tested, tested.cases, limit)
            else:
                self._draw_with_hypothesis(tested, tested.cases(), limit)

    def _seconds(self) -> float:
        return time.monotonic() - self._began - self._seconds_shrinking

    def _after(self, share: float) -> _Limit:
        """Where the search will be when this share of what is left has been used."""
        seconds, cases = self._seconds(), self._cases
        return _Limit(seconds + share * (self._limit.seconds - seconds), cases + share * (self._limit.cases - cases))

    def _is_past(self, limit: _Limit) -> bool:
        return self._seconds() > limit.seconds or self._cases >= limit.cases

    def _is_over(self) -> bool:
        """Time alone does not end the search, since each property runs at least one case however late it is."""
        return self._cases >= self._limit.cases or (bool(self._reported) and not self._suite.goes_on)

    def _seed(self, tested: Property) -> str:
        return f"{self._config.seed} {self._config.index} {self._config.restarts} {tested.name}"

    # Where cases come from

    def _run_planned(self, cases_to_leave: int) -> None:
        """The properties take turns, so that a short run has some of each."""
        config = self._config
        plans = [
            [(tested, case) for case in tested.planned(Random(f"{config.seed} {tested.name}"), self._device)]
            for tested in self._suite.properties
        ]
        plan = [pair for turn in zip_longest(*plans) for pair in turn if pair]
        share = plan[config.index :: config.count][config.planned_done :]
        limit = self._limit._replace(cases=self._limit.cases - cases_to_leave)
        for done, (tested, case) in enumerate(share):
            if self._reported and not self._suite.goes_on:
                return
            if self._is_past(limit):
                self._send(messages.CutShort(len(share) - done))
                return
            self._run_and_shrink(tested, case, "planned")

    def _draw_from_a_seed(self, tested: Property, cases: FromSeed, limit: _Limit) -> None:
        random = Random(self._seed(tested))
        while not self._is_over():
            self._run_and_shrink(tested, cases.draw(random), "drawn")
            if self._is_past(limit):
                return

    def _draw_with_hypothesis(self, tested: Property, cases: st.SearchStrategy[Any], limit: _Limit) -> None:
        for number in count():
            if self._is_over() or (number and self._is_past(limit)):
                return
            self._run_a_round(tested, cases, f"{self._seed(tested)} {number}", limit)

    def _run_a_round(self, tested: Property, cases: st.SearchStrategy[Any], its_seed: str, limit: _Limit) -> None:
        """Hypothesis draws until a case fails, and then shrinks the first of that case's findings."""
        findings: list[_Shrinking] = []
        failed_at = 0.0

        @seed(its_seed)
        @settings(
            settings.get_profile("default"),
            max_examples=_ROUND,
            derandomize=False,
            database=None,
            deadline=None,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
            verbosity=Verbosity.quiet,
        )
        @given(cases)
        def holds(case: Any) -> None:
            nonlocal failed_at
            if findings:
                # Hypothesis tries only simpler cases from here on, so the latest to fail is the simplest.
                fails = self._fails_alike(tested, case, findings[0], deadline=failed_at + SHRINK_SECONDS)
            else:
                findings.extend(self._report_new(self._run(tested, case, "drawn")))
                fails, failed_at = bool(findings), time.monotonic()
                if not fails and self._is_past(limit):
                    raise _Stop
            if fails:
                raise AssertionError

        try:
            with suppress(_Stop):
                holds()
        except Exception:
            if not findings:
                raise
        if findings:
            self._conclude(tested, findings[0])
            self._seconds_shrinking += time.monotonic() - failed_at
        for finding in findings[1:]:
            self._shrink(tested, finding)

    def run_given(self) -> None:
        *earlier, last = self._config.given
        for trial in self._config.given:
            if trial.property_name not in self._properties:
                self._send(messages.Broke(f"a case of {trial.property_name!r} cannot run on {self._suite.ran_on}"))
                return
        tested = self._properties[last.property_name]
        if self._config.shrink:
            self._shrink_a_fatal_case(tested, last.case())
            return
        for trial in earlier:
            self._run(self._properties[trial.property_name], trial.case(), "aside")
        for finding in self._report_new(self._run(tested, last.case(), "given")):
            self._conclude(tested, finding)

    # One case

    def _run(self, tested: Property, case: Any, purpose: Purpose) -> list[Failure]:
        trial, failures = Trial.of(case, tested.name), []
        if purpose != "aside":
            self._cases += 1
        self._send(messages.Began(trial, purpose))
        try:
            reached = tested.run(case, self._device)
        except torch.OutOfMemoryError:
            self._send(messages.NoRoom())
            return []
        except Unchecked as reason:
            self._send(messages.NoVerdict(str(reason)))
            return []
        except Exception as error:
            failures, reached = _failures(tested, trial, error), _reached_before(error)
            if environment.cuda_context_lost():
                self._send(messages.LostContext(failures[0]))
                raise _ContextLost from None
        if failures and all(failure.cause in self._known for failure in failures):
            self._send(messages.SetAside())
            return failures
        if purpose in ("planned", "drawn"):
            try:
                reached.update(tested.situations(case))
            except Exception:  # working them out may run the very code that has just failed
                if not failures:
                    raise
        self._send(messages.Judged(dict(reached)))
        return failures

    def _run_and_shrink(self, tested: Property, case: Any, purpose: Purpose) -> None:
        for finding in self._report_new(self._run(tested, case, purpose)):
            self._shrink(tested, finding)

    # Findings

    def _report_new(self, failures: list[Failure]) -> list[_Shrinking]:
        """A failure with a new cause is reported at once, so that nothing can lose it."""
        findings = []
        for failure in failures:
            if failure.cause not in self._reported and failure.cause not in self._known:
                self._reported.add(failure.cause)
                findings.append(finding := _Shrinking(next(self._numbers), failure, failure))
                self._send(messages.Failed(finding.number, failure))
        return findings

    def _fails_alike(self, tested: Property, case: Any, finding: _Shrinking, deadline: float) -> bool:
        """If this simpler case fails as the finding does, it takes the finding's place. A known failure never does."""
        if time.monotonic() > deadline:
            raise _Stop
        for failure in self._run(tested, case, "aside"):
            if failure.cause[0] == finding.first.cause[0] and failure.cause not in self._known:
                finding.simplest = failure
                self._send(messages.Failed(finding.number, failure))
                return True
        return False

    def _shrink(self, tested: Property, finding: _Shrinking) -> None:
        began = time.monotonic()
        with suppress(_Stop):
            shrink(
                finding.first.trial.case(),
                lambda case: self._fails_alike(tested, case, finding, deadline=began + SHRINK_SECONDS),
                tested.simpler,
            )
        self._conclude(tested, finding)
        self._seconds_shrinking += time.monotonic() - began

    def _shrink_a_fatal_case(self, tested: Property, case: Any) -> None:
        """Run simpler cases until one kills this worker too. The campaign then starts another, from that case."""
        for simpler in tested.simpler(case):
            if self._is_past(self._limit):
                return
            self._run(tested, simpler, "aside")

    def _conclude(self, tested: Property, finding: _Shrinking) -> None:
        self._reported.add(finding.simplest.cause)
        if tested.explain and self._config.explain:
            self._send(messages.Began(finding.simplest.trial, "aside"))  # it runs the case again, which may hang
            text = tested.explain(finding.simplest.trial.case())
            self._send(messages.Judged({}))
            self._send(messages.Explained(finding.number, text))


def work(make_suite: SuiteMaker, config: WorkerConfig, send: Callable[[Message], None]) -> None:
    """A worker's whole life."""
    try:
        device = checked_device(config.device, ())
        if device.type == "cpu":
            environment.interpret_kernels()
        suite = make_suite(config, device)
    except ValueError as error:
        send(messages.Refused(str(error)))
        return
    except Exception:
        send(messages.Broke(traceback.format_exc()))
        return
    names = [tested.name for tested in suite.properties]
    send(messages.Ready(suite.ran_on, names, list(suite.situations), suite.goes_on, suite.patience, suite.enough_cases))
    try:
        with quiet(), suppress(_ContextLost):
            search = Search(suite, config, device, send)
            if config.given:
                search.run_given()
            else:
                search.search()
            send(messages.Done())
    except Exception:
        send(messages.Broke(traceback.format_exc()))
