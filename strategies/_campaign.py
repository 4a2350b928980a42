"""Runs every property for its share of a time budget, and shrinks the first failure."""

import re
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings

from kvcanary import _environment
from kvcanary.configure import triton_obstacle
from kvcanary.ledger import quiet

from . import _saved
from ._differential import subject_backend
from ._properties import PROPERTIES, Property

_SHRINK_SECONDS = 60
# Hypothesis plans its search by the number of examples, and keeps a tree of them all: so run many rounds of this many.
_ROUND = 500


@dataclass(frozen=True)
class Failure:
    """Plain values, so that it can come back from a worker."""

    property_name: str
    document: str  # the saved case
    message: str
    slots: list[int]
    signature: str  # equal for failures that are probably one bug


@dataclass
class Results:
    ran_on: set[str] = field(default_factory=set)
    cases: Counter[str] = field(default_factory=Counter)
    edges: Counter[str] = field(default_factory=Counter)
    failures: list[Failure] = field(default_factory=list)

    def merge(self, other: "Results") -> None:
        """Of failures with one signature, the shortest case stays."""
        self.ran_on |= other.ran_on
        self.cases.update(other.cases)
        self.edges.update(other.edges)
        by_length = sorted(self.failures + other.failures, key=lambda each: (len(each.document), each.document))
        self.failures = list({failure.signature: failure for failure in reversed(by_length)}.values())[::-1]


def failure_of(tested: Property, case: Any, error: Exception) -> Failure:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    origin = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
    message = str(error) if isinstance(error, AssertionError) else f"{origin}: {error}"
    reasons = sorted(set(re.findall(r"\b[A-Z]+(?:_[A-Z]+)*\b(?<=[A-Z]{4})", message)))
    slots = sorted(slot for slot in getattr(error, "slots", ()) if slot is not None)
    return Failure(tested.name, _saved.dumps(case, tested.name), message, slots, f"{tested.name} {origin} {reasons}")


def prepare(device: torch.device) -> str:
    """Compile every kernel, which is not charged to the budget. Returns what the properties will run on."""
    if subject_backend() == "reference":
        return f"the reference alone on {device}: Triton is not installed"
    if obstacle := triton_obstacle(device):
        raise ValueError(f"kv-canary: the kernels cannot run on {device}: {obstacle}")
    from kvcanary.kernels import launch
    from kvcanary.kernels.triton_backend import all_variants

    launch.load(all_variants(), device)
    where = "interpreted on the CPU" if launch.INTERPRETED else f"compiled for {torch.cuda.get_device_name(device)}"
    return f"Triton {launch.VERSION} kernels, {where}"


class _Stop(BaseException):
    """Hypothesis lets this through, where it would shrink an Exception."""


class _Search:
    def __init__(self, tested: Property, device: torch.device, results: Results, deadline: float) -> None:
        self._tested, self._device, self._results, self._deadline = tested, device, results, deadline
        self.failure: Failure | None = None

    def run(self, seed_text: str, on_case: Callable[[], None]) -> None:
        @seed(seed_text)
        @settings(
            settings.get_profile("default"),
            max_examples=_ROUND,
            derandomize=False,
            database=None,
            deadline=None,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
            verbosity=Verbosity.quiet,
        )
        @given(self._tested.cases())
        def holds(case: Any) -> None:
            self._try(case)
            on_case()

        try:
            holds()
        except Exception:
            if self.failure is None:
                raise

    def _try(self, case: Any) -> None:
        tested, searching = self._tested, self.failure is None
        if time.monotonic() > self._deadline and self._results.cases[tested.name]:
            raise _Stop
        self._results.cases[tested.name] += searching
        try:
            tested.run(case, self._device)
        except Exception as error:
            # The shrinker tries only simpler cases, so the latest failure is the simplest.
            self.failure = failure_of(tested, case, error)
            if _environment.cuda_context_lost():
                raise _Stop from None
            if searching:
                self._deadline = time.monotonic() + _SHRINK_SECONDS
            raise
        if searching:
            self._results.edges.update(tested.edges(case))


def run_campaign(
    seconds: float, seed_text: str, device: torch.device, progress: Callable[[str, Results], None] = lambda *_: None
) -> Results:
    results = Results(ran_on={prepare(device)})
    end, weight_left = time.monotonic() + seconds, sum(each.weight for each in PROPERTIES.values())
    # Light properties go first, so that what they leave or overrun is shared among the heavy ones.
    for tested in sorted(PROPERTIES.values(), key=lambda each: each.weight):
        now = time.monotonic()
        search = _Search(tested, device, results, now + (end - now) * tested.weight / weight_left)
        weight_left -= tested.weight
        with suppress(_Stop), quiet():
            while search.failure is None:
                round_seed = f"{seed_text} {tested.name} {results.cases[tested.name]}"
                search.run(round_seed, lambda name=tested.name: progress(name, results))  # type: ignore[misc]
        if search.failure is not None:
            results.failures.append(search.failure)
            break
    return results
