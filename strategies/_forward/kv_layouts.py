"""KV pools in any layout and dtype, filled with random finite values."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Annotated

import torch
from hypothesis import strategies as st
from pydantic import Field

from kvcanary import KVView, validation
from kvcanary.backend import FINITE_DTYPES

from .. import _journal
from .._bounds import SEEDS, as_invalid_argument, check_bound, check_bounds, check_flags, check_subset, sizes
from .._fields import Checked
from .._saved.registry import saved_as
from .batch_fields import MAX_PAGE_SIZE, PageSize, Seed
from .memory import placed, vast

DTYPES = {str(each).removeprefix("torch."): each for each in (*FINITE_DTYPES, torch.uint8, torch.int64, torch.float64)}
# No engine keeps KV in float64, so it is drawn only when it is asked for.
_USUAL_DTYPES = tuple(name for name in DTYPES if name != "float64")
_MAX_LAYERS = _MAX_HEADS = 1024
_MAX_DIM = _MAX_ROW = 1 << 16
_MAX_BYTES = 1 << 31
_LEAST_SLOTS = 16  # a layout must fit in _MAX_BYTES with this many
_MAX_SLACK = 4
_Unused = Annotated[int, Field(ge=0, le=64)]
_SLACK = st.sampled_from([0] * 16 + list(range(1, _MAX_SLACK + 1)))
# AITER's V, scales that are tiled by tokens, SGLang's MXFP8 scales, and then any.
_SPLIT_ORDERS = st.sampled_from(["phtdx", "pthdx", "phxtd"] * 40 + list(map("".join, permutations("pthdx"))))


@dataclass(frozen=True)
class LayerCase(Checked):
    """One layer's K or V: a tensor of pages, tokens, heads and each head's dimension.

    Args:
        dtype: The name of a torch dtype.
        heads, head_dim: The shape of a slot's row.
        order: Pages, tokens, heads and dimension in memory, outermost first. NHD is "pthd" and HND is "phtd".
            An "x" splits the tokens in two: the offset in a page is `t * inner + x`, as in "phtdx".
        gap: Unused elements after each innermost run.
        offset: Unused elements before the first, which can misalign it.
        inner: The size of "x", if `order` has one. It must divide the layout's page size.
    """

    dtype: str = "float32"
    heads: Annotated[int, Field(ge=1, le=_MAX_HEADS)] = 1
    head_dim: Annotated[int, Field(ge=1, le=_MAX_DIM)] = 4
    order: str = "pthd"
    gap: _Unused = 0
    offset: _Unused = 0
    inner: PageSize = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.choice("dtype", self.dtype, DTYPES)
        if sorted(self.order) not in (sorted("pthd"), sorted("pthdx")):
            raise validation.error(f"order must be the letters of 'pthd' or 'pthdx' in any order, got {self.order!r}")
        validation.bounded("heads times head_dim", self.heads * self.head_dim, 1, _MAX_ROW)

    @property
    def _is_split(self) -> bool:
        return "x" in self.order

    @property
    def _row_bytes(self) -> int:
        return self.heads * self.head_dim * DTYPES[self.dtype].itemsize


def random_values(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Any finite values: the largest ones, next to infinity, come up too."""
    raw = torch.randint(0, 256, (*shape, dtype.itemsize), dtype=torch.uint8, generator=generator)
    if dtype.is_floating_point:
        raw[~raw.view(dtype)[..., 0].float().isfinite()] = 1
    return raw.view(dtype)[..., 0]


