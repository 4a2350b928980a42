"""Damage that only the fuzzer does: a single flaw that one check alone can see, or a near miss that none may report."""

import functools
from typing import Protocol

import numpy as np
import torch

from kvcanary import Reason, records
from kvcanary.addressing import addressing_of
from kvcanary.records import CONTENT_MASK, POISON_RUN, POISON_WORD, State, blank_head, poison_words, signed

from .scene import Allocator, Blame, Damage, Need, Scene, listed_in

SUBTLE_DAMAGE: dict[str, Damage] = {}
_damage = listed_in(SUBTLE_DAMAGE)

# Each is missed by a comparison that lacks one half of a word, or its sign.
_BITS = (1, 1 << 32, -(1 << 63))
_HIGH = 1 << 32


class Records(Allocator, Protocol):
    """A canary's records, to be changed in place."""

    hot: np.ndarray
    cold: np.ndarray


# Records


def _before(scene: Scene, position: int) -> np.ndarray:
    return scene.victim.slots[scene.read.start : position]


def _set_state(canary: Records, slots: np.ndarray | int, state: State) -> None:
    canary.hot[slots, 0] = canary.hot[slots, 0] & CONTENT_MASK | blank_head(state)


@_damage(Need.LINK, variants=len(_BITS))
def spliced_prefix(scene: Scene, canary: Records) -> Blame:
    """All before the entry is another request's. So one link is broken, and the digest is still right."""
    position = max(scene.position, scene.read[1])
    canary.hot[_before(scene, position), 1] += scene.dice.choose(_BITS)
    slots = frozenset(scene.victim.slots[position - 1 : position + 1].tolist())
    return Blame(frozenset([Reason.BROKEN_CHAIN]), slots, scene.victim.row)


@_damage(Need.ENTRY, variants=3)
def misplaced_entry(scene: Scene, canary: Records) -> Blame:
    """It is of another position, and every link holds."""
    head = int(canary.hot[scene.slot, 0])
    canary.hot[scene.slot, 0] = moved = head ^ scene.dice.choose([1, 1 << 16, 1 << 29]) << 32
    was, now = records.mix(torch.tensor([head, moved]) & CONTENT_MASK).tolist()
    canary.hot[_before(scene, scene.position), 1] += signed(was - now)
    return scene.blame(Reason.MISPLACED, slot=scene.slot)


