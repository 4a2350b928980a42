"""Every kind of damage: in a crowd, and alone."""

from collections.abc import Iterator
from itertools import count, product
from typing import Any

from ..._forward.scene import Need
from ..._forward.spelling import Spelling
from ..._forward.wide import ALL_DAMAGE, Member, WideCase
from .planner import STRICT, Planner


def kinds(plan: Planner) -> Iterator[WideCase]:
    """Every kind of damage in every variant, and each kind under each way of addressing."""
    wide: dict[str, Any] = {"int32": False, "seed": plan.random.getrandbits(32) | 1}
    yield plan.case(plan.catalogue(True), plan.twins(), convention="vllm", step=2**40 - 1, **wide, **STRICT)
    kinds = [kind for kind, damage in ALL_DAMAGE.items() if Need.TREE in damage.needs]
    places = product(kinds, range(4), (0, 1, 4), (None, "bushy"))
    parents = [plan.victim(kind, 2, 5, place, variant=each, tree=tree) for kind, each, place, tree in places]
    yield plan.case(parents + plan.catalogue(False, tree="bushy"), **wide, trailing_padding=3, stray_padding=2)
    narrow: dict[str, Any] = {"int32": True, "seed": wide["seed"], "convention": "plain"}
    yield plan.case(plan.catalogue(True), page_size=4, spare_slots=2, step=2**32 + 1, **narrow)
    yield plan.case(plan.catalogue(False), plan.twins(), page_size=3, sliding_window=7, second_batch=20, **STRICT)
    yield plan.case(plan.catalogue(False), plan.twins(), page_size=2, sliding_window=5, ring=True, **STRICT)
    yield plan.case(plan.catalogue(False), plan.twins(), convention="sglang", page_size=2, audit_budget=10**6)
    for kind, variant in [("bad_length", 3), *product(["huge_extend_len"], range(1, 4))]:
        members = [Member(20, 9), Member(2, 2, kind, variant=variant), Member(1, 2), Member(1, 1, padding=True)]
        yield plan.case(members, trailing_padding=variant, **wide)
    for window in (1, 2, 3):
        yield plan.case(plan.catalogue(False)[:: 4 - window], plan.twins(), sliding_window=window)


def _leaves_no_slot_over(case: WideCase) -> bool:
    requests = case.cast.healthy.requests
    return case.cast.healthy.build().num_slots == sum(each.prefix_len + each.extend_len for each in requests)


def alone(plan: Planner) -> Iterator[WideCase]:
    """The least batch for each kind, in which every index is 0 and nothing else raises an alarm."""

    def case(member: Member, kv: bool, **options: Any) -> WideCase:
        options |= {"convention": "plain", "step": plan.random.randrange(3)}
        cases = (plan.case([member], plan.twins() * kv, **options) for _ in count())
        return next(each for each in cases if _leaves_no_slot_over(each))

    checks = {Need.TRACKING: "track_allocations", Need.FINITE_CHECK: "check_finite", Need.POISON: "poison"}
    for kind, damage in ALL_DAMAGE.items():
        if not damage.needs & (Need.CULPRIT | Need.STRANGER | Need.PAGES):
            member = plan.victim(kind, int(not damage.needs & Need.TOKEN), 0, 0)
            options = {name: need in damage.needs for need, name in checks.items()}
            yield case(member, bool(damage.needs & (Need.KV | Need.WORDS | Need.FLOATS)), **options)
    for member in (
        Member(1, 0, "flipped_bit"),
        Member(0, 1, slip="state", variant=1),
        Member(1, 0, "wrong_digest"),
    ):
        yield case(member, True, spelling=Spelling("states", carried=1))
    yield case(Member(1, 0, digest=False), False, spelling=Spelling("list", cumulative=True, rows=False))
    yield case(Member(0, 1), False, spelling=Spelling(carried=1))
