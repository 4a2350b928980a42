"""The damage that `faults` does to one step. Faults of a whole engine are the simulator's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from kvcanary import Canary, Reason, prefix_digest

from .batch_case import BatchCase
from .kv_layouts import KVLayout
from .stage import Stage


class Blame(NamedTuple):
    """A violation must have one of these reasons and slots, and this row unless it is None."""

    reasons: frozenset[Reason]
    slots: frozenset[int | None]
    row: int | None


class Scene(Stage):
    """A stage with a victim, a stranger of the same lengths after it, and then a padding request."""

    def __init__(self, case: BatchCase, layout: KVLayout, index: int, where: int, device: torch.device) -> None:
        super().__init__(case, layout, device)
        self.options |= {"track_allocations": True, "check_finite": True, "poison": True, "kv_audit_bytes": 1 << 40}
        self.index, self.rng = index, np.random.default_rng(where)
        self.victim, self.stranger = self.tensors._sequences[index], self.tensors._sequences[index + 1]
        prefix, window = self.victim.prefix_len, case.sliding_window
        self.read = range(max(0, prefix - window + 1) if window else 0, prefix)
        self.position = self.pick(self.read)
        self.slot = int(self.victim.slots[self.position])
        extend = len(self.victim.depths)
        self.new = self.pick(range(max(0, extend - window) if window and case.ring else 0, extend))
        self.token = self.victim.first_token + self.new
        self.write_slot = int(self.victim.slots[prefix + self.new])

    def pick(self, options: range) -> int:
        """The ends are where faults hide, so they get half of the draws."""
        return int(self.rng.choice([options[0], options[-1], *self.rng.choice(options, 2)]))

    def blame(self, *reasons: Reason, slot: int | None) -> Blame:
        return Blame(frozenset(reasons), frozenset([slot]), self.victim.row)

    def place(self, position: int) -> tuple[int, int]:
        """The table entry for a position, and the offset in its page."""
        return divmod(position % self.case.sliding_window if self.batch.ring else position, self.batch.page_size)  # type: ignore[operator]

    def set_entry(self, position: int, entry: int, *reasons: Reason) -> Blame:
        column, size = self.place(position)[0], self.batch.page_size
        self.batch.req_to_token[self.victim.row, column] = entry
        offsets = [offset for page, offset in map(self.place, self.read) if page == column]
        return Blame(frozenset(reasons), frozenset(entry * size + offset for offset in offsets), self.victim.row)

    def entry(self, row: int, position: int) -> int:
        return int(self.batch.req_to_token[row, self.place(position)[0]])

    def slots(self, *slots: int) -> torch.Tensor:
        return torch.tensor(slots, device=self.device)

    def edit_row(self, view: int, slot: int, edit: Callable[[torch.Tensor], Any]) -> None:
        """Change the bytes of one slot of one layer."""
        row = self.kv[view].read(self.slots(slot))
        edit(row.view(-1).view(torch.uint8))
        self.kv[view].write(self.slots(slot), row)


DAMAGE: dict[str, Callable[[Scene, Canary], Blame]] = {}
_FOREIGN = (Reason.BROKEN_CHAIN, Reason.WRONG_PREFIX, Reason.MISPLACED, Reason.UNWRITTEN)


def _damage(plant: Callable[[Scene, Canary], Blame]) -> Callable[[Scene, Canary], Blame]:
    DAMAGE[plant.__name__] = plant
    return plant


@_damage
def foreign_entry(scene: Scene, canary: Canary) -> Blame:
    return scene.set_entry(scene.position, scene.entry(scene.stranger.row, scene.position), *_FOREIGN)


@_damage
def swapped_entries(scene: Scene, canary: Canary) -> Blame:
    other = next(position for position in scene.read if scene.place(position)[0] != scene.place(scene.position)[0])
    entries = [scene.entry(scene.victim.row, position) for position in (scene.position, other)]
    first, second = scene.set_entry(scene.position, entries[1], *_FOREIGN), scene.set_entry(other, entries[0])
    return first._replace(slots=first.slots | second.slots)


@_damage
def dummy_entry(scene: Scene, canary: Canary) -> Blame:
    if scene.tensors.reserved_slots:
        return scene.set_entry(scene.position, 0, Reason.RESERVED_SLOT)
    return scene.set_entry(scene.position, -1, Reason.BAD_SLOT)


@_damage
def entry_out_of_range(scene: Scene, canary: Canary) -> Blame:
    entries = [scene.tensors.num_slots // scene.batch.page_size, -1, 2**31 - 1, -(2**31)]
    if scene.batch.req_to_token.dtype == torch.int64:
        entries.append(2**32 + scene.entry(scene.victim.row, scene.position))
    return scene.set_entry(scene.position, int(scene.rng.choice(entries)), Reason.BAD_SLOT)


@_damage
def bad_row(scene: Scene, canary: Canary) -> Blame:
    scene.batch.req_pool_indices[scene.index] = row = len(scene.batch.req_to_token)
    return Blame(frozenset([Reason.BAD_ROW]), frozenset([None]), row)


@_damage
def bad_length(scene: Scene, canary: Canary) -> Blame:
    lengths = (scene.batch.prefix_lens, scene.batch.extend_seq_lens)[scene.rng.integers(2)]
    lengths[scene.index] = int(scene.rng.choice([-1, 2**31 - 1]))
    return scene.blame(Reason.BAD_LENGTH, slot=None)


@_damage
def wrong_salt(scene: Scene, canary: Canary) -> Blame:
    victim = scene.victim
    scene.tensor("prefix_digests")[scene.index] = prefix_digest(victim.tokens[: victim.prefix_len], "another")
    return scene.blame(Reason.WRONG_PREFIX, slot=int(victim.slots[victim.prefix_len - 1]))


@_damage
def foreign_prefix(scene: Scene, canary: Canary) -> Blame:
    scene.batch.req_to_token[scene.victim.row] = scene.batch.req_to_token[scene.stranger.row]
    return scene.blame(Reason.WRONG_PREFIX, slot=int(scene.stranger.slots[scene.victim.prefix_len - 1]))


@_damage
def freed_slot(scene: Scene, canary: Canary) -> Blame:
    canary.free(scene.slots(scene.slot))
    return scene.blame(Reason.FREED, slot=scene.slot)


@_damage
def reallocated_slot(scene: Scene, canary: Canary) -> Blame:
    canary.free(scene.slots(scene.slot))
    canary.allocate(scene.slots(scene.slot))
    return scene.blame(Reason.UNWRITTEN, slot=scene.slot)


@_damage
def stolen_slot(scene: Scene, canary: Canary) -> Blame:
    scene.batch.out_cache_loc[scene.stranger.first_token] = scene.slot
    return scene.blame(Reason.MISPLACED, slot=scene.slot)


@_damage
def flipped_bit(scene: Scene, canary: Canary) -> Blame:
    view = scene.pick(range(len(scene.kv)))
    byte, bit = scene.pick(range(scene.kv[view].row_bytes)), scene.pick(range(8))
    scene.edit_row(view, scene.slot, lambda data: data[byte].bitwise_xor_(1 << bit))
    return scene.blame(Reason.KV_CHANGED, slot=scene.slot)


@_damage
def swapped_layers(scene: Scene, canary: Canary) -> Blame:
    slot = scene.slots(scene.slot)
    rows = [view.read(slot) for view in scene.kv[-2:]]
    for view, row in zip(scene.kv[-2:], reversed(rows), strict=True):
        view.write(slot, row)
    return scene.blame(Reason.KV_CHANGED, slot=scene.slot)


@_damage
def write_slot_out_of_range(scene: Scene, canary: Canary) -> Blame:
    scene.batch.out_cache_loc[scene.token] = scene.tensors.num_slots
    return scene.blame(Reason.BAD_WRITE_SLOT, slot=scene.tensors.num_slots)


@_damage
def write_slot_mismatch(scene: Scene, canary: Canary) -> Blame:
    slot = int(scene.rng.choice([-1, scene.stranger.slots[0]]))
    scene.batch.out_cache_loc[scene.token] = slot
    return scene.blame(Reason.WRITE_SLOT_MISMATCH, slot=slot)


@_damage
def write_conflict(scene: Scene, canary: Canary) -> Blame:
    """Both tables agree with the write slots, so only the read-back can tell. Either request may lose."""
    batch, position = scene.batch, scene.victim.prefix_len + scene.new
    column, size = scene.place(position)[0], batch.page_size
    ours, theirs = scene.entry(scene.victim.row, position), scene.entry(scene.stranger.row, position)
    batch.req_to_token[scene.stranger.row, column] = ours
    batch.out_cache_loc[batch.out_cache_loc // size == theirs] += (ours - theirs) * size
    return Blame(frozenset([Reason.WRITE_CONFLICT]), frozenset(range(ours * size, (ours + 1) * size)), None)


@_damage
def padding_write(scene: Scene, canary: Canary) -> Blame:
    scene.batch.out_cache_loc[scene.stranger.first_token + len(scene.stranger.depths)] = scene.slot
    return scene.blame(Reason.PADDING_WRITE, slot=scene.slot)._replace(row=None)


@_damage
def write_to_free(scene: Scene, canary: Canary) -> Blame:
    canary.free(scene.slots(scene.write_slot))
    return scene.blame(Reason.WRITE_TO_FREE, slot=scene.write_slot)


@_damage
def bad_parent(scene: Scene, canary: Canary) -> Blame:
    scene.tensor("parents")[scene.token] = int(scene.rng.choice([-2, scene.new]))
    return scene.blame(Reason.BAD_PARENT, slot=scene.write_slot)


@_damage
def wrong_position(scene: Scene, canary: Canary) -> Blame:
    scene.tensor("positions")[scene.token] += int(scene.rng.choice([-1, 1]))
    return scene.blame(Reason.WRONG_POSITION, slot=scene.write_slot)


@_damage
def wrong_token(scene: Scene, canary: Canary) -> Blame:
    scene.tensor("expected_tokens")[scene.token] = scene.batch.input_ids[scene.token] ^ (1 << scene.pick(range(1, 31)))
    return scene.blame(Reason.WRONG_TOKEN, slot=scene.write_slot)


@_damage
def non_finite(scene: Scene, canary: Canary) -> Blame:
    dtype = scene.kv[-1].tensor.dtype
    value = torch.tensor([scene.rng.choice([np.nan, np.inf, -np.inf])]).to(dtype)
    if value.float().isfinite():  # this type has no infinity
        value = torch.tensor([np.nan]).to(dtype)
    start = scene.pick(range(0, scene.kv[-1].row_bytes, dtype.itemsize))
    spoil = value.view(torch.uint8).to(scene.device)
    scene.after_forward = lambda: scene.edit_row(
        -1, scene.write_slot, lambda data: data[start:][: len(spoil)].copy_(spoil)
    )
    return scene.blame(Reason.NON_FINITE, slot=scene.write_slot)


@_damage
def skipped_write(scene: Scene, canary: Canary) -> Blame:
    slot = scene.slots(scene.write_slot)
    canary.free(slot)
    canary.allocate(slot)
    stale = scene.kv[-1].read(slot)
    scene.after_forward = lambda: scene.kv[-1].write(slot, stale)
    return scene.blame(Reason.KV_NOT_WRITTEN, slot=scene.write_slot)
