"""Who owns descriptors, threads and mappings, and when they may go."""

import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Generic, NoReturn, Self, TypeVar

from ._errors import TransportError
from ._threads import Latch, spawn

_Parts = TypeVar("_Parts")
_Result = TypeVar("_Result")
_CALL_POLL_SECONDS = 0.001
_open: "set[Lifetime]" = set()


class Lifetime(Generic[_Parts]):
    """Holds the resources of `owner`, a `kind` ("pool" or "consumer") of the pool `pool_id`.

    A thread of its own, the keeper, acquires them, and releases them once no call is in progress. No signal handler
    runs on that thread, so neither job is ever left half done. Other threads only ask, and wait.
    """

    parts: _Parts

    def __init__(self, owner: object, kind: str, pool_id: str) -> None:
        self.closing = False
        self._kind, self._pool_id, self._pid = kind, pool_id, os.getpid()
        self._calls: dict[threading.Lock, int] = {}  # each is locked while it lasts, and names its thread
        self._stop: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._keeper: int | None = None
        self._ready, self._released = Latch(), Latch()
        self._error: BaseException | None = None
        # An interrupt as the constructor returns leaves an owner that nobody can close. It goes when it is collected.
        self._never_used: weakref.ref[object] | None = weakref.ref(owner, self._stop.put)

    def start(
        self,
        acquire: Callable[[ExitStack], _Parts],
        chore: Callable[[_Parts], object] = lambda parts: None,
        interval: float | None = None,
    ) -> None:
        """Have the keeper make `parts` with `acquire`, and then do `chore` every `interval` seconds."""
        try:
            spawn(partial(self._keep, acquire, chore, interval), self._released)
            self._ready.wait()
            if self.closing:
                self.close()  # raises what `acquire` did
        except BaseException:
            with suppress(Exception):
                self.close()
            raise

    def run(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Call `function`, during which nothing is released."""
        if os.getpid() != self._pid:
            raise TransportError(f"kv-canary: the {self._kind} belongs to process {self._pid}, not to this fork of it")
        self._never_used = None
        call = threading.Lock()
        try:
            with call:
                # The keeper sets `closing` and then reads `_calls`, so one of the two sees the other.
                self._calls[call] = threading.get_ident()
                if self.closing:
                    raise TransportError(f"kv-canary: the {self._kind} is closed")
                return function(*arguments)
        finally:
            self._calls.pop(call, None)

    def close(self) -> None:
        if os.getpid() != self._pid or sys.is_finalizing():  # the keeper does not run there
            return
        self._stop.put(None)
        self.closing = True
        if self._keeper is None or threading.get_ident() in self._busy_threads():
            return
        self._released.wait()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _callers(self) -> list[int]:
        return [thread for call, thread in self._calls.copy().items() if call.locked()]

    def _busy_threads(self) -> list[int | None]:
        """Those that the release waits for. A finaliser may call `close` on any of them, the keeper included."""
        return [*self._callers(), self._keeper] if self in _open else []

    def _keep(
        self, acquire: Callable[[ExitStack], _Parts], chore: Callable[[_Parts], object], interval: float | None
    ) -> None:
        _open.add(self)
        self._keeper = threading.get_ident()
        try:
            with ExitStack() as resources:
                if not self.closing:
                    self.parts = acquire(resources)
                    resources.callback(self._end_calls)
                    self._ready.set()
                    while not self._is_stopped_within(interval):
                        chore(self.parts)
        except BaseException as error:
            self._error, self.closing = error, True
        _open.discard(self)
        if not hasattr(self, "parts"):
            self._ready.set()

    def _is_stopped_within(self, seconds: float | None) -> bool:
        try:
            self._stop.get(timeout=seconds)
        except queue.Empty:
            return False
        return True

    def _end_calls(self) -> None:
        self.closing = True
        while self._callers():
            time.sleep(_CALL_POLL_SECONDS)


def has_interrupted_a_call(pool_id: str) -> bool:
    """Whether this thread is already inside a call of that pool or one of its consumers, as a signal handler may be."""
    return any(each._pool_id == pool_id and threading.get_ident() in each._callers() for each in _open.copy())


class Closable:
    """A context manager that closes itself, and that cannot be pickled or copied."""

    _lifetime: Lifetime

    def close(self) -> None:
        """Wait for the calls in progress, then release everything. Closing again does nothing.

        In a signal handler that interrupted one of those calls, it returns at once, and the release follows that call.
        """
        self._lifetime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"kv-canary: a {type(self).__name__} cannot be pickled or copied; send a Handle, and attach a PoolConsumer"
        )
