"""Retakes the shares of opaque pages that were written to. `kvcanary.opaque` says why."""

import triton.language as tl

from . import const
from .arguments import I32, I64, Indices, KVArgs, PoolArgs, Words
from .kv_walk import inspect
from .launch import Kernel
from .primitives import in_pool, load_index, load_word, state_of


@Kernel
def retake_shares_kernel(
    pool: PoolArgs,
    shares: KVArgs,
    slots: Indices,
    size: I64,
    page_size: I32,
    sums: Words,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BATCH: tl.constexpr,
) -> None:
    """An item of work is SLOTS of the shares in the page of one of `slots`."""
    items_a_page = tl.cdiv(page_size, SLOTS)
    item = tl.program_id(0).to(tl.int64)
    while item < size * items_a_page:
        place = item // items_a_page
        written, previous = load_index(slots, place, place >= 0), load_index(slots, place - 1, place > 0)
        page = written // page_size
        # A prefill writes a page's slots one after another, and the first of them stands for all.
        repeats = (place > 0) & in_pool(pool, previous) & (previous // page_size == page)
        if in_pool(pool, written) & ~repeats:
            within = item % items_a_page * SLOTS + tl.arange(0, SLOTS)
            slot = page * page_size + within
            due = (within < page_size) & in_pool(pool, slot)
            seen = inspect(shares, tl.where(due, slot, -1).to(tl.int32), WIDTH, BATCH, 1)
            fresh = seen.fingerprint - const.FINGERPRINT_BASE
            live = state_of(load_word(pool, pool.hot, slot, due)) == const.STATE_LIVE
            has_fingerprint = live & (load_word(pool, pool.cold, slot, due) != 0)
            # An exchange, so that a second program with the same page finds nothing left to add.
            old = tl.atomic_xchg(sums + slot, fresh, due, sem="relaxed")
            tl.atomic_add(pool.cold + slot * 2, fresh - old, has_fingerprint, sem="relaxed")
        item += tl.num_programs(0)
