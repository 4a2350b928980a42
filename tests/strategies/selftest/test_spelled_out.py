"""Cases chosen to go down every path of the kernels, so that the quick profile does not leave them to chance."""

from dataclasses import replace

import pytest

from kvcanary.strategies import BatchCase, FaultCase, KVLayout, LayerCase, RequestCase
from kvcanary.strategies._forward.faults import FAULT_KINDS
from kvcanary.strategies._forward.step_case import StepCase
from kvcanary.strategies._selftest import steps
from kvcanary.strategies._selftest.lifetimes import Call, LifetimeCase
from kvcanary.strategies._selftest.oracles.lifetime_checks import check_lifetimes
from kvcanary.strategies._selftest.oracles.step_checks import check_step

R = RequestCase
KV = KVLayout((LayerCase("bfloat16", 2, 8),) * 3, page_size=2)
RAGGED = BatchCase(
    (
        R(35, 3, salt=1),
        R(33, 20, shares=True),
        R(0, 1, padding=True),
        R(5, 0),
        R(16, 37, digest=False),
        R(0, 2, digest=False),
    ),
    page_size=3,
    trailing_padding=2,
    convention="vllm",
    vocab_size=2**32 - 1,
    seed=1,
)
DECODE = BatchCase((R(17), R(1, digest=False), R(0), R(32, padding=True), R(2)), convention="sglang", int32=True)
TREES = BatchCase(
    (R(3, 5, parents=(-1, -1, 0, 2, 1)), R(2, 40), R(1, 19, parents=(-1, *[0] * 16, 15, 17))), trailing_padding=1
)
WINDOW = BatchCase((R(40, 2), R(17, 1, digest=False), R(3, 3)), page_size=4, sliding_window=18, convention="vllm")
RING = replace(WINDOW, requests=(*WINDOW.requests, R(7, 25)), ring=True, convention="plain")
SAME_STEP = BatchCase((R(2, 6), R(4, 1, shares=True), R(4, 1, shares=True)), page_size=2, seed=5)
SPARSE = BatchCase(tuple(R(2, 0, padding=index not in (4, 5, 11, 698)) for index in range(700)))


def garbage(batch, *pieces, **options):
    case = StepCase.of(batch, **{"small_tiles": True} | options)
    return steps.with_garbage(case, *(steps.garbage(*piece) for piece in pieces))


