"""Check a scheduler whose loop is a step ahead of the GPU: it launches a forward before it reads the last one's tokens.

    kvcanary fuzz --engine examples.overlapped_scheduler:Scheduler          # clean
    kvcanary fuzz --engine examples.overlapped_scheduler:RacingScheduler    # with a planted race

Each sequence has a row in two tables on the "GPU": one of its slots, and one of its tokens. A forward reads its inputs
from the token table and stores the next token there, so the loop need not wait for it.
"""

from dataclasses import dataclass, field

import torch

from kvcanary import Batch, Canary, prefix_digest
from kvcanary.engine import Request, Sizing, ToyModel, ToyStream


@dataclass(eq=False)
class Sequence:
    request: Request
    row: int
    slots: torch.Tensor
    computed: int = 0  # tokens whose forward has been launched
    # The truth, which only checks use: the prompt and then each token as it is sampled.
    tokens: list[int] = field(default_factory=list)


class Scheduler:
    kvcanary_bounds = {"max_page_size": 1, "max_samples": 1, "early_stops": True}  # noqa: RUF012

    def __init__(self, sizing: Sizing):
        self.model, self.stream = ToyModel(sizing), ToyStream()
        self.canary = Canary(
            num_slots=sizing.num_slots, capacities=sizing.capacities, track_allocations=True, device="cpu"
        )
        self.slot_table, self.token_table = torch.zeros(2, sizing.max_running, sizing.max_seq_len, dtype=torch.int64)
        self.free_rows, self.free_slots = list(range(sizing.max_running)), list(range(sizing.num_slots))
        self.waiting, self.running, self.in_flight = [], [], None

    def submit(self, request: Request):
        self.waiting.append(request)

    def cancel(self, request_id: int):
        self.waiting = [request for request in self.waiting if request.id != request_id]
        for seq in [seq for seq in self.running if seq.request.id == request_id]:
            self.release(seq)

    def step(self) -> bool:
        while self.waiting and self.free_rows and self.waiting[0].max_len <= len(self.free_slots):
            self.admit(self.waiting.pop(0))
        before, self.in_flight = self.in_flight, self.launch_forward()
        if before is not None:
            for seq, output in before.wait():
                ended = output[-1] == self.model.eos or len(output) == seq.request.max_new_tokens
                if ended and seq in self.running:
                    self.model.deliver(seq.request, output)
                    self.release(seq)  # the forward in flight may still have it
        return bool(self.waiting or self.running)

    def admit(self, request: Request):
        slots = torch.tensor([self.free_slots.pop() for _ in range(request.max_len)])
        self.running.append(seq := Sequence(request, self.free_rows.pop(), slots, tokens=list(request.prompt)))
        self.stream.launch(self.canary.allocate, slots)
        self.upload(seq)

    def upload(self, seq: Sequence):
        """On the forwards' own stream, and so after the last forward of whoever had this row before."""
        self.stream.launch(self.fill_row, seq)

    def fill_row(self, seq: Sequence):
        self.slot_table[seq.row, : len(seq.slots)] = seq.slots
        self.token_table[seq.row, : len(seq.request.prompt)] = torch.tensor(seq.request.prompt)

    def release(self, seq: Sequence):
        self.running.remove(seq)
        self.free_rows.append(seq.row)
        self.free_slots += seq.slots.tolist()
        self.stream.launch(self.canary.free, seq.slots)  # the slots' next use is on this stream too

    def launch_forward(self):
        spans = {}
        for seq in self.running:
            if (end := max(len(seq.request.prompt), seq.computed + 1)) < seq.request.max_len:
                spans[seq], seq.computed = slice(seq.computed, end), end
        return self.stream.launch(self.forward, spans) if spans else None

    def forward(self, spans: dict[Sequence, slice]) -> list[tuple[Sequence, list[int]]]:
        """All of this stands for work on the GPU. It returns each sequence's output so far."""
        batch = Batch(
            req_pool_indices=torch.tensor([seq.row for seq in spans]),
            prefix_lens=torch.tensor([span.start for span in spans.values()]),
            extend_seq_lens=torch.tensor([span.stop - span.start for span in spans.values()]),
            req_to_token=self.slot_table,
            input_ids=torch.cat([self.token_table[seq.row, span] for seq, span in spans.items()]),
            out_cache_loc=torch.cat([self.slot_table[seq.row, span] for seq, span in spans.items()]),
            expected_tokens=torch.tensor([token for seq, span in spans.items() for token in seq.tokens[span]]),
            prefix_digests=torch.tensor([prefix_digest(seq.tokens[: span.start]) for seq, span in spans.items()]),
        )
        with self.canary.step(batch, request_ids={seq.row: seq.request.id for seq in spans}):
            hidden = self.model.forward(batch)
        for (seq, span), end in zip(spans.items(), batch.extend_seq_lens.cumsum(0).tolist(), strict=True):
            seq.tokens.append(self.model.sample(hidden[end - 1], seq.request))
            self.token_table[seq.row, span.stop] = seq.tokens[-1]
        return [(seq, seq.tokens[len(seq.request.prompt) :]) for seq in spans]

    def finish(self):
        self.canary.assert_empty()


class RacingScheduler(Scheduler):
    """The planted bug: a new request's row is filled at once, while a forward that is in flight still uses it."""

    def upload(self, seq: Sequence):
        self.fill_row(seq)
