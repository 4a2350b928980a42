"""The producer's side: a bounded pool that tensors are published into."""

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch

from .. import validation
from ._arguments import plain_tensors, pool_arguments, timeout_seconds
from ._channel import Grant, Server
from ._handle import TOKEN_BYTES, Handle, require_handle
from ._layout import DTYPE_NAMES, lay_out
from ._ledger import Ledger
from ._lifetime import Closable, Lifetime
from ._region import Export, Region, Sharing, anonymous_file, create_host_region, require_linux
from ._table import ChunkTable, table_bytes
from ._vmm import create_gpu_region

_DRAIN_POLL_SECONDS = 0.001


@dataclass(frozen=True)
class PoolStats:
    """A pool's state at one moment."""

    free_bytes: int
    largest_gap: int
    """The largest chunk that fits now."""
    chunks: int
    attached_consumers: tuple[int, ...]
    lost_consumers: tuple[int, ...]
    """Ranks that attached and have since closed or died."""


class MemoryPool(Closable):
    """What `CudaVmmMemoryPool` and `HostMemoryPool` share; construct one of those. Any thread may call any method."""

    size: int
    """The pool's bytes, after rounding."""
    device: torch.device
    sharing: Sharing
    consumer_count: int

    def __init__(
        self, create: Callable[[ExitStack], tuple[Region, Export]], recycle_interval: float, consumer_count: int
    ) -> None:
        require_linux()
        self._id, self._secret = secrets.token_hex(TOKEN_BYTES), secrets.token_hex(TOKEN_BYTES)
        # Memory mapped in inference mode could not be written outside it.
        with ExitStack() as resources, torch.inference_mode(False):
            self._region, export = create(resources)
            self.size, self.device, self.sharing = export.size, self._region.device, export.sharing
            self.consumer_count = consumer_count
            table_file = anonymous_file(table_bytes(consumer_count), resources)
            self._ledger = Ledger(self.size, ChunkTable(table_file, consumer_count, resources))
            self._server = Server(self._id, self._secret, Grant(export, table_file, consumer_count), resources)
            _start_recycler(self._ledger, recycle_interval, resources)
            self._lifetime = Lifetime("pool", resources.pop_all())

    def publish(self, tensors: torch.Tensor | Sequence[torch.Tensor]) -> Handle:
        """Copy one tensor or several into one chunk, on the current stream, and wait until they are there.

        Raises `PoolFullError` at once if there is no room.
        """
        sources = plain_tensors("tensors", tensors)
        placements, nbytes = lay_out(tuple([(source.dtype, source.shape) for source in sources]))
        if nbytes > self.size:
            raise validation.error(f"tensors take {nbytes} bytes, and the whole pool has {self.size}")
        with self._lifetime:
            reservation = self._ledger.reserve(nbytes)
            try:
                try:
                    self._region.start_write(reservation.offset, placements, sources)
                    # Built while the GPU copies, where it costs no time.
                    described = tuple((DTYPE_NAMES[placement.dtype], placement.shape) for placement in placements)
                    handle = Handle(self._id, self._secret, *reservation, described)
                finally:
                    self._region.wait()
                self._ledger.commit(handle)
            except BaseException:
                self._ledger.abandon(reservation)
                raise
        return handle

    def cancel(self, handle: Handle) -> bool:
        """Free a chunk now; False if it was already gone. Anyone who reads it, or is reading it, gets an error."""
        require_handle(handle, self._id)
        with self._lifetime:
            return self._ledger.cancel(handle)

    def recycle(self) -> int:
        """Free the chunks that every consumer has acknowledged, without waiting for the recycler, and count them."""
        with self._lifetime:
            return self._ledger.recycle()

    def reclaim(self, rank: int) -> int:
        """Acknowledge everything published so far in the name of consumer `rank`, and count the chunks freed."""
        rank = validation.bounded("rank", rank, 0, self.consumer_count - 1)
        with self._lifetime:
            return self._ledger.reclaim(rank)

    def drain(self, timeout: float) -> bool:
        """Wait until every chunk has been acknowledged and freed; False if `timeout` seconds pass first."""
        deadline = time.monotonic() + timeout_seconds(timeout)
        while True:
            self.recycle()
            if not self.stats().chunks:
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(_DRAIN_POLL_SECONDS)

    def stats(self) -> PoolStats:
        with self._lifetime:
            return PoolStats(*self._ledger.usage(), *self._server.ranks())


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
    """The same pool in host memory, of `memory_size` bytes rounded down to whole pages. It needs no GPU."""

    def __init__(self, memory_size: int, recycle_interval: float, consumer_count: int) -> None:
        size, interval, consumers = pool_arguments(memory_size, recycle_interval, consumer_count)
        super().__init__(partial(create_host_region, size), interval, consumers)


def _start_recycler(ledger: Ledger, interval: float, resources: ExitStack) -> None:
    stop = threading.Event()

    def recycle_until_stopped() -> None:
        while not stop.wait(interval):
            ledger.recycle()

    thread = threading.Thread(target=recycle_until_stopped, name="kvcanary-pool-recycler", daemon=True)
    thread.start()
    resources.callback(thread.join)
    resources.callback(stop.set)
