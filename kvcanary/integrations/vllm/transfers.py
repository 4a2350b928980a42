"""In the scheduler's process of an engine with a connector: follows its loads, and has the workers issue receipts."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from kvcanary.serving.patches import Hook, ReportingPatches
from kvcanary.serving.receipts import RUN, ArrivalOutcome
from kvcanary.serving.settings import Settings

from . import needs
from .notes import ANSWER, NOTE, RequestKV, StepNotes, TransferAnswer
from .release import NewRequest, ScheduledStep, VllmCore, VllmRequest, VllmScheduler


class SchedulerTransfers:
    """`notes` gives those for the next step."""

    def __init__(
        self, scheduler: VllmScheduler, patches: ReportingPatches, settings: Settings, notes: Callable[[], StepNotes]
    ) -> None:
        needs.require(needs.CONNECTORS)
        self._scheduler, self._patches, self._notes = scheduler, patches, notes
        self._loading: dict[str, range] = {}  # the positions that a connector is to bring, by request
        self._arrived: dict[str, range] = {}  # those that it has brought, until the request runs
        self._is_checking = needs.is_on(needs.RECEIPTS)
        self._issues_receipts = self._is_checking and issues_receipts(scheduler.only_hands_over, settings)
        self._is_aborting = settings.mode == "abort"
        self._prefill_ends: dict[str, int] = {}  # of the running requests
        self._prefilling: set[str] = set()
        self._questions: Questions | None = None
        self._withheld: WithheldBlocks | None = None
        self._unjudged: set[str] = set()
        self._hand_overs: dict[str, list[str]] = {}  # each note, as far as the workers have sent it
        self.unverified: set[str] = set()  # requests with a load that no receipt vouched for
        patches.follow(*scheduler.allocate_slots, after=self._allocated_slots)
        patches.follow(*scheduler.load_arrived, before=self._load_arrived)
        if self._is_checking:
            patches.follow(*scheduler.finish, before=self._leaving)
            patches.follow(*scheduler.preempt, before=self._leaving)
            patches.follow(*scheduler.finish_for_connector, after=self._attach_note)

    def ask_through(self, core: VllmCore) -> None:
        """From now on, the workers' outcomes and notes are fetched. Twin schedulers would each hear of one rank."""
        if self._is_checking and not self._scheduler.deployment.has_twin_schedulers and core.workers_have(ANSWER):
            self._questions = Questions(core)
            self._patches.follow(*self._scheduler.schedule, before=self._questions.ask)
            if self._is_aborting:
                self._withheld = WithheldBlocks(self._scheduler, self._patches)

    # Each step

    def admit(self, request: VllmRequest, new: NewRequest) -> range:
        """Returns the positions that were loaded for it, or will be in this step."""
        arrived = self._arrived.pop(request.name, range(0))
        if arriving := self._take_loaded(request.name, new.num_computed_tokens):
            self._notes().arriving.append(self._load_of(request, arriving))
        if self._is_checking:
            self._prefill_ends[request.name] = len(request.tokens)
            self._prefilling.add(request.name)
        return arriving or arrived

    def scheduled(self, step: ScheduledStep) -> None:
        for name in step.finished_req_ids:
            self._loading.pop(name, None)
            self._arrived.pop(name, None)
            self.unverified.discard(name)
        has_question = bool(self._unjudged)
        for name in self._prefilling & step.num_scheduled_tokens.keys():
            request = self._scheduler.request(name)
            assert request is not None
            start, end = request.computed - step.num_scheduled_tokens[name], min(request.computed, len(request.tokens))
            if is_last := end >= self._prefill_ends[name]:
                self._prefilling.remove(name)
            hands_over = is_last and request.is_decoded_elsewhere and self._questions is not None
            if start < end and (hands_over or self._issues_receipts):
                written = self._kv_of(request, start, end, hands_over=hands_over, has_drafts=request.computed > end)
                self._notes().writing.append(written)
            if hands_over:
                self._hand_overs[name], has_question = [], True
        if has_question and self._questions:
            self._questions.expect(step)

    def take_answers(self, step: ScheduledStep) -> None:
        """Call it before a step's victims are failed: by now every worker has judged that step's loads."""
        for name, outcome in self._questions.outcomes(step, self._hand_overs) if self._questions else ():
            if name in self._unjudged:
                self._unjudged.remove(name)
                if outcome == ArrivalOutcome.UNVERIFIED:
                    self.unverified.add(name)
                if outcome != ArrivalOutcome.BAD and self._withheld:
                    self._withheld.release(name)

    # Loads

    def _allocated_slots(
        self,
        blocks: Any,
        raw: Any,
        *args: Any,
        num_new_computed_tokens: int = 0,
        num_external_computed_tokens: int = 0,
        **kwargs: Any,
    ) -> None:
        if blocks is not None and num_external_computed_tokens:
            request = VllmRequest(raw)
            start = request.computed + num_new_computed_tokens
            self._loading[request.name] = range(start, start + num_external_computed_tokens)
            self._notes().starts_a_load = True

    def _load_arrived(self, raw: Any) -> None:
        """These blocks now enter the prefix cache, so others may read them although this request never runs."""
        request = VllmRequest(raw)
        if loaded := self._take_loaded(request.name, request.computed):
            self._arrived[request.name] = loaded
            self._notes().arrived.append(self._load_of(request, loaded))
        elif self._withheld:
            self._withheld.forget(request.name)

    def _take_loaded(self, name: str, computed: int) -> range:
        """If a load has failed in part, `computed` ends before that part."""
        planned = self._loading.pop(name, range(0))
        return range(planned.start, min(planned.stop, computed))

    def _load_of(self, request: VllmRequest, positions: range) -> RequestKV:
        load = self._kv_of(request, positions.start, positions.stop, is_loaded=True)
        if self._questions:
            self._unjudged.add(request.name)
        if self._is_checking and not request.preemptions and self._scheduler.loads_from_its_sender(request.name):
            load.note = request.transfer_parameter(NOTE)
        return load

    def _kv_of(self, request: VllmRequest, start: int, end: int, **more: bool) -> RequestKV:
        return RequestKV.of(request, range(start, end), self._scheduler.blocks_of(request.name), **more)

    # Requests that end

    def _leaving(self, raw: Any, *args: Any, **kwargs: Any) -> None:
        """It has finished or is being preempted. What it decoded gets receipts now, and not step by step."""
        request = VllmRequest(raw)
        name = request.name
        self._prefilling.discard(name)
        self._unjudged.discard(name)
        if self._withheld:
            self._withheld.forget(name)
        start = self._prefill_ends.pop(name, None)
        if start is not None and self._issues_receipts and not request.has_failed:
            speculates = self._scheduler.speculates
            if start < (end := request.certain_length(speculates) // RUN * RUN):
                self._notes().decoded.append(self._kv_of(request, start, end, has_drafts=speculates))

    def _attach_note(self, result: tuple[bool, dict[str, Any] | None], raw: Any) -> None:
        """A router passes these parameters on to the engine that decodes."""
        _, parameters = result
        if (note := self._hand_overs.pop(VllmRequest(raw).name, None)) and parameters:
            parameters[NOTE] = note


def issues_receipts(only_hands_over: bool, settings: Settings) -> bool:
    """A hand-over brings its own note, so with no store and no server nobody would ask for a receipt."""
    return bool(settings.receipts) or not only_hands_over


class Questions:
    """Asks the workers what they made of a step. The question follows that step at once, so nobody waits for it."""

    def __init__(self, core: VllmCore) -> None:
        self._core = core
        self._unasked: ScheduledStep | None = None
        self._asked: dict[int, tuple[ScheduledStep, Future[list[TransferAnswer]]]] = {}  # by the step's id
        self._heard: dict[str, dict[int, int]] = {}  # each rank's outcome, until all have judged the request's load

    def expect(self, step: ScheduledStep) -> None:
        self._unasked = step

    def ask(self, *args: Any, **kwargs: Any) -> None:
        if (step := self._unasked) is not None:
            self._unasked, self._asked[id(step)] = None, (step, self._core.begin_to_call_workers(ANSWER))

    def outcomes(self, step: ScheduledStep, hand_overs: dict[str, list[str]]) -> list[tuple[str, int]]:
        """Those of the loads that every rank has now judged. The ranks' notes are added to `hand_overs`."""
        if step is self._unasked:
            self.ask()
        if id(step) not in self._asked:
            return []
        answers = self._asked.pop(id(step))[1].result()
        for rank, answer in enumerate(answers):
            for name, note in answer.notes:
                hand_overs.get(name, []).extend(note)
            for name, outcome in answer.outcomes:
                self._heard.setdefault(name, {})[rank] = outcome
        whole = [name for name, ranks in self._heard.items() if len(ranks) == len(answers)]
        return [(name, max(self._heard.pop(name).values())) for name in whole]


class WithheldBlocks:
    """Keeps a request's blocks out of the prefix cache, from the start of its load until that has been judged."""

    def __init__(self, scheduler: VllmScheduler, patches: ReportingPatches) -> None:
        self._postponed: dict[str, Callable[[], object] | None] = {}  # the latest call that would have cached them
        patches.wrap(*scheduler.allocate_slots, self._allocate)
        patches.wrap(*scheduler.cache_blocks, self._cache)

    def _allocate(self, original: Hook, raw: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("num_external_computed_tokens"):
            return original(raw, *args, **kwargs)
        self._postponed[name := VllmRequest(raw).name] = None
        if (blocks := original(raw, *args, **kwargs)) is None:
            self.forget(name)
        return blocks

    def _cache(self, original: Hook, raw: Any, tokens: int) -> None:
        if self._postponed and (name := VllmRequest(raw).name) in self._postponed:
            self._postponed[name] = lambda: original(raw, tokens)
        else:
            original(raw, tokens)

    def release(self, name: str) -> None:
        if cache := self._postponed.pop(name, None):
            cache()

    def forget(self, name: str) -> None:
        self._postponed.pop(name, None)
