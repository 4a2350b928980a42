"""Makes Triton's interpreter compute what a GPU would, for kernels that were not written with it in mind.

Left alone, it does arithmetic on the raw bits of bf16, loses fp8's NaN, ignores the types that parameters are annotated
with, counts loops in Python's integers, cannot autotune, and in some releases cannot loop over a run-time bound.
"""

import ast
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language import extra
from triton.runtime import autotuner, interpreter, jit

from .foreign_names import Libdevice, stand_in_for

# The floats that NumPy lacks. The interpreter holds them as unsigned integers.
_NARROW = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
_SCALARS = {"i32": np.int32, "i64": np.int64, "u32": np.uint32, "u64": np.uint64, "fp32": np.float32}
Original = Callable[..., Any]
# Kernels as they are rewritten here, apart from the interpreter's own versions of them.
_REWRITTEN: dict[Any, Any] = {}


def _widened(value: Any) -> Any:
    if isinstance(value, interpreter.TensorHandle) and (narrow := _NARROW.get(value.dtype.scalar.name)):
        return interpreter.TensorHandle(torch.tensor(value.data.copy()).view(narrow).float().numpy(), tl.float32)
    return value


def _narrowed(data: np.ndarray, dtype: Any) -> Any:
    values, narrow = torch.tensor(data.astype(np.float32)), _NARROW[dtype.name]
    if narrow.itemsize == 1:  # a GPU saturates
        values = values.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max)
    bits = values.to(narrow).view(torch.uint8 if narrow.itemsize == 1 else torch.uint16)
    return interpreter.TensorHandle(bits.numpy(), dtype)


def _cast(original: Original, builder: Any, value: Any, to: Any) -> Any:
    value = _widened(value)
    return _narrowed(value.data, to.scalar) if to.scalar.name in _NARROW else original(builder, value, to)


def _float_cast(original: Original, builder: Any, value: Any, to: Any, rounding: Any) -> Any:
    toward_zero = getattr(rounding, "name", None) == "RTZ"
    return original(builder, value, to, rounding) if toward_zero else builder.cast_impl(value, to)


def _arithmetic(original: Original, builder: Any, *arguments: Any) -> Any:
    """The result has the type of the last operand, unless it is a comparison's."""
    result = original(builder, *map(_widened, arguments))
    if result.data.dtype == np.bool_:
        return interpreter.TensorHandle(result.data, tl.int1)
    dtype = [each for each in arguments if isinstance(each, interpreter.TensorHandle)][-1].dtype.scalar
    return _narrowed(result.data, dtype) if dtype.name in _NARROW else result


def _sum(original: Original, reduction: Any, values: Any) -> Any:
    if values.dtype.name not in _NARROW:
        return original(reduction, values)
    return original(reduction, values.to(tl.float32)).to(values.dtype)


def _patch_tensor(original: Original, tensor: Any, scope: Any) -> None:
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _scalar(value: float, type_name: str) -> Any:
    dtype = tl.str_to_ty(type_name, None)
    return tl.tensor(interpreter.TensorHandle(np.array([value], dtype=_SCALARS[type_name]), dtype), dtype)


def _typed(annotation: Any, value: Any) -> Any:
    """A stride that is declared as int64 must not overflow because its value would fit an int32."""
    name = "fp32" if annotation is None and type(value) is float else jit._normalize_ty(annotation)
    if type(value) not in (int, float) or name not in _SCALARS:
        return value
    return _scalar(value, name)


def _counter(*bounds: Any, **hints: Any) -> Iterator[Any]:
    """On a GPU a loop's variable is a tensor, which is as wide as its bounds."""
    is_wide = any(isinstance(each, tl.tensor) and each.dtype.primitive_bitwidth == 64 for each in bounds)
    values = range(*bounds)
    name = "i64" if is_wide or max(abs(values.start), abs(values.stop)) >= 1 << 31 else "i32"
    return (_scalar(value, name) for value in values)


