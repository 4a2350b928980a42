"""What is known of one fault in one worker, and how that reads."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .traffic import ServerTraffic


class HistoryItem(NamedTuple):
    step: int
    event: str  # "written", "released" or "found"
    request_id: str | int | None


@dataclass(kw_only=True, eq=False)
class Incident:
    """docs/formats.md explains the fields. Unlike a violation, it holds no token id and no hash of any."""

    id: str
    reason: str
    finding: str
    likely_cause: str
    step: int
    slot: int | None
    position: int | None
    layers: tuple[int, ...] = ()
    change: str | None = None
    reader: dict[str, Any] | None = None
    writer: dict[str, Any] | None = None
    history: list[HistoryItem] = field(default_factory=list)
    setup: Mapping[str, Any] = field(default_factory=dict)  # the reporter fills it in
    case: str | None = None  # the file's path, once a sink has saved `traffic`
    traffic: ServerTraffic | None = field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "traffic"}
        return fields | {"history": [each._asdict() for each in self.history], "message": str(self)}

    def __str__(self) -> str:
        lines = [f"incident {self.id}: {self.reason} in step {self.step}: {self.finding}"]
        return "\n".join(lines + [f"  {name + ':':<9} {text}" for name, text in self._details() if text])

    def _details(self) -> Iterator[tuple[str, str]]:
        setup, layers = self.setup, " or ".join(map(str, self.layers))
        places = {"slot": self.slot, "position": self.position, "layer": layers or None}
        where = ", ".join(f"{name} {value}" for name, value in places.items() if value is not None)
        yield "where", where + (f"; {self.change} has changed" if self.change else "")
        yield "reader", _describe_request(self.reader) if self.reader else "no request is known to have read it"
        if self.writer:
            yield "writer", _describe_request(self.writer)
        elif any(each.event == "written" for each in self.history):
            yield "writer", "no longer known"
        yield "history", "; ".join(map(_describe_event, self.history))
        yield "cause", f"probably {self.likely_cause}"
        yield "engine", ", ".join(filter(None, (setup.get(name) for name in ("engine", "worker", "host", "gpu"))))
        yield "model", setup.get("model") or ""
        for name in ("flags", "options", "releases"):
            yield name, " ".join(f"{key}={value}" for key, value in setup.get(name, {}).items())
        if self.case:
            yield "replay", f"kvcanary replay {self.case} --server URL -- COMMAND"


def _describe_request(request: Mapping[str, Any]) -> str:
    facts = []
    if "prompt_tokens" in request:
        facts.append(f"{request['prompt_tokens']:,} prompt tokens")
        counts = {"cached_tokens": "{:,} from the prefix cache", "loaded_tokens": "{:,} loaded"}
        counts["preemptions"] = "preempted {:,} times" if request["preemptions"] > 1 else "preempted once"
        facts += [text.format(request[name]) for name, text in counts.items() if request[name]]
        facts += [name for name in ("salted", "adapted", "cancelled") if request[name]]
    return f"{request['request_id']!r}" + (f" ({', '.join(facts)})" if facts else "")


def _describe_event(event: HistoryItem) -> str:
    return f"step {event.step} {event.event}" + ("" if event.request_id is None else f" by {event.request_id!r}")


class Filing(NamedTuple):
    """Where a violation belongs."""

    incident: Incident
    opens: bool  # it is the first of that incident
    explains: bool  # it opens one, and not in a flood
    is_news: bool  # it is the first of its reason for its request. With no request, for its slot
