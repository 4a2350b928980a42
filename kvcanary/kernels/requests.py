"""Reads each request of a batch, however the engine spells it, and decides what it reads."""

import triton.language as tl

from . import const
from .arguments import DigestArgs, Indices, RequestArgs
from .launch import jit
from .primitives import load_index


@jit
def as_plain(batch: RequestArgs) -> RequestArgs:
    """The same batch, if it has no ranges, lists or cumulative lengths, so that the compiler leaves their code out."""
    none, zero = batch.read_from * 0, batch.size * 0
    return RequestArgs(
        batch.rows,
        batch.prefix_lens,
        batch.extend_lens,
        zero,
        batch.size,
        batch.num_tokens,
        batch.mean_tokens,
        batch.height,
        batch.longest,
        batch.reach,
        batch.padding_row,
        none,
        none,
        none,
        zero,
        zero,
        zero,
        zero,
    )


@jit
def given_lengths(batch: RequestArgs, request: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    """The row, prefix length and extend length, unchecked."""
    cumulative = batch.cumulative != 0  # with no branch on it, all the loads leave together
    row, prefix = load_index(batch.rows, request, mask), load_index(batch.prefix_lens, request, mask)
    extend = load_index(batch.extend_lens, request + batch.cumulative, mask)
    extend -= load_index(batch.extend_lens, request, mask & cumulative & (request > 0))
    row = tl.where(cumulative & (prefix == 0), -1, tl.where(cumulative & (batch.rows == 0), request, row))
    return row, tl.where(cumulative, prefix - extend, prefix), extend


@jit
def _position(values: Indices, request: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(load_index(values, request, mask), 0), const.MAX_POSITIONS).to(tl.int32)


@jit
def judge_request(batch: RequestArgs, request: tl.tensor, mask: tl.tensor) -> tuple[tuple[tl.tensor, ...], ...]:
    """Three groups. As given: row, prefix and extend lengths. Which is padding, and what is bad: row, prefix, extend,
    list. What follows: the longest it may be, its oldest position, its pinned ones, and its list's base and lengths.
    """
    row, prefix, extend = given_lengths(batch, request, mask)
    padding = ~mask | (row < 0) | (row == batch.padding_row)
    short = prefix.to(tl.int32)  # all that follows from it is dropped if it is bad
    oldest, origin, longest = (
        tl.maximum(short - batch.reach, 0),
        tl.zeros_like(short),
        tl.zeros_like(short) + batch.longest,
    )
    if (batch.read_from | batch.pinned_lens) != 0:
        origin = _position(batch.pinned_lens, request, mask)
        oldest = tl.maximum(oldest, tl.minimum(_position(batch.read_from, request, mask), short))
        oldest = tl.where(origin >= oldest, 0, oldest)
        longest = tl.where(origin > batch.columns - batch.ring, batch.columns, longest)
    bad_row = (row >= batch.height) & (batch.list_bounds == 0)
    bad_prefix, bad_extend = prefix.to(tl.uint64) > longest.to(tl.uint64), (extend < 0) | (extend > longest - prefix)
    base, wanted, found = tl.zeros_like(row), tl.zeros_like(row), tl.zeros_like(row)
    if batch.list_bounds != 0:
        begin, end = load_index(batch.list_bounds, request, mask), load_index(batch.list_bounds, request + 1, mask)
        skipped = tl.maximum(oldest // batch.page_size - _pages(origin, batch), 0)
        wanted = (_pages(short + extend.to(tl.int32), batch) - skipped).to(tl.int64)
        held = tl.minimum(tl.maximum(end, 0), batch.height) - tl.minimum(tl.maximum(begin, 0), batch.height)
        found = tl.where(end - begin == wanted, held, end - begin)
        base = begin - tl.where(batch.pinned_part != 0, 0, skipped)
    verdicts = (padding, bad_row, bad_prefix, bad_extend, found != wanted)
    return (row, prefix, extend), verdicts, (longest, oldest, origin, base, wanted, found)


@jit
def _pages(tokens: tl.tensor, batch: RequestArgs) -> tl.tensor:
    return (tokens + (batch.page_size - 1)) // batch.page_size


@jit
def checked_request(batch: RequestArgs, request: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its row or why it gets no work; the lengths; its oldest and pinned positions; and its base in a flat list."""
    given, verdicts, derived = judge_request(batch, request, mask)
    padding, bad = verdicts[0], verdicts[1] | verdicts[2] | verdicts[3] | verdicts[4]
    row = tl.where(padding, const.PADDING_REQUEST, tl.where(bad, const.BAD_REQUEST, given[0]))
    prefix, oldest, origin = given[1].to(tl.int32), derived[1], derived[2]
    if batch.pinned_part != 0:
        prefix, oldest = tl.where(oldest > 0, origin, 0), tl.zeros_like(oldest)
    return row, tl.where(row < 0, 0, prefix), given[2], tl.where(row < 0, 0, oldest), origin, derived[3]


@jit
def carried_digest(
    digests: DigestArgs, given: tl.tensor, own_row: tl.tensor, row: tl.tensor, prefix: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The digest as given, else as it was carried for just this length; and where the request's pairs lie, or -1."""
    own_row = tl.where(digests.rows != 0, own_row, row)
    place = tl.where((row >= 0) & (own_row >= 0) & (own_row < digests.height), own_row * digests.depth, -1)
    wanted = (place >= 0) & (prefix > 0) & (given == 0)
    pair = digests.carried + (place + tl.maximum(prefix - 1, 0) % digests.depth) * 2
    length, digest = tl.load(pair, wanted, other=0), tl.load(pair + 1, wanted, other=0)
    return tl.where(wanted & (length == prefix), digest, given), place
