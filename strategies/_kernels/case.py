"""A batch, with all else that decides what a kernel is given for it."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch

from kvcanary import validation
from kvcanary.validation import bounded_field

from .._fields import at_most, check_types
from .._forward.batch_case import BatchCase

Probe = Literal["values", "keys", "poison", "far", "reference"]
Extra = Literal["sinks", "alibi_slopes", "soft_cap"]
PROBES: tuple[Probe, ...] = get_args(Probe)
EXTRAS: tuple[Extra, ...] = get_args(Extra)
COLOURS = 4  # how many different keys the probe `keys` has

_DTYPES = ("float16", "bfloat16", "float32")
_KV_DTYPES = (*_DTYPES, "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_MAX_ELEMENTS = 1 << 29  # of the queries, and of a cache
_MAX_TREE = 1 << 10


def dtype_name(name: str, dtype: torch.dtype) -> str:
    validation.instance(name, dtype, torch.dtype)
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class KernelCase:
    """What `check_attention` or `check_kv_write` was asked, as plain data. The former says what each field means."""

    batch: BatchCase
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 64
    latent_dim: int | None = None
    dtype: str = "float16"
    kv_dtype: str | None = None
    extras: tuple[Extra, ...] = at_most(len(EXTRAS), ())
    probes: tuple[Probe, ...] = at_most(len(PROBES), PROBES)

    def __post_init__(self) -> None:
        check_types(self)
        bounded_field("kv_heads", self.kv_heads, 1, 1024)
        bounded_field("heads", self.heads, 1, 1024)
        if self.heads % self.kv_heads:
            raise validation.error(f"heads must be a multiple of kv_heads={self.kv_heads}, got {self.heads}")
        bounded_field("head_dim", self.head_dim, 16, 4096)
        if self.latent_dim is not None:
            bounded_field("latent_dim", self.latent_dim, 8, self.head_dim - COLOURS)
        validation.choice("dtype", self.dtype, _DTYPES)
        validation.choice("kv_dtype", self.dtype if self.kv_dtype is None else self.kv_dtype, _KV_DTYPES)
        for extra in self.extras:
            validation.choice("each of extras", extra, EXTRAS)
        for probe in self.probes:
            validation.choice("each of probes", probe, PROBES)
        if not self.probes:
            raise validation.error(f"probes must be one or more of {', '.join(map(repr, PROBES))}")
        requests = self.batch.requests
        tokens = sum(each.extend_len for each in requests) + self.batch.trailing_padding
        elements = max(tokens * self.heads, self.batch._most_slots * self.kv_heads) * self.head_dim
        bounded_field("the number of elements in the queries or in a cache", elements, 0, _MAX_ELEMENTS)
        bounded_field("a draft tree's size", max((len(r.parents or ()) for r in requests), default=0), 0, _MAX_TREE)

    @property
    def query_type(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def cache_type(self) -> torch.dtype:
        return getattr(torch, self.kv_dtype or self.dtype)

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim


def has_trees(batch: BatchCase) -> bool:
    return any(request.parents and not request.padding for request in batch.requests)


def has_padding(batch: BatchCase) -> bool:
    return batch.trailing_padding > 0 or any(request.padding for request in batch.requests)
