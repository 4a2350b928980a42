"""Argument checks. They run once, above the backends, so a CPU and a GPU cannot disagree on what is an error."""

import operator
from collections.abc import Mapping

import torch

from ._scalars import bounded as bounded
from ._scalars import bounded_field as bounded_field
from ._scalars import choice as choice
from ._scalars import error as error
from ._scalars import flag as flag
from ._scalars import instance as instance
from ._scalars import integer as integer
from ._scalars import non_negative as non_negative
from ._scalars import optional_callable as optional_callable
from ._scalars import positive as positive

INDEX_DTYPES = (torch.int32, torch.int64)


def index_tensor(name: str, tensor: torch.Tensor, ndim: int = 1) -> None:
    """Require an int32 or int64 tensor whose rows are contiguous."""
    instance(name, tensor, torch.Tensor)
    if tensor.is_nested:
        raise error(f"{name} must be contiguous")
    if tensor.ndim != ndim:
        raise error(f"{name} must be {ndim}-D, got shape {tuple(tensor.shape)}")
    if tensor.dtype not in INDEX_DTYPES:
        raise error(f"{name} must be int32 or int64, got {tensor.dtype}")
    if tensor.layout != torch.strided or not (
        tensor.is_contiguous() or tensor.stride(-1) == 1 or tensor.shape[-1] <= 1
    ):
        raise error(f"{name} must be contiguous")
    if not tensor.is_meta:  # which the check of devices refuses in its turn
        in_memory(name, tensor)
        if tensor.data_ptr() % tensor.element_size():
            raise error(f"{name} must be aligned to its {tensor.element_size()}-byte elements")


def in_memory(name: str, tensor: torch.Tensor) -> None:
    """Require that a strided tensor's values are the bytes at its address, since that is where kernels read them."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_neg():
        raise error(f"{name} must be a plain tensor, got a {type(tensor).__name__} that computes its values")
    if not tensor.numel():
        return
    try:
        held = tensor.untyped_storage().nbytes() if tensor.data_ptr() else 0
    except RuntimeError:  # as inside vmap
        held = 0
    last = sum(map(operator.mul, tensor.shape, strides := tensor.stride())) - sum(strides)
    if held < (needed := (int(tensor.storage_offset()) + last + 1) * tensor.element_size()):
        raise error(f"{name} must hold its data: it needs {needed} bytes of storage, and has {held}")


def int64(name: str, tensor: torch.Tensor) -> None:
    if tensor.dtype != torch.int64:
        raise error(f"{name} must be int64, got {tensor.dtype}")


def length(name: str, tensor: torch.Tensor, expected: int) -> None:
    if tensor.shape[0] != expected:
        raise error(f"{name} length must be {expected}, got {tensor.shape[0]}")


def min_length(name: str, tensor: torch.Tensor, minimum: int) -> None:
    if tensor.shape[0] < minimum:
        raise error(f"{name} length must be >= {minimum}, got {tensor.shape[0]}")


def on_device(tensors: Mapping[str, torch.Tensor], owner: str, device: torch.device) -> None:
    for name, tensor in tensors.items():
        if tensor.device != device:
            raise error(f"{name} must be on {owner}'s device {device}, got {tensor.device}")


def batch_tensors(
    per_request: Mapping[str, torch.Tensor],
    tables: Mapping[str, torch.Tensor],
    per_token: Mapping[str, torch.Tensor],
    offsets: Mapping[str, torch.Tensor],
    *,
    table_rank: int = 2,
    exact: bool = False,
) -> None:
    """Check a batch's tensors in the documented order: ranks, lengths, least lengths, devices.

    The first tensor of `per_request` and of `per_token` sets the length of its kind. `offsets` hold `bs + 1` values,
    or more unless `exact`.
    """
    vectors = {**per_request, **per_token, **offsets}
    for name, tensor in vectors.items():
        index_tensor(name, tensor)
    for name, tensor in tables.items():
        index_tensor(name, tensor, table_rank)
    for group in (per_request, per_token):
        for name, tensor in group.items():
            length(name, tensor, next(iter(group.values())).numel())
    first, rows = next(iter(per_request.items()))
    for name, tensor in offsets.items():
        (length if exact else min_length)(name, tensor, rows.numel() + 1)
    on_device({**per_request, **tables, **vectors}, first, rows.device)
