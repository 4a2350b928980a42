"""A step's counters, and its reports of bad rows and lengths. They run in the verify launch, where nothing waits."""

import triton.language as tl

from . import const
from .arguments import BudgetArgs, PoolArgs
from .findings import emit
from .launch import jit
from .plan import given_lengths
from .workspace import StepArgs, request_field, verified_entries


@jit
def _count(pool: PoolArgs, counter: tl.constexpr, amount: tl.tensor) -> tl.tensor:
    return tl.atomic_add(pool.counters + counter, amount.to(tl.int64), sem="relaxed")


@jit
def account_for_requests(args: StepArgs, tasks: tl.tensor, request: tl.tensor) -> None:
    batch, _table, plan, work, pool = args
    inside = request < batch.size
    row, prefix, extend, padding, bad_row, bad_prefix = given_lengths(batch, request, inside)
    first = tl.load(plan.token_offsets + request, inside, other=0)
    owned = tl.load(plan.token_offsets + request + 1, inside, other=0) - first
    real = tl.load(plan.rows + request, inside, other=const.PADDING_REQUEST) >= 0
    vouched = tl.load(request_field(work, const.DIGEST, request), inside, other=0) != 0
    if (tasks & const.WRITE) != 0:
        _count(pool, const.TOKENS_WRITTEN, tl.sum(tl.where(real, owned, 0).to(tl.int32)))
    if (tasks & const.VERIFY) != 0:
        reads = real & (prefix > 0) & (batch.reach > 0)
        _count(pool, const.DIGESTS_CHECKED, tl.sum((reads & vouched).to(tl.int32)))
        _count(pool, const.IDENTITY_UNCHECKED, tl.sum((reads & ~vouched).to(tl.int32)))
    bad = ~padding & (~real | (owned != extend))
    if tl.max(bad.to(tl.int32)) != 0:
        room = tl.minimum(batch.longest - prefix, batch.num_tokens - first)
        reason = tl.where(bad_row, const.BAD_ROW, const.BAD_LENGTH)
        position = tl.where(bad_row | bad_prefix, const.UNKNOWN, prefix)
        expected = tl.where(bad_row, batch.height, tl.where(bad_prefix, batch.longest, room))
        found = tl.where(bad_row, row, tl.where(bad_prefix, prefix, extend))
        emit(pool, bad, request, (reason, tl.load(work.step), row, position, const.UNKNOWN, expected, found), 1)


@jit
def account_for_batch(args: StepArgs, budget: BudgetArgs, tasks: tl.tensor) -> None:
    batch, _table, plan, work, pool = args
    total, step = tl.load(plan.entry_offsets + batch.size), tl.load(work.step)
    if (tasks & const.VERIFY) != 0:
        verified, audited = verified_entries(budget, total), tl.minimum(total, budget.audit)
        _count(pool, const.ENTRIES_VERIFIED, verified)
        _count(pool, const.ENTRIES_SKIPPED, total - verified)
        _count(pool, const.ENTRIES_AUDITED, audited)
        _count(pool, const.ENTRIES_UNAUDITED, total - audited)
        if verified < total:
            tl.store(pool.mailbox + const.MAIL_OVERFLOWS, _count(pool, const.OVERFLOW_STEPS, verified < total) + 1)
    if (tasks & const.ADVANCE) != 0:
        tl.store(pool.counters + const.STEPS, step + 1)
        tl.store(pool.mailbox + const.MAIL_HEARTBEAT, step + 1, step % const.HEARTBEAT_STEPS == 0)
