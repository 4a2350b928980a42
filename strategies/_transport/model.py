"""A real pool with its consumers, held after every operation to a model of what must be in it."""

import importlib.util
import mmap
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field

from kvcanary.transport import (
    ALIGNMENT,
    CudaVmmMemoryPool,
    Handle,
    HostMemoryPool,
    MemoryPool,
    PoolConsumer,
    PoolFullError,
    StaleHandleError,
)

from .._fields import Checked
from .._saved.registry import saved_as

GRANULE = 2 << 20  # of the CUDA virtual memory API on every GPU tried, and a whole number of host pages
SHARES = 16
Action = Literal["read", "acknowledge", "cancel", "reclaim", "restart", "recycle"]


@saved_as()
@dataclass(frozen=True)
class PoolConfig:
    """Arguments for either kind of pool. Nothing is checked here, since invalid ones are cases too.

    Args:
        memory_size: The pool's bytes.
        recycle_interval: Seconds between two searches for chunks to free.
        consumer_count: How many consumers must acknowledge each chunk.
    """

    memory_size: int
    recycle_interval: float
    consumer_count: int

    def build(self, device: torch.device | str = "cpu") -> MemoryPool:
        """A CUDA pool on an NVIDIA `device` if cuda-bindings is installed, and otherwise a host pool."""
        device = torch.device(device)
        if device.type != "cuda" or torch.version.hip or not _has_cuda_bindings():
            return HostMemoryPool(self.memory_size, self.recycle_interval, self.consumer_count)
        gpu = torch.cuda.current_device() if device.index is None else device.index
        return CudaVmmMemoryPool(self.memory_size, self.recycle_interval, gpu, self.consumer_count, True)


def _has_cuda_bindings() -> bool:
    return all(importlib.util.find_spec(name) for name in ("cuda", "cuda.bindings"))


@dataclass(frozen=True)
class Publish(Checked):
    """Publish `shares` sixteenths of the pool plus `extra_bytes`, cut into `tensors` tensors."""

    shares: Annotated[int, Field(ge=0, le=SHARES)]
    extra_bytes: Annotated[int, Field(ge=-(1 << 20), le=1 << 20)] = 0
    tensors: Annotated[int, Field(ge=1, le=64)] = 1


@dataclass(frozen=True)
class Act(Checked):
    """Act on the chunk published `back` before the last, as consumer `rank`. Both wrap around."""

    action: Action
    back: Annotated[int, Field(ge=0, le=1 << 20)] = 0
    rank: Annotated[int, Field(ge=0, le=1 << 20)] = 0


@dataclass
class _ExpectedChunk:
    handle: Handle
    contents: list[torch.Tensor]
    waiting: set[int]  # empty once the chunk may be freed


