"""Checks of the arguments that pools, consumers and handles share."""

import functools
import operator
import reprlib
import threading
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch

from .. import validation
from ._layout import DTYPE_NAMES, MAX_DIMS, MAX_TENSORS, Placement, lay_out

MAX_CONSUMERS = 1024
MAX_POOL_BYTES = 1 << 44


def seconds(name: str, value: Any) -> float:
    """A duration, cut to the longest that a lock can wait. NaN stays NaN."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise validation.error(f"{name} must be a number of seconds, got {reprlib.repr(value)}")
    duration: Any = value
    return float(max(min(duration, threading.TIMEOUT_MAX), -threading.TIMEOUT_MAX))


def timeout_seconds(value: Any) -> float:
    timeout = seconds("timeout", value)
    if not timeout > 0:
        raise validation.error(f"timeout must be positive, got {timeout}")
    return timeout


def pool_arguments(memory_size: Any, recycle_interval: Any, consumer_count: Any) -> tuple[int, float, int]:
    if validation.integer("memory_size", memory_size) <= 0:
        raise ValueError("memory_size must be positive")
    if validation.integer("consumer_count", consumer_count) <= 0:
        raise ValueError("consumer_count must be positive")
    interval = seconds("recycle_interval", recycle_interval)
    if not interval > 0:
        raise ValueError("recycle_interval must be positive")
    size = validation.bounded("memory_size", memory_size, 1, MAX_POOL_BYTES)
    return size, interval, validation.bounded("consumer_count", consumer_count, 1, MAX_CONSUMERS)


def plain_tensors(name: str, value: torch.Tensor | Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """One tensor or several, as a list of tensors of no subclass, which autograd does not follow."""
    tensors = (value,) if isinstance(value, torch.Tensor) else value
    if not isinstance(tensors, (list, tuple)):
        raise validation.error(f"{name} must be a tensor or a list of tensors, got {type(value).__name__}")
    if not 1 <= len(tensors) <= MAX_TENSORS:
        raise validation.error(f"{name} must hold from 1 to {MAX_TENSORS} tensors, got {len(tensors)}")
    plain = []
    for index, tensor in enumerate(tensors):
        if type(tensor) is not torch.Tensor:
            tensor = _without_subclass(f"{name}[{index}]", tensor)
        if not _is_in_memory(tensor):
            if tensor.layout is not torch.strided or tensor.is_nested or not (tensor.is_cuda or tensor.is_cpu):
                raise validation.error(f"{name}[{index}] must be a dense tensor on a CPU or a CUDA device")
            raise validation.error(
                f"{name}[{index}] has no memory for its elements: its storage was freed or shrunk, or it belongs to a "
                "transform such as vmap"
            )
        plain.append(tensor.detach() if tensor.requires_grad else tensor)
    return plain


# A transfer's copy waits for this, and an engine sends the same few shapes again and again.
@functools.lru_cache(maxsize=32)
def published_layout(tensors: tuple[tuple[torch.dtype, tuple[int, ...]], ...]) -> tuple[tuple[Placement, ...], int]:
    """`lay_out`, for the dtypes and shapes that were given to `publish`."""
    for index, (dtype, shape) in enumerate(tensors):
        if dtype not in DTYPE_NAMES:
            raise validation.error(f"tensors[{index}] has the unsupported dtype {dtype}")
        if len(shape) > MAX_DIMS:
            raise validation.error(f"tensors[{index}] must have at most {MAX_DIMS} dimensions, got {len(shape)}")
    return lay_out(tensors)


def _without_subclass(name: str, tensor: Any) -> torch.Tensor:
    """A plain tensor over the same memory, so that no override can change the copy or keep a view of the pool."""
    kind = type(tensor)
    if not isinstance(tensor, torch.Tensor):
        raise validation.error(f"{name} must be a tensor, got {kind.__name__}")
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or torch.nn.parameter.is_lazy(tensor):
        raise validation.error(f"{name} must be a tensor that holds its own elements, got a {kind.__name__}")
    with torch._C.DisableTorchFunctionSubclass():
        return torch.Tensor.detach(tensor)


def _is_in_memory(tensor: torch.Tensor) -> bool:
    """Whether it is dense, with all its elements in its storage. PyTorch's copy would crash, or read what is beyond."""
    try:
        stored, span = tensor.untyped_storage().nbytes(), tensor.nbytes
        if tensor.is_nested or not (tensor.is_cuda or tensor.is_cpu):
            return False
        if not span:
            return True
        if not tensor.is_contiguous():
            strides = tensor.stride()
            span = (1 + sum(map(operator.mul, tensor.shape, strides)) - sum(strides)) * tensor.itemsize
        if offset := tensor.storage_offset():
            span += int(offset) * tensor.itemsize
        return span <= stored and tensor.data_ptr() != 0
    except RuntimeError:  # it has no storage at all, as a sparse tensor has none
        return False
