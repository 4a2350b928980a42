"""Forwards that read only ranges of their prefixes, through a table, a ring or flat lists, and their faults."""

from dataclasses import dataclass, replace
from random import Random
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st

from kvcanary import Batch, Reason, validation
from kvcanary.validation import bounded_field

from .. import _journal
from .._bounds import check_flags, sizes
from .._fields import at_most, check_types
from .._saved.registry import saved_as
from .batch_case import BatchCase
from .batch_fields import MAX_LENGTH, MAX_REQUESTS, RequestCase
from .batches import TILE_EDGES, batches, checked_batches
from .faults import PlantedFault
from .kv_layouts import KVLayout
from .placement import BatchTensors, lay_out, like
from .scene import Blame
from .stage import Stage

RANGE_FAULTS = {"freed_sink": Reason.FREED, "freed_oldest": Reason.FREED, "short_list": Reason.BAD_LIST}


@saved_as()
@dataclass(frozen=True)
class RangeCase:
    """One healthy forward that reads only ranges of its prefixes, as plain data. Pages that it skips are released.

    Args:
        batch: The requests, their window and pages, and whether those are a ring.
        read_from, pinned_lens: As in `Batch`, with an item for each request. With None, the batch has no such tensor.
        ring_size: That of a ring, and no less than its window, which is the default.
        flat: Whether the batch comes from `Batch.from_kv_indices`, which leaves its list in `req_to_token`.
    """

    batch: BatchCase
    read_from: tuple[int, ...] | None = at_most(MAX_REQUESTS, None)
    pinned_lens: tuple[int, ...] | None = at_most(MAX_REQUESTS, None)
    ring_size: int | None = None
    flat: bool = False

    def __post_init__(self) -> None:
        check_types(self)
        size = len(self.batch.requests)
        for name, values in (("read_from", self.read_from), ("pinned_lens", self.pinned_lens)):
            if values is not None:
                bounded_field(f"the length of {name}", len(values), size, size)
                for value in values:
                    bounded_field(f"each of {name}", value, 0, MAX_LENGTH)
        if self.ring_size is not None:
            if not self.batch.ring:
                raise validation.error("ring_size needs a batch with ring=True")
            bounded_field("ring_size", self.ring_size, self.batch.sliding_window or 1, MAX_LENGTH)
        if self.flat and self.batch.ring:
            raise validation.error("a flat list cannot be a ring")

    def build(self, device: torch.device | str = "cpu") -> BatchTensors:
        """The batch's tensors on `device`, with what a canary needs to check them."""
        tensors = _lay_out_ranges(self, torch.device(device))
        _journal.note(self)
        return tensors

    def plant(self, kind: str, device: torch.device | str = "cpu", **options: Any) -> PlantedFault:
        """This forward on `device`, joined by a request with a fault. `options` are `Canary`'s.

        Args:
            kind: "freed_sink" and "freed_oldest" free a slot at the edge of the gap that the victim skips. With
                "short_list", the batch is flat, and the victim's list lacks its last page.
        """
        validation.choice("kind", kind, RANGE_FAULTS)
        size, ring = self.batch.page_size, self.batch.ring and kind != "short_list"
        window = self.batch.sliding_window and max(2, self.batch.sliding_window)  # so that the victim reads an entry
        pinned, oldest, zeros = size + 1, 4 * size, (0,) * len(self.batch.requests)
        requests = (*self.batch.requests, RequestCase(oldest + 1))
        case = RangeCase(
            replace(self.batch, requests=requests, sliding_window=window, ring=ring),
            (*(self.read_from or zeros), oldest),
            (*(self.pinned_lens or zeros), pinned),
            max(2, self.ring_size) if ring and self.ring_size else None,
            self.flat or kind == "short_list",
        )
        tensors = case.build(device)
        stage = Stage(case.batch, KVLayout(()), torch.device(device), tensors=tensors)
        canary, slot = tensors.canary(**{"mode": "log"} | options), None
        if kind == "short_list":
            stage.tensor("kv_indptr")[-1] -= 1
        else:
            slot = int(tensors._sequences[len(zeros)].slots[pinned - 1 if kind == "freed_sink" else oldest])
            canary.free(stage.slots([slot]))
        return PlantedFault(canary, stage.batch, stage, Blame(frozenset([RANGE_FAULTS[kind]]), frozenset([slot]), None))


