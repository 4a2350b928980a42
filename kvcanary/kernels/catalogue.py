"""Which kernels a canary compiles, with which constants, under which names."""

from itertools import product

from .begin import begin_kernel
from .constant_tensors import constants_kernel
from .fingerprint import audit_slots_kernel, fingerprint_kernel, poison_untouched_kernel
from .launch import Variant
from .lifetimes import flush_kernel, leaks_kernel, mark_kernel, poison_kernel, restore_kernel, save_kernel
from .pins import recall_pins_kernel, remember_pins_kernel
from .shares import retake_shares_kernel
from .states import states_kernel
from .tuning import Tuning, current_tuning
from .verify import verify_kernel
from .whole_states import choose_watched_kernel, judge_watched_kernel, search_states_kernel, sum_watched_kernel
from .write import write_kernel


def variants(
    tuning: Tuning,
    kv_width: int | None,
    poison: bool = True,
    constants: bool = True,
    unowned: bool = True,
    long_rows: bool = True,
    opaque: bool = True,
) -> dict[str, Variant]:
    """Every kernel that a canary can launch. `kv_width` is one of `tuning.kv_widths`, or None with no KV."""
    found = {
        "write": write_kernel.variant(
            TILE=tuning.write_tile, CARRY_BLOCK=tuning.carry_block, OVERLAP=tuning.overlap, num_warps=tuning.write_warps
        ),
        "verify": verify_kernel.variant(
            TILE=tuning.verify_tile,
            SLOW_TILE=tuning.slow_tile,
            FAN=tuning.search_fan,
            OVERLAP=tuning.overlap,
            num_warps=tuning.verify_warps,
            max_registers=tuning.verify_registers,
        ),
        "mark": mark_kernel.variant(TILE=tuning.slots_tile),
        "save": save_kernel.variant(TILE=tuning.slots_tile),
        "restore": restore_kernel.variant(TILE=tuning.slots_tile),
        "leaks": leaks_kernel.variant(TILE=tuning.slots_tile),
        "recall_pins": recall_pins_kernel.variant(TILE=tuning.slow_tile),
        "remember_pins": remember_pins_kernel.variant(TILE=tuning.slots_tile),
        "flush": flush_kernel.variant(),
    }
    # A batch has too few states to fill the GPU, so a program reads a long one with several times the threads.
    long_rows &= kv_width is not None
    split = tuning.state_split if long_rows else 1
    of_states = {"SLOTS": kv_slots(tuning, kv_width), "WIDTH": kv_width or 0, "SPLIT": split}
    of_states |= {"BATCH": tuning.state_batch if long_rows else 2, "num_warps": tuning.kv_warps * split}
    found["states"] = states_kernel.variant(OVERLAP=tuning.overlap, **of_states)
    if long_rows:
        found["fingerprint_states"] = fingerprint_kernel.variant(OVERLAP=tuning.overlap, UNOWNED=False, **of_states)
    if constants:
        found["constants"] = constants_kernel.variant(PIECES=tuning.constant_pieces)
    for writes, blocks in ((False, tuning.plan_blocks), (True, tuning.short_blocks)):
        for (block, warps), plain in product(blocks, (True, False)):
            found[begin_name(block, plain, writes)] = begin_kernel.variant(
                BLOCK=block, PLAIN=plain, WRITES=writes, OVERLAP=tuning.overlap, num_warps=warps
            )
    if kv_width is not None:
        shape = {"SLOTS": kv_slots(tuning, kv_width), "WIDTH": kv_width, "num_warps": tuning.kv_warps}
        found["fingerprint"] = fingerprint_kernel.variant(
            max_registers=tuning.kv_registers,
            OVERLAP=tuning.overlap,
            BATCH=tuning.kv_batch,
            UNOWNED=unowned,
            SPLIT=1,
            **shape,
        )
        found["audit_slots"] = audit_slots_kernel.variant(BATCH=tuning.kv_batch, **shape)
        found["choose_watched"] = choose_watched_kernel.variant(TILE=tuning.verify_tile)
        found["sum_watched"] = sum_watched_kernel.variant(BATCH=tuning.kv_batch, **shape)
        found["judge_watched"] = judge_watched_kernel.variant(TILE=tuning.slow_tile)
        if long_rows:
            found["search_states"] = search_states_kernel.variant(BATCH=tuning.kv_batch, **shape)
        if opaque:
            found["retake_shares"] = retake_shares_kernel.variant(BATCH=tuning.kv_batch, **shape)
        if poison:
            found["poison"] = poison_kernel.variant(**shape)
            found["poison_untouched"] = poison_untouched_kernel.variant(**shape)
    return found


def all_variants() -> list[Variant]:
    """Those of every canary under the current tuning. The slowest to compile come first, so that none ends late."""
    tuning = current_tuning()
    widths = (*tuning.kv_widths, None)
    every = [variants(tuning, width, unowned=on, long_rows=False) for width in widths for on in (False, True)]
    every.append(variants(tuning, tuning.kv_widths[-1]))
    distinct = dict.fromkeys(each for found in every for each in found.values())
    slowest = [verify_kernel, fingerprint_kernel, states_kernel, begin_kernel]
    slowest += [audit_slots_kernel, search_states_kernel, retake_shares_kernel, sum_watched_kernel]
    kernels = list(dict.fromkeys([*slowest, *(variant.kernel for variant in distinct)]))
    return sorted(distinct, key=lambda variant: kernels.index(variant.kernel))


def begin_name(block: int, plain: bool, writes: bool) -> str:
    return f"begin_{block}{'' if plain else '_any'}{'_and_write' if writes else ''}"


def kv_slots(tuning: Tuning, kv_width: int | None) -> int:
    """How many slots' KV a program reads at a time."""
    return max(1, tuning.kv_tile_words // kv_width) if kv_width else tuning.slow_tile
