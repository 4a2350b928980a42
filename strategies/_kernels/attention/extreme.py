"""Scores and values far outside the usual range.

At such scores a rounding error decides between equal keys, so the output is held only to what any weights would give.
V's elements take turns at three jobs: one is the same in every slot, one says which of two sizes the slot's key has,
and one marks the slots at the edges of the mask.
"""

from typing import NamedTuple

import numpy as np
import torch

from .bench import Bench, Scoring
from .coding import AMPLITUDE, edge_slots, orthogonal_keys, power_of_two, sees

# The larger key, and the largest query. They fit every fp8.
_LARGEST = 128.0
# Past where exp overflows; where tanh by exp does, under a cap; and past fp16's range and the usual finite masks.
_SCORES = (128, 6000, 70000)
_NO_SINK = -1e7
_ROOM = 0.4


class ExtremeResult(NamedTuple):
    """Each is [tokens, heads]."""

    scores: torch.Tensor  # of the larger key
    wrong_total: torch.Tensor
    wrong_winner: torch.Tensor
    leaked: torch.Tensor

    @property
    def wrong(self) -> torch.Tensor:
        return self.wrong_total | self.wrong_winner | self.leaked


def huge_value(bench: Bench) -> float:
    """A few of them overflow fp16, and one does if the case has no such type."""
    most = min(torch.finfo(dtype).max for dtype in (bench.case.query_type, bench.case.cache_type))
    return next(value for value in (2.0**20, 2.0**14, AMPLITUDE) if 1.5 * value < most)


def run_extreme(bench: Bench, rng: np.random.Generator, value: float) -> ExtremeResult:
    case, (palette, unit) = bench.case, orthogonal_keys(bench)
    sizes = [min(_LARGEST, power_of_two(score / unit / _LARGEST)) for score in _SCORES]
    gains = bench.tensor(
        rng.choice(np.array([*sizes, *np.negative(sizes)], np.float32), (bench.num_tokens, case.heads))
    )
    at_an_edge = np.zeros(bench.num_slots, dtype=bool)
    at_an_edge[edge_slots(bench)] = True
    live, edge, larger = map(bench.tensor, (bench.live, at_an_edge, rng.integers(0, 2, bench.num_slots) > 0))

    keys = torch.where(larger, _LARGEST, _LARGEST / 2) * live
    k = (keys[:, None, None] * palette[0]).expand(-1, case.kv_heads, -1)
    jobs = torch.stack([live, larger & live, edge], -1).float() * value
    v = jobs.repeat(1, -(-case.value_dim // 3))[:, None, : case.value_dim].expand(-1, case.kv_heads, -1)
    out = bench.launch(gains[..., None] * palette[0], k, v, Scoring(sinks=_NO_SINK))
    totals, winners, edges = (out.values[..., job::3] / value for job in range(3))

    gains = gains[: bench.real_tokens]
    wrong_total = ~((totals - 1).abs() < _ROOM).all(-1)
    if out.log_sum_exp is not None:
        wrong_total |= ~out.log_sum_exp.isfinite()
    larger_wins = torch.where(gains > 0, sees(bench, larger)[:, None], ~sees(bench, ~larger)[:, None])
    wrong_winner = ~((winners - larger_wins[..., None].float()).abs() < _ROOM).all(-1)
    if "soft_cap" in case.extras:  # which brings both sizes to the same score
        wrong_winner = torch.zeros_like(wrong_winner)
    leaked = (edges != 0).any(-1) & ~sees(bench, edge)[:, None]
    return ExtremeResult(gains * unit * _LARGEST, wrong_total, wrong_winner, leaked)
