"""Holds each axis of the rotary positions that an M-RoPE model is given to what the request's own media imply."""

from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.distributed.kv_transfer.kv_connector.utils import get_transferred_mrope_position_delta

from kvcanary.serving.uploads import upload


class _Prompt(NamedTuple):
    """A token's position is its index plus `delta`; in the prompt, plus its bend too."""

    delta: int
    bends: np.ndarray  # [axes, tokens], up to the last that is not 0


class Axes:
    def __init__(self, runner: Any, rows: torch.Tensor) -> None:
        """`rows` stays where it is, and holds each request's row in vLLM's tables."""
        self._runner, self._rows, self._device = runner, rows, rows.device
        self._given, self._buffers = runner.model_state.rope_state.positions, runner.input_buffers
        self._deltas, self._seated = torch.zeros_like(rows), rows.new_zeros(len(rows) + 1)  # by row; by place, from 1
        self._numbers = torch.arange(runner.max_num_tokens, device=self._device).to(self._buffers.query_start_loc.dtype)
        self._prompts: dict[str, _Prompt] = {}
        self._unseated: set[str] = set()
        self._bent: tuple[torch.Tensor, torch.Tensor] | None = None
        self._unknown: torch.Tensor | None = None

    def admit(self, data: Any) -> None:
        """Ask the model, and not vLLM's tables, which are what may go wrong."""
        runner, tokens = self._runner, data.prefill_token_ids
        media = [each for each in data.mm_features or () if each.modality != "prompt_embeds"]
        positions, delta = runner.model_state.model.get_mrope_input_positions(tokens, media)
        brought = None if media else get_transferred_mrope_position_delta(runner.vllm_config, data.sampling_params)
        if brought is not None:  # another engine saw the media
            positions, delta = (positions + brought).clamp(min=0), brought
        bends = positions.numpy()[: len(self._given), : len(tokens)] - np.arange(len(tokens)) - int(delta)
        bent = bends.any(0).nonzero()[0]
        self._prompts[data.req_id] = _Prompt(int(delta), bends[:, : bent[-1] + 1 if len(bent) else 0].astype(np.int32))
        self._unseated.add(data.req_id)

    def forget(self, name: str) -> None:
        self._prompts.pop(name, None)
        self._unseated.discard(name)

    def take_in(self, batch: Any) -> bool:
        """Before each forward. True if `positions` then reads more than a captured step does."""
        self._bent = self._unknown = None
        if self._unseated and (places := [at for at, name in enumerate(batch.req_ids) if name in self._unseated]):
            names = [batch.req_ids[place] for place in places]
            self._unseated.difference_update(names)
            deltas = [self._prompts[name].delta for name in names]
            rows, values = upload([batch.idx_mapping_np[places].tolist(), deltas], self._device)
            self._deltas.index_copy_(0, rows, values)
        if not batch.has_prefill:
            return False
        bends, bent, unknown = [], [], []
        for place in batch.is_prefilling_np[: batch.num_reqs].nonzero()[0]:
            start, count = int(batch.num_computed_prefill_tokens_np[place]), int(batch.num_scheduled_tokens[place])
            if (part := self._prompts[batch.req_ids[place]].bends[:, start : start + count]).size:
                bends.append(part)
                bent.append((place, 0, part.shape[1]))
            # Drafts that only pad a prompt's last token are never accepted, and vLLM gives them any position.
            if (left := int(batch.prefill_len_np[place]) - start) < count:
                unknown.append((place, left, count))
        if bent:
            (values,) = upload([np.concatenate(bends, 1).ravel().tolist()], self._device)
            self._bent = (self._tokens_in(bent), values.view(len(self._given), -1))
        if unknown:
            self._unknown = self._tokens_in(unknown)
        return bool(bent or unknown)

    def _tokens_in(self, runs: list[tuple[int, int, int]]) -> torch.Tensor:
        """A run is a request's place, and a range of its new tokens."""
        places = np.concatenate([np.full(stop - start, place) for place, start, stop in runs])
        within = np.concatenate([np.arange(start, stop) for _, start, stop in runs])
        on_device = upload([places.tolist(), within.tolist()], self._device)
        return (self._buffers.query_start_loc[on_device[0]] + on_device[1]).clamp_(max=len(self._numbers) - 1)

    def positions(self, tokens: int) -> torch.Tensor:
        """Each token's index, plus how far its worst axis is out. Call it once the forward has been launched."""
        indices = self._buffers.positions[:tokens]
        torch.index_select(self._deltas, 0, self._rows, out=self._seated[1:])
        seats = torch.searchsorted(self._buffers.query_start_loc[: len(self._rows)], self._numbers[:tokens], right=True)
        errors = self._given[:, :tokens] - (indices + self._seated[seats])
        if self._bent:
            errors.index_add_(1, *self._bent, alpha=-1)
        if self._unknown is not None:
            errors.index_fill_(1, self._unknown, 0)
        return indices + errors.abs_().amax(0)
