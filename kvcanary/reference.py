"""Every kernel's twin in vectorised PyTorch: the specification, and the backend where Triton cannot run.

It reads from the top down:

1. The rules: what a request, a prefix entry, a new token and a recurrent state must satisfy.
2. Addressing: which positions a request reads, and how each finds its slot.
3. Chains, fingerprints and budgets.
4. The backend, which gathers what the rules need from a batch, applies them, and reports.

Every prefix entry and new token of a batch is one element of flat tensors, which the kernels never build.
int64 arithmetic wraps, so sums and products are modulo 2^64.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from . import records
from .addressing import Addressing, Rows, addressing_of
from .backend import FINITE_DTYPES, SIGNED_ZERO_DTYPES, CanaryState, Counters, Job, Mark, News
from .batch import Batch, StateBatch
from .digest import anchor
from .kv_view import KVView
from .plans import BAD_REQUEST, PADDING_REQUEST, PlanInputs, VerifyPlan, WritePlan, checked_padding_row, plan_launcher
from .records import CONTENT_MASK, MAX_POSITIONS, TOKEN_MASK, State, blank_head
from .splitmix import GOLDEN, mix
from .violations import UNKNOWN, Reason, Violation, decode

__all__ = ["VerifyPlan", "WritePlan", "fingerprint", "launch_plan_offsets_kernel"]

# KV is read this many bytes at a time, which bounds the memory that a sweep takes.
_CHUNK_BYTES = 4 << 20
# Prefixes are laid out in groups of whole requests, of about this many entries. Shared ones can outnumber the slots.
_CHUNK_ENTRIES = 1 << 17


# 1. The rules


class _Rule(NamedTuple):
    """An element that breaks several rules of one list is reported for the one whose `Reason` comes first."""

    reason: Reason
    broken: Tensor  # which elements break it
    expected: Tensor | int = UNKNOWN
    found: Tensor | int = UNKNOWN


class _HotRecords(NamedTuple):
    """The hot records of some slots. A slot outside the pool reads as unwritten."""

    head: Tensor
    chain: Tensor

    @property
    def state(self) -> Tensor:
        return _state(self.head)

    @property
    def position(self) -> Tensor:
        return (self.head & CONTENT_MASK) >> 32

    @property
    def link(self) -> Tensor:
        """What the slot's token added to the chain."""
        return mix(self.head & CONTENT_MASK)

    def holds(self, position: Tensor) -> Tensor:
        return (self.state == State.LIVE) & (self.position == position)


class _Place(NamedTuple):
    """Where the table says that some positions lie."""

    entry: Tensor  # the table's own value
    named: Tensor  # the slot that it stands for, which may be anywhere
    slot: Tensor  # the same if it is in the pool, else -1


class _Requests(NamedTuple):
    """Each request as it was given, and the limits that it must keep."""

    real: Tensor  # not padding
    row: Tensor
    prefix: Tensor
    extend: Tensor
    longest: Tensor  # the most tokens that its row has room for
    tokens_left: Tensor  # in the batch's token tensors, from its first
    pages_wanted: Tensor  # in its flat list. These two are 0 with no list
    pages_listed: Tensor


class _RequestRules(NamedTuple):
    row: _Rule
    prefix: _Rule
    extend: _Rule
    flat_list: _Rule


def _request_rules(requests: _Requests, table: Addressing) -> _RequestRules:
    """A request's row is in the table, its lengths fit that row and the token tensors, and its list fits them."""
    real, prefix, extend = requests.real, requests.prefix, requests.extend
    bad_row = real & (requests.row >= table.height) & (table.rows is not Rows.IN_A_LIST)
    bad_prefix = real & ((prefix < 0) | (prefix > requests.longest))
    # A list can be judged only by lengths that make sense.
    bad_list = real & ~bad_prefix & _extend_fits_its_row(requests) & (requests.pages_listed != requests.pages_wanted)
    room = torch.minimum(requests.longest - prefix, requests.tokens_left)
    bad_extend = real & ~bad_list & ((extend < 0) | (extend > room))
    return _RequestRules(
        row=_Rule(Reason.BAD_ROW, bad_row, table.height, requests.row),
        prefix=_Rule(Reason.BAD_LENGTH, bad_prefix, requests.longest, prefix),
        extend=_Rule(Reason.BAD_LENGTH, bad_extend, room, extend),
        flat_list=_Rule(Reason.BAD_LIST, bad_list, requests.pages_wanted, requests.pages_listed),
    )


def _offsets_begin_at_zero(query_start_loc: Tensor, request: Tensor) -> _Rule:
    """Otherwise the engine's kernel and the canary disagree on which tokens are the first request's."""
    return _Rule(Reason.BAD_START, (request == 0) & (query_start_loc[0] != 0), 0, query_start_loc[:-1])


def _extend_fits_its_row(requests: _Requests) -> Tensor:
    return (requests.extend >= 0) & (requests.extend <= requests.longest - requests.prefix)


def _record_rules(record: _HotRecords, position: Tensor, digest: Tensor) -> list[_Rule]:
    """A slot that is read is live and holds that position. Where a digest is not 0, the slot's chain equals it."""
    return [
        _Rule(Reason.RESERVED_SLOT, record.state == State.RESERVED),
        _Rule(Reason.UNWRITTEN, record.state == State.UNWRITTEN),
        _Rule(Reason.FREED, record.state == State.FREE),
        _Rule(Reason.MISPLACED, record.position != position, position, record.position),
        _Rule(Reason.WRONG_PREFIX, (digest != 0) & (record.chain != digest), digest, record.chain),
    ]


class _Entries(NamedTuple):
    """The prefix positions that some requests read, each request's in order."""

    request: Tensor
    offset: Tensor  # its number among those of its request
    position: Tensor
    place: _Place
    record: _HotRecords
    digest: Tensor  # the request's at its last entry, and 0 at the others

    def per_request(self, mask: Tensor) -> Tensor:
        """For each entry, how many entries of its request are in `mask`."""
        return torch.bincount(self.request[mask], minlength=int(self.request[-1]) + 1)[self.request]


def _entry_rules(entries: _Entries, num_pages: int) -> list[_Rule]:
    """An entry names a slot of the pool, and the request's digest vouches for its last."""
    outside = _Rule(Reason.BAD_SLOT, entries.place.slot < 0, num_pages, entries.place.entry)
    return [outside, *_record_rules(entries.record, entries.position, entries.digest)]


def _is_unlinked(entries: _Entries) -> Tensor:
    """An entry's chain is that of the entry before it, plus its own link. So one digest vouches for them all."""
    record = entries.record
    return (entries.offset > 0) & (record.chain != record.chain.roll(1) + record.link)


