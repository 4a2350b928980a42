"""Runs kernels on a CPU, with the argument types that they are compiled for.

Triton's interpreter works out each operation's types afresh, which takes twenty times as long as NumPy takes to do it.
So the code that the interpreter has rewritten runs against `language`, which asks it once and remembers.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from . import language, values

# The interpreter keeps its state in globals.
_lock = threading.Lock()
_unaided = ContextVar("unaided", default=False)
_device_functions: set[FunctionType] = set()
_namespaces: dict[str, dict[str, Any]] = {}


@contextmanager
def unaided() -> Iterator[None]:
    """Inside the block, Triton's interpreter does every operation itself."""
    token = _unaided.set(True)
    try:
        yield
    finally:
        _unaided.reset(token)


def device_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function as the interpreter rewrites it.

    Calling it through `triton.jit` would patch the whole language again on each call, at a millisecond a time; the
    kernel that calls it has already done so.
    """
    _device_functions.add(rewritten := interpreter.InterpretedFunction(function).rewrite())
    return rewritten


def _translated(value: Any) -> Any:
    """What stands for one of a kernel's globals."""
    if value is tl:
        return language
    if value is interpreter.interpreter_semantic:
        return SimpleNamespace(to_tensor=values.assigned)
    if isinstance(value, FunctionType) and value in _device_functions:
        return _twin(value)
    if isinstance(value, ModuleType) and any(isinstance(each, tl.constexpr) for each in vars(value).values()):
        return SimpleNamespace(**{name: _translated(each) for name, each in vars(value).items()})
    return value.value if isinstance(value, tl.constexpr) else value


def _twin(function: FunctionType) -> FunctionType:
    if (namespace := _namespaces.get(function.__module__)) is None:
        namespace = _namespaces[function.__module__] = {}
        namespace.update({name: _translated(value) for name, value in function.__globals__.items()})
    return FunctionType(function.__code__, namespace, argdefs=function.__defaults__)


def _typed(value: Any, kind: Any) -> Any:
    """Left alone, the interpreter would type each integer by its value."""
    if isinstance(kind, tuple):
        return type(kind)(*map(_typed, value, kind))
    kind = _kind_named(kind)
    return values.Value(kind.numpy(value), kind)


@functools.cache
def _kind_named(name: str) -> values.Kind:
    return values.kind_of(tl.str_to_ty(name, None))


def launcher(kernel: Any, signature: Mapping[str, Any], constants: Mapping[str, int]) -> Callable[..., None]:
    twin = _twin(kernel.rewrite())

    def launch(programs: int, stream: int, *arguments: Any) -> None:
        typed = tuple(map(_typed, arguments, signature.values()))
        with _lock, np.errstate(over="ignore"):
            if _unaided.get():
                with values.adjusted_builder():
                    kernel[programs,](*values.for_triton(typed), **constants)
                return
            with values.launching():
                for program in range(programs):
                    language.enter(program, programs)
                    twin(*typed, **constants)

    return launch
