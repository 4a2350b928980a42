"""A batch for a state kernel, as plain data."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field

from kvcanary import validation
from kvcanary.kernel_kinds import STATE

from ..._fields import Checked
from ..._forward.batch_case import BatchCase
from ..._saved.registry import saved_as
from ..case import MAX_ELEMENTS, FloatName, count_tokens
from ..probe_names import STATE_PROBES, StateProbe
from ..strides import Strides, check_strides

_Size = Annotated[int, Field(ge=1, le=1 << 24)]


@saved_as(STATE.property_name)
@dataclass(frozen=True)
class StateKernelCase(Checked):
    """What `check_state` was asked. It says what each field means."""

    batch: BatchCase
    shape: Annotated[tuple[_Size, ...], Field(min_length=2, max_length=8)]
    dtype: FloatName = "float16"
    state_dtype: FloatName | None = None
    strides: Strides = ()
    probes: Annotated[tuple[StateProbe, ...], Field(min_length=1, max_length=len(STATE_PROBES))] = STATE_PROBES

    def __post_init__(self) -> None:
        super().__post_init__()
        check_strides(self.strides)
        elements = max(count_tokens(self.batch) * self.width, len(self.batch.requests) * math.prod(self.state_shape))
        validation.bounded("the number of elements in x or in the states", elements, 0, MAX_ELEMENTS)

    @property
    def seed(self) -> int:
        return self.batch.seed

    @property
    def width(self) -> int:
        return self.shape[0]

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.shape[1:]

    @property
    def input_type(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def state_type(self) -> torch.dtype:
        return getattr(torch, self.state_dtype or self.dtype)
