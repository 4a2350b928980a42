"""Damage to a step over recurrent states."""

from collections.abc import Callable

import numpy as np
import torch

from kvcanary import Reason, records
from kvcanary.records import CONTENT_MASK, TOKEN_MASK, State, blank_head, signed

from .registry import Blame, Need, damage
from .victim import HIGH, Victim, put


def _load(victim: Victim, slot: int) -> None:
    victim.batch.state_slots[victim.index] = slot


def _edit_every_layer(victim: Victim, slot: int, change: Callable[[np.ndarray], object]) -> None:
    for layer in range(len(victim.kv)):
        victim.edit(layer, slot, change)


def _zero(row: np.ndarray) -> None:
    row[:] = 0


@damage(Need.STATES | Need.NO_PREFIX | Need.TOKEN | Need.KV, public=True)
def stale_state(victim: Victim) -> Blame:
    """A new request loads a slot that is zero but for one bit."""
    _load(victim, victim.write_slot)
    _edit_every_layer(victim, victim.write_slot, _zero)
    victim.edit(victim.layer, victim.write_slot, put(victim.aimed_byte(), b"\x01"))
    return victim.blame(Reason.STALE_STATE, slot=victim.write_slot)


@damage(Need.STATES | Need.TOKEN | Need.KV)
def zeroed_state(victim: Victim) -> Blame | None:
    """It loads a slot of zeros, which is right only for a request with no prefix."""
    _load(victim, victim.write_slot)
    _edit_every_layer(victim, victim.write_slot, _zero)
    return None if victim.request.prefix_len else victim.harmless()


@damage(Need.STATES | Need.ENTRY, public=True)
def state_not_loaded(victim: Victim) -> Blame:
    _load(victim, -1)
    return victim.blame(Reason.STATE_NOT_LOADED, slot=None)


@damage(Need.STATES, variants=6)
def bad_state_slot(victim: Victim) -> None:
    """None, one that it writes, the pool's first, the first past the pool, or one that is wrong in its high half."""
    loaded, written = int(victim.batch.state_slots[victim.index]), victim.request.slots[victim.request.prefix_len :]
    own = int(written.max(initial=0))
    _load(
        victim, victim.choose_fitting("state_slots", -1, own, 0, victim.tensors.num_slots, loaded + HIGH, loaded - HIGH)
    )


@damage(Need.STATES | Need.ENTRY | Need.LONG_PREFIX, public=True)
def early_checkpoint(victim: Victim) -> Blame:
    """The slot that it loads got its state one token too soon."""
    earlier = victim.position - 1
    head, chain = victim.hot[victim.slot].tolist()
    last_link = int(records.mix(torch.tensor(head & CONTENT_MASK)))
    content = earlier << 32 | int(victim.request.tokens[earlier]) & TOKEN_MASK
    victim.hot[victim.slot] = content | blank_head(State.LIVE), signed(chain - last_link)
    return victim.blame(Reason.MISPLACED, slot=victim.slot)


@damage(Need.STATES | Need.ENTRY | Need.DRAFTS, public=True)
def rejected_draft(victim: Victim) -> Blame:
    """It loads the state of another of the last step's drafts than the last that was accepted."""
    drafts = victim.request.slots[victim.request.prefix_len :].tolist()
    other = [slot for slot in drafts if slot != victim.slot][-1]
    _load(victim, other)
    return victim.blame(Reason.MISPLACED, slot=other)


@damage(Need.STATES | Need.ENTRY | Need.TOKEN | Need.FORK, public=True)
def uncopied_fork(victim: Victim) -> Blame:
    """A request and its fork both go on in the slot that they load. Either may lose."""
    for request in (victim.request, victim.stranger):
        victim.batch.out_cache_loc[request.first_token + request.extend_len - 1] = victim.slot
    return victim.blame(Reason.WRITE_CONFLICT, slot=victim.slot)._replace(row=None)


@damage(Need.STATES | Need.ENTRY | Need.KV, public=True)
def changed_layer(victim: Victim) -> Blame:
    victim.edit(victim.layer, victim.slot, lambda row: np.invert(row, out=row))
    return victim.blame(Reason.KV_CHANGED, slot=victim.slot)
