"""Searches a live server for traffic that it fails on, shrinks that, and counts how often it comes back.

The cases share one cache, but each has tokens of its own, and so does each try of one. So none hits what another left.
"""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from random import Random

from kvcanary.serving.traffic import ServerTraffic

from .._engines.sources import Seeded
from .._fuzz.shrinking import shrink
from .editing import joined, simpler_traffic
from .live import HANG, LiveServer, ServerFailure
from .traffic import FILL_THE_POOL, draw_traffic, themes_for

_TRIES = 5
_KEPT_CASES = 64  # before the failing one


@dataclass(eq=False)
class ServerFinding:
    traffic: ServerTraffic
    failure: ServerFailure
    tries: int = 0  # since it was last changed
    recurrences: int = 0
    is_confirmed_afresh: bool = False  # whether the tries began on a server that had just started
    file: Path | None = None


@dataclass
class ServerResults:
    cases: Counter[str] = field(default_factory=Counter)  # by theme
    seconds: float = 0.0  # from the first request to the end of the search
    findings: list[ServerFinding] = field(default_factory=list)


class _CannotGoOn(Exception):
    """There is no time left, or no server."""


class ServerSearch:
    """`results` is up to date whenever `on_change` is called."""

    def __init__(self, server: LiveServer, results: ServerResults, on_change: Callable[[], None]) -> None:
        self._server, self._results, self._on_change = server, results, on_change
        self._history: list[ServerTraffic] = []
        self._tokens_a_second = 0.0  # of prompts, in the quickest case so far

    # Searching

    def search(self, seed: int, seconds: float | None, cases: int | None) -> None:
        """Until either limit is reached, or the first failure: a damaged server cannot be judged any further."""
        began = time.monotonic()
        deadline = began + (seconds or float("inf"))
        failure = None
        for number, theme in enumerate(self._themes(deadline)):
            traffic = draw_traffic(self._server.size, Seeded(Random(f"{seed} {number}")), theme)
            self._history = [*self._history[-_KEPT_CASES:], traffic]
            sent_at = time.monotonic()
            failure = self._play(traffic)
            tokens = sum(request.prompt_len for request in traffic.requests)
            self._tokens_a_second = max(self._tokens_a_second, tokens / (time.monotonic() - sent_at))
            self._results.cases[theme] += 1
            self._results.seconds = time.monotonic() - began
            self._on_change()
            if failure or number + 1 == cases or time.monotonic() >= deadline:
                break
        if failure := failure or self._server.last_look():
            self._results.findings.append(ServerFinding(self._history[-1], failure))
            self._on_change()

    def _themes(self, deadline: float) -> Iterator[str]:
        """In turn, without those that fill the pool if that would take over half of the time that is left."""
        themes, size = themes_for(self._server.size), self._server.size
        for number in count():
            theme = themes[number % len(themes)]
            if theme not in FILL_THE_POOL or 2 * size.pool_tokens < self._tokens_a_second * (
                deadline - time.monotonic()
            ):
                yield theme

    def _play(self, traffic: ServerTraffic) -> ServerFailure | None:
        if not self._server.recover():
            raise _CannotGoOn
        return self._server.play(traffic)

    # Shrinking

    def investigate(self, finding: ServerFinding, seconds: float) -> None:
        """Shrink it for about `seconds`. Then confirm it for as long again, on a fresh server if there is a command."""
        original, whole = finding.traffic, self._with_earlier(len(self._history))
        if finding.failure.causes != (HANG,):  # each try of which takes long
            with suppress(_CannotGoOn):
                self._shrink(finding, time.monotonic() + seconds)
        with suppress(_CannotGoOn):
            self._confirm(finding, list(dict.fromkeys([finding.traffic, original, whole])), seconds)

    def _with_earlier(self, cases: int) -> ServerTraffic:
        """The failing case after those before it, as many of the last `cases` as one traffic can hold."""
        try:
            return joined(self._history[-cases:]) if cases > 1 and len(self._history) > 1 else self._history[-1]
        except ValueError:
            return self._with_earlier(cases // 2)

    def _shrink(self, finding: ServerFinding, deadline: float) -> None:
        def fails(traffic: ServerTraffic) -> bool:
            if time.monotonic() >= deadline:
                raise _CannotGoOn
            traffic = replace(traffic, seed=secrets.randbits(32))
            failure = self._play(traffic)
            if failure is None or not failure.resembles(finding.failure):
                return False
            finding.traffic, finding.failure = traffic, failure
            self._on_change()
            return True

        # A fault may show only during a later case than the one that caused it, or need what several left behind.
        if any(fails(self._with_earlier(cases)) for cases in (1, 1, 2, 4, 16)):
            shrink(finding.traffic, fails, partial(simpler_traffic, page_size=self._server.size.page_size))

    def _confirm(self, finding: ServerFinding, candidates: list[ServerTraffic], seconds: float) -> None:
        """Keep the first that comes back. A shrunk case may fail only on a server that others have damaged."""
        is_fresh = self._server.restart()
        for traffic in candidates:
            trial = ServerFinding(traffic if is_fresh else replace(traffic, seed=secrets.randbits(32)), finding.failure)
            try:
                self.repeat(trial, _TRIES, seconds)
            finally:
                if trial.tries:
                    finding.traffic, finding.failure = traffic, trial.failure
                    finding.tries, finding.recurrences = trial.tries, trial.recurrences
                    finding.is_confirmed_afresh = is_fresh
                    self._on_change()
            if trial.recurrences:
                return

    # Replaying

    def repeat(self, finding: ServerFinding, tries: int, seconds: float = float("inf")) -> None:
        """Count its recurrences. The first try has its own tokens, and each later one has new ones."""
        deadline, traffic = time.monotonic() + seconds, finding.traffic
        while finding.tries < tries and (not finding.tries or time.monotonic() < deadline):
            failure = self._play(traffic) or self._server.last_look()
            finding.tries += 1
            if failure:
                finding.failure = finding.failure if finding.recurrences else failure
                finding.recurrences += 1
            self._on_change()
            traffic = replace(traffic, seed=secrets.randbits(32))

    def replay(self, traffic: ServerTraffic, file: Path, tries: int) -> bool:
        """It becomes a finding if any try fails. False if it could not be sent even once."""
        finding, began = ServerFinding(traffic, ServerFailure((), ""), file=file), time.monotonic()
        try:
            with suppress(_CannotGoOn):
                self.repeat(finding, tries)
        finally:
            self._results.cases["replayed"] += finding.tries
            self._results.seconds += time.monotonic() - began
            if finding.recurrences:
                self._results.findings.append(finding)
        return finding.tries > 0
