"""Chooses which finished requests are recomputed, and keeps the queue of their reruns.

It uses no clock and no randomness, so that schedulers which run in lockstep on several ranks decide alike.
"""

import itertools
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from ..requests import FinishedRequest, RequestId
from ..status_files import ABANDONED_SUSPECTS, NOISY_SUSPECTS, STILL_WAITING, UNSETTLED_SUSPECTS

# The default budget, in tokens of prefill. The opening allowance covers a test-sized run whole.
OPENING_TOKENS = 1 << 17
_LEAST_OPENING_COST = 32  # so that the allowance also bounds the number of requests
_DEFAULT_SHARE = 0.0025
# However few tokens it has, a served forward takes at least as long as the first number of them would. A rerun, which
# runs outside the engine's graphs and is waited for, takes at most as long as the second.
_FORWARD_COST, _RERUN_COST = 128, 2048
_TOKEN_COST = 3  # each token of a rerun is prefilled, sketched twice, and compared on the host

# Once there is budget, this many requests are passed over, in the hope of one that took a new or a risky path.
_PATIENCE_WITH_RISKY, _PATIENCE_WITH_PLAIN = 4, 16

# A busy engine makes time for reruns when this many tokens wait, or the oldest has waited this many forwards.
_DUE_TOKENS, _DUE_FORWARDS = 8192, 1024
# No request is chosen while this many tokens wait. It bounds the memory that their sketches take on the host.
MAX_WAITING_TOKENS = 1 << 19

_CONTROL_CHUNKS = 4


class Stage(IntEnum):
    """The reruns of one request, in order. Only a suspect gets the last two."""

    FRESH = 0  # in as few forwards as the engine allows
    CONTROL = 1  # in a few chunks
    COARSE = 2  # in the same chunks, with its KV rounded more coarsely after each


class Verdict(IntEnum):
    """What one rank makes of a rerun. Of several ranks' verdicts, the highest holds."""

    NOT_COMPARED = 0
    AGREES = 1
    TOO_NOISY = 2  # it is far off, and so are its reruns from each other
    SUSPECT = 3
    CONFIRMED = 4  # and that rank has reported it


class Ticket(NamedTuple):
    """What an auditor is told of a chosen request. It holds no token."""

    number: int
    request_id: RequestId
    stretches: tuple[tuple[str, int, int], ...]  # each a `Stretch`
    has_media: bool


