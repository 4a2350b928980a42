"""In each worker: sets memory aside, builds the canaries once the pool has its size, and hooks the worker's life."""

import atexit
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any

from kvcanary import Canary
from kvcanary.serving.adapter import Survey
from kvcanary.serving.guard import Guard
from kvcanary.serving.patches import Hook
from kvcanary.serving.relay import Message, Relay
from kvcanary.serving.settings import Settings
from kvcanary.serving.versions import unsupported

from . import needs
from .checker import PoolChecker
from .hosts import NEWS, is_on_another_host
from .needs import RELEASE
from .notes import ANSWER, ATTRIBUTE, CANCEL, REFUSALS, RUN, SCREEN, RerunChunk, StepNotes, TransferAnswer, portable
from .pools import PoolPlan, less_our_share, plan_pools, refuse_what_cannot_be_checked
from .recording import record
from .release import ScheduledStep, VllmWorker, allowing_gpu_waits, calling_on_arrival, keep_on_worker
from .scheduler import local_workers
from .worker_reruns import WorkerReruns, announce_reruns
from .worker_transfers import TransferPlan, WorkerTransfers


class WorkerPhase(Enum):
    STARTING = auto()  # the warm-up sends made-up requests, and the pool may have no size yet
    SERVING = auto()
    ASLEEP = auto()  # the pool has no memory
    WOKEN = auto()  # the pool is empty, and the next notes still tell of the time before
    CLOSED = auto()


