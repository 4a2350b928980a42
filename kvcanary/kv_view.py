"""A layer's K or V, in whatever layout the engine keeps it."""

import math

import torch

from . import validation

# Indexing is not implemented for every narrow dtype; it is for the integer of the same size.
_RAW_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class KVView:
    """Says where each slot's bytes lie in `tensor`, without copying it.

    Slot `s` is index `s // page_size` of `page_dim` and `s % page_size` of `token_dim`; with no `token_dim`, it is
    index `s` of `page_dim`. The other dimensions, in the tensor's order, make the slot's row.
    """

    def __init__(self, tensor: torch.Tensor, page_dim: int = 0, token_dim: int | None = None) -> None:
        validation.instance("tensor", tensor, torch.Tensor)
        if (
            tensor.layout != torch.strided
            or tensor.is_quantized
            or tensor.is_nested
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            raise validation.error("tensor must be a plain strided tensor")
        self.tensor = tensor
        self.page_dim = self._dim("page_dim", page_dim)
        self.token_dim = None if token_dim is None else self._dim("token_dim", token_dim)
        if self.page_dim == self.token_dim:
            raise validation.error(f"page_dim and token_dim must differ, got {page_dim} and {token_dim}")
        plain = tensor.detach()
        plain = torch.view_as_real(plain) if plain.is_complex() else plain
        self._dtype = plain.dtype
        raw = plain.view(_RAW_DTYPES[plain.element_size()])
        # [pages, page_size, *row], as integers
        self._raw = (
            raw.movedim(self.page_dim, 0).unsqueeze(1)
            if self.token_dim is None
            else raw.movedim((self.page_dim, self.token_dim), (0, 1))
        )
        self.page_size: int = self._raw.shape[1]
        self.num_slots: int = self._raw.shape[0] * self.page_size
        self.row_shape = tuple(self._raw.shape[2:])
        self.element_bytes = raw.element_size()
        self.row_bytes: int = math.prod(self.row_shape) * self.element_bytes
        # Of pages, tokens and the row's dimensions. The stride of a dimension of size 1 is arbitrary, so it is 0 here.
        self.byte_strides = tuple(
            stride * self.element_bytes * (size > 1)
            for size, stride in zip(self._raw.shape, self._raw.stride(), strict=True)
        )

    def __repr__(self) -> str:
        shape, dtype = tuple(self.tensor.shape), self.tensor.dtype
        return f"KVView({shape} {dtype}, page_dim={self.page_dim}, token_dim={self.token_dim})"

    def read(self, slots: torch.Tensor) -> torch.Tensor:
        """A contiguous copy of the rows of `slots`: `[len(slots), *row_shape]`."""
        return self._raw[slots // self.page_size, slots % self.page_size].contiguous().view(self._dtype)

    def write(self, slots: torch.Tensor, values: torch.Tensor) -> None:
        """Store rows shaped as `read` returns them."""
        if values.dtype != self._dtype:
            raise validation.error(f"values must be {self._dtype}, got {values.dtype}")
        with torch.inference_mode():
            self._raw[slots // self.page_size, slots % self.page_size] = values.view(self._raw.dtype)

    def _dim(self, name: str, dim: int) -> int:
        dim = validation.integer(name, dim)
        if not -self.tensor.ndim <= dim < self.tensor.ndim:
            raise validation.error(f"{name} must be a dimension of shape {tuple(self.tensor.shape)}, got {dim}")
        return dim % self.tensor.ndim
