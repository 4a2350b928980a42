"""In the scheduler's process: offers each finished request for recomputing, and decides when its rerun runs."""

import atexit
import time
from contextlib import suppress
from enum import Enum, auto
from typing import Any

from kvcanary.serving.recompute import Planner
from kvcanary.serving.requests import FinishedRequest
from kvcanary.serving.settings import Settings
from kvcanary.serving.tokens import StandIns

from . import needs
from .hidden_steps import HiddenSteps, OfferedRequest
from .notes import SCREEN, ChosenHolding, Holding, portable
from .release import VllmCore, VllmRequest
from .scheduler import RequestAdmission, SchedulerHooks

CLOSING_SECONDS = 120  # for what is pending when the engine ends

_FORWARDS_BETWEEN_COUNTS = 64
_MOST_HIDDEN_FORWARDS = 8  # between two real steps, unless the user has chosen a share
_LAST_STEPS = 200  # that a connector gets to finish its transfers when the engine ends


class CorePhase(Enum):
    BETWEEN_STEPS = auto()
    IN_A_STEP = auto()  # it stays so if the step has failed
    CLOSING = auto()


class CoreReruns:
    def __init__(self, core: VllmCore, hooks: SchedulerHooks, settings: Settings) -> None:
        self._core, self._hooks, self._scheduler = core, hooks, hooks.scheduler
        self._share_is_chosen = settings.recompute is not None
        self._planner = Planner(settings.recompute)
        self._hidden = HiddenSteps(core, hooks, self._planner)
        self._phase = CorePhase.BETWEEN_STEPS
        self._may_have_reruns = False  # it spares most steps the asking
        self._has_news = False  # whether the counts have changed since the workers were told
        self._told_at = 0  # in forwards
        if not (self._scheduler.num_groups and core.workers_have(SCREEN)):  # a worker that is not guarded says so
            return
        hooks.patches.follow(*self._scheduler.finish, before=self._offer)
        hooks.patches.follow(*core.take_step, after=self._after_step, before=self._before_step)
        hooks.patches.follow(*core.reset_prefix_cache, before=self._hidden.before_cache_reset)
        if core.has_work:
            hooks.patches.widen(*core.has_work, self._has_work)
        if not self._scheduler.deployment.has_twin_schedulers:  # a program may make these calls on one rank alone
            for site in core.interruptions:
                hooks.patches.follow(*site, before=self._before_interruption)
        hooks.patches.follow(*core.shut_down, before=self._close)
        atexit.register(self._close)  # this runs before the workers' own, which were registered earlier

    # Choosing

    def _offer(self, raw: Any, *args: Any, **kwargs: Any) -> None:
        """It has just finished, and still has its blocks."""
        request = VllmRequest(raw)
        admission = self._hooks.admissions.get(request.name)
        if not request.was_answered:
            return
        core, self._has_news = self._core, True
        if admission is None or admission.preemptions != request.preemptions:
            self._planner.skip(len(request.tokens), "that ended while preempted")
        elif request.has_failed:
            self._planner.skip(len(request.tokens), "that failed")
        elif request.adapter and not needs.is_on(needs.ADAPTERS):
            self._planner.skip(len(request.tokens), "whose adapter cannot be watched")
        elif obstacle := self._scheduler.deployment.obstacle_to_reruns or core.obstacle_to_rerun(request):
            self._planner.skip(len(request.tokens), obstacle)
        else:
            self._offer_sound(request, admission)
        if core.forwards >= self._told_at + _FORWARDS_BETWEEN_COUNTS:
            self._hooks.notes.progress, self._told_at = self._planner.progress(), core.forwards

    def _offer_sound(self, request: VllmRequest, admission: RequestAdmission) -> None:
        length, stand_ins = request.certain_length(self._core.speculates), admission.identity.stand_ins
        offered = FinishedRequest(
            id=request.name,
            tokens=request.tokens[:length],
            salt=admission.identity.salt,
            stand_ins=StandIns(*stand_ins) if stand_ins else None,
            hit_end=admission.hit_end,
            load_end=admission.load_end,
            prefill_end=admission.prefill_end,
            was_preempted=admission.preemptions > 0,
            was_speculated=self._core.speculates,
            has_adapter=request.adapter is not None,
            has_unverified_load=self._hooks.transfers is not None and request.name in self._hooks.transfers.unverified,
        )
        if ticket := self._planner.offer(offered, self._core.forwards):
            # An abort can leave two steps in flight. The second feeds the state a token that nobody will be told of.
            holding = Holding(self._scheduler.blocks_of(request.name), length, has_state=request.computed == length)
            offered.source, self._may_have_reruns = OfferedRequest(request, holding), True
            self._hooks.notes.chosen.append(portable(ChosenHolding(tuple(ticket), portable(holding))))

    # Running

    def _before_step(self) -> None:
        if self._phase is CorePhase.CLOSING:
            return
        self._phase = CorePhase.IN_A_STEP
        self._may_have_reruns = self._may_have_reruns and bool(self._hidden)
        if not self._may_have_reruns:
            return
        if self._core.is_idle():
            if self._may_run():
                self._run_a_forward()
        elif self._is_due() and self._may_run():
            self._run_while_busy()

    def _after_step(self, result: Any) -> None:
        self._core.count_forward(result)
        if self._phase is CorePhase.CLOSING:
            return
        if self._has_news and self._core.is_idle():
            if not self._core.has_loop:  # no step will follow until the program has more to ask
                self._catch_up()
            # The last answer has yet to go out. A loop takes one more step after that, which tells of its end.
            is_answering = self._core.has_loop and self._core.has_untold_endings()
            if not (is_answering or (self._hidden and self._may_run())):
                self._tell_workers()
        self._phase = CorePhase.BETWEEN_STEPS

    def _has_work(self) -> bool:
        return bool(self._hidden) and self._may_run() and self._core.is_idle()

    def _before_interruption(self, *args: Any, **kwargs: Any) -> None:
        if self._hidden and self._phase is CorePhase.BETWEEN_STEPS and self._core.is_idle():
            self._catch_up()
            self._tell_workers()

    def _may_run(self) -> bool:
        return self._is_free() and not self._core.is_stopping() and self._hidden.is_worth_trying()

    def _is_free(self) -> bool:
        core = self._core
        # The stages of a pipeline count their steps to know when a request's token comes round.
        if self._scheduler.deployment.has_stages and (core.has_steps_in_flight() or not core.is_idle()):
            return False
        return core.can_take_a_forward() and not core.connector_reads_free_blocks()

    def _is_due(self) -> bool:
        return self._hidden.has_unfinished or self._planner.is_due(self._core.forwards)

    def _catch_up(self) -> None:
        while self._hidden and self._may_run() and not self._core.has_input():
            self._run_a_forward()

    def _run_while_busy(self) -> None:
        """Real requests wait no longer than for one full step of prefill, unless the user has asked for more."""
        budget = self._core.most_tokens
        while self._is_due() and (budget > 0 or self._share_is_chosen):
            if (tokens := self._run_a_forward()) is None:
                return
            budget -= max(tokens, self._core.most_tokens // _MOST_HIDDEN_FORWARDS, 1)

    def _run_a_forward(self) -> int | None:
        core, hidden = self._core, self._hidden
        # An idle server runs no forwards, so nothing else would ever make a rerun due that has to evict.
        cannot_wait = self._share_is_chosen and core.has_loop and core.is_idle()
        is_overdue = cannot_wait or self._phase is CorePhase.CLOSING or self._planner.is_due(core.forwards)
        tokens = hidden.run(is_overdue)
        self._has_news = True
        if self._phase is not CorePhase.CLOSING:
            self._hooks.fail_victims()
        return tokens

    def _tell_workers(self) -> None:
        self._has_news, self._told_at = False, self._core.forwards
        self._hidden.tell_workers()

    # Ending

    def _close(self) -> None:
        atexit.unregister(self._close)
        was_sound, self._phase = self._phase is CorePhase.BETWEEN_STEPS, CorePhase.CLOSING
        # Twins end at their own times, and one alone cannot run a forward.
        if was_sound and self._hooks.patches.active and not self._scheduler.deployment.has_twin_schedulers:
            with suppress(Exception):  # a signal may have ended the workers first. What is left counts as not done
                self._finish_pending()

    def _finish_pending(self) -> None:
        core, deadline = self._core, time.monotonic() + CLOSING_SECONDS
        self._hidden.timeout = CLOSING_SECONDS
        if core.can_take_a_forward():
            core.abort_everything()  # requests that a program has left unfinished are offered too, and free their rows
            for _ in range(_LAST_STEPS):
                if not self._hidden or self._is_free():
                    break
                core.step()
                time.sleep(0.001)
            while self._hidden and time.monotonic() < deadline and self._is_free():
                if self._run_a_forward() is None:
                    break
        self._hidden.give_way()
        self._planner.give_all_up("that were still waiting when the engine ended")
        if self._has_news:
            self._tell_workers()
