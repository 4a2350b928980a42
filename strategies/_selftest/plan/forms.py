"""Each other form of batch than a plain table, with all that can go wrong in it."""

from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest
from typing import Any

from kvcanary.records import WHOLE_ROW_BYTES

from ..._forward.batch_form import BatchForm
from ..._forward.damage.registry import DAMAGE, Affects, Need
from ..._forward.kv_layouts import DTYPES, LayerCase
from ..._forward.origin import Origin
from ..._forward.step_case import RequestGroup, StepCase
from ..steps import STRICT
from .case_maker import CaseMaker, group

_AS_KERNELS_GET_IT: dict[str, Any] = {"cumulative": True, "rows": False}
_PAGED: dict[str, Any] = {"page_size": 2, "convention": "vllm"}
# A start and a pinned length: no gap, gaps of each size and alignment, and ranges that pass the prefix.
_RANGES = ((0, 0), (7, 2), (5, 4), (4, 4), (0, 3), (11, 0), (12, 12), (9, 5))


def forms(plan: CaseMaker) -> Iterator[StepCase]:
    """The forms take turns, so that a short run has some of each."""
    turns = zip_longest(
        _lists(plan), _states(plan), _carried_digests(plan), _ranged_tables(plan), _pins(plan), _state_writes(plan)
    )
    return filter(None, chain.from_iterable(turns))


def _every_variant(need: Need, prefixes: Iterable[int] = (6,), extend: int = 2, **more: Any) -> list[RequestGroup]:
    """A victim for each variant of each kind that needs this, but for those that spoil other requests."""
    return [
        group(prefix, extend, kind, variant=variant, **more)
        for kind, damage in DAMAGE.items()
        if need in damage.needs and damage.affects is Affects.VICTIM
        for variant in range(damage.variants)
        for prefix in prefixes
    ]


def _each_alone(plan: CaseMaker, need: Need, form: BatchForm, **more: Any) -> Iterator[StepCase]:
    """A case for each variant of the kinds that `_every_variant` leaves out."""
    for kind, damage in DAMAGE.items():
        if need in damage.needs and damage.affects is not Affects.VICTIM:
            for variant in range(damage.variants):
                requests = [group(2, 1), group(6, 2, kind, variant=variant, **more), group(3, 1)]
                yield plan.case(requests, form=form, int32=False, **_PAGED)


def _ranged(plan: CaseMaker, pinned: bool = True, starts: bool = True) -> list[RequestGroup]:
    """For each range: a request with every slot that it reads freed, a healthy one, and two with one flaw."""
    requests = []
    for read_from, pinned_len in _RANGES:
        more: dict[str, Any] = {
            "read_from": read_from if starts else None,
            "pinned_len": pinned_len if pinned else None,
        }
        requests += [group(11, 2, "freed_slot", hits=11, **more), group(10, 1, digest=False, **more)]
        requests += [plan.victim(kind, 11, 1, **more) for kind in ("spliced_prefix", "flipped_bit")]
    return [group(0, 2), *requests, group(1, 1, padding=True), group(), group(3, 1, "wrong_token")]


def _ranged_tables(plan: CaseMaker) -> Iterator[StepCase]:
    def ring(size: int, window: int | None = None, **form: Any) -> dict[str, Any]:
        ring_form = BatchForm(ring_size=size, window_given=window is not None, **form)
        return {"form": ring_form, "ring": True, "sliding_window": window or size}

    bad_ranges = _every_variant(Need.RANGES, read_from=3, pinned_len=1)
    yield plan.case(_ranged(plan), plan.twins(), form=BatchForm(**_AS_KERNELS_GET_IT), **_PAGED)
    yield plan.case(_ranged(plan, starts=False), **ring(5, window=4))
    yield plan.case(_ranged(plan) + bad_ranges, int32=False, **ring(4, cumulative=True))
    yield plan.case(plan.catalogue(False), plan.twins(), form=BatchForm(cumulative=True), calls="early", **STRICT)
    yield plan.case(_ranged(plan, starts=False), plan.twins(), sliding_window=1)
    yield plan.case(_ranged(plan, pinned=False, starts=False)[:9], **ring(4))
    yield from _each_alone(plan, Need.CUMULATIVE, BatchForm(**_AS_KERNELS_GET_IT))


