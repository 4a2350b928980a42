"""Slots outside a batch: allocation, freeing, poison, saving, restoring and leaks."""

import triton.language as tl

from . import const
from .arguments import I32, I64, Indices, KVArgs, PoolArgs, Words
from .findings import flush_tallies, tally_slots
from .kv_walk import fill_with_poison
from .launch import Kernel, jit
from .primitives import in_pool, load_index, load_pair, load_word, state_of, store_pair, writable_slot


@jit
def listed_slots(slots: tl.tensor, index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Elements of `slots`, or with no tensor the indices themselves; -1 past the end."""
    return tl.where(index < size, tl.where(slots != 0, load_index(slots, index, index < size), index), -1)


@jit
def _tile(slots: tl.tensor, size: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    return index, listed_slots(slots, index, size)


@jit
def _usable(pool: PoolArgs, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Whether each slot is real, and its head."""
    head = load_word(pool, pool.hot, slot, slot >= 0)
    return in_pool(pool, slot) & (state_of(head) != const.STATE_RESERVED), head


@Kernel
def mark_kernel(pool: PoolArgs, slots: Indices, size: I64, mark: I32, TILE: tl.constexpr) -> None:
    _index, slot = _tile(slots, size, TILE)
    usable, head = _usable(pool, slot)
    freeing, abandoning = mark == const.MARK_FREE, mark == const.MARK_ABANDON
    state = tl.where(freeing, const.STATE_FREE, const.STATE_UNWRITTEN).to(tl.int64)
    due = usable & (~abandoning | (state_of(head) == const.STATE_LIVE))
    # An exchange, so that the second of two mentions of a slot sees what the first did.
    marked = (head & const.CONTENT_MASK) | (state << const.STATE_SHIFT)
    was_free = state_of(tl.atomic_xchg(pool.hot + slot * 2, marked, due, sem="relaxed")) == const.STATE_FREE
    if ~abandoning:
        tally_slots(pool, const.KIND_RANGE, slot >= pool.num_slots, slot, slot)
        tally_slots(pool, const.KIND_STATE, due & (pool.tracked != 0) & (was_free == freeing), slot, slot)


@Kernel
def poison_kernel(
    pool: PoolArgs, kv: KVArgs, slots: Indices, size: I64, SLOTS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    _index, slot = _tile(slots, size, SLOTS)
    usable, _head = _usable(pool, slot)
    fill_with_poison(kv, tl.where(usable, slot, -1).to(tl.int32), WIDTH)
    tl.store(pool.cold + slot * 2, 0, usable)  # or KV that equals the bytes before would pass for untouched


@Kernel
def save_kernel(pool: PoolArgs, slots: Indices, size: I64, saved: Words, TILE: tl.constexpr) -> None:
    index, slot = _tile(slots, size, TILE)
    live = state_of(load_word(pool, pool.hot, slot, slot >= 0)) == const.STATE_LIVE
    head, chain = load_pair(pool.hot, tl.where(live, slot, -1))
    fingerprint, writer = load_pair(pool.cold, tl.where(live, slot, -1))
    words = (head, chain, fingerprint, tl.where(live, writer | (const.FORMAT_VERSION << const.VERSION_SHIFT), 0))
    for word in tl.static_range(const.RECORD_WORDS):
        tl.store(saved + index * const.RECORD_WORDS + word, words[word], index < size)
    tally_slots(pool, const.KIND_RANGE, slot >= pool.num_slots, slot, slot)


@Kernel
def restore_kernel(
    pool: PoolArgs, slots: Indices, size: I64, saved: Words, check_bytes: I32, TILE: tl.constexpr
) -> None:
    index, slot = _tile(slots, size, TILE)
    head = tl.load(saved + index * const.RECORD_WORDS, index < size, other=0)
    chain = tl.load(saved + index * const.RECORD_WORDS + 1, index < size, other=0)
    fingerprint = tl.load(saved + index * const.RECORD_WORDS + 2, index < size, other=0)
    writer = tl.load(saved + index * const.RECORD_WORDS + 3, index < size, other=0)
    live, version = state_of(head) == const.STATE_LIVE, (writer >> const.VERSION_SHIFT) & 7
    readable = tl.where(live, version == const.FORMAT_VERSION, (head | chain | fingerprint | writer) == 0)
    target = writable_slot(pool, slot, slot >= 0)
    tally_slots(pool, const.KIND_RANGE, slot >= pool.num_slots, slot, slot)
    usable, _head = _usable(pool, slot)
    tally_slots(pool, const.KIND_STATE, live & usable & (target < 0), slot, slot)
    kept = live & readable
    store_pair(pool.hot, target, tl.where(kept, head, 0), tl.where(kept, chain, 0))
    fingerprint = tl.where(kept & (check_bytes != 0), fingerprint, 0)
    store_pair(pool.cold, target, fingerprint, tl.where(kept, writer & (const.WRITER_MASK | const.SAMPLED), 0))
    tl.debug_barrier()  # the tally reads the writers just stored
    tally_slots(pool, const.KIND_FORMAT, (target >= 0) & ~readable, slot, version)


@Kernel
def leaks_kernel(pool: PoolArgs, slots: Indices, size: I64, TILE: tl.constexpr) -> None:
    _index, slot = _tile(slots, size, TILE)
    usable, head = _usable(pool, slot)
    held = tl.where(pool.tracked != 0, state_of(head) != const.STATE_FREE, state_of(head) == const.STATE_LIVE)
    tally_slots(pool, const.KIND_STATE, usable & held, slot, slot)


@Kernel
def flush_kernel(pool: PoolArgs, state_reason: I32) -> None:
    flush_tallies(pool, tl.program_id(0), state_reason, tl.load(pool.counters + const.STEPS))
