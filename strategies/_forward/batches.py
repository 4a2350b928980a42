"""Strategies for healthy batches and for their lengths alone."""

import functools
import random
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise, product, starmap
from typing import Annotated, Any, NamedTuple, get_args

import torch
from hypothesis import strategies as st
from pydantic import Field

from kvcanary import validation

from .._bounds import (
    SEEDS,
    as_invalid_argument,
    check_bound,
    check_bounds,
    check_flags,
    check_subset,
    listed,
    rarely,
    sizes,
)
from .._fields import Checked
from .._saved.registry import saved_as
from .batch_case import BatchCase
from .batch_fields import MAX_LENGTH, MAX_PAGE_SIZE, MAX_REQUESTS, Convention, RequestCase

# Lengths next to these cross the kernels' tiles, as tuned and as the harness shrinks them.
TILE_EDGES = (16, 128, 256, 512)
# Hypothesis cannot draw much longer lists. Build a `BatchCase` yourself for more.
_MAX_DRAWN = 512
# Leaves room under a `BatchCase`'s limit for pages, and for the requests that faults and invalid batches add.
_MAX_DRAWN_TOKENS = 1 << 23


@saved_as("plans")
@dataclass(frozen=True)
class Lengths(Checked):
    """The lengths of a batch: `pairs` holds a (prefix length, extend length) for each request."""

    pairs: Annotated[tuple[tuple[int, int], ...], Field(max_length=MAX_REQUESTS)]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.as_batch()

    @property
    def prefix_lens(self) -> tuple[int, ...]:
        return tuple(prefix for prefix, _ in self.pairs)

    @property
    def extend_seq_lens(self) -> tuple[int, ...]:
        return tuple(extend for _, extend in self.pairs)

    def as_batch(self, page_size: int = 1) -> BatchCase:
        """A plain batch of these lengths, with pages of `page_size` slots."""
        return BatchCase(tuple(RequestCase(*pair) for pair in self.pairs), page_size=page_size)

    def to_sglang(self, device: torch.device | str = "cpu", page_size: int = 1) -> dict[str, torch.Tensor]:
        """As `BatchCase.to_sglang` gives on `device`, with pages of `page_size` slots."""
        return self.as_batch(page_size).to_sglang(device)

    def to_vllm(self, device: torch.device | str = "cpu", page_size: int = 16) -> dict[str, torch.Tensor]:
        """As `BatchCase.to_vllm` gives on `device`, with pages of `page_size` slots."""
        return self.as_batch(page_size).to_vllm(device)


def _check_lengths(requests: tuple[int, int], prefix_len: tuple[int, int], extend_len: tuple[int, int]) -> None:
    """Each is a (min, max) pair."""
    check_bounds("requests", *requests, 0, _MAX_DRAWN)
    check_bounds("prefix_len", *prefix_len, 0, MAX_LENGTH)
    check_bounds("extend_len", *extend_len, 0, MAX_LENGTH)
    tokens = max(requests) * (max(prefix_len) + max(extend_len))
    check_bound("max_requests * (max_prefix_len + max_extend_len)", tokens, 0, _MAX_DRAWN_TOKENS)


def prefix_extend_lengths(
    *,
    min_requests: int = 0,
    max_requests: int = 8,
    min_prefix_len: int = 0,
    max_prefix_len: int = 1100,
    min_extend_len: int = 0,
    max_extend_len: int = 600,
    edges: Iterable[int] = TILE_EDGES,
) -> st.SearchStrategy[Lengths]:
    """The lengths of a batch's requests.

    Args:
        min_requests, max_requests: Bounds on the number of requests.
        min_prefix_len, max_prefix_len: Bounds on each request's cached tokens.
        min_extend_len, max_extend_len: Bounds on each request's new tokens.
        edges: Your kernel's tile sizes. Lengths next to their multiples are sure to come up.
    """
    _check_lengths((min_requests, max_requests), (min_prefix_len, max_prefix_len), (min_extend_len, max_extend_len))
    edges = listed("edges", edges)
    for edge in edges:
        check_bound("each of edges", edge, 1, MAX_LENGTH)
    pair = st.tuples(sizes(min_prefix_len, max_prefix_len, edges), sizes(min_extend_len, max_extend_len, edges))
    return st.lists(pair, min_size=min_requests, max_size=max_requests).map(lambda pairs: Lengths(tuple(pairs)))


class _Traits(NamedTuple):
    """All of a request but its lengths, so that one draw picks it."""

    repeats: bool  # the request before it
    padding: bool
    tree: bool
    digest: bool
    salt: int | None
    shares: bool


@functools.cache
def _traits(padding: bool, sharing: bool, trees: bool) -> st.SearchStrategy[_Traits]:
    def seldom(allowed: bool) -> list[bool]:
        return [False] * 5 + [allowed]

    options = product(
        seldom(True), seldom(padding), seldom(trees), [True] * 5 + [False], [None, 0, 1], [False, sharing]
    )
    plainest, *others = map(_Traits._make, options)
    random.Random(0).shuffle(others)  # Hypothesis favours the front of a long list
    return st.sampled_from([plainest, *others])


