"""Finds the processes of a command that ran an engine, or may have, beyond the reach of the switch.

A process that the switch has reached maps one file of the status folder, and leaves a note there when an engine starts
in it. `integrations/startup/_kvcanary_startup.py` does both.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ..serving.status_files import WorkerStatus

# Every engine loads these two libraries, long before it serves.
_OF_AN_ENGINE = (b"libtorch", b"/tokenizers/")


class ProcessWatch:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._mark = (folder / "reached").resolve()
        self._mark.write_bytes(b".")
        self._mark.chmod(0o644)
        self._judged: set[psutil.Process] = set()
        self._unreached: list[str] = []

    def look(self) -> None:
        """Call it about twice a second. It sees only what Linux shows of this user's processes."""
        processes = set(psutil.Process().children(recursive=True))
        self._judged &= processes
        for process in processes - self._judged:
            with suppress(OSError, psutil.Error):
                mapped = Path(f"/proc/{process.pid}/maps").read_bytes()
                if all(library in mapped for library in _OF_AN_ENGINE):
                    self._judged.add(process)
                    if bytes(self._mark) not in mapped:
                        self._unreached.append(
                            f"{process.name()} (pid {process.pid}) loaded torch and transformers' tokenizers out of "
                            "reach: pass the KVCANARY variables on to it, and install kvcanary in its environment"
                        )

    def unreached(self, workers: Sequence[WorkerStatus]) -> list[str]:
        guarded = {(str(each.pid), each.engine.split()[0]) for each in workers if each.host is None}
        started = {
            (pid, engine) for pid, engine, _ in (path.name.split(".") for path in self._folder.glob("*.started"))
        }
        unguarded = [
            f"pid {pid} ran {engine} with no canary: install kvcanary in its environment, leave KVCANARY set, and "
            "leave kvcanary among the engine's plugins"
            for pid, engine in sorted(started - guarded)
        ]
        return unguarded + self._unreached
