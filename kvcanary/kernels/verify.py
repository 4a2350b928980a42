"""Verify: a fixed grid shares the plan's tiles evenly, so a ragged batch takes as long as an even one.

A tile only decides whether anything is wrong. The first tile to fail in a request diagnoses that request.
"""

import triton.language as tl

from . import const
from .accounts import account_for_batch, account_for_requests
from .arguments import I32, BudgetArgs, PlanArgs, PoolArgs, RequestArgs, TableArgs, TokenArgs, WorkArgs
from .diagnose import diagnose_prefix
from .launch import Kernel, jit
from .overlap import await_previous, start_early
from .primitives import holds, load_pair, load_word, look_up, mix
from .read_back import read_back
from .workspace import StepArgs, find_owner, request_field, run_start, verified_entries


@jit
def _tile_of(batch: RequestArgs, plan: PlanArgs, entry: tl.tensor, FAN: tl.constexpr) -> tl.tensor:
    request = find_owner(plan.entry_offsets, batch.size, entry, FAN)
    return tl.load(plan.tile_offsets + request) + ((entry - tl.load(plan.entry_offsets + request)) >> plan.tile_shift)


@jit
def _rationed_tiles(args: StepArgs, budget: BudgetArgs, FAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """On overflow, the first tile of this step's run and how many it has. One that wraps may meet a tile twice."""
    batch, _table, plan, work, _pool = args
    total = tl.load(plan.entry_offsets + batch.size)
    start = run_start(work, total)
    last = start + budget.verify - 1
    lap = (last >= total).to(tl.int64)
    first_tile = _tile_of(batch, plan, start, FAN)
    last_tile = _tile_of(batch, plan, last - lap * total, FAN) + lap * tl.load(plan.tile_offsets + batch.size)
    return first_tile, (last_tile - first_tile + 1) * budget.rotate


@jit
def _rationed_span(
    args: StepArgs,
    budget: BudgetArgs,
    run: tuple[tl.tensor, ...],
    item: tl.tensor,
    TILE: tl.constexpr,
    FAN: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """On overflow the items are the run's tiles, cut to the run; then each request's last entry, if it has a digest."""
    batch, _table, plan, work, _pool = args
    if item < run[1]:
        total, tiles = tl.load(plan.entry_offsets + batch.size), tl.load(plan.tile_offsets + batch.size)
        lap = (run[0] + item >= tiles).to(tl.int64)
        tile = run[0] + item - lap * tiles
        request = find_owner(plan.tile_offsets, batch.size, tile, FAN)
        index = (tile - tl.load(plan.tile_offsets + request)) * TILE
        start = run_start(work, total) - lap * total - tl.load(plan.entry_offsets + request)
        begin, end = tl.maximum(index, start), tl.minimum(index + TILE, start + budget.verify)
    else:
        request = (item - run[1]).to(tl.int32)
        end = tl.load(plan.entry_offsets + request + 1) - tl.load(plan.entry_offsets + request)
        begin = tl.where((tl.load(request_field(work, const.DIGEST, request)) != 0) & (end > 0), end - 1, end)
    return request, begin.to(tl.int32), end.to(tl.int32)


@jit
def _span(
    args: StepArgs,
    budget: BudgetArgs,
    run: tuple[tl.tensor, ...],
    item: tl.tensor,
    TILE: tl.constexpr,
    FAN: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """An item's request, and its first and end entry within that request."""
    batch, _table, plan, _work, _pool = args
    if run[2]:
        request, begin, end = _rationed_span(args, budget, run, item, TILE, FAN)
    else:
        request = find_owner(plan.tile_offsets, batch.size, item, FAN)
        begin = (item - tl.load(plan.tile_offsets + request)).to(tl.int32) * TILE
        end = begin + TILE
    return request, begin, end


@jit
def _failures(
    args: StepArgs,
    span: tuple[tl.tensor, ...],
    linked: tl.tensor,
    first_item: tl.tensor,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tl.tensor:
    """Which of a span's entries fail. `linked` says whether the first one's link to the entry before it counts."""
    batch, table, plan, work, pool = args
    request, begin, end = span
    row, prefix = tl.load(plan.rows + request), tl.load(request_field(work, const.PREFIX, request)).to(tl.int32)
    digest = tl.load(request_field(work, const.DIGEST, request))
    oldest, lane = prefix - tl.minimum(prefix, batch.reach), tl.arange(0, TILE)
    position = oldest + begin + lane
    inside = position < tl.minimum(oldest + end, prefix)
    slot = look_up(table, row, position, inside)
    slot_before = look_up(table, row, oldest + begin - 1, linked)

    if first_item:
        await_previous(OVERLAP)
    changed = tl.load(request_field(work, const.AUDIT_TALLY, request)) != 0
    chain_before = load_word(pool, pool.hot + 1, slot_before, linked)
    head, chain = load_pair(pool.hot, slot)
    previous = tl.where(lane == 0, chain_before, tl.gather(chain, tl.maximum(lane - 1, 0), 0))
    unlinked = ((lane > 0) | linked) & (chain != previous + mix(head & const.CONTENT_MASK))
    foreign = (position == tl.where(digest != 0, prefix - 1, -1)) & (chain != digest)
    return (inside & (~holds(head, position) | unlinked | foreign)) | changed


@jit
def _verify_prefixes(
    args: StepArgs,
    budget: BudgetArgs,
    program: tl.tensor,
    programs: tl.tensor,
    TILE: tl.constexpr,
    SLOW_TILE: tl.constexpr,
    FAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    batch, _table, plan, _work, _pool = args
    total, items = tl.load(plan.entry_offsets + batch.size), tl.load(plan.tile_offsets + batch.size)
    first_tile, run_tiles, overflow = items * 0, items, verified_entries(budget, total) < total
    if overflow:
        first_tile, run_tiles = _rationed_tiles(args, budget, FAN)
        items = run_tiles + batch.size
    item = program.to(tl.int64)
    while item < items:
        # The inner loop is the hot one. It stops at a failure, so that the diagnosis takes none of its registers.
        suspect = -1
        while (item < items) & (suspect < 0):
            span = _span(args, budget, (first_tile, run_tiles, overflow), item, TILE, FAN)
            failures = _failures(args, span, (span[1] > 0) & (item < run_tiles), item == program, TILE, OVERLAP)
            suspect = tl.max(tl.where(failures, span[0], -1))
            item += programs
        if suspect >= 0:
            diagnose_prefix(args, suspect, SLOW_TILE)


@Kernel
def verify_kernel(
    batch: RequestArgs,
    table: TableArgs,
    tokens: TokenArgs,
    plan: PlanArgs,
    work: WorkArgs,
    pool: PoolArgs,
    budget: BudgetArgs,
    tasks: I32,
    request_programs: I32,
    token_programs: I32,
    TILE: tl.constexpr,
    SLOW_TILE: tl.constexpr,
    FAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Program 0 accounts for the batch and the next ones for its requests; then come new tokens, and prefixes."""
    # With no new tokens there was no write, and the launch before this one may be the plan.
    if token_programs == 0:
        await_previous(OVERLAP)
    else:
        start_early(OVERLAP)
    args = (batch, table, plan, work, pool)
    program, helpers = tl.program_id(0), 1 + request_programs + token_programs
    if program >= helpers:
        programs = tl.num_programs(0) - helpers
        _verify_prefixes(args, budget, program - helpers, programs, TILE, SLOW_TILE, FAN, OVERLAP)
    elif program > request_programs:
        read_back(args, tokens, program - request_programs - 1, token_programs, SLOW_TILE, OVERLAP)
    elif program > 0:
        account_for_requests(args, tasks, (program - 1) * SLOW_TILE + tl.arange(0, SLOW_TILE))
    else:
        account_for_batch(args, budget, tasks)
