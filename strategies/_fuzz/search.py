"""One worker's part of a campaign: its share of the planned cases, then drawn ones until its time is up."""

import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import count, zip_longest
from random import Random
from typing import Any

import torch
from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings

from kvcanary import environment
from kvcanary.configure import checked_device
from kvcanary.violation_log import quiet

from .._saved.codec import encode
from .._saved.files import decode_case
from .shrinking import shrink
from .suite import Failure, Job, Property, Suite, SuiteMaker, Unchecked

SHRINK_SECONDS = 60
# Hypothesis plans its search by the number of examples, and keeps a tree of them all: so run many rounds of this many.
_ROUND = 500
# Properties of this weight or less never reach a kernel, and get their time before the planned cases do.
_LIGHT = 1

# send(kind, *values). `Campaign` has a method for each kind.
Send = Callable[..., None]


class _Stop(BaseException):
    """Time is up. Hypothesis lets this through, where it would shrink an Exception."""


class _Fatal(BaseException):
    """The CUDA context is lost, so no later case would mean anything."""


class _Search:
    def __init__(self, suite: Suite, job: Job, device: torch.device, send: Send) -> None:
        self._suite, self._job, self._device, self._send = suite, job, device, send
        self._end = time.monotonic() + job.seconds
        self._known: set[tuple[str, ...]] = set()
        self._failure: Failure | None = None  # the simplest so far, of the one that is being shrunk
        self._shrinking_since = 0.0

    def search(self) -> None:
        properties = sorted(self._suite.properties, key=lambda each: each.weight)
        weight_left, planned = sum(each.weight for each in properties), False
        for tested in properties:
            if not planned and (tested.weight > _LIGHT or tested is properties[-1]):
                planned = True
                self._run_planned()
            share, weight_left = tested.weight / weight_left, weight_left - tested.weight
            self._draw(tested, until=self._end - (self._end - time.monotonic()) * (1 - share))

    def run_given(self, name: str, encoded: Any) -> None:
        if (tested := {each.name: each for each in self._suite.properties}.get(name)) is None:
            return self._send("broke", f"a case of {name!r} cannot run on {self._suite.ran_on}")
        case = decode_case(encoded)
        if self._job.shrink:
            self._shrink(tested, case, lambda failure: True)
        elif failure := self._attempt(tested, case):
            self._send("failed", asdict(failure))
            self._explain(failure)

    def _run_planned(self) -> None:
        """The properties take turns, so that a short run has some of each."""
        job = self._job
        plans = [
            [(tested, case) for case in tested.planned(Random(f"{job.seed} {tested.name}"), self._device)]
            for tested in self._suite.properties
            if not job.restarts
        ]
        share = [pair for turn in zip_longest(*plans) for pair in turn if pair][job.index :: job.count]
        for done, (tested, case) in enumerate(share):
            if self._is_over():
                return
            if time.monotonic() > self._end:
                return self._send("cut_short", len(share) - done)
            self._try_and_shrink(tested, case)
            self._settle()

    def _try_and_shrink(self, tested: Property, case: Any) -> None:
        if (failure := self._attempt(tested, case)) and self._keep(failure):
            self._shrink(tested, case, lambda other: other.cause[0] == failure.cause[0])

    def _shrink(self, tested: Property, case: Any, same: Callable[[Failure], bool]) -> None:
        def fails(candidate: Any) -> bool:
            if time.monotonic() > deadline:
                raise _Stop
            failure = self._attempt(tested, candidate)
            return failure is not None and same(failure) and self._keep(failure)

        deadline = time.monotonic() + (self._job.seconds if self._job.shrink else SHRINK_SECONDS)
        with suppress(_Stop):
            shrink(case, fails, tested.simpler)

    def _draw(self, tested: Property, until: float) -> None:
        """At least one case, whatever the time."""
        tried = count()
        if tested.draw:
            random = Random(f"{self._job.seed} {self._job.index} {self._job.restarts} {tested.name}")
            while not self._is_over() and not (next(tried) and time.monotonic() > until):
                self._try_and_shrink(tested, tested.draw(random))
                until += self._settle()
            return

        def holds(case: Any) -> None:
            deadline = self._shrinking_since + SHRINK_SECONDS if self._failure else until
            if next(tried) and time.monotonic() > deadline:
                raise _Stop
            if tested.seeded:
                self._try_and_shrink(tested, case)
                if self._failure:
                    raise _Stop
                return
            failure, first = self._attempt(tested, case), self._failure
            # The shrinker tries only simpler cases, so the latest failure is the simplest.
            if failure and (first is None or failure.cause[0] == first.cause[0]) and self._keep(failure):
                raise AssertionError

        options = settings(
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
        job, cases = self._job, tested.cases()
        for number in count():
            if self._is_over() or (number and time.monotonic() > until):
                return
            test = seed(f"{job.seed} {job.index} {job.restarts} {tested.name} {number}")(options(given(cases)(holds)))
            try:
                with suppress(_Stop):
                    test()
            except Exception:
                if self._failure is None:
                    raise
            until += self._settle()

    def _attempt(self, tested: Property, case: Any) -> Failure | None:
        searching, encoded = self._failure is None and not self._job.shrink, encode(case)
        self._send("trying", tested.name, encoded, searching)
        try:
            reached = tested.run(case, self._device)
        except torch.OutOfMemoryError:  # other processes hold the GPU, which says nothing about the case
            self._send("skipped", searching)
            return None
        except Unchecked as reason:
            self._send("unchecked", searching, str(reason))
            return None
        except Exception as error:
            cause = tested.cause(error)
            message = str(error) if isinstance(error, AssertionError) else f"{cause[0]}: {error}"
            slots = sorted(slot for slot in getattr(error, "slots", ()) if slot is not None)
            failure = Failure(tested.name, encoded, message, cause, slots)
            if environment.cuda_context_lost():
                self._send("doomed", asdict(failure))
                raise _Fatal from None
            self._send("ran", {})
            return failure
        reached.update(tested.edges(case) if searching and not self._job.case else ())
        self._send("ran", reached if searching else {})
        return None

    def _keep(self, failure: Failure) -> bool:
        """Report a failure at once, so that nothing can lose it, unless its cause has been reported before."""
        if self._failure is None:
            if tuple(failure.cause) in self._known:
                return False
            self._known.add(tuple(failure.cause))
            self._shrinking_since = time.monotonic()
        self._failure = failure
        self._send("failed", asdict(failure))
        return True

    def _settle(self) -> float:
        """End the shrinking of a failure, if any, and return the time that it took, which comes on top."""
        if self._failure is None:
            return 0
        self._known.add(tuple(self._failure.cause))
        self._explain(self._failure)
        self._failure, taken = None, time.monotonic() - self._shrinking_since
        self._end += taken
        self._send("shrunk")
        return taken

    def _explain(self, failure: Failure) -> None:
        tested = next(each for each in self._suite.properties if each.name == failure.property_name)
        if tested.explain:
            self._send("trying", tested.name, failure.case, False)  # it runs the case again, which may hang
            more = tested.explain(decode_case(failure.case))
            self._send("ran", {})
            self._send("failed", asdict(replace(failure, message=failure.message + more)))

    def _is_over(self) -> bool:
        return bool(self._known) and not self._suite.goes_on


def work(make_suite: SuiteMaker, job: Job, send: Send) -> None:
    try:
        if (device := checked_device(job.device, ())).type == "cpu":
            environment.interpret_kernels()
        suite = make_suite(job, device)
    except Exception as error:
        return send("refused", str(error)) if isinstance(error, ValueError) else send("broke", traceback.format_exc())
    try:
        send(
            "ready", suite.ran_on, [each.name for each in suite.properties], suite.goals, suite.goes_on, suite.patience
        )
        with quiet(), suppress(_Fatal):
            search = _Search(suite, job, device, send)
            search.run_given(*job.case) if job.case else search.search()
            send("done")
    except Exception:
        send("broke", traceback.format_exc())
