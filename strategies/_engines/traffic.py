"""Requests that arrive, share prefixes, fork and get cancelled. How large their engine is plays no part here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from kvcanary.engine import Cancel, Event, Launch, Request, Step, Submit, Traffic, continuation

from .sources import Source

_STEMS = 3  # prompts are cut from so few sequences that they often share pages
_STEM_GAP = 10  # between their tokens at one position
_Prompt = tuple[int, ...]

# A bug often needs several requests to do the same rare thing, so all of one traffic leans one way. In a "rush", short
# prompts arrive together and grow, so that they must give way to each other. In a "squeeze", such requests come and go
# while a long prompt is being computed. In a "queue", each finds what the earlier ones left in the cache.
Pace = Literal["mixed", "rush", "squeeze", "queue"]
PACES: tuple[Pace, ...] = ("mixed", "mixed", "rush", "squeeze", "queue")


@dataclass(frozen=True)
class TrafficBounds:
    """What an engine's clients may ask of it. `workloads` describes each."""

    min_requests: int
    max_requests: int
    max_new_tokens: int
    max_samples: int
    vocab_size: int
    salts: Sequence[str | None]
    cancels: bool
    early_stops: bool
    in_flight: bool


class PromptScale(NamedTuple):
    """The lengths at which an engine treats a prompt differently. Many prompts end on or beside one of them."""

    page: int
    chunk: int
    longest: int


@dataclass(frozen=True)
class _Arrival:
    """One record a request, independent of the others, so that the shrinker can drop any of them."""

    request: Request
    then_steps: int = 0
    cancel_after: int | None = None  # steps
    in_flight: bool = False  # it is cancelled, or else arrives, during a forward
    twin: bool = False  # an equal request arrives just before it


class Clients:
    """The habits that the requests of one traffic share: their pace, and two favourite prompts."""

    def __init__(self, bounds: TrafficBounds, scale: PromptScale, pace: Pace, source: Source) -> None:
        self._bounds, self._scale, self.pace = bounds, scale, pace
        page, chunk, longest = scale
        self._longest = min(longest, max(6, 2 * page + 1)) if self.pace == "rush" else longest
        edges = {unit + offset for unit in (page, 2 * page, chunk, 2 * chunk) for offset in (-1, 0, 1)}
        self._edges = sorted(length for length in edges | {1, self._longest} if 1 <= length <= self._longest)
        self._favourites = [self._fresh_prompt(source), self._fresh_prompt(source)]

    def _stem(self, stem: int, start: int, count: int) -> _Prompt:
        return tuple((stem * _STEM_GAP + start + i) % self._bounds.vocab_size for i in range(count))

    def _fresh_prompt(self, source: Source) -> _Prompt:
        """It leaves its stem in the last few tokens, if at all."""
        length = source.choice(self._edges) if source.integer(0, 1) else source.integer(1, self._longest)
        prompt = self._stem(source.integer(0, _STEMS - 1), 0, length)
        tail = [source.integer(0, self._bounds.vocab_size - 1) for _ in range(source.choice((0, 0, 1, 2, 3)))][:length]
        return (*prompt[: length - len(tail)], *tail)

    def _prompt(self, source: Source) -> _Prompt:
        kind = source.choice(("favourite", "favourite", "favourite", "fresh", "fresh", "spliced", "spliced", "reply"))
        if kind == "fresh":
            return self._fresh_prompt(source)
        which, page = source.integer(0, 1), self._scale.page
        prompt, other = self._favourites[which], self._favourites[1 - which]
        if kind == "spliced":  # the first pages of one, and then the other's: mostly at the places that they had
            cut = page * source.integer(1, max(1, min(len(prompt), len(other) - 1) // page))
            prompt = (*prompt[:cut], *other[source.choice((cut, cut, cut, 0)) :], 0)
        elif kind == "reply":  # it holds the output of a request before it, and so hits pages that decoding filled
            prompt += self._answer_to(prompt)
        return prompt[: self._scale.longest]

    def _answer_to(self, prompt: _Prompt) -> _Prompt:
        return continuation(Request(0, prompt, self._bounds.max_new_tokens), 0, self._bounds.vocab_size)

    def request(self, source: Source) -> Request:
        """Its id is 0."""
        bounds, prompt = self._bounds, self._prompt(source)
        new_tokens = source.integer(1, bounds.max_new_tokens)
        if self.pace == "rush" and source.integer(0, 1):
            new_tokens = bounds.max_new_tokens
        if self.pace == "squeeze":
            prompt = prompt[: source.integer(1, self._scale.page + 2)]
        salt = source.choice([bounds.salts[0]] * 2 * len(bounds.salts) + list(bounds.salts))
        samples = max(1, source.integer(1, 3 * bounds.max_samples) - 2 * bounds.max_samples)
        samples = 1 if self.pace == "squeeze" else samples  # the pool must hold all of them, and would be roomy
        stops = bounds.early_stops and source.choice((False, False, True))
        return Request(0, prompt, new_tokens, salt, samples, source.integer(1, new_tokens) if stops else None)

    def _opening(self, source: Source) -> list[_Arrival]:
        if self.pace != "squeeze":
            return []
        prompt = self._stem(0, 0, self._longest - source.integer(0, self._longest // 3))
        return [_Arrival(Request(0, prompt, salt=self._bounds.salts[0]), then_steps=1)]

    def _arrival(self, source: Source) -> _Arrival:
        bounds, idle = self._bounds, self._scale.longest + self._bounds.max_new_tokens
        waits = {
            "mixed": (0, 0, 0, 1, 1, 2, 3, 5, 8, idle),
            "rush": (0, 0, 1),
            "squeeze": (0, 1, 1, 1, 2),
            "queue": (0, idle, idle, idle),
        }
        return _Arrival(
            self.request(source),
            then_steps=source.choice(waits[self.pace]),
            cancel_after=source.choice((None,) * 20 + (0, 0, 1, 1, 2, 3, 4, 6, 8)) if bounds.cancels else None,
            in_flight=bounds.in_flight and source.choice((False, True)),
            twin=source.choice((False, False, False, True)),
        )

    def traffic(self, source: Source) -> Traffic:
        bounds, arrivals = self._bounds, []
        for arrival in self._opening(source) + source.records(self._arrival, bounds.min_requests, bounds.max_requests):
            if arrival.twin:
                arrivals.append(_Arrival(arrival.request))
            arrivals.append(arrival)
        return Traffic(_timeline(arrivals[: bounds.max_requests]))


class _Timed(NamedTuple):
    step: int
    event: Event


def _timeline(arrivals: list[_Arrival]) -> tuple[Event, ...]:
    timed: list[_Timed] = []
    now = 0
    for index, arrival in enumerate(arrivals):
        own = [_Timed(now, Submit(replace(arrival.request, id=index)))]
        if arrival.cancel_after is not None:
            own.append(_Timed(now + arrival.cancel_after, Cancel(index)))
        if arrival.in_flight:
            own.insert(-1, _Timed(own[-1].step, Launch()))
        timed += own
        now += arrival.then_steps
    events: list[Event] = []
    now = 0
    for time, event in sorted(timed, key=lambda each: each.step):
        events += [Step(time - now), event] if time > now else [event]
        now = time
    return tuple(events)


def widened(token: int) -> int:
    """Widened stems differ only above bit 16, so a cache key that narrows its tokens takes one for another."""
    return token // _STEM_GAP << 16 | token % _STEM_GAP