def _chain_rules(entries: _Entries) -> list[_Rule]:
    """Who is blamed for unlinked entries. A break does not say which side is wrong, so only the digest can tell.

    If the digest matches, the entry before the last break is wrong; and of two breaks, the entry after the first.
    If it does not match, the entry after a lone break is wrong. With no verdict from a digest, both ends are named.
    """
    chain, link = entries.record.chain, entries.record.link
    sound = entries.record.holds(entries.position)
    vouched = sound & (entries.digest != 0)
    matches = entries.per_request(vouched & (chain == entries.digest)) > 0
    differs = entries.per_request(vouched & (chain != entries.digest)) > 0

    breaks = _is_unlinked(entries) & sound & sound.roll(1)
    num_breaks = entries.per_request(breaks)
    first_of_request = torch.arange(len(breaks), device=breaks.device) - entries.offset
    rank = breaks.cumsum(0) - _offsets(breaks)[first_of_request]
    after_first = breaks & (rank == 1) & (~matches | (num_breaks == 2)) & (~differs | (num_breaks == 1))
    before_last = (breaks & (rank == num_breaks) & ~differs).roll(-1) & ~after_first
    return [
        _Rule(Reason.BROKEN_CHAIN, after_first, chain.roll(1) + link, chain),
        _Rule(Reason.BROKEN_CHAIN, before_last, (chain - link).roll(-1), chain),
    ]


def _bytes_are_unchanged(due: Tensor, recorded: Tensor, fresh: Tensor) -> _Rule:
    """A slot's bytes are those that were written. A recorded fingerprint of 0 means that none was taken."""
    return _Rule(Reason.KV_CHANGED, due & (recorded != 0) & (fresh != recorded), recorded, fresh)


class _Tokens(NamedTuple):
    """The new tokens of a batch, padding included."""

    request: Tensor
    offset: Tensor  # its number among those of its request
    row: Tensor  # or PADDING_REQUEST, or BAD_REQUEST
    slot: Tensor
    record: _HotRecords  # what its slot should now hold
    stored: Tensor  # whether its slot took a record


def _write_rules(tokens: _Tokens, held: _HotRecords, num_slots: int) -> list[_Rule]:
    """Padding writes to a dummy slot, and a real token to an allocated one that no other takes from it."""
    own = tokens.record
    overwritten = tokens.stored & ((held.head != own.head) | (held.chain != own.chain))
    return [
        _Rule(Reason.BAD_WRITE_SLOT, (tokens.row != BAD_REQUEST) & (tokens.slot >= num_slots), num_slots, tokens.slot),
        _Rule(Reason.PADDING_WRITE, (tokens.row == PADDING_REQUEST) & ~_is_dummy(tokens.slot, held)),
        _Rule(Reason.WRITE_TO_FREE, (tokens.row >= 0) & (held.state == State.FREE)),
        _Rule(Reason.WRITE_CONFLICT, overwritten, own.chain, held.chain),
    ]


def _table_names_the_write_slot(tokens: _Tokens, held: _HotRecords, place: _Place, held_at_place: _HotRecords) -> _Rule:
    """Later steps will read a token where the table says. Any two dummy slots agree."""
    agrees = torch.where(_is_dummy(tokens.slot, held), _is_dummy(place.entry, held_at_place), place.slot == tokens.slot)
    return _Rule(Reason.WRITE_SLOT_MISMATCH, (tokens.row >= 0) & ~agrees, place.named, tokens.slot)


def _is_dummy(slot: Tensor, record: _HotRecords) -> Tensor:
    return (slot < 0) | (record.state == State.RESERVED)


def _input_rules(tokens: _Tokens, batch: Batch | StateBatch) -> list[_Rule]:
    """The model is given the request's own tokens, at their positions, and a draft comes after its parent."""
    real, position, rules = tokens.row >= 0, tokens.record.position, []
    if (parents := batch.parents) is not None:
        bad_parent = (parents < -1) | (parents >= tokens.offset)
        rules.append(_Rule(Reason.BAD_PARENT, real & bad_parent, tokens.offset, parents))
    if batch.positions is not None:
        rules.append(_Rule(Reason.WRONG_POSITION, real & (batch.positions != position), position, batch.positions))
    if (expected := batch.expected_tokens) is not None:
        differs = (expected != -1) & ((expected.long() ^ batch.input_ids) & TOKEN_MASK != 0)
        rules.append(_Rule(Reason.WRONG_TOKEN, real & differs, expected, batch.input_ids))
    return rules


class _Contents(NamedTuple):
    """What was seen in the KV of some slots."""

    fingerprint: Tensor
    non_finite: Tensor
    poisoned: Tensor
    nonzero: Tensor  # it holds something other than 0 and -0.0


def _contents_rules(contents: _Contents) -> list[_Rule]:
    """Written KV holds no NaN or infinity, and none of the poison that lay in the slot before."""
    return [_Rule(Reason.NON_FINITE, contents.non_finite), _Rule(Reason.KV_NOT_WRITTEN, contents.poisoned)]


class _Loads(NamedTuple):
    """The recurrent state that each request is about to load."""

    slot: Tensor
    continues: Tensor  # it has a prefix
    starts: Tensor  # it has none, and loads a slot all the same
    position: Tensor  # of the prefix's last token
    digest: Tensor
    record: _HotRecords


def _state_rules(loads: _Loads, contents: _Contents, num_slots: int) -> list[_Rule]:
    """A request loads the state after exactly its prefix. With no prefix, it loads none, or one of zeros."""
    outside = (loads.continues | loads.starts) & (loads.slot >= num_slots)
    return [
        _Rule(Reason.BAD_SLOT, outside, num_slots, loads.slot),
        *_only(loads.continues & (loads.slot >= 0), _record_rules(loads.record, loads.position, loads.digest)),
        _Rule(Reason.STATE_NOT_LOADED, loads.continues & (loads.slot < 0)),
        _Rule(Reason.STALE_STATE, loads.starts & contents.nonzero),
    ]


class _WatchedStates(NamedTuple):
    """Slots that a forward is to leave a state in, as they were before it."""

    slot: Tensor
    token_id: Tensor  # after which the new state is left
    record: _HotRecords
    fingerprint: Tensor  # of all of its bytes


def _may_rightly_stay(record: _HotRecords, token_id: Tensor) -> Tensor:
    """Whether the old state already ended in this token.

    It may then be the very same checkpoint, a convolution's window under a repeated token, or at a fixed point.
    """
    return (record.head ^ token_id) & TOKEN_MASK == 0


def _state_was_written(watched: _WatchedStates, record: _HotRecords, fresh: Tensor) -> _Rule:
    """A state that has taken in another token has other bytes. `record` and `fresh` are from after the forward."""
    is_recorded = (record.state == State.LIVE) & ((record.head ^ watched.token_id) & TOKEN_MASK == 0)
    # Bytes that no record ever described may be this very state, from a run before the canary's. Zeros are not.
    was_known = (watched.record.chain != 0) | (watched.fingerprint == records.FINGERPRINT_BASE)
    return _Rule(Reason.STATE_NOT_WRITTEN, is_recorded & was_known & (fresh == watched.fingerprint))


