"""Continuous batching: admission, chunked prefill, speculation, forks and preemption."""

from __future__ import annotations

from collections import deque
from random import Random

import numpy as np

from kvcanary.engine import Request

from ._arrivals import Shipment, arriving_positions
from ._config import Blueprint
from ._faults import FaultInjector
from ._pages import PagePool
from ._plan import Plan, Shape, pad
from ._sample import Offloaded, Sample, Stream
from ._states import choose_load, place_chunk, roll_back
from ._tamper import tamper_with_plan
from ._worker import SimulatedWorker


class SimulatedScheduler:
    def __init__(
        self, config: Blueprint, pool: PagePool, worker: SimulatedWorker, injector: FaultInjector, reached: set[str]
    ) -> None:
        self._config, self._pool, self._worker, self._injector, self._reached = config, pool, worker, injector, reached
        self._random = Random(config.seed)
        self._tables = np.zeros((len(config.groups), *config.table_shape), dtype=np.int64)
        self._free_rows = list(reversed(range(config.first_real, config.table_shape[0])))
        self._waiting: deque[Sample] = deque()
        self._running: list[Sample] = []  # oldest first; the youngest is preempted first

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(self, request: Request) -> None:
        self._waiting.append(Sample(self._config, request))

    def cancel(self, request_id: int) -> None:
        self._injector.now = self._worker.steps
        self._waiting = deque(seq for seq in self._waiting if seq.request.id != request_id)
        for seq in [seq for seq in self._running if seq.request.id == request_id]:
            self._stop(seq, cancelled=True)

    def preempt_youngest(self) -> None:
        if not self._running:
            return
        seq = self._running[-1]
        places = [(stream, column) for stream in seq.streams for column in stream.pages]
        if self._config.offload and places:
            self._worker.synchronize()
            slots = self._config.slots_of(*(stream.pages[column] for stream, column in places))
            seq.offloaded = Offloaded(places, self._worker.memory.offload(slots))
        else:
            self._reached.add("preemption")
            seq.computed = 0
        self._stop(seq)
        self._waiting.appendleft(seq)

    def plan(self) -> Plan:
        """Give out this step's tokens, to running requests first."""
        self._injector.now = self._worker.next_step
        plan = Plan([[] for _ in self._config.groups], self._tables)
        budget, population = self._config.sizing.chunk_size, len(self._running)
        for seq in self._running:  # preemption shortens the list from its end
            if self._is_ready(seq) and (budget or self._config.idle_rows):
                shape = self._shape(seq, budget)
                if self._make_room(seq, len(shape.parents)):
                    budget -= self._schedule(seq, shape, plan)
        preempted = len(self._running) < population
        while self._waiting and self._free_rows and budget and not preempted and self._admit(budget):
            seq = self._running[-1]
            count = min(budget, seq.known - seq.computed)
            if self._fits(seq, count) and self._is_ready(seq):
                budget -= self._schedule(seq, Shape.chunk(count), plan)
        if self._config.padding:
            pad(plan, self._config, self._random)
        tamper_with_plan(plan, self._config, self._injector)
        plan.tables = self._tables.copy()
        for seq in self._running.copy():
            self._after_planning(seq)
        return plan

    def _is_ready(self, seq: Sample) -> bool:
        pending = self._worker.pending_reload(seq)
        return not pending or self._injector.fires("reload-not-awaited", pending)

    def _shape(self, seq: Sample, budget: int) -> Shape:
        if self._config.idle_rows and seq is not self._running[0] and self._random.random() < 0.25:
            return Shape.chunk(0)
        if budget and seq.decoding and self._config.drafts:
            return Shape.speculation(self._config, self._random)
        return Shape.chunk(min(budget, seq.known - seq.computed))

    # Pages

    def _map(self, seq: Sample, stream: Stream, column: int, page: int) -> None:
        stream.pages[column] = self._tables[stream.group, seq.row, column] = page

    def _must_copy(self, stream: Stream, column: int) -> bool:
        """Whether a write needs its own page. After a full cache hit it does not: it rewrites the same token."""
        page = stream.pages[column]
        return self._pool.is_shared(page) and self._pool.key_of(page) != stream.keys[column]

    def _fits(self, seq: Sample, count: int) -> bool:
        needed = sum(
            column not in stream.pages or self._must_copy(stream, column)
            for stream in seq.streams
            for column in stream.columns(seq.computed, seq.computed + count)
        )
        return needed <= self._pool.available

    def _make_room(self, seq: Sample, count: int) -> bool:
        """Return False if the request had to preempt itself."""
        self._slide(seq)
        while not self._fits(seq, count):
            if not self._worker.synchronize():
                self.preempt_youngest()
                if seq not in self._running:
                    return False
        return True

    def _slide(self, seq: Sample) -> None:
        for stream in seq.streams:
            if stream.kind not in ("sliding", "sinks", "state"):
                continue
            keep, _ = stream.locate(stream.window_start(seq.computed))
            if stream.kind == "sliding" and keep in stream.pages and (keep + 1) * stream.page_size <= seq.computed:
                slots = self._config.slots_of(stream.pages[keep])
                if any(self._injector.fires(fault, slots) for fault in ("window-page-freed", "window-page-unmapped")):
                    keep += 1
            for column in [column for column in stream.pages if column < keep]:
                if column * stream.page_size < stream.pinned:
                    self._reached.add("sinks-kept")
                    continue
                self._reached.add("window-release")
                self._pool.release(stream.pages.pop(column))
                if self._config.reserve_zero:
                    self._tables[stream.group, seq.row, column] = 0

    def _prepare_writes(self, seq: Sample, stream: Stream, count: int, plan: Plan) -> None:
        slots_of = self._config.slots_of
        uncopied = "state-not-copied" if stream.kind == "state" else "no-copy-on-write"
        for column in stream.columns(seq.computed, seq.computed + count):
            old = stream.pages.get(column)
            if old is None:
                self._map(seq, stream, column, self._pool.take(stream.group))
            elif self._must_copy(stream, column) and not self._injector.fires(uncopied, slots_of(old)):
                if stream.kind == "state":
                    self._reached.add("state-fork")
                self._map(seq, stream, column, self._pool.take(stream.group))
                plan.copies += zip(slots_of(old), slots_of(stream.pages[column]), strict=True)
                self._pin(plan, [old])
                self._pool.release(old)
            elif self._pool.key_of(old) != stream.keys[column]:
                self._pool.forget(old)

    def _pin(self, plan: Plan, pages: list[int]) -> None:
        plan.pinned += pages
        self._pool.pin(pages)

    def _publish(self, seq: Sample, *, merge: bool) -> None:
        if not self._config.caches:
            return
        for stream in seq.streams:
            full = seq.computed // stream.page_size
            for column in filter(stream.pages.__contains__, range(stream.published, full)):
                own = stream.pages[column]
                cached = self._pool.publish(stream.keys[column], own)
                if merge and self._config.merge_duplicates and cached != own:
                    self._reached.add("merged-pages")
                    self._pool.hold(cached)
                    self._map(seq, stream, column, cached)
                    self._pool.release(own)
            if merge:
                stream.published = full

    # A request's life

    def _admit(self, budget: int) -> bool:
        seq = self._waiting[0]
        if seq.offloaded and len(seq.offloaded.places) > self._pool.available:
            return False
        self._start(self._waiting.popleft())
        if seq.offloaded:
            (places, host), seq.offloaded = seq.offloaded, None
            for stream, column in places:
                self._map(seq, stream, column, self._pool.take(stream.group))
            self._worker.start_reload(seq, [stream.pages[column] for stream, column in places], host)
            return True
        self._match_prefix(seq)
        if self._send_for_prompt(seq):
            return True
        self._slide(seq)
        if self._fits(seq, min(budget, seq.known - seq.computed)):
            return True
        seq.computed = 0
        self._stop(seq)
        self._waiting.appendleft(seq)
        return False

    def _send_for_prompt(self, seq: Sample) -> bool:
        """Return whether another engine's KV is now on its way, for what the prefix cache lacks of the prompt."""
        positions = arriving_positions(self._config, seq.computed, len(seq.request.prompt))
        wanted = {stream: positions[-1:] if stream.kind == "state" else positions for stream in seq.streams}
        places = [(stream, column) for stream, own in wanted.items() for column in stream.columns(own.start, own.stop)]
        if not positions or len(places) + len(seq.streams) > self._pool.available:  # with a page for the next token
            return False
        for stream, column in places:
            self._map(seq, stream, column, self._pool.take(stream.group))
        shipments = [Shipment(stream, own, list(map(stream.home, own))) for stream, own in wanted.items()]
        self._worker.start_arrival(seq, [stream.pages[column] for stream, column in places], shipments)
        seq.computed = positions.stop
        return True

    def _start(self, seq: Sample) -> None:
        seq.row = self._free_rows.pop()
        self._running.append(seq)

    def _match_prefix(self, seq: Sample) -> None:
        size, hits = self._config.sizing.page_size, 0
        longest = seq.known - self._config.recurs  # a state cannot go back a token, to compute the last one again
        while self._config.caches and (hits + 1) * size <= longest:
            pages = [page for stream in seq.streams if (page := self._pool.lookup(stream.keys[hits])) is not None]
            if len(pages) < len(seq.streams):
                break
            for stream, page in zip(seq.streams, pages, strict=True):
                self._pool.hold(page)
                leftover = int(self._tables[stream.group, seq.row, hits])
                if leftover != page and self._injector.fires("stale-row", self._config.slots_of(leftover, page)):
                    stream.pages[hits] = page
                else:
                    self._map(seq, stream, hits, page)
            hits += 1
        if hits and self._config.recurs:
            self._reached.add("state-checkpoint")
        for stream in seq.streams:
            stream.published = hits
        seq.computed = min(hits * size, seq.known - 1)  # the last token is always computed, for its logits

    def _schedule(self, seq: Sample, shape: Shape, plan: Plan) -> int:
        """Add the request to the plan. Return the tokens charged to the step's budget; drafts are free."""
        count, speculates = len(shape.parents), seq.decoding and len(shape.parents) > 1
        for stream in seq.streams:
            self._prepare_writes(seq, stream, count, plan)
            self._pin(plan, list(stream.pages.values()))
        if count > 1 and not speculates and self._injector.fires("unwritten-prefix", self._next_slots(seq)):
            seq.advance(1)
            shape = Shape.chunk(count - 1)
        entries = [shape.entry(stream, seq.row, seq.computed, self._config.dummy) for stream in seq.streams]
        for batch, entry, stream in zip(plan.batches, entries, seq.streams, strict=True):
            batch.append(entry)
            if stream.kind != "state":
                plan.moves += [(entry.slots[i], entry.slots[n]) for n, i in enumerate(shape.accepted) if i != n]
                continue
            choose_load(entry, stream, seq.row, self._injector)
            if speculates:
                roll_back(entry, stream, shape, plan, self._injector, self._reached)
            else:
                place_chunk(entry, stream, self._injector)
        seq.advance(len(shape.accepted))
        will_read_it = len(shape.accepted) < len(shape.parents) and seq.known + 1 < seq.request.max_len
        if will_read_it and self._injector.fires("rejected-draft-kept", self._next_slots(seq)):
            seq.advance(1)
        for entry in entries:
            entry.last = seq.done
        # Later requests of this very step may share these pages; but a state is loaded before the step writes any.
        if self._config.digests and not speculates and not self._config.recurs:
            self._publish(seq, merge=False)
        return 1 if speculates else count

    @staticmethod
    def _next_slots(seq: Sample) -> list[int]:
        return [stream.home(seq.computed) for stream in seq.streams]

    def _after_planning(self, seq: Sample) -> None:
        if not self._worker.pending_reload(seq):
            self._publish(seq, merge=True)
        if seq.unforked and seq.computed >= len(seq.request.prompt):
            for sample in seq.unforked:
                self._fork(seq, sample)
            seq.unforked = range(0)
        if seq.done:
            self._stop(seq)

    def _fork(self, parent: Sample, sample: int) -> None:
        child = Sample(self._config, parent.request, sample)
        child.known += 1
        if not self._free_rows or {"draft", "state"} <= set(self._config.groups):  # a state cannot go back a token
            self._waiting.append(child)
            return
        self._start(child)
        # A draft model's last position holds the first sampled token, which is the child's own.
        child.computed = len(parent.request.prompt) - ("draft" in self._config.groups)
        for stream, source in zip(child.streams, parent.streams, strict=True):
            stream.published = child.computed // stream.page_size
            for column, page in source.pages.items():
                self._pool.hold(page)
                self._map(child, stream, column, page)

    def _stop(self, seq: Sample, *, cancelled: bool = False) -> None:
        self._running.remove(seq)
        self._free_rows.append(seq.row)
        for stream in seq.streams:
            while stream.pages:
                _, page = stream.pages.popitem()
                if not (seq.done and self._injector.fires("leak", self._config.slots_of(page))):
                    self._pool.release(page, cancelled=cancelled)
