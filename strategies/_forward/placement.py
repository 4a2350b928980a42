"""Gives a `BatchCase` its tokens, pages and tensors."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from kvcanary import Batch, Canary, CanaryLaunchCapacities, prefix_digest

from .batch_fields import BatchFields, RequestCase
from .memory import placed

_SPARE_PAGES = 2


@dataclass(frozen=True, eq=False)
class Sequence:
    """A real request, laid out. Arrays are by table column, but for a ring, by position."""

    row: int
    first_token: int
    prefix_len: int
    salt: int | None
    digest: bool
    tokens: np.ndarray
    slots: np.ndarray
    pages: np.ndarray
    depths: np.ndarray  # of the new tokens below the prefix
    written: int  # how much of the prefix earlier steps wrote; another request writes the rest in this one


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
    _sequences: dict[int, Sequence] = field(repr=False)  # by index in the batch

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


def like(tensor: torch.Tensor, values: Any) -> torch.Tensor:
    """`values`, with the dtype and on the device of `tensor`."""
    return placed(torch.from_numpy(np.array(values, dtype=np.int64)).to(tensor.dtype), tensor.device)


def _depths(request: RequestCase) -> np.ndarray:
    depths = np.arange(request.extend_len)
    for index, parent in enumerate(request.parents or ()):
        depths[index] = 0 if parent < 0 else depths[parent] + 1
    return depths


def _pages_needed(case: BatchFields, request: RequestCase) -> int:
    length = request.prefix_len + request.extend_len
    return -(-min(length, case.sliding_window if case.ring and case.sliding_window else length) // case.page_size)


def _shared_length(case: BatchFields, request: RequestCase, donor: RequestCase, laid: Sequence) -> int:
    if (request.prefix_len, request.extend_len, request.parents) == (donor.prefix_len, donor.extend_len, donor.parents):
        return len(laid.tokens)
    whole_pages = request.prefix_len % case.page_size == 0
    if laid.digest and whole_pages and donor.parents is None and request.prefix_len <= len(laid.tokens):
        return request.prefix_len
    return min(request.prefix_len, laid.written) // case.page_size * case.page_size


def _sequences(case: BatchFields, rng: np.random.Generator, rows: np.ndarray, free: np.ndarray) -> dict[int, Sequence]:
    sequences: dict[int, Sequence] = {}
    first_token = used = 0
    vocabulary = np.array([0, 1, 7, case.vocab_size // 2, case.vocab_size // 2 + 1, -1]) % case.vocab_size
    for index, request in enumerate(case.requests):
        if not request.padding:
            needed = _pages_needed(case, request)
            pages, used = free[used : used + needed].copy(), used + needed
            # Few distinct tokens, so that two requests often agree at a position.
            tokens = rng.choice(vocabulary, request.prefix_len + request.extend_len)
            salt, digest, written = request.salt if request.digest else None, request.digest, request.prefix_len
            if request.shares and not case.ring and (donor := sequences.get(index - 1)):
                shared = _shared_length(case, request, case.requests[index - 1], donor)
                salt, digest = donor.salt, donor.digest
                tokens[:shared] = donor.tokens[:shared]
                pages[: -(-shared // case.page_size)] = donor.pages[: -(-shared // case.page_size)]
                written = donor.written if shared > donor.written else written
            column = np.arange(len(tokens))
            column = column % case.sliding_window if case.ring and case.sliding_window else column
            slots = pages[column // case.page_size] * case.page_size + column % case.page_size
            row, depths = int(rows[index]), _depths(request)
            sequences[index] = Sequence(
                row, first_token, request.prefix_len, salt, digest, tokens, slots, pages, depths, written
            )
        first_token += request.extend_len
    return sequences


def _table(case: BatchFields, sequences: dict[int, Sequence], height: int, dummy: int) -> np.ndarray:
    size = case.page_size
    table = np.full((height, max([1, *(len(laid.pages) for laid in sequences.values())])), dummy)
    for laid in sequences.values():
        table[laid.row, : len(laid.pages)] = laid.pages
        if case.sliding_window is not None and not case.ring:
            table[laid.row, : max(0, laid.prefix_len - case.sliding_window + 1) // size] = dummy  # released
    if case.convention == "sglang":
        return (table[:, :, None] * size + np.arange(size)).reshape(height, -1)
    return table


def lay_out(case: BatchFields, device: torch.device) -> BatchTensors:
    rng, count = np.random.default_rng(case.seed), len(case.requests)
    null_pages, null_rows = int(case.convention != "plain"), int(case.convention == "sglang")
    dummy = null_rows - 1  # the padding row, and the padding slot
    num_pages = sum(_pages_needed(case, request) for request in case.requests if not request.padding)
    num_pages += int(rng.integers(0, _SPARE_PAGES + 1)) or not num_pages
    height = max(1, count) + null_rows
    sequences = _sequences(case, rng, rng.permutation(count) + null_rows, rng.permutation(num_pages) + null_pages)

    total = sum(request.extend_len for request in case.requests) + case.trailing_padding
    rows, digests = np.full(count, dummy), np.zeros(count, dtype=np.int64)
    # What padding holds must not matter.
    positions, expected, parents = rng.integers(0, 9, (3, total))
    ids = rng.integers(0, case.vocab_size, total)
    slots = np.full(total, dummy)
    old_ids, old_slots, old_lens, anchors = [ids[:0]], [slots[:0]], np.zeros(count, dtype=np.int64), digests.copy()
    for index, laid in sequences.items():
        request, prefix = case.requests[index], laid.prefix_len
        new = slice(laid.first_token, laid.first_token + request.extend_len)
        rows[index], old_lens[index], anchors[index] = laid.row, prefix, prefix_digest([], laid.salt)
        digests[index] = prefix_digest(laid.tokens[:prefix], laid.salt) if laid.digest else 0
        ids[new], positions[new] = laid.tokens[prefix:], prefix + laid.depths
        expected[new] = np.where(rng.integers(0, 4, request.extend_len) == 0, -1, laid.tokens[prefix:])
        parents[new] = np.arange(-1, request.extend_len - 1) if request.parents is None else request.parents
        slots[new] = laid.slots[prefix:]
        old_ids.append(laid.tokens[:prefix])
        old_slots.append(np.where(np.arange(prefix) < laid.written, laid.slots[:prefix], -1))
        if case.ring and case.sliding_window:
            slots[new][: -case.sliding_window] = dummy
            old_slots[-1][: -case.sliding_window] = -1

    def tensor(values: Any, int32: bool = case.int32) -> torch.Tensor:
        array = np.asarray(values, dtype=np.int64).astype(np.int32 if int32 else np.int64)
        return placed(torch.from_numpy(array), device)

    table = _table(case, sequences, height, null_pages - 1)
    # A slice of a wider buffer, as engines often pass it.
    wider = tensor(np.pad(table, ((0, 0), (0, case.seed % 3))), case.int32 == bool(case.seed % 2))
    batch = Batch(
        req_pool_indices=tensor(rows),
        prefix_lens=tensor([request.prefix_len for request in case.requests]),
        extend_seq_lens=tensor([request.extend_len for request in case.requests]),
        req_to_token=wider[:, : table.shape[1]],
        input_ids=tensor(ids),
        out_cache_loc=tensor(slots),
        prefix_digests=tensor(digests, False) if digests.any() else None,
        positions=tensor(positions) if case.positions else None,
        expected_tokens=tensor(expected) if case.expected_tokens else None,
        parents=tensor(parents) if any(request.parents is not None for request in case.requests) else None,
        page_size=1 if case.convention == "sglang" else case.page_size,
        sliding_window=case.sliding_window,
        ring=case.ring,
    )
    # As a ring, so that the table, whose old pages may have been released, need not name these slots.
    history = Batch(
        req_pool_indices=tensor(rows),
        prefix_lens=tensor(np.zeros(count)),
        extend_seq_lens=tensor(old_lens),
        req_to_token=batch.req_to_token,
        input_ids=tensor(np.concatenate(old_ids)),
        out_cache_loc=tensor(np.concatenate(old_slots)),
        prefix_digests=tensor(anchors, False),
        sliding_window=1,
        ring=True,
    )
    reserved = tuple(range(null_pages * case.page_size))
    num_slots = (num_pages + null_pages) * case.page_size
    return BatchTensors(batch, history, num_slots, reserved, 0 if null_rows else None, sequences)
