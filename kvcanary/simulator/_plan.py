"""What the scheduler hands the worker for one forward."""

from __future__ import annotations

from dataclasses import dataclass, field
from random import Random

import numpy as np
from numpy.typing import NDArray

from ._config import Blueprint
from ._sample import Stream


@dataclass
class Entry:
    """One request's part of one group's batch. Padding has no stream."""

    stream: Stream | None
    row: int | None  # None for the padding tokens past the last request
    prefix_len: int
    tokens: list[int]
    positions: list[int]
    parents: list[int]
    slots: list[int]
    prefix_slots: list[int] = field(default_factory=list)  # where the scheduler believes the visible prefix is
    last: bool = False  # the request's last step
    loads: int = -1  # in a state group, the slot that the forward starts from

    def __post_init__(self) -> None:
        self.true_prefix_len = self.prefix_len
        self.true_tokens, self.true_positions = self.tokens.copy(), self.positions.copy()


@dataclass
class Plan:
    batches: list[list[Entry]]  # by layer group
    tables: NDArray[np.int64]  # [groups, rows, columns] of pages
    copies: list[tuple[int, int]] = field(default_factory=list)  # of slots, before the forward: copy-on-write
    moves: list[tuple[int, int]] = field(default_factory=list)  # after it: accepted drafts close ranks
    pinned: list[int] = field(default_factory=list)

    @property
    def requests(self) -> list[tuple[Entry, Stream, int]]:
        """Every entry but the padding, with its stream and row."""
        return [(e, e.stream, e.row) for batch in self.batches for e in batch if e.stream and e.row is not None]

    @property
    def attending(self) -> list[tuple[Entry, Stream, int]]:
        """The requests that read KV through a table, and not a state."""
        return [(entry, stream, row) for entry, stream, row in self.requests if stream.kind != "state"]

    @property
    def prefix_slots(self) -> list[int]:
        return [slot for entry, _, _ in self.requests for slot in entry.prefix_slots]

    @property
    def has_tokens(self) -> bool:
        return any(entry.tokens for entry, _, _ in self.requests)


@dataclass(frozen=True)
class Shape:
    """A request's new tokens: each one's parent, and those that turn out right. All of a plain chunk do."""

    parents: list[int]
    accepted: list[int]

    @classmethod
    def chunk(cls, length: int) -> Shape:
        return cls(list(range(-1, length - 1)), list(range(length)))

    @classmethod
    def speculation(cls, config: Blueprint, random: Random) -> Shape:
        parents = [-1, *(random.randrange(i + 1) if config.tree else i for i in range(config.drafts))]
        path = [random.randrange(len(parents))]
        while path[0]:
            path.insert(0, parents[path[0]])
        return cls(parents, path)

    def entry(self, stream: Stream, row: int, prefix_len: int, dummy: int) -> Entry:
        positions: list[int] = []
        for parent in self.parents:
            positions.append(positions[parent] + 1 if parent >= 0 else prefix_len)
        accepted = set(self.accepted)
        tokens = [stream.tokens[p] + (0 if i in accepted else i) for i, p in enumerate(positions)]
        end = prefix_len + len(tokens)
        first_kept = end - stream.window if stream.window and stream.kind == "ring" else 0
        slots = [stream.slot(p) if p >= first_kept else dummy for p in range(prefix_len, end)]
        prefix_slots = [stream.home(p) for p in stream.visible(prefix_len) if stream.locate(p)[0] in stream.pages]
        return Entry(stream, row, prefix_len, tokens, positions, self.parents, slots, prefix_slots)


def pad(plan: Plan, config: Blueprint, random: Random) -> None:
    """Add one-token rows at random places, then tokens at the end, up to a multiple of `config.padding`."""

    def filler(row: int | None, count: int) -> Entry:
        return Entry(None, row, 0, [0] * count, [0] * count, [-1] * count, [config.dummy] * count)

    for batch in plan.batches:
        while not batch or len(batch) % config.padding:
            batch.insert(random.randint(0, len(batch)), filler(config.dummy, 1))
        if missing := -sum(len(entry.tokens) for entry in batch) % config.padding:
            batch.append(filler(None, missing))