def _visit_loop(transformer: ast.NodeTransformer, loop: ast.For) -> ast.AST:
    """The interpreter rewrites a kernel's source, and lends it the name `interpreter_semantic`."""
    if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) in ("range", "tl.range"):
        counter = ast.parse("interpreter_semantic.kvcanary_counter", mode="eval").body
        for node in ast.walk(counter):
            ast.copy_location(node, loop.iter)
        loop.iter.func = counter
    return transformer.generic_visit(loop)


class _Functions:
    """Runs kernels and the functions that they call. What it changes in their modules lasts as long as `stack`."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._with_stand_ins: set[int] = set()
        self._patched_in_this_launch: set[int] = set()

    def _put_stand_ins(self, function: Any) -> None:
        names = function.fn.__globals__
        if id(names) in self._with_stand_ins or names["__name__"].startswith("triton."):
            return
        self._with_stand_ins.add(id(names))
        for name, value in list(names.items()):
            if (stand_in := stand_in_for(value)) is not None:
                names[name] = stand_in
                self._stack.callback(names.__setitem__, name, value)

    def launch(self, original: Original, kernel: Any, /, *args: Any, grid: Any, **kwargs: Any) -> Any:
        self._patched_in_this_launch.clear()
        self._put_stand_ins(kernel)
        hints = kernel.fn.__annotations__
        given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        typed = {name: _typed(hints.get(name), given[name]) for name in kernel.arg_names if name in given}
        grid = grid(given) if callable(grid) and typed.keys() == set(kernel.arg_names) else grid
        return original(kernel, grid=grid, **given | typed)

    def call(self, original: Original, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The interpreter patches the whole language on each call of a device function. Once a module is enough."""
        module = id(function.fn.__globals__)
        if module in self._patched_in_this_launch:
            return function.rewrite()(*args, **kwargs)
        self._patched_in_this_launch.add(module)
        self._put_stand_ins(function)
        return original(function, *args, **kwargs)


@contextmanager
def faithful_interpreter() -> Iterator[None]:
    """Correct the interpreter for the kernels that are launched inside the block."""
    builder, function = interpreter.InterpreterBuilder, interpreter.InterpretedFunction
    with ExitStack() as stack:
        functions = _Functions(stack)

        def put(owner: Any, name: str, value: Any) -> None:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))

        def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
            original = getattr(owner, name)
            put(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

        for name in ("unary_op", "binary_op", "create_clampf", "create_fma", "create_dot"):
            wrap(builder, name, _arithmetic)
        wrap(builder, "cast_impl", _cast)
        wrap(builder, "create_fp_to_fp", _float_cast)
        put(builder, "get_bf16", lambda self, value: _narrowed(np.array([value]), tl.bfloat16))
        put(builder, "create_maxnumf", lambda self, left, right: self.binary_op(left, right, np.fmax))
        put(builder, "create_minnumf", lambda self, left, right: self.binary_op(left, right, np.fmin))
        wrap(interpreter.ReduceOps, "sum", _sum)
        wrap(interpreter, "_patch_lang_tensor", _patch_tensor)
        wrap(function, "run", functions.launch)
        wrap(function, "__call__", functions.call)
        put(function, "rewritten_fn", _REWRITTEN)
        put(interpreter.ASTTransformer, "visit_For", _visit_loop)
        put(interpreter.interpreter_semantic, "kvcanary_counter", _counter)
        for package in (extra, extra.cuda):
            put(package, "libdevice", Libdevice())
        # Every configuration takes no time, so the first is chosen, and nothing asks for a GPU.
        put(autotuner.Autotuner, "_bench", lambda self, *args, **kwargs: [0.0, 0.0, 0.0])
        put(autotuner.Autotuner, "check_disk_cache", lambda self, key, configs, benchmark: benchmark())
        instance = interpreter.interpreter_builder
        put(instance, "options", dataclasses.replace(instance.options, sanitize_overflow=False))  # for speed
        stack.enter_context(np.errstate(all="ignore"))
        yield
