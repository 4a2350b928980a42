"""Locking and waiting that an interrupt cannot break.

A signal handler runs on the main thread, between two bytecodes of whatever that was doing. It may raise, as Ctrl-C
does, and it may call the transport. `threading`'s conditions, events and threads are written in Python and survive
neither, so these are built on the interpreter's own locks.
"""

import _thread
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ._errors import TransportError

_Result = TypeVar("_Result")
_RECHECK_SECONDS = 0.01


class Mutex:
    """Runs one function at a time. After one that raised, and may have stopped anywhere, `repair` runs first."""

    def __init__(self, repair: Callable[[], None] = lambda: None) -> None:
        self._lock: Any = threading.RLock()  # never taken twice, but it knows which thread has it
        self._repair = repair
        self._torn = False

    def run(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        lock = self._lock
        if lock._is_owned():
            raise TransportError("kv-canary: this call interrupted another, which must return first")
        try:
            with lock:
                if self._torn:
                    self._repair()
                self._torn = True
                result = function(*arguments)
                self._torn = False
            return result
        except BaseException:
            if lock._is_owned():  # `with` does not protect the bytecodes of its own exit
                lock.release()
            raise


class Latch:
    """Set once, by one thread. A waiter holds nothing that another needs, so it may leave at any moment."""

    def __init__(self) -> None:
        self._is_set = False
        self._bell = threading.Lock()
        self._bell.acquire()

    def set(self) -> None:
        self._is_set = True
        self._bell.release()

    def wait(self) -> None:
        while not self._is_set:
            self._bell.acquire(timeout=_RECHECK_SECONDS)  # only the first waiter hears it


def spawn(function: Callable[[], None], finished: Latch) -> None:
    """Start a daemon thread, in one step. It sets `finished` once `function` has ended."""

    def run() -> None:
        try:
            function()
        finally:
            finished.set()

    _thread.start_new_thread(run, ())
