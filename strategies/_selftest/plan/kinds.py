"""Every registered kind of damage: in a crowd, and alone."""

from collections.abc import Iterator
from itertools import count, product
from typing import Any

import torch

from ..._forward.batch_form import BatchForm
from ..._forward.damage.registry import ANY_KV, DAMAGE, SPECIAL_FORMS, Affects, Need
from ..._forward.kv_layouts import NO_KV, KVLayout, LayerCase
from ..._forward.layout import lay_out
from ..._forward.step_case import RequestGroup, StepCase
from ..steps import STRICT
from .case_maker import UNSHIFTING_VARIANTS, CaseMaker, group

INT64: dict[str, Any] = {"int32": False, "table_int32": False}


def kinds(plan: CaseMaker) -> Iterator[StepCase]:
    """Every kind that a plain table can have in every variant, and each under each way of addressing."""
    yield plan.case(plan.catalogue(True), plan.twins(), convention="vllm", step=2**40 - 1, **INT64, **STRICT)
    of_trees = [kind for kind, damage in DAMAGE.items() if Need.TREE in damage.needs]
    parents = [
        plan.victim(kind, 2, 5, place, variant=variant, tree=tree)
        for kind, place, tree in product(of_trees, (0, 1, 4), (None, "bushy"))
        for variant in range(DAMAGE[kind].variants)
    ]
    yield plan.case(parents + plan.catalogue(False, tree="bushy"), **INT64, trailing_padding=3, stray_padding=2)
    narrow: dict[str, Any] = {"int32": True, "table_int32": True, "convention": "plain"}
    yield plan.case(plan.catalogue(True), page_size=4, spare_slots=2, step=2**32 + 1, **narrow)
    yield plan.case(plan.catalogue(False), plan.twins(), page_size=3, sliding_window=7, second_batch=20, **STRICT)
    yield plan.case(plan.catalogue(False), plan.twins(), page_size=2, sliding_window=5, ring=True, **STRICT)
    yield plan.case(plan.catalogue(False), plan.twins(), convention="sglang", page_size=2, audit_budget=10**6)
    yield from _spreading(plan)
    for window in (1, 2, 3):
        yield plan.case(plan.catalogue(False)[:: 4 - window], plan.twins(), sliding_window=window)


def _spreading(plan: CaseMaker) -> Iterator[StepCase]:
    """Damage that spoils other requests cannot share a batch with damage that is to be judged."""
    for kind, damage in DAMAGE.items():
        if damage.needs & SPECIAL_FORMS:
            continue
        if damage.affects is Affects.LATER_REQUESTS:
            for variant in range(UNSHIFTING_VARIANTS.get(kind, 0), damage.variants):
                requests = [group(20, 9), group(2, 2, kind, variant=variant), group(1, 2), group(1, 1, padding=True)]
                yield plan.case(requests, trailing_padding=variant, **INT64)
        elif damage.affects is Affects.BATCH:
            value = plan.random.choice([-2, 1, 2**32 + 1])
            victims = [plan.victim(kind, 4, 2, variant=variant, value=value) for variant in range(damage.variants)]
            yield plan.case(victims, plan.twins(), **INT64)


def _least_setting(needs: Need) -> dict[str, Any]:
    """The form and the options that damage with these needs asks for, and no others."""
    form = BatchForm(
        kind="states" if Need.STATES in needs else "list" if Need.LIST in needs else "table",
        cumulative=Need.CUMULATIVE in needs,
        carried=int(Need.CARRIED in needs),
        carried_rows=Need.CARRIED_ROWS in needs,
    )
    options = {Need.TRACKING: "track_allocations", Need.FINITE_CHECK: "check_finite", Need.POISON: "poison"}
    opaque = KVLayout((LayerCase(),)) if Need.OPAQUE in needs else NO_KV
    return {"form": form, "opaque": opaque} | {name: need in needs for need, name in options.items()}


def _begins_at_the_first_slot(case: StepCase) -> bool:
    """And for a table, whether it uses every slot. A pool of states always has a spare one."""
    healthy, ranges, _, _ = case.expanded
    tensors = lay_out(healthy, case.form, torch.device("cpu"), ranges)
    used = {slot for request in tensors._sequences.values() for slot in request.slots.tolist()} - {-1}
    return not used or (0 in used if case.form.kind == "states" else len(used) == tensors.num_slots)


def alone(plan: CaseMaker) -> Iterator[StepCase]:
    """The least batch for each kind, in which every index is 0 and nothing else raises an alarm."""

    def case(request: RequestGroup, has_kv: bool, *before: RequestGroup, **options: Any) -> StepCase:
        options |= {"convention": "plain", "step": plan.random.randrange(3)}
        cases = (plan.case([*before, request], plan.twins() if has_kv else (), **options) for _ in count())
        return next(each for each in cases if _begins_at_the_first_slot(each))

    for kind, damage in DAMAGE.items():
        needs = damage.needs
        if not needs & (Need.CULPRIT | Need.STRANGER | Need.PAGES) and damage.affects is not Affects.BATCH:
            ranges = {"read_from": 0} if Need.RANGES in needs else {}
            victim = plan.victim(kind, 0 if Need.TOKEN in needs else 1, 0, 0, **ranges)
            yield case(victim, bool(needs & ANY_KV), **_least_setting(needs))
    for request in (group(1, 0, "flipped_bit"), group(0, 1, "bad_state_slot", variant=1), group(1, 0, "wrong_digest")):
        yield case(request, True, form=BatchForm("states", carried=1))
    yield case(group(1, 0, digest=False), False, form=BatchForm("list", cumulative=True, rows=False))
    yield case(group(0, 1), False, form=BatchForm(carried=1))
    # The slot -1 of a padding token, divided by the page size, is page 0 too.
    opaque = KVLayout((LayerCase(),), page_size=4)
    yield case(group(2, 2), False, group(0, 1, padding=True), opaque=opaque, page_size=4)
