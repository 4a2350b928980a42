"""Traffic, with an engine that is too small for all of it at once."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from kvcanary.engine import MAX_SIZE, Request, Sizing, Submit, Workload

from .._bounds import check_bound, check_bounds, check_flags
from .._saved.registry import saved_as
from .sources import Source, drawn
from .traffic import PACES, Clients, Pace, PromptScale, TrafficBounds, widened

saved_as("workloads")(Workload)

_SMALL_PAGE = 8  # larger pages need long prompts, which take long to run, so they are drawn less often


@dataclass(frozen=True)
class Bounds(TrafficBounds):
    """The arguments of `workloads`. To the traffic's, these add those of the engine's size."""

    max_prompt_len: int | None
    min_page_size: int
    max_page_size: int
    min_chunk_size: int
    max_chunk_size: int | None
    min_spare_pages: int
    max_spare_pages: int

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Bounds:
        """Some of `workloads`' arguments, with its defaults for the rest."""
        defaults = {name: each.default for name, each in inspect.signature(workloads).parameters.items()}
        if unknown := sorted(map(str, given.keys() - defaults.keys())):
            raise InvalidArgument(f"{unknown[0]!r} is not a bound; there are {', '.join(defaults)}")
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


def draw_engine(bounds: Bounds, source: Source) -> tuple[Sizing, Clients]:
    """An engine's sizing, whose pool is yet to be chosen, and clients whose prompts suit it."""
    page = source.choice([size for size in bounds.page_sizes for _ in range(10 if size <= _SMALL_PAGE else 1)])
    pace = source.choice(PACES)
    longest, (least, most) = bounds.longest_prompt(page), bounds.chunk_sizes(page)
    if pace == "squeeze":  # a long prompt takes several chunks, each of a few pages
        least, most = (max(least, min(most, size)) for size in sorted((2 * page + 1, longest // 3)))
    sizing = Sizing(
        page_size=page,
        num_pages=1,
        chunk_size=source.integer(least, most),
        max_running=source.choice((4, 1, 2, 3, 8)),
        max_seq_len=bounds.max_seq_len(page),
        vocab_size=bounds.vocab_size,
    )
    return sizing, Clients(bounds, PromptScale(page, sizing.chunk_size, longest), pace, source)


def _pool_pages(source: Source, bounds: Bounds, pace: Pace, requests: Sequence[Request], page_size: int) -> int:
    """Tight pools find bugs: mostly the least, or about what the first few prompts take before they grow."""
    needed = max((request.pages_needed(page_size) for request in requests), default=1)
    least, most = bounds.min_spare_pages, bounds.max_spare_pages
    usual = {"mixed": "brim", "rush": "brim", "squeeze": "least", "queue": "any"}[pace]
    kind = source.choice(("least", "brim", "any", usual, usual))
    if kind == "brim":
        taken = accumulate(-(-len(request.prompt) // page_size) for request in requests)
        first = [0, *taken][: 2 + source.integer(0, 3)]
        return needed + max(least, min(most, first[-1] + source.integer(-1, 1) - needed))
    return needed + source.integer(least, most if kind == "any" else min(least + 1, most))


def draw_workload(bounds: Bounds, source: Source) -> Workload:
    sizing, clients = draw_engine(bounds, source)
    traffic = clients.traffic(source)
    sizing = replace(
        sizing,
        num_pages=_pool_pages(source, bounds, clients.pace, traffic.requests, sizing.page_size),
        max_running=max([sizing.max_running, *(request.samples for request in traffic.requests)]),
    )
    return Workload(sizing, traffic.events)


def with_wide_tokens(workload: Workload) -> Workload:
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
