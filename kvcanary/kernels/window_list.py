"""Lists the slots in each request's window, through an engine's slot mapping. `serving.windows` has the twin."""

from collections.abc import Callable

import torch
import triton.language as tl

from . import launch
from .arguments import I32, I64, Indices, Words, indices
from .launch import Kernel, jit
from .primitives import load_index

_TILE = 1024


@jit
def _span(
    prefix_lens: tl.tensor, extend_lens: tl.tensor, request: tl.tensor, mask: tl.tensor, reach: I32, width: I64
) -> tuple[tl.tensor, tl.tensor]:
    """The oldest position that each request reads, and how many there are up to its last new one."""
    prefix, extend = load_index(prefix_lens, request, mask), load_index(extend_lens, request, mask)
    oldest = tl.maximum(prefix - reach, 0)
    sound = (prefix >= 0) & (prefix <= width) & (extend >= 0) & (extend <= width - prefix)
    return oldest, tl.where(sound, prefix + extend - oldest, 0)


@Kernel
def window_list_kernel(
    rows: Indices,
    prefix_lens: Indices,
    extend_lens: Indices,
    table: Indices,
    height: I64,
    width: I64,
    row_stride: I64,
    mapping: Indices,
    mapped: I64,
    reach: I32,
    bounds: Words,
    slots: Words,
    room: I64,
    TILE: tl.constexpr,
) -> None:
    request, lane = tl.program_id(0), tl.arange(0, TILE)
    earlier, start = tl.zeros([TILE], tl.int64), 0
    while start < request:
        _oldest, lengths = _span(prefix_lens, extend_lens, start + lane, start + lane < request, reach, width)
        earlier += lengths
        start += TILE
    begin, row = tl.sum(earlier), load_index(rows, request, request >= 0)
    oldest, length = _span(prefix_lens, extend_lens, request, request >= 0, reach, width)
    tl.store(bounds + request + 1, begin + length)
    length, start = tl.minimum(length, room - begin), 0
    while start < length:
        index = start + lane
        inside = (index < length) & (row >= 0) & (row < height)
        entry = load_index(table, row * row_stride + oldest + index, inside)
        inside &= (entry >= 0) & (entry < mapped)
        tl.store(slots + begin + index, tl.where(inside, load_index(mapping, entry, inside), -1), index < length)
        start += TILE


def lister(
    table: torch.Tensor, mapping: torch.Tensor, reach: int, bounds: torch.Tensor, slots: torch.Tensor
) -> Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]:
    """The caller keeps these tensors alive, and where they are."""
    (run,) = launch.load([window_list_kernel.variant(TILE=_TILE)], slots.device)
    stream = launch.stream_getter(slots.device)
    fixed = (indices(table), *table.shape, table.stride(0), indices(mapping), len(mapping), reach)
    fixed += (bounds.data_ptr(), slots.data_ptr(), len(slots))
    return lambda rows, prefix, extend: run(rows.numel(), stream(), *map(indices, (rows, prefix, extend)), *fixed)
