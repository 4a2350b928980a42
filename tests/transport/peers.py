"""Other processes for the transport's tests and benchmark, and a census of what a process holds."""

import gc
import multiprocessing
import os
import random
import sys
import time
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import torch

from kvcanary.transport import CudaVmmMemoryPool, Handle, HostMemoryPool, PoolConsumer, TransportError, _channel, _vmm

TIMEOUT = 30
MIB = 1 << 20
_HOLDINGS = {
    "cuMemCreate": {"allocations": 1},
    "cuMemImportFromShareableHandle": {"allocations": 1},
    "cuMemRelease": {"allocations": -1},
    "cuMemMap": {"mappings": 1},
    "cuMemUnmap": {"mappings": -1},
    "cuMemAddressReserve": {"ranges": 1},
    "cuMemAddressFree": {"ranges": -1},
}
ONE_REGION = Counter(allocations=1, mappings=1, ranges=1)


def new_pool(device, size=2 * MIB, interval=3600, consumers=1):
    if torch.device(device).type == "cpu":
        return HostMemoryPool(size, interval, consumers)
    return CudaVmmMemoryPool(size, interval, torch.cuda.current_device(), consumers, allow_posix_fallback=True)


def _is_at_work(frame):
    """Whether a thread is a keeper or a server. `threading` does not list those."""
    return any(each.f_code.co_name in ("_keep", "_serve") for each, _ in traceback.walk_stack(frame))


def census():
    """Open descriptors, the transport's threads and shared mappings."""
    descriptors = Counter()
    for entry in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # the listing's own descriptor
            descriptors[os.readlink(entry).partition(":[")[0]] += 1
    return {
        "descriptors": descriptors,
        "threads": sum(map(_is_at_work, sys._current_frames().values())),
        "mappings": Path("/proc/self/maps").read_text().count("memfd:kvcanary"),
    }


def settled_census():
    """A baseline, without other tests' garbage, which could be collected at any moment."""
    gc.collect()
    return census()


@contextmanager
def driver_holdings():
    """Counts the allocations, mappings and address ranges that this process takes in the block and has not given back.

    The GPU's free memory would say the same, if no other process used it.
    """
    held, call = Counter(), _vmm.Driver.call

    def counted(driver, name, *arguments):
        result = call(driver, name, *arguments)
        held.update(_HOLDINGS.get(name, {}))
        return result

    with mock.patch.object(_vmm.Driver, "call", counted):
        yield held


def eventually(condition, timeout=10):
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)
    return condition()


class Link:
    """One end of a pipe, which never waits for ever."""

    def __init__(self, pipe):
        self.pipe = pipe

    def send(self, message):
        self.pipe.send(message)

    def receive(self):
        assert self.pipe.poll(TIMEOUT), "the other process did not answer"
        message = self.pipe.recv()
        if isinstance(message, ChildProcessError):
            raise message
        return message


class Peer(Link):
    """Runs `function(link, *arguments)` in a process that has imported torch and has never touched CUDA."""

    def __init__(self, function, *arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])
        here, there = context.Pipe()
        super().__init__(here)
        self.process = context.Process(target=_run, args=(function, there, arguments), daemon=True)
        self.process.start()
        there.close()

    def kill(self):
        self.process.kill()
        self.process.join(TIMEOUT)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self.process.close()
        self.pipe.close()


def _run(function, pipe, arguments):
    torch.set_num_threads(1)
    link = Link(pipe)
    try:
        link.send(function(link, *arguments))
    except Exception:
        link.send(ChildProcessError(traceback.format_exc()))
    pipe.poll(4 * TIMEOUT)  # stay until killed, so that only close() can have released anything


def produce(link, device):
    pool = new_pool(device)
    return [pool.publish(torch.full((8,), value, device=device)).to_bytes() for value in range(2)]


def produce_and_fork(link, device):
    handles = produce(link, device)
    if not os.fork():
        link.send(handles)
        link.pipe.poll(TIMEOUT)
        os._exit(0)
    time.sleep(TIMEOUT)


def use_pool_after_fork(link):
    pool = new_pool("cpu")
    handle = pool.publish(torch.ones(1))
    if not (child := os.fork()):
        pool.close()
        link.send(str(outcome(pool.publish, torch.zeros(1))))
        os._exit(0)
    os.waitpid(child, 0)
    return PoolConsumer(handle, 0).read(handle)[0].tolist()


def attach_as_another_user(link, data):
    """Once as it is, and once with the consumer's own check off, so that the pool's is what answers."""
    handle = Handle.from_bytes(data)
    os.seteuid(65534)
    own_check = outcome(PoolConsumer, handle, 0)
    _channel._is_same_user = lambda connection: True
    return own_check, outcome(lambda: PoolConsumer(handle, 0, timeout=0.2))


def outcome(function, *arguments):
    try:
        return repr(function(*arguments))
    except TransportError as error:
        return error


def read_one_and_stay(link, data, rank):
    handle = Handle.from_bytes(data)
    with PoolConsumer(handle, rank) as consumer:
        link.send(consumer.read(handle)[0].tolist())
        time.sleep(TIMEOUT)


def parcels(count, largest, device):
    """The same `count` tensors of noise in every process, in groups of one to seven."""
    chance = random.Random(0)
    noise = torch.randint(256, (4 * largest,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).to(device)
    dtypes = [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.float8_e4m3fn]
    while count:
        group = []
        for _ in range(min(count, chance.randint(1, 7))):
            start, words = 8 * chance.randrange(3 * largest // 8), int((largest // 8) ** chance.random())
            group.append(noise[start : start + 8 * words].view(chance.choice(dtypes)))
        count -= len(group)
        yield group


def raw_bytes(tensors):
    return torch.cat([tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors])


def count_intact(found, expected):
    same_kind = [(each.dtype, each.shape) for each in found] == [(each.dtype, each.shape) for each in expected]
    return len(found) if same_kind and torch.equal(raw_bytes(found), raw_bytes(expected)) else 0


def rehearse(groups, device):
    """The CUDA driver keeps descriptors from the first use of a feature on, so a baseline is taken after this."""
    with new_pool(device, 16 * MIB) as pool, PoolConsumer(pool.publish(torch.ones(1)), 0) as consumer:
        for group in groups[:50]:
            assert count_intact(consumer.read(pool.publish(group)), group)


def consume_parcels(link, rank, count, largest, device):
    groups = list(parcels(count, largest, device))
    rehearse(groups, device)
    before, consumer, intact = settled_census(), None, 0
    link.send("ready")
    with driver_holdings() as held:
        for expected in groups:
            handle = Handle.from_bytes(link.receive())
            consumer = consumer or PoolConsumer(handle, rank)
            intact += count_intact(consumer.read(handle), expected)
        consumer.close()
    return intact, before, census(), held
