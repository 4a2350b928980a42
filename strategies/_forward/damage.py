"""The damage that `faults` does to one step. Faults of a whole engine are the simulator's.

Saved cases hold the seed of their dice, so no kind here may change its choices or their order.
"""

import numpy as np
import torch

from kvcanary import Reason, prefix_digest

from .scene import Allocator, Blame, Damage, Need, Scene, listed_in

DAMAGE: dict[str, Damage] = {}
_damage = listed_in(DAMAGE)
_FOREIGN = (Reason.BROKEN_CHAIN, Reason.WRONG_PREFIX, Reason.MISPLACED, Reason.UNWRITTEN)


@_damage(Need.PAGES | Need.DIGEST | Need.STRANGER)
def foreign_entry(scene: Scene, canary: Allocator) -> Blame:
    return scene.set_entry(scene.position, scene.entry(scene.stranger.row, scene.position), *_FOREIGN)


@_damage(Need.PAGES | Need.DIGEST)
def swapped_entries(scene: Scene, canary: Allocator) -> Blame:
    other = next(position for position in scene.read if scene.place(position)[0] != scene.place(scene.position)[0])
    entries = [scene.entry(scene.victim.row, position) for position in (scene.position, other)]
    first, second = scene.set_entry(scene.position, entries[1], *_FOREIGN), scene.set_entry(other, entries[0])
    return first._replace(slots=first.slots | second.slots)


@_damage(Need.ENTRY)
def dummy_entry(scene: Scene, canary: Allocator) -> Blame:
    if scene.stage.tensors.reserved_slots:
        return scene.set_entry(scene.position, 0, Reason.RESERVED_SLOT)
    return scene.set_entry(scene.position, -1, Reason.BAD_SLOT)


