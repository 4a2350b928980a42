"""Caches whose pages lie past number 65,535 and past element 2 ** 32, in a few megabytes of memory.

All that lies before those pages reads as zeros. So do 2 ** 31 elements before the cache itself, so that an offset which
wraps below 0 gives a wrong result and not a crash.
"""

import functools
import math
import mmap
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from kvcanary import environment

from .calling import CannotRun, WrongResult

_LEAD = 1 << 31
_MAX_ELEMENTS = 1 << 34
_MAP_NORESERVE = 0x4000
_CHUNK = 64 << 20
_ALIGNMENT = 256
# What a kernel may allocate while it has a far cache, the smallest of which has 4 GiB.
_HEADROOM = 3 << 30

FAR_ADVICE = "the pages lie past element 2 ** 32, where a narrow index overflows"


class NoFarPages(Exception):
    """The probe cannot be run on this machine, or on this kernel."""


def pages_to_skip(page_elements: int) -> int:
    return max(-(-(1 << 32) // page_elements), min(1 << 16, _MAX_ELEMENTS // page_elements))


def far_cache(pages: torch.Tensor, skipped: int, side: int) -> torch.Tensor:
    """A cache that has `skipped` pages of zeros, and then `pages`. The last one of this `side` may be overwritten."""
    before = (_LEAD + skipped * math.prod(pages.shape[1:])) * pages.itemsize
    if pages.is_cuda:
        shift = before % _ALIGNMENT  # which keeps the start of the cache aligned
        zeros, tail = (max(_CHUNK, 1 << (size - 1).bit_length()) for size in (before, shift + pages.nbytes))
        memory = _gpu_memory(pages.device, zeros, tail, side)
        memory[zeros - _CHUNK : zeros + shift].zero_()  # a faulty kernel may have written there
        memory = memory[zeros + shift - before : zeros + shift + pages.nbytes]
    else:
        memory = _lazy_memory(before + pages.nbytes)
    memory[before:] = pages.view(torch.uint8).flatten()
    return memory[_LEAD * pages.itemsize :].view(pages.dtype).view(-1, *pages.shape[1:])


def _lazy_memory(size: int) -> torch.Tensor:
    if sys.platform != "linux":
        raise NoFarPages("it needs Linux")
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    except OSError as error:
        raise NoFarPages(f"{size >> 30} GiB of addresses cannot be reserved: {error.strerror}") from None
    return torch.frombuffer(memory, dtype=torch.uint8)


def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise NoFarPages("on a GPU it needs cuda-bindings, which the extra [transport] brings") from None
    return driver


def _cuda(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), name)(*arguments)
    if status != _driver().CUresult.CUDA_SUCCESS:
        raise NoFarPages(f"{name} failed with {status.name}")
    return results[0] if results else None


def _located(description: Any, gpu: int) -> Any:
    description.location.type = _driver().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    description.location.id = gpu
    return description


def _allocate(gpu: int, size: int) -> Any:
    properties = _located(_driver().CUmemAllocationProp(), gpu)
    properties.type = _driver().CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    return _cuda("cuMemCreate", size, properties, 0)


_chunk_of_zeros = functools.cache(lambda gpu: _allocate(gpu, _CHUNK))


def _map(gpu: int, zeros: int, tail: int) -> int:
    """The address of one chunk mapped again and again over `zeros` bytes, and then of `tail` bytes of their own."""
    chunk, address = _chunk_of_zeros(gpu), int(_cuda("cuMemAddressReserve", zeros + tail, 0, 0, 0))
    _cuda("cuMemMap", address + zeros, tail, 0, _allocate(gpu, tail), 0)
    for offset in range(0, zeros, _CHUNK):
        _cuda("cuMemMap", address + offset, _CHUNK, 0, chunk, 0)
    access = _located(_driver().CUmemAccessDesc(), gpu)
    access.flags = _driver().CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    _cuda("cuMemSetAccess", address, zeros + tail, [access], 1)
    return address


@functools.cache  # for good, since mapping is slow; the sizes are powers of two, so there are few
def _gpu_memory(device: torch.device, zeros: int, tail: int, side: int) -> torch.Tensor:
    if torch.version.hip:
        raise NoFarPages("on a GPU it needs CUDA")
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # which makes the context current in this thread
        address = _map(device.index, zeros, tail)
    interface = {"shape": (zeros + tail,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


@contextmanager
def _little_memory(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        fraction = torch.cuda.get_per_process_memory_fraction(device)
        total = torch.cuda.get_device_properties(device).total_memory
        allowed = (torch.cuda.memory_reserved(device) + _HEADROOM) / total
        torch.cuda.set_per_process_memory_fraction(min(fraction, allowed), device)
        undo = functools.partial(torch.cuda.set_per_process_memory_fraction, fraction, device)
    else:
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        allowed = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE + _HEADROOM
        resource.setrlimit(resource.RLIMIT_AS, (allowed if soft < 0 else min(soft, allowed), hard))
        undo = functools.partial(resource.setrlimit, resource.RLIMIT_AS, (soft, hard))  # type: ignore[arg-type]
    try:
        yield
    finally:
        undo()


def launch_far(launch: Callable[[], Any], device: torch.device) -> Any:
    """A kernel that copies or converts the whole cache would fill the machine, so it is stopped."""
    try:
        with _little_memory(device):
            return launch()
    except (NotImplementedError, CannotRun) as error:
        raise NoFarPages(f"the kernel cannot take so large a cache: {error}") from None
    except Exception as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise NoFarPages("the kernel needs memory in proportion to the whole cache") from None
        if environment.cuda_context_lost():
            raise
        raise WrongResult("far", f"with pages past element 2 ** 32, the kernel raised {error!r}") from error
