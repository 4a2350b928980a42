"""Traffic for a live server: an opening of some theme, and then relatives of its requests.

Four of the themes are the paces that `workloads` draws. The others need what only a live server has: a pool whose size
is given, and a cache that is never empty.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from hypothesis import strategies as st

from kvcanary import validation
from kvcanary.engine import Cancel, Step, Submit, Traffic
from kvcanary.serving.traffic import (
    MAX_LENGTH,
    MAX_REQUESTS,
    PROPERTY,
    UNTIL_IDLE,
    Passage,
    ServerTraffic,
    TimedRequest,
)

from .._bounds import as_invalid_argument
from .._engines.sources import Source, drawn
from .._engines.traffic import Clients, Pace, PromptScale, TrafficBounds
from .._saved.registry import saved_as
from .editing import Prompt, cut, fitted

saved_as(PROPERTY)(ServerTraffic)

_SALTS = (None, "0", "1")
_NEW_TOKENS = 6  # the most that an ordinary request asks for. Steps are what a case costs, and not requests
_LONGEST_PROMPT = 1 << 15  # outside a crowd or a flood
_LARGEST_FILLED_POOL = 1 << 22


@dataclass(frozen=True, kw_only=True)
class ServerSize:
    """What traffic must fit. `server_traffic` describes each field."""

    page_size: int
    chunk_size: int
    pool_tokens: int
    max_running: int
    max_seq_len: int
    adapters: int
    reserves_new_tokens: bool

    def __post_init__(self) -> None:
        least = {"page_size": 1, "chunk_size": 1, "pool_tokens": 32, "max_running": 1, "max_seq_len": 16, "adapters": 0}
        for name, lowest in least.items():
            validation.bounded_field(name, getattr(self, name), lowest, 1 << 40)
        validation.flag("reserves_new_tokens", self.reserves_new_tokens)

    @property
    def longest(self) -> int:
        """Of a prompt and its new tokens. Engines keep the last few positions for themselves, as for drafts."""
        room = min(self.max_seq_len, self.pool_tokens * 3 // 4, MAX_LENGTH)
        return room - min(16, room // 4)

    @property
    def fewest_to_fill(self) -> int:
        """How many requests it takes to outgrow the pool."""
        return max(2, -(-self.pool_tokens // (self.longest * 3 // 4)))

    @property
    def can_be_flooded(self) -> bool:
        return self.pool_tokens <= _LARGEST_FILLED_POOL and self.fewest_to_fill <= MAX_REQUESTS // 2

    @property
    def can_be_crowded(self) -> bool:
        return self.can_be_flooded and self.fewest_to_fill <= self.max_running


class _ClientsOfAServer(Clients):
    def _answer_to(self, prompt: tuple[int, ...]) -> tuple[int, ...]:
        """Nobody knows a real model's answer ahead of time. A relative quotes it once it has come."""
        return ()


