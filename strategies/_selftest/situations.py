"""What a campaign on kvcanary's own kernels should reach, and which of it a case does. Edges are of the real tuning."""

from collections.abc import Mapping
from itertools import accumulate

from kvcanary.records import PIECE_WORDS, WHOLE_ROW_BYTES, WRITER_GROUPS

from .._forward.batches import batch_situations
from .._forward.damage.registry import DAMAGE, Need
from .._forward.kv_layouts import DTYPES, LayerCase, layout_situations
from .._forward.step_case import StepCase
from .lifetimes import LifetimeCase
from .limits import LogCase, LongCase
from .oracles.by_hand import run_start
from .oracles.differential import CPU
from .oracles.tunings import tuning_for
from .plan.case_maker import LONE_FLAWS, around
from .steps import OneStep, as_step

SITUATIONS = (
    *DAMAGE,
    *("prefix tile edges", "token tile edges", "a write across the carry block", "a draft tree across tiles"),
    *("more than five plan blocks", "both ends of the verify budget", "both ends of the audit budget"),
    *("KV piece edges", "every KV unit", "KV addresses past 2^32", "table addresses past 2^32"),
    *("record addresses past 2^32", "page numbers past 2^16", "rows past 2^20", "positions past 2^29"),
    *("steps past 2^32", "entries past 2^32", "window slid", "ring wrapped", "shared prefix", "empty batch"),
    *(
        "flat lists",
        "pinned positions",
        "carried digests",
        "states",
        "opaque pages",
        "every KV unit beside a long state",
    ),
    *("slot calls across tiles", "a changed constant", "a constant's last odd bytes", "a full violation log"),
)


def _reached(situations: Mapping[str, object]) -> set[str]:
    return {name for name, is_reached in situations.items() if is_reached}


def step_situations(given: OneStep) -> set[str]:
    case = as_step(given)
    reached = batch_situations(case.expanded.healthy) | layout_situations(case.kv)
    reached |= _of_its_form(case) | _of_its_budgets(case) | _of_its_pool(case)
    return reached if case.small_tiles else reached | _of_the_tuning(case)


def _of_its_form(case: StepCase) -> set[str]:
    return _reached(
        {
            "flat lists": case.form.kind == "list",
            "pinned positions": any(case.expanded.ranges.pinned_lens or ()),
            "carried digests": case.form.carried,
            "states": case.form.kind == "states",
            "steps past 2^32": case.step > 2**32,
        }
    )


def _of_its_budgets(case: StepCase) -> set[str]:
    verify, audit = case.verify_budget, case.audit_budget if case.kv.layers else None
    return _reached(
        {
            "overflow": verify is not None and verify < case.entries(),
            "partial audit": audit is not None and audit < case.entries(),
            "both ends of the verify budget": _has_flaws_at_both_ends(case, verify) and case.on_overflow == "rotate",
            "both ends of the audit budget": _has_flaws_at_both_ends(case, audit),
        }
    )


def _has_flaws_at_both_ends(case: StepCase, budget: int | None) -> bool:
    """Of the run of entries that this step checks under the budget."""
    if budget is None or case.sliding_window or case.has_ranges or case.form.kind == "states" or case.second_batch:
        return False
    healthy, _, size, targets = case.expanded
    lengths = [0 if request.padding else request.prefix_len for request in healthy.requests[:size]]
    *firsts, total = accumulate(lengths, initial=0)
    flawed = {
        firsts[request] + damage.place % lengths[request]
        for damage, request, _ in targets
        if damage.kind in (*LONE_FLAWS, "flipped_bit")
    }
    start = run_start(case.step, total)
    return 0 < budget < total and {start, (start + budget - 1) % total} <= flawed


def _of_its_pool(case: StepCase) -> set[str]:
    origin, layers = case.origin, case.kv.layers
    last_slot = origin.page * case.page_size + sum(request.prefix_len for request in case.expanded.healthy.requests)
    every_unit, widest = {_unit(x) for x in layers} >= {16, 4, 1}, max((x._row_bytes for x in layers), default=0)
    return _reached(
        {
            "opaque pages": case.opaque.layers,
            "KV piece edges": widest > 4 * PIECE_WORDS,
            "every KV unit": every_unit,
            "every KV unit beside a long state": every_unit and case.form.kind == "states" and widest > WHOLE_ROW_BYTES,
            "KV addresses past 2^32": last_slot * widest > 2**32,
            "table addresses past 2^32": origin.row * origin.row_stride * 4 > 2**32,
            "record addresses past 2^32": last_slot * 16 > 2**32,
            "page numbers past 2^16": last_slot // case.page_size > 2**16,
            "rows past 2^20": origin.row + case.expanded.size > 2**20,
            "positions past 2^29": origin.position > 2**29,
        }
    )


def _unit(layer: LayerCase) -> int | None:
    """How many bytes of this layer the kernels load at a time, where its fields alone say so."""
    itemsize = DTYPES[layer.dtype].itemsize
    if layer.order == "ptdh" and min(layer.heads, layer.head_dim) > 1:
        together = itemsize
    elif layer.order == "pthd" and not layer.gap:
        together = layer._row_bytes | layer.offset * itemsize
    else:
        return None
    return next(unit for unit in (16, 4, 1) if together % unit == 0)


def _of_the_tuning(case: StepCase) -> set[str]:
    tuning, (healthy, _, size, targets) = tuning_for(CPU), case.expanded
    flaws, tokens = set(), set()
    for damage, request, _ in targets:
        if damage.place < healthy.requests[request].prefix_len:
            flaws.add((damage.kind, damage.place))
        if damage.place < healthy.requests[request].extend_len and Need.TOKEN in damage.needs:
            tokens.add(damage.place)
    longest = max((request.extend_len for request in healthy.requests), default=0)
    largest_tree = max((len(request.parents or ()) for request in healthy.requests), default=0)
    return _reached(
        {
            "prefix tile edges": {(kind, at) for kind in LONE_FLAWS for at in around(tuning.verify_tile)} <= flaws,
            "token tile edges": set(around(tuning.slow_tile)) <= tokens,
            "a write across the carry block": not largest_tree and longest > 2 * tuning.carry_block,
            "a draft tree across tiles": largest_tree > tuning.write_tile,
            "more than five plan blocks": size > 5 * tuning.plan_blocks[-1][0] and not case.second_batch,
        }
    )


def lifetime_situations(case: LifetimeCase) -> set[str]:
    widest = max((len(call.slots) for call in case.calls), default=0)
    kinds = [call.kind for call in case.calls]
    sizes = [layer._row_bytes * case.constants.page_size for layer in case.constants.layers]
    changed_at_the_end = [x.shift for x in case.calls if sizes and x.kind == "change_constant" and -1 in x.slots]
    reached = {
        "a constant's last odd bytes": {sizes[number % len(sizes)] % 4 for number in changed_at_the_end} >= {1, 2, 3},
        "slot calls across tiles": widest > tuning_for(CPU).slots_tile and len(case.batch.requests) > WRITER_GROUPS,
        "a changed constant": case.constants.layers and "change_constant" in kinds and kinds[-1] in ("sweep", "verify"),
    }
    return _reached(reached)


def long_situations(case: LongCase) -> set[str]:
    return _reached({"entries past 2^32": case.requests * case.prefix_len > 2**32})


def log_situations(case: LogCase) -> set[str]:
    from kvcanary.kernels import const

    return _reached(
        {"a full violation log": max(case.bursts, default=0) > const.LOG_FIRST.value + const.LOG_LATEST.value}
    )
