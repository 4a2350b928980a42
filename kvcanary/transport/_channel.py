"""The local socket over which a consumer is given the pool, and by which each side learns of the other's death.

A consumer sends one message and gets one back; after that the connection only has to stay open. The address is in
Linux's abstract namespace, so there is no file to leave behind.
"""

import hmac
import io
import os
import select
import socket
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from enum import IntEnum
from typing import NamedTuple, get_args

from ._descriptors import own_descriptor, unshared
from ._errors import ProducerGoneError, TransportError
from ._handle import TOKEN_BYTES, Handle
from ._region import Export, Sharing
from ._threads import Latch, spawn

_VERSION = 1
_HELLO = struct.Struct(f"<HH{TOKEN_BYTES}s")  # version, rank, secret
_WELCOME = struct.Struct("<BBHQ64s")  # answer, sharing, consumer count, size, FABRIC handle
_CREDENTIALS = struct.Struct("iII")  # struct ucred: pid, uid, gid
_SHARINGS: tuple[Sharing, ...] = get_args(Sharing)
_RETRY_SECONDS = 0.002
_PATIENCE_SECONDS = 0.05  # how long a consumer waits for its answer before it looks whether it still wants one
_MAX_SILENT = 16  # connections that have not said hello yet
_SILENCE_MILLISECONDS = 1000


class _Answer(IntEnum):
    WELCOME = 0
    BAD_HELLO = 1
    WRONG_SECRET = 2
    NO_SUCH_RANK = 3
    RANK_TAKEN = 4


_REFUSALS = {
    _Answer.BAD_HELLO: "it speaks another version of the protocol",
    _Answer.WRONG_SECRET: "the handle's secret is wrong",
    _Answer.NO_SUCH_RANK: "the rank is not below its consumer_count",
    _Answer.RANK_TAKEN: "another consumer is attached with that rank",
}


class Grant(NamedTuple):
    """What an accepted consumer is given."""

    export: Export
    table: io.FileIO
    consumer_count: int


def _address(pool_id: str) -> str:
    return f"\0kvcanary-{pool_id}"


def _new_socket(resources: ExitStack) -> socket.socket:
    return resources.enter_context(unshared(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)))


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] == os.geteuid()


def has_hung_up(connection: socket.socket) -> bool:
    """Nothing is sent after the greeting, so any event is the end of the connection."""
    events = select.poll()
    try:
        events.register(connection, select.POLLIN)
    except ValueError:  # it is closed
        return True
    return bool(events.poll(0)) or connection.fileno() < 0  # if it was closed meanwhile, another may have been polled


