"""What is known of each request: its salt, how its KV came, and what its own tokens say that it must read."""

import functools
from array import array
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from kvcanary import prefix_digest
from kvcanary.digest import Salt, records_of
from kvcanary.records import ROW_BITS
from kvcanary.serving.guard import Guard
from kvcanary.serving.requests import Standing
from kvcanary.serving.uploads import upload

from . import release
from .release import PrefillChunk, SglangRequest


@dataclass(slots=True)
class RequestNote:
    own_key: str | None  # its cache key as it came: in "abort" mode the engine's is added to
    # These three are set when its first prefill begins.
    standing: Standing | None = None
    weights_version: int | None = None
    unseen_changes: int = 0
    read_stale_kv: bool = False
    has_unverified_load: bool = False
    is_made_up: bool = False  # a decode worker runs it from whatever its slots held
    media_items: list[Any] | None = None  # for a rerun
    # Of its last admission. These ends are those of `FinishedRequest`.
    retractions: int = -1
    hit_end: int = 0
    load_end: int = 0
    prefill_end: int = 0
    replaced_end: int = 0  # of the last stretch that it computed, but for which the prefix cache gave it other slots


class _SessionStart(NamedTuple):
    record: object
    salt: Salt


class PrefillExpectations(NamedTuple):
    digests: torch.Tensor
    tokens: torch.Tensor


def adopted_records(tokens: "array[int]", salt: Salt, step: int) -> torch.Tensor:
    """For KV that has come from elsewhere. It counts as written in `step`, and so by the present weights."""
    saved = records_of(tokens, salt)
    saved[:, 3] |= step << ROW_BITS
    return saved


class ServedRequests:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._notes: WeakKeyDictionary[SglangRequest, RequestNote] = WeakKeyDictionary()
        self._sessions: WeakKeyDictionary[object, _SessionStart] = WeakKeyDictionary()

    def note(self, request: SglangRequest) -> RequestNote:
        if (note := self._notes.get(request)) is None:
            note = self._notes[request] = RequestNote(release.cache_key(request))
        return note

    def own_key(self, request: SglangRequest) -> str | None:
        return self.note(request).own_key

    def begin(self, request: SglangRequest, weights_version: int, unseen_changes: int) -> RequestNote:
        """Its KV is about to be computed, here or elsewhere. Only the first call counts."""
        note = self.note(request)
        if note.weights_version is None:
            note.standing = self._guard.new_standing(release.request_name(request))
            note.weights_version, note.unseen_changes = weights_version, unseen_changes
        return note

    def is_reported(self, request: SglangRequest) -> bool:
        standing = self.note(request).standing
        return standing is not None and standing.is_reported

    def saw_prefill(self, chunks: list[PrefillChunk], weights_version: int, unseen_changes: int) -> list[SglangRequest]:
        """Returns those that have just been admitted."""
        admitted = []
        for request, start, length in chunks:
            note = self.begin(request, weights_version, unseen_changes)
            if note.retractions != release.retractions(request):  # this is the first chunk since it was admitted
                note.retractions = release.retractions(request)
                note.hit_end, note.load_end = max(0, start - release.loaded_tokens(request)), start
                admitted.append(request)
            note.prefill_end = start + length
        return admitted

    def expectations(self, chunks: list[PrefillChunk], decoding: int, device: torch.device) -> PrefillExpectations:
        """The digest of each request's prefix, and its new tokens.

        A mixed batch ends in `decoding` requests. Their digests are carried on the device, and their tokens have not
        reached the host.
        """
        digests, tokens, unknown = array("q"), array("q"), array("q", [-1])
        digest_of_nothing = functools.cache(functools.partial(prefix_digest, ()))  # most requests share their salt
        for request, start, length in chunks:
            own, salt = release.own_tokens(request), self.salt(request)
            digests.append(prefix_digest(own[:start], salt) if start else digest_of_nothing(salt))
            new = own[start : start + length]
            tokens += new + unknown * (length - len(new))
        return PrefillExpectations(*upload([digests + array("q", [0]) * decoding, tokens + unknown * decoding], device))

    def salt(self, request: SglangRequest) -> Salt:
        """Of its records."""
        return self._tenant(request), release.adapter_of(request)

    def _tenant(self, request: SglangRequest) -> Salt:
        # Token ids do not tell embedded prompts apart, and SGLang shares none of their KV.
        name = release.request_name(request) if release.is_embedded(request) else None
        salt = (self.own_key(request), release.cache_salt(request), name)
        if (turn := release.session_record(request)) is None:
            return salt
        # A turn is meant to go on from its session's KV, whatever salt that was begun under.
        session, record = turn
        start = self._sessions.get(session)
        if start is None or start.record is not record:
            start = self._sessions[session] = _SessionStart(record, salt)
        return start.salt
