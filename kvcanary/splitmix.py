"""splitmix64, the hash behind chains and fingerprints: of a Python integer, a NumPy array and a tensor.

The kernels' form is `kernels.primitives.mix`.
"""

import numpy as np
import torch

WORD_MASK = (1 << 64) - 1
GOLDEN = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio
FIRST_FACTOR = 0xBF58476D1CE4E5B9
SECOND_FACTOR = 0x94D049BB133111EB


def signed(value: int) -> int:
    """The int64 with the same low 64 bits."""
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


def mix_int(value: int) -> int:
    """The result is unsigned."""
    x = (value + GOLDEN) & WORD_MASK
    x = (x ^ x >> 30) * FIRST_FACTOR & WORD_MASK
    x = (x ^ x >> 27) * SECOND_FACTOR & WORD_MASK
    return x ^ x >> 31


def mix_in_place(values: np.ndarray) -> np.ndarray:
    """Overwrite an array of uint64 with its hashes, and return it."""
    values += GOLDEN
    values ^= values >> 30
    values *= FIRST_FACTOR
    values ^= values >> 27
    values *= SECOND_FACTOR
    values ^= values >> 31
    return values


def mix(values: torch.Tensor) -> torch.Tensor:
    """Of int64 values, since torch has little arithmetic for uint64."""

    def fold(x: torch.Tensor, bits: int) -> torch.Tensor:
        shifted_without_sign = (x >> bits) & (WORD_MASK >> bits)
        return x ^ shifted_without_sign

    x = values + signed(GOLDEN)
    x = fold(x, 30) * signed(FIRST_FACTOR)
    x = fold(x, 27) * signed(SECOND_FACTOR)
    return fold(x, 31)
