"""Launches a state kernel on some rows, in any arrangement, and sees that it changes only their states."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..calling import WrongResult
from ..memory import PagedMemory, ReadOnlyArguments, bits, first_difference, noise, on_device, skipped_for
from ..probing import Launcher
from ..strides import Stride, state_layout
from .case import StateKernelCase

_SPARE_SLOTS = 2


@dataclass(frozen=True, eq=False)
class StateRow:
    """One row of a launch."""

    x: torch.Tensor
    state: torch.Tensor | None = None  # None if the sequence begins here
    padding: bool = False


@dataclass(frozen=True, eq=False)
class RowResult:
    out: torch.Tensor  # [tokens, elements], in float32
    state: torch.Tensor


@dataclass(frozen=True)
class Arrangement:
    """All that must not matter. The default is the plainest: slots in order from 1, and zeros in all unused memory."""

    strides: tuple[Stride, ...] = ()
    shuffled: bool = False  # the slots are in any order, and the others hold random numbers
    trailing_padding: int = 0
    fresh_states: float = 0.0  # what the slot of a sequence with no state holds
    poisoned: bool = False  # all else that is unused holds NaN, and so does what the kernel allocates
    far: bool = False


class StateBench:
    def __init__(self, launcher: Launcher, case: StateKernelCase, slot_zero: bool) -> None:
        self._launcher, self._case, self._device = launcher, case, launcher.device
        self._first_slot = 0 if slot_zero else 1

    def tokens(self, count: int, rng: np.random.Generator) -> torch.Tensor:
        values = rng.standard_normal((count, self._case.width), dtype=np.float32)
        return on_device(values, self._device).to(self._case.input_type)

    def launch(self, probe: str, rows: Sequence[StateRow], how: Arrangement) -> list[RowResult]:
        """The results of the rows that have real tokens."""
        case, rng = self._case, np.random.default_rng([self._case.seed, 100, len(rows)])
        layout, real = state_layout(case.state_shape, how.strides), [row for row in rows if not row.padding]
        count = 1 + len(real) + int(rng.integers(_SPARE_SLOTS + 1))
        slots = np.arange(1, 1 + len(real))
        if how.shuffled:
            slots = rng.permutation(np.arange(self._first_slot, count))[: len(real)]
        skipped = skipped_for([layout], how.far)
        memory = PagedMemory(layout.page_stride, count, self._filler(how, rng), self._device, skipped)
        states, places = memory.contents(layout), on_device(slots, self._device)
        fresh = torch.full(case.state_shape, how.fresh_states, dtype=case.state_type, device=self._device)
        states[places] = bits(torch.stack([fresh if row.state is None else row.state for row in real]))
        before = memory.rows.clone()

        read_only = ReadOnlyArguments(how.strides)
        x, starts = self._x(rows, how, rng), np.cumsum([0, *(len(row.x) for row in rows)], dtype=np.int32)
        state_slots = np.full(len(rows), -1, dtype=np.int32)
        state_slots[[not row.padding for row in rows]] = slots + skipped
        arguments = (
            read_only.tokens("x", x, torch.nan if how.poisoned else 3.0),
            memory.cache(layout),
            read_only.table("state_slots", on_device(state_slots, self._device), skipped + count - 1),
            read_only.plain("query_start_loc", on_device(starts, self._device)),
            read_only.plain("has_state", on_device(np.array([row.state is not None for row in rows]), self._device)),
        )
        out = self._launcher.launch(read_only, arguments, {}, far=how.far, dirty=how.poisoned)

        working = [index for index, row in enumerate(rows) if len(row.x) and not row.padding]
        out = self._checked_output(out, int(starts[working[-1] + 1]), len(x))
        places = on_device(state_slots[working].astype(np.int64) - skipped, self._device)
        updated = states[places]
        memory.contents(layout, before)[places] = updated
        if place := first_difference(memory.rows, before):
            raise WrongResult(probe, _stray_write(memory, place[0], state_slots))
        return [
            RowResult(out[starts[index] : starts[index + 1]], state)
            for index, state in zip(working, updated.view(case.state_type), strict=True)
        ]

    def _filler(self, how: Arrangement, rng: np.random.Generator) -> torch.Tensor:
        if how.shuffled and not how.poisoned:
            return noise(torch.from_numpy(rng.uniform(0.5, 2, 256)).to(self._case.state_type), rng)
        return torch.tensor([torch.nan if how.poisoned else 0.0], dtype=self._case.state_type)

    def _x(self, rows: Sequence[StateRow], how: Arrangement, rng: np.random.Generator) -> torch.Tensor:
        rows = [*rows, StateRow(self.tokens(how.trailing_padding, rng), padding=True)]
        if how.poisoned:
            rows = [replace(row, x=row.x * torch.nan) if row.padding else row for row in rows]
        return torch.cat([row.x for row in rows])

    def _checked_output(self, out: Any, fewest: int, most: int) -> torch.Tensor:
        if not torch.is_tensor(out) or not out.ndim or not out.numel() or not fewest <= len(out) <= most:
            got = f"shape {tuple(out.shape)}" if torch.is_tensor(out) else type(out).__name__
            raise WrongResult(
                "output", f"the kernel must return a tensor with a row for each of {most} tokens, got {got}"
            )
        return out.detach().to(self._device, torch.float32, copy=True).reshape(len(out), -1)


def _stray_write(memory: PagedMemory, row: int, state_slots: np.ndarray) -> str:
    slot = memory.first_page + row - memory.margin
    if not 0 <= slot - memory.first_page < memory.pages:
        return f"the kernel wrote outside `states`, at slot {slot}"
    if slot in state_slots:
        return f"the kernel wrote to slot {slot}, whose row has no token, or to the gap after it"
    return f"the kernel wrote to slot {slot}, which is no row's; the rows have slots {state_slots[:8].tolist()}"
