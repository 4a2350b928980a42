"""Batches that suit a user's kernel."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from .._bounds import check_bound, check_flags, listed
from .._forward.batch_case import BatchCase
from .._forward.batch_fields import MAX_LENGTH, MAX_PAGE_SIZE, RequestCase

# Picks one of some values, all alike in chance. The first is the simplest.
Choose = Callable[[Any], Any]

# Hybrid models get sizes like 192: larger than most tiles, and no multiple of them.
PAGE_SIZES = (16, 1, 64, 48, 256, 192)
EDGES = (16, 32, 64, 128, 256, 512, 1024)
# Few, because many kernels are compiled again for each.
WINDOWS = (128, 7, 45, 1024)
# Kernels search, or sum, a batch's rows in blocks of these sizes.
ROW_EDGES = (32, 64, 128, 256)
MAX_TOKENS = 1 << 23
MAX_DRAFT = 8  # new tokens of a request in a speculative batch
PADDING_ROW = RequestCase(0, 0, padding=True)

_MAX_TREE = 65  # one more than a mask of 64 bits holds
_MULTIPLES = 8
_SHORT_PREFIX, _SHORT_EXTEND = 20, 3  # of the requests that fill a large batch up


class _DefaultSizes(NamedTuple):
    requests: int
    total: int
    extend: int


# Triton's interpreter takes seconds even for the smaller.
_LONG, _SHORT = _DefaultSizes(8, 8193, 513), _DefaultSizes(4, 513, 65)


def _numbers(name: str, values: Iterable[int], most: int) -> tuple[int, ...]:
    numbers = listed(name, values)
    for number in numbers:
        check_bound(f"each of {name}", number, 1, most)
    return tuple(numbers)


@dataclass(frozen=True)
class BatchLimits:
    """The arguments of `attention_batches`, checked, and with their defaults filled in."""

    rows: int
    long_rows: int  # so many requests may have any length. Those that fill a larger batch up are short
    prefix: int
    extend: int
    total: int
    page_sizes: tuple[int, ...]
    edges: tuple[int, ...]
    windows: tuple[int, ...]
    padding: bool
    empty_rows: bool

    @classmethod
    def of(
        cls,
        *,
        long: bool,
        max_requests: int | None,
        max_prefix_len: int | None,
        max_extend_len: int | None,
        page_sizes: Iterable[int],
        edges: Iterable[int],
        windows: bool | Iterable[int],
        padding: bool,
        empty_rows: bool | None,
    ) -> "BatchLimits":
        default = _LONG if long else _SHORT
        rows = default.requests if max_requests is None else max_requests
        extend = default.extend if max_extend_len is None else max_extend_len
        prefix = default.total - 1 if max_prefix_len is None else max_prefix_len
        check_bound("max_requests", rows, 1, 512)
        check_bound("max_extend_len", extend, 1, MAX_LENGTH)
        check_bound("max_prefix_len", prefix, 0, MAX_LENGTH)
        total = max(default.total, extend) if max_prefix_len is None else prefix + extend
        check_bound("max_requests * (max_prefix_len + max_extend_len)", rows * total, 1, MAX_TOKENS)
        if empty_rows is None:  # a decode kernel takes a token's number for its row's
            empty_rows = bool(padding) and extend > 1
        check_flags(padding=padding, empty_rows=empty_rows)
        if not (page_sizes := _numbers("page_sizes", page_sizes, MAX_PAGE_SIZE)):
            raise InvalidArgument("page_sizes must hold at least one size")
        if windows is True:
            windows = [each for each in WINDOWS if each < total] or [max(1, total // 2)]
        windows = _numbers("windows", [] if windows is False else windows, MAX_LENGTH)
        check_bound("max_requests * the widest window", rows * max(windows, default=1), 1, MAX_TOKENS)
        edges, long_rows = _numbers("edges", edges, MAX_LENGTH), min(rows, default.requests)
        return cls(rows, long_rows, prefix, extend, total, page_sizes, edges, windows, padding, empty_rows)

    def request(self, total: int, extend: int) -> RequestCase:
        """The nearest to these lengths that is in bounds."""
        total = min(total, self.total)
        extend = min(extend, self.extend, total)
        return RequestCase(min(total - extend, self.prefix), extend)

    @property
    def large_sizes(self) -> list[int]:
        """The numbers of rows for a large batch: just past each edge, and the most that are allowed."""
        sizes = {edge + 1 for edge in (8, 16, *ROW_EDGES) if edge < self.rows} | {self.rows}
        return sorted(size for size in sizes if size > self.long_rows)

    def short_requests(self, count: int, decodes: bool, random: Random) -> list[RequestCase]:
        extends = [1 if decodes else random.randint(1, _SHORT_EXTEND) for _ in range(count)]
        return [self.request(random.randint(0, _SHORT_PREFIX) + extend, extend) for extend in extends]


@functools.lru_cache(maxsize=64)
def _lengths(shortest: int, longest: int, units: tuple[int, ...], window: int = 0) -> np.ndarray:
    """Every length. Three entries in four end next to an edge, or have a `window` that starts next to one."""
    steps = product(units, range(_MULTIPLES + 1), (-1, 0, 1))
    near = np.array([shortest, longest, *(window + unit * times + off for unit, times, off in steps)])
    near = np.unique(near[(near >= shortest) & (near <= longest)])
    return np.sort(np.concatenate([np.arange(shortest, longest + 1), near.repeat(-(-3 * longest // len(near)))]))


def _one_in(count: int, choose: Choose) -> bool:
    return choose(range(count)) == count - 1


def _draw_request(choose: Choose, limits: BatchLimits, page_size: int, window: int | None, kind: str) -> RequestCase:
    """It makes four choices, since Hypothesis can delete at most five neighbouring ones when it shrinks a batch."""
    units, variety = (page_size, *limits.edges), choose(range(16))
    shares, decodes, from_window = variety % 4 == 3, variety // 4 % 2 == 0, variety >= 8
    extends: Any = _lengths(min(2, limits.extend), limits.extend, (1, *limits.edges))
    if kind == "decode" or (kind == "mixed" and decodes):
        extends = [1]
    elif kind == "tree":
        extends = range(2, min(limits.extend, _MAX_TREE) + 1)
    extend = int(choose(extends))
    longest_prefix = min(limits.prefix, limits.total - extend)
    if from_window and window and window <= longest_prefix:
        # The first new token's window reaches furthest back, so that is the one to start next to an edge.
        prefixes = _lengths(window - 1, limits.prefix, units, window - 1)
        total = int(choose(prefixes[: np.searchsorted(prefixes, longest_prefix, "right")])) + extend
    else:
        total = int(choose(_lengths(1, limits.total, units)))
    request = limits.request(total, extend)
    return RequestCase(request.prefix_len, request.extend_len, shares=shares)


def _with_extend(request: RequestCase, extend: int, limits: BatchLimits, window: int | None) -> RequestCase:
    """It keeps what may lie at an edge: the start of its window if there is one, and otherwise its end."""
    total = request.prefix_len + (extend if window else request.extend_len)
    resized = limits.request(max(extend, total), extend)
    return RequestCase(resized.prefix_len, resized.extend_len, shares=request.shares)


def as_tree(request: RequestCase, random: Random) -> RequestCase:
    """Half of the nodes follow the one before, so that some paths are deep."""
    parents = tuple(random.choice([node - 1, random.randint(-1, node - 1)]) for node in range(request.extend_len))
    return RequestCase(request.prefix_len, request.extend_len, shares=request.shares, parents=parents)


def empty_row(limits: BatchLimits, random: Random) -> RequestCase:
    """A row with no query: a request that has only cached tokens, or padding, which may have a token."""
    idle = RequestCase(min(limits.prefix, random.randint(1, _SHORT_PREFIX)), 0)
    return random.choice([PADDING_ROW, idle, RequestCase(0, 1, padding=True) if limits.padding else idle])


def draw_batch(
    choose: Choose, limits: BatchLimits, page_size: int, window: int | None, *, trees: bool, large_one_in: int
) -> BatchCase:
    """Hypothesis or a seed makes the choices. One batch in `large_one_in` is filled up with short requests."""
    # A short mixed batch often holds one kind only, so it comes twice. Kernels have fast paths for the last two.
    kinds = ["decode", "prefill", "mixed", "decode", "mixed", "equal drafts", "no prefixes"]
    if trees and limits.extend > 1 and window is None:  # engines do not agree on where a tree's window starts
        kinds.append("tree")
    kind, seed = choose(kinds), choose(range(1 << 32))
    random, requests = Random(seed), [_draw_request(choose, limits, page_size, window, kind)]
    while len(requests) < limits.long_rows and choose(range(limits.long_rows)) > 0:
        requests.append(_draw_request(choose, limits, page_size, window, kind))
    if limits.large_sizes and _one_in(large_one_in, choose):
        for request in limits.short_requests(choose(limits.large_sizes) - len(requests), kind == "decode", random):
            requests.insert(random.randint(0, len(requests)), request)
    if kind == "equal drafts":
        draft = min(limits.extend, random.randint(2, MAX_DRAFT))
        requests = [_with_extend(request, draft, limits, window) for request in requests]
    elif kind == "no prefixes":
        requests = [RequestCase(0, request.extend_len) for request in requests]
    elif kind == "tree":
        requests = [as_tree(request, random) for request in requests]
    if limits.empty_rows and _one_in(4, choose):
        for _ in range(min(random.randint(1, 2), limits.rows - len(requests))):
            requests.insert(random.randrange(len(requests)), empty_row(limits, random))
    # As under a CUDA graph: rows of no length and tokens of no request, after all the others.
    padding = choose([0] * 9 + [1, 2, 3]) if limits.padding else 0
    requests += [PADDING_ROW] * min(padding, limits.rows - len(requests))
    return BatchCase(tuple(requests), page_size, window, trailing_padding=padding, convention="vllm", seed=seed)


def _evenly(draw: st.DrawFn, values: Sequence[Any]) -> Any:
    """Hypothesis strongly favours small integers and the front of a list, but not small bytes. They shrink as well."""
    size = -(-len(values).bit_length() // 8)
    return values[int.from_bytes(draw(st.binary(min_size=size, max_size=size))) * len(values) // 256**size]


def attention_batches(
    *,
    max_requests: int | None = None,
    max_prefix_len: int | None = None,
    max_extend_len: int | None = None,
    page_sizes: Iterable[int] = PAGE_SIZES,
    edges: Iterable[int] = EDGES,
    windows: bool | Iterable[int] = True,
    trees: bool = False,
    padding: bool = True,
    empty_rows: bool | None = None,
) -> st.SearchStrategy[BatchCase]:
    """Decode, prefill and mixed batches, each with at least one query, for the checks of a user's kernels.

    Args:
        max_requests: A bound on the number of rows: by default 8 if torch sees a GPU, else 4. Given more, one batch
            in three is filled up with short requests, to that many rows or to just past a power of two.
        max_prefix_len: A bound on each request's cached tokens. By default a whole request has at most 8,193 tokens if
            torch sees a GPU, else 513.
        max_extend_len: A bound on each request's new tokens: by default 513 if torch sees a GPU, else 65. With 1,
            every batch is a decode.
        page_sizes: The slots in a page.
        edges: Your kernel's tile and split sizes. Most requests' total lengths lie next to their multiples.
        windows: Whether to allow sliding windows, or a list of their sizes. True is 7, 45, 128 and 1,024.
        trees: Whether to allow draft trees, which never come with a window.
        padding: Whether to allow padding rows and tokens, after the real ones.
        empty_rows: Whether to allow rows with no query in mid-batch. By default they come with padding, unless
            `max_extend_len` is 1.
    """
    check_flags(trees=trees)
    limits = BatchLimits.of(
        long=torch.cuda.is_available(),
        max_requests=max_requests,
        max_prefix_len=max_prefix_len,
        max_extend_len=max_extend_len,
        page_sizes=page_sizes,
        edges=edges,
        windows=windows,
        padding=padding,
        empty_rows=empty_rows,
    )
    half_with_windows = [None] * max(1, len(limits.windows)) + [*limits.windows]

    @st.composite
    def cases(draw: st.DrawFn) -> BatchCase:
        choose = functools.partial(_evenly, draw)
        page_size, window = choose(limits.page_sizes), choose(half_with_windows)
        return draw_batch(choose, limits, page_size, window, trees=trees, large_one_in=3)

    return cases()


def has_trees(batch: BatchCase) -> bool:
    return any(request.parents and not request.padding for request in batch.requests)


def has_queries(request: RequestCase) -> bool:
    return request.extend_len > 0 and not request.padding
