"""A layer's K or V, in whatever layout the engine keeps it."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from . import validation

# Indexing is not implemented for every narrow dtype; it is for the integer of the same size.
RAW_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True, eq=False, repr=False)
class KVView:
    """Says where each slot's bytes lie in a tensor, without copying it. It follows a tensor whose storage moves.

    Slot `s` is index `s // page_size` of `page_dim` and `s % page_size` of `token_dim`. The other dimensions, in the
    tensor's order, make the slot's row.

    Args:
        tensor: One layer's K, V or both, with any strides.
        page_dim: The dimension that counts pages.
        token_dim: The dimension that counts the slots of a page. With None, each page is one slot. With a pair
            `(outer, inner)`, the offset in a page is `outer * size of inner + inner`.
        dtype: What the elements are, if not what the tensor says: an fp8 type for a cache that is kept as `uint8`.
    """

    tensor: torch.Tensor
    page_dim: int = 0
    token_dim: int | tuple[int, int] | None = None
    dtype: torch.dtype = None  # type: ignore[assignment]
    page_size: int = field(init=False)
    inner_size: int = field(init=False)  # the page size, unless the token dimension is split
    num_slots: int = field(init=False)
    row_shape: tuple[int, ...] = field(init=False)
    row_dtype: torch.dtype = field(init=False)  # the tensor's, but a complex number is two real ones
    element_bytes: int = field(init=False)
    row_bytes: int = field(init=False)
    _slot_dims: tuple[int, ...] = field(init=False)
    _form: tuple[torch.Size, torch.dtype, torch.device] = field(init=False)

    def __post_init__(self) -> None:
        tensor = self.tensor
        validation.instance("tensor", tensor, torch.Tensor)
        if (
            tensor.layout != torch.strided
            or tensor.is_quantized
            or tensor.is_nested
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            raise validation.error("tensor must be a plain strided tensor")
        page_dim = self._dim("page_dim", self.page_dim)
        split = isinstance(self.token_dim, tuple | list) and len(self.token_dim) == 2
        given: Any = self.token_dim if split else (self.token_dim,)
        dims = () if self.token_dim is None else tuple(self._dim("token_dim", dim) for dim in given)
        if len({page_dim, *dims}) <= len(dims):
            raise validation.error(f"page_dim and token_dim must differ, got {self.page_dim} and {self.token_dim}")
        dtype = tensor.dtype if self.dtype is None else self.dtype
        if not isinstance(dtype, torch.dtype) or dtype.itemsize != tensor.dtype.itemsize:
            raise validation.error(f"dtype must be a torch dtype of the same size as {tensor.dtype}, got {dtype!r}")
        vars(self).update(
            page_dim=page_dim,
            token_dim=dims if split else next(iter(dims), None),
            dtype=dtype,
            _slot_dims=(page_dim, *dims),
            _form=(tensor.shape, tensor.dtype, tensor.device),
        )
        pages, outer, inner, *row_shape = (raw := self._raw()).shape
        vars(self).update(
            page_size=outer * inner,
            inner_size=inner,
            num_slots=pages * outer * inner,
            row_shape=tuple(row_shape),
            row_dtype=tensor.dtype.to_real(),
            element_bytes=raw.element_size(),
            row_bytes=math.prod(row_shape) * raw.element_size(),
        )

    def __repr__(self) -> str:
        shape, dtype = tuple(self.tensor.shape), self.tensor.dtype
        return f"KVView({shape} {dtype}, page_dim={self.page_dim}, token_dim={self.token_dim})"

    @property
    def byte_strides(self) -> tuple[int, ...]:
        """Of pages, tokens (two, if they are split) and the row's dimensions. A dimension of size 1 has 0."""
        raw = self._raw() if isinstance(self.token_dim, tuple) else self._raw()[:, 0]
        sizes = zip(raw.shape, raw.stride(), strict=True)
        return tuple(stride * self.element_bytes if size > 1 else 0 for size, stride in sizes)

    def read(self, slots: torch.Tensor) -> torch.Tensor:
        """A contiguous copy of the rows of `slots`: `[len(slots), *row_shape]`. A negative slot's row is zeros."""
        padding = self._padding(slots)
        rows = self._raw()[self._places(slots if padding is None else slots.masked_fill(padding, 0))].contiguous()
        if padding is not None:
            rows[padding] = 0
        return rows.view(self.row_dtype)

    def write(self, slots: torch.Tensor, values: torch.Tensor) -> None:
        """Store `values`, shaped as `read` returns them, in `slots`. A negative slot is padding, and stores nothing."""
        if values.dtype != self.row_dtype:
            raise validation.error(f"values must be {self.row_dtype}, got {values.dtype}")
        raw = self._raw()
        values = values.view(raw.dtype)
        if (padding := self._padding(slots)) is not None:
            slots, values = slots[~padding], values.expand(*slots.shape, *self.row_shape)[~padding]
        with torch.inference_mode():
            raw[self._places(slots)] = values

    def _raw(self) -> torch.Tensor:
        """`[pages, outer, inner, *row]`, as integers, wherever the tensor lies now."""
        tensor = self.tensor
        if (now := (tensor.shape, tensor.dtype, tensor.device)) != self._form:
            was, found = (f"{tuple(shape)} {dtype} on {device}" for shape, dtype, device in (self._form, now))
            raise validation.error(f"a KV tensor was {was} when its view was made, and is now {found}")
        if not tensor.is_meta or type(tensor) is not torch.Tensor:  # a canary refuses a meta tensor by its device
            validation.in_memory("a KV tensor", tensor)
        plain = self._with_slots(tensor.detach())
        plain = torch.view_as_real(plain) if plain.is_complex() else plain
        raw = plain.view(RAW_DTYPES[plain.element_size()])
        dims = self._slot_dims
        raw = raw.movedim(dims, tuple(range(len(dims))))
        for _ in range(3 - len(dims)):  # the token dimensions that the view lacks have a size of 1
            raw = raw.unsqueeze(1)
        return raw

    def _with_slots(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def _places(self, slots: torch.Tensor) -> tuple[torch.Tensor, ...]:
        offsets = slots % self.page_size
        return slots // self.page_size, offsets // self.inner_size, offsets % self.inner_size

    def _read_elements(self, slots: torch.Tensor, elements: torch.Tensor) -> torch.Tensor:
        """Only these elements of each of the rows of `slots`, which are in the pool."""
        # torch's own unravel_index imports sympy, which takes most of a second.
        flat = elements.numpy()
        within = [torch.from_numpy(index).to(slots.device) for index in np.unravel_index(flat, self.row_shape)]
        return self._raw()[(*self._places(slots[:, None]), *within)].contiguous().view(self.row_dtype)

    def _padding(self, slots: torch.Tensor) -> torch.Tensor | None:
        """Which slots are negative, if any is. A graph that is being captured cannot ask, and must bring none."""
        if not slots.numel() or (slots.is_cuda and torch.cuda.is_current_stream_capturing()):
            return None
        lowest, highest = torch.stack(slots.aminmax()).tolist()
        if highest >= self.num_slots:
            raise validation.error(f"slots must be below {self.num_slots}, got {highest}")
        return slots < 0 if lowest < 0 else None

    def _dim(self, name: str, dim: int) -> int:
        dim = validation.integer(name, dim)
        if not -self.tensor.ndim <= dim < self.tensor.ndim:
            raise validation.error(f"{name} must be a dimension of shape {tuple(self.tensor.shape)}, got {dim}")
        return dim % self.tensor.ndim


class WholeView(KVView):
    """A tensor of any rank as the one slot of a pool."""

    def _with_slots(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[None]

    def _dim(self, name: str, dim: int) -> int:
        return 0
