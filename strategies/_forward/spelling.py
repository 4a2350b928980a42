"""Says a plain batch in another way: as kernels get it, with ranges, with carried digests, or as one of states."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, Protocol

import numpy as np
import torch

from kvcanary import Batch, StateBatch
from kvcanary.validation import bounded_field

from .._fields import check_types
from .stage import Stage

# What can be wrong with one request of such a batch.
Slip = Literal["list", "range", "state", "zeroed_state", "carried_digest", "carried_row"]
SLIP_VARIANTS: dict[Slip, int] = {
    "list": 6,
    "range": 5,
    "state": 6,
    "zeroed_state": 1,
    "carried_digest": 5,
    "carried_row": 4,
}
_HIGH = 1 << 32


class Request(Protocol):
    @property
    def read_from(self) -> int: ...
    @property
    def pinned_len(self) -> int: ...
    @property
    def slip(self) -> Slip | None: ...
    @property
    def variant(self) -> int: ...


@dataclass(frozen=True)
class Spelling:
    """How a batch with a plain table and no window is given to the canary.

    Args:
        form: "table" is as it is, and "ring" needs a table of slots. "list" is flat, and "states" is a `StateBatch`.
        cumulative: Whether it has `query_start_loc` and `seq_lens`.
        rows: Whether it then still has `req_pool_indices`.
        window, ring_size: The batch's `sliding_window`, and the size of a ring.
        carried: The depth of its `carried_digests`, which hold most requests' digests. 0 is none.
        carried_rows: Whether those have rows of their own.
        early: As in `Canary.step`.
    """

    form: Literal["table", "ring", "list", "states"] = "table"
    cumulative: bool = False
    rows: bool = True
    window: int | None = None
    ring_size: int = 1
    carried: int = 0
    carried_rows: bool = False
    early: bool = False

    def __post_init__(self) -> None:
        check_types(self)
        bounded_field("ring_size", self.ring_size, 1, 1 << 12)
        bounded_field("window", self.window or 1, 1, self.ring_size if self.form == "ring" else 1 << 30)
        bounded_field("carried", self.carried, 0, 1 << 10)

    def spell(self, stage: Stage, requests: Sequence[Request]) -> Batch | StateBatch:
        """`stage` is on the CPU and may be damaged. `requests` has an item for each of its batch's."""
        batch, healthy = stage.batch, stage.case.requests[: len(requests)]
        given: dict[str, Any] = {each.name: getattr(batch, each.name) for each in fields(batch)}
        draft = _Draft(stage, requests, given)
        if self.form == "states":
            draft.as_states()
        else:
            draft.with_ranges(self.window)
            if self.form == "ring":
                draft.as_ring(self.ring_size)
            draft.slip_ranges(self.ring_size)
            if self.form == "list":
                draft.as_list(self.window)
        if self.cumulative:
            ends = batch.extend_seq_lens.cumsum(0)
            given["query_start_loc"] = draft.tensor([0, *ends.tolist()])
            given["seq_lens"] = batch.prefix_lens + batch.extend_seq_lens
            given["prefix_lens"] = given["extend_seq_lens"] = None
            if not self.rows:
                given["seq_lens"][[request.padding for request in healthy]] = 0
                given["req_pool_indices"] = None
                if self.form in ("table", "ring"):
                    given["req_to_token"] = given["req_to_token"][draft.rows]
        if self.carried:
            draft.with_carried(self.carried, self.carried_rows)
        kind = StateBatch if self.form == "states" else Batch
        return kind(**{each.name: given[each.name] for each in fields(kind)})


