"""Layers whose pages are opaque: a token's bytes may lie anywhere in its page.

Such a page is cut into one share for each of its slots, with no regard to which token the bytes belong to. A slot's
fingerprint covers its share along with its rows, so audits and sweeps check a page without knowing that it is opaque.

Writing one token may change every share of its page. So the canary keeps each share's part of the fingerprint, and
whenever a slot is written, `Backend.retake_shares` swaps the old part for a new one throughout that page. The rows'
part is left alone, and goes on being checked.
"""

from dataclasses import dataclass

import torch

from .kv_view import KVView
from .records import FORMAT_VERSION, VERSION_SHIFT

# The format of a saved record whose fingerprint includes its share. It holds only if the page moves whole.
WITH_SHARE_VERSION = 2
_VERSION_CHANGE = (FORMAT_VERSION ^ WITH_SHARE_VERSION) << VERSION_SHIFT


@dataclass(frozen=True, eq=False, repr=False)
class ShareView(KVView):
    """A `[pages, ...]` tensor, in which a slot's row is its share of the page."""

    token_dim: int = 1
    slots_per_page: int = 1

    def _with_slots(self, tensor: torch.Tensor) -> torch.Tensor:
        # The longest stretch of memory that has no gap is what gets cut, so that shares are read in wide loads.
        dims = sorted(zip(tensor.stride()[1:], tensor.shape[1:], strict=True))
        stretch = 1
        outer_strides: list[int] = []
        outer_sizes: list[int] = []
        for stride, size in dims:
            if stride == stretch:
                stretch *= size
            elif size != 1:
                outer_strides.insert(0, stride)
                outer_sizes.insert(0, size)
        # If it does not divide evenly, the shares overlap, so that the last still ends where the stretch does.
        step = stretch // self.slots_per_page
        length = stretch - step * (self.slots_per_page - 1)
        shape = (len(tensor), self.slots_per_page, *outer_sizes, length)
        return tensor.as_strided(shape, (tensor.stride(0), step, *outer_strides, 1))

    def _dim(self, name: str, dim: int) -> int:
        return dim


@dataclass(frozen=True, eq=False)
class OpaquePages:
    page_size: int
    first_view: int  # the views of the shares follow those of the rows, which so keep their keys
    sums: torch.Tensor  # [slots] int64: the part of each slot's fingerprint that its share gave

    def for_saving(self, slots: torch.Tensor, saved: torch.Tensor, page_size: int) -> torch.Tensor:
        """Change the records of `slots`, which were named in pages of `page_size`, to what holds wherever they go."""
        _, _, fingerprint, writer = saved.unbind(1)
        has_none = fingerprint == 0
        if page_size % self.page_size == 0:
            writer ^= torch.where(has_none, 0, _VERSION_CHANGE)
        else:  # a token that moves alone does not take its share along
            fingerprint -= self._sums_of(slots).masked_fill(has_none, 0)
        return saved

    def for_restoring(self, slots: torch.Tensor, saved: torch.Tensor, page_size: int) -> torch.Tensor:
        """The reverse, once the shares of `slots` have been retaken. A share that did not travel is taken on trust."""
        _, _, fingerprint, writer = saved.unbind(1)
        with_share = (writer >> VERSION_SHIFT) & 7 == WITH_SHARE_VERSION
        writer ^= torch.where(with_share, _VERSION_CHANGE, 0)
        fingerprint += self._sums_of(slots).masked_fill(with_share | (fingerprint == 0), 0)
        if page_size % self.page_size:  # the share cannot be told from the rows, so a fresh fingerprint is taken
            fingerprint.masked_fill_(with_share, 0)
        return saved

    def _sums_of(self, slots: torch.Tensor) -> torch.Tensor:
        """A slot outside the pool gets any value, since its record is neither saved nor restored."""
        return self.sums[slots.clamp(0, len(self.sums) - 1)]
