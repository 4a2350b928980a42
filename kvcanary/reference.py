"""Every kernel's twin in vectorised PyTorch: the specification, and the backend where Triton cannot run.

It lays out every prefix entry and new token of a batch as one element of flat tensors, which the kernels never do.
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
from .backend import FINITE_DTYPES, CanaryState, Counters, Job, Mark, News
from .batch import Batch, StateBatch
from .digest import anchor
from .kv_view import KVView
from .plans import BAD_REQUEST, PADDING_REQUEST, PlanInputs, VerifyPlan, WritePlan, checked_padding_row, plan_launcher
from .records import CONTENT_MASK, MAX_POSITIONS, TOKEN_MASK, WHOLE_ROW_BYTES, State, blank_head, mix, sampled_elements
from .splitmix import GOLDEN
from .violations import UNKNOWN, Reason, Violation, decode

__all__ = ["VerifyPlan", "WritePlan", "fingerprint", "launch_plan_offsets_kernel"]

# KV is read this many bytes at a time, which bounds the memory that a sweep takes.
_CHUNK_BYTES = 4 << 20
# Prefixes are laid out in groups of whole requests, of about this many entries. Shared ones can outnumber the slots.
_CHUNK_ENTRIES = 1 << 17

# A rule: its reason, which elements break it, and what was expected and found.
_Rule = tuple[Reason, Tensor, Tensor | int, Tensor | int]


class _Plan(NamedTuple):
    """Per request, but for `rows` and `token_offsets`, whose last element stands for the trailing padding."""

    rows: Tensor
    prefix: Tensor  # 0 for a request that gets no work
    entries: Tensor  # how many of the last prefix positions are read
    token_offsets: Tensor
    rules: list[_Rule]
    table: Addressing
    origin: Tensor  # how many positions are pinned
    base: Tensor  # where the entry of its page 0 lies in a flat table, or would


class _Tokens(NamedTuple):
    request: Tensor
    offset: Tensor  # within the request
    head: Tensor
    chain: Tensor
    stored: Tensor


def _offsets(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def _spread(offsets: Tensor, flat: Tensor) -> tuple[Tensor, Tensor]:
    """For each element numbered in `flat`, the request that owns it and its index within that request."""
    request = torch.searchsorted(offsets, flat, right=True) - 1
    return request, flat - offsets[request]


def _extended(values: Tensor, last: int) -> Tensor:
    return torch.cat([values.long(), values.new_full((1,), last, dtype=torch.int64)])


def _state(head: Tensor) -> Tensor:
    return (head >> records.STATE_SHIFT) & 3


def _position(head: Tensor) -> Tensor:
    return (head & CONTENT_MASK) >> 32


def _plan(batch: Batch | StateBatch, num_tokens: int, padding_row: int, pinned: bool = False) -> _Plan:
    """With `pinned`, each request is cut down to its pinned positions, if a gap parts those from the rest it reads."""
    rows, prefix, extend = batch.req_pool_indices.long(), batch.prefix_lens.long(), batch.extend_seq_lens.long()
    table, zeros = addressing_of(batch), torch.zeros_like(rows)
    read_from, origin = (
        zeros if (given := getattr(batch, name, None)) is None else given.long().clamp(0, MAX_POSITIONS)
        for name in ("read_from", "pinned_lens")
    )
    longest = torch.where(origin + table.ring > table.columns, table.columns, table.longest)
    token_offsets = _offsets(extend.clamp(0, num_tokens)).clamp(max=num_tokens)
    room = torch.minimum(longest - prefix, num_tokens - token_offsets[:-1])

    padding = (rows < 0) | (rows == padding_row)
    bad_row = ~padding & (rows >= table.height) & (table.rows is not Rows.IN_A_LIST)
    bad_prefix = ~padding & ((prefix < 0) | (prefix > longest))
    bad_extend = ~padding & ((extend < 0) | (extend > room))
    rules: list[_Rule] = [
        (Reason.BAD_ROW, bad_row, table.height, rows),
        (Reason.BAD_LENGTH, bad_prefix, longest, prefix),
    ]
    # A request that only runs past the token tensors is reported, and checked with the tokens that it has.
    unsafe = bad_row | bad_prefix | (extend < 0) | (extend > longest - prefix)
    oldest = torch.maximum(prefix - table.reach, torch.minimum(read_from, prefix))
    oldest = oldest.masked_fill(origin >= oldest, 0)
    base = torch.arange(len(rows), device=rows.device)
    if (indptr := getattr(batch, "kv_indptr", None)) is not None:
        begin, end, size = indptr[:-1].long(), indptr[1:].long(), table.page_size
        skipped = (oldest // size - -(-origin // size)).clamp(min=0)
        wanted = -(-(prefix + extend) // size) - skipped
        found = torch.where(
            end - begin == wanted, end.clamp(0, table.height) - begin.clamp(0, table.height), end - begin
        )
        rules.append((Reason.BAD_LIST, ~padding & ~unsafe & (found != wanted), wanted, found))
        unsafe, base = unsafe | rules[-1][1], begin - skipped * (not pinned)
    rules.append((Reason.BAD_LENGTH, bad_extend, room, extend))
    if pinned:
        prefix, oldest = origin.masked_fill(oldest == 0, 0), zeros
    rows = rows.masked_fill(unsafe, BAD_REQUEST).masked_fill(padding, PADDING_REQUEST)
    prefix, entries = (values.masked_fill(rows < 0, 0) for values in (prefix, prefix - oldest))
    return _Plan(_extended(rows, PADDING_REQUEST), prefix, entries, token_offsets, rules, table, origin, base)


@plan_launcher
def launch_plan_offsets_kernel(inputs: PlanInputs) -> None:
    """The twin of `kvcanary.kernels.launch_plan_offsets_kernel`, with the same arguments and errors."""
    plan = _plan(inputs.as_batch(), inputs.num_tokens, checked_padding_row(inputs.padding_row))
    size = len(plan.rows)
    inputs.verify_plan.entry_offsets[:size] = _offsets(plan.entries)
    inputs.verify_plan.tile_offsets[:size] = _offsets((plan.entries + inputs.tile - 1) // inputs.tile)
    inputs.write_plan.token_offsets[:size] = plan.token_offsets
    inputs.write_plan.rows[:size] = plan.rows


def _in_run(entries: Tensor, total: int, budget: int, step: int) -> Tensor:
    """Which `entries` this step checks, of `total`: `budget` in a row, from a golden-ratio multiple of the step."""
    fraction = (step * GOLDEN % (1 << 64)) >> 33
    start = total * fraction >> 31
    return (entries - start) % max(total, 1) < budget


def _tree_sum(values: Tensor, parent: Tensor) -> Tensor:
    """Each value plus those of all its ancestors, by pointer doubling. A root's parent is -1."""
    while bool((parent >= 0).any()):
        values = values + values[parent].masked_fill(parent < 0, 0)
        parent = parent[parent].masked_fill(parent < 0, -1)
    return values


