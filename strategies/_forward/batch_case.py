"""One healthy forward, and its tensors as each engine has them."""

from dataclasses import dataclass, replace

import torch

from kvcanary import Batch

from .. import _journal
from .._saved.registry import saved_as
from .batch_fields import BatchFields
from .batch_form import BatchForm
from .layout import lay_out
from .placement import BatchTensors


@saved_as("healthy steps")
@dataclass(frozen=True)
class BatchCase(BatchFields):
    """One healthy forward, as plain data.

    Args:
        requests: A `RequestCase` for each request.
        page_size, sliding_window, ring: How the table is addressed, as in `Batch`.
        trailing_padding: Tokens past the last request.
        convention: The engine's. "sglang" has a table of slots, in which row 0 and page 0 are padding.
            "vllm" has a table of pages, in which page 0 is the null page and padding is -1. "plain" is like "vllm", but
            page 0 is real.
        int32: The width of the index tensors other than the table.
        positions, expected_tokens: Whether the batch has these tensors.
        vocab_size: Every token is below it.
        seed: Of the tokens, the order of rows and pages, and the table's width and strides.
    """

    def build(self, device: torch.device | str = "cpu") -> BatchTensors:
        """The batch's tensors on `device`, with what a canary needs to check them."""
        tensors = lay_out(self, BatchForm.of(self), torch.device(device))
        _journal.note(self)
        return tensors

    def to_sglang(self, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
        """The tensors of an SGLang forward batch on `device`, by its names. A ring becomes a sliding window."""
        return sglang_tensors(self, replace(self, convention="sglang", ring=False, positions=True).build(device).batch)

    def to_vllm(self, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
        """The tensors of vLLM's attention metadata on `device`, by its names. A ring becomes a sliding window."""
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
