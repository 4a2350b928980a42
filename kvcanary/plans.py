"""Where each request's share of a batch's work begins. A plan is O(batch): nothing is stored per entry."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec

import torch

from . import validation
from .batch import Batch, checked_addressing

P = ParamSpec("P")

# Kernels index requests and tokens with 32 bits.
MAX_TOKENS = 1 << 29

# Values of WritePlan.rows for requests that get no work.
PADDING_REQUEST = -1
BAD_REQUEST = -2


def _offsets(req_capacity: int, device: torch.device | str | None) -> torch.Tensor:
    return torch.zeros(validation.positive("req_capacity", req_capacity) + 1, dtype=torch.int64, device=device)


@dataclass(frozen=True, eq=False)
class VerifyPlan:
    """Exclusive prefix sums over the requests; element `bs` is the total.

    Args:
        entry_offsets: Of the prefix entries that each request reads.
        tile_offsets: Of those entries in whole tiles.
    """

    entry_offsets: torch.Tensor
    tile_offsets: torch.Tensor

    @classmethod
    def allocate(cls, req_capacity: int, device: torch.device | str | None = None) -> "VerifyPlan":
        """An empty plan on `device`, for up to `req_capacity` requests."""
        return cls(_offsets(req_capacity, device), _offsets(req_capacity, device))


@dataclass(frozen=True, eq=False)
class WritePlan:
    """Where each request's new tokens lie, and whether it gets any work.

    Args:
        token_offsets: Where each request's new tokens begin. Element `bs` is where trailing padding does.
        rows: Each request's table row: -1 for padding, element `bs` too, and -2 for a bad row or length.
    """

    token_offsets: torch.Tensor
    rows: torch.Tensor

    @classmethod
    def allocate(cls, req_capacity: int, device: torch.device | str | None = None) -> "WritePlan":
        """An empty plan on `device`, for up to `req_capacity` requests."""
        return cls(_offsets(req_capacity, device), _offsets(req_capacity, device))


@dataclass(frozen=True, kw_only=True, eq=False)
class PlanInputs:
    """Both twins take the same keywords, and raise the same errors.

    Args:
        req_pool_indices, prefix_lens, extend_seq_lens, req_to_token: As in `Batch`.
        verify_plan, write_plan: The plans to fill.
        num_tokens: The length of the batch's token tensors.
        page_size, sliding_window, ring: As in `Batch`.
        padding_row: As in `Canary`.
        tile: Entries in a tile, a power of two.
    """

    req_pool_indices: torch.Tensor
    prefix_lens: torch.Tensor
    extend_seq_lens: torch.Tensor
    req_to_token: torch.Tensor
    verify_plan: VerifyPlan
    write_plan: WritePlan
    num_tokens: int
    page_size: int = 1
    sliding_window: int | None = None
    ring: bool = False
    padding_row: int | None = None
    tile: int = 512

    def __post_init__(self) -> None:
        validation.instance("verify_plan", self.verify_plan, VerifyPlan)
        validation.instance("write_plan", self.write_plan, WritePlan)
        per_request = {name: getattr(self, name) for name in ("req_pool_indices", "prefix_lens", "extend_seq_lens")}
        offsets = {
            f"{plan}.{name}": tensor
            for plan in ("verify_plan", "write_plan")
            for name, tensor in vars(getattr(self, plan)).items()
        }
        validation.batch_tensors(per_request, {"req_to_token": self.req_to_token}, {}, offsets)
        for name, tensor in offsets.items():
            validation.int64(name, tensor)
        page_size, window = checked_addressing(self.page_size, self.sliding_window, self.ring)
        normalised = {
            "page_size": page_size,
            "sliding_window": window,
            "num_tokens": validation.non_negative("num_tokens", self.num_tokens, maximum=MAX_TOKENS),
            "tile": validation.positive("tile", self.tile, maximum=MAX_TOKENS),
        }
        if self.tile & (self.tile - 1):
            raise validation.error(f"tile must be a power of two, got {self.tile}")
        for name, value in normalised.items():
            object.__setattr__(self, name, value)

    def as_batch(self) -> Batch:
        """The same requests. A plan reads no token, so the batch has none, and `num_tokens` stands for them."""
        no_tokens = self.prefix_lens[:0]
        return Batch(
            req_pool_indices=self.req_pool_indices,
            prefix_lens=self.prefix_lens,
            extend_seq_lens=self.extend_seq_lens,
            req_to_token=self.req_to_token,
            input_ids=no_tokens,
            out_cache_loc=no_tokens,
            page_size=self.page_size,
            sliding_window=self.sliding_window,
            ring=self.ring,
        )


def checked_padding_row(padding_row: int | None) -> int:
    """Negative rows are always padding, so -1 stands for "no other"."""
    if padding_row is None or validation.integer("padding_row", padding_row) < 0:
        return -1
    return validation.non_negative("padding_row", padding_row, maximum=(1 << 63) - 1)


def _taking(make: Callable[P, PlanInputs]) -> Callable[[Callable[[PlanInputs], None]], Callable[P, None]]:
    def decorate(run: Callable[[PlanInputs], None]) -> Callable[P, None]:
        launcher: Any = functools.wraps(run)(lambda *args, **kwargs: run(make(*args, **kwargs)))
        launcher.__signature__ = inspect.signature(make)
        launcher.__doc__ = f"{run.__doc__}\n\n{inspect.getdoc(make)}"
        return launcher

    return decorate


# Gives a function of `PlanInputs` their keywords as its own, so that both launchers have one signature.
plan_launcher = _taking(PlanInputs)
