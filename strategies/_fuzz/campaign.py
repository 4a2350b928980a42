"""Starts workers, and gathers what they find. A worker that dies or hangs in a case has found something too."""

import json
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from kvcanary import validation

from .search import SHRINK_SECONDS, work
from .suite import Failure, Job, SuiteMaker
from .workers import Child, Gateway, Worker, gateway_specs

_POLL_SECONDS = 0.01
_MAX_REASONS = 8


@dataclass
class Results:
    ran_on: set[str] = field(default_factory=set)
    cases: Counter[str] = field(default_factory=Counter)  # by property
    unchecked: Counter[str] = field(default_factory=Counter)  # cases with no verdict, by reason
    skipped: int = 0  # for lack of memory
    unrun: int = 0  # planned cases, for lack of time
    reached: Counter[str] = field(default_factory=Counter)
    goals: dict[str, None] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)  # each as far as it has been shrunk
    errors: list[str] = field(default_factory=list)  # of workers that were lost outside any case

    @property
    def findings(self) -> list[Failure]:
        """The shortest failure of each cause."""
        shortest: dict[tuple[str, ...], Failure] = {}
        for failure in sorted(self.failures, key=lambda each: (len(text := json.dumps(each.case)), text)):
            shortest.setdefault((failure.property_name, *failure.cause), failure)
        return list(shortest.values())

    @property
    def not_reached(self) -> list[str]:
        reasons = [reason for reason, _ in self.unchecked.most_common(_MAX_REASONS)]
        return [goal for goal in self.goals if not self.reached[goal]] + reasons


@dataclass(eq=False)
class _Seat:
    """A place for one worker at a time, and what that worker is doing."""

    job: Job
    start: Callable[[Job], Worker] | None
    worker: Worker | None = None
    search_began: float = 0.0
    seconds_left: float = 0.0  # when it began
    case: tuple[str, Any] | None = None
    case_began: float = 0.0
    failure: int | None = None  # the one that it is shrinking, as an index into the results'
    shrinks_until: float | None = None  # after a case that killed a worker
    doomed: bool = False
    done: bool = False


