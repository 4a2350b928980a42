"""Damage to a request's row and lengths."""

from kvcanary import Reason
from kvcanary.addressing import addressing_of

from .registry import Affects, Blame, Need, damage
from .victim import HIGH, Victim


def _set_row(victim: Victim, row: int) -> Blame:
    victim.batch.req_pool_indices[victim.index] = row
    return Blame(frozenset([Reason.BAD_ROW]), frozenset([None]), row)


@damage(Need.ROWS | Need.TABLE | Need.ROW_TABLE, public=True)
def bad_row(victim: Victim) -> Blame:
    return _set_row(victim, len(victim.batch.req_to_token))


@damage(Need.ROWS | Need.ROW_TABLE, variants=3)
def huge_row(victim: Victim) -> Blame:
    return _set_row(victim, victim.choose_fitting("req_pool_indices", 2**31 - 1, victim.row + HIGH, 2**63 - 1))


@damage(Need.ROWS | Need.TOKEN, variants=3)
def negative_row(victim: Victim) -> Blame:
    """The request becomes padding, which still has its write slots."""
    victim.batch.req_pool_indices[victim.index] = victim.choose_fitting("req_pool_indices", -1, -2, victim.row - HIGH)
    return Blame(frozenset([Reason.PADDING_WRITE]), frozenset(victim.request.slots.tolist()) - {-1}, None)


@damage(Need.ROW_TABLE, variants=4, affects=Affects.LATER_REQUESTS, public=True)
def bad_length(victim: Victim) -> Blame:
    lengths = victim.choose([victim.batch.prefix_lens, victim.batch.extend_seq_lens])
    lengths[victim.index] = victim.choose([-1, 2**31 - 1])
    return victim.blame(Reason.BAD_LENGTH, slot=None)


@damage(Need.ROW_TABLE, variants=3)
def huge_prefix_len(victim: Victim) -> Blame:
    prefix, longest = int(victim.batch.prefix_lens[victim.index]), addressing_of(victim.batch).longest
    victim.batch.prefix_lens[victim.index] = victim.choose_fitting(
        "prefix_lens", longest + 1, prefix + HIGH, prefix - HIGH
    )
    return victim.blame(Reason.BAD_LENGTH, slot=None)


@damage(Need.ROW_TABLE, variants=4, affects=Affects.LATER_REQUESTS)
def huge_extend_len(victim: Victim) -> Blame:
    """One more than the token tensors or the table have room for, or wrong in its high half."""
    batch, extend = victim.batch, victim.request.extend_len
    in_tokens = len(batch.input_ids) - victim.request.first_token
    in_table = addressing_of(batch).longest - int(batch.prefix_lens[victim.index])
    lengths = (extend - HIGH, in_tokens + 1, in_table + 1, extend + HIGH)
    batch.extend_seq_lens[victim.index] = victim.choose_fitting("extend_seq_lens", *lengths)
    return victim.blame(Reason.BAD_LENGTH, slot=None)
