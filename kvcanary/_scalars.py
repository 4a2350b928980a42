"""The argument checks that need no torch. `validation` offers them together with those of tensors."""

import operator
from collections.abc import Collection
from typing import TypeVar

T = TypeVar("T")


def error(message: str) -> ValueError:
    return ValueError(f"kv-canary: {message}")


def integer(name: str, value: object) -> int:
    """Return `value` as a Python int. NumPy integers pass; bools, floats and tensors do not."""
    if type(value) is int:
        return value
    if isinstance(value, bool) or hasattr(value, "__torch_function__") or not hasattr(value, "__index__"):
        raise error(f"{name} must be an integer, got {value!r}")
    try:
        return operator.index(value)
    except TypeError:
        raise error(f"{name} must be an integer, got {value!r}") from None


def positive(name: str, value: object, *, maximum: int | None = None) -> int:
    number = integer(name, value)
    if number <= 0:
        raise error(f"{name} must be positive, got {number}")
    return _at_most(name, number, maximum)


def non_negative(name: str, value: object, *, maximum: int | None = None) -> int:
    number = integer(name, value)
    if number < 0:
        raise error(f"{name} must be non-negative, got {number}")
    return _at_most(name, number, maximum)


def _at_most(name: str, number: int, maximum: int | None) -> int:
    if maximum is not None and number > maximum:
        raise error(f"{name} must be at most {maximum}, got {number}")
    return number


def bounded(name: str, value: object, lowest: int, highest: int) -> int:
    number = integer(name, value)
    if not lowest <= number <= highest:
        raise error(f"{name} must be from {lowest} to {highest}, got {number}")
    return number


def bounded_field(name: str, value: object, lowest: int, highest: int) -> None:
    """`bounded` for a frozen case, which keeps the value as given: a NumPy integer could not be saved as JSON."""
    bounded(name, value, lowest, highest)
    if type(value) is not int:
        raise error(f"{name} must be a plain int, got {type(value).__name__}")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise error(f"{name} must be True or False, got {value!r}")
    return value


def choice(name: str, value: object, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise error(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


def instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise error(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def optional_callable(name: str, value: T) -> T:
    if value is not None and not callable(value):
        raise error(f"{name} must be callable, got {type(value).__name__}")
    return value
