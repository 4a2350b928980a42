"""Device time: the replay of a CUDA graph, with L2 flushed before each. With no GPU, calls are only exercised."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

from kvcanary import Batch, Canary

# For times taken on the host, which vary with whatever else the machine does.
HOST_TOLERANCE = 0.5


def step(canary: Canary, batch: Batch) -> None:
    with canary.step(batch):
        pass


def captured(function: Callable[[], object]) -> Callable[[], object]:
    if not torch.cuda.is_available():
        return function
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def device_times(replay: Callable[[], object], milliseconds: int = 60) -> list[float]:
    if not torch.cuda.is_available():
        return host_times(replay, rounds=2, calls=1)
    from triton.testing import do_bench

    return [sample / 1e3 for sample in do_bench(replay, warmup=10, rep=milliseconds, return_mode="all")]


def host_times(function: Callable[[], object], rounds: int, calls: int) -> list[float]:
    """Seconds a call. The device drains between rounds, so that a full launch queue is never what is timed."""
    samples = []
    for _ in range(rounds + 1):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        samples.append((time.perf_counter() - start) / calls)
    return samples[1:]


def microseconds(samples: list[float]) -> float:
    return statistics.median(samples) * 1e6


@functools.cache
def read_peak(device: torch.device) -> float:
    """Bytes a second: the better of a sum over 4 GiB, and a copy counting what it reads and writes."""
    data = torch.randn(1 << 30 if device.type == "cuda" else 1 << 16, device=device)
    first, second = data.chunk(2)
    return data.nbytes / min(statistics.median(device_times(f)) for f in (data.sum, lambda: first.copy_(second)))


def kernel_times(replay: Callable[[], object]) -> dict[str, float]:
    """The profiler's median microseconds for each of our kernels, with L2 flushed before each replay."""
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(20):
            flush.zero_()
            replay()
        torch.cuda.synchronize()
    times: dict[str, list[float]] = {}
    for event in profile.events():
        if event.name.endswith("_kernel"):
            times.setdefault(event.name.removesuffix("_kernel"), []).append(event.device_time)
    return {name: statistics.median(samples) for name, samples in times.items()}
