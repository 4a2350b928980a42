"""Holds each axis of the rotary positions that an M-RoPE model is given to what came with the request's own media."""

from typing import Any

import numpy as np
import torch

from kvcanary.serving.uploads import upload

AXES = 3


class Axes:
    """A token's position is its index plus its request's delta, except in and before the prompt's media."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self._by_row = torch.zeros((2, rows), dtype=torch.int64, device=device)  # the delta; and 1 if that is known

    def forget(self) -> None:
        self._by_row.zero_()

    def of_decode(self, rows: torch.Tensor, indices: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        """Each token's index, plus how far its worst axis is out. `rows` has each token's request."""
        deltas, known = self._by_row.index_select(1, rows)
        return indices.addcmul((given - (indices + deltas)).abs_().amax(0), known)

    def of_prefill(self, batch: Any, forward: Any) -> torch.Tensor:
        """The same, and it notes each new request's delta. A mixed batch ends in requests that are decoding."""
        prefilling = batch.reqs[: len(batch.reqs) - len(batch.decoding_reqs or ())]
        deltas, known, bends, first = [], [], [], 0
        bent: list[int] = []
        for request, start, count in zip(prefilling, batch.prefix_lens, batch.extend_lens, strict=False):
            own = _own_positions(request)
            deltas.append(own[1] if own else 0)
            known.append(int(own is not None))
            if own and (width := (part := own[0][:, start : start + count]).shape[1]):
                bent += range(first, first + width)
                bends.append(part - np.arange(start, start + width) - own[1])
            first += count
        flat = np.concatenate(bends, 1).ravel().tolist() if bends else []
        noted, where, amounts = upload([deltas + known, bent, flat], self._by_row.device)
        self._by_row.index_copy_(1, forward.req_pool_indices[: len(deltas)].long(), noted.view(2, len(deltas)))
        given = forward.mrope_positions
        if bent:
            given = given.index_add(1, where, amounts.view(AXES, -1), alpha=-1)
        # repeat_interleave would stop the GPU if the lengths were wrong, where the canary would name the request.
        ends, tokens = forward.extend_seq_lens.cumsum(0), torch.arange(given.shape[1], device=given.device)
        places = torch.searchsorted(ends, tokens, right=True).clamp_(max=len(ends) - 1)
        return self.of_decode(forward.req_pool_indices[places], forward.positions, given)


def _own_positions(request: Any) -> tuple[np.ndarray, int] | None:
    """`[axes, tokens]` from the first token on, and the delta of all later ones. None if it does not go like that."""
    if (media := request.multimodal_inputs) is None:
        return np.empty((AXES, 0), dtype=np.int64), 0
    positions, delta = media.mrope_positions, media.mrope_position_delta
    if positions is None or delta is None or delta.numel() != 1 or not (positions.is_cpu and delta.is_cpu):
        return None
    # A model that generates images has positions for tokens that are yet to come.
    if len(positions) != AXES or positions.shape[1] > len(request.origin_input_ids) + len(request.output_ids):
        return None
    return positions.long().numpy(), int(delta)
