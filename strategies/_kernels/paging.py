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


def in_runs(pages: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`pages`, cut into runs that are then shuffled. Some runs descend, and some are shuffled within."""
    runs = np.split(pages, np.unique(rng.integers(0, len(pages), 1 + int(len(pages) ** 0.5) // 2)))
    for run in runs:
        if (kind := rng.integers(6)) == 0:
            run[:] = run[::-1].copy()
        elif kind == 1:
            rng.shuffle(run[1:-1])  # its ends still look like those of a run
    return np.concatenate([runs[index] for index in rng.permutation(len(runs))])


def _renumbered_in_runs(table: np.ndarray, seed: int) -> np.ndarray:
    """As an allocator hands pages out while its pool is fresh. Kernels have fast paths for neighbouring pages."""
    used = list(dict.fromkeys(table[table > 0].tolist()))
    numbers = np.zeros(table.max(initial=0) + 1, dtype=table.dtype)
    if used:
        numbers[used] = in_runs(np.arange(1, len(used) + 1), np.random.default_rng(seed))
    return numbers[table]


def paged(batch: BatchCase) -> PagedBatch:
    """Pages are scattered if the batch's seed is even, and otherwise lie in runs."""
    # Digests would take most of the time.
    requests = tuple(replace(request, digest=False) for request in batch.requests)
    tensors = replace(batch, requests=requests, sliding_window=None, ring=False).to_vllm()
    table, lengths, size = tensors["block_table"].numpy(), tensors["seq_lens"].numpy(), batch.page_size
    pages = int(table.max(initial=0)) + 1
    if batch.seed % 2:
        table = _renumbered_in_runs(table, batch.seed)
    slots = [
        (row[: -(-length // size), None].astype(np.int64) * size + np.arange(size)).flatten()[:length]
        for row, length in zip(table, lengths, strict=True)
    ]
    # As an engine's, the table is wider than it need be. Its stride is then no cause for Triton to compile again.
    table = np.pad(table, ((0, 0), (0, -table.shape[1] % (128 if size < 8 else 16))))
    if batch.sliding_window is not None:
        for row, request in zip(table, requests, strict=True):
            row[: max(0, request.prefix_len - batch.sliding_window + 1) // size] = 0
    return PagedBatch(table, tensors["query_start_loc"].numpy(), lengths, slots, pages, len(tensors["positions"]))
