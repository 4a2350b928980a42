"""In each worker of an engine with a connector: issues receipts for what it computes, and judges what it loads."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kvcanary import KVView
from kvcanary.serving.adapter import Survey
from kvcanary.serving.guard import Guard
from kvcanary.serving.receipts import RUN, ArrivalChecker, ArrivalOutcome, ArrivedKV, HeldKV, model_digest
from kvcanary.serving.recompute import LayerGroup, Span
from kvcanary.serving.requests import Standing
from kvcanary.serving.uploads import upload

from . import needs
from .checker import PoolChecker
from .notes import RequestKV, StepNotes, TransferAnswer, allocated_blocks, holds_any, portable
from .pools import PoolPlan
from .release import NULL_BLOCK, CacheGroup, ForwardBatch, Lora, ScheduledStep, VllmWorker, answering_later
from .spoiled import SpoiledRequests
from .transfers import issues_receipts


class _Share(NamedTuple):
    """Layers of one of vLLM's groups that are fingerprinted together."""

    group: CacheGroup
    layers: LayerGroup
    is_by_page: bool = False  # its tokens are not rows, so each full page is taken whole, as a state is


class _HostSpan(NamedTuple):
    """A `Span` whose slots are still on the host."""

    layers: LayerGroup
    slots: Sequence[int]
    start: int


class _HandOver(NamedTuple):
    kv: RequestKV
    standing: Standing
    note: Callable[[], list[str]]  # it waits for the device


class TransferPlan:
    """What of a worker's KV can be held to receipts."""

    def __init__(self, worker: VllmWorker, plan: PoolPlan) -> None:
        self.shares: list[_Share] = []
        self.gaps: list[str] = []
        self._worker = worker
        groups = [group for group in plan.known if not (group.is_state and worker.replays_states)]
        for group in groups:
            self.shares += self._shares_of(group, group.kind.value)
        layers = [layer for group in groups for layer in group.layers]
        self.is_whole = len(layers) == worker.own_layers() and all(
            each.views or each.pages is not None for each in layers
        )
        if not self.is_whole:
            self.gaps.append("arrivals, in the layers whose bytes or state are not followed")
        for group in worker.settled_draft_groups():
            self.shares += self._shares_of(group, f"draft {group.kind.value}, {worker.tensor_ranks} ranks")

    def announce(self, survey: Survey) -> None:
        survey.not_covered += self.gaps
        if self.shares:
            drafts = (
                ", a draft model's too" if any(each.layers.name.startswith("draft") for each in self.shares) else ""
            )
            survey.covered.append(f"the KV that a connector brings{drafts}, against its writer's receipts")

    def _shares_of(self, group: CacheGroup, kind: str) -> Iterator[_Share]:
        """A name holds all that must be alike for two workers' fingerprints to be comparable."""
        worker, kind = self._worker, f"{kind}, {self._worker.stage}"
        numbers, rank = worker.layer_numbers(layer.name for layer in group.layers), worker.tensor_rank
        same_sharding = f"{kind}, {worker.tensor_ranks} ranks"
        layers = sorted(group.layers, key=lambda layer: (numbers[layer.name], layer.name))
        rows = [(numbers[layer.name], view) for layer in layers for view in layer.views]
        if group.is_state:
            yield _Share(group, LayerGroup(same_sharding, rows, is_state=True, first_head=rank))
            return
        by_heads = defaultdict(list)
        for number, view in rows:
            by_heads[view.row_shape[0]].append((number, view))
        for heads, views in by_heads.items():
            first = worker.first_head(heads)
            name, first = (same_sharding, rank * heads) if first is None else (kind, first)
            yield _Share(group, LayerGroup(name, views, first_head=first))
        if opaque := [layer for layer in layers if layer.pages is not None]:
            name = f"{same_sharding}, {sorted({str(layer.unknown_layout) for layer in opaque})}"
            pages = [(numbers[layer.name], KVView(layer.pages)) for layer in opaque if layer.pages is not None]
            yield _Share(group, LayerGroup(name, pages, is_state=True, first_head=rank), is_by_page=True)


