"""A model whose KV and output are known functions of the salt and the prefix.

It shares no arithmetic with the canary, so the two cannot be wrong in the same way.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvcanary.engine import Request

LAYERS = 4
KV_SHAPE = (2 * LAYERS, 2, 2)  # every layer's K, then every layer's V; heads; head size
SLOT_BYTES = 4 * int(np.prod(KV_SHAPE))

_WEIGHTS = np.random.PCG64(0).random_raw(SLOT_BYTES // 4).reshape(KV_SHAPE[0], 1, *KV_SHAPE[1:]) | np.uint64(1)
_ROUNDING = np.float32(0.25)

Values = NDArray[np.float32]  # [2 * LAYERS, tokens, heads, head size]


def first_state(salt: object) -> int:
    return zlib.crc32(repr(salt).encode())


def next_state(state: int, token: int, position: int) -> int:
    return hash((state, token, position))  # of integers, so the same in every process


def sample_tokens(request: Request, sample: int, length: int, vocab_size: int) -> list[int]:
    """The prompt, and what the model goes on to say."""
    seed = hash((*request.prompt, sample))
    return [*request.prompt, *(hash((seed, p)) % vocab_size for p in range(len(request.prompt), length))]


def kv_values(states: Sequence[int], round_up: bool = False) -> Values:
    """KV for tokens with these states. Like a real model's, its last bits depend on the batch."""
    mixed = np.array(states, dtype=np.int64).view(np.uint64)[:, None, None] * _WEIGHTS
    return (mixed >> np.uint64(48)).astype(np.float32) + _ROUNDING * round_up


def same_bits(left: Values, right: Values) -> NDArray[np.bool_]:
    """For each token, whether all of its KV is the same."""
    return np.asarray((left.view(np.int32) == right.view(np.int32)).all(axis=(0, 2, 3)))


def is_right(found: Values, states: Sequence[int]) -> NDArray[np.bool_]:
    """For each token, whether `found` is exactly what the model writes for it, in either rounding."""
    exact = kv_values(states)
    return same_bits(found, exact) | same_bits(found, exact + _ROUNDING)
