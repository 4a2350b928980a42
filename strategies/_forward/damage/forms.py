"""Damage to what only some batches have: ranges, flat lists, cumulative lengths and carried digests."""

import torch

from kvcanary import Reason
from kvcanary.records import signed

from .registry import Affects, Blame, Need, damage
from .victim import BITS, HIGH, Victim

# Ranges


def _free_position(victim: Victim, position: int) -> Blame:
    victim.free(slot := int(victim.request.slots[position]))
    return victim.blame(Reason.FREED, slot=slot)


@damage(Need.RANGES | Need.GAP | Need.ENTRY, public=True)
def freed_sink(victim: Victim) -> Blame:
    """The last pinned position."""
    pinned, _ = victim.request.runs
    return _free_position(victim, pinned[-1])


@damage(Need.RANGES | Need.GAP | Need.ENTRY, public=True)
def freed_oldest(victim: Victim) -> Blame:
    """The first position after the gap."""
    _, latest = victim.request.runs
    return _free_position(victim, latest[0])


@damage(Need.RANGES | Need.GAP | Need.ENTRY | Need.DIGEST, variants=len(BITS), public=True)
def foreign_sinks(victim: Victim) -> Blame:
    """All of its pinned positions are another request's, so every link among them holds."""
    pinned, _ = victim.request.runs
    slots = victim.request.slots[: pinned.stop]
    victim.hot[slots, 1] += victim.choose(BITS)
    return victim.blame(Reason.WRONG_PREFIX, slot=int(slots[-1]))


@damage(Need.RANGES | Need.GAP | Need.ENTRY | Need.DIGEST, variants=len(BITS))
def leftover_pins(victim: Victim) -> Blame:
    """Its last slot remembers the pinned chain of an earlier owner, under a key that is nearly the victim's."""
    victim.pins[victim.request.slots[victim.request.prefix_len - 1]] ^= (victim.choose(BITS), 1)
    return victim.harmless()


@damage(Need.RANGES, variants=5)
def bad_range(victim: Victim) -> None:
    """A start or a pinned length that is negative or huge, or more pinned positions than a ring's row has room for."""
    batch = victim.batch
    overfull = batch.req_to_token.shape[1] * batch.page_size - victim.request.pattern.ring + 1
    huge = HIGH + 1 if batch.read_from.dtype == torch.int64 else 2**31 - 1
    starts = [(batch.read_from, value) for value in (-3, huge)]
    tensor, value = victim.choose(starts + [(batch.pinned_lens, value) for value in (-3, huge, overfull)])
    tensor[victim.index] = value


# Flat lists


def _resize_list(victim: Victim, change: int) -> Blame:
    """Drop the victim's last entry, or repeat it."""
    flat, end = victim.batch.req_to_token, int(victim.batch.kv_indptr[victim.index + 1])
    victim.batch.kv_indptr[victim.index + 1 :] += change
    parts = [flat[: end - 1], flat[end:]] if change < 0 else [flat[:end], flat[end - 1 :]]
    victim.replace_tensors(req_to_token=torch.cat(parts))
    return victim.blame(Reason.BAD_LIST, slot=None)


@damage(Need.LIST | Need.TOKEN, public=True)
def short_list(victim: Victim) -> Blame:
    return _resize_list(victim, -1)


@damage(Need.LIST | Need.TOKEN)
def long_list(victim: Victim) -> Blame:
    return _resize_list(victim, 1)


@damage(Need.LIST | Need.TOKEN, affects=Affects.BATCH)
def cut_list(victim: Victim) -> None:
    """The tensor ends one entry short of the victim's list."""
    end = int(victim.batch.kv_indptr[victim.index + 1])
    victim.replace_tensors(req_to_token=victim.batch.req_to_token[: max(0, end - 1)])


@damage(Need.LIST | Need.TOKEN, variants=3, affects=Affects.BATCH)
def moved_list(victim: Victim) -> None:
    """It has the right length, but lies far away or begins before the tensor."""
    bounds = victim.batch.kv_indptr[victim.index : victim.index + 2]
    bounds += victim.choose_fitting("kv_indptr", HIGH, -HIGH, -1 - max(0, int(bounds[0])))


# Cumulative lengths


@damage(Need.CUMULATIVE, variants=3, affects=Affects.BATCH)
def bad_start(victim: Victim) -> Blame:
    """The offsets of the new tokens do not begin at 0. Whoever the victim is, the first request is reported."""
    victim.batch.query_start_loc[0] = victim.choose_fitting("query_start_loc", 1, -1, HIGH)
    return Blame(frozenset([Reason.BAD_START]), frozenset([None]), None)


# Carried digests


@damage(Need.CARRIED | Need.ENTRY | Need.DIGEST, variants=5)
def bad_carried_digest(victim: Victim) -> Blame:
    """A wrong one is ignored if it was carried for another length, or if the batch also gives a digest."""
    batch, length = victim.batch, victim.request.prefix_len
    rows = batch.req_pool_indices if batch.carried_rows is None else batch.carried_rows
    row, depth = victim.index if rows is None else int(rows[victim.index]), batch.carried_digests.shape[1]
    if not 0 <= row < len(batch.carried_digests):  # Other damage has taken its row.
        return victim.harmless()
    pair = batch.carried_digests[row, (length - 1) % depth]
    digest, flaw = int(pair[1]), victim.choose(["low half", "high half", "a lap late", "far too late", "overruled"])
    pair[0] = length + {"a lap late": depth, "far too late": HIGH}.get(flaw, 0)
    pair[1] = signed(digest ^ (HIGH if flaw == "high half" else 1))
    batch.prefix_digests[victim.index] = digest if flaw == "overruled" else 0
    if flaw in ("low half", "high half"):
        return victim.blame(Reason.WRONG_PREFIX, slot=int(victim.request.slots[length - 1]))
    return victim.harmless()


@damage(Need.CARRIED | Need.CARRIED_ROWS, variants=4)
def bad_carried_row(victim: Victim) -> Blame:
    """Outside the tensor, nothing is carried."""
    rows, height = victim.batch.carried_rows, len(victim.batch.carried_digests)
    own = int(rows[victim.index])
    rows[victim.index] = victim.choose_fitting("carried_rows", -1, height, own + HIGH, own - HIGH)
    return victim.harmless()