def _only(mask: Tensor, rules: Sequence[_Rule]) -> list[_Rule]:
    """The same rules, for the elements in `mask` alone."""
    return [rule._replace(broken=rule.broken & mask) for rule in rules]


def _is_of_a_state(writer: Tensor) -> Tensor:
    return (writer & records.SAMPLED) != 0


def _state(head: Tensor) -> Tensor:
    return (head >> records.STATE_SHIFT) & 3


# 2. Addressing


class _BatchPlan(NamedTuple):
    """Each request's share of the work. `rows` and `token_offsets` have one more element, for trailing padding."""

    table: Addressing
    rules: _RequestRules
    rows: Tensor  # PADDING_REQUEST or BAD_REQUEST for a request that gets no work
    token_offsets: Tensor
    prefix: Tensor  # 0 for a request that gets no work
    oldest: Tensor  # it reads the positions from this one to the end of its prefix
    pinned: Tensor  # how many first positions it reads whatever its window
    list_begin: Tensor  # where its flat list begins
    skipped_pages: Tensor  # how many its flat list leaves out, between the pinned ones and the rest

    @property
    def entries(self) -> Tensor:
        return self.prefix - self.oldest

    def pinned_part(self) -> "_BatchPlan":
        """Each request cut down to its pinned positions, if a gap parts those from the rest that it reads."""
        zeros = torch.zeros_like(self.prefix)
        return self._replace(prefix=self.pinned.masked_fill(self.oldest == 0, 0), oldest=zeros, skipped_pages=zeros)


