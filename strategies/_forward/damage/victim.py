"""What a kind of damage is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from kvcanary import KVView, Reason
from kvcanary.records import CONTENT_MASK, State, blank_head

from ..placement import BatchTensors
from ..pool import Edit, KVPool
from .registry import Blame, Need

T = TypeVar("T")

HIGH = 1 << 32  # A value that is off by this much is right in its low 32 bits.
# Each is missed by a comparison that lacks one half of a word, or its sign.
BITS = (1, HIGH, -(1 << 63))


class Aim(NamedTuple):
    """Where one hit falls. Each number but `value` wraps round, so -1 is the last."""

    place: int  # among the positions that are read, or among the new tokens
    variant: int
    layer: int
    byte: int
    value: int
    hits: int  # how many the damage has in all


class Records(NamedTuple):
    """A canary's records, to be changed in place. `kvcanary.records` has their layout."""

    hot: np.ndarray
    cold: np.ndarray
    pins: np.ndarray = np.zeros((0, 2))  # as in `backend.Pins`, if the batch has pinned positions


@dataclass(eq=False)
class DamagedStep:
    """All that damage can reach in one step. What is freed, allocated or done to KV is gathered, and done in one go."""

    tensors: BatchTensors
    batch: Any
    pool: KVPool
    opaque_pool: KVPool
    records: Records
    first_column: int  # that of position 0 in the table
    has_rows: bool  # If not, a violation's row is its request's place in the batch.
    edits: list[Edit] = field(default_factory=list)
    opaque_edits: list[Edit] = field(default_factory=list)
    freed: list[int] = field(default_factory=list)
    allocated: list[int] = field(default_factory=list)


