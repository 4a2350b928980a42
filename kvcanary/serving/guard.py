"""One worker's canaries: what happens to their findings in each mode, and the chores between steps."""

import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..canary import Canary
from ..violations import CanaryViolation, Reason, Violation, summarise
from .pages import poison_pool
from .patches import ReportingPatches
from .reporter import Reporter, logger
from .settings import Settings
from .status_files import Victims

RequestId = str | int

# A GPU reports a violation a step or two late. The requests of this many steps, and exit audits, can still be named.
_REMEMBERED = 64
_CHORE_STEPS = 64
_STALLED_STEPS = 4 * _CHORE_STEPS
_CUT_SHORT = 2  # forwards that an engine may have begun when it stops


class _Audit(NamedTuple):
    step: int
    pages: Mapping[RequestId, Sequence[torch.Tensor]]


@dataclass(eq=False)
class _Pool:
    canary: Canary
    page_size: int
    audits: deque[_Audit]
    poisons: bool
    has_findings: Callable[[], object]
    swept_to: int = 0


class Guard:
    """An integration builds its canaries here, hooks the engine through `patches`, and says when a forward has run.

    Every canary must take one step for each call of `begin_step`. Hold `lock` while using one.
    """

    def __init__(self, settings: Settings, engine: str, worker: str, scheduler: str | None = None) -> None:
        """Victims, and whatever must stop the engine, go to whoever reads `Victims(scheduler)`."""
        self.settings, self.lock = settings, threading.RLock()
        self.patches = ReportingPatches(self.break_down, harmless=settings.mode == "log")
        self._reporter = Reporter(settings, engine, worker)
        self._victims = Victims(scheduler) if settings.mode != "log" and scheduler else None
        self._pools: list[_Pool] = []
        self._recent: deque[Callable[[int], RequestId]] = deque(maxlen=_REMEMBERED)
        self._fatal: list[Violation] = []
        self._steps = self._forwards = self._exit_audits = 0  # the first two since the last reset
        self._before_reset: Counter[str] = Counter()
        self._plants_at, self._trigger = settings.plant_at_step, settings.plant_on_file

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

    def canary(self, page_size: int, **arguments: Any) -> Canary:
        """A canary with the user's options, for a pool that holds no KV yet. `arguments` are `Canary`'s."""
        number, arguments = len(self._pools), self.settings.canary | arguments
        canary = Canary(
            mode="log",
            request_id_of=lambda violation: self._request_id(self._pools[number], violation),
            on_violation=lambda violation: self._on_violation(self._pools[number], violation),
            **arguments,
        )
        pool = _Pool(canary, page_size, deque(maxlen=_REMEMBERED), arguments.get("poison", False), canary._flag())
        self._pools.append(pool)
        if pool.poisons:
            poison_pool(canary)
        return canary

    def announce(self, covered: Sequence[str], not_covered: Sequence[str]) -> None:
        notes = [note for pool in self._pools for note in pool.canary.report().notes]
        notes += ["KV bytes when a request finishes, since exit_audit is off"] * (not self.settings.exit_audit)
        self._reporter.attached(covered, [*not_covered, *dict.fromkeys(notes)])

    # Serving

    def saw_forward(self) -> None:
        """Count a forward by other means than the hooks that check it, so that it shows if those stop running.

        This may sweep the pool, so never call it between a forward's launch and the end of its step.
        """
        self._forwards += 1
        if self._forwards % _CHORE_STEPS == 0:
            with self.lock:
                self._do_chores()

    def begin_step(self, request_at: Callable[[int], RequestId]) -> None:
        """`request_at` names the request in a row of this step. It is called only for a violation."""
        self._recent.append(request_at)
        self._steps += 1

    def poll(self) -> None:
        """Deliver the violations that have reached the host. It never waits, and any thread may call it."""
        with self.lock:
            for pool in self._pools:
                if pool.has_findings():
                    pool.canary.poll()
            if self._steps <= 2:  # so that even a short life is on record
                self._count()
            if self._fatal:
                fatal, self._fatal = self._fatal, []
                raise CanaryViolation(summarise(fatal), fatal)

    def audit_exits(self, pages: Mapping[Canary, Mapping[RequestId, Sequence[torch.Tensor]]]) -> None:
        """Check every KV byte of finished requests, before their pages are used again. The tensors must not change."""
        if not self.settings.exit_audit:
            return
        with self.lock:
            for pool in self._pools:
                if lists := [each for tensors in pages.get(pool.canary, {}).values() for each in tensors]:
                    pool.audits.append(_Audit(self._steps, pages[pool.canary]))
                    pool.canary.sweep(torch.cat(lists), page_size=pool.page_size)
            self._exit_audits += len({name for each in pages.values() for name in each})

    def wants_a_fault(self) -> bool:
        """Whether the user has asked for one to be planted by now. If so, call `plant` when there is a prefix."""
        return self._plants_at is not None and self._steps >= self._plants_at

    def plant(self, canary: Canary, slot: int) -> None:
        """Flip the lowest bit of one element of a slot that a running request reads, to prove that it is seen."""
        view, slots = canary.kv[-1], torch.tensor([slot], device=canary.device)
        row = view.read(slots)
        row.view(-1).view(torch.uint8)[0] ^= 1
        view.write(slots, row)
        self._plants_at = None
        logger.warning("kv-canary: planted a fault in slot %d, as asked", slot)

    def idle(self) -> None:
        """The engine has nothing left to run, so no later step would deliver what the last one found."""
        with self.lock:
            self._sweep_on()
            self._settle()
            self.poll()

    def reset(self) -> None:
        """The engine has dropped all its KV."""
        with self.lock:
            self._settle()
            self._before_reset += self._totals()
            for pool in self._pools:
                pool.canary.reset()
                pool.audits.clear()
                if pool.poisons:
                    poison_pool(pool.canary)
            self._recent.clear()
            self._steps = self._forwards = self._exit_audits = 0

    def close(self) -> None:
        """Deliver what is pending, without raising it, and let go of the engine's memory."""
        with self.lock:
            try:
                if self._pools and self.patches.active:
                    self._settle()
            except Exception as error:  # the engine may be going down with its device
                self.break_down(error)
            if self._pools and self._plants_at is not None:
                logger.warning("kv-canary: the fault that was asked for was never planted: no step could take it")
            self.patches.undo()
            self._pools.clear()
            self._reporter.closed()

    def _settle(self) -> None:
        for pool in self._pools:
            pool.canary.statistics()  # which the next call returns
            pool.canary.wait()
        if self._pools and (behind := self._forwards - self._count(at_once=True)["steps"]) > _CUT_SHORT:
            self._reporter.failed(f"{behind} forwards went unchecked")

    def _do_chores(self) -> None:
        for pool in self._pools:
            pool.canary.poll()  # for news other than violations: overflows, and KV that has moved
        self._sweep_on()
        if (behind := self._forwards - self._count()["steps"]) > _STALLED_STEPS:
            raise RuntimeError(f"kv-canary: the checks have stopped running: {behind} forwards went unchecked")
        if self._trigger:
            try:
                os.remove(self._trigger)
                self._plants_at = 0
            except FileNotFoundError:
                pass
            except OSError as error:
                logger.error("kv-canary: plant_on_file is now off, since the file cannot be deleted: %s", error)
                self._trigger = None

    def _sweep_on(self) -> None:
        """Check the next run of each pool's slots: a prefix that no request reads is checked by nothing else."""
        for pool in self._pools if self.settings.sweep_bytes else ():
            canary = pool.canary
            if slot_bytes := sum(view.row_bytes for view in canary.kv):
                end = min(pool.swept_to + max(1, self.settings.sweep_bytes // slot_bytes), canary.num_slots)
                canary.sweep(torch.arange(pool.swept_to, end, device=canary.device))
                pool.swept_to = end % canary.num_slots

    def _totals(self) -> Counter[str]:
        each = [pool.canary.statistics() for pool in self._pools]
        totals = Counter({name: sum(stats[name] for stats in each) for name in (each[0] if each else ())})
        totals["steps"], totals["exit_audits"] = min((stats["steps"] for stats in each), default=0), self._exit_audits
        return totals

    def _count(self, at_once: bool = False) -> Counter[str]:
        totals = self._totals()
        if self._pools:
            self._reporter.counted({name: count + self._before_reset[name] for name, count in totals.items()}, at_once)
        return totals

    # Findings

    def _request_id(self, pool: _Pool, violation: Violation) -> RequestId | None:
        if violation.row is not None:
            return self._request_at(violation.step, violation.row)
        if violation.slot is None:
            return None
        for audit in pool.audits:
            for name, tensors in audit.pages.items() if audit.step == violation.step else ():
                if any(violation.slot // pool.page_size in each.tolist() for each in tensors):
                    return name
        if violation.writer_step == violation.step - 1 and violation.reason in (
            Reason.NON_FINITE,
            Reason.KV_NOT_WRITTEN,
        ):
            return self._request_at(violation.writer_step, violation.writer_row)  # found just after an early step
        return None

    def _request_at(self, step: int, row: int | None) -> RequestId | None:
        if row is not None and row >= 0 and 0 < (age := self._steps - step) <= len(self._recent):
            with suppress(LookupError):  # padding, or a row that is itself wrong
                return self._recent[-age](row)
        return None

    def _on_violation(self, pool: _Pool, violation: Violation) -> None:
        self._reporter.found(violation)
        if self.settings.mode == "log":
            return
        # A changed constant spoils every request, now and later, so failing some of them would cure nothing.
        if self._victims is None or self.settings.mode == "raise" or violation.reason is Reason.CONSTANT_CHANGED:
            self._fatal.append(violation)
            self._stop(summarise([violation]))
            return
        slot = -1 if violation.slot is None else violation.slot
        pages = {slot // pool.page_size} if 0 <= slot < pool.canary.num_slots else set()
        for audit in pool.audits if violation.row is None else ():
            # All that was computed after the damage is in doubt, and one violation may stand for several requests.
            for tensors in audit.pages.values() if audit.step == violation.step else ():
                pages.update(*(each.tolist() for each in tensors))
        self._victims.send([] if violation.request_id is None else [violation.request_id], pages)

    def break_down(self, error: Exception) -> None:
        """Announce that this worker is not guarded, or no longer."""
        if not isinstance(error, CanaryViolation):
            text = str(error)
            self._reporter.failed(text := text if text.startswith("kv-canary: ") else f"kv-canary: {error!r}")
            self._stop(text)

    def _stop(self, why: str) -> None:
        with suppress(OSError):  # the worker raises too
            if self._victims:
                self._victims.send(stop=why)
