"""256 MiB through the pool to another process, beside a plain copy and torch.multiprocessing.

Every sample is on the host's clock and includes the wait for the GPU. Each publish and read follows a plain copy in the
same process, which its ratio is taken against. The two processes take turns, so they never compete for the GPU.
"""

import sys
from collections import defaultdict
from multiprocessing.reduction import ForkingPickler
from statistics import median

import pytest
import torch
from transport.peers import Peer, new_pool
from transport.timed_peers import payload, plain_copy, time_reads, time_torch_reads, timed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the transport needs Linux")

CHUNKS = 8  # in the pool at once
TURNS = 200  # about two seconds, so that a busy moment on the host does not set the median
TOLERANCE = 0.25  # the GPU's copy is most of each sample


@pytest.fixture(scope="module")
def source(tiny):
    return payload(1 << 18, "cpu") if tiny else payload(256 << 20, "cuda")


@pytest.fixture(scope="module")
def pool_times(source, tiny):
    times, scratch = defaultdict(list), torch.empty_like(source)
    with (
        Peer(time_reads, source.nbytes, source.device) as consumer,
        new_pool(source.device, CHUNKS * source.nbytes, interval=0.01) as pool,
    ):
        for turn in range(2 if tiny else TURNS):
            if turn == 1:
                times.clear()  # the first turn warms up
            handles = []
            plain_copy(scratch, source)
            for _ in range(CHUNKS):
                times["copy"].append(timed(plain_copy, scratch, source)[0])
                seconds, handle = timed(pool.publish, source)
                times["publish"].append(seconds)
                handles.append(handle.to_bytes())
            consumer.send(handles)
            for copy_seconds, read_seconds in consumer.receive():
                times["consumer's copy"].append(copy_seconds)
                times["read"].append(read_seconds)
            assert pool.drain(10)
    return times


@pytest.fixture(scope="module")
def torch_times(source, tiny):
    """To match the pool, the sender shares a snapshot and the receiver copies it out."""

    def share():
        snapshot = torch.empty_like(source)
        plain_copy(snapshot, source)
        return snapshot, bytes(ForkingPickler.dumps(snapshot))

    times = defaultdict(list)
    with Peer(time_torch_reads, source.nbytes, source.device) as consumer:
        for turn in range(4 if tiny else 23):
            if turn == 3:
                times.clear()
            seconds, (_snapshot, shared) = timed(share)
            consumer.send(shared)
            times["publish"].append(seconds)
            times["read"].append(consumer.receive())
    return times


def rates(source, samples, copy_samples):
    return {
        "mib": source.nbytes / (1 << 20),
        "gb_per_s": source.nbytes / median(samples) / 1e9,
        "share_of_plain_copy": median(copy_samples) / median(samples),
    }


def test_plain_copy(measure, source, pool_times):
    measure(pool_times["copy"], tolerance=TOLERANCE, **rates(source, pool_times["copy"], pool_times["copy"]))


@pytest.mark.parametrize(("side", "copy"), [("publish", "copy"), ("read", "consumer's copy")], ids=["publish", "read"])
def test_pool(measure, source, pool_times, tiny, side, copy):
    figures = rates(source, pool_times[side], pool_times[copy])
    measure(pool_times[side], tolerance=TOLERANCE, **figures)
    assert tiny or figures["share_of_plain_copy"] >= 0.8


@pytest.mark.parametrize("side", ["publish", "read"])
def test_torch_multiprocessing(measure, source, pool_times, torch_times, side):
    samples = torch_times[side]
    times_the_pools = median(samples) / median(pool_times[side])
    measure(samples, tolerance=2.0, times_the_pools=times_the_pools, **rates(source, samples, pool_times["copy"]))