class Victim:
    """One request of a step, and the places in it that a hit is aimed at.

    Attributes:
        batch: The step's tensors, to be changed in place.
        index, request: The victim's place in the batch, and its row, tokens and slots.
        stranger: The other request that the kind asked for, or else the victim.
        position, slot: With `Need.ENTRY`, `LINK` or `PAGES`: the aimed position of its prefix, and that one's slot.
        run: The run of positions that are read, in which `position` lies.
        new, token, write_slot: With `Need.TOKEN`: the aimed new token, by its number in the request and in the batch,
            and its slot.
        layer, view: With KV: the aimed layer.
        hot, cold, pins: The canary's records.
    """

    def __init__(self, step: DamagedStep, index: int, stranger: int, needs: Need, aim: Aim) -> None:
        self.step, self.aim, self._variant = step, aim, aim.variant
        self.batch, self.tensors, self.kv = step.batch, step.tensors, step.pool.views
        self.hot, self.cold, self.pins = step.records
        self.index, self.request, self.stranger = (
            index,
            self.tensors._sequences[index],
            self.tensors._sequences[stranger],
        )
        self.row = self.request.row if step.has_rows else index
        self.layer = aim.layer % max(1, len(self.kv))
        self.places = aim.hits  # how many hits it can take before one falls where another has
        if needs & (Need.ENTRY | Need.LINK | Need.PAGES):
            self._aim_at_a_position(needs)
        if Need.TOKEN in needs:
            self._aim_at_a_token()

    def _aim_at_a_position(self, needs: Need) -> None:
        runs = self.request.runs
        if Need.PAGES in needs or (Need.LINK in needs and len(runs[0]) < 2):
            runs = runs[-1:]
        self.places = sum(map(len, runs))
        number = self.aim.place % self.places
        self.run, number = (runs[0], number) if number < len(runs[0]) else (runs[1], number - len(runs[0]))
        self.position = self.run[number]
        self.slot = int(self.request.slots[self.position])

    def _aim_at_a_token(self) -> None:
        request = self.request
        slots = request.slots.copy()
        slots[request.pattern.overwritten(len(slots))] = -1
        stored = np.flatnonzero(slots[request.prefix_len :] >= 0)
        self.places, self.new = len(stored), int(stored[self.aim.place % len(stored)])
        self.token, self.write_slot = request.first_token + self.new, int(slots[request.prefix_len + self.new])

    # Choices

    def choose(self, options: Sequence[T]) -> T:
        """One of the kind's variants. Several calls together go through every combination."""
        self._variant, index = divmod(self._variant, len(options))
        return options[index]

    def choose_fitting(self, name: str, *values: int) -> int:
        """One of those `values` that the batch's tensor `name` can hold."""
        limits = torch.iinfo(getattr(self.batch, name).dtype)
        return self.choose([value for value in values if limits.min <= value <= limits.max])

    def aimed_byte(self, step: int = 1, end: int | None = None) -> int:
        """A multiple of `step` below `end`, which is by default the length of a row of the aimed layer."""
        starts = range(0, self.view.row_bytes if end is None else end, step)
        return starts[self.aim.byte // step % len(starts)]

    # Verdicts

    def blame(self, *reasons: Reason, slot: int | None) -> Blame:
        """The victim's row must be reported, for one of `reasons`, in `slot` and in no other."""
        return Blame(frozenset(reasons), frozenset([slot]), self.row)

    def harmless(self) -> Blame:
        """The victim's row must not be reported."""
        return self.blame(slot=None)

    # The batch

    @property
    def table(self) -> torch.Tensor:
        """From the column of each request's first token."""
        return self.batch.req_to_token[:, self.step.first_column :]

    def column(self, position: int) -> int:
        return int(self.request.pattern.column(position)) // self.batch.page_size

    def entry(self, row: int, position: int) -> int:
        return int(self.table[row, self.column(position)])

    def set_entry(self, position: int, entry: int, *reasons: Reason) -> Blame:
        """The blame falls on any slot that the victim now reads through this entry."""
        column, size = self.column(position), self.batch.page_size
        self.table[self.request.row, column] = entry
        read = np.concatenate([np.arange(run.start, run.stop) for run in self.request.runs])
        columns, offsets = divmod(self.request.pattern.column(read), size)
        slots = frozenset(entry * size + offset for offset in offsets[columns == column].tolist())
        return Blame(frozenset(reasons), slots, self.row)

    def replace_tensors(self, **tensors: torch.Tensor) -> None:
        self.batch = self.step.batch = replace(self.batch, **tensors)

    # The canary

    def free(self, slot: int) -> None:
        self.step.freed.append(slot)

    def allocate(self, slot: int) -> None:
        """This comes after all that is freed."""
        self.step.allocated.append(slot)

    def set_state(self, slots: np.ndarray | int, state: State) -> None:
        self.hot[slots, 0] = self.hot[slots, 0] & CONTENT_MASK | blank_head(state)

    # KV

    @property
    def view(self) -> KVView:
        return self.kv[self.layer]

    def edit(self, layer: int, slot: int, change: Callable[[np.ndarray], Any]) -> None:
        """Before the step, `change` gets the bytes of a slot's row, to change in place."""
        self.step.edits.append(Edit(layer, slot, change))

    def edit_after_the_forward(self, change: Callable[[np.ndarray], Any]) -> None:
        """`change` gets the bytes of the aimed token's row of the aimed layer."""
        self.step.pool.after_forward.append(Edit(self.layer, self.write_slot, change))

    def overwrite(self, start: int, data: bytes) -> None:
        """The forward leaves `data` in the aimed token's row of the aimed layer, from byte `start`."""
        self.edit_after_the_forward(put(start, data))

    def skip_write(self, layer: int) -> None:
        """The forward leaves the aimed token's row of this layer as it was."""
        self.step.pool.skipped_writes.append((layer, self.write_slot))


def put(start: int, data: bytes) -> Callable[[np.ndarray], None]:
    def change(row: np.ndarray) -> None:
        row[start : start + len(data)] = np.frombuffer(data, dtype=np.uint8)

    return change
