"""Cases at limits that no batch small enough to lay out can reach."""

from dataclasses import dataclass
from typing import Annotated

from hypothesis import strategies as st
from pydantic import Field

from kvcanary import validation
from kvcanary.batch import checked_addressing
from kvcanary.plans import MAX_TOKENS
from kvcanary.records import MAX_POSITIONS

from .._bounds import sizes
from .._fields import Checked
from .._forward.batch_fields import MAX_LENGTH, MAX_REQUESTS, Length
from .._forward.batches import TILE_EDGES
from .._forward.step_case import Steps
from .._saved.registry import saved_as

STEPS = st.integers(0, 100) | st.integers(0, 2**41)

_Int64 = Annotated[int, Field(ge=-(2**63), le=2**63 - 1)]
_Extent = Annotated[int, Field(ge=0, le=1 << 17)]
_Room = Annotated[int, Field(ge=-MAX_LENGTH, le=MAX_LENGTH)]


@saved_as("long batches")
@dataclass(frozen=True)
class LongCase(Checked):
    """Requests that all read one prefix, which has one bad entry. Together they can read billions.

    Args:
        requests, prefix_len: How many, and how long.
        step: How many came before, which decides where this step's run of entries begins.
        budget: The length of that run.
        offset: The bad entry is the one that lies this far after the entry before the run.
        audit: Whether the entry's bytes are bad and the budget is the audit's. Otherwise its slot is free.
    """

    requests: Annotated[int, Field(ge=2, le=MAX_REQUESTS)]
    prefix_len: Annotated[int, Field(ge=1, le=MAX_LENGTH)]
    step: Steps = 0
    budget: int = 1
    offset: int = 1
    audit: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.bounded("budget", self.budget, 1, self.prefix_len)
        validation.bounded("offset", self.offset, 0, self.budget + 1)


@st.composite
def long_cases(draw: st.DrawFn) -> LongCase:
    prefix_len = draw(sizes(1, 1 << 17, TILE_EDGES))
    budget = draw(sizes(1, min(prefix_len, 2000), TILE_EDGES))
    offset = draw(st.sampled_from([0, 1, budget, budget + 1]))
    return LongCase(draw(sizes(2, 70_000, TILE_EDGES)), prefix_len, draw(STEPS), budget, offset, draw(st.booleans()))


@saved_as("violation log")
@dataclass(frozen=True)
class LogCase(Checked):
    """Steps that overflow their budget, and in which every request is reported.

    Args:
        bursts: How many steps pass before each look at the log. 0 resets the log instead.
        requests: In each step.
        step: How many came before.
    """

    bursts: Annotated[tuple[Annotated[int, Field(ge=0, le=256)], ...], Field(max_length=64)]
    requests: Annotated[int, Field(ge=1, le=1024)] = 1
    step: Steps = 0


def log_cases() -> st.SearchStrategy[LogCase]:
    return st.builds(LogCase, st.lists(sizes(0, 30, (8, 12)), min_size=1, max_size=3).map(tuple), sizes(1, 300), STEPS)


@dataclass(frozen=True)
class PlanRows(Checked):
    """`count` requests with these values, which may be any."""

    row: _Int64 = 0
    prefix_len: _Int64 = 0
    extend_len: _Int64 = 0
    count: Annotated[int, Field(ge=1, le=MAX_REQUESTS)] = 1


@saved_as("large plans")
@dataclass(frozen=True)
class PlanCase(Checked):
    """The arguments of `launch_plan_offsets_kernel`, for a table of `HEIGHT` rows and one column."""

    HEIGHT = 5

    rows: Annotated[tuple[PlanRows, ...], Field(max_length=MAX_REQUESTS)]
    num_tokens: Annotated[int, Field(ge=0, le=MAX_TOKENS)] = 0
    page_size: int = MAX_POSITIONS
    sliding_window: int | None = None
    ring: bool = False
    padding_row: Annotated[int, Field(ge=0, le=2**63 - 1)] | None = None
    tile_shift: Annotated[int, Field(ge=0, le=29)] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.bounded("the number of requests", sum(each.count for each in self.rows), 0, MAX_REQUESTS)
        checked_addressing(self.page_size, self.sliding_window, self.ring)


