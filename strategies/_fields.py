"""Holds a case's fields to the types and bounds in their annotations."""

import dataclasses
import functools
import reprlib
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from kvcanary import validation


class Checked:
    """The base of a frozen dataclass whose fields are checked when it is made, by hand or from a file.

    Give a bound as `Annotated[int, Field(ge=0, le=9)]`, and the length of a tuple as `Field(max_length=9)`. A rule
    about several fields goes in `__post_init__`, after a call to this one.

    Nothing is converted: a case that held a list or a NumPy integer could not be hashed or saved.
    """

    def __post_init__(self) -> None:
        case_type: Any = type(self)
        names = annotations_of(case_type)
        try:
            _validator_of(case_type).validate_python(tuple([getattr(self, name) for name in names]))
        except ValidationError as error:
            raise validation.error(_first_complaint(error, list(names))) from None


@functools.cache
def annotations_of(case_type: Any) -> dict[str, Any]:
    """Each field's annotation, with its bounds."""
    hints = get_type_hints(case_type, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(case_type)}


@functools.cache
def _validator_of(case_type: Any) -> TypeAdapter[Any]:
    """It takes a tuple of the fields' values. A case inside another has checked itself, and is not checked again."""
    values: Any = tuple.__class_getitem__(tuple(annotations_of(case_type).values()))
    return TypeAdapter(values, config=ConfigDict(strict=True))


def _first_complaint(error: ValidationError, names: list[str]) -> str:
    """One sentence about the first bad value. For a union, pydantic has a complaint from each member."""
    complaints = error.errors(include_url=False)
    places = [[part for part in each["loc"] if isinstance(part, int)] for each in complaints]
    (field, *items), first = places[0], complaints[0]
    where = names[field] + "".join(f"[{item}]" for item in items)
    if first["type"] == "too_long":
        return f"{where} must have at most {first['ctx']['max_length']} items, got {len(first['input'])}"
    if first["type"] == "too_short":
        return f"{where} must have at least {first['ctx']['min_length']} items, got {len(first['input'])}"
    if first["type"] == "missing":
        return f"{where} is missing"
    rules = [
        each["msg"].removeprefix("Input should be ")
        for each, place in zip(complaints, places, strict=True)
        if place == places[0]
    ]
    return f"{where} must be {' or '.join(rules)}, got {reprlib.repr(first['input'])}"
