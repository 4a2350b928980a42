"""Turns the recorded requests into a case for `kvcanary replay --server`, which holds their shape and nothing else.

A prompt becomes passages of made-up texts, and a salt or an adapter becomes a number in the order of its first use.
Two prompts share passages only as far as the engine's prefix cache tells its clients anyway: whole pages under one
salt, or the hit that the engine really gave. So the case answers no guess at a prompt that the server would not.
"""

import bisect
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
_TOKEN = np.dtype(np.uint32)


class _CommonOpening(NamedTuple):
    length: int
    source: int  # the number of the earlier request that has it too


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


def _cut(passages: Sequence[Passage], length: int) -> list[Passage]:
    kept = []
    for passage in passages[:_MOST_SHARED_PASSAGES]:
        if length > 0:
            kept.append(passage if passage.length <= length else replace(passage, length=length))
        length -= passage.length
    return kept


def _prompts(requests: Sequence[RecordedRequest], page_size: int) -> list[list[Passage]]:
    of_anyone, by_salt = _EarlierPrompts(), defaultdict[Hashable, _EarlierPrompts](_EarlierPrompts)
    prompts: list[list[Passage]] = []
    for number, request in enumerate(requests):
        tokens = np.array(request.prompt[: request.prompt_length], np.int64).astype(_TOKEN).tobytes()
        with_its_tenant, with_anyone = by_salt[request.salt].add(tokens, number), of_anyone.add(tokens, number)
        hit = min(request.first_hit_end, request.prompt_length)
        if min(hit, with_anyone.length) > with_its_tenant.length:  # the engine has mixed tenants up
            shared, source = min(hit, with_anyone.length), with_anyone.source
        else:
            length, source = with_its_tenant
            shared = max(length // page_size * page_size, min(hit, length))
        passages = _cut(prompts[source], shared) if shared else []
        position, earlier = sum(each.length for each in passages), requests[source]
        # A hit that goes past the whole of an earlier prompt is on its answer, as in the next turn of a chat.
        if 0 < position == earlier.prompt_length < hit and earlier.new_tokens:
            passages.append(Passage(source, 0, min(hit - position, earlier.new_tokens), is_answer=True))
            position += passages[-1].length
        if (rest := max(1, request.prompt_length) - position) > 0:
            passages.append(Passage(number, position, rest))
        prompts.append(passages)
    return prompts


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


def shape_of(requests: Sequence[RecordedRequest], page_size: int, step: int) -> ServerTraffic:
    """Each request's id is its place among `requests`. `step` is the present one."""
    prompts = _prompts(requests, page_size)
    salts, adapters = _numbered([each.salt for each in requests]), _numbered([each.adapter for each in requests])
    timed = (
        TimedRequest(
            id=number,
            prompt=tuple(prompts[number]),
            new_tokens=_new_tokens(request, step),
            wait=_wait(requests[number - 1], request) if number else 0,
            salt=salts[number],
            adapter=adapters[number],
            hang_up_tokens=request.new_tokens if request.was_cancelled else None,
            # With no token to wait for, the client must at least let it begin.
            hang_up_steps=max(1, request.prefill_steps) if request.was_cancelled and not request.new_tokens else 0,
        )
        for number, request in enumerate(requests)
    )
    return ServerTraffic(tuple(timed))