class _TrafficDraft:
    """Adds requests one by one, and hands out texts that no other request of the traffic has."""

    def __init__(self, size: ServerSize, source: Source) -> None:
        self.size, self.source, self.requests = size, source, list[TimedRequest]()
        self._texts = 1  # text 0 holds the prompts of `Clients`

    def add(self, request: TimedRequest) -> TimedRequest:
        self.requests.append(replace(request, id=len(self.requests)))
        return self.requests[-1]

    def fresh(self, length: int) -> Prompt:
        self._texts += 1
        return (Passage(self._texts, 0, max(1, length)),)

    def adapter(self) -> int | None:
        return self.source.choice((None, None, *range(min(self.size.adapters, 4))))

    def beside_an_edge(self, most: int) -> int:
        """A length from 1 to `most`: mostly at the end of a page or a chunk, or one token off."""
        unit = self.source.choice((self.size.page_size, self.size.page_size, min(self.size.chunk_size, most), 1))
        return max(1, min(most, unit * self.source.integer(1, max(1, most // unit)) + self.source.choice((0, 1, -1))))

    def prompt_limit(self) -> int:
        """A few pages, or else a few chunks."""
        page, chunk = self.size.page_size, min(self.size.chunk_size, _LONGEST_PROMPT // 2)
        few_pages = max(24, 4 * page + 1)
        return min(self.source.choice((few_pages, max(few_pages, 2 * chunk + page + 1))), self.size.longest * 3 // 4)


# Relatives. Each is a request that the cache must tell from an earlier one, or may serve from it in part.


def _repeat(draft: _TrafficDraft, request: TimedRequest) -> TimedRequest:
    return request


def _other_salt(draft: _TrafficDraft, request: TimedRequest) -> TimedRequest:
    return replace(request, salt=draft.source.choice([salt for salt in (0, 1, None) if salt != request.salt]))


def _other_adapter(draft: _TrafficDraft, request: TimedRequest) -> TimedRequest:
    others = [adapter for adapter in (*range(min(draft.size.adapters, 4)), None) if adapter != request.adapter]
    return replace(request, adapter=draft.source.choice(others or [None]))


def _cut_short(draft: _TrafficDraft, request: TimedRequest) -> TimedRequest:
    return replace(request, prompt=cut(request.prompt, 0, draft.beside_an_edge(request.prompt_len)))


def _branch(draft: _TrafficDraft, request: TimedRequest) -> TimedRequest:
    shared = cut(request.prompt, 0, draft.beside_an_edge(request.prompt_len))
    return replace(request, prompt=shared + draft.fresh(draft.beside_an_edge(draft.size.page_size + 3)))


def _one_token_changed(draft: _TrafficDraft, request: TimedRequest) -> TimedRequest:
    """Mostly the first or the last token of a page."""
    prompt, place = request.prompt, draft.beside_an_edge(max(1, request.prompt_len - 1)) - 1
    return replace(request, prompt=cut(prompt, 0, place) + draft.fresh(1) + cut(prompt, place + 1) + draft.fresh(1))


def _other_first_page(draft: _TrafficDraft, request: TimedRequest) -> TimedRequest:
    """Its later pages are the same tokens at the same positions. The new first page is cached before it comes."""
    page = min(draft.size.page_size, request.prompt_len)
    first = draft.fresh(page)
    draft.add(replace(request, prompt=first + draft.fresh(1), new_tokens=1))
    return replace(request, prompt=first + cut(request.prompt, page), wait=UNTIL_IDLE)


def _page_twice(draft: _TrafficDraft, request: TimedRequest) -> TimedRequest:
    """Its later pages are the same tokens at other positions."""
    return replace(request, prompt=cut(request.prompt, 0, draft.size.page_size) + request.prompt)


def _next_turn(draft: _TrafficDraft, request: TimedRequest) -> TimedRequest:
    """It reads the pages that decoding filled."""
    answer = Passage(request.id, 0, draft.requests[request.id].new_tokens, is_answer=True)
    return replace(request, prompt=(*request.prompt, answer, *draft.fresh(draft.source.integer(1, 3))))


def _turns_at_an_edge(draft: _TrafficDraft, request: TimedRequest) -> TimedRequest:
    """Answers that end one token before a page's edge, on it and one token past it, each with a next turn.

    An answer's last token has no KV, so an engine that miscounts here caches a page that it has not filled.
    """
    page = draft.size.page_size
    edge = max(4, request.prompt_len // page * page, page)
    turns = []
    for end in (edge - 1, edge, edge + 1):
        prompt = cut(request.prompt, 0, max(0, end - 4)) + draft.fresh(1)
        first = replace(request, prompt=prompt)
        turns.append(draft.add(replace(first, new_tokens=max(1, end - first.prompt_len))))
    *earlier, last = (_next_turn(draft, replace(turn, new_tokens=1, wait=0)) for turn in turns)
    for turn in earlier:
        draft.add(turn)
    return last


def _sampled(draft: _TrafficDraft, request: TimedRequest) -> TimedRequest:
    return replace(request, samples=draft.source.integer(2, 3), new_tokens=request.new_tokens + 1)


_Relative = Callable[[_TrafficDraft, TimedRequest], TimedRequest]
_RELATIVES: tuple[_Relative, ...] = (
    *(_repeat, _other_salt, _other_adapter, _cut_short, _branch, _one_token_changed, _one_token_changed),
    *(_page_twice, _sampled, _next_turn, _turns_at_an_edge, _other_first_page),
)


def _add_relative(draft: _TrafficDraft, of: TimedRequest, make: _Relative, wait: int) -> TimedRequest:
    plain = TimedRequest(of.id, of.prompt, draft.source.integer(1, 3), wait, of.salt, of.adapter)
    return draft.add(make(draft, plain))


# Themes


def _founder(draft: _TrafficDraft, length: int, new_tokens: int) -> TimedRequest:
    salt = draft.source.choice((None, None, 0))
    return TimedRequest(0, draft.fresh(length), new_tokens, salt=salt, adapter=draft.adapter())


def _family(draft: _TrafficDraft) -> None:
    """One prompt of several pages, whose answer fills its last page, and then every kind of relative at once."""
    page, limit = draft.size.page_size, draft.prompt_limit()
    length = max(limit // 2, limit // page * page - draft.source.choice((2, 1, 0, 3)))
    founder = draft.add(_founder(draft, length, _NEW_TOKENS))
    for number, make in enumerate(_RELATIVES):
        _add_relative(draft, founder, make, 0 if number else UNTIL_IDLE)
    salted = _add_relative(draft, replace(founder, salt=1), _other_salt, 0)
    _add_relative(draft, replace(salted, salt=1), _repeat, 0)


def _hang_ups(draft: _TrafficDraft) -> None:
    """Clients leave while they wait, during the prefill and while decoding. Others share their pages, then or later."""
    source, leaving = draft.source, []
    for _ in range(source.integer(2, 3)):
        request = _founder(draft, draft.beside_an_edge(draft.prompt_limit()), 8 * _NEW_TOKENS)
        tokens = source.choice((1, 0, 2, 3))
        steps = source.integer(0, 1 if tokens else 3)
        leaving.append(draft.add(replace(request, hang_up_tokens=tokens, hang_up_steps=steps)))
        if source.integer(0, 1):
            twin = TimedRequest(0, request.prompt, 2 * _NEW_TOKENS, source.integer(0, 2), request.salt, request.adapter)
            draft.add(twin)
    for request in leaving:
        _add_relative(draft, request, source.choice((_next_turn, _branch, _repeat)), source.choice((UNTIL_IDLE, 0, 2)))


def _long_answers(draft: _TrafficDraft) -> None:
    """They decode across pages, and end at different steps, so that the batch's rows move."""
    source, page = draft.source, draft.size.page_size
    for _ in range(source.integer(2, 4)):
        length = draft.beside_an_edge(source.choice((page + 3, draft.prompt_limit(), _LONGEST_PROMPT)))
        request = _founder(draft, min(length, draft.size.longest), source.integer(2, 16 + min(page, 24)))
        request = replace(request, wait=source.choice((0, 0, 1, 4)), may_stop=not source.integer(0, 3))
        draft.add(replace(request, samples=source.choice((1, 1, 2))))
    for request in list(draft.requests):
        _add_relative(draft, request, _next_turn, 0)


def _crowd_that_fills(draft: _TrafficDraft, count: int, shared: Prompt) -> int:
    """Prompts that take every page of the pool between them. Returns how many tokens the last one has room for.

    The earlier ones need a new page soon after the last has been prefilled. The last has more or less room than they
    have, so it is preempted sometimes at a page's edge and sometimes in mid-page.
    """
    size, source = draft.size, draft.source
    pages = max(0, size.pool_tokens // size.page_size - len(shared))
    for number in range(count):
        share, later = (pages + number) // count * size.page_size, count - 1 - number
        room = later * share // size.chunk_size + source.integer(2, 4) if later else source.integer(1, 12)
        room = min(room, share // 2, size.longest // 8)
        new_tokens = min(size.longest // 4, room + size.pool_tokens // size.chunk_size + source.integer(4, 8))
        draft.add(TimedRequest(0, shared + draft.fresh(share - room), new_tokens))
    return room


def _crowd_that_reserves(draft: _TrafficDraft, count: int, shared: Prompt) -> int:
    """As `_crowd_that_fills`, for a scheduler that admits a request only with room for most of its output.

    SGLang reserves all the new tokens of the requests that it is admitting, and 0.7 of those of running ones. So the
    last request comes once the others are running.
    """
    size = draft.size
    share = (size.pool_tokens - len(shared) * size.page_size) // count
    new_tokens = max(2, min(share * 3 // 5, size.longest // 4, draft.source.integer(48, 64) + 16 * size.page_size))
    # With a whole page to spare for each, they would all fit. With none, the last may not be admitted.
    room = round(new_tokens * (0.7 + 0.6 / count)) + 1 + draft.source.integer(1, size.page_size)
    for number in range(count):
        wait = size.pool_tokens // size.chunk_size + 2 if number == count - 1 else 0
        draft.add(TimedRequest(0, shared + draft.fresh(share - room), new_tokens, wait, steers_from_eos=True))
    return room


def _crowd(draft: _TrafficDraft) -> None:
    """Requests that only just fit together, and then grow, so that some are preempted."""
    size, source = draft.size, draft.source
    fewest = max(size.fewest_to_fill, min(size.max_running, 5) if size.reserves_new_tokens else 0)
    count = source.integer(fewest, min(size.max_running, fewest + 2))
    shared = draft.fresh(size.page_size) if source.integer(0, 1) else ()
    room = (_crowd_that_reserves if size.reserves_new_tokens else _crowd_that_fills)(draft, count, shared)
    last = draft.requests.pop()
    if not source.integer(0, 3):  # it is the first to be preempted, and leaves while it waits
        last = replace(last, hang_up_tokens=room, hang_up_steps=source.integer(1, 5))
    draft.add(last)
    latecomer = TimedRequest(0, draft.fresh(size.pool_tokens // count // 2), 2, wait=1)
    draft.add(latecomer)  # it takes the pages that a preempted one left
    for request in draft.requests[count - 2 : count]:
        _add_relative(draft, request, _next_turn, 0)


def _flood(draft: _TrafficDraft) -> None:
    """A prompt is cached, pushed out in part or whole by others, and asked for again."""
    size, source = draft.size, draft.source
    founder = draft.add(_founder(draft, draft.prompt_limit(), 2))
    _add_relative(draft, founder, _branch, UNTIL_IDLE)
    tokens = size.pool_tokens - source.choice((0, founder.prompt_len // 2))
    for number in range(size.fewest_to_fill):
        draft.add(TimedRequest(0, draft.fresh(tokens // size.fewest_to_fill), wait=0 if number else UNTIL_IDLE))
    _add_relative(draft, founder, _repeat, source.choice((UNTIL_IDLE, 0)))
    _add_relative(draft, founder, _branch, source.choice((UNTIL_IDLE, 0)))


def _as_in_a_workload(pace: Pace, draft: _TrafficDraft) -> None:
    size, longest = draft.size, draft.prompt_limit()
    bounds = TrafficBounds(
        min_requests=3,
        max_requests=10,
        max_new_tokens=_NEW_TOKENS,
        max_samples=3,
        vocab_size=2 * longest + 64,  # a token is a position in text 0, so none may wrap around
        salts=_SALTS,
        cancels=True,
        early_stops=True,
        in_flight=False,  # a live server's forwards nearly always are
    )
    clients = _ClientsOfAServer(bounds, PromptScale(size.page_size, size.chunk_size, longest), pace, draft.source)
    for request in _timed(clients.traffic(draft.source)):
        draft.add(replace(request, adapter=draft.adapter()))


def _timed(traffic: Traffic) -> list[TimedRequest]:
    requests: dict[int, TimedRequest] = {}
    sent_at: dict[int, int] = {}
    now = 0
    for event in traffic.events:
        if isinstance(event, Step):
            now += event.count
        elif isinstance(event, Cancel):
            requests[event.id] = replace(requests[event.id], hang_up_tokens=0, hang_up_steps=now - sent_at[event.id])
        elif isinstance(event, Submit):
            request = event.request
            requests[request.id] = TimedRequest(
                request.id,
                _as_passages(request.prompt),
                request.max_new_tokens,
                wait=now - max(sent_at.values(), default=0),
                salt=None if request.salt is None else int(request.salt),
                samples=request.samples,
                may_stop=request.stop_after is not None,
            )
            sent_at[request.id] = now
    return list(requests.values())


def _as_passages(tokens: tuple[int, ...]) -> Prompt:
    starts = [index for index, token in enumerate(tokens) if index == 0 or token != tokens[index - 1] + 1]
    return tuple(
        Passage(0, tokens[start], end - start) for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True)
    )


# A campaign takes them in turn, so those that reach most come first.
THEMES: dict[str, Callable[[_TrafficDraft], None]] = {
    "family": _family,
    "hang-ups": _hang_ups,
    "crowd": _crowd,
    "mixed": partial(_as_in_a_workload, "mixed"),
    "flood": _flood,
    "long answers": _long_answers,
    "squeeze": partial(_as_in_a_workload, "squeeze"),
    "queue": partial(_as_in_a_workload, "queue"),
    "rush": partial(_as_in_a_workload, "rush"),
}
FILL_THE_POOL = ("crowd", "flood")


def themes_for(size: ServerSize) -> list[str]:
    is_possible = {"crowd": size.can_be_crowded, "flood": size.can_be_flooded}
    return [theme for theme in THEMES if is_possible.get(theme, True)]


def draw_traffic(size: ServerSize, source: Source, theme: str | None = None) -> ServerTraffic:
    draft = _TrafficDraft(size, source)
    THEMES[theme or source.choice(themes_for(size))](draft)
    for _ in range(source.integer(0, 3)):
        wait = source.choice((0, 0, 1, UNTIL_IDLE))
        _add_relative(draft, source.choice(draft.requests), source.choice(_RELATIVES), wait)
    return fitted(ServerTraffic(tuple(draft.requests), source.integer(0, 2**32 - 1)), size.longest)


def server_traffic(
    *,
    page_size: int = 16,
    chunk_size: int = 64,
    pool_tokens: int = 512,
    max_running: int = 4,
    max_seq_len: int = 256,
    adapters: int = 0,
    reserves_new_tokens: bool = False,
) -> st.SearchStrategy[ServerTraffic]:
    """Timed requests for a live server of this size, as `kvcanary fuzz --server` draws them. `check_server` sends one.

    Args:
        page_size: The tokens in a page of the prefix cache.
        chunk_size: The most new tokens in one forward.
        pool_tokens: How many tokens the KV pool holds.
        max_running: The most requests in one forward.
        max_seq_len: The longest prompt, with its new tokens.
        adapters: How many LoRA adapters the server has.
        reserves_new_tokens: Whether its scheduler admits a request only with room for most of its output, as SGLang's
            does. It takes other traffic to make such a one preempt.
    """
    given = dict(locals())
    with as_invalid_argument():
        return drawn(partial(draw_traffic, ServerSize(**given)))
