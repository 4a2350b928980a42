"""Triton's tensors as NumPy values. Triton decides each operation's type, once for each pair of operand types."""

import dataclasses
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


class Kind:
    """An element type. Each Python number has a kind of its own, since Triton types it by its value."""

    def __init__(self, triton: tl.dtype, literal: int | None = None, alignment: int = 0) -> None:
        self.triton, self.literal = triton, literal
        self.alignment = alignment  # promised of the first of each run of pointers
        self.numpy: Any = interpreter._get_np_dtype(triton).type
        self.floating: bool = triton.is_floating()
        self.size = np.dtype(self.numpy).itemsize
        self.target = kind_of(triton.element_ty) if triton.is_ptr() else None  # what it points at
        self.casts: dict[str, Kind] = {}  # those that NumPy can do, by the name of the type


_kinds: dict[str, Kind] = {}


def kind_of(dtype: tl.dtype) -> Kind:
    return _kinds.get(dtype.name) or _kinds.setdefault(dtype.name, Kind(dtype))


class Value:
    """`data` is a NumPy scalar or array, and is never changed in place."""

    __slots__ = ("data", "kind")

    def __init__(self, data: Any, kind: Kind) -> None:
        self.data = data
        self.kind = kind

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def dtype(self) -> tl.dtype:
        return self.kind.triton

    def to(self, dtype: tl.dtype, **options: Any) -> "Value":
        if options or (kind := self.kind.casts.get(dtype.name)) is None:
            result = ask(lambda value: value.to(dtype, **options), self)
            if not (options or dtype.is_floating() or self.dtype.is_floating()):
                self.kind.casts[dtype.name] = result.kind
            return result
        return self if kind is self.kind else Value(kind.numpy(self.data), kind)

    def __bool__(self) -> bool:
        return bool(self.data)

    def __index__(self) -> int:
        return int(self.data)

    def __getitem__(self, slices: Any) -> "Value":
        return Value(self.data[slices], self.kind)

    def __invert__(self) -> "Value":
        return Value(~self.data, self.kind)

    def __neg__(self) -> "Value":
        return Value(-self.data, self.kind)


# Asking Triton

_patches: ExitStack | None = None  # once the running launch has had to ask


@contextmanager
def adjusted_builder() -> Iterator[None]:
    builder = interpreter.interpreter_builder
    options, binary_op = builder.options, builder.binary_op

    def typed_binary_op(*operands: Any) -> Any:
        """A comparison's result keeps its operands' type, and is then broadcast as integers, which are no mask."""
        result = binary_op(*operands)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    # Overflow checks take a quarter of the time, only to end in assertions that the interpreter ignores.
    builder.options, builder.binary_op = dataclasses.replace(options, sanitize_overflow=False), typed_binary_op
    try:
        yield
    finally:
        builder.options = options
        del builder.binary_op


@contextmanager
def launching() -> Iterator[None]:
    """`ask` works inside the block, and Triton is as it was afterwards."""
    global _patches
    try:
        yield
    finally:
        if _patches is not None:
            _patches.close()
            _patches = None


def ask(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call `function` with Triton's own tensors, in its interpreter."""
    global _patches
    if _patches is None:
        _patches = ExitStack()
        _patches.enter_context(adjusted_builder())
        _patches.callback(interpreter._patch_lang(ask).restore)
    return _from_triton(function(*for_triton(arguments), **{name: for_triton(x) for name, x in options.items()}))


def for_triton(value: Any) -> Any:
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(for_triton, value))
    if type(value) is not Value:
        return value
    if value.kind.literal is not None:
        return value.kind.literal
    handle = interpreter.TensorHandle(np.array(value.data, ndmin=1), value.dtype)
    return tl.tensor(handle, tl.block_type(value.dtype, list(value.shape)) if value.shape else value.dtype)


def _from_triton(value: Any) -> Any:
    if isinstance(value, tuple | tl.tuple):
        return tuple(map(_from_triton, value))
    if not isinstance(value, tl.tensor):
        return value.value if isinstance(value, tl.constexpr) else value
    kind = kind_of(value.dtype)
    return Value(value.handle.data.astype(kind.numpy).reshape([int(size) for size in value.shape])[()], kind)


