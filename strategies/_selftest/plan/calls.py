"""The other planned cases: calls on slots, billions of entries, large plans, the log, and token tables."""

from collections.abc import Iterator
from itertools import count
from random import Random

import torch

from kvcanary.plans import MAX_TOKENS
from kvcanary.records import CONSTANT_PIECES, MAX_POSITIONS, PIECE_WORDS, WHOLE_ROW_BYTES, WRITER_GROUPS

from ..._forward.batch_case import BatchCase
from ..._forward.batch_fields import RequestCase
from ..._forward.kv_layouts import KVLayout, LayerCase
from ..._forward.origin import Origin
from ..._forward.step_case import StepCase
from ..lifetimes import Call, LifetimeCase
from ..limits import LogCase, LongCase, PlanCase, PlanRows, TokenCase, WindowCase
from ..oracles.by_hand import run_start
from ..oracles.tunings import tuning_for
from ..steps import STRICT
from .case_maker import around

_OUTSIDE = (1000, -1, 2**32 + 3, -(2**32) + 3, 2**61)


def planned_steps(random: Random, device: torch.device) -> Iterator[StepCase]:
    """Shared prefixes, callbacks, a batch with no optional tensors, and empty ones."""
    kv, seed = KVLayout((LayerCase("bfloat16", 2, 8),), seed=random.getrandbits(32)), random.getrandbits(32)
    shared = (RequestCase(2, 6), RequestCase(4, 1, shares=True), RequestCase(4, 1, shares=True), RequestCase(0, 2))
    bare = BatchCase(shared, page_size=2, positions=False, expected_tokens=False, seed=seed)
    yield StepCase.of(bare, kv=kv, calls="callbacks", **STRICT)
    yield StepCase.of(BatchCase((RequestCase(3, 2, digest=False), RequestCase(0, 2, digest=False)), seed=seed), kv=kv)
    yield StepCase((), kv, seed=seed, **STRICT)
    yield StepCase((), kv, trailing_padding=3, convention="sglang", seed=seed, **STRICT)


def _calls(slots: tuple[int, ...], shift: int) -> tuple[Call, ...]:
    """Each call meets slots in every state, twice, and outside the pool."""
    some = (*slots, slots[1], slots[-1], *_OUTSIDE)
    return (
        Call("spoil", slots[::7], 0),
        Call("flip", slots[::5], 1),
        Call("sweep_slots", some),
        Call("free", (*slots[::4], slots[4], *_OUTSIDE)),
        Call("allocate", (*slots[::6], slots[0], *_OUTSIDE)),
        Call("assert_empty"),
        Call("copy", some, shift),
        Call("adopt", slots, 1),
        Call("sweep"),
        Call("move", shift=1),
        Call("skip_copy", slots[:-1], 2),
        Call("smudge", slots, 0),
        Call("garble", slots[::3], shift),
        Call("free", some),
        Call("fail"),
    )


