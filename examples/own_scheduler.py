"""Check your own scheduler: a paged allocator with a prefix cache, a canary beside it, and generated workloads.

    kvcanary fuzz --engine examples.own_scheduler:Scheduler             # clean
    kvcanary fuzz --engine examples.own_scheduler:SaltlessScheduler     # with a planted bug
    pytest examples/own_scheduler.py                                    # the same check in a test suite

`PagedScheduler` stands for your engine. `Scheduler` is all that kvcanary needs on top of it.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from hypothesis import Phase, given, settings

from kvcanary import Batch, Canary, CanaryViolation, prefix_digest
from kvcanary.engine import Request, Sizing, ToyModel, run_workload
from kvcanary.strategies import engine_machine, workloads


@dataclass(eq=False)
class Sequence:
    request: Request
    sample: int
    tokens: list[int]
    pages: list[int] = field(default_factory=list)
    computed: int = 0


class PagedScheduler:
    """Chunks prompts, shares the full pages of equal prefixes, and preempts. Its free list is also its cache."""

    def __init__(self, sizing: Sizing, eos: int):
        self.sizing, self.page_size, self.eos = sizing, sizing.page_size, eos
        self.waiting, self.running, self.in_flight = [], [], []
        self.free_pages = dict.fromkeys(range(sizing.num_pages))  # the oldest first
        self.users = Counter()  # by page
        self.cache, self.keys = {}, {}  # key -> page, and back

    def submit(self, request: Request):
        self.waiting += [Sequence(request, sample, list(request.prompt)) for sample in range(request.samples)]

    def cancel(self, request_id: int):
        self.waiting = [seq for seq in self.waiting if seq.request.id != request_id]
        for seq in [seq for seq in self.running if seq.request.id == request_id]:
            self.release(seq)

    def launch(self):
        if counts := self.schedule():
            tokens = self.forward(list(counts), self.kernel_arguments(counts))
            self.in_flight = list(zip(counts, counts.values(), tokens, strict=True))

    def step(self) -> bool:
        if not self.in_flight:
            self.launch()
        for seq, count, token in self.in_flight:
            if seq in self.running:  # it may have been cancelled since
                self.advance(seq, count, token)
        self.in_flight = []
        return bool(self.waiting or self.running)

    def schedule(self) -> dict[Sequence, int]:
        """How many tokens each sequence computes next."""
        counts, budget = {}, self.sizing.chunk_size
        while budget and len(counts) < self.sizing.max_running:
            if len(counts) == len(self.running) and not (self.waiting and self.admit(self.waiting[0])):
                break
            seq = self.running[len(counts)]
            if len(seq.tokens) > len(seq.pages) * self.page_size:
                if not self.free_pages:
                    self.preempt(self.running[-1])
                    continue
                seq.pages += self.take(1)
            counts[seq] = min(len(seq.tokens) - seq.computed, budget)
            budget -= counts[seq]
        return counts

    def kernel_arguments(self, counts: dict[Sequence, int]) -> dict[str, torch.Tensor]:
        size, width = self.page_size, max(len(seq.pages) for seq in counts)
        new = [(seq, at) for seq, count in counts.items() for at in range(seq.computed, seq.computed + count)]
        lists = {
            "input_ids": [seq.tokens[at] for seq, at in new],
            "positions": [at for _, at in new],
            "slot_mapping": [seq.pages[at // size] * size + at % size for seq, at in new],
            "block_table": [seq.pages + [-1] * (width - len(seq.pages)) for seq in counts],
            "query_start_loc": [0, *accumulate(counts.values())],
            "seq_lens": [seq.computed + count for seq, count in counts.items()],
        }
        return {name: torch.tensor(values, dtype=torch.int32) for name, values in lists.items()}

    def key(self, seq: Sequence, index: int):
        return seq.request.salt, tuple(seq.tokens[: (index + 1) * self.page_size])

    def admit(self, seq: Sequence) -> bool:
        hits = []
        while (len(hits) + 1) * self.page_size < len(seq.tokens) and self.key(seq, len(hits)) in self.cache:
            hits.append(self.cache[self.key(seq, len(hits))])
        missing = -(-len(seq.tokens) // self.page_size) - len(hits)
        if missing + sum(page in self.free_pages for page in hits) > len(self.free_pages):
            return False
        self.lock(hits)
        seq.pages, seq.computed = hits + self.take(missing), len(hits) * self.page_size
        self.running.append(self.waiting.pop(0))
        return True

    def lock(self, pages: list[int]):
        self.users.update(pages)
        for page in pages:
            self.free_pages.pop(page, None)

    def take(self, count: int) -> list[int]:
        oldest = iter(self.free_pages)
        pages = [next(oldest) for _ in range(count)]
        self.evict(pages)
        self.lock(pages)
        self.on_allocate(pages)
        return pages

    def evict(self, pages: list[int]):
        if cached := [page for page in pages if page in self.keys]:
            for page in cached:
                del self.cache[self.keys.pop(page)]
            self.on_discard(cached)

    def advance(self, seq: Sequence, count: int, token: int):
        for index in range(seq.computed // self.page_size, (seq.computed + count) // self.page_size):
            if (key := self.key(seq, index)) not in self.cache:
                self.cache[key], self.keys[seq.pages[index]] = seq.pages[index], key
        seq.computed += count
        if seq.computed == len(seq.tokens):
            seq.tokens.append(token)
            if token == self.eos or len(seq.tokens) == seq.request.max_len:
                self.release(seq)
                self.on_finish(seq)

    def preempt(self, seq: Sequence):
        self.release(seq)
        self.waiting.insert(0, seq)

    def release(self, seq: Sequence):
        self.running = [other for other in self.running if other is not seq]
        self.users.subtract(seq.pages)
        idle = [page for page in reversed(seq.pages) if self.users[page] <= 0]
        self.free_pages |= dict.fromkeys(idle)
        if uncached := [page for page in idle if page not in self.keys]:
            self.on_discard(uncached)


class Scheduler(PagedScheduler):
    kvcanary_bounds = {"early_stops": True, "in_flight": True}  # noqa: RUF012

    def __init__(self, sizing: Sizing):
        self.model = ToyModel(sizing)
        self.canary = Canary(
            num_slots=sizing.num_slots, capacities=sizing.capacities, track_allocations=True, device="cpu"
        )
        super().__init__(sizing, self.model.eos)

    def on_allocate(self, pages: list[int]):
        self.canary.allocate(torch.tensor(pages), page_size=self.page_size)

    def on_discard(self, pages: list[int]):  # a page on the free list is not free while the cache can find it
        self.canary.free(torch.tensor(pages), page_size=self.page_size)

    def forward(self, seqs: list[Sequence], arguments: dict[str, torch.Tensor]) -> list[int]:
        digests = torch.tensor([prefix_digest(seq.tokens[: seq.computed], seq.request.salt) for seq in seqs])
        batch = Batch.from_block_table(**arguments, page_size=self.page_size, prefix_digests=digests)
        with self.canary.step(batch, request_ids=[seq.request.id for seq in seqs]):
            hidden = self.model.forward(batch)
        ends = arguments["query_start_loc"].tolist()[1:]
        return [self.model.sample(hidden[end - 1], s.request, s.sample) for s, end in zip(seqs, ends, strict=True)]

    def on_finish(self, seq: Sequence):
        self.model.deliver(seq.request, seq.tokens[len(seq.request.prompt) :], seq.sample)

    def finish(self):
        self.evict(list(self.free_pages))
        self.canary.assert_empty()


class SaltlessScheduler(Scheduler):
    """The planted bug: the cache key leaves out the salt."""

    def key(self, seq: Sequence, index: int):
        return super().key(seq, index)[1]


@settings(deadline=None)
@given(workloads(**Scheduler.kvcanary_bounds))
def test_scheduler(workload):
    run_workload(Scheduler, workload)


# The same check as a state machine, which picks each event as the engine runs.
TestScheduler = engine_machine(Scheduler, **Scheduler.kvcanary_bounds).TestCase


if __name__ == "__main__":

    @settings(deadline=None, derandomize=True, phases=[Phase.generate, Phase.shrink])
    @given(workloads())
    def check(workload):
        run_workload(SaltlessScheduler, workload)

    try:
        check()
    except CanaryViolation as violation:
        print(violation, *violation.__notes__, sep="\n")
    else:
        raise SystemExit("the planted bug was missed")
