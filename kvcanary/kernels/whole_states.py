"""Checks that read all of a recurrent state: that a forward changed it, and a sweep's search for NaN.

One state can be tens of megabytes, so each program reads one part of it, and they add their results up.
These launches do not overlap with others.
"""

import triton.language as tl

from . import const
from .arguments import I32, I64, Indices, KVArgs, PoolArgs, TokenArgs, WatchArgs, Words
from .findings import LogLine, emit
from .kv_walk import inspect
from .launch import Kernel, jit
from .lifetimes import listed_slots
from .primitives import in_pool, load_index, load_word, position_of, state_of


@jit
def _one_part(parts: KVArgs, number: tl.tensor) -> KVArgs:
    one = parts.num_families * 0 + 1
    return KVArgs(parts.families + number * const.FAMILY_WORDS, one, parts.pieces, parts.offsets, parts.words)


@Kernel
def choose_watched_kernel(
    pool: PoolArgs, tokens: TokenArgs, num_tokens: I32, period: I64, watch: WatchArgs, TILE: tl.constexpr
) -> None:
    """One program lists the write slots that the forward must change. The reference's `watch_states` says which."""
    step = tl.load(pool.counters + const.STEPS)
    listed, start = 0, 0
    while start < num_tokens:
        token = start + tl.arange(0, TILE)
        inside = token < num_tokens
        slot, token_id = load_index(tokens.slots, token, inside), load_index(tokens.ids, token, inside)
        ends_a_chunk = load_index(tokens.slots, token - 1, inside & (token > 0)) < 0
        has_its_turn = (period != 0) & ((step + token) % tl.maximum(period, 1) == 0)
        head, chain = load_word(pool, pool.hot, slot, inside), load_word(pool, pool.hot + 1, slot, inside)
        usable = inside & in_pool(pool, slot) & (state_of(head) != const.STATE_RESERVED)
        due = usable & (((head ^ token_id) & const.TOKEN_MASK) != 0) & (ends_a_chunk | has_its_turn)
        place = listed + tl.cumsum(due.to(tl.int32)) - 1
        tl.store(watch.slots + place, slot, due)
        tl.store(watch.token_ids + place, token_id, due)
        tl.store(watch.old_chains + place, chain, due)
        tl.store(watch.sums_before + place, 0, due)
        tl.store(watch.sums_after + place, 0, due)
        listed += tl.sum(due.to(tl.int32))
        start += TILE
    tl.store(watch.size, listed)


@Kernel
def sum_watched_kernel(
    parts: KVArgs, watch: WatchArgs, sums: Words, SLOTS: tl.constexpr, WIDTH: tl.constexpr, BATCH: tl.constexpr
) -> None:
    """Add each watched slot's fingerprint, less its base, to `sums`."""
    size, item = tl.load(watch.size), tl.program_id(0).to(tl.int64)
    while item < tl.cdiv(size, SLOTS) * parts.num_families:
        place = item // parts.num_families * SLOTS + tl.arange(0, SLOTS)
        slot = tl.load(watch.slots + place, place < size, other=-1).to(tl.int32)
        seen = inspect(_one_part(parts, item % parts.num_families), slot, WIDTH, BATCH, 1)
        tl.atomic_add(sums + place, seen.fingerprint - const.FINGERPRINT_BASE, place < size, sem="relaxed")
        item += tl.num_programs(0)


@Kernel
def judge_watched_kernel(pool: PoolArgs, watch: WatchArgs, TILE: tl.constexpr) -> None:
    """One program reports the watched slots that have a new record and their old bytes."""
    size, start = tl.load(watch.size), 0
    while start < size:
        place = start + tl.arange(0, TILE)
        inside = place < size
        slot = tl.load(watch.slots + place, inside, other=-1)
        token_id = tl.load(watch.token_ids + place, inside, other=0)
        before = tl.load(watch.sums_before + place, inside, other=0)
        after = tl.load(watch.sums_after + place, inside, other=0)
        was_known = (tl.load(watch.old_chains + place, inside, other=0) != 0) | (before == 0)
        head, writer = load_word(pool, pool.hot, slot, inside), load_word(pool, pool.cold + 1, slot, inside)
        recorded = (state_of(head) == const.STATE_LIVE) & (((head ^ token_id) & const.TOKEN_MASK) == 0)
        unwritten = recorded & was_known & (before == after)
        if tl.max(unwritten.to(tl.int32)) != 0:
            step, row_field = (writer >> const.ROW_BITS) & const.STEP_MASK, writer & const.ROW_MASK
            unknown = tl.zeros_like(slot) + const.UNKNOWN
            row = tl.where(row_field == const.ROW_MASK, unknown, row_field - 1)
            line = LogLine(const.STATE_NOT_WRITTEN, step, row, position_of(head), slot, unknown, unknown)
            emit(pool, unwritten, place, line, 1)
        start += TILE


@Kernel
def search_states_kernel(
    pool: PoolArgs,
    parts: KVArgs,
    slots: Indices,
    size: I64,
    non_finite: Words,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BATCH: tl.constexpr,
) -> None:
    """Set `non_finite`, which holds a zero for each of `slots`, at each live state with NaN or infinity anywhere."""
    item = tl.program_id(0).to(tl.int64)
    while item < tl.cdiv(size, SLOTS) * parts.num_families:
        place = item // parts.num_families * SLOTS + tl.arange(0, SLOTS)
        slot = listed_slots(slots, place, size)
        live = state_of(load_word(pool, pool.hot, slot, slot >= 0)) == const.STATE_LIVE
        due = live & ((load_word(pool, pool.cold + 1, slot, slot >= 0) & const.SAMPLED) != 0)
        if tl.max(due.to(tl.int32)) != 0:
            part = _one_part(parts, item % parts.num_families)
            seen = inspect(part, tl.where(due, slot, -1).to(tl.int32), WIDTH, BATCH, 1)
            tl.store(non_finite + place, 1, seen.reason == const.NON_FINITE)
        item += tl.num_programs(0)
