"""Describes any set of KV views as tables that one kernel launch can walk.

Each view's row is cut into pieces of at most 2 KiB. Pieces whose bytes lie in the same pattern form a family, and
differ only in an address and a key: the layers of a model are usually one family.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch

from .. import records
from ..backend import SIGNED_ZERO_DTYPES, CanaryState
from ..kv_view import KVView
from ..records import sampled_elements
from ..splitmix import signed
from .arguments import KVArgs
from .tuning import Tuning

_PIECE_BYTES = 4 * records.PIECE_WORDS
_PLAIN = np.arange(_PIECE_BYTES, dtype=np.int64).tobytes()  # the pattern of a whole piece in one stretch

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
    return tuple(value * everywhere for value in (flip, mask, mask & -mask, top if any_sign else 0, top))


def cut_row(view: KVView, sampled: bool = False) -> list[tuple[int, int, bytes]]:
    """For each piece of a row or of its sample: its first byte's offset, its unit, and its bytes' offsets from that."""
    strides = view.byte_strides[len(view.byte_strides) - len(view.row_shape) :]
    return _cut((*view.row_shape, view.element_bytes), (*strides, 1), sampled)


@functools.lru_cache(maxsize=16)
def _cut(shape: tuple[int, ...], strides: tuple[int, ...], sampled: bool) -> list[tuple[int, int, bytes]]:
    size, sample = math.prod(shape), sampled_elements(math.prod(shape), 1) if sampled else None

    def offsets_of(numbers: np.ndarray) -> np.ndarray:
        return np.array(strides, dtype=np.int64) @ np.stack(np.unravel_index(numbers, shape))

    # A state can have tens of thousands of pieces, nearly all of which lie in one stretch of memory.
    together = 1
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent > 1 and stride != together:
            break
        together *= extent
    starts = np.arange(0, size if sample is None else len(sample), _PIECE_BYTES)
    firsts = offsets_of(starts if sample is None else sample.numpy()[starts]).tolist()
    pieces, patterns = [], {_PLAIN: (16, _PLAIN)}
    for start, first in zip(starts.tolist(), firsts, strict=True):
        pattern = _PLAIN
        if sample is not None or start % together + _PIECE_BYTES > together:
            end = start + _PIECE_BYTES
            relative = (
                offsets_of(np.arange(start, min(end, size)) if sample is None else sample.numpy()[start:end]) - first
            )
            if (pattern := relative.astype(np.int64).tobytes()) not in patterns:
                patterns[pattern] = (next(unit for unit in (16, 4, 1) if _in_units(relative, unit)), pattern)
        pieces.append((first, *patterns[pattern]))
    return pieces


def _in_units(offsets: np.ndarray, unit: int) -> bool:
    if len(offsets) % unit:
        return False
    groups = offsets.reshape(-1, unit)
    return bool((groups == groups[:, :1] // unit * unit + np.arange(unit)).all())


class _Geometry(NamedTuple):
    """How a view's slots lie. The fields are in the order of a family's row in `const`."""

    page_size: int
    page_stride: int
    token_stride: int
    inner_size: int
    outer_jump: int


class _Family(NamedTuple):
    geometry: _Geometry
    unit: int
    pattern: bytes  # the offsets of a piece's bytes from its first, as int64
    checks: tuple[int, ...]  # the words of its row in `const`, from POISON_WORDS on


def _geometry_of(view: KVView) -> _Geometry:
    if not isinstance(view.token_dim, tuple):
        page_stride, token_stride, *_ = view.byte_strides
        return _Geometry(view.page_size, page_stride, token_stride, view.inner_size, outer_jump=0)
    page_stride, outer_stride, token_stride, *_ = view.byte_strides
    jump = outer_stride - view.inner_size * token_stride if view.inner_size < view.page_size else 0
    return _Geometry(view.page_size, page_stride, token_stride, view.inner_size, jump)


def _magnitude_bits(dtype: torch.dtype) -> int:
    """The bits of 8 bytes of such elements that are 0 in every spelling of zero."""
    if dtype not in SIGNED_ZERO_DTYPES:
        return -1
    bits = 8 * dtype.itemsize
    return signed(~sum(1 << sign for sign in range(bits - 1, 64, bits)))


def _families(pool: CanaryState, sampled: bool, first_view: int) -> dict[_Family, list[tuple[int, int]]]:
    """The address and the key of each piece, by family."""
    families: dict[_Family, list[tuple[int, int]]] = {}
    for number, view in enumerate(pool.kv[first_view:], first_view):
        geometry, pieces, first = _geometry_of(view), cut_row(view, sampled), view.tensor.data_ptr()
        tests = (*_finite_test(view.dtype if pool.check_finite else None), _magnitude_bits(view.dtype.to_real()))
        keys = records.piece_keys(number, torch.arange(len(pieces), device="cpu")).tolist()
        row_bytes = sum(len(pattern) for _, _, pattern in pieces) // 8
        searched = records.poison_words(row_bytes) if pool.poison else 0
        for index, (offset, unit, pattern) in enumerate(pieces):
            address = first + offset
            alignment = math.gcd(unit, address, geometry.page_stride, geometry.token_stride, geometry.outer_jump)
            unit = max(fit for fit in (16, 4, 1) if alignment % fit == 0)
            poison_words = min(max(searched - index * records.PIECE_WORDS, 0), records.PIECE_WORDS)
            family = _Family(geometry, unit, pattern, (poison_words, *tests))
            families.setdefault(family, []).append((address, keys[index]))
    return families


class TensorAddresses:
    """Where some tensors lay when a table of their addresses was made."""

    def __init__(self, views: tuple[KVView, ...]) -> None:
        self._watched = [view.tensor for view in views]
        self._addresses = [tensor.data_ptr() for tensor in self._watched]
        self._numbers = list(range(len(views)))
        self._storages = [tensor.untyped_storage() for tensor in self._watched]  # kept, should a tensor be rebound

    def is_current(self) -> bool:
        return _lie_at(self._watched, self._addresses, self._numbers)


class KVTable(TensorAddresses):
    """`args` and `parts` describe the same bytes. The second cuts the families up, for many programs to share."""

    def __init__(self, pool: CanaryState, tuning: Tuning, sampled: bool = False, first_view: int = 0) -> None:
        """It leaves out the views before `first_view`."""
        super().__init__(pool.kv)
        families: list[tuple[int, ...]] = []
        parts: list[tuple[int, ...]] = []
        pieces: list[tuple[int, int]] = []
        offsets: list[int] = []
        self.widest = 0  # words in a piece
        for family, members in _families(pool, sampled, first_view).items():
            units = np.frombuffer(family.pattern, dtype=np.int64)[:: family.unit]
            begin, end, size = len(pieces), len(pieces) + len(members), tuning.part_pieces
            shared = (*family.geometry, len(offsets), family.unit, len(units), *family.checks)
            families.append((begin, end, *shared))
            parts += [(start, min(start + size, end), *shared) for start in range(begin, end, size)]
            pieces += members
            offsets += units.tolist()
            self.widest = max(self.widest, -(-len(units) * family.unit // 4))
        # A kernel takes several pieces at a time, and so loads the addresses of some past the last.
        pieces += [(0, 0)] * max(tuning.kv_batch, tuning.state_batch * tuning.state_split)

        tables = [np.array(table, dtype=np.int64).reshape(-1) for table in (families, pieces, offsets, parts)]
        self._words = torch.from_numpy(np.concatenate(tables)).to(pool.hot.device)
        addresses = [table.data_ptr() for table in self._words.split([len(table) for table in tables])]
        families_address, pieces_address, offsets_address, parts_address = addresses
        words = (parts_address - families_address) // 8
        self.args = KVArgs(families_address, len(families), pieces_address, offsets_address, words)
        self.parts = self.args._replace(families=parts_address, num_families=len(parts))
