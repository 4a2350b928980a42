"""Reads a cache of plain `generate`, which has a row for each request, as the spans that recomputation compares."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from kvcanary import KVView
from kvcanary.serving.recompute import LayerGroup, Span

from .cold_forward import NotRecomputedError
from .release import CachedLayer


class GroupShape(NamedTuple):
    """Layers that are compared together. The served cache decides these, and each rerun's is read the same way."""

    kind: str  # as in `CachedLayer`
    layers: tuple[int, ...]
    sizes: tuple[int, ...]  # how many numbers each of their tensors has in one slot

    @property
    def name(self) -> str:
        return f"{self.kind} {self.layers}"


def _sizes(layers: Sequence[CachedLayer]) -> tuple[int, ...]:
    return tuple(
        math.prod(tensor.shape[1:]) // (1 if layer.kind == "state" else tensor.shape[2])
        for layer in layers
        for tensor in layer.tensors
    )


def group_shapes(layers: Sequence[CachedLayer]) -> list[GroupShape]:
    alike: dict[object, list[CachedLayer]] = defaultdict(list)
    for layer in layers:
        alike[layer.kind, layer.start, layer.tensors[0].device].append(layer)
    return [
        GroupShape(members[0].kind, tuple(layer.number for layer in members), _sizes(members))
        for members in alike.values()
    ]


def spans_by_row(
    layers: Sequence[CachedLayer], shapes: Sequence[GroupShape], is_real: torch.Tensor, rows: Sequence[int]
) -> list[list[Span]]:
    """For each of `rows`. `is_real` is `[rows, length]` on the host, and False for padding, which has no position."""
    by_place = {(layer.kind, layer.number): layer for layer in layers}
    spans: list[list[Span]] = [[] for _ in rows]
    for shape in shapes:
        members = [by_place[place] for number in shape.layers if (place := (shape.kind, number)) in by_place]
        if _sizes(members) != shape.sizes or any(len(each.tensors[0]) != len(is_real) for each in members):
            raise NotRecomputedError("whose cache has another shape when it is filled at once")
        read = _state_spans if shape.kind == "state" else _kv_spans
        for own, span in zip(spans, read(shape, members, is_real, rows), strict=True):
            own.append(span)
    return spans


def _state_spans(
    shape: GroupShape, members: Sequence[CachedLayer], is_real: torch.Tensor, rows: Sequence[int]
) -> list[Span]:
    views = [(layer.number, KVView(state)) for layer in members for state in layer.tensors]
    group, device = LayerGroup(shape.name, views, is_state=True), members[0].tensors[0].device
    return [Span(group, torch.tensor([row], device=device), int(is_real[row].sum()) - 1) for row in rows]


def _kv_spans(
    shape: GroupShape, members: Sequence[CachedLayer], is_real: torch.Tensor, rows: Sequence[int]
) -> list[Span]:
    """Of the columns that every member holds. The encoder's positions are numbered on from the decoder's last."""
    is_cross = shape.kind == "cross-attention"
    first = max(layer.start for layer in members)
    end = min(layer.start + layer.tensors[0].shape[2] for layer in members)
    end = end if is_cross else min(end, is_real.shape[1])
    if first >= end:
        raise NotRecomputedError("whose cache has another shape when it is filled at once")
    views = [
        # Layer 0 is held to a limit that assumes that no layer came before it.
        (layer.number + is_cross, KVView(tensor[:, :, first - layer.start : end - layer.start], 0, 2))
        for layer in members
        for tensor in layer.tensors
    ]
    group, device, spans = LayerGroup(shape.name, views), members[0].tensors[0].device, []
    for row in rows:
        if is_cross:
            columns, start = torch.arange(end - first, device="cpu"), int(is_real[row].sum())
        else:
            columns, start = is_real[row, first:end].nonzero().flatten(), int(is_real[row, :first].sum())
        spans.append(Span(group, (row * (end - first) + columns).to(device), start))
    return spans
