"""Checks the recurrent state that each request is about to load. No budget limits it, and it needs no plan."""

import triton.language as tl

from . import const
from .arguments import I32, DigestArgs, Indices, KVArgs, PoolArgs, RequestArgs
from .findings import Breach, LogLine, add_to_counter, emit, overrule
from .kv_walk import inspect
from .launch import Kernel
from .overlap import await_previous
from .primitives import detached, in_pool, load_index, load_word, position_of, state_of
from .requests import carried_digest, checked_request


@Kernel
def states_kernel(
    batch: RequestArgs,
    slots: Indices,
    digests: DigestArgs,
    pool: PoolArgs,
    kv: KVArgs,
    is_whole: I32,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BATCH: tl.constexpr,
    SPLIT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`kv` is the table of the sample, which may be the whole state. A WIDTH of 0 is for a canary with no KV."""
    await_previous(OVERLAP)
    request = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    inside = request < batch.size
    slot, digest = load_index(slots, request, inside), load_index(digests.given, request, inside)
    checked = checked_request(batch, request, inside)
    row, prefix, extend = checked.row, checked.prefix, checked.extend
    if digests.depth != 0:
        digest, _place = carried_digest(digests, digest, load_index(digests.rows, request, inside), row, prefix)
    reads = prefix > 0
    starts = (row >= 0) & (prefix == 0) & (slot >= 0) & (extend > 0)
    head, chain = load_word(pool, pool.hot, slot, reads), load_word(pool, pool.hot + 1, slot, reads)
    state, unknown = state_of(head), tl.zeros_like(slot) + const.UNKNOWN

    # From the last reason to the first, so that the first wins.
    breach = Breach(tl.zeros_like(request), unknown, unknown)
    if WIDTH:
        recorded, writer = load_word(pool, pool.cold, slot, reads), load_word(pool, pool.cold + 1, slot, reads)
        loaded = tl.where((reads | starts) & in_pool(pool, slot), slot, -1).to(tl.int32)
        seen = inspect(kv, loaded, WIDTH, BATCH, SPLIT)
        fresh = seen.fingerprint
        # `adopt` takes the fingerprint of a whole slot, which says nothing of a sample.
        audited = reads & ((is_whole != 0) | (writer < 0) | (recorded == 0))
        changed = audited & (recorded != 0) & (fresh != recorded)
        breach = overrule(breach, changed, const.KV_CHANGED, recorded, fresh)
        breach = overrule(breach, starts & seen.nonzero, const.STALE_STATE, unknown, unknown)
    breach = overrule(breach, reads & (digest != 0) & (chain != digest), const.WRONG_PREFIX, digest, chain)
    misplaced = reads & (position_of(head) != prefix - 1)
    breach = overrule(breach, misplaced, const.MISPLACED, prefix - 1, position_of(head))
    breach = overrule(breach, reads & (state == const.STATE_FREE), const.FREED, unknown, unknown)
    breach = overrule(breach, reads & (state == const.STATE_UNWRITTEN), const.UNWRITTEN, unknown, unknown)
    breach = overrule(breach, reads & (state == const.STATE_RESERVED), const.RESERVED_SLOT, unknown, unknown)
    breach = overrule(breach, reads & (slot < 0), const.STATE_NOT_LOADED, unknown, unknown)
    breach = overrule(breach, (reads | starts) & (slot >= pool.num_slots), const.BAD_SLOT, pool.num_slots, slot)

    verified, unvouched = tl.sum(reads.to(tl.int32)), reads & (digest == 0)
    add_to_counter(pool, const.ENTRIES_VERIFIED, verified)
    add_to_counter(pool, const.DIGESTS_CHECKED, verified - tl.sum(unvouched.to(tl.int32)))
    if WIDTH:
        add_to_counter(pool, const.ENTRIES_AUDITED, tl.sum(audited.to(tl.int32)))
        add_to_counter(pool, const.ENTRIES_UNAUDITED, verified - tl.sum(audited.to(tl.int32)))
    else:
        add_to_counter(pool, const.ENTRIES_UNAUDITED, verified)
        unvouched |= starts
    add_to_counter(pool, const.IDENTITY_UNCHECKED, tl.sum(unvouched.to(tl.int32)))
    if detached(tl.max(breach.reason)) != 0:
        step, named = tl.load(pool.counters + const.STEPS), tl.where(slot < 0, unknown, slot)
        line = LogLine(breach.reason, step, row, tl.maximum(prefix - 1, 0), named, breach.expected, breach.found)
        emit(pool, breach.reason != 0, request, line, 1)
