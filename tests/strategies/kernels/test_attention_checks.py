"""Right kernels pass, and each kind of wrong one is found, shrunk and named."""

import json
import re
import runpy
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from planted.torch_attention import attention_with, store_with

from kvcanary.strategies import (
    BatchCase,
    RequestCase,
    attention_batches,
    batches,
    check_attention,
    check_kv_write,
    supports,
)
from kvcanary.strategies._fuzz.shrinking import shrink
from kvcanary.strategies._kernels.attention.naming import WrongQuery
from kvcanary.strategies._kernels.strides import CACHE_STRIDES
from kvcanary.strategies._saved.files import parse

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the probe far needs Linux"),
    pytest.mark.filterwarnings("error:kv-canary"),
]
STRIDES = st.sampled_from([(), *CACHE_STRIDES, ("fused", "sliced table"), ("fused heads",), ("fused v",)])
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = {"max_requests": 3, "max_prefix_len": 200, "max_extend_len": 9}
FP8 = torch.float8_e4m3fn
SETTINGS = [
    {},
    {"dtype": torch.bfloat16, "heads": 6, "kv_heads": 3, "head_dim": 18},
    {"dtype": torch.float32, "heads": 2, "extras": ["sinks", "alibi_slopes", "soft_cap"]},
    {"dtype": torch.bfloat16, "kv_dtype": FP8, "extras": ["sinks"]},
    {"kv_dtype": torch.float8_e5m2, "extras": ["alibi_slopes"]},
    {"dtype": torch.bfloat16, "kv_heads": 1, "head_dim": 72, "latent_dim": 64, "extras": ["soft_cap"]},
    {"head_dim": 96, "v_head_dim": 32},
]
ANY_BATCH = attention_batches(**SMALL, trees=True) | batches(max_requests=3, max_prefix_len=70, max_extend_len=9)


def one(prefix_len, extend_len=1, **fields):
    return BatchCase((RequestCase(prefix_len, extend_len),), **{"page_size": 16} | fields)


def failure(check, kernel, case, **options):
    try:
        check(kernel, case, device=DEVICE, **options)
    except AssertionError as error:
        return str(error)


def smallest(check, kernel, cases, by_hypothesis=False):
    """The campaigns' own shrinker is the quicker."""
    phases = [Phase.generate, Phase.shrink][: 1 + by_hypothesis]
    seeded, failed = settings(derandomize=True, database=None, max_examples=500, phases=phases), []

    def fails(case):
        if message := failure(check, kernel, case):
            failed.append(case)
        return bool(message)

    with mock.patch.object(WrongQuery, "misreading"):  # which takes most of the time
        case = find(cases, fails, settings=seeded)
        if not by_hypothesis:
            shrink(case, fails)
            case = failed[-1]
    return case, failure(check, kernel, case)


@pytest.mark.slow
@settings(max_examples=120)
@given(ANY_BATCH, st.sampled_from(SETTINGS), st.booleans(), STRIDES)
def test_a_right_kernel_passes(case, options, rounded, strides):
    check_attention(attention_with(rounded=rounded), case, device=DEVICE, strides=strides, **options)


@pytest.mark.parametrize("options", SETTINGS)
def test_a_right_kernel_passes_at_length(options):
    check_attention(attention_with(rounded=True), one(8190, 3), device=DEVICE, **options)


