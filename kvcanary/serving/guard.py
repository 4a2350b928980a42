"""One worker's canaries: builds them from an adapter's survey, delivers their findings, and does the chores."""

import socket
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

import torch

from ..canary import Canary
from ..capacities import CanaryLaunchCapacities
from ..report import Report, merged
from ..violation_log import logger
from ..violations import CanaryViolation, Reason, Violation, summarise
from .adapter import Adapter, PoolSpec, Survey
from .findings import PagesByRequest, RecentRequests, Response
from .incident_book import IncidentBook
from .pages import poison_pool
from .patches import ReportingPatches
from .planting import FaultRequest
from .recorder import TrafficRecorder
from .relay import Relay
from .reporter import Reporter, cause_of
from .requests import RequestId, Standing
from .settings import Settings
from .setups import describe_worker
from .sinks import IncidentFilesSink, LogSink, Sink
from .status_files import Victims

_CHORE_STEPS = 64
_STALLED_STEPS = 4 * _CHORE_STEPS
_CUT_SHORT = 2  # forwards that an engine may have begun when it stops
_SHARING = 3  # a shared prefix counts once for each request, so a step may verify this many times the pool's tokens
_LOGGED_IN_FULL, _KEPT = 10, 1024  # of the violations that the host itself finds


@dataclass(eq=False)
class _GuardedPool:
    spec: PoolSpec
    canary: Canary
    poisons: bool
    has_findings: Callable[[], object]
    swept_to: int = 0


