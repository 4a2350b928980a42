"""What a campaign on kvcanary's own kernels should reach, and which of it a case does. Edges are of the real tuning."""

from kvcanary.records import PIECE_WORDS, WHOLE_ROW_BYTES, WRITER_GROUPS

from .._forward.batches import batch_edges
from .._forward.kv_layouts import DTYPES, LayerCase
from .._forward.lifetimes import LifetimeCase
from .._forward.limits import LogCase, LongCase
from .._forward.scene import Need
from .._forward.wide import ALL_DAMAGE, WideCase
from .oracles.by_hand import run_start
from .oracles.differential import CPU
from .oracles.tunings import tuning_for
from .plan.planner import LONE_FLAWS, around

GOALS = (
    *ALL_DAMAGE,
    *("prefix tile edges", "token tile edges", "a write across the carry block", "a draft tree across tiles"),
    *("more than five plan blocks", "both ends of the verify budget", "both ends of the audit budget"),
    *("KV piece edges", "every KV unit", "KV addresses past 2^32", "table addresses past 2^32"),
    *("record addresses past 2^32", "page numbers past 2^16", "rows past 2^20", "positions past 2^29"),
    *("steps past 2^32", "entries past 2^32", "window slid", "ring wrapped", "shared prefix", "empty batch"),
    *("flat lists", "pinned positions", "carried digests", "states", "every KV unit beside a long state"),
    *("slot calls across tiles", "a changed constant", "a constant's last odd bytes", "a full violation log"),
)


def _at_both_ends(case: WideCase, budget: int | None) -> bool:
    if budget is None or case.sliding_window or case.spelling or case.second_batch:
        return False
    entries, total = set(), 0
    for member, request in zip(case.cast.members, case.cast.healthy.requests, strict=False):
        if member.damage in (*LONE_FLAWS, "flipped_bit") and request.prefix_len and not request.padding:
            entries.add(total + member.place % request.prefix_len)
        total += request.prefix_len * (not request.padding)
    start = run_start(case.step, total)
    return 0 < budget < total and {start, (start + budget - 1) % total} <= entries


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


def wide_goals(case: WideCase) -> set[str]:
    tuning, (healthy, members, victims), origin = tuning_for(CPU), case.cast, case.origin
    sizes = [(role.member, healthy.requests[role.request]) for role in victims]
    flaws = {(x.damage, x.place) for x, request in sizes if x.place < request.prefix_len}
    tokens = {
        x.place for x, each in sizes if x.place < each.extend_len and Need.TOKEN in ALL_DAMAGE[x.damage or ""].needs
    }
    longest = max((request.extend_len for request in healthy.requests), default=0)
    trees = max((len(request.parents or ()) for request in healthy.requests), default=0)
    layers, first_slot, spelling = case.kv.layers, origin.page * case.page_size, case.spelling
    every_unit = {_unit(layer) for layer in layers} >= {16, 4, 1}
    has_long_state = spelling and spelling.form == "states" and any(x._row_bytes > WHOLE_ROW_BYTES for x in layers)
    last_slot = first_slot + sum(request.prefix_len for request in healthy.requests)
    reached = {
        "both ends of the verify budget": _at_both_ends(case, case.verify_budget) and case.on_overflow == "rotate",
        "both ends of the audit budget": _at_both_ends(case, case.audit_budget) and layers,
        "KV piece edges": any(layer._row_bytes > 4 * PIECE_WORDS for layer in layers),
        "every KV unit": every_unit,
        "every KV unit beside a long state": every_unit and has_long_state,
        "KV addresses past 2^32": any(last_slot * layer._row_bytes > 2**32 for layer in layers),
        "table addresses past 2^32": origin.row * origin.row_stride * 4 > 2**32,
        "record addresses past 2^32": last_slot * 16 > 2**32,
        "page numbers past 2^16": last_slot // case.page_size > 2**16,
        "rows past 2^20": origin.row + len(members) > 2**20,
        "positions past 2^29": origin.position > 2**29,
        "steps past 2^32": case.step > 2**32,
        "flat lists": spelling and spelling.form == "list",
        "pinned positions": spelling and spelling.form != "states" and any(each.pinned_len for each in members),
        "carried digests": spelling and spelling.carried,
        "states": spelling and spelling.form == "states",
    }
    if not case.small_tiles:
        reached |= {
            "prefix tile edges": {(x, at) for x in LONE_FLAWS for at in around(tuning.verify_tile)} <= flaws,
            "token tile edges": set(around(tuning.slow_tile)) <= tokens,
            "a write across the carry block": not trees and longest > 2 * tuning.carry_block,
            "a draft tree across tiles": trees > tuning.write_tile,
            "more than five plan blocks": len(members) > 5 * tuning.plan_blocks[-1][0] and not case.second_batch,
        }
    return batch_edges(healthy) | {goal for goal, hit in reached.items() if hit}


def lifetime_goals(case: LifetimeCase) -> set[str]:
    widest = max((len(call.slots) for call in case.calls), default=0)
    kinds = [call.kind for call in case.calls]
    sizes = [layer._row_bytes * case.constants.page_size for layer in case.constants.layers]
    changed_at_the_end = [x.shift for x in case.calls if sizes and x.kind == "change_constant" and -1 in x.slots]
    reached = {
        "a constant's last odd bytes": {sizes[number % len(sizes)] % 4 for number in changed_at_the_end} >= {1, 2, 3},
        "slot calls across tiles": widest > tuning_for(CPU).slots_tile and len(case.batch.requests) > WRITER_GROUPS,
        "a changed constant": case.constants.layers and "change_constant" in kinds and kinds[-1] in ("sweep", "verify"),
    }
    return {goal for goal, hit in reached.items() if hit}


def long_goals(case: LongCase) -> list[str]:
    return ["entries past 2^32"] * (case.requests * case.prefix_len > 2**32)


def log_goals(case: LogCase) -> list[str]:
    from kvcanary.kernels import const

    return ["a full violation log"] * (max(case.bursts, default=0) > const.LOG_FIRST.value + const.LOG_LATEST.value)