def planned_lifetimes(random: Random, device: torch.device) -> Iterator[LifetimeCase]:
    tile, seed = tuning_for(device).slots_tile, random.getrandbits(32)
    kv = KVLayout((LayerCase("float16", 1, 16), LayerCase("float32", 2, 2)), 2, seed)
    writers = BatchCase(
        (RequestCase(2, 0),) * (WRITER_GROUPS + 9) + (RequestCase(1, 9),), convention="sglang", seed=seed
    )
    yield LifetimeCase(
        writers, kv, _calls(tuple(range(2 * tile + 1)), 3), True, True, check_finite=True, step=2**33 + 1
    )
    few = BatchCase((RequestCase(20, 4), RequestCase(15, 3)), convention="vllm", page_size=2, seed=seed)
    yield LifetimeCase(few, kv, _calls(tuple(range(40)), 7), small_tiles=True)
    opaque = KVLayout((LayerCase("float16", 1, 4, "pdht"),), 2, seed)
    calls = [Call("copy", (2, 3, 9, *_OUTSIDE, 8), 5), Call("restore", (4, 7), 1), Call("verify"), Call("sweep")]
    yield LifetimeCase(few, kv, tuple(calls), opaque=opaque)
    origin = Origin(page=(2**27 if device.type == "cuda" else 2**29) - 10)
    tiny = KVLayout((LayerCase("float16", 1, 2),) * (1 if device.type == "cuda" else 2), seed=seed)
    yield LifetimeCase(few, tiny, _calls(tuple(range(40)), 1), poison=True, check_finite=True, origin=origin)

    piece = 4 * PIECE_WORDS
    constants = (LayerCase("float32", 1, 1), LayerCase("float16", 3, piece // 4, gap=1), LayerCase("uint8", 1, piece))
    changes = [Call("change_constant", (place,), 1) for place in (0, piece - 1, piece, 3 * piece // 2 - 1)]
    # A fingerprint that forgets a byte's place, within its word or within its piece, misses these.
    changes += [Call("reorder_constant", places, 2) for places in ((0, 1, 2, 3), (0, piece // 2), (1, 5))]
    calls = [each for change in changes for each in (change, Call("verify"), change)]
    calls += [Call("sweep"), Call("move_constant", shift=2), Call("change_constant", (piece - 1,), 2), Call("sweep")]
    calls += [Call("change_constant", (3,), 0), Call("spoil", (0, 1), 0), Call("verify"), Call("sweep")]
    calls += [Call("sweep_slots", (0, 1, 2))]  # which passes over the reserved ones
    yield LifetimeCase(few, kv, tuple(calls), check_finite=True, constants=KVLayout(constants, seed=seed))
    # These end one to three bytes past a whole word, in their first piece or in a later one.
    ragged = tuple(LayerCase("uint8", 1, size, offset=size % 2) for size in (1, 6, 19, piece + 1, piece + 7))
    calls = []
    for from_the_end in (-1, -2, -3):
        changes = [Call("change_constant", (from_the_end,), number) for number in range(len(ragged))]
        calls += [*changes, Call("verify"), *changes]
    yield LifetimeCase(few, KVLayout(()), tuple(calls), constants=KVLayout(ragged, seed=seed))
    pieces = CONSTANT_PIECES + 8
    step = next(step for step in count(random.getrandbits(40)) if run_start(step, pieces) == 20)
    inside = (Call("change_constant", (20 * piece, 12 * piece - 1), 0), Call("verify"))
    outside = (Call("change_constant", (20 * piece - 1, 12 * piece, 30 * piece), 0), Call("verify"), Call("sweep"))
    large = KVLayout((LayerCase("int64", 1, piece // 8),), page_size=pieces, seed=seed)
    for calls_of_run in (inside, outside):
        yield LifetimeCase(few, KVLayout(()), calls_of_run, constants=large, step=step)

    # A sweep searches all of a sampled state. One in three of these slots has its NaN in its very last element.
    long = KVLayout((LayerCase("float16", 1, 4), LayerCase("float32", 1, WHOLE_ROW_BYTES // 4 + 5)), seed=seed)
    states, slots = BatchCase((RequestCase(1, 1),) * 7, seed=seed), tuple(range(4))
    calls = [
        Call("spoil", (0, 2, 3, 5), 1),
        Call("sweep_slots", (2, 5, 1000, -1, 0)),
        Call("copy", (3,), 1),
        Call("free", (1,)),
    ]
    calls += [Call("spoil", slots[1:], 0), Call("sweep"), Call("fail")]
    yield LifetimeCase(states, long, tuple(calls), check_finite=True, small_tiles=True, states=True)

    origin = Origin(page=2**14 + 9)
    narrow = BatchCase(few.requests, page_size=2, int32=True, seed=seed)
    calls = [Call("flip", (3, 30), 0), Call("sweep"), Call("assert_empty"), Call("free", (*range(40), 1000, -1))]
    yield LifetimeCase(narrow, kv, tuple(calls), True, True, origin=origin)
    lone = BatchCase((RequestCase(1, 1),), seed=seed)  # so that the first and last slots are in every call
    yield LifetimeCase(lone, kv, _calls(tuple(range(5)), 0), True, True, check_finite=True, step=0)
    yield LifetimeCase(narrow, KVLayout(()), _calls(tuple(range(30)), 2), track_allocations=True, poison=True)


def planned_long(random: Random, device: torch.device) -> Iterator[LongCase]:
    """Past 2^16 requests and 2^32 entries, with the run near the end of the batch and of its request."""
    requests, length, budget = 2**16 + 3000, 2**16 + random.randrange(999), random.randint(600, 999)

    def is_late(entry: int) -> bool:
        return entry // length > 2**16 and entry % length > 2**15

    steps = (step for step in count(random.getrandbits(40)) if is_late(run_start(step, requests * length)))
    for offset, audit in ((1, False), (1, True), (budget, random.random() < 0.5)):
        yield LongCase(requests, length, next(steps), budget, offset, audit)


def planned_plans(random: Random, device: torch.device) -> Iterator[PlanCase]:
    """Sums past 2^32 within a block and between blocks, and every value next to a limit."""
    block, height = tuning_for(device).plan_blocks[-1][0], PlanCase.HEIGHT
    longest = PlanRows(1, MAX_POSITIONS - 9, 9, 9 * block + random.randint(1, block))
    yield PlanCase((longest, PlanRows(2, 0, MAX_TOKENS, 5 * block), longest), MAX_TOKENS)
    yield PlanCase((PlanRows(0, 0, MAX_TOKENS, 8 * block + 1), longest), MAX_TOKENS, sliding_window=2**29, tile_shift=9)
    rows = [PlanRows(row, 3, 1) for row in (-1, *around(height), 2**32 + 1, 2**32 + 2, 1 - 2**32)]
    rows += [
        PlanRows(1, prefix, extend) for prefix in (-1, 0, 9, *around(16), 2**32 + 1) for extend in (-1, 0, 1, 7, 8)
    ]
    for window, ring in ((None, False), (16, True), (17, True), (5, False)):
        yield PlanCase(tuple(rows), 60, 16, window, ring, padding_row=2**32 + 1, tile_shift=2)
    yield PlanCase((PlanRows(0, 1, 1, block),), 2 * block)


def planned_logs(random: Random, device: torch.device) -> Iterator[LogCase]:
    from kvcanary.kernels import const

    first, latest, beat = const.LOG_FIRST.value, const.LOG_LATEST.value, const.HEARTBEAT_STEPS.value
    yield LogCase((3, first + latest + 2, first + 1, 0, first + 1), step=2**32 + beat - 5)
    yield LogCase((2,), requests=WRITER_GROUPS + random.randint(1, 9), step=beat // 2)


def planned_tokens(random: Random, device: torch.device) -> Iterator[TokenCase]:
    from kvcanary.kernels import token_table

    tile = token_table._TILE
    small = [(length, new, known) for length in (0, 1, 5, 6) for new in (0, 1, 7) for known in (0, 4, 5, 2**32 + 1)]
    yield TokenCase(((3, 3, 3), *small, (4, 3, 9)), width=5, room=2)
    long = [(2 * tile + 9, new, 2 * tile + 8) for new in around(tile, 2 * tile)]
    yield TokenCase(tuple(long), width=2 * tile + 9, room=-2, int32=True)
    far = ((2**16 + 9, 2**16 + 5, 2**16 + 8), (2**16 + 2, 3, 2**17))
    yield TokenCase(far, width=2**16 + 9, first_row=2**15 + random.randrange(9), int32=True)


def planned_windows(random: Random, device: torch.device) -> Iterator[WindowCase]:
    from kvcanary.kernels import window_list

    tile, lengths = window_list._TILE, (-1, 0, 1, 3, 7, 8, 2**32 + 1)
    small = [(row, 3, 2) for row in (-1, 0, 1, 2, 3, 2**32)] + [
        (1, prefix, new) for prefix in lengths for new in lengths
    ]
    yield WindowCase(tuple(small), height=3, width=7, reach=2, room=2)
    long = [(0, tile + 5, new) for new in around(1, tile)]
    yield WindowCase(tuple(long), width=2 * tile + 9, reach=tile - 1, room=-2, int32=True)
    # Each program adds up the lists before its own, a tile of them at a time.
    yield WindowCase(((0, 1, 1),) * 2 + ((0, 0, 0),) * (tile - 4) + ((0, 1, 1),) * 4, width=2, reach=1, int32=True)
    far = ((1, 2**16 + 2, 3), (0, 9, 2**16))
    yield WindowCase(far, 2, 2**16 + 9, 2**16, first_row=2**15 + random.randrange(9), int32=True)
