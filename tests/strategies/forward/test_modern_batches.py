"""States, ranges and split layouts: every value is healthy, every edge comes up, and faults show at their cause."""

from dataclasses import fields, replace

import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from kvcanary import Reason, reference, strategies
from kvcanary.strategies import BatchCase, KVLayout, LayerCase, RangeCase, RequestCase, StateCase
from kvcanary.strategies._forward.built_step import BuiltStep
from kvcanary.strategies._forward.ranges import RANGE_KINDS
from kvcanary.strategies._forward.states import STATE_KINDS
from kvcanary.strategies._selftest.steps import as_step

GENERATE = settings(max_examples=200, derandomize=True, database=None, phases=[Phase.generate])
SMALL = strategies.batches(max_requests=4, max_prefix_len=40, max_extend_len=12, max_page_size=4)
MODERN = strategies.state_batches(batch=SMALL) | strategies.range_batches(batch=SMALL)
POOL = KVLayout((LayerCase("float16", 2, 4),))
BUSY = (
    RequestCase(0, 5),
    RequestCase(9, 1, salt=1),
    RequestCase(9, 2, shares=True),
    RequestCase(2, 1, padding=True),
    RequestCase(21, 3, parents=(-1, 0, 0)),
)
STATES = StateCase(BatchCase(BUSY, convention="sglang", trailing_padding=2), checkpoint_every=4, zeroed=True)
TABLE = RangeCase(BatchCase(BUSY, 2, 6, convention="vllm"), (0, 8, 8, 0, 18), (3, 3, 0, 0, 3))
RING = replace(TABLE, batch=replace(TABLE.batch, ring=True), ring_size=8)


def assert_clean(case, device="cpu", backend="reference"):
    tensors = case.build(device)
    kv = POOL.build(tensors.num_slots, device)
    canary = tensors.canary(kv=kv, backend=backend, check_finite=True)
    with canary.step(tensors.batch):
        slots = tensors.batch.out_cache_loc.long()
        kv[0].write(slots, torch.ones(2, 4, dtype=torch.float16, device=device))
    report = canary.report()
    assert (report.violations, report.steps) == ((), 1)
    return report


def assert_found(planted):
    """Nothing else is reported."""
    assert {(v.reason, v.slot) for v in planted.step().violations} == {(*planted.reasons, *planted.slots)}


def read_positions(case, index):
    prefix, window = case.batch.requests[index].prefix_len, case.batch.sliding_window
    start = max(case.read_from[index] if case.read_from else 0, prefix - window + 1 if window else 0)
    return [at for at in range(prefix) if at >= start or (case.pinned_lens and at < case.pinned_lens[index])]


@settings(max_examples=settings.default.max_examples * 2)
@given(MODERN)
def test_every_batch_is_healthy_and_all_that_it_reads_is_checked(case):
    real = [index for index, request in enumerate(case.batch.requests) if not request.padding]
    if isinstance(case, StateCase):
        entries = sum(case.batch.requests[index].prefix_len > 0 for index in real)
    else:
        entries = sum(len(read_positions(case, index)) for index in real)
    assert assert_clean(case).entries_verified == entries


@pytest.mark.parametrize("case", [STATES, replace(TABLE, flat=True), RING], ids=["states", "list", "ring"])
def test_the_kernels_agree_that_it_is_healthy(case, kvcanary_device):
    assert assert_clean(case, kvcanary_device, "triton") == assert_clean(case)


@given(MODERN, st.data())
def test_a_fault_is_reported_at_its_cause_in_any_batch(case, data):
    kind = data.draw(st.sampled_from(list(STATE_KINDS if isinstance(case, StateCase) else RANGE_KINDS)))
    assert_found(case.plant(kind, backend="reference"))


@pytest.mark.parametrize("kind", [*STATE_KINDS, *RANGE_KINDS])
def test_each_kind_of_fault_is_reported(kind, kvcanary_device):
    for case in [STATES] if kind in STATE_KINDS else [TABLE, RING]:
        assert_found(case.plant(kind, kvcanary_device))
    assert f'"{kind}"' in case.plant.__doc__


def test_states_lie_where_an_engine_would_have_them():
    tensors = STATES.build()
    new, fork, twin, padding, rollback = tensors.batch.state_slots.tolist()
    leaves = [each.tolist() for each in tensors.batch.out_cache_loc.split([5, 1, 2, 1, 3, 2])]
    assert [slot >= 0 for slot in leaves[0]] == [False, False, False, True, True]
    assert (leaves[0][-1],) == (new,) == tensors.zeroed_slots
    assert fork == twin not in tensors.batch.out_cache_loc
    assert (padding, leaves[3], leaves[5]) == (0, [0], [0, 0])
    assert rollback in leaves[4] == tensors.history.out_cache_loc[-3:].tolist()


