"""A private folder through which an engine's processes, and `kvcanary run`, learn of each other.

Each worker keeps its status in a file of its own. Workers also append to a file for their scheduler.
"""

import atexit
import json
import os
import secrets
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

VARIABLE = "KVCANARY_BOARD"
# The causes of `WorkerStatus.not_recomputed` that leave a run with no verdict.
UNSETTLED_SUSPECTS = "that differed, and were still waiting to be confirmed"
ABANDONED_SUSPECTS = "that differed, and could not be run again"
NOISY_SUSPECTS = "that differed widely, as their reruns did from each other"
UNCLEARED_SUSPECTS = (UNSETTLED_SUSPECTS, ABANDONED_SUSPECTS, NOISY_SUSPECTS)
NO_VERDICT_ON_A_SUSPECT = "a request differed from its rerun, and that was never confirmed or cleared"
STILL_WAITING = "still waiting"

# What a worker counts of its traffic, and what each count is of.
SITUATIONS = {
    "request": "requests that have run and ended, in any way",
    "batch": "requests that began while another was running",
    "prefix_hit": "admissions with a hit in the prefix cache",
    "load": "admissions with KV from a store, a host tier or another engine",
    "chunked_prefill": "prompts that took several steps",
    "eviction": "times that cached KV was dropped to make room",
    "preemption": "requests that ran again after they had lost their KV",
    "cancel": "requests that were aborted after they had begun to run",
    "speculation": "steps that verified drafts",
    "salt": "requests with a cache salt",
    "adapter": "requests with an adapter",
    "media": "requests with images, sounds or embeddings",
    "planted_fault": "faults that were planted on request",
}
# How large an engine is.
SIZES = {
    "page_tokens": "The tokens in a page, by which the prefix cache hits",
    "pool_tokens": "The tokens that the KV pool holds",
    "max_requests": "The most requests in one step",
    "max_step_tokens": "The most new tokens in one step",
    "context_tokens": "The most tokens of one request",
    "vocabulary_tokens": "The size of the model's vocabulary",
}


@dataclass(kw_only=True)
class WorkerStatus:
    """All that is known of one worker. Each field is a JSON value."""

    engine: str
    worker: str
    mode: str
    pid: int
    began: float
    host: str | None = None  # given only if the status was relayed from another host
    rank: int = 0
    ranks: int = 1
    attached: bool = False
    closed: bool = False
    failure: str | None = None  # why it is not guarded
    covered: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)
    stats: dict[str, int] = field(default_factory=dict)
    not_recomputed: dict[str, int] = field(default_factory=dict)  # requests, by the cause
    reasons: dict[str, int] = field(default_factory=Counter)  # violations, by the name of the reason
    violations: list[str] = field(default_factory=list)  # the first few, as sentences
    setup: dict[str, Any] = field(default_factory=dict)  # the host, the GPU, the model, the flags and so on
    sizes: dict[str, int] = field(default_factory=dict)
    situations: dict[str, int] = field(default_factory=dict)
    running: int = 0  # requests
    incident_counts: dict[str, int] = field(default_factory=Counter)  # by the reason of the first violation
    incidents: list[dict[str, Any]] = field(default_factory=list)  # the id, time, reason, layers and case of the latest

    @property
    def has_uncleared_suspects(self) -> bool:
        return not self.not_recomputed.keys().isdisjoint(UNCLEARED_SUSPECTS)

    @property
    def pending_recomputations(self) -> int:
        return sum(self.not_recomputed.get(cause, 0) for cause in (STILL_WAITING, UNSETTLED_SUSPECTS))

    @property
    def has_checked(self) -> bool:
        return bool(self.stats.get("tokens_written") or self.stats.get("tokens_recomputed"))


def new_folder() -> Path:
    """A server may change its user, so anyone who knows this folder's name can write in it.

    Only its owner can list its parent, so the name is known only to the processes that inherit it.
    """
    parent = Path(tempfile.mkdtemp(prefix="kvcanary-"))
    (path := parent / secrets.token_hex(16)).mkdir()
    path.chmod(0o777)
    parent.chmod(0o711)
    return path


def remove_folder(path: Path) -> None:
    shutil.rmtree(path.parent, ignore_errors=True)


def folder() -> Path:
    """The one that this process inherited; else a new one, which its children inherit and which goes when it does."""
    if not os.path.isdir(os.environ.get(VARIABLE, "")):
        path, owner = new_folder(), os.getpid()
        atexit.register(lambda: remove_folder(path) if os.getpid() == owner else None)
        os.environ[VARIABLE] = str(path)
    return Path(os.environ[VARIABLE])


def post(path: Path, status: WorkerStatus) -> None:
    """If this fails, it leaves its draft or a link behind, which tells the reader. A link needs no file descriptor."""
    draft, link = path.with_suffix(".draft"), path.with_suffix(".link.draft")
    try:
        draft.write_text(json.dumps(vars(status)))
        draft.chmod(0o644)  # the reader may be another user
        draft.replace(path)
    except FileNotFoundError:  # the folder's owner, and so its reader, has gone before this worker
        return
    except OSError:
        with suppress(OSError):
            link.symlink_to(path.name)
        raise
    link.unlink(missing_ok=True)


def statuses(path: Path) -> list[WorkerStatus]:
    found = [WorkerStatus(**json.loads(file.read_text())) for file in path.glob("*.json")]
    return sorted(found, key=lambda status: status.began)


def is_stale(path: Path) -> bool:
    return any(path.glob("*.draft"))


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
        self._file.write(json.dumps([list(request_ids), list(pages), stop], default=str).encode() + b"\n")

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
