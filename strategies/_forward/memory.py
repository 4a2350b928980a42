"""Where a case's tensors lie: between guard bands while kernels are judged, or spread over gigabytes."""

import math
import mmap
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from kvcanary.backend import allocator

_BAND_BYTES = 512
_FILLING = 0x5A
# More than this is never filled. On a CPU, only the pages of it that are touched take memory.
_VAST_BYTES = 64 << 20
# Unused addresses before a vast tensor, where an offset that wrapped at 32 bits lands.
_MOAT_BYTES = 1 << 35
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class GuardBands:
    """Puts bands around buffers. `forbid` is told the first address of each on the CPU, and the one past its last."""

    def __init__(self, forbid: Callable[[int, int], None]) -> None:
        self.forbid = forbid
        self.kept: list[torch.Tensor] = []  # so that no address in a band is used again
        self._bands: dict[torch.device, list[torch.Tensor]] = {}

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        memory = torch.full((-(-size // 8) * 8 + 2 * _BAND_BYTES,), _FILLING, dtype=torch.uint8, device=device)
        for band in (memory[:_BAND_BYTES], memory[_BAND_BYTES + size :]):
            self._bands.setdefault(memory.device, []).append(band)
            if device.type == "cpu":
                self.forbid(band.data_ptr(), band.data_ptr() + len(band))
        return memory.view(dtype)[_BAND_BYTES // dtype.itemsize :][: math.prod(shape)].view(shape)

    def are_intact(self) -> bool:
        return all(bool((torch.cat(bands) == _FILLING).all()) for bands in self._bands.values())

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """For what cases build inside the block, and for canaries' own buffers."""
        tokens = _guards.set(self), allocator.set(self._words)
        try:
            yield
        finally:
            _guards.reset(tokens[0])
            allocator.reset(tokens[1])

    def _words(self, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
        if math.prod(shape) * 8 <= _VAST_BYTES:
            return self.allocate(shape, torch.int64, device)
        words = vast(shape, torch.int64, device)
        if device.type == "cpu":
            words.zero_ = lambda: words  # type: ignore[method-assign]  # they are zeros, and a canary would touch them all
        return words


_guards: ContextVar[GuardBands | None] = ContextVar("guards", default=None)


def placed(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A contiguous CPU tensor's values on `device`. Without guards, it may be the tensor itself."""
    if (guards := _guards.get()) is None or not tensor.numel():
        return tensor.to(device)
    return guards.allocate(tuple(tensor.shape), tensor.dtype, device).copy_(tensor)


def vast(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor of which little is used. With no room for it, this raises OutOfMemoryError, and a campaign moves on."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu":
        if size > _VAST_BYTES:
            torch.cuda.empty_cache()
            if size > torch.cuda.mem_get_info(device)[0] // 4:
                raise torch.OutOfMemoryError(f"kv-canary: {size:,} bytes is over a quarter of the GPU's free memory")
        return torch.empty(shape, dtype=dtype, device=device)
    try:
        memory = mmap.mmap(-1, _MOAT_BYTES + size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    except OSError as error:
        raise torch.OutOfMemoryError(f"kv-canary: {size:,} bytes cannot be mapped: {error}") from None
    tensor = torch.frombuffer(memory, dtype=torch.uint8, offset=_MOAT_BYTES).view(dtype).view(shape)
    if guards := _guards.get():
        guards.kept.append(tensor)
        guards.forbid(tensor.data_ptr() - _MOAT_BYTES, tensor.data_ptr())
    return tensor
