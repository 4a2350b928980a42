"""One call of a kernel that copies pages, as plain data."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field

from kvcanary import validation
from kvcanary.kernel_kinds import KV_COPY

from ..._fields import Checked
from ..._forward.batch_fields import MAX_PAGE_SIZE
from ..._saved.registry import saved_as
from ..case import MAX_ELEMENTS, CacheTypeName, Heads, HeadSize
from ..probe_names import COPY_PROBES, CopyProbe
from ..strides import Strides, check_strides

PageOrder = Literal["scattered", "runs", "repeats"]
MAX_COPIES = 1 << 17


@saved_as(KV_COPY.property_name)
@dataclass(frozen=True)
class CopyCase(Checked):
    """What `check_kv_copy` was asked. It says what each field means."""

    count: Annotated[int, Field(ge=1, le=MAX_COPIES)] = 1
    order: PageOrder = "scattered"
    page_size: Annotated[int, Field(ge=1, le=MAX_PAGE_SIZE)] = 16
    kv_heads: Heads = 2
    head_dim: HeadSize = 64
    dtype: CacheTypeName = "float16"
    strides: Strides = ()
    probes: Annotated[tuple[CopyProbe, ...], Field(min_length=1, max_length=len(COPY_PROBES))] = COPY_PROBES
    seed: Annotated[int, Field(ge=0, lt=1 << 64)] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_strides(self.strides)
        validation.bounded("the number of elements to copy", self.count * math.prod(self.page_shape), 0, MAX_ELEMENTS)

    @property
    def cache_type(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def page_shape(self) -> tuple[int, int, int]:
        return self.page_size, self.kv_heads, self.head_dim
