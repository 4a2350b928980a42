"""Joins the ranks of an engine that spans hosts, through the store in which they met when they started.

Each rank with the switch on leaves its name there. So they can tell, with no collective that another might never
join, whether all of them have it. A rank that cannot see rank 0's status folder sends its news through the store too.
"""

import json
import secrets
import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as distributed

from kvcanary.serving import relay, status_files
from kvcanary.serving.requests import RequestId
from kvcanary.serving.settings import Settings
from kvcanary.serving.status_files import WorkerStatus

_LISTENING_SECONDS = 0.05
_FOLDER_MARK, _ALL_ARE_HERE, _MESSAGES = "folder mark", "all are here", "messages"


def _store() -> distributed.Store:
    world: Any = distributed.group.WORLD
    return distributed.PrefixStore("kvcanary", world.get_group_store())


def _name(rank: int, settings: Settings) -> str:
    """Ranks that differ in these would not fail the same requests, or run the same reruns."""
    return f"rank {rank}, {settings.mode}, {settings.recompute}"


def sign_in(settings: Settings) -> None:
    """Call once the ranks have met, and long before any of them asks who is here."""
    if distributed.get_rank() == 0:
        mark = f"{secrets.token_hex(8)}.mark"
        (status_files.folder() / mark).touch()
        _store().set(_FOLDER_MARK, mark)
    _store().set(_name(distributed.get_rank(), settings), "here")


def all_have_the_switch(settings: Settings) -> bool:
    """The first rank to ask decides for all, so they agree even if one has signed in late."""
    store = _store()
    are_here = store.check([_name(rank, settings) for rank in range(distributed.get_world_size())])
    return store.compare_set(_ALL_ARE_HERE, "", "yes" if are_here else "no") == b"yes"


def relay_to_rank_zero() -> relay.Relay | None:
    """None if this rank shares rank 0's folder, or if rank 0 has no switch and so would not listen."""
    store = _store()
    if not store.check([_FOLDER_MARK]) or (status_files.folder() / store.get(_FOLDER_MARK).decode()).exists():
        return None
    return _StoreRelay(store)


class _StoreRelay(relay.Relay):
    """It sends at once, since news is rare and the rank may be about to stop."""

    def __init__(self, store: distributed.Store) -> None:
        super().__init__()
        self._store, self._lock = store, threading.Lock()

    def write(self, event: Mapping[str, Any]) -> None:
        super().write(event)
        self._send_news()

    def changed(self, status: WorkerStatus) -> None:
        super().changed(status)
        self._send_news()

    def send(self, request_ids: Iterable[RequestId] = (), pages: Iterable[int] = (), stop: str | None = None) -> None:
        super().send(request_ids, pages, stop)
        self._send_news()

    def _send_news(self) -> None:
        with self._lock:
            if message := self.take():
                try:
                    self._store.set(f"{_MESSAGES}/{self._store.add(_MESSAGES, 1)}", json.dumps(message))
                except distributed.DistError as error:  # as for a file that cannot be written: the log has it all
                    raise OSError(f"rank 0 cannot be reached: {error}") from error


class HostListener:
    """In rank 0: writes the other hosts' news to this host's files."""

    def __init__(self, settings: Settings, queue: str) -> None:
        self._settings, self._queue, self._store = settings, queue, _store()
        self._next, self._lock = 1, threading.Lock()
        threading.Thread(target=self._listen, name="kvcanary-hosts", daemon=True).start()

    def collect(self) -> None:
        with self._lock:
            while self._store.check([key := f"{_MESSAGES}/{self._next}"]):
                relay.receive(json.loads(self._store.get(key)), self._settings, self._queue)
                self._store.delete_key(key)
                self._next += 1

    def _listen(self) -> None:
        while distributed.is_initialized():
            self.collect()
            time.sleep(_LISTENING_SECONDS)
