"""The memory behind a kernel's arguments, with all that lies between and around them."""

from collections.abc import Collection, Sequence

import numpy as np
import torch

from .far import far_cache, pages_to_skip
from .strides import GAP, PageLayout, Stride, cache_layouts, share_memory

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A prime, so that no two pages of a cache begin at the same place in the noise.
_NOISE_PERIOD = 65521


def bits(values: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which compare exactly, and which torch can index even where it cannot index fp8."""
    return values.view(_INTEGERS[values.itemsize])


def on_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Without waiting for the GPU, which other workers may hold. CUDA has its own copy when this returns."""
    return torch.from_numpy(np.ascontiguousarray(values)).to(device, non_blocking=True)


def noise(palette: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """Random picks from `palette`, to fill a `PagedMemory` with."""
    return bits(palette)[torch.from_numpy(rng.integers(0, len(palette), _NOISE_PERIOD))].view(palette.dtype)


class PagedMemory:
    """The memory of one cache, or of two that share pages. A store just outside the cache lands in a margin.

    Args:
        filler: Every element is first taken from it, in turn. It also gives the type.
        skipped: For a far cache, how many pages come before these.
        side: Two far caches that are used at once differ in this.
    """

    def __init__(
        self,
        page_stride: int,
        pages: int,
        filler: torch.Tensor,
        device: torch.device,
        skipped: int = 0,
        side: int = 0,
    ) -> None:
        self.dtype, self.pages = filler.dtype, pages
        self.margin = 16 if page_stride % 16 else 2  # in pages. So many keep the cache aligned
        count = (pages + 2 * self.margin) * page_stride
        filled = bits(filler).to(device, non_blocking=True).repeat(-(-count // len(filler)))[:count]
        self.rows = filled.view(-1, page_stride)  # the bits of each page, with both margins
        self._reachable = self.rows[self.margin : -self.margin]
        self.first_page = skipped  # the number by which the kernel knows the first of `pages`
        if skipped:
            whole = far_cache(self.rows, skipped - self.margin, side)
            self.rows, self._reachable = whole[skipped - self.margin :], whole[: -self.margin]

    def cache(self, layout: PageLayout) -> torch.Tensor:
        """What the kernel is given."""
        return _laid_out(self._reachable, layout).view(self.dtype)

    def contents(self, layout: PageLayout, rows: torch.Tensor | None = None) -> torch.Tensor:
        """The bits of the pages, in this memory or in a copy of its `rows`."""
        return _laid_out((self.rows if rows is None else rows)[self.margin : -self.margin], layout)

    def describe_gap(self, row: int) -> str:
        """In words, a place in one of `rows` that is no element of the cache."""
        page = row - self.margin
        if 0 <= page < self.pages:
            return f"in a gap of page {self.first_page + page}"
        return "before the first page" if page < 0 else "past the last page"


def _laid_out(rows: torch.Tensor, layout: PageLayout) -> torch.Tensor:
    shape, strides = (len(rows), *layout.shape), (layout.page_stride, *layout.strides)
    return rows.as_strided(shape, strides, rows.storage_offset() + layout.offset)


def first_difference(found: torch.Tensor, wanted: torch.Tensor) -> list[int] | None:
    if torch.equal(found, wanted):
        return None
    position = (found != wanted).flatten().byte().argmax()
    return [int(index) for index in np.unravel_index(int(position), found.shape)]


def skipped_for(layouts: Sequence[PageLayout], far: bool) -> int:
    return pages_to_skip(min(layout.page_stride for layout in layouts)) if far else 0


class CachePair:
    """A K cache and a V cache. Each list has K's and then V's; the two memories may be one."""

    def __init__(
        self,
        page: tuple[int, int, int],
        value_dim: int,
        strides: Collection[Stride],
        pages: int,
        filler: torch.Tensor,
        device: torch.device,
        far: bool,
    ) -> None:
        self.layouts = keys, values = cache_layouts(page, value_dim, strides)
        skipped = skipped_for(self.layouts, far)
        first = PagedMemory(keys.page_stride, pages, filler, device, skipped)
        if share_memory(strides):
            self.memories = [first, first]
        else:
            self.memories = [first, PagedMemory(values.page_stride, pages, filler, device, skipped, side=1)]
        self.first_page = first.first_page

    def caches(self) -> list[torch.Tensor]:
        return [memory.cache(layout) for memory, layout in zip(self.memories, self.layouts, strict=True)]


class ReadOnlyArguments:
    """Makes the arguments of one launch that the kernel may only read, and sees whether it kept to that."""

    def __init__(self, strides: Collection[Stride] = ()) -> None:
        self._strides = strides
        self._watched: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    def watch(self, name: str, memory: torch.Tensor) -> None:
        self._watched[name] = (bits(memory), bits(memory).clone())

    def plain(self, name: str, values: torch.Tensor) -> torch.Tensor:
        self.watch(name, own := values.clone(memory_format=torch.contiguous_format))
        return own

    def _slice(self, name: str, values: torch.Tensor, before: int, after: int, filler: float) -> torch.Tensor:
        """`values`, as a slice of the last dimension of a wider tensor."""
        self.watch(name, wide := torch.nn.functional.pad(values, (before, after), value=filler))
        return wide[..., before : before + values.shape[-1]]

    def tokens(self, name: str, values: torch.Tensor, filler: float) -> torch.Tensor:
        """A row for each token. With fused strides, `filler` stands for the rest of the projection's output."""
        if "fused heads" in self._strides and values.ndim == 3:
            return self._slice(name, values, GAP, GAP, filler)
        if "fused" in self._strides or ("fused v" in self._strides and name == "v"):
            return self._slice(name, values.flatten(1), GAP, 2 * GAP, filler).unflatten(1, values.shape[1:])
        return self.plain(name, values)

    def table(self, name: str, values: torch.Tensor, filler: int) -> torch.Tensor:
        """A table, or a list, which when sliced is a table's first column."""
        if "sliced table" not in self._strides:
            return self.plain(name, values)
        if values.ndim == 1:
            return self._slice(name, values[:, None], 0, 2, filler)[:, 0]
        return self._slice(name, values, 0, GAP, filler)

    def changed(self) -> str | None:
        """The name of one that has changed. A GPU is waited for only once."""
        if not any(memory.is_cuda for memory, _ in self._watched.values()):
            return next((name for name, pair in self._watched.items() if not torch.equal(*pair)), None)
        flags = torch.stack([(memory != before).any() for memory, before in self._watched.values()]).tolist()
        return next((name for name, flag in zip(self._watched, flags, strict=True) if flag), None)
