"""Calls on slots outside a batch, in any order and with any indices."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Literal, get_args

import numpy as np
import torch
from hypothesis import strategies as st
from pydantic import Field

from kvcanary import Canary, CanaryViolation, KVView
from kvcanary.records import POISON_WORD, RECORD_WORDS, WHOLE_ROW_BYTES, signed

from .._bounds import rarely, sizes
from .._fields import Checked
from .._forward.batch_case import BatchCase
from .._forward.batch_form import BatchForm
from .._forward.batches import batches
from .._forward.built_step import BuiltStep
from .._forward.kv_layouts import NO_KV, KVLayout, LayerCase, kv_layouts
from .._forward.origin import NEAR, Origin
from .._forward.pool import Edit
from .._forward.step_case import StepCase, Steps
from .._saved.registry import saved_as

CallKind = Literal[
    "free", "allocate", "copy", "skip_copy", "restore", "adopt", "garble", "smudge", "sweep", "assert_empty", "fail",
    "flip", "spoil", "move", "sweep_slots", "verify", "change_constant", "move_constant", "reorder_constant",
]  # fmt: skip
_Index = Annotated[int, Field(ge=-(2**62), lt=2**62)]
PAST_THE_POOL = 1000


@dataclass(frozen=True)
class Call(Checked):
    """One call on a canary, or one change to what it watches.

    Args:
        kind: Besides the canary's own methods:
            "skip_copy" is a copy that leaves the last layer behind.
            "adopt" restores without checking bytes, "garble" restores records of another format version, and "smudge"
            restores records with one bit changed.
            "fail" is a forward that raises.
            "flip" changes a bit of each slot, "spoil" fills them with NaN or poison, and "move" gives the tensor other
            memory.
            "change_constant" flips the bytes of a constant that `slots` number, "reorder_constant" reverses their
            order, and "move_constant" gives it other memory.
        slots: Those from 0 to 999 are taken modulo the pool's size, and 1000 is the first past it. Others stand.
        shift: How much further on a copy's or a restore's slots lie; or which layer or constant is changed.
    """

    kind: CallKind
    slots: Annotated[tuple[_Index, ...], Field(max_length=1 << 16)] = ()
    shift: _Index = 1

    def apply(self, step: BuiltStep, canary: Canary) -> torch.Tensor | None:
        """Returns what the canary saved, if it did."""
        slots = self._places(step)
        match self.kind:
            case "free" | "allocate":
                getattr(canary, self.kind)(slots)
            case "sweep" | "assert_empty" if step.case.origin.can_be_swept(step.case.page_size):
                with suppress(CanaryViolation):
                    getattr(canary, self.kind)()
            case "sweep_slots":
                canary.sweep(slots)
            case "verify":
                canary.verify(step.batch)
            case "fail":
                with suppress(ZeroDivisionError), canary.step(step.batch):
                    raise ZeroDivisionError
            case "flip" | "spoil" | "move" if step.pool.views:
                self._harm_layer(step, self.shift % len(step.pool.views), slots)
            case "change_constant" | "move_constant" | "reorder_constant" if step.constants:
                self._harm_constant(step.constants[self.shift % len(step.constants)])
            case "copy" | "skip_copy" | "restore" | "adopt" | "garble" | "smudge":
                return self._move(step, canary, slots, self._places(step, self.shift))
        return None

    def _places(self, step: BuiltStep, shift: int = 0) -> torch.Tensor:
        used = step.pool.used

        def place(slot: int) -> int:
            if 0 <= slot < PAST_THE_POOL:
                return used[(slot + shift) % len(used)]
            return used.stop if slot == PAST_THE_POOL else slot

        slots = [place(slot) for slot in self.slots]
        narrow = step.case.int32 and all(abs(slot) < 2**31 for slot in slots)
        return step.pool.slots(slots, torch.int32 if narrow else torch.int64)

    def _harm_layer(self, step: BuiltStep, layer: int, slots: torch.Tensor) -> None:
        tensor, size = step.pool.views[layer].tensor, step.pool.views[layer].row_bytes
        if self.kind == "move":
            if not step.case.origin:  # A far pool is too large to copy.
                _give_other_memory(tensor)
            return
        poison = np.resize(np.array([POISON_WORD], dtype=np.uint32).view(np.uint8), size)

        def change(slot: int, row: np.ndarray) -> None:
            if self.kind == "flip":
                row[slot % size] ^= 1
            else:  # The slots take turns: poison, NaN in most types, and poison that ends in a NaN.
                first_nan = (size, 0, size - tensor.element_size())[slot % 3]
                row[:] = poison
                row[first_nan:] = 0xFF

        step.pool.edit(
            Edit(layer, slot, partial(change, slot)) for slot in set(slots.tolist()) if slot in step.pool.used
        )

    def _harm_constant(self, tensor: torch.Tensor) -> None:
        if self.kind == "move_constant":
            return _give_other_memory(tensor)
        view, first = KVView(tensor[None]), torch.zeros(1, dtype=torch.int64, device=tensor.device)
        row = view.read(first).cpu()
        data, places = row.view(-1).view(torch.uint8), sorted({place % view.row_bytes for place in self.slots})
        data[places] = data[places] ^ 0x80 if self.kind == "change_constant" else data[places[::-1]]
        view.write(first, row.to(tensor.device))

    def _move(self, step: BuiltStep, canary: Canary, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor | None:
        inside, views = (source >= 0) & (source < step.tensors.num_slots), step.pool.views
        for view in views[:-1] if self.kind in ("skip_copy", "adopt") else views:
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


def _give_other_memory(tensor: torch.Tensor) -> None:
    tensor.set_(tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride())


@saved_as("slot lifetimes")
@dataclass(frozen=True)
class LifetimeCase(Checked):
    """`calls` on a pool in which the prefixes of `batch` are live. Each of `constants` is a layer's first page.

    With `states`, each request has left a recurrent state instead. The other fields are as in `StepCase`.
    """

    batch: BatchCase
    kv: KVLayout
    calls: Annotated[tuple[Call, ...], Field(max_length=1024)]
    track_allocations: bool = False
    poison: bool = False
    small_tiles: bool = False
    check_finite: bool = False
    origin: Origin = NEAR
    constants: KVLayout = NO_KV
    step: Steps = 3
    states: bool = False
    opaque: KVLayout = NO_KV

    def __post_init__(self) -> None:
        super().__post_init__()
        self.as_step()  # which must be within the limits

    def as_step(self) -> StepCase:
        same = ("kv", "opaque", "track_allocations", "poison", "small_tiles", "check_finite", "origin", "step")
        form = BatchForm.of(self.batch, kind="states" if self.states else "table")
        return StepCase.of(self.batch, form=form, **{name: getattr(self, name) for name in same})


def lifetimes() -> st.SearchStrategy[LifetimeCase]:
    outside = st.sampled_from([0, -1, PAST_THE_POOL, 2**32, -(2**40), 2**61])
    slots = st.lists(st.integers(0, 12) | st.integers(0, PAST_THE_POOL - 1) | outside, max_size=6).map(tuple)
    run = st.builds(lambda start, count: tuple(range(start, start + count)), st.integers(0, 40), sizes(0, 300, (16,)))
    call = st.builds(Call, st.sampled_from(get_args(CallKind)), slots | run, sizes(0, 40))
    cases = st.builds(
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
    return st.builds(lambda case, states: _over_states(case) if states else case, cases, rarely(True, False))


def _over_states(case: LifetimeCase) -> LifetimeCase:
    """Its first layer becomes long enough to be sampled."""
    batch = replace(case.batch, page_size=1, sliding_window=None, ring=False)
    layers = (LayerCase("float16", 1, WHOLE_ROW_BYTES // 2 + 3), *case.kv.layers[1:])
    return replace(case, batch=batch, kv=replace(case.kv, layers=layers), states=True)
