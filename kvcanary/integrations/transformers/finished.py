"""The finished requests of continuous batching: chooses some, sketches their pages, and recomputes them later."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kvcanary import Reason, Violation
from kvcanary.serving.guard import Guard
from kvcanary.serving.recompute import LayerGroup, Planner, Rerun, Span
from kvcanary.serving.requests import FinishedRequest
from kvcanary.serving.uploads import upload

from . import release
from .cold_forward import Prompts, programs_hooks
from .dense_caches import GroupShape
from .pools import TableGroup
from .release import BatchingEngine
from .reruns import ColdForwardChecker, RerunBatch
from .weights import WeightsWatch

# One rerun holds this many requests and tokens, or one request of any length. That is how long a new request may wait.
_MAX_REQUESTS, _MAX_TOKENS = 8, 2048
_STEPS_BETWEEN_COUNTS = 64  # since each rewrites the worker's status file


class FinishedRequests:
    """Every call is made under the guard's lock, on the engine's stream. A request's `source` is its first step."""

    def __init__(self, guard: Guard, engine: BatchingEngine, model: Any, weights: WeightsWatch) -> None:
        self._guard, self._engine, self._weights = guard, engine, weights
        self._model: Callable[[], Any] = weakref.ref(model)
        self._planner, self._counted_at = Planner(guard.settings.recompute), 0
        self._recomputer = ColdForwardChecker(self._planner, release.numerics(model))
        # Each thread has its own autocast, and the last reruns run in the caller's thread and not in this one.
        kind = engine.device.type
        self._as_served = partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        self._groups: list[LayerGroup] = []
        self.shapes: list[GroupShape] = []
        for group in engine.layout.groups:
            layers = sorted(group.layers)
            views = [(layer, view) for layer in layers for view in group.layers[layer]]
            shape = GroupShape("attention", tuple(layers), tuple(math.prod(view.row_shape) for _, view in views))
            self._groups.append(LayerGroup(shape.name, views))
            self.shapes.append(shape)

    def offer(self, state: Any, hit_end: int, first_step: int, is_stale: bool) -> None:
        """The request still has its pages. Its last token was never fed to the model."""
        length = release.token_count(state) - 1
        if is_stale:
            self._planner.skip(length, "with KV from old weights")
        else:
            request = FinishedRequest(
                id=release.request_id(state),
                tokens=range(length),  # most requests are not chosen, and need no copy of theirs
                hit_end=hit_end,
                prefill_end=release.prompt_length(state),
                was_preempted=release.was_preempted(state),
                source=first_step,
            )
            if ticket := self._planner.offer(request, self._guard.steps):
                request.tokens = release.tokens(state, 0, length)
                self._recomputer.keep([(ticket, self._spans(state, length))], programs_hooks(self._model()))
        if self._guard.steps >= self._counted_at + _STEPS_BETWEEN_COUNTS:
            self._count()

    def _spans(self, state: Any, length: int) -> list[Span]:
        spans = []
        for group, compared in zip(self._engine.layout.groups, self._groups, strict=True):
            # In async batching one more forward may have run, and taken the oldest place in a ring.
            start = max(0, release.scheduled_length(state) - group.window) if group.window else 0
            spans.append(Span(compared, self._slots(group, release.request_id(state), start, length), start))
        return spans

    def _slots(self, group: TableGroup, request_id: Any, start: int, end: int) -> torch.Tensor:
        table, page_size = group.tables[request_id], self._engine.layout.pools[group.pool].page_size
        places = (position % (group.window or end) for position in range(start, end))
        (slots,) = upload([[table[at // page_size] * page_size + at % page_size for at in places]], self._engine.device)
        return slots

    def weights_changed(self) -> None:
        self._recomputer.forget(self._planner.drop_all("whose weights changed before their turn"))
        self._count()

    def is_due(self) -> bool:
        return self._planner.is_due(self._guard.steps)

    def recompute(self, longest: int, carry_on: Callable[[], bool]) -> None:
        """Run what waits, for as long as `carry_on` says. `longest` is of all the requests that the engine has had."""
        self._count()
        while self._planner and carry_on():
            model = self._model()
            # Rotary frequencies that change with the length do so for a whole batch.
            if obstacle := "whose model has gone" if model is None else release.obstacle_in_model(model, longest):
                self._recomputer.forget(self._planner.drop_all(obstacle))
            else:
                with self._as_served():
                    self._recomputer.run(model, self, self._planner.take(_MAX_TOKENS, _MAX_REQUESTS), self._report)
            self._count()

    def batch(self, reruns: Sequence[Rerun]) -> RerunBatch:
        lengths = torch.tensor([len(rerun.request.tokens) for rerun in reruns], device="cpu")
        longest, device = int(lengths.max()), self._engine.device
        padded = [[0] * (longest - len(rerun.request.tokens)) + list(rerun.request.tokens) for rerun in reruns]
        positions = torch.arange(longest, device="cpu") - (longest - lengths[:, None])
        is_real, names = positions >= 0, release.input_names(self._model())
        arguments = {names.mask: is_real.long().to(device), names.positions: positions.clamp(min=0).to(device)}
        return RerunBatch(Prompts(torch.tensor(padded, device=device), arguments), is_real, range(len(reruns)))

    def excuse(self, rerun: Rerun, with_hooks: bool) -> str | None:
        request = rerun.request
        # A mismatch with its id is that of an earlier request.
        found = [each for each in self._guard.report().violations if each.reason is not Reason.RECOMPUTE_MISMATCH]
        if any(each.request_id == request.id and each.step > request.source for each in found):
            return "that were already reported"
        return "whose weights changed before their turn" if self._weights.differ(self._model()) else None

    def _report(self, violation: Violation) -> None:
        self._guard.found(replace(violation, step=self._guard.steps))

    def _count(self) -> None:
        self._counted_at = self._guard.steps
        self._guard.recomputed(self._planner.progress())