class Guard:
    """An adapter makes one for each worker, and calls it at these times. Hold `lock` while using a canary.

    At start-up          `attach`. Any earlier hooks go inside `attaching`.
    When requests come   `recorder.admit`, before the step in which they first run.
    In each forward      `begin_step`, `prefilling` if any does, one step of every canary, `saw_forward`, and `poll`.
    When requests end    `audit_exits`, before their pages are used again, and `recorder.release` or `recorder.end`.
    When it has no work  `idle`.
    When it drops all KV `reset`.
    When it stops        `close`.
    """

    def __init__(
        self,
        settings: Settings,
        engine: str,
        worker: str,
        scheduler: str | None = None,
        sinks: Sequence[Sink] | None = None,
        relay: Relay | None = None,
    ) -> None:
        """Victims, and whatever must stop the engine, go to whoever reads `Victims(scheduler)`.

        With a `relay`, those and all other news wait there for the adapter to carry them to the launcher's host.
        """
        victims: Victims | Relay | None = None
        if settings.mode != "log" and scheduler:
            victims = relay or Victims(scheduler)
        if relay:
            worker = f"{worker} on {socket.gethostname()}"
            sinks = [IncidentFilesSink(settings.incidents), LogSink(), relay]
        self.settings, self.lock = settings, threading.RLock()
        self.patches = ReportingPatches(self.break_down, harmless=settings.mode == "log")
        self._reporter = Reporter(settings, engine, worker, sinks)
        self._response = Response(settings.mode, victims)
        self._recent, self._fault = RecentRequests(), FaultRequest(settings)
        self.begin_step = self._recent.begin_step
        self.recorder = TrafficRecorder()
        self._incidents = IncidentBook(self._recent, self.recorder)
        self._pools: list[_GuardedPool] = []
        self._forwards = 0  # since the last reset
        self._host_totals: Counter[str] = Counter(exit_audits=0, violations_found=0)
        self._host_violations: list[Violation] = []
        self._standings: WeakValueDictionary[Hashable, Standing] = WeakValueDictionary()
        self._not_recomputed: Mapping[str, int] = {}
        self._before_reset: Counter[str] = Counter()
        self._closing_report, self._is_closed = Report(), False
        self.after_breakdown: Callable[[], None] = lambda: None  # the adapter's hooks may never run again

    # Starting

    @contextmanager
    def attaching(self) -> Iterator[None]:
        """Whatever the block raises is announced. In "log" mode the engine then starts all the same."""
        try:
            yield
        except Exception as error:
            self.break_down(error)
            self.patches.undo()
            self._pools.clear()
            if self.settings.mode != "log":
                raise

    def attach(self, adapter: Adapter) -> None:
        """Survey the engine, build its canaries, let the adapter hook it, and announce it. Call it in `attaching`."""
        survey = adapter.survey()
        adapter.connect([self._add_pool(spec) for spec in survey.pools])
        self._announce(survey)

    def _announce(self, survey: Survey) -> None:
        gaps = [*survey.not_covered, *(note for pool in self._pools for note in pool.canary.report().notes)]
        if not self.settings.exit_audit:
            gaps.append("KV bytes when a request finishes, since exit_audit is off")
        if self._pools and not self.settings.checks().kv_audit_bytes:
            gaps.append("the KV bytes of running requests, since kv_audit_bytes is 0")
        if self._pools and not self.settings.sweep_bytes:
            gaps.append("the KV bytes of prefixes that no request reads, since sweep_bytes is 0")
        if self.settings.recompute == 0:
            gaps.append("that the KV is what its tokens give, since recompute is 0")
        if self.settings.allow_stale_weights:
            gaps.append("hits on KV from old weights, since allow_stale_weights is on")
        device, sizes = self._pools[0].canary.device if self._pools else None, survey.setup.sizes
        self._reporter.described(describe_worker(survey.setup, self.settings, device), sizes)
        self._incidents.page_size = sizes.get("page_tokens", 1)
        self._reporter.saw_traffic(self.recorder.situations, 0)
        self._reporter.attached(replace(survey, not_covered=list(dict.fromkeys(gaps))), Reason.__members__)

    def _add_pool(self, spec: PoolSpec) -> Canary:
        checks = replace(self.settings.checks(**spec.default_checks), **spec.fixed_checks)
        canary = Canary(
            num_slots=spec.num_slots,
            capacities=CanaryLaunchCapacities(
                per_forward_verify_capacity=_SHARING * (spec.max_tokens or spec.num_slots),
                per_forward_write_req_capacity=spec.max_requests,
                per_forward_write_entry_capacity=spec.max_new_tokens,
            ),
            kv=spec.kv,
            opaque_kv=spec.opaque_kv,
            opaque_page_size=spec.opaque_page_size or spec.page_size,
            reserved_slots=spec.reserved_slots,
            padding_row=spec.padding_row,
            constants=spec.constants,
            device=spec.device,
            mode="log",
            request_id_of=lambda violation: self._recent.name(spec, violation),
            on_violation=lambda violation: self._deliver(
                spec, violation, lambda: self._recent.pages_in_doubt(spec, violation)
            ),
            **asdict(checks),
        )
        self._pools.append(_GuardedPool(spec, canary, checks.poison, canary._findings_flag()))
        if checks.poison:
            poison_pool(canary)
        return canary

    # Serving

    def prefilling(self, requests: Mapping[int, RequestId]) -> None:
        """Name, by row, the requests that bring a part of their prompt to the step that has just begun."""
        self._recent.prefilling(requests)
        self.recorder.prefill(requests.values())

    def saw_forward(self) -> None:
        """Count a forward by other means than the hooks that check it, so that it shows if those stop running.

        This may sweep the pool, so never call it between a forward's launch and the end of its step.
        """
        self._forwards += 1
        if self._forwards % _CHORE_STEPS == 0:
            with self.lock:
                self._do_chores()

    def poll(self, may_raise: bool = True) -> None:
        """Deliver the violations that have reached the host. It never waits, and any thread may call it.

        Without `may_raise`, one that must stop the engine is left for the next poll to raise.
        """
        with self.lock:
            for pool in self._pools:
                if pool.has_findings():
                    pool.canary.poll()
            if self._recent.steps <= 2:  # so that even a short life is on record
                self._count()
            if self._response.fatal and may_raise:
                self._response.raise_fatal()

    def audit_exits(self, pages: Mapping[Canary, PagesByRequest]) -> None:
        """Check every KV byte of finished requests, before their pages are used again. The tensors must not change."""
        if not self.settings.exit_audit:
            return
        with self.lock:
            for pool in self._pools:
                by_request = pages.get(pool.canary, {})
                if tensors := [tensor for own in by_request.values() for tensor in own]:
                    self._recent.audited(pool.spec, by_request)
                    pool.canary.sweep(torch.cat(tensors), page_size=pool.spec.page_size)
            self._host_totals["exit_audits"] += len({name for by_request in pages.values() for name in by_request})

    def wants_a_fault(self) -> bool:
        """Whether the user has asked for one to be planted by now. If so, call `plant` when there is a prefix."""
        return self._fault.from_step is not None and self._recent.steps >= self._fault.from_step

    def plant(self, canary: Canary, slot: int) -> None:
        """Flip the lowest bit of one element of a slot that a running request reads."""
        self._fault.plant(canary, slot)
        self.recorder.situations["planted_fault"] += self._fault.from_step is None

    def idle(self) -> None:
        """The engine has nothing left to run, so no later step would deliver what the last one found."""
        with self.lock:
            self._fault.look_for_trigger()
            self._sweep_on()
            self._settle()
            self.poll()

    def reset(self) -> None:
        """The engine has dropped all its KV."""
        with self.lock:
            self._settle()
            self._before_reset += self._canaries_totals()
            for pool in self._pools:
                pool.canary.reset()
                if pool.poisons:
                    poison_pool(pool.canary)
            self._recent.clear()
            self._incidents.clear()
            self._forwards = 0

    def close(self) -> None:
        """Deliver what is pending, without raising it, and let go of the engine's memory."""
        with self.lock:
            try:
                if self._pools:
                    if self.patches.active:
                        self._settle()
                    self._closing_report = replace(self._canaries_report(), notes=())
                    self._fault.close()
            except Exception as error:  # the engine may be going down with its device
                self.break_down(error)
            self.patches.undo()
            self._pools.clear()
            self._incidents.clear()
            self._recent.clear()
            self._is_closed = True
            self._reporter.closed()

    # Findings

    @property
    def steps(self) -> int:
        """How many steps have begun since the last reset."""
        return self._recent.steps

    def found(self, violation: Violation, pages: Iterable[int] = ()) -> None:
        """Take a violation that the host found. In "abort" mode, `pages` leave the prefix cache."""
        with self.lock:
            self._host_totals["violations_found"] += 1
            count = self._host_totals["violations_found"]
            if count <= _KEPT:
                self._host_violations.append(violation)
            if count <= _LOGGED_IN_FULL or count.bit_count() == 1:  # a fault that lasts must not flood the log
                logger.error("%s", summarise([violation]))
            self._deliver(None, violation, lambda: pages)

    def add_to_totals(self, **counts: int) -> None:
        """Count what the host has checked. It is passed on with the canaries' own totals."""
        with self.lock:
            self._host_totals.update(counts)

    def new_standing(self, request_id: RequestId) -> Standing:
        """For a request that is about to have its first step. From now on, a violation with this id is laid at it."""
        with self.lock:
            standing = self._standings[request_id] = Standing()
        return standing

    def does_not_check(self, text: str) -> None:
        """Announce a gap that the survey does not list, such as one that shows only while serving."""
        self._reporter.does_not_check(text)

    def recomputed(self, progress: Mapping[str, Mapping[str, int]]) -> None:
        """Take in `Planner.progress()`. This saves the worker's status, so do not call it on every step.

        Tell only one worker of each scheduler, or the summary counts it twice.
        """
        with self.lock:
            for name, count in progress["totals"].items():
                self._host_totals[name] = count
            self._not_recomputed = progress["causes"]
            self._count(at_once=True)

    def report(self) -> Report:
        """Wait for the device and describe everything so far. It also works after `close`."""
        with self.lock:
            kept = tuple(self._host_violations)
            of_the_host = Report(violations=kept, violations_dropped=self._host_totals["violations_found"] - len(kept))
            recomputed: Any = {name: count for name, count in self._host_totals.items() if name.endswith("recomputed")}
            of_the_host = replace(of_the_host, **recomputed)
            return merged([self._canaries_report() if self._pools else self._closing_report, of_the_host])

    def break_down(self, error: Exception) -> None:
        """Announce that this worker is not guarded, or no longer."""
        if not isinstance(error, CanaryViolation):
            self._reporter.failed(error)
            self._response.stop_engine(f"kv-canary: {cause_of(error)}")
            self.after_breakdown()

    def _deliver(
        self, pool: PoolSpec | None, violation: Violation, pages_in_doubt: Callable[[], Iterable[int]]
    ) -> None:
        # A recomputed request ended some time ago, and another may have taken its id since.
        if violation.reason is not Reason.RECOMPUTE_MISMATCH and (
            standing := self._standings.get(violation.request_id)
        ):
            standing.is_reported = True
        self._reporter.found(violation, self._incidents.file(pool, violation))
        self._response.respond(violation, pages_in_doubt)

    # Chores

    def _settle(self) -> None:
        for pool in self._pools:
            pool.canary.statistics()  # On a GPU this fetches the totals that the next call returns.
            pool.canary.wait()
        self._reporter.saw_traffic(self.recorder.situations, self.recorder.running)
        behind = self._forwards - self._count(at_once=True)
        if self._pools and behind > _CUT_SHORT:
            self._reporter.failed(f"{behind} forwards went unchecked")

    def _do_chores(self) -> None:
        for pool in self._pools:
            pool.canary.poll()  # for news other than violations: overflows, and KV that has moved
        self._sweep_on()
        self._reporter.saw_traffic(self.recorder.situations, self.recorder.running)
        if (behind := self._forwards - self._count()) > _STALLED_STEPS:
            raise RuntimeError(f"kv-canary: the checks have stopped running: {behind} forwards went unchecked")
        self._fault.look_for_trigger()

    def _sweep_on(self) -> None:
        """Check the next run of each pool's slots: a prefix that no request reads is checked by nothing else."""
        if not self.settings.sweep_bytes:
            return
        for pool in self._pools:
            canary = pool.canary
            if slot_bytes := canary.slot_bytes:
                end = min(pool.swept_to + max(1, self.settings.sweep_bytes // slot_bytes), canary.num_slots)
                canary.sweep(torch.arange(pool.swept_to, end, device=canary.device))
                pool.swept_to = end % canary.num_slots

    def _canaries_report(self) -> Report:
        return merged([pool.canary.report() for pool in self._pools], same_steps=True)

    def _canaries_totals(self) -> Counter[str]:
        """Since the last reset. A step counts once every canary has taken it."""
        each = [pool.canary.statistics() for pool in self._pools]
        totals: Counter[str] = Counter()
        for stats in each:
            totals.update(stats)
        totals["steps"] = min((stats["steps"] for stats in each), default=0)
        return totals

    def _count(self, at_once: bool = False) -> int:
        """Pass the totals on, and return the steps that were checked since the last reset."""
        totals = self._canaries_totals()
        steps = totals["steps"]
        totals.update(self._before_reset)
        totals.update(self._host_totals)
        if not self._is_closed:
            self._reporter.counted(totals, at_once, self._not_recomputed)
        return steps
