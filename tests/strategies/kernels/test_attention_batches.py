"""`attention_batches` keeps to its bounds, and reaches what attention kernels get wrong."""

from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from kvcanary.strategies import attention_batches, supports
from kvcanary.strategies._kernels.batch_space import batch_features


@given(st.data(), st.integers(1, 4), st.integers(0, 70), st.integers(1, 70), st.booleans(), st.booleans())
def test_every_batch_is_in_bounds(data, requests, prefix, extend, trees, padding):
    bounds = {"max_requests": requests, "max_prefix_len": prefix, "max_extend_len": extend}
    case = data.draw(
        attention_batches(**bounds, page_sizes=[3, 8], windows=[5], trees=trees, padding=padding, empty_rows=False)
    )
    real = [request for request in case.requests if not request.padding]
    assert 1 <= len(real) <= len(case.requests) <= requests
    assert case.requests[: len(real)] == tuple(real)
    assert all(request.prefix_len <= prefix and 1 <= request.extend_len <= extend for request in real)
    assert case.page_size in (3, 8)
    assert case.sliding_window in (None, 5)
    assert (trees and not case.sliding_window) or not any(request.parents for request in real)
    assert padding or (not case.trailing_padding and len(real) == len(case.requests))


@pytest.mark.parametrize(("gpu", "longest"), [(False, 513), (True, 8193)])
def test_the_defaults_reach_every_kind_and_edge(gpu, longest, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: gpu)
        cases = attention_batches()
    reached, totals = Counter(), []

    @settings(max_examples=400, derandomize=True)
    @given(cases)
    def draw(case):
        reached.update([*batch_features(case), f"pages of {case.page_size}"])
        reached["sliding window"] += case.sliding_window is not None
        totals.extend(each.prefix_len + each.extend_len for each in case.requests if not each.padding)

    draw()
    assert (
        min(reached[name] for name in ("decode", "prefill", "mixed batch", "padding", "empty row", "pages of 16")) >= 30
    )
    assert reached["sliding window"] >= 30
    assert max(totals) == longest
    assert all(sum(total > 32 and total % 32 == off for total in totals) > len(totals) / 20 for off in (31, 0, 1))


@pytest.mark.parametrize(("most", "wanted"), [(48, {33, 48}), (300, {33, 65, 129, 257, 300})])
def test_batches_get_as_large_as_they_may(most, wanted):
    sizes = set()

    @settings(max_examples=400, derandomize=True)
    @given(attention_batches(max_requests=most, padding=False))
    def draw(case):
        sizes.add(len(case.requests))

    draw()
    assert wanted <= sizes
    assert max(sizes) == most


@pytest.mark.slow
@pytest.mark.parametrize("has_a_gpu", [False, True])
def test_a_prefill_s_window_often_starts_next_to_an_edge(has_a_gpu, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: has_a_gpu)
    starts = []

    @settings(max_examples=1500, derandomize=True)
    @given(attention_batches(max_prefix_len=2000, page_sizes=[256], edges=[256], windows=[100], padding=False))
    def draw(case):
        prefills = [each for each in case.requests if case.sliding_window and each.extend_len > 3]
        starts.extend(each.prefix_len - 99 for each in prefills)

    draw()
    assert sum(start > 1 and start % 256 in (255, 0, 1) for start in starts) > len(starts) / 8


@pytest.mark.parametrize(
    "options",
    [
        {"max_requests": 0},
        {"max_prefix_len": -1},
        {"max_extend_len": 0},
        {"page_sizes": []},
        {"page_sizes": 16},
        {"edges": [0]},
        {"windows": 128},
        {"padding": 1},
        {"max_requests": 512, "max_prefix_len": 1 << 20},
    ],
)
def test_impossible_bounds_are_refused(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        attention_batches(**options)
    with pytest.raises(ValueError, match=f"^kv-canary: .*{next(iter(options))}"):
        supports(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"dtypes": []},
        {"dtypes": ["bf16"]},
        {"dtypes": [torch.int8]},
        {"shapes": (4, 2, 64)},
        {"strides": ["nhd"]},
        {"probes": ["all"]},
    ],
)
def test_an_impossible_declaration_is_refused(options):
    with pytest.raises(ValueError, match=r"^kv-canary: .*(dtype|shapes|strides|probes)"):
        supports(**options)
