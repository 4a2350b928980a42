"""The cases that a campaign gives a kernel that stores K and V."""

import torch

from kvcanary.kernel_kinds import KV_WRITE

from ..._forward.batch_case import BatchCase
from ..._fuzz.suite import Suite, WorkerConfig
from ..batch_space import BATCH_FEATURES, BatchSpace
from ..cache_axes import cache_type_axis, head_size_in_words, page_axis, stored_shapes
from ..case import KernelCase
from ..space import Setting, stride_axis
from ..strides import CACHE_STRIDES, Stride
from ..suites import kernel_suite
from .probes import WriteProbes

# The last is a row of over 2,048 elements, which takes most kernels several tiles.
_SHAPES = ((2, 64), (1, 128), (2, 80), (3, 96), (5, 120), (9, 256))
_STRIDES: tuple[tuple[Stride, ...], ...] = (
    ("fused",),
    ("fused v",),
    ("fused heads",),
    *CACHE_STRIDES,
    ("interleaved", "fused", "sliced table"),
)


class WriteSpace(BatchSpace):
    KIND, PROBES = KV_WRITE, WriteProbes
    FEATURES = (*BATCH_FEATURES, "fp8 cache")
    QUICK_PROBES = ("values",)

    def blank_case(self) -> KernelCase:
        return KernelCase(BatchCase((), convention="vllm"), probes=self.probes)

    def make_axes(self) -> dict[str, list[Setting]]:
        shapes = stored_shapes(self.support.shapes or _SHAPES)
        return {
            "strides": stride_axis(_STRIDES, self.support.strides),
            "dtypes": cache_type_axis(self.kernel, self.support),
            "shapes": [Setting(f"{each['kv_heads']} heads of {head_size_in_words(each)}", each) for each in shapes],
            "page_sizes": page_axis(self.support),
        }

    def features_of(self, case: KernelCase) -> list[str]:
        fp8 = ["fp8 cache"] if case.cache_type.itemsize == 1 else []
        return [*super().features_of(case), *fp8]


def suite(config: WorkerConfig, device: torch.device) -> Suite:
    return kernel_suite(WriteSpace, config, device)
