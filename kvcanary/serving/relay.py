"""Carries a worker's news to the host that launched the engine, over a channel of the engine's own.

A worker that cannot see the launcher's status folder gets a `Relay` in place of its files. Its adapter sends what
`take` returns along with something that the engine already passes between ranks, and calls `receive` at the other end.
That writes the same files as a local worker does, so the summary, the metrics and "abort" need nothing more.
"""

import copy
import json
import secrets
import socket
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from . import status_files
from .requests import RequestId
from .settings import Settings
from .sinks import EventsSink, append_event
from .status_files import Victims, WorkerStatus

Message = dict[str, Any]  # of built-in types alone

# If the channel has stalled, only this many of the latest events and victims wait for it. The status counts them all.
_MOST_WAITING = 4096


class Relay(EventsSink):
    """It stands in for the events file, the status file and `Victims`."""

    def __init__(self) -> None:
        super().__init__(path="")
        self._name = secrets.token_hex(4)
        self._statuses: deque[dict[str, Any]] = deque(maxlen=1)
        self._events: deque[Mapping[str, Any]] = deque(maxlen=_MOST_WAITING)
        self._orders: deque[dict[str, Any]] = deque(maxlen=_MOST_WAITING)

    def write(self, event: Mapping[str, Any]) -> None:
        self._events.append(copy.deepcopy(event))

    def changed(self, status: WorkerStatus) -> None:
        self._statuses.append(json.loads(json.dumps(vars(status))) | {"host": socket.gethostname()})

    def send(self, request_ids: Iterable[RequestId] = (), pages: Iterable[int] = (), stop: str | None = None) -> None:
        self._orders.append({"request_ids": list(request_ids), "pages": list(pages), "stop": stop})

    def take(self) -> Message | None:
        """All that is new, or None. With no news it costs next to nothing, so it may be called on every step."""
        if not (self._statuses or self._events or self._orders):
            return None
        queues: dict[str, deque[Any]] = {"statuses": self._statuses, "events": self._events, "orders": self._orders}
        # The reporter's thread may append meanwhile, so the queues are emptied one item at a time.
        news = {key: [queue.popleft() for _ in range(len(queue))] for key, queue in queues.items()}
        return {"name": self._name, **news}


def receive(message: Message, settings: Settings, scheduler: str) -> None:
    """`scheduler` is the key that the sender's `Guard` was given."""
    if message["orders"]:
        victims = Victims(scheduler)
        for order in message["orders"]:
            victims.send(**order)
    # As for a local worker: a status that cannot be written tells the summary so, and an event is dropped.
    for fields in message["statuses"]:
        with suppress(OSError):
            status_files.post(status_files.folder() / f"relayed-{message['name']}.json", WorkerStatus(**fields))
    if settings.events:
        for event in message["events"]:
            with suppress(OSError):
                append_event(settings.events, event)
