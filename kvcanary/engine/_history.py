"""Tells the story of a slot: which requests and which lines of the engine allocated, wrote, freed and read it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from ..violations import OF_A_READ, Reason, Violation
from ._runs import RequestRun, RequestRuns
from ._stacks import Stack, stack_lines
from ._trace import Moment, Recorder, RowStep, SlotCall, Trace
from ._traffic import Cancel

_ENTRIES, _TABLES, _COLUMNS = 8, 4, 10  # the most that are shown
_DIAGNOSED = 64  # an engine in "log" mode may go on to find thousands
_OF_THE_FREED = {Reason.FREED, Reason.WRITE_TO_FREE, Reason.DOUBLE_FREE}
_OF_SHARING = OF_A_READ | {Reason.WRITE_CONFLICT}
_OF_ANOTHERS = {Reason.MISPLACED, Reason.BROKEN_CHAIN, Reason.WRONG_PREFIX}


class Diagnosis(NamedTuple):
    lines: Sequence[str]
    cause: tuple[str, ...]  # equal for failures that are probably one bug
    forwards: Sequence[int] = ()  # the engine probably went wrong on the way to one of these


class _Sighting:
    """One violation, and all that its canary had been told by then."""

    def __init__(self, trace: Trace, violation: Violation, recorder: Recorder, count: int, runs: RequestRuns) -> None:
        self._trace, self._violation, self._runs = trace, violation, runs
        entries = [entry for entry in recorder.entries[:count] if entry.moment.event >= 0]
        # Within a forward, the slot is written before it is read.
        self._entries = [
            entry
            for _, group in groupby(entries, key=lambda each: id(each.moment))
            for entry in sorted(
                group, key=lambda each: isinstance(each, RowStep) and violation.slot not in each.row.written
            )
        ]
        steps = [entry for entry in self._entries if isinstance(entry, RowStep) and entry.moment.step == violation.step]
        self._at_fault = next((step for step in reversed(steps) if step.row.number == violation.row), None)
        self._run = runs.run_of[self._at_fault] if self._at_fault else None

    def request_id(self) -> int | None:
        """That of the row at fault, if it can be only one request."""
        requests = self._runs.requests_of[self._at_fault] if self._at_fault else []
        return requests[0].id if len(requests) == 1 else None

    def diagnosis(self) -> Diagnosis:
        reason, slot = self._violation.reason, self._violation.slot
        found = self._at_fault or next(reversed(self._entries), None)
        if found is None:
            return Diagnosis((), (reason.name,))
        if slot is None:
            lines = [f"  found in step {found.moment.step}", *stack_lines(found.moment.stack)]
            return Diagnosis(lines, (reason.name,), [found.moment.forward])
        holders = [entry for entry in self._entries if isinstance(entry, RowStep) and _holds(entry, slot)]
        lines = [*self._history(slot, holders), *self._tables(slot)]
        calls = [entry for entry in self._entries if isinstance(entry, SlotCall) and slot in entry.slots]
        frees = [call.moment for call in calls if call.verb == "freed"]
        # When the slot came into the request's table, and when the last of its other users let go of it.
        gained = next((step for step in holders if self._runs.run_of[step] is self._run), found).moment.forward
        others = {self._runs.run_of[step] for step in holders} - {self._run}
        left = sorted(run.last.moment.forward + 1 for run in others)[-1:]
        born = max((call.moment.forward for call in calls if call.verb == "allocated"), default=0)
        if reason is Reason.LEAK and holders:  # a reference may have been lost at any time since it was allocated
            return Diagnosis(lines, (reason.name,), range(born, max(born, holders[-1].moment.forward) + 2))
        if reason in _OF_THE_FREED or (reason in _OF_SHARING and frees and frees[-1].forward > gained):
            kind = reason.name if reason is Reason.DOUBLE_FREE else "use after free"
            freers = [code.co_name for code, _ in frees[-1].stack[:3]] if frees else []
            return Diagnosis(lines, (kind, *freers), [gained, *left])
        cause = ("another's KV" if reason in _OF_ANOTHERS else reason.name,)
        if reason is Reason.UNWRITTEN:
            return Diagnosis(lines, cause, [born, gained])
        if self._run is None:
            return Diagnosis(lines, cause, left)
        return Diagnosis(lines, cause, [gained if reason in OF_A_READ else found.moment.forward])

    def _when(self, moment: Moment) -> str:
        event = self._trace.events[moment.event]
        return f"in cancel({event.id})" if isinstance(event, Cancel) else f"before step {moment.step}"

    def _history(self, slot: int, holders: list[RowStep]) -> Iterator[str]:
        story = list(self._story(slot, holders))
        yield f"The history of slot {slot}:" if story else f"The canary was never told of slot {slot}."
        if len(story) > _ENTRIES:
            yield f"  ... {len(story) - _ENTRIES} earlier"
        shown: list[Stack] = []
        for text, stack in story[-_ENTRIES:]:
            if stack and stack in shown:
                yield f"  {text}, from the same lines"
            else:
                yield f"  {text}"
                yield from stack_lines(stack)
            shown.append(stack)

    def _story(self, slot: int, holders: list[RowStep]) -> Iterator[tuple[str, Stack]]:
        """Of a request's reads, only its first and the one at fault."""
        coming, readers = list(holders), set[RequestRun]()
        for index, entry in enumerate(self._entries):
            if isinstance(entry, SlotCall):
                if slot in entry.slots:
                    whose = self._whose(slot, entry.verb, index)
                    yield f"{entry.verb}{whose} {self._when(entry.moment)}", entry.moment.stack
            elif coming and entry is coming[0]:
                run, row = self._runs.run_of[coming.pop(0)], entry.row
                if entry.writes and slot in row.written:
                    verb, position, readers = "written", row.start + row.written.index(slot), {run}
                elif entry.reads and (run not in readers or entry is self._at_fault):
                    verb, position = "read", row.position_read(slot) or 0
                    readers.add(run)
                else:
                    continue
                text = f"{verb} by {self._runs.name(entry)} in step {entry.moment.step}, at position {position}"
                yield text, entry.moment.stack
        if holders and self._violation.reason is Reason.LEAK:
            holder = holders[-1]
            for event in self._trace.events[holder.moment.event :]:
                if isinstance(event, Cancel) and any(each.id == event.id for each in self._runs.requests_of[holder]):
                    yield f"still held after cancel({event.id})", []

    def _whose(self, slot: int, verb: str, index: int) -> str:
        """The call at `index` names no request. So it is credited to the next, or the last, to have the slot's page."""
        if verb == "allocated" and (step := _first_with_page(self._entries[index + 1 :], slot)):
            return f" for {self._runs.name(step)}"
        if verb == "freed" and (step := _first_with_page(self._entries[:index][::-1], slot)):
            return f" after its use by {self._runs.name(step)},"
        return ""

    def _tables(self, slot: int) -> Iterator[str]:
        """The last table of each request that had its page."""
        steps = [entry for entry in self._entries if isinstance(entry, RowStep) and entry.row.pages]
        latest = {self._runs.run_of[step]: step for step in steps if _has_page(step, slot)}
        shown = sorted(latest.values(), key=lambda step: step.moment.forward)[-_TABLES:]
        labels = [f"{self._runs.name(step)} in step {step.moment.step}" for step in shown]
        if len(set(labels)) < len(labels):  # as for the samples of one request
            labels = [f"{label}, row {step.row.number}" for label, step in zip(labels, shown, strict=True)]
        if shown:
            yield f"The tables that hold its page, {slot // shown[0].row.page_size}:"
        for label, step in zip(labels, shown, strict=True):
            yield f"  {label:<{max(map(len, labels))}} {_table_around(step.row.pages, slot // step.row.page_size)}"


