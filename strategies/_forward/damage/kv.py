"""Damage to KV bytes and their fingerprints, and near misses that no check may report."""

import functools

import numpy as np
import torch

from kvcanary import Reason
from kvcanary.records import POISON_RUN, POISON_WORD, State, poison_words

from .registry import Blame, Need, damage
from .victim import BITS, HIGH, Victim, put

_POISON = POISON_WORD.to_bytes(4, "little")
_FINGERPRINT, _WRITER = 0, 1  # the words of a cold record


# KV that is read


@damage(Need.ENTRY | Need.KV, variants=8, repeats=True, public=True)
def flipped_bit(victim: Victim) -> Blame:
    byte, mask = victim.aimed_byte(), np.uint8(1 << victim.choose(range(8)))
    victim.edit(victim.layer, victim.slot, lambda row: np.bitwise_xor.at(row, byte, mask))
    return victim.blame(Reason.KV_CHANGED, slot=victim.slot)


@damage(Need.ENTRY | Need.LIKE_LAYERS, public=True)
def swapped_layers(victim: Victim) -> Blame:
    last = len(victim.kv) - 1
    for source, target in ((last, last - 1), (last - 1, last)):
        victim.edit(target, victim.slot, put(0, victim.step.pool.row_bytes(source, victim.slot)))
    return victim.blame(Reason.KV_CHANGED, slot=victim.slot)


@damage(Need.ENTRY | Need.KV, variants=len(BITS) + 2, repeats=True)
def wrong_fingerprint(victim: Victim) -> Blame:
    recorded = int(victim.cold[victim.slot, _FINGERPRINT])
    victim.cold[victim.slot, _FINGERPRINT] = victim.choose([*(recorded ^ bit for bit in BITS), 1, HIGH])
    return victim.blame(Reason.KV_CHANGED, slot=victim.slot)


@damage(Need.ENTRY | Need.KV, repeats=True)
def no_fingerprint(victim: Victim) -> Blame:
    victim.cold[victim.slot, _FINGERPRINT] = 0
    return victim.harmless()


# NaN and infinity


@functools.cache
def _near_infinity(dtype: torch.dtype, finite: bool) -> list[bytes]:
    """Among NaNs, infinities, and what differs from them by one or in one bit."""
    size = dtype.itemsize

    def is_finite(value: int) -> bool:
        data = torch.tensor(list(value.to_bytes(size, "little")), dtype=torch.uint8)
        return bool(data.view(dtype).float().isfinite())

    top, ends = 1 << (8 * size - 1), set()
    for sign in (0, top):
        leading_ones = [sign + top - (1 << low) for low in range(8 * size)]
        bad = [value for value in leading_ones if not is_finite(value)]
        ends.update(bad[:1] + bad[-1:])
    near = {(value + step) % (2 * top) for value in ends for step in (-1, 0, 1)}
    near |= {value ^ (1 << bit) for value in ends for bit in range(8 * size)}
    return [value.to_bytes(size, "little") for value in sorted(near) if is_finite(value) == finite]


def _overwrite_an_element(victim: Victim, data: bytes) -> None:
    victim.overwrite(victim.aimed_byte(step=len(data)), data)


@damage(Need.TOKEN | Need.FLOATS | Need.FINITE_CHECK, variants=3, repeats=True, public=True)
def non_finite(victim: Victim) -> Blame:
    value = torch.tensor([victim.choose([np.nan, np.inf, -np.inf])]).to(victim.view.dtype)
    if value.float().isfinite():  # This type has no infinity.
        value = torch.tensor([np.nan]).to(victim.view.dtype)
    _overwrite_an_element(victim, bytes(value.view(torch.uint8).tolist()))
    return victim.blame(Reason.NON_FINITE, slot=victim.write_slot)


@damage(Need.TOKEN | Need.FLOATS | Need.FINITE_CHECK, repeats=True)
def odd_nan(victim: Victim) -> Blame:
    """Its variants depend on the dtype, and are gone through by repeating it."""
    _overwrite_an_element(victim, victim.choose(_near_infinity(victim.view.dtype, finite=False)))
    return victim.blame(Reason.NON_FINITE, slot=victim.write_slot)


@damage(Need.TOKEN | Need.FLOATS, repeats=True)
def nearly_non_finite(victim: Victim) -> Blame:
    _overwrite_an_element(victim, victim.choose(_near_infinity(victim.view.dtype, finite=True)))
    return victim.harmless()


@damage(Need.FLOATS | Need.TABLE, variants=2, repeats=True)
def unowned_nan(victim: Victim) -> Blame:
    """In the rest of the request's last page, or in a reserved slot. If that is reported, it is against no request."""
    own, tail = victim.request.slots, range(0)
    if len(own) and not victim.batch.ring:
        tail = range(own[-1] + 1, own[-1] + 1 + -len(own) % victim.batch.page_size)
    if slots := victim.choose([tail, range(len(victim.tensors.reserved_slots))]):
        nan = _near_infinity(victim.view.dtype, finite=False)[0]
        victim.edit(victim.layer, slots[victim.aim.place % len(slots)], put(0, nan))
    return victim.harmless()


# Writes that are missing


@damage(Need.TOKEN | Need.WORDS | Need.POISON, public=True)
def skipped_write(victim: Victim) -> Blame:
    victim.free(victim.write_slot)
    victim.allocate(victim.write_slot)
    victim.skip_write(victim.layer)
    return victim.blame(Reason.KV_NOT_WRITTEN, slot=victim.write_slot)


@damage(Need.TOKEN | Need.WORDS | Need.NO_RING | Need.POISON | Need.TRACKING)
def skipped_first_write(victim: Victim) -> Blame:
    """The slot has never been freed, so only the step's own poison shows it."""
    victim.skip_write(victim.layer)
    return victim.blame(Reason.KV_NOT_WRITTEN, slot=victim.write_slot)


@damage(Need.TOKEN | Need.WORDS | Need.POISON, repeats=True)
def poison_run(victim: Victim) -> Blame:
    searched = poison_words(victim.view.row_bytes)
    victim.overwrite(victim.aimed_byte(step=4 * POISON_RUN, end=4 * searched), _POISON * min(searched, POISON_RUN))
    return victim.blame(Reason.KV_NOT_WRITTEN, slot=victim.write_slot)


@damage(Need.TOKEN | Need.WORDS, variants=4 * POISON_RUN, repeats=True)
def nearly_poison(victim: Victim) -> Blame:
    """The row is poison, but for one bit in each aligned run."""
    size, searched = victim.view.row_bytes, poison_words(victim.view.row_bytes)
    run, byte = 4 * min(searched, POISON_RUN), victim.choose(range(4 * POISON_RUN))
    row = bytearray(_POISON * -(-size // 4))[:size]
    for number, start in enumerate(range(0, 4 * searched, run)):
        row[start + (byte + 4 * number) % run] ^= 1
    victim.overwrite(0, bytes(row))
    return victim.harmless()


@damage(Need.TOKEN | Need.KV | Need.NO_RING, variants=5)
def filled_early(victim: Victim) -> Blame:
    """One bit of its record says that the slot has had a use or got its KV early, so the step must not poison it."""
    for layer in range(len(victim.kv)):
        victim.skip_write(layer)
    sign = victim.choose([(_FINGERPRINT, 1), None, (_WRITER, 1), (_WRITER, HIGH), (_FINGERPRINT, HIGH)])
    if sign is None:
        victim.set_state(victim.write_slot, State.LIVE)
    else:
        word, bit = sign
        victim.cold[victim.write_slot, word] ^= bit
    return victim.harmless()
