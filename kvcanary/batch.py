"""One forward's bookkeeping, as the engine has it."""

from dataclasses import dataclass

import torch

from . import validation
from .records import MAX_POSITIONS


@dataclass(frozen=True, kw_only=True, eq=False, slots=True)
class Batch:
    """The requests of one forward. Tensors are int32 or int64, are never copied, and are read when a check runs.

    Token tensors are in request order. A padding request still owns its `extend_seq_lens` tokens, and tokens past the
    last request are padding too.
    """

    req_pool_indices: torch.Tensor  # [bs] each request's row in req_to_token
    prefix_lens: torch.Tensor  # [bs]
    extend_seq_lens: torch.Tensor  # [bs]
    req_to_token: torch.Tensor  # [rows, width] slots, or pages of page_size slots
    input_ids: torch.Tensor  # [tokens]
    out_cache_loc: torch.Tensor  # [tokens] the slot that each token's KV goes to
    prefix_digests: torch.Tensor | None = None  # [bs] int64; 0 is unknown
    positions: torch.Tensor | None = None  # [tokens] the positions that the model is given
    expected_tokens: torch.Tensor | None = None  # [tokens] from the request's own list; -1 is unknown
    parents: torch.Tensor | None = None  # [tokens] the parent among the request's new tokens; -1 is the prefix
    page_size: int = 1
    sliding_window: int | None = None  # positions from max(0, prefix_len - sliding_window + 1) are read
    ring: bool = False  # the table is indexed by position % sliding_window

    def __post_init__(self) -> None:
        per_request = {
            "req_pool_indices": self.req_pool_indices,
            "prefix_lens": self.prefix_lens,
            "extend_seq_lens": self.extend_seq_lens,
        }
        if self.prefix_digests is not None:
            per_request["prefix_digests"] = self.prefix_digests
        per_token = {"input_ids": self.input_ids, "out_cache_loc": self.out_cache_loc}
        for name in ("positions", "expected_tokens", "parents"):
            if (tensor := getattr(self, name)) is not None:
                per_token[name] = tensor
        validation.batch_tensors(per_request, self.req_to_token, per_token, {})
        if self.prefix_digests is not None:
            validation.int64("prefix_digests", self.prefix_digests)
        page_size, window = checked_addressing(self.page_size, self.sliding_window, self.ring)
        object.__setattr__(self, "page_size", page_size)
        object.__setattr__(self, "sliding_window", window)


def checked_addressing(page_size: int, sliding_window: int | None, ring: bool) -> tuple[int, int | None]:
    page_size = validation.positive("page_size", page_size, maximum=MAX_POSITIONS)
    if sliding_window is not None:
        # A window that no request can fill is as good as any larger one.
        sliding_window = min(validation.positive("sliding_window", sliding_window), MAX_POSITIONS + 1)
    if validation.flag("ring", ring) and sliding_window is None:
        raise validation.error("ring needs a sliding_window")
    return page_size, sliding_window


def longest_sequence(width: int, page_size: int, sliding_window: int | None, ring: bool) -> int:
    """The most tokens that a row of a table `width` entries wide can address."""
    columns = width * page_size
    wraps = ring and sliding_window is not None and columns >= sliding_window
    return MAX_POSITIONS if wraps else min(columns, MAX_POSITIONS)
