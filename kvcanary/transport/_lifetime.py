"""Who owns descriptors, threads and mappings, and when they may go."""

import io
import os
import socket
import threading
import weakref
from contextlib import ExitStack
from typing import Self, TypeVar

from ._errors import TransportError

_Resource = TypeVar("_Resource", socket.socket, io.FileIO)
_closed_on_fork: "weakref.WeakSet[socket.socket | io.FileIO]" = weakref.WeakSet()
# Only `close` releases things in a safe order, so what is open is kept from the garbage collector.
_open: "set[Lifetime]" = set()


def _after_fork() -> None:
    for inherited in list(_closed_on_fork):
        inherited.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def unshared(resource: _Resource) -> _Resource:
    """Keep a descriptor from child processes, where it would pin the pool's memory and hide its owner's death."""
    os.set_inheritable(resource.fileno(), False)
    _closed_on_fork.add(resource)
    return resource


def own_descriptor(descriptor: int, resources: ExitStack) -> io.FileIO:
    return resources.enter_context(unshared(io.FileIO(descriptor)))


class Lifetime:
    """Holds an object's resources. Every use is a `with` block, and `close` waits for those in progress."""

    def __init__(self, owner: str, resources: ExitStack) -> None:
        self._owner = owner
        self._resources = resources
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._idle = threading.Condition(self._lock)
        self._users = 0
        self._closing = False
        _open.add(self)

    def __enter__(self) -> None:
        if os.getpid() != self._pid:
            raise TransportError(f"kv-canary: the {self._owner} belongs to process {self._pid}, not to this fork of it")
        with self._lock:
            if self._closing:
                raise TransportError(f"kv-canary: the {self._owner} is closed")
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if self._closing:
                self._idle.notify_all()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._closing = True
            self._idle.wait_for(lambda: not self._users)
            _open.discard(self)
            self._resources.close()


class Closable:
    _lifetime: Lifetime

    def close(self) -> None:
        """Wait for the calls in progress, then release everything. Closing again does nothing."""
        self._lifetime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