class WorkerHooks:
    """vLLM's `Adapter`. docs/vllm.md has a timeline of its hooks."""

    def __init__(self, wrapper: Any, settings: Settings) -> None:
        rank, self._deployment = VllmWorker.identify(wrapper)
        self._rank, self._wrapper = rank, wrapper
        name = (
            f"rank {rank} of engine {self._deployment.index}" if self._deployment.is_one_of_several else f"rank {rank}"
        )
        self._relay = Relay() if is_on_another_host(self._deployment) else None
        self.guard = guard = Guard(settings, RELEASE.name(), name, scheduler=self._deployment.key, relay=self._relay)
        keep_on_worker(wrapper, NEWS, self._news)
        self._phase = WorkerPhase.STARTING
        self._transfer_plan: TransferPlan | None = None
        self._transfers: WorkerTransfers | None = None
        with guard.attaching(), RELEASE.expecting_internals():
            self._worker = worker = VllmWorker(wrapper)
            refuse_what_cannot_be_checked(worker, self._deployment, settings)
            guard.patches.wrap(*worker.measure_memory, self._set_memory_aside)
            guard.patches.wrap(*worker.warm_up, self._warm_up)
            if needs.is_on(needs.EXTENSIBLE):
                guard.patches.wrap(*worker.extend_pool, self._extend_pool)
            guard.patches.wrap(*worker.shut_down, self._shut_down)

    # Starting

    def _less_our_share(self, kv_bytes: int) -> int:
        with RELEASE.expecting_internals():
            return less_our_share(kv_bytes, self._worker.layer_costs())

    def _set_memory_aside(self, original: Hook) -> int:
        available = original()
        return available if self._worker.has_fixed_pool else self._less_our_share(available)

    def _warm_up(self, original: Hook) -> Any:
        result = original()
        if not self._worker.has_extensible_pool:
            self._attach()
        elif not self._worker.has_fixed_pool:
            return self._worker.shrink_measured_pool(result, self._less_our_share)
        return result

    def _extend_pool(self, original: Hook, num_blocks: int) -> None:
        original(num_blocks)
        self._attach()

    def _attach(self) -> None:
        if self._phase is not WorkerPhase.STARTING:
            raise unsupported("a pool that is set up a second time", "restart the engine")
        with self.guard.attaching(), RELEASE.expecting_internals():
            self.guard.attach(self)

    def survey(self) -> Survey:
        self._plan = plan = plan_pools(self._worker, self.guard.settings)
        survey = Survey(
            pools=plan.pools(self._worker),
            covered=plan.covered,
            not_covered=[*plan.not_covered, *needs.probe().gaps],
            rank=self._rank,
            ranks=self._deployment.ranks,
            setup=self._worker.setup(min((group.block_size for group in plan.known), default=None)),
        )
        if plan.checked and needs.is_on(needs.RERUNS):
            announce_reruns(survey, self._worker, plan, self._deployment, self.guard.settings)
        if plan.checked and self._worker.has_connector and needs.is_on(needs.RECEIPTS):
            self._transfer_plan = TransferPlan(self._worker, plan)
            self._transfer_plan.announce(survey)
        return survey

    def connect(self, canaries: Sequence[Canary]) -> None:
        if canaries:
            groups = dict(zip(canaries, self._plan.overlays(), strict=True))
            self._checker = PoolChecker(self._worker, self.guard, self._plan, groups)
            if needs.is_on(needs.RERUNS):
                self._offer_reruns()
            if self._transfer_plan:
                self._hook_transfers(self._transfer_plan)
            self._hook_steps(self._plan)
            self._phase = WorkerPhase.SERVING
        atexit.register(self._close)

    def _offer_reruns(self) -> None:
        self._reruns = WorkerReruns(self._worker, self.guard, self._checker, self._plan.known, self._rank)
        for name, method in {SCREEN: self._screen, RUN: self._run, CANCEL: self._worker.remove_hidden_request}.items():
            keep_on_worker(self._wrapper, name, method)

    def _hook_transfers(self, plan: TransferPlan) -> None:
        worker, patches = self._worker, self.guard.patches
        self._transfers = transfers = WorkerTransfers(worker, self.guard, self._checker, plan)
        keep_on_worker(self._wrapper, ANSWER, self._answer)
        patches.follow(*worker.list_failed_loads, after=transfers.note_failures)
        if any(share.group.is_state for share in plan.shares):
            patches.follow(*worker.before_forward, after=transfers.note_checkpoints)
        for site in (worker.sample, worker.embed):
            patches.follow(*site, after=allowing_gpu_waits(transfers.after_step))

    def _hook_steps(self, plan: PoolPlan) -> None:
        worker, patches = self._worker, self.guard.patches
        patches.follow(
            *worker.execute, after=allowing_gpu_waits(self._executed), before=allowing_gpu_waits(self._before_executing)
        )
        patches.follow(*worker.before_forward, after=allowing_gpu_waits(self._checker.before_forward))
        if any(group.is_state for group in plan.checked) and (planner := worker.checkpoint_planner):
            patches.follow(*planner, after=self._checker.add_checkpoints)
        if self._checker.follows_sampling:
            patches.follow(*worker.accept_drafts, after=self._checker.after_accepting)
        if self._checker.caches_states_late:
            patches.follow(*worker.hear_of_tokens, after=allowing_gpu_waits(self._checker.after_late_caching))
        if self.guard.settings.mode != "log":
            patches.wrap(*worker.sample, self._look_before_handing_out)
            patches.wrap(*worker.embed, self._look_before_handing_out)
        patches.follow(*worker.sleep, before=self._fall_asleep)
        patches.follow(*worker.discard, before=self._before_discarding)
        patches.follow(*worker.wake_up, after=self._woke_up)
        if lending := worker.lending_sites():
            release, recommit = lending
            patches.follow(*release, before=self._fall_asleep)
            patches.follow(*recommit, after=self._begin_afresh)
        local_workers[self._deployment.key] = self

    # Serving

    def _before_executing(self, step: ScheduledStep, *args: Any, dummy_run: bool = False, **kwargs: Any) -> None:
        if dummy_run:
            return
        if not hasattr(step, ATTRIBUTE):
            scheduler = "a scheduler that is not vLLM's own, or that kvcanary could not hook"
            raise unsupported(scheduler, "use the default one")
        notes: StepNotes | None = getattr(step, ATTRIBUTE)
        if notes is None:
            return
        if self._phase is WorkerPhase.ASLEEP:
            self._take_in_asleep(step, notes)
            return
        if not notes.is_plain or self._phase is WorkerPhase.WOKEN:
            self._take_in(notes)
        self._checker.before_step(step, notes)
        if self._transfers:
            self._transfers.before_step(step, notes)

    def _take_in_asleep(self, step: ScheduledStep, notes: StepNotes) -> None:
        """A request that was kept may be cancelled. Nothing may touch the pool, and all has been audited."""
        self._checker.let_go(step.finished_req_ids, step.preempted_req_ids or ())
        if notes.traffic:
            record(self.guard, step, notes.traffic, notes.identities)
        if notes.dropped or notes.progress:
            notes.chosen.clear()
            self._reruns.take_in(notes)

    def _take_in(self, notes: StepNotes) -> None:
        """Before any block is used again."""
        if self._phase is WorkerPhase.WOKEN:
            self._phase = WorkerPhase.SERVING
            # Emptying the pool has already freed what was freed before it, and finished requests' KV has gone.
            del notes.pages[: notes.emptied_at]
            notes.chosen.clear()
            notes.decoded.clear()
        if self._transfers:
            self._transfers.take_in(notes)
        if notes.chosen or notes.dropped or notes.progress:
            self._reruns.take_in(notes)

    def _executed(self, _: Any, step: ScheduledStep, *args: Any, dummy_run: bool = False, **kwargs: Any) -> None:
        if not dummy_run and self._phase is WorkerPhase.SERVING and (notes := getattr(step, ATTRIBUTE)):
            self._checker.after_step(step, notes)
            if self._transfers and not step.total_num_scheduled_tokens:
                self._transfers.after_step()

    def _look_before_handing_out(self, original: Hook, *args: Any, **kwargs: Any) -> Any:
        """By the time that a step's tokens reach the host, so has all that its checks found."""
        return calling_on_arrival(original(*args, **kwargs), self._poll)

    def _poll(self) -> None:
        self.guard.patches.run(self.guard.poll)

    def idle(self, is_paused: bool) -> None:
        if self._phase in (WorkerPhase.SERVING, WorkerPhase.WOKEN):
            if not is_paused:
                self.guard.patches.run(self._checker.audit_the_rest)
            if self._transfers:
                self.guard.patches.run(self._transfers.idle)
            self.guard.patches.run(self._checker.idle)

    # What the core calls between steps. The ranks must stay in step even if this one is no longer guarded.

    def _screen(self, notes: StepNotes, reruns: list[tuple[int, int]]) -> list[int]:
        """For each ticket and stage, the index of the reason in `REFUSALS`."""
        refusals = [len(REFUSALS) - 1] * len(reruns)

        def screen() -> None:
            if self._phase is not WorkerPhase.SERVING:
                notes.chosen.clear()  # their KV went with the pool's memory
            self._reruns.take_in(notes)
            if self._phase is not WorkerPhase.ASLEEP:
                refusals[:] = [REFUSALS.index(self._reruns.refusal(number, stage)) for number, stage in reruns]

        self.guard.patches.run(screen)
        return refusals

    def _run(self, notes: StepNotes, step: ScheduledStep, chunks: list[RerunChunk]) -> list[int]:
        self.guard.patches.run(lambda: self._take_in(notes))
        setattr(step, ATTRIBUTE, None)  # so that the hooks of real steps pass it by
        return self._reruns.run(notes, step, chunks)

    def _answer(self) -> Any:
        return self._transfers.answer() if self._transfers else portable(TransferAnswer())

    def _news(self, is_closing: bool) -> Message | None:
        """Nobody can ask a worker anything once it has been shut down, so it closes at the last question."""
        if self._relay is None:
            return None
        if is_closing:
            self._close()
        return self._relay.take()

    # Sleeping and stopping

    def _fall_asleep(self, *args: Any, **kwargs: Any) -> None:
        self.idle(is_paused=False)
        self._phase = WorkerPhase.ASLEEP

    def _before_discarding(self, tags: Sequence[str]) -> None:
        if self._worker.includes_pool(tags):
            self._fall_asleep()

    def _woke_up(self, _: None, tags: Sequence[str] | None = None) -> None:
        if self._worker.includes_pool(tags):
            self._begin_afresh(None)

    def _begin_afresh(self, _: None) -> None:
        if self._phase is WorkerPhase.ASLEEP:
            self._phase = WorkerPhase.WOKEN
            self.guard.reset()

    def _shut_down(self, original: Hook) -> None:
        self._close()
        original()

    def _close(self) -> None:
        if self._phase is WorkerPhase.CLOSED:
            return
        atexit.unregister(self._close)
        local_workers.pop(self._deployment.key, None)
        if self._phase in (WorkerPhase.SERVING, WorkerPhase.WOKEN):
            with suppress(Exception):  # the engine may be going down with its device; the guard has said so
                self.guard.patches.run(self._checker.audit_the_rest)
                if self._transfers:
                    self.guard.patches.run(self._transfers.close)
        self._transfers = self._transfer_plan = None
        self.guard.close()
        self._phase = WorkerPhase.CLOSED
        for holder_of_memory in ("_plan", "_checker", "_reruns"):
            vars(self).pop(holder_of_memory, None)
