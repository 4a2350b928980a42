"""Random inputs against attention in float32, for what the exact probes cannot see: the scales and the extras."""

import math
from typing import NamedTuple

import numpy as np
import torch

from ..calling import takes
from .bench import Bench, Scoring
from .coding import by_kv_head, by_token, random_bits

# Exact in every fp8, and about the scores' standard deviation.
_QUERY = 1.5
# Low enough to bend most scores.
_CAP = 2.0
_SOFTMAX_FACTOR = 0.55
# They have few digits, so that a kernel which scales K and V in a narrow type loses nothing.
_K_SCALE, _V_SCALE = 0.375, 2.5


class ReferenceErrors(NamedTuple):
    """For each real token and head."""

    # The size of the error over the size that the output should have. Both shrink alike as a request grows, so the
    # ratio does not go blind with length, as a fixed tolerance does.
    values: torch.Tensor
    log_sum_exp: torch.Tensor | None  # the plain difference


def score_tolerance(bench: Bench) -> float:
    """Room for scores that are rounded to the queries' type."""
    return max(0.02, 8 * torch.finfo(bench.case.query_type).eps)


def tolerance(bench: Bench) -> float:
    """Room also for weights that are rounded to the cache's type."""
    case = bench.case
    return score_tolerance(bench) + (0 if case.cache_type == case.query_type else torch.finfo(case.cache_type).eps)


def random_scoring(bench: Bench, rng: np.random.Generator) -> Scoring:
    case, kernel = bench.case, bench.launcher.kernel
    sinks = bench.tensor(rng.integers(-4, 13, case.heads).astype(np.float32) / 4)
    # A sink shows only if it weighs about as much as all the keys, so half of them grow with the longest request.
    sinks[::2] += round(math.log(max((reader.last - reader.first).max() + 1 for reader in bench.readers)))
    slopes = bench.tensor((0.5 ** rng.integers(2, 9, case.heads)).astype(np.float32))
    scales = Scoring().kv_scales
    if case.cache_type.itemsize == 1 and takes(kernel, *scales):
        scales = {"k_scale": _K_SCALE, "v_scale": _K_SCALE if case.latent_dim else _V_SCALE}
    return Scoring(sinks, slopes, _CAP, _SOFTMAX_FACTOR if takes(kernel, "softmax_scale") else 1.0, scales)


def reference_errors(bench: Bench, scoring: Scoring, rng: np.random.Generator) -> ReferenceErrors:
    case, factor = bench.case, scoring.softmax_factor * scoring.kv_scales["k_scale"]
    gain = _QUERY * 2.0 ** round(-math.log2(factor))
    q = (random_bits(bench, rng, bench.num_tokens, case.heads, case.head_dim) * 2 - 1) * gain
    k = random_bits(bench, rng, bench.num_slots, case.kv_heads, case.head_dim) * 2 - 1
    if case.latent_dim:
        v = k[..., : case.latent_dim]
    else:
        v = random_bits(bench, rng, bench.num_slots, case.kv_heads, case.value_dim) * 2 - 1
    out = bench.launch(q, k, v, scoring)
    found, errors, totals = out.values / scoring.kv_scales["v_scale"], [], []

    def per_head(values: torch.Tensor | float) -> torch.Tensor:
        return by_kv_head(bench, torch.as_tensor(values)[None, :, None])

    for block in bench.blocks():
        queries = by_kv_head(bench, q[block.tokens].float())
        scores = torch.einsum("htgd,nhd->htgn", queries, k[block.slots].float()) * (factor * case.head_dim**-0.5)
        if "soft_cap" in case.extras:
            scores = scoring.soft_cap * (scores / scoring.soft_cap).tanh()
        if "alibi_slopes" in case.extras:
            distance = (block.query_positions[:, None] - block.key_positions).abs()
            scores -= per_head(scoring.alibi_slopes) * distance[:, None]
        scores.masked_fill_(~block.visible[:, None], -torch.inf)
        if "sinks" in case.extras:
            scores = torch.cat([scores, per_head(scoring.sinks).expand(*scores.shape[:-1], 1)], -1)
        weights = scores.softmax(-1)
        wanted = torch.einsum("htgn,nhd->htgd", weights[..., : len(block.slots)], v[block.slots].float())
        size = torch.maximum(weights.norm(dim=-1) * case.value_dim**0.5, wanted.norm(dim=-1))
        errors.append((found[block.tokens] - by_token(wanted)).norm(dim=-1) / by_token(size))
        if out.log_sum_exp is not None:
            totals.append(by_token(scores.logsumexp(-1)))
    return ReferenceErrors(torch.cat(errors), None if out.log_sum_exp is None else out.log_sum_exp - torch.cat(totals))
