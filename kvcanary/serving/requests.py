"""A request of a live engine, in the terms that every adapter shares."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..digest import Salt, prefix_digest
from .tokens import StandIns, own_tokens

RequestId = str | int


@dataclass(eq=False)
class Standing:
    """What has been found of one request. An adapter keeps it, since a client may give the same id to a later one.

    Attributes:
        is_reported: Whether a violation has named it. Recomputing it would then tell nothing new, and its KV gets no
            receipts.
        unverified_end: The end of its last load that could not be judged. The run around that gets no receipt.
    """

    is_reported: bool = False
    unverified_end: int = 0


class Stretch(NamedTuple):
    """Positions of one request whose KV came by one way."""

    origin: str  # "prefix hit", "load", "prefill" or "decode"
    start: int
    end: int


@dataclass(kw_only=True, eq=False, slots=True)
class FinishedRequest:
    """Its tokens and salt are secrets, so they stay out of `repr`.

    Attributes:
        id: The engine's own name for it.
        tokens: Its own tokens. For a finished request, exactly those that its KV and state have seen.
        salt: All else that its KV depends on: tenant, adapter and so on.
        stand_ins: Ids for the positions whose input is an image or an embedding.
        hit_end, load_end, prefill_end: At its last admission, the prefix cache gave it the positions below the first,
            and a store or another engine those from there to the second. It prefilled from there to the third, and
            decoded the rest.
        was_preempted, was_speculated, has_adapter: Other paths on which its KV may have gone wrong.
        has_unverified_load: Whether KV arrived for it that no receipt vouched for. It is then recomputed first.
        source: Whatever the adapter needs to run it again.
    """

    id: RequestId
    tokens: Sequence[int] = field(repr=False)
    salt: Salt = field(default=None, repr=False)
    stand_ins: StandIns | None = field(default=None, repr=False)
    hit_end: int = 0
    load_end: int = 0
    prefill_end: int = 0
    was_preempted: bool = False
    was_speculated: bool = False
    has_adapter: bool = False
    has_unverified_load: bool = False
    source: Any = field(default=None, repr=False)

    def digest(self, length: int) -> int:
        """What the chain must be after its first `length` tokens."""
        return prefix_digest(own_tokens(self.tokens, length, self.stand_ins), self.salt)

    def stretches(self) -> list[Stretch]:
        length = len(self.tokens)
        ends = {"prefix hit": self.hit_end, "load": self.load_end, "prefill": self.prefill_end, "decode": length}
        stretches, start = [], 0
        for origin, end in ends.items():
            if start < (end := min(end, length)):
                stretches.append(Stretch(origin, start, end))
                start = end
        return stretches

    def risky_paths(self) -> frozenset[str]:
        """How it differs from a request that was prefilled and decoded alone."""
        taken = {
            "prefix hit": self.hit_end > 0,
            "load": self.load_end > self.hit_end,
            "preemption": self.was_preempted,
            "speculation": self.was_speculated,
            "adapter": self.has_adapter,
            "media": self.stand_ins is not None,
        }
        return frozenset(path for path, is_taken in taken.items() if is_taken)
