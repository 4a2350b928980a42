"""In each worker: issues receipts for the KV that it writes, and judges the KV that arrives."""

import functools
import hashlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...violations import Reason, Violation
from ..recompute import LayerGroup, Span
from ..requests import RequestId
from ..settings import Settings
from . import formats
from .fingerprints import RUN, GroupReader, Runs
from .formats import UNKNOWN, NotePart, Receipt, RunSource, Writer
from .identity import ArrivedKV, HeldKV
from .judging import RunFinding, judge_by_note, judge_by_receipts, judge_by_sources
from .ledgers import ANSWER_SECONDS, Found, LocalLedger, SharedLedger

_REASONS = {  # of several, the first is reported
    RunFinding.FOREIGN: Reason.FOREIGN_ARRIVAL,
    RunFinding.STALE: Reason.STALE_WEIGHTS,
    RunFinding.CHANGED: Reason.ARRIVAL_CHANGED,
}
_GAPS = {  # each completes "does not check:"
    RunFinding.NO_RECEIPT: "arrivals with no receipt: it has expired, or its writer is unguarded or does not share it",
    RunFinding.ROUNDED: "arrivals that are only close to their receipts, as after other rounding or compression",
    RunFinding.TWIN: "arrivals with the bytes of another tenant's or adapter's KV, since not every writer is known",
    RunFinding.PARTIAL: f"the edges of arrivals that begin or end inside a run of {RUN} positions",
    RunFinding.UNREAD: "parts of arrivals that cannot be read: a state that came with its forward, a layer or a page",
    RunFinding.UNANSWERED: "arrivals for which the server of receipts did not answer in time",
    RunFinding.NO_ADAPTER: "the weights of arrivals that come before their adapter has been loaded",
}


class ArrivalOutcome(IntEnum):
    """Of several ranks' outcomes, the highest holds."""

    GOOD = 0
    UNVERIFIED = 1
    BAD = 2


class Overseer(Protocol):
    """What the checker needs of a `Guard`."""

    settings: Settings

    @property
    def lock(self) -> AbstractContextManager[Any]: ...

    @property
    def steps(self) -> int: ...

    def found(self, violation: Violation, pages: Iterable[int] = ()) -> None: ...

    def poll(self, may_raise: bool = True) -> None: ...

    def does_not_check(self, text: str) -> None: ...

    def add_to_totals(self, **counts: int) -> None: ...


class _JudgedRun(NamedTuple):
    finding: RunFinding
    runs: Runs
    number: int

    @property
    def position(self) -> int:
        """Its first. Of a state, the last that it has seen."""
        runs = self.runs
        return int(runs.ends[self.number] - 1 if runs.reader.group.is_state else runs.starts[self.number])


@dataclass(eq=False)
class _OpenArrival:
    arrival: ArrivedKV
    runs: list[Runs]
    step: int
    shared: Found = field(default_factory=dict)  # what the server has answered
    lookup: "Future[Found | None] | None" = None
    deadline: float = 0.0
    written: list[tuple[HeldKV, Writer, Runs]] = field(default_factory=list)  # from it, and so in the same doubt
    is_unanswered: bool = False
    is_waiting: bool = False  # whether it has been judged as far as it can be without `lookup`


