"""Holds a user's kernel to the reference."""

import gc
import mmap
from array import array
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from kvcanary import KVView, validation

from .._selftest.oracles.differential import Finding, bytes_of

_MEMORY = (torch.Tensor, torch.UntypedStorage, np.ndarray, bytearray, memoryview, array, mmap.mmap)
_CODE = (type, ModuleType, CodeType, Enum)


def _reachable(value: Any) -> list[Any]:
    """All that `value` holds, however deep: but of a function only its own variables, and nothing of a class."""
    found, queue, seen = [], [value], set()
    while queue:
        found.append(item := queue.pop())
        if id(item) in seen or isinstance(item, _MEMORY + _CODE):
            continue
        seen.add(id(item))
        if isinstance(item, FunctionType):
            queue += [item.__closure__, item.__defaults__, item.__kwdefaults__]
        elif isinstance(item, BuiltinFunctionType):
            queue.append(item.__self__)
        else:
            getattr(item, "__dict__", None)  # Python makes it at its first use, which would look like a change
            queue += gc.get_referents(item)
    return found


class _Copies:
    """Copies values. Tensors that share a storage share its copy."""

    def __init__(self) -> None:
        self.storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self.shared: list[tuple[Any, list[Any]]] = []  # what cannot be copied, and all that it held

    def of(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            KVView(value[None])  # refuses a tensor whose values are not the bytes of its storage
            validation.in_memory("a tensor", value)
            if (storage := value.untyped_storage()) not in self.storages:
                self.storages[storage] = storage.clone()
            return value.new_empty(0).set_(self.storages[storage], value.storage_offset(), value.shape, value.stride())
        if is_dataclass(value) and not isinstance(value, type):
            return replace(
                value, **{each.name: self.of(getattr(value, each.name)) for each in fields(value) if each.init}
            )
        if isinstance(value, dict):
            return {self.of(key): self.of(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return getattr(value, "_make", type(value))(map(self.of, value))  # a named tuple has `_make`
        self.shared.append((value, held := _reachable(value)))
        # Both sides would write into the one object, and so always agree.
        if any(isinstance(item, _MEMORY) for item in held):
            raise validation.error(f"a value of type {type(value).__name__} cannot be copied: pass its data as tensors")
        return value

    def refuse_changes(self) -> None:
        for value, held in self.shared:
            if [*map(id, _reachable(value))] != [*map(id, held)]:
                raise validation.error(
                    f"an argument of type {type(value).__name__} was changed, and cannot be compared"
                )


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
    Tensors are found inside lists, tuples, dicts, dataclasses and `KVView`s; those that share memory still do. An
    effect that could not be compared is refused with a ValueError: memory inside any other object, a change to such
    an object, or a call with no tensor and no result.

    Args:
        kernel: The function under test.
        reference: A function with the same parameters, taken to be right.
        args: Their positional arguments.
        kwargs: Their keyword arguments.
    """
    outcomes = []
    for function in (kernel, reference):
        copies = _Copies()
        own_args, own_kwargs = copies.of((args, kwargs))
        try:
            result, error = function(*own_args, **own_kwargs), None
        except ValueError as refusal:
            result, error = None, str(refusal)
        copies.refuse_changes()
        # The result may lie in a buffer that the other function will use too.
        outcomes.append([("the error", error), ("the result", _Copies().of(result)), ("args", own_args)])
        outcomes[-1] += own_kwargs.items()
    for (name, found), (_, expected) in zip(*outcomes, strict=True):
        _compare(name, found, expected, whole_storage=name != "the result")
    if result is None and error is None and not copies.storages:
        raise validation.error("there is nothing to compare: the functions return None, and take no tensor")
