"""Toy models of bugs that engines' users have reported. Each is clean when healthy, and reported at its cause when not.

The toy knows what every slot that it reads ought to hold, so a bug counts only if it does harm.
"""

import random
import zlib
from dataclasses import dataclass

import pytest
import torch

from kvcanary import Batch, Canary, CanaryLaunchCapacities, KVView, Reason, StateBatch, prefix_digest

PAGE, SLOTS, HEADS = 4, 64, 2


@dataclass
class Request:
    tokens: list
    done: int = 0

    @classmethod
    def new(cls, seed):
        return cls(random.Random(seed).sample(range(50_000), 40))


def value(tokens):
    """What the model stores once it has seen these tokens: [layers, heads]."""
    return torch.randn(3, HEADS, generator=torch.Generator().manual_seed(zlib.crc32(repr(tokens).encode())))


class Toy:
    """One request a step. Page 0 is the dummy."""

    def __init__(self, device, backend, captured, view=lambda kv: kv, **options):
        self.kv, self.captured, self.harmed = torch.zeros(SLOTS, 3, HEADS, device=device), captured, False
        capacities = CanaryLaunchCapacities.from_args(
            req_to_token_pool_size=1, max_seq_len_per_req=SLOTS, pool_slot_count=SLOTS
        )
        self.canary = Canary(
            num_slots=SLOTS,
            capacities=capacities,
            kv=[view(self.kv)],
            reserved_slots=range(PAGE),
            mode="log",
            check_unowned=True,
            backend=backend,
            **options,
        )

    def ints(self, values):
        return torch.tensor(list(values), dtype=torch.int64, device=self.kv.device)

    def fields(self, request, writes):
        start, end = request.done, request.done + len(writes)
        return {
            "query_start_loc": self.ints([0, len(writes)]),
            "seq_lens": self.ints([end]),
            "input_ids": self.ints(request.tokens[start:end]),
            "positions": self.ints(range(start, end)),
            "prefix_digests": self.ints([prefix_digest(request.tokens[:start])]),
        }

    def forward(self, batch, request, reads, writes, masked=(), store=None):
        """`reads` has the slot of each position that is read. `masked` slots are loaded and multiplied by 0."""
        for position, slot in reads.items():
            self.harmed |= not torch.equal(self.kv[slot].cpu(), value(request.tokens[: position + 1]))
        stored = {slot: value(request.tokens[: request.done + 1 + at]) for at, slot in enumerate(writes) if slot >= 0}
        slots, values = self.ints(stored), torch.stack([*stored.values(), value([])])[:-1].to(self.kv.device)

        def step():
            with self.canary.step(batch):
                store(slots, values) if store else self.kv.index_copy_(0, slots, values)

        if self.captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            graph.replay()
            self.canary.wait()
        else:
            step()
        self.harmed |= bool(self.kv[self.ints(masked)].isnan().any())
        request.done += len(writes)
        return self

    def paged(self, request, pages, new=1, first=0, masked=(), store=None, **more):
        slots = [page * PAGE + offset for page in pages for offset in range(PAGE)]
        writes = slots[request.done : request.done + new]
        table = {"block_table": self.ints(pages)[None], "page_size": PAGE, "slot_mapping": self.ints(writes)}
        batch = Batch.from_block_table(**table, **self.fields(request, writes) | more)
        return self.forward(batch, request, {at: slots[at] for at in range(first, request.done)}, writes, masked, store)

    def recurrent(self, request, loads, leaves):
        absent = dict.fromkeys(("req_pool_indices", "prefix_lens", "extend_seq_lens"))
        slots = {"state_slots": self.ints([loads]), "out_cache_loc": self.ints(leaves)}
        batch = StateBatch(**slots, **absent, **self.fields(request, leaves))
        return self.forward(batch, request, {request.done - 1: loads} if loads >= 0 else {}, leaves)