class _Draft:
    """The keywords of the new batch, as they take shape."""

    def __init__(self, stage: Stage, requests: Sequence[Request], given: dict[str, Any]) -> None:
        self._stage, self._requests, self._given = stage, requests, given
        self._laid = {index: laid for index, laid in stage.tensors._sequences.items() if index < len(requests)}
        self.rows = [self._laid[index].row if index in self._laid else 0 for index in range(len(requests))]

    def tensor(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int64).to(self._stage.batch.prefix_lens.dtype)

    def _slips(self, slip: Slip) -> list[tuple[int, int]]:
        """The index and the variant of each real request that has it."""
        requests = self._requests
        return [(at, requests[at].variant % SLIP_VARIANTS[slip]) for at in self._laid if requests[at].slip == slip]

    def with_ranges(self, window: int | None) -> None:
        self._given["sliding_window"] = window
        for name, field in (("read_from", "read_from"), ("pinned_lens", "pinned_len")):
            if any(values := [getattr(request, field) for request in self._requests]):
                self._given[name] = self.tensor(values)

    def slip_ranges(self, ring_size: int) -> None:
        overfull = self._given["req_to_token"].shape[1] - ring_size + 1
        for index, variant in self._slips("range"):
            name = "read_from" if variant < 2 else "pinned_lens"
            if self._given[name] is not None:
                self._given[name][index] = self.tensor([(-3, _HIGH + 1, -3, _HIGH + 1, overfull)[variant]])[0]

    def as_ring(self, size: int) -> None:
        table = self._given["req_to_token"].numpy()
        ring = np.full((len(table), max((each.pinned_len for each in self._requests), default=0) + size), -1)
        for index, laid in self._laid.items():
            position, pinned = np.arange(laid.prefix_len), self._requests[index].pinned_len
            ring[laid.row, np.minimum(position, pinned + (position - pinned) % size)] = table[laid.row, position]
        self._given |= {"req_to_token": torch.from_numpy(ring.astype(table.dtype)), "ring": True, "ring_size": size}

    def as_list(self, window: int | None) -> None:
        table, size, slips = self._given["req_to_token"], self._given["page_size"], dict(self._slips("list"))
        lists = [table[0, :0]] * len(self._requests)
        for index, laid in self._laid.items():
            request, pages = self._requests[index], table[laid.row, : -(-len(laid.tokens) // size)]
            oldest = max(laid.prefix_len + 1 - (window or _HIGH), min(request.read_from, laid.prefix_len))
            pinned = -(-request.pinned_len // size)
            pages = torch.cat([pages[:pinned], pages[max(pinned, oldest // size) :]])
            lists[index] = {0: pages[:-1], 1: torch.cat([pages, table[0, :1]])}.get(slips.get(index, -1), pages)
        bounds, flat = np.cumsum([0, *map(len, lists)]), torch.cat([table[0, :0], *lists])
        for index, variant in slips.items():
            if variant == 2:  # the tensor ends one entry short of it
                flat = flat[: max(0, bounds[index + 1] - 1)]
            elif variant > 2:  # it has the right length, but lies far away or begins before the tensor
                bounds[index : index + 2] += (_HIGH, -_HIGH, -1 - bounds[index])[variant - 3]
        self._given |= {"req_to_token": flat, "kv_indptr": self.tensor(bounds.tolist())}

    def as_states(self) -> None:
        stage, slots = self._stage, [-1] * len(self._requests)
        for index, laid in self._laid.items():
            slots[index] = int(laid.slots[laid.prefix_len - 1]) if laid.prefix_len else -1
        for index, variant in self._slips("state"):
            own = int(self._laid[index].slots[:1].sum())
            slots[index] = (-1, own, 0, stage.tensors.num_slots, slots[index] + _HIGH, slots[index] - _HIGH)[variant]
        for index, _ in self._slips("zeroed_state"):
            for slot in self._laid[index].slots[:1].tolist():
                slots[index] = slot
                stage.edit([(layer, slot, lambda row: row.fill(0)) for layer in range(len(stage.kv))])
        self._given["state_slots"] = self.tensor(slots)

    def with_carried(self, depth: int, own_rows: bool) -> None:
        given, size = self._given, len(self._requests)
        height, rows = len(self._stage.batch.req_to_token), self.rows
        if own_rows or given["req_pool_indices"] is None:
            height, rows = max(1, size), list(range(size))[:: -1 if own_rows else 1]
        carried = torch.zeros((height, depth, 2), dtype=torch.int64)
        digests = None if given["prefix_digests"] is None else given["prefix_digests"].clone()
        slips = dict(self._slips("carried_digest"))
        for index, laid in self._laid.items():
            if digests is not None:
                pair = [laid.prefix_len, int(digests[index])]
                if (variant := slips.get(index)) is not None:  # the last is wrong too, but a given digest overrules it
                    pair = [pair[0] + (0, 0, depth, _HIGH, 0)[variant], pair[1] ^ (1, _HIGH, 1, 1, 1)[variant]]
                carried[rows[index], (laid.prefix_len - 1) % depth] = torch.tensor(pair)
                digests[index] *= variant == 4 or (variant is None and index % 4 == 3) or not laid.prefix_len
        for index, variant in self._slips("carried_row") if own_rows else ():
            far = (rows[index] + _HIGH, rows[index] - _HIGH) if not self._stage.case.int32 else (-2, height + 1)
            rows[index] = (-1, height, *far)[variant]
        given |= {"carried_digests": carried, "prefix_digests": digests}
        given["carried_rows"] = self.tensor(rows) if own_rows else None
