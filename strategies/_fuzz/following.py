"""Follows one worker from its start to its end, by what it says and by its silences."""

import time
from collections import deque
from dataclasses import replace
from typing import assert_never

from .._saved.files import MAX_EARLIER, MAX_FILE_BYTES
from . import messages
from .messages import Message
from .results import Finding, Results
from .suite import Failure, Trial, WorkerConfig

# Outside a case, a worker may be importing or compiling for minutes. It has hung if that takes this long in all...
SET_UP_SECONDS = 600
# ...or if for this long neither it nor any other of the campaign's processes has computed anything.
IDLE_SECONDS = 20
# A history keeps at most this much of its first trials, and as much of its last, so that all of it fits in a file.
_END_BYTES, _END_TRIALS = MAX_FILE_BYTES // 16, MAX_EARLIER // 2


class History:
    """The trials that one process has run. Of a long life it keeps both ends, where lasting state is mostly made."""

    def __init__(self) -> None:
        self._first: list[Trial] = []
        self._last: deque[Trial] = deque()
        self._first_bytes = self._last_bytes = 0

    def add(self, trial: Trial) -> None:
        if self._first_bytes < _END_BYTES and len(self._first) < _END_TRIALS:
            self._first.append(trial)
            self._first_bytes += len(trial.case_json)
            return
        self._last.append(trial)
        self._last_bytes += len(trial.case_json)
        while len(self._last) > (1 if self._last_bytes > _END_BYTES else _END_TRIALS):
            self._last_bytes -= len(self._last.popleft().case_json)

    def trials(self) -> tuple[Trial, ...]:
        return (*self._first, *self._last)


class Follower:
    """Enters what one worker says in `results`, and keeps what the campaign needs once that worker has gone."""

    def __init__(self, config: WorkerConfig, results: Results) -> None:
        self.config, self.results = config, results
        self.ready: messages.Ready | None = None
        self.ready_at = 0.0
        self.refusal: str | None = None
        self.cases_begun = self.planned_begun = 0
        self.findings: dict[int, Finding] = {}  # by the worker's own numbers
        self.fatal: Finding | None = None  # the case that it did not outlive, which is not yet among the results
        self.is_over = False

        self._running: messages.Began | None = None
        self._latest: Trial | None = None
        self._history = History()  # before the latest trial
        self._heard_at = time.monotonic()

    def receive(self, message: Message) -> None:
        results, self._heard_at = self.results, time.monotonic()
        match message:
            case messages.Ready():
                self._on_ready(message)
            case messages.Began():
                self._on_began(message)
            case messages.Judged(reached):
                if property_name := self._end_case():
                    results.cases[property_name] += 1
                    results.reached.update(reached)
            case messages.NoVerdict(reason):
                if self._end_case():
                    results.unchecked[reason] += 1
            case messages.NoRoom():
                if self._end_case():
                    results.without_room += 1
            case messages.SetAside():
                if self._end_case():
                    results.set_aside += 1
            case messages.CutShort(planned_left):
                results.planned_left += planned_left
            case messages.Failed(number, failure):
                self._on_failed(number, failure)
            case messages.Explained(number, text):
                failure = self.findings[number].simplest
                self.findings[number].simplest = replace(failure, message=failure.message + text)
            case messages.LostContext(failure):
                self._on_fatal(failure)
            case messages.Ended(how):
                self.lose(how, "crash")
            case messages.Refused(reason):
                self.refusal, self.is_over = reason, True
            case messages.Broke(reason):
                results.errors.append(reason)
                self.is_over = True
            case messages.Done():
                self.is_over = True
            case _:
                assert_never(message)

    def silence(self) -> float:
        """The seconds since its last message."""
        return time.monotonic() - self._heard_at

    def how_it_hangs(self, idle_seconds: float) -> str | None:
        """None if it may yet speak. `idle_seconds` is how long no process has computed anything, as far as is known."""
        if self._running and self.ready:
            patience = self.ready.patience
            return f"did not finish this case in {patience:g} s" if self.silence() > patience else None
        when = "between two cases" if self.ready else "while its target was imported and set up"
        if self.silence() > SET_UP_SECONDS:
            return f"hung {when}: it was not done in {SET_UP_SECONDS:g} s"
        if min(self.silence(), idle_seconds) > IDLE_SECONDS:
            return f"hung {when}: it did nothing for {IDLE_SECONDS:g} s"
        return None

    def lose(self, how: str, cause: str) -> None:
        """The worker has died or hung. If that was in a case, the case has failed."""
        if self._running:
            self._on_fatal(Failure(self._running.trial, f"the worker {how}", (cause,)))
        else:
            self.results.errors.append(f"worker {self.config.index} {how}")
            self.is_over = True

    def _on_ready(self, ready: messages.Ready) -> None:
        self.ready, self.ready_at = ready, time.monotonic()
        self.results.ran_on.add(ready.ran_on)
        self.results.cases.update(dict.fromkeys(ready.property_names, 0))
        self.results.situations = list(dict.fromkeys([*self.results.situations, *ready.situations]))
        self.results.enough_cases = ready.enough_cases

    def _on_began(self, began: messages.Began) -> None:
        if self._latest:
            self._history.add(self._latest)
        self._running, self._latest = began, began.trial
        if began.purpose != "aside":
            self.cases_begun += 1
        if began.purpose == "planned":
            self.planned_begun += 1

    def _end_case(self) -> str | None:
        """The name of its property, if the case that has ended counts as one."""
        assert self._running is not None
        ended, self._running = self._running, None
        return None if ended.purpose == "aside" else ended.trial.property_name

    def _on_failed(self, number: int, failure: Failure) -> None:
        if finding := self.findings.get(number):
            finding.simplest, finding.history = failure, self._history.trials()
        else:
            self.findings[number] = Finding(self.config.index, failure, failure, self._history.trials())
            self.results.findings.append(self.findings[number])

    def _on_fatal(self, failure: Failure) -> None:
        property_name, self.is_over = self._end_case(), True
        self.fatal = Finding(self.config.index, failure, failure, self._history.trials())
        if property_name and failure.cause in self.config.known:
            self.results.set_aside += 1
        elif property_name:
            self.results.cases[property_name] += 1
