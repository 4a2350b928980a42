"""Requests that arrive, share prefixes, fork and get cancelled, on engines too small for them all."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, combinations
from typing import Any

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from kvcanary.engine import MAX_SIZE, Cancel, Event, Launch, Request, Sizing, Step, Submit, Workload, continuation
from kvcanary.validation import instance

from .._bounds import check_bound, check_bounds, check_flags
from .sources import Source, drawn

_STEMS = 3  # prompts are cut from so few sequences that they often share pages
_STEM_GAP = 10  # between their tokens at one position
_SMALL_PAGE = 8  # larger pages need long prompts, which take long to run, so they are drawn less often
_Prompt = tuple[int, ...]


@dataclass(frozen=True)
class _Arrival:
    """One record a request, independent of the others, so that the shrinker can drop any of them."""

    request: Request
    then_steps: int = 0
    cancel_after: int | None = None  # steps
    in_flight: bool = False  # it is cancelled, or else arrives, during a forward
    twin: bool = False  # an equal request arrives just before it


@dataclass(frozen=True)
class Bounds:
    min_requests: int
    max_requests: int
    max_prompt_len: int | None
    max_new_tokens: int
    max_samples: int
    min_page_size: int
    max_page_size: int
    min_chunk_size: int
    max_chunk_size: int | None
    min_spare_pages: int
    max_spare_pages: int
    vocab_size: int
    salts: Sequence[str | None]
    cancels: bool
    early_stops: bool
    in_flight: bool

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Bounds:
        """Some of `workloads`' arguments, with its defaults for the rest."""
        defaults = {name: each.default for name, each in inspect.signature(workloads).parameters.items()}
        for name in sorted(map(str, given.keys() - defaults.keys())):
            raise InvalidArgument(f"{name!r} is not a bound; there are {', '.join(defaults)}")
        return cls(**{**defaults, **given})

    def __post_init__(self) -> None:
        for name, least in (("requests", 0), ("page_size", 1), ("spare_pages", 0)):
            check_bounds(name, getattr(self, f"min_{name}"), getattr(self, f"max_{name}"), least, MAX_SIZE)
        longest = MAX_SIZE if self.max_chunk_size is None else self.max_chunk_size
        check_bounds("chunk_size", self.min_chunk_size, longest, 1, MAX_SIZE)
        check_bound("max_prompt_len", self.longest_prompt(1), 1, MAX_SIZE)
        for name in ("max_new_tokens", "max_samples", "vocab_size"):
            check_bound(name, getattr(self, name), 1, MAX_SIZE)
        if isinstance(self.salts, str) or not isinstance(self.salts, Sequence) or not self.salts:
            raise InvalidArgument(f"salts must be a non-empty sequence, got {self.salts!r}")
        check_flags(cancels=self.cancels, early_stops=self.early_stops, in_flight=self.in_flight)
        if not self.page_sizes:
            raise InvalidArgument(f"no power of two lies between {self.min_page_size} and {self.max_page_size}")
        try:
            for size in self.page_sizes:
                pages = self.most_pages(size) + self.max_spare_pages
                Sizing(page_size=size, num_pages=pages, max_seq_len=self.max_seq_len(size))
            for salt in self.salts:
                Request(0, (0,), salt=salt)
        except ValueError as error:
            raise InvalidArgument(f"these bounds allow an invalid workload: {error}") from None

    @property
    def page_sizes(self) -> list[int]:
        return [1 << bit for bit in range(self.max_page_size.bit_length()) if 1 << bit >= self.min_page_size]

    def longest_prompt(self, page_size: int) -> int:
        return max(24, 3 * page_size + 1) if self.max_prompt_len is None else self.max_prompt_len

    def chunk_sizes(self, page_size: int) -> tuple[int, int]:
        if self.max_chunk_size is not None:
            return self.min_chunk_size, self.max_chunk_size
        least = max(self.min_chunk_size, page_size // _SMALL_PAGE)
        return least, max(least, 32, 4 * page_size)

    def max_seq_len(self, page_size: int) -> int:
        return self.longest_prompt(page_size) + self.max_new_tokens

    def most_pages(self, page_size: int) -> int:
        """What the largest possible request needs."""
        return self.max_samples * -(-self.max_seq_len(page_size) // page_size)


class Traffic:
    """One workload's sizing, whose pool is yet to be chosen, and the habits that its requests share.

    A bug often needs several requests to do the same rare thing, so each workload leans one way. In a "rush", short
    prompts arrive together and grow, so that they must give way to each other. In a "squeeze", such requests come
    and go while a long prompt is being computed. In a "queue", each finds what the earlier ones left in the cache.
    """

    def __init__(self, bounds: Bounds, source: Source) -> None:
        self._bounds = bounds
        page = source.choice([size for size in bounds.page_sizes for _ in range(10 if size <= _SMALL_PAGE else 1)])
        self.pace = source.choice(("mixed", "mixed", "rush", "squeeze", "queue"))
        longest, (least, most) = bounds.longest_prompt(page), bounds.chunk_sizes(page)
        if self.pace == "squeeze":  # a long prompt takes several chunks, each of a few pages
            least, most = (max(least, min(most, size)) for size in sorted((2 * page + 1, longest // 3)))
        chunk = source.integer(least, most)
        self.sizing = Sizing(
            page_size=page,
            num_pages=1,
            chunk_size=chunk,
            max_running=source.choice((4, 1, 2, 3, 8)),
            max_seq_len=bounds.max_seq_len(page),
            vocab_size=bounds.vocab_size,
        )
        self._longest = min(longest, max(6, 2 * page + 1)) if self.pace == "rush" else longest
        edges = {unit + offset for unit in (page, 2 * page, chunk, 2 * chunk) for offset in (-1, 0, 1)}
        self._edges = sorted(length for length in edges | {1, self._longest} if 1 <= length <= self._longest)
        self._favourites = [self._fresh_prompt(source), self._fresh_prompt(source)]

    def _stem(self, stem: int, start: int, count: int) -> _Prompt:
        return tuple((stem * _STEM_GAP + start + i) % self.sizing.vocab_size for i in range(count))

    def _fresh_prompt(self, source: Source) -> _Prompt:
        """It leaves its stem in the last few tokens, if at all."""
        length = source.choice(self._edges) if source.integer(0, 1) else source.integer(1, self._longest)
        prompt = self._stem(source.integer(0, _STEMS - 1), 0, length)
        tail = [source.integer(0, self.sizing.vocab_size - 1) for _ in range(source.choice((0, 0, 1, 2, 3)))][:length]
        return (*prompt[: length - len(tail)], *tail)

    def _prompt(self, source: Source) -> _Prompt:
        kind = source.choice(("favourite", "favourite", "favourite", "fresh", "fresh", "spliced", "spliced", "reply"))
        if kind == "fresh":
            return self._fresh_prompt(source)
        which, page = source.integer(0, 1), self.sizing.page_size
        prompt, other = self._favourites[which], self._favourites[1 - which]
        if kind == "spliced":  # the first pages of one, and then the other's: mostly at the places that they had
            cut = page * source.integer(1, max(1, min(len(prompt), len(other) - 1) // page))
            prompt = (*prompt[:cut], *other[source.choice((cut, cut, cut, 0)) :], 0)
        elif kind == "reply":  # it holds the output of a request before it, and so hits pages that decoding filled
            earlier = Request(0, prompt, self._bounds.max_new_tokens)
            prompt += continuation(earlier, 0, self.sizing.vocab_size)
        return prompt[: self._bounds.longest_prompt(page)]

    def request(self, source: Source) -> Request:
        """Its id is 0."""
        bounds, prompt = self._bounds, self._prompt(source)
        new_tokens = source.integer(1, bounds.max_new_tokens)
        if self.pace == "rush" and source.integer(0, 1):
            new_tokens = bounds.max_new_tokens
        if self.pace == "squeeze":
            prompt = prompt[: source.integer(1, self.sizing.page_size + 2)]
        salt = source.choice([bounds.salts[0]] * 2 * len(bounds.salts) + list(bounds.salts))
        samples = max(1, source.integer(1, 3 * bounds.max_samples) - 2 * bounds.max_samples)
        samples = 1 if self.pace == "squeeze" else samples  # the pool must hold all of them, and would be roomy
        stops = bounds.early_stops and source.choice((False, False, True))
        return Request(0, prompt, new_tokens, salt, samples, source.integer(1, new_tokens) if stops else None)

    def opening(self, source: Source) -> list[_Arrival]:
        if self.pace != "squeeze":
            return []
        prompt = self._stem(0, 0, self._longest - source.integer(0, self._longest // 3))
        return [_Arrival(Request(0, prompt, salt=self._bounds.salts[0]), then_steps=1)]

    def arrival(self, source: Source) -> _Arrival:
        bounds, idle = self._bounds, self.sizing.max_seq_len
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


def _timeline(arrivals: list[_Arrival]) -> tuple[Event, ...]:
    timed: list[tuple[int, Event]] = []
    now = 0
    for index, arrival in enumerate(arrivals):
        own: list[tuple[int, Event]] = [(now, Submit(replace(arrival.request, id=index)))]
        if arrival.cancel_after is not None:
            own.append((now + arrival.cancel_after, Cancel(index)))
        if arrival.in_flight:
            own.insert(-1, (own[-1][0], Launch()))
        timed += own
        now += arrival.then_steps
    events: list[Event] = []
    now = 0
    for time, event in sorted(timed, key=lambda pair: pair[0]):
        events += [Step(time - now), event] if time > now else [event]
        now = time
    return tuple(events)


def _spare_pages(source: Source, bounds: Bounds, traffic: Traffic, requests: list[Request], needed: int) -> int:
    """Tight pools find bugs: mostly the least, or about what the first few prompts take before they grow."""
    least, most = bounds.min_spare_pages, bounds.max_spare_pages
    usual = {"mixed": "brim", "rush": "brim", "squeeze": "least", "queue": "any"}[traffic.pace]
    kind = source.choice(("least", "brim", "any", usual, usual))
    if kind == "brim":
        taken = accumulate(-(-len(request.prompt) // traffic.sizing.page_size) for request in requests)
        first = [0, *taken][: 2 + source.integer(0, 3)]
        return max(least, min(most, first[-1] + source.integer(-1, 1) - needed))
    return source.integer(least, most if kind == "any" else min(least + 1, most))


def draw_workload(bounds: Bounds, source: Source) -> Workload:
    traffic = Traffic(bounds, source)
    arrivals = traffic.opening(source) + source.records(traffic.arrival, bounds.min_requests, bounds.max_requests)
    arrivals = [each for one in arrivals for each in [_Arrival(one.request)] * one.twin + [one]][: bounds.max_requests]
    sizing, requests = traffic.sizing, [each.request for each in arrivals]
    needed = max((request.pages_needed(sizing.page_size) for request in requests), default=1)
    sizing = replace(
        sizing,
        num_pages=needed + _spare_pages(source, bounds, traffic, requests, needed),
        max_running=max([sizing.max_running, *(request.samples for request in requests)]),
    )
    return Workload(sizing, _timeline(arrivals))


def with_wide_tokens(workload: Workload) -> Workload:
    """Its stems then differ only above bit 16, so a cache key that narrows its tokens takes one for another."""

    def widened(token: int) -> int:
        return token // _STEM_GAP << 16 | token % _STEM_GAP

    events = tuple(
        Submit(replace(each.request, prompt=tuple(map(widened, each.request.prompt))))
        if isinstance(each, Submit)
        else each
        for each in workload.events
    )
    return Workload(replace(workload.sizing, vocab_size=widened(workload.sizing.vocab_size)), events)


def workloads(
    *,
    min_requests: int = 1,
    max_requests: int = 8,
    max_prompt_len: int | None = 24,
    max_new_tokens: int = 8,
    max_samples: int = 3,
    min_page_size: int = 1,
    max_page_size: int = 8,
    min_chunk_size: int = 1,
    max_chunk_size: int | None = 32,
    min_spare_pages: int = 0,
    max_spare_pages: int = 16,
    vocab_size: int = 32,
    salts: Sequence[str | None] = (None, "a", "b"),
    cancels: bool = True,
    early_stops: bool = False,
    in_flight: bool = False,
) -> st.SearchStrategy[Workload]:
    """Workloads for `kvcanary.engine.run_workload`.

    Args:
        min_requests, max_requests: Bounds on the number of requests.
        max_prompt_len, max_new_tokens: The longest prompt, and the longest output. A prompt's None is 24 tokens or
            just over three pages, whichever is more.
        max_samples: The most outputs of one request. 1 turns forks off.
        min_page_size, max_page_size: Page sizes are the powers of two between these.
        min_chunk_size, max_chunk_size: Bounds on the new tokens in one forward. None grows with the page size.
        min_spare_pages, max_spare_pages: Pages beyond those that the largest request needs, with its samples unshared.
        vocab_size: Every token of a prompt is below it.
        salts: Those to draw from. `[None]` turns salts off.
        cancels: Whether requests may be cancelled.
        early_stops: Whether requests may have a `stop_after`.
        in_flight: Whether requests may arrive and be cancelled after a `Launch`, which the engine needs `launch()` for.
    """
    return drawn(partial(draw_workload, Bounds(**locals())))


def workload_edges(workload: Workload) -> set[str]:
    """Name the situations, known to find bugs, that a workload holds."""
    instance("workload", workload, Workload)
    sizing, requests = workload.sizing, workload.requests
    page, chunk = sizing.page_size, sizing.chunk_size
    lengths = [len(request.prompt) for request in requests]
    pages = [request.pages_needed(page) for request in requests]
    pairs = list(combinations(requests, 2))
    neighbours = list(zip(workload.events, workload.events[1:], strict=False))
    reached = {
        "one-token prompt": 1 in lengths,
        "prompt ends at a page edge": page > 1 and any(n % page == 0 for n in lengths),
        "prompt ends just past a page edge": page > 1 and any(n > page and n % page == 1 for n in lengths),
        "prompt ends at a chunk edge": chunk > 1 and any(n % chunk == 0 for n in lengths),
        "prompt ends just past a chunk edge": chunk > 1 and any(n > chunk and n % chunk == 1 for n in lengths),
        "no spare page": sizing.num_pages in pages,
        "requests outgrow the pool": sum(pages) > sizing.num_pages,
        "fork": any(request.samples > 1 for request in requests),
        "cancel": any(isinstance(event, Cancel) for event in workload.events),
        "cancel after a step": any(isinstance(a, Step) and isinstance(b, Cancel) for a, b in neighbours),
        "shared page, then different tokens": any(
            a.salt == b.salt
            and a.prompt[:page] == b.prompt[:page]
            and any(x != y for x, y in zip(a.prompt, b.prompt, strict=False))
            for a, b in pairs
        ),
        "same prompt, another salt": any(a.prompt == b.prompt and a.salt != b.salt for a, b in pairs),
        "identical prompts arrive together": any(
            isinstance(a, Submit) and isinstance(b, Submit) and a.request.prompt == b.request.prompt
            for a, b in neighbours
        ),
        "a prompt returns after another": any(
            a.prompt == c.prompt != b.prompt for a, b, c in zip(requests, requests[1:], requests[2:], strict=False)
        ),
    }
    return {name for name, holds in reached.items() if holds}
