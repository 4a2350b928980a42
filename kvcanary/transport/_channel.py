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
import threading
import time
from contextlib import ExitStack, suppress
from enum import IntEnum
from typing import NamedTuple, get_args

from ._errors import ProducerGoneError, TransportError
from ._handle import TOKEN_BYTES, Handle
from ._lifetime import own_descriptor, unshared
from ._region import Export, Sharing

_VERSION = 1
_HELLO = struct.Struct(f"<HH{TOKEN_BYTES}s")  # version, rank, secret
_WELCOME = struct.Struct("<BBHQ64s")  # answer, sharing, consumer count, size, FABRIC handle
_CREDENTIALS = struct.Struct("iII")  # struct ucred: pid, uid, gid
_SHARINGS: tuple[Sharing, ...] = get_args(Sharing)
_RETRY_SECONDS = 0.05
_LONGEST_TIMEOUT = 1e6  # a socket counts its timeout in 32-bit milliseconds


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
    events.register(connection, select.POLLIN)
    return bool(events.poll(0))


class Server:
    """Admits consumers, on a thread that never waits for any one of them."""

    def __init__(self, pool_id: str, secret: str, grant: Grant, resources: ExitStack) -> None:
        self._secret = bytes.fromhex(secret)
        self._grant = grant
        self._lock = threading.Lock()
        self._attached: dict[int, socket.socket] = {}
        self._lost: set[int] = set()
        self._greeting: dict[int, socket.socket] = {}
        self._listener = _new_socket(resources)
        self._listener.bind(_address(pool_id))
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._stop, stopper = (resources.enter_context(unshared(end)) for end in socket.socketpair())
        self._events = select.poll()
        self._events.register(self._listener, select.POLLIN)
        self._events.register(self._stop, select.POLLIN)
        resources.callback(self._hang_up)
        thread = threading.Thread(target=self._serve, name="kvcanary-pool-server", daemon=True)
        thread.start()
        resources.callback(thread.join)
        resources.callback(stopper.shutdown, socket.SHUT_RDWR)

    def ranks(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ranks that are attached, and those that were and have gone."""
        with self._lock:
            for rank in list(self._attached):
                self._drop_if_gone(rank)
            return tuple(sorted(self._attached)), tuple(sorted(self._lost))

    def _serve(self) -> None:
        while True:
            for descriptor, _ in self._events.poll():
                if descriptor == self._stop.fileno():
                    return
                if descriptor == self._listener.fileno():
                    self._accept()
                else:
                    self._events.unregister(descriptor)
                    self._greet(self._greeting.pop(descriptor))

    def _accept(self) -> None:
        try:
            connection = unshared(self._listener.accept()[0])
        except OSError:  # out of descriptors, most likely: the consumer stays in the queue
            time.sleep(_RETRY_SECONDS)
            return
        if _is_same_user(connection):
            connection.setblocking(False)
            self._greeting[connection.fileno()] = connection
            self._events.register(connection, select.POLLIN)
        else:
            connection.close()

    def _greet(self, connection: socket.socket) -> None:
        with self._lock, suppress(OSError), ExitStack() as unless_admitted:
            unless_admitted.enter_context(connection)
            answer, rank = self._judge(connection.recv(_HELLO.size + 1))
            if answer != _Answer.WELCOME:
                connection.send(_WELCOME.pack(answer, 0, 0, 0, b""), socket.MSG_NOSIGNAL)
                return
            (sharing, size, key), table, consumer_count = self._grant
            files, fabric_handle = ([table], key) if isinstance(key, bytes) else ([table, key], b"")
            welcome = _WELCOME.pack(answer, _SHARINGS.index(sharing), consumer_count, size, fabric_handle)
            rights = struct.pack(f"{len(files)}i", *(file.fileno() for file in files))
            connection.sendmsg([welcome], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)], socket.MSG_NOSIGNAL)
            self._attached[rank] = connection
            self._lost.discard(rank)
            unless_admitted.pop_all()

    def _judge(self, hello: bytes) -> tuple[_Answer, int]:
        version, rank, secret = _HELLO.unpack(hello) if len(hello) == _HELLO.size else (None, 0, b"")
        if version != _VERSION:
            return _Answer.BAD_HELLO, rank
        if not hmac.compare_digest(secret, self._secret):
            return _Answer.WRONG_SECRET, rank
        if rank >= self._grant.consumer_count:
            return _Answer.NO_SUCH_RANK, rank
        self._drop_if_gone(rank)
        return _Answer.RANK_TAKEN if rank in self._attached else _Answer.WELCOME, rank

    def _drop_if_gone(self, rank: int) -> None:
        if rank in self._attached and has_hung_up(self._attached[rank]):
            self._attached.pop(rank).close()
            self._lost.add(rank)

    def _hang_up(self) -> None:
        for connection in (*self._greeting.values(), *self._attached.values()):
            connection.close()


def attach(handle: Handle, rank: int, timeout: float, resources: ExitStack) -> tuple[socket.socket, Grant]:
    """Ask the handle's pool for its memory, as consumer `rank`."""
    pool = f"kv-canary: pool {handle.pool_id}"
    connection = _new_socket(resources)
    connection.settimeout(min(timeout, _LONGEST_TIMEOUT))
    try:
        connection.connect(_address(handle.pool_id))
        if not _is_same_user(connection):
            raise TransportError(f"{pool} belongs to another user")
        connection.send(_HELLO.pack(_VERSION, rank, bytes.fromhex(handle.secret)), socket.MSG_NOSIGNAL)
        welcome, descriptors, _, _ = socket.recv_fds(connection, _WELCOME.size + 1, 2)
    except (TimeoutError, BlockingIOError) as error:
        raise ProducerGoneError(f"{pool} did not answer within {timeout} s") from error
    except ConnectionError as error:
        raise ProducerGoneError(f"{pool} is closed, or its process has died or is on another host") from error
    files = [own_descriptor(descriptor, resources) for descriptor in descriptors]
    if not welcome:
        raise ProducerGoneError(f"{pool} was closed, or its process died, before it answered")
    if len(welcome) != _WELCOME.size:
        raise TransportError(f"{pool} refused consumer {rank}: {_REFUSALS[_Answer.BAD_HELLO]}")
    answer, sharing_index, consumer_count, size, fabric_handle = _WELCOME.unpack(welcome)
    if answer != _Answer.WELCOME:
        raise TransportError(f"{pool} refused consumer {rank}: {_REFUSALS[answer]}")
    sharing = _SHARINGS[sharing_index]
    if len(files) != (1 if sharing == "fabric" else 2):
        raise TransportError(f"{pool} sent descriptors that did not arrive; this process may have too many open")
    export = Export(sharing, size, fabric_handle if sharing == "fabric" else files[1])
    return connection, Grant(export, files[0], consumer_count)
