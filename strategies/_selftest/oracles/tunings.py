"""The kernels' tunings under test. Triton is imported late, when its mode has been chosen."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from kvcanary.records import PIECE_WORDS

from ..._forward.stage import Stage

if TYPE_CHECKING:
    from kvcanary.kernels.tuning import Tuning

LARGE_TILE = 1 << 12
_LONG = 1 << 15
_KV_TILES = 16
_WIDEST_KV_TILE = 1 << 15


def tuning_for(device: torch.device, small_tiles: bool = False) -> "Tuning":
    """With `small_tiles`, small cases cross tile edges and go round every loop.

    On a GPU only the grids shrink: other tiles would be other binaries than those that users run.
    """
    from kvcanary.kernels.tuning import current_tuning

    tuning = replace(current_tuning(), max_programs=2) if small_tiles else current_tuning()
    if small_tiles and device.type == "cpu":
        tuning = replace(tuning, plan_blocks=((2, 4), (4, 4)), search_fan=2, kv_batch=2, carry_block=32)
        tuning = replace(tuning, short_blocks=((4, 4),), write_tile=16, verify_tile=16, slow_tile=16, slots_tile=16)
    return tuning


def tuned_for(
    stage: Stage, device: torch.device, small_tiles: bool, programs: int | None
) -> AbstractContextManager[None]:
    """For the canary of `stage`. `programs` sizes the fixed grids alike on any device."""
    from kvcanary.kernels.tuning import tuned

    tuning = tuning_for(device, small_tiles)
    if programs is not None:
        tuning = replace(tuning, max_programs=programs, write_programs=programs)
        tuning = replace(tuning, verify_programs=programs, audit_programs=programs)
    if device.type != "cpu":
        return tuned(tuning)
    # Each tile takes a millisecond there, so what would be hundreds of them becomes a few large ones.
    if max((request.prefix_len + request.extend_len for request in stage.case.requests), default=0) > _LONG:
        tuning = replace(tuning, write_tile=LARGE_TILE, carry_block=LARGE_TILE)
        tuning = replace(tuning, verify_tile=LARGE_TILE, slow_tile=LARGE_TILE)
    if len(stage.case.requests) > _LONG:
        tuning = replace(tuning, plan_blocks=((LARGE_TILE, 4),), slow_tile=LARGE_TILE)
    slots = stage.used.stop if stage.used.stop <= 2 * _LONG + len(stage.used) else len(stage.used)
    if slots > _LONG:
        tuning = replace(tuning, slots_tile=LARGE_TILE)
    if stage.kv:
        words = min(max(tuning.kv_widths[0], *(view.row_bytes // 4 for view in stage.kv)), PIECE_WORDS)
        wanted = min(1 << (slots * words // _KV_TILES).bit_length(), _WIDEST_KV_TILE)
        tuning = replace(tuning, kv_tile_words=max(tuning.kv_tile_words, wanted))
    if sum(each.nbytes for each in stage.options.get("constants", ())) > _WIDEST_KV_TILE:
        tuning = replace(tuning, constant_pieces=_KV_TILES)
    return tuned(tuning)
