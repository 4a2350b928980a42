"""Turns a batch's description into tensors, in two stages.

`lay_out` gives every request its slots. Its batch has rows, lengths and a table or states, so that damage can find its
way about. `in_form` then describes those same slots as the form asks: as a flat list, with cumulative lengths, or with
carried digests.
"""

from dataclasses import fields
from typing import Any

import numpy as np
import torch

from kvcanary import Batch, StateBatch

from .batch_fields import BatchFields
from .batch_form import WHOLE_PREFIXES, BatchForm, Ranges
from .placement import BatchTensors, PlacedRequest, index_tensor, like, place_in_pages
from .state_placement import place_in_states, with_only_forks_sharing

AnyBatch = Batch | StateBatch

_GIVEN_DIGESTS = 4  # With carried digests, one request in this many still has its digest given.


def lay_out(case: BatchFields, form: BatchForm, device: torch.device, ranges: Ranges = WHOLE_PREFIXES) -> BatchTensors:
    if form.kind != "states":
        return place_in_pages(case, form, ranges, device)
    case = with_only_forks_sharing(case)
    return place_in_states(case, form, place_in_pages(case, form, WHOLE_PREFIXES, device))


def in_form(batch: AnyBatch, requests: dict[int, PlacedRequest], form: BatchForm) -> AnyBatch:
    """`batch` is what `lay_out` gave for `requests`, and may have been damaged since. It may be cut short, too."""
    given: dict[str, Any] = {each.name: getattr(batch, each.name) for each in fields(batch)}
    requests = {index: request for index, request in requests.items() if index < batch.size}
    if isinstance(batch, Batch) and form.kind == "list":
        given |= _flat_list(batch, requests)
    if form.cumulative:
        given |= _cumulative_lengths(batch)
    if not form.has_rows:
        # A request's place in the batch is then its row, and a length of 0 marks padding.
        given["req_pool_indices"] = None
        given["seq_lens"][[index not in requests for index in range(batch.size)]] = 0
        if isinstance(batch, Batch) and form.kind == "table":
            rows = [requests[index].row if index in requests else 0 for index in range(batch.size)]
            given["req_to_token"] = batch.req_to_token[rows]
    if form.carried:
        given |= _carried_digests(batch, requests, form)
    return type(batch)(**given)


def _flat_list(batch: Batch, requests: dict[int, PlacedRequest]) -> dict[str, Any]:
    table, size = batch.req_to_token.cpu().numpy(), batch.page_size
    lists = [table[0, :0]] * batch.size
    for index, request in requests.items():
        pages = table[request.row, : -(-len(request.tokens) // size)]
        lists[index] = np.delete(pages, request.pattern.skipped_pages(size))
    return {
        "req_to_token": like(batch.req_to_token, np.concatenate([table[0, :0], *lists])),
        "kv_indptr": like(batch.input_ids, np.cumsum([0, *map(len, lists)])),
    }


def _cumulative_lengths(batch: AnyBatch) -> dict[str, Any]:
    prefix_lens, extend_lens = batch.prefix_lens.cpu().numpy(), batch.extend_seq_lens.cpu().numpy()
    return {
        "query_start_loc": like(batch.input_ids, np.concatenate([[0], extend_lens.cumsum()])),
        "seq_lens": like(batch.input_ids, prefix_lens + extend_lens),
        "prefix_lens": None,
        "extend_seq_lens": None,
    }


def carried_row(index: int, request: PlacedRequest, size: int, form: BatchForm) -> int:
    """Where request `index` of a batch of `size` keeps its carried digests."""
    if form.carried_rows:
        return size - 1 - index
    return request.row if form.has_rows else index


def _carried_digests(batch: AnyBatch, requests: dict[int, PlacedRequest], form: BatchForm) -> dict[str, Any]:
    device = batch.input_ids.device
    rows = {index: carried_row(index, request, batch.size, form) for index, request in requests.items()}
    carried = np.zeros((max(1, batch.size, *(row + 1 for row in rows.values())), form.carried, 2), dtype=np.int64)
    given: dict[str, Any] = {}
    if batch.prefix_digests is not None:
        digests = batch.prefix_digests.cpu().numpy().copy()
        for index, request in requests.items():
            carried[rows[index], (request.prefix_len - 1) % form.carried] = request.prefix_len, digests[index]
            if request.prefix_len and (index + 1) % _GIVEN_DIGESTS:
                digests[index] = 0
        given["prefix_digests"] = index_tensor(digests, False, device)
    if form.carried_rows:
        given["carried_rows"] = like(batch.input_ids, np.arange(batch.size)[::-1])
    return given | {"carried_digests": index_tensor(carried, False, device)}
