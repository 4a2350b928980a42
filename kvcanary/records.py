"""The layout of a slot's record and the constants of its hashes: what both backends must agree on.

    hot[slot]  = (head, chain)           head = state << 62 | position << 32 | token mod 2^32
    cold[slot] = (fingerprint, writer)   writer = (step mod 2^40) << 20 | row + 1

A saved record is these four words, with the format version in bits 60 to 62 of the writer.
"""

import functools
from enum import IntEnum

import torch

from .splitmix import GOLDEN
from .splitmix import mix as mix
from .splitmix import signed as signed


class State(IntEnum):
    UNWRITTEN = 0
    LIVE = 1
    FREE = 2
    RESERVED = 3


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

# A fingerprint of 0 means that none was taken, so the sum starts elsewhere: all-zero KV is common.
FINGERPRINT_BASE = signed(GOLDEN)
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

# A recurrent state is too large to fingerprint whole on every forward, so a longer row than this is sampled.
WHOLE_ROW_BYTES = 16 << 10
# The sample has 64 runs for each 2 MiB. A run is what the GPU fetches for any one byte.
_SAMPLE_RUNS, _SAMPLE_SPAN_BYTES, _RUN_BYTES = 64, 2 << 20, 32


def piece_keys(view: int, pieces: torch.Tensor) -> torch.Tensor:
    return mix(((view + 1) << 32) + pieces) & TOKEN_MASK | 1


def lane_keys(lanes: torch.Tensor) -> torch.Tensor:
    return mix(lanes) | 1


def poison_words(row_bytes: int) -> int:
    """How many of a row's words are searched for poison: its whole runs, or all that a shorter row has."""
    words = row_bytes // 4
    return words if words < POISON_RUN else words - words % POISON_RUN


@functools.lru_cache(maxsize=64)
def sampled_elements(row_bytes: int, element_bytes: int) -> torch.Tensor | None:
    """The numbers of a state's sampled elements, or None for all of them. Each of many equal parts gives one run."""
    if row_bytes <= WHOLE_ROW_BYTES:
        return None
    num_runs, num_parts = row_bytes // _RUN_BYTES, _SAMPLE_RUNS * -(-row_bytes // _SAMPLE_SPAN_BYTES)
    part = torch.arange(num_parts, device="cpu")
    runs = part * num_runs // num_parts + mix(part) % (num_runs // num_parts)
    run_length = _RUN_BYTES // element_bytes
    return (runs[:, None] * run_length + torch.arange(run_length, device="cpu")).flatten()
