"""Describe one forward of the engine as a `Batch` for each layer group.

What a request ought to read comes from its own tokens, on the host. What it does read comes from the tensors that
the model is given, and never leaves the device.
"""

import weakref
from operator import add
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from kvcanary import Batch, PrefixTracker, prefix_digest
from kvcanary.integrations.transformers._layouts import Layout

_UNKNOWN_DIGEST, _UNKNOWN_TOKEN = 0, -1


def upload(values: ArrayLike, device: torch.device) -> torch.Tensor:
    """Send integers to the device without waiting for it. torch keeps a pinned block until its copy is done."""
    tensor = torch.from_numpy(np.asarray(values, dtype=np.int64))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _tokens(state: Any, start: int, stop: int) -> list[int]:
    """A slice of the request's prompt and output; shorter than asked while a token is still on the device."""
    prompt_len = len(state.initial_tokens)
    if start >= prompt_len:
        return state.generated_tokens[start - prompt_len : stop - prompt_len]
    return state.initial_tokens[start:stop] + state.generated_tokens[: max(0, stop - prompt_len)]


class BatchBuilder:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout, self._device = layout, device
        self._trackers: dict[int, PrefixTracker] = {}  # by the id of a live request state, which is not hashable
        # A salt only adds a constant to the chain, so one tracker a request serves every group.
        anchors = np.array([prefix_digest([], salt=index) for index in range(len(layout.groups))], dtype=np.int64)
        self._salt_offsets = (anchors - anchors[0])[:, None]
        self._counting = torch.arange(0, device=device)

    def build(self, requests: list[Any], inputs: dict[str, Any]) -> list[Batch]:
        """`requests` are the engine's scheduled requests, already advanced past this forward's tokens."""
        input_ids, positions, block_table = inputs["input_ids"][0], inputs["position_ids"][0], inputs["block_table"]
        bs = len(requests)
        if block_table is not None:  # one token a request; the padding rows have no write slot to check
            input_ids, positions = input_ids[:bs], positions[:bs]
        prefixes, extends, digests, expected = self._expectations(requests, len(input_ids))
        columns = [prefixes, extends, expected, *self._salted(digests)]
        if block_table is not None:
            pages, offsets = np.divmod(prefixes, self._layout.pools[0].page_size)
            columns += [pages.clip(0, block_table.shape[2] - 1), offsets]
        uploaded = upload(np.concatenate(columns), self._device).split([len(column) for column in columns])

        batches = []
        cuts: dict[str, torch.Tensor] = {}
        for index, group in enumerate(self._layout.groups):
            pool = self._layout.pools[group.pool]
            if block_table is not None:
                table, page_size = pool.to_pages(block_table[index, :bs]), pool.page_size
                slots = uploaded[-1].add(table.gather(1, uploaded[-2][:, None])[:, 0], alpha=page_size)
            else:
                slots, reads, page_size = pool.to_slots(inputs["write_index"][index]), inputs["read_index"][index], 1
                # When no request has a past, attention reads just what it writes, and `read_index` is empty.
                reads = pool.to_slots(reads) if len(reads) else slots
                if group.layer_type not in cuts:
                    starts = inputs["cu_seq_lens_k"]
                    starts = starts[group.layer_type] if isinstance(starts, dict) else starts
                    longest = max(1, *map(add, prefixes, extends))
                    cuts[group.layer_type] = self._cut(starts[:bs], uploaded[0], longest, group.window, len(reads))
                table = reads.take(cuts[group.layer_type])
            batches.append(
                Batch(
                    req_pool_indices=self._arange(bs),
                    prefix_lens=uploaded[0],
                    extend_seq_lens=uploaded[1],
                    req_to_token=table,
                    input_ids=input_ids,
                    out_cache_loc=slots,
                    prefix_digests=uploaded[3 + index],
                    positions=positions,
                    expected_tokens=uploaded[2],
                    page_size=page_size,
                    sliding_window=group.window,
                    ring=group.window is not None,
                )
            )
        return batches

    def _expectations(self, requests: list[Any], num_tokens: int) -> tuple[list[int], list[int], list[int], list[int]]:
        prefixes, extends, digests, expected = [], [], [], []
        for request in requests:
            state, extend = request.state, request.query_length
            prefix = state.position_offset - extend
            tracker = self._trackers.get(id(state))
            if tracker is None:
                tracker = self._trackers[id(state)] = PrefixTracker(salt=0)
                weakref.finalize(state, self._trackers.pop, id(state), None)
            tracker.extend(_tokens(state, len(tracker), prefix))
            new_tokens = _tokens(state, prefix, prefix + extend)
            prefixes.append(prefix)
            extends.append(extend)
            digests.append(tracker.digest_at(prefix) if 0 <= prefix <= len(tracker) else _UNKNOWN_DIGEST)
            expected += new_tokens
            if len(new_tokens) < extend:
                expected += [_UNKNOWN_TOKEN] * (extend - len(new_tokens))
        expected += [_UNKNOWN_TOKEN] * (num_tokens - len(expected))
        return prefixes, extends, digests, expected[:num_tokens]

    def _salted(self, digests: list[int]) -> np.ndarray:
        first = np.array(digests, dtype=np.int64)
        return np.where(first == _UNKNOWN_DIGEST, _UNKNOWN_DIGEST, first + self._salt_offsets)

    def _cut(
        self, starts: torch.Tensor, prefixes: torch.Tensor, longest: int, window: int | None, size: int
    ) -> torch.Tensor:
        """Each table entry's place in the flat `read_index`, where a request's entries run oldest first."""
        columns = self._arange(min(longest, window or longest))
        if window is not None:
            oldest = (prefixes - (window - 1)).clamp_(min=0)
            columns = (columns - oldest[:, None]).remainder_(window)
        return (starts[:, None] + columns).clamp_(0, size - 1)

    def _arange(self, length: int) -> torch.Tensor:
        if length > len(self._counting):
            self._counting = torch.arange(2 * length, device=self._device)
        return self._counting[:length]
