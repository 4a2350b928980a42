"""The consumer's side: map a pool once, then read and acknowledge its chunks."""

import io
import reprlib
import threading
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from .. import validation
from ._arguments import MAX_CONSUMERS, plain_tensors, timeout_seconds
from ._channel import attach, has_hung_up
from ._errors import ProducerGoneError, StaleHandleError
from ._handle import Handle, require_handle
from ._lifetime import Closable, Lifetime
from ._region import Export, Region, map_file, require_linux
from ._table import ChunkTable
from ._vmm import import_gpu_region


class PoolConsumer(Closable):
    """Consumer `rank` of the pool that `handle` came from. Any of the pool's handles will do, even a stale one.

    `device` is where `read` puts new tensors: by default the current GPU for a CUDA pool, and the CPU for a host pool.
    `timeout` bounds the wait for the producer's answer. Any thread may call any method.
    """

    rank: int
    device: torch.device

    def __init__(
        self, handle: Handle, rank: int, *, device: torch.device | str | None = None, timeout: float = 10.0
    ) -> None:
        require_handle(handle)
        self.rank = validation.bounded("rank", rank, 0, MAX_CONSUMERS - 1)
        target = None if device is None else _usable_device(device)
        timeout = timeout_seconds(timeout)
        require_linux()
        self._pool_id = handle.pool_id
        self._acknowledging = threading.Lock()
        with ExitStack() as resources:
            self._connection, grant = attach(handle, self.rank, timeout, resources)
            self._table = ChunkTable(grant.table, grant.consumer_count, resources)
            self._region = _map(grant.export, target, resources)
            self.device = target or self._region.device
            self._lifetime = Lifetime("consumer", resources.pop_all())

    def read(self, handle: Handle, out: torch.Tensor | Sequence[torch.Tensor] | None = None) -> list[torch.Tensor]:
        """Copy a chunk's tensors out, on the current stream, wait until they are here, and acknowledge the chunk.

        `out` gives tensors of the same dtypes and shapes to copy into. After an error their contents are undefined.
        """
        with self._lifetime:
            self._admit(handle)
            targets = self._allocate(handle) if out is None else _matching(handle, out)
            try:
                self._region.start_read(handle.offset, handle._placements, targets)
            finally:
                self._region.wait()
            self._finish(handle)
        return targets

    def acknowledge(self, handle: Handle) -> None:
        """Let a chunk go without reading it."""
        with self._lifetime:
            self._admit(handle)
            self._finish(handle)

    def _admit(self, handle: Handle) -> None:
        require_handle(handle, self._pool_id)
        if handle.offset + handle.nbytes > self._region.size:
            raise validation.error(
                f"handle names bytes {handle.offset} to {handle.offset + handle.nbytes}, and the pool has "
                f"{self._region.size}"
            )
        if has_hung_up(self._connection):
            raise ProducerGoneError(f"kv-canary: pool {self._pool_id} is closed, or its process has died")
        self._require_unread(handle)

    def _finish(self, handle: Handle) -> None:
        # One step, or a slow thread could put an old generation over another's acknowledgement of the row's next.
        with self._acknowledging:
            self._require_unread(handle)
            self._table.acknowledge(handle, self.rank)

    def _require_unread(self, handle: Handle) -> None:
        if not self._table.is_live(handle):
            raise StaleHandleError(f"kv-canary: chunk {handle.generation} was cancelled or recycled")
        if self._table.is_acknowledged(handle, self.rank):
            raise StaleHandleError(
                f"kv-canary: chunk {handle.generation} was already acknowledged by, or reclaimed from, consumer "
                f"{self.rank}"
            )

    def _allocate(self, handle: Handle) -> list[torch.Tensor]:
        return [torch.empty(place.shape, dtype=place.dtype, device=self.device) for place in handle._placements]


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


def _map(export: Export, target: torch.device | None, resources: ExitStack) -> Region:
    if export.sharing == "host" and isinstance(export.key, io.FileIO):
        return Region(map_file(export.key, export.size), resources)
    if target is not None and target.type == "cuda":
        return import_gpu_region(export, target.index, resources)
    return import_gpu_region(export, torch.cuda.current_device() if torch.cuda.is_available() else 0, resources)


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
    return targets
