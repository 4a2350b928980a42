"""Gives Triton's interpreter the functions that a kernel reaches by other names than `tl.something`.

The interpreter replaces the attributes of `triton.language`, so it misses an alias such as `exp2 = tl.exp2`. It has no
libdevice at all.
"""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

# libdevice's functions whose names differ in torch. Its "fast_" ones are computed like the others.
_TORCH_NAMES = {
    "expf": "exp",
    "logf": "log",
    "log2f": "log2",
    "log10f": "log10",
    "sinf": "sin",
    "cosf": "cos",
    "tanf": "tan",
    "tanhf": "tanh",
    "powf": "pow",
    "dividef": "div",
    "div_rn": "div",
    "sqrt_rn": "sqrt",
    "rsqrt_rn": "rsqrt",
    "rcp_rn": "reciprocal",
    "rint": "round",
    "nearbyint": "round",
}
_SAME_NAMES = {
    *("abs", "ceil", "floor", "trunc", "copysign", "fmod", "hypot", "pow", "sqrt", "rsqrt", "erf", "erfc", "erfinv"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "isinf", "isnan"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
}


def _round_away_from_zero(values: torch.Tensor) -> torch.Tensor:
    return (values.abs() + 0.5).floor().copysign(values)


def _libdevice_function(name: str) -> Callable[..., Any]:
    torch_name = name if name in _SAME_NAMES else _TORCH_NAMES.get(name.removeprefix("fast_"))

    def compute(*arguments: Any) -> Any:
        if torch_name is None and name != "round":
            raise NotImplementedError(f"libdevice.{name} has no counterpart on a CPU")
        function = getattr(torch, torch_name) if torch_name else _round_away_from_zero
        tensors = [interpreter.interpreter_semantic.to_tensor(each) for each in arguments]
        tensors = list(tl.broadcast(*tensors)) if len(tensors) == 2 else tensors
        dtype = tl.float64 if tensors[0].dtype == tl.float64 else tl.float32
        inputs = [each.to(dtype) for each in tensors]
        result = function(*(torch.tensor(np.array(each.handle.data), dtype=torch.float64) for each in inputs)).numpy()
        if result.dtype == np.bool_:
            return tl.tensor(interpreter.TensorHandle(result, tl.int1), (inputs[0] == inputs[0]).type)
        return tl.tensor(interpreter.TensorHandle(result.astype(inputs[0].handle.data.dtype), dtype), inputs[0].type)

    return compute


class Libdevice:
    """Stands in for the module."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        return _libdevice_function(name)


def _is_libdevice(module_name: str | None) -> bool:
    return module_name is not None and module_name.startswith("triton.") and module_name.endswith(".libdevice")


def stand_in_for(value: Any) -> Any:
    """What one of a kernel's global names must mean while the kernel is interpreted. None if it may stay."""
    if isinstance(value, ModuleType):
        return Libdevice() if _is_libdevice(value.__name__) else None
    if not isinstance(value, FunctionType):
        return None
    if _is_libdevice(value.__module__):
        return _libdevice_function(value.__name__)
    if tl.core.is_builtin(value) and hasattr(tl, value.__name__):
        return lambda *args, **kwargs: getattr(tl, value.__name__)(*args, **kwargs)
    return None
