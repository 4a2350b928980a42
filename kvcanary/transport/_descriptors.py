"""Descriptors that stay in the process that opened them."""

import io
import os
import socket
import weakref
from contextlib import ExitStack
from typing import TypeVar

_Resource = TypeVar("_Resource", socket.socket, io.FileIO)
_closed_on_fork: "weakref.WeakSet[socket.socket | io.FileIO]" = weakref.WeakSet()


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
