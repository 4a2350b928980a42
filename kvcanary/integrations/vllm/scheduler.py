"""In the scheduler's process: writes the notes that go to the workers with each step."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from kvcanary.serving.patches import Hook, ReportingPatches
from kvcanary.serving.reporter import Reporter
from kvcanary.serving.settings import Settings
from kvcanary.violations import CanaryViolation

from . import needs
from .needs import RELEASE
from .notes import ATTRIBUTE, RequestIdentity, StepNotes, portable
from .recording import TrafficWatch
from .release import NewRequest, PoolBlock, ScheduledStep, VllmRequest, VllmScheduler
from .transfers import SchedulerTransfers
from .victims import Aborter

_PLAIN = portable(StepNotes(is_plain=True))  # nothing is ever added to these


class LocalWorker(Protocol):
    def idle(self, is_paused: bool) -> None: ...


# Workers in the scheduler's own process, by engine. With no busy loop, nothing else tells them that it is idle.
local_workers: dict[str, LocalWorker] = {}


class RequestAdmission(NamedTuple):
    """How a request last came to the workers. The ends are those of `serving.requests.FinishedRequest`."""

    identity: RequestIdentity
    hit_end: int
    load_end: int
    prefill_end: int
    preemptions: int


class SchedulerHooks:
    def __init__(self, scheduler: VllmScheduler, settings: Settings) -> None:
        self.scheduler, self._settings = scheduler, settings
        self.admissions: dict[str, RequestAdmission] = {}  # until the step after a request has finished
        self._noted: StepNotes | None = None
        self._held: set[int] = set()  # the blocks that workers take for allocated
        self.transfers: SchedulerTransfers | None = None
        self._tells_frees = settings.checks().track_allocations or settings.checks().poison
        self.patches = patches = ReportingPatches(self._break_down, harmless=settings.mode == "log")
        try:
            self.aborter = Aborter(scheduler, patches, settings.mode) if settings.mode != "log" else None
            self._hook()
        except Exception:
            patches.undo()
            raise

    def _hook(self) -> None:
        scheduler, patches = self.scheduler, self.patches
        patches.follow(*scheduler.schedule, after=self._scheduled)
        self._traffic = None
        if needs.is_on(needs.TRAFFIC):
            self._traffic = TrafficWatch(scheduler, patches, lambda name: self.admissions[name].hit_end)
        self._follows_every_step = scheduler.has_connector or (self._traffic is not None and scheduler.speculates)
        before = self._before_taking_output if self.aborter or scheduler.has_connector else None
        patches.follow(*scheduler.take_output, after=self._took_output, before=before)
        # In a plain pool the next write replaces a block's old records, so no worker needs to hear of it.
        is_plain = scheduler.num_groups == 1 and not scheduler.zeroes_blocks and not scheduler.has_connector
        if self._tells_frees or not is_plain:
            patches.follow(*scheduler.allocate_blocks, after=self._allocated)
        if self._tells_frees:
            patches.wrap(*scheduler.free_blocks, self._free)
            patches.follow(*scheduler.reset_blocks, after=self._was_reset)
        if scheduler.has_connector:
            self.transfers = SchedulerTransfers(scheduler, patches, self._settings, lambda: self.notes)

    def _break_down(self, error: Exception) -> None:
        if not isinstance(error, CanaryViolation):
            Reporter(self._settings, RELEASE.name(), "the scheduler").failed(error)

    @property
    def notes(self) -> StepNotes:
        """Those for the next step."""
        if self._noted is None:
            self._noted = portable(StepNotes())
        return self._noted

    def take_notes(self) -> StepNotes:
        notes, self._noted = self.notes, None
        return notes

    def take_rerun_notes(self) -> StepNotes:
        """Only what concerns reruns. The rest waits for the next forward, real or hidden."""
        notes = self.notes
        taken = StepNotes(chosen=notes.chosen, dropped=notes.dropped, progress=notes.progress)
        notes.chosen, notes.dropped, notes.progress = [], [], None
        return portable(taken)

    # Each step

    def _scheduled(self, step: ScheduledStep, *args: Any, **kwargs: Any) -> None:
        has_changes = step.scheduled_new_reqs or step.finished_req_ids or step.preempted_req_ids
        if has_changes or self._follows_every_step:
            self._take_note_of(step)
        setattr(step, ATTRIBUTE, self.take_notes() if has_changes or self._noted else _PLAIN)

    def _take_note_of(self, step: ScheduledStep) -> None:
        for name in step.finished_req_ids:
            self.admissions.pop(name, None)
        for new in step.scheduled_new_reqs:
            request = self.scheduler.request(new.req_id)
            assert request is not None
            self._admit(request, new)
        if self._traffic and (news := self._traffic.news_of(step)):
            self.notes.traffic = news
        if self.transfers:
            self.transfers.scheduled(step)

    def _admit(self, request: VllmRequest, new: NewRequest) -> None:
        identity = self.notes.identities[request.name] = RequestIdentity.of(request)
        loaded = self.transfers.admit(request, new) if self.transfers else None
        self.admissions[request.name] = RequestAdmission(
            identity,
            hit_end=min(loaded.start, new.num_computed_tokens) if loaded else new.num_computed_tokens,
            load_end=new.num_computed_tokens,
            prefill_end=len(request.tokens),
            preemptions=request.preemptions,
        )

    def _before_taking_output(self, step: ScheduledStep, *args: Any, **kwargs: Any) -> None:
        if self.transfers:
            self.transfers.take_answers(step)
        self.fail_victims()

    def fail_victims(self) -> None:
        if self.aborter:
            self.aborter.fail_victims()

    def _took_output(self, outputs: dict[int, Any], *args: Any, **kwargs: Any) -> None:
        scheduler = self.scheduler
        if self.aborter:
            self.aborter.tell_clients(outputs)
        if scheduler.is_running() or scheduler.has_work():
            return
        if worker := local_workers.get(scheduler.deployment.key):
            worker.idle(is_paused := scheduler.holds_running_requests())
            if not is_paused:  # the victims of a paused engine wait for its next outputs
                self.fail_victims()

    # vLLM keeps cached blocks in its free queue. To a canary a block is free with no reference and no hash.

    def _allocated(self, blocks: list[PoolBlock], *args: Any, **kwargs: Any) -> None:
        ids = [block.block_id for block in blocks]
        if self._tells_frees:
            self.notes.pages.append((False, [page for page in ids if page in self._held]))
            self._held.update(ids)
        self.notes.pages.append((True, ids))

    def _free(self, original: Hook, ordered_blocks: Iterable[PoolBlock], *args: Any, **kwargs: Any) -> None:
        blocks = [block for block in ordered_blocks if not block.is_null]
        original(blocks, *args, **kwargs)
        freed = [block.block_id for block in blocks if block.ref_cnt == 0 and block.block_hash is None]
        self._held.difference_update(freed)
        # More releases than references is a double free, even of a block that the cache had kept.
        freed_twice = [block.block_id for block in blocks if block.ref_cnt < 0]
        self.notes.pages.append((False, freed + freed_twice + freed_twice))

    def _was_reset(self, is_empty: bool) -> None:
        if is_empty:
            self.notes.pages.append((False, list(self._held)))
            self.notes.emptied_at, self._held = len(self.notes.pages), set()
