"""Gathers the violations that one fault causes into one incident, and finds out all that can be known of it."""

import secrets
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from ..violations import Reason, Violation, in_brief, plain_id
from .adapter import PoolSpec
from .findings import RecentRequests
from .incidents import Filing, HistoryItem, Incident
from .locating import locate
from .recorder import RecordedRequest, TrafficRecorder
from .sinks import logger
from .traffic_shape import latest_that_fit, shape_of

# Of each reason, this many incidents are explained in this many seconds. Others are only counted.
MOST_EXPLAINED, _PERIOD = 10, 60
_QUIET_SECONDS = 600  # with no violation, after which an incident takes no more
_REMEMBERED = 4096  # places and requests that lead to an incident
_HOLDERS = 8  # in a slot's history


@dataclass(eq=False)
class _OpenIncident:
    incident: Incident
    heard_at: float
    told: set[Hashable] = field(default_factory=set)


class IncidentBook:
    """A violation joins an incident that has its slot, its request, its slot's writer, or its step and reason."""

    def __init__(self, recent: RecentRequests, recorder: TrafficRecorder) -> None:
        self._recent, self._recorder = recent, recorder
        self.page_size = 1  # in tokens, of the engine's prefix cache
        self._by_lead: OrderedDict[Hashable, _OpenIncident] = OrderedDict()
        self._explained_at: dict[Reason, deque[float]] = defaultdict(lambda: deque(maxlen=MOST_EXPLAINED))

    def clear(self) -> None:
        """The engine has dropped its KV, and steps count from 0 again."""
        self._by_lead.clear()

    def file(self, pool: PoolSpec | None, violation: Violation) -> Filing:
        """`pool` is None for what the host found."""
        now, reason = time.monotonic(), violation.reason
        reader = self._lead_to(violation.request_id)
        damage = (pool, violation.slot, reason if violation.writer_step is None else violation.writer_step)
        leads = [damage, reader, (violation.step, reason)]
        # With no writer, nothing says that a new reader has met the old damage, and not a new fault in that slot.
        is_known_damage = reader is None or violation.writer_step is not None
        entry = self._find(leads if is_known_damage else leads[1:], now) or self._find_through_writer(violation, now)
        opens, explains = entry is None, entry is None and self._may_explain(reason, now)
        entry = entry or _OpenIncident(self._open(pool, violation, explains), now)
        entry.heard_at = now
        self._remember(leads, entry)
        is_news = (reason, reader or damage) not in entry.told
        if len(entry.told) > _REMEMBERED:
            entry.told.clear()
        entry.told.update([(reason, reader or damage), (reason, damage)])
        return Filing(entry.incident, opens, explains, is_news)

    def _lead_to(self, request_id: Hashable) -> Hashable:
        """A later request with the same id is another."""
        if request_id is None:
            return None
        request = self._recorder.find(request_id)
        return ("request", request_id, request and request.number)

    def _remember(self, leads: list[Hashable], entry: _OpenIncident) -> None:
        for lead in filter(None, leads):
            self._by_lead[lead] = entry
            self._by_lead.move_to_end(lead)
        while len(self._by_lead) > _REMEMBERED:
            self._by_lead.popitem(last=False)

    def _find(self, leads: list[Hashable], now: float) -> _OpenIncident | None:
        entries = filter(None, map(self._by_lead.get, leads))
        return next((entry for entry in entries if now < entry.heard_at + _QUIET_SECONDS), None)

    def _find_through_writer(self, violation: Violation, now: float) -> _OpenIncident | None:
        """What a request writes after it has read damage is damaged too."""
        if violation.writer_step is None:
            return None
        entry = self._find([self._lead_to(self._recent.in_row(violation.writer_step, violation.writer_row))], now)
        return entry if entry and violation.writer_step >= entry.incident.step else None

    # Explaining

    def _may_explain(self, reason: Reason, now: float) -> bool:
        """It holds the engine up, and a fault that strikes every request must not do so every time."""
        times = self._explained_at[reason]
        if may := len(times) < MOST_EXPLAINED or now >= times[0] + _PERIOD:
            times.append(now)
        return may

    def _open(self, pool: PoolSpec | None, violation: Violation, explains: bool) -> Incident:
        finding, likely_cause = in_brief(violation)
        incident = Incident(
            id=f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}",
            reason=violation.reason.name,
            finding=finding,
            likely_cause=likely_cause,
            step=violation.step,
            slot=violation.slot,
            position=violation.position,
        )
        try:
            if explains:
                self._explain(incident, pool, violation)
        except Exception:  # the device may be what has failed, and the violation must still be acted on
            logger.exception("kv-canary: incident %s could be explained only in part", incident.id)
        return incident

    def _explain(self, incident: Incident, pool: PoolSpec | None, violation: Violation) -> None:
        """What needs the device comes last."""
        requests = latest_that_fit(self._recorder.requests())
        reader, writer = plain_id(violation.request_id), self._writer_of(violation)
        incident.reader = self._facts_of(violation.request_id, requests)
        incident.writer = self._facts_of(writer, requests)
        written = (
            [] if violation.writer_step is None else [HistoryItem(violation.writer_step, "written", plain_id(writer))]
        )
        found = HistoryItem(violation.step, "found", reader)
        incident.history = [*written, found]
        if requests:
            places = [(facts or {}).get("id_in_case") for facts in (incident.reader, incident.writer)]
            incident.traffic = shape_of(requests, self.page_size, self._recent.steps, *places)
        incident.layers, incident.change = locate(pool, violation)
        if pool is not None:
            holders = self._recent.holders(pool, violation, _HOLDERS)
            released = [HistoryItem(step, "released", plain_id(name)) for step, name in holders]
            incident.history = [*sorted([*released, *written], key=lambda event: event.step), found]

    def _writer_of(self, violation: Violation) -> Hashable:
        if violation.writer_step is None:
            return None
        if (name := self._recent.in_row(violation.writer_step, violation.writer_row)) is not None:
            return name
        # An old decode step is forgotten. But if only the bytes are wrong, a slot that was written while its reader
        # ran is that reader's own.
        reader = self._recorder.find(violation.request_id) if violation.reason is Reason.KV_CHANGED else None
        return reader.id if reader and reader.admitted_step <= violation.writer_step else None

    def _facts_of(self, request_id: Hashable, in_the_case: list[RecordedRequest]) -> dict[str, Any] | None:
        if request_id is None:
            return None
        facts: dict[str, Any] = {"request_id": plain_id(request_id)}
        if request := self._recorder.find(request_id):
            facts |= {
                "prompt_tokens": request.prompt_length,
                "cached_tokens": request.hit_end,
                "loaded_tokens": request.load_end - request.hit_end,
                "preemptions": request.preemptions,
                "salted": request.salt is not None,
                "adapted": request.adapter is not None,
                "cancelled": request.was_cancelled,
                "id_in_case": in_the_case.index(request) if request in in_the_case else None,
            }
        return facts
