"""Where a worker's news goes: the log, the events file, its status file, the folder of incidents, or a list."""

import json
import logging
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import status_files
from .settings import Settings
from .status_files import WorkerStatus

if TYPE_CHECKING:
    from ..violations import Violation
    from .incidents import Filing, Incident

EVENT_VERSION = 1
_EVENTS_A_PERIOD = 100  # violations that get a line in the events file between two lines of totals
MOST_SAVED = 100  # incidents of one worker, so that a fault that lasts cannot fill the disk
_torn: set[str] = set()  # the events files whose last line was cut short, and must not swallow the next

# Engines configure only their own loggers, and what is covered must not go unsaid.
logger = logging.getLogger("kvcanary.serving")
logger.setLevel(logging.INFO)
logger.addHandler(logging.StreamHandler(sys.stderr))
logger.propagate = False


class Sink:
    """Overrides the news that it cares about. Each call comes after `status` has taken that news in."""

    def attached(self, status: WorkerStatus) -> None:
        """The worker is guarded."""

    def failed(self, status: WorkerStatus, error: Exception) -> None:
        """The worker is not guarded, or no longer."""

    def opened(self, status: WorkerStatus, incident: "Incident") -> None:
        """A violation is the first of its fault, which has been explained. `found` follows."""

    def found(self, status: WorkerStatus, violation: "Violation", filing: "Filing | None") -> None:
        """A violation has reached the host. A fault that lasts gives one on every step."""

    def totalled(self, status: WorkerStatus) -> None:
        """A line of totals is due."""

    def changed(self, status: WorkerStatus) -> None:
        """The status is worth saving. Important news causes this at once, and the rest within a second."""


class LogSink(Sink):
    """Violations are left out, since the guard logs those wherever else they go."""

    def attached(self, status: WorkerStatus) -> None:
        lines = [f"attached to {status.engine}, {status.worker}, in {status.mode} mode"]
        lines += [f"  checks: {text}" for text in status.covered]
        lines += [f"  does not check: {text}" for text in status.not_covered]
        logger.info("kv-canary: %s", "\n".join(lines))

    def failed(self, status: WorkerStatus, error: Exception) -> None:
        logger.error("kv-canary: %s is NOT GUARDED: %s", status.worker, status.failure)

    def opened(self, status: WorkerStatus, incident: "Incident") -> None:
        logger.error("kv-canary: %s", incident)

    def totalled(self, status: WorkerStatus) -> None:
        logger.info("kv-canary: %s: %s", status.worker, describe(status.stats))


class EventsSink(Sink):
    def __init__(self, path: str) -> None:
        self._path, self._violations_left = path, _EVENTS_A_PERIOD

    def attached(self, status: WorkerStatus) -> None:
        fields = {"covered": status.covered, "not_covered": status.not_covered, "setup": status.setup}
        self._append(status, "attached", fields)

    def failed(self, status: WorkerStatus, error: Exception) -> None:
        self._append(status, "stats", {**status.stats, "failure": status.failure})

    def found(self, status: WorkerStatus, violation: "Violation", filing: "Filing | None") -> None:
        about: dict[str, Any] = {"incident_id": filing.incident.id} if filing else {}
        if filing and filing.explains:
            self._append(status, "violation", violation.to_dict() | about | {"incident": filing.incident.to_dict()})
        elif self._violations_left and (filing is None or filing.is_news):
            self._violations_left -= 1
            self._append(status, "violation", violation.to_dict() | about)

    def totalled(self, status: WorkerStatus) -> None:
        self._violations_left = _EVENTS_A_PERIOD
        self._append(status, "stats", status.stats)

    def _append(self, status: WorkerStatus, kind: str, fields: Mapping[str, Any]) -> None:
        event = {"version": EVENT_VERSION, "event": kind, "time": time.time()}
        event |= {"engine": status.engine, "worker": status.worker, "mode": status.mode, **fields}
        self.write(event)

    def write(self, event: Mapping[str, Any]) -> None:
        append_event(self._path, event)


def append_event(path: str, event: Mapping[str, Any]) -> None:
    """One line in one write, so that the lines of many processes do not mix."""
    line = b"\n" * (path in _torn) + json.dumps(event, default=str).encode() + b"\n"
    descriptor = open_events(path)
    try:
        written = os.write(descriptor, line)
    finally:
        os.close(descriptor)
    _torn.discard(path)
    if written < len(line):
        _torn.add(path)
        raise OSError(f"{path} had no room for all of an event")


def open_events(path: str) -> int:
    """It may be a pipe. One that is full or has no reader raises OSError, and never holds the engine up."""
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)


class StatusFileSink(Sink):
    """For `kvcanary run` and the metrics to read."""

    def __init__(self) -> None:
        self._folder, self._name = status_files.folder(), secrets.token_hex(4)

    def changed(self, status: WorkerStatus) -> None:
        status_files.post(self._folder / f"{status.pid}-{self._name}.json", status)


class IncidentFilesSink(Sink):
    """Saves each incident's text, and the traffic that led to it. Put it before the sinks that name those files."""

    def __init__(self, folder: str | None) -> None:
        self._folder, self._left = folder, MOST_SAVED

    def opened(self, status: WorkerStatus, incident: "Incident") -> None:
        if not self._left:
            return
        self._left -= 1
        self._folder = self._folder or tempfile.mkdtemp(prefix="kvcanary-incidents-")
        (folder := Path(self._folder)).mkdir(parents=True, exist_ok=True)
        if incident.traffic:
            draft = folder / f"{incident.id}.draft"  # so that a full disk leaves no half of a case
            draft.write_text(incident.traffic.as_saved_case())
            incident.case = str(draft.replace(draft.with_suffix(".json")))
        (folder / f"{incident.id}.txt").write_text(f"{incident}\n", encoding="utf-8", errors="backslashreplace")


class MemorySink(Sink):
    """For a program that collects its own results. It takes them out of these lists."""

    def __init__(self) -> None:
        self.violations: list[Violation] = []
        self.failures: list[Exception] = []

    def failed(self, status: WorkerStatus, error: Exception) -> None:
        self.failures.append(error)

    def found(self, status: WorkerStatus, violation: "Violation", filing: "Filing | None") -> None:
        if status.mode != "log":  # which may run for months with a fault. Its report keeps a bounded number
            self.violations.append(violation)


def sinks_of_the_switch(settings: Settings, incidents: IncidentFilesSink | None = None) -> list[Sink]:
    """Workers that follow each other in one process share their `incidents`, and so one folder and one limit."""
    sinks = [incidents or IncidentFilesSink(settings.incidents), LogSink(), StatusFileSink()]
    if settings.events:
        sinks.append(EventsSink(settings.events))
    return sinks


def describe(stats: Mapping[str, int]) -> str:
    names = {
        "steps": "steps",
        "tokens_written": "new tokens",
        "entries_verified": "prefix entries",
        "digests_checked": "digests",
        "exit_audits": "exit audits",
        "requests_recomputed": "requests recomputed",
        "violations_found": "violations",
    }
    return ", ".join(f"{stats.get(name, 0):,} {text}" for name, text in names.items())
