"""Holds a user's kernel to the reference."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch

from kvcanary import KVView, validation

from ._differential import Finding, bytes_of


def _cloned(value: Any, storages: dict[torch.UntypedStorage, torch.UntypedStorage]) -> Any:
    """Tensors that share a storage share its copy, which `storages` keeps."""

    def clone(item: Any) -> Any:
        return _cloned(item, storages)

    if isinstance(value, torch.Tensor):
        if (storage := value.untyped_storage()) not in storages:
            storages[storage] = storage.clone()
        return value.new_empty(0).set_(storages[storage], value.storage_offset(), value.shape, value.stride())
    if isinstance(value, KVView):
        return KVView(clone(value.tensor), value.page_dim, value.token_dim)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{field.name: clone(getattr(value, field.name)) for field in fields(value) if field.init}
        )
    if isinstance(value, dict):
        return {key: clone(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map(clone, value))  # a named tuple has `_make`
    # Both sides would write into the one object, and so always agree.
    if any(isinstance(item, torch.Tensor | np.ndarray) for item in (value, *getattr(value, "__dict__", {}).values())):
        raise validation.error(f"an argument of type {type(value).__name__} cannot be copied: pass its data as tensors")
    return value


def _compare(name: str, found: Any, expected: Any, whole_storage: bool) -> None:
    if isinstance(expected, KVView) and isinstance(found, KVView):
        found, expected = found.tensor, expected.tensor
    if isinstance(expected, torch.Tensor):
        if not isinstance(found, torch.Tensor) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
            got = f"{tuple(found.shape)} {found.dtype}" if isinstance(found, torch.Tensor) else type(found).__name__
            raise Finding(f"{name} should be {tuple(expected.shape)} {expected.dtype}, and is {got}")
        ours, theirs = (x.cpu().contiguous().unsqueeze(-1).view(torch.uint8) for x in (found, expected))
        if len(wrong := (ours != theirs).any(-1).nonzero()):
            at = tuple(wrong[0].tolist())
            raise Finding(
                f"{name}{list(at)} should be {expected[at].item()}, and is {found[at].item()} ({len(wrong)} differ)"
            )
        if whole_storage and not torch.equal(bytes_of(found), bytes_of(expected)):
            raise Finding(f"the kernel changed bytes next to {name}, in the same storage")
    elif is_dataclass(expected) and type(found) is type(expected):
        for field in fields(expected):
            _compare(f"{name}.{field.name}", getattr(found, field.name), getattr(expected, field.name), whole_storage)
    elif isinstance(expected, dict) and isinstance(found, dict) and found.keys() == expected.keys():
        for key in expected:
            _compare(f"{name}[{key!r}]", found[key], expected[key], whole_storage)
    elif isinstance(expected, list | tuple) and isinstance(found, list | tuple) and len(found) == len(expected):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            _compare(f"{name}[{index}]", *pair, whole_storage)
    elif repr(found) != repr(expected) if isinstance(expected, float) else found != expected:  # NaN, and -0.0
        raise Finding(f"{name} should be {expected!r}, and is {found!r}")


def check_against_reference(
    kernel: Callable[..., Any], reference: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> None:
    """Call both on copies of the arguments, and raise AssertionError unless they agree to the bit.

    They must return the same and leave the same in every tensor argument, or raise ValueError with the same text.
    Tensors are found inside lists, tuples, dicts, dataclasses and `KVView`s; those that share memory still do.
    """
    outcomes = []
    for function in (kernel, reference):
        own_args, own_kwargs = _cloned((args, kwargs), {})
        try:
            result, error = function(*own_args, **own_kwargs), None
        except ValueError as refusal:
            result, error = None, str(refusal)
        outcomes.append([("the error", error), ("the result", result), ("args", own_args), *own_kwargs.items()])
    for (name, found), (_, expected) in zip(*outcomes, strict=True):
        _compare(name, found, expected, whole_storage=name != "the result")