@_damage(Need.ENTRY, variants=5, repeats=True)
def entry_out_of_range(scene: Scene, canary: Allocator) -> Blame:
    entries = [-(-scene.stage.tensors.num_slots // scene.batch.page_size), -1, 2**31 - 1, -(2**31)]
    if scene.batch.req_to_token.dtype == torch.int64:
        entries.append(2**32 + scene.entry(scene.victim.row, scene.position))
    return scene.set_entry(scene.position, int(scene.dice.choose(entries)), Reason.BAD_SLOT)


@_damage(Need.NOTHING)
def bad_row(scene: Scene, canary: Allocator) -> Blame:
    scene.batch.req_pool_indices[scene.index] = row = len(scene.batch.req_to_token)
    return Blame(frozenset([Reason.BAD_ROW]), frozenset([None]), row)


@_damage(Need.NOTHING, variants=4)
def bad_length(scene: Scene, canary: Allocator) -> Blame:
    lengths = (scene.batch.prefix_lens, scene.batch.extend_seq_lens)[scene.dice.choose([0, 1])]
    lengths[scene.index] = int(scene.dice.choose([-1, 2**31 - 1]))
    return scene.blame(Reason.BAD_LENGTH, slot=None)


@_damage(Need.ENTRY | Need.DIGEST)
def wrong_salt(scene: Scene, canary: Allocator) -> Blame:
    victim = scene.victim
    scene.stage.tensor("prefix_digests")[scene.index] = prefix_digest(victim.tokens[: victim.prefix_len], "another")
    return scene.blame(Reason.WRONG_PREFIX, slot=int(victim.slots[victim.prefix_len - 1]))


@_damage(Need.ENTRY | Need.DIGEST | Need.STRANGER)
def foreign_prefix(scene: Scene, canary: Allocator) -> Blame:
    scene.stage.table[scene.victim.row] = scene.stage.table[scene.stranger.row]
    return scene.blame(Reason.WRONG_PREFIX, slot=int(scene.stranger.slots[scene.victim.prefix_len - 1]))


@_damage(Need.ENTRY, repeats=True)
def freed_slot(scene: Scene, canary: Allocator) -> Blame:
    canary.free(scene.slots(scene.slot))
    return scene.blame(Reason.FREED, slot=scene.slot)


@_damage(Need.ENTRY, repeats=True)
def reallocated_slot(scene: Scene, canary: Allocator) -> Blame:
    canary.free(scene.slots(scene.slot))
    canary.allocate(scene.slots(scene.slot))
    return scene.blame(Reason.UNWRITTEN, slot=scene.slot)


@_damage(Need.ENTRY | Need.TOKEN | Need.CULPRIT | Need.PLAIN_TABLE)
def stolen_slot(scene: Scene, canary: Allocator) -> Blame:
    scene.batch.out_cache_loc[scene.stranger.first_token] = scene.slot
    return scene.blame(Reason.MISPLACED, slot=scene.slot)


@_damage(Need.ENTRY | Need.KV, variants=8, repeats=True)
def flipped_bit(scene: Scene, canary: Allocator) -> Blame:
    layer = scene.dice.pick("layer", range(len(scene.kv)))
    byte, bit = scene.dice.pick("byte", range(scene.kv[layer].row_bytes)), scene.dice.pick("bit", range(8))
    scene.flip(layer, scene.slot, byte, bit)
    return scene.blame(Reason.KV_CHANGED, slot=scene.slot)


@_damage(Need.ENTRY | Need.LIKE_LAYERS)
def swapped_layers(scene: Scene, canary: Allocator) -> Blame:
    slot = scene.slots(scene.slot)
    rows = [view.read(slot) for view in scene.kv[-2:]]
    for view, row in zip(scene.kv[-2:], reversed(rows), strict=True):
        view.write(slot, row)
    return scene.blame(Reason.KV_CHANGED, slot=scene.slot)


@_damage(Need.TOKEN, repeats=True)
def write_slot_out_of_range(scene: Scene, canary: Allocator) -> Blame:
    scene.batch.out_cache_loc[scene.token] = scene.stage.tensors.num_slots
    return scene.blame(Reason.BAD_WRITE_SLOT, slot=scene.stage.tensors.num_slots)


@_damage(Need.ENTRY | Need.TOKEN | Need.CULPRIT | Need.PLAIN_TABLE, variants=2)
def write_slot_mismatch(scene: Scene, canary: Allocator) -> Blame:
    slot = int(scene.dice.choose([-1, scene.stranger.slots[0]]))
    scene.batch.out_cache_loc[scene.token] = slot
    return scene.blame(Reason.WRITE_SLOT_MISMATCH, slot=slot)


@_damage(Need.TOKEN | Need.DIGEST | Need.CULPRIT)
def write_conflict(scene: Scene, canary: Allocator) -> Blame:
    """Both tables agree with the write slots, so only the read-back can tell. Either request may lose."""
    batch, position = scene.batch, scene.victim.prefix_len + scene.new
    column, size = scene.place(position)[0], batch.page_size
    ours, theirs = scene.entry(scene.victim.row, position), scene.entry(scene.stranger.row, position)
    scene.stage.table[scene.stranger.row, column] = ours
    batch.out_cache_loc[batch.out_cache_loc // size == theirs] += (ours - theirs) * size
    return Blame(frozenset([Reason.WRITE_CONFLICT]), frozenset(range(ours * size, (ours + 1) * size)), None)


@_damage(Need.ENTRY | Need.TOKEN | Need.CULPRIT)
def padding_write(scene: Scene, canary: Allocator) -> Blame:
    scene.batch.out_cache_loc[scene.stranger.first_token + len(scene.stranger.depths)] = scene.slot
    return scene.blame(Reason.PADDING_WRITE, slot=scene.slot)._replace(row=None)


@_damage(Need.TOKEN | Need.TRACKING, repeats=True)
def write_to_free(scene: Scene, canary: Allocator) -> Blame:
    canary.free(scene.slots(scene.write_slot))
    return scene.blame(Reason.WRITE_TO_FREE, slot=scene.write_slot)


@_damage(Need.TOKEN | Need.TREE, variants=2)
def bad_parent(scene: Scene, canary: Allocator) -> Blame:
    scene.stage.tensor("parents")[scene.token] = int(scene.dice.choose([-2, scene.new]))
    return scene.blame(Reason.BAD_PARENT, slot=scene.write_slot)


@_damage(Need.TOKEN, variants=2, repeats=True)
def wrong_position(scene: Scene, canary: Allocator) -> Blame:
    scene.stage.tensor("positions")[scene.token] += int(scene.dice.choose([-1, 1]))
    return scene.blame(Reason.WRONG_POSITION, slot=scene.write_slot)


@_damage(Need.TOKEN, variants=30, repeats=True)
def wrong_token(scene: Scene, canary: Allocator) -> Blame:
    bit = scene.dice.pick("bit", range(1, 31))
    scene.stage.tensor("expected_tokens")[scene.token] = scene.batch.input_ids[scene.token] ^ (1 << bit)
    return scene.blame(Reason.WRONG_TOKEN, slot=scene.write_slot)


@_damage(Need.TOKEN | Need.FLOATS | Need.FINITE_CHECK, variants=3, repeats=True)
def non_finite(scene: Scene, canary: Allocator) -> Blame:
    dtype = scene.view.tensor.dtype
    value = torch.tensor([scene.dice.choose([np.nan, np.inf, -np.inf])]).to(dtype)
    if value.float().isfinite():  # this type has no infinity
        value = torch.tensor([np.nan]).to(dtype)
    start = scene.dice.pick("byte", range(0, scene.view.row_bytes, dtype.itemsize))
    scene.overwrite(start, bytes(value.view(torch.uint8).tolist()))
    return scene.blame(Reason.NON_FINITE, slot=scene.write_slot)


@_damage(Need.TOKEN | Need.WORDS | Need.POISON)
def skipped_write(scene: Scene, canary: Allocator) -> Blame:
    slot = scene.slots(scene.write_slot)
    canary.free(slot)
    canary.allocate(slot)
    scene.stage.skipped_writes.append((scene.layer, scene.write_slot))
    return scene.blame(Reason.KV_NOT_WRITTEN, slot=scene.write_slot)
