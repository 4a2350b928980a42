"""Damage to a step over recurrent states."""

from collections.abc import Callable

import numpy as np
import torch

from kvcanary import Reason, records
from kvcanary.backend import SIGNED_ZERO_DTYPES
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


@damage(Need.STATES | Need.NO_PREFIX | Need.TOKEN | Need.KV, variants=2)
def nearly_zero_state(victim: Victim) -> Blame:
    """A new request loads -0.0 in every type that has one, with one of the top two bits of the aimed byte flipped."""

    def negative_zeros(dtype: torch.dtype) -> bytes:
        return bytes(dtype.itemsize - 1) + (b"\x80" if dtype in SIGNED_ZERO_DTYPES else b"\x00")

    _load(victim, victim.write_slot)
    for layer, view in enumerate(victim.kv):
        victim.edit(
            layer, victim.write_slot, put(0, negative_zeros(view.dtype) * (view.row_bytes // view.element_bytes))
        )
    byte, mask, dtype = victim.aimed_byte(), victim.choose([0x80, 0x40]), victim.view.dtype
    victim.edit(victim.layer, victim.write_slot, lambda row: np.bitwise_xor.at(row, byte, np.uint8(mask)))
    is_a_sign = mask & negative_zeros(dtype)[byte % dtype.itemsize]
    return victim.harmless() if is_a_sign else victim.blame(Reason.STALE_STATE, slot=victim.write_slot)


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


# States that the forward leaves as they were


def _skip_the_state(victim: Victim, token_differs_by: int) -> None:
    """The aimed token leaves no state. Its id becomes that of the slot's old record, with these bits flipped."""
    token_id = int(victim.hot[victim.write_slot, 0]) & TOKEN_MASK ^ token_differs_by
    victim.batch.input_ids[victim.token] = torch.tensor(token_id).to(victim.batch.input_ids.dtype)
    if victim.batch.expected_tokens is not None:
        victim.batch.expected_tokens[victim.token] = -1
    for layer in range(len(victim.kv)):
        victim.skip_write(layer)


def _has_a_record(victim: Victim) -> bool:
    return victim.hot[victim.write_slot, 1] != 0


@damage(Need.STATES | Need.TOKEN | Need.KV | Need.STATE_WRITE_CHECK, variants=3, public=True)
def unwritten_state(victim: Victim) -> Blame:
    """The slot still holds its last state, or else the zeros of a new pool."""
    _skip_the_state(victim, token_differs_by=victim.choose([1, 1 << 16, 1 << 31]))
    if not _has_a_record(victim):
        _edit_every_layer(victim, victim.write_slot, _zero)
    return victim.blame(Reason.STATE_NOT_WRITTEN, slot=victim.write_slot)


@damage(Need.STATES | Need.TOKEN | Need.KV, variants=2)
def steady_state(victim: Victim) -> Blame:
    """A state may stay as it is under the token that it ended in, and so may bytes that no record ever described."""
    token_differs_by = victim.choose([0, 1])
    if _has_a_record(victim) or victim.batch.state_slots[victim.index] == victim.write_slot:
        token_differs_by = 0
    elif token_differs_by:
        victim.edit(victim.layer, victim.write_slot, put(0, b"\x01"))  # so that they are not zeros by chance
    _skip_the_state(victim, token_differs_by)
    return victim.harmless()


@damage(Need.STATES | Need.TOKEN | Need.KV)
def barely_written_state(victim: Victim) -> Blame:
    """The forward changes one byte of it, which a sample may well leave out."""
    byte = victim.aimed_byte(step=victim.view.element_bytes)  # the lowest of an element, which stays finite

    def change(row: np.ndarray) -> None:
        row[byte] = 2 if row[byte] == 1 else 1

    _skip_the_state(victim, token_differs_by=1)
    victim.edit_after_the_forward(change)
    return victim.harmless()
