"""Fingerprints of every layer in one launch: taken for new tokens, and checked for a run of old ones."""

import triton.language as tl

from . import const
from .arguments import (
    I32,
    I64,
    BudgetArgs,
    Indices,
    KVArgs,
    PlanArgs,
    PoolArgs,
    RequestArgs,
    TableArgs,
    UnownedArgs,
    WorkArgs,
)
from .findings import add_to_tally, tally_slots
from .kv_walk import fill_with_poison, inspect, prefetch_tables
from .launch import Kernel, jit
from .lifetimes import listed_slots
from .overlap import await_previous
from .primitives import detached, in_pool, load_index, load_word, look_up, state_of
from .workspace import StepArgs, find_owners, request_field, request_number, run_start, table_row, token_field


@jit
def _unowned_slots(args: StepArgs, unowned: UnownedArgs, index: tl.tensor) -> tl.tensor:
    """This step's run of reserved slots, and then the rest of each request's last page; -1 where there is none."""
    batch, table, plan, work = args.batch, args.table, args.plan, args.work
    count = tl.maximum(unowned.num_reserved, 1).to(tl.int64)
    reserved = load_index(unowned.reserved, (run_start(work, count) + index) % count, index < unowned.due)
    rest, tail = tl.maximum(index - unowned.due, 0), tl.maximum(unowned.tail, 1)
    listed = (index >= unowned.due) & (rest < batch.size.to(tl.int64) * unowned.tail)
    request, past = tl.where(listed, rest // tail, 0).to(tl.int32), (rest % tail).to(tl.int32)
    new = tl.load(plan.token_offsets + request + 1, listed, other=0) - tl.load(plan.token_offsets + request)
    end = request_number(work, const.PREFIX, request) + new.to(tl.int32)
    read = listed & (tl.load(plan.rows + request) >= 0) & (end > request_number(work, const.OLDEST, request))
    unwritten = read & ((end - 1) % table.page_size + past + 1 < table.page_size)
    slot = look_up(table, table_row(work, request), end + past, unwritten)
    return detached(tl.where(index < unowned.due, reserved.to(tl.int32), slot))


@Kernel
def fingerprint_kernel(
    batch: RequestArgs,
    table: TableArgs,
    plan: PlanArgs,
    work: WorkArgs,
    pool: PoolArgs,
    kv: KVArgs,
    budget: BudgetArgs,
    unowned: UnownedArgs,
    tasks: I32,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BATCH: tl.constexpr,
    SPLIT: tl.constexpr,
    UNOWNED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Findings wait in the workspace for the verify launch, which groups and reports them."""
    if OVERLAP:
        prefetch_tables(kv)
    await_previous(OVERLAP)
    new_items = tl.where((tasks & const.FINGERPRINT) != 0, tl.cdiv(batch.num_tokens, SLOTS), 0)
    total = tl.load(plan.entry_offsets + batch.size)
    audited = tl.where((tasks & const.VERIFY) != 0, tl.minimum(total, budget.audit), 0)
    lane = tl.arange(0, SLOTS)
    item = tl.program_id(0).to(tl.int64)
    owned_items = new_items + tl.cdiv(audited, SLOTS)
    while item < owned_items:
        token = item * SLOTS + lane
        request, position, recorded = tl.zeros_like(lane), tl.zeros_like(lane), tl.zeros_like(token)
        if item < new_items:
            slot = tl.load(token_field(work, const.TOKEN_SLOT, token), token < batch.num_tokens, other=-1).to(tl.int32)
        else:
            index = (item - new_items) * SLOTS + lane
            entry = run_start(work, total) + index
            entry = tl.where(entry >= total, entry - total, entry)
            request = find_owners(plan.entry_offsets, batch.size, entry)
            prefix = tl.load(request_field(work, const.PREFIX, request))
            position = (prefix - (tl.load(plan.entry_offsets + request + 1) - entry)).to(tl.int32)
            slot = look_up(table, table_row(work, request), position, index < audited)
            recorded = load_word(pool, pool.cold, slot, slot >= 0)
            live = state_of(load_word(pool, pool.hot, slot, slot >= 0)) == const.STATE_LIVE
            recorded = tl.where(live, recorded, 0)
        seen = inspect(kv, slot, WIDTH, BATCH, SPLIT)
        fresh, reason = seen.fingerprint, seen.reason
        if item < new_items:
            tl.store(pool.cold + slot.to(tl.int64) * 2, fresh, slot >= 0)
            tl.store(token_field(work, const.TOKEN_KV_REASON, token), reason, slot >= 0)
        else:
            changed = (recorded != 0) & (fresh != recorded)
            add_to_tally(request_field(work, const.AUDIT_TALLY, request), const.REQUEST_BLOCK, changed, position, fresh)
        item += tl.num_programs(0)
    if UNOWNED:  # a loop of its own, which takes no registers from the one above
        while (item - owned_items) * SLOTS < unowned.due + batch.size.to(tl.int64) * unowned.tail:
            spare = _unowned_slots(
                StepArgs(batch, table, plan, work, pool), unowned, (item - owned_items) * SLOTS + lane
            )
            if tl.max(spare) >= 0:
                spoilt = inspect(kv, spare, WIDTH, BATCH, SPLIT).reason == const.NON_FINITE
                tally_slots(pool, const.KIND_NON_FINITE, spoilt, spare, spare.to(tl.int64))
            item += tl.num_programs(0)


@Kernel
def audit_slots_kernel(
    pool: PoolArgs,
    kv: KVArgs,
    slots: Indices,
    size: I64,
    kinds: I32,
    known_non_finite: Indices,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BATCH: tl.constexpr,
) -> None:
    """Check the bytes of those `kinds` among `slots`, or among all. A live one that has no fingerprint gets one.

    `known_non_finite`, if it is given, marks those of them in which an earlier launch found NaN.
    """
    start = tl.program_id(0).to(tl.int64) * SLOTS
    while start < size:
        place = start + tl.arange(0, SLOTS)
        slot = listed_slots(slots, place, size)
        state = state_of(load_word(pool, pool.hot, slot, slot >= 0))
        kind = tl.where(load_word(pool, pool.cold + 1, slot, slot >= 0) < 0, const.SAMPLED_SLOTS, const.WHOLE_SLOTS)
        live = (state == const.STATE_LIVE) & ((kind & kinds) != 0)
        read = live | ((state == const.STATE_RESERVED) & ((kinds & const.RESERVED_SLOTS) != 0))
        if (kinds & const.OUTSIDE_SLOTS) != 0:
            tally_slots(pool, const.KIND_RANGE, slot >= pool.num_slots, slot, slot)
        if detached(tl.max(read.to(tl.int32))) != 0:
            recorded = load_word(pool, pool.cold, slot, live)
            seen = inspect(kv, tl.where(read, slot, -1).to(tl.int32), WIDTH, BATCH, 1)
            fresh = seen.fingerprint
            reason = tl.where(load_index(known_non_finite, place, read) != 0, const.NON_FINITE, seen.reason)
            changed = (recorded != 0) & (fresh != recorded)
            tl.store(pool.cold + slot * 2, fresh, live & (recorded == 0))
            tally_slots(pool, const.KIND_BYTES, changed, slot, fresh)
            tally_slots(pool, const.KIND_NON_FINITE, ~changed & (reason == const.NON_FINITE), slot, slot)
            tally_slots(pool, const.KIND_POISON, live & ~changed & (reason == const.KV_NOT_WRITTEN), slot, slot)
        start += tl.num_programs(0) * SLOTS


@Kernel
def poison_untouched_kernel(
    pool: PoolArgs, kv: KVArgs, slots: Indices, size: I64, SLOTS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Poison those of `slots` that no token has used, and whose bytes still match their fingerprints."""
    slot = listed_slots(slots, tl.program_id(0).to(tl.int64) * SLOTS + tl.arange(0, SLOTS), size)
    unused = in_pool(pool, slot) & (state_of(load_word(pool, pool.hot, slot, slot >= 0)) == const.STATE_UNWRITTEN)
    unused &= load_word(pool, pool.cold + 1, slot, slot >= 0) == 0
    if tl.max(unused.to(tl.int32)) != 0:
        fresh = inspect(kv, tl.where(unused, slot, -1).to(tl.int32), WIDTH, 1, 1).fingerprint
        untouched = unused & (fresh == load_word(pool, pool.cold, slot, unused))
        fill_with_poison(kv, tl.where(untouched, slot, -1).to(tl.int32), WIDTH)
