"""Inputs for which attention's output says exactly which slots were read.

Each slot has a random vector of bits C, and holds V = C - C of the position before. Over any run of positions V then
sums to elements of -1, 0 or 1. So when n keys score alike, n times the output rounds to those integers in any float
type, and one position skipped, added or doubled moves about half of them by a whole 1.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..case import COLOURS
from .bench import Bench, Reader

# V's unit. It fits every fp8, and over 2 ** 21 is still a normal fp16.
AMPLITUDE = 128.0
_KEY, _MAX_GAIN = 4.0, 32.0
_LURE = 4.0  # times the matching score
# The least size of a score. Equal keys lie this far below 0, so a key of zeros, as from a masked load, outweighs them
# all. A key of the colour that is asked for lies this far above the others, which then weigh nothing.
_EQUAL_SCORE, _MATCHING_SCORE = 16, 40


@dataclass(frozen=True, eq=False)
class CodedInputs:
    """A query must read the visible slots whose colour is the one that it asks for."""

    q: torch.Tensor
    k: torch.Tensor  # by slot
    v: torch.Tensor  # by slot, in units of AMPLITUDE
    colours: torch.Tensor  # [slots, kv_heads]
    asked: torch.Tensor  # [tokens, heads]


class ExactSums(NamedTuple):
    """For each real token and head: the sum of V over what it must read, and how many slots that is."""

    sums: torch.Tensor
    counts: torch.Tensor


def random_bits(bench: Bench, rng: np.random.Generator, *shape: int) -> torch.Tensor:
    """As fp16. They come from the host, so that a case is the same on every device."""
    packed = bench.tensor(rng.integers(0, 256, (*shape[:-1], -(-shape[-1] // 8)), dtype=np.uint8))
    bits_of_bytes = bench.tensor(np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1).astype(np.float16))
    return torch.nn.functional.embedding(packed.int(), bits_of_bytes).flatten(-2)[..., : shape[-1]].contiguous()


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


def orthogonal_keys(bench: Bench) -> tuple[torch.Tensor, float]:
    """A key of 1 and -1 for each colour, and the score of one against itself. They keep clear of MLA's V."""
    case = bench.case
    first = case.latent_dim or 0
    width = (case.head_dim - first) // COLOURS * COLOURS
    palette = np.zeros((COLOURS, case.head_dim), dtype=np.float16)
    signs = [[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]
    palette[:, first : first + width] = np.tile(signs, width // COLOURS)
    return bench.tensor(palette), width / math.sqrt(case.head_dim)


def power_of_two(at_least: float) -> float:
    return 2.0 ** math.ceil(math.log2(at_least))


def edge_slots(bench: Bench) -> np.ndarray:
    """Those that a request's mask hides from some of its queries: its newest, and its oldest if a window passes it."""
    newest = [reader.slots[-1] for reader in bench.readers]
    oldest = [reader.slots[reader.start] for reader in bench.readers if reader.first.max() > reader.start]
    return np.array([*newest, *oldest])


def sees(bench: Bench, marked: torch.Tensor) -> torch.Tensor:
    """Whether each real token reads any of the `marked` slots."""
    return torch.cat([(block.visible & marked[block.slots]).any(1) for block in bench.blocks()])


def _telescoping_values(bench: Bench, rng: np.random.Generator, colours: np.ndarray, count: int) -> torch.Tensor:
    earlier, case = np.full(colours.shape, -1), bench.case
    for reader in bench.readers:
        earlier[reader.slots] = _earlier_slots(reader, colours, count)
    code = random_bits(bench, rng, bench.num_slots + 1, case.kv_heads, case.value_dim)
    return code[:-1] - code[bench.tensor(earlier), torch.arange(case.kv_heads, device=bench.device)]


def equal_keys(bench: Bench, rng: np.random.Generator) -> CodedInputs:
    """Every key that may be read has one colour, and every other key is 0."""
    case, (palette, unit) = bench.case, orthogonal_keys(bench)
    colours = np.zeros((bench.num_slots, case.kv_heads), dtype=np.int64)
    asked = torch.zeros(bench.num_tokens, case.heads, dtype=torch.int64, device=bench.device)
    q = (palette[0] * power_of_two(_EQUAL_SCORE / unit / _KEY)).expand(*asked.shape, -1)
    k = (palette[0] * -_KEY * bench.tensor(bench.live)[:, None, None]).expand(*colours.shape, -1)
    return CodedInputs(q, k, _telescoping_values(bench, rng, colours, 1), bench.tensor(colours), asked)


def coloured_keys(bench: Bench, rng: np.random.Generator) -> CodedInputs:
    """Keys of several colours. V telescopes within each.

    The last colour is a lure, which only the edge slots have. A query that may not read it scores it far above all
    else, so a maximum that is taken before the mask leaves its own keys no weight.
    """
    case, (palette, unit), lure = bench.case, orthogonal_keys(bench), COLOURS - 1
    colours = rng.integers(0, lure, (bench.num_slots, case.kv_heads))
    colours[edge_slots(bench)] = lure
    asked = np.zeros((bench.num_tokens, case.heads), dtype=np.int64)
    kv_head = np.arange(case.heads) // (case.heads // case.kv_heads)
    for reader in bench.readers:
        # Each head asks for the colour of some column that it sees. In a tree, that is one in the prefix or its own.
        column = rng.integers(reader.first[:, :1], reader.last[:, :1] + 1, (len(reader.first), case.heads))
        if reader.parents:
            column = np.where(column < reader.prefix, column, np.arange(reader.prefix, len(reader.slots))[:, None])
        asked[reader.tokens] = colours[reader.slots[column], kv_head]
    cells, questions = bench.tensor(colours), bench.tensor(asked)
    q = palette[questions]
    q[: bench.real_tokens] += _LURE * palette[lure] * ~sees(bench, cells[:, 0] == lure)[:, None, None]
    # The keys take as much of the score as keeps the queries within every fp8's range.
    gain = power_of_two(_MATCHING_SCORE / unit / _KEY)
    key = _KEY * max(1, gain / _MAX_GAIN)
    values = _telescoping_values(bench, rng, colours, COLOURS)
    return CodedInputs(q * min(gain, _MAX_GAIN), palette[cells] * key, values, cells, questions)


def by_kv_head(bench: Bench, values: torch.Tensor) -> torch.Tensor:
    """[tokens, heads, ...] as [kv_heads, tokens, heads of each, ...]."""
    return values.unflatten(1, (bench.case.kv_heads, -1)).transpose(0, 1)


def by_token(values: torch.Tensor) -> torch.Tensor:
    return values.transpose(0, 1).flatten(1, 2)


def exact_sums(bench: Bench, inputs: CodedInputs) -> ExactSums:
    sums, counts = [], []
    for block in bench.blocks():
        asked = by_kv_head(bench, inputs.asked[block.tokens])
        due = ((asked[..., None] == inputs.colours[block.slots].T[:, None, None]) & block.visible[:, None]).float()
        sums.append(by_token(torch.einsum("htgn,nhd->htgd", due, inputs.v[block.slots].float())))
        counts.append(by_token(due.sum(-1, keepdim=True)))
    return ExactSums(torch.cat(sums), torch.cat(counts))
