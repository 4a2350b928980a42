"""The kernel and plain PyTorch give a receipt the same fingerprints, since its writer and reader may use either."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random
from typing import Annotated

import numpy as np
import torch
from hypothesis import strategies as st
from pydantic import Field

from kvcanary import validation
from kvcanary.serving.receipts import RUN, GroupReader
from kvcanary.serving.recompute import LayerGroup, Span

from .._fields import Checked
from .._forward.kv_layouts import KVLayout, LayerCase, kv_layouts
from .._saved.registry import saved_as
from .oracles.differential import Discrepancy, MemoryWatch


@saved_as("receipts")
@dataclass(frozen=True)
class ReceiptCase(Checked):
    """Requests of these lengths, in shuffled slots from `first_slot` on."""

    layout: KVLayout
    lengths: Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(min_length=1, max_length=8)] = (1,)
    first_slot: Annotated[int, Field(ge=0, le=2**30)] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if len({layer.heads for layer in self.layout.layers}) != 1:
            raise validation.error("the layers must have one number of heads")


@st.composite
def receipt_cases(draw: st.DrawFn) -> ReceiptCase:
    """Most are pools that the kernel reads. The others show that it leaves alone those that it cannot."""
    layout = draw(kv_layouts(max_layers=3, max_heads=3, max_head_dim=40))
    layer = layout.layers[0]
    if draw(st.sampled_from([True, True, False])):
        in_words = {name: 16 * getattr(layer, name) for name in ("head_dim", "gap", "offset")}
        layer = replace(layer, order=layer.order.replace("d", "") + "d", **in_words)
        layers = (layer,) * len(layout.layers)
    else:
        layers = tuple(replace(each, heads=layer.heads) for each in layout.layers)
    lengths = draw(st.lists(st.integers(1, 2 * RUN + 1), min_size=1, max_size=2))
    return ReceiptCase(replace(layout, layers=layers), tuple(lengths))


def planned_receipts(random: Random, device: torch.device) -> Iterator[ReceiptCase]:
    from kvcanary.kernels import run_sums

    def pool(layers: int, heads: int, half_words: int, page_size: int, order: str, inner: int = 1) -> KVLayout:
        layer = LayerCase("bfloat16", heads, 8 * half_words, order, gap=4, inner=inner)
        return KVLayout((layer,) * layers, page_size, random.getrandbits(32))

    yield ReceiptCase(pool(2, 2, 2 * run_sums._TILE + 1, 6, "phxtd", inner=3), (RUN + 1, RUN - 1))
    yield ReceiptCase(pool(RUN + 2, 1, 3, 1, "pthd"), (RUN,))
    yield ReceiptCase(pool(1, 2, run_sums._TILE, 16, "phtd"), (3,), first_slot=2**22)  # past 4 GiB


def check_receipts(case: ReceiptCase, device: torch.device) -> None:
    used = range(case.first_slot, case.first_slot + max(case.lengths))
    order = used.start + torch.randperm(len(used), generator=torch.Generator().manual_seed(case.layout.seed))
    with (watch := MemoryWatch()).during():
        views = case.layout._fill(case.layout._allocate(used, device), order)
        group = LayerGroup("all", list(enumerate(views)))
        spans = [Span(group, order[-length:].to(device)) for length in case.lengths]
        found, wanted = (
            np.concatenate([runs.fingerprints() for runs in GroupReader(group, backend).read(spans)])
            for backend in ("triton", "reference")
        )
    for field in ("whole", "samples", "tokens", "cells"):
        if len(differences := np.argwhere(found[field] != wanted[field])):
            raise Discrepancy(f"the backends' {field!r} differ, first at [run, head, ...] {differences[0].tolist()}")
    watch.check()
