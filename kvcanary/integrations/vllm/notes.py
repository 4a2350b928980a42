"""What the scheduler tells its workers with each step, beyond what vLLM does."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import numpy as np

from kvcanary.serving.tokens import StandIns, own_tokens

from .release import VllmRequest

_Record = TypeVar("_Record")

ATTRIBUTE = "kvcanary"  # of each `SchedulerOutput`
# What the core calls on each worker. See `WorkerReruns`.
SCREEN, RUN, CANCEL = "kvcanary_screen", "kvcanary_run", "kvcanary_cancel"
ANSWER = "kvcanary_answer"  # see `WorkerTransfers`
NOTE = "kvcanary"  # the key of a hand-over's note in `kv_transfer_params`

# Why a worker may refuse a rerun. It answers with an index, so that the ranks' answers can be merged.
REFUSALS = (
    None,
    "that were already reported",
    "whose adapter was unloaded",
    "whose adapter has no slot, since all are pinned",
    "whose weights changed",
    "whose KV was dropped first",
)


def portable(record: _Record) -> _Record:
    """The same fields in a built-in type, since a worker on a host without kvcanary must still unpickle its steps.

    When a step fails, vLLM logs whatever `anon_repr` returns in place of the fields, which hold salts and tokens.
    """
    return cast(_Record, SimpleNamespace(**vars(record), anon_repr=str))


@dataclass
class RequestIdentity:
    """What a request's KV depends on, besides its token ids. Workers are not sent all of it."""

    salt: tuple[Any, ...]  # each layer group adds its index
    stand_ins: tuple[np.ndarray, np.ndarray] | None  # the fields of `StandIns`

    @classmethod
    def of(cls, request: VllmRequest) -> "RequestIdentity":
        stand_ins = _stand_ins(request)
        return portable(cls(_salt(request), stand_ins and (stand_ins.positions, stand_ins.ids)))


@dataclass
class RequestKV:
    """The KV of `tokens` from `start` on, which a connector brings or may take away."""

    name: str
    tokens: np.ndarray
    start: int
    salt: tuple[Any, ...]
    owner: tuple[Any, ...]  # the same without the adapter's path, which may differ from host to host
    adapter: tuple[Any, ...] | None  # the fields of `Lora`
    has_media: bool
    was_preempted: bool
    block_ids: tuple[list[int], ...]  # by layer group
    is_loaded: bool = False
    has_drafts: bool = False  # whether a recurrent state may have seen any
    hands_over: bool = False
    note: object = None  # from the engine that prefilled it

    @classmethod
    def of(cls, request: VllmRequest, positions: range, block_ids: tuple[list[int], ...], **more: Any) -> "RequestKV":
        stand_ins, adapter = _stand_ins(request), request.adapter
        kv = cls(
            name=request.name,
            tokens=np.asarray(own_tokens(request.tokens, positions.stop, stand_ins), dtype=np.int32),
            start=positions.start,
            salt=_salt(request),
            owner=(adapter and adapter.name, request.cache_salt),
            adapter=adapter and tuple(adapter),
            has_media=stand_ins is not None,
            was_preempted=request.preemptions > 0,
            block_ids=block_ids,
            **more,
        )
        return portable(kv)


@dataclass
class TransferAnswer:
    """What a worker has made of loads and hand-overs since it was last asked. Each goes with its request's name."""

    outcomes: list[tuple[str, int]] = field(default_factory=list)  # each an `ArrivalOutcome`
    notes: list[tuple[str, list[str]]] = field(default_factory=list)


@dataclass
class Holding:
    """Where a request has the KV of its first `length` tokens."""

    block_ids: tuple[list[int], ...]  # by layer group
    length: int
    has_state: bool = True  # whether its recurrent state has seen exactly those tokens


@dataclass
class ChosenHolding:
    """One that has just finished, and will be recomputed."""

    ticket: tuple[Any, ...]  # the fields of `Ticket`
    holding: Holding


@dataclass
class RerunChunk:
    """One rerun's part in a hidden step."""

    name: str
    number: int  # its ticket's
    stage: int
    coarsens: bool
    is_last: bool
    holding: Holding  # after the step


@dataclass
class TrafficNews:
    """For the workers' recorders."""

    situations: dict[str, int]  # since the last news
    # For each of the step's new requests: how many tokens it asks for, the end of its hit, and whether it ran before.
    admitted: list[tuple[int, int, bool]] = field(default_factory=list)
    ended: list[tuple[str, int, bool]] = field(default_factory=list)  # who, with how many tokens, and if cancelled


@dataclass
class StepNotes:
    is_plain: bool = False  # nothing is noted below, and no request comes or goes. So it is in most decode steps
    pages: list[tuple[bool, list[int]]] = field(default_factory=list)  # whether they were allocated or freed, in order
    emptied_at: int = 0  # how many of those came before the prefix cache was last reset
    identities: dict[str, RequestIdentity] = field(default_factory=dict)  # of the new requests
    arrived: list[RequestKV] = field(default_factory=list)  # since the last step
    arriving: list[RequestKV] = field(default_factory=list)  # during this step's forward
    writing: list[RequestKV] = field(default_factory=list)  # what this step prefills, if it is to get receipts
    decoded: list[RequestKV] = field(default_factory=list)  # by requests that have left since the last step, likewise
    starts_a_load: bool = False  # for this step's forward, or for a later one
    chosen: list[ChosenHolding] = field(default_factory=list)  # since the last step
    dropped: list[int] = field(default_factory=list)  # the tickets of those that will not be recomputed after all
    progress: dict[str, dict[str, int]] | None = None  # `Planner.progress()`
    traffic: TrafficNews | None = None


def allocated_blocks(notes: StepNotes) -> set[int]:
    return {block for is_allocated, blocks in notes.pages if is_allocated for block in blocks}


def holds_any(block_ids: Iterable[Iterable[int]], blocks: set[int]) -> bool:
    """Whether a request has one of `blocks`, in any layer group."""
    return bool(blocks) and not all(map(blocks.isdisjoint, block_ids))


def _salt(request: VllmRequest) -> tuple[Any, ...]:
    adapter = request.adapter
    return (adapter and (adapter.name, adapter.path), request.cache_salt)


def _stand_ins(request: VllmRequest) -> StandIns | None:
    return StandIns.of(request.media, request.embeddings, request.is_token)
