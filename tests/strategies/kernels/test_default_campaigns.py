"""With nothing declared, the planned cases find each kind of bug, and leave right kernels alone."""

import sys
from contextlib import nullcontext
from itertools import islice
from random import Random

import pytest
import torch
from planted.conventions import dense_or_sparse_attention_with, full_attention_with, sparse_attention_with
from planted.state_kernels import convolution_with, scan_with
from planted.torch_attention import copy_with, store_with

from kvcanary.strategies import BatchCase, RequestCase, check_attention, check_kv_copy, check_state
from kvcanary.strategies._kernels.attention.space import AttentionSpace
from kvcanary.strategies._kernels.kv_copy.space import CopySpace
from kvcanary.strategies._kernels.kv_write.space import WriteSpace
from kvcanary.strategies._kernels.state.space import StateSpace

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the probe far needs Linux")
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
SPACES = {
    full_attention_with: AttentionSpace,
    sparse_attention_with: AttentionSpace,
    dense_or_sparse_attention_with: AttentionSpace,
    store_with: WriteSpace,
    copy_with: CopySpace,
    convolution_with: StateSpace,
    scan_with: StateSpace,
}
DRAWN = 40


def cases_of(space):
    random = Random(0)
    yield from space.planned(random)
    yield from (space.draw(random) for _ in range(DRAWN))


def first_failure(make, bug=None, most=None):
    """The cases are those of a CPU, even where they run on a GPU."""
    space = SPACES[make](make(bug), torch.device("cpu"), seed=0)
    for case in islice(cases_of(space), most):
        results = space.PROBES(space.kernel, case, DEVICE).run()
        assert results.error is None
        if results.failures:
            return "\n".join(f"{each}{each.diagnosis()}" for each in results.failures)
        assert results.passed
    return None