@functools.lru_cache(maxsize=None, typed=True)
def _tensor_of(number: float) -> Value:
    return ask(interpreter.interpreter_semantic.to_tensor, number)


@functools.lru_cache(maxsize=None, typed=True)
def literal(number: int) -> Value:
    """A Python number as an operand."""
    tensor = _tensor_of(number)
    return Value(tensor.data, Kind(tensor.dtype, number))


_NUMBERS = (int, float)


def assigned(value: Any, check_type: bool = False) -> Any:
    """A number that is assigned to a name becomes a tensor."""
    return _tensor_of(value) if isinstance(value, _NUMBERS) else value


def _left_to_triton(name: str) -> Callable[..., Any]:
    return lambda *arguments, **options: ask(
        operator.methodcaller(name, *for_triton(arguments[1:]), **options), arguments[0]
    )


# A `__getattr__` would do the same, but slows every other attribute down.
for _name, _member in vars(tl.tensor).items():
    if callable(_member) and _name[0] != "_" and not hasattr(Value, _name):
        setattr(Value, _name, _left_to_triton(_name))


# Operators

# The function of two operands' data, and its result's kind. With no kind, only Triton can do the operation.
Rule = tuple[Callable[..., Any], Kind | None]


def _rule(slow: Callable[..., Any], function: Callable[..., Any], left: Value, right: Value) -> Rule:
    """What `slow` does to operands of these kinds. If it refuses them, so does this."""
    result = common = ask(slow, left, right).kind
    if function in _COMPARISONS:  # which take a number as a tensor
        common = ask(operator.or_, *(Value(each.data, kind_of(each.dtype)) for each in (left, right))).kind
    numpy, is_literal = common.numpy, right.kind.literal is not None
    if left.kind.target and function is operator.add:
        size = np.uint64(left.kind.target.size)
        distance = numpy(right.data) * size
        return (lambda x, y: x + distance) if is_literal else (lambda x, y: x + numpy(y) * size), result
    if (
        not (left.dtype.is_int() and right.dtype.is_int())
        or (numpy is np.bool_ and function not in (operator.and_, operator.or_, operator.xor, *_COMPARISONS))
        or (function is operator.rshift and left.dtype.is_int_signed() and not common.triton.is_int_signed())
    ):
        return slow, None
    if left.kind.numpy is numpy and right.kind.numpy is numpy:
        return function, result
    if left.kind.numpy is numpy and is_literal:
        number = numpy(right.data)
        return lambda x, y: function(x, number), result
    return lambda x, y: function(numpy(x), numpy(y)), result


def elementwise(slow: Callable[..., Any], function: Callable[..., Any]) -> Callable[[Any, Any], Value]:
    """`slow` takes Triton's tensors, and `function` does the same to NumPy's once they have one type."""
    rules: defaultdict[Kind, dict[Kind, Rule]] = defaultdict(dict)
    blank = object.__new__

    def apply(left: Any, right: Any) -> Value:
        """Half of a launch's time is spent here, so it makes as few calls as it can."""
        if type(left) is not Value:
            left = literal(left)
        if type(right) is not Value:
            right = literal(right)
        try:
            rule, kind = rules[left.kind][right.kind]
        except KeyError:
            rule, kind = rules[left.kind][right.kind] = _rule(slow, function, left, right)
        if kind is None:
            return ask(rule, left, right)
        result = blank(Value)
        result.data = rule(left.data, right.data)
        result.kind = kind
        return result

    return apply


def _define(name: str, function: Callable[..., Any]) -> None:
    apply = elementwise(getattr(operator, f"__{name}__"), function)
    setattr(Value, f"__{name}__", apply)
    setattr(Value, f"__r{name}__", lambda right, left: apply(left, right))


_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
    *(f.__name__ for f in _COMPARISONS),
):
    _define(_name, getattr(operator, f"__{_name}__"))
# As in C, these round towards zero.
_define("mod", np.fmod)
_define("floordiv", lambda x, y: (x - np.fmod(x, y)) // y)
