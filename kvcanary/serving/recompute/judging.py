"""Decides whether two sketches of the same tokens differ by more than rounding explains.

An error is the distance between two versions of one part of a token's KV, as a share of that part's usual size. In a
deep layer one token's error means nothing, since rounding can flip an attention head or an expert. So there are two
tests: of the median over each run of tokens, in every layer; and of single tokens, in the first layers alone.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from .sketches import Part

RUN = 16  # tokens
_SHORTEST_RUN = 4
_SHALLOW_LAYERS = 4

# A limit is this many times the noise that was measured.
_RUN_MARGIN, _TOKEN_MARGIN = 4, 10
# No limit is lower than these, whatever was measured. The first two are in units of the model's rounding.
_LEAST_IN_FIRST_LAYER, _LEAST_FOR_A_RUN = 4, 2
_LEAST_FOR_A_STATE, _LEAST_FOR_A_DEEP_STATE, _LEAST_AFTER_A_JUMP = 0.25, 0.5, 0.25
# A page of zeros has an error of 1, and a foreign one of about 1.4. An error of this size counts even where tokens may
# jump, if most of a short run or most layers of a state have it. It also needs only these smaller margins.
_GROSS, _GROSS_RUN_MARGIN, _GROSS_TOKEN_MARGIN = 0.8, 2, 3
# Other requests' noise never excuses more than this. A request that is further off gets control runs of its own.
_MOST_EXCUSED = 0.5
# A fault that spoils the reruns too would pass for noise. So in the first layers, where rounding has had little time to
# grow, no noise excuses a run that is further off than the larger of these. The second is in units of rounding.
_MOST_IN_A_SHALLOW_LAYER, _MOST_ROUNDINGS_IN_A_SHALLOW_LAYER = 0.3, 32
_QUANTISED_PRECISION = 2**-5
_TF32_PRECISION = 2**-10
_LARGEST_ERROR = 1e6  # stands for NaN and infinity


class Numerics(NamedTuple):
    """What decides how far rounding can move a model's KV.

    Attributes:
        dtype: The type that the model computes in.
        has_experts: Whether it routes tokens, or picks keys, so that a tiny change can make a token's KV jump.
        is_quantised: Whether its weights or activations are quantised. Scales may then depend on the batch.
        has_scans: Whether it has recurrent layers other than plain convolutions. Such a layer normalises an output that
            may be close to 0, and so can magnify one token's rounding as a whole stack of attention layers does.
    """

    dtype: torch.dtype
    has_experts: bool = False
    is_quantised: bool = False
    has_scans: bool = False

    @property
    def precision(self) -> float:
        """The spacing of its numbers near 1. On a GPU, float32 products may be taken in TF32."""
        return max(torch.finfo(self.dtype).eps, _TF32_PRECISION)


class Levels(NamedTuple):
    """An error for each part: of one token, and of the median of a run. Either measured noise, or limits."""

    token: np.ndarray
    run: np.ndarray


class Excess(NamedTuple):
    """Where errors first pass their limit."""

    layer: int
    offset: int  # among the tokens that were compared
    tokens: int  # how many of that layer's are over the limit
    error: float
    limit: float


def errors_between(found: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`[tokens, parts]`, from two sketches. `right` must be finite."""
    with np.errstate(all="ignore"):
        sizes, distances = _lengths(right), _lengths(found - right)
        usual = np.maximum(sizes, np.median(sizes, axis=0))
        errors = np.where(distances == 0, 0, distances / usual)
    return np.minimum(np.nan_to_num(errors, nan=_LARGEST_ERROR), _LARGEST_ERROR)


def _lengths(sketch: np.ndarray) -> np.ndarray:
    """Over so short an axis, `np.linalg.norm` takes several times as long."""
    return np.sqrt(np.einsum("tpw,tpw->tp", sketch, sketch))


