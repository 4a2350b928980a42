"""A healthy batch with one fault planted in it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import torch
from hypothesis import strategies as st

from kvcanary import Batch, validation
from kvcanary.backend import FINITE_DTYPES

from .. import _journal
from .._bounds import check_bound, check_subset, sizes
from .._fields import Checked
from .._saved.registry import saved_as
from .batch_case import BatchCase, sglang_tensors, vllm_tensors
from .batch_fields import MAX_LENGTH, Convention, Length, Seed
from .batches import TILE_EDGES, batches
from .built_step import PlantedFault, plant_one
from .damage.registry import DAMAGE, SPECIAL_FORMS, Need
from .kv_layouts import DTYPES, KVLayout, LayerCase, kv_layouts
from .step_case import Damage, RequestGroup, StepCase

FAULT_KINDS = tuple(name for name, kind in DAMAGE.items() if kind.public and not kind.needs & SPECIAL_FORMS)


@saved_as("planted faults")
@dataclass(frozen=True)
class FaultCase(Checked):
    """A healthy batch that a victim joins, and the damage that is done to the victim.

    For damage that needs a culprit, a stranger of the same lengths and a padding request follow the victim.

    Args:
        kind: The name of the damage, such as "flipped_bit".
        batch: The other requests, and how all are addressed.
        kv: The pool's layers. It gains two more, which some kinds need.
        victim: Its prefix and extend lengths, above the least that every kind needs.
        where: Picks the victim's place in the batch, and the position, layer and bit that are hit.
    """

    kind: str
    batch: BatchCase
    kv: KVLayout
    victim: tuple[Length, Length] = (0, 0)
    where: Seed = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.choice("kind", self.kind, FAULT_KINDS)
        self._as_step()  # which must be within the limits

    def build(self, device: torch.device | str = "cpu", **options: Any) -> PlantedFault:
        """A canary on `device` that knows the healthy past, and the faulty batch. `options` are `Canary`'s."""
        planted = plant_one(self._as_step(), device, options)
        _journal.note(self)
        return planted

    def to_sglang(self, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
        """As `BatchCase.to_sglang` gives on `device`, with the damage that shows in these tensors."""
        return sglang_tensors(*self._in_convention("sglang", device))

    def to_vllm(self, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
        """As `BatchCase.to_vllm` gives on `device`, with the damage that shows in these tensors."""
        return vllm_tensors(*self._in_convention("vllm", device))

    def _in_convention(self, convention: Convention, device: torch.device | str) -> tuple[BatchCase, Batch]:
        """The healthy requests, and their damaged batch."""
        case = replace(self, batch=replace(self.batch, convention=convention, ring=False))
        healthy, batch = case._as_step().expanded.healthy, case.build(device, backend="reference").batch
        assert isinstance(batch, Batch)
        return replace(healthy, requests=healthy.requests[: batch.size]), batch

    def _as_step(self) -> StepCase:
        batch, (more_prefix, more_extend) = self.batch, self.victim
        least = batch.page_size + 2  # so that the victim reads from two entries of the table
        victim = RequestGroup(more_prefix + least, more_extend + 1, (self._damage(),))
        others, index = tuple(map(RequestGroup.of, batch.requests)), self.where % (len(batch.requests) + 1)
        return StepCase.of(
            batch,
            requests=(*others[:index], victim, *others[index:]),
            kv=self._layout(),
            sliding_window=batch.sliding_window and max(batch.sliding_window, least + 1),
            ring=batch.ring and Need.NO_RING not in DAMAGE[self.kind].needs,
            positions=True,
            expected_tokens=True,
            track_allocations=True,
            check_finite=True,
            poison=True,
        )

    def _damage(self) -> Damage:
        """The ends are where faults hide, so they get half of the aims."""
        random = Random(self.where)
        place, layer, byte = (random.choice([0, -1, *random.sample(range(MAX_LENGTH), 2)]) for _ in range(3))
        if DAMAGE[self.kind].needs & (Need.WORDS | Need.FLOATS):
            layer = -1
        return Damage(self.kind, place, random.randrange(DAMAGE[self.kind].variants), layer, byte)

    def _layout(self) -> KVLayout:
        """It ends in two layers alike that hold floats."""
        floats = [layer for layer in self.kv.layers if DTYPES[layer.dtype] in FINITE_DTYPES] or [LayerCase()]
        pair = replace(floats[0], head_dim=max(floats[0].head_dim, 8))
        return replace(self.kv, layers=(*self.kv.layers, pair, pair))


def faults(
    *,
    kinds: Iterable[str] = FAULT_KINDS,
    batch: st.SearchStrategy[BatchCase] | None = None,
    kv: st.SearchStrategy[KVLayout] | None = None,
    max_victim_len: int = 600,
) -> st.SearchStrategy[FaultCase]:
    """Healthy batches, each with one fault planted in it.

    Args:
        kinds: The names of the kinds of damage to draw from.
        batch: The strategy for the other requests. By default, small batches.
        kv: The strategy for the pool. By default, small layouts.
        max_victim_len: The most that is added to the victim's least prefix and extend lengths.
    """
    check_bound("max_victim_len", max_victim_len, 0, 1 << 16)
    length = sizes(0, max_victim_len, TILE_EDGES)
    return st.builds(
        FaultCase,
        kind=st.sampled_from(check_subset("kinds", kinds, FAULT_KINDS)),
        batch=batches(max_requests=3, max_prefix_len=140, max_extend_len=40) if batch is None else batch,
        kv=kv_layouts(min_layers=0, max_layers=2, max_heads=4, max_head_dim=20) if kv is None else kv,
        victim=st.tuples(length, length),
        where=st.integers(0, 2**32),
    )
