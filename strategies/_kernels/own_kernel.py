"""Holds any kernel of a user's to a reference function."""

import gc
import math
import mmap
from array import array
from dataclasses import dataclass, fields, is_dataclass, replace
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from kvcanary import KVView, validation

from .calling import CannotRun, Kernel, call, takes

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


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """All of its storage."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class _ValueComparison:
    """Floats must be within the tolerance, if there is one. All else must be equal to the bit."""

    def __init__(self, rtol: float | None, atol: float | None) -> None:
        self._is_exact = rtol is None and atol is None
        self._rtol, self._atol = rtol or 0.0, atol or 0.0
        self.tensors: list[tuple[str, torch.Tensor, torch.Tensor]] = []  # that have been compared, by name

    def compare(self, name: str, found: Any, expected: Any) -> None:
        if isinstance(expected, KVView) and isinstance(found, KVView):
            found, expected = found.tensor, expected.tensor
        if isinstance(expected, torch.Tensor):
            self._compare_tensors(name, found, expected)
        elif is_dataclass(expected) and type(found) is type(expected):
            for field in fields(expected):
                self.compare(f"{name}.{field.name}", getattr(found, field.name), getattr(expected, field.name))
        elif isinstance(expected, dict) and isinstance(found, dict) and found.keys() == expected.keys():
            for key in expected:
                self.compare(f"{name}[{key!r}]", found[key], expected[key])
        elif isinstance(expected, list | tuple) and isinstance(found, list | tuple) and len(found) == len(expected):
            for index, pair in enumerate(zip(found, expected, strict=True)):
                self.compare(f"{name}[{index}]", *pair)
        elif isinstance(expected, float) and isinstance(found, float):
            self._compare_tensors(name, *(torch.tensor(each, dtype=torch.float64) for each in (found, expected)))
        elif isinstance(expected, float) or found != expected:
            raise AssertionError(f"{name} should be {expected!r}, and is {found!r}")

    def _compare_tensors(self, name: str, found: Any, expected: torch.Tensor) -> None:
        if not isinstance(found, torch.Tensor) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
            got = f"{tuple(found.shape)} {found.dtype}" if isinstance(found, torch.Tensor) else type(found).__name__
            raise AssertionError(f"{name} should be {tuple(expected.shape)} {expected.dtype}, and is {got}")
        ours, theirs = found.cpu().contiguous(), expected.cpu().contiguous()
        if self._is_exact or not expected.is_floating_point():
            differs = (ours.unsqueeze(-1).view(torch.uint8) != theirs.unsqueeze(-1).view(torch.uint8)).any(-1)
        else:
            differs = ~torch.isclose(ours.double(), theirs.double(), self._rtol, self._atol, equal_nan=True)
        if len(wrong := differs.nonzero()):
            at = tuple(wrong[0].tolist())
            values = f"should be {theirs[at].item()}, and is {ours[at].item()}"
            raise AssertionError(f"{name}{list(at) or ''} {values} ({len(wrong)} differ)")
        self.tensors.append((name, found, expected))

    def compare_storages(self) -> None:
        """What lies between and around the tensors' elements."""
        if not self._is_exact:  # the elements themselves have passed
            for _, found, expected in self.tensors:
                distinct = tuple(slice(None) if stride else slice(1) for stride in found.stride())
                found[distinct] = expected[distinct]
        for name, found, expected in self.tensors:
            if not torch.equal(_bytes_of(found), _bytes_of(expected)):
                raise AssertionError(f"the kernel changed bytes next to {name}, in the same storage")


@dataclass(frozen=True)
class _Effects:
    error: str | None
    result: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    took_a_tensor: bool


def _effects_of(function: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Effects:
    copies = _Copies()
    args, kwargs = copies.of((args, kwargs))
    device = next((each.device for each in copies.storages if each.device.type != "cpu"), torch.device("cpu"))
    try:
        result, error = call(function, device, *args, **kwargs), None
    except CannotRun:
        raise
    except ValueError as refusal:
        result, error = None, str(refusal)
    copies.refuse_changes()
    # The result may lie in a buffer that the other function will use too.
    return _Effects(error, _Copies().of(result), args, kwargs, bool(copies.storages))


def _tolerance(name: str, kernel: Kernel, kwargs: dict[str, Any]) -> float | None:
    """Takes it out of `kwargs`, unless it is meant for the kernel."""
    value = None if takes(kernel, name) else kwargs.pop(name, None)
    if value is not None and (type(value) not in (int, float) or not 0 <= value < math.inf):
        raise validation.error(f"{name} must be a number that is not negative, got {value!r}")
    return value


def check_against_reference(kernel: Kernel, reference: Kernel, /, *args: Any, **kwargs: Any) -> None:
    """Call both on copies of the arguments, and raise AssertionError unless they agree: by default, to the bit.

    They must return the same and leave the same in every tensor argument, or raise ValueError with the same text.
    Tensors are found inside lists, tuples, dicts, dataclasses and `KVView`s; those that share memory still do. An
    effect that could not be compared is refused with a ValueError: memory inside any other object, a change to such
    an object, or a call with no tensor and no result.

    Args:
        kernel: The function under test.
        reference: A function with the same parameters, taken to be right.
        args: Their positional arguments.
        kwargs: Their keyword arguments. `rtol` and `atol` give floats a tolerance, as in `torch.isclose`, unless the
            kernel has parameters of those names.
    """
    tolerance = [_tolerance(name, kernel, kwargs) for name in ("rtol", "atol")]
    found, expected = (_effects_of(function, args, kwargs) for function in (kernel, reference))
    returned, arguments = _ValueComparison(*tolerance), _ValueComparison(*tolerance)
    returned.compare("the error", found.error, expected.error)
    returned.compare("the result", found.result, expected.result)
    arguments.compare("args", found.args, expected.args)
    for name in expected.kwargs:
        arguments.compare(name, found.kwargs[name], expected.kwargs[name])
    arguments.compare_storages()
    if expected.result is None and expected.error is None and not expected.took_a_tensor:
        raise validation.error("there is nothing to compare: the functions return None, and take no tensor")
