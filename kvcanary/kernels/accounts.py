"""A step's counters, and its reports of bad rows and lengths. They run in the verify launch, where nothing waits."""

import triton.language as tl

from . import const
from .arguments import BudgetArgs
from .findings import Breach, LogLine, add_to_counter, emit, overrule
from .launch import jit
from .primitives import detached, load_index
from .requests import given_request, judge_request
from .workspace import StepArgs, request_field, verified_entries


@jit
def account_for_requests(args: StepArgs, tasks: tl.tensor, request: tl.tensor) -> None:
    batch, plan, work, pool = args.batch, args.plan, args.work, args.pool
    inside = request < batch.size
    extend = given_request(batch, request, inside).extend
    first_start = load_index(batch.extend_lens, request, inside & (batch.cumulative != 0) & (request == 0))
    first = tl.load(plan.token_offsets + request, inside, other=0)
    owned = tl.load(plan.token_offsets + request + 1, inside, other=0) - first
    planned = tl.load(plan.rows + request, inside, other=const.PADDING_REQUEST)
    real = planned >= 0
    vouched = tl.load(request_field(work, const.DIGEST, request), inside, other=0) != 0
    entries_before = tl.load(plan.entry_offsets + request, inside, other=0)
    reads = tl.load(plan.entry_offsets + request + 1, inside, other=0) > entries_before
    if (tasks & const.WRITE) != 0:
        add_to_counter(pool, const.TOKENS_WRITTEN, tl.sum(tl.where(real, owned, 0).to(tl.int32)))
    if (tasks & const.VERIFY) != 0:
        add_to_counter(pool, const.DIGESTS_CHECKED, tl.sum((reads & vouched).to(tl.int32)))
        add_to_counter(pool, const.IDENTITY_UNCHECKED, tl.sum((reads & ~vouched).to(tl.int32)))
    bad = (planned != const.PADDING_REQUEST) & (~real | (owned != extend))
    bad_start = first_start != 0
    if (batch.pinned_part == 0) & (detached(tl.max((bad | bad_start).to(tl.int32))) != 0):
        _report_requests(args, request, bad, first_start, first)


@jit
def _report_requests(
    args: StepArgs, request: tl.tensor, bad: tl.tensor, first_start: tl.tensor, first_token: tl.tensor
) -> None:
    """`first_start` is where `query_start_loc` begins, at the first request, and 0 at the others."""
    batch, work, pool = args.batch, args.work, args.pool
    due = detached(bad | (first_start != 0))
    judged = judge_request(batch, request, due)
    given, faults = judged.given, judged.bad
    room = tl.minimum(judged.longest - given.prefix, batch.num_tokens - first_token)
    # From the last reason to the first, so that the first wins. A request with no other fault has too many tokens.
    breach = Breach(tl.zeros_like(request) + const.BAD_LENGTH, room, given.extend)
    bad_list = faults.flat_list & ~faults.extend  # a bad length explains a bad list
    breach = overrule(breach, bad_list, const.BAD_LIST, judged.pages_wanted, judged.pages_listed)
    breach = overrule(breach, faults.prefix, const.BAD_LENGTH, judged.longest, given.prefix)
    breach = overrule(breach, faults.row, const.BAD_ROW, batch.height, given.row)
    breach = overrule(breach, ~bad, const.BAD_START, 0, first_start)
    position = tl.where(bad & (faults.row | faults.prefix), const.UNKNOWN, given.prefix)
    step = tl.load(work.step)
    line = LogLine(breach.reason, step, given.row, position, const.UNKNOWN, breach.expected, breach.found)
    emit(pool, due, request, line, 1)


@jit
def account_for_batch(args: StepArgs, budget: BudgetArgs, tasks: tl.tensor) -> None:
    batch, plan, work, pool = args.batch, args.plan, args.work, args.pool
    total, step = tl.load(plan.entry_offsets + batch.size), tl.load(work.step)
    if (tasks & const.VERIFY) != 0:
        verified, audited = verified_entries(budget, total), tl.minimum(total, budget.audit)
        add_to_counter(pool, const.ENTRIES_VERIFIED, verified)
        add_to_counter(pool, const.ENTRIES_SKIPPED, total - verified)
        add_to_counter(pool, const.ENTRIES_AUDITED, audited)
        add_to_counter(pool, const.ENTRIES_UNAUDITED, total - audited)
        if verified < total:
            earlier_overflows = add_to_counter(pool, const.OVERFLOW_STEPS, verified < total)
            tl.store(pool.mailbox + const.MAIL_OVERFLOWS, earlier_overflows + 1)
    if (tasks & const.ADVANCE) != 0:
        tl.store(pool.counters + const.STEPS, step + 1)
        tl.store(pool.mailbox + const.MAIL_HEARTBEAT, step + 1, step % const.HEARTBEAT_STEPS == 0)
