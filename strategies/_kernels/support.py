"""How a kernel's author tells `kvcanary fuzz` what the kernel is for."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar, get_args

import torch
from hypothesis.errors import InvalidArgument

from kvcanary import validation

from .._bounds import listed
from .batches import EDGES, MAX_TOKENS, PAGE_SIZES, ROW_EDGES, BatchLimits
from .calling import Kernel
from .case import CacheTypeName, dtype_name
from .probe_names import PROBES, STATE_PROBES
from .strides import STRIDES, Stride

Declared = TypeVar("Declared", bound=Kernel)
_ATTRIBUTE = "_kvcanary_support"
_LONGEST_PREFIX = 1 << 16  # which no 16-bit position holds


class TypePair(NamedTuple):
    tokens: str
    cache: str | None = None  # if it differs


@dataclass(frozen=True)
class Support:
    """The arguments of `supports`. None leaves the choice to the kind of kernel."""

    dtypes: tuple[TypePair, ...] | None
    shapes: tuple[tuple[Any, ...], ...] | None
    probes: tuple[str, ...] | None
    strides: tuple[Stride, ...]
    top_k: tuple[int, ...]
    slot_zero: bool
    short: BatchLimits  # what a CPU is mostly given
    long: BatchLimits
    longest_prefix: int  # of the one decode that is longer still

    def probes_among(self, known: tuple[Any, ...]) -> tuple[Any, ...]:
        """One declaration may serve kernels of several kinds."""
        chosen = tuple(name for name in known if self.probes is None or name in self.probes)
        return chosen or known[:1]


def _type_pair(entry: Any) -> TypePair:
    given = entry if isinstance(entry, tuple | list) and len(entry) == 2 else [entry]
    names = [dtype_name("each of dtypes", each) for each in given]
    for name in names:
        validation.choice("each of dtypes", name, get_args(CacheTypeName))
    return TypePair(*names)


def _shape(entry: Any) -> tuple[Any, ...]:
    """What the sizes mean depends on the kind of kernel, which checks them."""
    if not isinstance(entry, tuple | list) or len(entry) < 2:
        raise validation.error(f"each of shapes must be a tuple of sizes, such as (4, 2, 64), got {entry!r}")
    return tuple(entry)


def _entries(name: str, values: Iterable[Any], convert: Callable[[Any], Any]) -> tuple[Any, ...]:
    if not (entries := tuple(map(convert, listed(name, values)))):
        raise validation.error(f"{name} must hold at least one entry")
    return entries


def _one_of(name: str, known: Iterable[str]) -> Callable[[Any], Any]:
    def checked(value: Any) -> Any:
        validation.choice(f"each of {name}", value, dict.fromkeys(known))
        return value

    return checked


def supports(
    *,
    dtypes: Iterable[torch.dtype | tuple[torch.dtype, torch.dtype]] | None = None,
    shapes: Iterable[tuple[Any, ...]] | None = None,
    strides: bool | Iterable[Stride] = True,
    probes: Iterable[str] | None = None,
    max_requests: int | None = None,
    max_prefix_len: int | None = None,
    max_extend_len: int | None = None,
    page_sizes: Iterable[int] = PAGE_SIZES,
    edges: Iterable[int] = EDGES,
    windows: bool | Iterable[int] = True,
    padding: bool = True,
    empty_rows: bool | None = None,
    top_k: Iterable[int] = (128,),
    slot_zero: bool = True,
) -> Callable[[Declared], Declared]:
    """A decorator that tells `kvcanary fuzz` which cases to give a kernel. Without it, a kernel gets the defaults.

    What comes as a keyword, such as sinks or an fp8 cache's scales, needs no declaring: a kernel gets it if it has the
    parameter that `check_attention` names. Bad arguments raise ValueError.

    Args:
        dtypes: Each is the type of the tokens and the cache, or a pair of the two, as for an fp8 cache.
        shapes: Each is (heads, kv_heads, head_dim). For a narrower V, head_dim is a pair of K's and V's. For MLA it is
            (heads, kv_heads, head_dim, latent_dim). A write or a copy may leave out `heads`. A state kernel must
            declare (width, *state_shape).
        strides: False for contiguous arguments only, or a list of those other strides that the kernel takes:
            "interleaved", "packed", "hnd", "padded", "unequal", "transposed", "fused", "fused v", "fused heads" and
            "sliced table".
        probes: Those to run, which are then also the default of the kernel's `check_` function.
        max_requests: A bound on a batch's rows, which is 257 by default.
        max_prefix_len, max_extend_len, page_sizes, edges, windows, padding, empty_rows: As for `attention_batches`.
        top_k: The widths of `top_k_slots`, for a kernel that has that parameter.
        slot_zero: False for a state kernel that takes slot 0 for padding. No row then gets that slot.
    """
    try:
        batches: dict[str, Any] = {
            "max_requests": max_requests,
            "max_prefix_len": max_prefix_len,
            "max_extend_len": max_extend_len,
            "page_sizes": listed("page_sizes", page_sizes),
            "edges": listed("edges", edges),
            "windows": windows if isinstance(windows, bool) else listed("windows", windows),
            "padding": padding,
            "empty_rows": empty_rows,
        }
        short, long = BatchLimits.of(long=False, **batches), BatchLimits.of(long=True, **batches)
        if max_requests is None:
            short, long = _with_large_batches(short), _with_large_batches(long)
        if isinstance(strides, bool):
            strides = STRIDES if strides else ()
        support = Support(
            None if dtypes is None else _entries("dtypes", dtypes, _type_pair),
            None if shapes is None else _entries("shapes", shapes, _shape),
            None if probes is None else _entries("probes", probes, _one_of("probes", (*PROBES, *STATE_PROBES))),
            tuple(map(_one_of("strides", STRIDES), listed("strides", strides))),
            _entries("top_k", top_k, lambda width: validation.bounded("each of top_k", width, 1, 1 << 16)),
            validation.flag("slot_zero", slot_zero),
            short=short,
            long=long,
            longest_prefix=_LONGEST_PREFIX if max_prefix_len is None else max_prefix_len,
        )
    except InvalidArgument as error:
        raise validation.error(str(error)) from None

    def declare(kernel: Declared) -> Declared:
        setattr(kernel, _ATTRIBUTE, support)
        return kernel

    return declare


def _with_large_batches(limits: BatchLimits) -> BatchLimits:
    room = MAX_TOKENS // max((limits.total, *limits.windows))
    return replace(limits, rows=min(max(ROW_EDGES) + 1, room))


_DEFAULT: Support = getattr(supports()(lambda: None), _ATTRIBUTE)


def support_of(kernel: Kernel) -> Support:
    declared = getattr(kernel, _ATTRIBUTE, None)
    return declared if isinstance(declared, Support) else _DEFAULT
