"""What a campaign searches, what each of its workers is asked to do, and what a worker can find."""

import gc
import json
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, Self

import torch
from hypothesis import strategies as st

from .. import _journal
from .._saved.codec import encode
from .._saved.files import decode_case
from . import shrinking

# A worker gives back GPU memory past this, since others share the GPU.
_KEPT_BYTES = 1 << 30
_bytes_in_use: dict[torch.device, int] = {}  # by something else in this process, such as a user's model

# Equal for failures that are probably one bug. Shrinking keeps to its first item.
Cause = tuple[str, ...]


class Unchecked(Exception):
    """Raised by a check that has no verdict. The case is not counted, and the summary lists the text as not reached."""


def attribute_of(error: Exception, name: str) -> Any:
    """What a check has put on its failure. An exception of the user's own may have that name for something else."""
    return getattr(error, name, ()) if isinstance(error, AssertionError | ExceptionGroup) else ()


def cause_of(error: Exception) -> Cause:
    """Where it was raised and as what, then the reasons of the violations that it is about."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    reasons = sorted({violation.reason.name for violation in attribute_of(error, "violations")})
    return (f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}", *reasons)


@dataclass(frozen=True)
class FromSeed:
    """Cases from a plain random generator, which is far quicker than Hypothesis. `Property.simpler` shrinks them."""

    draw: Callable[[Random], Any]


@dataclass(frozen=True)
class Property:
    """Something that must hold for every case of one kind.

    Args:
        name: The name that saved cases know it by.
        cases: A function that returns a Hypothesis strategy, or a `FromSeed`.
        check: Raises if the property does not hold, and may return the situations that the case reached: names, or a
            count for each. Each member of an `ExceptionGroup` is a failure of its own. An exception's attribute
            `reached` has the situations that a failing case got to, and `slots` those to mark when it is drawn.
        weight: Its share of the drawn cases' time, or of their number.
        situations: Those that a case reaches, as far as its fields say.
        planned: Cases that every campaign runs once, the most telling first. Each worker makes the same list, and
            takes its share.
        cause: Tells one bug from another.
        simpler: Shrinks a case that Hypothesis did not draw, or that killed its worker.
        explain: More for a failure's message. It may be slow, since it is asked only about a case that was shrunk.
    """

    name: str
    cases: Callable[[], st.SearchStrategy[Any]] | FromSeed
    check: Callable[[Any, torch.device], Iterable[str] | None]
    weight: int
    situations: Callable[[Any], Iterable[str]] = lambda case: ()
    planned: Callable[[Random, torch.device], Iterable[Any]] = lambda random, device: ()
    cause: Callable[[Exception], Cause] = cause_of
    simpler: Callable[[Any], Iterator[Any]] = shrinking.simpler
    explain: Callable[[Any], str] | None = None

    def run(self, case: Any, device: torch.device) -> Counter[str]:
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # so that a lost context is blamed on the case that lost it
        with _journal.pinned(case):
            reached = Counter(self.check(case, device))
        if device.type == "cuda":
            _give_memory_back(device)
        return reached


def _give_memory_back(device: torch.device) -> None:
    """Collecting takes as long as many cases, so memory that it could not free last time is no reason to try again."""
    reserved = torch.cuda.memory_reserved(device)
    _bytes_in_use[device] = min(_bytes_in_use.get(device, 0), reserved)
    if reserved > _bytes_in_use[device] + _KEPT_BYTES:
        gc.collect()
        torch.cuda.empty_cache()
        _bytes_in_use[device] = torch.cuda.memory_reserved(device)


@dataclass(frozen=True)
class Suite:
    properties: Sequence[Property]
    ran_on: str  # what is under test, in words
    situations: Sequence[str] = ()  # what a campaign should reach. Its summary names those that it did not
    goes_on: bool = False  # after a failure, search on for other causes
    patience: float = 60  # a case that takes this many seconds has hung
    enough_cases: int = 0  # a clean run of fewer is called thin


@dataclass(frozen=True)
class Trial:
    """One case to run on one property, in a form that can pass between processes."""

    property_name: str
    case_json: str

    @classmethod
    def of(cls, case: Any, property_name: str) -> Self:
        return cls(property_name, json.dumps(encode(case), separators=(",", ":")))

    def case(self) -> Any:
        return decode_case(json.loads(self.case_json))


@dataclass(frozen=True)
class Failure:
    trial: Trial
    message: str
    cause: Cause
    slots: tuple[int, ...] = ()  # to mark when the case is drawn
    earlier: tuple[Trial, ...] = ()  # it fails only in a process that has run these


@dataclass(frozen=True)
class WorkerConfig:
    """A search ends when either `seconds` or `cases` is used up. None is no limit."""

    seconds: float | None
    seed: int
    device: str | None = None  # None is a GPU if there is one
    target: str | None = None  # the user's code, for a suite that tests any
    cases: int | None = None
    known: tuple[Cause, ...] = ()  # a failure with one of these causes is set aside

    # The worker's place in its campaign, and how far the workers that it replaces had got.
    index: int = 0
    count: int = 1
    restarts: int = 0
    planned_done: int = 0
    reported: tuple[Cause, ...] = ()

    # In place of a search, run these in order and judge the last; or, with `shrink`, run cases simpler than the last.
    given: tuple[Trial, ...] = ()
    shrink: bool = False
    explain: bool = True

    @property
    def replaying(self) -> bool:
        return bool(self.given) and not self.shrink


# Sets a suite up in the worker, which is not charged to its time, or raises ValueError. It must be a module's own
# function, for a worker on another machine to find it by name.
SuiteMaker = Callable[[WorkerConfig, torch.device], Suite]