def _pins(plan: CaseMaker) -> Iterator[StepCase]:
    """Pinned runs that end before, at and after each end of the new tokens; and more requests than a tile has."""
    tuning = plan.tuning if plan.on_gpu else plan.small
    endings = [
        group(2, 2, pinned_len=pinned, read_from=2, digest=digest) for pinned in range(6) for digest in (True, False)
    ]
    endings += [group(2, 1, pinned_len=1, padding=True), group(2, 1, "huge_row", pinned_len=1)]
    filler = group(4, 1, count=max(tuning.slow_tile, tuning.slots_tile), read_from=3, pinned_len=1)
    yield plan.case([*endings, filler, plan.victim("foreign_sinks", 6, 1), group(0, 3, pinned_len=1)], small_tiles=True)
    yield plan.case(endings, calls="callbacks", form=BatchForm("list"), sliding_window=2)
    yield plan.case([*endings, group(1, 3, tree="bushy", pinned_len=2)], origin=Origin(page=2**16))


def _lists(plan: CaseMaker) -> Iterator[StepCase]:
    as_kernels_get_it, ranges = BatchForm("list", **_AS_KERNELS_GET_IT), dict[str, Any](read_from=3, pinned_len=1)
    yield plan.case(_ranged(plan), plan.twins(), form=as_kernels_get_it, sliding_window=7, check_finite=True, **_PAGED)
    victims = _every_variant(Need.LIST, **ranges) + _every_variant(Need.RANGES, **ranges)
    yield plan.case([group(2, 1), *victims, group(3, 1)], form=BatchForm("list"), int32=False, **_PAGED)
    yield from _each_alone(plan, Need.LIST, BatchForm("list"), **ranges)
    yield plan.case(_ranged(plan, pinned=False), form=BatchForm("list"), page_size=3, convention="plain")
    filler = group(1, 1, count=2 * plan.tuning.plan_blocks[-1][0], read_from=1)
    yield plan.case([filler, *_ranged(plan)[:12]], form=BatchForm("list", carried=2, **_AS_KERNELS_GET_IT), **_PAGED)
    # The first position after the gap is the one that is freed, and then the one that is not read.
    far = [group(2**16 + 9, 2, "freed_oldest", read_from=2**16 + 2, pinned_len=2)]
    far += [group(2**16 + 9, 2, read_from=2**16 + 3, pinned_len=3)]
    yield plan.case(far, form=BatchForm("list", carried=3), page_size=16, convention="plain")


def _carried_victims(plan: CaseMaker) -> list[RequestGroup]:
    victims = _every_variant(Need.CARRIED)
    healthy = [group(prefix, extend) for extend in range(5) for prefix in range(5)]
    return [*victims, *healthy, group(2, 2, padding=True), group(2, 2, "bad_row"), group(3, plan.tuning.write_tile)]


def _carried_digests(plan: CaseMaker) -> Iterator[StepCase]:
    requests = _carried_victims(plan)
    yield plan.case(requests, form=BatchForm(carried=3, carried_rows=True), trailing_padding=2, int32=False)
    yield plan.case(requests, form=BatchForm(carried=1, **_AS_KERNELS_GET_IT))
    yield plan.case([*requests[:12], group(2, 4, tree="bushy")], form=BatchForm(carried=2))
    yield from _each_alone(plan, Need.CARRIED, BatchForm(carried=2, carried_rows=True))


