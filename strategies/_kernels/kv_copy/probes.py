"""Runs a kernel that copies pages, and compares every byte that it could reach."""

from collections.abc import Collection, Mapping
from typing import ClassVar

import numpy as np
import torch

from ..calling import WrongResult
from ..far import FAR_ADVICE
from ..memory import PagedMemory, ReadOnlyArguments, first_difference, noise, on_device, skipped_for
from ..paging import in_runs
from ..probing import Probes
from ..strides import cache_layouts
from .case import CopyCase

_SPARE_PAGES = 3


def page_list(case: CopyCase, pages: int, rng: np.random.Generator) -> np.ndarray:
    """Distinct pages of a cache that has so many. Its first and last pages are often among them."""
    chosen = np.delete(np.arange(pages), rng.choice(pages, pages - case.count, replace=False))
    return in_runs(chosen, rng) if case.order == "runs" else rng.permutation(chosen)


class CopyProbes(Probes):
    FOLLOWS: ClassVar[Mapping[str, tuple[str, ...]]] = {"values": (), "far": ("values",)}
    case: CopyCase

    def chosen(self) -> Collection[str]:
        return ("values", *self.case.probes)

    def values(self) -> None:
        self._copy("values", self.rng(0))

    def far(self) -> None:
        self._copy("far", self.rng(0))

    def _random_bits(self, rng: np.random.Generator) -> torch.Tensor:
        """Any bits at all, since a copy must keep even those of a NaN."""
        return noise(torch.from_numpy(rng.integers(0, 256, 1 << 14, dtype=np.uint8)).view(self.case.cache_type), rng)

    def _copy(self, probe: str, rng: np.random.Generator) -> None:
        case, far = self.case, probe == "far"
        layouts = from_layout, to_layout = cache_layouts(case.page_shape, case.head_dim, case.strides)
        sizes, skipped = case.count + 1 + rng.permutation(_SPARE_PAGES), skipped_for(layouts, far)
        source, destination = (
            PagedMemory(layout.page_stride, int(sizes[side]), self._random_bits(rng), self.device, skipped, side)
            for side, layout in enumerate(layouts)
        )
        from_pages, to_pages = page_list(case, source.pages, rng), page_list(case, destination.pages, rng)
        if case.order == "repeats":  # as when several requests fork from one
            from_pages = rng.choice(from_pages[: -(-case.count // 2)], case.count)
        before, wanted = destination.rows.clone(), destination.rows.clone()
        originals = source.contents(from_layout, source.rows.clone())
        copies = originals[on_device(from_pages, self.device)]
        destination.contents(to_layout, wanted)[on_device(to_pages, self.device)] = copies

        read_only = ReadOnlyArguments(case.strides)
        read_only.watch("source", source.rows)
        lists = [
            read_only.table(name, on_device(pages + skipped, self.device), 0)
            for name, pages in (("source_pages", from_pages), ("destination_pages", to_pages))
        ]
        self.launcher.launch(read_only, (source.cache(from_layout), destination.cache(to_layout), *lists), {}, far=far)

        found, due, was = (destination.contents(to_layout, rows) for rows in (destination.rows, wanted, before))
        if place := first_difference(found, due):
            page, token, head, element = place
            pairs = np.flatnonzero(to_pages == page).tolist()
            whose = f"pair {pairs[0]}, from page {from_pages[pairs[0]] + skipped}" if pairs else "in no pair"
            what = "holds a wrong value" if pairs else "was overwritten"
            if torch.equal(found[page, token, head, element:], was[page, token, head, element:]):
                what = "was not written"
            elif len(matches := (originals == found[page]).flatten(1).all(1).nonzero()):
                what = f"holds the source's page {int(matches[0]) + skipped}"
            text = f"page {page + skipped} of the destination ({whose}), token {token}, head {head}, element {element}"
            count = int((found != due).flatten(1).any(1).sum())
            text += f" {what}; {count:,} pages differ" if count > 1 else f" {what}"
            raise WrongResult(probe, f"{text}; {FAR_ADVICE}" if far else text)
        if place := first_difference(destination.rows, wanted):
            raise WrongResult(probe, f"the kernel wrote {destination.describe_gap(place[0])} of the destination")
