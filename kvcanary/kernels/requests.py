"""Reads each request of a batch, however the engine spells it, and decides what it reads."""

from typing import NamedTuple

import triton.language as tl

from . import const
from .arguments import DigestArgs, Indices, RequestArgs
from .launch import jit
from .primitives import load_index


class GivenRequest(NamedTuple):
    """As the engine gave it, unchecked."""

    row: tl.tensor
    prefix: tl.tensor
    extend: tl.tensor


class RequestFaults(NamedTuple):
    """Which parts of a request are bad. Each is meaningful only if those before it are good."""

    row: tl.tensor
    prefix: tl.tensor
    extend: tl.tensor
    flat_list: tl.tensor


class JudgedRequest(NamedTuple):
    given: GivenRequest
    padding: tl.tensor
    bad: RequestFaults
    longest: tl.tensor  # the most tokens that its row has room for
    oldest: tl.tensor  # the first position of its window
    pinned: tl.tensor  # how many first positions it reads whatever its window
    list_base: tl.tensor  # where the entry of its page 0 lies in a flat list, or would
    pages_wanted: tl.tensor  # in its flat list
    pages_listed: tl.tensor


class CheckedRequest(NamedTuple):
    """The same, made safe to use. It reads the positions from `oldest` to `prefix`, both 0 if it gets no work."""

    row: tl.tensor  # or PADDING_REQUEST, or BAD_REQUEST
    prefix: tl.tensor
    extend: tl.tensor
    oldest: tl.tensor
    pinned: tl.tensor
    list_base: tl.tensor


@jit
def as_plain(batch: RequestArgs) -> RequestArgs:
    """The same batch, if it has no ranges, lists or cumulative lengths, so that the compiler leaves their code out."""
    none, zero = batch.read_from * 0, batch.size * 0
    return RequestArgs(
        rows=batch.rows,
        prefix_lens=batch.prefix_lens,
        extend_lens=batch.extend_lens,
        cumulative=zero,
        size=batch.size,
        num_tokens=batch.num_tokens,
        mean_tokens=batch.mean_tokens,
        height=batch.height,
        longest=batch.longest,
        reach=batch.reach,
        padding_row=batch.padding_row,
        read_from=none,
        pinned_lens=none,
        list_bounds=none,
        page_size=zero,
        ring=zero,
        columns=zero,
        pinned_part=zero,
    )


@jit
def given_request(batch: RequestArgs, request: tl.tensor, mask: tl.tensor) -> GivenRequest:
    cumulative = batch.cumulative != 0  # with no branch on it, all the loads leave together
    row, prefix = load_index(batch.rows, request, mask), load_index(batch.prefix_lens, request, mask)
    extend = load_index(batch.extend_lens, request + batch.cumulative, mask)
    extend -= load_index(batch.extend_lens, request, mask & cumulative & (request > 0))
    row = tl.where(cumulative & (prefix == 0), -1, tl.where(cumulative & (batch.rows == 0), request, row))
    return GivenRequest(row, tl.where(cumulative, prefix - extend, prefix), extend)


@jit
def _position(values: Indices, request: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(load_index(values, request, mask), 0), const.MAX_POSITIONS).to(tl.int32)


@jit
def judge_request(batch: RequestArgs, request: tl.tensor, mask: tl.tensor) -> JudgedRequest:
    given = given_request(batch, request, mask)
    padding = ~mask | (given.row < 0) | (given.row == batch.padding_row)
    prefix = given.prefix.to(tl.int32)  # if it does not fit, the request is bad, and what follows from it is dropped
    oldest = tl.maximum(prefix - batch.reach, 0)
    pinned, longest = tl.zeros_like(prefix), tl.zeros_like(prefix) + batch.longest
    if (batch.read_from | batch.pinned_lens) != 0:
        pinned = _position(batch.pinned_lens, request, mask)
        oldest = tl.maximum(oldest, tl.minimum(_position(batch.read_from, request, mask), prefix))
        oldest = tl.where(pinned >= oldest, 0, oldest)
        longest = tl.where(pinned > batch.columns - batch.ring, batch.columns, longest)
    bad_row = (given.row >= batch.height) & (batch.list_bounds == 0)
    bad_prefix = given.prefix.to(tl.uint64) > longest.to(tl.uint64)
    bad_extend = (given.extend < 0) | (given.extend > longest - given.prefix)
    base, wanted, listed = tl.zeros_like(given.row), tl.zeros_like(given.row), tl.zeros_like(given.row)
    if batch.list_bounds != 0:
        begin, end = load_index(batch.list_bounds, request, mask), load_index(batch.list_bounds, request + 1, mask)
        skipped = tl.maximum(oldest // batch.page_size - _pages(pinned, batch), 0)
        wanted = (_pages(prefix + given.extend.to(tl.int32), batch) - skipped).to(tl.int64)
        held = tl.minimum(tl.maximum(end, 0), batch.height) - tl.minimum(tl.maximum(begin, 0), batch.height)
        listed = tl.where(end - begin == wanted, held, end - begin)
        base = begin - tl.where(batch.pinned_part != 0, 0, skipped)
    bad = RequestFaults(bad_row, bad_prefix, bad_extend, listed != wanted)
    return JudgedRequest(given, padding, bad, longest, oldest, pinned, base, wanted, listed)


@jit
def _pages(tokens: tl.tensor, batch: RequestArgs) -> tl.tensor:
    return (tokens + (batch.page_size - 1)) // batch.page_size


@jit
def checked_request(batch: RequestArgs, request: tl.tensor, mask: tl.tensor) -> CheckedRequest:
    judged = judge_request(batch, request, mask)
    given, bad = judged.given, judged.bad
    is_bad = bad.row | bad.prefix | bad.extend | bad.flat_list
    row = tl.where(judged.padding, const.PADDING_REQUEST, tl.where(is_bad, const.BAD_REQUEST, given.row))
    prefix, oldest = given.prefix.to(tl.int32), judged.oldest
    if batch.pinned_part != 0:
        prefix, oldest = tl.where(oldest > 0, judged.pinned, 0), tl.zeros_like(oldest)
    prefix, oldest = tl.where(row < 0, 0, prefix), tl.where(row < 0, 0, oldest)
    return CheckedRequest(row, prefix, given.extend, oldest, judged.pinned, judged.list_base)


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
