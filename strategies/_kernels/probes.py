"""Inputs for which attention's output says exactly which slots were read.

Each slot has a random vector of bits C, and holds V = C - C of the position before. Over any run of positions V then
sums to elements of -1, 0 or 1. So when n keys score alike, n times the output rounds to those integers in any float
type, and one position skipped, added or doubled moves about half of them by a whole 1.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from .bench import Bench, Reader
from .case import COLOURS

# V's unit. It fits every fp8, and over 2 ** 21 is still a normal fp16.
AMPLITUDE = 128.0
_KEY = 4.0
# The least size of a score. Equal keys lie this far below 0, so a key of zeros, as from a masked load, outweighs them
# all. A key of the colour that is asked for lies this far above the others, which then weigh nothing.
_EQUAL_SCORE, _MATCHING_SCORE = 16, 40


@dataclass(frozen=True, eq=False)
class Inputs:
    """A query must read the visible slots whose colour is the one that it asks for."""

    q: torch.Tensor
    k: torch.Tensor  # by slot
    v: torch.Tensor  # by slot, in units of AMPLITUDE
    colours: torch.Tensor  # [slots, kv_heads]
    asked: torch.Tensor  # [tokens, heads]


def random_bits(bench: Bench, rng: np.random.Generator, *shape: int) -> torch.Tensor:
    """As fp16. They come from the host, so that a case is the same on every device."""
    packed = bench.tensor(rng.integers(0, 256, (*shape[:-1], -(-shape[-1] // 8)), dtype=np.uint8))
    shifts = torch.arange(8, dtype=torch.uint8, device=bench.device)
    return ((packed[..., None] >> shifts) & 1).flatten(-2)[..., : shape[-1]].half().contiguous()


def _earlier_slots(reader: Reader, colours: np.ndarray, count: int) -> np.ndarray:
    """For each column and KV head, the slot of the nearest token before it that has its colour; or -1."""
    if count == 1 and not reader.parents:
        return np.append(-1, reader.slots[:-1])[:, None]
    own, prefix = colours[reader.slots], reader.prefix
    marked = np.where(own == np.arange(count)[:, None, None], np.arange(len(own), dtype=np.int32)[:, None], -1)
    # [colour, column + 1, head]: the last column of that colour, up to this one
    latest = np.maximum.accumulate(np.pad(marked, ((0, 0), (1, 0), (0, 0)), constant_values=-1), axis=1)
    before = np.arange(len(own))
    for node, parent in enumerate(reader.parents or ()):
        before[prefix + node] = prefix + parent + 1
        latest[:, prefix + node + 1] = np.maximum(latest[:, prefix + parent + 1], marked[:, prefix + node])
    return np.append(reader.slots, -1)[latest[own, before[:, None], np.arange(own.shape[1])]]


def _palette(bench: Bench, least_score: float) -> tuple[torch.Tensor, float]:
    """Orthogonal keys of 1 and -1, and the gain that gives a query that score. They keep clear of MLA's V."""
    case = bench.case
    first = case.latent_dim or 0
    width = (case.head_dim - first) // COLOURS * COLOURS
    palette = np.zeros((COLOURS, case.head_dim), dtype=np.float16)
    signs = [[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]
    palette[:, first : first + width] = np.tile(signs, width // COLOURS)
    return bench.tensor(palette), 2.0 ** math.ceil(math.log2(least_score * math.sqrt(case.head_dim) / width / _KEY))


def coded_inputs(bench: Bench, rng: np.random.Generator, count: int) -> Inputs:
    """With keys of `count` colours. V telescopes within each colour."""
    case, heads = bench.case, np.arange(bench.case.heads)
    colours = rng.integers(0, count, (bench.num_slots, case.kv_heads))
    earlier, asked = np.full(colours.shape, -1), np.zeros((bench.num_tokens, case.heads), dtype=np.int64)
    for reader in bench.readers:
        earlier[reader.slots] = _earlier_slots(reader, colours, count)
        # Each asks for the colour of some column that it sees. In a tree, that is one in the prefix or its own.
        own, newest = np.arange(reader.prefix, len(reader.slots))[:, None], reader.positions[reader.prefix :, None]
        column = rng.integers(np.maximum(0, newest - reader.window + 1), newest + 1, (len(own), case.heads))
        column = np.where(column < reader.prefix, column, own) if reader.parents else column
        asked[reader.tokens] = colours[reader.slots[column], heads // (case.heads // case.kv_heads)]
    code = random_bits(bench, rng, bench.num_slots + 1, case.kv_heads, case.value_dim)
    v = code[:-1] - code[bench.tensor(earlier), torch.arange(case.kv_heads, device=bench.device)]
    palette, gain = _palette(bench, _EQUAL_SCORE if count == 1 else _MATCHING_SCORE)
    cells, questions = bench.tensor(colours), bench.tensor(asked)
    k = palette[cells] * (_KEY if count > 1 else -_KEY * bench.tensor(bench.live)[:, None, None].half())
    return Inputs(palette[questions] * gain, k, v, cells, questions)


def by_kv_head(bench: Bench, values: torch.Tensor) -> torch.Tensor:
    """[tokens, heads, ...] as [kv_heads, tokens, heads of each, ...]."""
    return values.unflatten(1, (bench.case.kv_heads, -1)).transpose(0, 1)


def by_token(values: torch.Tensor) -> torch.Tensor:
    return values.transpose(0, 1).flatten(1, 2)


def exact_sums(bench: Bench, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    """For each real token and head: the sum of V over what it must read, and how many slots that is."""
    sums, counts = [], []
    for block in bench.blocks():
        asked = by_kv_head(bench, inputs.asked[block.tokens])
        due = ((asked[..., None] == inputs.colours[block.slots].T[:, None, None]) & block.visible[:, None]).float()
        sums.append(by_token(torch.einsum("htgn,nhd->htgd", due, inputs.v[block.slots].float())))
        counts.append(by_token(due.sum(-1, keepdim=True)))
    return torch.cat(sums), torch.cat(counts)
