"""A step's counters, and its reports of bad rows and lengths. They run in the verify launch, where nothing waits."""

import triton.language as tl

from . import const
from .arguments import BudgetArgs
from .findings import add_to_counter, emit
from .launch import jit
from .requests import given_lengths, judge_request
from .workspace import StepArgs, request_field, verified_entries


@jit
def account_for_requests(args: StepArgs, tasks: tl.tensor, request: tl.tensor) -> None:
    batch, _table, plan, work, pool = args
    inside = request < batch.size
    extend = given_lengths(batch, request, inside)[2]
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
    if (batch.pinned_part == 0) & (tl.max(bad.to(tl.int32)) != 0):
        _report_requests(args, request, bad, first)


@jit
def _report_requests(args: StepArgs, request: tl.tensor, bad: tl.tensor, first_token: tl.tensor) -> None:
    batch, _table, _plan, work, pool = args
    given, verdicts, derived = judge_request(batch, request, bad)
    row, prefix, extend = given
    bad_row, bad_prefix, bad_list, longest = verdicts[1], verdicts[2], verdicts[4] & ~verdicts[3], derived[0]
    room = tl.minimum(longest - prefix, batch.num_tokens - first_token)
    reason = tl.where(bad_row, const.BAD_ROW, tl.where(bad_list & ~bad_prefix, const.BAD_LIST, const.BAD_LENGTH))
    position = tl.where(bad_row | bad_prefix, const.UNKNOWN, prefix)
    expected = tl.where(bad_row, batch.height, tl.where(bad_prefix, longest, tl.where(bad_list, derived[4], room)))
    found = tl.where(bad_row, row, tl.where(bad_prefix, prefix, tl.where(bad_list, derived[5], extend)))
    emit(pool, bad, request, (reason, tl.load(work.step), row, position, const.UNKNOWN, expected, found), 1)


@jit
def account_for_batch(args: StepArgs, budget: BudgetArgs, tasks: tl.tensor) -> None:
    batch, _table, plan, work, pool = args
    total, step = tl.load(plan.entry_offsets + batch.size), tl.load(work.step)
    if (tasks & const.VERIFY) != 0:
        verified, audited = verified_entries(budget, total), tl.minimum(total, budget.audit)
        add_to_counter(pool, const.ENTRIES_VERIFIED, verified)
        add_to_counter(pool, const.ENTRIES_SKIPPED, total - verified)
        add_to_counter(pool, const.ENTRIES_AUDITED, audited)
        add_to_counter(pool, const.ENTRIES_UNAUDITED, total - audited)
        if verified < total:
            tl.store(
                pool.mailbox + const.MAIL_OVERFLOWS, add_to_counter(pool, const.OVERFLOW_STEPS, verified < total) + 1
            )
    if (tasks & const.ADVANCE) != 0:
        tl.store(pool.counters + const.STEPS, step + 1)
        tl.store(pool.mailbox + const.MAIL_HEARTBEAT, step + 1, step % const.HEARTBEAT_STEPS == 0)
