"""What kernels see as `tl` on a CPU. Whatever is not here goes to Triton's interpreter, which is only slower."""

import builtins
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl

from . import memory
from .values import Kind, Value, ask, assigned, elementwise, kind_of, literal

_place = (0, 1)


def __getattr__(name: str) -> Any:
    if callable(found := getattr(tl, name)) and not isinstance(found, type):
        return functools.partial(ask, lambda *arguments, **options: getattr(tl, name)(*arguments, **options))
    return globals().setdefault(name, found)


def enter(program: int, programs: int) -> None:
    global _place
    _place = (program, programs)


def program_id(axis: int) -> Value:
    return Value(np.int32(0 if axis else _place[0]), kind_of(tl.int32))


def num_programs(axis: int) -> Value:
    return Value(np.int32(1 if axis else _place[1]), kind_of(tl.int32))


def debug_barrier() -> None:
    """A program has one thread here."""


static_range = range
pointer_type = functools.cache(tl.pointer_type)


def _operand(value: Any) -> Value:
    return value if type(value) is Value else literal(value)


# Making and shaping


@functools.cache
def arange(start: int, end: int) -> Value:
    return ask(lambda: tl.arange(start, end))


def full(shape: Sequence[int], value: Any, dtype: tl.dtype) -> Value:
    data = assigned(value).to(dtype)
    return Value(np.full(shape, data.data)[()], data.kind)


def zeros(shape: Sequence[int], dtype: tl.dtype) -> Value:
    return full(shape, 0, dtype) if dtype.is_floating() else zeros_like(Value(np.empty(shape), kind_of(dtype)))


def zeros_like(value: Value) -> Value:
    return Value(np.zeros(value.shape, value.kind.numpy)[()], value.kind)


def broadcast_to(value: Value, shape: Sequence[int]) -> Value:
    return Value(np.full(shape, value.data), value.kind)


def reshape(value: Value, shape: Sequence[int]) -> Value:
    return Value(value.data.reshape(shape), value.kind)


def split(value: Value) -> tuple[Value, Value]:
    first, second = value.data.T
    return Value(first.T, value.kind), Value(second.T, value.kind)


def join(first: Value, second: Value) -> Value:
    if first.kind is not second.kind:
        raise ValueError(f"cannot join {first.dtype} and {second.dtype}")
    return Value(np.stack(np.broadcast_arrays(first.data, second.data), -1), first.kind)


def gather(value: Value, index: Value, axis: int) -> Value:
    if np.count_nonzero(index.data < 0):
        raise IndexError("a negative index in gather")
    return Value(np.take_along_axis(value.data, index.data, axis), value.kind)


def multiple_of(value: Value, multiples: Any) -> Value:
    """The compiler trusts this, and loads whole vectors where it says that runs of pointers are aligned."""
    if value.kind.target and value.shape:
        return Value(value.data, _aligned(value.kind, int(np.ravel(multiples)[-1])))
    return value


@functools.cache
def _aligned(kind: Kind, alignment: int) -> Kind:
    return Kind(kind.triton, alignment=alignment)


# Arithmetic

minimum = elementwise(lambda x, y: tl.minimum(x, y), np.minimum)
maximum = elementwise(lambda x, y: tl.maximum(x, y), np.maximum)
_chosen: dict[tuple[Kind, Kind], Kind] = {}


def cdiv(x: Any, divisor: Any) -> Any:
    return (x + (divisor - 1)) // divisor


def where(condition: Any, x: Any, y: Any) -> Value:
    condition, x, y = _operand(condition), _operand(x), _operand(y)
    if (kind := _chosen.get((x.kind, y.kind))) is None:
        result = ask(lambda *operands: tl.where(*operands), condition, x, y)
        if not result.dtype.is_floating():
            _chosen[x.kind, y.kind] = result.kind
        return result
    return Value(np.where(condition.data, kind.numpy(x.data), kind.numpy(y.data))[()], kind)


def _along_an_axis(name: str, function: Callable[..., Any], whole: int | None) -> Callable[..., Value]:
    kinds: dict[Kind, Kind] = {}

    def slow(*arguments: Any, **options: Any) -> Any:
        return getattr(tl, name)(*arguments, **options)

    def apply(value: Value, axis: int | None = whole, **options: Any) -> Value:
        if options or not value.dtype.is_int():
            return ask(slow, value, axis, **options)
        if (kind := kinds.get(value.kind)) is None:
            kind = kinds[value.kind] = ask(slow, zeros_like(value), axis).kind
        return Value(function(value.data, axis, kind.numpy), kind)

    return apply


sum = _along_an_axis("sum", np.add.reduce, None)
max = _along_an_axis("max", np.maximum.reduce, None)
min = _along_an_axis("min", np.minimum.reduce, None)
cumsum = _along_an_axis("cumsum", np.add.accumulate, 0)


# Memory. Hints about caches and ordering mean nothing to one thread.


def _cast_for(pointer: Value, value: Any) -> Value:
    target, value = pointer.kind.target, assigned(value)
    assert target is not None
    return value.to(target.triton) if target.floating else value


def load(pointer: Value, mask: Any = None, other: Any = None, **hints: Any) -> Value:
    if mask is None and other is not None:
        raise ValueError("`other` needs a mask")
    return memory.load(pointer, mask, _cast_for(pointer, 0 if other is None else other))


def store(pointer: Value, value: Any, mask: Any = None, **hints: Any) -> None:
    memory.store(pointer, _cast_for(pointer, value), mask)


def _atomic(combine: Callable[[Any, Any], Any]) -> Callable[..., Value]:
    return lambda pointer, value, mask=None, **hints: memory.update(combine, pointer, _cast_for(pointer, value), mask)


atomic_add, atomic_and, atomic_or = _atomic(operator.add), _atomic(operator.and_), _atomic(operator.or_)
atomic_min, atomic_max, atomic_xchg = _atomic(builtins.min), _atomic(builtins.max), _atomic(lambda old, new: new)