def test_queries_are_judged_a_block_at_a_time(monkeypatch):
    monkeypatch.setattr("kvcanary.strategies._kernels.attention.bench._MAX_SCORES", 300)
    tree = RequestCase(20, 7, parents=(-1, 0, 0, -1, 2, 3, 4))
    check_attention(attention_with(), BatchCase((tree, RequestCase(9, 8)), 4), device=DEVICE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "said"),
    [
        ("causal mask one too far", r"\[values\].*: read positions \d+$"),
        ("window one too wide", r"\[values\].*: read (positions|the null page's slots) \d+$"),
        (
            "window's first tile skipped when it holds one key",
            r"positions (\d+)-\d+ of KV head 0: skipped positions \1$",
        ),
        ("last page's tail multiplied by 0", r"\[poison\].*NaN reaches the output from V at unused slots"),
        ("last tile skipped when it holds one key", r"at position (\d+),.*: skipped positions \1$"),
        ("32-bit V offset", r"\[far\].*skipped positions 0; .* a narrow index overflows"),
        ("16-bit page number", r"\[far\].*skipped positions 0; .* a narrow index overflows"),
        ("K always from head 0", r"head [23] .*(a wrong key or query was used|which key meets which query)"),
        ("last split dropped", r"at position (\d+),.*: skipped positions \d+-\1$"),
        ("wrong GQA head", r"head 1 must .* skipped positions 0; read positions 0 of KV head 1$"),
        ("one padding key unmasked", r"\[values\].*counts a masked or unused key"),
        ("splits overlap by one", r"gave up to 2 times the weight to positions 9, 18(, 27)?$"),
        ("split length rounded down", r"at position (\d+),.*: skipped positions (\d+-)?\1$"),
        ("entry 512 repeats 511", r"skipped positions 512; gave up to 2 times the weight to positions 511$"),
        ("tree read as a chain", r"\[values\].*: read positions [\d-]+$"),
        ("scale 10% off", r"\[reference\].*head_dim \*\* -0.5"),
    ],
)
def test_a_planted_bug_is_shrunk_to_one_request_and_named(bug, said):
    bounds = SMALL | {"max_prefix_len": 520} if "512" in bug else SMALL
    case, message = smallest(check_attention, attention_with(bug), attention_batches(**bounds, trees="tree" in bug))
    assert len(case.requests) == 1
    assert re.search(said, message, re.MULTILINE), message


@pytest.mark.slow
@pytest.mark.parametrize("bug", ["causal mask one too far", "splits overlap by one"])
def test_hypothesis_shrinks_to_one_request_too(bug):
    case, _ = smallest(check_attention, attention_with(bug), attention_batches(**SMALL), by_hypothesis=True)
    assert len(case.requests) == 1


def test_one_key_in_8193_is_named():
    options = {"dtype": torch.bfloat16, "kv_dtype": FP8, "heads": 1, "kv_heads": 1, "head_dim": 260, "latent_dim": 256}
    message = failure(check_attention, attention_with("last tile skipped when it holds one key"), one(8192), **options)
    assert message == (
        "kv-canary: [values] request 0, query at position 8192, head 0 must read positions 0-8192 of KV head 0: "
        "skipped positions 8192"
    )


@pytest.mark.parametrize(
    ("bug", "options", "probe"),
    [
        ("K from the slot before", {}, "keys"),
        ("K always from head 0", {}, "keys"),
        ("K from the slot before", SETTINGS[5], "keys"),
        ("scale 10% off", {"dtype": torch.bfloat16}, "reference"),
        ("sinks ignored", {"extras": ["sinks"]}, "reference"),
        ("ALiBi ignored", {"extras": ["alibi_slopes"]}, "reference"),
        ("soft cap ignored", {"extras": ["soft_cap"]}, "reference"),
        ("maximum before the mask", {}, "keys"),
    ],
)
def test_wrong_scores_are_found(bug, options, probe):
    assert f"[{probe}]" in failure(check_attention, attention_with(bug), one(30, 2), **options)


@pytest.mark.parametrize(
    ("bug", "said"),
    [
        ("scores in fp16", "the weights do not sum to 1"),
        ("maximum starts at -10,000", "with scores of about -131,072"),
        ("scores clamped", "the highest score does not win"),
        ("sums in fp16", "when V holds 16,384"),
    ],
)
def test_what_fails_on_huge_numbers_is_found(bug, said):
    message = failure(check_attention, attention_with(bug), one(30, 9))
    assert message.startswith("kv-canary: [extreme]")
    assert said in message


def test_one_failing_probe_hides_no_other():
    leaking = attention_with("last page's tail multiplied by 0")
    message = failure(check_attention, lambda q, *rest: leaking(q * 1.25, *rest), one(29, 2))
    assert re.findall(r"^kv-canary: \[(\w+)\]", message, re.MULTILINE) == ["poison", "reference"]


def test_a_wrong_scale_is_found_at_length():
    assert "[reference]" in failure(check_attention, attention_with("scale 10% off"), one(8192), dtype=torch.bfloat16)