class ArrivalChecker:
    """`model` is what `model_digest` gives. Assign it again when the weights change.

    `wrote`, `hand_over` and `arrived` launch work on the current stream, and do not wait for it.
    """

    def __init__(self, guard: Overseer, model: bytes | None = None) -> None:
        self.model, self._guard, settings = model, guard, guard.settings
        self._local = LocalLedger(settings.receipt_bytes)
        self._shared = SharedLedger(settings.receipts) if settings.receipts else None
        self._reader_of = functools.cache(functools.partial(GroupReader, backend=settings.checks().backend))
        self._unfiled: deque[tuple[HeldKV, Writer, Runs]] = deque()
        self._open: list[_OpenArrival] = []
        self._weights_had: set[bytes] = set()
        self._has_unknown_writers = settings.unknown_writers
        guard.add_to_totals(
            arrivals_good=0, arrivals_bad=0, arrivals_unverified=0, tokens_arrived=0, tokens_unverified=0
        )

    @property
    def is_busy(self) -> bool:
        """Whether `settle` has anything to do."""
        return bool(self._open or self._unfiled)

    # Writing

    def wrote(self, written: Sequence[HeldKV]) -> None:
        """Issue receipts for what this worker has computed, from each `start` on."""
        with self._guard.lock:
            for held, own in zip(written, self._read(written), strict=True):
                self._issue(held, own)

    def hand_over(self, held: HeldKV, issues_receipts: bool = False) -> Callable[[], list[str]]:
        """The note for all that the spans hold. Any thread may call the result, which waits for the device.

        With `issues_receipts`, this also does what `wrote` does, and reads the KV only once.
        """
        with self._guard.lock:
            (own,), writer = self._read([held], from_start=False), self._writer(held)
            if issues_receipts:
                self._issue(held, own)
        return lambda: [_note_part(held, writer, runs).pack() for runs in own]

    def _read(self, helds: Sequence[HeldKV], from_start: bool = True) -> list[list[Runs]]:
        """The runs of each. Those of one layer group share their launches."""
        by_group: dict[LayerGroup, list[tuple[int, Span]]] = defaultdict(list)
        for number, held in enumerate(helds):
            for span in held.spans:
                span = _from_a_run_on(span, held.start if from_start else 0)
                if len(span.slots) and span.group.views:
                    by_group[span.group].append((number, span))
        read: list[list[Runs]] = [[] for _ in helds]
        for group, members in by_group.items():
            numbers, spans = zip(*members, strict=True)
            for number, runs in zip(numbers, self._reader_of(group).read(spans), strict=True):
                read[number].append(runs)
        return read

    def _writer(self, held: HeldKV) -> Writer:
        """Without its first head, which is the layer group's."""
        weights = _shortened(held.weights)
        if held.weights:
            self._weights_had.add(weights)
        return Writer(0, _shortened(self.model), weights)

    def _issue(self, held: HeldKV, read: list[Runs]) -> None:
        """What was computed from an arrival gets its receipts only once that has not proved bad."""
        doubted = (case.written for case in self._open if case.arrival.request_id == held.request_id)
        waiting: MutableSequence[tuple[HeldKV, Writer, Runs]] = next(doubted, self._unfiled)
        waiting.extend((held, self._writer(held), runs) for runs in read)

    def _file(self, held: HeldKV, writer: Writer, runs: Runs) -> None:
        runs.wait()  # and so for the checks of the forward that wrote them, which a GPU ends long after their launch
        self._guard.poll(may_raise=False)
        if held.standing.is_reported:
            return
        form, heading = runs.reader.form, writer._replace(first_head=runs.reader.group.first_head).pack()
        entries, fingerprints = [], runs.fingerprints()
        wholes = fingerprints["whole"][:, 0].tolist()
        are_own = runs.ends > held.start
        if not runs.reader.group.is_state and held.start >= held.standing.unverified_end:  # else it has begun again
            are_own &= runs.starts >= held.standing.unverified_end
        for is_own, source, heads, whole in zip(are_own, _sources(held, runs), fingerprints, wholes, strict=True):
            if is_own:
                entries.append((formats.key_of_source(form, source), heading + heads.tobytes()))
                if whole:  # zeros are nobody's
                    entries.append((formats.key_of_fingerprint(form, whole), source.pack()))
        self._local.add(entries)
        if self._shared and not isinstance(held, ArrivedKV):
            self._shared.add(entries)

    # Reading

    def arrived(self, arrivals: Sequence[ArrivedKV]) -> None:
        """Begin to judge them. The current stream must be ordered after their loads."""
        with self._guard.lock:
            for arrival, own in zip(arrivals, self._read(arrivals), strict=True):
                self._open.append(case := _OpenArrival(arrival, own, self._guard.steps))
                if arrival.note is None:
                    self._ask(case, [key for runs in own for key in _keys_of_sources(arrival, runs)])

    def settle(self, wait: bool = True) -> list[tuple[RequestId, ArrivalOutcome]]:
        """Judge what can be judged by now. With `wait`, that is every arrival that needs no answer from the server.

        This waits for the device only for an arrival, and never for the server. Any thread may call it.
        """
        with self._guard.lock:
            ready = [case for case in self._open if wait or all(runs.is_ready for runs in case.runs)]
            if ready and ready[-1].runs:
                ready[-1].runs[-1].wait()  # and so for every receipt that was issued before it
            self._file_what_is_ready()
            outcomes = []
            for case in ready:
                if (judged := self._judge(case)) is not None:
                    self._open.remove(case)
                    outcomes.append((case.arrival.request_id, outcome := self._conclude(case, judged)))
                    if outcome is ArrivalOutcome.GOOD and case.arrival.note and case.arrival.issues_receipts:
                        self._issue(case.arrival, case.runs)
                    if outcome is not ArrivalOutcome.BAD:
                        self._unfiled.extend(case.written)
                    self._file_what_is_ready()
            return outcomes

    def _file_what_is_ready(self) -> None:
        while self._unfiled and self._unfiled[0][2].is_ready:
            self._file(*self._unfiled.popleft())

    def drain(self) -> list[tuple[RequestId, ArrivalOutcome]]:
        """For an engine with nothing to serve: file every receipt, and judge what needs no more from the server."""
        with self._guard.lock:
            while self._unfiled:
                self._file(*self._unfiled.popleft())
            return self.settle()

    def close(self) -> None:
        """Judge every arrival that is left. Only this waits for the server, for a few seconds at most."""
        self.drain()
        while self._open:
            wait([case.lookup for case in self._open if case.lookup], ANSWER_SECONDS)
            self.settle()
        if self._shared:
            self._shared.close()
        self._reader_of.cache_clear()

    def _ask(self, case: _OpenArrival, keys: list[bytes]) -> None:
        if self._shared and keys:
            case.lookup, case.deadline = self._shared.look_up(keys), time.monotonic() + ANSWER_SECONDS

    def _take_answer(self, case: _OpenArrival) -> None:
        if case.lookup and (case.lookup.done() or time.monotonic() >= case.deadline):
            answer = case.lookup.result() if case.lookup.done() else None
            case.shared |= answer or {}
            case.lookup, case.is_unanswered, case.is_waiting = None, answer is None, False

    def _judge(self, case: _OpenArrival) -> list[_JudgedRun] | None:
        """The runs that are not exact. None, if the server has yet to answer."""
        self._take_answer(case)
        if case.is_waiting:
            return None
        parts, unasked = list(formats.read_note(case.arrival.note)), list[bytes]()
        judged = []
        for runs in case.runs:
            if own_parts := [part for part in parts if part.form == runs.reader.form]:
                findings = self._by_note(case.arrival, runs, own_parts)
            else:
                findings = self._by_ledgers(case, runs, unasked)
            for number, finding in enumerate(findings):
                if finding is not RunFinding.EXACT:
                    judged.append(_JudgedRun(_allowing_for_edges(finding, case.arrival, runs, number), runs, number))
        if judged:
            if case.lookup is None and not (case.is_unanswered or self._must_fail_at_once(case, judged)):
                self._ask(case, unasked)
            if case.lookup:
                case.is_waiting = True
                return None
        return judged

    def _must_fail_at_once(self, case: _OpenArrival, judged: list[_JudgedRun]) -> bool:
        """A second question could only tell whose bytes these are, and a token would go out meanwhile."""
        bad = _REASONS.keys() - {RunFinding.STALE} if self._allows_stale(case.arrival) else _REASONS.keys()
        is_bad = any(each.finding in bad for each in judged)
        return is_bad and case.arrival.note is None and self._guard.settings.mode != "log"

    def _by_note(self, arrival: ArrivedKV, runs: Runs, parts: list[NotePart]) -> Iterator[RunFinding]:
        writer = self._writer(arrival)
        expected = _note_part(arrival, writer, runs)
        # Old weights that are allowed must not hide what became of the bytes.
        if self._allows_stale(arrival):
            arrival.was_stale |= any(self._is_stale(writer, part.writer) for part in parts)
            return judge_by_note(runs.reader, expected, parts, lambda _: False)
        return judge_by_note(runs.reader, expected, parts, functools.partial(self._is_stale, writer))

    def _by_ledgers(self, case: _OpenArrival, runs: Runs, unasked: list[bytes]) -> Iterator[RunFinding]:
        """`unasked` gets the keys that the server may know more of."""
        arrival, reader = case.arrival, runs.reader
        writer = self._writer(arrival)._replace(first_head=reader.group.first_head)
        heading, is_stale = writer.pack(), functools.partial(self._is_stale, writer)
        # One layer's KV depends on no earlier token, and the same image may come under two names.
        may_be_alike = arrival.has_media or len({layer for layer, _ in reader.group.views}) == 1

        def values(key: bytes) -> list[bytes]:
            if key not in case.shared:
                unasked.append(key)
            return [*self._local.get(key), *case.shared.get(key, ())]

        lengths = [RUN] if reader.group.is_state else (runs.ends - runs.starts).tolist()
        for source, found, length in zip(_sources(arrival, runs), runs.fingerprints(), lengths, strict=True):
            filed = values(formats.key_of_source(reader.form, source))
            if heading + found.tobytes() in filed:  # the usual case, in a tenth of the time
                yield RunFinding.EXACT
                continue
            receipts = list(filter(None, (Receipt.unpack(data, reader.record) for data in filed)))
            finding = judge_by_receipts(reader, found, length, receipts, is_stale, arrival.may_mix_writers)
            if finding not in (RunFinding.EXACT, RunFinding.STALE):
                filed = values(formats.key_of_fingerprint(reader.form, int(found["whole"][0])))
                other = judge_by_sources(source, list(filter(None, map(RunSource.unpack, filed))), may_be_alike)
                if other is RunFinding.FOREIGN or (other and finding is not RunFinding.CHANGED):
                    finding = other
            yield RunFinding.UNANSWERED if case.is_unanswered and finding in _GAPS else finding

    def _is_stale(self, own: Writer, writer: Writer) -> bool:
        """Whether that writer had another checkpoint, or weights that this worker has since replaced."""
        is_another_model = UNKNOWN not in (own.model, writer.model) and own.model != writer.model
        return is_another_model or (
            own.weights not in (UNKNOWN, writer.weights) and writer.weights in self._weights_had
        )

    def _allows_stale(self, arrival: ArrivedKV) -> bool:
        return self._guard.settings.allow_stale_weights or arrival.may_be_stale

    def _conclude(self, case: _OpenArrival, judged: list[_JudgedRun]) -> ArrivalOutcome:
        arrival, guard = case.arrival, self._guard
        findings = {each.finding for each in judged}
        self._has_unknown_writers |= bool(findings & {RunFinding.NO_RECEIPT, RunFinding.ROUNDED})
        meanings = {}
        # Two tenants' KV may have the same bytes. So it is a leak only if nobody else could have written it.
        if not (self._has_unknown_writers or self._local.has_forgotten):
            meanings[RunFinding.TWIN] = RunFinding.FOREIGN
        if self._allows_stale(arrival):
            meanings[RunFinding.STALE] = RunFinding.EXACT
            arrival.was_stale |= RunFinding.STALE in findings
        judged = [each._replace(finding=meanings.get(each.finding, each.finding)) for each in judged]

        end = max((span.start + len(span.slots) for span in arrival.spans), default=arrival.start)
        is_unverified = _unread_positions(arrival, end)
        gaps = {RunFinding.PARTIAL} if is_unverified.any() else set()
        if not arrival.is_whole or arrival.lacks_its_adapter:
            is_unverified[arrival.start :] = True
            gaps.add(RunFinding.NO_ADAPTER if arrival.is_whole else RunFinding.UNREAD)
        for finding, runs, number in judged:
            if finding in _GAPS:
                is_unverified[max(arrival.start, runs.starts[number]) : runs.ends[number]] = True
                gaps.add(finding)
        if violation := _violation(case, judged):
            outcome = ArrivalOutcome.BAD
        else:
            outcome = ArrivalOutcome.UNVERIFIED if gaps or not case.runs else ArrivalOutcome.GOOD
        # Where pages are not whole runs, most loads have such an edge, and each would leave the next unverified.
        if outcome is ArrivalOutcome.UNVERIFIED and not arrival.may_mix_writers:
            arrival.standing.unverified_end = end
        guard.add_to_totals(
            tokens_arrived=max(0, end - arrival.start),
            tokens_unverified=0 if violation else int(is_unverified.sum()),
            **{f"arrivals_{outcome.name.lower()}": 1},
        )
        if violation:
            guard.found(violation, arrival.pages)
            first = min(each.position for each in judged if each.finding in _REASONS)
            for reader in arrival.other_readers(max(first, arrival.start)):
                guard.found(replace(violation, request_id=reader))
        else:
            for gap in gaps:
                guard.does_not_check(_GAPS[gap])
        return outcome