@pytest.mark.parametrize("most", [8, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("make", SPACES)
def test_a_right_kernel_passes(make, most):
    assert first_failure(make, most=most) is None


@pytest.mark.parametrize(
    ("make", "bug", "said"),
    [
        (full_attention_with, "table taken as contiguous", "[values]"),
        (full_attention_with, "a page is whole tiles of 128", "[values]"),
        pytest.param(
            full_attention_with, "a prefill's large pages end at 4,096 keys", "[values]", marks=pytest.mark.slow
        ),
        (full_attention_with, "q taken as contiguous", "[poison]"),
        (full_attention_with, "cache taken as NHD", "[keys]"),
        (full_attention_with, "group rounded up", "of KV head 0"),
        (full_attention_with, "page size taken as a power of two", "skipped positions"),
        (full_attention_with, "given scale ignored", "check softmax_scale"),
        (full_attention_with, "v_scale ignored", "k_scale, v_scale"),
        (full_attention_with, "stops at an empty row", "[poison]"),
        pytest.param(full_attention_with, "at most 128 rows", "request 128", marks=pytest.mark.slow),
        (full_attention_with, "always causal", "skipped positions"),
        (full_attention_with, "first query's chunk", ": read positions"),
        (full_attention_with, "log-sum-exp in base 2", "[log-sum-exp]"),
        (full_attention_with, "stale workspace", "a workspace is stale"),
        (full_attention_with, "scratch taken as zeroed", "[poison]"),
        (sparse_attention_with, "stops at the first hole", "[values]"),
        (sparse_attention_with, "a hole scores 0", "counts a masked or unused key"),
        (dense_or_sparse_attention_with, "splits overlap by one", "[values]"),
        (store_with, "stops at the first padding", "was not written"),
        (store_with, "a run is judged by its ends", "[values]"),
        (store_with, "at most 256 tokens", "was not written"),
        (store_with, "V with K's token stride", "[values] V of slot"),
        (store_with, "V with the K cache's strides", "[values] V of slot"),
        (store_with, "K's scale for V", "with a scale of 4"),
        (store_with, "clamps at 240", "[extreme]"),
        (store_with, "truncates", "holds a wrong value"),
        (copy_with, "at most 1,024 pages", "(pair 1024, from page"),
        (copy_with, "list taken as contiguous", "[values]"),
        (copy_with, "runs found in one list only", "[values]"),
        (copy_with, "page 0 skipped", "from page 0), token 0, head 0, element 0 was not written"),
        (copy_with, "page stride from the shape", "[values]"),
        (copy_with, "16-bit page number", "[far]"),
        (copy_with, "whole words only", "element 128 was not written"),
        (copy_with, "source cleared", "changed its input source"),
        (convolution_with, "slots taken as contiguous", "[slots]"),
        (convolution_with, "state stride from the shape", "[slots]"),
        (convolution_with, "first row's flag", "[fresh]"),
        (convolution_with, "padding goes to the last slot", "[slots]"),
        (convolution_with, "slot 0 taken as padding", "[slots]"),
        (convolution_with, "16-bit slot", "[far]"),
        (convolution_with, "state read by row", "[slots]"),
        (convolution_with, "has_state ignored", "[fresh]"),
        (convolution_with, "old state multiplied by 0", "[poison]"),
        (convolution_with, "an empty row clears its state", "whose row has no token"),
        (convolution_with, "reads into the row before", "[neighbours]"),
        (convolution_with, "a short chunk drops the old state", "[chunks]"),
        (convolution_with, "output not written", "the output is all zeros"),
        (convolution_with, "state not stored", "must update `states` in place"),
        (convolution_with, "x overwritten", "changed its input x"),
        pytest.param(scan_with, "third chunk loses its carry", "[chunks]", marks=pytest.mark.slow),
        (scan_with, "masks after exp", "[extreme]"),
        (scan_with, "state kept in bf16", "[chunks]"),
        (scan_with, "state decays past the end", "[chunks]"),
    ],
)
def test_a_planted_bug_is_found(make, bug, said):
    assert said in (first_failure(make, bug) or "nothing")


@pytest.mark.parametrize(
    ("check", "make", "bug", "case", "options"),
    [
        (check_kv_copy, copy_with, "page stride from the shape", 9, {"strides": ["padded"]}),
        (check_state, convolution_with, "a short chunk drops the old state", BatchCase((RequestCase(5, 9),)), {}),
        (check_attention, sparse_attention_with, "a hole scores 0", BatchCase((RequestCase(5, 9),)), {}),
        (check_attention, full_attention_with, "always causal", BatchCase((RequestCase(5, 9),)), {"causal": False}),
    ],
)
def test_each_check_runs_in_a_users_own_test(check, make, bug, case, options):
    check(make(), case, device=DEVICE, **options)
    with pytest.raises(AssertionError, match=r"^kv-canary: \["):
        check(make(bug), case, device=DEVICE, **options)


@pytest.mark.parametrize(("rounding", "passes"), [(1e-6, True), (1, False)])
def test_rounding_is_not_judged_by_an_output_that_is_small_by_chance(rounding, passes):
    """vLLM's gated delta rule gives such an output when a query is nearly at right angles to every key."""

    def gated(x, states, slots, starts, has_state):
        states[slots[slots >= 0].long()] = 1
        return x * x[:, :1] ** 5 + rounding * (len(x) > 30)

    batch = BatchCase((RequestCase(prefix_len=1, extend_len=1),) * 30)
    with nullcontext() if passes else pytest.raises(AssertionError, match=r"\[chunks\]"):
        check_state(gated, batch, shape=(8, 8), dtype=torch.float32, device=DEVICE, probes=["chunks"])


def test_a_state_kernel_must_give_its_sizes():
    with pytest.raises(ValueError, match=r"give shape=\(width, \*state_shape\)"):
        check_state(print, BatchCase((RequestCase(),)))
    with pytest.raises(ValueError, match="a state kernel must give its sizes"):
        StateSpace(print, DEVICE, seed=0)


@pytest.mark.parametrize("make", SPACES)
def test_the_plan_reaches_every_setting(make):
    space = SPACES[make](make(), torch.device("cuda"), seed=0)
    reached = {name for case in space.planned(Random(0)) for name in space.reached_by(case)}
    missed = {name for name in space.situations() if name not in reached and "probe" not in name}
    assert missed <= {"draft tree", "MLA", "fp8 cache"}
