"""Forwards over a pool of recurrent states, and the faults that they take."""

from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st

from kvcanary import Canary, Reason, StateBatch, validation
from kvcanary.validation import bounded_field

from .. import _journal
from .._bounds import check_flags, sizes
from .._fields import check_types
from .._saved.registry import saved_as
from .batch_case import BatchCase
from .batch_fields import MAX_LENGTH, RequestCase
from .batches import TILE_EDGES, batches, checked_batches
from .faults import PlantedFault
from .kv_layouts import KVLayout, LayerCase
from .placement import BatchTensors, lay_out, like
from .scene import Blame
from .stage import Stage

_DRAFTS = RequestCase(1, 3, parents=(-1, 0, 1))  # with so short a prefix, the last step accepted one token
# Each fault's reason, and the requests that join the batch for it. The last is the victim.
STATE_FAULTS = {
    "stale_state": (Reason.STALE_STATE, [RequestCase(0, 1)]),
    "state_not_loaded": (Reason.STATE_NOT_LOADED, [RequestCase(3, 1)]),
    "early_checkpoint": (Reason.MISPLACED, [RequestCase(3, 1)]),
    "rejected_draft": (Reason.MISPLACED, [_DRAFTS]),
    "uncopied_fork": (Reason.WRITE_CONFLICT, [RequestCase(3, 1), RequestCase(3, 2, shares=True)]),
    "changed_layer": (Reason.KV_CHANGED, [RequestCase(3, 1)]),
}
_POOL = (LayerCase("bfloat16", 4, 3), LayerCase("float32", 2, 16))  # a convolution's state, and a temporal one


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


@saved_as()
@dataclass(frozen=True)
class StateCase:
    """One healthy forward over a pool of recurrent states, as plain data.

    A request loads its state, and its last token overwrites that slot. One with `parents` has drafts: each leaves a
    state, in the slots where the last step's drafts left theirs, and it loads the one of those that was accepted. One
    that `shares`, and has the prefix length of the request before it, is a fork: both load one slot, and write others.

    Args:
        batch: The requests, and how their tensors are spelled. It has no pages and no window.
        checkpoint_every: Outside drafts, a token that brings a request to a multiple of this length leaves a state too.
        zeroed: Whether a request with no prefix loads a slot of zeros, and not -1.
    """

    batch: BatchCase
    checkpoint_every: int | None = None
    zeroed: bool = False

    def __post_init__(self) -> None:
        check_types(self)
        if self.batch.page_size > 1 or self.batch.sliding_window:
            raise validation.error("a pool of states has no pages or window: batch must have neither")
        if self.checkpoint_every is not None:
            bounded_field("checkpoint_every", self.checkpoint_every, 1, MAX_LENGTH)

    def build(self, device: torch.device | str = "cpu") -> StateTensors:
        """The batch's tensors on `device`, with what a canary needs to check them."""
        tensors = _lay_out_states(self, torch.device(device))
        _journal.note(self)
        return tensors

    def plant(self, kind: str, device: torch.device | str = "cpu", **options: Any) -> PlantedFault:
        """This forward on `device`, joined by a request with a fault. `options` are `Canary`'s, but for `kv`.

        Args:
            kind: "stale_state", "state_not_loaded", "early_checkpoint", "rejected_draft", "uncopied_fork" or
                "changed_layer".
        """
        validation.choice("kind", kind, STATE_FAULTS)
        reason, victims = STATE_FAULTS[kind]
        case = replace(self, batch=replace(self.batch, requests=(*self.batch.requests, *victims)))
        tensors = case.build(device)
        batch, past = tensors.batch, tensors.history.out_cache_loc
        last = len(batch.input_ids) - self.batch.trailing_padding - 1
        loaded, left = int(batch.state_slots[-1]), int(batch.out_cache_loc[last])
        blamed: int | None = loaded
        match kind:
            case "stale_state":
                batch.state_slots[-1] = blamed = left
                tensors = replace(tensors, zeroed_slots=tuple(slot for slot in tensors.zeroed_slots if slot != left))
            case "state_not_loaded":
                batch.state_slots[-1], blamed = -1, None
            case "early_checkpoint":
                past[-2], past[-1] = loaded, -1
            case "rejected_draft":
                batch.state_slots[-1] = blamed = left
            case "uncopied_fork":
                batch.out_cache_loc[last] = batch.out_cache_loc[last - victims[-1].extend_len] = loaded
        stage = Stage(case.batch, KVLayout(_POOL, seed=self.batch.seed), torch.device(device), tensors=tensors)
        canary = tensors.canary(kv=stage.kv, **{"mode": "log"} | options)
        if kind == "changed_layer":
            stage.edit([(self.batch.seed % len(_POOL), loaded, lambda row: np.invert(row, out=row))])
        return PlantedFault(canary, stage.batch, stage, Blame(frozenset([reason]), frozenset([blamed]), None))


def _forks(requests: tuple[RequestCase, ...]) -> list[bool]:
    """Whether each request loads the state that the one before it does."""
    return [
        request.shares and not (request.padding or before.padding) and request.prefix_len == before.prefix_len > 0
        for before, request in zip((RequestCase(padding=True), *requests), requests, strict=False)
    ]


