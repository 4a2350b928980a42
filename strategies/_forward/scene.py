"""What a kind of damage is given, what it needs, and how it says who is to blame."""

from collections.abc import Callable, Sequence
from enum import Flag, auto
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from kvcanary import KVView, Reason

from .stage import Edit, Stage


class Blame(NamedTuple):
    """A violation must have one of these reasons and slots, and this row unless it is None.

    With no reasons, the damage only looks like a fault, and the row must not be reported.
    """

    reasons: frozenset[Reason]
    slots: frozenset[int | None]
    row: int | None


class Dice(Protocol):
    """Makes the choices that a kind of damage leaves open."""

    def pick(self, what: str, options: range) -> int:
        """`what` is "entry", "token", "layer", "byte" or "bit"."""

    def choose(self, options: Sequence[Any]) -> Any:
        """One of the kind's variants."""


class Allocator(Protocol):
    """The calls that damage makes on a canary."""

    def free(self, slots: torch.Tensor) -> None: ...

    def allocate(self, slots: torch.Tensor) -> None: ...


class Scene:
    """One victim on a stage, and the entry and the new token of it that are aimed at.

    `stranger` is the index of a request with the victim's prefix length and another salt. `layer` is the one that
    gets bad values. KV is damaged once `edits` are given to the stage.
    """

    def __init__(self, stage: Stage, index: int, stranger: int, dice: Dice, layer: int = -1) -> None:
        self.stage, self.batch, self.kv, self.index, self.dice = stage, stage.batch, stage.kv, index, dice
        self.victim, self.stranger = stage.tensors._sequences[index], stage.tensors._sequences[stranger]
        self.layer = layer % max(1, len(stage.kv))
        self.edits: list[Edit] = []
        prefix, extend, window = self.victim.prefix_len, len(self.victim.depths), stage.case.sliding_window
        self.read = range(max(0, prefix - window + 1) if window else 0, prefix)
        if self.read:
            self.position = dice.pick("entry", self.read)
            self.slot = int(self.victim.slots[self.position])
        if extend:
            self.new = dice.pick("token", range(max(0, extend - window) if window and stage.case.ring else 0, extend))
            self.token = self.victim.first_token + self.new
            self.write_slot = int(self.victim.slots[prefix + self.new])

    @property
    def view(self) -> KVView:
        return self.kv[self.layer]

    def blame(self, *reasons: Reason, slot: int | None) -> Blame:
        return Blame(frozenset(reasons), frozenset([slot]), self.victim.row)

    def harmless(self) -> Blame:
        return self.blame(slot=None)

    def place(self, position: Any) -> tuple[Any, Any]:
        """The table entry for a position, and the offset in its page."""
        return divmod(position % self.batch.sliding_window if self.batch.ring else position, self.batch.page_size)

    def entry(self, row: int, position: int) -> int:
        return int(self.stage.table[row, self.place(position)[0]])

    def set_entry(self, position: int, entry: int, *reasons: Reason) -> Blame:
        column, size = self.place(position)[0], self.batch.page_size
        self.stage.table[self.victim.row, column] = entry
        columns, offsets = self.place(np.arange(self.read.start, self.read.stop))
        slots = frozenset(entry * size + offset for offset in offsets[columns == column].tolist())
        return Blame(frozenset(reasons), slots, self.victim.row)

    def fitting(self, name: str, *values: int) -> int:
        """One of those `values` that the batch's tensor `name` can hold."""
        limits = torch.iinfo(self.stage.tensor(name).dtype)
        return self.dice.choose([value for value in values if limits.min <= value <= limits.max])

    def slots(self, *slots: int) -> torch.Tensor:
        return self.stage.slots(slots)

    def overwrite(self, start: int, data: bytes) -> None:
        """After the forward, from byte `start` of the aimed token's row."""

        def change(row: np.ndarray) -> None:
            row[start : start + len(data)] = np.frombuffer(data, dtype=np.uint8)

        self.stage.after_forward.append((self.layer, self.write_slot, change))

    def flip(self, layer: int, slot: int, byte: int, bit: int) -> None:
        self.edits.append((layer, slot, lambda row: np.bitwise_xor.at(row, byte, np.uint8(1 << bit))))


class Need(Flag):
    """What a kind of damage needs of its victim and its batch."""

    NOTHING = 0
    ENTRY = auto()  # one that is read
    LINK = auto()  # two
    PAGES = auto()  # entries in two of the table's columns
    TOKEN = auto()
    DIGEST = auto()
    TREE = auto()
    STRANGER = auto()  # that is only read from
    CULPRIT = auto()  # a stranger with new tokens, and then a padding request
    PLAIN_TABLE = auto()  # in a ring it shows a step later, or is no fault
    SLOT_TABLE = auto()  # with an entry for each position
    KV = auto()
    WORDS = auto()  # the layer's rows have four bytes or more
    FLOATS = auto()
    LIKE_LAYERS = auto()  # the last two
    # Without these options of the canary it can be done, but need not be seen.
    TRACKING = auto()
    FINITE_CHECK = auto()
    POISON = auto()


Plant = Callable[[Scene, Any], Blame]


class Damage(NamedTuple):
    plant: Plant
    needs: Need
    variants: int  # with int64 tensors
    repeats: bool  # whether one victim can take it in several places, and still be blamed as it says

    def __call__(self, scene: Scene, allocator: Allocator) -> Blame:
        return self.plant(scene, allocator)


def listed_in(catalogue: dict[str, Damage]) -> Callable[..., Callable[[Plant], Plant]]:
    def describe(needs: Need, variants: int = 1, repeats: bool = False) -> Callable[[Plant], Plant]:
        def add(plant: Plant) -> Plant:
            catalogue[plant.__name__] = Damage(plant, needs, variants, repeats)
            return plant

        return add

    return describe