@saved_as("kv layouts")
@dataclass(frozen=True)
class KVLayout(Checked):
    """A KV pool of any size, filled with random finite values.

    Args:
        layers: A `LayerCase` for each tensor.
        page_size: Slots in a page.
        seed: Of the values, which do not depend on the order, gaps, offsets or page size.
    """

    layers: Annotated[tuple[LayerCase, ...], Field(max_length=_MAX_LAYERS)]
    page_size: PageSize = 1
    seed: Seed = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for layer in self.layers:
            if layer._is_split and self.page_size % layer.inner:
                raise validation.error(f"inner must divide page_size={self.page_size}, got {layer.inner}")
        self._check_size(_LEAST_SLOTS)

    def _shapes(self, layer: LayerCase, num_slots: int) -> tuple[dict[str, int], list[int]]:
        """The size of each axis, and the shape in memory."""
        shape = {"p": -(-num_slots // self.page_size), "t": self.page_size, "h": layer.heads, "d": layer.head_dim}
        if layer._is_split:
            shape |= {"t": self.page_size // layer.inner, "x": layer.inner}
        return shape, [*(shape[axis] for axis in layer.order[:-1]), shape[layer.order[-1]] + layer.gap]

    def _check_size(self, num_slots: int) -> None:
        """Raise ValueError if a pool of this many slots would take over 2 GiB."""
        size = sum(math.prod(self._shapes(x, num_slots)[1]) * DTYPES[x.dtype].itemsize for x in self.layers)
        validation.bounded("the KV pool's bytes", size, 0, _MAX_BYTES)

    def build(self, num_slots: int, device: torch.device | str = "cpu") -> list[KVView]:
        """A view of `num_slots` slots on `device` for each layer, shaped [pages, tokens, heads, head_dim].

        A split layer's tokens are two dimensions, the outer and then the inner.
        """
        slots = range(validation.positive("num_slots", num_slots))
        return self._fill(self._allocate(slots, torch.device(device)), torch.arange(len(slots)))

    def _allocate(self, used: range, device: torch.device) -> list[KVView]:
        """A pool that ends in the slots `used`."""
        self._check_size(len(used))
        views = []
        for layer in self.layers:
            shape, physical = self._shapes(layer, used.stop)
            dtype = DTYPES[layer.dtype]
            size = ((layer.offset + math.prod(physical)) * dtype.itemsize,)
            if used.start:
                memory = vast(size, torch.uint8, device)
            else:
                memory = placed(torch.full(size, 3, dtype=torch.uint8), device)
            tensor = memory.view(dtype)[layer.offset :].view(physical)[..., : shape[layer.order[-1]]]
            tensor = tensor.permute([layer.order.index(axis) for axis in "ptxhd" if axis in layer.order])
            views.append(KVView(tensor, page_dim=0, token_dim=(1, 2) if layer._is_split else 1))
        return views

    def _fill(self, views: list[KVView], slots: torch.Tensor) -> list[KVView]:
        generator = torch.Generator().manual_seed(self.seed)
        for layer, view in zip(self.layers, views, strict=True):
            values = random_values((len(slots), layer.heads, layer.head_dim), DTYPES[layer.dtype], generator)
            view.write(slots.to(view.tensor.device), values.to(view.tensor.device))
        _journal.note(self)
        return views

    def to_sglang(self, num_slots: int, device: torch.device | str = "cpu") -> list[torch.Tensor]:
        """The same values on `device`, as contiguous [num_slots, heads, head_dim] tensors."""
        return [view.read(torch.arange(num_slots, device=device)) for view in self.build(num_slots, device)]

    def to_vllm(self, num_slots: int, device: torch.device | str = "cpu") -> list[torch.Tensor]:
        """The same values of `num_slots` slots on `device`, as strided [pages, heads, tokens, head_dim] tensors."""
        return [view.tensor.flatten(1, -3).transpose(1, 2) for view in self.build(num_slots, device)]


NO_KV = KVLayout(())


def kv_layouts(
    *,
    min_layers: int = 1,
    max_layers: int = 10,
    min_heads: int = 1,
    max_heads: int = 8,
    min_head_dim: int = 1,
    max_head_dim: int = 576,
    min_page_size: int = 1,
    max_page_size: int = 16,
    dtypes: Iterable[str] = _USUAL_DTYPES,
    splits: bool = True,
) -> st.SearchStrategy[KVLayout]:
    """Pools whose layers are mostly alike, as in a model, and sometimes all different.

    Args:
        min_layers, max_layers: Bounds on the number of tensors.
        min_heads, max_heads, min_head_dim, max_head_dim: Bounds on the shape of a slot's row.
        min_page_size, max_page_size: Bounds on the slots in a page.
        dtypes: The names of the torch dtypes to draw from.
        splits: Whether to allow layers whose token dimension is split in two.
    """
    check_flags(splits=splits)
    check_bounds("layers", min_layers, max_layers, 0, _MAX_LAYERS)
    check_bounds("heads", min_heads, max_heads, 1, _MAX_HEADS)
    check_bounds("head_dim", min_head_dim, max_head_dim, 1, _MAX_DIM)
    check_bounds("page_size", min_page_size, max_page_size, 1, MAX_PAGE_SIZE)
    check_bound("max_heads times max_head_dim", max_heads * max_head_dim, 1, _MAX_ROW)
    names = check_subset("dtypes", dtypes, DTYPES)
    widest = max(names, key=lambda name: DTYPES[name].itemsize)
    with as_invalid_argument("max_layers, max_heads, max_head_dim and max_page_size allow too large a pool: "):
        # Only the innermost axis changes the size. Small pages can round the slots up past a larger page.
        for order in ("pthd", "ptdh", "phdt", "thdp", "pthdx" if splits else "pthd"):
            largest = (LayerCase(widest, max_heads, max_head_dim, order, _MAX_SLACK),) * max_layers
            for page_size in (*range(min_page_size, min(max_page_size, _LEAST_SLOTS)), max_page_size):
                KVLayout(largest, page_size)
    aligned = [dim for dim in (4, 8, 16, 64, 128, 576) if min_head_dim <= dim <= max_head_dim] or [min_head_dim]
    layer = st.builds(
        LayerCase,
        dtype=st.sampled_from(names),
        heads=st.integers(min_heads, max_heads),
        head_dim=st.integers(min_head_dim, max_head_dim)
        | sizes(min_head_dim, max_head_dim)
        | st.sampled_from(aligned)
        | st.just(aligned[-1]),
        order=st.sampled_from(["pthd", "phtd"] * 24 + list(map("".join, permutations("pthd")))),
        gap=_SLACK,
        offset=_SLACK,
    )
    alike = st.builds(lambda each, count: (each,) * count, layer, st.integers(min_layers, max_layers))
    mixed = st.lists(layer, min_size=min_layers, max_size=max(min_layers, min(3, max_layers))).map(tuple)
    layouts = st.builds(KVLayout, alike | mixed, sizes(min_page_size, max_page_size), SEEDS)
    return layouts.flatmap(_with_splits) if splits else layouts


@st.composite
def _with_splits(draw: st.DrawFn, layout: KVLayout) -> KVLayout:
    """All layers are split, or every other one, as when only V is tiled; or none is."""
    if not (period := draw(st.integers(0, 2))):
        return layout
    divisors = [size for size in range(1, layout.page_size + 1) if layout.page_size % size == 0]
    inner, order = draw(st.sampled_from(divisors + divisors[1:-1] * 3)), draw(_SPLIT_ORDERS)
    layers = list(layout.layers)
    layers[period - 1 :: period] = [replace(each, order=order, inner=inner) for each in layers[period - 1 :: period]]
    return replace(layout, layers=tuple(layers))


def layout_situations(layout: KVLayout) -> set[str]:
    edges = {"mixed layers"} if len(set(layout.layers)) > 1 else set()
    for layer in layout.layers:
        row_bytes = layer._row_bytes
        reached = {
            {"pthd": "NHD", "phtd": "HND"}.get(layer.order, "other order"): True,
            "split tokens": layer._is_split and 1 < layer.inner < layout.page_size,
            "fp8": layer.dtype.startswith("float8"),
            "padded or misaligned rows": layer.gap or layer.offset,
            "odd row size": row_bytes % 4,
            "row over 2 KiB": row_bytes > 2048,
        }
        edges |= {edge for edge, hit in reached.items() if hit}
    return edges
