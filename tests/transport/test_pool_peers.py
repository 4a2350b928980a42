"""Peers of the pool's own socket that say nothing, or too much, and producers that do not answer."""

import secrets
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from transport.peers import TIMEOUT, census, eventually, new_pool, settled_census

from kvcanary.transport import Handle, PoolConsumer, ProducerGoneError, TransportError, _channel


def new_socket():
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def sockets():
    return census()["descriptors"]["socket"]


@pytest.fixture
def handle(closing):
    return closing(new_pool("cpu")).publish(torch.ones(1))


@pytest.fixture
def mock_producer(closing):
    """A listener that the test answers for, and a handle that leads to it."""
    handle = Handle(secrets.token_hex(16), "0" * 32, 0, 1, 0, (("int8", (1,)),))
    listener = closing(new_socket())
    listener.settimeout(TIMEOUT)
    listener.bind(_channel._address(handle.pool_id))
    listener.listen(0)
    return listener, handle


def test_silent_peers_hold_few_descriptors_and_not_for_long(closing, handle, monkeypatch):
    peers = [closing(new_socket()) for _ in range(100)]
    before = settled_census()["descriptors"]["socket"]
    for peer in peers:
        peer.connect(_channel._address(handle.pool_id))
    with PoolConsumer(handle, 0) as consumer:
        assert consumer.read(handle)[0].item() == 1
        assert sockets() <= before + _channel._MAX_SILENT + 2
        monkeypatch.setattr(_channel, "_SILENCE_MILLISECONDS", 10)
    assert eventually(lambda: sockets() == before)


def test_a_consumer_attaches_during_a_flood(handle):
    stop = threading.Event()

    def flood(message):
        while not stop.is_set():
            with new_socket() as peer, suppress(OSError):
                peer.connect(_channel._address(handle.pool_id))
                peer.send(message)

    with ThreadPoolExecutor(2) as threads:
        floods = [threads.submit(flood, message) for message in (b"", bytes(1000))]
        try:
            for _ in range(5):
                PoolConsumer(handle, 0).close()
        finally:
            stop.set()
    assert [each.result() for each in floods] == [None, None]


def test_a_slow_consumer_that_was_hung_up_on_calls_again(closing, handle, monkeypatch):
    is_same_user, delays = _channel._is_same_user, []

    def slow(connection):
        if not connection.getsockname() and not delays:  # the consumer's side, between connecting and its hello
            delays.extend(closing(new_socket()) for _ in range(_channel._MAX_SILENT))
            for peer in delays:
                peer.connect(_channel._address(handle.pool_id))
            assert eventually(lambda: _channel.has_hung_up(connection))
        return is_same_user(connection)

    monkeypatch.setattr(_channel, "_is_same_user", slow)
    assert closing(PoolConsumer(handle, 0)).read(handle)[0].item() == 1
    assert delays


def test_a_producer_with_a_full_queue_is_tried_until_the_timeout(closing, mock_producer):
    listener, handle = mock_producer
    for _ in range(3):
        peer = closing(new_socket())
        peer.setblocking(False)
        peer.connect_ex(listener.getsockname())
    before, start = settled_census(), time.monotonic()
    with pytest.raises(ProducerGoneError, match=r"did not answer within 0\.1 s"):
        PoolConsumer(handle, 0, timeout=0.1)
    assert time.monotonic() - start >= 0.1
    assert census() == before


def test_ctrl_c_ends_the_wait_for_a_silent_producer(mock_producer):
    listener, handle = mock_producer

    def interrupt(main):
        connection = listener.accept()[0]
        signal.pthread_kill(main, signal.SIGUSR1)
        return connection

    previous, start = signal.signal(signal.SIGUSR1, signal.default_int_handler), time.monotonic()
    with ThreadPoolExecutor(1) as threads:
        accepted = threads.submit(interrupt, threading.get_ident())
        with pytest.raises(KeyboardInterrupt):
            PoolConsumer(handle, 0, timeout=TIMEOUT)
    signal.signal(signal.SIGUSR1, previous)
    assert time.monotonic() - start < TIMEOUT / 2
    with accepted.result() as connection:
        connection.settimeout(TIMEOUT)
        assert b"" in (connection.recv(100), connection.recv(100))


@pytest.mark.parametrize(
    "answer", [b"?", _channel._WELCOME.pack(9, 0, 1, 1, b""), _channel._WELCOME.pack(0, 9, 1, 1, b"")]
)
def test_an_answer_in_another_protocol_is_explained(closing, mock_producer, answer):
    listener, handle = mock_producer
    with ThreadPoolExecutor(1) as threads:
        attaching = threads.submit(PoolConsumer, handle, 0)
        closing(listener.accept()[0]).send(answer)
        with pytest.raises(TransportError, match="another version of the protocol"):
            attaching.result()