def _table_around(pages: list[int], page: int) -> str:
    first = max(0, min(pages.index(page) - _COLUMNS // 2, len(pages) - _COLUMNS)) if page in pages else 0
    cells = [f">{each}<" if each == page else f"{each} " for each in pages[first : first + _COLUMNS]]
    if first:
        cells.insert(0, f"({first} more)")
    if first + _COLUMNS < len(pages):
        cells.append("...")
    return "".join(f"{cell:>5}" for cell in cells).rstrip()


def _holds(step: RowStep, slot: int) -> bool:
    return slot in step.row.written or step.row.position_read(slot) is not None


def _has_page(step: RowStep, slot: int) -> bool:
    return slot in step.row.written or slot // step.row.page_size in step.row.pages


def _first_with_page(entries: Sequence[RowStep | SlotCall], slot: int) -> RowStep | None:
    """None if the slot changes hands first."""
    for entry in entries:
        if isinstance(entry, RowStep):
            if _has_page(entry, slot):
                return entry
        elif entry.verb in ("allocated", "freed") and slot in entry.slots:
            break
    return None


def diagnose(trace: Trace, violations: Sequence[Violation]) -> tuple[list[Violation], Diagnosis]:
    """The violations with their requests' ids, where those are certain, and the diagnosis of the first."""
    seen: dict[tuple[object, ...], _Sighting] = {}
    for recorder in trace.recorders:
        if recorder.found:
            runs = RequestRuns(trace, recorder)
            for violation, count in recorder.found[:_DIAGNOSED]:
                seen.setdefault(_key(violation), _Sighting(trace, violation, recorder, count, runs))
    named = []
    for violation in violations:
        if violation.request_id is None and (sighting := seen.get(_key(violation))):
            violation = replace(violation, request_id=sighting.request_id())
        named.append(violation)
    first = seen.get(_key(violations[0]))
    return named, first.diagnosis() if first else Diagnosis((), (violations[0].reason.name,))


def _key(violation: Violation) -> tuple[object, ...]:
    return violation.reason, violation.step, violation.row, violation.slot
