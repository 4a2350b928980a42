"""Holds each axis of the rotary positions that an M-RoPE model is given to what the request's own media imply."""

from typing import NamedTuple

import numpy as np
import torch

from kvcanary.serving.uploads import upload

from .release import ForwardBatch, NewRequest, VllmWorker


class _Prompt(NamedTuple):
    """A token's position is its index plus `delta`; in the prompt, plus its bend too."""

    delta: int
    bends: np.ndarray  # [axes, tokens], up to the last that is not 0


class _Run(NamedTuple):
    """A range of one request's new tokens."""

    place: int
    start: int
    stop: int


class RotaryAxes:
    def __init__(self, worker: VllmWorker, rows: torch.Tensor) -> None:
        """`rows` stays where it is, and holds each request's row in vLLM's tables."""
        self._worker, self._rows, self._device = worker, rows, rows.device
        self._given, self._buffers = worker.rotary_axes(), worker.buffers()
        self._deltas = torch.zeros_like(rows)  # by row
        self._placed_deltas = rows.new_zeros(len(rows) + 1)  # by place in the forward, from 1
        self._numbers = torch.arange(worker.most_tokens, device=self._device).to(self._buffers.query_start_loc.dtype)
        self._prompts: dict[str, _Prompt] = {}
        self._new: set[str] = set()  # whose deltas are not yet on the device
        self._bent: tuple[torch.Tensor, torch.Tensor] | None = None
        self._unknown: torch.Tensor | None = None

    def admit(self, request: NewRequest) -> None:
        """Ask the model, and not vLLM's tables, which are what may go wrong."""
        length = len(request.prefill_token_ids)
        positions, delta = self._worker.right_axes(request)
        bends = positions.numpy()[: len(self._given), :length] - np.arange(length) - delta
        bent = bends.any(0).nonzero()[0]
        self._prompts[request.req_id] = _Prompt(delta, bends[:, : bent[-1] + 1 if len(bent) else 0].astype(np.int32))
        self._new.add(request.req_id)

    def forget(self, name: str) -> None:
        self._prompts.pop(name, None)
        self._new.discard(name)

    def take_in(self, batch: ForwardBatch) -> bool:
        """Before each forward. True if `positions` then reads more than a captured step does."""
        self._bent = self._unknown = None
        if self._new and (places := [at for at, name in enumerate(batch.req_ids) if name in self._new]):
            names = [batch.req_ids[place] for place in places]
            self._new.difference_update(names)
            deltas = [self._prompts[name].delta for name in names]
            rows, values = upload([batch.idx_mapping_np[places].tolist(), deltas], self._device)
            self._deltas.index_copy_(0, rows, values)
        if not batch.has_prefill:
            return False
        bends, bent, unknown = [], [], []
        for place in batch.is_prefilling_np[: batch.num_reqs].nonzero()[0].tolist():
            start, count = int(batch.num_computed_prefill_tokens_np[place]), int(batch.num_scheduled_tokens[place])
            if (part := self._prompts[batch.req_ids[place]].bends[:, start : start + count]).size:
                bends.append(part)
                bent.append(_Run(place, 0, part.shape[1]))
            # Drafts that only pad a prompt's last token are never accepted, and vLLM gives them any position.
            if (left := int(batch.prefill_len_np[place]) - start) < count:
                unknown.append(_Run(place, left, count))
        if bent:
            (values,) = upload([np.concatenate(bends, 1).ravel().tolist()], self._device)
            self._bent = (self._tokens_in(bent), values.view(len(self._given), -1))
        if unknown:
            self._unknown = self._tokens_in(unknown)
        return bool(bent or unknown)

    def _tokens_in(self, runs: list[_Run]) -> torch.Tensor:
        places = np.concatenate([np.full(stop - start, place) for place, start, stop in runs])
        within = np.concatenate([np.arange(start, stop) for _, start, stop in runs])
        requests, offsets = upload([places.tolist(), within.tolist()], self._device)
        return (self._buffers.query_start_loc[requests] + offsets).clamp_(max=len(self._numbers) - 1)

    def positions(self, tokens: int) -> torch.Tensor:
        """Each token's index, plus how far its worst axis is out. Call it once the forward has been launched."""
        indices = self._buffers.positions[:tokens]
        torch.index_select(self._deltas, 0, self._rows, out=self._placed_deltas[1:])
        places = torch.searchsorted(
            self._buffers.query_start_loc[: len(self._rows)], self._numbers[:tokens], right=True
        )
        errors = self._given[:, :tokens] - (indices + self._placed_deltas[places])
        if self._bent:
            errors.index_add_(1, *self._bent, alpha=-1)
        if self._unknown is not None:
            errors.index_fill_(1, self._unknown, 0)
        return indices + errors.abs_().amax(0)