STEPS = {
    "ragged": StepCase.of(RAGGED, kv=KV, **steps.STRICT, small_tiles=True, step=2**40 + 3),
    "decode": StepCase.of(DECODE, kv=KV, calls="callbacks"),
    "trees": StepCase.of(TREES, small_tiles=True),
    "window": StepCase.of(WINDOW, kv=KV, audit_budget=7, step=3),
    "ring": StepCase.of(RING, kv=KV, small_tiles=True),
    "same step": StepCase.of(SAME_STEP, kv=KV),
    "empty": StepCase.of(BatchCase(()), kv=KV),
    "window of one": StepCase.of(BatchCase((R(3, 2), R(3, 2, digest=False)), sliding_window=1)),
    "exact budget": StepCase.of(DECODE, verify_budget=20),
    "everything unwritten": garbage(RAGGED, *[("allocate", 2 * request, 60) for request in range(5)], kv=KV),
    "wild table": garbage(
        RAGGED, *[("req_to_token", 3 * at, 2, value) for at, value in enumerate((-1, 0, 2**32 + 1, 5, 99))]
    ),
    "shifted table": garbage(DECODE, ("req_to_token", 0, 20, 1, True), ("free", 3, 3)),
    "wild write slots": garbage(RAGGED, ("out_cache_loc", 1, 30, 2**40), ("out_cache_loc", 3, 40, -1), kv=KV),
    "real slots for padding": garbage(replace(DECODE, trailing_padding=40), ("out_cache_loc", 3, 50, 4)),
    "wild lengths": garbage(
        RAGGED, ("prefix_lens", 0, 1, 2**32), ("extend_seq_lens", 1, 1, -1), ("req_pool_indices", 3, 1, 6)
    ),
    "too few tokens": garbage(RAGGED, ("extend_seq_lens", 0, 9, 3, True)),
    "longest prefix": garbage(BatchCase((R(3, 1), R(4, 0), R(2, 1))), ("prefix_lens", 0, 3, 1, True)),
    "wild inputs": garbage(TREES, ("parents", 0, 9, 3), ("positions", 1, 20, 1, True), ("expected_tokens", 2, 30, -2)),
    "wild digests": garbage(RAGGED, ("prefix_digests", 0, 9, 1, True)),
    "many changed bytes": garbage(RAGGED, *[("kv", 2 * request, 20, 7) for request in range(5)], kv=KV),
    "skipped overflow": garbage(
        RAGGED, ("free", 0, 2), ("prefix_digests", 1, 1, 9), verify_budget=9, on_overflow="skip"
    ),
    "negative digests": garbage(DECODE, ("prefix_digests", 0, 9, -5)),
    "positive digests": garbage(DECODE, ("prefix_digests", 0, 9, 5)),
    "a search in two levels": garbage(SPARSE, *[("free", place) for place in range(8)], small_tiles=False),
    "a long carry": StepCase.of(BatchCase((R(3, 2), R(1, 190))), small_tiles=True),
    "wrong tokens in every tile": garbage(
        BatchCase((R(1, 128),) * 5), ("expected_tokens", 9, 640, -2), small_tiles=False
    ),
    "real tiles": StepCase.of(BatchCase((R(1025, 300), R(512, 129), *[R(1)] * 260), page_size=16)),
}


@pytest.mark.parametrize("name", STEPS)
def test_step(name, kvcanary_device):
    check_step(STEPS[name], kvcanary_device)


@pytest.mark.parametrize("kind", FAULT_KINDS)
@pytest.mark.parametrize("flavour", ["plain", "paged ring"])
def test_fault(kind, flavour, kvcanary_device):
    if flavour == "plain":
        fault = FaultCase(kind, BatchCase((), convention="sglang", seed=1), KVLayout(()), (16, 1), where=len(kind))
        case = steps.with_small_tiles(steps.as_step(fault))
    else:
        batch = BatchCase((R(2),), page_size=3, sliding_window=9, ring=True, int32=True)
        case = FaultCase(kind, batch, KVLayout((LayerCase("float16", 1, 9),)), (12, 3), where=2 * len(kind))
    assert check_step(case, kvcanary_device) == {kind: 1, "planted faults": 1}


EVERY = tuple(range(0, 40))
CALLS = {
    "free": (
        Call("free", (*EVERY[3:25], 4, 1000, -1, 2**40)),
        Call("free", (4, 30)),
        Call("sweep"),
        Call("assert_empty"),
    ),
    "allocate": (Call("free", EVERY[:20]), Call("allocate", (*EVERY[10:30], 12, 1000)), Call("assert_empty")),
    "copy": (
        Call("free", (7, 8, 9)),
        Call("copy", (*EVERY[:20], 1000, -1), 3),
        Call("skip_copy", EVERY[:9], 20),
        Call("sweep"),
    ),
    "restore": (
        Call("restore", EVERY[:18], 1),
        Call("adopt", EVERY[:6], 20),
        Call("garble", EVERY[:9], 9),
        Call("sweep"),
    ),
    "fail": (Call("free", EVERY[::2]), Call("fail"), Call("assert_empty")),
}
MIXED = KVLayout((LayerCase("float32", 2, 4), LayerCase("float16", 7, 2, "phtd"), LayerCase("uint8", 5, 7, gap=1)), 2)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_slot_calls(name, strict, kvcanary_device):
    batch = BatchCase((R(14, 4), R(11, 2), R(9, 1)), convention="sglang", int32=strict)
    check_lifetimes(LifetimeCase(batch, MIXED, CALLS[name], strict, strict, small_tiles=strict), kvcanary_device)