def _words(rows: Tensor) -> Tensor:
    """Rows as unsigned 32-bit words, the last one padded with zeros."""
    data = rows.reshape(len(rows), -1).view(torch.uint8)
    padded = data.new_zeros((len(data), (data.shape[1] + 3) // 4 * 4))
    padded[:, : data.shape[1]] = data
    return padded.view(torch.int32).long() & TOKEN_MASK


def _inspect(
    kv: Sequence[KVView], slots: Tensor, finite: bool, poison: bool, sampled: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """For each slot: its fingerprint, whether it holds NaN or infinity, and whether it holds poison."""
    total = torch.full_like(slots, records.FINGERPRINT_BASE, dtype=torch.int64)
    non_finite, poisoned = torch.zeros((2, len(slots)), dtype=torch.bool, device=slots.device)
    for number, view in enumerate(kv if len(slots) else ()):
        sample = sampled_elements(view.row_bytes, view.element_bytes) if sampled else None
        row_bytes = view.row_bytes if sample is None else len(sample) * view.element_bytes
        place = torch.arange((row_bytes + 3) // 4, device=slots.device)
        keys = records.piece_keys(number, place // records.PIECE_WORDS) * records.lane_keys(place % records.PIECE_WORDS)
        searched = records.poison_words(row_bytes)
        chunk = max(1, _CHUNK_BYTES // row_bytes)
        for start in range(0, len(slots), chunk):
            part = slice(start, start + chunk)
            rows = view.read(slots[part]) if sample is None else view._read_elements(slots[part], sample)
            words = _words(rows)
            total[part] += (words * keys).sum(1)
            if finite and view.dtype in FINITE_DTYPES:
                non_finite[part] |= ~rows.view(view.dtype).float().isfinite().reshape(len(rows), -1).all(1)
            if poison and searched:
                runs = words[:, :searched].reshape(len(rows), -1, min(searched, records.POISON_RUN))
                poisoned[part] |= (runs == records.POISON_WORD).all(2).any(1)
    return total, non_finite, poisoned


def fingerprint(kv: Sequence[KVView], slots: Tensor) -> Tensor:
    """The int64 fingerprint of each of `slots` over the views `kv`: every 32-bit word times its place's key, summed."""
    return _inspect(kv, slots, finite=False, poison=False)[0]


class ReferenceBackend:
    def __init__(self, pool: CanaryState) -> None:
        self._pool = pool
        self._num_slots = len(pool.hot)
        self._totals: Counter[str] = Counter()
        self._found: list[Violation] = []
        self._constants: list[Tensor] = []

    def run(self, jobs: Sequence[Job], advance: bool) -> None:
        planned, pool = [], self._pool
        if advance and pool.audits_constants:
            self._check_constants(records.CONSTANT_PIECES)
        for job in jobs:
            batch = job.batch.spelled_out()
            padding_row = -1 if job.batch.req_pool_indices is None else pool.padding_row
            plan = _plan(batch, len(batch.input_ids), padding_row)
            digests = self._digests(batch, plan)
            if isinstance(batch, StateBatch) and job.verify:
                self._verify_states(batch, plan, digests)
                if not (job.write or advance):
                    continue
            requests = torch.arange(len(plan.prefix), device=plan.prefix.device)
            # A bad extend length is reported at the position where it starts; a bad prefix length has none.
            position = batch.prefix_lens.long().masked_fill(plan.rules[0][1] | plan.rules[1][1], UNKNOWN)
            self._report(plan.rules, requests, row=batch.req_pool_indices, position=position)
            tokens = self._write(batch, plan, digests) if job.write else None
            planned.append((job, batch, padding_row, plan, digests, tokens))
        for job, batch, padding_row, plan, digests, tokens in planned:
            if isinstance(batch, Batch) and job.verify and batch.pinned_lens is not None:
                self._verify(_plan(batch, 0, padding_row, pinned=True), torch.zeros_like(digests))
            if tokens is not None:
                self._check_tokens(batch, plan, tokens, job.early)
            if isinstance(batch, Batch) and job.verify:
                self._verify(plan, digests)
                if pool.check_unowned:
                    self._check_unowned(plan)
        self._totals["steps"] += advance

    def _carried_rows(self, batch: Batch | StateBatch, plan: _Plan, height: int) -> Tensor:
        """Each request's row among the carried digests, or -1."""
        rows = plan.rows[:-1] if batch.carried_rows is None else batch.carried_rows.long()
        return rows.masked_fill((plan.rows[:-1] < 0) | (rows < 0) | (rows >= height), -1)

    def _digests(self, batch: Batch | StateBatch, plan: _Plan) -> Tensor:
        """Each request's digest as given, else as it was carried for just this length, else 0."""
        given = torch.zeros_like(plan.prefix) if batch.prefix_digests is None else batch.prefix_digests
        if (carried := batch.carried_digests) is None:
            return given
        rows = self._carried_rows(batch, plan, len(carried))
        length, digest = carried[rows, (plan.prefix - 1) % carried.shape[1]].unbind(1)
        return torch.where((given == 0) & (rows >= 0) & (plan.prefix > 0) & (length == plan.prefix), digest, given)

    def _write(self, batch: Batch | StateBatch, plan: _Plan, digests: Tensor) -> _Tokens:
        request, index = _spread(plan.token_offsets, torch.arange(len(batch.input_ids), device=plan.rows.device))
        first = plan.token_offsets[request]
        prefix, token = _extended(plan.prefix, 0)[request], batch.input_ids.long() & TOKEN_MASK
        if batch.parents is None:
            content = (prefix + index) << 32 | token
            links = _offsets(mix(content))
            gain = links[1:] - links[first]
        else:
            parent = torch.where((batch.parents >= 0) & (batch.parents < index), first + batch.parents, -1)
            content = (prefix + _tree_sum(torch.ones_like(index), parent) - 1) << 32 | token
            gain = _tree_sum(mix(content), parent)
        head = content | blank_head(State.LIVE)
        chain = _extended(self._seeds(plan, digests), 0)[request] + gain

        row, slot = plan.rows[request], batch.out_cache_loc.long()
        stored = (row >= 0) & self._writable(slot)
        writer = (self._totals["steps"] & records.STEP_MASK) << records.ROW_BITS | (row + 1).clamp(max=records.ROW_MASK)
        writer |= records.SAMPLED * isinstance(batch, StateBatch)
        if (carried := batch.carried_digests) is not None:
            own = _extended(self._carried_rows(batch, plan, len(carried)), -1)[request]
            owned = _extended(plan.token_offsets.diff(), 0)[request]
            kept, column = (own >= 0) & (owned - index <= carried.shape[1]), prefix + index
            # In a tree, a column does not say which path is accepted, so nothing is carried.
            pairs = torch.stack([(column + 1) * (batch.parents is None), chain], 1)
            with torch.inference_mode():
                carried[own[kept], column[kept] % carried.shape[1]] = pairs[kept]
        self._store(slot[stored], torch.stack([head, chain, torch.zeros_like(head), writer], 1)[stored])
        self._totals["tokens_written"] += int((row >= 0).sum())
        return _Tokens(request, index, head, chain, stored)

    def _seeds(self, plan: _Plan, digests: Tensor) -> Tensor:
        """The chain before each request's new tokens: its digest, else what its last prefix slot holds."""
        requests = torch.arange(len(digests), device=digests.device)
        last_slot = self._look_up(plan, requests, plan.prefix - 1, plan.entries > 0)[2]
        seeds = self._read(self._pool.hot, last_slot)[:, 1].masked_fill(plan.prefix == 0, anchor(None))
        return torch.where(digests != 0, digests, seeds)

    def _check_tokens(self, batch: Batch | StateBatch, plan: _Plan, tokens: _Tokens, early: bool) -> None:
        pool, slot, row = self._pool, batch.out_cache_loc.long(), plan.rows[tokens.request]
        real, position = row >= 0, _position(tokens.head)
        head, chain = self._read(pool.hot, slot).unbind(1)
        dummy = (slot < 0) | (_state(head) == State.RESERVED)
        rules: list[_Rule] = [
            (Reason.BAD_WRITE_SLOT, (row != BAD_REQUEST) & (slot >= self._num_slots), self._num_slots, slot),
            (Reason.PADDING_WRITE, (row == PADDING_REQUEST) & ~dummy, UNKNOWN, UNKNOWN),
        ]
        if not plan.table.ring:
            column = _extended(plan.prefix, 0)[tokens.request] + tokens.offset
            entry, named, valid = self._look_up(plan, tokens.request, column, real)
            named_dummy = (entry < 0) | (_state(self._read(pool.hot, valid)[:, 0]) == State.RESERVED)
            agree = torch.where(dummy, named_dummy, valid == slot)
            rules.append((Reason.WRITE_SLOT_MISMATCH, real & ~agree, named, slot))
        rules.append((Reason.WRITE_TO_FREE, real & (_state(head) == State.FREE), UNKNOWN, UNKNOWN))
        lost = tokens.stored & ((head != tokens.head) | (chain != tokens.chain))
        rules.append((Reason.WRITE_CONFLICT, lost, tokens.chain, chain))
        if (parents := batch.parents) is not None:
            rules.append(
                (Reason.BAD_PARENT, real & ((parents < -1) | (parents >= tokens.offset)), tokens.offset, parents)
            )
        if batch.positions is not None:
            rules.append((Reason.WRONG_POSITION, real & (batch.positions != position), position, batch.positions))
        if (expected := batch.expected_tokens) is not None:
            differs = (expected != -1) & ((expected.long() ^ batch.input_ids) & TOKEN_MASK != 0)
            rules.append((Reason.WRONG_TOKEN, real & differs, expected, batch.input_ids))
        if pool.kv and not early:
            sampled = isinstance(batch, StateBatch)
            fresh, *flags = _inspect(pool.kv, slot[tokens.stored], pool.check_finite, pool.poison, sampled)
            pool.cold[slot[tokens.stored], 0] = fresh
            for reason, flag in zip((Reason.NON_FINITE, Reason.KV_NOT_WRITTEN), flags, strict=True):
                rules.append((reason, tokens.stored.masked_scatter(tokens.stored, flag), UNKNOWN, UNKNOWN))
        rows = _extended(batch.req_pool_indices, UNKNOWN)[tokens.request]
        self._report(rules, tokens.request, row=rows, position=position.masked_fill(~real, UNKNOWN), slot=slot)

    def _verify(self, plan: _Plan, digests: Tensor) -> None:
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

    def _verify_requests(self, plan: _Plan, digests: Tensor, entries: Tensor, offsets: Tensor) -> None:
        """`entries` number all that some requests read, among those of the batch."""
        pool, step, total = self._pool, self._totals["steps"], int(offsets[-1])
        request, index = _spread(offsets, entries)
        row, prefix = plan.rows[request], plan.prefix[request]
        position = prefix - plan.entries[request] + index
        entry, named, slot = self._look_up(plan, request, position, row >= 0)
        head, chain = self._read(pool.hot, slot).unbind(1)
        state, link = _state(head), mix(head & CONTENT_MASK)
        digest = digests[request]

        sound = (state == State.LIVE) & (_position(head) == position)
        unlinked = (index > 0) & (chain != chain.roll(1) + link)
        vouched = (position == prefix - 1) & (digest != 0)
        foreign = vouched & (chain != digest)

        # The budgets decide which requests come under suspicion. A suspect's whole prefix is then diagnosed.
        overflow = total > pool.verify_budget
        verified = _in_run(entries, total, 0 if overflow and not pool.rotate else pool.verify_budget, step)
        audited = _in_run(entries, total, pool.audit_budget, step)
        changed, recorded, fresh = self._audit(slot.masked_fill(~audited, -1))
        alarm = verified & (~sound | unlinked) | vouched & ~sound | foreign | changed
        self._totals.update(
            entries_verified=int(verified.sum()),
            entries_skipped=int((~verified).sum()),
            entries_audited=int(audited.sum()),
            entries_unaudited=int((~audited).sum()),
            digests_checked=int(vouched.sum()),
        )
        if not alarm.any():
            return

        def count(mask: Tensor) -> Tensor:
            """For each entry, how many entries of its request are in `mask`."""
            return torch.bincount(request[mask], minlength=len(digests))[request]

        suspect = count(alarm) > 0
        where = {"row": row, "position": position, "slot": named}
        rules: list[_Rule] = [
            (Reason.BAD_SLOT, slot < 0, -(-self._num_slots // plan.table.page_size), entry),
            (Reason.RESERVED_SLOT, state == State.RESERVED, UNKNOWN, UNKNOWN),
            (Reason.UNWRITTEN, state == State.UNWRITTEN, UNKNOWN, UNKNOWN),
            (Reason.FREED, state == State.FREE, UNKNOWN, UNKNOWN),
            (Reason.MISPLACED, ~sound, position, _position(head)),
            (Reason.WRONG_PREFIX, foreign, digest, chain),
        ]
        self._report([(reason, broken & suspect, *rest) for reason, broken, *rest in rules], request, **where)  # type: ignore[misc]
        self._report([(Reason.KV_CHANGED, changed, recorded, fresh)], request, **where)

        # A break does not say which side of it is wrong, so blame only what the digest proves. If it matches, the
        # entry before the last break is wrong; and of two breaks, the entry after the first. If it does not, the entry
        # after a lone break is. With no verdict from a digest, name both ends.
        breaks = suspect & unlinked & sound & sound.roll(1)
        num_breaks, cleared, accused = count(breaks), count(vouched & sound & ~foreign) > 0, count(sound & foreign) > 0
        rank = breaks.cumsum(0) - _offsets(breaks)[entries - entries[0] - index]
        after_first = breaks & (rank == 1) & (~cleared | (num_breaks == 2)) & (~accused | (num_breaks == 1))
        before_last = (breaks & (rank == num_breaks) & ~accused).roll(-1) & ~after_first
        for blamed, expected in ((after_first, chain.roll(1) + link), (before_last, (chain - link).roll(-1))):
            self._report([(Reason.BROKEN_CHAIN, blamed, expected, chain)], request, **where)

    def _verify_states(self, batch: StateBatch, plan: _Plan, digests: Tensor) -> None:
        """No budget limits this: the forward rewrites each state, and would approve any damage for good."""
        pool, prefix, rows, slot = self._pool, plan.prefix, plan.rows[:-1], batch.state_slots.long()
        reads = prefix > 0
        starts = (rows >= 0) & ~reads & (slot >= 0) & (batch.extend_seq_lens > 0)
        head, chain = self._read(pool.hot, slot).unbind(1)
        state, (recorded, writer) = _state(head), self._read(pool.cold, slot).unbind(1)
        # `adopt` takes the fingerprint of a whole slot, which says nothing of a sample.
        is_whole = all(view.row_bytes <= WHOLE_ROW_BYTES for view in pool.kv)
        audited = reads & ((writer < 0) | (recorded == 0) | is_whole) & bool(pool.kv)
        fresh, loaded = torch.full_like(slot, records.FINGERPRINT_BASE), (reads | starts) & self._inside(slot)
        fresh[loaded] = _inspect(pool.kv, slot[loaded], False, False, sampled=True)[0]
        rules: list[_Rule] = [
            (Reason.BAD_SLOT, (reads | starts) & (slot >= self._num_slots), self._num_slots, slot),
            (Reason.STALE_STATE, starts & (fresh != records.FINGERPRINT_BASE), UNKNOWN, UNKNOWN),
            (Reason.STATE_NOT_LOADED, reads & (slot < 0), UNKNOWN, UNKNOWN),
            (Reason.RESERVED_SLOT, reads & (state == State.RESERVED), UNKNOWN, UNKNOWN),
            (Reason.UNWRITTEN, reads & (state == State.UNWRITTEN), UNKNOWN, UNKNOWN),
            (Reason.FREED, reads & (state == State.FREE), UNKNOWN, UNKNOWN),
            (Reason.MISPLACED, reads & (_position(head) != prefix - 1), prefix - 1, _position(head)),
            (Reason.WRONG_PREFIX, reads & (digests != 0) & (chain != digests), digests, chain),
            (Reason.KV_CHANGED, audited & (recorded != 0) & (fresh != recorded), recorded, fresh),
        ]
        where = {"row": rows, "position": (prefix - 1).clamp(min=0), "slot": slot.masked_fill(slot < 0, UNKNOWN)}
        self._report(rules, torch.arange(len(slot), device=slot.device), **where)
        self._totals.update(
            entries_verified=int(reads.sum()),
            entries_audited=int(audited.sum()),
            entries_unaudited=int((reads & ~audited).sum()),
            digests_checked=int((reads & (digests != 0)).sum()),
            identity_unchecked=int((reads & (digests == 0) | starts & (not pool.kv)).sum()),
        )

    def _check_unowned(self, plan: _Plan) -> None:
        """Attention loads whole pages, and dummy ones, and NaN survives being masked by multiplication."""
        pool, size, device = self._pool, plan.table.page_size, plan.rows.device
        slots = [plan.rows[:0]]
        if pool.reserved is not None:
            count, budget = len(pool.reserved), max(pool.audit_budget, records.RESERVED_SLOTS)
            slots.append(
                pool.reserved[_in_run(torch.arange(count, device=device), count, budget, self._totals["steps"])]
            )
        if not plan.table.ring and size <= records.MAX_TAIL_PAGE:
            end = (plan.prefix + plan.token_offsets.diff())[:, None]
            request, past = (-end % size > torch.arange(size - 1, device=device)).nonzero().unbind(1)
            read = (plan.rows[request] >= 0) & (end[request, 0] > (plan.prefix - plan.entries)[request])
            slots.append(self._look_up(plan, request, end[request, 0] + past, read)[2])
        searched = (listed := torch.cat(slots))[listed >= 0]
        self._report_slots(Reason.NON_FINITE, searched[_inspect(pool.kv, searched, True, False)[1]])

    def remember_constants(self) -> None:
        self._constants = [self._bytes_of(view) for view in self._pool.constants]

    def _bytes_of(self, constant: KVView) -> Tensor:
        return constant.read(self._pool.hot.new_zeros(1)).flatten().view(torch.uint8)

    def _check_constants(self, budget: int | None = None) -> None:
        """In pieces, of which `budget` are due. One violation names the first constant, and counts the pieces."""
        changed: list[int | None] = []
        for number, (view, before) in enumerate(zip(self._pool.constants, self._constants, strict=True)):
            pieces = (self._bytes_of(view) != before).split(4 * records.PIECE_WORDS) if len(before) else ()
            changed += [number if piece.any() else None for piece in pieces]
        count = len(changed)
        due = _in_run(torch.arange(count, device="cpu"), count, budget or count, self._totals["steps"]).tolist()
        if found := [number for number, is_due in zip(changed, due, strict=True) if is_due and number is not None]:
            self._found.append(
                Violation(Reason.CONSTANT_CHANGED, self._totals["steps"], found=found[0], count=len(found))
            )
            self._totals["violations_found"] += 1

    def mark(self, slots: Tensor, mark: Mark) -> None:
        pool = self._pool
        if mark is not Mark.ABANDON:
            self._check_range(slots)
        slots, uses = slots[self._usable(slots)].long().unique(return_counts=True)
        state = _state(pool.hot[slots, 0])
        if mark is Mark.ABANDON:
            slots = slots[state == State.LIVE]
        elif pool.track_allocations:
            freeing = mark is Mark.FREE
            allowed = ((state == State.FREE) != freeing).long()
            self._report_slots(
                Reason.DOUBLE_FREE if freeing else Reason.DOUBLE_ALLOCATION, slots.repeat_interleave(uses - allowed)
            )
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
        word = torch.tensor([records.POISON_WORD], dtype=torch.int32, device=slots.device).view(torch.uint8)
        for view in self._pool.kv if len(slots) else ():
            row = word.repeat(view.row_bytes // 4 + 1)[: view.row_bytes].clone()
            view.write(slots, row.view(view.row_dtype).reshape(view.row_shape))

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

    def sweep(self, slots: Tensor | None = None) -> None:
        if slots is None:
            self._check_constants()
            self._check_bytes(torch.arange(self._num_slots, device=self._pool.hot.device), reserved=True)
        elif self._pool.kv:
            self._check_range(slots)
            self._check_bytes(slots[self._inside(slots)].long())

    def find_leaks(self) -> None:
        state = _state(self._pool.hot[:, 0])
        held = (state == State.LIVE) | ((state == State.UNWRITTEN) & self._pool.track_allocations)
        self._report_slots(Reason.LEAK, held.nonzero()[:, 0])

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

    def _look_up(self, plan: _Plan, request: Tensor, position: Tensor, real: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Where `real`: the table's entry, the slot that it names, and that slot if it is in the pool. Else -1."""
        table, size, request = plan.table, plan.table.page_size, request[real]
        column, entry = position.clone(), torch.full_like(position, -1)
        if table.ring:
            origin = plan.origin[request]
            column[real] = torch.minimum(position[real], origin + (position[real] - origin) % table.ring)
        page = column[real] // size
        place = (plan.rows[request], page) if table.rows is Rows.BY_ROW else plan.base[request] + page
        entry[real] = table.table[place].long()
        named = entry * size + column % size
        return entry, named, named.masked_fill(~self._inside(entry) | ~self._inside(named), -1)

    def _inside(self, slots: Tensor) -> Tensor:
        return (slots >= 0) & (slots < self._num_slots)

    def _read(self, array: Tensor, slots: Tensor) -> Tensor:
        """Rows of `hot` or `cold`; zeros for a slot outside the pool."""
        inside = self._inside(slots)
        return array[slots * inside] * inside[:, None]

    def _usable(self, slots: Tensor) -> Tensor:
        return self._inside(slots) & (_state(self._read(self._pool.hot, slots)[:, 0]) != State.RESERVED)

    def _writable(self, slots: Tensor) -> Tensor:
        free = _state(self._read(self._pool.hot, slots)[:, 0]) == State.FREE
        return self._usable(slots) & ~(free & self._pool.track_allocations)

    def _store(self, slots: Tensor, words: Tensor) -> None:
        """Store whole records. Of several for one slot, the last wins; on a GPU, any may."""
        slots, which = slots.unique(return_inverse=True)
        order = torch.arange(len(which), device=slots.device)
        winners = words[torch.zeros_like(slots).scatter_reduce(0, which, order, "amax")]
        self._pool.hot[slots], self._pool.cold[slots] = winners[:, :2], winners[:, 2:]

    def _audit(self, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Which live slots' bytes have changed, their recorded fingerprints, and their fresh ones."""
        recorded = self._read(self._pool.cold, slots)[:, 0]
        due = (_state(self._read(self._pool.hot, slots)[:, 0]) == State.LIVE) & (recorded != 0)
        fresh = recorded.masked_scatter(due, fingerprint(self._pool.kv, slots[due])) if self._pool.kv else recorded
        return fresh != recorded, recorded, fresh

    def _check_bytes(self, slots: Tensor, reserved: bool = False) -> None:
        """Audit live slots; one with no fingerprint gets one. Adopted bytes never met the checks on a write."""
        pool = self._pool
        if not pool.kv:
            return
        state = _state(pool.hot[slots, 0])
        slots = slots[(state == State.LIVE) | (state == State.RESERVED) & (reserved and pool.reserved is not None)]
        (recorded, writer), live = pool.cold[slots].unbind(1), _state(pool.hot[slots, 0]) == State.LIVE
        fresh, (non_finite, poisoned) = (
            torch.zeros_like(slots),
            torch.zeros((2, *live.shape), dtype=torch.bool, device=live.device),
        )
        for sampled in (False, True):
            part = (writer < 0) == sampled
            found = _inspect(pool.kv, slots[part], pool.check_finite, pool.poison, sampled)
            fresh[part], non_finite[part], poisoned[part] = found
        changed = live & (recorded != 0) & (fresh != recorded)
        self._report_slots(Reason.KV_CHANGED, slots[changed], recorded[changed], fresh[changed])
        self._report_slots(Reason.NON_FINITE, slots[~changed & non_finite])
        self._report_slots(Reason.KV_NOT_WRITTEN, slots[live & ~changed & ~non_finite & poisoned])
        pool.cold[slots, 0] = torch.where(live & (recorded == 0), fresh, recorded)

    def _check_range(self, slots: Tensor) -> None:
        beyond = slots[slots >= self._num_slots].long()
        self._report_slots(Reason.BAD_SLOT, beyond, self._num_slots, beyond)

    def _report_slots(
        self, reason: Reason, slots: Tensor, expected: Tensor | int = UNKNOWN, found: Tensor | int = UNKNOWN
    ) -> None:
        """Report the lowest of `slots` for each last writer."""
        if len(slots):
            # The kernel breaks ties between mentions of one slot by the lowest value found.
            order = (found if isinstance(found, Tensor) else slots).argsort(stable=True)
            order = order[slots[order].argsort(stable=True)]
            slots = slots[order]
            values = [value[order] if isinstance(value, Tensor) else value for value in (expected, found)]
            group = (self._read(self._pool.cold, slots)[:, 1] & records.ROW_MASK) % records.WRITER_GROUPS
            self._report([(reason, torch.ones_like(slots, dtype=torch.bool), values[0], values[1])], group, slot=slots)

    def _report(self, rules: Sequence[_Rule], group: Tensor, **where: Tensor) -> None:
        """Charge each element with the first rule it breaks; report the first element of each group for each rule."""
        if not torch.stack([rule[1] for rule in rules]).any():
            return
        innocent = torch.ones_like(group, dtype=torch.bool)
        writer = self._read(self._pool.cold, where["slot"])[:, 1] if "slot" in where else 0
        for reason, broken, expected, found in rules:
            guilty = (broken & innocent).nonzero()[:, 0]
            innocent &= ~broken
            _, which, counts = group[guilty].unique(return_inverse=True, return_counts=True)
            first = torch.zeros_like(counts).scatter_reduce(0, which, guilty, "amin", include_self=False)
            places = [where.get(name, UNKNOWN) for name in ("row", "position", "slot")]
            columns = [
                value[first].tolist() if isinstance(value, Tensor) else [value] * len(first)
                for value in (reason, self._totals["steps"], *places, expected, found, writer)
            ]
            self._found += map(decode, zip(*columns, counts.tolist(), strict=True))
            self._totals["violations_found"] += len(first)
