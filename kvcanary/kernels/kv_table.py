"""Describes any set of KV views as tables that one kernel launch can walk.

Each view's row is cut into pieces of at most 2 KiB. Pieces whose bytes lie in the same pattern form a family, and
differ only in an address and a key: the layers of a model are usually one family.
"""

import functools
import math

import numpy as np
import torch

from .. import records
from ..backend import Pool
from ..kv_view import KVView
from .arguments import KVArgs

_PIECE_BYTES = 4 * records.PIECE_WORDS

# (flip, mask, any sign) of one element, which is NaN or infinite when (bits ^ flip) has all of `mask` set, and its
# sign bit is set or does not matter.
_NON_FINITE = {
    torch.float32: (0, 0x7F800000, True),
    torch.float16: (0, 0x7C00, True),
    torch.bfloat16: (0, 0x7F80, True),
    torch.float8_e5m2: (0, 0x7C, True),
    torch.float8_e4m3fn: (0, 0x7F, True),
    torch.float8_e5m2fnuz: (0x7F, 0x7F, False),
    torch.float8_e4m3fnuz: (0x7F, 0x7F, False),
    torch.float8_e8m0fnu: (0, 0x7F, False),
}


def _lie_at_in_python(tensors: list[torch.Tensor], addresses: list[int], numbers: list[int]) -> bool:
    return [tensor.data_ptr() for tensor in tensors] == addresses


# GPU builds of torch have this in C++, for their own graphs. A step cannot afford a Python call for each layer.
_lie_at = getattr(torch._C, "_tensors_data_ptrs_at_indices_equal", _lie_at_in_python)


def _finite_test(dtype: torch.dtype | None) -> tuple[int, ...]:
    """Masks that test all the elements of a word at once: adding `carry` to a full mask carries into the sign bit."""
    if dtype not in _NON_FINITE:
        return (0,) * 5
    flip, mask, any_sign = _NON_FINITE[dtype]
    bits = 8 * dtype.itemsize
    top, everywhere = 1 << (bits - 1), 0xFFFFFFFF // ((1 << bits) - 1)
    return tuple(value * everywhere for value in (flip, mask, mask & -mask, top * any_sign, top))


@functools.lru_cache(maxsize=16)
def _cut(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[tuple[int, int, bytes]]:
    """For each piece of a row: its first byte's offset, its unit, and its bytes' offsets from the first."""
    offsets = np.zeros(1, dtype=np.int64)
    for size, stride in zip(shape, strides, strict=True):
        offsets = (offsets[:, None] + np.arange(size, dtype=np.int64) * stride).ravel()
    pieces = []
    for start in range(0, len(offsets), _PIECE_BYTES):
        relative = offsets[start : start + _PIECE_BYTES] - offsets[start]
        unit = next(unit for unit in (16, 4, 1) if _in_units(relative, unit))
        pieces.append((int(offsets[start]), unit, relative.tobytes()))
    return pieces


def _in_units(offsets: np.ndarray, unit: int) -> bool:
    if len(offsets) % unit:
        return False
    groups = offsets.reshape(-1, unit)
    return bool((groups == groups[:, :1] // unit * unit + np.arange(unit)).all())


def _families(views: tuple[KVView, ...], finite: bool, poison: bool) -> dict[tuple, list[tuple[int, int]]]:
    families: dict[tuple, list[tuple[int, int]]] = {}
    for number, view in enumerate(views):
        page_stride, token_stride, *row_strides = view.byte_strides
        pieces = _cut((*view.row_shape, view.element_bytes), (*row_strides, 1))
        keys = records.piece_keys(number, torch.arange(len(pieces), device="cpu")).tolist()
        searched = records.poison_words(view.row_bytes) if poison else 0
        for index, (offset, unit, pattern) in enumerate(pieces):
            address = view.tensor.data_ptr() + offset
            alignment = math.gcd(unit, address, page_stride, token_stride)
            unit = max(fit for fit in (16, 4, 1) if alignment % fit == 0)
            poison_words = min(max(searched - index * records.PIECE_WORDS, 0), records.PIECE_WORDS)
            geometry = (view.page_size, page_stride, token_stride)
            checks = (poison_words, *_finite_test(view.tensor.dtype if finite else None))
            families.setdefault((geometry, unit, pattern, checks), []).append((address, keys[index]))
    return families


class KVTable:
    def __init__(self, pool: Pool, batch: int) -> None:
        """`batch` is how many pieces the kernel takes at a time: it reads that far past the last."""
        rows: list[tuple[int, ...]] = []
        pieces: list[tuple[int, int]] = []
        offsets: list[int] = []
        self.widest = 0  # words in a piece
        for family, members in _families(pool.kv, pool.check_finite, pool.poison).items():
            geometry, unit, pattern, checks = family
            units = np.frombuffer(pattern, dtype=np.int64)[::unit]
            rows.append((len(pieces), len(pieces) + len(members), *geometry, len(offsets), unit, len(units), *checks))
            pieces += members
            offsets += units.tolist()
            self.widest = max(self.widest, -(-len(units) * unit // 4))
        pieces += [(0, 0)] * batch
        self._watched = [view.tensor for view in pool.kv]
        self._addresses = [tensor.data_ptr() for tensor in self._watched]
        self._numbers = list(range(len(pool.kv)))
        self._storages = [tensor.untyped_storage() for tensor in self._watched]  # kept, should a tensor be rebound
        self._tensors = [
            torch.tensor(table, dtype=torch.int64, device=pool.hot.device) for table in (rows, pieces, offsets)
        ]
        families, piece_table, offset_table = (tensor.data_ptr() for tensor in self._tensors)
        self.args = KVArgs(families, len(rows), piece_table, offset_table)

    def is_current(self) -> bool:
        """Whether every tensor still lies where the tables say."""
        return _lie_at(self._watched, self._addresses, self._numbers)
