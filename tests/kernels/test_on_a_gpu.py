"""Graphs, streams and races: what the interpreter cannot show."""

import psutil
import pytest
import torch
from toy import Toy, capacities

from kvcanary import Canary, CanaryViolation, Reason, StateBatch
from kvcanary.strategies import BatchCase, KVLayout, LayerCase, RequestCase

pytestmark = pytest.mark.gpu

TENSORS = ("req_pool_indices", "prefix_lens", "extend_seq_lens", "input_ids", "out_cache_loc", "prefix_digests")


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


def captured_step(canary, batch, forward=lambda: None):
    def step():
        with canary.step(batch):
            forward()

    return capture(step)


def test_a_graph_replayed_over_changing_batches_catches_a_fault(kvcanary_device):
    toy = Toy(kvcanary_device, "triton", width=40, layers=2, mode="raise")
    static = toy.batch((0, 0, 1), (1, 0, 1))
    graph = captured_step(toy.canary, static, lambda: toy.kv[0].index_fill_(0, static.out_cache_loc.long(), 1.5))

    def replay(*requests):
        batch = toy.batch(*requests)
        for name in TENSORS:
            getattr(static, name).copy_(getattr(batch, name))
        graph.replay()

    for length in range(30):
        replay((length % 2, length // 2, 1), (3, length, 1))
        toy.canary.poll()
    toy.canary.assert_clean()
    toy.kv[1][125, 1, 3] += 1
    replay((3, 30, 1), (0, 15, 1))
    torch.cuda.synchronize()
    with pytest.raises(CanaryViolation, match="KV_CHANGED in step 30, request row 3, position 5, slot 125"):
        toy.canary.poll()


def test_slot_calls_can_be_captured_and_no_call_waits_or_compiles(kvcanary_device, monkeypatch):
    toy = Toy(kvcanary_device, "triton", layers=1, track_allocations=True, poison=True, check_unowned=True)
    canary, slots = toy.canary, toy.ints(0, 1, 2)
    batches = [toy.batch((0, 0, 3)), toy.batch((0, 3, 0), (1, 0, 0), prefix_digests=None, sliding_window=4, ring=True)]
    monkeypatch.setattr("triton.compile", None)

    def everything():
        canary.allocate(slots)
        toy.kv[0].fill_(1)
        for batch in batches:
            with canary.step(batch):
                pass
        canary.copy(slots, slots)
        canary.restore(slots, canary.save(slots))
        canary.sweep()
        canary.free(slots)

    everything()
    torch.cuda._sleep(1_000_000_000)
    everything()
    canary.poll()
    assert not torch.cuda.current_stream().query()
    capture(everything).replay()
    canary.assert_clean()
    canary.assert_empty()
    assert canary.report().steps == 6


def test_the_reference_refuses_to_be_captured(kvcanary_device):
    toy = Toy(kvcanary_device, "reference")
    batch = toy.batch((0, 0, 1))

    def attempt():
        toy.table.add_(0)
        with pytest.raises(RuntimeError, match="cannot be captured"):
            toy.canary.write(batch)

    capture(attempt)


def test_checks_run_on_the_current_stream(kvcanary_device):
    toy = Toy(kvcanary_device, "triton", layers=1)
    toy.step((0, 0, 4))
    batch, stream = toy.batch((0, 4, 0)), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        toy.kv[0][2] += 1
        toy.canary.verify(batch)
    assert toy.found() == [(Reason.KV_CHANGED, 0, 2, 2)]


@pytest.mark.parametrize("layers", [0, 2])
def test_back_to_back_steps_never_see_each_others_plans(layers, kvcanary_device):
    """Launches overlap. Alternate two batches with nothing between them, so that any stale read is a false alarm."""
    lengths = [(3000, 1), (10, 300), (0, 5), (700, 2)] * 8
    cases = [BatchCase(tuple(RequestCase(*pair) for pair in pairs), seed=1) for pairs in (lengths, lengths[::-1][:29])]
    first, second = (case.build(kvcanary_device) for case in cases)
    total = first.num_slots + second.num_slots
    for tensor in (second.batch.req_to_token, second.batch.out_cache_loc, second.history.out_cache_loc):
        tensor += first.num_slots
    kv = KVLayout((LayerCase("bfloat16", 2, 64),) * layers).build(total, kvcanary_device)
    canary = Canary(num_slots=total, capacities=capacities(requests=32, entries=total), kv=kv, device=kvcanary_device)

    def both():
        for tensors in (first, second):
            canary.write(tensors.history)
            with canary.step(tensors.batch):
                pass
        with canary.step(second.batch, first.batch):
            pass

    graph = capture(both)
    for _ in range(500):
        both()
        graph.replay()
    canary.assert_clean()
    entries = sum(request.prefix_len for case in cases for request in case.requests)
    assert canary.report().entries_verified == 2000 * entries


def test_a_million_replays_keep_memory_flat_and_counters_whole(kvcanary_device):
    tensors = BatchCase((RequestCase(1100), RequestCase(3300)), page_size=16).build(kvcanary_device)
    canary = tensors.canary(kv=KVLayout((LayerCase(),)).build(tensors.num_slots, kvcanary_device), kv_audit_bytes=1024)
    graph = captured_step(canary, tensors.batch)

    def memory():
        return torch.cuda.memory_allocated(), psutil.Process().memory_info().rss

    for replay in range(1_000_000):
        graph.replay()
        canary.poll()
        if replay == 10_000:
            before = memory()
    report, after = canary.report(), memory()
    assert (report.steps, report.entries_verified, report.violations) == (1_000_000, 4_400_000_000, ())
    assert after[0] <= before[0]
    assert after[1] - before[1] < 16 << 20


@pytest.mark.parametrize("width", [16, 1 << 18], ids=["small", "sampled"])
def test_a_graph_finds_a_state_that_was_not_written(width, kvcanary_device):
    toy = Toy(kvcanary_device, "triton", kv=[pool := torch.zeros(32, width, device=kvcanary_device)])
    slots, ones, prefix, tokens = toy.ints(1, 2), toy.ints(1, 1), toy.ints(0, 0), toy.ints(5, 6)
    lengths = {"req_pool_indices": slots, "prefix_lens": prefix, "extend_seq_lens": ones}
    batch = StateBatch(**lengths, input_ids=tokens, state_slots=slots, out_cache_loc=slots)
    update = torch.ones(2, 1, device=kvcanary_device)
    graph = captured_step(toy.canary, batch, lambda: pool[1:3].add_(update))
    for step in range(21):
        update[1] = float(step < 20)
        graph.replay()
        prefix += 1
        tokens += 1
    assert toy.found() == [(Reason.STATE_NOT_WRITTEN, 2, 20, 2)]


def test_a_graph_finds_another_requests_pinned_positions(kvcanary_device):
    toy = Toy(kvcanary_device, "triton", width=16)
    ranges = {"sliding_window": 3, "pinned_lens": toy.ints(2, 2)}
    static = toy.batch((0, 0, 1), (1, 0, 1), **ranges)
    graph = captured_step(toy.canary, static)
    for length in range(12):
        if length == 11:
            toy.table[1, :2] = toy.table[0, :2]
        batch = toy.batch((0, length, 1), (1, length, 1))
        for name in TENSORS:
            getattr(static, name).copy_(getattr(batch, name))
        graph.replay()
    assert toy.found() == [(Reason.WRONG_PREFIX, 1, 1, 1)]


def test_a_graph_fills_opaque_pages_and_finds_a_stray_write_to_a_full_one(kvcanary_device):
    pages = torch.randn(16, 64, 4, device=kvcanary_device)  # [pages, dim, tokens]
    toy = Toy(kvcanary_device, "triton", width=16, layers=1, opaque_kv=[pages], opaque_page_size=4)
    static, spare = toy.batch((0, 0, 1), (1, 0, 1)), toy.ints(60)

    def forward():
        slots = static.out_cache_loc.long()
        pages[slots // 4, :, slots % 4] += 1
        toy.canary.copy(spare, spare)

    graph = captured_step(toy.canary, static, forward)
    for length in range(10):
        pages[4, 0, 0] += length == 9
        batch = toy.batch((0, length, 1), (1, length, 1))
        for name in TENSORS:
            getattr(static, name).copy_(getattr(batch, name))
        graph.replay()
    assert toy.found() == [(Reason.KV_CHANGED, 1, 0, 16)]
