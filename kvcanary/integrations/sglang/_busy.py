"""Lets the launcher wait for its schedulers to deliver what they have found, before it kills them."""

import time
from contextlib import suppress
from pathlib import Path

import psutil

from kvcanary.serving import status_files


def busy_flag(pid: int) -> Path:
    """A file that is there while this scheduler may have findings to deliver."""
    return status_files.folder() / f"{pid}.busy"


def wait_for_schedulers(seconds: float) -> None:
    """Until those that this process started have nothing more to deliver."""
    deadline = time.monotonic() + seconds
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            while busy_flag(child.pid).exists() and child.status() != "zombie" and time.monotonic() < deadline:
                time.sleep(0.005)
