"""Runs a server's command under the switch, with every check on, and stops all that it has started."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from kvcanary.strategies.campaigns import API_KEY, without_the_key

from ..serving import settings, status_files
from ..serving.metrics import Collector
from ._run import switch_variables
from ._summary import Summary

# Poison stays off. It hides what a page held before from the engine too, and recomputing finds a missed write anyway.
_EVERY_CHECK = ("recompute=1", f"kv_audit_bytes={1 << 30}", "stats_seconds=0.5")
_TRACKING = "track_allocations"  # SGLang refuses it with some features, which only the engine can know of
_GRACE_SECONDS, _LOOK_SECONDS = 10, 0.5
_LOG_LINES, _LOG_BYTES = 20, 8 << 10


class ServerProcess:
    """It is a `ServerCommand`. `log` gets the output of all its starts."""

    def __init__(self, command: list[str], pairs: list[str], log: Path) -> None:
        self._command, self._pairs = command, [os.environ.get(settings.OPTIONS, ""), *pairs]
        self.options = settings.parse_options(",".join(self._pairs).split(","))  # the user's own
        self.log = log
        self.refused_tracking: str | None = None  # the engine's reason
        self._child: subprocess.Popen[bytes] | None = None
        self._descendants: set[psutil.Process] = set()
        self._looks_at = 0.0

    def start(self) -> None:
        self._folder = status_files.new_folder()
        self._events, self._events_read = self._folder / "events.jsonl", 0
        self._trigger = self._folder / "plant"
        pairs = [*_EVERY_CHECK, f"{_TRACKING}={self.refused_tracking is None}", f"incidents={self._folder}/incidents"]
        variables = switch_variables("log", [*pairs, *self._pairs, f"plant_on_file={self._trigger}"], self._events)
        environment = {name: value for name, value in os.environ.items() if name != API_KEY}
        try:
            with self.log.open("ab") as log:
                self._child = subprocess.Popen(
                    self._command,
                    env=environment | variables | {status_files.VARIABLE: str(self._folder)},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # so that Ctrl-C reaches only kvcanary, which then stops it in good order
                )
        except OSError as error:
            status_files.remove_folder(self._folder)
            raise ValueError(f"kv-canary: cannot run {self._command[0]!r}: {error.strerror}") from None

    def stop(self) -> None:
        """A second Ctrl-C cuts the grace short."""
        if self._child is None:
            return
        try:
            self._signal_all(self._child, signal.SIGTERM)
            self._wait_for_all(_GRACE_SECONDS)
        finally:
            self._signal_all(self._child, signal.SIGKILL)
            self._child.wait()
            self._wait_for_all(_GRACE_SECONDS)  # a GPU's memory is free only once they have gone
            self._child = None
            status_files.remove_folder(self._folder)

    def _living(self) -> list[psutil.Process]:
        """All that were ever seen below the command, since one may leave its process group or outlive its parent."""
        if self._child and self._child.poll() is None:
            self._descendants.add(psutil.Process(self._child.pid))
        self._descendants = set(filter(_is_alive, self._descendants))
        pids = {process.pid for process in self._descendants}
        for process in list(self._descendants):
            with suppress(psutil.Error):
                if process.ppid() not in pids:
                    self._descendants.update(filter(_is_alive, process.children(recursive=True)))
        return list(self._descendants)

    def _signal_all(self, child: subprocess.Popen[bytes], number: int) -> None:
        strays = []
        for process in self._living():
            with suppress(ProcessLookupError):
                strays += [process] if os.getpgid(process.pid) != child.pid else []
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, number)
        for process in strays:
            with suppress(psutil.Error):
                process.send_signal(number)

    def _wait_for_all(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._living() and time.monotonic() < deadline:
            time.sleep(0.05)

    def how_it_ended(self) -> str | None:
        assert self._child is not None
        if (status := self._child.poll()) is not None:
            how = f"its status was {status}" if status >= 0 else f"it was ended by signal {-status}"
            return f"{how}. {self._end_of_log()}"
        if time.monotonic() >= self._looks_at:
            self._looks_at = time.monotonic() + _LOOK_SECONDS
            self._living()
        for worker in status_files.statuses(self._folder):
            if worker.attached and worker.host is None and not _is_running(worker.pid):
                return f"{worker.worker} has gone. {self._end_of_log()}"
        return None

    def _end_of_log(self) -> str:
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - _LOG_BYTES))
            lines = without_the_key(log.read().decode(errors="replace")).splitlines()[-_LOG_LINES:]
        return "\n  ".join(["Its log ends:", *lines]) if lines else "It logged nothing."

    def copy_log(self, path: Path) -> None:
        with self.log.open(errors="replace") as log, path.open("w", errors="replace") as copy:
            copy.writelines(map(without_the_key, log))

    def why_unguarded(self) -> str | None:
        return next((worker.failure for worker in status_files.statuses(self._folder) if worker.failure), None)

    def gap(self) -> str | None:
        """A worker that cannot save its status is left to the control fault, which then goes unreported."""
        return Summary(
            workers=status_files.statuses(self._folder), unreached=(), is_stale=False, command_status=0
        ).gap()

    def drop_refused_check(self) -> bool:
        why = self.why_unguarded() or ""
        if _TRACKING not in why or _TRACKING in self.options or self.refused_tracking:
            return False
        self.refused_tracking = why
        return True

    def metrics(self) -> Iterable[Any]:
        return Collector(self._folder).collect()

    def new_incidents(self) -> list[str]:
        with suppress(FileNotFoundError), self._events.open("rb") as events:
            events.seek(self._events_read)
            data = events.read()
            self._events_read += (whole := data.rfind(b"\n") + 1)
            new = [json.loads(line) for line in data[:whole].splitlines()]
            texts = [event["incident"]["message"] for event in new if "incident" in event]
            return [text.partition("\n  replay:")[0] for text in texts]  # that file goes with the server
        return []

    def ask_for_a_fault(self) -> None:
        self._trigger.touch()


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_running(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return _is_alive(psutil.Process(pid))
    return False
