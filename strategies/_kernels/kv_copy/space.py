"""The cases that a campaign gives a kernel that copies pages."""

import math
from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import get_args

import torch

from kvcanary.kernel_kinds import KV_COPY

from ..._fuzz.suite import Suite, WorkerConfig
from ..cache_axes import stored_shapes
from ..space import KernelSpace, Setting, smaller_numbers, stride_axis
from ..strides import CACHE_STRIDES
from ..suites import kernel_suite
from ..support import TypePair
from .case import CopyCase, PageOrder
from .probes import CopyProbes

_TYPES = (TypePair("float16"), TypePair("float8_e4m3fn"), TypePair("bfloat16"), TypePair("float32"))
# In fp8, a head of 132 is no whole number of 8-byte words.
_SHAPES = ((2, 64), (1, 132), (3, 80), (8, 128))
# Just past a block of pairs, or the most that one launch takes. The last is past CUDA's bound on a grid's height.
_LARGE_COUNTS = (17, 33, 65, 129, 257, 513, 1025, 2049, 4097, 65537)
_MANY = 1024
_ELEMENTS_ON_A_CPU, _ELEMENTS_ON_A_GPU = 1 << 20, 1 << 24
_PLANNED_ELEMENTS = 1 << 26


class CopySpace(KernelSpace):
    KIND, PROBES = KV_COPY, CopyProbes
    FEATURES = ("one page", f"over {_MANY:,} pages")

    def blank_case(self) -> CopyCase:
        return CopyCase(probes=self.probes)

    def make_axes(self) -> dict[str, list[Setting]]:
        shapes = [(each["kv_heads"], each["head_dim"]) for each in stored_shapes(self.support.shapes or _SHAPES)]
        types = dict.fromkeys(pair.cache or pair.tokens for pair in self.support.dtypes or _TYPES)
        return {
            "order": [Setting(f"pages in the order {order!r}", {"order": order}) for order in get_args(PageOrder)],
            "strides": stride_axis([("sliced table",), *CACHE_STRIDES], self.support.strides),
            "dtypes": [Setting(name, {"dtype": name}) for name in types],
            "shapes": [
                Setting(f"{heads} heads of {dim}", {"kv_heads": heads, "head_dim": dim}) for heads, dim in shapes
            ],
            "page_sizes": [Setting(f"pages of {size}", {"page_size": size}) for size in self.support.long.page_sizes],
        }

    def planned(self, random: Random) -> Iterator[CopyCase]:
        for variant in [self.plainest, *self.covering, *self.singles]:
            yield replace(variant, count=random.randint(5, 19), seed=random.getrandbits(32))
        yield self.plainest
        smallest = min(self.singles, key=lambda variant: math.prod(variant.page_shape))
        for count in _LARGE_COUNTS:
            if count * math.prod(smallest.page_shape) <= _PLANNED_ELEMENTS and (self.on_a_gpu or count < 1 << 16):
                order = random.choice(get_args(PageOrder))
                yield replace(smallest, count=count, order=order, seed=random.getrandbits(32))

    def with_work(self, variant: CopyCase, random: Random) -> CopyCase:
        most = max(2, (_ELEMENTS_ON_A_GPU if self.on_a_gpu else _ELEMENTS_ON_A_CPU) // math.prod(variant.page_shape))
        counts = [random.randint(1, 4), random.randint(1, 40), random.choice(_LARGE_COUNTS) - random.randint(0, 2)]
        count = random.choice(counts)
        return replace(variant, count=count if count <= most else random.randint(1, most), seed=random.getrandbits(32))

    def with_less_work(self, case: CopyCase) -> Iterator[CopyCase]:
        return (replace(case, count=count) for count in smaller_numbers(case.count, 1))

    def features_of(self, case: CopyCase) -> list[str]:
        return [name for name, hit in zip(self.FEATURES, (case.count == 1, case.count > _MANY), strict=True) if hit]


def suite(config: WorkerConfig, device: torch.device) -> Suite:
    return kernel_suite(CopySpace, config, device)
