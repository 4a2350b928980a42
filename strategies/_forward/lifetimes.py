"""Calls on slots outside a batch, in any order and with any indices."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import numpy as np
import torch
from hypothesis import strategies as st

from kvcanary import Canary, CanaryViolation, KVView
from kvcanary.records import POISON_WORD, RECORD_WORDS, signed
from kvcanary.validation import bounded_field

from .._bounds import sizes
from .._fields import at_most
from .._saved.registry import saved_as
from .batch_case import BatchCase
from .batches import batches
from .kv_layouts import KVLayout, kv_layouts
from .origin import NEAR, Origin
from .stage import Stage

NO_KV = KVLayout(())
Kind = Literal[
    "free", "allocate", "copy", "skip_copy", "restore", "adopt", "garble", "smudge", "sweep", "assert_empty", "fail",
    "flip", "spoil", "move", "sweep_slots", "verify", "change_constant", "move_constant", "reorder_constant",
]  # fmt: skip


def _rehouse(tensor: torch.Tensor) -> None:
    tensor.set_(tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride())


@dataclass(frozen=True)
class Call:
    """`slots` from 0 to 999 are taken modulo the pool's size; 1000 is the first past it. Others stand as they are.

    The kinds from "copy" to "smudge" move them to the slots `shift` further on: "skip_copy" leaves the last layer
    behind, "adopt" restores without checking bytes, "garble" restores records of another format version, and
    "smudge" records with one bit changed. "fail" is a forward that raises. In layer `shift`, "flip" changes a bit of
    each slot, "spoil" fills them with NaN or poison, and "move" gives the tensor other memory. "change_constant"
    flips the bytes of constant `shift` that `slots` number, and "reorder_constant" reverses their order.
    """

    kind: Kind
    slots: tuple[int, ...] = ()
    shift: int = 1

    def __post_init__(self) -> None:
        bounded_field("the number of slots", len(self.slots), 0, 1 << 16)
        for value in (*self.slots, self.shift):
            bounded_field("slots and shift", value, -(2**62), 2**62 - 1)

    def places(self, stage: Stage, shift: int = 0) -> torch.Tensor:
        used = stage.used
        slots = [used[(x + shift) % len(used)] if 0 <= x < 1000 else used.stop if x == 1000 else x for x in self.slots]
        narrow = stage.case.int32 and all(abs(slot) < 2**31 for slot in slots)
        return stage.slots(slots, torch.int32 if narrow else torch.int64)

    def apply(self, stage: Stage, canary: Canary) -> torch.Tensor | None:
        source, target = self.places(stage), self.places(stage, self.shift)
        if self.kind in ("free", "allocate"):
            getattr(canary, self.kind)(source)
        elif self.kind in ("sweep", "assert_empty"):
            with suppress(CanaryViolation):
                if stage.origin.can_be_swept(stage.case):
                    getattr(canary, self.kind)()
        elif self.kind in ("flip", "spoil", "move"):
            if stage.kv:
                self._harm(stage, self.shift % len(stage.kv), source)
        elif self.kind == "sweep_slots":
            canary.sweep(source)
        elif self.kind == "verify":
            canary.verify(stage.batch)
        elif self.kind.endswith("_constant"):
            if constants := stage.options.get("constants"):
                self._harm_constant(constants[self.shift % len(constants)])
        elif self.kind == "fail":
            with suppress(ZeroDivisionError), canary.step(stage.batch):
                raise ZeroDivisionError
        else:
            return self._move(stage, canary, source, target)
        return None

    def _harm(self, stage: Stage, layer: int, slots: torch.Tensor) -> None:
        tensor, size = stage.kv[layer].tensor, stage.kv[layer].row_bytes
        if self.kind == "move":
            if not stage.origin:
                _rehouse(tensor)
            return
        poison = np.resize(np.array([POISON_WORD], dtype=np.uint32).view(np.uint8), size)

        def change(slot: int, row: np.ndarray) -> None:
            if self.kind == "flip":
                row[slot % size] ^= 1
            else:  # poison, NaN in most types, or both
                row[:] = poison
                row[(size, 0, size - tensor.element_size())[slot % 3] :] = 0xFF

        stage.edit([(layer, slot, partial(change, slot)) for slot in set(slots.tolist()) if slot in stage.used])

    def _harm_constant(self, tensor: torch.Tensor) -> None:
        if self.kind == "move_constant":
            return _rehouse(tensor)
        view, first = KVView(tensor[None]), torch.zeros(1, dtype=torch.int64, device=tensor.device)
        row = view.read(first).cpu()
        data, places = row.view(-1).view(torch.uint8), sorted({place % view.row_bytes for place in self.slots})
        data[places] = data[places] ^ 0x80 if self.kind == "change_constant" else data[places[::-1]]
        view.write(first, row.to(tensor.device))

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
        elif self.kind == "smudge":
            for words, slot in zip(sent, source.tolist(), strict=True):
                words[slot % RECORD_WORDS] ^= signed(1 << (0, 33, 62, 63, 59)[slot % 5])
        canary.restore(target, sent, check_bytes=self.kind != "adopt")
        return saved


@saved_as("slot lifetimes")
@dataclass(frozen=True)
class LifetimeCase:
    batch: BatchCase  # whose prefixes are live at the start
    kv: KVLayout
    calls: tuple[Call, ...] = at_most(1024)
    track_allocations: bool = False
    poison: bool = False
    small_tiles: bool = False
    check_finite: bool = False
    origin: Origin = NEAR
    constants: KVLayout = NO_KV  # each is a layer's first page
    step: int = 3  # how many came before

    def __post_init__(self) -> None:
        bounded_field("the number of calls", len(self.calls), 0, 1024)
        self.kv._check_size(self.batch._most_slots)
        self.origin.check(self.batch)
        bounded_field("step", self.step, 0, 2**62)

    def stage(self, device: torch.device) -> Stage:
        stage = Stage(self.batch, self.kv, device, self.origin)
        stage.options |= {"poison": self.poison, "check_finite": self.check_finite}
        stage.options["track_allocations"] = self.track_allocations and self.origin.can_be_swept(self.batch)
        stage.options["constants"] = [view.tensor[0] for view in self.constants.build(self.constants.page_size, device)]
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
        check_finite=st.booleans(),
        constants=kv_layouts(min_layers=0, max_layers=2, max_heads=4, max_head_dim=80),
    )
