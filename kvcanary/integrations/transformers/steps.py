"""The adapter of one continuous-batching engine: it checks each forward, and each request's known and exit."""

import math
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch

from kvcanary import Canary, CanaryViolation, Reason, Report, Violation
from kvcanary.serving.adapter import Survey
from kvcanary.serving.guard import Guard
from kvcanary.serving.patches import Hook
from kvcanary.serving.recorder import RecordedRequest
from kvcanary.serving.uploads import upload
from kvcanary.serving.versions import unsupported
from kvcanary.violation_log import logger

from . import release
from .batches import BatchBuilder
from .finished import FinishedRequests
from .needs import BATCHING, GENERATE, OLD_WEIGHTS, RECOMPUTATION, RELEASE, TRAFFIC, checks_that_are_off
from .pools import PageListener
from .release import BatchingEngine, ForwardInputs, ScheduledRequest
from .weights import WeightsWatch


@dataclass
class _KnownRequest:
    step: int
    hit_end: int
    needs_fresh_kv: bool  # It came after the last change of the weights, and has not been reported for a stale page.


def _is_new(state: Any) -> bool:
    """In a release that does not say which requests have run before, all count as in flight."""
    return OLD_WEIGHTS not in checks_that_are_off() and not release.has_output(state)


class BatchingAdapter:
    """Holds the engine's pool, so it must be dropped when the engine is: the next one needs the memory."""

    def __init__(self, guard: Guard, engine: BatchingEngine) -> None:
        self.guard, self._engine, self._layout = guard, engine, engine.layout
        self._has_ring = any(group.window for group in self._layout.groups)
        self._poisons = guard.settings.checks().poison
        self._known: dict[int, _KnownRequest] = {}  # by the id of the request's state
        self._states: dict[Any, Any] = {}  # of those that hold pages, by the request's id
        self._weights = WeightsWatch()
        self._finished: FinishedRequests | None = None  # from the first forward, which brings the model
        self._records_traffic = TRAFFIC not in checks_that_are_off()
        self._is_idle = True
        self._has_rested = True  # since the weights were last looked at
        self._is_warming_up = self._is_being_joined = False

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """In order with the engine's work, and never in the middle of a graph that another thread is capturing."""
        stream = self._engine.stream
        with self.guard.lock, nullcontext() if stream is None else torch.cuda.stream(stream):
            yield

    # Starting

    def survey(self) -> Survey:
        engine = self._engine
        if engine.device.type not in ("cpu", "cuda"):
            raise unsupported(f"a model on {engine.device.type}", "use a CPU or a CUDA or ROCm GPU")
        if engine.tensor_parallel_size > 1:
            raise unsupported("tensor parallelism", "run the model on one device")
        if self._layout.holds_kv():
            raise unsupported(
                "an engine that holds KV from before attach()",
                "start its manager inside the block (model.destroy_cached_continuous_batching_manager() drops one)",
            )
        return Survey(
            pools=[
                pool.spec(self._layout.groups, engine.max_requests, engine.max_new_tokens)
                for pool in self._layout.pools
            ],
            covered=[f"layer group {index}: {group.layer_type}" for index, group in enumerate(self._layout.groups)],
            not_covered=[gap for check, gap in checks_that_are_off().items() if check not in (BATCHING, GENERATE)],
            setup=engine.setup,
        )

    def connect(self, canaries: Sequence[Canary]) -> None:
        self._canaries = canaries
        self._builder = BatchBuilder(self._layout, self._engine.device)
        self._pages = PageListener(self._layout.pools, self._layout.groups, canaries, self.exclusive)
        self._engine.hook(
            self.guard.patches,
            self._pages,
            forward=self._forward,
            warm_up=self._warm_up,
            outputs_fetched=self._before_tokens_leave,
            releasing=self._release,
            completing=self._complete,
            resumed=self._rest,
        )

    # The engine's thread, in the order of one turn of its loop

    def before_scheduling(self) -> None:
        if (finished := self._finished) and finished.is_due():
            self.guard.patches.run(lambda: self._recompute(lambda: finished.is_due() and not self._is_being_joined))

    def scheduled(self, anything: bool) -> None:
        """The engine has looked for work."""
        if anything or not self._is_idle:
            self._is_idle = not anything
            self.guard.patches.run(self._count_forward if anything else self._fall_idle)

    def _count_forward(self) -> None:
        with self.exclusive():
            if self._engine.computes_anything():
                self.guard.saw_forward()
            self.guard.poll()

    def _fall_idle(self) -> None:
        self._rest()
        self._recompute(lambda: not (self._engine.has_arrivals() or self._is_being_joined))
        with self.exclusive():
            self.guard.idle()

    def _recompute(self, carry_on: Callable[[], bool]) -> None:
        if self._finished:
            with self.exclusive():
                self._finished.recompute(self._builder.longest, carry_on)

    def _rest(self) -> None:
        """This is when a trainer would change the weights."""
        self._has_rested = True

    def _warm_up(self, original: Hook, model: Any) -> None:
        """Warm-up requests are made up, and read slots that nobody wrote."""
        self._is_warming_up = True
        try:
            original(model)
        finally:
            self._is_warming_up = False

    def _forward(self, original: Hook, model: Any, arguments: dict[str, Any]) -> None:
        with self.guard.lock:
            with RELEASE.expecting_internals():
                inputs, requests = ForwardInputs(arguments), self._engine.scheduled()
            if self._is_warming_up or not inputs.input_ids.numel():
                self._pages.flush()
                original(model, arguments)
                return
            self._admit(model, requests)
            if self._has_ring:
                if (stream := self._engine.stream) is not None:  # the engine fills its inputs on another stream
                    stream.wait_stream(torch.cuda.current_stream(self._engine.device))
                self._pages.flush()
                with self.exclusive(), self._step(requests, inputs):
                    original(model, arguments)
            else:
                # The forward is launched first, so that the host's work hides under it. Only poison for a page
                # that this forward may write cannot wait.
                if self._poisons and self._pages.reuses_a_page():
                    self._pages.flush()
                original(model, arguments)
                self._pages.flush()
                with self.exclusive(), self._step(requests, inputs):
                    pass

    @contextmanager
    def _step(self, requests: list[ScheduledRequest], inputs: ForwardInputs) -> Iterator[None]:
        groups = self._layout.groups
        with RELEASE.expecting_internals():
            batches = list(zip(groups, self._builder.build(requests, inputs), strict=True))
        self.guard.begin_step(lambda row: release.request_id(requests[row].state))
        self.guard.prefilling(
            {
                row: release.request_id(state)
                for row, (state, prefix_len, _) in enumerate(requests)
                if prefix_len < release.prompt_length(state)
            }
        )
        with ExitStack() as stack:
            for pool, canary in enumerate(self._canaries):
                stack.enter_context(canary.step(*(batch for group, batch in batches if group.pool == pool)))
            yield
        if self.guard.wants_a_fault():
            pool, page = groups[0].pool, groups[0].tables[release.request_id(requests[0].state)][0]
            self.guard.plant(self._canaries[pool], page * self._layout.pools[pool].page_size)

    def _before_tokens_leave(self) -> None:
        """The engine has waited for the forward, so its findings are on the host too."""
        if sys.exception() is None:  # the engine also comes here to fail the requests of a step that raised
            with self.exclusive():
                self.guard.poll()

    def _complete(self, state: Any) -> None:
        self._look_for_stale_page(state)
        if self._records_traffic:
            with self.guard.lock:
                self.guard.recorder.end(release.request_id(state), release.output_length(state))
        if self._finished and (known := self._known.get(id(state))):
            is_stale = self._pages.first_stale_page(release.request_id(state)) is not None
            with self.exclusive():
                self._finished.offer(state, known.hit_end, known.step, is_stale)

    def _release(self, request_id: Any) -> None:
        self._audit_exit(request_id)
        if self._records_traffic and not self._is_warming_up:
            with self.guard.lock:
                if (state := self._states.pop(request_id, None)) and self._engine.is_cancelled(request_id):
                    self.guard.recorder.end(request_id, release.output_length(state), was_cancelled=True)
                self.guard.recorder.release(request_id)

    def _record(self, state: Any, prefix_len: int) -> None:
        is_restored = id(state) in self._known  # from the host, after a preemption
        request = RecordedRequest(
            id=release.request_id(state),
            prompt=release.prompt_tokens(state),
            most_new_tokens=release.most_new_tokens(state),
            hit_end=0 if is_restored else prefix_len,
            load_end=prefix_len,
        )
        self._states[request.id] = state
        self.guard.recorder.admit(request, self.guard.steps, is_restored or release.was_preempted(state))

    def _audit_exit(self, request_id: Any) -> None:
        if not self.guard.settings.exit_audit or self._is_warming_up:
            return
        pages: dict[Canary, dict[Any, list[torch.Tensor]]] = {}
        with self.exclusive():
            for group in self._layout.groups:
                if table := group.tables.get(request_id):
                    own = pages.setdefault(self._canaries[group.pool], {request_id: []})
                    own[request_id] += upload([table], self._engine.device)
            self.guard.audit_exits(pages)

    # Old weights

    def _admit(self, model: Any, requests: list[ScheduledRequest]) -> None:
        """Note the requests that are new in this forward, and report those that read KV from old weights."""
        if self._finished is None and RECOMPUTATION not in checks_that_are_off():
            self._finished = FinishedRequests(self.guard, self._engine, model, self._weights)
        newcomers = [request for request in requests if id(request.state) not in self._known]
        if self._records_traffic:
            for state, prefix_len, _ in requests:
                if release.request_id(state) not in self._states:
                    self._record(state, prefix_len)
        if self._has_rested or (newcomers and self._weights.is_worth_a_look()):
            self._has_rested = False
            self._look_at_the_weights(model, [each for each in newcomers if _is_new(each.state)])
        for state, prefix_len, _ in newcomers:
            is_fork = prefix_len >= release.prompt_length(state)
            self._known[id(state)] = _KnownRequest(self.guard.steps, 0 if is_fork else prefix_len, _is_new(state))
            weakref.finalize(state, self._known.pop, id(state), None)
        if any(self._pages.stale):
            # A request may get one at any step: the engine swaps each page that it fills for an equal cached one.
            for request in requests:
                self._look_for_stale_page(request.state)

    def _look_at_the_weights(self, model: Any, newcomers: Sequence[ScheduledRequest] = ()) -> None:
        """`newcomers` have been given pages, but have written nothing."""
        with self.exclusive():
            if not self._weights.have_changed(model):
                return
        hits = {release.request_id(request.state): request.prefix_len for request in newcomers}
        written = [set(self._layout.cached_pages(pool)) for pool in range(len(self._layout.pools))]
        for group in self._layout.groups:
            page_size = self._layout.pools[group.pool].page_size
            for name, table in group.tables.items():
                written[group.pool].update(table[: math.ceil(hits[name] / page_size)] if name in hits else table)
        self._pages.weights_changed(written)
        if self._finished:
            self._finished.weights_changed()
        for known in list(self._known.values()):
            known.needs_fresh_kv = False

    def _look_for_stale_page(self, state: Any) -> None:
        known, name = self._known.get(id(state)), release.request_id(state)
        if self.guard.settings.allow_stale_weights or known is None or not known.needs_fresh_kv:
            return
        if stale := self._pages.first_stale_page(name):
            group, place = stale
            known.needs_fresh_kv = False
            page_size = self._layout.pools[group.pool].page_size
            position, slot = place * page_size, group.tables[name][place] * page_size
            self.guard.found(
                Violation(Reason.STALE_WEIGHTS, self.guard.steps, position=position, slot=slot, request_id=name)
            )

    # Any thread

    @contextmanager
    def being_joined(self) -> Iterator[None]:
        """The caller waits for the engine's thread, perhaps only for some seconds. No rerun may use those up."""
        was_being_joined, self._is_being_joined = self._is_being_joined, True
        try:
            with self.guard.lock:  # a rerun that has begun ends first
                pass
            yield
        finally:
            self._is_being_joined = was_being_joined

    def settle(self) -> None:
        """Run the reruns that wait, and wait for the device, so that the guard's sinks have all there is to find."""
        with suppress(Exception):  # the sinks have heard of it, whether it is a finding or a failure
            self.scheduled(anything=False)
        with suppress(Exception):
            self.guard.patches.run(self._wait)

    def _wait(self) -> None:
        self._recompute(lambda: True)
        with self.exclusive():
            for canary in self._canaries:
                canary.wait()
            self.guard.poll()

    def report(self) -> Report:
        """It waits for the reruns too."""
        with suppress(Exception):  # the sinks have heard of it
            self.guard.patches.run(lambda: self._recompute(lambda: True))
        with self.exclusive():
            return self.guard.report()

    def sweep(self) -> None:
        with self.exclusive():
            if self.guard.patches.active:
                for canary in self._canaries:
                    canary.sweep()

    def find_leaks(self) -> None:
        """For an engine that has finished all its requests and will not run again."""
        with self.exclusive():
            for pool in range(len(self._canaries)):
                self._pages.freed(pool, self._layout.cached_pages(pool))
            self._pages.flush()
            for canary in self._canaries:
                try:
                    canary.assert_empty()
                except CanaryViolation as error:  # the guard has them too, but a canary does not log what it raises
                    logger.error("%s", error)
