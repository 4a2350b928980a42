"""One forward's bookkeeping, as the engine has it."""

from dataclasses import dataclass

import torch

from . import validation
from .records import MAX_POSITIONS

_PER_REQUEST = ("req_pool_indices", "prefix_lens", "extend_seq_lens", "prefix_digests")
_PER_TOKEN = ("input_ids", "out_cache_loc", "positions", "expected_tokens", "parents")
_OPTIONAL = ("prefix_digests", "positions", "expected_tokens", "parents")
_WIDTHS = {dtype: dtype.itemsize for dtype in validation.INDEX_DTYPES}


class _Validated:
    """Where a batch's tensors lay when they were last validated. A base class, so that it is not a field."""

    __slots__ = ("_footprint",)
    _footprint: tuple[list[torch.Tensor], list[object]]


@dataclass(frozen=True, kw_only=True, eq=False, slots=True)
class Batch(_Validated):
    """The requests of one forward. Tensors are int32 or int64, are never copied, and are read when a check runs.

    Token tensors are in request order. A padding request still owns its `extend_seq_lens` tokens, and tokens past the
    last request are padding too.

    Args:
        req_pool_indices: `[bs]`. Each request's row in `req_to_token`. A negative row is padding.
        prefix_lens: `[bs]`. How many of each request's tokens are cached already.
        extend_seq_lens: `[bs]`. How many new tokens each request has.
        req_to_token: `[rows, width]`. Each position's slot or, with `page_size`, its page.
        input_ids: `[tokens]`. The new tokens, as the model gets them.
        out_cache_loc: `[tokens]`. The slot that each new token's KV goes to.
        prefix_digests: `[bs]`, int64. What `prefix_digest` gives for each prefix, or 0 if that is unknown.
        positions: `[tokens]`. The positions that the model is given.
        expected_tokens: `[tokens]`. The new tokens by the request's own list, or -1 where they are unknown.
        parents: `[tokens]`. In a draft tree, each token's parent among its request's new tokens, or -1 for the prefix.
        page_size: How many slots an entry of `req_to_token` stands for.
        sliding_window: Positions from `max(0, prefix_len - sliding_window + 1)` are read.
        ring: Whether the table is indexed by `position % sliding_window`.
    """

    req_pool_indices: torch.Tensor
    prefix_lens: torch.Tensor
    extend_seq_lens: torch.Tensor
    req_to_token: torch.Tensor
    input_ids: torch.Tensor
    out_cache_loc: torch.Tensor
    prefix_digests: torch.Tensor | None = None
    positions: torch.Tensor | None = None
    expected_tokens: torch.Tensor | None = None
    parents: torch.Tensor | None = None
    page_size: int = 1
    sliding_window: int | None = None
    ring: bool = False

    def __post_init__(self) -> None:
        self._validate_tensors()
        page_size, window = checked_addressing(self.page_size, self.sliding_window, self.ring)
        if page_size is not self.page_size or window is not self.sliding_window:
            object.__setattr__(self, "page_size", page_size)
            object.__setattr__(self, "sliding_window", window)

    def _validate_tensors(self) -> None:
        table, digests = self.req_to_token, self.prefix_digests
        per_request = [self.req_pool_indices, self.prefix_lens, self.extend_seq_lens]
        per_token = [self.input_ids, self.out_cache_loc]
        if digests is not None:
            per_request.append(digests)
        for tensor in (self.positions, self.expected_tokens, self.parents):
            if tensor is not None:
                per_token.append(tensor)
        vectors = per_request + per_token
        if (footprint := _plain_footprint(per_request, per_token, table)) is None:
            validation.batch_tensors(self._named(_PER_REQUEST), table, self._named(_PER_TOKEN), {})
            footprint = _footprint(vectors, table)
        if digests is not None:
            validation.int64("prefix_digests", digests)
        object.__setattr__(self, "_footprint", (vectors, footprint))

    def _named(self, names: tuple[str, ...]) -> dict[str, torch.Tensor]:
        tensors = {name: getattr(self, name) for name in names}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None or name not in _OPTIONAL}

    def _revalidate(self) -> bool:
        """Validate the tensors again, and say so, if one was resized, rebound or freed since the last time."""
        vectors, footprint = getattr(self, "_footprint", ([], None))
        if changed := footprint != _footprint(vectors, self.req_to_token):
            self._validate_tensors()
        return changed


def _footprint(vectors: list[torch.Tensor], table: torch.Tensor) -> list[object]:
    footprint: list[object] = [table.data_ptr(), table.shape, table.stride()]
    for tensor in vectors:
        footprint += tensor.data_ptr(), tensor.numel()
    return footprint


def _plain_footprint(
    per_request: list[torch.Tensor], per_token: list[torch.Tensor], table: torch.Tensor
) -> list[object] | None:
    """One quick pass for the usual case, since a batch is built on every forward. None leaves it to `validation`."""
    if type(table) is not torch.Tensor:
        return None
    try:
        device, address, strides = table.device, table.data_ptr(), table.stride()
        if len(strides) != 2 or strides[1] != 1 or not address or address % _WIDTHS[table.dtype]:
            return None
        footprint: list[object] = [address, table.shape, strides]
        for group in (per_request, per_token):
            length = None
            for tensor in group:
                if type(tensor) is not torch.Tensor or tensor.stride() != (1,) or tensor.device != device:
                    return None
                address, size = tensor.data_ptr(), tensor.numel()
                if not (address and size) or address % _WIDTHS[tensor.dtype] or size != (length := length or size):
                    return None
                footprint += address, size
    except (KeyError, RuntimeError):  # another dtype, or a tensor with no strides or storage
        return None
    return footprint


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
