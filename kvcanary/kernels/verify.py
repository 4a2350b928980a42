"""The last launch of a step, which gives each of its programs one kind of check."""

import triton.language as tl

from . import const
from .accounts import account_for_batch, account_for_requests
from .arguments import I32, BudgetArgs, PlanArgs, PoolArgs, RequestArgs, TableArgs, TokenArgs, WorkArgs
from .diagnose import diagnose_suspects
from .findings import flush_tallies
from .launch import Kernel
from .overlap import await_previous, start_early
from .prefixes import check_requests, check_tiles, prefetch_records
from .read_back import read_back
from .workspace import StepArgs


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
    """Program 0 accounts for the batch, and the next ones take its requests; then come new tokens, and tiles."""
    args = StepArgs(batch, table, plan, work, pool)
    program, helpers = tl.program_id(0), 1 + request_programs + token_programs
    if (tasks & const.AWAIT_PLAN) != 0:
        if OVERLAP and program >= helpers:
            prefetch_records(args, program - helpers, tl.num_programs(0) - helpers, TILE)
        await_previous(OVERLAP)
    else:
        start_early(OVERLAP)
    suspects = -1
    if program >= helpers:
        suspects = check_tiles(args, budget, program - helpers, tl.num_programs(0) - helpers, TILE, FAN, OVERLAP)
    elif program > request_programs:
        read_back(args, tokens, program - request_programs - 1, token_programs, SLOW_TILE, OVERLAP)
    elif program > 0:
        request = (program - 1) * SLOW_TILE + tl.arange(0, SLOW_TILE)
        account_for_requests(args, tasks, request)  # first, since it needs only the plan
        if (tasks & const.VERIFY) != 0:
            suspects = check_requests(args, request, OVERLAP)
    else:
        account_for_batch(args, budget, tasks)
        if (tasks & const.FLUSH) != 0:
            step = tl.load(work.step)
            await_previous(OVERLAP)
            # A step tallies only these two kinds. As a loop over a tensor, the flush is compiled once and not twice.
            kind = const.KIND_NON_FINITE + program
            while kind <= const.KIND_CONSTANT:
                flush_tallies(pool, kind, 0, step)
                kind += const.KIND_CONSTANT - const.KIND_NON_FINITE
    diagnose_suspects(args, suspects, SLOW_TILE)
