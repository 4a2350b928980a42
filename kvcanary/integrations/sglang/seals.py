"""A seal: seven words that go with a hand-over, and say whose KV it is and what its bytes were.

SGLang sends one row of fixed size with each request, so a seal has a single sum for each part of the KV.
docs/formats.md has its layout.
"""

import hashlib
from typing import NamedTuple

import numpy as np

from kvcanary import Reason
from kvcanary.splitmix import mix_in_place

_VERSION = 1
_FORM_BITS = 21  # so that three fit in a word


def word_of(value: object) -> int:
    """A hash of plain data, which is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest(), "little", signed=True)


class SealedPart(NamedTuple):
    form: int  # equal where sums can be compared. 0 if the worker has no such part, or does not check it
    total: int


ABSENT = SealedPart(0, 0)


def form_of(layout: object) -> int:
    return word_of(layout) % ((1 << _FORM_BITS) - 1) + 1


def total_of(fingerprints: np.ndarray) -> int:
    """It changes with any one of them, and with their order."""
    places = mix_in_place(np.arange(1, len(fingerprints) + 1, dtype=np.uint64))
    return int(mix_in_place(fingerprints.view(np.uint64) + places).view(np.int64).sum())


class HandOverSeal(NamedTuple):
    owner: int  # the tenant and the adapter
    tokens: int  # 0 with media, whose placeholders each host may work out differently
    model: int  # 0 if unknown
    attention: SealedPart
    state: SealedPart
    draft: SealedPart

    @property
    def parts(self) -> tuple[SealedPart, ...]:
        return self.attention, self.state, self.draft

    def pack(self, room: int) -> list[int]:
        forms = sum(part.form << _FORM_BITS * number for number, part in enumerate(self.parts))
        first = _stamp(room) << 32 | self.owner % (1 << 32)
        return [first, self.tokens, self.model, forms, *(part.total for part in self.parts)]

    @classmethod
    def unpack(cls, words: list[int], room: int) -> "HandOverSeal | None":
        """None if the sender wrote none for this hand-over, or one of another version."""
        first, tokens, model, forms, *totals = words
        if first >> 32 != _stamp(room):
            return None
        parts = (SealedPart((forms >> _FORM_BITS * at) % (1 << _FORM_BITS), total) for at, total in enumerate(totals))
        return cls(first % (1 << 32), tokens, model, *parts)


def _stamp(room: int) -> int:
    """A row is used again and again, and keeps its last seal if the sender's checks have ended."""
    return word_of(("kvcanary seal", _VERSION, room)) >> 32 | 1


def fault_in(found: HandOverSeal, sent: HandOverSeal) -> Reason | None:
    """`found` is the seal of what has arrived, as the receiving request's own."""
    if (found.owner - sent.owner) % (1 << 32) or (found.tokens and sent.tokens and found.tokens != sent.tokens):
        return Reason.FOREIGN_ARRIVAL
    if found.model and sent.model and found.model != sent.model:
        return Reason.STALE_WEIGHTS
    if any(ours.form == theirs.form and ours != theirs for ours, theirs in zip(found.parts, sent.parts, strict=True)):
        return Reason.ARRIVAL_CHANGED
    return None


def vouches_for_the_bytes(found: HandOverSeal, sent: HandOverSeal) -> bool:
    """Whether each part that has arrived can be compared. A prefill worker need not have the draft model."""
    parts = zip(found.parts, sent.parts if sent.draft.form else sent.parts[:-1], strict=False)
    return all(ours.form in (0, theirs.form) for ours, theirs in parts)
