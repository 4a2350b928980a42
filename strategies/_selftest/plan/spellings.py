"""Each other way to give a batch, with all that can go wrong in it."""

from collections.abc import Iterable, Iterator
from typing import Any

from kvcanary.records import WHOLE_ROW_BYTES

from ..._forward.kv_layouts import LayerCase
from ..._forward.origin import Origin
from ..._forward.spelling import SLIP_VARIANTS, Spelling
from ..._forward.wide import Member, WideCase
from .planner import STRICT, Planner


def spellings(plan: Planner) -> Iterator[WideCase]:
    """Batches as kernels get them, ranges with a flaw at every position, carried digests, and states."""
    random, wide = plan.random, dict[str, Any](int32=False)

    def ranged(pinned: bool = True, starts: bool = True) -> list[Member]:
        ranges = [(0, 0), (7, 2), (5, 4), (4, 4), (0, 3), (11, 0), (12, 12), (9, 5)]
        members = []
        for read_from, pinned_len in ranges:
            more: dict[str, Any] = {"read_from": read_from * starts, "pinned_len": pinned_len * pinned}
            members += [Member(11, 2, "freed_slot", hits=11, **more), Member(10, 1, digest=False, **more)]
            members += [plan.victim(kind, 11, 1, **more) for kind in ("spliced_prefix", "flipped_bit")]
        return [Member(0, 2), *members, Member(1, 1, padding=True), Member(), Member(3, 1, "wrong_token")]

    def slipping(*slips: Any, prefixes: Iterable[int] = (6,), extend: int = 2) -> list[Member]:
        every = [(slip, variant) for slip in slips for variant in range(SLIP_VARIANTS[slip])]
        more: dict[str, Any] = {"read_from": 3, "pinned_len": 1}
        return [Member(n, extend, variant=x, slip=slip, **more) for slip, x in every for n in prefixes]

    kernels: dict[str, Any] = {"cumulative": True, "rows": False}
    paged: dict[str, Any] = {"page_size": 2, "convention": "vllm"}
    yield plan.case(ranged(), plan.twins(), spelling=Spelling("list", window=7, **kernels), check_finite=True, **paged)
    kinds = ("freed_slot", "reallocated_slot", "flipped_bit", "wrong_fingerprint", "no_fingerprint", "wrong_digest")
    states = [plan.victim(kind, 3, 2, 2) for kind in (*kinds, "misplaced_entry", "non_finite", "negative_row", None)]
    states += [Member(3, 1, "wrong_digest", variant=1), Member(1, 1, digest=False), Member(0, 2), Member(0, 0)]
    states += [Member(1, 1, padding=True), Member(2, 0, "bad_length")]
    states += [plan.victim(kind, 1, 1, 0) for kind in ("freed_slot", "flipped_bit", "many_flaws")]
    every = states + slipping("state", "zeroed_state", prefixes=(0, 2)) + slipping("state", prefixes=[0], extend=0)
    yield plan.case(every, plan.twins(), spelling=Spelling("states"), convention="vllm", **wide, **STRICT)
    carried = slipping("carried_digest", "carried_row") + [Member(n % 5, n // 5) for n in range(25)]
    carried += [Member(2, 2, padding=True), Member(2, 2, "bad_row"), Member(3, plan.tuning.write_tile)]
    yield plan.case(carried, spelling=Spelling(carried=3, carried_rows=True), trailing_padding=2, **wide)
    yield plan.case(ranged(), plan.twins(), spelling=Spelling(**kernels), **paged)
    yield plan.case(ranged(starts=False), spelling=Spelling("ring", window=4, ring_size=5))
    yield plan.case(ranged() + slipping("range"), spelling=Spelling("ring", ring_size=4, cumulative=True), **wide)
    large = [LayerCase("float16", 3, WHOLE_ROW_BYTES // 4, "phtd"), LayerCase("float32", 1, WHOLE_ROW_BYTES // 4)]
    burst = [Member(1, 1, "flipped_bit", byte=random.randrange(WHOLE_ROW_BYTES), layer=x) for x in range(2)]
    yield plan.case(states[:3] + burst, large, spelling=Spelling("states", early=True, **kernels), kv_page_size=1)
    yield plan.case(states[2:5], large[:1], spelling=Spelling("states"), kv_page_size=2, check_finite=True)
    one_round = plan.tuning.state_batch * plan.tuning.state_split
    many = [LayerCase("float32", 1, WHOLE_ROW_BYTES // 4 + 8)] * (one_round + 1)
    yield plan.case([Member(1, 1)], many, spelling=Spelling("states"), convention="plain", page_size=1, kv_page_size=1)
    for lists in (slipping("list")[:2] + slipping("range"), *([each] for each in slipping("list")[2:])):
        yield plan.case([Member(2, 1), *lists, Member(3, 1)], spelling=Spelling("list"), **paged, **wide)
    filler = Member(1, 1, count=plan.tuning.slow_tile)
    spelling = Spelling("states", carried=2, carried_rows=random.random() < 0.5)
    yield plan.case([filler, *every, *carried[:9]], spelling=spelling, origin=Origin(page=2**16))
    yield plan.case(states, plan.twins(), spelling=Spelling("states"), origin=Origin(page=2**16))
    yield plan.case(plan.catalogue(False), plan.twins(), spelling=Spelling(cumulative=True, early=True), **STRICT)
    yield plan.case(carried, spelling=Spelling(carried=1, **kernels))
    yield plan.case([*carried[:12], Member(2, 4, tree="bushy")], spelling=Spelling(carried=2))
    yield plan.case(ranged(pinned=False), spelling=Spelling("list"), page_size=3, convention="plain")
    yield plan.case(ranged(starts=False), plan.twins(), spelling=Spelling(window=1))
    yield plan.case(ranged(False, False)[:9], spelling=Spelling("ring", ring_size=4))
    filler = Member(1, 1, count=2 * plan.tuning.plan_blocks[-1][0], read_from=1)
    yield plan.case([filler, *ranged()[:12]], spelling=Spelling("list", carried=2, **kernels), **paged)
    far = [
        Member(2**16 + 9, 2, read_from=2**16 + at, pinned_len=at, damage="freed_slot", place=2**16 + 2) for at in (2, 3)
    ]
    yield plan.case(far, spelling=Spelling("list", carried=3), page_size=16, convention="plain")
    far = [Member(2**16 + 9, 1, "misplaced_entry", 2**16 + 8)]
    yield plan.case(far, spelling=Spelling("states", carried=3), page_size=16, convention="plain")
