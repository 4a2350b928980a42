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
_QUANTISED_PRECISION = 2**-5
_TF32_PRECISION = 2**-10
_LARGEST_ERROR = 1e6  # stands for NaN and infinity


class Numerics(NamedTuple):
    """What decides how far rounding can move a model's KV.

    Attributes:
        dtype: The type that the model computes in.
        has_experts: Whether it routes tokens, or picks keys, so that a tiny change can make a token's KV jump.
        is_quantised: Whether its weights or activations are quantised. Scales may then depend on the batch.
    """

    dtype: torch.dtype
    has_experts: bool = False
    is_quantised: bool = False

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
    index: int  # among the tokens that were compared
    tokens: int  # how many of that layer's are over the limit
    error: float
    limit: float


def errors_between(found: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`[tokens, parts]`, from two sketches. `right` must be finite."""
    with np.errstate(all="ignore"):
        sizes = np.linalg.norm(right, axis=2)
        usual = np.maximum(sizes, np.median(sizes, axis=0))
        distances = np.linalg.norm(found - right, axis=2)
        errors = np.where(distances == 0, 0, distances / usual)
    return np.minimum(np.nan_to_num(errors, nan=_LARGEST_ERROR), _LARGEST_ERROR)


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
        self._rounding = max(numerics.precision, _QUANTISED_PRECISION if numerics.is_quantised else 0)
        self._storage = np.array([torch.finfo(part.dtype).eps for part in parts])
        # Only an embedding comes before the first layer. An encoder of images comes first, and is as deep as a model.
        self._is_first = (self._layers == 0) & (not has_media)
        self._may_jump = ~self._is_first & (numerics.has_experts or has_media)
        self._shortest_run = RUN if numerics.has_experts or has_media else _SHORTEST_RUN

    def limits(self, noise: Levels | None) -> Levels:
        """Infinity where a test does not apply. With no `noise`, these are the lowest that limits can be."""
        noise = noise or Levels(np.zeros(len(self._layers)), np.zeros(len(self._layers)))
        is_shallow = (self._layers < _SHALLOW_LAYERS) | (self._layers == self._layers.min())
        never = np.full(len(self._layers), np.inf)
        if self._is_state:
            least = np.where(is_shallow, _LEAST_FOR_A_STATE, _LEAST_FOR_A_DEEP_STATE)
            token = np.maximum(least, _TOKEN_MARGIN * noise.token)
            return Levels(np.where(self._may_jump, never, token), never)
        # Rounding adds up from layer to layer as a random walk does.
        least = _LEAST_FOR_A_RUN * self._rounding * np.sqrt(1 + self._layers) + self._storage
        least = np.where(self._may_jump, np.maximum(least, _LEAST_AFTER_A_JUMP), least)
        run = np.maximum(least, _RUN_MARGIN * noise.run)
        token = np.maximum(least * _TOKEN_MARGIN / _RUN_MARGIN, _TOKEN_MARGIN * noise.token)
        token = np.where(is_shallow & ~self._may_jump, token, never)
        # The first layer's limit is known in advance, so no fault in the reruns can raise it.
        first = _LEAST_IN_FIRST_LAYER * self._rounding + self._storage
        return Levels(np.where(self._is_first, first, token), np.where(self._is_first, first, run))

    def first_excess(self, errors: np.ndarray, bounds: Sequence[int], limits: Levels) -> Excess | None:
        """In the lowest layer that has one. `bounds` part the tokens by where their KV came from."""
        runs = runs_within(bounds, self._shortest_run)
        bad_runs = run_medians(errors, runs) > limits.run
        bad_tokens = errors > limits.token
        excesses = []
        for part in np.flatnonzero(bad_runs.any(0) | bad_tokens.any(0)):
            is_over = bad_tokens[:, part].copy()
            for number in np.flatnonzero(bad_runs[:, part]):
                is_over[runs[number]] |= errors[runs[number], part] > limits.run[part]
            index = int(is_over.argmax())
            limit = limits.token[part] if bad_tokens[index, part] else limits.run[part]
            excesses.append(
                Excess(int(self._layers[part]), index, int(is_over.sum()), float(errors[index, part]), float(limit))
            )
        return min(excesses, default=None)
