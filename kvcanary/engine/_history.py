"""Tells the story of a slot: which requests and which lines of the engine allocated, wrote, freed and read it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from ..violations import OF_A_READ, Reason, Violation
from ._stacks import Stack, stack_lines
from ._stints import Stint, Stints
from ._trace import Moment, Observer, SlotCall, Trace, Work
from ._workloads import Cancel

_ENTRIES, _TABLES, _COLUMNS = 8, 4, 10  # the most that are shown
_DIAGNOSED = 64  # an engine in "log" mode may go on to find thousands
_OF_THE_FREED = {Reason.FREED, Reason.WRITE_TO_FREE, Reason.DOUBLE_FREE}
_OF_SHARING = OF_A_READ | {Reason.WRITE_CONFLICT}
_OF_ANOTHERS = {Reason.MISPLACED, Reason.BROKEN_CHAIN, Reason.WRONG_PREFIX}


class Diagnosis(NamedTuple):
    lines: Sequence[str]
    cause: tuple[str, ...]  # equal for failures that are probably one bug
    forwards: Sequence[int] = ()  # the engine probably went wrong on the way to one of these


class _Seen:
    """One violation, and all that its canary had been told by then."""

    def __init__(self, trace: Trace, violation: Violation, observer: Observer, count: int, stints: Stints) -> None:
        self._trace, self._violation, self._stints = trace, violation, stints
        entries = [entry for entry in observer.entries[:count] if entry.moment.event >= 0]
        # Within a forward, the slot is written before it is read.
        self._entries = [
            entry
            for _, group in groupby(entries, key=lambda each: id(each.moment))
            for entry in sorted(
                group, key=lambda each: isinstance(each, Work) and violation.slot not in each.row.written
            )
        ]
        works = [entry for entry in self._entries if isinstance(entry, Work) and entry.moment.step == violation.step]
        self._work = next((work for work in reversed(works) if work.row.number == violation.row), None)
        self.stint = stints.of[self._work] if self._work else None

    def diagnosis(self) -> Diagnosis:
        reason, slot = self._violation.reason, self._violation.slot
        found = self._work or next(reversed(self._entries), None)
        if found is None:
            return Diagnosis((), (reason.name,))
        if slot is None:
            lines = [f"  found in step {found.moment.step}", *stack_lines(found.moment.stack)]
            return Diagnosis(lines, (reason.name,), [found.moment.forward])
        holders = [entry for entry in self._entries if isinstance(entry, Work) and _holds(entry, slot)]
        lines = [*self._history(slot, holders), *self._tables(slot, holders)]
        calls = [entry for entry in self._entries if isinstance(entry, SlotCall) and slot in entry.slots]
        frees = [call.moment for call in calls if call.verb == "freed"]
        # When the slot came into the request's table, and when the last of its other users let go of it.
        gained = next((work for work in holders if self._stints.of[work] is self.stint), found).moment.forward
        others = {self._stints.of[work] for work in holders} - {self.stint}
        left = sorted(stint.last.moment.forward + 1 for stint in others)[-1:]
        born = max((call.moment.forward for call in calls if call.verb == "allocated"), default=0)
        if reason is Reason.LEAK and holders:  # a reference may have been lost at any time since it was allocated
            return Diagnosis(lines, (reason.name,), range(born, max(born, holders[-1].moment.forward) + 2))
        if reason in _OF_THE_FREED or (reason in _OF_SHARING and frees and frees[-1].forward > gained):
            kind = reason.name if reason is Reason.DOUBLE_FREE else "use after free"
            freers = [code.co_name for free in frees[-1:] for code, _ in free.stack[:3]]
            return Diagnosis(lines, (kind, *freers), [gained, *left])
        cause = ("another's KV" if reason in _OF_ANOTHERS else reason.name,)
        if reason is Reason.UNWRITTEN:
            return Diagnosis(lines, cause, [born, gained])
        if self.stint is None:
            return Diagnosis(lines, cause, left)
        return Diagnosis(lines, cause, [gained if reason in OF_A_READ else found.moment.forward])

    def _when(self, moment: Moment) -> str:
        event = self._trace.events[moment.event]
        return f"in cancel({event.id})" if isinstance(event, Cancel) else f"before step {moment.step}"

    def _history(self, slot: int, holders: list[Work]) -> Iterator[str]:
        story = list(self._story(slot, holders))
        yield f"The history of slot {slot}:" if story else f"The canary was never told of slot {slot}."
        yield from [f"  ... {len(story) - _ENTRIES} earlier"] * (len(story) > _ENTRIES)
        shown: list[Stack] = []
        for text, stack in story[-_ENTRIES:]:
            yield f"  {text}" + ", from the same lines" * (bool(stack) and stack in shown)
            yield from () if stack in shown else stack_lines(stack)
            shown.append(stack)

    def _story(self, slot: int, holders: list[Work]) -> Iterator[tuple[str, Stack]]:
        """Of a request's reads, only its first and the one at fault."""
        coming, holder, readers = list(holders), None, set[Stint]()
        for entry in self._entries:
            if isinstance(entry, SlotCall):
                if slot in entry.slots:
                    whose = ""
                    if entry.verb == "allocated" and coming and not self._freed_between(slot, entry, coming[0]):
                        whose = f" for {self._stints.of[coming[0]].name}"
                    elif entry.verb == "freed" and holder:
                        whose = f" after its use by {holder.name},"
                    yield f"{entry.verb}{whose} {self._when(entry.moment)}", entry.moment.stack
            elif coming and entry is coming[0]:
                holder, row = self._stints.of[coming.pop(0)], entry.row
                if entry.writes and slot in row.written:
                    verb, position, readers = "written", row.start + row.written.index(slot), {holder}
                elif entry.reads and (holder not in readers or entry is self._work):
                    verb, position = "read", row.position_read(slot) or 0
                    readers.add(holder)
                else:
                    continue
                yield f"{verb} by {holder.name} in step {entry.moment.step}, at position {position}", entry.moment.stack
        if holder and self._violation.reason is Reason.LEAK:
            for event in self._trace.events[holders[-1].moment.event :]:
                if isinstance(event, Cancel) and any(each.id == event.id for each in holder.requests):
                    yield f"still held after cancel({event.id})", []

    def _freed_between(self, slot: int, call: SlotCall, work: Work) -> bool:
        start, end = (next(i for i, entry in enumerate(self._entries) if entry is each) for each in (call, work))
        between = self._entries[start + 1 : end]
        return any(isinstance(entry, SlotCall) and entry.verb == "freed" and slot in entry.slots for entry in between)

    def _tables(self, slot: int, holders: list[Work]) -> Iterator[str]:
        """The last table of each request that held it, with the tokens that each page stands for there."""
        latest = {self._stints.of[work]: work for work in holders if work.row.pages}
        shown = sorted(latest.items(), key=lambda pair: pair[1].moment.forward)[-_TABLES:]
        labels = [f"{stint.name} in step {work.moment.step}" for stint, work in shown]
        for number, (label, (_, work)) in enumerate(zip(labels, shown, strict=True)):
            page, pages = slot // work.row.page_size, work.row.pages
            if not number:
                yield f"The tables that hold its page, {page}:"
            first = max(0, min(pages.index(page) - _COLUMNS // 2, len(pages) - _COLUMNS)) if page in pages else 0
            cells = [f">{each}<" if each == page else f"{each} " for each in pages[first : first + _COLUMNS]]
            cells = [*[f"({first} more)"] * bool(first), *cells, *["..."] * (first + _COLUMNS < len(pages))]
            yield f"  {label:<{max(map(len, labels))}} " + "".join(f"{cell:>5}" for cell in cells).rstrip()


def _holds(work: Work, slot: int) -> bool:
    return slot in work.row.written or work.row.position_read(slot) is not None


def diagnose(trace: Trace, violations: Sequence[Violation]) -> tuple[list[Violation], Diagnosis]:
    """The violations with their requests' ids, where those are certain, and the diagnosis of the first."""
    seen: dict[tuple[object, ...], _Seen] = {}
    for observer in trace.observers:
        if observer.found:
            stints = Stints(trace, observer)
            for violation, count in observer.found[:_DIAGNOSED]:
                seen.setdefault(_key(violation), _Seen(trace, violation, observer, count, stints))
    named = []
    for violation in violations:
        stint = seen[key].stint if (key := _key(violation)) in seen else None
        if stint and len(stint.requests) == 1 and violation.request_id is None:
            violation = replace(violation, request_id=stint.requests[0].id)
        named.append(violation)
    first = seen.get(_key(violations[0]))
    return named, first.diagnosis() if first else Diagnosis((), (violations[0].reason.name,))


def _key(violation: Violation) -> tuple[object, ...]:
    return violation.reason, violation.step, violation.row, violation.slot