@pytest.mark.parametrize("prefix_len", [512, 4096])
def test_a_lost_sink_is_found_at_length(prefix_len):
    assert "[reference]" in failure(
        check_attention, attention_with("sinks lost in splits"), one(prefix_len), extras=["sinks"]
    )


def test_a_write_that_narrows_the_range_is_found():
    assert "a wrong value" in failure(check_kv_write, store_with("passes through fp16"), one(0), dtype=torch.bfloat16)


def test_another_requests_slots_are_named():
    def swapped(q, k_cache, v_cache, table, *rest):
        return attention_with()(q, k_cache, v_cache, table.flip(0), *rest)

    message = failure(check_attention, swapped, BatchCase((RequestCase(3, 1),) * 2, 16))
    assert message.endswith("skipped positions 0-3; read request 1's positions 0-3")


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (lambda q, *rest: None, "must return a tensor of shape (2, 4, 64), got NoneType"),
        (lambda q, *rest: q[:1], "got shape (1, 4, 64)"),
        (lambda q, *rest: q * torch.nan, "the output is not finite"),
        (lambda q, *rest: q * 0, "skipped positions 0-5"),
    ],
)
def test_a_kernel_that_does_nothing_fails(kernel, said):
    assert said in failure(check_attention, kernel, one(5, 2))


@pytest.mark.parametrize(
    ("place", "name"),
    list(enumerate(["q", "k_cache", "v_cache", "block_table", "query_start_loc", "seq_lens", "sinks"])),
)
def test_a_kernel_that_changes_an_input_fails(place, name):
    def spoiling(*arguments, sinks):
        out = attention_with()(*arguments, sinks=sinks)
        [*arguments[:6], sinks][place][-1] += 1
        return out

    message = failure(check_attention, spoiling, one(5, 2), extras=["sinks"])
    assert message == f"kv-canary: [inputs] the kernel changed its input {name}"


def test_what_is_not_checked_is_said():
    def converting(q, k_cache, v_cache, *rest):
        return attention_with()(q, k_cache.float(), v_cache.float(), *rest)

    with pytest.warns(UserWarning, match="'far' was not run: the kernel needs memory in proportion"):
        check_attention(converting, one(5), device=DEVICE)
    with pytest.raises(ValueError, match="the probe 'far' cannot be run"):
        check_attention(converting, one(5), device=DEVICE, probes=["far"])
    torch.empty(4 << 30, dtype=torch.uint8, device=DEVICE)  # the limit on memory has been lifted
    supports(probes=["values"])(converting)
    check_attention(converting, one(5), device=DEVICE)
    with pytest.warns(UserWarning, match="draft trees run as chains"):
        check_attention(converting, BatchCase((RequestCase(3, 2, parents=(-1, -1)),)), device=DEVICE)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"heads": 3}, "heads must be a multiple of kv_heads=2, got 3"),
        ({"head_dim": 8}, "head_dim must be greater than or equal to 16"),
        ({"latent_dim": 64}, "latent_dim must be from 8 to 60"),
        ({"dtype": "float16"}, "dtype must be a dtype"),
        ({"kv_dtype": torch.int8}, "kv_dtype must be 'float16'"),
        ({"probes": "far"}, "probes must be a list"),
        ({"probes": []}, "probes must have at least 1"),
        ({"extras": ["rope"]}, r"extras\[0\] must be 'sinks'"),
        ({"strides": ["packed", "interleaved"]}, "strides may hold only one of"),
        ({"causal": False, "chunk_size": 4}, "give only one of chunk_size"),
        ({"device": "meta"}, "device must be a CPU or"),
        ({"case": None}, "case must be a BatchCase"),
        ({"kernel": 3}, "kernel must be a function"),
        ({"case": one(1 << 21), "head_dim": 512}, "the number of elements in the queries or in a cache must be"),
    ],
)
def test_bad_arguments_are_refused(options, said):
    with pytest.raises(ValueError, match=f"^kv-canary: {said}"):
        check_attention(**{"kernel": attention_with(), "case": one(1)} | options)


WRITES = [{}, {"dtype": torch.float32, "head_dim": 18}, {"kv_dtype": FP8, "kv_heads": 3}, {"v_head_dim": 16}]


