"""The checks that users call in their own tests, one for each kind of kernel."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from kvcanary import validation
from kvcanary.configure import checked_device

from .. import _journal
from .._forward.batch_case import BatchCase
from .attention.probes import AttentionProbes
from .batches import has_trees
from .calling import Kernel, requires, takes
from .case import Extra, KernelCase, dtype_name
from .kv_copy.case import CopyCase, PageOrder
from .kv_copy.probes import CopyProbes
from .kv_write.probes import WriteProbes
from .probe_names import CopyProbe, Probe, StateProbe
from .probing import Probes
from .state.case import StateKernelCase
from .state.probes import StateProbes
from .strides import Stride
from .support import support_of


def _as_tuple(name: str, values: Iterable[Any]) -> tuple[Any, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise validation.error(f"{name} must be a list, such as [{values!r}]")
    return tuple(values)


def _fields(
    kernel: Kernel, kind: type[Probes], probes: Any, strides: Any, **dtypes: torch.dtype | None
) -> dict[str, Any]:
    """Those that every kind of case has."""
    if probes is None:
        probes = support_of(kernel).probes_among(tuple(kind.FOLLOWS))
    names = {name: None if dtype is None else dtype_name(name, dtype) for name, dtype in dtypes.items()}
    return {"probes": _as_tuple("probes", probes), "strides": _as_tuple("strides", strides), **names}


def _run(kind: type[Probes], kernel: Kernel, case: Any, device: torch.device | str) -> None:
    if not callable(kernel):
        raise validation.error(f"kernel must be a function, got {type(kernel).__name__}")
    device = checked_device(device, ())
    with _journal.pinned(case):
        results = kind(kernel, case, device).run()
        if results.failures:
            lines = [f"{failure}{failure.diagnosis()}" for failure in results.failures]
            raise AssertionError("\n".join(lines)) from results.error
    if results.error:
        raise results.error
    for name, reason in results.not_run.items():
        if not results.passed or case.probes == (name,):
            raise validation.error(f"the probe {name!r} cannot be run: {reason}")
        warnings.warn(f"kv-canary: the probe {name!r} was not run: {reason}", stacklevel=3)


def check_attention(
    kernel: Kernel,
    case: BatchCase | KernelCase,
    *,
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 64,
    dtype: torch.dtype = torch.float16,
    kv_dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    latent_dim: int | None = None,
    v_head_dim: int | None = None,
    strides: Iterable[Stride] = (),
    extras: Iterable[Extra] = (),
    causal: bool = True,
    chunk_size: int | None = None,
    top_k: int | None = None,
    probes: Iterable[Probe] | None = None,
) -> None:
    """Raise AssertionError unless each query of a paged attention kernel reads exactly the right slots.

    What the kernel raises is passed on. If Triton's interpreter cannot run it, that is a ValueError.

    Args:
        kernel: Called as `kernel(q, k_cache, v_cache, block_table, query_start_loc, seq_lens, window)`. It returns
            `[tokens, heads, dim]`, or a pair of that and the log-sum-exp, and changes no argument. `q` has that shape
            too, and each cache is `[pages, page_size, kv_heads, dim]`. `window` counts the query itself, or is None.
            If it has the parameters, it also gets `parents` for draft trees; `softmax_scale`, which is otherwise
            `head_dim ** -0.5`; and the floats `k_scale` and `v_scale`, which an fp8 cache is multiplied by.
        case: A `BatchCase`, as from `attention_batches`; one with no query checks nothing. Or a finding from
            `load_case`, which brings its own values of all the keywords but `device`.
        heads, kv_heads, head_dim: The shape. Neighbouring query heads share a KV head.
        dtype, kv_dtype: The type of the queries, and that of the caches if it differs.
        device: Where the tensors are.
        latent_dim: For MLA. `v_cache` is then a view of the first so many elements of each key.
        v_head_dim: The size of V's heads, if it differs from K's.
        strides: Any of those that `supports` lists. With none, every argument is contiguous.
        extras: Keywords that the kernel also gets: "sinks" and "alibi_slopes" are float32 `[heads]`, and "soft_cap"
            is a float.
        causal: With False, which the kernel also gets, every query reads all of its request.
        chunk_size: The kernel also gets it, and a query reads back only to the last multiple of it.
        top_k: The kernel also gets `top_k_slots`, int32 `[tokens, top_k]`: the slots that each query reads, with -1
            for a hole. A kernel that has no default for that parameter gets 128, unless you give another width.
        probes: Any of "values", "keys", "poison", "far", "reference" and "extreme". The default is all, unless the
            kernel was given others with `supports`.
    """
    if not isinstance(case, KernelCase):
        validation.instance("case", case, BatchCase)
        if top_k is None and requires(kernel, "top_k_slots"):
            top_k = support_of(kernel).top_k[0]
        case = KernelCase(
            case,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            latent_dim=latent_dim,
            v_head_dim=v_head_dim,
            extras=_as_tuple("extras", extras),
            causal=causal,
            chunk_size=chunk_size,
            top_k=top_k,
            **_fields(kernel, AttentionProbes, probes, strides, dtype=dtype, kv_dtype=kv_dtype),
        )
    if has_trees(case.batch) and not takes(kernel, "parents"):
        warnings.warn("kv-canary: the kernel has no parameter `parents`, so draft trees run as chains", stacklevel=2)
        chains = tuple(replace(request, parents=None) for request in case.batch.requests)
        case = replace(case, batch=replace(case.batch, requests=chains))
    _run(AttentionProbes, kernel, case, device)


def check_kv_write(
    kernel: Kernel,
    case: BatchCase | KernelCase,
    *,
    kv_heads: int = 2,
    head_dim: int = 64,
    dtype: torch.dtype = torch.float16,
    kv_dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    v_head_dim: int | None = None,
    strides: Iterable[Stride] = (),
    probes: Iterable[Probe] | None = None,
) -> None:
    """Raise AssertionError unless a kernel stores each new token's K and V in its slot, and changes no other byte.

    Args:
        kernel: Called as `kernel(k, v, k_cache, v_cache, slot_mapping)`. `k` and `v` are `[tokens, kv_heads, dim]`.
            The slots are int64, and a padding token's is -1. If it has the parameters, it also gets `block_table`,
            `query_start_loc` and `seq_lens`; and the floats `k_scale` and `v_scale`, which it divides by for fp8.
        case, kv_heads, head_dim, dtype, kv_dtype, device, v_head_dim, strides: As for `check_attention`.
        probes: As for `check_attention`. The write is always checked in a small cache, with "far" in a huge one too,
            and with "extreme" on values up to the cache's range and past it.
    """
    if not isinstance(case, KernelCase):
        validation.instance("case", case, BatchCase)
        fields = _fields(kernel, WriteProbes, probes, strides, dtype=dtype, kv_dtype=kv_dtype)
        case = KernelCase(case, heads=kv_heads, kv_heads=kv_heads, head_dim=head_dim, v_head_dim=v_head_dim, **fields)
    _run(WriteProbes, kernel, case, device)


def check_kv_copy(
    kernel: Kernel,
    case: int | CopyCase,
    *,
    order: PageOrder = "scattered",
    page_size: int = 16,
    kv_heads: int = 2,
    head_dim: int = 64,
    dtype: torch.dtype = torch.float16,
    device: torch.device | str = "cpu",
    strides: Iterable[Stride] = (),
    probes: Iterable[CopyProbe] | None = None,
    seed: int = 0,
) -> None:
    """Raise AssertionError unless a kernel copies whole pages from one cache to another, and changes no other byte.

    Args:
        kernel: Called as `kernel(source, destination, source_pages, destination_pages)`. Each cache is
            `[pages, page_size, kv_heads, head_dim]`. The lists are int64, and no destination page comes twice.
        case: How many pages to copy. Or a finding from `load_case`, as for `check_attention`.
        order: "scattered" pages; "runs" of neighbours, which break at different places in the two lists; or
            "repeats", in which a source page may come several times.
        page_size, kv_heads, head_dim, dtype, device: Those of the caches.
        strides: Any of those that `supports` lists. The source is laid out as K would be, and the destination as V.
        probes: The copy is always checked in small caches, and with "far" in huge ones too.
        seed: Of the pages and their bytes.
    """
    if not isinstance(case, CopyCase):
        fields = _fields(kernel, CopyProbes, probes, strides, dtype=dtype)
        case = CopyCase(validation.integer("case", case), order, page_size, kv_heads, head_dim, seed=seed, **fields)
    _run(CopyProbes, kernel, case, device)


def check_state(
    kernel: Kernel,
    case: BatchCase | StateKernelCase,
    *,
    shape: Iterable[int] | None = None,
    dtype: torch.dtype = torch.float16,
    state_dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    strides: Iterable[Stride] = (),
    probes: Iterable[StateProbe] | None = None,
) -> None:
    """Raise AssertionError unless a convolution or a scan gives each sequence one result, however it is run.

    The result must not depend on how a sequence is cut into chunks, on its slot, its neighbours or the strides, or on
    what its slot held if it has no state. No other slot may change.

    Args:
        kernel: Called as `kernel(x, states, state_slots, query_start_loc, has_state)`, with `x` as `[tokens, width]`.
            It updates `states`, which is `[slots, *state_shape]`, in place, and returns a row for each token. The
            slots are int32, and -1 is a padding row's. `has_state` is false for a sequence that begins here.
        case: A `BatchCase`, as from `attention_batches`, in which a request with a prefix has a state. Or a finding
            from `load_case`, as for `check_attention`.
        shape: (width, *state_shape). The default is the first that the kernel was given with `supports`.
        dtype, state_dtype: The type of `x`, and that of the states if it differs.
        device: Where the tensors are.
        strides: Any of "padded", "transposed", "fused" and "sliced table".
        probes: Any of "neighbours", "slots", "fresh", "chunks", "poison", "far" and "extreme". The default is all,
            unless the kernel was given others with `supports`.
    """
    if not isinstance(case, StateKernelCase):
        validation.instance("case", case, BatchCase)
        if shape is None and (shape := next(iter(support_of(kernel).shapes or ()), None)) is None:
            raise validation.error("give shape=(width, *state_shape), here or in the kernel's @supports(shapes=...)")
        fields = _fields(kernel, StateProbes, probes, strides, dtype=dtype, state_dtype=state_dtype)
        case = StateKernelCase(case, _as_tuple("shape", shape), **fields)
    _run(StateProbes, kernel, case, device)
