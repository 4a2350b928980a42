"""Validates a batch's tensors quickly, and notices when one is later resized, rebound or freed."""

import torch

from .validation import INDEX_DTYPES

_WIDTHS = {dtype: dtype.itemsize for dtype in INDEX_DTYPES}


class Footprint:
    """Where some vectors and tables lay when they were validated."""

    __slots__ = ("_places", "_tables", "_vectors", "key")

    def __init__(self, vectors: list[torch.Tensor], tables: list[torch.Tensor], places: list[object] | None = None):
        self._vectors, self._tables = vectors, tables
        self._places = places or self._look()
        self.key = (places is None, *self._places)  # the two ways of validating list the vectors in different orders

    def holds(self) -> bool:
        return self._places == self._look()

    def _look(self) -> list[object]:
        places: list[object] = []
        for table in self._tables:
            places += table.data_ptr(), table.shape, table.stride()
        for vector in self._vectors:
            places += vector.data_ptr(), vector.numel()
        return places


def holds_pairs(carried: torch.Tensor) -> bool:
    """Whether a 3-D tensor of int64 can be read 16 bytes at a time."""
    return carried.numel() > 0 and carried.shape[2] == 2 and carried.is_contiguous() and not carried.data_ptr() % 16


def if_plainly_valid(
    groups: list[list[torch.Tensor]], table: torch.Tensor, carried: torch.Tensor | None
) -> Footprint | None:
    """One pass for the usual case, since a batch is built on every forward. The vectors of a group are equally long.

    It words no error: None leaves the verdict to `validation`.
    """
    if type(table) is not torch.Tensor:
        return None
    try:
        device, address, strides = table.device, table.data_ptr(), table.stride()
        if len(strides) != 2 or strides[1] != 1 or not address or address % _WIDTHS[table.dtype]:
            return None
        places: list[object] = [address, table.shape, strides]
        tables, vectors = [table], []
        if carried is not None:
            if type(carried) is not torch.Tensor or carried.ndim != 3 or carried.dtype is not torch.int64:
                return None
            if not (carried.device == device and carried.data_ptr() and holds_pairs(carried)):
                return None
            tables.append(carried)
            places += carried.data_ptr(), carried.shape, carried.stride()
        for group in groups:
            length = None
            for vector in group:
                if type(vector) is not torch.Tensor or vector.stride() != (1,) or vector.device != device:
                    return None
                address, size = vector.data_ptr(), vector.numel()
                if not (address and size) or address % _WIDTHS[vector.dtype] or size != (length := length or size):
                    return None
                places += address, size
            vectors += group
    except (KeyError, RuntimeError):  # another dtype, or a tensor with no strides or storage
        return None
    return Footprint(vectors, tables, places)
