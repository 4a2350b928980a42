"""Describe one forward of the engine as a `Batch` for each layer group.

What a request does read comes from the tensors that the model is given, not from the engine's page lists, so a mistake
in building those tensors is caught too. They never leave the device.
"""

from typing import NamedTuple

import torch

from kvcanary import Batch
from kvcanary.digest import anchor
from kvcanary.records import signed
from kvcanary.serving.chains import Trackers
from kvcanary.serving.uploads import upload

from . import release
from .release import UNKNOWN_TOKEN, CacheLayout, ForwardInputs, ScheduledRequest


class _Places(NamedTuple):
    """Where one group's requests read and write."""

    table: torch.Tensor
    page_size: int
    write_slots: torch.Tensor


class BatchBuilder:
    def __init__(self, layout: CacheLayout, device: torch.device) -> None:
        self._layout, self._device = layout, device
        self._trackers = Trackers()
        # A group's salt is its index. A salt only adds a constant to the chain, so one tracker serves all of them.
        self._shifts = [anchor(group) - anchor(0) for group in range(1, len(layout.groups))]
        self._counting = torch.arange(0, device=device)
        self.longest = 0  # of all the requests so far

    def build(self, requests: list[ScheduledRequest], inputs: ForwardInputs) -> list[Batch]:
        digests, new_tokens = self._expect(requests)
        prefixes = [request.prefix_len for request in requests]
        longest = max(request.prefix_len + request.extend_len for request in requests)
        self.longest = max(self.longest, longest)
        # Flash attention's decode path has one token a request, and its padding rows have no write slot to check.
        num_tokens = inputs.input_ids.shape[1] if inputs.page_tables is None else len(requests)
        columns, offsets = [], []
        if inputs.page_tables is not None:
            page_size, last_column = self._layout.pools[0].page_size, inputs.page_tables.shape[2] - 1
            columns = [min(prefix // page_size, last_column) for prefix in prefixes]
            offsets = [prefix % page_size for prefix in prefixes]
        lists = [
            prefixes,
            [request.extend_len for request in requests],
            new_tokens[:num_tokens] + [UNKNOWN_TOKEN] * (num_tokens - len(new_tokens)),
            columns,
            offsets,
            digests,
            *([signed(digest + shift) for digest in digests] for shift in self._shifts),
        ]
        prefix_lens, extend_lens, expected_tokens, write_columns, write_offsets, *group_digests = upload(
            lists, self._device
        )

        if inputs.page_tables is None:
            places = self._from_indices(inputs, prefix_lens, longest)
        else:
            places = self._from_block_table(inputs.page_tables, write_columns, write_offsets)
        rows = self._arange(len(requests))
        input_ids, positions = inputs.input_ids[0, :num_tokens], inputs.positions[0, :num_tokens]
        return [
            Batch(
                req_pool_indices=rows,
                prefix_lens=prefix_lens,
                extend_seq_lens=extend_lens,
                req_to_token=place.table,
                input_ids=input_ids,
                out_cache_loc=place.write_slots,
                prefix_digests=prefix_digests,
                positions=positions,
                expected_tokens=expected_tokens,
                page_size=place.page_size,
                sliding_window=group.window,
                ring=group.window is not None,
            )
            for group, place, prefix_digests in zip(self._layout.groups, places, group_digests, strict=True)
        ]

    def _expect(self, requests: list[ScheduledRequest]) -> tuple[list[int], list[int]]:
        """Each prefix's digest, and all the new tokens, from the requests' own tokens alone.

        This is plain Python, since NumPy's code would likely push the engine's own out of the processor's cache.
        """
        digests, new_tokens = [], []
        for state, prefix_len, extend_len in requests:
            tracker = self._trackers.of(state, prefix_len, salt=0)
            tokens, behind = release.tokens(state, len(tracker), prefix_len + extend_len), prefix_len - len(tracker)
            if behind == 1:
                tracker.append(tokens[0])
            else:
                tracker.extend(tokens[:behind])
            digests.append(tracker.digest)
            new_tokens += tokens[behind:]
        return digests, new_tokens

    def _from_block_table(
        self, block_table: torch.Tensor, columns: torch.Tensor, offsets: torch.Tensor
    ) -> list[_Places]:
        """The kernel writes where the table says."""
        places = []
        for index, group in enumerate(self._layout.groups):
            pool = self._layout.pools[group.pool]
            table = pool.to_pages(block_table[index])
            write_pages = table.gather(1, columns[:, None]).view(-1)
            places.append(_Places(table, pool.page_size, offsets.add(write_pages, alpha=pool.page_size)))
        return places

    def _from_indices(self, inputs: ForwardInputs, prefix_lens: torch.Tensor, longest: int) -> list[_Places]:
        """The tables are cut from the flat read indices, where each request's entries run oldest first."""
        places = []
        cuts: dict[str, torch.Tensor] = {}
        for group, reads, writes in zip(self._layout.groups, inputs.read_indices, inputs.write_indices, strict=True):
            pool = self._layout.pools[group.pool]
            write_slots = pool.to_slots(writes)
            # When no request has a past, attention reads just what it writes, and there are no read indices.
            read_slots = pool.to_slots(reads) if reads.numel() else write_slots
            if group.layer_type not in cuts:
                starts = inputs.read_starts(group)[: len(prefix_lens), None]
                columns = self._arange(min(longest, group.window or longest))
                if group.window is not None:
                    oldest = (prefix_lens - (group.window - 1)).clamp_(min=0)
                    columns = (columns - oldest[:, None]).remainder_(group.window)
                cuts[group.layer_type] = (starts + columns).clamp_(0, read_slots.numel() - 1)
            places.append(_Places(read_slots.take(cuts[group.layer_type]), 1, write_slots))
        return places

    def _arange(self, length: int) -> torch.Tensor:
        if length > self._counting.numel():
            self._counting = torch.arange(2 * length, device=self._device)
        return self._counting[:length]
