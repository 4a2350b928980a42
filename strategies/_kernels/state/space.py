"""The cases that a campaign gives a state kernel."""

from dataclasses import replace
from functools import cached_property

import torch

from kvcanary import validation
from kvcanary.kernel_kinds import STATE

from ..._forward.batch_case import BatchCase
from ..._fuzz.suite import Suite, WorkerConfig
from ..batch_space import BATCH_FEATURES, BatchSpace
from ..batches import BatchLimits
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


class StateSpace(BatchSpace):
    KIND, PROBES = STATE, StateProbes
    FEATURES = BATCH_FEATURES
    QUICK_PROBES = ("neighbours", "slots", "chunks")

    @cached_property
    def limits(self) -> BatchLimits:
        """Many requests are short, so that many have no prefix, or fewer tokens than a convolution's filter."""
        limits = self.support.long
        extend = limits.extend if self.on_a_gpu else min(limits.extend, _EXTEND_ON_A_CPU)
        long_rows = limits.long_rows if self.on_a_gpu else self.support.short.long_rows
        return replace(limits, extend=extend, total=min(limits.total, extend + 2), long_rows=long_rows)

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
