"""Moves a batch's requests from pages into a pool of recurrent states."""

from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import numpy as np
import torch

from kvcanary import Canary, StateBatch

from .batch_fields import BatchFields, RequestCase
from .batch_form import BatchForm
from .placement import BatchTensors, PlacedRequest, ReadPattern, like

_SHARED = ("req_pool_indices", "prefix_lens", "extend_seq_lens", "input_ids", "prefix_digests")
_OPTIONAL = ("positions", "expected_tokens", "parents")


@dataclass(frozen=True, eq=False)
class StateTensors(BatchTensors):
    """A `StateBatch` as `batch`, the `history` that left the states which it loads, and its pool's `num_slots`.

    `reserved_slots` and `padding_row` are the engine's dummies. `zeroed_slots` are loaded by requests with no prefix,
    and must hold zeros.
    """

    batch: StateBatch  # type: ignore[assignment]
    history: StateBatch  # type: ignore[assignment]
    zeroed_slots: tuple[int, ...] = ()

    def canary(self, **options: Any) -> Canary:
        """A canary that knows the history. `options` are those of `Canary`. This zeroes `zeroed_slots` in its `kv`."""
        canary = super().canary(**options)
        slots = torch.tensor(self.zeroed_slots, dtype=torch.int64, device=canary.device)
        for view in canary.kv:
            view.write(slots, torch.zeros(view.row_shape, dtype=view.row_dtype, device=canary.device))
        return canary


def with_only_forks_sharing(case: BatchFields) -> BatchFields:
    """A state is shared whole or not at all: by a fork, which has the prefix of the request before it."""
    requests, before = [], RequestCase(padding=True)
    for request in case.requests:
        is_fork = not (request.padding or before.padding) and request.prefix_len == before.prefix_len > 0
        requests.append(replace(request, shares=False) if request.shares and not is_fork else request)
        before = request
    return replace(case, requests=tuple(requests))


def place_in_states(case: BatchFields, form: BatchForm, paged: BatchTensors) -> StateTensors:
    """Takes all but the slots from `paged`, which is `case` in pages. Only forks share in `case`."""
    rng, dummy = np.random.default_rng(case.seed), -1 if paged.padding_row is None else 0
    numbers = count(1)  # Slots are numbered from 1 as they are needed, and shuffled at the end.
    loads, leaves = np.full(len(case.requests), dummy), np.full(len(paged.batch.input_ids), dummy)
    old_ids, old_leaves, old_lens, zeroed = [loads[:0]], [loads[:0]], np.zeros_like(loads), []
    for index, placed in paged._sequences.items():
        request, prefix = case.requests[index], placed.prefix_len
        leaving = _leaves_a_state(request, form.checkpoint_every)
        new = leaves[placed.first_token :][: request.extend_len]
        new[:], new[leaving] = -1, list(islice(numbers, int(leaving.sum())))
        tokens, past = placed.tokens[:prefix], np.full(prefix, -1)
        is_forked = any(following.shares for following in case.requests[index + 1 : index + 2])
        if not prefix and form.zeroed and len(new):
            loads[index] = new[-1]
            zeroed.append(new[-1])
        elif not prefix:
            loads[index] = -1
        elif request.shares:
            loads[index] = loads[index - 1]
        elif is_forked or not len(new):
            loads[index] = past[-1] = next(numbers)
        elif request.parents is None:  # its last token overwrites the state that it loads
            loads[index] = past[-1] = new[-1]
        else:  # the last step's drafts left a state in each of these slots, and some of them were rejected
            accepted = 1 + int(rng.integers(min(prefix, len(new))))
            tokens = np.concatenate([tokens, rng.integers(0, case.vocab_size, len(new) - accepted)])
            loads[index], past = new[accepted - 1], np.concatenate([past[:-accepted], new])
        old_ids.append(tokens)
        old_leaves.append(past)
        old_lens[index] = len(tokens)

    # Number 0 stands for the dummy slot, and number -1 for none.
    slot_of = np.array([0, *rng.permutation(next(numbers)) + len(paged.reserved_slots), -1])
    loads, leaves, indices = slot_of[loads], slot_of[leaves], paged.batch.input_ids
    batch = StateBatch(
        state_slots=like(indices, loads),
        out_cache_loc=like(indices, leaves),
        **{name: getattr(paged.batch, name) for name in (*_SHARED, *_OPTIONAL)},
    )
    history = StateBatch(
        req_pool_indices=paged.history.req_pool_indices,
        prefix_lens=paged.history.prefix_lens,
        extend_seq_lens=like(indices, old_lens),
        input_ids=like(indices, np.concatenate(old_ids)),
        prefix_digests=paged.history.prefix_digests,
        state_slots=like(indices, np.full(len(loads), -1)),
        out_cache_loc=like(indices, slot_of[np.concatenate(old_leaves)]),
    )
    return StateTensors(
        batch=batch,
        history=history,
        num_slots=int(slot_of.max()) + 1,
        reserved_slots=paged.reserved_slots,
        padding_row=paged.padding_row,
        _sequences={index: _moved(each, loads[index], leaves) for index, each in paged._sequences.items()},
        zeroed_slots=tuple(slot_of[zeroed].tolist()),
    )


def _leaves_a_state(request: RequestCase, checkpoint_every: int | None) -> np.ndarray:
    """For each new token: every draft does, and so do the last token and each checkpoint."""
    leaves = np.full(request.extend_len, request.parents is not None)
    leaves[-1:] = True
    if checkpoint_every:
        leaves |= (request.prefix_len + 1 + np.arange(request.extend_len)) % checkpoint_every == 0
    return leaves


def _moved(request: PlacedRequest, loaded: int, write_slots: np.ndarray) -> PlacedRequest:
    """It reads only the last position of its prefix, whose slot is the one that it loads."""
    prefix_slots = np.full(request.prefix_len, -1)
    prefix_slots[-1:] = loaded
    slots = np.concatenate([prefix_slots, write_slots[request.first_token :][: request.extend_len]])
    pattern = ReadPattern(pinned=0, oldest=max(0, request.prefix_len - 1), ring=0)
    return replace(request, slots=slots, pages=slots[:0], pattern=pattern)
