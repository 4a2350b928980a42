"""How kernels group what they find and send it to the host. A healthy step runs none of this."""

from typing import NamedTuple

import triton.language as tl

from . import const
from .arguments import PoolArgs, WorkArgs
from .launch import jit
from .primitives import load_word
from .workspace import clear_tally, request_field


class Breach(NamedTuple):
    """The rule that each element breaks."""

    reason: tl.tensor  # 0 for none
    expected: tl.tensor
    found: tl.tensor


class LogLine(NamedTuple):
    """The fields of a `Violation` that a check knows. One that does not apply is UNKNOWN."""

    reason: tl.tensor
    step: tl.tensor
    row: tl.tensor
    position: tl.tensor
    slot: tl.tensor
    expected: tl.tensor
    found: tl.tensor


@jit
def claim(work: WorkArgs, request: tl.tensor, bit: tl.constexpr) -> tl.tensor:
    """True for the first program to ask. It diagnoses the whole request, so the report does not depend on a race."""
    return (tl.atomic_or(request_field(work, const.CLAIMS, request), bit, sem="relaxed") & bit) == 0


@jit
def overrule(breach: Breach, broken: tl.tensor, reason: tl.constexpr, expected: tl.tensor, found: tl.tensor) -> Breach:
    """Where `broken`, this reason replaces whatever was found before."""
    return Breach(
        tl.where(broken, reason, breach.reason),
        tl.where(broken, expected, breach.expected),
        tl.where(broken, found, breach.found),
    )


@jit
def add_to_counter(pool: PoolArgs, counter: tl.constexpr, amount: tl.tensor) -> tl.tensor:
    return tl.atomic_add(pool.counters + counter, amount.to(tl.int64), sem="relaxed")


@jit
def count_reasons(
    first: tl.tensor, count: tl.tensor, reason: tl.tensor, place: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Fold a tile's reasons, 0 for none, into each reason's first place and count."""
    kind = tl.max(reason)
    while kind > 0:
        lane = tl.arange(0, const.REASON_LANES) == kind
        hit = reason == kind
        first = tl.where(lane, tl.minimum(first, tl.min(tl.where(hit, place, const.NOWHERE))), first)
        count += tl.where(lane, tl.sum(hit.to(tl.int32)), 0)
        reason = tl.where(hit, 0, reason)
        kind = tl.max(reason)
    return first, count


@jit
def add_to_tally(tally: tl.tensor, stride: tl.constexpr, mask: tl.tensor, key: tl.tensor, value: tl.tensor) -> None:
    """Count findings from any number of programs. The value kept is that of the lowest key, if keys fit 31 bits."""
    key = key.to(tl.int64)
    low, high = value & const.TOKEN_MASK, (value >> 32) & const.TOKEN_MASK
    tl.atomic_add(tally, 1, mask, sem="relaxed")
    tl.atomic_min(tally + stride * const.TALLY_KEY, key, mask, sem="relaxed")
    tl.atomic_min(tally + stride * const.TALLY_LOW, (key << 32) | low, mask, sem="relaxed")
    tl.atomic_min(tally + stride * const.TALLY_HIGH, (key << 32) | high, mask, sem="relaxed")


@jit
def read_tally(tally: tl.tensor, stride: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The number of findings, the lowest key among them, and that one's value."""
    low, high = tl.load(tally + stride * const.TALLY_LOW), tl.load(tally + stride * const.TALLY_HIGH)
    return tl.load(tally), tl.load(tally + stride * const.TALLY_KEY), (high << 32) | (low & const.TOKEN_MASK)


@jit
def tally_slots(pool: PoolArgs, kind: tl.constexpr, mask: tl.tensor, slot: tl.tensor, value: tl.tensor) -> None:
    """Count findings about slots outside a batch, by last writer. `flush_kernel` reports them."""
    if tl.max(mask.to(tl.int32)) != 0:
        group = (load_word(pool, pool.cold + 1, slot, mask) & const.ROW_MASK) % const.WRITER_GROUPS
        add_to_tally(pool.tallies + (group + kind * const.WRITER_GROUPS) * const.TALLY_WORDS, 1, mask, slot, value)


@jit
def emit(pool: PoolArgs, mask: tl.tensor, bucket: tl.tensor, line: LogLine, count: tl.tensor) -> None:
    """Write violations into the log in host memory.

    The host may be reading meanwhile; the checksum tells it which rows are whole.
    """
    zero = tl.zeros_like(mask).to(tl.int64)
    bucket = (zero + bucket) % pool.buckets
    ticket = tl.atomic_add(pool.tickets + bucket, 1, mask, sem="relaxed")
    unread = ticket - tl.load(pool.mailbox + const.MAIL_READ + bucket, mask, other=0, volatile=True)
    place = tl.where(unread < const.LOG_FIRST, ticket % const.LOG_FIRST, ticket % const.LOG_LATEST + const.LOG_FIRST)
    words = pool.log + (bucket * (const.LOG_FIRST + const.LOG_LATEST) + place) * const.LOG_WORDS
    writer = load_word(pool, pool.cold + 1, zero + line.slot, mask)
    fields = (
        line.reason,
        line.step,
        line.row,
        line.position,
        line.slot,
        line.expected,
        line.found,
        writer,
        count,
        ticket + 1,
    )
    checksum = zero.to(tl.uint64)
    for index in tl.static_range(const.LOG_FIELDS + 1):
        field = zero + fields[index]
        tl.store(words + index, field, mask)
        checksum = checksum * const.GOLDEN + field.to(tl.uint64)
    tl.store(words + const.LOG_FIELDS + 1, checksum.to(tl.int64), mask)
    # The barrier and the system-wide fence make the rows visible to the host before the flag is.
    tl.debug_barrier()
    tl.atomic_add(pool.counters + const.VIOLATIONS_FOUND, tl.sum(mask.to(tl.int64)), sem="acq_rel", scope="sys")
    tl.store(pool.mailbox + const.MAIL_FLAG, 1)


@jit
def flush_tallies(pool: PoolArgs, kind: tl.tensor, state_reason: tl.tensor, step: tl.tensor) -> None:
    """Report and clear the tallies of one kind. `state_reason` says what KIND_STATE means for this call."""
    group = tl.arange(0, const.WRITER_GROUPS)
    tally = pool.tallies + (kind * const.WRITER_GROUPS + group) * const.TALLY_WORDS
    count, slot, value = read_tally(tally, 1)
    if tl.max(count) != 0:
        reason, expected, found = kind * 0 + state_reason, tl.zeros_like(slot) + const.UNKNOWN, value
        if kind == const.KIND_RANGE:
            reason, expected, found = const.BAD_SLOT, tl.zeros_like(slot) + pool.num_slots, slot
        elif kind == const.KIND_FORMAT:
            reason, expected = const.BAD_RECORD, tl.zeros_like(slot) + const.FORMAT_VERSION
        elif kind == const.KIND_BYTES:
            reason, expected = const.KV_CHANGED, load_word(pool, pool.cold, slot, count != 0)
        elif kind == const.KIND_CONSTANT:
            reason, slot = const.CONSTANT_CHANGED, expected
        else:
            reason = tl.where(kind == const.KIND_NON_FINITE, const.NON_FINITE, reason)
            reason, found = tl.where(kind == const.KIND_POISON, const.KV_NOT_WRITTEN, reason), expected
        emit(pool, count != 0, group, LogLine(reason, step, const.UNKNOWN, const.UNKNOWN, slot, expected, found), count)
        clear_tally(tally, 1, count != 0)
