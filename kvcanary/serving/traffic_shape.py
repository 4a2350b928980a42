"""Turns the recorded requests into a case for `kvcanary replay --server`, which holds their shape and nothing else.

A prompt becomes passages of made-up texts, and a salt or an adapter becomes a number in the order of its first use.
Two prompts share passages in whole pages under one salt, or as far as the hit that the engine really gave, which its
client can see too. Only the incident's reader shares any with another salt. So someone who sent requests of their own
cannot work another prompt out token by token.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .recorder import RecordedRequest
from .traffic import MAX_TOKENS, UNTIL_IDLE, Passage, ServerTraffic, TimedRequest

# Together these keep the file below the size that a saved case may have.
_MOST_REQUESTS, _MOST_SHARED_PASSAGES = 2048, 64
_STEPS_TO_SPARE = 8  # for which a request that had not run to its end goes on
_LEAST_PAGE = 16  # tokens. Smaller pages are taken several at a time
_TOKEN = np.dtype(np.uint32)


class _CommonOpening(NamedTuple):
    length: int
    source: int  # the number of the earlier request that has it too


class _ShapedPrompt(NamedTuple):
    request: RecordedRequest
    tokens: bytes
    passages: list[Passage]


class _EarlierPrompts:
    """They are kept sorted, so the one that shares most with a new prompt is next to it."""

    def __init__(self) -> None:
        self._sorted: list[tuple[bytes, int]] = []

    def add(self, prompt: bytes, number: int) -> _CommonOpening:
        """Returns the longest that it has with an earlier one."""
        place = bisect.bisect(self._sorted, (prompt, number))
        neighbours = self._sorted[max(0, place - 1) : place + 1]
        self._sorted.insert(place, (prompt, number))
        openings = [_CommonOpening(_shared_tokens(prompt, other), source) for other, source in neighbours]
        return max(openings, default=_CommonOpening(0, 0))


def _shared_tokens(first: bytes, second: bytes) -> int:
    length = min(len(first), len(second)) // _TOKEN.itemsize
    differs = np.frombuffer(first, _TOKEN, length) != np.frombuffer(second, _TOKEN, length)
    return int(differs.argmax()) if differs.any() else length


def _part(passages: Sequence[Passage], start: int, length: int) -> list[Passage]:
    """The passages of those positions of a prompt."""
    part, position = [], 0
    for passage in passages:
        first, end = max(start, position), min(start + length, position + passage.length)
        if first < end:
            part.append(replace(passage, start=passage.start + first - position, length=end - first))
        position += passage.length
    return part


def _length(passages: Sequence[Passage]) -> int:
    return sum(passage.length for passage in passages)


class _PromptShapes:
    """Give it the requests in order. `writer` is the place among them of the incident's writer."""

    def __init__(self, page_size: int, writer: int | None) -> None:
        self._writer = writer
        self._page_size = page_size * -(-_LEAST_PAGE // page_size)
        self._of_anyone, self._by_salt = _EarlierPrompts(), defaultdict[Hashable, _EarlierPrompts](_EarlierPrompts)
        self._earlier: list[_ShapedPrompt] = []

    def add(self, request: RecordedRequest, is_reader: bool) -> list[Passage]:
        tokens = np.array(request.prompt[: request.prompt_length], np.int64).astype(_TOKEN).tobytes()
        hit = min(request.first_hit_end, request.prompt_length)
        passages = self._shared_prefix(request, tokens, hit, is_reader)
        if is_reader:
            passages += self._pages_from_elsewhere(request, tokens, _length(passages), hit)
        del passages[_MOST_SHARED_PASSAGES:]
        if (position := _length(passages)) < (end := max(1, request.prompt_length)):
            passages.append(Passage(len(self._earlier), position, end - position))
        self._earlier.append(_ShapedPrompt(request, tokens, passages))
        return passages

    def _shared_prefix(self, request: RecordedRequest, tokens: bytes, hit: int, is_reader: bool) -> list[Passage]:
        number = len(self._earlier)
        own, anyones = self._by_salt[request.salt].add(tokens, number), self._of_anyone.add(tokens, number)
        # Any other request's hit may be on its tenant's own prompt, which is no longer recorded.
        if is_reader and (length := self._within_the_hit(anyones, hit)) > own.length:  # tenants have been mixed up
            source = self._writer_if_it_has(tokens, length, otherwise=anyones.source)
        else:
            length, source = max(self._whole_pages(own.length), self._within_the_hit(own, hit)), own.source
        if not length:
            return []
        earlier = self._earlier[source]
        passages = _part(earlier.passages, 0, length)
        # A hit that goes past the whole of an earlier prompt is on its answer, as in the next turn of a chat.
        if length == earlier.request.prompt_length < hit and earlier.request.new_tokens:
            passages.append(Passage(source, 0, min(hit - length, earlier.request.new_tokens), is_answer=True))
        return passages

    def _within_the_hit(self, opening: _CommonOpening, hit: int) -> int:
        """A hit that goes further was on another prompt, and so does not show where these two part."""
        if opening.length >= hit:
            return hit
        is_all_of_it = opening.length and opening.length == self._earlier[opening.source].request.prompt_length
        return opening.length if is_all_of_it else self._whole_pages(opening.length)

    def _whole_pages(self, length: int) -> int:
        return length - length % self._page_size

    def _writer_if_it_has(self, tokens: bytes, length: int, otherwise: int) -> int:
        """Several tenants may have sent these tokens, and the fault may need the one whose KV was hit."""
        if self._writer is None or self._writer >= len(self._earlier):
            return otherwise
        return self._writer if _shared_tokens(tokens, self._earlier[self._writer].tokens) >= length else otherwise

    def _pages_from_elsewhere(self, request: RecordedRequest, tokens: bytes, start: int, hit: int) -> list[Passage]:
        """A key that leaves out what came before a page gives a hit on equal tokens after another prefix."""
        passages: list[Passage] = []
        page_bytes = self._page_size * _TOKEN.itemsize
        while start + self._page_size <= hit and len(passages) < _MOST_SHARED_PASSAGES:
            rest = tokens[start * _TOKEN.itemsize : hit * _TOKEN.itemsize]
            tenants = (each for each in reversed(self._earlier) if each.request.salt == request.salt)
            places = ((each, each.tokens.find(rest[:page_bytes])) for each in tenants)
            found = next(((each, at) for each, at in places if at >= 0 and at % _TOKEN.itemsize == 0), None)
            if found is None:
                break
            earlier, at = found
            length = _shared_tokens(rest, earlier.tokens[at:]) // self._page_size * self._page_size
            passages += _part(earlier.passages, at // _TOKEN.itemsize, length)
            start += length
        # A prompt cannot begin with an answer, and the engine's own answer would not hold those tokens again.
        return list(itertools.takewhile(lambda passage: not passage.is_answer, passages))


def _wait(before: RecordedRequest, request: RecordedRequest) -> int:
    if request.came_alone:
        return UNTIL_IDLE
    return min(max(0, request.first_step - before.first_step), UNTIL_IDLE)


def _new_tokens(request: RecordedRequest, step: int) -> int:
    """A request that was cancelled must still be running when its client hangs up."""
    if request.new_tokens is None:
        needed = max(0, step - request.first_step) + _STEPS_TO_SPARE
    else:
        needed = request.new_tokens + _STEPS_TO_SPARE * request.was_cancelled
    return max(1, min(needed, request.most_new_tokens or needed))


def _numbered(values: Sequence[Hashable]) -> list[int | None]:
    numbers: dict[Hashable, int] = {}
    return [None if value is None else numbers.setdefault(value, len(numbers)) for value in values]


def latest_that_fit(requests: Sequence[RecordedRequest]) -> list[RecordedRequest]:
    """As many of the last as one case holds."""
    kept, tokens = [], 0
    for request in reversed(requests[-_MOST_REQUESTS:]):
        if (tokens := tokens + max(1, request.prompt_length)) > MAX_TOKENS:
            break
        kept.append(request)
    return kept[::-1]


def shape_of(
    requests: Sequence[RecordedRequest], page_size: int, step: int, reader: int | None = None, writer: int | None = None
) -> ServerTraffic:
    """Each request's id is its place among `requests`. `step` is the present one, and the last two are such places."""
    shapes = _PromptShapes(page_size, writer)
    prompts = [shapes.add(request, number == reader) for number, request in enumerate(requests)]
    # SGLang keeps room for the whole of a request that ignores the end of text, and so would preempt none.
    steers_from_eos = any(request.preemptions for request in requests)
    salts, adapters = _numbered([each.salt for each in requests]), _numbered([each.adapter for each in requests])
    timed = (
        TimedRequest(
            id=number,
            prompt=tuple(prompts[number]),
            new_tokens=_new_tokens(request, step),
            wait=_wait(requests[number - 1], request) if number else 0,
            salt=salts[number],
            adapter=adapters[number],
            steers_from_eos=steers_from_eos,
            hang_up_tokens=request.new_tokens if request.was_cancelled else None,
            # With no token to wait for, the client must at least let it begin.
            hang_up_steps=max(1, request.prefill_steps) if request.was_cancelled and not request.new_tokens else 0,
        )
        for number, request in enumerate(requests)
    )
    return ServerTraffic(tuple(timed))