@settings(max_examples=40)
@given(ANY_BATCH, st.sampled_from(WRITES), STRIDES)
def test_a_right_write_passes(case, options, strides):
    check_kv_write(store_with(), case, device=DEVICE, strides=strides, **options)


@pytest.mark.parametrize("trusts_the_table", [True, False])
def test_a_write_gets_the_table_if_it_asks(trusts_the_table):
    def store(k, v, k_cache, v_cache, slot_mapping, block_table, query_start_loc, seq_lens):
        slots, size = torch.full_like(slot_mapping, -1), k_cache.shape[1]
        for row, (first, last) in enumerate(pairwise(query_start_loc.tolist())):
            positions = torch.arange(first - last, 0, device=DEVICE) + seq_lens[row]
            pages = block_table[row, positions // size if trusts_the_table else 0]
            slots[first:last] = pages.long() * size + positions % size
        store_with()(k, v, k_cache, v_cache, slots)

    case = BatchCase((RequestCase(14, 5), RequestCase(0, 2, padding=True), RequestCase(3, 1)), 16)
    assert (failure(check_kv_write, store, case, strides=["sliced table"]) is None) == trusts_the_table


@pytest.mark.parametrize(
    ("bug", "said"),
    [
        ("padding goes to slot 0", r"K of slot 0 \(no token's\).* holds K of token \d, head 0, whose slot is -1$"),
        ("padding goes before the cache", "the kernel wrote before the first page of K"),
        ("32-bit offset", r"\[far\] K of slot \d+ \(token 0's\).* was not written; .* overflows"),
        ("K stored as V", r"V of slot (\d+) \(token 0's\).* holds K of token 0, head 0, whose slot is \1$"),
        ("passes through bf16", "holds a wrong value"),
        ("input changed", "the kernel changed its input k"),
    ],
)
def test_a_planted_write_bug_is_shrunk_to_one_request_and_named(bug, said):
    case, message = smallest(check_kv_write, store_with(bug), attention_batches(**SMALL))
    assert len(case.requests) <= 1
    assert re.search(said, message, re.MULTILINE), message


def test_a_kernel_gets_what_the_docs_say():
    seen = []

    def spy(q, k_cache, v_cache, table, starts, seq_lens, window):
        seen.append((k_cache, table, starts.tolist(), seq_lens.tolist(), window))
        assert all(each.is_contiguous() for each in (q, k_cache, v_cache, table))
        assert {table.dtype, starts.dtype, seq_lens.dtype} == {torch.int32}
        return attention_with()(q, k_cache, v_cache, table, starts, seq_lens, window)

    case = replace(one(40, 2, sliding_window=9), requests=(RequestCase(40, 2), RequestCase(0, 0, padding=True)))
    check_attention(spy, case, device=DEVICE)
    assert [each[2:] for each in seen] == [([0, 2, 2], [42, 0], 9)] * 6
    cache, table = seen[3][:2]
    assert table[0, :2].tolist() == [0, 0]  # given up, since they are out of the window
    assert int(table[0, 2]) > 2**16
    assert int(table[0, 2]) * cache.stride(0) > 2**32


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_example_for_flex_attention_passes():
    kernel = runpy.run_path(str(Path(__file__).parents[3] / "examples/attention/flex.py"))["attention"]
    case = BatchCase((RequestCase(40, 3), RequestCase(9, 1)), 16, sliding_window=7, trailing_padding=1)
    check_attention(kernel, case, dtype=torch.bfloat16, device=DEVICE)


@pytest.mark.parametrize(
    ("check", "right", "wrong"),
    [
        (check_attention, attention_with(), attention_with("tree read as a chain")),
        (check_kv_write, store_with(), store_with("K stored as V")),
    ],
)
def test_a_case_of_version_1_still_tells_right_from_wrong(check, right, wrong):
    documents = json.loads((Path(__file__).parents[2] / "samples/every-case-v1.json").read_text())
    case = parse(json.dumps(next(each for each in documents if each["property"] == "attention")).encode()).case
    assert (case.heads, case.latent_dim, case.extras, case.strides) == (8, 64, ("sinks",), ())
    assert failure(check, right, case) is None
    assert "[values]" in failure(check, wrong, case)
