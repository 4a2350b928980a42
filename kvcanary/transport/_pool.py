"""The producer's side: a bounded pool that tensors are published into."""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from .. import validation
from ._arguments import plain_tensors, pool_arguments, published_layout, timeout_seconds
from ._channel import Grant, Server
from ._chunks import Chunk, Chunks
from ._errors import TransportError
from ._handle import TOKEN_BYTES, Handle, require_handle
from ._layout import Placement
from ._lifetime import Closable, Lifetime, has_interrupted_a_call
from ._region import Export, Region, Sharing, anonymous_file, create_host_region, require_linux
from ._table import ChunkTable, table_bytes
from ._vmm import create_gpu_region

_DRAIN_POLL_SECONDS = 0.001


@dataclass(frozen=True)
class PoolStats:
    """A pool's state at one moment.

    Attributes:
        free_bytes: The bytes of all gaps together.
        largest_gap: The largest chunk that fits now.
        chunks: The chunks that are being written, or are published and not yet freed.
        attached_consumers: Ranks that are attached now.
        lost_consumers: Ranks that attached and have since closed or died.
    """

    free_bytes: int
    largest_gap: int
    chunks: int
    attached_consumers: tuple[int, ...]
    lost_consumers: tuple[int, ...]


class _Resources(NamedTuple):
    region: Region
    sharing: Sharing
    table: ChunkTable
    chunks: Chunks
    server: Server


class MemoryPool(Closable):
    """What `CudaVmmMemoryPool` and `HostMemoryPool` share; construct one of those. Any thread may call any method.

    Each passes on its `recycle_interval` and `consumer_count`, with the function that will `create` its memory.
    """

    _lifetime: Lifetime[_Resources]

    def __init__(
        self, create: Callable[[ExitStack], tuple[Region, Export]], recycle_interval: float, consumer_count: int
    ) -> None:
        require_linux()
        self._id, self._secret = secrets.token_hex(TOKEN_BYTES), secrets.token_hex(TOKEN_BYTES)
        self._consumer_count = consumer_count
        self._lifetime = Lifetime(self, "pool", self._id)
        acquire = partial(_acquire, create, self._id, self._secret, consumer_count)
        self._lifetime.start(acquire, lambda parts: parts.chunks.recycle(), recycle_interval)

    @property
    def size(self) -> int:
        """The pool's bytes, after rounding."""
        return self._lifetime.parts.region.size

    @property
    def device(self) -> torch.device:
        """Where the pool's memory is."""
        return self._lifetime.parts.region.device

    @property
    def sharing(self) -> Sharing:
        """How consumers are given the memory: "fabric", "posix_fd" or "host"."""
        return self._lifetime.parts.sharing

    @property
    def consumer_count(self) -> int:
        """How many consumers must acknowledge each chunk."""
        return self._consumer_count

    def publish(self, tensors: torch.Tensor | Sequence[torch.Tensor]) -> Handle:
        """Copy `tensors`, one or a list, into one chunk, on the current stream, and wait until they are there.

        They may be on the CPU or any GPU. Raises `PoolFullError` at once if there is no room.
        """
        sources = plain_tensors("tensors", tensors)
        placements, nbytes = published_layout(tuple([(source.dtype, source.shape) for source in sources]))
        if nbytes > self._lifetime.parts.region.size:
            raise validation.error(f"tensors take {nbytes} bytes, and the whole pool has {self.size}")
        chunk = Chunk(nbytes)
        try:
            handle = self._lifetime.run(self._write, chunk, placements, sources)
            chunk.delivered = True
            return handle
        except BaseException:
            chunk.delivered = False  # first, since Python looks for another signal only at a call or a loop
            if chunk.row >= 0:
                with suppress(TransportError):  # the pool is closing, and the chunk goes with it
                    self._lifetime.run(self._withdraw, chunk)
            raise

    def cancel(self, handle: Handle) -> bool:
        """Free the chunk that `handle` names now; False if it was already gone. Its readers get an error."""
        require_handle(handle, self._id)
        return self._lifetime.run(self._lifetime.parts.chunks.cancel, handle)

    def recycle(self) -> int:
        """Free the chunks that every consumer has acknowledged, without waiting for the recycler, and count them."""
        return self._lifetime.run(self._lifetime.parts.chunks.recycle)

    def reclaim(self, rank: int) -> int:
        """Acknowledge everything published so far in the name of consumer `rank`, and count the chunks freed."""
        rank = validation.bounded("rank", rank, 0, self._consumer_count - 1)
        return self._lifetime.run(self._lifetime.parts.chunks.reclaim, rank)

    def drain(self, timeout: float) -> bool:
        """Wait until every chunk has been acknowledged and freed; False if `timeout` seconds pass first."""
        deadline = time.monotonic() + timeout_seconds(timeout)
        while True:
            self.recycle()
            if not self.stats().chunks:
                return True
            if has_interrupted_a_call(self._id):
                raise TransportError("kv-canary: drain cannot wait, since it interrupted a call that may hold a chunk")
            if time.monotonic() >= deadline:
                return False
            time.sleep(_DRAIN_POLL_SECONDS)

    def stats(self) -> PoolStats:
        """The pool's room, chunks and consumers now."""
        parts = self._lifetime.parts
        return self._lifetime.run(lambda: PoolStats(*parts.chunks.usage(), *parts.server.ranks()))

    def _write(self, chunk: Chunk, placements: tuple[Placement, ...], sources: Sequence[torch.Tensor]) -> Handle:
        parts = self._lifetime.parts
        with chunk.writing:
            parts.chunks.reserve(chunk)
            try:
                parts.region.start_write(chunk.offset, placements, sources)
                # Built while the GPU copies, where it costs no time.
                handle = Handle._issue(
                    self._id,
                    self._secret,
                    placements,
                    row=chunk.row,
                    generation=chunk.generation,
                    offset=chunk.offset,
                    nbytes=chunk.nbytes,
                )
            finally:
                parts.region.wait()
            parts.table.open_row(handle)
        return handle

    def _withdraw(self, chunk: Chunk) -> None:
        """Take back a chunk whose handle nobody will get. If this is interrupted too, recycling does it."""
        with suppress(RuntimeError):  # a GPU that has failed copies no more
            self._lifetime.parts.region.wait()
        self._lifetime.parts.chunks.abandon(chunk)