def _lay_out_ranges(case: RangeCase, device: torch.device) -> BatchTensors:
    """Starts from a plain batch of the same requests, in which every token has a slot, and takes pages away."""
    fields, zeros = case.batch, (0,) * len(case.batch.requests)
    window, ring = fields.sliding_window, fields.ring and (case.ring_size or fields.sliding_window)
    requests = tuple(replace(each, shares=False) for each in fields.requests) if ring else fields.requests
    plain = lay_out(replace(fields, requests=requests, sliding_window=None, ring=False), device)
    given, sequences = plain.batch, dict(plain._sequences)
    table, writes, past = (
        tensor.cpu().numpy().copy() for tensor in (given.req_to_token, given.out_cache_loc, plain.history.out_cache_loc)
    )
    null, dummy = (0 if plain.reserved_slots else -1), (-1 if plain.padding_row is None else 0)
    starts = np.arange(table.shape[1]) * given.page_size  # each column's first position
    lists, first_old = [table[0, :0]] * len(requests), 0
    for index, laid in plain._sequences.items():
        prefix, length, pinned = laid.prefix_len, len(laid.tokens), (case.pinned_lens or zeros)[index]
        if ring:
            position = np.arange(length)
            slots = laid.slots[np.minimum(position, pinned + (position - pinned) % ring)]
            # Of the tokens that share a slot, only the last is written.
            old, new = (np.where((position < pinned) | (position >= end - ring), slots, -1) for end in (prefix, length))
            past[first_old:][:prefix] = old[:prefix]
            writes[laid.first_token :][: length - prefix] = np.where(new < 0, dummy, new)[prefix:]
            sequences[index], held = replace(laid, slots=slots), starts < pinned + ring
        else:
            oldest = max(min((case.read_from or zeros)[index], prefix), prefix + 1 - window if window else 0)
            held = (starts < pinned) | (starts + given.page_size > oldest)
            lists[index] = table[laid.row, held & (starts < length)]
        table[laid.row, ~held] = null
        first_old += prefix

    options: dict[str, Any] = {"sliding_window": window}
    for name, values in (("read_from", case.read_from), ("pinned_lens", case.pinned_lens)):
        options[name] = None if values is None else like(given.prefix_lens, values)
    if case.flat:
        lengths = [0 if each.padding else each.prefix_len + each.extend_len for each in requests]
        batch = Batch.from_kv_indices(
            kv_indices=like(given.req_to_token, np.concatenate([table[0, :0], *lists])),
            kv_indptr=like(given.prefix_lens, np.cumsum([0, *map(len, lists)])),
            query_start_loc=like(given.prefix_lens, np.cumsum([0, *(each.extend_len for each in requests)])),
            seq_lens=like(given.prefix_lens, lengths),
            slot_mapping=given.out_cache_loc,
            **{name: getattr(given, name) for name in ("input_ids", "page_size", "prefix_digests")},
            **{name: getattr(given, name) for name in ("positions", "expected_tokens", "parents")},
            **options,
        )
    else:
        options |= {"req_to_token": like(given.req_to_token, table), "out_cache_loc": like(given.out_cache_loc, writes)}
        batch = replace(given, ring=fields.ring, ring_size=case.ring_size, **options)
    history = replace(plain.history, out_cache_loc=like(plain.history.out_cache_loc, past))
    return replace(plain, batch=batch, history=history, _sequences=sequences)


def range_batches(
    *, batch: st.SearchStrategy[BatchCase] | None = None, chunks: bool = True, sinks: bool = True, lists: bool = True
) -> st.SearchStrategy[RangeCase]:
    """Healthy batches with chunked-local attention, sinks, rings that are larger than their window, or flat lists.

    Args:
        batch: The strategy for the requests, their pages, window and ring. By default, `batches`.
        chunks: Whether to allow `read_from`, at the start of the chunk that a request's first new token is in.
        sinks: Whether to allow `pinned_lens`: one for all requests, or each one's own, as of a prompt that is kept.
        lists: Whether to allow flat lists.
    """
    check_flags(chunks=chunks, sinks=sinks, lists=lists)
    # In `batches`, few requests outgrow their window.
    narrow = st.builds(replace, batches(min_requests=1), sliding_window=sizes(1, 64), ring=st.booleans())
    drawn = batches() | narrow if batch is None else checked_batches(batch)
    lengths = sizes(1, 16) | sizes(1, TILE_EDGES[-1], TILE_EDGES)

    @st.composite
    def cases(draw: st.DrawFn) -> RangeCase:
        # Each is one rule for all requests, so that a request can be dropped without moving the others' ranges.
        chunk, pinned = (draw(lengths) if allowed and draw(st.integers(0, 2)) else None for allowed in (chunks, sinks))
        own, slack, flat = draw(st.booleans()), draw(st.integers(0, 16)), lists and draw(st.booleans())
        case = draw(drawn)
        prefixes, read_from, pinned_lens = [request.prefix_len for request in case.requests], None, None
        if chunk:
            read_from = tuple(prefix // chunk * chunk for prefix in prefixes)
        if pinned:
            pinned_lens = tuple(Random(case.seed + each).randint(0, each) if own else pinned for each in prefixes)
        ring_size = min(MAX_LENGTH, (case.sliding_window or 0) + slack) if case.ring and slack else None
        return RangeCase(case, read_from, pinned_lens, ring_size, flat and not case.ring)

    return cases()
