"""What the spaces share whose work is a batch of requests."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from random import Random
from typing import Any, ClassVar

from .._forward.batch_case import BatchCase
from .._forward.batch_fields import RequestCase
from .batches import PADDING_ROW, ROW_EDGES, BatchLimits, as_tree, draw_batch, empty_row, has_queries, has_trees
from .space import KernelSpace, smaller_numbers

BATCH_FEATURES = ("decode", "prefill", "mixed batch", "padding", "empty row", f"over {ROW_EDGES[0]} rows")
# On a CPU, one drawn batch in so many is long, and one in so many is large. They then get only the quick probes.
_LONG_ONE_IN, _LARGE_ONE_IN = 16, 24
_LARGE_ON_A_GPU_ONE_IN = 8
_MAX_SCORES_ON_A_CPU = 1 << 17  # a long request's new tokens times its length
_FEW_REQUESTS = 12


def batch_features(batch: BatchCase) -> list[str]:
    requests = batch.requests
    decodes = {request.extend_len == 1 for request in requests if has_queries(request)}
    hits = (
        decodes == {True},
        decodes == {False},
        len(decodes) == 2,
        batch.trailing_padding > 0 or any(request.padding for request in requests),
        _has_empty_rows(requests),
        len(requests) > ROW_EDGES[0],
    )
    return [name for name, hit in zip(BATCH_FEATURES, hits, strict=True) if hit]


def _has_empty_rows(requests: Sequence[RequestCase]) -> bool:
    """Padding after the last query does not count."""
    last = max((index for index, request in enumerate(requests) if has_queries(request)), default=0)
    return not all(map(has_queries, requests[:last]))


def _simpler_requests(request: RequestCase) -> Iterator[RequestCase]:
    if request.shares:
        yield replace(request, shares=False)
    if request.parents:
        yield replace(request, parents=None)
    yield from (replace(request, prefix_len=length) for length in smaller_numbers(request.prefix_len, 0))
    for length in smaller_numbers(request.extend_len, 0 if request.padding else 1):
        shorter = replace(request, extend_len=length, parents=request.parents and request.parents[:length])
        yield shorter
        if not request.padding:  # the same length in all, which many bugs depend on
            yield replace(shorter, prefix_len=request.prefix_len + request.extend_len - length)


def _simpler_lists(requests: tuple[RequestCase, ...]) -> Iterator[tuple[RequestCase, ...]]:
    """A large batch is slow to run, so it is not tried request by request."""
    is_large = len(requests) > _FEW_REQUESTS
    if is_large and len(set(requests)) > 1:
        yield (RequestCase(),) * len(requests)
    for kept in smaller_numbers(len(requests), 1):
        yield from (requests[:kept], requests[-kept:])
    if not is_large:
        yield from (requests[:index] + requests[index + 1 :] for index in range(1, len(requests) - 1))
        for index, request in enumerate(requests):
            yield from ((*requests[:index], each, *requests[index + 1 :]) for each in _simpler_requests(request))


class BatchSpace(KernelSpace):
    QUICK_PROBES: ClassVar[tuple[str, ...]]  # all that a long or a large batch gets on a CPU

    @cached_property
    def limits(self) -> BatchLimits:
        return self.support.long if self.on_a_gpu else self.support.short

    def takes_trees(self, variant: Any) -> bool:
        return False

    def _quick(self, case: Any) -> Any:
        quick = tuple(name for name in case.probes if name in self.QUICK_PROBES)
        return case if self.on_a_gpu or not quick else replace(case, probes=quick)

    def with_work(self, variant: Any, random: Random) -> Any:
        limits, is_long = self.limits, not self.on_a_gpu and random.randrange(_LONG_ONE_IN) == 0
        if is_long:
            limits = replace(self.support.long, rows=min(2, limits.rows), long_rows=min(2, limits.rows))
        batch = draw_batch(
            random.choice,
            limits,
            variant.batch.page_size,
            variant.batch.sliding_window,
            trees=self.takes_trees(variant),
            large_one_in=_LARGE_ON_A_GPU_ONE_IN if self.on_a_gpu else _LARGE_ONE_IN,
        )
        if is_long:
            batch = replace(batch, requests=tuple(_affordable(request, random) for request in batch.requests))
        case = replace(variant, batch=batch)
        return self._quick(case) if is_long or len(batch.requests) > _FEW_REQUESTS else case

    def _case(self, variant: Any, requests: Sequence[RequestCase], random: Random, padding: int = 0) -> Any:
        padding = padding if self.limits.padding else 0
        rows = (*requests, *[PADDING_ROW] * padding)[: self.limits.rows]
        batch = replace(variant.batch, requests=rows, trailing_padding=padding, seed=random.getrandbits(32))
        return replace(variant, batch=batch)

    def _short_case(self, variant: Any, decodes: bool, random: Random) -> Any:
        """Its lengths leave one key in the last tile, and one in a window's first."""
        limits, tile = self.limits, 2 * min(self.limits.edges, default=16)
        window = variant.batch.sliding_window or 0
        if decodes:
            requests = [limits.request(tile + 1, 1), limits.request(window + 2 * tile + tile - 1, 1)]
        else:
            requests = [
                limits.request(window + 2 * tile + 3, tile // 2 + 3),
                limits.request(1, 1),
                limits.request(3, 3),
            ]
        if limits.empty_rows and limits.rows > len(requests) and random.randrange(2):
            requests.insert(1, empty_row(limits, random))
        return self._case(variant, requests, random, padding=random.randrange(2))

    def _full_case(self, variant: Any, random: Random) -> Any:
        """The longest prefill that is usual, beside a short one and a decode. Its lengths are at no edge."""
        limits = self.limits
        lengths = [
            (limits.total * 3 // 5, limits.extend),
            (limits.total // 3, 1),
            (limits.extend // 2 + 3, limits.extend),
        ]
        return self._case(variant, [limits.request(max(1, total), extend) for total, extend in lengths], random)

    def _special_batches(self, random: Random) -> Iterator[list[RequestCase]]:
        """Those that a kernel may have a fast path for, or may mistake for one that it has."""
        limits, request = self.limits, self.limits.request
        yield [request(40, 3), request(7, 3), request(70, 3)]  # equal drafts
        yield [request(40, 3), request(7, 1), request(70, 2)]  # as many tokens as equal drafts would have
        yield [request(35, 35), request(1, 1), request(18, 18)]  # no prefixes
        yield [request(1, 1), request(40, 1), request(2, 1)]  # decodes, of which one has no prefix
        yield [replace(request(total, 2), shares=True) for total in (90, 70, 140)]  # one prefix for all
        if limits.empty_rows:
            yield [request(40, 2), PADDING_ROW, request(7, 1)]  # as many tokens as rows
            yield [PADDING_ROW, request(40, 1), request(7, 1)]
        if self.takes_trees(self.plainest) and limits.extend > 1:
            yield [as_tree(request(total, size), random) for total, size in ((30, 6), (110, 65))]

    def _large_case(self, rows: int, decodes: bool, random: Random) -> Any:
        return self._quick(self._case(self.plainest, self.limits.short_requests(rows, decodes, random), random))

    def planned(self, random: Random) -> Iterator[Any]:
        """Short ones come first, since Triton's interpreter may get no further."""
        for turn, variant in enumerate([self.plainest, *self.covering]):
            yield self._short_case(variant, turn % 2 == 1, random)
        yield self._case(self.plainest, [self.limits.request(self.limits.total, 1)], random)
        for turn, variant in enumerate([self.plainest, *self.covering]):
            yield self._short_case(variant, turn % 2 == 0, random)
        yield from (self._full_case(variant, random) for variant in self.covering)
        yield from (self._case(self.plainest, requests, random) for requests in self._special_batches(random))
        for turn, variant in enumerate(self.singles[1:]):
            yield self._short_case(variant, turn % 2 == 0, random)
        if sizes := self.limits.large_sizes:
            yield from (self._large_case(rows, True, random) for rows in sizes if rows > ROW_EDGES[0])
            yield self._large_case(sizes[-1], False, random)
        long = self.support.long
        for request in (long.request(long.total, 1), long.request(long.extend + 1, long.extend)):
            yield self._quick(self._case(self.plainest, [request], random))

    def with_less_work(self, case: Any) -> Iterator[Any]:
        batch = case.batch
        for padding in smaller_numbers(batch.trailing_padding, 0):
            yield replace(case, batch=replace(batch, trailing_padding=padding))
        for requests in _simpler_lists(batch.requests):
            in_bounds = all(request.prefix_len <= self.support.longest_prefix for request in requests)
            if in_bounds and any(map(has_queries, requests)):
                yield replace(case, batch=replace(batch, requests=requests))

    def features_of(self, case: Any) -> list[str]:
        trees = ["draft tree"] if has_trees(case.batch) else []
        return [*batch_features(case.batch), *trees]


def _affordable(request: RequestCase, random: Random) -> RequestCase:
    """It keeps its long prefix or its many new tokens, but not both."""
    if request.extend_len * request.prefix_len <= _MAX_SCORES_ON_A_CPU:
        return request
    if random.randrange(2):
        return replace(request, prefix_len=request.prefix_len % (_MAX_SCORES_ON_A_CPU // request.extend_len + 1))
    extend = max(1, _MAX_SCORES_ON_A_CPU // request.prefix_len)
    return replace(request, extend_len=extend, parents=request.parents and request.parents[:extend])
