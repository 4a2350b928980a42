"""Checks of the arguments that pools, consumers and handles share."""

import reprlib
import threading
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch

from .. import validation
from ._layout import DTYPE_NAMES, MAX_DIMS, MAX_TENSORS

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
    """One tensor or several, as a list that autograd does not follow."""
    tensors = (value,) if isinstance(value, torch.Tensor) else value
    if not isinstance(tensors, (list, tuple)):
        raise validation.error(f"{name} must be a tensor or a list of tensors, got {type(value).__name__}")
    if not 1 <= len(tensors) <= MAX_TENSORS:
        raise validation.error(f"{name} must hold from 1 to {MAX_TENSORS} tensors, got {len(tensors)}")
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, torch.Tensor):
            raise validation.error(f"{name}[{index}] must be a tensor, got {type(tensor).__name__}")
        if tensor.layout is not torch.strided or tensor.is_nested or not (tensor.is_cuda or tensor.is_cpu):
            raise validation.error(f"{name}[{index}] must be a dense tensor on a CPU or a CUDA device")
        if tensor.dtype not in DTYPE_NAMES:
            raise validation.error(f"{name}[{index}] has the unsupported dtype {tensor.dtype}")
        if tensor.ndim > MAX_DIMS:
            raise validation.error(f"{name}[{index}] must have at most {MAX_DIMS} dimensions, got {tensor.ndim}")
    return [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]
