"""Loads and stores at raw addresses. What would fault on a GPU, or reach a guard band, raises."""

import functools
from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from .values import Value

_any_bits = np.bitwise_or.reduce


class StrayAccess(AssertionError):
    """A kernel used an address that it must not."""


class Fence:
    """Ranges of addresses, which do not overlap, that no kernel may touch."""

    def __init__(self) -> None:
        self._ends: list[int] = []
        self._array = np.zeros(0, dtype=np.uint64)

    def add(self, start: int, end: int) -> None:
        self._ends = sorted([*self._ends, start, end])
        self._array = np.array(self._ends, dtype=np.uint64)

    @contextmanager
    def enforced(self) -> Iterator[None]:
        global _fence
        outer, _fence = _fence, self
        try:
            yield
        finally:
            _fence = outer


_fence = Fence()


@functools.cache
def _everything(numpy: type) -> np.ndarray:
    """All of memory but its first element: NumPy takes no array at address 0."""
    dtype = np.dtype(numpy)
    layout = {"version": 3, "typestr": dtype.str, "data": (dtype.itemsize, False), "shape": (1 << 56,)}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def _checked(addresses: Any, size: int) -> Any:
    """Their indices in `_everything`."""
    if not addresses.ndim:
        stray, misaligned = bisect(_fence._ends, address := int(addresses)) & 1, address % size
        indices = address // size - 1
    else:
        stray = _any_bits(_fence._array.searchsorted(addresses, "right"), None) & 1
        misaligned, indices = (
            int(_any_bits(addresses, None)) % size,
            (addresses.view(np.int64) >> size.bit_length() - 1) - 1,
        )
    if stray or misaligned:
        raise StrayAccess("a kernel reached outside its buffers" if stray else "a kernel used a misaligned address")
    return indices


def _spread(data: Any, shape: tuple[int, ...], numpy: type) -> np.ndarray:
    spread: np.ndarray = np.empty(shape, dtype=numpy)
    spread[...] = numpy(data)
    return spread


def _lanes(pointer: Value, mask: Any) -> tuple[Any, ...]:
    """The addresses, and a mask of their shape or a single one."""
    addresses, mask = pointer.data, mask.data if type(mask) is Value else np.bool_(mask is None or mask)
    if mask.dtype != np.bool_ or (mask.ndim and not addresses.ndim):
        raise ValueError("a mask must be boolean, and a single pointer takes a single one")
    if mask.ndim and mask.shape != addresses.shape:
        shape = np.broadcast(addresses, mask).shape
        addresses, mask = _spread(addresses, shape, np.uint64), _spread(mask, shape, np.bool_)
    if pointer.kind.alignment and np.count_nonzero((addresses * mask)[..., 0] & (pointer.kind.alignment - 1)):
        raise StrayAccess("a kernel used a misaligned address")
    return addresses, mask


def load(pointer: Value, mask: Any, other: Value) -> Value:
    kind, (addresses, mask) = pointer.kind.target, _lanes(pointer, mask)
    assert kind is not None
    if (active := np.count_nonzero(mask) if mask.ndim else bool(mask)) == mask.size:
        return Value(_everything(kind.numpy)[_checked(addresses, kind.size)], kind)
    data = _spread(other.data, addresses.shape, kind.numpy)
    if active:
        data[mask] = _everything(kind.numpy)[_checked(addresses[mask], kind.size)]
    return Value(data[()], kind)


def store(pointer: Value, value: Value, mask: Any) -> None:
    kind, (addresses, mask) = pointer.kind.target, _lanes(pointer, mask)
    assert kind is not None
    data = _spread(value.data, addresses.shape, kind.numpy)
    _everything(kind.numpy)[_checked(addresses[mask].ravel(), kind.size)] = data[mask].ravel()


def update(combine: Callable[[Any, Any], Any], pointer: Value, value: Value, mask: Any) -> Value:
    """An atomic operation, one lane after another. Returns what each lane found."""
    kind, (addresses, mask) = pointer.kind.target, _lanes(pointer, mask)
    assert kind is not None
    memory, found = _everything(kind.numpy), []
    indices = _checked(addresses[mask].ravel(), kind.size).tolist()
    for index, operand in zip(indices, _spread(value.data, addresses.shape, kind.numpy)[mask].ravel(), strict=True):
        found.append(memory[index])
        memory[index] = combine(found[-1], operand)
    data = np.zeros(addresses.shape, dtype=kind.numpy)
    data[mask] = np.array(found, dtype=kind.numpy).reshape(data[mask].shape)
    return Value(data[()], kind)