class PoolModel:
    """Applies operations, and raises AssertionError when the pool and the model part ways.

    The recycler runs meanwhile, so a finished chunk may or may not be there still. No expectation depends on which.
    """

    def __init__(self, config: PoolConfig, device: torch.device | str) -> None:
        self.situations: set[str] = set()
        self._resources = ExitStack()
        self._pool = self._resources.enter_context(config.build(device))
        self._config = config
        self._consumers: dict[int, PoolConsumer] = {}
        self._chunks: list[_ExpectedChunk] = []

    def apply(self, operation: Publish | Act) -> None:
        if isinstance(operation, Publish):
            self._publish(operation)
        elif self._chunks:
            chunk = self._chunks[-1 - operation.back % len(self._chunks)]
            self._act(operation.action, chunk, operation.rank % self._pool.consumer_count)
        held = self._held()
        assert min(self._gaps()) >= 0, f"live chunks overlap or leave the pool: {[each.handle for each in held]}"
        stats = self._pool.stats()
        assert stats.chunks >= len(held), f"a chunk was recycled early: {stats}, with {len(held)} still awaited"
        assert stats.free_bytes <= sum(self._gaps()), f"a live chunk counts as free: {stats}"

    def finish(self) -> None:
        """Everything still awaited must arrive intact, and then all memory must come back in one piece."""
        for chunk in self._held():
            for rank in sorted(chunk.waiting):
                self._take(chunk, rank, read=True)
        self._recycle()
        size, asked = self._pool.size, self._config.memory_size
        assert size % mmap.PAGESIZE == 0, f"the pool's size {size} is not rounded"
        assert asked - GRANULE < size <= asked, f"asked for {asked} bytes, got {size}"

    def close(self) -> None:
        self._resources.close()

    def _held(self) -> list[_ExpectedChunk]:
        return [chunk for chunk in self._chunks if chunk.waiting]

    def _gaps(self) -> list[int]:
        spans = sorted((chunk.handle.offset, chunk.handle.offset + chunk.handle.nbytes) for chunk in self._held())
        starts, ends = [start for start, _ in spans], [end for _, end in spans]
        return [start - end for start, end in zip([*starts, self._pool.size], [0, *ends], strict=True)]

    def _publish(self, operation: Publish) -> None:
        size = self._pool.size
        nbytes = max(0, size // SHARES * operation.shares + operation.extra_bytes)
        noise = torch.empty(-(-nbytes // 8), dtype=torch.int64)
        noise.random_(generator=torch.Generator().manual_seed(len(self._chunks)))
        contents = list(noise.view(torch.uint8)[:nbytes].to(self._pool.device).tensor_split(operation.tensors))
        needed = max(ALIGNMENT, sum(-(-len(part) // ALIGNMENT) * ALIGNMENT for part in contents))
        gaps = self._gaps()
        try:
            handle = self._pool.publish(contents)
        except PoolFullError:
            assert max(gaps) < needed <= size, f"the pool refused {needed} bytes, with gaps of {gaps}"
            self.situations.add("pool fragmented" if needed <= sum(gaps) else "pool full")
        except ValueError:
            assert needed > size, f"{needed} bytes were called too many for a pool of {size}"
            self.situations.add("chunk larger than the pool")
        else:
            assert handle.nbytes == needed, f"{needed} bytes were needed, and {handle.nbytes} taken"
            if needed in gaps:
                self.situations.add("chunk fills a gap")
            if not nbytes:
                self.situations.add("empty tensor")
            ranks = set(range(self._pool.consumer_count))
            self._chunks.append(_ExpectedChunk(Handle.from_bytes(handle.to_bytes()), contents, ranks))

    def _act(self, action: Action, chunk: _ExpectedChunk, rank: int) -> None:
        if action in ("read", "acknowledge"):
            self._take(chunk, rank, read=action == "read")
        elif action == "cancel":
            cancelled = self._pool.cancel(chunk.handle)
            assert cancelled or not chunk.waiting, f"{chunk.handle} was gone before it was cancelled"
            if chunk.waiting:
                self.situations.add("chunk cancelled")
            chunk.waiting.clear()
        elif action == "reclaim":
            self._pool.reclaim(rank)
            for each in self._held():
                each.waiting.discard(rank)
                self.situations.add("chunk reclaimed")
        elif action == "recycle":
            self._recycle()
        elif rank in self._consumers:
            self._consumers.pop(rank).close()
            assert rank in self._pool.stats().lost_consumers, f"consumer {rank} closed unnoticed"
            self.situations.add("consumer restarted")

    def _take(self, chunk: _ExpectedChunk, rank: int, *, read: bool) -> None:
        if rank not in self._consumers:
            consumer = PoolConsumer(chunk.handle, rank, device=self._pool.device)
            self._consumers[rank] = self._resources.enter_context(consumer)
        try:
            if read:
                found = self._consumers[rank].read(chunk.handle)
                intact = len(found) == len(chunk.contents) and all(map(torch.equal, found, chunk.contents))
                assert intact, f"consumer {rank} read the wrong bytes from {chunk.handle}"
            else:
                self._consumers[rank].acknowledge(chunk.handle)
        except StaleHandleError:
            assert rank not in chunk.waiting, f"{chunk.handle} was recycled before consumer {rank} had read it"
            self.situations.add("stale handle")
        else:
            assert rank in chunk.waiting, f"consumer {rank} was allowed to use the stale {chunk.handle}"
            chunk.waiting.remove(rank)

    def _recycle(self) -> None:
        self._pool.recycle()
        stats, gaps = self._pool.stats(), self._gaps()
        assert (stats.chunks, stats.free_bytes, stats.largest_gap) == (len(self._held()), sum(gaps), max(gaps)), (
            f"memory did not come back merged: {stats}, where the gaps should be {gaps}"
        )
