"""Runs the reference and the kernels side by side, and holds every word of their results equal."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from typing import TypeVar

import torch

from kvcanary import Canary, Report, Violation
from kvcanary.records import RECORD_WORDS, ROW_MASK, STATE_SHIFT, State
from kvcanary.violation_log import quiet

from ..._forward.built_step import BuiltStep, records_of
from ..._forward.kv_layouts import NO_KV, KVLayout
from ..._forward.memory import GuardBands
from ..._forward.step_case import StepCase
from .tunings import tuned_for

T = TypeVar("T")

CPU = torch.device("cpu")
# Among the words that are compared for each slot. A canary with pins has those after the record.
_CHAIN, _WRITER, _PIN_KEY, _PINNED_CHAIN = 1, 3, RECORD_WORDS, RECORD_WORDS + 1


class Discrepancy(AssertionError):
    """A property does not hold. `slots` are marked when the case is drawn: by default, those of `violations`."""

    def __init__(self, message: str, slots: Iterable[int | None] = (), violations: Sequence[Violation] = ()) -> None:
        super().__init__(message)
        self.slots, self.violations = frozenset(slots or (violation.slot for violation in violations)), violations


def subject_backend() -> str:
    """Where Triton cannot be installed, the reference is still held to the other two oracles."""
    return "triton" if find_spec("triton") else "reference"


class MemoryWatch:
    """Guard bands around what is allocated `during` it. Kernels on a CPU may not even read them."""

    def __init__(self) -> None:
        self._enforced: Callable[[], AbstractContextManager[None]] = nullcontext
        self._guards = GuardBands(lambda start, end: None)
        if subject_backend() == "triton":
            from kvcanary.kernels.cpu.interpreter.memory import Fence

            fence = Fence()
            self._enforced, self._guards = fence.enforced, GuardBands(fence.add)

    @contextmanager
    def during(self) -> Iterator[None]:
        with self._guards.in_use(), self._enforced(), quiet():
            yield

    def check(self) -> None:
        if not self._guards.are_intact():
            raise Discrepancy("a kernel stored outside its buffers")


class BackendPair:
    """The reference on the CPU and the kernels on `device`, each with a step of its own and with that step's past.

    With `follows`, the kernels' step has no batch of its own, and is kept up to date by copying.
    """

    def __init__(
        self, case: StepCase, device: torch.device, follows: bool = False, constants: KVLayout = NO_KV
    ) -> None:
        self._device, self.watch = device, MemoryWatch()
        with self.watch.during():
            leader = BuiltStep(case, CPU, constants)
            self.steps = (leader, leader.follower(device) if follows else BuiltStep(case, device, constants))
            reference = leader.canary(backend="reference")
            with tuned_for(leader, device) if subject_backend() == "triton" else nullcontext():
                subject = self.steps[1].canary(backend=subject_backend())
        self.canaries = (reference, subject)
        self._watched, self._seen = leader.pool.watched, [0, 0]
        self._adopt_the_past(case.step)

    def _adopt_the_past(self, steps: int) -> None:
        """The reference works it out for both: the kernels write prefixes in other cases, and interpreting is slow."""
        reference, subject = self.canaries
        self._compare_records([self._records(canary) for canary in self.canaries])
        with self.watch.during():
            self.steps[0].adopt(reference)
            if reference._pool.pins.tensor is not None:
                subject._pool.pins.made_like(subject._pool.hot)
        self.copy_records()
        subject._has_seen_states = reference._has_seen_states
        assert reference._backend is not None
        assert subject._backend is not None
        counters = reference._backend.counters()._replace(steps=steps)
        reference._backend.reset(counters)
        subject._backend.reset(counters)

    def run(self, action: Callable[[BuiltStep, Canary], T]) -> tuple[T, T]:
        with self.watch.during():
            return action(self.steps[0], self.canaries[0]), action(self.steps[1], self.canaries[1])

    def compare(self, contested: torch.Tensor | None = None, rivals: Collection[int] | None = ()) -> Report:
        """Raise a `Discrepancy` at any difference, and return the kernels' report of what was new.

        `contested` slots were stored to twice in one launch, where on a GPU either store may win. If the stores were
        alike, only the writer's row is left out of the comparison. Otherwise those records are, and so are the
        violations of the rows in `rivals`; None stands for every row.
        """
        with self.watch.during():
            reports = [canary.report() for canary in self.canaries]
        for side, report in enumerate(reports):
            reports[side] = replace(report, violations=report.violations[self._seen[side] :])
            self._seen[side] = len(report.violations)
        records = [self._records(canary) for canary in self.canaries]
        found = [Counter(report.violations) for report in reports]
        if contested is not None and len(contested) and self._races():
            raced, places = set(contested.tolist()), torch.isin(self._watched, contested)
            if self.canaries[0]._pool.pins.tensor is not None and (rivals is None or rivals):
                _forget_the_winners_pins(records, places)
            for side, words in enumerate(records):
                words[places, _WRITER] &= ~ROW_MASK
                words[places, RECORD_WORDS:] = 0  # Requests that are alike may still pin other lengths.
                if rivals is None or rivals:
                    words[places] = 0
                kept = [v for v in reports[side].violations if rivals is not None and v.row not in rivals]
                found[side] = Counter(replace(v, writer_row=None) if v.slot in raced else v for v in kept)
        if found[0] != found[1]:
            missing, extra = list((found[0] - found[1]).elements()), list((found[1] - found[0]).elements())
            lines = [_describe("only the reference reports", missing), _describe("only the kernels report", extra)]
            raise Discrepancy("\n".join(filter(None, lines)), violations=missing + extra)
        self._compare_records(records)
        totals = [replace(report, violations=()).to_dict() for report in reports]
        if wrong := {name: (value, totals[1][name]) for name, value in totals[0].items() if value != totals[1][name]}:
            raise Discrepancy(f"totals differ (reference, kernels): {wrong}")
        self.watch.check()
        self.compare_kv()
        self.copy_records()
        return reports[1]

    def copy_records(self) -> None:
        source, target = map(records_of, self.canaries)
        for name, part in product(source, self._parts()):
            target[name][part].copy_(source[name][part])

    def compare_kv(self) -> None:
        for number, views in enumerate(zip(*(step.pool.views for step in self.steps), strict=True)):
            if self.steps[0].pool.used.start:
                ours, theirs = (_bytes_of(view.read(self._watched.to(view.tensor.device))) for view in views)
            else:  # whole storages, so that the gaps between rows are compared too
                ours, theirs = (_bytes_of(view.tensor) for view in views)
            if not torch.equal(ours, theirs):
                raise Discrepancy(f"the bytes of kv[{number}] differ")

    def _races(self) -> bool:
        return self._device.type != "cpu"

    def _parts(self) -> tuple[slice, slice]:
        used = self.steps[0].pool.used
        return slice(len(self._watched) - len(used)), slice(used.start, used.stop)

    def _records(self, canary: Canary) -> torch.Tensor:
        kept = {
            name: torch.cat([each[part] for part in self._parts()]).cpu() for name, each in records_of(canary).items()
        }
        if "shares" in kept:  # Those of other slots mean nothing.
            kept["shares"][kept["hot"][:, 0] >> STATE_SHIFT != State.LIVE] = 0
        return torch.cat(list(kept.values()), 1)

    def _compare_records(self, records: list[torch.Tensor]) -> None:
        if not torch.equal(*records):
            differing = (records[0] != records[1]).any(1)
            shown = [" ".join(f"{word % 2**64:016x}" for word in side[differing][0].tolist()) for side in records]
            slots = self._watched[differing].tolist()
            raise Discrepancy(
                f"slot {slots[0]}'s record differs\n  reference {shown[0]}\n  kernels   {shown[1]}", slots
            )


def _forget_the_winners_pins(records: list[torch.Tensor], contested: torch.Tensor) -> None:
    """If a request's last pinned slot is contested, its later tokens remember the chain of whichever store won."""
    ours, theirs = (
        torch.isin(words[:, _PINNED_CHAIN], words[contested, _CHAIN]) & (words[:, _PINNED_CHAIN] != 0)
        for words in records
    )
    for words in records:
        words[ours | theirs, _PIN_KEY : _PINNED_CHAIN + 1] = 0


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).cpu()


def _describe(title: str, violations: list[Violation]) -> str:
    return "\n  ".join([f"{title}:", *map(repr, violations[:5])]) if violations else ""
