"""What a worker tells its campaign. Between processes, each message is one JSON text."""

import json
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any, Literal, get_args

from pydantic import TypeAdapter

from .suite import Failure, Trial


@dataclass(frozen=True)
class Refused:
    """The suite cannot be set up, because of something that the user can mend."""

    reason: str


@dataclass(frozen=True)
class Ready:
    """The suite is set up. These are its fields."""

    ran_on: str
    property_names: list[str]
    situations: list[str]
    goes_on: bool
    patience: float
    enough_cases: int


# Why a case is run. One that is run "aside", to shrink, explain or lead up to another, does not count as a case.
Purpose = Literal["planned", "drawn", "given", "aside"]


@dataclass(frozen=True)
class Began:
    """A case begins. Unless the worker dies first, one of the next five messages ends it."""

    trial: Trial
    purpose: Purpose


@dataclass(frozen=True)
class Judged:
    """The case passed, or else a `Failed` follows for each cause that is new."""

    reached: dict[str, int]


@dataclass(frozen=True)
class NoVerdict:
    reason: str


@dataclass(frozen=True)
class NoRoom:
    """Other processes hold the GPU's memory, which says nothing about the case."""


@dataclass(frozen=True)
class SetAside:
    """The case failed, but only as a known finding does."""


@dataclass(frozen=True)
class LostContext:
    """The case took the CUDA context with it, so no later case in this worker would mean anything."""

    failure: Failure


@dataclass(frozen=True)
class Failed:
    """The latest case shows the worker's finding of this `number`: for the first time, or more simply than before."""

    number: int
    failure: Failure


@dataclass(frozen=True)
class Explained:
    """More for the end of that finding's message."""

    number: int
    text: str


@dataclass(frozen=True)
class CutShort:
    planned_left: int


@dataclass(frozen=True)
class Broke:
    """kvcanary itself failed, outside any case."""

    reason: str


@dataclass(frozen=True)
class Done:
    pass


@dataclass(frozen=True)
class Ended:
    """The worker has gone. Its pipe or its gateway says so in its place."""

    how: str


Message = (
    Refused
    | Ready
    | Began
    | Judged
    | NoVerdict
    | NoRoom
    | SetAside
    | LostContext
    | Failed
    | Explained
    | CutShort
    | Broke
    | Done
    | Ended
)
_KINDS = {kind.__name__: kind for kind in get_args(Message)}


@cache
def _adapter(kind: str) -> TypeAdapter[Any]:
    return TypeAdapter(_KINDS[kind])


def to_json(message: Message) -> str:
    return json.dumps([type(message).__name__, asdict(message)])


def from_json(text: str | bytes) -> Message:
    kind, fields = json.loads(text)
    return _adapter(kind).validate_python(fields)
