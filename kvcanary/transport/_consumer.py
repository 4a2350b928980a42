"""The consumer's side: map a pool once, then read and acknowledge its chunks."""

import io
import reprlib
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch

from .. import validation
from ._arguments import MAX_CONSUMERS, plain_tensors, timeout_seconds
from ._channel import attach, has_hung_up
from ._errors import ProducerGoneError, StaleHandleError
from ._handle import Handle, require_handle
from ._lifetime import Closable, Lifetime
from ._region import Region, map_file, require_linux
from ._table import ChunkTable
from ._threads import Mutex
from ._vmm import import_gpu_region


class _ConsumerParts(NamedTuple):
    connection: socket.socket
    table: ChunkTable
    region: Region


class PoolConsumer(Closable):
    """Consumer `rank` of the pool that `handle` came from. Any of the pool's handles will do, even a stale one.

    `device` is where `read` puts new tensors: by default the current GPU for a CUDA pool, and the CPU for a host pool.
    `timeout` bounds the wait for the producer's answer, in seconds. Any thread may call any method.
    """

    _lifetime: Lifetime[_ConsumerParts]

    def __init__(
        self, handle: Handle, rank: int, *, device: torch.device | str | None = None, timeout: float = 10.0
    ) -> None:
        require_handle(handle)
        self._rank = validation.bounded("rank", rank, 0, MAX_CONSUMERS - 1)
        self._device = None if device is None else _usable_device(device)
        timeout = timeout_seconds(timeout)
        require_linux()
        self._pool_id = handle.pool_id
        self._acknowledging = Mutex()
        self._lifetime = Lifetime(self, "consumer", handle.pool_id)
        self._lifetime.start(partial(_acquire, handle, self._rank, _gpu_for(self._device), timeout, self._lifetime))

    @property
    def rank(self) -> int:
        """Which of the pool's consumers this is."""
        return self._rank

    @property
    def device(self) -> torch.device:
        """Where `read` puts new tensors. It may be set to the CPU or any visible GPU."""
        return self._device or self._lifetime.parts.region.device

    @device.setter
    def device(self, device: torch.device | str) -> None:
        self._device = _usable_device(device)

    def read(self, handle: Handle, out: torch.Tensor | Sequence[torch.Tensor] | None = None) -> list[torch.Tensor]:
        """Copy the tensors that `handle` names, on the current stream, wait until they are here, and acknowledge them.

        `out` gives tensors of the same dtypes and shapes to copy into. After an error their contents are undefined.
        """
        return self._lifetime.run(self._read, handle, out)

    def acknowledge(self, handle: Handle) -> None:
        """Let the chunk that `handle` names go without reading it."""
        self._lifetime.run(self._skip, handle)

    def _read(self, handle: Handle, out: torch.Tensor | Sequence[torch.Tensor] | None) -> list[torch.Tensor]:
        _, table, region = self._lifetime.parts
        self._admit(handle)
        targets = self._allocate(handle) if out is None else _matching(handle, out)
        try:
            region.start_read(handle.offset, handle._placements, targets)
            # Done while the GPU copies, where it costs no time. The mapping outlives the producer.
            self._require_producer()
            if out is not None:  # as they were given, subclass and all, unless autograd follows them
                given = (out,) if isinstance(out, torch.Tensor) else out
                targets = [tensor.detach() if tensor.requires_grad else tensor for tensor in given]
        finally:
            region.wait()
        self._acknowledging.run(self._finish, table, handle)
        return targets

    def _skip(self, handle: Handle) -> None:
        self._admit(handle)
        self._require_producer()
        self._acknowledging.run(self._finish, self._lifetime.parts.table, handle)

    def _admit(self, handle: Handle) -> None:
        _, table, region = self._lifetime.parts
        require_handle(handle, self._pool_id)
        if handle.offset + handle.nbytes > region.size:
            raise validation.error(
                f"handle names bytes {handle.offset} to {handle.offset + handle.nbytes}, and the pool has {region.size}"
            )
        try:
            self._require_unread(table, handle)
        except StaleHandleError:
            self._require_producer()
            raise

    def _require_producer(self) -> None:
        if has_hung_up(self._lifetime.parts.connection):
            raise ProducerGoneError(f"kv-canary: pool {self._pool_id} is closed, or its process has died")

    def _finish(self, table: ChunkTable, handle: Handle) -> None:
        # One step, or a slow thread could put an old generation over another's acknowledgement of the row's next.
        self._require_unread(table, handle)
        table.acknowledge(handle, self._rank)

    def _require_unread(self, table: ChunkTable, handle: Handle) -> None:
        if not table.is_live(handle):
            raise StaleHandleError(f"kv-canary: chunk {handle.generation} was cancelled or recycled")
        if table.is_acknowledged(handle, self._rank):
            raise StaleHandleError(
                f"kv-canary: chunk {handle.generation} was already acknowledged by, or reclaimed from, consumer "
                f"{self._rank}"
            )

    def _allocate(self, handle: Handle) -> list[torch.Tensor]:
        device = self.device
        return [torch.empty(place.shape, dtype=place.dtype, device=device) for place in handle._placements]


def _usable_device(device: torch.device | str) -> torch.device:
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is not None and parsed.type == "cpu":
        return parsed
    if parsed is None or parsed.type != "cuda" or (parsed.index or 0) >= torch.cuda.device_count():
        raise validation.error(f"device must be the CPU or a visible CUDA device, got {reprlib.repr(device)}")
    return torch.device("cuda", torch.cuda.current_device()) if parsed.index is None else parsed


def _gpu_for(target: torch.device | None) -> int:
    """The GPU to map a CUDA pool for. The current one is the calling thread's, and a host pool must not start CUDA."""
    if target is not None and target.type == "cuda":
        return target.index
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def _acquire(
    handle: Handle, rank: int, gpu: int, timeout: float, lifetime: Lifetime, resources: ExitStack
) -> _ConsumerParts:
    connection, (export, table_file, consumer_count) = attach(
        handle, rank, timeout, lambda: lifetime.closing, resources
    )
    table = ChunkTable(table_file, consumer_count, resources)
    if export.sharing == "host" and isinstance(export.key, io.FileIO):
        return _ConsumerParts(connection, table, Region(map_file(export.key, export.size), resources))
    return _ConsumerParts(connection, table, import_gpu_region(export, gpu, resources))


def _matching(handle: Handle, out: torch.Tensor | Sequence[torch.Tensor]) -> list[torch.Tensor]:
    targets = plain_tensors("out", out)
    if len(targets) != len(handle.tensors):
        raise validation.error(f"out length must be {len(handle.tensors)}, got {len(targets)}")
    for index, (target, place) in enumerate(zip(targets, handle._placements, strict=True)):
        if target.dtype != place.dtype or target.shape != place.shape:
            raise validation.error(
                f"out[{index}] must be {place.dtype} of shape {place.shape}, got {target.dtype} of shape "
                f"{tuple(target.shape)}"
            )
        if not target.is_contiguous() and any(
            extent > 1 and not stride for extent, stride in zip(place.shape, target.stride(), strict=True)
        ):
            raise validation.error(f"out[{index}] must not be expanded, since its elements would share memory")
    return targets
