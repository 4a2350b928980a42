"""A healthy batch with one fault planted in it, and where that fault must be reported."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st

from kvcanary import Batch, Canary, Reason, Report, validation
from kvcanary.backend import FINITE_DTYPES
from kvcanary.validation import bounded_field

from .. import _journal
from .._bounds import check_bound, check_subset, sizes
from .._fields import check_types
from .._saved.registry import saved_as
from .batch_case import BatchCase, sglang_tensors, vllm_tensors
from .batch_fields import MAX_LENGTH, RequestCase
from .batches import TILE_EDGES, batch_edges, batches
from .damage import DAMAGE
from .kv_layouts import DTYPES, KVLayout, LayerCase, kv_layouts, layout_edges
from .scene import Blame, Need, Scene
from .stage import Stage


class _SeededDice:
    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def pick(self, what: str, options: range) -> int:
        """The ends are where faults hide, so they get half of the draws."""
        return int(self._rng.choice([options[0], options[-1], *self._rng.choice(options, 2)]))

    def choose(self, options: Sequence[Any]) -> Any:
        return self._rng.choice(options)


@saved_as("planted faults")
@dataclass(frozen=True)
class FaultCase:
    """A healthy batch that a victim joins, and the damage that is done to the victim.

    A stranger of the same lengths and a padding request follow the victim, for damage that needs a culprit.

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
    victim: tuple[int, int] = (0, 0)
    where: int = 0

    def __post_init__(self) -> None:
        check_types(self)
        validation.choice("kind", self.kind, DAMAGE)
        bounded_field("where", self.where, 0, 2**64 - 1)
        for length in self.victim:
            bounded_field("victim", length, 0, MAX_LENGTH)
        self._layout()._check_size(self._healthy()[0]._most_slots)

    def _healthy(self) -> tuple[BatchCase, int]:
        """The batch with the victim in it, and the victim's index."""
        batch = self.batch
        least = batch.page_size + 2  # so that the victim reads from two table entries
        victim = RequestCase(self.victim[0] + least, self.victim[1] + 1, salt=0)
        if Need.TREE in DAMAGE[self.kind].needs:
            victim = replace(victim, parents=tuple(range(-1, victim.extend_len - 1)))
        index = self.where % (len(batch.requests) + 1)
        cast = (victim, replace(victim, salt=1), RequestCase(padding=True))
        healthy = replace(
            batch,
            requests=(*batch.requests[:index], *cast, *batch.requests[index:]),
            sliding_window=batch.sliding_window and max(batch.sliding_window, least + 1),
            ring=batch.ring and Need.PLAIN_TABLE not in DAMAGE[self.kind].needs,
            positions=True,
            expected_tokens=True,
        )
        return healthy, index

    def _layout(self) -> KVLayout:
        """With two layers alike that hold floats, which some faults need."""
        floats = [layer for layer in self.kv.layers if DTYPES[layer.dtype] in FINITE_DTYPES] or [LayerCase()]
        pair = replace(floats[0], head_dim=max(floats[0].head_dim, 8))
        return replace(self.kv, layers=(*self.kv.layers, pair, pair))

    def build(self, device: torch.device | str = "cpu", **options: Any) -> "PlantedFault":
        """A canary on `device` that knows the healthy past, and the faulty batch. `options` are `Canary`'s."""
        stage = self._stage(torch.device(device))
        canary = Canary(**stage.options | options)
        stage.adopt(canary)
        blame = self._plant(stage, canary)
        _journal.note(self)
        return PlantedFault(canary, stage.batch, stage, blame)

    def _stage(self, device: torch.device) -> Stage:
        stage = Stage(self._healthy()[0], self._layout(), device)
        stage.options |= {"track_allocations": True, "check_finite": True, "poison": True, "kv_audit_bytes": 1 << 40}
        return stage

    def _plant(self, stage: Stage, canary: Canary) -> Blame:
        index = self._healthy()[1]
        scene = Scene(stage, index, index + 1, _SeededDice(self.where))
        blame = DAMAGE[self.kind](scene, canary)
        stage.edit(scene.edits)
        return blame

    def to_sglang(self, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
        """As `BatchCase.to_sglang` gives on `device`, with the damage that shows in these tensors."""
        return sglang_tensors(self._healthy()[0], self._spelled("sglang", device))

    def to_vllm(self, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
        """As `BatchCase.to_vllm` gives on `device`, with the damage that shows in these tensors."""
        return vllm_tensors(self._healthy()[0], self._spelled("vllm", device))

    def _spelled(self, convention: Any, device: torch.device | str) -> Batch:
        case = replace(self, batch=replace(self.batch, convention=convention, ring=False))
        return case.build(device, backend="reference").batch


@dataclass(frozen=True, eq=False)
class PlantedFault:
    """What `FaultCase.build` and `plant` give: a `canary` that knows the healthy past, and the damaged `batch`."""

    canary: Canary
    batch: Batch
    _stage: Stage
    _blame: Blame

    @property
    def reasons(self) -> frozenset[Reason]:
        """The fault must be reported for one of these, in one of `slots`."""
        return self._blame.reasons

    @property
    def slots(self) -> frozenset[int | None]:
        return self._blame.slots

    def step(self) -> Report:
        """Run the faulty forward under the canary, and return its report."""
        with self.canary.step(self.batch):
            self._stage.forward()
        return self.canary.report()


def faults(
    *,
    kinds: Iterable[str] = tuple(DAMAGE),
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
        kind=st.sampled_from(check_subset("kinds", kinds, DAMAGE)),
        batch=batches(max_requests=3, max_prefix_len=140, max_extend_len=40) if batch is None else batch,
        kv=kv_layouts(min_layers=0, max_layers=2, max_heads=4, max_head_dim=20) if kv is None else kv,
        victim=st.tuples(length, length),
        where=st.integers(0, 2**32),
    )


def fault_edges(case: FaultCase) -> set[str]:
    return batch_edges(case._healthy()[0]) | layout_edges(case.kv)
