"""What a campaign searches, and what its workers are told and tell. All that passes between them is plain JSON."""

import gc
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import torch
from hypothesis import strategies as st

from .. import _journal
from . import shrinking

# A worker gives back GPU memory past this, since others share the GPU.
_KEPT_BYTES = 1 << 30


class Unchecked(Exception):
    """Raised by a check that has no verdict. The case is not counted, and the summary lists the text as not reached."""


def cause_of(error: Exception) -> tuple[str, ...]:
    """Where it was raised and as what, then the reasons of the violations that it is about."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    reasons = sorted({violation.reason.name for violation in getattr(error, "violations", ())})
    return (f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}", *reasons)


@dataclass(frozen=True)
class Property:
    name: str  # one that `CASE_TYPES` lists for its cases
    cases: Callable[[], st.SearchStrategy[Any]]
    # Raises if the property does not hold. It may return what it reached: names, or a count for each.
    check: Callable[[Any, torch.device], Iterable[str] | None]
    weight: int  # its share of the time for drawn cases
    edges: Callable[[Any], Iterable[str]] = lambda case: ()  # what a case reaches, as far as its fields say
    # Cases that every campaign runs once, the most telling first. Each worker makes the same list, and takes its share.
    planned: Callable[[Random, torch.device], Iterable[Any]] = lambda random, device: ()
    # Equal for failures that are probably one bug. Shrinking keeps to its first item.
    cause: Callable[[Exception], tuple[str, ...]] = cause_of
    # Its cases are made from a seed, which Hypothesis cannot shrink. They shrink as planned ones do.
    seeded: bool = False
    # For cases that run faster than Hypothesis draws them: this then draws in its place, and `simpler` shrinks.
    draw: Callable[[Random], Any] | None = None
    simpler: Callable[[Any], Iterator[Any]] = shrinking.simpler
    # More for a failure's message. It may be slow, since it is asked only about a case that has been shrunk.
    explain: Callable[[Any], str] | None = None

    def run(self, case: Any, device: torch.device) -> Counter[str]:
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # so that a lost context is blamed on the case that lost it
        with _journal.pinned(case):
            reached = Counter(self.check(case, device))
        if device.type == "cuda" and torch.cuda.memory_reserved(device) > _KEPT_BYTES:
            gc.collect()
            torch.cuda.empty_cache()
        return reached


@dataclass(frozen=True)
class Suite:
    properties: Sequence[Property]
    ran_on: str  # what is under test, in words
    goals: Sequence[str] = ()  # what a campaign should reach. Its summary names those that it did not
    goes_on: bool = False  # after a failure, search on for other causes
    patience: float = 60  # a case that takes this many seconds has hung


@dataclass(frozen=True)
class Job:
    seconds: float
    seed: int
    device: str | None = None  # None is a GPU if there is one
    target: str | None = None  # the user's code, for a suite that tests any
    index: int = 0  # of this worker
    count: int = 1
    restarts: int = 0  # of this worker, whose planned cases are not run again
    case: tuple[str, Any] | None = None  # a property's name and an encoded case, to run in place of a search
    shrink: bool = False  # run only simpler cases than that one


# Sets a suite up in the worker, which is not charged to its time, or raises ValueError. It must be a module's own
# function, for a worker on another machine to find it by name.
SuiteMaker = Callable[[Job, torch.device], Suite]


@dataclass(frozen=True)
class Failure:
    property_name: str
    case: Any  # encoded
    message: str
    cause: Sequence[str]
    slots: Sequence[int] = ()  # to mark when the case is drawn
