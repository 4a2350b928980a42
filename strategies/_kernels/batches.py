"""Batches that suit an attention kernel."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from random import Random
from typing import TypeVar

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from .._bounds import SEEDS, check_bound, check_flags, listed
from .._forward.batch_case import BatchCase
from .._forward.batch_fields import MAX_LENGTH, MAX_PAGE_SIZE, RequestCase

T = TypeVar("T")

PAGE_SIZES = (16, 1, 64)
EDGES = (16, 32, 64, 128, 256, 512, 1024)
# Few, because many kernels are compiled again for each.
WINDOWS = (128, 7, 1024)
# Requests, tokens of a request, and new tokens of a request. Triton's interpreter takes seconds for the smaller.
_ON_A_GPU, _ON_A_CPU = (8, 8193, 513), (4, 513, 65)
_MAX_TOKENS = 1 << 23
_MAX_TREE = 64
_MULTIPLES = 8


def _numbers(name: str, values: Iterable[int], most: int) -> tuple[int, ...]:
    numbers = listed(name, values)
    for number in numbers:
        check_bound(f"each of {name}", number, 1, most)
    return tuple(numbers)


@dataclass(frozen=True)
class Limits:
    """The arguments of `attention_batches`, checked, and with their defaults filled in."""

    requests: int
    prefix: int
    extend: int
    total: int
    page_sizes: tuple[int, ...]
    edges: tuple[int, ...]
    windows: tuple[int, ...]
    trees: bool
    padding: bool

    @classmethod
    def of(
        cls,
        on_a_gpu: bool,
        max_requests: int | None,
        max_prefix_len: int | None,
        max_extend_len: int | None,
        page_sizes: Iterable[int],
        edges: Iterable[int],
        windows: bool | Iterable[int],
        trees: bool,
        padding: bool,
    ) -> "Limits":
        requests, total, extend = _ON_A_GPU if on_a_gpu else _ON_A_CPU
        check_bound("max_requests", requests := requests if max_requests is None else max_requests, 1, 512)
        check_bound("max_extend_len", extend := extend if max_extend_len is None else max_extend_len, 1, MAX_LENGTH)
        check_bound("max_prefix_len", prefix := total - 1 if max_prefix_len is None else max_prefix_len, 0, MAX_LENGTH)
        total = max(total, extend) if max_prefix_len is None else prefix + extend
        check_bound("max_requests * (max_prefix_len + max_extend_len)", requests * total, 1, _MAX_TOKENS)
        check_flags(trees=trees, padding=padding)
        if not (page_sizes := _numbers("page_sizes", page_sizes, MAX_PAGE_SIZE)):
            raise InvalidArgument("page_sizes must hold at least one size")
        if isinstance(windows, bool):
            windows = [each for each in WINDOWS if each < total] or [max(1, total // 2)] if windows else []
        edges, windows = _numbers("edges", edges, MAX_LENGTH), _numbers("windows", windows, MAX_LENGTH)
        check_bound("max_requests * the widest window", requests * max(windows, default=1), 1, _MAX_TOKENS)
        return cls(requests, prefix, extend, total, page_sizes, edges, windows, trees and extend > 1, padding)

    def request(self, total: int, extend: int) -> RequestCase:
        """The nearest to these lengths that is in bounds."""
        extend = min(extend, self.extend, total := min(total, self.total))
        return RequestCase(min(total - extend, self.prefix), extend)


def evenly(values: Sequence[T]) -> st.SearchStrategy[T]:
    """Hypothesis strongly favours small integers and the front of a list, but not small bytes. They shrink as well."""
    size = -(-len(values).bit_length() // 8)
    draws = st.binary(min_size=size, max_size=size)
    return draws.map(lambda draw: values[int.from_bytes(draw) * len(values) // 256**size])


@functools.lru_cache(maxsize=64)
def _lengths(shortest: int, longest: int, units: tuple[int, ...], window: int = 0) -> st.SearchStrategy[int]:
    """Any length, but three times in four one that ends next to an edge, or whose `window` starts next to one."""
    steps = product(units, range(_MULTIPLES + 1), (-1, 0, 1))
    near = np.array([shortest, longest, *(window + unit * times + off for unit, times, off in steps)])
    near = np.unique(near[(near >= shortest) & (near <= longest)])
    lengths = np.concatenate([np.arange(shortest, longest + 1), near.repeat(-(-3 * longest // len(near)))])
    return evenly(np.sort(lengths)).map(int)  # type: ignore[arg-type]


def batches_within(limits: Limits, page_size: int, window: int | None) -> st.SearchStrategy[BatchCase]:
    units = (page_size, *limits.edges)
    # A length, and whether it ends at the first new token, whose window reaches furthest back, and not at the last.
    lengths = st.tuples(_lengths(1, limits.total, units), st.just(False))
    if window and window < limits.total:
        lengths |= st.tuples(_lengths(window, limits.total, units, window), st.just(True))
    many = _lengths(min(2, limits.extend), limits.extend, (1, *limits.edges))
    extends = {"decode": st.just(1), "prefill": many, "mixed": st.just(1) | many}
    if limits.trees and window is None:  # engines do not agree on where a tree's window starts
        extends["tree"] = st.integers(2, min(limits.extend, _MAX_TREE))

    # Twice, since a short list of mixed requests often holds one kind only.
    kinds = st.sampled_from([*extends, "mixed"])

    @st.composite
    def cases(draw: st.DrawFn) -> BatchCase:
        kind, seed = draw(kinds), draw(SEEDS)
        records = st.tuples(lengths, extends[kind], st.sampled_from([False, False, False, True]))
        requests, random = [], Random(seed)
        for (length, to_first), extend, shares in draw(st.lists(records, min_size=1, max_size=limits.requests)):
            request = limits.request(length + to_first * (extend - 1), extend)
            parents = tuple(random.randint(-1, node - 1) for node in range(request.extend_len) if kind == "tree")
            requests.append(RequestCase(request.prefix_len, request.extend_len, shares=shares, parents=parents or None))
        # As under a CUDA graph: rows of no length and tokens of no request, after all the others.
        padding = max(0, draw(st.integers(0, 11)) - 8) if limits.padding else 0
        requests += [RequestCase(0, 0, padding=True)] * min(padding, limits.requests - len(requests))
        return BatchCase(tuple(requests), page_size, window, trailing_padding=padding, convention="vllm", seed=seed)

    return cases()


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
) -> st.SearchStrategy[BatchCase]:
    """Decode, prefill and mixed batches, each with at least one query, for `check_attention` and `check_kv_write`.

    Args:
        max_requests: A bound on the number of requests: by default 8 if torch sees a GPU, else 4.
        max_prefix_len: A bound on each request's cached tokens. By default a whole request has at most 8,193 tokens if
            torch sees a GPU, else 513.
        max_extend_len: A bound on each request's new tokens: by default 513 if torch sees a GPU, else 65. With 1,
            every batch is a decode.
        page_sizes: The slots in a page.
        edges: Your kernel's tile and split sizes. Most requests' total lengths lie next to their multiples.
        windows: Whether to allow sliding windows, or a list of their sizes. True is 7, 128 and 1,024.
        trees: Whether to allow draft trees, which never come with a window.
        padding: Whether to allow padding rows and tokens, after the real ones.
    """
    bounds = (max_requests, max_prefix_len, max_extend_len)
    limits = Limits.of(torch.cuda.is_available(), *bounds, page_sizes, edges, windows, trees, padding)
    addressing = product(limits.page_sizes, [None] * max(1, len(limits.windows)) + [*limits.windows])
    strategy_for = functools.cache(lambda pair: batches_within(limits, *pair))
    return evenly(list(addressing)).flatmap(strategy_for)
