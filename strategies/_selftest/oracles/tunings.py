"""The kernels' tunings under test. Triton is imported late, when its mode has been chosen."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from kvcanary.records import PIECE_WORDS

from ..._forward.built_step import BuiltStep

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


def tuned_for(step: BuiltStep, device: torch.device) -> AbstractContextManager[None]:
    """For the canary of `step`. Its case's `programs` size the fixed grids alike on any device."""
    from kvcanary.kernels.tuning import tuned

    tuning, programs = tuning_for(device, step.case.small_tiles), step.case.programs
    requests, used, views = step.healthy.requests, step.pool.used, step.pool.views + step.opaque_pool.views
    if programs is not None:
        tuning = replace(tuning, max_programs=programs, write_programs=programs)
        tuning = replace(tuning, verify_programs=programs, audit_programs=programs)
    if device.type != "cpu":
        return tuned(tuning)
    # Each tile takes a millisecond there, so what would be hundreds of them becomes a few large ones.
    if max((request.prefix_len + request.extend_len for request in requests), default=0) > _LONG:
        tuning = replace(tuning, write_tile=LARGE_TILE, carry_block=LARGE_TILE)
        tuning = replace(tuning, verify_tile=LARGE_TILE, slow_tile=LARGE_TILE)
    if len(requests) > _LONG:
        tuning = replace(tuning, plan_blocks=((LARGE_TILE, 4),), slow_tile=LARGE_TILE)
    slots = used.stop if used.stop <= 2 * _LONG + len(used) else len(used)
    if slots > _LONG:
        tuning = replace(tuning, slots_tile=LARGE_TILE)
    if views:
        words = min(max(tuning.kv_widths[0], *(view.row_bytes // 4 for view in views)), PIECE_WORDS)
        wanted = min(1 << (slots * words // _KV_TILES).bit_length(), _WIDEST_KV_TILE)
        tuning = replace(tuning, kv_tile_words=max(tuning.kv_tile_words, wanted))
        if sum(view.row_bytes for view in views) < tuning.part_pieces * 4 * PIECE_WORDS:
            tuning = replace(tuning, part_pieces=tuning.kv_batch + 1)  # so that the least long state has two parts
    if sum(each.nbytes for each in step.constants) > _WIDEST_KV_TILE:
        tuning = replace(tuning, constant_pieces=_KV_TILES)
    return tuned(tuning)
