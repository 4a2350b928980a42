"""Sketches of KV: a few numbers for each token and layer, between which distances are about those of the KV itself.

A sketch gives each element of a row a fixed random sign, and sums the elements into `WIDTH` buckets. That keeps a
distance to within about a fifth, in a small part of the memory. So a finished request's pages need not be held back.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ...kv_view import KVView

WIDTH = 16
# Rows are read this many elements at a time, which bounds the memory that a sketch takes on the device.
_CHUNK_ELEMENTS = 1 << 21
# In these types the bits of -0 mean NaN.
_WITHOUT_NEGATIVE_ZERO = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


class Part(NamedTuple):
    """A piece of each token's KV that is judged by itself."""

    layer: int
    dtype: torch.dtype
    is_deep: bool = False


@dataclass(frozen=True, eq=False)
class LayerGroup:
    """Layers that keep a request's KV, or its recurrent state, in the same slots.

    Attributes:
        name: The same for a served request and for its reruns.
        views: Each with the number of its layer in the whole model, from 0. A view that is not of floats is left out.
        is_state: Whether a request has one slot, which holds the state after its last token.
        is_deep: Whether even its first layer has a whole model's rounding behind it, as a drafter's may.
        first_head: For receipts, the number of this rank's first KV head in the whole model. For a state, its rank.
    """

    name: str
    views: Sequence[tuple[int, KVView]]
    is_state: bool = False
    first_head: int = 0
    is_deep: bool = False

    @functools.cached_property
    def float_views(self) -> list[tuple[int, KVView]]:
        return [(layer, view) for layer, view in self.views if view.dtype.is_floating_point and view.row_bytes]

    @functools.cached_property
    def parts(self) -> tuple[Part, ...]:
        return tuple(
            Part(layer, view.dtype, self.is_deep) for layer, view in self.float_views for _ in range(_halves(view))
        )


class Span(NamedTuple):
    """The slots in which a request holds consecutive positions of one group. A window's begin past position 0."""

    group: LayerGroup
    slots: torch.Tensor  # on the device, and all inside the pool
    start: int = 0  # the first slot's position. For a state, that of the last token that it has seen

    @property
    def sketch_bytes(self) -> int:
        return len(self.slots) * len(self.group.parts) * WIDTH * torch.float32.itemsize


class Sketch(NamedTuple):
    """A span's sketch on the host. After a GPU's work, `values` are there only once `is_copied` has happened."""

    parts: tuple[Part, ...]
    is_state: bool
    start: int
    values: torch.Tensor  # [positions, parts, WIDTH]
    is_copied: "torch.cuda.Event | None" = None

    @property
    def end(self) -> int:
        return self.start + len(self.values)

    def between(self, start: int, end: int) -> np.ndarray:
        if self.is_copied is not None:
            self.is_copied.synchronize()
        return self.values.numpy()[start - self.start : end - self.start]


def sketch_each(requests: Sequence[Sequence[Span]]) -> list[dict[str, Sketch]]:
    """Each request's sketches, by the group's name. It launches work on the current stream, and does not wait."""
    sketches: list[dict[str, Sketch]] = [{} for _ in requests]
    by_group: dict[LayerGroup, list[tuple[dict[str, Sketch], Span]]] = {}
    for own, spans in zip(sketches, requests, strict=True):
        for span in spans:
            if span.group.parts and len(span.slots):
                by_group.setdefault(span.group, []).append((own, span))
    for group, members in by_group.items():
        slots = torch.cat([span.slots.long() for _, span in members])
        values = sketch_slots(group, slots)
        is_copied = torch.cuda.current_stream(slots.device).record_event() if slots.is_cuda else None
        pieces = values.split([len(span.slots) for _, span in members])
        for (own, span), piece in zip(members, pieces, strict=True):
            own[group.name] = Sketch(group.parts, group.is_state, span.start, piece, is_copied)
    return sketches


@torch.inference_mode()
def sketch_slots(group: LayerGroup, slots: torch.Tensor) -> torch.Tensor:
    """`[slots, parts, WIDTH]` float32, on its way to the host."""
    shape = (len(slots), len(group.parts), WIDTH)
    on_host = torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=slots.is_cuda)
    widest = max(len(group.parts) * WIDTH, *(math.prod(view.row_shape) for _, view in group.float_views))
    chunk = max(1, _CHUNK_ELEMENTS // widest)
    for some, target in zip(slots.split(chunk), on_host.split(chunk), strict=True):
        places = _PlacesOf(some)
        sums = [_sketch_rows(view._raw()[places.within(view)].view(view.dtype), view) for _, view in group.float_views]
        target.copy_(torch.cat(sums, 1), non_blocking=True)
    return on_host


def _sketch_rows(rows: torch.Tensor, view: KVView) -> torch.Tensor:
    """`[rows, halves, WIDTH]`."""
    if rows.element_size() == 1:  # torch does no arithmetic in fp8
        rows = rows.float()
    signed = rows * signs(view.row_shape, rows.device)
    if _halves(view) == 2:
        return signed.reshape(len(rows), -1, 2, view.row_shape[-1] // (2 * WIDTH), WIDTH).sum((1, 3))
    flat = signed.reshape(len(rows), -1)
    return torch.nn.functional.pad(flat, (0, -flat.shape[1] % WIDTH)).reshape(len(rows), 1, -1, WIDTH).sum(2)


def _halves(view: KVView) -> int:
    """A row may hold K and then V along its last dimension. K is often far larger, and would hide an error in V."""
    return 2 if view.row_shape and view.row_shape[-1] % (2 * WIDTH) == 0 else 1


@functools.lru_cache(maxsize=64)
def signs(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """From a generator of their own, since the engine may sample from torch's."""
    drawn = np.random.default_rng(0).integers(2, size=shape, dtype=np.int8) * 2 - 1
    on_host = torch.from_numpy(np.asarray(drawn, dtype=np.float32))
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host


@torch.inference_mode()
def coarsen(spans: Sequence[Span], precision: float) -> None:
    """Round the KV in place to one bit less than it has, or than numbers have that lie `precision` apart near 1."""
    for span in spans:
        for _, view in span.group.float_views:
            raw, spacing = view._raw(), torch.finfo(view.dtype).eps
            dropped = round(2 * max(precision, spacing) / spacing) - 1
            for some in span.slots.long().split(max(1, _CHUNK_ELEMENTS // math.prod(view.row_shape))):
                places = view._places(some)
                raw[places] = raw[places] | dropped if view.dtype in _WITHOUT_NEGATIVE_ZERO else raw[places] & ~dropped


class _PlacesOf:
    """The indices of some slots. A group's views nearly always have one size of page, and so share them."""

    def __init__(self, slots: torch.Tensor) -> None:
        self._slots = slots
        self._known: dict[tuple[int, int], tuple[torch.Tensor, ...]] = {}

    def within(self, view: KVView) -> tuple[torch.Tensor, ...]:
        if (paging := (view.page_size, view.inner_size)) not in self._known:
            self._known[paging] = view._places(self._slots)
        return self._known[paging]
