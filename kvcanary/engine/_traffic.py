"""Requests, and the events that bring them. Nothing here depends on the engine that will serve them."""

from __future__ import annotations

from dataclasses import dataclass

from ..validation import bounded_field, error, instance

MAX_SIZE = 1 << 20  # of any length, count or pool in a workload
_MAX_ID = (1 << 31) - 1  # of a token or a request


@dataclass(frozen=True)
class Request:
    """One request of a workload.

    Args:
        id: Unique within the workload.
        prompt: Its tokens.
        max_new_tokens: How many tokens to continue it by.
        salt: Only requests with equal salts may share KV.
        samples: How many times over to continue it.
        stop_after: The model ends the output with this new token, counting from 1. A scheduler must not plan with it.
    """

    id: int
    prompt: tuple[int, ...]
    max_new_tokens: int = 1
    salt: str | None = None
    samples: int = 1
    stop_after: int | None = None

    def __post_init__(self) -> None:
        bounded_field("id", self.id, 0, _MAX_ID)
        instance("prompt", self.prompt, tuple)
        bounded_field("the length of prompt", len(self.prompt), 1, MAX_SIZE)
        for token in self.prompt:
            bounded_field("a token of prompt", token, 0, _MAX_ID)
        bounded_field("max_new_tokens", self.max_new_tokens, 1, MAX_SIZE)
        bounded_field("samples", self.samples, 1, MAX_SIZE)
        if self.stop_after is not None:
            bounded_field("stop_after", self.stop_after, 1, self.max_new_tokens)
        if not isinstance(self.salt, str | None):
            raise error(f"salt must be a str or None, got {self.salt!r}")

    @property
    def max_len(self) -> int:
        return len(self.prompt) + self.max_new_tokens

    def pages_needed(self, page_size: int) -> int:
        """How many pages of `page_size` slots hold every sample at full length, with nothing shared."""
        return self.samples * -(-self.max_len // page_size)


@dataclass(frozen=True)
class Submit:
    """Give the engine `request`."""

    request: Request

    def __post_init__(self) -> None:
        instance("request", self.request, Request)


@dataclass(frozen=True)
class Cancel:
    """Abort the request with this `id`."""

    id: int

    def __post_init__(self) -> None:
        bounded_field("id", self.id, 0, _MAX_ID)


@dataclass(frozen=True)
class Step:
    """Step the engine up to `count` times, until it is idle."""

    count: int = 1

    def __post_init__(self) -> None:
        bounded_field("count", self.count, 1, MAX_SIZE)


@dataclass(frozen=True)
class Launch:
    """Start a forward, and leave it in flight until the next step. With one in flight already, this does nothing."""


Event = Submit | Cancel | Step | Launch


@dataclass(frozen=True)
class Traffic:
    """What an engine's clients do, in order. After the last event, the engine runs until it is idle."""

    events: tuple[Event, ...]

    def __post_init__(self) -> None:
        instance("events", self.events, tuple)
        bounded_field("the length of events", len(self.events), 0, MAX_SIZE)
        submitted: set[int] = set()
        for event in self.events:
            if isinstance(event, Submit):
                if event.request.id in submitted:
                    raise error(f"events submit request {event.request.id} twice")
                submitted.add(event.request.id)
            elif not isinstance(event, Event):
                raise error(f"events must hold Submit, Cancel, Step or Launch, got {type(event).__name__}")
            elif isinstance(event, Cancel) and event.id not in submitted:
                raise error(f"events cancel request {event.id} before it is submitted")

    @property
    def requests(self) -> tuple[Request, ...]:
        return tuple(event.request for event in self.events if isinstance(event, Submit))
