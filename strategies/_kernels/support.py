"""How a kernel's author tells `kvcanary fuzz` what the kernel is for."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from hypothesis.errors import InvalidArgument

from kvcanary import validation

from .._bounds import listed
from .._forward.batch_case import BatchCase
from .batches import EDGES, PAGE_SIZES, Limits
from .case import PROBES, KernelCase, Probe, dtype_name

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
_ATTRIBUTE = "_kvcanary_support"
_DTYPES, _SHAPES = (torch.float16, torch.bfloat16), ((4, 2, 64), (2, 2, 128), (8, 1, 128))


@dataclass(frozen=True)
class Support:
    dtypes: tuple[tuple[str, str | None], ...]  # of the queries, and of the cache
    shapes: tuple[tuple[int, int, int, int | None], ...]  # as the fields of a `KernelCase`
    probes: tuple[Probe, ...]
    declared: frozenset[str]  # those of the lists that the kernel's author gave
    on_a_cpu: Limits
    on_a_gpu: Limits


def _dtypes(entry: Any) -> tuple[str, str | None]:
    if isinstance(entry, tuple | list) and len(entry) == 2:
        return dtype_name("each of dtypes", entry[0]), dtype_name("each of dtypes", entry[1])
    return dtype_name("each of dtypes", entry), None


def _shape(entry: Any) -> tuple[int, int, int, int | None]:
    if not isinstance(entry, tuple | list) or len(entry) not in (3, 4):
        raise validation.error(f"each of shapes must be (heads, kv_heads, head_dim[, latent_dim]), got {entry!r}")
    return entry[0], entry[1], entry[2], entry[3] if len(entry) == 4 else None


def supports(
    *,
    dtypes: Iterable[torch.dtype | tuple[torch.dtype, torch.dtype]] = _DTYPES,
    shapes: Iterable[tuple[int, ...]] = _SHAPES,
    probes: Iterable[Probe] = PROBES,
    max_requests: int | None = None,
    max_prefix_len: int | None = None,
    max_extend_len: int | None = None,
    page_sizes: Iterable[int] = PAGE_SIZES,
    edges: Iterable[int] = EDGES,
    windows: bool | Iterable[int] = True,
    padding: bool = True,
) -> Callable[[Kernel], Kernel]:
    """A decorator that tells `kvcanary fuzz --attention` and `--kv-write` which cases to give a kernel.

    A kernel without it gets the defaults. Draft trees, sinks, ALiBi and a soft cap need no declaring: a kernel gets
    them if it has the parameter that `check_attention` names for each. Bad arguments raise ValueError.

    Args:
        dtypes: Each is the type of the queries and the cache, or a pair of the two, as for an fp8 cache.
        shapes: Each is (heads, kv_heads, head_dim), or for MLA (heads, kv_heads, head_dim, latent_dim).
        probes: Those of `check_attention` to run. They are also its default for this kernel.
        max_requests, max_prefix_len, max_extend_len, page_sizes, edges, windows, padding: As for `attention_batches`.
    """
    given = {"dtypes": dtypes is not _DTYPES, "shapes": shapes is not _SHAPES}
    given |= {"page_sizes": page_sizes is not PAGE_SIZES, "windows": not isinstance(windows, bool)}
    try:
        lists = listed("page_sizes", page_sizes), listed("edges", edges)
        windows = windows if isinstance(windows, bool) else listed("windows", windows)
        bounds = (max_requests, max_prefix_len, max_extend_len)
        support = Support(
            tuple(map(_dtypes, listed("dtypes", dtypes))),
            tuple(map(_shape, listed("shapes", shapes))),
            tuple(listed("probes", probes)),
            frozenset(filter(given.get, given)),
            *(Limits.of(on_a_gpu, *bounds, *lists, windows, True, padding) for on_a_gpu in (False, True)),
        )
    except InvalidArgument as error:
        raise validation.error(str(error)) from None
    if not (support.dtypes and support.shapes):
        raise validation.error("dtypes and shapes must each hold at least one entry")
    for shape in support.shapes:
        case = KernelCase(BatchCase(()), *shape, probes=support.probes)
    for dtype, kv_dtype in support.dtypes:
        replace(case, dtype=dtype, kv_dtype=kv_dtype)

    def declare(kernel: Kernel) -> Kernel:
        setattr(kernel, _ATTRIBUTE, support)
        return kernel

    return declare


_DEFAULT: Support = getattr(supports()(lambda: None), _ATTRIBUTE)


def support_of(kernel: Callable[..., Any]) -> Support:
    declared = getattr(kernel, _ATTRIBUTE, None)
    return declared if isinstance(declared, Support) else _DEFAULT
