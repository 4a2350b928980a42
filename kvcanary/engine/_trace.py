"""Records what an engine tells its canaries during one workload, and from which lines of its code."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from ..backend import Backend, CanaryState, Counters, Job, Mark, News
from ..reference import ReferenceBackend
from ..violations import Violation
from ._listed import WORD, ListedBatch, ListedRow, contents, link
from ._quick import UNSALTED, QuickBackend
from ._stacks import Stack, stack_of
from ._traffic import Event, Request, Submit

_MARKS = {Mark.ALLOCATE: "allocated", Mark.FREE: "freed", Mark.ABANDON: "abandoned"}


class Moment(NamedTuple):
    event: int  # the latest of the workload, or -1
    turn: int  # how many times the engine's `step` had been called
    forward: int  # how many had ended, on all canaries
    step: int  # as this canary counts
    stack: Stack


class SlotCall(NamedTuple):
    moment: Moment
    verb: str
    slots: list[int]


@dataclass(eq=False, slots=True)
class RowStep:
    """One request's share of a forward."""

    moment: Moment
    row: ListedRow
    writes: bool
    reads: bool
    chains: list[int]  # before its new tokens, and after each
    request_id: Hashable  # as the engine gave it, or None


class Output(NamedTuple):
    moment: Moment
    request: Request
    sample: int
    tokens: tuple[int, ...]
    aborted: bool


class LateWork(NamedTuple):
    launched: Moment
    waiting_frames: int  # how many of the engine's frames belong to the call that waits for it


class Trace:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.recorders: list[Recorder] = []
        self.turns = self.forwards = 0
        self.checks: set[str] = set()  # that were on
        self.outputs: list[Output] | None = None  # None unless the engine uses the toy model
        self.lost_a_chain = False
        self.streams: list[Any] = []  # the engine's `ToyStream`s
        self.late: LateWork | None = None  # while one of them runs some

    def now(self, step: int = 0) -> Moment:
        """Work that lands late belongs to the event that launched it, and to the lines that did."""
        stack = stack_of(sys._getframe(1))
        if self.late:
            launched, own_frames = self.late.launched, stack[: len(stack) - self.late.waiting_frames]
            return launched._replace(forward=self.forwards, step=step, stack=own_frames + launched.stack)
        return Moment(len(self.events) - 1, self.turns, self.forwards, step, stack)

    def requests(self, until: int | None = None) -> list[Request]:
        """Those submitted, up to and including an event."""
        events = self.events if until is None else self.events[: until + 1]
        return [event.request for event in events if isinstance(event, Submit)]

    def observe(self, backend: Backend, pool: CanaryState) -> Any:
        self.recorders.append(recorder := Recorder(self, backend, pool))
        return recorder


# The trace of the workload whose engine is running.
current = ContextVar[Trace | None]("trace", default=None)


class Recorder:
    """Stands in front of one canary's backend, and notes each call on its way there."""

    def __init__(self, trace: Trace, backend: Backend, pool: CanaryState) -> None:
        suits = type(backend) is ReferenceBackend and pool.hot.device.type == "cpu" and not pool.kv
        self._quick = QuickBackend(pool) if suits and not pool.constants else None
        self._trace, self._backend, self._pool = trace, self._quick or backend, pool
        self._step = 0
        self.entries: list[SlotCall | RowStep] = []
        self.found: list[tuple[Violation, int]] = []  # each with how many entries there were by then
        if pool.track_allocations:
            trace.checks.add("lifetime check")
        if pool.kv:
            trace.checks.add("KV byte check")

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_backend"), name)

    def _can_look(self) -> bool:
        """A canary may outlive its workload, and reading a tensor would spoil the capture of a CUDA graph."""
        capturing = self._pool.hot.is_cuda and torch.cuda.is_current_stream_capturing()
        return current.get() is self._trace and not capturing

    def run(self, jobs: Sequence[Job], advance: bool) -> None:
        done = False
        if self._can_look():
            moment, batches = (
                self._trace.now(self._step),
                [ListedBatch(job.batch, self._pool.padding_row) for job in jobs],
            )
            for job, batch in zip(jobs, batches, strict=True):
                self._note_checks(batch)
                ids = job.request_ids or {}
                self.entries += [
                    RowStep(moment, row, job.write, job.verify, self._chains(row), ids.get(row.number))
                    for row in batch.rows
                ]
            whole = advance and all(job.write and job.verify for job in jobs)
            done = whole and self._quick is not None and self._quick.try_step(batches)
        if not done:
            self._backend.run(jobs, advance)
        if advance:
            self._step += 1
            self._trace.forwards += 1

    def _note_checks(self, batch: ListedBatch) -> None:
        given = {
            "digest check": any(row.digest for row in batch.rows),
            "position check": batch.positions,
            "token check": batch.expected and max(batch.expected) >= 0,
        }
        self._trace.checks.update(name for name, is_on in given.items() if is_on)

    def _chains(self, row: ListedRow) -> list[int]:
        seed = row.digest or UNSALTED
        if row.start and not row.digest:
            slots = row.slots()[row.start - 1 : row.start]
            known = bool(slots) and 0 <= slots[0] < len(self._pool.hot) and row.first_read < row.start
            seed = int(self._pool.hot[slots[0], 1]) if known else 0
            self._trace.lost_a_chain |= not known
        return [chain & WORD for chain in accumulate(map(link, contents(row.tokens, row.start)), initial=seed)]

    def _note(self, verb: str, indices: torch.Tensor) -> list[int] | None:
        if not self._can_look():
            return None
        slots = indices.tolist()
        self.entries.append(SlotCall(self._trace.now(self._step), verb, slots))
        return slots

    def mark(self, slots: torch.Tensor, mark: Mark) -> None:
        listed = self._note(_MARKS[mark], slots)
        if not (listed and self._quick and self._quick.try_mark(listed, mark)):
            self._backend.mark(slots, mark)

    def save(self, slots: torch.Tensor) -> torch.Tensor:
        self._note("copied away", slots)
        return self._backend.save(slots)

    def restore(self, slots: torch.Tensor, saved: torch.Tensor, check_bytes: bool) -> None:
        self._note("filled by a copy", slots)
        self._backend.restore(slots, saved, check_bytes)

    def find_leaks(self) -> None:
        self._trace.checks.add("leak check")
        self._backend.find_leaks()

    def news(self) -> News:
        news = self._backend.news()
        if self._can_look():
            self.found += [(violation, len(self.entries)) for violation in news.violations]
        return news

    def reset(self, counters: Counters) -> None:
        self._step = counters.steps
        self._backend.reset(counters)
