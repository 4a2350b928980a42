"""Forwards that read only ranges of their prefixes, through a table, a ring or flat lists, and their faults."""

from dataclasses import dataclass, replace
from random import Random
from typing import Annotated, Any

import torch
from hypothesis import strategies as st
from pydantic import Field

from kvcanary import validation

from .. import _journal
from .._bounds import check_flags, sizes
from .._fields import Checked
from .._saved.registry import saved_as
from .batch_case import BatchCase
from .batch_fields import MAX_LENGTH, MAX_REQUESTS, Length
from .batch_form import BatchForm, Ranges
from .batches import TILE_EDGES, batches, checked_batches
from .built_step import PlantedFault, plant_one
from .damage.registry import DAMAGE, Need
from .layout import in_form, lay_out
from .placement import BatchTensors
from .step_case import Damage, RequestGroup, StepCase

RANGE_KINDS = tuple(name for name, kind in DAMAGE.items() if kind.public and kind.needs & (Need.RANGES | Need.LIST))

_ForEachRequest = Annotated[tuple[Length, ...], Field(max_length=MAX_REQUESTS)]


@saved_as("ranges")
@dataclass(frozen=True)
class RangeCase(Checked):
    """One healthy forward that reads only ranges of its prefixes, as plain data. Pages that it skips are released.

    Args:
        batch: The requests, their window and pages, and whether those are a ring.
        read_from, pinned_lens: As in `Batch`, with an item for each request. With None, the batch has no such tensor.
        ring_size: That of a ring, and no less than its window, which is the default.
        flat: Whether the batch comes from `Batch.from_kv_indices`, which leaves its list in `req_to_token`.
    """

    batch: BatchCase
    read_from: _ForEachRequest | None = None
    pinned_lens: _ForEachRequest | None = None
    ring_size: int | None = None
    flat: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        size = len(self.batch.requests)
        for name, values in (("read_from", self.read_from), ("pinned_lens", self.pinned_lens)):
            if values is not None:
                validation.bounded(f"the length of {name}", len(values), size, size)
        self._form().check(self.batch)

    def build(self, device: torch.device | str = "cpu") -> BatchTensors:
        """The batch's tensors on `device`, with what a canary needs to check them."""
        form = self._form()
        tensors = lay_out(self.batch, form, torch.device(device), Ranges(self.read_from, self.pinned_lens))
        batch: Any = in_form(tensors.batch, tensors._sequences, form)
        _journal.note(self)
        return replace(tensors, batch=batch)

    def plant(self, kind: str, device: torch.device | str = "cpu", **options: Any) -> PlantedFault:
        """This forward on `device`, joined by a request with a fault. `options` are `Canary`'s.

        Args:
            kind: "freed_sink" and "freed_oldest" free a slot at the edge of the gap that the victim skips, and
                "foreign_sinks" gives it another request's pinned positions. With "short_list", the batch is flat, and
                the victim's list lacks its last page.
        """
        planted = plant_one(self._with_a_victim(kind), device, options)
        _journal.note(self)
        return planted

    def _form(self) -> BatchForm:
        if self.flat:
            return BatchForm.of(self.batch, kind="list", cumulative=True, rows=False, ring_size=self.ring_size)
        return BatchForm.of(self.batch, ring_size=self.ring_size)

    def _as_step(self, *more: RequestGroup) -> StepCase:
        absent = (None,) * len(self.batch.requests)
        groups = [
            RequestGroup.of(request, read_from=read_from, pinned_len=pinned_len)
            for request, read_from, pinned_len in zip(
                self.batch.requests, self.read_from or absent, self.pinned_lens or absent, strict=True
            )
        ]
        return StepCase.of(self.batch, requests=(*groups, *more), form=self._form(), check_finite=True)

    def _with_a_victim(self, kind: str) -> StepCase:
        validation.choice("kind", kind, RANGE_KINDS)
        flat = self.flat or Need.LIST in DAMAGE[kind].needs
        ring = self.batch.ring and not flat
        window = self.batch.sliding_window and max(2, self.batch.sliding_window)  # so that the victim reads an entry
        ring_size = max(2, self.ring_size) if ring and self.ring_size else None
        roomy = replace(
            self, batch=replace(self.batch, sliding_window=window, ring=ring), ring_size=ring_size, flat=flat
        )
        page = self.batch.page_size
        return roomy._as_step(RequestGroup(4 * page + 1, 1, (Damage(kind),), read_from=4 * page, pinned_len=page + 1))


def range_batches(
    *, batch: st.SearchStrategy[BatchCase] | None = None, chunks: bool = True, sinks: bool = True, lists: bool = True
) -> st.SearchStrategy[RangeCase]:
    """Healthy batches with chunked-local attention, sinks, rings that are larger than their window, or flat lists.

    Args:
        batch: The strategy for the requests, their pages, window and ring. By default, `batches`.
        chunks: Whether to allow `read_from`, at the start of the chunk that a request's first new token is in.
        sinks: Whether to allow `pinned_lens`: one for all requests, or each one's own, as of a prompt that is kept.
        lists: Whether to allow flat lists.
    """
    check_flags(chunks=chunks, sinks=sinks, lists=lists)
    # In `batches`, few requests outgrow their window.
    narrow = st.builds(replace, batches(min_requests=1), sliding_window=sizes(1, 64), ring=st.booleans())
    drawn = batches() | narrow if batch is None else checked_batches(batch)
    lengths = sizes(1, 16) | sizes(1, TILE_EDGES[-1], TILE_EDGES)

    @st.composite
    def cases(draw: st.DrawFn) -> RangeCase:
        # Each is one rule for all requests, so that a request can be dropped without moving the others' ranges.
        chunk, pinned = (draw(lengths) if allowed and draw(st.integers(0, 2)) else None for allowed in (chunks, sinks))
        own, slack, flat = draw(st.booleans()), draw(st.integers(0, 16)), lists and draw(st.booleans())
        case = draw(drawn)
        prefixes, read_from, pinned_lens = [request.prefix_len for request in case.requests], None, None
        if chunk:
            read_from = tuple(prefix // chunk * chunk for prefix in prefixes)
        if pinned:
            pinned_lens = tuple(Random(case.seed + each).randint(0, each) if own else pinned for each in prefixes)
        ring_size = min(MAX_LENGTH, (case.sliding_window or 0) + slack) if case.ring and slack else None
        return RangeCase(case, read_from, pinned_lens, ring_size, flat and not case.ring)

    return cases()