class WorkerTransfers:
    """A step calls `take_in`, `before_step`, and `after_step` once a draft model has run too."""

    def __init__(self, worker: VllmWorker, guard: Guard, checker: PoolChecker, plan: TransferPlan) -> None:
        self._worker, self._guard, self._pool, self._plan = worker, guard, checker, plan
        self._issues_receipts = issues_receipts(worker.only_hands_over, guard.settings)
        self._checker = ArrivalChecker(guard)
        self._changes: int | None = None  # of the weights, when their digests were taken
        self._weights: bytes | None = None
        self._notes: StepNotes | None = None  # of a step that has yet to end
        self._checkpoints: dict[str, list[tuple[int, int, int]]] = {}  # by request: group, new tokens seen, block
        self._failed_blocks: set[int] = set()
        self._spoiled = SpoiledRequests()
        self._unjudged: dict[str, ArrivedKV] = {}
        self._outcomes: list[tuple[str, int]] = []
        self._hand_overs: list[_HandOver] = []

    def take_in(self, notes: StepNotes) -> None:
        """These requests' blocks have been freed, and the next forward may write to them."""
        with self._guard.lock:
            if decoded := [each for each in notes.decoded if self._deserves_receipts(each)]:
                self._checker.wrote(self._held(HeldKV, decoded, self._decoded_states))

    def before_step(self, step: ScheduledStep, notes: StepNotes) -> None:
        with self._guard.lock:
            self._spoiled.follow(step, notes)
            if self._unjudged and (taken := allocated_blocks(notes)):  # a server's verdict may come seconds late
                for arrival in self._unjudged.values():
                    arrival.pages = [page for page in arrival.pages if page not in taken]
            if self._unjudged and self._hits_an_unjudged_arrival(step):
                self._take(self._checker.settle())
        self._notes, self._checkpoints, self._failed_blocks = notes, {}, set()
        self.arrive(notes.arrived)

    def _hits_an_unjudged_arrival(self, step: ScheduledStep) -> bool:
        """A GPU may still be reading the last step's loads, and their verdicts say what such a hit is worth."""
        if not step.scheduled_new_reqs:
            return False
        loaded = {name: set(arrival.pages) for name, arrival in self._unjudged.items()}
        return any(
            name != request.req_id and holds_any(request.block_ids, pages)
            for request in step.scheduled_new_reqs
            for name, pages in loaded.items()
        )

    def arrive(self, loads: list[RequestKV], has_states: bool = True) -> None:
        if not loads:
            return
        arrivals = self._held(ArrivedKV, loads, self._last_state if has_states else lambda *_: [])
        for arrival, load in zip(arrivals, loads, strict=True):
            arrival.note, arrival.issues_receipts = load.note, self._issues_receipts
            arrival.may_mix_writers = any(share.group.block_size % RUN for share in self._plan.shares)
            arrival.may_be_stale = load.was_preempted and not self._has_the_present_weights(load)
            arrival.lacks_its_adapter = self._lacks_its_adapter(load)
            arrival.pages = [
                block
                for share in self._plan.shares
                for block in load.block_ids[share.group.index][load.start // share.group.block_size :]
                if block != NULL_BLOCK
            ]
            arrival.is_whole = self._plan.is_whole and all(
                len(load.tokens) % share.group.block_size == 0 if share.is_by_page else has_states
                for share in self._plan.shares
                if share.layers.is_state
            )
        with self._guard.lock:
            self._unjudged.update((load.name, arrival) for arrival, load in zip(arrivals, loads, strict=True))
            self._checker.arrived(arrivals)

    def _lacks_its_adapter(self, load: RequestKV) -> bool:
        """vLLM may load that only for the request's first forward."""
        if load.adapter is None or not needs.is_on(needs.ADAPTERS):
            return False
        return not self._pool.weights.has_loaded(Lora(*load.adapter))

    def _look_for_adapters(self, loads: list[RequestKV]) -> None:
        with self._guard.lock:
            for load in loads:
                if (arrival := self._unjudged.get(load.name)) and arrival.lacks_its_adapter:
                    arrival.weights, arrival.lacks_its_adapter = self._weights_of(load), self._lacks_its_adapter(load)

    def note_checkpoints(self, _: None, batch: ForwardBatch, *args: Any, **kwargs: Any) -> None:
        if self._notes is not None and self._notes.writing:
            for group, by_place in self._worker.planned_checkpoints(batch).items():
                for place, (offset, block) in by_place.items():
                    self._checkpoints.setdefault(batch.req_ids[place], []).append((group, offset, block))

    def note_failures(self, blocks: set[int] | None) -> None:
        self._failed_blocks.update(blocks or ())

    def after_step(self, *args: Any, **kwargs: Any) -> None:
        notes, self._notes = self._notes, None
        if notes is None:
            return
        self._look_for_adapters(notes.arrived)
        if notes.arriving:
            # vLLM throws away what a failed load has touched. A state that came with the forward is overwritten by now.
            self.arrive([load for load in notes.arriving if not self._has_failed(load)], has_states=False)
            with self._guard.lock:
                for load in filter(self._has_failed, notes.arriving):
                    self._outcomes.append((load.name, int(ArrivalOutcome.BAD)))
                    self._spoiled.add(load.name)  # its next chunk may have been scheduled already
        if notes.writing:
            with self._guard.lock:
                self._vouch_for([each for each in notes.writing if not self._has_failed(each)])
        if self._checker.is_busy:
            self._take(self._checker.settle(wait=self._worker.is_a_twin))

    def _has_failed(self, kv: RequestKV) -> bool:
        return holds_any(kv.block_ids, self._failed_blocks)

    def _vouch_for(self, written: list[RequestKV]) -> None:
        staying = [each for each in written if not each.hands_over and self._deserves_receipts(each)]
        self._checker.wrote(self._held(HeldKV, staying, self._prefilled_states))
        leaving = [each for each in written if each.hands_over]
        for kv, held in zip(leaving, self._held(HeldKV, leaving, self._prefilled_states), strict=True):
            self._hand_overs.append(
                _HandOver(kv, held.standing, self._checker.hand_over(held, self._deserves_receipts(kv)))
            )

    def _deserves_receipts(self, kv: RequestKV) -> bool:
        """Hold the lock until they are issued. The thread that sends answers may find an arrival bad at any time."""
        return self._issues_receipts and self._has_the_present_weights(kv) and kv not in self._spoiled

    def _has_the_present_weights(self, kv: RequestKV) -> bool:
        """Not if they changed while it ran: its KV is then a mixture."""
        version = self._pool.versions.get(kv.name)
        return version is not None and version == self._pool.weights.version(version.adapter)

    def _deserves_a_note(self, hand_over: _HandOver) -> bool:
        """With none, the other engine goes by receipts, or counts the arrival as unverified."""
        kv = hand_over.kv
        return not (hand_over.standing.is_reported or kv in self._spoiled or kv.name in self._unjudged)

    # Outcomes

    def answer(self) -> Any:
        """What the core asks after a step. It is sent once the device has done that step, and holds up no other."""
        device, hand_overs, self._hand_overs = self._worker.device, self._hand_overs, []
        is_done = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        answer = portable(TransferAnswer())

        def fill_in() -> None:
            if is_done is not None:
                is_done.synchronize()
            with self._guard.lock:
                self._guard.poll(may_raise=False)  # a request that this step's checks have named gets no note
                self._take(self._checker.settle(wait=False))
                answer.outcomes, self._outcomes = self._outcomes, []
                sound = list(filter(self._deserves_a_note, hand_overs))
            answer.notes = [(each.kv.name, each.note()) for each in sound]

        return answering_later(answer, lambda: self._guard.patches.run(fill_in))

    def _take(self, outcomes: Sequence[tuple[Any, ArrivalOutcome]]) -> None:
        with self._guard.lock:
            for name, outcome in outcomes:
                if (arrival := self._unjudged.pop(name, None)) and outcome is ArrivalOutcome.BAD:
                    self._spoiled.add_blocks(arrival.pages)
                if arrival and arrival.was_stale:  # it is excused, but a new request that hits it is not
                    self._pool.weights.hold_old_kv(arrival.pages)
            if not self._worker.is_a_twin:  # else nobody will ask
                self._outcomes += [(name, int(outcome)) for name, outcome in outcomes]

    def idle(self) -> None:
        self._take(self._checker.drain())

    def close(self) -> None:
        self._checker.close()

    # Where a request's KV lies

    def _held(
        self, kind: Any, requests: list[RequestKV], states: Callable[[RequestKV, CacheGroup], list[tuple[int, int]]]
    ) -> list[Any]:
        """A `kind` of `HeldKV` for each. `states` gives the tokens seen by each state of a group, and its block."""
        places = [list(self._places(each, states)) for each in requests]
        slots = iter(
            upload([place.slots for own in places for place in own], self._worker.device) if any(places) else ()
        )
        return [
            kind(
                request_id=each.name,
                tokens=each.tokens,
                salt=each.owner,
                weights=self._weights_of(each),
                has_media=each.has_media,
                standing=self._pool.standing_of(each.name),
                spans=[Span(place.layers, next(slots), place.start) for place in own],
                start=each.start,
            )
            for each, own in zip(requests, places, strict=True)
        ]

    def _places(
        self, kv: RequestKV, states: Callable[[RequestKV, CacheGroup], list[tuple[int, int]]]
    ) -> Iterator[_HostSpan]:
        for group, layers, is_by_page in self._plan.shares:
            if group.is_state:
                wholes = states(kv, group)
            else:
                blocks, size, end = np.array(kv.block_ids[group.index]), group.block_size, len(kv.tokens)
                start = self._first_position(kv, group)
                if len(released := np.flatnonzero(blocks[: -(-end // size)] == NULL_BLOCK)):
                    start = max(start, (int(released[-1]) + 1) * size)
                if not is_by_page:
                    positions = np.arange(start, end)
                    yield _HostSpan(layers, (blocks[positions // size] * size + positions % size).tolist(), start)
                    continue
                wholes = [((column + 1) * size, int(blocks[column])) for column in range(start // size, end // size)]
            yield from (_HostSpan(layers, [block], seen - 1) for seen, block in wholes if block != NULL_BLOCK)

    def _first_position(self, kv: RequestKV, group: CacheGroup) -> int:
        """A connector need not have filled what no later token reads."""
        start = 0 if kv.hands_over else kv.start
        first_reader = len(kv.tokens) if kv.is_loaded else kv.start
        if group.window:
            start = max(start, first_reader - group.window + 1)
        elif group.chunk:
            start = max(start, first_reader // group.chunk * group.chunk)
        return start - start % min(RUN, group.block_size)

    def _last_state(self, kv: RequestKV, group: CacheGroup) -> list[tuple[int, int]]:
        return [(len(kv.tokens), kv.block_ids[group.index][self._worker.state_column(group, len(kv.tokens))])]

    def _prefilled_states(self, kv: RequestKV, group: CacheGroup) -> list[tuple[int, int]]:
        checkpoints = self._checkpoints.get(kv.name, ())
        on_the_way = [
            (kv.start + offset, block) for index, offset, block in checkpoints if offset and index == group.index
        ]
        return on_the_way + ([] if kv.has_drafts else self._last_state(kv, group))

    def _decoded_states(self, kv: RequestKV, group: CacheGroup) -> list[tuple[int, int]]:
        """A request that decodes past the end of a block leaves its state behind in it."""
        seen = len(kv.tokens) // group.block_size * group.block_size
        if seen <= kv.start or kv.has_drafts or not self._worker.caches_prefixes:
            return []
        return [(seen, kv.block_ids[group.index][seen // group.block_size - 1])]

    def _weights_of(self, kv: RequestKV) -> bytes | None:
        """As of the last change that a hook saw. Nothing tells which KV came before an unseen one."""
        weights = self._pool.weights
        if self._changes != weights.changes:
            self._changes, self._weights = weights.changes, weights.digest
            worker = self._worker
            self._checker.model = None if worker.rotates_weights else model_digest(*worker.named_parameters())
        adapter = weights.adapter_digest(Lora(*kv.adapter)) if kv.adapter else b""
        return None if self._weights is None or adapter is None else self._weights + adapter