def _states(plan: CaseMaker) -> Iterator[StepCase]:
    random, every_token = plan.random, BatchForm("states", checkpoint_every=1)
    kinds = ("freed_slot", "reallocated_slot", "flipped_bit", "wrong_fingerprint", "no_fingerprint", "wrong_digest")
    common = [plan.victim(kind, 3, 2) for kind in (*kinds, "misplaced_entry", "non_finite", "negative_row", None)]
    common += [group(3, 1, "wrong_digest", variant=1), group(1, 1, digest=False), group(0, 2), group(0, 0)]
    common += [group(1, 1, padding=True), group(2, 0, "bad_length"), group(2, 1), group(2, 2, shares=True)]
    common += [plan.victim(kind, 1, 1) for kind in ("freed_slot", "flipped_bit", "many_flaws")]
    every = common + _every_variant(Need.STATES, prefixes=(0, 2))
    every += [group(0, 0, "bad_state_slot", variant=variant) for variant in range(DAMAGE["bad_state_slot"].variants)]
    yield plan.case(every, plan.twins(), form=every_token, convention="vllm", int32=False, **STRICT)

    long = [LayerCase("float16", 3, WHOLE_ROW_BYTES // 4, "phtd"), LayerCase("float32", 1, WHOLE_ROW_BYTES // 4)]
    flipped = [group(1, 1, "flipped_bit", byte=random.randrange(WHOLE_ROW_BYTES), layer=layer) for layer in range(2)]
    form = BatchForm("states", **_AS_KERNELS_GET_IT)
    yield plan.case(common[:3] + flipped, long, form=form, calls="early", kv_page_size=1)
    yield plan.case(common[2:5], long[:1], form=every_token, kv_page_size=2, check_finite=True)
    one_round = plan.tuning.state_batch * plan.tuning.state_split
    many = [LayerCase("float32", 1, WHOLE_ROW_BYTES // 4 + 8)] * (one_round + 1)
    yield plan.case([group(1, 1)], many, form=every_token, convention="plain", kv_page_size=1, check_state_writes=False)

    filler, far = group(1, 1, count=plan.tuning.slow_tile), Origin(page=2**16)
    form = BatchForm("states", checkpoint_every=1, carried=2, carried_rows=random.random() < 0.5)
    yield plan.case([filler, *every, *_carried_victims(plan)[:9]], form=form, origin=far)
    yield plan.case(common, plan.twins(), form=BatchForm("states", zeroed=True), origin=far)
    late = [group(2**16 + 9, 1, "misplaced_entry")]
    yield plan.case(late, form=BatchForm("states", carried=3), convention="plain")


def _state_writes(plan: CaseMaker) -> Iterator[StepCase]:
    """More unwritten states than a tile has, long ones that take turns or change in one part, and each zero."""
    tuning, form = plan.tuning if plan.on_gpu else plan.small, BatchForm("states")
    unwritten = group(1, 1, "unwritten_state", count=max(tuning.verify_tile, tuning.slow_tile) + 1)
    requests = [group(0, 3, "unwritten_state"), group(1, 1, "steady_state"), unwritten, group(1, 2)]
    yield plan.case(
        requests, plan.twins()[:1], form=form, small_tiles=True, calls="callbacks", origin=Origin(page=2**16)
    )

    long = [LayerCase("float32", 1, WHOLE_ROW_BYTES // 4 + 8)]
    # With 6 tokens and this budget, a decode has its turn in one step of three. The chunk is always read.
    requests = [group(1, 1, "unwritten_state", count=4), group(1, 2, "unwritten_state")]
    yield plan.case(requests, long, form=form, audit_budget=4, kv_page_size=1)
    requests = [group(1, 2, "unwritten_state"), group(0, 1, padding=True), group(1, 1, "unwritten_state")]
    yield plan.case(requests, long, form=form, audit_budget=0, convention="sglang", kv_page_size=1)
    requests = [group(1, 1, "barely_written_state", byte=byte) for byte in (0, -1)]
    yield plan.case(requests, long * (8 if plan.on_gpu else 1), form=form, programs=3, kv_page_size=1)

    dtypes = ("float64", "float32", "bfloat16", "float8_e5m2", "float8_e4m3fnuz")
    layers = [LayerCase(name, 1, 16 // DTYPES[name].itemsize) for name in dtypes]
    aims = [(layer, byte) for layer in range(len(layers)) for byte in range(8 if layer == 0 else 4)]
    victims = [group(0, 1, "nearly_zero_state", layer=layer, byte=byte + 4 * layer) for layer, byte in aims]
    yield plan.case(victims, layers, form=form, check_state_writes=False)
