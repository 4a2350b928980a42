"""The axes that the kernels of a paged cache share."""

from collections.abc import Iterable
from typing import Any

from kvcanary import validation

from .calling import Kernel, takes
from .space import Setting, type_axis
from .support import Support, TypePair

_TYPES = (TypePair("float16"), TypePair("bfloat16"))
_FP8_TYPES = (TypePair("bfloat16", "float8_e4m3fn"), TypePair("float16", "float8_e5m2"))


def cache_type_axis(kernel: Kernel, support: Support) -> list[Setting]:
    defaults = (*_TYPES, *_FP8_TYPES) if takes(kernel, "k_scale", "v_scale") else _TYPES
    return type_axis(support.dtypes or defaults, "kv_dtype")


def page_axis(support: Support) -> list[Setting]:
    return [Setting(f"pages of {size}", batch_fields={"page_size": size}) for size in support.long.page_sizes]


def shape_fields(shape: tuple[Any, ...]) -> dict[str, Any]:
    """Those of a `KernelCase`."""
    if len(shape) not in (3, 4):
        raise validation.error(f"each of shapes must be (heads, kv_heads, head_dim[, latent_dim]), got {shape!r}")
    heads, kv_heads, head_dim, latent_dim = (*shape, None)[:4]
    head_dim, v_head_dim = head_dim if isinstance(head_dim, tuple | list) and len(head_dim) == 2 else (head_dim, None)
    return {
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "v_head_dim": v_head_dim,
        "latent_dim": latent_dim,
    }


def stored_shapes(shapes: Iterable[tuple[Any, ...]]) -> list[dict[str, Any]]:
    """For a kernel that has no queries. Its shapes may be (kv_heads, head_dim), or those of an attention kernel."""
    found = [shape_fields((shape[0], *shape) if len(shape) == 2 else shape) for shape in shapes]
    found = [fields | {"heads": fields["kv_heads"], "latent_dim": None} for fields in found]
    return [fields for index, fields in enumerate(found) if fields not in found[:index]]


def head_size_in_words(fields: dict[str, Any]) -> str:
    value_dim = fields["v_head_dim"] or fields["latent_dim"]
    return f"{fields['head_dim']} with a V of {value_dim}" if value_dim else str(fields["head_dim"])
