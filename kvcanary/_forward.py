"""What every kind of batch has: its requests, their lengths, and their new tokens."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import Any, NamedTuple, Self

import torch

from . import validation
from ._footprint import Footprint, holds_pairs, if_plainly_valid

# The end of both kinds' docstrings.
SHARED_ARGUMENTS = """    req_pool_indices: `[bs]`. Each request's row. A negative row is padding.
        prefix_lens: `[bs]`. How many of each request's tokens are cached already.
        extend_seq_lens: `[bs]`. How many new tokens each request has.
        query_start_loc: `[bs + 1]`. With `seq_lens`, in place of those two lengths: where each request's new tokens
            start, from 0. `req_pool_indices` may then be left out too, and request `i` is row `i`.
        seq_lens: `[bs]`. Each request's length with its new tokens. A length of 0 is padding.
        input_ids: `[tokens]`. The new tokens, as the model gets them.
        prefix_digests: `[bs]`, int64. What `prefix_digest` gives for each prefix, or 0 if that is unknown.
        carried_digests: `[rows, depth, 2]`, int64, zeros at first. A step leaves there the digests after each request's
            last `depth` new tokens, and takes from there any that `prefix_digests` does not give.
        carried_rows: `[bs]`. Each request's row in `carried_digests`, if that is not its own row.
        positions: `[tokens]`. The positions that the model is given.
        expected_tokens: `[tokens]`. The new tokens by the request's own list, or -1 where they are unknown.
        parents: `[tokens]`. In a draft tree, each token's parent among its request's new tokens, or -1 for the prefix.
    """


class Names(NamedTuple):
    """What the caller calls the two tensors whose names differ between the constructors. Errors use these."""

    table: str = "req_to_token"
    write_slots: str = "out_cache_loc"


OWN_NAMES = Names()


@functools.cache
def _values_of(kind: type) -> Callable[[Any], tuple[Any, ...]]:
    return attrgetter(*(field.name for field in fields(kind)))


class _Validated:
    """A base class, so that this is not a field, and is not pickled."""

    __slots__ = ("_footprint",)
    _footprint: Footprint


@dataclass(frozen=True, kw_only=True, eq=False, slots=True)
class BatchBase(_Validated):
    # These are None with `seq_lens`. `Any` spares the code that knows which form it has from asserting so.
    req_pool_indices: torch.Tensor | Any = None
    prefix_lens: torch.Tensor | Any = None
    extend_seq_lens: torch.Tensor | Any = None
    input_ids: torch.Tensor
    out_cache_loc: torch.Tensor
    prefix_digests: torch.Tensor | None = None
    positions: torch.Tensor | None = None
    expected_tokens: torch.Tensor | None = None
    parents: torch.Tensor | None = None
    query_start_loc: torch.Tensor | None = None
    seq_lens: torch.Tensor | None = None
    carried_digests: torch.Tensor | None = None
    carried_rows: torch.Tensor | None = None

    @property
    def size(self) -> int:
        """The number of requests, padding included."""
        return (self.prefix_lens if self.seq_lens is None else self.seq_lens).numel()

    def spelled_out(self) -> Self:
        """The same requests with `req_pool_indices`, `prefix_lens` and `extend_seq_lens`. This may launch work."""
        if self.seq_lens is None or self.query_start_loc is None:
            return self
        lengths, ends = self.seq_lens.long(), self.query_start_loc[1:].long()
        extend = ends.diff(prepend=ends.new_zeros(1))
        rows = torch.arange(self.size, device=ends.device) if self.req_pool_indices is None else self.req_pool_indices
        spelled: dict[str, Any] = {"prefix_lens": lengths - extend, "extend_seq_lens": extend}
        return replace(
            self, req_pool_indices=rows.masked_fill(lengths == 0, -1), query_start_loc=None, seq_lens=None, **spelled
        )

    def _validate_tensors(self) -> None:
        raise NotImplementedError

    def _revalidate(self) -> bool:
        """Validate the tensors again, and say so, if one was resized, rebound or freed since the last time."""
        if changed := not (hasattr(self, "_footprint") and self._footprint.holds()):
            self._validate_tensors()
        return changed

    def _layout(self) -> tuple[Any, ...]:
        """Equal for batches whose tensors have the same places, sizes and types, and whose other fields are equal."""
        kind: type = type(self)
        return self._footprint.key, *[getattr(value, "dtype", value) for value in _values_of(kind)(self)]

    def _is_plainly_valid(self, table: torch.Tensor, *own: torch.Tensor | None) -> bool:
        """The usual case, quickly. `own` are the kind's optional `[bs]` tensors. False leaves it to `_validate`."""
        digests, starts, carried = self.prefix_digests, self.query_start_loc, self.carried_digests
        groups: list[list[torch.Tensor]]
        if self.seq_lens is starts is None:
            per_request, groups = [self.req_pool_indices, self.prefix_lens, self.extend_seq_lens], []
        elif self.prefix_lens is self.extend_seq_lens is None and self.seq_lens is not None and starts is not None:
            per_request, groups, own = [self.seq_lens], [[starts]], (*own, self.req_pool_indices)
        else:
            return False
        per_token = [self.input_ids, self.out_cache_loc]
        for tensor in (digests, self.carried_rows, *own):
            if tensor is not None:
                per_request.append(tensor)
        for tensor in (self.positions, self.expected_tokens, self.parents):
            if tensor is not None:
                per_token.append(tensor)
        footprint = if_plainly_valid([per_request, per_token, *groups], table, carried)
        if not footprint or (digests is not None and digests.dtype is not torch.int64):
            return False
        if starts is not None and starts.numel() != self.size + 1:
            return False
        object.__setattr__(self, "_footprint", footprint)
        return True

    def _named(self, required: Iterable[str], *optional: str) -> dict[str, torch.Tensor]:
        """These fields by name, less the optional ones that were not given."""
        given = [*required, *(name for name in optional if getattr(self, name) is not None)]
        return {name: getattr(self, name) for name in given}

    def _validate(
        self,
        per_request: dict[str, torch.Tensor],
        bounds: dict[str, torch.Tensor],
        tables: dict[str, torch.Tensor],
        names: Names = OWN_NAMES,
    ) -> None:
        """The first arguments are the kind's own tensors. `bounds` hold `bs + 1` values, and make a table flat."""
        table_rank = 1 if bounds else 2
        if self.seq_lens is None and self.query_start_loc is None:
            lengths = self._named(("req_pool_indices", "prefix_lens", "extend_seq_lens"))
        elif self.prefix_lens is None and self.extend_seq_lens is None:
            lengths, bounds = self._named(["seq_lens"], "req_pool_indices"), self._named(["query_start_loc"]) | bounds
        else:
            raise validation.error("with seq_lens and query_start_loc, prefix_lens and extend_seq_lens must be None")
        per_request = lengths | self._named((), "prefix_digests", "carried_rows") | per_request
        per_token = {"input_ids": self.input_ids, names.write_slots: self.out_cache_loc}
        per_token |= self._named((), "positions", "expected_tokens", "parents")
        validation.batch_tensors(per_request, tables, per_token, bounds, table_rank=table_rank, exact=True)
        if self.prefix_digests is not None:
            validation.int64("prefix_digests", self.prefix_digests)
        strided = list(tables.values())
        if (carried := self.carried_digests) is not None:
            validation.index_tensor("carried_digests", carried, 3)
            validation.int64("carried_digests", carried)
            if not holds_pairs(carried):
                raise validation.error(
                    f"carried_digests must be contiguous, aligned to 16 bytes and [rows, depth, 2], got shape "
                    f"{tuple(carried.shape)}"
                )
            validation.on_device({"carried_digests": carried}, "input_ids", self.input_ids.device)
            strided.append(carried)
        vectors = [*per_request.values(), *per_token.values(), *bounds.values()]
        object.__setattr__(self, "_footprint", Footprint(vectors, strided))
