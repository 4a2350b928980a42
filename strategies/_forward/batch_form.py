"""The ways in which an engine can describe the same requests."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field

from kvcanary import validation

from .._fields import Checked
from .batch_fields import MAX_LENGTH, BatchFields

Span = Annotated[int, Field(ge=1, le=MAX_LENGTH)]


@dataclass(frozen=True)
class BatchForm(Checked):
    """Which tensors describe a batch.

    Args:
        kind: "table" has a row of entries for each request, and "list" has one flat list. "states" is a `StateBatch`.
        table_int32: The width of the table's entries.
        table_slack: Unused entries after each row: engines often pass a slice of a wider table.
        ring_size: That of a ring, if it is given. It is no less than the window.
        window_given: Whether a ring's window is given too. If not, the whole ring is the window.
        checkpoint_every, zeroed: For states, as in `StateCase`.
        cumulative: Whether the lengths are given as `query_start_loc` and `seq_lens`.
        rows: Whether it then still has `req_pool_indices`.
        carried: The depth of its `carried_digests`, which then hold most requests' digests. 0 is none.
        carried_rows: Whether those have rows of their own.
    """

    kind: Literal["table", "list", "states"] = "table"
    table_int32: bool = False
    table_slack: Annotated[int, Field(ge=0, le=64)] = 0
    ring_size: Span | None = None
    window_given: bool = True
    checkpoint_every: Span | None = None
    zeroed: bool = False
    cumulative: bool = False
    rows: bool = True
    carried: Annotated[int, Field(ge=0, le=1 << 10)] = 0
    carried_rows: bool = False

    @classmethod
    def of(cls, batch: BatchFields, **fields: object) -> Self:
        """The form that a `BatchCase` builds, with other `fields`. Its seed chooses the table's width and slack."""
        table_int32 = batch.int32 == bool(batch.seed % 2)
        return cls(**{"table_int32": table_int32, "table_slack": batch.seed % 3} | fields)  # type: ignore[arg-type]

    @property
    def has_rows(self) -> bool:
        return self.rows or not self.cumulative

    @property
    def is_a_plain_table(self) -> bool:
        """Whether the batch is given just as it is laid out, so that it can be cut in two or moved to far rows."""
        return self.kind == "table" and not self.cumulative and not self.carried

    def check(self, batch: BatchFields) -> None:
        """Raise ValueError unless `batch` can be given in this form."""
        if self.kind == "states" and (batch.page_size > 1 or batch.sliding_window):
            raise validation.error("a pool of states has no pages or window: batch must have neither")
        if self.kind == "list" and batch.ring:
            raise validation.error("a flat list cannot be a ring")
        if self.ring_size is not None:
            if not batch.ring:
                raise validation.error("ring_size needs a batch with ring=True")
            validation.bounded("ring_size", self.ring_size, batch.sliding_window or 1, MAX_LENGTH)
        if not self.window_given and (self.ring_size is None or self.ring_size != batch.sliding_window):
            raise validation.error("only a ring whose ring_size is its window can leave that window out")


class Ranges(NamedTuple):
    """`read_from` and `pinned_lens` of a `Batch`, with an item for each request. With None, it has no such tensor."""

    read_from: tuple[int, ...] | None = None
    pinned_lens: tuple[int, ...] | None = None


WHOLE_PREFIXES = Ranges()
