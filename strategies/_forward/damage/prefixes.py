"""Damage to what a request reads: its entries in the table, its digest, and the records of its slots."""

import numpy as np
import torch

from kvcanary import Reason, prefix_digest, records
from kvcanary.records import CONTENT_MASK, State, signed

from .registry import Blame, Need, damage
from .victim import BITS, HIGH, Victim

_FOREIGN = (Reason.BROKEN_CHAIN, Reason.WRONG_PREFIX, Reason.MISPLACED, Reason.UNWRITTEN)


# Entries of the table


@damage(Need.PAGES | Need.DIGEST | Need.STRANGER | Need.TABLE, public=True)
def foreign_entry(victim: Victim) -> Blame:
    return victim.set_entry(victim.position, victim.entry(victim.stranger.row, victim.position), *_FOREIGN)


@damage(Need.PAGES | Need.DIGEST | Need.TABLE, public=True)
def swapped_entries(victim: Victim) -> Blame:
    other = next(position for position in victim.run if victim.column(position) != victim.column(victim.position))
    ours, theirs = (victim.entry(victim.request.row, position) for position in (victim.position, other))
    first, second = victim.set_entry(victim.position, theirs, *_FOREIGN), victim.set_entry(other, ours)
    return first._replace(slots=first.slots | second.slots)


@damage(Need.ENTRY | Need.TABLE, public=True)
def dummy_entry(victim: Victim) -> Blame:
    if victim.tensors.reserved_slots:
        return victim.set_entry(victim.position, 0, Reason.RESERVED_SLOT)
    return victim.set_entry(victim.position, -1, Reason.BAD_SLOT)