def first_token_continues_an_old_state(new, bug):
    toy = new().recurrent(Request.new(1), -1, [-1, 4])
    toy.canary.free(toy.ints([4]))
    return toy.recurrent(Request.new(2), 4 if bug else -1, [4])


def accepted_drafts_are_left_in_another_column(new, bug):
    toy = new().recurrent(request := Request.new(1), -1, [-1, 4]).recurrent(request, 4, [4, 5, 6])
    return toy.recurrent(request, 4 if bug else 6, [4])


def retraction_drops_the_state(new, bug):
    toy = new().recurrent(request := Request.new(1), -1, [-1, 4])
    state, saved = toy.kv[4].clone(), toy.canary.save(toy.ints([4]))
    toy.recurrent(Request.new(2), -1, [4])
    if not bug:
        toy.kv[4] = state
    toy.canary.restore(toy.ints([4]), saved)
    return toy.recurrent(request, 4, [4])


def chunked_cache_releases_live_tokens(new, bug):
    toy = new().paged(request := Request.new(1), [1, 2, 3, 4], 13)
    return toy.paged(request, [0, 0, 0 if bug else 3, 4], first=8, read_from=toy.ints([8]))


def wrapped_ring_with_sinks_is_rewound(new, bug):
    toy, request = new(), Request.new(1)

    def slot(position):
        return PAGE + (position if position < 2 else 2 + (position - 2) % 6)

    def run(count, first):
        writes = [slot(request.done + at) for at in range(count)]
        ring = {"ring": True, "ring_size": 6, "pinned_lens": toy.ints([2]), "read_from": toy.ints([max(first, 0)])}
        table = {"block_table": toy.ints([1, 2])[None], "page_size": PAGE, "slot_mapping": toy.ints(writes)}
        batch = Batch.from_block_table(**table, **ring, **toy.fields(request, writes))
        return toy.forward(batch, request, {at: slot(at) for at in range(request.done) if not 2 <= at < first}, writes)

    for count in (6, 3, 3, 3):
        run(count, request.done - 5)
    request.done -= 2  # rejected drafts, which have overwritten positions 7 and 8
    return run(1, 8 if bug else 9)


def flat_list_outgrows_its_buffer(new, bug):
    toy = new().paged(request := Request.new(1), [1, 2, 3], 8)
    listed = [4, 5, 6, 7, 8, 9, *([4, 4] if bug else [10, 11]), 12]
    lists = {"kv_indices": toy.ints(listed), "kv_indptr": toy.ints([0, 9]), "slot_mapping": toy.ints([12])}
    batch = Batch.from_kv_indices(**lists, **toy.fields(request, [12]))
    return toy.forward(batch, request, dict(enumerate(listed[:8])), [12])


def graph_capture_leaves_nan_in_the_null_page(new, bug):
    toy = new()
    toy.kv[0, -1] = torch.nan if bug else 0
    return toy.paged(Request.new(1), [1], 4, masked=[0])


def leftover_bytes_decode_as_nan(new, bug):
    toy = new()
    toy.kv[8:12] = torch.nan if bug else 0
    return toy.paged(Request.new(1), [1, 2], 6, masked=[10, 11])


def waking_resets_the_fp8_scale(new, bug):
    scale = new().kv.new_full((1,), 0.25)
    toy = new(constants=[scale], poison=True).paged(Request.new(1), [1], 4)
    toy.canary.free(toy.ints([1]), page_size=PAGE)
    if bug:
        scale.fill_(1)
    toy.harmed = float(scale) != 0.25
    return toy.paged(Request.new(2), [1], 4)


def compressed_table_of_blocks_is_read_as_pages(new, bug):
    """An entry stands for four tokens, and is the canary's token. Blocks 1 and 2 are pages 2 to 5."""
    tokens = Request.new(1).tokens
    entries = Request([prefix_digest(tokens[at : at + 4]) & 0x7FFFFFFF for at in range(0, 40, 4)])
    pages = [1, 2, 0] if bug else [2, 3, 4]
    toy = new().paged(entries, pages, 9)
    toy.kv[:PAGE] = 0  # as any padding may
    return toy.paged(entries, pages)