@st.composite
def plan_cases(draw: st.DrawFn) -> PlanCase:
    large = st.sampled_from([MAX_POSITIONS, MAX_POSITIONS - 1, 1 << 16]) | st.integers(1, MAX_POSITIONS)
    value = st.integers(-2, PlanCase.HEIGHT + 1) | large | st.sampled_from([2**31, 2**32 + 1, 1 - 2**32, 2**63 - 1])
    rows = st.builds(PlanRows, st.integers(0, 2) | value, value, value, sizes(1, 1100, TILE_EDGES))
    window = draw(st.none() | large)
    return PlanCase(
        rows=tuple(draw(st.lists(rows, max_size=6))),
        num_tokens=draw(sizes(0, MAX_TOKENS)),
        page_size=draw(large),
        sliding_window=window,
        ring=window is not None and draw(st.booleans()),
        padding_row=draw(st.sampled_from([None, 0, 2**32 + 1])),
        tile_shift=draw(st.integers(0, 12)),
    )


@saved_as("token tables")
@dataclass(frozen=True)
class TokenCase(Checked):
    """Requests whose expected tokens are read from an engine's own table. Its rows are theirs, in reverse order.

    Args:
        requests: For each: its length with its new tokens, how many are new, and how many the table is said to hold.
        width: Of the table.
        room: How many tokens the output has beyond the batch's. If negative, it cuts the batch short.
        first_row, row_stride: Rows that come before theirs, and the least distance between rows.
        int32: The width of the tensors that are read.
    """

    requests: Annotated[tuple[tuple[Length, _Extent, int], ...], Field(min_length=1, max_length=1024)]
    width: int = 1
    room: _Room = 0
    first_row: _Extent = 0
    row_stride: _Extent = 0
    int32: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for _, _, known in self.requests:
            validation.bounded("each number of known tokens", known, 0, 2**31 - 1 if self.int32 else 2**63 - 1)
        validation.bounded("width", self.width, 1, (1 << 24) // len(self.requests))


def token_cases() -> st.SearchStrategy[TokenCase]:
    length = sizes(0, 2100, (1024,))
    requests = st.lists(st.tuples(length, length, length), min_size=1, max_size=5).map(tuple)
    return st.builds(TokenCase, requests, sizes(1, 2100, (1024,)), st.integers(-2, 2), int32=st.booleans())


@saved_as("window lists")
@dataclass(frozen=True)
class WindowCase(Checked):
    """Requests whose windows are listed through an engine's slot mapping.

    Args:
        requests: For each: its row, from `first_row` unless it is negative; its prefix length; its new tokens.
        height, width: Of the table, from `first_row` on. Some of its entries lie outside the mapping.
        reach: How many positions before its first new token a request reads.
        room: How many slots the list has beyond the batch's. If negative, it cuts the batch short.
        first_row, row_stride, int32: As in `TokenCase`.
    """

    requests: Annotated[tuple[tuple[int, int, int], ...], Field(min_length=1, max_length=4096)]
    height: Annotated[int, Field(ge=1, le=16)] = 1
    width: int = 1
    reach: _Extent = 0
    room: _Room = 0
    first_row: _Extent = 0
    row_stride: _Extent = 0
    int32: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        largest = 2**30 if self.int32 else 2**62
        for number in (number for request in self.requests for number in request):
            validation.bounded("each row and length", number, -largest, largest)
        validation.bounded("width", self.width, 1, (1 << 20) // len(self.requests))


def window_cases() -> st.SearchStrategy[WindowCase]:
    length, size = sizes(0, 1100, (1024,)) | st.just(-1), sizes(1, 2100, (1024,))
    requests = st.lists(st.tuples(st.integers(-1, 3), length, length), min_size=1, max_size=5).map(tuple)
    return st.builds(WindowCase, requests, st.integers(1, 3), size, size, st.integers(-2, 2), int32=st.booleans())
