"""The first launch of a step: its plan, each request's part of the workspace, and the records of a short step."""

import triton.language as tl

from . import const
from .arguments import I64, DigestArgs, PlanArgs, PoolArgs, RequestArgs, TableArgs, TokenArgs, WorkArgs
from .launch import Kernel
from .overlap import await_previous
from .plan import fill_plans
from .primitives import content_of, detached, load_index, load_word, look_up, mix, store_pair, writable_slot
from .requests import as_plain, carried_digest
from .workspace import clear_tally, request_field, table_row
from .write import NewRecord, store_records, write_spans


@Kernel
def begin_kernel(
    batch: RequestArgs,
    table: TableArgs,
    tokens: TokenArgs,
    plan: PlanArgs,
    work: WorkArgs,
    pool: PoolArgs,
    digests: DigestArgs,
    sampled: I64,
    BLOCK: tl.constexpr,
    PLAIN: tl.constexpr,
    WRITES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`sampled` is the bit that marks a recurrent state's record, or 0.

    PLAIN: the batch has no ranges, lists, cumulative lengths or carried digests, so their code is left out.
    WRITES: its requests and tokens fit one block, so this launch also stores their records, which saves a launch.
    """
    if PLAIN:
        batch = as_plain(batch)
    await_previous(OVERLAP)
    step = tl.load(pool.counters + const.STEPS)
    own = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    digest, carried = load_index(digests.given, own, own < batch.size), load_index(digests.rows, own, own < batch.size)
    if WRITES:
        is_token = own < batch.num_tokens
        token_id, slot = load_index(tokens.ids, own, is_token), load_index(tokens.slots, own, is_token)
    block = fill_plans(batch, plan, BLOCK)
    request, row, prefix, entries = block.request, block.checked.row, block.checked.prefix, block.entries
    if WRITES:
        slot = writable_slot(pool, slot, is_token)
    row_base = tl.where(table.by_request != 0, request, row) * table.row_stride
    base = tl.where(batch.list_bounds != 0, block.checked.list_base, row_base)
    inside = request < batch.size
    if not PLAIN and digests.depth != 0:
        digest, carried = carried_digest(digests, digest, carried, row, prefix)
        tl.store(request_field(work, const.CARRIED, request), carried, inside)
    tl.store(request_field(work, const.BASE, request), base, inside)
    tl.store(request_field(work, const.ORIGIN, request), block.checked.pinned, inside)
    seed = tl.where((digest == 0) & (prefix == 0), const.UNSALTED_ANCHOR, digest)
    unvouched = (entries > 0) & (digest == 0)
    if tl.max(unvouched.to(tl.int32)) != 0:
        # Reading seeds from the pool here, before any record is stored, keeps them free of races.
        tl.debug_barrier()  # the look-up reads the row that was just stored
        last_slot = look_up(table, table_row(work, tl.minimum(request, batch.size - 1)), prefix - 1, unvouched)
        seed |= load_word(pool, pool.hot + 1, last_slot, unvouched)
    tl.store(request_field(work, const.SEED, request), seed, inside)
    tl.store(request_field(work, const.PREFIX, request), prefix, inside)
    tl.store(request_field(work, const.OLDEST, request), prefix - entries, inside)
    tl.store(request_field(work, const.DIGEST, request), digest, inside)
    tl.store(request_field(work, const.CLAIMS, request), 0, inside)
    clear_tally(request_field(work, const.AUDIT_TALLY, request), const.REQUEST_BLOCK, inside)
    tl.store(request_field(work, const.CLAIMS, batch.size), 0)
    tl.store(work.step, step)
    if WRITES:
        tl.debug_barrier()  # all seeds are read, and the plan is stored
        has_tokens = (row >= 0) & (block.end_token > block.first_token)
        real = is_token & has_tokens
        elsewhere = has_tokens & ((block.first_token != own) | (block.end_token != own + 1))
        if (tokens.parents != 0) | (detached(tl.max(elsewhere.to(tl.int32))) != 0):
            write_spans(batch, tokens, plan, work, pool, digests, sampled, BLOCK, BLOCK, False)
        else:  # as in decode, token i is the only one of request i
            chain = seed + mix(content_of(prefix, token_id))
            if not PLAIN and digests.depth != 0:
                place = tl.where(real & (carried >= 0), carried + prefix % digests.depth, -1)
                store_pair(digests.carried, place, (prefix + 1).to(tl.int64), chain)
            record = NewRecord(content_of(prefix, token_id), chain, row)
            store_records(work, pool, own, is_token, tl.where(real, slot, -1), record, step, sampled)
