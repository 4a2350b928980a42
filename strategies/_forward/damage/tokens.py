"""Damage to a request's new tokens: their ids, positions, parents and write slots."""

from kvcanary import Reason

from .registry import Blame, Need, damage
from .victim import HIGH, Victim

# Write slots


@damage(Need.TOKEN, repeats=True, public=True)
def write_slot_out_of_range(victim: Victim) -> Blame:
    victim.batch.out_cache_loc[victim.token] = victim.tensors.num_slots
    return victim.blame(Reason.BAD_WRITE_SLOT, slot=victim.tensors.num_slots)


@damage(Need.TOKEN | Need.NO_RING, variants=4)
def huge_write_slot(victim: Victim) -> Blame:
    slot = victim.choose_fitting("out_cache_loc", 2**31 - 1, -2, victim.write_slot + HIGH, victim.write_slot - HIGH)
    victim.batch.out_cache_loc[victim.token] = slot
    return victim.blame(Reason.BAD_WRITE_SLOT if slot > 0 else Reason.WRITE_SLOT_MISMATCH, slot=slot)


@damage(Need.ENTRY | Need.TOKEN | Need.CULPRIT | Need.NO_RING, variants=2, public=True)
def write_slot_mismatch(victim: Victim) -> Blame:
    slot = victim.choose([-1, int(victim.stranger.slots[victim.position])])
    victim.batch.out_cache_loc[victim.token] = slot
    return victim.blame(Reason.WRITE_SLOT_MISMATCH, slot=slot)


@damage(Need.TOKEN | Need.SLOT_TABLE | Need.NO_RING, variants=12)
def dummy_write(victim: Victim) -> Blame:
    """A token is dropped if both its entry and its write slot are dummies, and mismatched if only one is."""
    dummies = (-1, 0 if victim.tensors.reserved_slots else -3)
    slot = victim.choose([*dummies, victim.write_slot])
    entry = victim.choose([*dummies, victim.tensors.num_slots, victim.step.pool.used.start])
    victim.table[victim.request.row, victim.column(victim.request.prefix_len + victim.new)] = entry
    victim.batch.out_cache_loc[victim.token] = slot
    if entry == slot or (slot in dummies and entry in dummies):
        return victim.harmless()
    return victim.blame(Reason.WRITE_SLOT_MISMATCH, slot=slot)


@damage(Need.TOKEN | Need.DIGEST | Need.CULPRIT | Need.TABLE, public=True)
def write_conflict(victim: Victim) -> Blame:
    """Both tables agree with the write slots, so only the read-back can tell. Either request may lose."""
    batch, position, size = victim.batch, victim.request.prefix_len + victim.new, victim.batch.page_size
    ours, theirs = victim.entry(victim.request.row, position), victim.entry(victim.stranger.row, position)
    victim.table[victim.stranger.row, victim.column(position)] = ours
    batch.out_cache_loc[batch.out_cache_loc // size == theirs] += (ours - theirs) * size
    return Blame(frozenset([Reason.WRITE_CONFLICT]), frozenset(range(ours * size, (ours + 1) * size)), None)


@damage(Need.ENTRY | Need.TOKEN | Need.CULPRIT, public=True)
def padding_write(victim: Victim) -> Blame:
    victim.batch.out_cache_loc[victim.stranger.first_token + victim.stranger.extend_len] = victim.slot
    return victim.blame(Reason.PADDING_WRITE, slot=victim.slot)._replace(row=None)


@damage(Need.TOKEN | Need.TRACKING, repeats=True, public=True)
def write_to_free(victim: Victim) -> Blame:
    victim.free(victim.write_slot)
    return victim.blame(Reason.WRITE_TO_FREE, slot=victim.write_slot)


# Parents and positions


@damage(Need.TOKEN | Need.TREE, variants=2, public=True)
def bad_parent(victim: Victim) -> Blame:
    victim.batch.parents[victim.token] = victim.choose([-2, victim.new])
    return victim.blame(Reason.BAD_PARENT, slot=victim.write_slot)


@damage(Need.TOKEN | Need.TREE, variants=4)
def huge_parent(victim: Victim) -> Blame:
    parents = (victim.new + 1, -(2**31), victim.new - 1 + HIGH, victim.new - 1 - HIGH)
    victim.batch.parents[victim.token] = victim.choose_fitting("parents", *parents)
    return victim.blame(Reason.BAD_PARENT, slot=victim.write_slot)


@damage(Need.TOKEN | Need.POSITIONS, variants=2, repeats=True, public=True)
def wrong_position(victim: Victim) -> Blame:
    victim.batch.positions[victim.token] += victim.choose([-1, 1])
    return victim.blame(Reason.WRONG_POSITION, slot=victim.write_slot)


@damage(Need.TOKEN | Need.POSITIONS, variants=3, repeats=True)
def huge_position(victim: Victim) -> Blame:
    victim.batch.positions[victim.token] += victim.choose_fitting("positions", 1 << 16, HIGH, -HIGH)
    return victim.blame(Reason.WRONG_POSITION, slot=victim.write_slot)


# Ids


@damage(Need.TOKEN | Need.EXPECTED_TOKENS, variants=30, repeats=True, public=True)
def wrong_token(victim: Victim) -> Blame:
    bit = victim.choose(range(1, 31))
    victim.batch.expected_tokens[victim.token] = victim.batch.input_ids[victim.token] ^ (1 << bit)
    return victim.blame(Reason.WRONG_TOKEN, slot=victim.write_slot)


@damage(Need.TOKEN | Need.EXPECTED_TOKENS, variants=5, repeats=True)
def odd_token(victim: Victim) -> Blame:
    """It differs in the first or last bit that counts, or is close to the -1 that means unknown."""
    victim.batch.input_ids[victim.token] = 6
    victim.batch.expected_tokens[victim.token] = victim.choose_fitting("expected_tokens", 7, 6 - 2**31, 0, -2, HIGH - 1)
    return victim.blame(Reason.WRONG_TOKEN, slot=victim.write_slot)


@damage(Need.TOKEN, variants=3, repeats=True)
def high_token(victim: Victim) -> Blame:
    """Tokens count modulo 2^32."""
    victim.batch.input_ids[victim.token] += victim.choose_fitting("input_ids", HIGH, -HIGH, 0)
    return victim.harmless()
