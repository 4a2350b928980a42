"""Runs kernels in Triton's interpreter with the argument types that they are compiled for."""

import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_NUMPY_TYPES = {"i32": np.int32, "i64": np.int64, "*i64": np.uint64}
# The interpreter keeps its state in globals.
_lock = threading.Lock()


def device_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function as the interpreter rewrites it.

    Calling it through `triton.jit` would patch the whole language again on each call, at a millisecond a time; the
    kernel that calls it has already done so.
    """
    return interpreter.InterpretedFunction(function).rewrite()


def _typed(value: Any, kind: Any) -> Any:
    """Left alone, the interpreter would type each integer by its value."""
    if isinstance(kind, tuple):
        return type(kind)(*map(_typed, value, kind))
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(interpreter.TensorHandle(np.array([value], dtype=_NUMPY_TYPES[kind]), dtype), dtype)


@contextmanager
def _adjusted_builder() -> Iterator[None]:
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


def launcher(kernel: Any, signature: Mapping[str, Any], constants: Mapping[str, int]) -> Callable[..., None]:
    def launch(programs: int, stream: int, *arguments: Any) -> None:
        with _lock, _adjusted_builder(), np.errstate(over="ignore"):
            kernel[programs,](*map(_typed, arguments, signature.values()), **constants)

    return launch
