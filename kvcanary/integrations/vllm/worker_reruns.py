"""In each worker: sketches the requests that are to be recomputed, runs their reruns, and compares the two."""

from contextlib import suppress

import numpy as np

from kvcanary import CanaryViolation
from kvcanary.serving.adapter import Survey
from kvcanary.serving.guard import Guard
from kvcanary.serving.recompute import Auditor, LayerGroup, Span, Stage, Ticket, Verdict
from kvcanary.serving.requests import Standing
from kvcanary.serving.settings import Settings
from kvcanary.serving.uploads import upload

from . import needs
from .checker import PoolChecker
from .notes import Holding, RerunChunk, StepNotes
from .pools import PoolPlan
from .release import NULL_BLOCK, CacheGroup, Deployment, ScheduledStep, VllmWorker
from .weights import WeightsVersion
from .zeroing import ZeroingCheck


def comparable(worker: VllmWorker, groups: list[CacheGroup]) -> list[CacheGroup]:
    readable = [group for group in groups if any(view.dtype.is_floating_point for view in group.kv)]
    # With drafts, only the device knows which state a request ended in.
    return [group for group in readable if not (group.is_state and (worker.most_drafts or group.moves_unseen))]


def comparable_drafts(worker: VllmWorker) -> list[CacheGroup]:
    drafts = comparable(worker, list(worker.settled_draft_groups()))
    return drafts if drafts and worker.can_rerun_drafter() else []


def announce_reruns(
    survey: Survey, worker: VllmWorker, plan: PoolPlan, deployment: Deployment, settings: Settings
) -> None:
    groups = comparable(worker, plan.known)
    if settings.recompute == 0:  # the guard says so
        return
    if deployment.obstacle_to_reruns:
        survey.not_covered.append(f"finished requests by recomputing them, {deployment.obstacle_to_reruns}")
    elif not groups:
        survey.not_covered.append("finished requests by recomputing them, since no layer's values can be read")
    else:
        numbers = ", ".join(str(group.index) for group in groups)
        drafts = " and in the draft model" if comparable_drafts(worker) else ""
        survey.covered.append(f"finished requests by recomputing them, in layer groups {numbers}{drafts}")
        if worker.drafter_layers() and not drafts:
            survey.not_covered.append("this kind of draft model's KV, by recomputing it")