@dataclass(frozen=True, eq=False)
class Rerun:
    """An order to prefill all of `request.tokens` from nothing."""

    number: int  # its ticket's
    request: FinishedRequest
    stage: Stage
    chosen_at: int  # in forwards

    @property
    def chunk_size(self) -> int | None:
        """The most tokens of it in one forward, or None for no limit. An engine may round this, if always alike."""
        return None if self.stage is Stage.FRESH else max(2, -(-len(self.request.tokens) // _CONTROL_CHUNKS))

    @property
    def coarsens(self) -> bool:
        """Whether to call `Auditor.coarsen` after each of its forwards."""
        return self.stage is Stage.COARSE


class Planner:
    """`share` is the option `recompute`. Each `forwards` is how many the engine has served so far."""

    def __init__(self, share: float | None) -> None:
        self._share = share
        self._opening_left = OPENING_TOKENS if share is None else 0
        self._credit = 0.0  # in tokens. A long request may overdraw it, or it would never be chosen
        self._forwards = self._passed_over = self._waiting_tokens = 0
        self._paths_chosen: set[frozenset[str]] = set()
        self._queue: deque[Rerun] = deque()
        self._suspects: set[int] = set()  # by number, whether they wait or run
        self._numbers = itertools.count()
        self._totals = Counter(
            requests_recomputed=0, tokens_recomputed=0, requests_not_recomputed=0, tokens_not_recomputed=0
        )
        self._causes: Counter[str] = Counter()

    def __len__(self) -> int:
        """How many reruns wait."""
        return len(self._queue)

    # Choosing

    def offer(self, request: FinishedRequest, forwards: int = 0) -> Ticket | None:
        """Call it for each finished request that could be recomputed. If it is chosen, its tokens must not change."""
        if not len(request.tokens):
            return None
        self._earn(request, forwards)
        if self._waiting_tokens >= MAX_WAITING_TOKENS:
            self.skip(len(request.tokens), "while too many waited")
            return None
        if not self._pay_for(request):
            self.skip(len(request.tokens), "beyond the share" if self._share != 0 else "since recompute is 0")
            return None
        self._paths_chosen.add(request.risky_paths())
        rerun = Rerun(next(self._numbers), request, Stage.FRESH, forwards)
        self._queue.insert(self._place_for(request), rerun)
        self._waiting_tokens += len(request.tokens)
        self._count(request, "not_recomputed", 1)
        stretches = tuple((each.origin, each.start, each.end) for each in request.stretches())
        return Ticket(rerun.number, request.id, stretches, request.stand_ins is not None)

    def skip(self, tokens: int, cause: str) -> None:
        """Count a finished request that is not recomputed. `cause` follows a number, as in "3 with beams"."""
        self._totals["requests_not_recomputed"] += 1
        self._totals["tokens_not_recomputed"] += tokens
        self._causes[cause] += 1

    def _place_for(self, request: FinishedRequest) -> int:
        """One with an unverified load goes ahead of all but its like, and the suspects."""
        if request.has_unverified_load:
            for place, waiting in enumerate(self._queue):
                if waiting.stage is Stage.FRESH and not waiting.request.has_unverified_load:
                    return place
        return len(self._queue)

    def _earn(self, request: FinishedRequest, forwards: int) -> None:
        if self._share is not None:
            self._credit += self._share * len(request.tokens)
            return
        computed = len(request.tokens) - min(max(request.hit_end, request.load_end), len(request.tokens))
        self._credit += _DEFAULT_SHARE * (computed + _FORWARD_COST * max(0, forwards - self._forwards))
        self._forwards = forwards

    def _pay_for(self, request: FinishedRequest) -> bool:
        if self._opening_left > 0:
            self._opening_left -= max(len(request.tokens), _LEAST_OPENING_COST)
            return True
        if self._share == 1:
            return True
        # These may borrow, so the others get only the budget that they leave.
        if request.has_unverified_load and self._share != 0 and self._credit > -self._cost_of(request):
            self._credit -= self._cost_of(request)
            return True
        if self._credit <= 0:
            return False
        if self._passed_over < self._patience_with(request):
            self._passed_over += 1
            return False
        self._credit -= self._cost_of(request)
        self._passed_over = 0
        return True

    def _patience_with(self, request: FinishedRequest) -> int:
        paths = request.risky_paths()
        if paths not in self._paths_chosen or self._credit >= 2 * self._cost_of(request):
            return 0
        return _PATIENCE_WITH_RISKY if paths else _PATIENCE_WITH_PLAIN

    def _cost_of(self, request: FinishedRequest, forwards: int = 1) -> int:
        """A share that the user gave is of tokens alone. The default one is of the engine's time."""
        if self._share is not None:
            return len(request.tokens)
        return _TOKEN_COST * len(request.tokens) + _RERUN_COST * forwards

    # Running

    def is_due(self, forwards: int) -> bool:
        """Whether even a busy engine should now run some reruns, between two of its own steps."""
        if not self._queue:
            return False
        return self._waiting_tokens >= _DUE_TOKENS or forwards - self._queue[0].chosen_at >= _DUE_FORWARDS

    def take(self, max_tokens: int, max_requests: int) -> list[Rerun]:
        """The next reruns: several that fit these bounds together, or one of any size.

        Give each back through `finish`, `put_back` or `drop`.
        """
        taken = [self._queue.popleft()] if self._queue else []
        tokens = sum(len(each.request.tokens) for each in taken)
        while self._queue and len(taken) < max_requests and taken[0].stage is self._queue[0].stage is Stage.FRESH:
            if (tokens := tokens + len(self._queue[0].request.tokens)) > max_tokens:
                break
            taken.append(self._queue.popleft())
        return taken

    def put_back(self, reruns: Iterable[Rerun]) -> None:
        """There is no room for them now."""
        self._queue.extendleft(reversed(list(reruns)))

    def finish(self, rerun: Rerun, verdict: int) -> None:
        """If the verdict is `CONFIRMED` in "abort" mode, the adapter drops that request's KV from the prefix cache."""
        if verdict == Verdict.NOT_COMPARED:
            self.drop(rerun, "with no KV that could be compared")
        elif verdict == Verdict.TOO_NOISY:
            self.drop(rerun, NOISY_SUSPECTS)
        elif verdict == Verdict.SUSPECT:
            if self._opening_left <= 0:
                self._credit -= self._cost_of(rerun.request, _CONTROL_CHUNKS)
            self._suspects.add(rerun.number)
            self._queue.appendleft(replace(rerun, stage=Stage(rerun.stage + 1)))
        else:
            self._suspects.discard(rerun.number)
            self._waiting_tokens -= len(rerun.request.tokens)
            self._count(rerun.request, "not_recomputed", -1)
            self._count(rerun.request, "recomputed", 1)

    def drop(self, rerun: Rerun, cause: str) -> None:
        """It will never run. The adapter also tells the auditors to `forget` its number."""
        self._suspects.discard(rerun.number)
        self._waiting_tokens -= len(rerun.request.tokens)
        self._causes[cause] += 1

    def give_up(self, rerun: Rerun, cause: str) -> None:
        """As `drop`, for want of room or time. Such a cause does not explain why a suspect differed."""
        self.drop(rerun, ABANDONED_SUSPECTS if rerun.number in self._suspects else cause)

    def give_all_up(self, cause: str) -> None:
        while self._queue:
            self.give_up(self._queue.popleft(), cause)

    def drop_all(self, cause: str) -> list[int]:
        """Returns the numbers that the auditors must `forget`."""
        dropped, self._queue = self._queue, deque()
        for rerun in dropped:
            self.drop(rerun, cause)
        return [rerun.number for rerun in dropped]

    # Accounts

    def progress(self) -> dict[str, dict[str, int]]:
        """For `Guard.recomputed`. A request counts as not recomputed until it has been, since the engine may die."""
        waiting = self._totals["requests_not_recomputed"] - self._causes.total()
        suspects = len(self._suspects)
        unsettled = Counter({STILL_WAITING: waiting - suspects, UNSETTLED_SUSPECTS: suspects})
        return {"totals": dict(self._totals), "causes": dict(self._causes + unsettled)}

    def _count(self, request: FinishedRequest, outcome: str, sign: int) -> None:
        self._totals[f"requests_{outcome}"] += sign
        self._totals[f"tokens_{outcome}"] += sign * len(request.tokens)
