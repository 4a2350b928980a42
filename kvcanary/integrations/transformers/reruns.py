"""Recomputes requests and judges them, for continuous batching and plain `generate` alike."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from kvcanary import Violation
from kvcanary.serving.recompute import Auditor, Numerics, Planner, Rerun, Span, Stage, Ticket, Verdict

from . import release
from .cold_forward import NotRecomputedError, Prompts, cold_forward, programs_hooks
from .dense_caches import GroupShape, spans_by_row

_Outcome = Violation | Verdict | str  # a string says why the request counts as not recomputed


class RerunBatch(NamedTuple):
    prompts: Prompts
    is_real: torch.Tensor  # [rows, length] on the host: False for padding
    rows: Sequence[int]  # the row of each request that was asked for


class Served(Protocol):
    """Finished requests of one model, as their adapter knows them."""

    @property
    def shapes(self) -> Sequence[GroupShape]:
        """How the layers of their served cache were grouped."""

    def batch(self, reruns: Sequence[Rerun]) -> RerunBatch:
        """The inputs with which to compute them again."""

    def excuse(self, rerun: Rerun, with_hooks: bool) -> str | None:
        """Why a mismatch in such a rerun of this request is no finding, in words that follow a count."""


class _Comparison:
    """An auditor whose findings are held here, since they may yet be excused."""

    steps = 0

    def __init__(self, numerics: Numerics, with_hooks: bool) -> None:
        self.auditor = Auditor(self, numerics)
        self._nudge, self._with_hooks = numerics.precision / 2, with_hooks
        self._found: list[Violation] = []

    def found(self, violation: Violation) -> None:
        self._found.append(violation)

    def run(self, model: Any, served: Served, reruns: Sequence[Rerun]) -> dict[int, Violation | Verdict]:
        """By the ticket's number. The control run would be the first one over again, so that one serves twice."""
        fresh = dict(zip(_numbers(reruns), self.spans(model, served.shapes, served.batch(reruns)), strict=True))
        verdicts = self.auditor.compare([(number, Stage.FRESH, spans) for number, spans in fresh.items()])
        outcomes: dict[int, Violation | Verdict] = dict(zip(fresh, verdicts, strict=True))
        if suspects := [rerun for rerun in reruns if outcomes[rerun.number] is Verdict.SUSPECT]:
            self.auditor.compare([(number, Stage.CONTROL, fresh[number]) for number in _numbers(suspects)])
            del fresh
            nudged = self.spans(model, served.shapes, served.batch(suspects), self._nudge)
            for number, spans in zip(_numbers(suspects), nudged, strict=True):
                (verdict,) = self.auditor.compare([(number, Stage.COARSE, spans)])
                outcomes[number] = self._found.pop() if verdict is Verdict.CONFIRMED else verdict
        return outcomes

    def run_with_excuses(self, model: Any, served: Served, reruns: Sequence[Rerun]) -> dict[int, _Outcome]:
        outcomes: dict[int, _Outcome] = dict(self.run(model, served, reruns))
        for rerun in reruns:
            if _is_a_mismatch(outcomes[rerun.number]) and (excuse := served.excuse(rerun, self._with_hooks)):
                outcomes[rerun.number] = excuse
        return outcomes

    def spans(self, model: Any, shapes: Sequence[GroupShape], batch: RerunBatch, nudge: float = 0) -> list[list[Span]]:
        state_bytes = 4 * max((max(shape.sizes) for shape in shapes if shape.kind == "state"), default=0)
        cache = cold_forward(model, batch.prompts, with_hooks=self._with_hooks, nudge=nudge, state_bytes=state_bytes)
        if obstacle := release.obstacle_in_cache(cache):
            raise NotRecomputedError(obstacle)
        if release.cached_length(cache) not in (None, batch.is_real.shape[1]):
            raise NotRecomputedError("whose model adds positions of its own")
        return spans_by_row(release.cached_layers(cache), shapes, batch.is_real, batch.rows)


class ColdForwardChecker:
    """For one model. The program's forward hooks are left out of a rerun, so that they see nothing of a healthy one.

    But a hook may be part of the model, as one that steers it is. So a mismatch must also show with the hooks.
    """

    def __init__(self, planner: Planner, numerics: Numerics) -> None:
        self._planner, self.numerics = planner, numerics
        self._plain, self._hooked = _Comparison(numerics, with_hooks=False), _Comparison(numerics, with_hooks=True)
        self._served_with: dict[int, frozenset[int]] = {}  # the hooks, by the ticket's number, if there were any

    def keep(self, requests: Sequence[tuple[Ticket, Sequence[Span]]], hooks: frozenset[int]) -> None:
        """Sketch what chosen requests hold, before their memory is used again."""
        self._plain.auditor.keep(requests)
        if hooks:
            self._hooked.auditor.keep(requests)
            self._served_with.update((ticket.number, hooks) for ticket, _ in requests)

    def forget(self, numbers: Sequence[int]) -> None:
        for comparison in (self._plain, self._hooked):
            comparison.auditor.forget(numbers)
        for number in numbers:
            self._served_with.pop(number, None)

    def run(self, model: Any, served: Served, reruns: Sequence[Rerun], report: Callable[[Violation], None]) -> None:
        """Recompute requests that were taken from the planner, and give each back to it."""
        try:
            outcomes = self._outcomes(model, served, reruns)
        except NotRecomputedError as error:
            outcomes = dict.fromkeys(_numbers(reruns), str(error))
        except torch.OutOfMemoryError:
            outcomes = dict.fromkeys(_numbers(reruns), "for want of memory")
        self.forget(_numbers(reruns))
        for rerun in reruns:
            outcome = outcomes[rerun.number]
            if isinstance(outcome, str):
                self._planner.drop(rerun, outcome)
            elif isinstance(outcome, Violation):
                self._planner.finish(rerun, Verdict.CONFIRMED)
                report(outcome)
            else:
                self._planner.finish(rerun, outcome)

    def _outcomes(self, model: Any, served: Served, reruns: Sequence[Rerun]) -> dict[int, _Outcome]:
        outcomes, again = self._plain.run_with_excuses(model, served, reruns), []
        for rerun in reruns:
            if _is_a_mismatch(outcomes[rerun.number]) and (hooks := self._served_with.get(rerun.number)):
                if hooks == programs_hooks(model):
                    again.append(rerun)
                else:
                    outcomes[rerun.number] = "whose model's hooks changed before their turn"
        return outcomes | self._hooked.run_with_excuses(model, served, again) if again else outcomes

    def differ(self, model: Any, served: Served, rerun: Rerun, other: RerunBatch, with_hooks: bool) -> bool:
        """Whether a cold forward of `other` differs from one of the whole request, in the positions that both have."""
        comparison, ticket = _Comparison(self.numerics, with_hooks), Ticket(rerun.number, 0, (), False)
        shapes = [shape for shape in served.shapes if shape.kind == "attention"]
        (spans,) = comparison.spans(model, shapes, other)
        comparison.auditor.keep([(ticket, spans)])
        return _is_a_mismatch(comparison.run(model, served, [rerun])[rerun.number])


def _is_a_mismatch(outcome: _Outcome) -> bool:
    return isinstance(outcome, Violation) or outcome is Verdict.TOO_NOISY


def _numbers(reruns: Sequence[Rerun]) -> list[int]:
    return [rerun.number for rerun in reruns]
