"""The case that attention and KV-write kernels share: a batch, with all else that decides what they are given."""

from dataclasses import dataclass
from typing import Annotated, Literal, get_args

import torch
from pydantic import Field

from kvcanary import validation
from kvcanary.kernel_kinds import ATTENTION, KV_WRITE

from .._fields import Checked
from .._forward.batch_case import BatchCase
from .._saved.registry import saved_as
from .probe_names import PROBES, Probe
from .strides import Strides, check_strides

Extra = Literal["sinks", "alibi_slopes", "soft_cap"]
FloatName = Literal["float16", "bfloat16", "float32"]
CacheTypeName = Literal[FloatName, "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
Heads = Annotated[int, Field(ge=1, le=1024)]
HeadSize = Annotated[int, Field(ge=16, le=4096)]

EXTRAS: tuple[Extra, ...] = get_args(Extra)
COLOURS = 4  # how many different keys the probe `keys` has
MAX_ELEMENTS = 1 << 29  # of any one argument
_MAX_TREE = 1 << 10


def dtype_name(name: str, dtype: torch.dtype) -> str:
    validation.instance(name, dtype, torch.dtype)
    return str(dtype).removeprefix("torch.")


def count_tokens(batch: BatchCase) -> int:
    return sum(each.extend_len for each in batch.requests) + batch.trailing_padding


@saved_as(ATTENTION.property_name, KV_WRITE.property_name)
@dataclass(frozen=True)
class KernelCase(Checked):
    """What `check_attention` or `check_kv_write` was asked, as plain data. The former says what each field means."""

    batch: BatchCase
    heads: Heads = 4
    kv_heads: Heads = 2
    head_dim: HeadSize = 64
    latent_dim: int | None = None
    dtype: FloatName = "float16"
    kv_dtype: CacheTypeName | None = None
    extras: Annotated[tuple[Extra, ...], Field(max_length=len(EXTRAS))] = ()
    probes: Annotated[tuple[Probe, ...], Field(min_length=1, max_length=len(PROBES))] = PROBES
    v_head_dim: HeadSize | None = None
    strides: Strides = ()
    causal: bool = True
    chunk_size: Annotated[int, Field(ge=1, le=1 << 21)] | None = None
    top_k: Annotated[int, Field(ge=1, le=1 << 16)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_strides(self.strides)
        if self.heads % self.kv_heads:
            raise validation.error(f"heads must be a multiple of kv_heads={self.kv_heads}, got {self.heads}")
        if self.latent_dim is not None:
            validation.bounded("latent_dim", self.latent_dim, 8, self.head_dim - COLOURS)
            if self.v_head_dim is not None:
                raise validation.error("give only one of latent_dim and v_head_dim")
        self._check_mask()
        batch = self.batch
        slots = (
            sum(each.prefix_len + each.extend_len + batch.page_size for each in batch.requests) + 3 * batch.page_size
        )
        elements = max(count_tokens(batch) * self.heads, slots * self.kv_heads) * max(self.head_dim, self.value_dim)
        validation.bounded("the number of elements in the queries or in a cache", elements, 0, MAX_ELEMENTS)
        validation.bounded("the number of tokens times top_k", count_tokens(batch) * (self.top_k or 0), 0, MAX_ELEMENTS)

    def _check_mask(self) -> None:
        largest_tree = max((len(each.parents or ()) for each in self.batch.requests), default=0)
        validation.bounded("a draft tree's size", largest_tree, 0, _MAX_TREE)
        if (self.chunk_size is not None) + (not self.causal) + (self.batch.sliding_window is not None) > 1:
            raise validation.error("give only one of chunk_size, causal=False and a sliding window")
        if largest_tree and not self.allows_trees:
            raise validation.error("a draft tree cannot come with chunk_size, causal=False or top_k")

    @property
    def allows_trees(self) -> bool:
        return self.causal and not self.chunk_size and not self.top_k

    @property
    def seed(self) -> int:
        return self.batch.seed

    @property
    def query_type(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def cache_type(self) -> torch.dtype:
        return getattr(torch, self.kv_dtype or self.dtype)

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.v_head_dim or self.head_dim

    @property
    def page_shape(self) -> tuple[int, int, int]:
        return self.batch.page_size, self.kv_heads, self.head_dim
