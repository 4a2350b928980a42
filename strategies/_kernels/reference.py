"""Random inputs against attention in float32, for what the exact probes cannot see: the scale and the extras."""

import math

import numpy as np
import torch

from .bench import Bench
from .probes import by_kv_head, by_token, random_bits

# Exact in every fp8, and the scores' standard deviation.
_QUERY = 1.5
# Low enough to bend most scores.
_CAP = 2.0


def tolerance(bench: Bench) -> float:
    """Room for scores that are rounded to the queries' type, and weights that are rounded to the cache's."""
    case = bench.case
    weights = torch.finfo(case.cache_type).eps if case.kv_dtype not in (None, case.dtype) else 0
    return max(0.02, 8 * torch.finfo(case.query_type).eps) + weights


def relative_errors(bench: Bench, rng: np.random.Generator) -> torch.Tensor:
    """For each real token and head, the size of the error over the size that the output should have.

    Both shrink alike as a request grows, so the ratio does not go blind with length, as a fixed tolerance does.
    """
    case = bench.case
    q = (random_bits(bench, rng, bench.num_tokens, case.heads, case.head_dim) * 2 - 1) * _QUERY
    k = random_bits(bench, rng, bench.num_slots, case.kv_heads, case.head_dim) * 2 - 1
    v = k[..., : case.latent_dim] if case.latent_dim else random_bits(bench, rng, *k.shape) * 2 - 1
    sinks = bench.tensor(rng.integers(-4, 13, case.heads).astype(np.float32) / 4)
    # A sink shows only if it weighs about as much as all the keys, so half of them grow with the longest request.
    sinks[::2] += round(math.log(max(min(len(each.slots), each.window) for each in bench.readers)))
    slopes = bench.tensor(0.5 ** rng.integers(2, 9, case.heads).astype(np.float32)).float()
    out = bench.launch(q, k, v, extras={"sinks": sinks, "alibi_slopes": slopes, "soft_cap": _CAP})
    errors = []
    for block in bench.blocks():
        queries = by_kv_head(bench, q[block.tokens].float())
        scores = torch.einsum("htgd,nhd->htgn", queries, k[block.slots].float()) * case.head_dim**-0.5
        if "soft_cap" in case.extras:
            scores = _CAP * (scores / _CAP).tanh()
        if "alibi_slopes" in case.extras:
            scores -= by_kv_head(bench, slopes[None, :, None]) * block.distance[:, None]
        scores.masked_fill_(~block.visible[:, None], -torch.inf)
        if "sinks" in case.extras:
            scores = torch.cat([scores, by_kv_head(bench, sinks[None, :, None]).expand(*scores.shape[:-1], 1)], -1)
        weights = scores.softmax(-1)
        wanted = torch.einsum("htgn,nhd->htgd", weights[..., : len(block.slots)], v[block.slots].float())
        size = torch.maximum(weights.norm(dim=-1) * case.value_dim**0.5, wanted.norm(dim=-1))
        errors.append((out[block.tokens] - by_token(wanted)).norm(dim=-1) / by_token(size))
    return torch.cat(errors)