class Campaign:
    """Searches the properties that `make_suite` sets up. `results` is up to date whenever `on_change` is called."""

    def __init__(self, make_suite: SuiteMaker, job: Job, on_change: Callable[[Results], None]) -> None:
        self.results = Results()
        self._make_suite, self._job, self._on_change = make_suite, job, on_change
        self._goes_on, self._patience = False, 0.0

    def run(self, gpus: Sequence[int | None] = (), gateways: Sequence[str] = ()) -> None:
        """Run a child process on each of `gpus`, where None is any device, and a worker behind each gateway.

        With neither, search in this process. Raises ValueError if the suite cannot be set up, or no case ran.
        """
        starts: list[Callable[[Job], Worker]] = [
            partial(Gateway, self._make_suite, spec=spec) for spec in gateway_specs(gateways)
        ]
        starts[:0] = [partial(Child, self._make_suite, gpu=gpu) for gpu in gpus]
        seats = [_Seat(replace(self._job, index=i, count=len(starts)), start) for i, start in enumerate(starts)]
        if not seats:
            work(self._make_suite, self._job, partial(self._receive, _Seat(self._job, None)))
        try:
            for seat in seats:
                self._start(seat, seat.job)
            while running := [seat for seat in seats if seat.worker]:
                time.sleep(_POLL_SECONDS)
                for seat in running:
                    self._listen(seat)
                self._on_change(self.results)
        finally:
            for seat in seats:
                self._stop(seat)
        if not self.results.cases.total():
            unchecked = [f"there were only {reason}" for reason in self.results.unchecked]
            cause = [*self.results.errors, *unchecked, "the GPU has too little free memory"][0]
            raise validation.error(f"no case was run: {cause}")

    def _listen(self, seat: _Seat) -> None:
        worker = seat.worker
        for message in worker.messages() if worker else ():
            self._receive(seat, *message)
            if seat.worker is not worker:
                return
        if self.results.failures and not self._goes_on and seat.failure is None:
            self._stop(seat)
        elif seat.case and time.monotonic() > seat.case_began + self._patience:
            self._lose(seat, f"did not finish this case in {self._patience:g} s", "hang")

    def _start(self, seat: _Seat, job: Job) -> None:
        seat.case, seat.doomed, seat.done = None, False, False
        seat.worker = seat.start(job) if seat.start else None

    def _stop(self, seat: _Seat) -> None:
        if worker := seat.worker:
            seat.worker = None
            worker.stop()

    def _lose(self, seat: _Seat, how: str, cause: str) -> None:
        """The case is a finding. A new worker tries simpler ones, unless each would have to hang too."""
        self._stop(seat)
        assert seat.case is not None
        if not seat.doomed:
            self._on_failed(seat, vars(Failure(*seat.case, f"the worker {how}", (cause,))))
            self._on_change(self.results)
        now, causes = time.monotonic(), [tuple(failure.cause) for failure in self.results.failures]
        if seat.shrinks_until is None:
            is_first = causes.index(causes[seat.failure or 0]) == seat.failure
            seat.shrinks_until = now + SHRINK_SECONDS * (is_first and cause != "hang" and not self._job.case)
            seat.seconds_left -= now - seat.search_began
        if now < seat.shrinks_until:
            self._start(seat, replace(seat.job, seconds=seat.shrinks_until - now, case=seat.case, shrink=True))
        else:
            self._resume(seat)

    def _resume(self, seat: _Seat) -> None:
        seat.failure = seat.shrinks_until = None
        if self._goes_on and not self._job.case and seat.seconds_left > 0:
            seat.search_began = (
                time.monotonic()
            )  # a restart is charged, or a target that always crashes would never end
            seat.job = replace(seat.job, seconds=seat.seconds_left, restarts=seat.job.restarts + 1)
            self._start(seat, seat.job)

    # What workers say

    def _receive(self, seat: _Seat, kind: str, *values: Any) -> None:
        getattr(self, f"_on_{kind}")(seat, *values)
        if seat.start is None or kind in ("failed", "doomed"):
            self._on_change(self.results)

    def _on_refused(self, seat: _Seat, message: str) -> None:
        if not self.results.ran_on:
            raise ValueError(message)
        self._on_broke(seat, message)

    def _on_ready(
        self, seat: _Seat, ran_on: str, names: list[str], goals: list[str], goes_on: bool, patience: float
    ) -> None:
        self.results.ran_on.add(ran_on)
        self.results.cases.update(dict.fromkeys(names, 0))
        self.results.goals |= dict.fromkeys(goals)
        self._goes_on, self._patience = goes_on, patience
        if not seat.search_began:
            seat.search_began, seat.seconds_left = time.monotonic(), seat.job.seconds

    def _on_trying(self, seat: _Seat, name: str, case: Any, searching: bool) -> None:
        seat.case, seat.case_began = (name, case), time.monotonic()
        self.results.cases[name] += searching

    def _on_ran(self, seat: _Seat, reached: dict[str, int]) -> None:
        seat.case = None
        self.results.reached.update(reached)

    def _on_skipped(self, seat: _Seat, searching: bool) -> None:
        assert seat.case is not None
        self.results.cases[seat.case[0]] -= searching
        self.results.skipped += searching
        seat.case = None

    def _on_unchecked(self, seat: _Seat, searching: bool, reason: str) -> None:
        assert seat.case is not None
        self.results.cases[seat.case[0]] -= searching
        self.results.unchecked.update([reason] * searching)
        seat.case = None

    def _on_cut_short(self, seat: _Seat, left: int) -> None:
        self.results.unrun += left

    def _on_failed(self, seat: _Seat, fields: dict[str, Any]) -> None:
        if seat.failure is None:
            seat.failure = len(self.results.failures)
        self.results.failures[seat.failure : seat.failure + 1] = [Failure(**fields)]

    def _on_doomed(self, seat: _Seat, fields: dict[str, Any]) -> None:
        self._on_failed(seat, fields)
        seat.doomed = True

    def _on_shrunk(self, seat: _Seat) -> None:
        seat.failure = None

    def _on_done(self, seat: _Seat) -> None:
        seat.done = True

    def _on_broke(self, seat: _Seat, message: str) -> None:
        self.results.errors.append(message)
        seat.case, seat.done = None, True

    def _on_ended(self, seat: _Seat, how: str) -> None:
        if seat.case is not None:
            return self._lose(seat, how, "crash")
        self._stop(seat)
        if not seat.done:
            self.results.errors.append(f"worker {seat.job.index} {how}")
        elif seat.shrinks_until is not None:
            self._resume(seat)
