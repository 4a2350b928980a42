"""The ways in which engines lay a kernel's arguments out in memory."""

import math
from collections.abc import Collection
from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import Field

from kvcanary import validation

Stride = Literal[
    "interleaved",  # a page of K, then that page of V
    "packed",  # one head's K, then its V
    "hnd",  # within a page, heads come before tokens
    "padded",  # there is a gap after each page, or each state
    "unequal",  # the second cache has another order and another gap than the first
    "transposed",  # a state's last two dimensions are swapped
    "fused",  # the tokens' rows are slices of wider ones
    "fused v",  # only V's rows are
    "fused heads",  # each head is a slice of a wider one
    "sliced table",  # a table, or a list of pages or states, is a slice of a wider table
]
STRIDES: tuple[Stride, ...] = get_args(Stride)
Strides = Annotated[tuple[Stride, ...], Field(max_length=len(STRIDES))]

# What a campaign tries on a cache: each alone, and then those that engines have together.
CACHE_STRIDES: tuple[tuple[Stride, ...], ...] = (
    ("interleaved",),
    ("hnd",),
    ("padded",),
    ("packed",),
    ("unequal",),
    ("packed", "hnd"),
    ("interleaved", "hnd", "padded"),
)

# In elements. It keeps 16-byte alignment, and is a multiple of no usual head size.
GAP = 48


def check_strides(strides: Collection[Stride]) -> None:
    for rivals in (("interleaved", "packed", "unequal"), ("fused", "fused v", "fused heads")):
        if len(set(rivals).intersection(strides)) > 1:
            raise validation.error(f"strides may hold only one of {', '.join(map(repr, rivals))}")


class PageLayout(NamedTuple):
    """Where a cache's elements lie. All is counted in elements."""

    shape: tuple[int, ...]  # of one page
    strides: tuple[int, ...]  # within a page
    page_stride: int
    offset: int = 0


def _dense_strides(shape: tuple[int, ...], swapped: int | None = None) -> tuple[int, ...]:
    """Those of a contiguous tensor, or of one whose dimension `swapped` has changed places with the next."""
    order = list(range(len(shape)))
    if swapped is not None:
        order[swapped], order[swapped + 1] = order[swapped + 1], order[swapped]
    return tuple(math.prod(shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape)))


def share_memory(strides: Collection[Stride]) -> bool:
    return "interleaved" in strides or "packed" in strides


def cache_layouts(page: tuple[int, int, int], value_dim: int, strides: Collection[Stride]) -> list[PageLayout]:
    """Those of K, whose pages have the shape `page`, and of V."""
    page_size, heads, key_dim = page
    value_page = (page_size, heads, value_dim)
    order, other_order = (0, None) if "hnd" in strides else (None, 0)
    gap = GAP if "padded" in strides else 0
    key_size, value_size = math.prod(page), math.prod(value_page)
    both = key_size + value_size + gap
    if "packed" in strides:
        inner = _dense_strides((page_size, heads, key_dim + value_dim), order)
        return [PageLayout(page, inner, both), PageLayout(value_page, inner, both, key_dim)]
    key_strides, value_strides = _dense_strides(page, order), _dense_strides(value_page, order)
    if "interleaved" in strides:
        return [PageLayout(page, key_strides, both), PageLayout(value_page, value_strides, both, key_size)]
    keys = PageLayout(page, key_strides, key_size + gap)
    if "unequal" in strides:
        return [keys, PageLayout(value_page, _dense_strides(value_page, other_order), value_size + gap + GAP)]
    return [keys, PageLayout(value_page, value_strides, value_size + gap)]


def state_layout(shape: tuple[int, ...], strides: Collection[Stride]) -> PageLayout:
    """Each slot is a page."""
    swapped = len(shape) - 2 if "transposed" in strides and len(shape) > 1 else None
    return PageLayout(shape, _dense_strides(shape, swapped), math.prod(shape) + (GAP if "padded" in strides else 0))