def runs_within(bounds: Sequence[int], shortest: int) -> list[range]:
    """Runs that overlap by half, so that one lies mostly inside any page. None crosses one of `bounds`."""
    runs = []
    for start, end in pairwise(bounds):
        if end - start >= RUN:
            runs += [range(at, at + RUN) for at in (*range(start, end - RUN, RUN // 2), end - RUN)]
        elif end - start >= shortest:
            runs.append(range(start, end))
    return runs


def run_medians(errors: np.ndarray, runs: Sequence[range]) -> np.ndarray:
    """`[runs, parts]`. Of an even number of errors it takes the lower middle one, so most must be over a limit."""
    medians = np.zeros((len(runs), errors.shape[1]), dtype=errors.dtype)
    for length in {len(run) for run in runs}:
        alike = [number for number, run in enumerate(runs) if len(run) == length]
        tokens = np.array([runs[number].start for number in alike])[:, None] + np.arange(length)
        medians[alike] = np.sort(errors[tokens], axis=1)[:, (length - 1) // 2]
    return medians


def noise_in(errors: np.ndarray) -> Levels:
    """The worst of the errors between two runs that differ only by rounding."""
    return Levels(errors.max(0), run_medians(errors, runs_within([0, len(errors)], shortest=1)).max(0))


class Judge:
    """The tests for one layer group of one request."""

    def __init__(self, parts: Sequence[Part], numerics: Numerics, is_state: bool, has_media: bool) -> None:
        self._layers = np.array([part.layer for part in parts])
        self._is_state = is_state
        if numerics.has_scans:
            is_early = self._layers == 0
        else:
            is_early = (self._layers < _SHALLOW_LAYERS) | (self._layers == self._layers.min())
        self._is_shallow = is_early & ~np.array([part.is_deep for part in parts])
        self._rounding = max(numerics.precision, _QUANTISED_PRECISION if numerics.is_quantised else 0)
        self._storage = np.array([torch.finfo(part.dtype).eps for part in parts])
        # Only an embedding comes before the first layer. An encoder of images comes first, and is as deep as a model.
        self._is_first = (self._layers == 0) & (not has_media)
        self._may_jump = ~self._is_first & (numerics.has_experts or has_media)
        coarsest = max(self._rounding, self._storage.max())
        most = max(_MOST_IN_A_SHALLOW_LAYER, _MOST_ROUNDINGS_IN_A_SHALLOW_LAYER * coarsest)
        has_little_before_it = self._is_shallow & (self._layers < _SHALLOW_LAYERS) & (not has_media)
        self._most_for_a_run = np.where(has_little_before_it, most, np.inf)

    def limits(self, noise: Levels | None, is_own: bool) -> Levels:
        """Infinity where a test does not apply. `is_own` says that the noise was measured on this very request."""
        noise = noise or Levels(np.zeros(len(self._layers)), np.zeros(len(self._layers)))
        run = np.minimum(_RUN_MARGIN * noise.run, np.maximum(_GROSS, _GROSS_RUN_MARGIN * noise.run))
        token = np.minimum(_TOKEN_MARGIN * noise.token, np.maximum(_GROSS, _GROSS_TOKEN_MARGIN * noise.token))
        run = np.minimum(run, self._most_for_a_run)
        if not is_own:
            run, token = np.minimum(run, _MOST_EXCUSED), np.minimum(token, _MOST_EXCUSED)
        is_shallow, never = self._is_shallow, np.full(len(self._layers), np.inf)
        if self._is_state:
            least = np.where(is_shallow, _LEAST_FOR_A_STATE, _LEAST_FOR_A_DEEP_STATE)
            return Levels(np.maximum(np.where(self._may_jump, _GROSS, least), token), never)
        # Rounding adds up from layer to layer as a random walk does.
        least = _LEAST_FOR_A_RUN * self._rounding * np.sqrt(1 + self._layers) + self._storage
        least = np.where(self._may_jump, np.maximum(least, _LEAST_AFTER_A_JUMP), least)
        token = np.where(is_shallow & ~self._may_jump, np.maximum(least * _TOKEN_MARGIN / _RUN_MARGIN, token), never)
        # The first layer's limit is known in advance, so no fault in the reruns can raise it.
        first = _LEAST_IN_FIRST_LAYER * self._rounding + self._storage
        return Levels(np.where(self._is_first, first, token), np.where(self._is_first, first, np.maximum(least, run)))

    def is_far_off(self, errors: np.ndarray, bounds: Sequence[int]) -> bool:
        """Whether KV is too far off to be called right, however much the reruns differ."""
        one_token_counts = self._is_state | ((self._most_for_a_run < _GROSS) & ~self._may_jump)
        limits = Levels(np.where(one_token_counts, _GROSS, np.inf), np.full(len(self._layers), _MOST_EXCUSED))
        return self.first_excess(errors, bounds, limits) is not None

    def first_excess(self, errors: np.ndarray, bounds: Sequence[int], limits: Levels) -> Excess | None:
        """In the lowest layer that has one. `bounds` part the tokens by where their KV came from."""
        runs = runs_within(bounds, _SHORTEST_RUN)
        is_short = np.array([len(run) < RUN for run in runs], dtype=bool)[:, None]
        # One token that jumps can take the next few with it, and those are most of a short run.
        needs_gross_error = is_short & (self._may_jump | ~self._is_shallow)
        run_limits = np.where(needs_gross_error, np.maximum(limits.run, _GROSS), limits.run)
        bad_runs = run_medians(errors, runs) > run_limits
        bad_tokens = errors > limits.token
        if self._is_state and 2 * bad_tokens[:, self._may_jump].sum() <= self._may_jump.sum():
            bad_tokens &= ~self._may_jump  # a jump spares the layers before it
        excesses, is_bad = [], bad_runs.any(0) | bad_tokens.any(0)
        lowest = self._layers[is_bad].min(initial=self._layers.max())
        for part in np.flatnonzero(is_bad & (self._layers == lowest)):
            passed = np.where(bad_tokens[:, part], limits.token[part], np.inf)  # the limit that each token is held to
            for number in np.flatnonzero(bad_runs[:, part]):
                passed[runs[number]] = np.minimum(passed[runs[number]], run_limits[number, part])
            is_over = errors[:, part] > passed
            index = int(is_over.argmax())
            layer, error = int(self._layers[part]), float(errors[index, part])
            excesses.append(Excess(layer, index, int(is_over.sum()), error, float(passed[index])))
        return min(excesses, default=None)
