"""Calls on slots outside a batch, in any order and with any indices."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from hypothesis import strategies as st

from kvcanary import Canary, CanaryViolation
from kvcanary.validation import bounded_field

from .._bounds import sizes
from .._fields import at_most
from .batch_case import BatchCase
from .batches import batches
from .kv_layouts import KVLayout, kv_layouts, layout_edges
from .stage import Stage

Kind = Literal["free", "allocate", "copy", "skip_copy", "restore", "adopt", "garble", "sweep", "assert_empty", "fail"]


@dataclass(frozen=True)
class Call:
    """`slots` from 0 to 999 are taken modulo the pool's size; 1000 is the first past it. Others stand as they are.

    The kinds from "copy" to "garble" move them to the slots `shift` further on: "skip_copy" leaves the last layer
    behind, "adopt" restores without checking bytes, "garble" restores records of another format version. "fail" is
    a forward that raises.
    """

    kind: Kind
    slots: tuple[int, ...] = ()
    shift: int = 1

    def __post_init__(self) -> None:
        bounded_field("the number of slots", len(self.slots), 0, 1 << 16)
        for value in (*self.slots, self.shift):
            bounded_field("slots and shift", value, -(2**62), 2**62 - 1)

    def places(self, stage: Stage, shift: int = 0) -> torch.Tensor:
        size = stage.tensors.num_slots
        slots = [(slot + shift) % size if 0 <= slot < 1000 else size if slot == 1000 else slot for slot in self.slots]
        narrow = stage.case.int32 and all(abs(slot) < 2**31 for slot in slots)
        return torch.tensor(slots, dtype=torch.int32 if narrow else torch.int64, device=stage.device)

    def apply(self, stage: Stage, canary: Canary) -> torch.Tensor | None:
        source, target = self.places(stage), self.places(stage, self.shift)
        if self.kind in ("free", "allocate"):
            getattr(canary, self.kind)(source)
        elif self.kind in ("sweep", "assert_empty"):
            with suppress(CanaryViolation):
                getattr(canary, self.kind)()
        elif self.kind == "fail":
            with suppress(ZeroDivisionError), canary.step(stage.batch):
                raise ZeroDivisionError
        else:
            return self._move(stage, canary, source, target)
        return None

    def _move(self, stage: Stage, canary: Canary, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor | None:
        inside = (source >= 0) & (source < stage.tensors.num_slots)
        for view in stage.kv[:-1] if self.kind in ("skip_copy", "adopt") else stage.kv:
            view.write(target[inside], view.read(source[inside]))
        if self.kind in ("copy", "skip_copy"):
            canary.copy(source, target)
            return None
        saved = canary.save(source).cpu()
        sent = saved.clone()
        if self.kind == "garble":
            sent[:, 3] ^= (self.shift % 7 + 1) << 60
        canary.restore(target, sent, check_bytes=self.kind != "adopt")
        return saved


@dataclass(frozen=True)
class LifetimeCase:
    batch: BatchCase  # whose prefixes are live at the start
    kv: KVLayout
    calls: tuple[Call, ...] = at_most(1024)
    track_allocations: bool = False
    poison: bool = False
    small_tiles: bool = False

    def __post_init__(self) -> None:
        bounded_field("the number of calls", len(self.calls), 0, 1024)
        self.kv._check_size(self.batch._most_slots)

    def stage(self, device: torch.device) -> Stage:
        stage = Stage(self.batch, self.kv, device)
        stage.options |= {"track_allocations": self.track_allocations, "poison": self.poison}
        return stage


def lifetimes() -> st.SearchStrategy[LifetimeCase]:
    slot = st.integers(0, 12) | st.integers(0, 999) | st.sampled_from([0, -1, 1000, 2**32, -(2**40), 2**61])
    run = st.builds(lambda start, count: tuple(range(start, start + count)), st.integers(0, 40), sizes(0, 300, (16,)))
    call = st.builds(Call, st.sampled_from(get_args(Kind)), st.lists(slot, max_size=6).map(tuple) | run, sizes(0, 40))
    return st.builds(
        LifetimeCase,
        batch=batches(min_requests=1, max_requests=3, min_prefix_len=1, max_prefix_len=20, max_extend_len=6),
        kv=kv_layouts(min_layers=0, max_layers=3, max_heads=4, max_head_dim=40),
        calls=st.lists(call, min_size=1, max_size=5).map(tuple),
        track_allocations=st.booleans(),
        poison=st.booleans(),
        small_tiles=st.booleans(),
    )


def lifetime_edges(case: LifetimeCase) -> set[str]:
    wild = any(not 0 <= slot < 1000 for call in case.calls for slot in call.slots)
    return layout_edges(case.kv) | ({"slot outside the pool"} if wild else set())
