"""Victims on, before and after each edge of the kernels' tiles, blocks and budgets."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, pairwise, product
from typing import Any

from ..._forward.batch_form import BatchForm
from ..._forward.step_case import RequestGroup, StepCase
from ..oracles.by_hand import run_start
from .case_maker import LONE_FLAWS, CaseMaker, around, group

_TOKEN_FLAWS = ("wrong_token", "wrong_position", "write_slot_out_of_range", "huge_position", "odd_token")
_WARP = 32
_MANY = 1 << 12  # programs: one for each tile


def prefixes(plan: CaseMaker) -> Iterator[StepCase]:
    """One flaw at each edge of a tile, a span and a program; then what the diagnosis must carry between tiles."""
    tile, slow, draw = plan.tuning.verify_tile, plan.tuning.slow_tile, plan.random.randint
    places = around(0, _WARP, slow, tile, 2 * tile)

    def victims(skipped: int = 0) -> list[RequestGroup]:
        inner = [plan.victim(kind, skipped + 2 * tile + 3, 0, at) for at, kind in product(places, LONE_FLAWS)]
        lengths = [] if skipped else around(2, tile)
        return inner + [plan.victim(x, n, 0, n - 1, digest=False) for n, x in product(lengths, LONE_FLAWS)]

    yield plan.case(victims(), programs=1)
    yield plan.case(victims(), programs=_MANY, page_size=16, convention="vllm")
    reported = [plan.victim("many_flaws", 3 * slow + 1, 0, at) for at in around(0, slow, 2 * slow)]
    reported += [
        plan.victim("foreign_runs", 2 * slow + 2, 0, slow - x % 3, variant=x // 3, digest=True) for x in range(0, 54, 2)
    ]
    reported += [plan.victim("misplaced_entry", tile + 2, 0, at, digest=False) for at in around(0, tile, tile + 1)]
    yield plan.case(reported)
    window = 2 * tile + 3
    yield plan.case(victims(draw(2, tile)), sliding_window=window, ring=True, programs=draw(11, 40), page_size=3)
    yield plan.case(victims(draw(2, tile))[:: 1 if plan.on_gpu else 3], sliding_window=window, page_size=5)
    for programs in (None, 7):
        yield plan.case([group(draw(0, 3 * tile), 1, digest=draw(0, 1) > 0) for _ in range(12)], programs=programs)
    yield plan.case([plan.victim("spliced_prefix", 2**16 + 9, 1, 2**16 + 2)], page_size=16, convention="plain")
    if not plan.on_gpu:
        return
    for kind, programs in product(LONE_FLAWS, (None, 3)):
        every = [plan.victim(kind, min(at + draw(1, 600), 2 * tile + 2), 0, at) for at in range(2 * tile + 2)]
        yield plan.case(every, programs=programs)


def sizes(plan: CaseMaker) -> Iterator[StepCase]:
    """Batches that fill each plan's block, and one that needs every loop of the plan and of the searches."""
    tuning, blocks = plan.tuning, [block for block, _ in plan.tuning.plan_blocks]
    largest = max(16 * blocks[-1], 8 * tuning.search_fan) + plan.random.randint(2, 99)
    for size in (largest, *(block + off for block in reversed(blocks) for off in (1, 0))):
        edges = around(0, *blocks, tuning.slow_tile, *range(0, size, blocks[-1]), size - 1)
        requests = []
        for at, following in pairwise([*(edge for edge in edges if edge < size), size]):
            kind = plan.random.choice([*LONE_FLAWS * 2, "wrong_digest", "wrong_token", "huge_row"])
            requests.append(plan.victim(kind, plan.random.randint(2, 4), 1))
            if following > at + 1:  # the interpreter would take a span for each filler with a prefix
                filler = group(int(plan.on_gpu or size < largest), at % 2, padding=at % 5 == 1)
                requests.append(replace(filler, count=following - at - 1))
        yield plan.case(requests, programs=None if size < largest else 40)
    late = [group(0, 1, padding=True, count=2**15 + 9), group(2, 5)]
    late += [plan.victim(kind, 2, 2, 1) for kind in (*LONE_FLAWS, "wrong_digest", "wrong_token", "flipped_bit")]
    yield plan.case([*late, group(1, 3, tree="bushy"), group(1, 1, "huge_row")], trailing_padding=1)
    yield plan.case(late[:1] + late[2:], form=BatchForm("states", cumulative=True, rows=False, carried=2))
    healthy = group(2, 1, count=tuning.slow_tile - 1)
    unbudgeted = [plan.victim(kind, 2, 1) for kind in ("wrong_digest", "flipped_bit", "wrong_digest")]
    yield plan.case([*unbudgeted, healthy] * 2, plan.twins(), verify_budget=1, on_overflow="skip")


def short_steps(plan: CaseMaker) -> Iterator[StepCase]:
    """Batches that fill each block whose launch also writes: decode steps, and others with as few tokens."""
    for (block, _), carried in product(plan.tuning.short_blocks, (0, 2)):
        ends = [plan.victim(kind, 2, 1, digest=kind == "wrong_digest") for kind in ("wrong_digest", *_TOKEN_FLAWS[:3])]
        decoding = [*ends[:2], group(int(plan.on_gpu), 1, count=block - 7), group(1, 1, padding=True), *ends[2:]]
        for rest in ([group(3, 1), group(1, 0)], [group(1, 0), group(3, 1)], [group(3, 2), group(1, 0)]):
            yield plan.case([*decoding, *rest], form=BatchForm(carried=carried))


