"""A batch as Python lists. The harness's batches are so small that one tensor operation costs more than a whole row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch

from ..batch import Batch, StateBatch
from ..records import TOKEN_MASK
from ..splitmix import mix_int
from ._traffic import MAX_SIZE

WORD = (1 << 64) - 1
# All that `ListedBatch` understands of a batch. Any other field, once it is set, makes the batch unusual.
_UNDERSTOOD = {
    *("req_pool_indices", "prefix_lens", "extend_seq_lens", "req_to_token", "input_ids", "out_cache_loc"),
    *("prefix_digests", "positions", "expected_tokens", "page_size", "sliding_window"),
    *("query_start_loc", "seq_lens"),
}
_OTHERS = [(field.name, field.default) for field in fields(Batch) if field.name not in _UNDERSTOOD]


@lru_cache(maxsize=1 << 16)
def link(content: int) -> int:
    return mix_int(content)


def contents(tokens: Sequence[int], start: int) -> Iterator[int]:
    return (position << 32 | token & TOKEN_MASK for position, token in enumerate(tokens, start))


def slots_in(pages: list[int], page_size: int) -> list[int]:
    if page_size == 1:
        return pages
    return [slot for page in pages for slot in range(page * page_size, (page + 1) * page_size)]


@dataclass(eq=False, slots=True)
class ListedRow:
    """One real request of a batch."""

    number: int  # in the table
    start: int  # its prefix's length
    tokens: list[int]
    written: list[int]  # slots
    pages: list[int]  # its table's entries, as far as the new tokens reach
    page_size: int
    first_read: int  # position
    digest: int  # unsigned, or 0
    offset: int  # of its tokens in the batch

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def slots(self) -> list[int]:
        """What the table names for each position."""
        return slots_in(self.pages, self.page_size)[: self.end]

    def position_read(self, slot: int) -> int | None:
        page, within = divmod(slot, self.page_size)
        places = (index * self.page_size + within for index, entry in enumerate(self.pages) if entry == page)
        return next((place for place in places if self.first_read <= place < self.start), None)


def _lengths(batch: Batch | StateBatch) -> Iterator[tuple[int, int, int]]:
    """Each request's row, prefix and extend length: `spelled_out`, less the tensor operations."""
    numbers = range(batch.size) if batch.req_pool_indices is None else batch.req_pool_indices.tolist()
    if batch.seq_lens is None or batch.query_start_loc is None:
        return zip(numbers, batch.prefix_lens.tolist(), batch.extend_seq_lens.tolist(), strict=True)
    counts = [end - start for start, end in pairwise([0, *batch.query_start_loc.tolist()[1:]])]
    lengths = zip(numbers, batch.seq_lens.tolist(), counts, strict=True)
    return ((number if length else -1, length - count, count) for number, length, count in lengths)


def _listed(tensor: torch.Tensor | None) -> list[int] | None:
    return None if tensor is None else tensor.tolist()


class ListedBatch:
    """`usual` says that the rows tell all: there is no padding, no row or length out of range, and no other feature."""

    def __init__(self, batch: Batch | StateBatch, padding_row: int = -1) -> None:
        paged = batch if isinstance(batch, Batch) else None
        self.features = (
            [name for name, default in _OTHERS if getattr(paged, name) is not default] if paged else ["states"]
        )
        self.window, size = (paged.sliding_window, paged.page_size) if paged else (None, 1)
        self.positions, self.expected = _listed(batch.positions), _listed(batch.expected_tokens)
        tokens, written = batch.input_ids.tolist(), batch.out_cache_loc.tolist()
        digests = _listed(batch.prefix_digests) or [0] * batch.size
        self.num_tokens = len(tokens)
        self.rows: list[ListedRow] = []
        padding_row = -1 if batch.req_pool_indices is None else padding_row
        table = paged and paged.req_to_token.numpy(force=True)
        offset = 0
        whole = batch.query_start_loc is None or not any(batch.query_start_loc[:1].tolist())
        for index, (number, start, count) in enumerate(_lengths(batch)):
            part = slice(offset, offset := offset + max(count, 0))
            if number >= 0 and number != padding_row and start >= 0 and count >= 0:
                first = max(0, start - self.window + 1) if self.window else 0
                if paged and paged.read_from is not None:
                    first = max(first, int(paged.read_from[index]))
                pages = _pages(paged, table, index, number, first // size, -(-(start + count) // size)) if paged else []
                whole &= len(pages) * size >= max(1, start + count)
                digest = digests[index] & WORD
                self.rows.append(
                    ListedRow(number, start, tokens[part], written[part], pages, size, first, digest, part.start)
                )
        self.usual = whole and len(self.rows) == len(digests) and offset == len(tokens) and not self.features


def _pages(batch: Batch, table: Any, index: int, number: int, first: int, end: int) -> list[int]:
    """A request's entries up to `end`, by column. There are none where columns do not follow positions."""
    if batch.kv_indptr is None:
        return [] if batch.ring or number >= len(table) else table[number, :end].tolist()
    if batch.pinned_lens is not None or end > MAX_SIZE:
        return []
    return ([-1] * min(first, end) + table[slice(*batch.kv_indptr[index : index + 2].tolist())].tolist())[:end]
