"""One healthy forward, as plain data. Every combination of fields is one that an engine could produce."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch

from kvcanary import Batch, validation
from kvcanary.batch import checked_addressing
from kvcanary.validation import bounded_field

from . import _journal
from ._codec import at_most, check_types
from ._layout import BatchTensors, lay_out

Convention = Literal["plain", "sglang", "vllm"]

MAX_REQUESTS = 1 << 17
MAX_LENGTH = 1 << 21
MAX_PAGE_SIZE = 1 << 12
_MAX_CELLS = 1 << 25  # requests times the longest of them


@dataclass(frozen=True)
class RequestCase:
    prefix_len: int = 0
    extend_len: int = 1
    padding: bool = False
    # Takes the salt of the request before it, and as many whole pages of its prefix from that request as it can,
    # even pages written in this step. With equal lengths too, both write the same tokens into the same slots.
    shares: bool = False
    salt: int | None = None
    digest: bool = True  # without one, the salt is ignored
    parents: tuple[int, ...] | None = None  # a draft tree: each new token's parent, or -1 for the prefix

    def __post_init__(self) -> None:
        check_types(self)
        bounded_field("prefix_len", self.prefix_len, 0, MAX_LENGTH)
        bounded_field("extend_len", self.extend_len, 0, MAX_LENGTH)
        if self.parents is not None:
            bounded_field("the length of parents", len(self.parents), self.extend_len, self.extend_len)
            for index, parent in enumerate(self.parents):
                bounded_field(f"parents[{index}]", parent, -1, index - 1)


@dataclass(frozen=True)
class BatchCase:
    """`convention` is how the engine spells things.

    "sglang": a table of slots; row 0 and page 0 are padding. "vllm": a table of pages; page 0 is the null page, and
    padding is -1. "plain": a table of pages; row 0 and slot 0 are real, and padding is -1.
    """

    requests: tuple[RequestCase, ...] = at_most(MAX_REQUESTS)
    page_size: int = 1
    sliding_window: int | None = None
    ring: bool = False
    trailing_padding: int = 0
    convention: Convention = "plain"
    int32: bool = False  # the table has the other width, as in most engines, unless `seed` is odd
    positions: bool = True
    expected_tokens: bool = True
    vocab_size: int = 32000
    seed: int = 0  # of the tokens, and of the order of rows and pages

    def __post_init__(self) -> None:
        check_types(self)
        bounded_field("the number of requests", len(self.requests), 0, MAX_REQUESTS)
        bounded_field("page_size", self.page_size, 1, MAX_PAGE_SIZE)
        bounded_field("trailing_padding", self.trailing_padding, 0, MAX_LENGTH)
        bounded_field("vocab_size", self.vocab_size, 1, 2**32 - 1)
        bounded_field("seed", self.seed, 0, 2**64 - 1)
        validation.choice("convention", self.convention, get_args(Convention))
        checked_addressing(self.page_size, self.sliding_window, self.ring)
        if self.sliding_window is not None:
            bounded_field("sliding_window", self.sliding_window, 1, MAX_LENGTH)
        longest = max((request.prefix_len + request.extend_len for request in self.requests), default=0)
        longest = max(longest, self.sliding_window or 0) + self.page_size
        bounded_field("the number of requests times the longest", len(self.requests) * longest, 0, _MAX_CELLS)

    @property
    def _most_slots(self) -> int:
        """No fewer than the pool that `build` lays out has."""
        return sum(each.prefix_len + each.extend_len + self.page_size for each in self.requests) + 3 * self.page_size

    def build(self, device: torch.device | str = "cpu") -> BatchTensors:
        tensors = lay_out(self, torch.device(device))
        _journal.note(self)
        return tensors

    def to_sglang(self, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
        """The tensors of an SGLang forward batch, by its names. A ring becomes a plain sliding window."""
        return sglang_tensors(self, replace(self, convention="sglang", ring=False, positions=True).build(device).batch)

    def to_vllm(self, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
        """The tensors of vLLM's attention metadata, by its names. A ring becomes a plain sliding window."""
        return vllm_tensors(self, replace(self, convention="vllm", ring=False, positions=True).build(device).batch)


def _padding(case: BatchCase, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Which requests are padding, and which tokens."""
    flags = torch.tensor([*(request.padding for request in case.requests), True], device=device)
    lengths = torch.tensor([*(request.extend_len for request in case.requests), case.trailing_padding], device=device)
    return flags[:-1], flags.repeat_interleave(lengths)


def sglang_tensors(case: BatchCase, batch: Batch) -> dict[str, torch.Tensor]:
    """`batch` is what `case` builds, perhaps damaged. Kernels run padding requests too, over the dummy row."""
    assert batch.positions is not None
    prefix_lens = batch.prefix_lens.masked_fill(_padding(case, batch.positions.device)[0], 0)
    longest = max((request.extend_len for request in case.requests if request.padding), default=0)
    table = batch.req_to_token.int().contiguous()
    return {
        "input_ids": batch.input_ids.long(),
        "positions": batch.positions.long(),
        "out_cache_loc": batch.out_cache_loc.long(),
        "req_pool_indices": batch.req_pool_indices.long(),
        "seq_lens": (prefix_lens + batch.extend_seq_lens).long(),
        "extend_prefix_lens": prefix_lens.int(),
        "extend_seq_lens": batch.extend_seq_lens.int(),
        "req_to_token": torch.nn.functional.pad(table, (0, max(0, longest - table.shape[1]))),
    }


def vllm_tensors(case: BatchCase, batch: Batch) -> dict[str, torch.Tensor]:
    """`batch` is what `case` builds, perhaps damaged. A padding row has no tokens: they follow the last request's."""
    assert batch.positions is not None
    padding, padding_tokens = _padding(case, batch.positions.device)
    order = padding_tokens.int().argsort(stable=True)
    rows, lengths = batch.req_pool_indices.long(), batch.extend_seq_lens.masked_fill(padding, 0)
    absent = (rows < 0) | (rows >= len(batch.req_to_token))
    return {
        "input_ids": batch.input_ids[order].int(),
        "positions": batch.positions[order].long(),
        "slot_mapping": batch.out_cache_loc[order].long(),
        "query_start_loc": torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int(),
        "seq_lens": (batch.prefix_lens + lengths).masked_fill(absent, 0).int(),
        "block_table": batch.req_to_token[rows.masked_fill(absent, 0)].masked_fill(absent[:, None], 0).int(),
    }