def _plan(batch: Batch | StateBatch, num_tokens: int, padding_row: int) -> _BatchPlan:
    row, prefix, extend = batch.req_pool_indices.long(), batch.prefix_lens.long(), batch.extend_seq_lens.long()
    table, zeros = addressing_of(batch), torch.zeros_like(row)
    read_from = pinned = list_begin = skipped_pages = pages_wanted = pages_listed = zeros
    if isinstance(batch, Batch) and batch.read_from is not None:
        read_from = batch.read_from.long().clamp(0, MAX_POSITIONS)
    if isinstance(batch, Batch) and batch.pinned_lens is not None:
        pinned = batch.pinned_lens.long().clamp(0, MAX_POSITIONS)
    oldest = _oldest_position(prefix, table.reach, read_from, pinned)

    if isinstance(batch, Batch) and batch.kv_indptr is not None:
        list_begin, list_end = batch.kv_indptr[:-1].long(), batch.kv_indptr[1:].long()
        skipped_pages = (oldest // table.page_size - _pages(pinned, table)).clamp(min=0)
        pages_wanted = _pages(prefix + extend, table) - skipped_pages
        pages_listed = _list_length(list_begin, list_end, pages_wanted, table)

    token_offsets = _offsets(extend.clamp(0, num_tokens)).clamp(max=num_tokens)
    # A ring that does not fit its row beside the pinned positions cannot wrap.
    longest = torch.where(pinned + table.ring > table.columns, table.columns, table.longest)
    real = (row >= 0) & (row != padding_row)
    requests = _Requests(
        real, row, prefix, extend, longest, num_tokens - token_offsets[:-1], pages_wanted, pages_listed
    )
    rules = _request_rules(requests, table)

    # A request that only runs past the token tensors is reported, and is checked with the tokens that it has.
    unsafe = rules.row.broken | rules.prefix.broken | rules.flat_list.broken | ~_extend_fits_its_row(requests)
    rows = row.masked_fill(unsafe, BAD_REQUEST).masked_fill(~real, PADDING_REQUEST)
    return _BatchPlan(
        table=table,
        rules=rules,
        rows=_extended(rows, PADDING_REQUEST),
        token_offsets=token_offsets,
        prefix=prefix.masked_fill(rows < 0, 0),
        oldest=oldest.masked_fill(rows < 0, 0),
        pinned=pinned,
        list_begin=list_begin,
        skipped_pages=skipped_pages,
    )


def _oldest_position(prefix: Tensor, reach: int, read_from: Tensor, pinned: Tensor) -> Tensor:
    """The later of the window's start and `read_from`; or 0, if the pinned positions reach that far."""
    oldest = torch.maximum(prefix - reach, torch.minimum(read_from, prefix))
    return oldest.masked_fill(pinned >= oldest, 0)


def _pages(tokens: Tensor, table: Addressing) -> Tensor:
    return -(-tokens // table.page_size)


def _list_length(begin: Tensor, end: Tensor, wanted: Tensor, table: Addressing) -> Tensor:
    """What the bounds say; or if they say the right number, how much of that lies inside `kv_indices`."""
    inside = end.clamp(0, table.height) - begin.clamp(0, table.height)
    return torch.where(end - begin == wanted, inside, end - begin)


def _column(plan: _BatchPlan, request: Tensor, position: Tensor) -> Tensor:
    """A position is its own column, except that in a ring those past the pinned ones wrap round."""
    if not plan.table.ring:
        return position
    pinned = plan.pinned[request]
    return torch.minimum(position, pinned + (position - pinned) % plan.table.ring)


def _entry(plan: _BatchPlan, request: Tensor, page: Tensor) -> Tensor:
    """The table's value for one of each request's pages."""
    match plan.table.rows:
        case Rows.BY_ROW:
            return plan.table.table[plan.rows[request], page]
        case Rows.IN_A_LIST:
            return plan.table.table[plan.list_begin[request] + page - plan.skipped_pages[request]]
        case Rows.BY_REQUEST:
            return plan.table.table[request]


def _look_up(plan: _BatchPlan, request: Tensor, position: Tensor, wanted: Tensor, num_slots: int) -> _Place:
    """The table is read only where `wanted`. Elsewhere the entry and the slot are -1."""
    page_size = plan.table.page_size
    column, entry = position.clone(), torch.full_like(position, -1)
    column[wanted] = _column(plan, request[wanted], position[wanted])
    entry[wanted] = _entry(plan, request[wanted], column[wanted] // page_size).long()
    named = entry * page_size + column % page_size
    # The entry is tested too, since a wild one can wrap round into the pool when it is multiplied.
    inside = (entry >= 0) & (entry < num_slots) & (named < num_slots)
    return _Place(entry, named, named.masked_fill(~inside, -1))


@plan_launcher
def launch_plan_offsets_kernel(inputs: PlanInputs) -> None:
    """The twin of `kvcanary.kernels.launch_plan_offsets_kernel`, with the same arguments and errors."""
    plan = _plan(inputs.as_batch(), inputs.num_tokens, checked_padding_row(inputs.padding_row))
    size = len(plan.rows)
    inputs.verify_plan.entry_offsets[:size] = _offsets(plan.entries)
    inputs.verify_plan.tile_offsets[:size] = _offsets((plan.entries + inputs.tile - 1) // inputs.tile)
    inputs.write_plan.token_offsets[:size] = plan.token_offsets
    inputs.write_plan.rows[:size] = plan.rows


def _offsets(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def _spread(offsets: Tensor, flat: Tensor) -> tuple[Tensor, Tensor]:
    """For each element numbered in `flat`, the request that owns it and its index within that request."""
    request = torch.searchsorted(offsets, flat, right=True) - 1
    return request, flat - offsets[request]


def _extended(values: Tensor, last: int) -> Tensor:
    """The requests' values, and one more for the tokens past the last request."""
    return torch.cat([values.long(), values.new_full((1,), last, dtype=torch.int64)])


def _numbers(values: Tensor) -> Tensor:
    return torch.arange(len(values), device=values.device)


# 3. Chains, fingerprints and budgets


def _new_records(batch: Batch | StateBatch, index: Tensor, prefix: Tensor, seed: Tensor) -> _HotRecords:
    """A token's chain is its request's seed, plus the links of the new tokens up to it. Arguments are per token."""
    token, first = batch.input_ids.long() & TOKEN_MASK, _numbers(index) - index
    if batch.parents is None:
        content = (prefix + index) << 32 | token
        sums = _offsets(mix(content))
        links = sums[1:] - sums[first]
    else:  # in a draft tree, the tokens up to it are its ancestors
        parent = torch.where((batch.parents >= 0) & (batch.parents < index), first + batch.parents, -1)
        depth = _tree_sum(torch.ones_like(index), parent) - 1
        content = (prefix + depth) << 32 | token
        links = _tree_sum(mix(content), parent)
    return _HotRecords(content | blank_head(State.LIVE), seed + links)


def _tree_sum(values: Tensor, parent: Tensor) -> Tensor:
    """Each value plus those of all its ancestors, by pointer doubling. A root's parent is -1."""
    while bool((parent >= 0).any()):
        values = values + values[parent].masked_fill(parent < 0, 0)
        parent = parent[parent].masked_fill(parent < 0, -1)
    return values


def _carried_rows(batch: Batch | StateBatch, plan: _BatchPlan, height: int) -> Tensor:
    """Each request's row among the carried digests, or -1."""
    rows = plan.rows[:-1] if batch.carried_rows is None else batch.carried_rows.long()
    return rows.masked_fill((plan.rows[:-1] < 0) | (rows < 0) | (rows >= height), -1)


def _digests(batch: Batch | StateBatch, plan: _BatchPlan) -> Tensor:
    """Each request's digest as given, else as it was carried for just this length, else 0."""
    given = torch.zeros_like(plan.prefix) if batch.prefix_digests is None else batch.prefix_digests
    if (carried := batch.carried_digests) is None:
        return given
    height, depth, _ = carried.shape
    rows = _carried_rows(batch, plan, height)
    length, digest = carried[rows, (plan.prefix - 1) % depth].unbind(1)
    return torch.where((given == 0) & (rows >= 0) & (plan.prefix > 0) & (length == plan.prefix), digest, given)


def _carry_digests(carried: Tensor, batch: Batch | StateBatch, plan: _BatchPlan, tokens: _Tokens) -> None:
    """Keep the length and the chain after each request's last new tokens, for its next step."""
    height, depth, _ = carried.shape
    row = _extended(_carried_rows(batch, plan, height), -1)[tokens.request]
    extend = _extended(plan.token_offsets.diff(), 0)[tokens.request]
    column = _extended(plan.prefix, 0)[tokens.request] + tokens.offset
    kept = (row >= 0) & (extend - tokens.offset <= depth)
    # In a tree, a column does not say which path is accepted. No prefix matches a length of 0.
    length = column + 1 if batch.parents is None else torch.zeros_like(column)
    with torch.inference_mode():
        carried[row[kept], column[kept] % depth] = torch.stack([length, tokens.record.chain], 1)[kept]


def _words(rows: Tensor) -> Tensor:
    """Rows as unsigned 32-bit words, the last one padded with zeros."""
    data = rows.reshape(len(rows), -1).view(torch.uint8)
    padded = data.new_zeros((len(data), (data.shape[1] + 3) // 4 * 4))
    padded[:, : data.shape[1]] = data
    return padded.view(torch.int32).long() & TOKEN_MASK


def _is_nonzero(rows: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype in SIGNED_ZERO_DTYPES:
        return rows.view(dtype).double() != 0
    return rows.reshape(len(rows), -1).view(torch.uint8) != 0


def _inspect(
    kv: Sequence[KVView],
    slots: Tensor,
    *,
    finite: bool = False,
    poison: bool = False,
    zeros: bool = False,
    sampled: bool = False,
) -> _Contents:
    """Read each slot's row in every view, or its sample. Of the rest, only what is asked for is looked for."""
    total = torch.full_like(slots, records.FINGERPRINT_BASE, dtype=torch.int64)
    contents = _Contents(total, *torch.zeros((3, len(slots)), dtype=torch.bool, device=slots.device))
    if not len(slots):
        return contents
    for number, view in enumerate(kv):
        sample = records.sampled_elements(view.row_bytes, view.element_bytes) if sampled else None
        row_bytes = view.row_bytes if sample is None else len(sample) * view.element_bytes
        place = torch.arange((row_bytes + 3) // 4, device=slots.device)
        keys = records.piece_keys(number, place // records.PIECE_WORDS) * records.lane_keys(place % records.PIECE_WORDS)
        searched = records.poison_words(row_bytes)
        chunk = max(1, _CHUNK_BYTES // row_bytes)
        for start in range(0, len(slots), chunk):
            part = slice(start, start + chunk)
            rows = view.read(slots[part]) if sample is None else view._read_elements(slots[part], sample)
            words = _words(rows)
            contents.fingerprint[part] += (words * keys).sum(1)
            if finite and view.dtype in FINITE_DTYPES:
                contents.non_finite[part] |= ~rows.view(view.dtype).float().isfinite().reshape(len(rows), -1).all(1)
            if zeros:
                contents.nonzero[part] |= _is_nonzero(rows, view.dtype.to_real()).reshape(len(rows), -1).any(1)
            if poison and searched:
                runs = words[:, :searched].reshape(len(rows), -1, min(searched, records.POISON_RUN))
                contents.poisoned[part] |= (runs == records.POISON_WORD).all(2).any(1)
    return contents


def fingerprint(kv: Sequence[KVView], slots: Tensor) -> Tensor:
    """The int64 fingerprint of each of `slots` over the views `kv`: every 32-bit word times its place's key, summed."""
    return _inspect(kv, slots).fingerprint


def _in_run(items: Tensor, total: int, budget: int, step: int) -> Tensor:
    """Which `items` this step checks, of `total`: `budget` in a row, from a golden-ratio multiple of the step."""
    fraction = (step * GOLDEN % (1 << 64)) >> 33
    start = total * fraction >> 31
    return (items - start) % max(total, 1) < budget


def _last_of_each(slots: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Of several values for one slot, the last wins. On a GPU, any may."""
    slots, which = slots.unique(return_inverse=True)
    return slots, values[torch.zeros_like(slots).scatter_reduce(0, which, _numbers(which), "amax")]


# 4. The backend


class _PlannedJob(NamedTuple):
    """A job whose records are stored, and which is yet to be checked."""

    job: Job
    batch: Batch | StateBatch  # with its rows and lengths spelled out
    plan: _BatchPlan
    digests: Tensor
    tokens: _Tokens | None  # None unless it writes
    pinned_digests: Tensor | None  # None unless it has pinned positions


class ReferenceBackend:
    def __init__(self, pool: CanaryState) -> None:
        self._pool = pool
        self._num_slots = len(pool.hot)
        self._totals: Counter[str] = Counter()
        self._found: list[Violation] = []
        self._constants: list[Tensor] = []

    # A step

    def run(self, jobs: Sequence[Job], advance: bool) -> None:
        if advance and self._pool.audits_constants:
            self._check_constants(records.CONSTANT_PIECES)
        planned = []
        for job in jobs:
            batch = job.batch.spelled_out()
            padding_row = -1 if job.batch.req_pool_indices is None else self._pool.padding_row
            plan = _plan(batch, len(batch.input_ids), padding_row)
            digests = _digests(batch, plan)
            if isinstance(batch, StateBatch) and job.verify:
                self._verify_states(batch, plan, digests)
                if not (job.write or advance):  # the write that follows the forward will report its requests
                    continue
            self._check_requests(batch, plan, job.batch.query_start_loc)
            tokens = self._write(batch, plan, digests) if job.write else None
            pinned_digests = None
            if isinstance(batch, Batch) and batch.pinned_lens is not None:
                pinned_digests = self._recall_pins(plan, digests)
                if tokens is not None:
                    self._remember_pins(batch, plan, tokens, pinned_digests, trusting=advance)
            planned.append(_PlannedJob(job, batch, plan, digests, tokens, pinned_digests))
        # Every record is stored by now, since a request may read what another writes in the same step.
        for each in planned:
            self._check(each)
        self._totals["steps"] += advance

    def _check(self, planned: _PlannedJob) -> None:
        job, batch, plan, digests, tokens, pinned_digests = planned
        verifies = job.verify and isinstance(batch, Batch)
        if verifies and pinned_digests is not None:
            self._verify(plan.pinned_part(), pinned_digests)
        if tokens is not None:
            self._check_tokens(batch, plan, tokens, job.early)
        if verifies:
            self._verify(plan, digests)
            if self._pool.check_unowned:
                self._check_unowned(plan)

    def _check_requests(self, batch: Batch | StateBatch, plan: _BatchPlan, query_start_loc: Tensor | None) -> None:
        # A bad extend length is reported at the position where it starts. A bad row or prefix length has none.
        position = batch.prefix_lens.long().masked_fill(plan.rules.row.broken | plan.rules.prefix.broken, UNKNOWN)
        rules = list(plan.rules)
        if query_start_loc is not None:
            rules.append(_offsets_begin_at_zero(query_start_loc, _numbers(position)))
        self._report(rules, _numbers(position), row=batch.req_pool_indices, position=position)

    def _write(self, batch: Batch | StateBatch, plan: _BatchPlan, digests: Tensor) -> _Tokens:
        request, index = _spread(plan.token_offsets, _numbers(batch.input_ids))
        prefix, seed = _extended(plan.prefix, 0)[request], _extended(self._seeds(plan, digests), 0)[request]
        record = _new_records(batch, index, prefix, seed)
        row, slot = plan.rows[request], batch.out_cache_loc.long()
        tokens = _Tokens(request, index, row, slot, record, stored=(row >= 0) & self._writable(slot))
        if batch.carried_digests is not None:
            _carry_digests(batch.carried_digests, batch, plan, tokens)

        writer = (self._totals["steps"] & records.STEP_MASK) << records.ROW_BITS | (row + 1).clamp(max=records.ROW_MASK)
        if isinstance(batch, StateBatch):
            writer |= records.SAMPLED
        no_fingerprint = torch.zeros_like(writer)
        words = torch.stack([record.head, record.chain, no_fingerprint, writer], 1)
        self._store(slot[tokens.stored], words[tokens.stored])
        self._totals["tokens_written"] += int((row >= 0).sum())
        return tokens

    def _seeds(self, plan: _BatchPlan, digests: Tensor) -> Tensor:
        """The chain before each request's new tokens: its digest, else what its last prefix slot holds."""
        last = _look_up(plan, _numbers(digests), plan.prefix - 1, plan.entries > 0, self._num_slots)
        seeds = self._records(last.slot).chain.masked_fill(plan.prefix == 0, anchor(None))
        return torch.where(digests != 0, digests, seeds)

    def _recall_pins(self, plan: _BatchPlan, digests: Tensor) -> Tensor:
        """The chain at each request's last pinned position, if its last prefix slot remembers that. Else 0."""
        wanted = (plan.pinned > 0) & (digests != 0) & (plan.entries > 0)
        last = _look_up(plan, _numbers(digests), plan.prefix - 1, wanted, self._num_slots)
        key, pinned_chain = self._read(self._pool.pins.made_like(self._pool.hot), last.slot).unbind(1)
        return pinned_chain.masked_fill(key != digests + plan.pinned, 0)

    def _remember_pins(self, batch: Batch, plan: _BatchPlan, tokens: _Tokens, recalled: Tensor, trusting: bool) -> None:
        """Leave that chain beside the new tokens. Where none was recalled, it is read from the last pinned position.

        That is sure if this batch wrote it. A whole step is also `trusting` of an older one, which it verifies; a lone
        write is not, since it may adopt a window before the pinned positions have come.
        """
        pinned, end = plan.pinned, plan.prefix + plan.token_offsets.diff()
        ends_in_the_prefix = (pinned <= plan.prefix) & trusting
        ends_in_new_tokens = (pinned > plan.prefix) & (pinned <= end) & (batch.parents is None)
        wanted = (plan.rows[:-1] >= 0) & (pinned > 0) & (ends_in_the_prefix | ends_in_new_tokens)
        last = self._records(_look_up(plan.pinned_part(), _numbers(pinned), pinned - 1, wanted, self._num_slots).slot)
        passed_on = torch.where(recalled != 0, recalled, last.chain.masked_fill(~last.holds(pinned - 1), 0))

        pinned, pinned_chain = _extended(pinned, 0)[tokens.request], _extended(passed_on, 0)[tokens.request]
        due = tokens.stored & (pinned_chain != 0) & (tokens.record.position >= pinned - 1)
        slots, pairs = _last_of_each(
            tokens.slot[due], torch.stack([tokens.record.chain + pinned, pinned_chain], 1)[due]
        )
        self._pool.pins.made_like(self._pool.hot)[slots] = pairs

    def _check_tokens(self, batch: Batch | StateBatch, plan: _BatchPlan, tokens: _Tokens, early: bool) -> None:
        pool, held, real = self._pool, self._records(tokens.slot), tokens.row >= 0
        rules = _write_rules(tokens, held, self._num_slots) + _input_rules(tokens, batch)
        if not plan.table.ring:
            column = _extended(plan.prefix, 0)[tokens.request] + tokens.offset
            place = _look_up(plan, tokens.request, column, real, self._num_slots)
            rules.append(_table_names_the_write_slot(tokens, held, place, self._records(place.slot)))
        if pool.kv and not early:
            contents = self._contents(tokens.slot, tokens.stored, sampled=isinstance(batch, StateBatch))
            pool.cold[tokens.slot[tokens.stored], 0] = contents.fingerprint[tokens.stored]
            rules += _contents_rules(contents)
        given_row = _extended(batch.req_pool_indices, UNKNOWN)[tokens.request]
        position = tokens.record.position.masked_fill(~real, UNKNOWN)
        self._report(rules, tokens.request, row=given_row, position=position, slot=tokens.slot)

    def _verify(self, plan: _BatchPlan, digests: Tensor) -> None:
        offsets = _offsets(plan.entries)
        total = int(offsets[-1])
        self._totals.update(
            identity_unchecked=int(((plan.entries > 0) & (digests == 0)).sum()),
            overflow_steps=int(total > self._pool.verify_budget),
        )
        marks = torch.arange(0, total, _CHUNK_ENTRIES, device=offsets.device)
        cuts = offsets[torch.searchsorted(offsets, marks)].tolist()
        for begin, end in pairwise(dict.fromkeys([*cuts, total])):
            self._verify_requests(plan, digests, torch.arange(begin, end, device=offsets.device), offsets)

    def _verify_requests(self, plan: _BatchPlan, digests: Tensor, numbers: Tensor, offsets: Tensor) -> None:
        """`numbers` are those of all that some requests read, among the entries of the batch."""
        pool, step, total = self._pool, self._totals["steps"], int(offsets[-1])
        request, index = _spread(offsets, numbers)
        row, position = plan.rows[request], plan.oldest[request] + index
        place = _look_up(plan, request, position, row >= 0, self._num_slots)
        record = self._records(place.slot)
        digest = digests[request].masked_fill(position != plan.prefix[request] - 1, 0)
        entries = _Entries(request, index, position, place, record, digest)

        skips_all = total > pool.verify_budget and not pool.rotate
        verified = _in_run(numbers, total, 0 if skips_all else pool.verify_budget, step)
        audited = _in_run(numbers, total, pool.audit_budget, step)
        vouched = digest != 0
        self._totals.update(
            entries_verified=int(verified.sum()),
            entries_skipped=int((~verified).sum()),
            entries_audited=int(audited.sum()),
            entries_unaudited=int((~audited).sum()),
            digests_checked=int(vouched.sum()),
        )

        # The budgets decide which requests come under suspicion. A suspect's whole prefix is then diagnosed.
        unsound = ~record.holds(position)
        changed = self._audit(place.slot, audited & (record.state == State.LIVE))
        alarm = verified & (unsound | _is_unlinked(entries))
        alarm |= vouched & (unsound | (record.chain != digest))
        alarm |= changed.broken
        if not alarm.any():
            return
        suspect = entries.per_request(alarm) > 0
        where = {"row": row, "position": position, "slot": place.named}
        num_pages = -(-self._num_slots // plan.table.page_size)
        self._report(_only(suspect, _entry_rules(entries, num_pages)), request, **where)
        for rule in _only(suspect, [changed, *_chain_rules(entries)]):
            self._report([rule], request, **where)

    def _audit(self, slots: Tensor, due: Tensor) -> _Rule:
        recorded = self._read(self._pool.cold, slots)[:, 0]
        fresh = recorded.masked_scatter(due, fingerprint(self._pool.kv, slots[due])) if self._pool.kv else recorded
        return _bytes_are_unchanged(due, recorded, fresh)

    def _verify_states(self, batch: StateBatch, plan: _BatchPlan, digests: Tensor) -> None:
        """No budget limits this: the forward rewrites each state, and would approve any damage for good."""
        pool, row, slot = self._pool, plan.rows[:-1], batch.state_slots.long()
        continues = plan.prefix > 0
        starts = (row >= 0) & ~continues & (slot >= 0) & (batch.extend_seq_lens > 0)
        loads = _Loads(slot, continues, starts, plan.prefix - 1, digests, self._records(slot))
        contents = self._contents(slot, (continues | starts) & self._inside(slot), sampled=True, zeros=True)

        # `adopt` takes the fingerprint of a whole slot, which says nothing of a sample.
        recorded, writer = self._read(pool.cold, slot).unbind(1)
        comparable = _is_of_a_state(writer) | (recorded == 0) | (not pool.samples_states)
        audited = continues & comparable & bool(pool.kv)

        rules = _state_rules(loads, contents, self._num_slots)
        rules.append(_bytes_are_unchanged(audited, recorded, contents.fingerprint))
        named = slot.masked_fill(slot < 0, UNKNOWN)
        self._report(rules, _numbers(slot), row=row, position=loads.position.clamp(min=0), slot=named)
        # With no KV, nothing shows that a slot which a new request loads is empty.
        unchecked = continues & (digests == 0) | starts & (not pool.kv)
        self._totals.update(
            entries_verified=int(continues.sum()),
            entries_audited=int(audited.sum()),
            entries_unaudited=int((continues & ~audited).sum()),
            digests_checked=int((continues & (digests != 0)).sum()),
            identity_unchecked=int(unchecked.sum()),
        )

    def watch_states(self, batch: StateBatch) -> _WatchedStates:
        """A state that ends a chunk of several tokens is always read. Those of decodes and drafts take turns."""
        slot, token_id = batch.out_cache_loc.long(), batch.input_ids.long()
        due = (slot.roll(1) < 0) & (_numbers(slot) > 0)
        if period := self._pool.watch_period(len(slot)):
            due |= (self._totals["steps"] + _numbers(slot)) % period == 0
        due &= self._usable(slot) & ~_may_rightly_stay(self._records(slot), token_id)
        slot = slot[due]
        return _WatchedStates(slot, token_id[due], self._records(slot), fingerprint(self._pool.kv, slot))

    def check_watched(self, watched: _WatchedStates) -> None:
        record, writer = self._records(watched.slot), self._pool.cold[watched.slot, 1]
        rule = _state_was_written(watched, record, fingerprint(self._pool.kv, watched.slot))
        # The step may have been counted by now, so the record says which it was, and whose.
        step, row_field = (writer >> records.ROW_BITS) & records.STEP_MASK, writer & records.ROW_MASK
        row = (row_field - 1).masked_fill(row_field == records.ROW_MASK, UNKNOWN)
        self._report([rule], _numbers(row), row=row, position=record.position, slot=watched.slot, step=step)

    def _check_unowned(self, plan: _BatchPlan) -> None:
        """Attention loads whole pages, and dummy ones, and NaN survives being masked by multiplication."""
        pool, slots = self._pool, self._page_tails(plan)
        if (reserved := pool.reserved) is not None:
            budget = max(pool.audit_budget, records.RESERVED_SLOTS)
            due = _in_run(_numbers(reserved), len(reserved), budget, self._totals["steps"])
            slots = torch.cat([reserved[due], slots])
        self._report_slots(Reason.NON_FINITE, slots[_inspect(pool.kv, slots, finite=True).non_finite])

    def _page_tails(self, plan: _BatchPlan) -> Tensor:
        """The slots after each request's last token, in the same page."""
        page_size = plan.table.page_size
        if plan.table.ring or page_size > records.MAX_TAIL_PAGE:
            return plan.rows[:0]
        end = plan.prefix + plan.token_offsets.diff()
        unwritten = -end % page_size
        request, past = (unwritten[:, None] > torch.arange(page_size - 1, device=end.device)).nonzero().unbind(1)
        reads_the_page = (plan.rows[:-1] >= 0) & (end > plan.oldest)
        slots = _look_up(plan, request, end[request] + past, reads_the_page[request], self._num_slots).slot
        return slots[slots >= 0]

    # Constants

    def remember_constants(self) -> None:
        self._constants = [self._bytes_of(view) for view in self._pool.constants]

    def _bytes_of(self, constant: KVView) -> Tensor:
        return constant.read(self._pool.hot.new_zeros(1)).flatten().view(torch.uint8)

    def _check_constants(self, budget: int | None = None) -> None:
        """In pieces, of which `budget` are due. One violation names the first constant, and counts the pieces."""
        changed: list[int | None] = []  # for each piece: its constant's number, if it has changed
        for number, (view, before) in enumerate(zip(self._pool.constants, self._constants, strict=True)):
            if len(before):
                pieces = (self._bytes_of(view) != before).split(4 * records.PIECE_WORDS)
                changed += [number if piece.any() else None for piece in pieces]
        count, step = len(changed), self._totals["steps"]
        due = _in_run(torch.arange(count, device="cpu"), count, budget or count, step).tolist()
        if found := [number for number, is_due in zip(changed, due, strict=True) if is_due and number is not None]:
            self._found.append(Violation(Reason.CONSTANT_CHANGED, step, found=found[0], count=len(found)))
            self._totals["violations_found"] += 1

    # Slots outside a batch

    def mark(self, slots: Tensor, mark: Mark) -> None:
        pool = self._pool
        if mark is not Mark.ABANDON:
            self._check_range(slots)
        slots, uses = slots[self._usable(slots)].long().unique(return_counts=True)
        state = _state(pool.hot[slots, 0])
        if mark is Mark.ABANDON:
            slots = slots[state == State.LIVE]
        elif pool.track_allocations:
            # The first mention of a slot is allowed if it changes the slot's owner. No later one is.
            changes_owner = (state != State.FREE) if mark is Mark.FREE else (state == State.FREE)
            reason = Reason.DOUBLE_FREE if mark is Mark.FREE else Reason.DOUBLE_ALLOCATION
            self._report_slots(reason, slots.repeat_interleave(uses - changes_owner.long()))
        new_state = State.FREE if mark is Mark.FREE else State.UNWRITTEN
        pool.hot[slots, 0] = pool.hot[slots, 0] & CONTENT_MASK | blank_head(new_state)
        if mark is Mark.FREE and pool.poison and pool.kv:
            self._poison(slots)
            pool.cold[slots, 0] = 0  # or KV that equals the bytes before would pass for untouched

    def poison_untouched(self, slots: Tensor) -> None:
        pool, slots = self._pool, slots[self._inside(slots)].long()
        slots = slots[(_state(pool.hot[slots, 0]) == State.UNWRITTEN) & (pool.cold[slots, 1] == 0)]
        self._poison(slots[fingerprint(pool.kv, slots) == pool.cold[slots, 0]])

    def _poison(self, slots: Tensor) -> None:
        if not len(slots):
            return
        word = torch.tensor([records.POISON_WORD], dtype=torch.int32, device=slots.device).view(torch.uint8)
        for view in self._pool.kv:
            row = word.repeat(view.row_bytes // 4 + 1)[: view.row_bytes].clone()
            view.write(slots, row.view(view.row_dtype).reshape(view.row_shape))

    def retake_shares(self, slots: Tensor) -> None:
        pool, opaque = self._pool, self._pool.opaque
        assert opaque is not None
        pages = (slots[self._inside(slots)].long() // opaque.page_size).unique()
        slots = (pages[:, None] * opaque.page_size + torch.arange(opaque.page_size, device=pages.device)).flatten()
        slots = slots[self._inside(slots)]
        fresh = fingerprint(pool.kv, slots) - fingerprint(pool.kv[: opaque.first_view], slots)
        has_fingerprint = (self._records(slots).state == State.LIVE) & (pool.cold[slots, 0] != 0)
        pool.cold[slots, 0] += (fresh - opaque.sums[slots]).masked_fill(~has_fingerprint, 0)
        opaque.sums[slots] = fresh

    def save(self, slots: Tensor) -> Tensor:
        self._check_range(slots)
        saved = torch.cat([self._read(self._pool.hot, slots), self._read(self._pool.cold, slots)], 1)
        saved[:, 3] |= records.FORMAT_VERSION << records.VERSION_SHIFT
        return saved.masked_fill((_state(saved[:, 0]) != State.LIVE)[:, None], 0)

    def restore(self, slots: Tensor, saved: Tensor, check_bytes: bool) -> None:
        self._check_range(slots)
        slots, version = slots.long(), (saved[:, 3] >> records.VERSION_SHIFT) & 7
        live, writable = _state(saved[:, 0]) == State.LIVE, self._writable(slots)
        self._report_slots(Reason.WRITE_TO_FREE, slots[live & self._usable(slots) & ~writable])
        # The record of a slot that was not live is all zeros.
        readable = torch.where(live, version == records.FORMAT_VERSION, (saved == 0).all(1))
        restored = saved.masked_fill(~(live & readable)[:, None], 0)
        restored[:, 3] &= records.WRITER_MASK | records.SAMPLED
        if not check_bytes:
            restored[:, 2] = 0
        self._store(slots[writable], restored[writable])
        bad = writable & ~readable
        self._report_slots(Reason.BAD_RECORD, slots[bad], records.FORMAT_VERSION, version[bad])
        self._check_bytes(slots[writable])

    def sweep(self, slots: Tensor | None = None, whole_states: bool = False) -> None:
        if slots is None:
            self._check_constants()
            self._check_bytes(_numbers(self._pool.hot), whole_states, reserved=self._pool.reserved is not None)
        elif self._pool.kv:
            self._check_range(slots)
            self._check_bytes(slots[self._inside(slots)].long(), whole_states)

    def find_leaks(self) -> None:
        state = _state(self._pool.hot[:, 0])
        held = (state == State.LIVE) | ((state == State.UNWRITTEN) & self._pool.track_allocations)
        self._report_slots(Reason.LEAK, held.nonzero()[:, 0])

    def _check_bytes(self, slots: Tensor, whole_states: bool = False, reserved: bool = False) -> None:
        """Audit live slots, and give a fingerprint to one that has none. With `reserved`, search those for NaN too."""
        pool = self._pool
        if not pool.kv:
            return
        state = _state(pool.hot[slots, 0])
        slots = slots[(state == State.LIVE) | (state == State.RESERVED) & reserved]
        live = _state(pool.hot[slots, 0]) == State.LIVE
        recorded, writer = pool.cold[slots].unbind(1)
        is_state = _is_of_a_state(writer)
        samples, wholes = self._contents(slots, is_state, sampled=True), self._contents(slots, ~is_state, sampled=False)
        contents = _Contents(*(torch.where(is_state, *pair) for pair in zip(samples, wholes, strict=True)))
        if whole_states and pool.check_finite and pool.samples_states:
            contents.non_finite[is_state] = _inspect(pool.kv, slots[is_state], finite=True).non_finite

        changed = _bytes_are_unchanged(live, recorded, contents.fingerprint).broken
        self._report_slots(Reason.KV_CHANGED, slots[changed], recorded[changed], contents.fingerprint[changed])
        # Bytes that were adopted never met the checks on a write.
        self._report_slots(Reason.NON_FINITE, slots[~changed & contents.non_finite])
        self._report_slots(Reason.KV_NOT_WRITTEN, slots[live & ~changed & ~contents.non_finite & contents.poisoned])
        pool.cold[slots, 0] = torch.where(live & (recorded == 0), contents.fingerprint, recorded)

    def _check_range(self, slots: Tensor) -> None:
        beyond = slots[slots >= self._num_slots].long()
        self._report_slots(Reason.BAD_SLOT, beyond, self._num_slots, beyond)

    # Results

    def has_findings(self) -> bool:
        return bool(self._found)

    def news(self) -> News:
        found, self._found = self._found, []
        return News(found, self._totals["overflow_steps"], self._totals["steps"])

    def counters(self) -> Counters:
        return Counters(**self._totals)

    recent_counters = counters

    def reset(self, counters: Counters) -> None:
        self._totals = Counter(counters._asdict())
        self._found = []

    # Reading and storing records

    def _inside(self, slots: Tensor) -> Tensor:
        return (slots >= 0) & (slots < self._num_slots)

    def _records(self, slots: Tensor) -> _HotRecords:
        return _HotRecords(*self._read(self._pool.hot, slots).unbind(1))

    def _contents(self, slots: Tensor, wanted: Tensor, sampled: bool, zeros: bool = False) -> _Contents:
        """KV is read only where `wanted`. Elsewhere the result is that of a slot of zeros."""
        pool = self._pool
        seen = _inspect(
            pool.kv, slots[wanted], finite=pool.check_finite, poison=pool.poison, zeros=zeros, sampled=sampled
        )
        blank = _inspect((), slots)
        return _Contents(*(whole.masked_scatter(wanted, part) for whole, part in zip(blank, seen, strict=True)))

    def _read(self, array: Tensor, slots: Tensor) -> Tensor:
        """Rows of `hot` or `cold`; zeros for a slot outside the pool."""
        inside = self._inside(slots)
        return array[slots.masked_fill(~inside, 0)].masked_fill(~inside[:, None], 0)

    def _usable(self, slots: Tensor) -> Tensor:
        return self._inside(slots) & (self._records(slots).state != State.RESERVED)

    def _writable(self, slots: Tensor) -> Tensor:
        free = self._records(slots).state == State.FREE
        return self._usable(slots) & ~(free & self._pool.track_allocations)

    def _store(self, slots: Tensor, words: Tensor) -> None:
        slots, winners = _last_of_each(slots, words)
        self._pool.hot[slots], self._pool.cold[slots] = winners[:, :2], winners[:, 2:]

    # Reporting

    def _report_slots(
        self, reason: Reason, slots: Tensor, expected: Tensor | int = UNKNOWN, found: Tensor | int = UNKNOWN
    ) -> None:
        """Report the lowest of `slots` for each last writer. Of two mentions of a slot, the lower `found` is kept."""
        if not len(slots):
            return
        order = found.argsort(stable=True) if isinstance(found, Tensor) else _numbers(slots)
        order = order[slots[order].argsort(stable=True)]
        slots = slots[order]
        expected, found = (value[order] if isinstance(value, Tensor) else value for value in (expected, found))
        writer_row = self._read(self._pool.cold, slots)[:, 1] & records.ROW_MASK
        rule = _Rule(reason, torch.ones_like(slots, dtype=torch.bool), expected, found)
        self._report([rule], writer_row % records.WRITER_GROUPS, slot=slots)

    def _report(
        self,
        rules: Sequence[_Rule],
        group: Tensor,
        row: Tensor | int = UNKNOWN,
        position: Tensor | int = UNKNOWN,
        slot: Tensor | int = UNKNOWN,
        step: Tensor | None = None,
    ) -> None:
        """Charge each element with the first rule it breaks; report the first element of each group for each rule."""
        if not torch.stack([rule.broken for rule in rules]).any():
            return
        when = self._totals["steps"] if step is None else step
        innocent = torch.ones_like(group, dtype=torch.bool)
        writer = self._read(self._pool.cold, slot)[:, 1] if isinstance(slot, Tensor) else 0
        for rule in sorted(rules, key=lambda rule: rule.reason):
            guilty = (rule.broken & innocent).nonzero()[:, 0]
            innocent &= ~rule.broken
            _, which, counts = group[guilty].unique(return_inverse=True, return_counts=True)
            first = torch.zeros_like(counts).scatter_reduce(0, which, guilty, "amin", include_self=False)
            columns = [
                value[first].tolist() if isinstance(value, Tensor) else [value] * len(first)
                for value in (rule.reason, when, row, position, slot, rule.expected, rule.found, writer)
            ]
            self._found += map(decode, zip(*columns, counts.tolist(), strict=True))
            self._totals["violations_found"] += len(first)
