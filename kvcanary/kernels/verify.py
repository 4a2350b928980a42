"""Verify: a fixed grid shares the plan's tiles evenly, so a ragged batch takes as long as an even one.

A tile only decides whether anything is wrong. The first tile to fail in a request diagnoses that request.
"""

import triton.language as tl

from . import const
from .arguments import I32, PlanArgs, PoolArgs, RequestArgs, TableArgs, TokenArgs, WorkArgs
from .diagnose import diagnose_prefix
from .findings import claim, request_words
from .launch import Kernel, jit
from .overlap import await_previous, start_early
from .primitives import find_owner, holds, load_pair, load_word, look_up, mix
from .read_back import read_back

_Step = tuple[RequestArgs, TableArgs, PlanArgs, WorkArgs, PoolArgs]


@jit
def _span(args: _Step, item: tl.tensor, TILE: tl.constexpr, FAN: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A work item's request, its first and end entry within that request, and whether it checks links.

    The items are the tiles of this step's run; then, on overflow, each request's last entry if it has a digest.
    """
    batch, _table, plan, work, _pool = args
    run_tiles = tl.load(work.header + const.RUN_TILES)
    if item < run_tiles:
        # A run that wraps sees the batch laid out twice.
        tile, total_tiles = tl.load(work.header + const.FIRST_TILE) + item, tl.load(work.header + const.TOTAL_TILES)
        lap = tl.where(tile >= total_tiles, tl.load(work.header + const.TOTAL_ENTRIES), 0)
        tile = tl.where(tile >= total_tiles, tile - total_tiles, tile)
        request = find_owner(plan.tile_offsets, batch.size, tile, FAN)
        base = tl.load(plan.entry_offsets + request) + lap
        index = (tile - tl.load(plan.tile_offsets + request)) * TILE
        begin = tl.maximum(index, tl.load(work.header + const.RUN_START) - base).to(tl.int32)
        end = tl.minimum(index + TILE, tl.load(work.header + const.RUN_END) - base).to(tl.int32)
    else:
        request = (item - run_tiles).to(tl.int32)
        end = (tl.load(plan.entry_offsets + request + 1) - tl.load(plan.entry_offsets + request)).to(tl.int32)
        begin = tl.where((tl.load(request_words(work, request) + const.DIGEST) != 0) & (end > 0), end - 1, end)
    return request, begin, end, item < run_tiles


@jit
def _span_fails(
    args: _Step, span: tuple[tl.tensor, ...], first_item: tl.tensor, TILE: tl.constexpr, OVERLAP: tl.constexpr
) -> tl.tensor:
    batch, table, plan, work, pool = args
    request, begin, end, check_links = span
    words, row = request_words(work, request), tl.load(plan.rows + request)
    prefix, digest = tl.load(words + const.PREFIX).to(tl.int32), tl.load(words + const.DIGEST)
    oldest = prefix - tl.minimum(prefix, batch.reach)
    lane = tl.arange(0, TILE)
    position = oldest + begin + lane
    inside, linked = position < tl.minimum(oldest + end, prefix), (begin > 0) & check_links
    slot = look_up(table, row, position, inside)
    slot_before = look_up(table, row, oldest + begin - 1, linked)

    if first_item:
        await_previous(OVERLAP)
    changed = tl.load(words + const.AUDIT_TALLY + const.TALLY_COUNT)
    chain_before = load_word(pool, pool.hot + 1, slot_before, linked)
    head, chain = load_pair(pool.hot, slot)
    previous = tl.where(lane == 0, chain_before, tl.gather(chain, tl.maximum(lane - 1, 0), 0))
    unlinked = ((lane > 0) | linked) & (chain != previous + mix(head & const.CONTENT_MASK))
    foreign = (position == tl.where(digest != 0, prefix - 1, -1)) & (chain != digest)
    failed = inside & (~holds(head, position) | unlinked | foreign)
    return (tl.max(failed.to(tl.int32)) != 0) | (changed != 0)


@Kernel
def verify_kernel(
    batch: RequestArgs,
    table: TableArgs,
    tokens: TokenArgs,
    plan: PlanArgs,
    work: WorkArgs,
    pool: PoolArgs,
    token_programs: I32,
    TILE: tl.constexpr,
    SLOW_TILE: tl.constexpr,
    FAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The first `token_programs` programs read back the new tokens; the rest verify prefixes."""
    # With no new tokens there was no write, and the launch before this one may be the plan.
    if token_programs == 0:
        await_previous(OVERLAP)
    else:
        start_early(OVERLAP)
    args = (batch, table, plan, work, pool)
    program = tl.program_id(0)
    if program < token_programs:
        read_back(args, tokens, program, token_programs, SLOW_TILE, OVERLAP)
    else:
        items = tl.load(work.header + const.ITEMS)
        item = (program - token_programs).to(tl.int64)
        while item < items:
            span = _span(args, item, TILE, FAN)
            if _span_fails(args, span, item == program - token_programs, TILE, OVERLAP):  # noqa: SIM102  `and` is eager
                if claim(work, span[0], const.CLAIM_PREFIX):
                    diagnose_prefix(args, span[0], SLOW_TILE)
            item += tl.num_programs(0) - token_programs
