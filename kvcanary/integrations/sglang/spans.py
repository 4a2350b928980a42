"""Says where a request's KV and state lie, for recomputation and for receipts."""

import torch

from kvcanary.serving.recompute import LayerGroup, Span

from . import release
from .pools import CacheSurvey, CheckedPool
from .release import SglangPool, SglangRequest, SglangScheduler


class SpanFinder:
    """The slots of its spans are copies, since the scheduler will rewrite its tables."""

    def __init__(self, scheduler: SglangScheduler, found: CacheSurvey) -> None:
        self._scheduler, self._found, self.has_states = scheduler, found, found.states is not None
        self.groups = {
            pool: LayerGroup(
                pool.own.kind,
                list(zip(pool.own.layers, pool.spec.kv, strict=True)),
                is_state=pool is found.states,
                first_head=found.first_heads.get(pool, 0),
            )
            for pool in found.pools
        }

    def spans_of(self, request: SglangRequest, length: int) -> list[Span]:
        """What the served model has computed of its first `length` tokens, and its next token would read."""
        scheduler, found = self._scheduler, self._found
        full = self._span(found.full, scheduler.table[release.table_row(request), :length], 0)
        spans = [full]
        if found.window:
            start = max(0, length - (scheduler.window() - 1))
            spans.append(self._span(found.window, scheduler.window_slots()[full.slots[start:]], start))
        if found.states and length == release.cached_length(request) and not scheduler.state_may_be_ahead(request):
            spans.append(self.of_state(release.state_slot(request), length))
        return spans

    def attention_spans(self, request: SglangRequest, start: int, end: int) -> list[Span]:
        return self.of_slots(self._scheduler.table[release.table_row(request), start:end], start)

    def of_slots(self, slots: torch.Tensor, start: int) -> list[Span]:
        """Of each pool that has these slots: the full one, and the draft model's."""
        return [self._span(pool, slots, start) for pool in (self._found.full, self._found.draft) if pool]

    def of_state(self, slot: torch.Tensor, length: int) -> Span:
        """It has seen `length` tokens."""
        assert self._found.states
        return self._span(self._found.states, slot, length - 1)

    def _span(self, pool: CheckedPool[SglangPool], slots: torch.Tensor, start: int) -> Span:
        # A slot outside the pool is for the canary to report, and must not be read.
        return Span(self.groups[pool], slots.clamp(0, pool.spec.num_slots - 1), start)
