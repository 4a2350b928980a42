"""Requests that arrive, share prefixes, fork and get cancelled, on engines too small for them all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from kvcanary.engine import Cancel, Request, Sizing, Step, Submit, Workload

__all__ = ["workload_edges", "workloads"]

_STEMS = 3  # prompts start with one of so few sequences that they often share a prefix


@dataclass(frozen=True)
class _Arrival:
    """One record a request, independent of the others, so that the shrinker can delete any of them."""

    request: Request
    repeats: int  # takes the prompt of the request this many places earlier, if there is one
    then_steps: int
    cancel_after: int | None  # steps


def _lengths(sizing: Sizing, longest: int) -> st.SearchStrategy[int]:
    units = (sizing.page_size, 2 * sizing.page_size, sizing.chunk_size, 2 * sizing.chunk_size)
    edges = sorted({1, longest} | {unit + off for unit in units for off in (-1, 0, 1) if 1 <= unit + off <= longest})
    return st.integers(1, longest) | st.sampled_from(edges)


@st.composite
def _requests(
    draw: st.DrawFn,
    sizing: Sizing,
    max_prompt_len: int,
    max_new_tokens: int,
    max_samples: int,
    salts: Sequence[str | None],
) -> Request:
    """A request with id 0, whose prompt leaves its stem in the last few tokens, if at all."""
    length = draw(_lengths(sizing, max_prompt_len))
    stem = draw(st.integers(0, _STEMS - 1))
    tail = draw(st.lists(st.integers(0, sizing.vocab_size - 1), max_size=3))[:length]
    head = [(stem * 10 + i) % sizing.vocab_size for i in range(length - len(tail))]
    return Request(
        id=0,
        prompt=(*head, *tail),
        max_new_tokens=draw(st.integers(1, max_new_tokens)),
        salt=draw(st.just(salts[0]) | st.sampled_from(salts)),
        samples=draw(st.just(1) | st.integers(1, max_samples)),
    )


def _timeline(arrivals: list[_Arrival]) -> tuple[Submit | Cancel | Step, ...]:
    requests: list[Request] = []
    timed: list[tuple[int, Submit | Cancel]] = []
    now = 0
    for index, arrival in enumerate(arrivals):
        source = requests[-arrival.repeats] if 0 < arrival.repeats <= index else arrival.request
        requests.append(replace(arrival.request, id=index, prompt=source.prompt))
        timed.append((now, Submit(requests[-1])))
        if arrival.cancel_after is not None:
            timed.append((now + arrival.cancel_after, Cancel(index)))
        now += arrival.then_steps
    events: list[Submit | Cancel | Step] = []
    now = 0
    for time, event in sorted(timed, key=lambda pair: pair[0]):
        events += [Step(time - now), event] if time > now else [event]
        now = time
    return tuple(events)


def _check_bound(name: str, value: object, low: int) -> None:
    if type(value) is not int or value < low:
        raise InvalidArgument(f"{name} must be an integer of at least {low}, got {value!r}")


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

    Page sizes are powers of two. The pool holds the largest request, all its samples unshared, plus the spare pages.
    `max_samples=1` turns forks off, `salts=[None]` salts, and `cancels=False` cancellation.
    """
    for name, low, high, least in (
        ("requests", min_requests, max_requests, 0),
        ("page_size", min_page_size, max_page_size, 1),
        ("chunk_size", min_chunk_size, max_chunk_size, 1),
        ("spare_pages", min_spare_pages, max_spare_pages, 0),
    ):
        _check_bound(f"min_{name}", low, least)
        _check_bound(f"max_{name}", high, low)
    _check_bound("max_prompt_len", max_prompt_len, 1)
    _check_bound("max_new_tokens", max_new_tokens, 1)
    _check_bound("max_samples", max_samples, 1)
    _check_bound("vocab_size", vocab_size, 1)
    if isinstance(salts, str) or not isinstance(salts, Sequence) or not salts:
        raise InvalidArgument(f"salts must be a non-empty sequence, got {salts!r}")
    page_sizes = [1 << bit for bit in range(max_page_size.bit_length()) if 1 << bit >= min_page_size]
    if not page_sizes:
        raise InvalidArgument(f"no power of two lies between {min_page_size=} and {max_page_size=}")
    max_seq_len = max_prompt_len + max_new_tokens
    try:
        pages = Request(0, (0,), max_seq_len - 1, samples=max_samples).pages_needed
        for size in page_sizes:
            Sizing(size, pages(size) + max_spare_pages, max_chunk_size, max_samples, max_seq_len, vocab_size)
        for salt in salts:
            Request(0, (0,), salt=salt)
    except ValueError as error:
        raise InvalidArgument(f"these bounds allow an invalid workload: {error}") from None

    @st.composite
    def workload(draw: st.DrawFn) -> Workload:
        sizing = Sizing(
            page_size=draw(st.sampled_from(page_sizes)),
            chunk_size=draw(st.integers(min_chunk_size, max_chunk_size)),
            max_running=draw(st.sampled_from((4, 1, 2, 3, 8))),
            num_pages=1,
            max_seq_len=max_seq_len,
            vocab_size=vocab_size,
        )
        spare = draw(st.integers(min_spare_pages, max_spare_pages))
        arrival = st.builds(
            _Arrival,
            request=_requests(sizing, max_prompt_len, max_new_tokens, max_samples, salts),
            repeats=st.just(0) | st.integers(0, 2),
            then_steps=st.integers(0, 2) | st.integers(0, max_seq_len),
            cancel_after=st.integers(-16, 8).map(lambda n: n - 1 if n > 0 else None) if cancels else st.none(),
        )
        events = _timeline(draw(st.lists(arrival, min_size=min_requests, max_size=max_requests)))
        requests = [event.request for event in events if isinstance(event, Submit)]
        sizing = replace(
            sizing,
            num_pages=spare + max((request.pages_needed(sizing.page_size) for request in requests), default=1),
            max_running=max([sizing.max_running, *(request.samples for request in requests)]),
        )
        return Workload(sizing, events)

    return workload()


def workload_edges(workload: Workload) -> set[str]:
    """Name the situations, known to find bugs, that a workload holds."""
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
