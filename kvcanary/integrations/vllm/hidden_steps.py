"""In the scheduler's process: runs reruns as forwards of their own, between two of the engine's.

A rerun borrows free blocks and a free row, and is in none of the scheduler's queues. So no client, metric, event or
connector hears of it, and the real requests' batches are what they would have been.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kvcanary.serving.patches import Hook, Patches
from kvcanary.serving.recompute import Planner, Rerun, Verdict

from .notes import CANCEL, REFUSALS, RUN, SCREEN, Holding, RerunChunk, portable
from .release import HiddenRequest, VllmCore, VllmRequest, largest_among_twins
from .scheduler import SchedulerHooks

# Unless it is overdue, a rerun may push only the coldest part of the prefix cache out: one free block in this many.
_COLDEST = 8
# When a busy engine has had no room, it is left alone for so many forwards, and twice as many each further time.
_FIRST_WAIT, _LONGEST_WAIT = 4, 1024


class OfferedRequest(NamedTuple):
    """The `source` of a `FinishedRequest`."""

    request: VllmRequest
    holding: Holding


class _Running(NamedTuple):
    rerun: Rerun
    request: HiddenRequest

    @property
    def left(self) -> int:
        return len(self.rerun.request.tokens) - self.request.computed


class _Setback(NamedTuple):
    """The last time that there was no room."""

    forwards: int
    wait: int
    was_idle: bool


class HiddenSteps:
    """At most one rerun is unfinished between two calls of `run`. It gives way as soon as a request needs its room."""

    def __init__(self, core: VllmCore, hooks: SchedulerHooks, planner: Planner) -> None:
        self._core, self._hooks, self._planner = core, hooks, planner
        self._unfinished: _Running | None = None
        self._while_unfinished = Patches()
        self._begun: list[_Running] = []  # those that the present call of `run` has had in hand
        self._setback: _Setback | None = None
        self.timeout: float | None = None  # of each call to the workers

    def __bool__(self) -> bool:
        """Whether any rerun waits, or is unfinished."""
        return self._unfinished is not None or len(self._planner) > 0

    @property
    def has_unfinished(self) -> bool:
        return self._unfinished is not None

    def is_worth_trying(self) -> bool:
        if (setback := self._setback) is None:
            return True
        if self._core.is_idle():
            return not setback.was_idle or self._core.forwards > setback.forwards
        return self._core.forwards >= setback.forwards + setback.wait

    def before_cache_reset(self) -> None:
        """It fails while any block is in use, and afterwards a rerun has nothing to evict."""
        self.give_way()
        self._setback = None

    def _set_back(self) -> None:
        wait = min(2 * self._setback.wait, _LONGEST_WAIT) if self._setback else _FIRST_WAIT
        self._setback = _Setback(self._core.forwards, wait, self._core.is_idle())

    def run(self, is_overdue: bool) -> int | None:
        """Run one forward, and return its tokens. None, if there is no room. 0, if its reruns were all dropped."""
        core, running = self._core, self._take_unfinished()
        if running is None and core.free_rows() <= 0:
            if core.is_idle():  # a busy engine may have a row after any step, and looking costs nothing
                self._set_back()
            return None
        reruns = [running.rerun] if running else self._planner.take(core.most_tokens, core.free_rows())
        self._begun = [running] if running else []
        try:
            if not (reruns := self._screen(reruns)):
                return 0
            return self._run_forward(reruns, running, is_overdue)
        finally:
            for each in reversed(self._begun):  # so that the free blocks are in their old order again
                if each is not self._unfinished:
                    self._let_go(each)

    def tell_workers(self) -> None:
        """Of the chosen and dropped requests, and of the counts, without waiting for the next step."""
        self._screen([])

    def drop(self, rerun: Rerun, cause: str) -> None:
        self._planner.drop(rerun, cause)
        self._hooks.notes.dropped.append(rerun.number)

    def _screen(self, reruns: Sequence[Rerun]) -> list[Rerun]:
        """Only the workers know whether the weights are still those that served a request."""
        self._hooks.notes.progress = self._planner.progress()
        asked = [(rerun.number, int(rerun.stage)) for rerun in reruns]
        refusals = self._ask(SCREEN, self._hooks.take_rerun_notes(), asked)
        for rerun, refusal in zip(reruns, refusals, strict=True):
            if cause := REFUSALS[refusal]:
                self.drop(rerun, cause)
        return [rerun for rerun, refusal in zip(reruns, refusals, strict=True) if not refusal]

    def _ask(self, method: str, *args: Any) -> list[int]:
        """The highest of the ranks' answers to each question."""
        answers = [
            max(each) for each in zip(*self._core.call_workers(method, *args, timeout=self.timeout), strict=True)
        ]
        if answers and self._hooks.scheduler.deployment.has_twin_schedulers:
            return largest_among_twins(torch.tensor(answers, device="cpu")).tolist()
        return answers

    def _run_forward(self, reruns: list[Rerun], unfinished: _Running | None, is_overdue: bool) -> int | None:
        core, step = self._core, self._core.new_hidden_step()
        batch: list[_Running] = []
        for rerun in reruns:
            running = unfinished or self._begin(rerun)
            room = core.most_tokens - step.total_num_scheduled_tokens - core.draft_slots * (len(batch) + 1)
            tokens = _chunk_of(running, room)
            if batch and not (tokens == running.left and self._can_join(running, batch)):
                break
            if not (unfinished or self._spares_the_cache(running, is_overdue)):
                break
            if not core.add_to_hidden_step(step, running.request, tokens):
                break
            batch.append(running)
        if not batch and is_overdue and core.holds_no_blocks():
            self._planner.give_up(reruns[0], "too long for the pool")
            self._hooks.notes.dropped.append(reruns[0].number)
            self._planner.put_back(reruns[1:])
            return 0
        self._planner.put_back(reruns[len(batch) :])
        if not batch:
            self._set_back()
            return None

        chunks = [self._chunk_for_workers(each) for each in batch]
        verdicts = iter(self._ask(RUN, self._hooks.take_notes(), step, chunks))
        for running in batch:
            if running.left:
                self._keep_unfinished(running)
            else:
                self._finish(running.rerun, next(verdicts))
        return step.total_num_scheduled_tokens

    def _begin(self, rerun: Rerun) -> _Running:
        name = f"kvcanary-rerun-{rerun.number}"
        running = _Running(rerun, HiddenRequest(name, rerun.request.source.request, len(rerun.request.tokens)))
        self._begun.append(running)
        return running

    def _can_join(self, running: _Running, batch: list[_Running]) -> bool:
        """The encoder has room for the media of one request. All but one of the slots for adapters may be pinned."""
        requests = [each.request for each in (*batch, running)]
        adapters = {each.adapter.number for each in requests if each.adapter}
        is_whole = not any(each.left for each in batch)
        return is_whole and len(adapters) <= 1 and sum(bool(each.media) for each in requests) <= 1

    def _spares_the_cache(self, running: _Running, is_overdue: bool) -> bool:
        """It needs about as many as its request's tables had entries, or fewer."""
        served: OfferedRequest = running.rerun.request.source
        free = self._core.free_blocks()
        needed = min(free, sum(map(len, served.holding.block_ids)))
        return is_overdue or self._core.evictions_for(needed) <= free // _COLDEST

    def _chunk_for_workers(self, running: _Running) -> RerunChunk:
        rerun, request = running
        holding = portable(Holding(self._core.blocks_of(request), request.computed))
        return portable(
            RerunChunk(request.name, rerun.number, int(rerun.stage), rerun.coarsens, not running.left, holding)
        )

    def _finish(self, rerun: Rerun, verdict: int) -> None:
        self._planner.finish(rerun, verdict)
        self._setback = None
        if verdict == Verdict.SUSPECT:  # the engine may be killed before the next rerun
            self._hooks.notes.progress = self._planner.progress()
        else:
            self._hooks.notes.dropped.append(rerun.number)
        if verdict == Verdict.CONFIRMED and self._hooks.aborter:
            served: OfferedRequest = rerun.request.source
            pages = {block for blocks in served.holding.block_ids for block in blocks}
            self._hooks.aborter.drop_kv(served.request.name, pages)

    def _let_go(self, running: _Running) -> None:
        self._core.release(running.request)
        if running.request.computed and running.left:  # the workers still have a row for it
            self._core.call_workers(CANCEL, running.request.name, timeout=self.timeout)

    # An unfinished rerun. These hooks are there only while it is, so that no other step pays for them.

    def _keep_unfinished(self, running: _Running) -> None:
        self._unfinished, self._while_unfinished = running, Patches()
        wrap, scheduler = self._while_unfinished.wrap, self._hooks.scheduler
        wrap(*scheduler.allocate_slots, self._allocate_for_a_request)
        wrap(*scheduler.schedule, self._schedule)
        wrap(*self._core.measure_usage, lambda original: original() - self._core.share_of_pool(running.request))

    def _take_unfinished(self) -> _Running | None:
        running, self._unfinished = self._unfinished, None
        self._while_unfinished.undo()
        return running

    def give_way(self) -> None:
        """The rerun will begin again."""
        if running := self._take_unfinished():
            self._set_back()
            self._planner.put_back([running.rerun])
            self._let_go(running)

    def _allocate_for_a_request(self, original: Hook, *args: Any, **kwargs: Any) -> Any:
        if (blocks := original(*args, **kwargs)) is not None:
            return blocks
        self.give_way()
        return original(*args, **kwargs)

    def _schedule(self, original: Hook, *args: Any, **kwargs: Any) -> Any:
        step = original(*args, **kwargs)
        if self._core.free_rows() <= 0:
            self.give_way()
        return step


def _chunk_of(running: _Running, room: int) -> int:
    """How many of its tokens go in this forward. An image's tokens may all see each other, so they stay together."""
    start = running.request.computed
    end = start + min(running.left, running.rerun.chunk_size or room, room)
    for offset, length, _ in running.request.media:
        if offset < end < offset + length:
            if offset + length - start <= room:
                end = offset + length
            elif offset > start:
                end = offset
    return end - start