def _shortened(digest: bytes | None) -> bytes:
    return hashlib.blake2b(digest, digest_size=len(UNKNOWN)).digest() if digest else UNKNOWN


def _from_a_run_on(span: Span, position: int) -> Span:
    """From the run that holds `position`, or the first later one whose beginning the span has."""
    if span.group.is_state:
        return span
    start = max(position // RUN * RUN, span.start + -span.start % RUN)
    return Span(span.group, span.slots[start - span.start :], start)


def _sources(held: HeldKV, runs: Runs) -> list[RunSource]:
    return [RunSource(chain, held.owner) for chain in held.chains[runs.ends - 1].tolist()]


def _keys_of_sources(held: HeldKV, runs: Runs) -> list[bytes]:
    return [formats.key_of_source(runs.reader.form, source) for source in _sources(held, runs)]


def _note_part(held: HeldKV, writer: Writer, runs: Runs) -> NotePart:
    listed = np.empty(len(runs.ends), formats.note_record(runs.reader.heads))
    listed["end"], listed["chain"], listed["whole"] = runs.ends, held.chains[runs.ends - 1], runs.wholes()
    writer = writer._replace(first_head=runs.reader.group.first_head)
    return NotePart(runs.reader.form, held.owner, held.has_media, writer, listed)


def _allowing_for_edges(finding: RunFinding, arrival: ArrivedKV, runs: Runs, number: int) -> RunFinding:
    """A first run may hold this engine's own KV too, and nobody may have stopped writing where a last run ends."""
    if runs.reader.group.is_state:
        return finding
    start, end = runs.starts[number], runs.ends[number]
    is_mixed = start < arrival.start and (arrival.note is None or finding is RunFinding.CHANGED)
    is_short = end - start < RUN and finding is RunFinding.NO_RECEIPT
    return RunFinding.PARTIAL if is_mixed or is_short else finding


def _unread_positions(arrival: ArrivedKV, end: int) -> np.ndarray:
    """A mask of those that arrived in a span, ahead of its first run."""
    is_unread = np.zeros(end, dtype=bool)
    for span in arrival.spans:
        if not span.group.is_state:
            first_run = _from_a_run_on(span, arrival.start).start
            is_unread[max(span.start, arrival.start) : min(first_run, span.start + len(span.slots))] = True
    return is_unread


def _violation(case: _OpenArrival, judged: Sequence[_JudgedRun]) -> Violation | None:
    for finding, reason in _REASONS.items():
        if bad := [each for each in judged if each.finding is finding]:
            _, runs, number = bad[0]
            slot, name = int(runs.slots[number, 0]), case.arrival.request_id
            return Violation(reason, case.step, position=bad[0].position, slot=slot, count=len(bad), request_id=name)
    return None
