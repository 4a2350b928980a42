"""Where receipts are kept: in the worker's memory, and on a Redis or Valkey server that a fleet shares."""

import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from ..sinks import logger
from .formats import VERSION

Entries = Sequence[tuple[bytes, bytes]]  # keys and values. A key may have several values
Found = dict[bytes, Sequence[bytes]]

_MOST_VALUES = 8  # of one key. The same tokens may be computed many times, with other rounding each time
_KEY_BYTES, _VALUE_BYTES = 200, 48  # what Python takes for each, beyond the value's length

_MOST_SHARED_VALUES = 64  # every rank of every host files under the same key
_EXPIRY_SECONDS = 24 * 3600
ANSWER_SECONDS = 2.0
_REST_SECONDS = 5.0  # after a failure, nothing is sent for so long
_MOST_WAITING = 256  # calls, in each direction


class LocalLedger:
    """Forgets what was used longest ago, to stay within `most_bytes`."""

    def __init__(self, most_bytes: int) -> None:
        self._values: OrderedDict[bytes, tuple[bytes, ...]] = OrderedDict()
        self._most_bytes, self._bytes = most_bytes, 0
        self.has_forgotten = False

    def add(self, entries: Entries) -> None:
        for key, value in entries:
            old = self._values.pop(key, ())
            new = self._values[key] = (value, *(each for each in old if each != value))[:_MOST_VALUES]
            self._bytes += _cost(new) - _cost(old)
        while self._bytes > self._most_bytes:
            self._bytes -= _cost(self._values.popitem(last=False)[1])
            self.has_forgotten = True

    def get(self, key: bytes) -> tuple[bytes, ...]:
        if values := self._values.get(key, ()):
            self._values.move_to_end(key)
        return values


def _cost(values: tuple[bytes, ...]) -> int:
    return _KEY_BYTES + len(values) * _VALUE_BYTES + sum(map(len, values)) if values else 0


class SharedLedger:
    """Threads of its own talk to the server, so no call waits for it, and none fails with it."""

    def __init__(self, url: str) -> None:
        try:
            import redis
        except ImportError:
            raise RuntimeError("kv-canary: the option receipts needs `pip install kvcanary[redis]`") from None
        self._client = redis.Redis.from_url(url, socket_timeout=ANSWER_SECONDS, socket_connect_timeout=ANSWER_SECONDS)
        self._failed_at: float | None = None
        # A lookup never waits behind receipts that are on their way out.
        self._additions, self._lookups = self._start_thread(), self._start_thread()
        self._last_addition: Future[Any] | None = None

    def add(self, entries: Entries) -> None:
        def send() -> None:
            commands, now = self._client.pipeline(transaction=False), time.time()
            for key, value in entries:
                name = _name(key)
                commands.zadd(name, {value: now}).zremrangebyrank(name, 0, -_MOST_SHARED_VALUES - 1)
                commands.expire(name, _EXPIRY_SECONDS)
            commands.execute()

        self._last_addition = _submit(self._additions, send)

    def look_up(self, keys: Sequence[bytes]) -> "Future[Found | None]":
        """The result is None if the server did not answer."""

        def ask() -> Found:
            commands = self._client.pipeline(transaction=False)
            for key in keys:
                commands.zrange(_name(key), 0, _MOST_SHARED_VALUES - 1)
            return dict(zip(keys, commands.execute(), strict=True))

        return _submit(self._lookups, ask)

    def close(self) -> None:
        """The last receipts get a moment to leave."""
        if self._last_addition:
            wait([self._last_addition], ANSWER_SECONDS)
        self._additions.put(None)
        self._lookups.put(None)

    def _start_thread(self) -> "queue.SimpleQueue[Any]":
        calls: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def serve() -> None:
            for call, result in iter(calls.get, None):
                result.set_result(self._attempt(call))

        threading.Thread(target=serve, name="kvcanary-receipts", daemon=True).start()
        return calls

    def _attempt(self, call: Callable[[], Any]) -> Any:
        if self._failed_at is not None and time.monotonic() < self._failed_at + _REST_SECONDS:
            return None
        try:
            result = call()
        except Exception as error:
            if self._failed_at is None:  # only the type, since the text may quote a command or a password
                logger.warning("kv-canary: the server of receipts does not answer (%s)", type(error).__name__)
            self._failed_at = time.monotonic()
            return None
        self._failed_at = None
        return result


def _submit(calls: "queue.SimpleQueue[Any]", call: Callable[[], Any]) -> "Future[Any]":
    result: Future[Any] = Future()
    if calls.qsize() < _MOST_WAITING:
        calls.put((call, result))
    else:
        result.set_result(None)
    return result


def _name(key: bytes) -> str:
    return f"kvcanary:{VERSION}:{key.hex()}"
