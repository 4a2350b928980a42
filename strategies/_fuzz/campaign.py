"""Starts workers, and gathers what they find. A worker that dies or hangs in a case has found something too."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from kvcanary import validation

from .confirming import Waiting, confirm
from .following import Follower
from .messages import Message
from .results import Finding, Results
from .search import SHRINK_SECONDS, work
from .suite import SuiteMaker, Trial, WorkerConfig
from .workers import ChildWorker, GatewayWorker, IdleClock, Worker, gateway_specs

_POLL_SECONDS = 0.01
_FINISHED = object()

_Start = Callable[[WorkerConfig], Worker]


class _NoFreshWorker(Exception):
    """A finding cannot be confirmed, and so stays as it is."""


class Campaign:
    """Searches the properties that `make_suite` sets up, or runs the trials that `config` gives.

    `results` is up to date whenever `on_change` is called.
    """

    def __init__(
        self, make_suite: SuiteMaker, config: WorkerConfig, on_change: Callable[[Results], None] = lambda results: None
    ) -> None:
        self.results = Results()
        self._make_suite, self._config, self._on_change = make_suite, config, on_change
        self._idle = IdleClock()

    def run(self, gpus: Sequence[int | None] = (), gateways: Sequence[str] = ()) -> None:
        """Run a child process on each of `gpus`, where None is any device, and a worker behind each gateway.

        With neither, search in this process. Raises ValueError if the suite cannot be set up, or no case ran.
        """
        starts: list[_Start] = [partial(ChildWorker, self._make_suite, gpu=gpu) for gpu in gpus]
        starts += [partial(GatewayWorker, self._make_suite, spec=spec) for spec in gateway_specs(gateways)]
        starts = starts[: self._config.cases]
        if not starts:
            self._search_in_this_process()
        else:
            configs = [self._share(index, len(starts)) for index in range(len(starts))]
            self._run_together([self._search(start, config) for start, config in zip(starts, configs, strict=True)])
            if not self._config.given:
                self.results.findings = self.results.distinct_findings
                self._run_together([self._confirm(start, index) for index, start in enumerate(starts)])
        if not self.results.cases.total() and not self.results.findings:
            raise validation.error(f"no case was run: {self.results.why_no_case_ran}")

    def _share(self, index: int, count: int) -> WorkerConfig:
        cases = self._config.cases and len(range(index, self._config.cases, count))
        return replace(self._config, index=index, count=count, cases=cases)

    def _search_in_this_process(self) -> None:
        follower = Follower(self._config, self.results)

        def receive(message: Message) -> None:
            follower.receive(message)
            self._on_change(self.results)

        work(self._make_suite, self._config, receive)
        self._heed_refusal(follower)
        if follower.fatal and follower.fatal.first.cause not in self._config.known:
            self.results.findings.append(follower.fatal)

    def _run_together(self, tasks: list[Waiting[None]]) -> None:
        with ExitStack() as stack:
            for task in tasks:
                stack.enter_context(closing(task))  # which stops its worker
            while tasks := [task for task in tasks if next(task, _FINISHED) is not _FINISHED]:
                self._on_change(self.results)
                time.sleep(_POLL_SECONDS)
        self._on_change(self.results)

    def _follow(self, start: _Start, config: WorkerConfig, results: Results) -> Waiting[Follower]:
        """Run one worker to its end. It is then killed, since its target may have left threads that never end."""
        follower = Follower(config, results)
        with closing(start(config)) as worker:
            while not follower.is_over and not self._is_needless(follower):
                yield
                for message in worker.messages():
                    follower.receive(message)
                    if follower.is_over:
                        return follower
                idle_seconds = self._idle.seconds() if worker.is_local and follower.silence() > 1 else 0
                if how := follower.how_it_hangs(idle_seconds):
                    worker.show_stack()
                    follower.lose(how, "hang")
        return follower

    def _is_needless(self, follower: Follower) -> bool:
        """A suite that does not go on ends at another worker's finding, unless that may yet shrink to a known one."""
        if follower.config.given or follower.findings or self._config.known:
            return False
        return bool(self.results.findings and follower.ready and not follower.ready.goes_on)

    def _heed_refusal(self, follower: Follower) -> None:
        if follower.refusal is not None:
            if not self.results.ran_on:
                raise ValueError(follower.refusal)
            self.results.errors.append(follower.refusal)

    def _search(self, start: _Start, config: WorkerConfig) -> Waiting[None]:
        """One worker's share. Where a case kills that worker, another takes up what is left."""
        while True:
            began = time.monotonic()
            follower = yield from self._follow(start, config, self.results)
            self._heed_refusal(follower)
            if not (follower.fatal and follower.ready):
                return
            # A restart is charged, or a target that always crashes would never end.
            seconds_used = time.monotonic() - (began if config.restarts else follower.ready_at)
            is_known = follower.fatal.first.cause in config.known
            if not is_known:
                yield from self._keep_fatal(follower.fatal, start, config)
            config = replace(
                config,
                seconds=config.seconds and max(0, config.seconds - seconds_used),
                cases=config.cases and config.cases - follower.cases_begun,
                restarts=config.restarts + 1,
                planned_done=config.planned_done + follower.planned_begun,
                reported=tuple(each.cause for kept in self.results.findings for each in (kept.first, kept.simplest)),
            )
            if config.given or 0 in (config.seconds, config.cases) or not (follower.ready.goes_on or is_known):
                return

    def _keep_fatal(self, finding: Finding, start: _Start, config: WorkerConfig) -> Waiting[None]:
        """New workers try simpler cases, each until it dies too. A hang is left as it is, since each try takes long."""
        cause = finding.first.cause
        if any(cause == other.first.cause for other in self.results.findings):
            return
        self.results.findings.append(finding)
        if config.given or cause == ("hang",):
            return
        deadline = time.monotonic() + SHRINK_SECONDS
        while (seconds := deadline - time.monotonic()) > 0:
            shrinking = replace(config, seconds=seconds, cases=None, given=(finding.simplest.trial,), shrink=True)
            simpler = (yield from self._follow(start, shrinking, Results())).fatal
            if simpler is None or simpler.first.cause == ("hang",):
                return
            finding.simplest, finding.history = simpler.simplest, simpler.history

    def _confirm(self, start: _Start, index: int) -> Waiting[None]:
        """Each finding is confirmed where it was made, since it may need that GPU or that machine."""

        def fails_afresh(trials: tuple[Trial, ...]) -> Waiting[bool]:
            config = replace(self._config, seconds=None, cases=None, known=(), given=trials, explain=False)
            try:
                follower = yield from self._follow(start, config, Results())
            except ValueError:  # a gateway may serve only once
                raise _NoFreshWorker from None
            if follower.ready is None:
                raise _NoFreshWorker
            return bool(follower.findings or (follower.fatal and follower.cases_begun))

        for finding in self.results.findings:
            if finding.worker == index:
                try:
                    yield from confirm(finding, fails_afresh)
                except _NoFreshWorker:
                    note = "\nNo fresh process could be set up to confirm this."
                    finding.simplest = replace(finding.simplest, message=finding.simplest.message + note)
