"""Where the tensors of one chunk lie inside it."""

import functools
import hashlib
from typing import NamedTuple

import torch

ALIGNMENT = 256  # what cudaMalloc guarantees, so that kernels take their vectorised paths
MAX_TENSORS = 4096
MAX_DIMS = 24

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for family in (
        ("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        ("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
        ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"),
    )
    for name in family
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Placement(NamedTuple):
    """A contiguous tensor, `start` bytes into its chunk."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int


# Each handle that arrives is laid out, and an engine sends the same few shapes again and again.
@functools.lru_cache(maxsize=32)
def lay_out(tensors: tuple[tuple[torch.dtype, tuple[int, ...]], ...]) -> tuple[tuple[Placement, ...], int]:
    """Place tensors one after another. Also gives the chunk's size, which is never zero."""
    placements = []
    end = 0
    for dtype, shape in tensors:
        strides = []
        numel = 1
        for extent in reversed(shape):
            strides.append(numel)
            numel *= extent
        placements.append(Placement(dtype, tuple(shape), tuple(reversed(strides)), end))
        end += -(-numel * dtype.itemsize // ALIGNMENT) * ALIGNMENT
    return tuple(placements), max(end, ALIGNMENT)


def layout_digest(offset: int, tensors: tuple[tuple[str, tuple[int, ...]], ...]) -> int:
    """A signed 64-bit summary of a chunk's place, dtypes and shapes, the same in every process."""
    digest = hashlib.blake2b(repr((offset, tensors)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