class Server:
    """Gives `grant` to the consumers of pool `pool_id` that know `secret`, on a thread that waits for none of them.

    Only that thread changes anything, so there is no lock. It holds a descriptor for each attached rank, and a few for
    peers that have yet to speak. It hangs up on the oldest of those to make room: a real consumer calls again.
    """

    def __init__(self, pool_id: str, secret: str, grant: Grant, resources: ExitStack) -> None:
        self._secret = bytes.fromhex(secret)
        self._grant = grant
        self._admitted: dict[int, socket.socket] = {}  # each rank's last connection
        self._attached: dict[int, socket.socket] = {}  # by descriptor
        self._silent: dict[int, socket.socket] = {}  # by descriptor, the oldest first
        self._listener = _new_socket(resources)
        self._listener.bind(_address(pool_id))
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._stop, stopper = (resources.enter_context(unshared(end)) for end in socket.socketpair())
        self._events = select.poll()
        self._events.register(self._listener, select.POLLIN)
        self._events.register(self._stop, select.POLLIN)
        resources.callback(self._hang_up)
        spawn(self._serve, stopped := Latch())
        resources.callback(stopped.wait)
        resources.callback(stopper.shutdown, socket.SHUT_RDWR)

    def ranks(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ranks that are attached, and those that were and have gone."""
        admitted = self._admitted.copy()
        lost = {rank for rank, connection in admitted.items() if has_hung_up(connection)}
        return tuple(sorted(admitted.keys() - lost)), tuple(sorted(lost))

    def _serve(self) -> None:
        while True:
            ready = dict(self._events.poll(_SILENCE_MILLISECONDS if self._silent else None))
            if self._stop.fileno() in ready:
                return
            if not ready:
                self._limit_silent(0)
            for descriptor in ready.keys() & self._attached.keys():
                self._drop(self._attached, descriptor)
            for descriptor in ready.keys() & self._silent.keys():
                self._events.unregister(descriptor)
                self._greet(self._silent.pop(descriptor))
            if self._listener.fileno() in ready:
                self._accept()

    def _accept(self) -> None:
        try:
            connection = unshared(self._listener.accept()[0])
        except OSError:  # out of descriptors, most likely: the consumer stays in the queue
            if not self._silent:
                time.sleep(_PATIENCE_SECONDS)
            self._limit_silent(len(self._silent) // 2)
            return
        if _is_same_user(connection):
            connection.setblocking(False)
            self._silent[connection.fileno()] = connection
            self._events.register(connection, select.POLLIN)
            self._limit_silent(_MAX_SILENT)
        else:
            connection.close()

    def _limit_silent(self, count: int) -> None:
        while len(self._silent) > count:
            self._drop(self._silent, next(iter(self._silent)))

    def _drop(self, connections: dict[int, socket.socket], descriptor: int) -> None:
        self._events.unregister(descriptor)
        connections.pop(descriptor).close()

    def _greet(self, connection: socket.socket) -> None:
        with suppress(OSError), ExitStack() as unless_admitted:
            unless_admitted.enter_context(connection)
            answer, rank = self._judge(connection.recv(_HELLO.size + 1))
            if answer != _Answer.WELCOME:
                connection.send(_WELCOME.pack(answer, 0, 0, 0, b""), socket.MSG_NOSIGNAL)
                return
            (sharing, size, key), table, consumer_count = self._grant
            files, fabric_handle = ([table], key) if isinstance(key, bytes) else ([table, key], b"")
            welcome = _WELCOME.pack(answer, _SHARINGS.index(sharing), consumer_count, size, fabric_handle)
            rights = struct.pack(f"{len(files)}i", *(file.fileno() for file in files))
            self._admitted[rank] = connection  # before the consumer can know, so that `ranks` is never behind it
            connection.sendmsg([welcome], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)], socket.MSG_NOSIGNAL)
            self._attached[connection.fileno()] = connection
            self._events.register(connection, select.POLLIN)
            unless_admitted.pop_all()

    def _judge(self, hello: bytes) -> tuple[_Answer, int]:
        version, rank, secret = _HELLO.unpack(hello) if len(hello) == _HELLO.size else (None, 0, b"")
        if version != _VERSION:
            return _Answer.BAD_HELLO, rank
        if not hmac.compare_digest(secret, self._secret):
            return _Answer.WRONG_SECRET, rank
        if rank >= self._grant.consumer_count:
            return _Answer.NO_SUCH_RANK, rank
        is_taken = rank in self._admitted and not has_hung_up(self._admitted[rank])
        return _Answer.RANK_TAKEN if is_taken else _Answer.WELCOME, rank

    def _hang_up(self) -> None:
        for connection in (*self._silent.values(), *self._attached.values()):
            connection.close()


def attach(
    handle: Handle, rank: int, timeout: float, is_unwanted: Callable[[], bool], resources: ExitStack
) -> tuple[socket.socket, Grant]:
    """Ask the handle's pool for its memory, as consumer `rank`, until `timeout` has passed or `is_unwanted()`."""
    pool, deadline = f"kv-canary: pool {handle.pool_id}", time.monotonic() + timeout

    def patience() -> float:
        if (left := deadline - time.monotonic()) <= 0 or is_unwanted():
            raise ProducerGoneError(f"{pool} did not answer within {timeout} s")
        return min(left, _PATIENCE_SECONDS)

    while True:
        # A pool that is besieged has a full queue, or hangs up. One that has gone refuses the next attempt.
        with suppress(BlockingIOError, ConnectionError), ExitStack() as attempt:
            connection = _new_socket(attempt)
            connection.setblocking(False)
            try:
                connection.connect(_address(handle.pool_id))
            except ConnectionRefusedError as error:
                raise ProducerGoneError(f"{pool} is closed, or its process has died or is on another host") from error
            if not _is_same_user(connection):
                raise TransportError(f"{pool} belongs to another user")
            connection.send(_HELLO.pack(_VERSION, rank, bytes.fromhex(handle.secret)), socket.MSG_NOSIGNAL)
            events = select.poll()
            events.register(connection, select.POLLIN)
            while not events.poll(1000 * patience()):
                pass
            welcome, descriptors, _, _ = socket.recv_fds(connection, _WELCOME.size + 1, 2)
            files = [own_descriptor(descriptor, attempt) for descriptor in descriptors]
            if welcome:
                resources.push(attempt.pop_all())
                return connection, _read_welcome(welcome, files, pool, rank)
        time.sleep(min(patience(), _RETRY_SECONDS))


def _read_welcome(welcome: bytes, files: list[io.FileIO], pool: str, rank: int) -> Grant:
    if len(welcome) != _WELCOME.size or welcome[0] >= len(_Answer) or welcome[1] >= len(_SHARINGS):
        raise TransportError(f"{pool} refused consumer {rank}: {_REFUSALS[_Answer.BAD_HELLO]}")
    answer, sharing_index, consumer_count, size, fabric_handle = _WELCOME.unpack(welcome)
    if answer != _Answer.WELCOME:
        raise TransportError(f"{pool} refused consumer {rank}: {_REFUSALS[answer]}")
    sharing = _SHARINGS[sharing_index]
    if len(files) != (1 if sharing == "fabric" else 2):
        raise TransportError(f"{pool} sent descriptors that did not arrive; this process may have too many open")
    export = Export(sharing, size, fabric_handle if sharing == "fabric" else files[1])
    return Grant(export, files[0], consumer_count)
