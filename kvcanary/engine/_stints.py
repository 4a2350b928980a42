"""Works out which of the workload's requests each row of each forward was, from its tokens and its digest.

A stint is one sequence's run of forwards, from its admission until it ends or is preempted. Requests whose tokens
agree so far cannot always be told apart. A stint then has them all or, rarely, the wrong one of them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from ..digest import anchor
from ._rows import WORD, contents, link
from ._trace import Observer, Trace, Work
from ._workloads import Cancel, Request


@dataclass(eq=False)
class Stint:
    requests: list[Request]  # that it may be
    first: Work
    last: Work
    sure: bool  # its tokens are one of those requests', and it does not continue another stint

    @property
    def name(self) -> str:
        ids = " or ".join(str(request.id) for request in self.requests)
        return f"request {ids}" if ids else f"row {self.last.row.number}"

    def may_be_complete(self, request: Request) -> bool:
        return self.last.row.end >= len(request.prompt) + (request.stop_after or request.max_new_tokens) - 1


@lru_cache(maxsize=256)
def _gain(tokens: tuple[int, ...]) -> int:
    return sum(map(link, contents(tokens, 0)))


@lru_cache(maxsize=256)
def _anchor(salt: str | None) -> int:
    return anchor(salt) & WORD


def fits(request: Request, work: Work) -> bool:
    known = request.prompt[work.row.start : work.row.end]
    return work.row.start < request.max_len and known == tuple(work.row.tokens[: len(known)])


def outnumber_their_samples(stints: Iterable[Stint]) -> bool:
    """Whether some request must have begun again."""
    groups = Counter(frozenset(stint.requests) for stint in stints)
    return any(
        sum(count for other, count in groups.items() if other <= group) > sum(each.samples for each in group)
        for group in groups
    )


class Stints:
    """Those that one canary saw."""

    def __init__(self, trace: Trace, observer: Observer) -> None:
        self.all: list[Stint] = []
        self.of: dict[Work, Stint] = {}
        self._submitted = [trace.requests(event) for event in range(len(trace.events))]
        self._cancelled = {
            event.id: i for i, event in reversed([*enumerate(trace.events)]) if isinstance(event, Cancel)
        }
        self._anchors = {_anchor(request.salt) for request in trace.requests()} | {_anchor(None)}
        self._before: dict[int, int] = {}  # for each chain that was written, the one before it
        self._open: dict[int, list[Stint]] = defaultdict(list)  # by each chain that their next forward may start from
        same: dict[tuple[int, int, int], Stint] = {}  # a row comes once for each layer group
        for work in observer.entries:
            if isinstance(work, Work) and work.moment.event >= 0:
                if not work.row.start:
                    self._anchors.add(work.chains[0])
                if work.writes:
                    self._before.update(zip(work.chains[1:], work.chains, strict=False))
                if (key := (work.moment.forward, work.row.number, work.row.start)) not in same:
                    same[key] = self._follow(work)
                self.of[work] = same[key]
        self._narrow()

    def computed(self, request: Request) -> bool:
        """Whether some forward wrote the last token of this prompt, after all the others."""
        return any(origin + _gain(request.prompt) & WORD in self._before for origin in self._anchors)

    def _follow(self, work: Work) -> Stint:
        submitted, stint = self._submitted[work.moment.event], self._continued(work)
        if stint is None:
            fitting = [each for each in submitted if fits(each, work) and self._is_wanted(each, work)]
            fitting = [each for each in fitting if self._has_got_so_far(each, work)] or fitting
            matching = self._matching(fitting, work)
            stint = Stint(matching or fitting, work, work, sure=bool(matching))
        else:
            own = [each for each in stint.requests if fits(each, work)]
            # A cache hit that ends just where another request has got to looks like that request's next forward.
            prompts = [each for each in submitted if work.row.start < len(each.prompt) and fits(each, work)]
            rivals = [each for each in prompts if all(each.prompt != other.prompt for other in stint.requests)]
            if rivals := self._matching([each for each in rivals if self._is_wanted(each, work)], work):
                going = [each for each in own if self._is_wanted(each, work) and not stint.may_be_complete(each)]
                stint = Stint(sorted(going + rivals, key=submitted.index), work, work, sure=not going)
            elif any(map(stint.may_be_complete, stint.requests)) and any(each in prompts for each in own):
                stint = Stint([each for each in own if not stint.may_be_complete(each)] or own, work, work, sure=False)
            else:
                stint.requests, stint.last = own, work
        if stint.first is work:
            self.all.append(stint)
        # Past the prompt, tokens may be drafts, and be rolled back.
        prompt = min((len(request.prompt) for request in stint.requests), default=0)
        for chain in work.chains[max(0, min(prompt - work.row.start, len(work.row.tokens))) :]:
            self._open[chain].append(stint)
        return stint

    def _is_wanted(self, request: Request, work: Work) -> bool:
        return self._cancelled.get(request.id, work.moment.event + 1) > work.moment.event

    def _has_got_so_far(self, request: Request, work: Work) -> bool:
        """Past its prompt, a request can only begin with tokens that it has sampled before."""
        end = work.row.end
        return end <= len(request.prompt) or any(request in s.requests and s.last.row.end >= end - 1 for s in self.all)

    def _continued(self, work: Work) -> Stint | None:
        """Of stints with equal tokens so far, the one with the same pages."""
        row = work.row
        stints = [
            stint
            for stint in self._open.get(work.chains[0], ())
            if stint.last.moment.forward < work.moment.forward
            and stint.last.row.start <= row.start <= stint.last.row.end
            and (not stint.requests or any(fits(each, work) for each in stint.requests))
        ]
        if len(stints) < 2:
            return stints[0] if stints else None
        column = slice(max(0, row.start - 1) // row.page_size, -(-row.start // row.page_size))
        return min(
            stints, key=lambda each: (each.last.row.pages[column] != row.pages[column], -each.last.moment.forward)
        )

    def _matching(self, requests: list[Request], work: Work) -> list[Request]:
        """Those whose tokens lead to the work's chain: from their own salt, or else from any that the engine uses."""
        origins = []
        for request in requests:
            chain = work.chains[0]
            for _ in range(work.row.start - len(request.prompt)):
                chain = self._before.get(chain, 0)
            origins.append((request, chain - _gain(request.prompt[: work.row.start]) & WORD))
        salted = [request for request, origin in origins if origin == _anchor(request.salt)]
        return salted or [request for request, origin in origins if origin in self._anchors]

    def _narrow(self) -> None:
        """Rule out requests that other stints account for."""
        for stint in self.all:
            if stint.sure and len(stint.requests) > 1:
                left = [each for each in stint.requests if self._accounted_for(each, stint) < each.samples]
                stint.requests = left or stint.requests

    def _accounted_for(self, request: Request, stint: Stint) -> int:
        """How many samples of the request had ended elsewhere, or were running there, when this stint began."""
        began = stint.first.moment.forward
        return sum(
            other.sure
            and other.requests == [request]
            and other.first.moment.forward <= began
            and (other.last.moment.forward >= began or other.may_be_complete(request))
            for other in self.all
        )