@_damage(Need.LINK, variants=18)
def foreign_runs(scene: Scene, canary: Records) -> Blame:
    """One to three breaks, and a last entry that is the request's own, another's, or free."""
    first, last = max(scene.position, scene.read[1]), scene.read[-1]
    gaps = scene.dice.choose([(), (1,), (2,), (1, 2), (last - first,), ((last - first) // 2, last - first)])
    for position in {min(first + gap, last) for gap in (0, *gaps)}:
        canary.hot[_before(scene, position), 1] += position
    if (ending := scene.dice.choose(["own", "foreign", "free"])) == "foreign":
        canary.hot[_before(scene, last + 1), 1] -= _HIGH
    elif ending == "free":
        _set_state(canary, int(scene.victim.slots[last]), State.FREE)
    reasons = frozenset([Reason.BROKEN_CHAIN, Reason.WRONG_PREFIX, Reason.FREED])
    return Blame(reasons, frozenset(_before(scene, last + 1).tolist()), scene.victim.row)


@_damage(Need.ENTRY)
def many_flaws(scene: Scene, canary: Records) -> Blame:
    """The entry is free, and half of those after it are wrong in some way. A report counts each way."""
    later = scene.victim.slots[scene.position + 1 : scene.read.stop]
    flaws = np.random.default_rng(scene.position).integers(0, 10, len(later))
    for number, state in enumerate((State.UNWRITTEN, State.FREE, State.RESERVED)):
        _set_state(canary, later[flaws == number], state)
    canary.hot[later[flaws == 3], 0] ^= _HIGH
    canary.hot[later[flaws == 4], 1] ^= 1
    _set_state(canary, scene.slot, State.FREE)
    return scene.blame(Reason.FREED, slot=scene.slot)


@_damage(Need.ENTRY | Need.KV, variants=len(_BITS) + 2, repeats=True)
def wrong_fingerprint(scene: Scene, canary: Records) -> Blame:
    recorded = int(canary.cold[scene.slot, 0])
    canary.cold[scene.slot, 0] = scene.dice.choose([*(recorded ^ bit for bit in _BITS), 1, _HIGH])
    return scene.blame(Reason.KV_CHANGED, slot=scene.slot)


@_damage(Need.ENTRY | Need.KV, repeats=True)
def no_fingerprint(scene: Scene, canary: Records) -> Blame:
    canary.cold[scene.slot, 0] = 0
    return scene.harmless()


# Values at a limit, or that are right in their low 32 bits


@_damage(Need.NOTHING, variants=3)
def huge_row(scene: Scene, canary: Allocator) -> Blame:
    row = scene.fitting("req_pool_indices", 2**31 - 1, scene.victim.row + _HIGH, 2**63 - 1)
    scene.batch.req_pool_indices[scene.index] = row
    return Blame(frozenset([Reason.BAD_ROW]), frozenset([None]), row)


@_damage(Need.TOKEN, variants=3)
def negative_row(scene: Scene, canary: Allocator) -> Blame:
    """The request becomes padding, which still has its write slots."""
    scene.batch.req_pool_indices[scene.index] = scene.fitting("req_pool_indices", -1, -2, scene.victim.row - _HIGH)
    return Blame(frozenset([Reason.PADDING_WRITE]), frozenset(scene.victim.slots.tolist()), None)


@_damage(Need.NOTHING, variants=3)
def huge_prefix_len(scene: Scene, canary: Allocator) -> Blame:
    prefix = int(scene.batch.prefix_lens[scene.index])
    scene.batch.prefix_lens[scene.index] = scene.fitting(
        "prefix_lens", addressing_of(scene.batch).longest + 1, prefix + _HIGH, prefix - _HIGH
    )
    return scene.blame(Reason.BAD_LENGTH, slot=None)


@_damage(Need.NOTHING, variants=4)
def huge_extend_len(scene: Scene, canary: Allocator) -> Blame:
    """One more than the token tensors or the table have room for, or wrong in its high half."""
    batch, extend = scene.batch, len(scene.victim.depths)
    rooms = (
        len(batch.input_ids) - scene.victim.first_token,
        addressing_of(scene.batch).longest - int(batch.prefix_lens[scene.index]),
    )
    length = scene.fitting("extend_seq_lens", extend - _HIGH, rooms[0] + 1, rooms[1] + 1, extend + _HIGH)
    batch.extend_seq_lens[scene.index] = length
    return scene.blame(Reason.BAD_LENGTH, slot=None)


@_damage(Need.ENTRY, variants=3)
def wrapping_entry(scene: Scene, canary: Allocator) -> Blame:
    """It names the right slots, or nearly, modulo 2^32."""
    entry, lap = scene.entry(scene.victim.row, scene.position), -(-_HIGH // scene.batch.page_size)
    wrapping = scene.fitting("req_to_token", entry + lap, entry - _HIGH, entry - 2**31)
    return scene.set_entry(scene.position, wrapping, Reason.BAD_SLOT)


@_damage(Need.ENTRY)
def cut_page(scene: Scene, canary: Allocator) -> Blame:
    """The pool ends in this page, or just before it."""
    entry = scene.stage.tensors.num_slots // scene.batch.page_size
    return scene.set_entry(scene.position, entry, Reason.BAD_SLOT, Reason.UNWRITTEN)


@_damage(Need.ENTRY | Need.DIGEST, variants=len(_BITS) + 3)
def wrong_digest(scene: Scene, canary: Allocator) -> Blame:
    digests = scene.stage.tensor("prefix_digests")
    digests[scene.index] = scene.dice.choose([*(int(digests[scene.index]) ^ bit for bit in _BITS), 1, -1, _HIGH])
    return scene.blame(Reason.WRONG_PREFIX, slot=int(scene.victim.slots[scene.read[-1]]))


@_damage(Need.TOKEN | Need.PLAIN_TABLE, variants=4)
def huge_write_slot(scene: Scene, canary: Allocator) -> Blame:
    slot = scene.fitting("out_cache_loc", 2**31 - 1, -2, scene.write_slot + _HIGH, scene.write_slot - _HIGH)
    scene.batch.out_cache_loc[scene.token] = slot
    return scene.blame(Reason.BAD_WRITE_SLOT if slot > 0 else Reason.WRITE_SLOT_MISMATCH, slot=slot)


@_damage(Need.TOKEN | Need.PLAIN_TABLE | Need.SLOT_TABLE, variants=12)
def dummy_write(scene: Scene, canary: Allocator) -> Blame:
    """A token is dropped if both its entry and its write slot are dummies, and mismatched if only one is."""
    dummies = (-1, 0 if scene.stage.tensors.reserved_slots else -3)
    slot = scene.dice.choose([*dummies, scene.write_slot])
    entry = scene.dice.choose([*dummies, scene.stage.tensors.num_slots, scene.stage.used.start])
    scene.stage.table[scene.victim.row, scene.victim.prefix_len + scene.new] = entry
    scene.batch.out_cache_loc[scene.token] = slot
    if entry == slot or (slot in dummies and entry in dummies):
        return scene.harmless()
    return scene.blame(Reason.WRITE_SLOT_MISMATCH, slot=slot)


@_damage(Need.TOKEN, variants=3, repeats=True)
def huge_position(scene: Scene, canary: Allocator) -> Blame:
    scene.stage.tensor("positions")[scene.token] += scene.fitting("positions", 1 << 16, _HIGH, -_HIGH)
    return scene.blame(Reason.WRONG_POSITION, slot=scene.write_slot)


@_damage(Need.TOKEN | Need.TREE, variants=4)
def huge_parent(scene: Scene, canary: Allocator) -> Blame:
    parents = (scene.new + 1, -(2**31), scene.new - 1 + _HIGH, scene.new - 1 - _HIGH)
    scene.stage.tensor("parents")[scene.token] = scene.fitting("parents", *parents)
    return scene.blame(Reason.BAD_PARENT, slot=scene.write_slot)


@_damage(Need.TOKEN, variants=5, repeats=True)
def odd_token(scene: Scene, canary: Allocator) -> Blame:
    """It differs in the first or last bit that counts, or is close to the -1 that means unknown."""
    scene.batch.input_ids[scene.token] = 6
    expected = scene.fitting("expected_tokens", 7, 6 - 2**31, 0, -2, _HIGH - 1)
    scene.stage.tensor("expected_tokens")[scene.token] = expected
    return scene.blame(Reason.WRONG_TOKEN, slot=scene.write_slot)


@_damage(Need.TOKEN, variants=3, repeats=True)
def high_token(scene: Scene, canary: Allocator) -> Blame:
    """Tokens count modulo 2^32."""
    scene.batch.input_ids[scene.token] += scene.fitting("input_ids", _HIGH, -_HIGH, 0)
    return scene.harmless()


# New KV


@functools.cache
def _near_infinity(dtype: torch.dtype, finite: bool) -> list[bytes]:
    """Among NaNs, infinities, and what differs from them by one or in one bit."""
    size = dtype.itemsize

    def is_finite(value: int) -> bool:
        return bool(
            torch.tensor(list(value.to_bytes(size, "little")), dtype=torch.uint8).view(dtype).float().isfinite()
        )

    top = 1 << (8 * size - 1)
    ones = [[sign + top - (1 << low) for low in range(8 * size)] for sign in (0, top)]
    ends = {bad[end] for run in ones if (bad := [value for value in run if not is_finite(value)]) for end in (0, -1)}
    near = {(value + step) % (2 * top) for value in ends for step in (-1, 0, 1)}
    near |= {value ^ (1 << bit) for value in ends for bit in range(8 * size)}
    return [value.to_bytes(size, "little") for value in sorted(near) if is_finite(value) == finite]


def _put_near_infinity(scene: Scene, finite: bool) -> None:
    dtype = scene.view.tensor.dtype
    start = scene.dice.pick("byte", range(0, scene.view.row_bytes, dtype.itemsize))
    scene.overwrite(start, scene.dice.choose(_near_infinity(dtype, finite)))


@_damage(Need.TOKEN | Need.FLOATS | Need.FINITE_CHECK, repeats=True)
def odd_nan(scene: Scene, canary: Allocator) -> Blame:
    """Its variants depend on the dtype, and are gone through by repeating it."""
    _put_near_infinity(scene, finite=False)
    return scene.blame(Reason.NON_FINITE, slot=scene.write_slot)


@_damage(Need.TOKEN | Need.FLOATS, repeats=True)
def nearly_non_finite(scene: Scene, canary: Allocator) -> Blame:
    _put_near_infinity(scene, finite=True)
    return scene.harmless()


@_damage(Need.TOKEN | Need.WORDS | Need.POISON, repeats=True)
def poison_run(scene: Scene, canary: Allocator) -> Blame:
    searched = poison_words(scene.view.row_bytes)
    start = scene.dice.pick("byte", range(0, 4 * searched, 4 * POISON_RUN))
    scene.overwrite(start, POISON_WORD.to_bytes(4, "little") * min(searched, POISON_RUN))
    return scene.blame(Reason.KV_NOT_WRITTEN, slot=scene.write_slot)


@_damage(Need.TOKEN | Need.WORDS, variants=4 * POISON_RUN, repeats=True)
def nearly_poison(scene: Scene, canary: Allocator) -> Blame:
    """The row is poison, but for one bit in each aligned run."""
    size, searched = scene.view.row_bytes, poison_words(scene.view.row_bytes)
    run, byte = 4 * min(searched, POISON_RUN), scene.dice.choose(range(4 * POISON_RUN))
    row = bytearray(POISON_WORD.to_bytes(4, "little") * -(-size // 4))[:size]
    for number, start in enumerate(range(0, 4 * searched, run)):
        row[start + (byte + 4 * number) % run] ^= 1
    scene.overwrite(0, bytes(row))
    return scene.harmless()


@_damage(Need.TOKEN | Need.WORDS | Need.PLAIN_TABLE | Need.POISON | Need.TRACKING)
def skipped_first_write(scene: Scene, canary: Allocator) -> Blame:
    """The slot has never been freed, so only the step's own poison shows it."""
    scene.stage.skipped_writes.append((scene.layer, scene.write_slot))
    return scene.blame(Reason.KV_NOT_WRITTEN, slot=scene.write_slot)


@_damage(Need.TOKEN | Need.KV | Need.PLAIN_TABLE, variants=5)
def filled_early(scene: Scene, canary: Records) -> Blame:
    """The slot has had a use, or got its KV ahead of the step, which must not poison it."""
    scene.stage.skipped_writes += [(layer, scene.write_slot) for layer in range(len(scene.kv))]
    if (sign := scene.dice.choose(["fingerprint", "live", "writer", "late writer", "high half"])) == "live":
        _set_state(canary, scene.write_slot, State.LIVE)
    else:
        canary.cold[scene.write_slot, int("writer" in sign)] ^= _HIGH if " " in sign else 1
    return scene.harmless()


@_damage(Need.FLOATS, variants=2, repeats=True)
def unowned_nan(scene: Scene, canary: Allocator) -> Blame:
    """In the rest of the request's last page, or in a reserved slot. It is reported, but against no request."""
    last, size = int(scene.victim.slots[-1:].sum()), scene.batch.page_size
    tail = range(last + 1, last + 1 + -len(scene.victim.slots) % size * (not scene.batch.ring))
    if slots := scene.dice.choose([tail, range(len(scene.stage.tensors.reserved_slots))]):
        nan = np.frombuffer(_near_infinity(scene.view.tensor.dtype, False)[0], dtype=np.uint8)
        scene.edits.append(
            (scene.layer, scene.dice.pick("entry", slots), lambda row: np.put(row, range(len(nan)), nan))
        )
    return scene.harmless()
