"""Finds the layer of a violation, where that can be known."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import records
from ..backend import FINITE_DTYPES
from ..kv_view import KVView
from ..violations import Reason, Violation
from .adapter import PoolSpec

# Of each tensor's row. A recurrent state is longer, but only a sample of it, which is not, has a fingerprint.
_MOST_WORDS = 1 << 14


class DamageSite(NamedTuple):
    layers: tuple[int, ...] = ()  # it is one of these. Layer groups that share their memory leave a choice
    change: str | None = None  # "one bit" or "one word", if no more of the slot has changed


def locate(pool: PoolSpec | None, violation: Violation) -> DamageSite:
    """For NaN and for poison this reads the slot, and so waits for the device."""
    if violation.layer is not None:
        return DamageSite((violation.layer,))
    if pool is None or not pool.kv or violation.slot is None or not 0 <= violation.slot < pool.num_slots:
        return DamageSite()
    view, change = None, None
    if violation.reason is Reason.KV_CHANGED and violation.expected is not None and violation.found is not None:
        view, change = _one_changed_word(pool.kv, violation.found - violation.expected)
    elif violation.reason in (Reason.NON_FINITE, Reason.KV_NOT_WRITTEN):
        is_spoiled = _has_non_finite if violation.reason is Reason.NON_FINITE else _has_poison
        spoiled = [number for number, each in enumerate(pool.kv) if is_spoiled(each, violation.slot)]
        view = min(spoiled, key=lambda number: [*pool.layers[number]] if pool.layers else [], default=None)
    return DamageSite(tuple(pool.layers[view]) if view is not None and pool.layers else (), change)


def _one_changed_word(kv: Sequence[KVView], difference: int) -> tuple[int | None, str | None]:
    """The number of the view in which one word's change explains the difference of two fingerprints, and its kind.

    A fingerprint is the sum of each 32-bit word times an odd key, modulo 2^64. So the difference, divided by the key
    of the word that changed, is that word's change. Divided by any other key, it is as small only once in 2^31 times.
    """
    by_lane = _inverses(records.lane_keys(torch.arange(records.PIECE_WORDS, device="cpu"))) * records.signed(difference)
    matches = []
    for number, view in enumerate(kv):
        words = min(-(-view.row_bytes // 4), _MOST_WORDS)
        pieces = torch.arange(-(-words // records.PIECE_WORDS), device="cpu")
        changes = (_inverses(records.piece_keys(number, pieces))[:, None] * by_lane).flatten()[:words]
        fits_a_word = (changes >= -records.TOKEN_MASK) & (changes <= records.TOKEN_MASK)
        matches += [(number, change) for change in changes[fits_a_word].tolist()]
    if len(matches) != 1:
        return None, None
    number, change = matches[0]
    return number, "one bit" if change.bit_count() == 1 else "one word"


def _inverses(keys: torch.Tensor) -> torch.Tensor:
    return torch.tensor([records.signed(pow(key, -1, 1 << 64)) for key in keys.tolist()], device="cpu")


def _row(view: KVView, slot: int) -> torch.Tensor:
    return view.read(torch.tensor([slot], device=view.tensor.device)).cpu().flatten()


def _has_non_finite(view: KVView, slot: int) -> bool:
    return view.dtype in FINITE_DTYPES and not _row(view, slot).view(view.dtype).float().isfinite().all()


def _has_poison(view: KVView, slot: int) -> bool:
    run = records.POISON_WORD.to_bytes(4, "little") * min(records.POISON_RUN, max(1, view.row_bytes // 4))
    return run in _row(view, slot).view(torch.uint8).numpy().tobytes()