def decode_uses_another_requests_rotary_offset(new, bug):
    toy = new().paged(request := Request.new(1), [1, 2], 6)
    own, used = -2, -5 if bug else -2
    toy.harmed = own != used
    return toy.paged(request, [1, 2], positions=toy.ints([6 + used]) - own)


def tiled_writes_are_read_flat(new, bug):
    """The writer interleaves pairs of tokens. The canary is given the reader's view."""

    def tiled(kv):
        return KVView(kv.view(-1, 2, 3, HEADS, 2), 0, (1, 4))

    def store(slots, values):
        toy.kv.view(-1, 3, HEADS, 2).permute(0, 3, 1, 2).index_put_((slots // 2, slots % 2), values)

    toy, request = new(view=(lambda kv: kv) if bug else tiled), Request.new(1)
    for count in (3, 1, 1):
        toy.paged(request, [1, 2], count, first=request.done, store=store)
    read = toy.canary.kv[0].read(toy.ints([4])).cpu()
    toy.harmed = not torch.equal(read.view(3, HEADS), value(request.tokens[:1]))
    return toy


def rank_receives_the_wrong_head(new, bug):
    """The sender keeps a canary for each receiver's part."""
    sender, receiver = (new(view=lambda kv: kv[:, :, 1]) for _ in range(2))
    sender.paged(request := Request.new(1), [1, 2], 4)
    receiver.kv[4:8] = sender.kv[4:8].flip(2) if bug else sender.kv[4:8]
    page = sender.ints([1])
    receiver.canary.restore(page, sender.canary.save(page, page_size=PAGE), page_size=PAGE)
    return receiver.paged(request, [1, 2])


CAUSES = {
    first_token_continues_an_old_state: (Reason.STALE_STATE, 4),
    accepted_drafts_are_left_in_another_column: (Reason.MISPLACED, 4),
    retraction_drops_the_state: (Reason.KV_CHANGED, 4),
    chunked_cache_releases_live_tokens: (Reason.RESERVED_SLOT, 0),
    wrapped_ring_with_sinks_is_rewound: (Reason.MISPLACED, 6),
    flat_list_outgrows_its_buffer: (Reason.MISPLACED, 4),
    graph_capture_leaves_nan_in_the_null_page: (Reason.NON_FINITE, 0),
    leftover_bytes_decode_as_nan: (Reason.NON_FINITE, 10),
    waking_resets_the_fp8_scale: (Reason.CONSTANT_CHANGED, None),
    compressed_table_of_blocks_is_read_as_pages: (Reason.RESERVED_SLOT, 0),
    decode_uses_another_requests_rotary_offset: (Reason.WRONG_POSITION, 10),
    tiled_writes_are_read_flat: (Reason.KV_CHANGED, 6),
    rank_receives_the_wrong_head: (Reason.KV_CHANGED, 4),
}


@pytest.mark.parametrize("report", CAUSES, ids=lambda report: report.__name__)
@pytest.mark.parametrize(
    ("backend", "captured"),
    [("reference", False), ("triton", False), pytest.param("triton", True, marks=pytest.mark.gpu)],
    indirect=["backend"],
)
def test_it_is_clean_when_healthy_and_reported_at_its_cause(report, backend, captured, kvcanary_device):
    healthy, buggy = (
        report(lambda **options: Toy(kvcanary_device, backend, captured, **options), bug) for bug in (False, True)
    )
    assert (healthy.harmed, buggy.harmed) == (False, True)
    healthy.canary.sweep()
    healthy.canary.assert_clean()
    first = buggy.canary.report().violations[0]
    assert (first.reason, first.slot) == CAUSES[report]