@damage(Need.ENTRY | Need.TABLE, variants=5, repeats=True, public=True)
def entry_out_of_range(victim: Victim) -> Blame:
    first_outside = -(-victim.tensors.num_slots // victim.batch.page_size)
    wrapping = HIGH + victim.entry(victim.request.row, victim.position)
    entry = victim.choose_fitting("req_to_token", first_outside, -1, 2**31 - 1, -(2**31), wrapping)
    return victim.set_entry(victim.position, entry, Reason.BAD_SLOT)


@damage(Need.ENTRY | Need.TABLE, variants=3)
def wrapping_entry(victim: Victim) -> Blame:
    """It names the right slots, or nearly, modulo 2^32."""
    entry, lap = victim.entry(victim.request.row, victim.position), -(-HIGH // victim.batch.page_size)
    wrapping = victim.choose_fitting("req_to_token", entry + lap, entry - HIGH, entry - 2**31)
    return victim.set_entry(victim.position, wrapping, Reason.BAD_SLOT)


@damage(Need.ENTRY | Need.TABLE)
def cut_page(victim: Victim) -> Blame:
    """The pool ends in this page, or just before it."""
    entry = victim.tensors.num_slots // victim.batch.page_size
    return victim.set_entry(victim.position, entry, Reason.BAD_SLOT, Reason.UNWRITTEN)


# Whose prefix it is


def _last_slot(victim: Victim) -> int:
    return int(victim.request.slots[victim.request.prefix_len - 1])


@damage(Need.ENTRY | Need.DIGEST, public=True)
def wrong_salt(victim: Victim) -> Blame:
    request = victim.request
    victim.batch.prefix_digests[victim.index] = prefix_digest(request.tokens[: request.prefix_len], "another")
    return victim.blame(Reason.WRONG_PREFIX, slot=_last_slot(victim))


@damage(Need.ENTRY | Need.DIGEST, variants=len(BITS) + 3)
def wrong_digest(victim: Victim) -> Blame:
    digests = victim.batch.prefix_digests
    digests[victim.index] = victim.choose([*(int(digests[victim.index]) ^ bit for bit in BITS), 1, -1, HIGH])
    return victim.blame(Reason.WRONG_PREFIX, slot=_last_slot(victim))


@damage(Need.ENTRY | Need.DIGEST | Need.STRANGER | Need.TABLE, public=True)
def foreign_prefix(victim: Victim) -> Blame:
    victim.table[victim.request.row] = victim.table[victim.stranger.row]
    return victim.blame(Reason.WRONG_PREFIX, slot=int(victim.stranger.slots[victim.request.prefix_len - 1]))


# The lifetimes of its slots


@damage(Need.ENTRY, repeats=True, public=True)
def freed_slot(victim: Victim) -> Blame:
    victim.free(victim.slot)
    return victim.blame(Reason.FREED, slot=victim.slot)


@damage(Need.ENTRY, repeats=True, public=True)
def reallocated_slot(victim: Victim) -> Blame:
    victim.free(victim.slot)
    victim.allocate(victim.slot)
    return victim.blame(Reason.UNWRITTEN, slot=victim.slot)


@damage(Need.ENTRY | Need.TOKEN | Need.CULPRIT | Need.NO_RING, public=True)
def stolen_slot(victim: Victim) -> Blame:
    victim.batch.out_cache_loc[victim.stranger.first_token] = victim.slot
    return victim.blame(Reason.MISPLACED, slot=victim.slot)


# Records. Each of these is a flaw that one term of a check alone can see.


def _slots_before(victim: Victim, position: int) -> np.ndarray:
    return victim.request.slots[victim.run.start : position]


@damage(Need.LINK, variants=len(BITS))
def spliced_prefix(victim: Victim) -> Blame:
    """All before the entry is another request's. So one link is broken, and the digest is still right."""
    position = max(victim.position, victim.run[1])
    victim.hot[_slots_before(victim, position), 1] += victim.choose(BITS)
    both_ends = frozenset(victim.request.slots[position - 1 : position + 1].tolist())
    return Blame(frozenset([Reason.BROKEN_CHAIN]), both_ends, victim.row)


@damage(Need.ENTRY, variants=3)
def misplaced_entry(victim: Victim) -> Blame:
    """It is of another position, and every link holds."""
    head = int(victim.hot[victim.slot, 0])
    victim.hot[victim.slot, 0] = moved = head ^ victim.choose([1, 1 << 16, 1 << 29]) << 32
    was, now = records.mix(torch.tensor([head, moved]) & CONTENT_MASK).tolist()
    victim.hot[_slots_before(victim, victim.position), 1] += signed(was - now)
    return victim.blame(Reason.MISPLACED, slot=victim.slot)


@damage(Need.LINK, variants=18)
def foreign_runs(victim: Victim) -> Blame:
    """One to three breaks, and a last entry that is the request's own, another's, or free."""
    first, last = max(victim.position, victim.run[1]), victim.run[-1]
    gaps = victim.choose([(), (1,), (2,), (1, 2), (last - first,), ((last - first) // 2, last - first)])
    for position in {min(first + gap, last) for gap in (0, *gaps)}:
        victim.hot[_slots_before(victim, position), 1] += position
    if (ending := victim.choose(["own", "foreign", "free"])) == "foreign":
        victim.hot[_slots_before(victim, last + 1), 1] -= HIGH
    elif ending == "free":
        victim.set_state(int(victim.request.slots[last]), State.FREE)
    reasons = frozenset([Reason.BROKEN_CHAIN, Reason.WRONG_PREFIX, Reason.FREED])
    return Blame(reasons, frozenset(_slots_before(victim, last + 1).tolist()), victim.row)


@damage(Need.ENTRY)
def many_flaws(victim: Victim) -> Blame:
    """The entry is free, and half of those after it are wrong in some way. A report counts each way."""
    later = victim.request.slots[victim.position + 1 : victim.run.stop]
    flaws = np.random.default_rng(victim.position).integers(0, 10, len(later))
    for number, state in enumerate((State.UNWRITTEN, State.FREE, State.RESERVED)):
        victim.set_state(later[flaws == number], state)
    victim.hot[later[flaws == 3], 0] ^= HIGH
    victim.hot[later[flaws == 4], 1] ^= 1
    victim.set_state(victim.slot, State.FREE)
    return victim.blame(Reason.FREED, slot=victim.slot)