def test_what_is_skipped_is_released_and_a_ring_reuses_its_slots():
    batch, flat, ring = (case.build().batch for case in (TABLE, replace(TABLE, flat=True), RING))
    pages = batch.req_to_token[batch.req_pool_indices[-1]]
    assert pages.nonzero()[:, 0].tolist() == [0, 1, 9, 10, 11]
    assert flat.req_to_token[flat.kv_indptr[-2] :].tolist() == pages[pages > 0].tolist()
    pages = ring.req_to_token[ring.req_pool_indices[-1]]
    assert pages.nonzero()[:, 0].tolist() == list(range(6))
    assert ring.out_cache_loc[-3:].tolist() == [pages[column // 2] * 2 + column % 2 for column in (5, 6, 7)]


def state_edges(case):
    tensors, edges = case.build(), set()
    batch, old = tensors.batch, tensors.history.extend_seq_lens.tolist()
    loads, first = batch.state_slots.tolist(), 0
    for request, slot, before in zip(case.batch.requests, loads, old, strict=True):
        leaves, first = batch.out_cache_loc[first:][: request.extend_len].tolist(), first + request.extend_len
        reached = {
            "from nothing": leaves and slot < 0,
            "from zeros": slot in tensors.zeroed_slots,
            "in place": request.prefix_len and leaves[-1:] == [slot],
            "checkpoint": request.parents is None and max(leaves[:-1], default=-1) >= 0,
            "fork": slot >= 0 and loads.count(slot) > 1,
            "rollback": before > request.prefix_len,
            "no new tokens": not leaves,
        }
        edges |= {"padding"} if request.padding else {edge for edge, hit in reached.items() if hit}
    return edges


def range_edges(case):
    edges, size = set(), case.batch.page_size
    for index, request in enumerate(case.batch.requests):
        read, pinned = read_positions(case, index), case.pinned_lens[index] if case.pinned_lens else 0
        gap = request.prefix_len - len(read)
        reached = {
            "chunk": gap and not case.batch.sliding_window,
            "nothing read": request.prefix_len and not read,
            "sinks before a gap": pinned and gap,
            "sinks end inside a page": gap and pinned % size,
            "sinks past the prefix": pinned > request.prefix_len,
            "wide ring wrapped": case.ring_size and request.prefix_len > pinned + case.ring_size,
            "list with a gap": case.flat and pinned and gap > 2 * size,
        }
        edges |= {"padding"} if request.padding else {edge for edge, hit in reached.items() if hit}
    return edges


@pytest.mark.parametrize(
    ("strategy", "edges_of", "count"),
    [(strategies.state_batches(), state_edges, 8), (strategies.range_batches(), range_edges, 8)],
    ids=["states", "ranges"],
)
def test_each_edge_is_reached_within_200_examples(strategy, edges_of, count):
    reached = set()
    find(strategy, lambda case: reached.update(edges_of(case)) or len(reached) == count, settings=GENERATE)
    assert len(reached) == count, reached


@given(strategies.state_batches(checkpoints=False), strategies.range_batches(chunks=False, sinks=False, lists=False))
def test_what_is_turned_off_is_not_drawn(states, ranges):
    assert (states.checkpoint_every, ranges.read_from, ranges.pinned_lens, ranges.flat) == (None, None, None, False)


@given(layout=strategies.kv_layouts(max_layers=2, max_heads=2, max_head_dim=8))
def test_a_split_layout_holds_the_values_of_a_plain_one(layout):
    plain = replace(layout, layers=tuple(replace(layer, order="pthd") for layer in layout.layers))
    size = 2 * layout.page_size
    assert torch.equal(*(reference.fingerprint(each.build(size), torch.arange(size)) for each in (layout, plain)))
    for ours, theirs in zip(layout.to_vllm(size), plain.to_vllm(size), strict=True):
        assert ours.shape == theirs.shape
        assert torch.equal(
            ours.flatten().contiguous().view(torch.uint8), theirs.flatten().contiguous().view(torch.uint8)
        )


@given(strategies.kv_layouts(splits=False))
def test_tokens_are_not_split_when_that_is_turned_off(layout):
    assert not any("x" in layer.order for layer in layout.layers)


def test_a_split_layer_lies_as_its_order_says(kvcanary_device):
    layout = KVLayout((LayerCase(heads=2, head_dim=8, order="phtdx", inner=4),), page_size=8)
    (view,) = layout.build(16)
    assert view.tensor.permute(0, 3, 1, 4, 2).is_contiguous()  # [pages, heads, page / 4, dim, 4]
    planted = strategies.FaultCase("flipped_bit", BatchCase(()), layout).build(kvcanary_device)
    assert [violation.reason for violation in planted.step().violations] == [Reason.KV_CHANGED]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: StateCase(BatchCase((), page_size=2)), "a pool of states has no pages"),
        (lambda: StateCase(BatchCase(()), 0), "checkpoint_every must be"),
        (lambda: STATES.plant("freed_sink"), "kind must be one of"),
        (lambda: replace(TABLE, read_from=(0,)), "the length of read_from must be"),
        (lambda: replace(TABLE, pinned_lens=(-1,) * 5), r"pinned_lens\[0\] must be"),
        (lambda: replace(TABLE, ring_size=8), "ring_size needs a batch with ring=True"),
        (lambda: replace(RING, ring_size=5), "ring_size must be from 6"),
        (lambda: replace(RING, flat=True), "a flat list cannot be a ring"),
        (lambda: KVLayout((LayerCase(order="phtdx", inner=3),), 4), "inner must divide page_size=4"),
    ],
)
def test_a_case_that_no_engine_has_is_refused(build, message):
    with pytest.raises(ValueError, match=f"^kv-canary: {message}"):
        build()


@pytest.mark.parametrize("strategy", [strategies.state_batches, strategies.range_batches])
@pytest.mark.parametrize("batch", [BatchCase(()), strategies.prefix_extend_lengths()], ids=["a case", "lengths"])
def test_batch_must_be_a_strategy_of_batches(strategy, batch):
    with pytest.raises(InvalidArgument, match="batch must be a"):
        find(strategy(batch=batch), bool)


@given(MODERN.filter(lambda case: case.batch.requests) | SMALL)
def test_the_fuzzer_runs_the_very_batch_that_a_case_builds(case):
    built = BuiltStep(as_step(case), torch.device("cpu"))
    (fuzzed,), given = built.plant(built.canary()).batches, case.build().batch
    for field in fields(given):
        ours, theirs = getattr(fuzzed, field.name), getattr(given, field.name)
        if isinstance(theirs, torch.Tensor):
            assert (ours.dtype, ours.tolist()) == (theirs.dtype, theirs.tolist()), field.name
        else:
            assert ours == theirs, field.name
