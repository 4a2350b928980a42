"""Cuts, joins and simplifies a server's traffic."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from kvcanary.serving.traffic import MAX_LENGTH, UNTIL_IDLE, VOCAB_SIZE, Passage, ServerTraffic, TimedRequest

Prompt = tuple[Passage, ...]


def cut(prompt: Prompt, start: int, end: int = MAX_LENGTH) -> Prompt:
    """Its tokens from `start` to `end`, as a slice would give them."""
    passages, position = [], 0
    for passage in prompt:
        first, last = max(start - position, 0), min(end - position, passage.length)
        if first < last:
            passages.append(replace(passage, start=passage.start + first, length=last - first))
        position += passage.length
    return tuple(passages)


def fitted(traffic: ServerTraffic, longest: int) -> ServerTraffic:
    """With no request over `longest` tokens. One that is too long keeps at least a quarter of them for its output."""

    def fit(request: TimedRequest) -> TimedRequest:
        new_tokens = min(request.new_tokens, max(longest - request.prompt_len, longest // 4))
        return replace(request, prompt=cut(request.prompt, 0, longest - new_tokens), new_tokens=new_tokens)

    return replace(traffic, requests=tuple(map(fit, traffic.requests)))


def joined(parts: Sequence[ServerTraffic]) -> ServerTraffic:
    """Each part begins when the one before it has been answered, and shares no text with it."""
    requests: list[TimedRequest] = []
    first_text = 0
    for part in parts:
        ids = {request.id: len(requests) + index for index, request in enumerate(part.requests)}
        for index, request in enumerate(part.requests):
            prompt = tuple(
                replace(each, text=ids[each.text] if each.is_answer else first_text + each.text)
                for each in request.prompt
            )
            wait = request.wait if index else UNTIL_IDLE
            requests.append(replace(request, id=ids[request.id], prompt=prompt, wait=wait))
        last_text = max(each.text for request in requests for each in request.prompt if not each.is_answer)
        first_text = (last_text // VOCAB_SIZE + 1) * VOCAB_SIZE
    return ServerTraffic(tuple(requests), parts[-1].seed)


def _without(traffic: ServerTraffic, dropped: Sequence[TimedRequest]) -> ServerTraffic:
    """The next request inherits a dropped one's wait, so that those on either side stay as far apart."""
    ids, kept, owed = {request.id for request in dropped}, list[TimedRequest](), 0
    for request in traffic.requests:
        owed = min(UNTIL_IDLE, owed + request.wait) if kept else 0
        if request.id not in ids:
            prompt = tuple(each for each in request.prompt if not (each.is_answer and each.text in ids))
            kept.append(replace(request, prompt=prompt, wait=owed))
            owed = 0
    return replace(traffic, requests=tuple(kept))


def _plainer(request: TimedRequest, page_size: int) -> dict[str, dict[str, Any]]:
    """Changes to its fields, by names that mean the same for every request."""
    length = request.prompt_len
    half = max(1, length - max(page_size, length // 2 // page_size * page_size))  # its last page stays as full
    return {
        "stays": {"hang_up_tokens": None, "hang_up_steps": 0, "may_stop": False},
        "one sample": {"samples": 1},
        "no adapter": {"adapter": None},
        "no salt": {"salt": None},
        "alone": {"wait": UNTIL_IDLE},
        "one new token": {"new_tokens": 1},
        "half the prompt": {"prompt": cut(request.prompt, 0, half)},
        "half the new tokens": {"new_tokens": -(-request.new_tokens // 2)},
        "a page less": {"prompt": cut(request.prompt, 0, max(1, length - page_size))},
    }


def _candidates(traffic: ServerTraffic, page_size: int) -> Iterator[ServerTraffic]:
    requests, size = traffic.requests, len(traffic.requests)
    while size > 1:
        size = -(-size // 2)
        for start in reversed(
            range(0, len(requests), size)
        ):  # what comes after a fault is the likeliest to be needless
            yield _without(traffic, requests[start : start + size])
    changes = [_plainer(request, page_size) for request in requests]
    for own in changes[:1]:
        own["alone"] = {}  # the first waits for nothing
    everyone = range(len(requests))
    for chosen in (everyone, *([index] for index in everyone if len(requests) > 1)):
        for name in changes[0]:
            changed = [replace(each, **changes[i][name]) if i in chosen else each for i, each in enumerate(requests)]
            yield replace(traffic, requests=tuple(changed))


def simpler_traffic(traffic: ServerTraffic, page_size: int) -> Iterator[ServerTraffic]:
    """The boldest first. Each try takes a server many steps, so there are few."""
    offered = {traffic}
    for candidate in _candidates(traffic, page_size):
        if candidate not in offered:
            offered.add(candidate)
            yield candidate
