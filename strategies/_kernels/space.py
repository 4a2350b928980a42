"""The cases that a campaign gives one kernel."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product, starmap
from random import Random
from typing import Any

import torch
from hypothesis import strategies as st

from .._forward.batch_case import BatchCase
from .._forward.batch_fields import RequestCase
from .batches import batches_within, evenly
from .calling import takes
from .case import EXTRAS, PROBES, KernelCase, has_padding, has_trees
from .support import support_of

# Variants that are picked at random. On a GPU, each may cost a compile.
_MIXED_ON_A_GPU, _MIXED_ON_A_CPU = 4, 32
_PLANNED = 16
_FEATURES = ("decode", "prefill", "mixed batch", "padding", "sliding window", "draft tree", "fp8 cache", "MLA")


class Space:
    """A variant is a case less its requests. The seed picks the variants, so a campaign's workers share compiles."""

    def __init__(self, kernel: Callable[..., Any], reads: bool, device: torch.device, seed: int) -> None:
        support, on_a_gpu = support_of(kernel), device.type == "cuda"
        limits = support.on_a_gpu if on_a_gpu else support.on_a_cpu
        self._limits = replace(limits, trees=limits.trees and reads and takes(kernel, "parents"))
        self._reads, self._probes = reads, support.probes
        self._declared = [name in support.declared for name in ("windows", "dtypes", "shapes", "page_sizes", "extras")]
        stored = tuple((kv_heads, kv_heads, dim, None) for _, kv_heads, dim, _ in support.shapes)
        self._axes: list[tuple[Any, ...]] = [
            (None, *limits.windows) if reads else (None,),
            support.dtypes,
            support.shapes if reads else stored,
            limits.page_sizes,
            ((), *((name,) for name in EXTRAS if reads and takes(kernel, name))),
        ]
        plainest, random = [axis[0] for axis in self._axes], Random(seed)
        # Each value comes up beside the plainest of all the others, so that a refusal of one hides no other.
        picks = [(*plainest[:i], each, *plainest[i + 1 :]) for i, axis in enumerate(self._axes) for each in axis]
        picks += [
            tuple(map(random.choice, self._axes)) for _ in range(_MIXED_ON_A_GPU if on_a_gpu else _MIXED_ON_A_CPU)
        ]
        self.variants = [self._variant(*pick) for pick in dict.fromkeys(picks)]

    def _variant(self, window: int | None, dtypes: Any, shape: Any, page_size: int, extras: Any) -> KernelCase:
        batch = BatchCase((), page_size, window, convention="vllm")
        return replace(
            KernelCase(batch, *shape), dtype=dtypes[0], kv_dtype=dtypes[1], extras=extras, probes=self._probes
        )

    def cases(self) -> st.SearchStrategy[KernelCase]:
        def filled(variant: KernelCase) -> st.SearchStrategy[KernelCase]:
            batches = batches_within(self._limits, variant.batch.page_size, variant.batch.sliding_window)
            return batches.map(lambda batch: replace(variant, batch=batch))

        return evenly(self.variants).flatmap({each: filled(each) for each in self.variants}.__getitem__)

    def planned(self, random: Random, device: torch.device) -> Iterator[KernelCase]:
        """Lengths that leave one key in the last tile, or in a window's first. Most are short, for the interpreter."""
        limits, tile = self._limits, 2 * min(self._limits.edges, default=16)

        def case(variant: KernelCase, lengths: list[tuple[int, int]], padding: bool = False) -> KernelCase:
            requests, seed = tuple(starmap(limits.request, lengths))[: limits.requests], random.getrandbits(32)
            batch = replace(variant.batch, requests=requests, trailing_padding=int(padding), seed=seed)
            return replace(variant, batch=batch)

        yield case(self.variants[0], [(limits.total, 1)])
        for turn, (index, variant) in product(range(2), enumerate(self.variants[:_PLANNED])):
            decodes, slid = (turn + index) % 2, (variant.batch.sliding_window or 0) + 2 * tile - 1
            lengths = [(tile + 1, 1 if decodes else tile // 2 + 1), (slid, 1)]
            yield case(variant, lengths, padding=limits.padding and not decodes)

    def holds(self, case: KernelCase) -> bool:
        """Whether a case that was shrunk from one of these is still one that the kernel is for."""
        batch, pick = case.batch, _pick(case)
        padding = [request.padding for request in batch.requests]
        return (
            all(value in axis for value, axis in zip(pick, self._axes, strict=True))
            and (case.probes, batch.convention) == (self._probes, "vllm")
            and padding[:1] == [False]
            and padding == sorted(padding)
            and all(request.padding == (request.extend_len == 0) for request in batch.requests)
        )

    def contradicts_its_declaration(self, case: KernelCase, refuses: Callable[[KernelCase], bool]) -> bool:
        """Whether the kernel runs, but never with the values of this case that it declares, whatever the others are."""

        def runs(variant: KernelCase) -> bool:
            batches = (replace(variant.batch, requests=(self._limits.request(4, extend),)) for extend in (1, 2))
            return not all(refuses(replace(variant, batch=batch, probes=("values",))) for batch in batches)

        axes = [
            (own,) if kept else axis for own, kept, axis in zip(_pick(case), self._declared, self._axes, strict=True)
        ]
        alike = starmap(self._variant, product(*axes))
        return any(self._declared) and not any(map(runs, alike)) and any(map(runs, self.variants))

    def goals(self) -> list[str]:
        features = _FEATURES if self._reads else ("padding", "fp8 cache")
        probes = PROBES if self._reads else ("values", "far")
        settings = dict.fromkeys(name for variant in self.variants for name in _settings(variant))
        return [*features, *settings, *(f"the probe {name}" for name in probes)]


def _pick(case: KernelCase) -> tuple[Any, ...]:
    shape = (case.heads, case.kv_heads, case.head_dim, case.latent_dim)
    return case.batch.sliding_window, (case.dtype, case.kv_dtype), shape, case.batch.page_size, case.extras


def _settings(case: KernelCase) -> list[str]:
    window = case.batch.sliding_window
    return [
        case.dtype + f" over {case.kv_dtype}" * bool(case.kv_dtype),
        f"heads {case.heads}/{case.kv_heads} of {case.head_dim}",
        f"pages of {case.batch.page_size}",
        *case.extras,
        *[f"a window of {window}"] * bool(window),
    ]


def reached_by(case: KernelCase) -> list[str]:
    batch = case.batch
    real = [request for request in batch.requests if not request.padding]
    single, window = {request.extend_len == 1 for request in real}, batch.sliding_window
    slid = window is not None and any(request.prefix_len + request.extend_len > window for request in real)
    kinds = (single == {True}, single == {False}, len(single) == 2)
    hits = (*kinds, has_padding(batch), slid, has_trees(batch), case.cache_type.itemsize == 1, bool(case.latent_dim))
    settings = _settings(case if slid else replace(case, batch=replace(batch, sliding_window=None, ring=False)))
    return [name for name, hit in zip(_FEATURES, hits, strict=True) if hit] + settings


def plainest_like(case: KernelCase) -> KernelCase:
    """A short request with the same settings and features. A kernel that raises for it lacks one of those."""
    batch = case.batch
    extend = min(2, max((request.extend_len for request in batch.requests), default=1))
    request = RequestCase(2, extend, parents=(-1,) * extend if has_trees(batch) else None)
    padding = [RequestCase(0, 0, padding=True)] * any(each.padding for each in batch.requests)
    batch = replace(batch, requests=(request, *padding), trailing_padding=min(1, batch.trailing_padding), seed=0)
    return replace(case, batch=batch, probes=("values",))
