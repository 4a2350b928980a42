"""Holds a user's kernel to the reference."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch

from kvcanary import KVView

from ._differential import Finding, bytes_of


def _cloned(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage().clone()
        return value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())
    if isinstance(value, KVView):
        return KVView(_cloned(value.tensor), value.page_dim, value.token_dim)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: _cloned(getattr(value, field.name)) for field in fields(value)})
    if isinstance(value, dict):
        return {key: _cloned(item) for key, item in value.items()}
    return type(value)(map(_cloned, value)) if type(value) in (list, tuple) else value


def _compare(name: str, found: Any, expected: Any, whole_storage: bool) -> None:
    if isinstance(expected, KVView):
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
    elif found != expected:
        raise Finding(f"{name} should be {expected!r}, and is {found!r}")


def check_against_reference(
    kernel: Callable[..., Any], reference: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> None:
    """Call both on copies of the arguments, and raise AssertionError unless they agree to the bit.

    They must return the same and leave the same in every tensor argument, or raise ValueError with the same text.
    Tensors are found inside lists, tuples, dicts, dataclasses and `KVView`s.
    """
    outcomes = []
    for function in (kernel, reference):
        own_args, own_kwargs = _cloned(args), _cloned(kwargs)
        try:
            result, error = function(*own_args, **own_kwargs), None
        except ValueError as refusal:
            result, error = None, str(refusal)
        outcomes.append({"the error": error, "the result": result, "args": own_args, **own_kwargs})
    for name, expected in outcomes[1].items():
        _compare(name, outcomes[0][name], expected, whole_storage=name != "the result")