def _leaves_a_state(request: RequestCase, every: int | None) -> np.ndarray:
    lengths = request.prefix_len + 1 + np.arange(request.extend_len)
    leaves = np.full(len(lengths), request.parents is not None)
    leaves[-1:] = True
    return leaves | (lengths % every == 0) if every else leaves


def _lay_out_states(case: StateCase, device: torch.device) -> StateTensors:
    """Takes all but the slots from a plain batch of the same requests."""
    forks, rng = _forks(case.batch.requests), np.random.default_rng(case.batch.seed)
    requests = tuple(replace(each, shares=fork) for each, fork in zip(case.batch.requests, forks, strict=True))
    plain = lay_out(replace(case.batch, requests=requests), device)
    dummy = -1 if plain.padding_row is None else 0
    # Slots are numbered from 1 as they are needed, and shuffled at the end.
    numbers = count(1)
    loads, leaves = np.full(len(requests), dummy), np.full(len(plain.batch.input_ids), dummy)
    old_ids, old_leaves, old_lens, zeroed = [loads[:0]], [loads[:0]], np.zeros_like(loads), []
    for index, laid in plain._sequences.items():
        request, prefix = requests[index], laid.prefix_len
        leaving = _leaves_a_state(request, case.checkpoint_every)
        new = leaves[laid.first_token :][: request.extend_len]
        new[:], new[leaving] = -1, list(islice(numbers, int(leaving.sum())))
        tokens, past = laid.tokens[:prefix], np.full(prefix, -1)
        if not prefix:
            loads[index] = new[-1] if case.zeroed and len(new) else -1
            zeroed += [loads[index]] * int(loads[index] > 0)
        elif forks[index]:
            loads[index] = loads[index - 1]
        elif any(forks[index + 1 : index + 2]) or not len(new):
            loads[index] = past[-1] = next(numbers)
        elif request.parents is None:
            loads[index] = past[-1] = new[-1]
        else:
            accepted = 1 + int(rng.integers(min(prefix, len(new))))
            tokens = np.concatenate([tokens, rng.integers(0, case.batch.vocab_size, len(new) - accepted)])
            loads[index], past = new[accepted - 1], np.concatenate([past[:-accepted], new])
        old_ids.append(tokens)
        old_leaves.append(past)
        old_lens[index] = len(tokens)
    # Index 0 is the dummy slot, and index -1 is none.
    slot_of = np.array([0, *rng.permutation(next(numbers)) + len(plain.reserved_slots), -1])

    given, before = plain.batch, plain.history
    shared = ("req_pool_indices", "prefix_lens", "extend_seq_lens", "input_ids", "prefix_digests")
    batch = StateBatch(
        state_slots=like(given.prefix_lens, slot_of[loads]),
        out_cache_loc=like(given.out_cache_loc, slot_of[leaves]),
        **{name: getattr(given, name) for name in (*shared, "positions", "expected_tokens", "parents")},
    )
    history = StateBatch(
        req_pool_indices=before.req_pool_indices,
        prefix_lens=before.prefix_lens,
        extend_seq_lens=like(before.extend_seq_lens, old_lens),
        input_ids=like(before.input_ids, np.concatenate(old_ids)),
        prefix_digests=before.prefix_digests,
        state_slots=like(before.prefix_lens, np.full(len(requests), -1)),
        out_cache_loc=like(before.out_cache_loc, slot_of[np.concatenate(old_leaves)]),
    )
    num_slots, dummies = int(slot_of.max()) + 1, (plain.reserved_slots, plain.padding_row)
    return StateTensors(batch, history, num_slots, *dummies, {}, tuple(slot_of[zeroed].tolist()))


def state_batches(
    *, batch: st.SearchStrategy[BatchCase] | None = None, checkpoints: bool = True
) -> st.SearchStrategy[StateCase]:
    """Healthy forwards over recurrent states: first tokens, checkpoints, forks, drafts after a rollback, and padding.

    Args:
        batch: The strategy for the requests, by default `batches`. Its pages and windows are left out. Its `sharing`
            gives forks, and its `trees` drafts.
        checkpoints: Whether to allow states that are left inside a chunk.
    """
    check_flags(checkpoints=checkpoints)
    intervals = st.none() | sizes(1, 16) | sizes(1, TILE_EDGES[-1], TILE_EDGES) if checkpoints else st.none()
    speculating = batches(min_extend_len=2, max_extend_len=9, windows=False).map(_with_drafts)
    drawn = batches(windows=False) | speculating if batch is None else checked_batches(batch)
    return st.builds(StateCase, drawn.map(_for_states), intervals, st.booleans())


def _with_drafts(batch: BatchCase) -> BatchCase:
    """Each request that has no tree of drafts gets a chain."""
    chains = (replace(each, parents=each.parents or tuple(range(-1, each.extend_len - 1))) for each in batch.requests)
    return replace(batch, requests=tuple(chains))


def _for_states(batch: BatchCase) -> BatchCase:
    """Sharing becomes a fork."""
    requests: list[RequestCase] = []
    for request in batch.requests:
        prefix = requests[-1].prefix_len if request.shares and requests else request.prefix_len
        requests.append(replace(request, prefix_len=prefix))
    return replace(batch, requests=tuple(requests), page_size=1, sliding_window=None, ring=False)
