"""Requests that arrive, share prefixes, fork and get cancelled, on engines too small for them all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TypeVar

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from kvcanary.engine import MAX_SIZE, Cancel, Request, Sizing, Step, Submit, Workload
from kvcanary.validation import instance

from .._bounds import check_bound, check_bounds

T = TypeVar("T")

_STEMS = 3  # prompts start with one of so few sequences that they often share a prefix
_Prompt = tuple[int, ...]


@st.composite
def removable(draw: st.DrawFn, values: st.SearchStrategy[T]) -> T | None:
    """Nearly always a value. The shrinker deletes only short records, but can zero any; a zeroed one is None."""
    return draw(values) if draw(st.sampled_from([False] + [True] * 7)) else None


@dataclass(frozen=True)
class _Arrival:
    """One record a request, independent of the others, so that the shrinker can drop any of them."""

    request: Request
    then_steps: int = 0
    cancel_after: int | None = None  # steps
    twin: bool = False  # an equal request arrives just before it


@dataclass(frozen=True)
class Bounds:
    min_requests: int
    max_requests: int
    max_prompt_len: int
    max_new_tokens: int
    max_samples: int
    min_page_size: int
    max_page_size: int
    min_chunk_size: int
    max_chunk_size: int
    min_spare_pages: int
    max_spare_pages: int
    vocab_size: int
    salts: Sequence[str | None]
    cancels: bool

    def __post_init__(self) -> None:
        for name, least in (("requests", 0), ("page_size", 1), ("chunk_size", 1), ("spare_pages", 0)):
            check_bounds(name, getattr(self, f"min_{name}"), getattr(self, f"max_{name}"), least, MAX_SIZE)
        for name in ("max_prompt_len", "max_new_tokens", "max_samples", "vocab_size"):
            check_bound(name, getattr(self, name), 1, MAX_SIZE)
        if isinstance(self.salts, str) or not isinstance(self.salts, Sequence) or not self.salts:
            raise InvalidArgument(f"salts must be a non-empty sequence, got {self.salts!r}")
        if not isinstance(self.cancels, bool):
            raise InvalidArgument(f"cancels must be a bool, got {self.cancels!r}")
        if not self.page_sizes:
            raise InvalidArgument(f"no power of two lies between {self.min_page_size} and {self.max_page_size}")
        try:
            for size in self.page_sizes:
                pages = self.most_pages(size) + self.max_spare_pages
                Sizing(page_size=size, num_pages=pages, max_seq_len=self.max_seq_len)
            for salt in self.salts:
                Request(0, (0,), salt=salt)
        except ValueError as error:
            raise InvalidArgument(f"these bounds allow an invalid workload: {error}") from None

    @property
    def page_sizes(self) -> list[int]:
        return [1 << bit for bit in range(self.max_page_size.bit_length()) if 1 << bit >= self.min_page_size]

    @property
    def max_seq_len(self) -> int:
        return self.max_prompt_len + self.max_new_tokens

    def most_pages(self, page_size: int) -> int:
        """What the largest possible request needs."""
        return self.max_samples * -(-self.max_seq_len // page_size)


@st.composite
def _prompts(draw: st.DrawFn, bounds: Bounds, sizing: Sizing) -> _Prompt:
    """A prompt that leaves its stem in the last few tokens, if at all."""
    units = (sizing.page_size, 2 * sizing.page_size, sizing.chunk_size, 2 * sizing.chunk_size)
    edges = {1, bounds.max_prompt_len} | {unit + offset for unit in units for offset in (-1, 0, 1)}
    edge = st.sampled_from(sorted(length for length in edges if 1 <= length <= bounds.max_prompt_len))
    length, stem = draw(st.integers(1, bounds.max_prompt_len) | edge), draw(st.integers(0, _STEMS - 1))
    tail = draw(st.lists(st.integers(0, sizing.vocab_size - 1), max_size=3))[:length]
    return (*((stem * 10 + i) % sizing.vocab_size for i in range(length - len(tail))), *tail)


@st.composite
def engine_settings(draw: st.DrawFn, bounds: Bounds) -> tuple[Sizing, st.SearchStrategy[Request]]:
    """A sizing whose pool is yet to be chosen, and its requests, with id 0. Many have one of two favourite prompts."""
    sizing = Sizing(
        page_size=draw(st.sampled_from(bounds.page_sizes)),
        num_pages=1,
        chunk_size=draw(st.integers(bounds.min_chunk_size, bounds.max_chunk_size)),
        max_running=draw(st.sampled_from((4, 1, 2, 3, 8))),
        max_seq_len=bounds.max_seq_len,
        vocab_size=bounds.vocab_size,
    )
    prompts = _prompts(bounds, sizing)
    return sizing, st.builds(
        Request,
        id=st.just(0),
        prompt=st.sampled_from([draw(prompts), draw(prompts)]) | prompts,
        max_new_tokens=st.integers(1, bounds.max_new_tokens),
        salt=st.sampled_from([bounds.salts[0]] * len(bounds.salts) + list(bounds.salts)),
        samples=st.integers(1, 2 * bounds.max_samples).map(lambda n: max(1, n - bounds.max_samples)),
    )


def _timeline(arrivals: list[_Arrival]) -> tuple[Submit | Cancel | Step, ...]:
    timed: list[tuple[int, Submit | Cancel]] = []
    now = 0
    for index, arrival in enumerate(arrivals):
        timed.append((now, Submit(replace(arrival.request, id=index))))
        if arrival.cancel_after is not None:
            timed.append((now + arrival.cancel_after, Cancel(index)))
        now += arrival.then_steps
    events: list[Submit | Cancel | Step] = []
    now = 0
    for time, event in sorted(timed, key=lambda pair: pair[0]):
        events += [Step(time - now), event] if time > now else [event]
        now = time
    return tuple(events)


@st.composite
def _workloads(draw: st.DrawFn, bounds: Bounds) -> Workload:
    sizing, requests = draw(engine_settings(bounds))
    least, most = bounds.min_spare_pages, bounds.max_spare_pages
    spare = draw(st.integers(least, min(least + 1, most)) | st.integers(least, most))  # tight pools find bugs
    arrival = st.builds(
        _Arrival,
        request=requests,
        then_steps=st.sampled_from([0, 0, 0, 1, 1, 2, 3, 5, 8, bounds.max_seq_len]),
        cancel_after=st.sampled_from([None] * 16 + [0, 1, 1, 2, 3, 4, 6, 8]) if bounds.cancels else st.none(),
        twin=st.sampled_from([False, False, True]),
    )
    drawn = draw(st.lists(removable(arrival), min_size=bounds.min_requests, max_size=bounds.max_requests))
    arrivals = [arrival for arrival in drawn if arrival]
    arrivals += [draw(arrival) for _ in range(bounds.min_requests - len(arrivals))]
    arrivals = [each for one in arrivals for each in [_Arrival(one.request)] * one.twin + [one]][: bounds.max_requests]
    sizing = replace(
        sizing,
        num_pages=spare + max((each.request.pages_needed(sizing.page_size) for each in arrivals), default=1),
        max_running=max([sizing.max_running, *(each.request.samples for each in arrivals)]),
    )
    return Workload(sizing, _timeline(arrivals))


def workloads(
    *,
    min_requests: int = 1,
    max_requests: int = 8,
    max_prompt_len: int = 24,
    max_new_tokens: int = 8,
    max_samples: int = 3,
    min_page_size: int = 1,
    max_page_size: int = 8,
    min_chunk_size: int = 1,
    max_chunk_size: int = 32,
    min_spare_pages: int = 0,
    max_spare_pages: int = 16,
    vocab_size: int = 32,
    salts: Sequence[str | None] = (None, "a", "b"),
    cancels: bool = True,
) -> st.SearchStrategy[Workload]:
    """Workloads for `kvcanary.engine.run_workload`.

    Args:
        min_requests, max_requests: Bounds on the number of requests.
        max_prompt_len, max_new_tokens: The longest prompt, and the longest output.
        max_samples: The most outputs of one request. 1 turns forks off.
        min_page_size, max_page_size: Page sizes are the powers of two between these.
        min_chunk_size, max_chunk_size: Bounds on the new tokens in one forward.
        min_spare_pages, max_spare_pages: Pages beyond those that the largest request needs, with its samples unshared.
        vocab_size: Every token of a prompt is below it.
        salts: Those to draw from. `[None]` turns salts off.
        cancels: Whether requests may be cancelled.
    """
    return _workloads(Bounds(**locals()))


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
