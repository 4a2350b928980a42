"""The cases that a campaign gives a state kernel."""

from dataclasses import replace
from functools import cached_property
from random import Random

import torch

from kvcanary import validation
from kvcanary.kernel_kinds import STATE

from ..._forward.batch_case import BatchCase
from ..._forward.batch_fields import RequestCase
from ..._fuzz.suite import Suite, WorkerConfig
from ..batch_space import BATCH_FEATURES, BatchSpace
from ..batches import PADDING_ROW, BatchLimits, has_queries
from ..space import Setting, stride_axis, type_axis
from ..strides import Stride
from ..suites import kernel_suite
from ..support import TypePair
from .case import StateKernelCase
from .probes import StateProbes

_TYPES = (TypePair("float16"), TypePair("bfloat16"), TypePair("bfloat16", "float32"), TypePair("float32"))
_STRIDES: tuple[tuple[Stride, ...], ...] = (
    ("padded",),
    ("transposed",),
    ("fused",),
    ("sliced table",),
    ("padded", "transposed", "fused", "sliced table"),
)
# Scans work in chunks of 64 tokens or so, and a bug may need two whole ones.
_EXTEND_ON_A_CPU = 130


def _shortened(request: RequestCase, random: Random) -> RequestCase:
    prefix = min(request.prefix_len, random.choice([0, random.randint(1, 3), request.prefix_len]))
    return RequestCase(
        prefix, min(request.extend_len, random.randint(1, 5)) if random.randrange(4) == 0 else request.extend_len
    )


class StateSpace(BatchSpace):
    KIND, PROBES = STATE, StateProbes
    FEATURES = BATCH_FEATURES
    QUICK_PROBES = ("neighbours", "slots", "chunks")

    @cached_property
    def limits(self) -> BatchLimits:
        """A prefix only gives a request a state, so a long one would add nothing."""
        limits = self.support.long
        extend = limits.extend if self.on_a_gpu else min(limits.extend, _EXTEND_ON_A_CPU)
        long_rows = limits.long_rows if self.on_a_gpu else self.support.short.long_rows
        return replace(limits, extend=extend, total=min(limits.total, extend + 2), long_rows=long_rows)

    def with_work(self, variant: StateKernelCase, random: Random) -> StateKernelCase:
        """Many sequences begin in the batch, or are shorter than a filter. Padding rows often have a token each."""
        case = super().with_work(variant, random)
        requests = [_shortened(each, random) if has_queries(each) else each for each in case.batch.requests]
        if self.limits.padding and len(requests) < self.limits.rows and random.randrange(3) == 0:
            place = next((index for index, each in enumerate(requests) if each == PADDING_ROW), len(requests))
            requests.insert(random.randint(0, place), RequestCase(0, 1, padding=True))
        return replace(case, batch=replace(case.batch, requests=tuple(requests)))

    def blank_case(self) -> StateKernelCase:
        return StateKernelCase(BatchCase(()), (1, 1), probes=self.probes)

    def make_axes(self) -> dict[str, list[Setting]]:
        if self.support.shapes is None:
            raise validation.error("a state kernel must give its sizes, with @supports(shapes=[(width, *state_shape)])")
        return {
            "strides": stride_axis(_STRIDES, self.support.strides),
            "dtypes": type_axis(self.support.dtypes or _TYPES, "state_dtype"),
            "shapes": [Setting(f"the shape {shape}", {"shape": shape}) for shape in self.support.shapes],
        }


def suite(config: WorkerConfig, device: torch.device) -> Suite:
    return kernel_suite(StateSpace, config, device)
