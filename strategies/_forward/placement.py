"""Gives each request of a batch its tokens, its row and its pages, and makes the tensors that say so.

Users keep saved `BatchCase`s as regression tests, so the order of the random draws here must not change.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from kvcanary import Batch, Canary, CanaryLaunchCapacities, prefix_digest

from .batch_fields import BatchFields, RequestCase
from .batch_form import BatchForm, Ranges
from .memory import placed

_SPARE_PAGES = 2


@dataclass(frozen=True, eq=False)
class ReadPattern:
    """Which positions of its prefix a request reads, and in which column of the table each position lies."""

    pinned: int  # the first positions, which are always read
    oldest: int  # the others are read from this one on
    ring: int  # its size, or 0

    def runs(self, prefix_len: int) -> list[range]:
        """The positions that are read. The last run ends the prefix, and may be empty."""
        if self.pinned >= self.oldest:
            return [range(prefix_len)]
        latest = range(self.oldest, prefix_len)
        return [range(self.pinned), latest] if self.pinned else [latest]

    def column(self, position: Any) -> Any:
        """Counted in slots, and not in pages. `position` may be an array."""
        return np.minimum(position, self.pinned + (position - self.pinned) % self.ring) if self.ring else position

    def columns_needed(self, length: int) -> int:
        return min(length, self.pinned + self.ring) if self.ring else length

    def overwritten(self, length: int) -> slice:
        """The positions whose slots a ring has given to later ones, by the time that a request has this length."""
        return slice(self.pinned, max(0, length - self.ring)) if self.ring else slice(0)

    def skipped_pages(self, page_size: int) -> slice:
        """The pages that lie wholly between the pinned positions and the oldest that is read."""
        return slice(0) if self.ring else slice(-(-self.pinned // page_size), self.oldest // page_size)


@dataclass(frozen=True, eq=False)
class PlacedRequest:
    """A request that is not padding, laid out."""

    row: int
    first_token: int  # where its new tokens begin among the batch's
    prefix_len: int
    salt: int | None
    digest: bool
    tokens: np.ndarray  # by position
    slots: np.ndarray  # by position. In a pool of states, most positions have none, which is -1
    pages: np.ndarray  # by column of the table
    depths: np.ndarray  # of the new tokens below the prefix
    written: int  # how much of the prefix earlier steps wrote; another request writes the rest in this one
    pattern: ReadPattern

    @property
    def extend_len(self) -> int:
        return len(self.depths)

    @property
    def runs(self) -> list[range]:
        return self.pattern.runs(self.prefix_len)


@dataclass(frozen=True, eq=False)
class BatchTensors:
    """What a case's `build` gives: a batch, and what a canary needs to check it.

    Attributes:
        batch: The forward.
        history: Give this to `Canary.write` first: it records every prefix.
        num_slots, reserved_slots, padding_row: As in `Canary`.
    """

    batch: Batch
    history: Batch
    num_slots: int
    reserved_slots: tuple[int, ...]
    padding_row: int | None
    _sequences: dict[int, PlacedRequest] = field(repr=False)  # by index in the batch

    def canary(self, **options: Any) -> Canary:
        """A canary that fits this batch and already knows its prefixes. `options` are those of `Canary`."""
        canary = Canary(**self._canary_arguments() | options)
        canary.write(self.history)
        return canary

    def _canary_arguments(self) -> dict[str, Any]:
        history = len(self.history.input_ids)
        return {
            "num_slots": self.num_slots,
            "reserved_slots": self.reserved_slots,
            "padding_row": self.padding_row,
            "device": self.batch.input_ids.device,
            "capacities": CanaryLaunchCapacities(
                per_forward_verify_capacity=max(1, history),
                per_forward_write_req_capacity=max(1, self.batch.size),
                per_forward_write_entry_capacity=max(1, history, len(self.batch.input_ids)),
            ),
        }


def index_tensor(values: Any, int32: bool, device: torch.device) -> torch.Tensor:
    """Values that do not fit in 32 bits wrap, as they do in an engine."""
    array = np.asarray(values, dtype=np.int64).astype(np.int32 if int32 else np.int64)
    return placed(torch.from_numpy(array), device)


def like(tensor: torch.Tensor, values: Any) -> torch.Tensor:
    """`values`, with the dtype and on the device of `tensor`."""
    return index_tensor(values, tensor.dtype == torch.int32, tensor.device)


def place_in_pages(case: BatchFields, form: BatchForm, ranges: Ranges, device: torch.device) -> BatchTensors:
    """The batch as a table, with rows and lengths of its own. Pages that a request skips have been released."""
    rng, count = np.random.default_rng(case.seed), len(case.requests)
    null_pages, null_rows = int(case.convention != "plain"), int(case.convention == "sglang")
    dummy = 0 if null_rows else -1  # the row of a padding request, and the slot of a padding token
    patterns = {
        index: _read_pattern(case, form, ranges, index)
        for index, request in enumerate(case.requests)
        if not request.padding
    }
    num_pages = sum(_pages_needed(case, case.requests[index], pattern) for index, pattern in patterns.items())
    num_pages += int(rng.integers(0, _SPARE_PAGES + 1)) or not num_pages
    free_rows, free_pages = rng.permutation(count) + null_rows, rng.permutation(num_pages) + null_pages
    requests = _place_requests(case, patterns, rng, free_rows, free_pages)

    def tensor(values: Any, int32: bool = case.int32) -> torch.Tensor:
        return index_tensor(values, int32, device)

    rows, digests = np.full(count, dummy), np.zeros(count, dtype=np.int64)
    for index, request in requests.items():
        rows[index] = request.row
        digests[index] = prefix_digest(request.tokens[: request.prefix_len], request.salt) if request.digest else 0
    table = _table(case, requests, height=max(1, count) + null_rows, null_page=0 if null_pages else -1)
    wider = tensor(np.pad(table, ((0, 0), (0, form.table_slack))), form.table_int32)
    per_token: dict[str, Any] = {name: tensor(each) for name, each in _new_tokens(case, requests, rng, dummy).items()}
    batch = Batch(
        req_pool_indices=tensor(rows),
        prefix_lens=tensor([request.prefix_len for request in case.requests]),
        extend_seq_lens=tensor([request.extend_len for request in case.requests]),
        req_to_token=wider[:, : table.shape[1]],
        prefix_digests=tensor(digests, int32=False) if digests.any() else None,
        read_from=None if ranges.read_from is None else tensor(ranges.read_from),
        pinned_lens=None if ranges.pinned_lens is None else tensor(ranges.pinned_lens),
        page_size=1 if case.convention == "sglang" else case.page_size,
        sliding_window=case.sliding_window if form.window_given else None,
        ring=case.ring,
        ring_size=form.ring_size,
        **per_token,
    )
    reserved = tuple(range(null_pages * case.page_size))
    num_slots = (num_pages + null_pages) * case.page_size
    return BatchTensors(batch, _history(batch, rows, requests), num_slots, reserved, 0 if null_rows else None, requests)


def _read_pattern(case: BatchFields, form: BatchForm, ranges: Ranges, index: int) -> ReadPattern:
    prefix_len, window = case.requests[index].prefix_len, case.sliding_window
    oldest = min(ranges.read_from[index], prefix_len) if ranges.read_from else 0
    return ReadPattern(
        pinned=ranges.pinned_lens[index] if ranges.pinned_lens else 0,
        oldest=max(oldest, prefix_len + 1 - window) if window else oldest,
        ring=(form.ring_size or window or 0) if case.ring else 0,
    )


def _pages_needed(case: BatchFields, request: RequestCase, pattern: ReadPattern) -> int:
    return -(-pattern.columns_needed(request.prefix_len + request.extend_len) // case.page_size)


def _place_requests(
    case: BatchFields,
    patterns: dict[int, ReadPattern],
    rng: np.random.Generator,
    rows: np.ndarray,
    free_pages: np.ndarray,
) -> dict[int, PlacedRequest]:
    requests: dict[int, PlacedRequest] = {}
    first_tokens, size = np.cumsum([0, *(request.extend_len for request in case.requests)]).tolist(), case.page_size
    # Few distinct tokens, so that two requests often agree at a position.
    vocabulary = np.array([0, 1, 7, case.vocab_size // 2, case.vocab_size // 2 + 1, -1]) % case.vocab_size
    for index, pattern in patterns.items():
        request = case.requests[index]
        needed = _pages_needed(case, request, pattern)
        pages, free_pages = free_pages[:needed].copy(), free_pages[needed:]
        tokens = rng.choice(vocabulary, request.prefix_len + request.extend_len)
        salt, digest, written = request.salt if request.digest else None, request.digest, request.prefix_len
        if request.shares and not case.ring and (donor := requests.get(index - 1)):
            shared = _shared_length(case, request, case.requests[index - 1], donor)
            salt, digest = donor.salt, donor.digest
            tokens[:shared] = donor.tokens[:shared]
            pages[: -(-shared // size)] = donor.pages[: -(-shared // size)]
            written = donor.written if shared > donor.written else written
        columns = pattern.column(np.arange(len(tokens)))
        requests[index] = PlacedRequest(
            row=int(rows[index]),
            first_token=first_tokens[index],
            prefix_len=request.prefix_len,
            salt=salt,
            digest=digest,
            tokens=tokens,
            slots=pages[columns // size] * size + columns % size,
            pages=pages,
            depths=_depths(request),
            written=written,
            pattern=pattern,
        )
    return requests


def _shared_length(case: BatchFields, request: RequestCase, donor: RequestCase, placed_donor: PlacedRequest) -> int:
    """How many positions `request` takes from the request before it."""
    if (request.prefix_len, request.extend_len, request.parents) == (donor.prefix_len, donor.extend_len, donor.parents):
        return len(placed_donor.tokens)
    is_whole_pages = request.prefix_len % case.page_size == 0
    lies_in_donor = donor.parents is None and request.prefix_len <= len(placed_donor.tokens)
    if placed_donor.digest and is_whole_pages and lies_in_donor:
        return request.prefix_len
    return min(request.prefix_len, placed_donor.written) // case.page_size * case.page_size


def _depths(request: RequestCase) -> np.ndarray:
    depths = np.arange(request.extend_len)
    for index, parent in enumerate(request.parents or ()):
        depths[index] = 0 if parent < 0 else depths[parent] + 1
    return depths


def _table(case: BatchFields, requests: dict[int, PlacedRequest], height: int, null_page: int) -> np.ndarray:
    size = case.page_size
    table = np.full((height, max([1, *(len(request.pages) for request in requests.values())])), null_page)
    for request in requests.values():
        table[request.row, : len(request.pages)] = request.pages
        table[request.row, request.pattern.skipped_pages(size)] = null_page
    if case.convention == "sglang":  # whose table names slots
        return (table[:, :, None] * size + np.arange(size)).reshape(height, -1)
    return table


def _new_tokens(
    case: BatchFields, requests: dict[int, PlacedRequest], rng: np.random.Generator, dummy: int
) -> dict[str, np.ndarray]:
    """The tensors of the batch that have an element for each new token. What padding holds there must not matter."""
    total = sum(request.extend_len for request in case.requests) + case.trailing_padding
    positions, expected, parents = rng.integers(0, 9, (3, total))
    ids, write_slots = rng.integers(0, case.vocab_size, total), np.full(total, dummy)
    for index, request in requests.items():
        prefix, count, tree = request.prefix_len, request.extend_len, case.requests[index].parents
        new = slice(request.first_token, request.first_token + count)
        ids[new], positions[new] = request.tokens[prefix:], prefix + request.depths
        expected[new] = np.where(rng.integers(0, 4, count) == 0, -1, request.tokens[prefix:])
        parents[new] = np.arange(-1, count - 1) if tree is None else tree
        slots = request.slots.copy()
        slots[request.pattern.overwritten(prefix + count)] = dummy
        write_slots[new] = slots[prefix:]
    tensors = {"input_ids": ids, "out_cache_loc": write_slots}
    if case.positions:
        tensors["positions"] = positions
    if case.expected_tokens:
        tensors["expected_tokens"] = expected
    if any(request.parents is not None for request in case.requests):
        tensors["parents"] = parents
    return tensors


def _history(batch: Batch, rows: np.ndarray, requests: dict[int, PlacedRequest]) -> Batch:
    """One batch that writes every prefix."""
    lengths, anchors = np.zeros((2, len(rows)), dtype=np.int64)
    ids, write_slots = [rows[:0]], [rows[:0]]
    for index, request in requests.items():
        lengths[index], anchors[index] = request.prefix_len, prefix_digest([], request.salt)
        slots = request.slots[: request.prefix_len].copy()
        slots[request.written :] = slots[request.pattern.overwritten(request.prefix_len)] = -1
        ids.append(request.tokens[: request.prefix_len])
        write_slots.append(slots)
    # A canary finds the last pinned position through the table, and remembers its chain.
    pinned: Any = (
        {} if batch.pinned_lens is None else {"pinned_lens": batch.pinned_lens.clone(), "page_size": batch.page_size}
    )
    # It is a ring, so that the table, whose old pages may have been released, need not name these slots.
    return Batch(
        req_pool_indices=like(batch.input_ids, rows),
        prefix_lens=like(batch.input_ids, np.zeros(len(rows))),
        extend_seq_lens=like(batch.input_ids, lengths),
        req_to_token=batch.req_to_token,
        input_ids=like(batch.input_ids, np.concatenate(ids)),
        out_cache_loc=like(batch.input_ids, np.concatenate(write_slots)),
        prefix_digests=index_tensor(anchors, False, batch.input_ids.device),
        sliding_window=1,
        ring=True,
        **pinned,
    )
