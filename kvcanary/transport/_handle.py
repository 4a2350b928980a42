"""The ticket for one chunk, and its wire form."""

import json
import math
import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from .. import validation
from ._arguments import MAX_POOL_BYTES
from ._layout import DTYPE_NAMES, DTYPES, MAX_DIMS, MAX_TENSORS, Placement, lay_out, layout_digest

MAX_CHUNKS = 1 << 16
TOKEN_BYTES = 16

_VERSION = 1
_MAX_WIRE_BYTES = 1 << 20
_INT64_MAX = (1 << 63) - 1
_TOKEN = re.compile(f"[0-9a-f]{{{2 * TOKEN_BYTES}}}")


@dataclass(frozen=True)
class Handle:
    """Names the tensors of one `publish`. It carries the pool's secret, so send it to consumers only.

    Get one from `publish` or `from_bytes`; there is no need to build one from its fields.

    Attributes:
        pool_id: Names the pool, and the socket that consumers attach to.
        secret: What a consumer must show to be given the pool.
        row: The chunk's row in the pool's table.
        generation: Counts the pool's chunks from 1, so that no two ever share one.
        offset, nbytes: Where the chunk starts in the pool, and the room that it takes, in bytes.
        tensors: The dtype's name and the shape of each tensor.
    """

    pool_id: str
    secret: str = field(repr=False)
    row: int
    generation: int
    offset: int
    tensors: tuple[tuple[str, tuple[int, ...]], ...]
    nbytes: int = field(init=False)
    _placements: tuple[Placement, ...] = field(init=False, repr=False, compare=False)
    _digest: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("pool_id", "secret"):
            token = getattr(self, name)
            if not isinstance(token, str) or not _TOKEN.fullmatch(token):
                raise validation.error(f"handle.{name} must be {2 * TOKEN_BYTES} hexadecimal digits")
        if not isinstance(self.tensors, (list, tuple)) or not 1 <= len(self.tensors) <= MAX_TENSORS:
            raise validation.error(f"handle.tensors must list from 1 to {MAX_TENSORS} tensors")
        offset = validation.bounded("handle.offset", self.offset, 0, MAX_POOL_BYTES)
        tensors = tuple(map(_dtype_and_shape, self.tensors))
        placements, nbytes = lay_out(tuple((DTYPES[dtype], shape) for dtype, shape in tensors))
        vars(self).update(
            row=validation.bounded("handle.row", self.row, 0, MAX_CHUNKS - 1),
            generation=validation.bounded("handle.generation", self.generation, 1, _INT64_MAX),
            offset=offset,
            tensors=tensors,
            nbytes=nbytes,
            _placements=placements,
            _digest=layout_digest(offset, tensors),
        )

    @classmethod
    def _issue(cls, pool_id: str, secret: str, placements: tuple[Placement, ...], **chunk: int) -> "Handle":
        """A pool's own handle, whose fields need no checks. `chunk` is its row, generation, offset and nbytes."""
        handle = object.__new__(cls)
        tensors = tuple([(DTYPE_NAMES[placement.dtype], placement.shape) for placement in placements])
        digest = layout_digest(chunk["offset"], tensors)
        vars(handle).update(
            chunk, pool_id=pool_id, secret=secret, tensors=tensors, _placements=placements, _digest=digest
        )
        return handle

    def to_bytes(self) -> bytes:
        """The handle as versioned JSON."""
        content = {"version": _VERSION} | {name: getattr(self, name) for name in _WIRE_FIELDS}
        return json.dumps(content, separators=(",", ":")).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Handle":
        """The handle whose `to_bytes` gave `data`. Anything else is a ValueError."""
        if not isinstance(data, (bytes, bytearray)):
            raise validation.error(f"data must be bytes, got {type(data).__name__}")
        if len(data) > _MAX_WIRE_BYTES:
            raise validation.error(f"a handle takes at most {_MAX_WIRE_BYTES} bytes, got {len(data)}")
        try:
            content = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise validation.error(f"the handle is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise validation.error(f"a handle must be a JSON object, got {type(content).__name__}")
        version = content.pop("version", None)
        if type(version) is not int or version != _VERSION:
            raise validation.error(f"handle.version must be {_VERSION}, got {reprlib.repr(version)}")
        if content.keys() != set(_WIRE_FIELDS):
            raise validation.error(f"a handle must have exactly the keys version, {', '.join(_WIRE_FIELDS)}")
        return cls(**content)

    def __reduce__(self) -> tuple[Callable[[bytes], "Handle"], tuple[bytes]]:
        return Handle.from_bytes, (self.to_bytes(),)


_WIRE_FIELDS = tuple(item.name for item in fields(Handle) if item.init)


def require_handle(handle: Handle, pool_id: str | None = None) -> None:
    validation.instance("handle", handle, Handle)
    if pool_id is not None and handle.pool_id != pool_id:
        raise validation.error(f"handle belongs to pool {handle.pool_id}, not to pool {pool_id}")


def _dtype_and_shape(entry: Any) -> tuple[str, tuple[int, ...]]:
    if not isinstance(entry, (list, tuple)) or len(entry) != 2:
        raise validation.error(f"handle.tensors must hold (dtype, shape) pairs, got {reprlib.repr(entry)}")
    dtype, shape = entry
    if type(dtype) is not str or dtype not in DTYPES:
        raise validation.error(f"handle.tensors names the unsupported dtype {reprlib.repr(dtype)}")
    if (
        not isinstance(shape, (list, tuple))
        or len(shape) > MAX_DIMS
        or not all(type(extent) is int and 0 <= extent <= _INT64_MAX for extent in shape)
        or math.prod(filter(None, shape)) > _INT64_MAX
    ):
        raise validation.error(f"handle.tensors has the impossible shape {reprlib.repr(shape)}")
    return dtype, tuple(shape)
