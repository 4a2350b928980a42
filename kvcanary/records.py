"""The layout of a slot's record and the constants of its hashes: what both backends must agree on.

    hot[slot]  = (head, chain)           head = state << 62 | position << 32 | token mod 2^32
    cold[slot] = (fingerprint, writer)   writer = (step mod 2^40) << 20 | row + 1

A saved record is these four words, with the format version in bits 60 to 62 of the writer.
"""

from enum import IntEnum

import torch


class State(IntEnum):
    UNWRITTEN = 0
    LIVE = 1
    FREE = 2
    RESERVED = 3


def signed(value: int) -> int:
    """The int64 with the same low 64 bits."""
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


def blank_head(state: State) -> int:
    return signed(state << STATE_SHIFT)


STATE_SHIFT = 62
CONTENT_MASK = (1 << STATE_SHIFT) - 1
TOKEN_MASK = (1 << 32) - 1
MAX_POSITIONS = 1 << 30
MAX_SLOTS = (1 << 31) - 1

ROW_BITS = 20
ROW_MASK = (1 << ROW_BITS) - 1  # also the row field of a writer whose row does not fit; 0 is no writer
STEP_MASK = (1 << 40) - 1
VERSION_SHIFT = 60
WRITER_MASK = (1 << VERSION_SHIFT) - 1
FORMAT_VERSION = 1
# The top bit of a writer, in the pool too: the record is a recurrent state's, and its fingerprint is of a sample.
SAMPLED = -(1 << 63)
RECORD_WORDS = 4

# Findings about slots outside a batch are grouped by their writer's row, modulo this.
WRITER_GROUPS = 256

# splitmix64
GOLDEN = signed(0x9E3779B97F4A7C15)
MIX_FIRST = signed(0xBF58476D1CE4E5B9)
MIX_SECOND = signed(0x94D049BB133111EB)

# A fingerprint of 0 means that none was taken, so the sum starts elsewhere: all-zero KV is common.
FINGERPRINT_BASE = GOLDEN
# A word's key is piece_key(view, word // PIECE_WORDS) * lane_key(word % PIECE_WORDS). A product of odd numbers is odd,
# and in this form the kernel needs one 32-bit multiplication a word and no hash.
PIECE_WORDS = 512

# A step checks this many pieces of the constants, and at least this many reserved slots, in rotation.
CONSTANT_PIECES, RESERVED_SLOTS = 512, 64
# The unwritten tails of larger pages than this are not searched for NaN.
MAX_TAIL_PAGE = 4096

# Finite and of modest size in every float type from fp8 to fp64: attention multiplies masked slots by zero.
POISON_WORD = 0x44C34542
# Any aligned run of this many poison words is a missing write. One word alone would match real KV too often.
POISON_RUN = 4


def mix(values: torch.Tensor) -> torch.Tensor:
    """splitmix64 of int64 values. Of a head's content, this is the token's link in the chain."""

    def fold(x: torch.Tensor, bits: int) -> torch.Tensor:
        return x ^ ((x >> bits) & ((1 << (64 - bits)) - 1))

    return fold(fold(fold(values + GOLDEN, 30) * MIX_FIRST, 27) * MIX_SECOND, 31)


def piece_keys(view: int, pieces: torch.Tensor) -> torch.Tensor:
    return mix(((view + 1) << 32) + pieces) & TOKEN_MASK | 1


def lane_keys(lanes: torch.Tensor) -> torch.Tensor:
    return mix(lanes) | 1


def poison_words(row_bytes: int) -> int:
    """How many of a row's words are searched for poison: its whole runs, or all that a shorter row has."""
    words = row_bytes // 4
    return words if words < POISON_RUN else words - words % POISON_RUN
