"""The receiving processes of benchmarks/test_transport.py, which must be importable by name."""

import time
from multiprocessing.reduction import ForkingPickler

import torch
import torch.multiprocessing

from kvcanary.transport import Handle, PoolConsumer


def timed(function, *arguments):
    """Seconds on the host's clock, and the result."""
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def plain_copy(target, source):
    target.copy_(source)
    if target.is_cuda:
        torch.cuda.current_stream().synchronize()


def payload(nbytes, device):
    return torch.arange(nbytes // 4, dtype=torch.int32, device=device)


def time_reads(link, nbytes, device):
    """For each list of handles, answer with the seconds of each read and of a plain copy made just before it."""
    expected, consumer = payload(nbytes, device), None
    out, scratch = torch.empty_like(expected), torch.empty_like(expected)
    while True:
        handles = [Handle.from_bytes(data) for data in link.receive()]
        consumer = consumer or PoolConsumer(handles[0], 0)
        out.zero_()
        plain_copy(scratch, expected)
        times = [(timed(plain_copy, scratch, expected)[0], timed(consumer.read, each, out)[0]) for each in handles]
        assert torch.equal(out, expected)
        link.send(times)


def time_torch_reads(link, nbytes, device):
    """Open each tensor that torch.multiprocessing shared, copy it out, let it go, and answer with the seconds."""
    expected = payload(nbytes, device)
    out = torch.empty_like(expected)
    while True:
        shared = link.receive()
        plain_copy(out, torch.zeros_like(out))
        seconds, _ = timed(lambda data: plain_copy(out, ForkingPickler.loads(data)), shared)
        assert torch.equal(out, expected)
        link.send(seconds)
