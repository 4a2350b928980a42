"""Describe one forward of the engine as a `Batch` for each layer group.

What a request does read comes from the tensors that the model is given, not from the engine's page lists, so a mistake
in building those tensors is caught too. They never leave the device.
"""

import operator
from typing import Any

import torch

from kvcanary import Batch
from kvcanary.serving.uploads import upload

from ._caches import Layout
from ._expectations import UNKNOWN_TOKEN, RequestChains


class BatchBuilder:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout, self._device = layout, device
        self._chains = RequestChains(len(layout.groups))
        self._counting = torch.arange(0, device=device)

    def build(self, requests: list[Any], inputs: dict[str, Any]) -> list[Batch]:
        host = self._chains.advance(requests)
        bs, block_table = len(requests), inputs["block_table"]
        # Flash attention's decode path has one token a request, and its padding rows have no write slot to check.
        num_tokens = inputs["input_ids"].shape[1] if block_table is None else bs
        expected = host.new_tokens[:num_tokens] + [UNKNOWN_TOKEN] * (num_tokens - len(host.new_tokens))
        lists = [host.prefix_lens, host.extend_lens, expected, *host.digests]
        if block_table is not None:
            page_size, last_column = self._layout.pools[0].page_size, block_table.shape[2] - 1
            lists.append([min(prefix // page_size, last_column) for prefix in host.prefix_lens])
            lists.append([prefix % page_size for prefix in host.prefix_lens])
        prefix_lens, extend_lens, expected_tokens, *rest = upload(lists, self._device)

        if block_table is None:
            places = self._from_indices(inputs, prefix_lens, max(map(operator.add, host.prefix_lens, host.extend_lens)))
        else:
            places = self._from_block_table(block_table, *rest[-2:])
        rows = self._arange(bs)
        input_ids, positions = inputs["input_ids"][0, :num_tokens], inputs["position_ids"][0, :num_tokens]
        return [
            Batch(
                req_pool_indices=rows,
                prefix_lens=prefix_lens,
                extend_seq_lens=extend_lens,
                req_to_token=table,
                input_ids=input_ids,
                out_cache_loc=write_slots,
                prefix_digests=digests,
                positions=positions,
                expected_tokens=expected_tokens,
                page_size=page_size,
                sliding_window=group.window,
                ring=group.window is not None,
            )
            for group, (table, page_size, write_slots), digests in zip(self._layout.groups, places, rest, strict=False)
        ]

    def _from_block_table(
        self, block_table: torch.Tensor, columns: torch.Tensor, offsets: torch.Tensor
    ) -> list[tuple[torch.Tensor, int, torch.Tensor]]:
        """Each group's table, its page size and its write slots. The kernel writes where the table says."""
        places = []
        for index, group in enumerate(self._layout.groups):
            pool = self._layout.pools[group.pool]
            table = pool.to_pages(block_table[index])
            write_pages = table.gather(1, columns[:, None]).view(-1)
            places.append((table, pool.page_size, offsets.add(write_pages, alpha=pool.page_size)))
        return places

    def _from_indices(
        self, inputs: dict[str, Any], prefix_lens: torch.Tensor, longest: int
    ) -> list[tuple[torch.Tensor, int, torch.Tensor]]:
        """The same, cut from the flat `read_index`, where each request's entries run oldest first."""
        places = []
        cuts: dict[str, torch.Tensor] = {}
        for group, reads, writes in zip(self._layout.groups, inputs["read_index"], inputs["write_index"], strict=True):
            pool = self._layout.pools[group.pool]
            write_slots = pool.to_slots(writes)
            # When no request has a past, attention reads just what it writes, and `read_index` is empty.
            read_slots = pool.to_slots(reads) if reads.numel() else write_slots
            if group.layer_type not in cuts:
                bounds = inputs["cu_seq_lens_k"]
                starts = (bounds[group.layer_type] if isinstance(bounds, dict) else bounds)[: len(prefix_lens), None]
                columns = self._arange(min(longest, group.window or longest))
                if group.window is not None:
                    oldest = (prefix_lens - (group.window - 1)).clamp_(min=0)
                    columns = (columns - oldest[:, None]).remainder_(group.window)
                cuts[group.layer_type] = (starts + columns).clamp_(0, read_slots.numel() - 1)
            places.append((read_slots.take(cuts[group.layer_type]), 1, write_slots))
        return places

    def _arange(self, length: int) -> torch.Tensor:
        if length > self._counting.numel():
            self._counting = torch.arange(2 * length, device=self._device)
        return self._counting[:length]