def _request(prefix_len: int, extend_len: int, traits: _Traits, seed: int) -> RequestCase:
    rng = random.Random(seed)
    parents = tuple(rng.randint(-1, index - 1) for index in range(extend_len)) if traits.tree else None
    return RequestCase(prefix_len, extend_len, traits.padding, traits.shares, traits.salt, traits.digest, parents)


def batches(
    *,
    min_requests: int = 0,
    max_requests: int = 8,
    min_prefix_len: int = 0,
    max_prefix_len: int = 1100,
    min_extend_len: int = 0,
    max_extend_len: int = 600,
    min_page_size: int = 1,
    max_page_size: int = 16,
    max_vocab_size: int = 2**31,
    conventions: Iterable[Convention] = get_args(Convention),
    padding: bool = True,
    sharing: bool = True,
    trees: bool = True,
    windows: bool = True,
    rings: bool = True,
) -> st.SearchStrategy[BatchCase]:
    """Healthy batches.

    Args:
        min_requests, max_requests: Bounds on the number of requests.
        min_prefix_len, max_prefix_len: Bounds on each request's cached tokens.
        min_extend_len, max_extend_len: Bounds on each request's new tokens.
        min_page_size, max_page_size: Bounds on the slots in a page.
        max_vocab_size: Every token is below it.
        conventions: Those of `BatchCase` to draw from.
        padding: Whether to allow padding requests and tokens.
        sharing: Whether to allow requests that share a prefix.
        trees: Whether to allow draft trees.
        windows, rings: Whether to allow sliding windows, and rings of those.
    """
    _check_lengths((min_requests, max_requests), (min_prefix_len, max_prefix_len), (min_extend_len, max_extend_len))
    check_bounds("page_size", min_page_size, max_page_size, 1, MAX_PAGE_SIZE)
    check_flags(padding=padding, sharing=sharing, trees=trees, windows=windows, rings=rings)
    check_bound("max_vocab_size", max_vocab_size, 1, 2**32 - 1)
    spellings = check_subset("conventions", conventions, get_args(Convention))
    traits = _traits(padding, sharing, trees)

    @st.composite
    def cases(draw: st.DrawFn) -> BatchCase:
        page_size = draw(sizes(min_page_size, max_page_size, (2, 8)))
        window = None
        if windows and draw(st.integers(0, 2)) == 2:
            window = draw(sizes(1, min(max_prefix_len + 2, MAX_LENGTH), (page_size, *TILE_EDGES)))
        units = (page_size, window or 1, *TILE_EDGES)
        extends = sizes(min_extend_len, max_extend_len, units)
        if draw(st.booleans()):
            extends = st.just(draw(extends))  # as in decode
        record = st.tuples(sizes(min_prefix_len, max_prefix_len, units), extends, traits)
        seed, requests = draw(SEEDS), list[RequestCase]()
        for prefix_len, extend_len, each in draw(st.lists(record, min_size=min_requests, max_size=max_requests)):
            repeats = each.repeats and requests
            requests.append(
                replace(requests[-1], shares=sharing) if repeats else _request(prefix_len, extend_len, each, seed)
            )
        return BatchCase(
            requests=tuple(requests),
            page_size=page_size,
            sliding_window=window,
            ring=rings and window is not None and draw(st.booleans()),
            trailing_padding=max(0, draw(st.integers(0, 60)) - 40) if padding else 0,
            convention=draw(st.sampled_from(spellings)),
            int32=draw(st.booleans()),
            positions=draw(rarely(False, True)),
            expected_tokens=draw(rarely(False, True)),
            vocab_size=draw(st.sampled_from([min(32000, max_vocab_size), max_vocab_size])),
            seed=seed,
        )

    return cases()


def checked_batches(batch: st.SearchStrategy[BatchCase]) -> st.SearchStrategy[BatchCase]:
    """The `batch` argument of another strategy."""

    def checked(value: Any, name: str = "each value of batch", kind: type = BatchCase) -> Any:
        with as_invalid_argument():
            validation.instance(name, value, kind)
        return value

    return checked(batch, "batch", st.SearchStrategy).map(checked)


def _may_share(donor: RequestCase, request: RequestCase) -> bool:
    return request.shares and all(each.prefix_len and not each.padding for each in (donor, request))


def batch_situations(case: BatchCase) -> set[str]:
    real = [request for request in case.requests if not request.padding]
    lengths = [length for request in real for length in (request.prefix_len, request.extend_len)]
    window = case.sliding_window or 0
    reached = {
        "empty batch": not case.requests,
        "padding request": len(real) < len(case.requests),
        "padding tokens": case.trailing_padding > 0,
        "no new tokens": any(request.extend_len == 0 for request in real),
        "no digest": any(not request.digest for request in real),
        "shared prefix": not case.ring and any(starmap(_may_share, pairwise(case.requests))),
        "draft tree": any(request.parents for request in real),
        "page table": case.page_size > 1 and case.convention != "sglang",
        "window slid": not case.ring and any(0 < window <= request.prefix_len for request in real),
        "ring wrapped": case.ring and any(request.prefix_len + request.extend_len > window for request in real),
        "tile edge": any(length > 1 and (length + 1) % tile < 3 for length in lengths for tile in TILE_EDGES),
        "several tiles": any(length > TILE_EDGES[-1] for length in lengths),
    }
    return {edge for edge, hit in reached.items() if hit}
