"""Strategies for healthy batches and for their lengths alone."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import get_args

import torch
from hypothesis import strategies as st

from ._batch_case import MAX_LENGTH, MAX_PAGE_SIZE, BatchCase, Convention, RequestCase
from ._bounds import SEEDS, check_bound, check_bounds, check_subset, rarely, sizes

# Lengths next to these cross the kernels' tiles, as tuned and as the harness shrinks them.
TILE_EDGES = (16, 128, 256, 512)
# Hypothesis cannot draw much longer lists. Build a `BatchCase` yourself for more.
_MAX_DRAWN = 512
_MAX_TREE = 24


@dataclass(frozen=True)
class Lengths:
    """A (prefix length, extend length) pair for each request."""

    pairs: tuple[tuple[int, int], ...]

    def __post_init__(self) -> None:
        self.as_batch()

    @property
    def prefix_lens(self) -> tuple[int, ...]:
        return tuple(prefix for prefix, _ in self.pairs)

    @property
    def extend_seq_lens(self) -> tuple[int, ...]:
        return tuple(extend for _, extend in self.pairs)

    def as_batch(self, page_size: int = 1) -> BatchCase:
        return BatchCase(tuple(RequestCase(*pair) for pair in self.pairs), page_size=page_size)

    def to_sglang(self, device: torch.device | str = "cpu", page_size: int = 1) -> dict[str, torch.Tensor]:
        return self.as_batch(page_size).to_sglang(device)

    def to_vllm(self, device: torch.device | str = "cpu", page_size: int = 16) -> dict[str, torch.Tensor]:
        return self.as_batch(page_size).to_vllm(device)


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
    """Lengths of a batch's requests. Lengths next to a multiple of one of `edges` are sure to come up."""
    check_bounds("requests", min_requests, max_requests, 0, _MAX_DRAWN)
    check_bounds("prefix_len", min_prefix_len, max_prefix_len, 0, MAX_LENGTH)
    check_bounds("extend_len", min_extend_len, max_extend_len, 0, MAX_LENGTH)
    edges = tuple(edges)
    for edge in edges:
        check_bound("each of edges", edge, 1, MAX_LENGTH)
    decode = st.just(min(max(1, min_extend_len), max_extend_len))
    pair = st.tuples(
        sizes(min_prefix_len, max_prefix_len, edges), decode | sizes(min_extend_len, max_extend_len, edges)
    )
    return st.lists(pair, min_size=min_requests, max_size=max_requests).map(lambda pairs: Lengths(tuple(pairs)))


@st.composite
def _requests(
    draw: st.DrawFn,
    prefixes: st.SearchStrategy[int],
    extends: st.SearchStrategy[int],
    padding: bool,
    sharing: bool,
    trees: bool,
) -> tuple[RequestCase, bool]:
    """A request, and whether it repeats the one before it."""
    request = RequestCase(
        prefix_len=draw(prefixes),
        extend_len=draw(extends),
        padding=padding and draw(rarely(st.booleans(), False)),
        shares=sharing and draw(st.booleans()),
        salt=draw(st.none() | st.integers(0, 2)),
        digest=not draw(rarely(st.booleans(), False)),
    )
    if trees and request.extend_len <= _MAX_TREE:
        parents = st.tuples(*(st.integers(-1, index - 1) for index in range(request.extend_len)))
        request = replace(request, parents=draw(rarely(parents, None)))
    return request, draw(rarely(st.booleans(), False))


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
    """Healthy batches. The flags allow padding, shared prefixes, draft trees, sliding windows, and rings of those."""
    check_bounds("requests", min_requests, max_requests, 0, _MAX_DRAWN)
    check_bounds("prefix_len", min_prefix_len, max_prefix_len, 0, MAX_LENGTH)
    check_bounds("extend_len", min_extend_len, max_extend_len, 0, MAX_LENGTH)
    check_bounds("page_size", min_page_size, max_page_size, 1, MAX_PAGE_SIZE)
    check_bound("max_requests times the longest", max_requests * (max_prefix_len + max_extend_len), 0, 1 << 23)
    check_bound("max_vocab_size", max_vocab_size, 1, 2**32 - 1)
    spellings = check_subset("conventions", conventions, get_args(Convention))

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
        record = _requests(sizes(min_prefix_len, max_prefix_len, units), extends, padding, sharing, trees)
        requests: list[RequestCase] = []
        for request, repeats in draw(st.lists(record, min_size=min_requests, max_size=max_requests)):
            requests.append(replace(requests[-1], shares=sharing) if repeats and requests else request)
        return BatchCase(
            requests=tuple(requests),
            page_size=page_size,
            sliding_window=window,
            ring=rings and window is not None and draw(st.booleans()),
            trailing_padding=draw(rarely(sizes(0, 20), 0)) if padding else 0,
            convention=draw(st.sampled_from(spellings)),
            int32=draw(st.booleans()),
            positions=not draw(rarely(st.booleans(), False)),
            expected_tokens=not draw(rarely(st.booleans(), False)),
            vocab_size=draw(st.sampled_from([min(32000, max_vocab_size), max_vocab_size])),
            seed=draw(SEEDS),
        )

    return cases()


def batch_edges(case: BatchCase) -> set[str]:
    real = [request for request in case.requests if not request.padding]
    lengths = [length for request in real for length in (request.prefix_len, request.extend_len)]
    window = case.sliding_window or 0
    reached = {
        "empty batch": not case.requests,
        "padding request": len(real) < len(case.requests),
        "padding tokens": case.trailing_padding > 0,
        "no new tokens": any(request.extend_len == 0 for request in real),
        "no digest": any(not request.digest for request in real),
        "shared prefix": not case.ring and any(request.shares for request in case.requests[1:]),
        "draft tree": any(request.parents for request in real),
        "page table": case.page_size > 1 and case.convention != "sglang",
        "window slid": not case.ring and any(0 < window <= request.prefix_len for request in real),
        "ring wrapped": case.ring and any(request.prefix_len + request.extend_len > window for request in real),
        "tile edge": any(length > 1 and (length + 1) % tile < 3 for length in lengths for tile in TILE_EDGES),
        "several tiles": any(length > TILE_EDGES[-1] for length in lengths),
    }
    return {edge for edge, hit in reached.items() if hit}