def writes(plan: CaseMaker) -> Iterator[StepCase]:
    """Requests that meet at each edge of the write's tiles and spans, and bad tokens at the read-back's."""
    tile, carry, slow = plan.tuning.write_tile, plan.tuning.carry_block, plan.tuning.slow_tile
    random = plan.random

    def between(edges: list[int], **more: Any) -> list[RequestGroup]:
        lengths = [end - start for start, end in pairwise(edges)]
        return [group(random.randrange(9), n, digest=random.random() < 0.6, **more) for n in lengths]

    trees = [group(1, tile + 2, tree="star"), *between([2, tile - 1, tile, 3 * tile + 1], tree="bushy")]
    trees += [group(3, 2 * tile + 3, tree="chain")]
    trees += [group(1, tile, padding=True), group(2, 2 * tile, tree="deep"), group(4, 0), group(1, 3)]
    trees += [plan.victim("bad_parent", 1, tile + 2, tile, variant=1), group(0, 2)]
    for programs in (1, _MANY, 3):
        yield plan.case(trees, programs=programs, trailing_padding=programs % 5 * slow)
    for first in around(tile):  # so the sums before a span are of every length around a whole tile and block
        requests = between([0, first, first + (2 if first == tile else 1) * carry + tile + 2])
        yield plan.case([*requests, group(3, 5)], programs=_MANY)
    places = around(0, slow, 2 * slow)
    flawed = [plan.victim(random.choice(_TOKEN_FLAWS), 1, 3 * slow, at) for at in (*places, 3 * slow - 1)]
    flawed += [plan.victim(kind, 0, 2 * slow + 9, slow - 4, hits=slow + 9) for kind in _TOKEN_FLAWS[:2]]
    yield plan.case(flawed, programs=3, trailing_padding=slow + 9, stray_padding=slow + 2)
    ragged = between([0, *around(tile, 2 * tile), 3 * tile, 3 * tile, 7 * tile + 5, 8 * tile])
    ragged[-1] = replace(ragged[-1], padding=True)
    for programs in (1, 3):
        yield plan.case([*ragged, group(2, tile + 9)], programs=programs, trailing_padding=programs - 1)
    for extend in (1, 3):  # as in decode, where no token has to search for its request
        healthy = group(0, extend, count=tile // extend - 1)
        flaws = [plan.victim(kind, 1, extend) for kind in _TOKEN_FLAWS[:3]]
        yield plan.case([flaws[0], healthy, *flaws, healthy, flaws[1]], trailing_padding=2, stray_padding=1)
    yield plan.case([plan.victim("wrong_token", 1, 2**16 + 9, 2**16 + 1), *flaws], page_size=16)


def budgets(plan: CaseMaker) -> Iterator[StepCase]:
    """Victims just inside both ends of a step's run of entries, and then just outside."""
    lengths = [9, 3, 40, 0, 7, 4]
    for (start, end), inside in product([(5, 50), (30, 11), (12, 59)], (True, False)):
        yield _budgeted(plan, lengths, start, end, inside, "flipped_bit", "audit_budget", kv=plan.twins(), programs=2)
    tile = plan.tuning.verify_tile
    lengths = [tile + 9, 3, 2 * tile + 5, 0, 7, tile, 2 * tile + 1, 4]
    third, total = sum(lengths[:2]), sum(lengths)
    runs = [
        (5, total - tile - 1),
        (third + tile, total - 4),
        (total - tile - 7, third + tile + 2),
        (third + 9, third + 4),
    ]
    runs += [(lengths[0], third), (total - 2, total), (total - 4, 1)]
    for number, (start, end) in enumerate(runs):
        for inside, kind in product((True, False), LONE_FLAWS if number < 3 else LONE_FLAWS[1:]):
            programs = (None, 1, _MANY, 3)[(number + inside) % 4]
            yield _budgeted(plan, lengths, start, end, inside, kind, "verify_budget", programs=programs)
    victims = [plan.victim("freed_slot", 9, 1, at, digest=False) for at in (0, 4, 8)]
    for budget, overflow in product((26, 27), ("skip", "rotate")):
        yield plan.case(victims, verify_budget=budget, on_overflow=overflow)


def _budgeted(
    plan: CaseMaker, lengths: list[int], start: int, end: int, inside: bool, kind: str, budget: str, **options: Any
) -> StepCase:
    """The run is from entry `start` up to `end`. Each request that holds no end has a flaw at one of its own."""
    total, requests, first = sum(lengths), [], 0
    aimed = [start, (end - 1) % total] if inside else [(start - 1) % total, end % total]
    for length in lengths:
        places = [entry - first for entry in aimed if first <= entry < first + length]
        place = plan.random.choice(places or [0, max(0, length - 1)])
        requests.append(plan.victim(kind if length else None, length, 0, place, digest=False))
        first += length
    step = next(step for step in count(plan.random.getrandbits(40)) if run_start(step, total) == start)
    options[budget] = (end - start) % total
    return plan.case(requests, step=step, **options)


def small(plan: CaseMaker) -> Iterator[StepCase]:
    """With tiles so small that every position and token of three of them can have a victim."""
    if plan.on_gpu:
        return
    length = 3 * plan.small.verify_tile + 1
    for kind, programs in zip(LONE_FLAWS, (5, 1), strict=True):
        victims = [plan.victim(kind, length, 0, at, digest=False) for at in range(length)]
        yield plan.case(victims, small_tiles=True, programs=programs)
    victims = [plan.victim("wrong_token", 1, 1 + at, at) for at in range(2 * plan.small.slow_tile + 1)]
    yield plan.case(victims, small_tiles=True, programs=3)
