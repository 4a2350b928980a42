"""Keeps one worker's status, and passes its news to the sinks. It touches no device, so any thread may call it."""

import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .settings import Settings
from .sinks import Sink, logger, sinks_of_the_switch
from .status_files import WorkerStatus
from .versions import Release

if TYPE_CHECKING:
    from ..violations import Violation
    from .adapter import Survey
    from .incidents import Filing, Incident

_SHOWN = 5  # violations in a worker's status
_LISTED = 8  # incidents there

_reporters: "weakref.WeakSet[Reporter]" = weakref.WeakSet()
_uses_of_name: Counter[str] = Counter()


class Reporter:
    def __init__(self, settings: Settings, engine: str, worker: str, sinks: Sequence[Sink] | None = None) -> None:
        """With no `sinks`, the news goes where the switch sends it."""
        self._sinks = sinks_of_the_switch(settings) if sinks is None else sinks
        self._name, self._stats_seconds = worker, settings.stats_seconds
        self._status = WorkerStatus(engine=engine, worker=worker, mode=settings.mode, pid=0, began=0)
        self._totals: Counter[str] = Counter()  # as they were last given, with any from before a fork
        self._broken_sinks: set[Sink] = set()
        self._start_in_this_process()
        _reporters.add(self)
        self._wake()

    def _start_in_this_process(self) -> None:
        """A forked child serves on with its parent's guard, but it is a worker of its own, and counts from 0."""
        name = f"{self._name} (pid {os.getpid()})"
        _uses_of_name[name] += 1
        if _uses_of_name[name] > 1:  # metrics tell workers apart by their names alone
            name += f" #{_uses_of_name[name]}"
        reasons = Counter(dict.fromkeys(self._status.reasons, 0))
        found: Any = {"reasons": reasons, "violations": [], "incident_counts": reasons.copy(), "incidents": []}
        self._status = replace(self._status, worker=name, pid=os.getpid(), began=time.time(), stats={}, **found)
        self._lock = threading.RLock()
        self._inherited = self._totals.copy()
        self._shown: set[object] = set()
        self._told: dict[str, int] = {}  # the last line of totals
        self._told_at = time.monotonic()
        self._is_awake = self._is_unsaved = False

    def _wake(self) -> None:
        """Most forks never serve, so a child's worker comes to be only with its first news."""
        if not self._is_awake:
            self._is_awake = True
            self._save()
            threading.Thread(target=_tick, args=(weakref.ref(self),), name="kvcanary-reporter", daemon=True).start()

    def described(self, setup: Mapping[str, Any], sizes: Mapping[str, int]) -> None:
        """Call it before `attached`."""
        with self._lock:
            self._status.setup, self._status.sizes = dict(setup), dict(sizes)

    def attached(self, survey: "Survey", reasons: Iterable[str] = ()) -> None:
        """The counts of `reasons` start at 0, so that a metric's first violation is an increase."""
        with self._lock:
            status = self._status
            status.attached, status.rank, status.ranks = True, survey.rank, survey.ranks
            status.covered = list(survey.covered)
            status.not_covered = list(dict.fromkeys([*status.not_covered, *survey.not_covered]))
            status.reasons = Counter(dict.fromkeys(reasons, 0) | status.reasons)
            status.incident_counts = Counter(dict.fromkeys(status.reasons, 0) | status.incident_counts)
            self._tell(lambda sink: sink.attached(status))
            self._save()

    def does_not_check(self, text: str) -> None:
        """A gap that the survey does not list. It is told once: with the survey, or at once if that is past."""
        with self._lock:
            if text not in self._status.not_covered:
                self._status.not_covered = [*self._status.not_covered, text]
                if self._status.attached:
                    self._tell(lambda sink: sink.attached(self._status))
                self._save()

    def failed(self, error: Exception | str) -> None:
        with self._lock:
            if self._status.failure is None:
                cause = (
                    error
                    if isinstance(error, Exception)
                    else RuntimeError(f"kv-canary: {error.removeprefix('kv-canary: ')}")
                )
                self._status.failure = cause_of(cause)
                self._tell(lambda sink: sink.failed(self._status, cause))
                self._wake()
                self._save()

    def found(self, violation: "Violation", filing: "Filing | None" = None) -> None:
        with self._lock:
            self._wake()
            self._status.reasons[violation.reason.name] += 1
            self._is_unsaved = True
            if filing and filing.opens:
                self._status.incident_counts[violation.reason.name] += 1
            if filing and filing.explains:
                self._open(filing.incident)
            self._tell(lambda sink: sink.found(self._status, violation, filing))
            place = (violation.reason, violation.request_id, violation.slot)
            is_news = place not in self._shown and (filing is None or filing.is_news)
            if is_shown := is_news and len(self._shown) < _SHOWN:
                self._shown.add(place)
                self._status.violations.append(str(violation))
            if is_shown or (filing and filing.explains):
                self._save()  # the engine may be about to die

    def _open(self, incident: "Incident") -> None:
        status = self._status
        incident.setup = {"engine": status.engine, "worker": status.worker, "mode": status.mode, **status.setup}
        self._tell(lambda sink: sink.opened(status, incident))
        incident.traffic = None  # it is saved, or cannot be
        listed = {name: getattr(incident, name) for name in ("id", "reason", "layers", "case")}
        status.incidents = [*status.incidents, listed | {"time": time.time()}][-_LISTED:]

    def saw_traffic(self, situations: Mapping[str, int], running: int) -> None:
        """It is saved with the next totals."""
        with self._lock:
            status = self._status
            self._is_unsaved |= (situations, running) != (status.situations, status.running)
            status.situations, status.running = dict(situations), running

    def counted(
        self, totals: Mapping[str, int], at_once: bool = False, not_recomputed: Mapping[str, int] | None = None
    ) -> None:
        with self._lock:
            status, had_checked = self._status, self._status.has_checked
            self._totals, causes = Counter(totals), dict(not_recomputed or {})
            stats = {name: count - self._inherited[name] for name, count in totals.items()}
            if not (self._is_awake or any(stats.values())):
                return
            self._wake()
            self._is_unsaved |= (stats, causes) != (status.stats, status.not_recomputed)
            status.stats, status.not_recomputed = stats, causes
            is_first = status.has_checked and not had_checked
            if is_first or at_once:
                self.tick(total_now=is_first)

    def closed(self) -> None:
        with self._lock:
            self._status.closed = self._is_unsaved = True
            if self._is_awake:
                self.tick(total_now=True)

    def tick(self, total_now: bool = False) -> None:
        with self._lock:
            stats, now = self._status.stats, time.monotonic()
            if stats != self._told and (total_now or now >= self._told_at + self._stats_seconds):
                self._told, self._told_at = stats, now
                self._tell(lambda sink: sink.totalled(self._status))
            if self._is_unsaved:
                self._save()

    def _save(self) -> None:
        self._is_unsaved = not self._tell(lambda sink: sink.changed(self._status))

    def _tell(self, news: Callable[[Sink], None]) -> bool:
        """Whether every sink took it. A full disk must not stop the engine, and the log has the findings too."""
        is_taken = True
        for sink in self._sinks:
            try:
                news(sink)
            except OSError as error:
                is_taken = False
                if sink not in self._broken_sinks:
                    self._broken_sinks.add(sink)
                    logger.error("kv-canary: cannot write what %s reports: %s", self._status.worker, error)
        return is_taken


def cause_of(error: Exception) -> str:
    """kvcanary's own errors are sentences. Any other needs its type to be understood."""
    text = str(error)
    return text.removeprefix("kv-canary: ") if text.startswith("kv-canary: ") else repr(error)


@contextmanager
def announcing_failure(settings: Settings, release: Release, who: str) -> Iterator[None]:
    """For hooking an engine, where there is no `Guard` yet. Only in "log" mode does it go on after a failure."""
    try:
        with release.expecting_internals():
            yield
    except Exception as error:
        Reporter(settings, release.name(), who).failed(error)
        if settings.mode != "log":
            raise


def _tick(reference: "weakref.ref[Reporter]") -> None:
    while (reporter := reference()) is not None and not reporter._status.closed:
        reporter.tick()
        pause = min(1.0, reporter._stats_seconds)
        del reporter
        time.sleep(pause)


def _after_fork() -> None:
    for reporter in _reporters:
        reporter._start_in_this_process()


os.register_at_fork(after_in_child=_after_fork)
