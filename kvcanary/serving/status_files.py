"""A private folder through which an engine's processes, and `kvcanary run`, learn of each other.

Each worker keeps its status in a file of its own. Workers also append to a file for their scheduler.
"""

import atexit
import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

VARIABLE = "KVCANARY_BOARD"


def folder() -> Path:
    """The one that this process inherited; else a new one, which its children inherit and which goes when it does."""
    if not os.path.isdir(os.environ.get(VARIABLE, "")):
        path, owner = tempfile.mkdtemp(prefix="kvcanary-"), os.getpid()
        atexit.register(lambda: shutil.rmtree(path, ignore_errors=True) if os.getpid() == owner else None)
        os.environ[VARIABLE] = path
    return Path(os.environ[VARIABLE])


def post(path: Path, status: dict[str, Any]) -> None:
    """On a full disk this leaves its draft behind, which takes no space and tells the reader."""
    draft = path.with_suffix(".draft")
    with suppress(FileNotFoundError):  # the board's owner, and so its reader, has gone before this worker
        draft.write_text(json.dumps(status))
        draft.replace(path)


def statuses(board: Path) -> list[dict[str, Any]]:
    return sorted((json.loads(path.read_text()) for path in board.glob("*.json")), key=lambda each: each["began"])


def is_stale(board: Path) -> bool:
    return any(board.glob("*.draft"))


def append(path: str | Path, value: Any) -> None:
    """One line in one write, so that the lines of many processes do not mix."""
    with open(path, "ab", buffering=0) as file:
        file.write(json.dumps(value).encode() + b"\n")


class Victims:
    """The requests to fail and the pages to drop, on their way from one engine's workers to its scheduler.

    So is an order to stop: an engine may only log what a worker raises.
    """

    def __init__(self, engine: str) -> None:
        # Kept open: it is read on every step, and a cleaner of temporary files may take its name away.
        self._file = open(folder() / f"{engine}.victims", "a+b", buffering=0)  # noqa: SIM115
        self._read = self._file.seek(0, os.SEEK_END)

    def __del__(self) -> None:
        with suppress(AttributeError):
            self._file.close()

    def send(self, request_ids: Iterable[str | int] = (), pages: Iterable[int] = (), stop: str | None = None) -> None:
        self._file.write(json.dumps([list(request_ids), list(pages), stop]).encode() + b"\n")

    def take(self) -> tuple[set[Any], set[int]]:
        """Raises `CanaryViolation` if a worker has said to stop."""
        if not (size := os.fstat(self._file.fileno()).st_size - self._read):
            return set(), set()
        data = os.pread(self._file.fileno(), size, self._read)
        self._read += (whole := data.rfind(b"\n") + 1)
        sent = [json.loads(line) for line in data[:whole].splitlines()]
        if stops := [stop for _, _, stop in sent if stop]:
            from ..violations import CanaryViolation  # it brings torch, which `kvcanary run` does without

            raise CanaryViolation(stops[0])
        return {name for names, _, _ in sent for name in names}, {page for _, pages, _ in sent for page in pages}