class WorkerReruns:
    def __init__(
        self, worker: VllmWorker, guard: Guard, checker: PoolChecker, groups: list[CacheGroup], rank: int
    ) -> None:
        self._worker, self._guard, self._checker, self._keeps_count = worker, guard, checker, rank == 0
        self._auditor = Auditor(guard, worker.numerics())
        numbers = worker.layer_numbers(layer.name for group in groups for layer in group.layers)
        self._groups: dict[CacheGroup, LayerGroup] = {}
        for group in comparable(worker, groups):
            views = [(numbers[layer.name], view) for layer in group.layers for view in layer.views]
            self._groups[group] = LayerGroup(f"layer group {group.index}", views, group.is_state)
        self._drafts = comparable_drafts(worker)
        # The drafter's layers are numbered on from the model's last.
        drafters = dict.fromkeys(layer.name for group in self._drafts for layer in group.layers)
        numbers = {name: number for number, name in enumerate(drafters, worker.depth if drafters else 0)}
        for group in self._drafts:
            views = [(numbers[layer.name], view) for layer in group.layers for view in layer.views]
            name = f"the drafter's part of layer group {group.index}"
            self._groups[group] = LayerGroup(name, views, is_deep=worker.drafts_from_hidden_states)
        self._zeroing = ZeroingCheck(guard, groups if worker.zeroes_blocks else ())
        self._kept: dict[int, tuple[WeightsVersion | None, Standing | None]] = {}
        self._pinned: set[int] = set()
        if worker.has_adapters and needs.is_on(needs.ADAPTERS):
            guard.patches.follow(*worker.pin_adapter, after=lambda _, number: self._pinned.add(number))

    def take_in(self, notes: StepNotes) -> None:
        """The chosen requests' blocks have been freed, and the next forward may write to them."""
        if notes.chosen:
            tickets = [Ticket(*each.ticket) for each in notes.chosen]
            for ticket in tickets:
                name = str(ticket.request_id)
                self._kept[ticket.number] = (self._checker.versions.get(name), self._checker.standings.get(name))
            spans = self._spans([each.holding for each in notes.chosen])
            self._auditor.keep(list(zip(tickets, spans, strict=True)))
        self._auditor.forget(notes.dropped)
        for number in notes.dropped:
            self._kept.pop(number, None)
        if notes.progress and self._keeps_count:
            self._guard.recomputed(notes.progress)

    def refusal(self, number: int, stage: int) -> str | None:
        """One of `REFUSALS`."""
        if number not in self._kept:
            return "whose KV was dropped first"
        (version, standing), weights = self._kept[number], self._checker.weights
        if standing and standing.is_reported:
            return "that were already reported"
        if stage != Stage.FRESH and not weights.may_have_changed:
            weights.look_for_unseen_change()
        if version is None or weights.may_have_changed or version != weights.version(version.adapter):
            return "whose weights changed"
        return self._refusal_of_adapter(version.adapter.number) if version.adapter else None

    def _refusal_of_adapter(self, number: int) -> str | None:
        loaded = self._worker.adapters()
        self._pinned &= loaded
        if number not in loaded:
            return "whose adapter was unloaded"
        if len(self._pinned - {number}) >= self._worker.adapter_slots:
            return "whose adapter has no slot, since all are pinned"
        return None

    def run(self, notes: StepNotes, step: ScheduledStep, chunks: list[RerunChunk]) -> list[int]:
        """Run a hidden step, and return a `Verdict` for each rerun that ends with it.

        The forward runs whatever has become of this rank's guard, since the other ranks would wait for it.
        """
        ending = [chunk for chunk in chunks if chunk.is_last]
        verdicts = [Verdict.NOT_COMPARED] * len(ending)

        def take_blocks() -> None:
            self._checker.follow_blocks(notes)
            for chunk in chunks:
                self._checker.overwrite(chunk.holding.block_ids)

        def before() -> None:
            self._checker.let_go(step.finished_req_ids, step.preempted_req_ids or ())
            self._checker.once_states_are_cached(take_blocks)

        def after() -> None:
            for spans in self._spans([chunk.holding for chunk in chunks if chunk.coarsens]):
                self._auditor.coarsen(spans)
            held = zip(ending, self._spans([chunk.holding for chunk in ending]), strict=True)
            verdicts[:] = self._auditor.compare([(chunk.number, chunk.stage, spans) for chunk, spans in held])
            if ending:
                self._zeroing.look_at(ending[0].holding)
            with suppress(CanaryViolation):  # the scheduler hears of it, and raises it itself
                self._guard.poll()

        self._guard.patches.run(before)
        try:
            self._worker.run_hidden_step(step)
        except Exception:
            for chunk in chunks:  # the engine may serve on, and the scheduler takes these rows for free
                self._worker.remove_hidden_request(chunk.name)
            raise
        self._guard.patches.run(after)
        for chunk in ending:
            self._worker.remove_hidden_request(chunk.name)
        return [int(verdict) for verdict in verdicts]

    def _spans(self, holdings: list[Holding]) -> list[list[Span]]:
        """Each holding's, with one copy to the device for all."""
        places = [(number, group) for number in range(len(holdings)) for group in self._groups]
        held = [self._held(holdings[number], group) for number, group in places]
        spans: list[list[Span]] = [[] for _ in holdings]
        on_device = upload([slots.tolist() for _, slots in held], self._worker.device) if held else ()
        for (number, group), (start, _), slots in zip(places, held, on_device, strict=True):
            spans[number].append(Span(self._groups[group], slots, start))
        return spans

    def _held(self, holding: Holding, group: CacheGroup) -> tuple[int, np.ndarray]:
        """The first position that it still holds, and the slots from there on."""
        blocks, last = np.array(holding.block_ids[group.index], dtype=np.int64), holding.length - 1
        if group.is_state:
            column = self._worker.state_column(group, holding.length)
            slots = blocks[column : column + 1] if holding.has_state else blocks[:0]
            return last, slots[slots != NULL_BLOCK]
        start = 0
        if group.window:  # a connector need not have filled what lies before it
            start = max(0, holding.length - group.window + 1)
        elif group.chunk:
            start = last // group.chunk * group.chunk
        # A drafter may have seen the token that comes next, which a rerun does not know.
        positions = np.arange(start, holding.length - (group in self._drafts))
        pages = blocks[positions // group.block_size]
        released = np.flatnonzero(pages == NULL_BLOCK)
        first = int(released[-1]) + 1 if len(released) else 0
        return start + first, (pages * group.block_size + positions % group.block_size)[first:]
