"""One forward's bookkeeping, as the engine has it."""

from dataclasses import InitVar, dataclass
from typing import Any, Self

import torch

from . import validation
from ._forward import OWN_NAMES, SHARED_ARGUMENTS, BatchBase, Names
from .records import MAX_POSITIONS

_OF_A_BLOCK_TABLE = Names(table="block_table", write_slots="slot_mapping")
_OF_FLAT_LISTS = Names(table="kv_indices", write_slots="slot_mapping")


@dataclass(frozen=True, kw_only=True, eq=False, slots=True)
class Batch(BatchBase):
    __doc__ = f"""The requests of one forward. Tensors are int32 or int64, are not copied, and are read by each check.

    Token tensors are in request order. A padding request still owns its `extend_seq_lens` tokens, and tokens past the
    last request are padding too.

    Args:
        req_to_token: `[rows, width]`. Each position's slot or, with `page_size`, its page.
        out_cache_loc: `[tokens]`. The slot that each new token's KV goes to.
        page_size: How many slots an entry of `req_to_token` stands for.
        sliding_window: Positions from `max(0, prefix_len - sliding_window + 1)` are read.
        read_from: `[bs]`. Positions before it are not read. With `sliding_window` too, the later start holds.
        pinned_lens: `[bs]`. This many first positions are read whatever the window.
        ring: Whether position `p` past the pinned ones is in column `pinned + (p - pinned) % ring_size`.
        ring_size: By default the window. With neither a window nor `read_from`, it is the window too.
        kv_indptr: `[bs + 1]`. Makes `req_to_token` one flat list, as in `from_kv_indices`.
    {SHARED_ARGUMENTS}"""

    req_to_token: torch.Tensor
    page_size: int = 1
    sliding_window: int | None = None
    ring: bool = False
    read_from: torch.Tensor | None = None
    pinned_lens: torch.Tensor | None = None
    ring_size: int | None = None
    kv_indptr: torch.Tensor | None = None
    _names: InitVar[Names] = OWN_NAMES

    def __post_init__(self, _names: Names) -> None:
        self._validate_tensors(_names)
        if self.ring_size is not None:
            ring_size = validation.positive("ring_size", self.ring_size, maximum=MAX_POSITIONS)
            object.__setattr__(self, "ring_size", ring_size)
            if not validation.flag("ring", self.ring):
                raise validation.error("ring_size needs ring=True")
        window_sizes_the_ring = self.ring if self.ring_size is None else False
        page_size, window = checked_addressing(self.page_size, self.sliding_window, window_sizes_the_ring)
        if page_size is not self.page_size or window is not self.sliding_window:
            object.__setattr__(self, "page_size", page_size)
            object.__setattr__(self, "sliding_window", window)
        if self.ring and self.kv_indptr is not None:
            raise validation.error("a flat list runs from its oldest page, so it cannot be a ring")

    @classmethod
    def from_block_table(
        cls,
        *,
        block_table: torch.Tensor,
        page_size: int,
        query_start_loc: torch.Tensor,
        seq_lens: torch.Tensor,
        slot_mapping: torch.Tensor,
        input_ids: torch.Tensor,
        **options: Any,
    ) -> Self:
        """A batch from the tensors that a paged attention kernel gets. Nothing is copied or launched.

        Args:
            block_table: `[rows, width]`. Request `i`'s pages are row `i`.
            page_size: Slots in a page.
            query_start_loc: `[bs + 1]`. Where each request's new tokens start, from 0.
            seq_lens: `[bs]`. Each request's length with its new tokens. A length of 0 is padding.
            slot_mapping: `[tokens]`. The slot that each new token's KV goes to.
            input_ids: `[tokens]`. The new tokens.
            options: Any of the optional keywords of `Batch`.
        """
        validation.instance("seq_lens", seq_lens, torch.Tensor)
        return cls(
            req_to_token=block_table,
            page_size=page_size,
            query_start_loc=query_start_loc,
            seq_lens=seq_lens,
            out_cache_loc=slot_mapping,
            input_ids=input_ids,
            _names=_OF_A_BLOCK_TABLE,
            **options,
        )

    @classmethod
    def from_kv_indices(
        cls,
        *,
        kv_indices: torch.Tensor,
        kv_indptr: torch.Tensor,
        page_size: int = 1,
        query_start_loc: torch.Tensor,
        seq_lens: torch.Tensor,
        slot_mapping: torch.Tensor,
        input_ids: torch.Tensor,
        **options: Any,
    ) -> Self:
        """A batch from the flat lists that a kernel reads. Nothing is copied or launched.

        Args:
            kv_indices: Each request's pages, from the first that it reads to that of its last new token. Pinned pages
                come first. A list of any other length is a violation.
            kv_indptr: `[bs + 1]`. Request `i`'s list is `kv_indices[kv_indptr[i]:kv_indptr[i + 1]]`.
            page_size, query_start_loc, seq_lens, slot_mapping, input_ids, options: As in `from_block_table`.
        """
        validation.instance("kv_indptr", kv_indptr, torch.Tensor)
        validation.instance("seq_lens", seq_lens, torch.Tensor)
        return cls(
            req_to_token=kv_indices,
            kv_indptr=kv_indptr,
            page_size=page_size,
            query_start_loc=query_start_loc,
            seq_lens=seq_lens,
            out_cache_loc=slot_mapping,
            input_ids=input_ids,
            _names=_OF_FLAT_LISTS,
            **options,
        )

    def _validate_tensors(self, names: Names = OWN_NAMES) -> None:
        if self.kv_indptr is None and self._is_plainly_valid(self.req_to_token, self.read_from, self.pinned_lens):
            return
        ranges, bounds = self._named((), "read_from", "pinned_lens"), self._named((), "kv_indptr")
        self._validate(ranges, bounds, {names.table: self.req_to_token}, names)


@dataclass(frozen=True, kw_only=True, eq=False, slots=True)
class StateBatch(BatchBase):
    __doc__ = f"""The requests of one forward over a pool of recurrent states, each slot of which holds a whole state.

    Args:
        state_slots: `[bs]`. The slot whose state the kernel loads, or -1 if it starts from nothing.
        out_cache_loc: `[tokens]`. The slot that gets the state after each token; -1 for a token that leaves none.
    {SHARED_ARGUMENTS}"""

    state_slots: torch.Tensor

    def __post_init__(self) -> None:
        self._validate_tensors()

    def _validate_tensors(self) -> None:
        self._validate({"state_slots": self.state_slots}, bounds={}, tables={})


def checked_addressing(page_size: int, sliding_window: int | None, ring: bool) -> tuple[int, int | None]:
    page_size = validation.positive("page_size", page_size, maximum=MAX_POSITIONS)
    if sliding_window is not None:
        # A window that no request can fill is as good as any larger one.
        sliding_window = min(validation.positive("sliding_window", sliding_window), MAX_POSITIONS + 1)
    if validation.flag("ring", ring) and sliding_window is None:
        raise validation.error("ring needs a sliding_window")
    return page_size, sliding_window