class CudaVmmMemoryPool(MemoryPool):
    """A pool in one allocation on GPU `base_gpu_id`, of `memory_size` bytes rounded down to the driver's granularity.

    It is shared by FABRIC handle or, where that is refused and `allow_posix_fallback` is set, by file descriptor. Every
    `recycle_interval` seconds it frees the chunks that all `consumer_count` consumers have acknowledged.
    """

    def __init__(
        self,
        memory_size: int,
        recycle_interval: float,
        base_gpu_id: int,
        consumer_count: int,
        allow_posix_fallback: bool = False,
    ) -> None:
        size, interval, consumers = pool_arguments(memory_size, recycle_interval, consumer_count)
        gpu = validation.non_negative("base_gpu_id", base_gpu_id)
        validation.flag("allow_posix_fallback", allow_posix_fallback)
        super().__init__(partial(create_gpu_region, size, gpu, allow_posix_fallback), interval, consumers)


class HostMemoryPool(MemoryPool):
    """The same pool in host memory, of `memory_size` bytes rounded down to whole pages. It needs no GPU.

    Every `recycle_interval` seconds it frees the chunks that all `consumer_count` consumers have acknowledged.
    """

    def __init__(self, memory_size: int, recycle_interval: float, consumer_count: int) -> None:
        size, interval, consumers = pool_arguments(memory_size, recycle_interval, consumer_count)
        super().__init__(partial(create_host_region, size), interval, consumers)


def _acquire(
    create: Callable[[ExitStack], tuple[Region, Export]],
    pool_id: str,
    secret: str,
    consumer_count: int,
    resources: ExitStack,
) -> _Resources:
    region, export = create(resources)
    table_file = anonymous_file(table_bytes(consumer_count), resources)
    table = ChunkTable(table_file, consumer_count, resources)
    server = Server(pool_id, secret, Grant(export, table_file, consumer_count), resources)
    return _Resources(region, export.sharing, table, Chunks(export.size, table, region.settle), server)
