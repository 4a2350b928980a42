"""The cases that a campaign gives an attention kernel."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random

import torch

from kvcanary.kernel_kinds import ATTENTION

from ..._forward.batch_case import BatchCase
from ..._forward.batch_fields import RequestCase
from ..._fuzz.suite import Suite, WorkerConfig
from ..batch_space import BATCH_FEATURES, BatchSpace
from ..batches import MAX_DRAFT, has_trees
from ..cache_axes import cache_type_axis, head_size_in_words, page_axis, shape_fields
from ..calling import requires, takes
from ..case import EXTRAS, KernelCase
from ..space import Setting, stride_axis
from ..strides import CACHE_STRIDES, Stride
from ..suites import kernel_suite
from .probes import AttentionProbes

# Groups of 1, 2, 3, 5, 7 and 8, and one that is over 16 and no multiple of it.
_SHAPES = (
    (4, 2, 64),
    (2, 2, 128),
    (6, 2, 80),
    (8, 1, 128),
    (15, 3, 96),
    (14, 2, 64),
    (40, 2, 32),
    (2, 1, 256),
    (4, 4, 120),
)
_STRIDES: tuple[tuple[Stride, ...], ...] = (
    ("fused",),
    ("sliced table",),
    ("fused heads",),
    *CACHE_STRIDES,
    ("interleaved", "fused", "sliced table"),
)
_CHUNK_SIZES = (24, 128)
_MAX_LONGEST_CACHE = 1 << 26  # in elements


class AttentionSpace(BatchSpace):
    KIND, PROBES = ATTENTION, AttentionProbes
    FEATURES = (*BATCH_FEATURES, "sliding window", "draft tree", "fp8 cache", "MLA")
    QUICK_PROBES = ("values", "reference")

    def blank_case(self) -> KernelCase:
        return KernelCase(BatchCase((), convention="vllm"), probes=self.probes)

    def make_axes(self) -> dict[str, list[Setting]]:
        shapes = map(shape_fields, self.support.shapes or _SHAPES)
        axes = {
            "mask": self._masks(),
            "extras": self._extras(),
            "strides": stride_axis(_STRIDES, self.support.strides),
            "dtypes": cache_type_axis(self.kernel, self.support),
            "shapes": [
                Setting(f"heads {each['heads']}/{each['kv_heads']} of {head_size_in_words(each)}", each)
                for each in shapes
            ],
            "page_sizes": page_axis(self.support),
        }
        if takes(self.kernel, "top_k_slots"):
            dense = [] if requires(self.kernel, "top_k_slots") else [Setting("", {"top_k": None})]
            axes["top_k"] = dense + [Setting(f"top-{width} lists", {"top_k": width}) for width in self.support.top_k]
        return axes

    def _masks(self) -> list[Setting]:
        def mask(words: str, window: int | None = None, causal: bool = True, chunk_size: int | None = None) -> Setting:
            return Setting(words, {"causal": causal, "chunk_size": chunk_size}, {"sliding_window": window})

        masks = [mask(""), *(mask(f"a window of {window}", window) for window in self.limits.windows)]
        if takes(self.kernel, "causal"):
            masks.append(mask("causal=False", causal=False))
        if takes(self.kernel, "chunk_size"):
            masks += [mask(f"chunks of {size}", chunk_size=size) for size in _CHUNK_SIZES]
        return masks

    def _extras(self) -> list[Setting]:
        """Kernels differ on how ALiBi combines with the others, so it comes alone."""
        choices = [(), *((name,) for name in EXTRAS), ("sinks", "soft_cap")]
        return [
            Setting(" and ".join(names), {"extras": names}, names=names)
            for names in choices
            if takes(self.kernel, *names) or not names
        ]

    def planned(self, random: Random) -> Iterator[KernelCase]:
        yield from super().planned(random)
        long_decode = self.support.long.request(self.support.long.total, 1)
        for shape in self.axes["shapes"][1:]:  # how a kernel splits a long decode depends on its heads
            yield self._quick(self._case(shape.applied_to(self.plainest), [long_decode], random))
        long_prefill = self.support.long.request(self.support.long.total, MAX_DRAFT + 1)
        for pages in self.axes["page_sizes"]:  # and which path a prefill takes, on its pages
            yield self._quick(self._case(pages.applied_to(self.plainest), [long_prefill], random))
        case, length = self.plainest, self.support.longest_prefix
        if length > self.support.long.prefix and length * case.kv_heads * case.head_dim <= _MAX_LONGEST_CACHE:
            batch = replace(case.batch, requests=(RequestCase(length),))
            yield replace(case, batch=batch, probes=case.probes[:1])

    def takes_trees(self, variant: KernelCase) -> bool:
        return variant.allows_trees and takes(self.kernel, "parents")

    def obstacle(self, case: KernelCase) -> str | None:
        if has_trees(case.batch) and not takes(self.kernel, "parents"):
            return "a draft tree, for a kernel that has no parameter `parents`"
        return None

    def reached_by(self, case: KernelCase) -> list[str]:
        """A window counts only if some request is longer."""
        batch = case.batch
        longest = max((each.prefix_len + each.extend_len for each in batch.requests if not each.padding), default=0)
        slides = batch.sliding_window is not None and longest > batch.sliding_window
        if not slides:
            case = replace(case, batch=replace(batch, sliding_window=None, ring=False))
        hits = {"sliding window": slides, "fp8 cache": case.cache_type.itemsize == 1, "MLA": case.latent_dim}
        return [*super().reached_by(case), *(name for name, hit in hits.items() if hit)]


def suite(config: WorkerConfig, device: torch.device) -> Suite:
    return kernel_suite(AttentionSpace, config, device)
