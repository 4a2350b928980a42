"""Holds each axis of the rotary positions that an M-RoPE model is given to what came with the request's own media."""

from typing import Any

import numpy as np
import torch

from kvcanary.serving.uploads import upload

from . import release

AXES = 3


class MropeCheck:
    """A token's position is its index plus its request's delta, except in and before the prompt's media.

    The canary checks one position a token. So each method gives it the token's index, plus how far its worst axis is
    from where it should be.
    """

    def __init__(self, rows: int, device: torch.device) -> None:
        self._by_row = torch.zeros((2, rows), dtype=torch.int64, device=device)  # the delta; and 1 if that is known

    def forget(self) -> None:
        self._by_row.zero_()

    def of_decode(self, rows: torch.Tensor, indices: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        """`rows` has each token's request."""
        deltas, known = self._by_row.index_select(1, rows)
        return indices.addcmul((given - (indices + deltas)).abs_().amax(0), known)

    def of_prefill(
        self, chunks: list[release.PrefillChunk], fields: dict[str, Any], given: torch.Tensor
    ) -> torch.Tensor:
        """This also notes each new request's delta."""
        deltas, known, first_token = [], [], 0
        media_tokens: list[int] = []
        media_offsets = []  # how far each axis of those tokens rightly is from its index plus the delta
        for request, start, length in chunks:
            own = release.media_positions(request)
            deltas.append(own.delta if own else 0)
            known.append(int(own is not None))
            if own and (width := (part := own.of_prompt[:, start : start + length]).shape[1]):
                media_tokens += range(first_token, first_token + width)
                media_offsets.append(part - np.arange(start, start + width) - own.delta)
            first_token += length
        flat_offsets = np.concatenate(media_offsets, 1).ravel().tolist() if media_offsets else []
        noted, where, offsets = upload([deltas + known, media_tokens, flat_offsets], self._by_row.device)
        rows = fields["req_pool_indices"]
        self._by_row.index_copy_(1, rows[: len(chunks)].long(), noted.view(2, len(chunks)))
        if media_tokens:
            given = given.index_add(1, where, offsets.view(AXES, -1), alpha=-1)
        # repeat_interleave would stop the GPU if the lengths were wrong, where the canary would name the request.
        ends, tokens = fields["extend_seq_lens"].cumsum(0), torch.arange(given.shape[1], device=given.device)
        owners = torch.searchsorted(ends, tokens, right=True).clamp_(max=len(ends) - 1)
        return self.of_decode(rows[owners], fields["positions"], given)
