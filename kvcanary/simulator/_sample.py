"""One sample of a request, as the scheduler sees it."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

from kvcanary import PrefixTracker
from kvcanary.engine import Request

from ._config import Blueprint
from ._memory import HostCopy
from ._model import first_state, next_state, sample_tokens
from ._pages import PageKey

SINKS = 5


class Stream:
    """A sequence's tokens in one layer group, and the pages that hold them."""

    def __init__(self, config: Blueprint, group: int, salt: str | None, tokens: list[int]) -> None:
        self.group, self.kind, self.salt = group, config.groups[group], salt
        self.window = config.window if self.kind in ("sliding", "sinks", "ring") else None
        self.pinned = SINKS if self.kind == "sinks" else 0
        self.page_size = size = config.sizing.page_size
        self.tokens = tokens[1:] if self.kind == "draft" else tokens
        self.states = [first_state((salt, group))]  # the model's state after each number of tokens
        for position, token in enumerate(self.tokens):
            self.states.append(next_state(self.states[-1], token, position))
        self.tracker = PrefixTracker((salt, group))
        self.tracker.extend(self.tokens)
        pieces = (hash(tuple(self.tokens[start : start + size])) for start in range(0, len(self.tokens), size))
        hashes = accumulate(pieces, lambda before, piece: hash((before, piece)))
        self.keys = [PageKey(salt, group, column, value) for column, value in enumerate(hashes)]
        self.pages: dict[int, int] = {}  # by table column
        self.published = 0  # columns already offered to the prefix cache

    def window_start(self, prefix_len: int) -> int:
        window = 2 if self.kind == "state" else self.window  # a state stands for the prefix's last position
        return max(0, prefix_len - window + 1) if window else 0

    def visible(self, prefix_len: int) -> list[int]:
        """The positions of a prefix that are read."""
        start = self.window_start(prefix_len)
        return [*range(min(self.pinned, start)), *range(start, prefix_len)]

    def locate(self, position: int) -> tuple[int, int]:
        """A position's table column, and its offset in that page."""
        return divmod(position % self.window if self.window and self.kind == "ring" else position, self.page_size)

    def slot(self, position: int) -> int:
        column, offset = self.locate(position)
        return self.pages[column] * self.page_size + offset

    def home(self, position: int) -> int:
        """The slot that is read for a position. A page's state is in its last: a checkpoint, once the page is full."""
        size = self.page_size
        return self.slot(position // size * size + size - 1 if self.kind == "state" else position)

    def columns(self, start: int, end: int) -> list[int]:
        return sorted({self.locate(position)[0] for position in range(start, end)})


class Offloaded(NamedTuple):
    places: list[tuple[Stream, int]]  # the stream and the column of each page
    host: HostCopy


class Sample:
    """The model's output is worked out in advance, so that the scheduler can plan ahead of the forwards."""

    def __init__(self, config: Blueprint, request: Request, sample: int = 0) -> None:
        self.request = request
        tokens = sample_tokens(request, sample, request.max_len + config.drafts + 1, config.sizing.vocab_size)
        self.streams = [Stream(config, group, request.salt, tokens) for group in range(len(config.groups))]
        self.known = len(request.prompt)  # tokens given or sampled so far
        self.computed = 0  # tokens whose KV is written, or planned
        self.row = -1
        self.unforked = range(1, request.samples if sample == 0 and request.max_new_tokens > 1 else 1)
        self.offloaded: Offloaded | None = None

    @property
    def decoding(self) -> bool:
        return len(self.request.prompt) <= self.computed == self.known - 1

    @property
    def done(self) -> bool:
        return self.known >= self.request.max_len

    def advance(self, count: int) -> None:
        self.computed += count
        self.known = max(self.known, self.computed + 1)
