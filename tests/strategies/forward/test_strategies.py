"""The strategies themselves: every value valid, every edge reached, planted bugs shrunk, bounds kept."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import example, find, given, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from kvcanary import Batch, engine, simulator, strategies
from kvcanary.strategies._forward.batches import batch_situations
from kvcanary.strategies._forward.capacity_configs import capacity_situations
from kvcanary.strategies._forward.faults import FAULT_KINDS
from kvcanary.strategies._forward.invalid_batches import DEFECTS
from kvcanary.strategies._forward.kv_layouts import layout_situations
from kvcanary.strategies._selftest.situations import step_situations
from kvcanary.strategies._selftest.steps import healthy_steps

NAMES = ["batches", "prefix_extend_lengths", "capacity_configs", "invalid_capacity_configs", "invalid_batches"]
NAMES += ["kv_layouts", "faults", "workloads", "pool_configs", "invalid_pool_configs"]
NAMES += ["state_batches", "range_batches"]
PUBLIC = {name: getattr(module, name) for module in (engine, simulator, strategies) for name in module.__all__}
SEARCH = settings(max_examples=200, derandomize=True, database=None)


@pytest.mark.parametrize("name", NAMES)
@given(data=st.data())
def test_cases_are_frozen_print_as_python_and_round_trip(name, data, tmp_path_factory):
    case, path = data.draw(getattr(strategies, name)()), tmp_path_factory.getbasetemp() / f"{name}.json"
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(case, dataclasses.fields(case)[0].name, None)
    assert eval(repr(case), dict(PUBLIC)) == case
    strategies.save_case(case, path)
    assert {strategies.load_case(path)} == {case}


def assert_healthy(canary, case):
    tokens = sum(request.prefix_len + request.extend_len for request in case.requests if not request.padding)
    report = canary.report()
    assert (report.violations, report.steps, report.tokens_written) == ((), 1, tokens)


@settings(max_examples=settings.default.max_examples * 8)
@given(strategies.batches())
def test_every_batch_is_healthy(case):
    tensors = case.build()
    canary = tensors.canary(backend="reference")
    with canary.step(tensors.batch):
        pass
    assert_healthy(canary, case)


@settings(max_examples=settings.default.max_examples * 8)
@pytest.mark.slow
@given(strategies.faults(max_victim_len=40))
def test_every_fault_is_where_it_says(case):
    planted = case.build(backend="reference")
    assert any(v.reason in planted.reasons and v.slot in planted.slots for v in planted.step().violations)


BATCH_EDGES = {"empty batch", "padding request", "padding tokens", "no new tokens", "no digest", "shared prefix"}
BATCH_EDGES |= {"draft tree", "page table", "window slid", "ring wrapped", "tile edge", "several tiles"}
LAYOUT_EDGES = {"NHD", "HND", "other order", "fp8", "padded or misaligned rows", "odd row size", "mixed layers"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "edges_of", "expected"),
    [
        (strategies.batches(), batch_situations, BATCH_EDGES),
        (
            strategies.prefix_extend_lengths(),
            lambda x: batch_situations(x.as_batch()),
            {"tile edge", "several tiles", "empty batch"},
        ),
        (strategies.kv_layouts(), layout_situations, LAYOUT_EDGES | {"row over 2 KiB", "split tokens"}),
        (
            strategies.capacity_configs(),
            capacity_situations,
            {"chunked", "unchunked", "graph above pool", "draft tokens"},
        ),
        (
            strategies.invalid_capacity_configs(),
            lambda case: {case.message.split(",")[0].split()[-1]},
            {"positive", "non-negative", "integer"},
        ),
        (strategies.invalid_batches(), lambda case: {case.defect}, set(DEFECTS)),
        (strategies.faults(), step_situations, BATCH_EDGES - {"empty batch"} | LAYOUT_EDGES),
        (
            healthy_steps(),
            step_situations,
            BATCH_EDGES | LAYOUT_EDGES | {"overflow", "partial audit", "steps past 2^32"},
        ),
    ],
    ids=["batches", "lengths", "layouts", "capacities", "bad capacities", "bad batches", "faults", "steps"],
)
def test_each_edge_is_reached_within_200_examples(strategy, edges_of, expected):
    reached = set()
    SEARCH(given(strategy)(lambda case: reached.update(edges_of(case))))()
    assert expected <= reached, expected - reached


@pytest.mark.slow
def test_each_kind_of_fault_is_drawn_within_1000_examples():
    """Hypothesis follows each fresh example with about five variations on it, which keep its kind."""
    kinds = set()
    settings(SEARCH, max_examples=1000)(given(strategies.faults())(lambda case: kinds.add(case.kind)))()
    assert kinds == set(FAULT_KINDS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "bug",
    [
        lambda case: any(request.prefix_len > 512 and not request.padding for request in case.requests),
        lambda case: len({request.extend_len for request in case.requests}) > 1 and case.page_size > 1,
        lambda case: {"shared prefix", "no new tokens"} <= batch_situations(case),
        lambda case: {"ring wrapped", "padding request"} <= batch_situations(case),
    ],
)
def test_planted_bugs_shrink_to_two_requests(bug):
    assert len(find(strategies.batches(), bug, settings=settings(SEARCH, max_examples=1000)).requests) <= 2


@given(st.data())
def test_bounds_hold_and_compose(data):
    length = data.draw(st.integers(0, 40))
    bounds = {"min_requests": 2, "max_requests": 3, "min_prefix_len": length, "max_prefix_len": length + 2}
    bounds |= {"min_extend_len": 2, "max_extend_len": 5}
    flags = dict.fromkeys(["padding", "sharing", "trees", "windows"], False)
    own = strategies.batches(
        **bounds, **flags, min_page_size=4, max_page_size=4, conventions=["vllm"], max_vocab_size=9
    )
    case = data.draw(strategies.faults(batch=own, kinds=["flipped_bit"])).batch
    for requests in (case.requests, data.draw(strategies.prefix_extend_lengths(**bounds)).as_batch().requests):
        assert 2 <= len(requests) <= 3
        assert all(length <= r.prefix_len <= length + 2 and 2 <= r.extend_len <= 5 for r in requests)
    assert (case.page_size, case.convention, case.sliding_window) == (4, "vllm", None)
    assert not batch_situations(case) & {"padding request", "padding tokens", "shared prefix", "draft tree"}
    assert case.build().batch.input_ids.max() < 9


@pytest.mark.parametrize(
    ("name", "bounds"),
    [
        ("batches", {"min_requests": 3, "max_requests": 2}),
        ("batches", {"max_page_size": 0}),
        ("batches", {"conventions": ["tgi"]}),
        ("prefix_extend_lengths", {"min_prefix_len": -1}),
        ("prefix_extend_lengths", {"max_extend_len": 2.0}),
        ("prefix_extend_lengths", {"edges": 16}),
        ("prefix_extend_lengths", {"max_requests": 40, "max_prefix_len": 2**21}),
        ("batches", {"padding": "no"}),
        ("kv_layouts", {"dtypes": []}),
        ("kv_layouts", {"max_layers": 160, "max_page_size": 1024}),
        ("capacity_configs", {"min_slots": 0}),
        ("faults", {"kinds": ["gremlins"]}),
    ],
)
def test_impossible_bounds_are_refused_by_name(name, bounds):
    with pytest.raises(InvalidArgument, match=next(iter(bounds))):
        getattr(strategies, name)(**bounds)


@pytest.mark.parametrize(
    ("kind", "arguments", "text"),
    [
        ("BatchCase", {"requests": []}, r"requests must be a valid tuple, got \[\]"),
        ("BatchCase", {"requests": ((3, 2),)}, r"requests\[0\] must be an instance of RequestCase"),
        ("RequestCase", {"prefix_len": np.int64(3)}, "prefix_len must be a valid integer"),
        ("RequestCase", {"padding": 1}, "padding must be a valid boolean"),
        ("RequestCase", {"salt": "a"}, "salt must be a valid integer"),
        ("Lengths", {"pairs": ((1, 2, True),)}, r"pairs\[0\] must have at most 2 items"),
        ("LayerCase", {"order": list("pthd")}, "order must be a valid string"),
        ("KVLayout", {"layers": strategies.LayerCase()}, "layers must be a valid tuple"),
        ("FaultCase", {"kind": "bad_row", "batch": None, "kv": None}, "batch must be an instance of BatchCase"),
        (
            "InvalidBatch",
            {"valid": None, "defect": "rank", "name": "input_ids"},
            "valid must be an instance of BatchCase",
        ),
    ],
)
def test_a_case_written_by_hand_is_held_to_its_types(kind, arguments, text):
    with pytest.raises(ValueError, match=f"^kv-canary: {text}"):
        PUBLIC[kind](**arguments)


@given(strategies.batches(rings=False, trees=False, max_prefix_len=60, max_extend_len=20))
def test_engines_tensors_describe_the_same_healthy_batch(case):
    """Read them back as each engine would, and check them against the history of that convention."""
    ours, theirs = case.to_sglang(), case.to_vllm()
    assert (ours["req_to_token"].dtype, ours["out_cache_loc"].dtype) == (torch.int32, torch.int64)
    assert (theirs["block_table"].dtype, theirs["input_ids"].dtype) == (torch.int32, torch.int32)
    extends, real = (
        theirs["query_start_loc"].diff(),
        torch.tensor([not r.padding for r in case.requests], dtype=torch.bool),
    )
    batches = {
        "sglang": Batch(
            prefix_lens=ours["seq_lens"] - ours["extend_seq_lens"],
            sliding_window=case.sliding_window,
            **{name: tensor for name, tensor in ours.items() if name not in ("seq_lens", "extend_prefix_lens")},
        ),
        "vllm": Batch(
            req_pool_indices=torch.arange(len(extends)).masked_fill(~real, -1),
            prefix_lens=theirs["seq_lens"] - extends,
            extend_seq_lens=extends,
            req_to_token=theirs["block_table"],
            input_ids=theirs["input_ids"],
            out_cache_loc=theirs["slot_mapping"],
            positions=theirs["positions"],
            page_size=case.page_size,
            sliding_window=case.sliding_window,
        ),
    }
    for convention, batch in batches.items():
        tensors = dataclasses.replace(case, convention=convention).build()
        canary = tensors.canary(backend="reference")
        with canary.step(dataclasses.replace(batch, prefix_digests=tensors.batch.prefix_digests)):
            pass
        assert_healthy(canary, case)


def test_layouts_lengths_and_faults_convert_too():
    layout = strategies.KVLayout((strategies.LayerCase("float16", 2, 8, "phtd"),), page_size=4)
    (flat,), (paged,) = layout.to_sglang(8), layout.to_vllm(8)
    assert paged.shape == (2, 2, 4, 8)
    assert torch.equal(paged[1, :, 2], flat[6])
    lengths = strategies.Lengths(((3, 2), (0, 1)))
    assert lengths.to_vllm()["query_start_loc"].tolist() == [0, 2, 3]
    assert lengths.to_sglang()["seq_lens"].tolist() == [5, 1]
    fault = strategies.FaultCase("write_slot_out_of_range", strategies.BatchCase(()), layout)
    assert fault.to_vllm()["slot_mapping"][0] > fault.to_vllm()["block_table"].max()
    assert fault.to_sglang()["out_cache_loc"][0] > fault.to_sglang()["req_to_token"].max()


@given(strategies.batches(max_prefix_len=60, max_extend_len=20))
@example(strategies.BatchCase((strategies.RequestCase(5, 9, padding=True), strategies.RequestCase(1, 1))))
def test_a_real_kernel_can_run_every_row(case):
    """Kernels run padding rows as they do real ones, and index the table by `seq_lens` with no further check."""
    padding = torch.tensor([request.padding for request in case.requests], dtype=torch.bool)
    sglang = case.to_sglang()
    table, lengths = sglang["req_to_token"], sglang["extend_seq_lens"]
    assert torch.equal(sglang["seq_lens"], (sglang["extend_prefix_lens"] + lengths).long())
    assert (sglang["seq_lens"] <= table.shape[1]).all()
    assert torch.equal(sglang["req_pool_indices"] == 0, padding)
    assert (table[0] < case.page_size).all()
    assert not sglang["out_cache_loc"][: lengths.sum()][padding.repeat_interleave(lengths)].any()

    vllm = case.to_vllm()
    starts, table = vllm["query_start_loc"], vllm["block_table"]
    assert (starts.diff() <= vllm["seq_lens"]).all()
    assert (vllm["seq_lens"] <= table.shape[1] * case.page_size).all()
    assert not vllm["seq_lens"][padding].any()
    assert not table[padding].any()
    assert (vllm["slot_mapping"][: starts[-1]] >= case.page_size).all()
    assert (vllm["slot_mapping"][starts[-1] :] == -1).all()
