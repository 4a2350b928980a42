"""A pool's memory as one process sees it, and the host's way of sharing it."""

import io
import mmap
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Literal, NamedTuple

import torch

from .. import validation
from ._descriptors import own_descriptor
from ._errors import TransportError
from ._layout import DTYPES, Placement

Sharing = Literal["fabric", "posix_fd", "host"]


class Export(NamedTuple):
    """What another process needs to map a region: a descriptor, or the bytes of a FABRIC handle."""

    sharing: Sharing
    size: int
    key: io.FileIO | bytes


class Region:
    """Copies tensors into and out of mapped memory. No view of the memory leaves it, so none outlives the mapping.

    Only the GPU that a region was mapped for may touch it: enabling peer access, as PyTorch does, covers no memory of
    the virtual memory API. PyTorch runs a copy between GPUs on the source's, and picks the call for memory of its own.
    So what comes from another GPU, or goes to one, passes through an ordinary tensor on the region's.
    """

    def __init__(self, memory: torch.Tensor, resources: ExitStack) -> None:
        self.size = memory.numel()
        self.device = memory.device
        self._gpu = memory.get_device()  # negative on the host
        self._typed = {dtype: memory.view(dtype) for dtype in DTYPES.values()}
        resources.callback(self._typed.clear)

    def start_write(self, offset: int, placements: Sequence[Placement], tensors: Sequence[torch.Tensor]) -> None:
        for placement, tensor in zip(placements, tensors, strict=True):
            is_foreign = 0 <= self._gpu != tensor.get_device() >= 0
            self._view(offset, placement).copy_(tensor.to(self.device) if is_foreign else tensor)

    def start_read(self, offset: int, placements: Sequence[Placement], tensors: Sequence[torch.Tensor]) -> None:
        for placement, tensor in zip(placements, tensors, strict=True):
            is_foreign = 0 <= self._gpu != tensor.get_device() >= 0
            tensor.copy_(self._view(offset, placement).clone() if is_foreign else self._view(offset, placement))

    def wait(self) -> None:
        """Return once this thread's copies have finished.

        PyTorch orders a copy between two GPUs on the current streams of both, and completes one to or from the host
        before it returns, so the region's own stream is the only one to wait for.
        """
        if self._gpu >= 0:
            torch.cuda.current_stream(self._gpu).synchronize()

    def settle(self) -> None:
        """Return once every thread's copies have finished, on any stream. A GPU that has failed copies no more."""
        if self._gpu >= 0:
            with suppress(RuntimeError):
                torch.cuda.synchronize(self._gpu)

    def _view(self, offset: int, placement: Placement) -> torch.Tensor:
        dtype, shape, strides, start = placement
        view = self._typed[dtype].as_strided(shape, strides, (offset + start) // dtype.itemsize)
        if type(view) is not torch.Tensor:
            raise TransportError(f"kv-canary: nothing can be copied in a mode that makes a {type(view).__name__}")
        return view


def round_down(memory_size: int, granularity: int) -> int:
    if memory_size < granularity:
        raise validation.error(f"memory_size must be at least one granule of {granularity} bytes, got {memory_size}")
    return memory_size - memory_size % granularity


def require_linux() -> None:
    if sys.platform != "linux":
        raise TransportError(f"kv-canary: the transport needs Linux, and this is {sys.platform}")


def anonymous_file(size: int, resources: ExitStack) -> io.FileIO:
    """Zeroed memory with no name in any file system, so that a killed process leaves nothing behind."""
    file = own_descriptor(os.memfd_create("kvcanary"), resources)
    os.ftruncate(file.fileno(), size)
    return file


def map_file(file: io.FileIO, size: int) -> torch.Tensor:
    """The file's bytes. The mapping needs no descriptor, and lasts as long as the tensor and its views."""
    try:
        return torch.from_file(
            f"/proc/self/fd/{file.fileno()}", shared=True, size=size, dtype=torch.uint8, device="cpu"
        )
    except RuntimeError as error:
        raise TransportError(f"kv-canary: cannot map {size} bytes of shared memory: {error}") from error


def create_host_region(memory_size: int, resources: ExitStack) -> tuple[Region, Export]:
    size = round_down(memory_size, mmap.PAGESIZE)
    file = anonymous_file(size, resources)
    return Region(map_file(file, size), resources), Export("host", size, file)
