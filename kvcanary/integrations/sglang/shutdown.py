"""Lets the launcher wait until its schedulers have finished their checks, before it kills them."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil

from kvcanary.serving import status_files

# An engine that is shut down in the midst of its requests never falls idle, so the wait for that is short.
_IDLE_SECONDS = 2
# Between one rerun and the next. The first may have to wait for a kernel to be compiled.
_RERUN_SECONDS = 120


class WorkFlag:
    """A file that is there while this scheduler has work of one kind left.

    "busy" is for findings that it may not have delivered, and "rerunning" for requests that it has yet to recompute.
    """

    def __init__(self, kind: Literal["busy", "rerunning"]) -> None:
        self._path = _path(os.getpid(), kind)
        self.is_set = False

    def set(self) -> None:
        """Setting it again tells the launcher that the work is going on."""
        self.is_set = True
        with suppress(OSError):  # a cleaner of temporary files may have taken the folder
            self._path.touch()

    def clear(self) -> None:
        if self.is_set:
            self.is_set = False
            self._path.unlink(missing_ok=True)


def _path(pid: int, kind: str) -> Path:
    return status_files.folder() / f"{pid}.{kind}"


def wait_for_children(idle_seconds: float = _IDLE_SECONDS) -> None:
    """For the schedulers that this process started."""
    _wait_for([child.pid for child in psutil.Process().children(recursive=True)], idle_seconds)


def wait_for_all() -> None:
    """For every scheduler that reports to this process's folder. Those that Ray starts are not its children."""
    flags = [*status_files.folder().glob("*.busy"), *status_files.folder().glob("*.rerunning")]
    _wait_for([int(path.stem) for path in flags if _is_running(int(path.stem))], _IDLE_SECONDS)


def _wait_for(pids: list[int], idle_seconds: float) -> None:
    deadline = time.monotonic() + idle_seconds
    while True:
        rerunning = [pid for pid in pids if _is_rerunning(pid)]
        working = rerunning + [pid for pid in pids if _path(pid, "busy").exists()]
        if rerunning:
            deadline = time.monotonic() + idle_seconds
        # If one rank has died at its work, the others would wait for it for ever.
        if not working or not all(map(_is_running, working)) or time.monotonic() > deadline:
            return
        time.sleep(0.005)


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _is_rerunning(pid: int) -> bool:
    try:
        return time.time() - _path(pid, "rerunning").stat().st_mtime < _RERUN_SECONDS
    except FileNotFoundError:
        return False
