"""Tells the world of one worker: the log, the events file and the board. It touches no device, so any thread may."""

import logging
import os
import secrets
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from . import status_files
from .settings import Settings
from .versions import Release

if TYPE_CHECKING:
    from ..violations import Violation

EVENT_VERSION = 1
_SHOWN = 5  # violations in a worker's status
_EVENTS_A_PERIOD = 100  # violations that get a line in the events file between two lines of statistics

# Engines configure only their own loggers, and what is covered must not go unsaid.
logger = logging.getLogger("kvcanary.serving")
logger.setLevel(logging.INFO)
logger.addHandler(logging.StreamHandler(sys.stderr))
logger.propagate = False


class Reporter:
    def __init__(self, settings: Settings, engine: str, worker: str) -> None:
        self._settings, self._lock = settings, threading.RLock()
        self._path = status_files.folder() / f"{os.getpid()}-{secrets.token_hex(4)}.json"
        self._who = {"engine": engine, "worker": f"{worker} (pid {os.getpid()})", "mode": settings.mode}
        self._status: dict[str, Any] = self._who | {"began": time.time(), "pid": os.getpid()}
        self._status |= {"attached": False, "closed": False}
        self._status |= {"failure": None, "stats": {}, "reasons": Counter(), "violations": [], "not_covered": []}
        self._told: dict[str, int] = {}  # the last statistics
        self._told_at, self._events_left, self._unposted = time.monotonic(), _EVENTS_A_PERIOD, False
        self._complained, self._shown = False, set[object]()
        self._post()
        threading.Thread(target=_tick, args=(weakref.ref(self),), name="kvcanary-reporter", daemon=True).start()

    def attached(self, covered: Sequence[str], not_covered: Sequence[str]) -> None:
        with self._lock:
            self._status |= {"attached": True, "not_covered": list(not_covered)}
            lines = [f"attached to {self._who['engine']}, {self._who['worker']}, in {self._who['mode']} mode"]
            lines += [f"  checks: {text}" for text in covered] + [f"  does not check: {text}" for text in not_covered]
            logger.info("kv-canary: %s", "\n".join(lines))
            self._event("attached", covered=list(covered), not_covered=list(not_covered))
            self._post()

    def failed(self, cause: str) -> None:
        with self._lock:
            if self._status["failure"] is None:
                self._status["failure"] = cause = cause.removeprefix("kv-canary: ")
                logger.error("kv-canary: %s is NOT GUARDED: %s", self._who["worker"], cause)
                self._event("stats", **self._status["stats"], failure=cause)
                self._post()

    def found(self, violation: "Violation") -> None:
        with self._lock:
            self._status["reasons"][violation.reason.name] += 1
            self._unposted = True
            if self._events_left:
                self._events_left -= 1
                self._event("violation", **violation.to_dict())
            place = (violation.reason, violation.request_id, violation.slot)
            if len(self._shown) < _SHOWN and place not in self._shown:  # a fault that lasts is found on every step
                self._shown.add(place)
                self._status["violations"].append(str(violation))
                self._post()  # the engine may be about to die

    def counted(self, stats: Mapping[str, int], at_once: bool = False) -> None:
        with self._lock:
            is_first = not self._status["stats"].get("tokens_written") and bool(stats["tokens_written"])
            self._unposted |= stats != self._status["stats"]
            self._status["stats"] = dict(stats)
            if is_first or at_once:
                self.tick(tell=is_first)

    def closed(self) -> None:
        with self._lock:
            self._status["closed"] = self._unposted = True
            self.tick(tell=True)

    def tick(self, tell: bool = False) -> None:
        with self._lock:
            stats, now = self._status["stats"], time.monotonic()
            if stats != self._told and (tell or now >= self._told_at + self._settings.stats_seconds):
                self._told, self._told_at, self._events_left = stats, now, _EVENTS_A_PERIOD
                logger.info("kv-canary: %s: %s", self._who["worker"], describe(stats))
                self._event("stats", **stats)
            if self._unposted:
                self._post()

    def _post(self) -> None:
        self._unposted = not self._write(status_files.post, self._path, self._status)

    def _event(self, kind: str, **fields: Any) -> None:
        if self._settings.events:
            event = {"version": EVENT_VERSION, "event": kind, "time": time.time(), **self._who, **fields}
            self._write(status_files.append, self._settings.events, event)

    def _write(self, write: Any, path: Any, value: dict[str, Any]) -> bool:
        """A full disk must not stop the engine. The log has the findings too."""
        try:
            write(path, value)
        except OSError as error:
            if not self._complained:
                self._complained = True
                logger.error("kv-canary: cannot write %s: %s", path, error)
            return False
        return True


@contextmanager
def announcing_failure(settings: Settings, release: Release, who: str) -> Iterator[None]:
    """For hooking an engine, where there is no `Guard` yet. Only in "log" mode does it go on after a failure."""
    try:
        with release.expecting_internals():
            yield
    except Exception as error:
        Reporter(settings, release.name(), who).failed(str(error))
        if settings.mode != "log":
            raise


def _tick(reference: "weakref.ref[Reporter]") -> None:
    while (reporter := reference()) is not None and not reporter._status["closed"]:
        reporter.tick()
        pause = min(1.0, reporter._settings.stats_seconds)
        del reporter
        time.sleep(pause)


def describe(stats: Mapping[str, int]) -> str:
    names = {
        "steps": "steps",
        "tokens_written": "new tokens",
        "entries_verified": "prefix entries",
        "digests_checked": "digests",
        "exit_audits": "exit audits",
        "violations_found": "violations",
    }
    return ", ".join(f"{stats.get(name, 0):,} {text}" for name, text in names.items())
