"""Holds pinned positions, which a gap parts from the window, to their own request. `backend.Pins` says how.

These run only for a batch with `pinned_lens`, after its records are stored. Their launches do not overlap with others.
"""

import triton.language as tl

from . import const
from .arguments import I32, PinArgs, PlanArgs, PoolArgs, RequestArgs, TableArgs, TokenArgs, WorkArgs
from .launch import Kernel
from .primitives import TableRow, holds, load_index, load_pair, look_up, position_of, store_pair
from .workspace import request_field, request_number, table_row, token_field, token_owners


@Kernel
def recall_pins_kernel(
    batch: RequestArgs,
    table: TableArgs,
    tokens: TokenArgs,
    plan: PlanArgs,
    work: WorkArgs,
    pool: PoolArgs,
    pins: PinArgs,
    trusting: I32,
    TILE: tl.constexpr,
) -> None:
    """Find each request's pinned chain: as its last prefix slot remembers it, and as its new tokens are to."""
    number = tl.program_id(0) * TILE + tl.arange(0, TILE)
    request = tl.minimum(number, batch.size - 1)
    row, pinned = table_row(work, request), request_number(work, const.ORIGIN, request)
    prefix, oldest = request_number(work, const.PREFIX, request), request_number(work, const.OLDEST, request)
    digest = tl.load(request_field(work, const.DIGEST, request))
    has_pins = (number < batch.size) & (tl.load(plan.rows + request) >= 0) & (pinned > 0)

    last_slot = look_up(table, row, prefix - 1, has_pins & (digest != 0) & (prefix > oldest))
    key, remembered = load_pair(pins.remembered, last_slot)
    recalled = tl.where(key == digest + pinned, remembered, 0)

    extend = tl.load(plan.token_offsets + request + 1) - tl.load(plan.token_offsets + request)
    ends_in_the_prefix = (pinned <= prefix) & (trusting != 0)
    ends_in_new_tokens = (pinned > prefix) & (pinned <= prefix + extend) & (tokens.parents == 0)
    # A flat list has the pinned pages first, whatever it leaves out after them.
    base = tl.where(batch.list_bounds != 0, load_index(batch.list_bounds, request, has_pins), row.base)
    wanted = has_pins & (ends_in_the_prefix | ends_in_new_tokens)
    head, chain = load_pair(pool.hot, look_up(table, TableRow(base, row.origin_address), pinned - 1, wanted))
    seen = tl.where(holds(head, pinned - 1), chain, 0)

    tl.store(pins.recalled + number, recalled, number < batch.size)
    tl.store(pins.passed_on + number, tl.where(recalled != 0, recalled, seen), number < batch.size)


@Kernel
def remember_pins_kernel(batch: RequestArgs, plan: PlanArgs, work: WorkArgs, pins: PinArgs, TILE: tl.constexpr) -> None:
    """Leave each request's pinned chain beside its new tokens."""
    token = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside = token < batch.num_tokens
    request, _first = token_owners(batch, plan, token, inside)
    slot = tl.load(token_field(work, const.TOKEN_SLOT, token), inside, other=-1)
    stored = slot >= 0
    position = position_of(tl.load(token_field(work, const.TOKEN_HEAD, token), stored, other=0))
    chain = tl.load(token_field(work, const.TOKEN_CHAIN, token), stored, other=0)
    pinned = tl.load(request_field(work, const.ORIGIN, request), stored, other=0)
    pinned_chain = tl.load(pins.passed_on + request, stored, other=0)
    due = (pinned_chain != 0) & (position >= pinned - 1)
    store_pair(pins.remembered, tl.where(due, slot, -1), chain + pinned, pinned_chain)
