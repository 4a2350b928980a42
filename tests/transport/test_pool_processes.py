"""Pools across real processes: the long exchange, and each side's death."""

import os
import signal
import time

import pytest
import torch
from transport import peers
from transport.peers import MIB, Peer, census, eventually, new_pool, settled_census

from kvcanary.transport import Handle, PoolConsumer, PoolFullError, ProducerGoneError, TransportError


def publish_when_there_is_room(pool, tensors):
    deadline = time.monotonic() + peers.TIMEOUT
    while True:
        try:
            return pool.publish(tensors)
        except PoolFullError:
            assert time.monotonic() < deadline, f"the consumers have stopped: {pool.stats()}"
            time.sleep(0.0005)


def test_a_producer_and_two_consumers_exchange_tensors_with_none_damaged_and_nothing_leaked(device):
    on_gpu = device.type == "cuda"
    count, largest, size = (10_000, MIB, 32 * MIB) if on_gpu else (2_000, 64 << 10, MIB // 2)
    with (
        Peer(peers.consume_parcels, 0, count, largest, device) as first,
        Peer(peers.consume_parcels, 1, count, largest, device) as second,
    ):
        groups = list(peers.parcels(count, largest, device))
        peers.rehearse(groups, device)
        assert first.receive() == second.receive() == "ready"
        before, sent = settled_census(), 0
        with peers.driver_holdings() as held, new_pool(device, size, interval=0.001, consumers=2) as pool:
            for tensors in groups:
                handle = publish_when_there_is_room(pool, tensors)
                first.send(handle.to_bytes())
                second.send(handle.to_bytes())
                sent += handle.nbytes
            for intact, consumer_before, consumer_after, consumer_held in (first.receive(), second.receive()):
                assert intact == count
                assert consumer_after == consumer_before
                assert not any(consumer_held.values())
            assert sent > 10 * size, "the pool's memory should have been reused many times"
            assert eventually(lambda: pool.stats().largest_gap == size)
            assert held == peers.ONE_REGION if on_gpu else not held
        assert census() == before
        assert not any(held.values())


def test_a_killed_consumers_chunks_can_be_reclaimed_and_its_rank_taken_over(make_pool, attach, device):
    pool = make_pool(consumers=2)
    handles = [pool.publish(torch.full((2,), value, device=device)) for value in range(3)]
    survivor = attach(handles[0], 0)
    with Peer(peers.read_one_and_stay, handles[0].to_bytes(), 1) as victim:
        assert victim.receive() == [0, 0]
        assert pool.stats().attached_consumers == (0, 1)
    assert eventually(lambda: pool.stats().lost_consumers == (1,))
    survivor.read(handles[0])
    survivor.read(handles[1])
    assert pool.recycle() == 1
    assert pool.reclaim(1) == 1
    assert survivor.read(handles[2])[0].tolist() == [2, 2], "a chunk that the survivor awaits must be kept"
    assert pool.drain(1)
    later = pool.publish(torch.full((2,), 7, device=device))
    assert attach(later, 1).read(later)[0].tolist() == [7, 7]
    assert pool.stats().lost_consumers == ()


def test_a_killed_producer_gives_its_consumers_an_error(device):
    with Peer(peers.produce, device) as producer:
        first, second = map(Handle.from_bytes, producer.receive())
        with PoolConsumer(first, 0) as consumer:
            assert consumer.read(first)[0].tolist() == [0] * 8
            producer.kill()
            with pytest.raises(ProducerGoneError, match="has died"):
                consumer.read(second)
        with pytest.raises(ProducerGoneError, match="has died"):
            PoolConsumer(second, 0)


def test_a_producers_surviving_fork_does_not_hide_its_death():
    with Peer(peers.produce_and_fork, "cpu") as producer:
        first, second = map(Handle.from_bytes, producer.receive())
        with PoolConsumer(first, 0) as consumer:
            producer.kill()
            with pytest.raises(ProducerGoneError, match="has died"):
                consumer.read(second)
        with pytest.raises(ProducerGoneError, match="has died"):
            PoolConsumer(first, 0, timeout=2)


def test_a_frozen_producer_gives_a_timeout():
    with Peer(peers.produce, "cpu") as producer:
        handle = Handle.from_bytes(producer.receive()[0])
        os.kill(producer.process.pid, signal.SIGSTOP)
        time.sleep(0.1)
        before = settled_census()
        with pytest.raises(ProducerGoneError, match=r"did not answer within 0\.05 s"):
            PoolConsumer(handle, 0, timeout=0.05)
        assert census() == before


def test_a_fork_can_neither_use_nor_close_its_parents_pool():
    with Peer(peers.use_pool_after_fork) as parent:
        assert parent.receive().endswith("not to this fork of it")
        assert parent.receive() == [1.0]


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="only root can run a process as another user")
def test_another_user_gets_no_descriptor_even_with_the_secret(closing):
    handle = closing(new_pool("cpu")).publish(torch.ones(1))
    with Peer(peers.attach_as_another_user, handle.to_bytes()) as other:
        own_check, pools_check = other.receive()
    assert isinstance(own_check, TransportError)
    assert str(own_check).endswith("belongs to another user")
    assert isinstance(pools_check, ProducerGoneError)
    assert closing(PoolConsumer(handle, 0)).read(handle)[0].item() == 1
