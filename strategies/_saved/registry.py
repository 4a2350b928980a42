"""The types of case that a file can hold. Each registers itself where it is defined."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T", bound=type)

# Each type, and the properties that replay it. The first is for a file that names none.
CASE_TYPES: dict[type, tuple[str, ...]] = {}
# The types that version 1 of the format had, and that have since changed or gone.
VERSION_1_TYPES: list[type] = []


def saved_as(*properties: str) -> Callable[[T], T]:
    """Let files hold this dataclass, under its name. With no `properties`, it runs only in a user's own test."""

    def register(case_type: T) -> T:
        CASE_TYPES[case_type] = properties
        return case_type

    return register


def read_from_version_1(old_type: T) -> T:
    """Register a dataclass with the fields that a type had in version 1, and a method `upgraded` for today's case.

    It is named as the old type was, followed by "V1". So is any type inside it that has changed.
    """
    VERSION_1_TYPES.append(old_type)
    return old_type


def name_in_files(case_type: type) -> str:
    return case_type.__name__.removesuffix("V1")


def types_in(version: int) -> list[type]:
    """Those that the case of a file of this version may have."""
    readable = [*CASE_TYPES, *VERSION_1_TYPES] if version == 1 else CASE_TYPES
    return list({name_in_files(each): each for each in readable}.values())
