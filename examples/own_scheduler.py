"""Check your own scheduler: a paged allocator with a prefix cache, a canary beside it, and generated workloads.

    pytest examples/own_scheduler.py     # the scheduler is clean
    python examples/own_scheduler.py     # with a planted bug: prints the shrunk counterexample

There is no model and no KV: the canary checks the bookkeeping alone.
"""

from collections import Counter
from dataclasses import dataclass, field

import torch
from hypothesis import Phase, given, settings

from kvcanary import Batch, Canary, CanaryLaunchCapacities, CanaryViolation, prefix_digest
from kvcanary.engine import Request, Sizing, run_workload
from kvcanary.strategies import engine_machine, workloads


@dataclass
class Sequence:
    request: Request
    tokens: list[int]
    pages: list[int] = field(default_factory=list)
    computed: int = 0


class Scheduler:
    """Reserves all of a request's pages on admission, and shares the full pages of equal prefixes."""

    def __init__(self, sizing: Sizing):
        self.sizing, self.page_size = sizing, sizing.page_size
        self.waiting, self.running = [], []
        self.free_pages = list(range(sizing.num_pages))
        self.users = Counter()  # by page
        self.cache = {}  # key -> page
        self.canary = Canary(
            num_slots=sizing.num_slots,
            capacities=CanaryLaunchCapacities.from_args(
                req_to_token_pool_size=sizing.max_running,
                max_seq_len_per_req=sizing.max_seq_len,
                pool_slot_count=sizing.num_slots,
                max_prefill_tokens=sizing.max_running * sizing.chunk_size,
            ),
            track_allocations=True,
            device="cpu",
        )

    # The protocol

    def submit(self, request: Request):
        self.waiting += [Sequence(request, list(request.prompt)) for _ in range(request.samples)]

    def cancel(self, request_id: int):
        self.waiting = [seq for seq in self.waiting if seq.request.id != request_id]
        for seq in [seq for seq in self.running if seq.request.id == request_id]:
            self.release(seq)

    def step(self) -> bool:
        while self.waiting and len(self.running) < self.sizing.max_running and self.admit(self.waiting[0]):
            self.running.append(self.waiting.pop(0))
        if self.running:
            chunks = [seq.tokens[seq.computed : seq.computed + self.sizing.chunk_size] for seq in self.running]
            with self.canary.step(self.batch(chunks)):
                pass  # the model's forward goes here
            for seq, chunk in list(zip(self.running, chunks, strict=True)):
                self.advance(seq, len(chunk))
        return bool(self.waiting or self.running)

    def finish(self):
        """Optional: once the cache is dropped, any slot still held has leaked."""
        while self.evict():
            pass
        self.canary.assert_empty()

    # What the canary is told about a forward

    def batch(self, chunks: list[list[int]]) -> Batch:
        width = max(len(seq.pages) for seq in self.running)
        slots = [
            self.slots(seq.pages)[seq.computed : seq.computed + len(chunk)]
            for seq, chunk in zip(self.running, chunks, strict=True)
        ]
        return Batch(
            req_pool_indices=torch.arange(len(self.running)),
            prefix_lens=torch.tensor([seq.computed for seq in self.running]),
            extend_seq_lens=torch.tensor([len(chunk) for chunk in chunks]),
            req_to_token=torch.tensor([seq.pages + [-1] * (width - len(seq.pages)) for seq in self.running]),
            page_size=self.page_size,
            input_ids=torch.tensor([token for chunk in chunks for token in chunk]),
            out_cache_loc=torch.cat(slots),
            # From the request's own tokens, never from the cache's key.
            prefix_digests=torch.tensor(
                [prefix_digest(seq.tokens[: seq.computed], seq.request.salt) for seq in self.running]
            ),
        )

    def slots(self, pages: list[int]) -> torch.Tensor:
        return (torch.tensor(pages)[:, None] * self.page_size + torch.arange(self.page_size)).flatten()

    # The bookkeeping under test

    def key(self, seq: Sequence, index: int):
        return seq.request.salt, tuple(seq.tokens[: (index + 1) * self.page_size])

    def admit(self, seq: Sequence) -> bool:
        hits = []
        while (len(hits) + 1) * self.page_size < len(seq.tokens) and self.key(seq, len(hits)) in self.cache:
            hits.append(self.cache[self.key(seq, len(hits))])
        missing = -(-seq.request.max_len // self.page_size) - len(hits)
        self.lock(hits)
        while len(self.free_pages) < missing:
            if not self.evict():
                self.users.subtract(hits)
                return False
        fresh = [self.free_pages.pop() for _ in range(missing)]
        self.canary.allocate(self.slots(fresh))
        self.users.update(fresh)
        seq.pages, seq.computed = hits + fresh, len(hits) * self.page_size
        return True

    def lock(self, pages: list[int]):
        self.users.update(pages)

    def advance(self, seq: Sequence, count: int):
        for index in range(seq.computed // self.page_size, (seq.computed + count) // self.page_size):
            self.cache.setdefault(self.key(seq, index), seq.pages[index])
        seq.computed += count
        if seq.computed == len(seq.tokens):
            seq.tokens.append(sum(seq.tokens) % self.sizing.vocab_size)
        if len(seq.tokens) == seq.request.max_len:
            self.release(seq)

    def release(self, seq: Sequence):
        self.running = [other for other in self.running if other is not seq]
        self.users.subtract(seq.pages)
        for page in seq.pages:
            if self.users[page] <= 0 and page not in self.cache.values():
                self.free(page)

    def evict(self) -> bool:
        key = next((key for key, page in self.cache.items() if self.users[page] <= 0), None)
        if key is not None:
            self.free(self.cache.pop(key))
        return key is not None

    def free(self, page: int):
        del self.users[page]
        self.free_pages.append(page)
        self.canary.free(self.slots([page]))


class SaltlessScheduler(Scheduler):
    """The planted bug: the cache key leaves out the salt."""

    def key(self, seq: Sequence, index: int):
        return super().key(seq, index)[1]


@settings(deadline=None)
@given(workloads())
def test_scheduler(workload):
    run_workload(Scheduler, workload)


# The same check as a state machine, which picks each event as the engine runs.
TestScheduler = engine_machine(Scheduler).TestCase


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
