"""Gives a batch its pages, as vLLM's attention metadata would describe them."""

from dataclasses import dataclass, replace

import numpy as np

from .._forward.batch_case import BatchCase


@dataclass(frozen=True, eq=False)
class PagedBatch:
    """Page 0 is nobody's. Padding requests have no tokens here: theirs come after the last request's."""

    block_table: np.ndarray
    query_start_loc: np.ndarray
    seq_lens: np.ndarray
    slots: list[np.ndarray]  # of each request's tokens, even where the table has given a page up
    pages: int
    tokens: int  # with the padding


def paged(batch: BatchCase) -> PagedBatch:
    requests = tuple(
        replace(request, digest=False) for request in batch.requests
    )  # digests would take most of the time
    tensors = replace(batch, requests=requests, sliding_window=None, ring=False).to_vllm()
    table, lengths, size = tensors["block_table"].numpy(), tensors["seq_lens"].numpy(), batch.page_size
    slots = [
        (row[: -(-length // size), None].astype(np.int64) * size + np.arange(size)).flatten()[:length]
        for row, length in zip(table, lengths, strict=True)
    ]
    pages = int(table.max(initial=0)) + 1
    # As an engine's, the table is wider than it need be. Its stride is then no cause for Triton to compile again.
    table = np.pad(table, ((0, 0), (0, -table.shape[1] % (128 if size < 8 else 16))))
    if batch.sliding_window is not None:
        for row, request in zip(table, requests, strict=True):
            row[: max(0, request.prefix_len - batch.sliding_window + 1) // size] = 0
    return PagedBatch(table, tensors["query_start_loc"].numpy(), lengths, slots, pages, len(tensors["positions"]))
