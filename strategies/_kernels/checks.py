"""The two checks that users call in their own tests."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from kvcanary import validation
from kvcanary.configure import checked_device

from .. import _journal
from .._forward.batch_case import BatchCase
from .calling import takes
from .case import Extra, KernelCase, Probe, dtype_name, has_trees
from .reads import probe_attention
from .support import support_of
from .writes import probe_kv_write


def _names(name: str, values: Iterable[Any]) -> tuple[Any, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise validation.error(f"{name} must be a list, such as [{values!r}]")
    return tuple(values)


def _whole_case(kernel: Any, case: Any, dtype: Any, kv_dtype: Any, probes: Any, **fields: Any) -> KernelCase:
    if not callable(kernel):
        raise validation.error(f"kernel must be a function, got {type(kernel).__name__}")
    if isinstance(case, KernelCase):
        return case
    validation.instance("case", case, BatchCase)
    return KernelCase(
        case,
        dtype=dtype_name("dtype", dtype),
        kv_dtype=None if kv_dtype is None else dtype_name("kv_dtype", kv_dtype),
        probes=support_of(kernel).probes if probes is None else _names("probes", probes),
        **fields,
    )


def _run(probe: Callable[..., dict[str, str | None]], kernel: Any, case: KernelCase, device: Any) -> None:
    device = checked_device(device, ())
    with _journal.pinned(case):
        outcomes = probe(kernel, case, device)
    for name, reason in outcomes.items():
        if reason is not None:
            if len(outcomes) == 1:
                raise validation.error(f"the probe {name!r} cannot be run: {reason}")
            warnings.warn(f"kv-canary: the probe {name!r} was not run: {reason}", stacklevel=3)


def check_attention(
    kernel: Callable[..., torch.Tensor],
    case: BatchCase | KernelCase,
    *,
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 64,
    dtype: torch.dtype = torch.float16,
    kv_dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    latent_dim: int | None = None,
    extras: Iterable[Extra] = (),
    probes: Iterable[Probe] | None = None,
) -> None:
    """Raise AssertionError unless each query of a causal, paged attention kernel reads exactly the right slots.

    What the kernel raises is passed on. If Triton's interpreter cannot run it, that is a ValueError.

    Args:
        kernel: Called as `kernel(q, k_cache, v_cache, block_table, query_start_loc, seq_lens, window)`, and returns
            `[tokens, heads, dim]`. `q` has that shape too, and each cache is `[pages, page_size, kv_heads, dim]`.
            `window` counts the query itself, or is None. Scores are scaled by `head_dim ** -0.5`. With draft trees it
            also gets `parents=`: for each token, its parent among its request's new tokens, or -1.
        case: A `BatchCase`, as from `attention_batches`; one with no query checks nothing. Or a finding from
            `load_case`, which brings its own values of all the keywords but `device`.
        heads, kv_heads, head_dim: The shape. Neighbouring query heads share a KV head.
        dtype, kv_dtype: The type of the queries, and that of the caches if it differs. An fp8 cache has scales of 1.
        device: Where the tensors are.
        latent_dim: For MLA. `v_cache` is then a view of the first so many elements of each key.
        extras: Keywords that the kernel also gets: "sinks" and "alibi_slopes" are float32 `[heads]`, and "soft_cap"
            is a float.
        probes: Any of "values", "keys", "poison", "far" and "reference". The default is all, unless the kernel was
            given others with `supports`.
    """
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "latent_dim": latent_dim}
    whole = _whole_case(kernel, case, dtype, kv_dtype, probes, extras=_names("extras", extras), **shape)
    if has_trees(whole.batch) and not takes(kernel, "parents"):
        warnings.warn("kv-canary: the kernel has no parameter `parents`, so draft trees run as chains", stacklevel=2)
        chains = tuple(replace(request, parents=None) for request in whole.batch.requests)
        whole = replace(whole, batch=replace(whole.batch, requests=chains))
    _run(probe_attention, kernel, whole, device)


def check_kv_write(
    kernel: Callable[..., Any],
    case: BatchCase | KernelCase,
    *,
    kv_heads: int = 2,
    head_dim: int = 64,
    dtype: torch.dtype = torch.float16,
    kv_dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    probes: Iterable[Probe] | None = None,
) -> None:
    """Raise AssertionError unless a kernel stores each new token's K and V in its slot, and changes no other byte.

    Args:
        kernel: Called as `kernel(k, v, k_cache, v_cache, slot_mapping)`. `k` and `v` are `[tokens, kv_heads, dim]`.
            The slots are int64, and a padding token's is -1.
        case, kv_heads, head_dim, dtype, kv_dtype, device: As for `check_attention`.
        probes: As for `check_attention`. The write is always checked in a small cache, and with "far" in a huge one.
    """
    whole = _whole_case(kernel, case, dtype, kv_dtype, probes, heads=kv_heads, kv_heads=kv_heads, head_dim=head_dim)
    _run(probe_kv_write, kernel, whole, device)
