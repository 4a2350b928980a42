"""Says what is wrong with a prefix that failed verification: the slow, exact half of verify."""

from typing import NamedTuple

import triton.language as tl

from . import const
from .arguments import PoolArgs, TableArgs, WorkArgs
from .findings import LogLine, claim, count_reasons, emit, read_tally
from .launch import jit
from .primitives import TableRow, detached, entry_as_given, holds, load_word, look_up, mix, position_of, state_of
from .workspace import StepArgs, request_field, request_number, table_row


class _Fetched(NamedTuple):
    """A position's slot, or -1, and the record there."""

    head: tl.tensor
    chain: tl.tensor
    slot: tl.tensor


@jit
def _fetch(table: TableArgs, pool: PoolArgs, row: TableRow, position: tl.tensor, mask: tl.tensor) -> _Fetched:
    slot = look_up(table, row, position, mask)
    return _Fetched(load_word(pool, pool.hot, slot, mask), load_word(pool, pool.hot + 1, slot, mask), slot)


@jit
def add_suspect(work: WorkArgs, suspects: tl.tensor, request: tl.tensor) -> tl.tensor:
    """Put a request at the head of this program's list, unless it is on one already. The empty list is -1.

    Suspects wait on a list so that their diagnosis takes no registers from the loop that finds them.
    """
    if claim(work, request, const.CLAIM_PREFIX):
        tl.store(request_field(work, const.NEXT_SUSPECT, request), suspects)
        suspects = request
    return suspects


@jit
def diagnose_suspects(args: StepArgs, suspects: tl.tensor, TILE: tl.constexpr) -> None:
    while suspects >= 0:
        tl.debug_barrier()  # one thread stored the list, and all read it
        _diagnose(args, suspects, TILE)
        suspects = tl.load(request_field(args.work, const.NEXT_SUSPECT, suspects)).to(tl.int32)


@jit
def _diagnose(args: StepArgs, request: tl.tensor, TILE: tl.constexpr) -> None:
    """Walk all that the request reads, whatever the budget, and report the first entry for each reason."""
    table, plan, work, pool = args.table, args.plan, args.work, args.pool
    row, digest = table_row(work, request), tl.load(request_field(work, const.DIGEST, request))
    prefix, oldest = request_number(work, const.PREFIX, request), request_number(work, const.OLDEST, request)

    first = tl.full([const.REASON_LANES], const.NOWHERE, tl.int32)
    count = tl.zeros([const.REASON_LANES], tl.int32)
    last_break = -1
    start = oldest
    while start < prefix:
        place = start + tl.arange(0, TILE)
        inside = place < prefix
        here = _fetch(table, pool, row, place, inside)
        before = _fetch(table, pool, row, place - 1, inside & (place > oldest))
        state = state_of(here.head)
        broken = holds(before.head, place - 1) & (here.chain != before.chain + mix(here.head & const.CONTENT_MASK))
        verdict = tl.where(holds(here.head, place), tl.where(broken, const.BROKEN_CHAIN, 0), const.MISPLACED)
        verdict = tl.where(state == const.STATE_FREE, const.FREED, verdict)
        verdict = tl.where(state == const.STATE_UNWRITTEN, const.UNWRITTEN, verdict)
        verdict = tl.where(state == const.STATE_RESERVED, const.RESERVED_SLOT, verdict)
        verdict = tl.where(inside, tl.where(here.slot < 0, const.BAD_SLOT, verdict), 0)
        first, count = count_reasons(first, count, detached(verdict), place)
        last_break = tl.maximum(last_break, tl.max(tl.where(verdict == const.BROKEN_CHAIN, place, -1)))
        start += TILE

    # From here on, lane r reports reason r. Lane 0 is spare, and takes the entry before the last break.
    lane = tl.arange(0, const.REASON_LANES)
    before_last, after_first = lane == 0, lane == const.BROKEN_CHAIN
    first_break, breaks = tl.min(tl.where(after_first, first, const.NOWHERE)), tl.sum(tl.where(after_first, count, 0))
    last = _fetch(table, pool, row, prefix - 1, (digest != 0) & (oldest < prefix))
    foreign = holds(last.head, prefix - 1) & (last.chain != digest)
    cleared = holds(last.head, prefix - 1) & (last.chain == digest)
    # The reference's `_chain_rules` explains who is blamed for a break.
    blame_after = (breaks > 0) & (~cleared | (breaks == 2)) & (~foreign | (breaks == 1))
    blame_before = (breaks > 0) & ~foreign & ~(blame_after & (last_break - 1 == first_break))
    changed, changed_position, fresh = read_tally(request_field(work, const.AUDIT_TALLY, request), const.REQUEST_BLOCK)

    count = tl.where(after_first, blame_after.to(tl.int32), tl.where(before_last, blame_before.to(tl.int32), count))
    count = tl.where(lane == const.WRONG_PREFIX, foreign.to(tl.int32), count)
    count = detached(tl.where(lane == const.KV_CHANGED, changed.to(tl.int32), count))
    position = tl.where(before_last, last_break - 1, tl.where(lane == const.WRONG_PREFIX, prefix - 1, first))
    position = tl.where(lane == const.KV_CHANGED, changed_position.to(tl.int32), position)
    head, chain, slot = _fetch(table, pool, row, position, count > 0)
    entry, named = entry_as_given(table, row, position, count > 0)
    other = _fetch(table, pool, row, position + tl.where(before_last, 1, -1), (count > 0) & (before_last | after_first))

    expected = tl.zeros_like(chain) + const.UNKNOWN
    found = tl.where(before_last | after_first | (lane == const.WRONG_PREFIX), chain, expected)
    expected = tl.where(lane == const.BAD_SLOT, table.num_pages, expected)
    found = tl.where(lane == const.BAD_SLOT, entry, found)
    expected = tl.where(lane == const.MISPLACED, position, expected)
    found = tl.where(lane == const.MISPLACED, position_of(head), found)
    expected = tl.where(after_first, other.chain + mix(head & const.CONTENT_MASK), expected)
    expected = tl.where(before_last, other.chain - mix(other.head & const.CONTENT_MASK), expected)
    expected = tl.where(lane == const.WRONG_PREFIX, digest, expected)
    expected = tl.where(lane == const.KV_CHANGED, load_word(pool, pool.cold, slot, count > 0), expected)
    found = tl.where(lane == const.KV_CHANGED, fresh, found)
    reason = tl.where(before_last, const.BROKEN_CHAIN, lane)
    line = LogLine(reason, tl.load(work.step), tl.load(plan.rows + request), position, named, expected, found)
    emit(pool, count > 0, request, line, count)
