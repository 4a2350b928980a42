"""How the launches of a step address their workspace, and find their way in its plan."""

from typing import NamedTuple

import triton.language as tl

from . import const
from .arguments import BudgetArgs, PlanArgs, PoolArgs, RequestArgs, TableArgs, WorkArgs
from .launch import jit
from .primitives import TableRow


class StepArgs(NamedTuple):
    """What most of a step's device functions need."""

    batch: RequestArgs
    table: TableArgs
    plan: PlanArgs
    work: WorkArgs
    pool: PoolArgs


@jit
def request_field(work: WorkArgs, field: tl.constexpr, request: tl.tensor) -> tl.tensor:
    """Requests lie in blocks: the plan stores whole lines, and verify needs one address for a request's fields."""
    block, lane = request.to(tl.uint32) // const.REQUEST_BLOCK, request.to(tl.uint32) % const.REQUEST_BLOCK
    first = work.requests + (block.to(tl.int64) * (const.REQUEST_BLOCK * const.REQUEST_WORDS) + lane)
    return first + field * const.REQUEST_BLOCK


@jit
def request_number(work: WorkArgs, field: tl.constexpr, request: tl.tensor) -> tl.tensor:
    """A field that fits 32 bits."""
    return tl.load(request_field(work, field, request).to(tl.pointer_type(tl.int32)))


@jit
def table_row(work: WorkArgs, request: tl.tensor) -> TableRow:
    origin = request_field(work, const.ORIGIN, request).to(tl.pointer_type(tl.int32))
    return TableRow(tl.load(request_field(work, const.BASE, request)), origin)


@jit
def token_field(work: WorkArgs, field: tl.constexpr, token: tl.tensor) -> tl.tensor:
    return work.tokens + work.token_capacity * field + token


@jit
def clear_tally(tally: tl.tensor, stride: tl.constexpr, mask: tl.tensor) -> None:
    tl.store(tally, 0, mask)
    for word in tl.static_range(const.TALLY_KEY, const.TALLY_WORDS):
        tl.store(tally + word * stride, const.NEVER, mask)


@jit
def find_owner(offsets: tl.tensor, size: tl.tensor, target: tl.tensor, FAN: tl.constexpr) -> tl.tensor:
    """The last of `size` sorted offsets that is at most the scalar `target`. Probes FAN of them at a time."""
    low = 0
    span = size
    # A few are left to bisection, which needs no barrier.
    while span > (FAN + 31) // 32:
        stride = ((span + (FAN - 1)).to(tl.uint32) // FAN).to(tl.int32)
        probe = tl.arange(0, FAN) * stride
        below = tl.load(offsets + low + probe, probe < span, other=const.NEVER) <= target
        skipped = (tl.sum(below.to(tl.int32)) - 1) * stride
        low += skipped
        span = tl.minimum(stride, span - skipped)
    return low + find_owners(offsets + low, span, target)


@jit
def find_owners(offsets: tl.tensor, size: tl.tensor, targets: tl.tensor) -> tl.tensor:
    """`find_owner` for a vector of targets, by bisection."""
    low = (targets * 0).to(tl.int32)
    span = size
    while span > 1:
        half = span >> 1
        low = tl.where(tl.load(offsets + low + half) <= targets, low + half, low)
        span -= half
    return low


@jit
def token_owners(
    batch: RequestArgs, plan: PlanArgs, token: tl.tensor, inside: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each token's request, where `batch.size` is the trailing padding, and that request's first token.

    In decode, and in a lone prefill, every request has the mean number of tokens: try that before searching.
    """
    request = tl.minimum((token.to(tl.uint32) // batch.mean_tokens.to(tl.uint32)).to(tl.int32), batch.size)
    first = tl.load(plan.token_offsets + request).to(tl.int32)
    end = tl.load(plan.token_offsets + request + 1, request < batch.size, other=batch.num_tokens).to(tl.int32)
    if tl.max((inside & ((token < first) | (token >= end))).to(tl.int32)) != 0:
        request = find_owners(plan.token_offsets, batch.size + 1, token)
        first = tl.load(plan.token_offsets + request).to(tl.int32)
    return request, first


@jit
def run_start(work: WorkArgs, total: tl.tensor) -> tl.tensor:
    return rotation(tl.load(work.step), total)


@jit
def rotation(step: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Where this step's run of entries begins: `total` times the fractional part of step * phi, to 31 bits."""
    fraction = ((step.to(tl.uint64) * const.GOLDEN) >> 33).to(tl.int64)
    return (total >> 31) * fraction + (((total & 0x7FFFFFFF) * fraction) >> 31)


@jit
def verified_entries(budget: BudgetArgs, total: tl.tensor) -> tl.tensor:
    return tl.where(total > budget.verify, budget.verify * budget.rotate, total)
