"""Turns a `Canary`'s arguments into checked values, and chooses its backend."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterable, Sequence

import torch

from . import _trial, validation
from .backend import FINITE_DTYPES, Backend, CanaryState, allocate_words
from .capacities import CanaryLaunchCapacities
from .checks import Checks
from .kv_view import RAW_DTYPES, KVView, WholeView
from .opaque import OpaquePages, ShareView
from .records import poison_words
from .reference import ReferenceBackend
from .violation_log import logger

BackendFactory = Callable[[CanaryState], Backend]

# More entries than any batch can have, and small enough to add to in int64.
_UNLIMITED = 1 << 61


def checked_views(kv: Iterable[torch.Tensor | KVView], num_slots: int) -> tuple[KVView, ...]:
    if isinstance(kv, torch.Tensor) or not isinstance(kv, Iterable):
        raise validation.error(f"kv must be a list of tensors or KVViews, got {type(kv).__name__}")
    views = []
    for index, layer in enumerate(kv):
        if isinstance(layer, torch.Tensor) and layer.ndim:
            layer = KVView(layer)
        if not isinstance(layer, KVView):
            raise validation.error(f"kv[{index}] must be a [slots, ...] tensor or a KVView, got {type(layer).__name__}")
        if layer.num_slots < num_slots:
            raise validation.error(f"kv[{index}] length must be >= {num_slots}, got {layer.num_slots}")
        if not layer.row_bytes:
            raise validation.error(
                f"kv[{index}] must hold at least one byte a slot, got shape {tuple(layer.tensor.shape)}"
            )
        views.append(layer)
    return tuple(views)


def checked_shares(opaque_kv: Iterable[torch.Tensor], page_size: int | None, num_slots: int) -> tuple[KVView, ...]:
    """Each opaque layer as a view of its pages' shares. Its elements count as integers, whatever they are."""
    if isinstance(opaque_kv, torch.Tensor) or not isinstance(opaque_kv, Iterable):
        raise validation.error(f"opaque_kv must be a list of tensors, got {type(opaque_kv).__name__}")
    views = []
    for index, layer in enumerate(opaque_kv):
        name, size = f"opaque_kv[{index}]", validation.positive("opaque_page_size", page_size, maximum=num_slots)
        validation.instance(name, layer, torch.Tensor)
        if not layer.ndim or not layer.numel() or layer.is_complex():
            raise validation.error(f"{name} must be a [pages, ...] tensor of real numbers, got {tuple(layer.shape)}")
        validation.min_length(name, layer, -(-num_slots // size))
        views.append(ShareView(layer, dtype=RAW_DTYPES[layer.element_size()], slots_per_page=size))
    return tuple(views)


def checked_constants(constants: Iterable[torch.Tensor]) -> tuple[KVView, ...]:
    """Each as a view of one slot."""
    if isinstance(constants, torch.Tensor) or not isinstance(constants, Iterable):
        raise validation.error(f"constants must be a list of tensors, got {type(constants).__name__}")
    constants = list(constants)
    for index, constant in enumerate(constants):
        validation.instance(f"constants[{index}]", constant, torch.Tensor)
    return tuple(WholeView(constant) for constant in constants)


def check_poisonable(views: tuple[KVView, ...]) -> None:
    """Poison for one slot must not land in another's bytes."""
    for index, view in enumerate(views):
        extent = 1
        for stride, size in sorted(zip(view.tensor.stride(), view.tensor.shape, strict=True)):
            if size > 1 and stride < extent:
                raise validation.error(f"poison cannot be used with kv[{index}], whose elements share memory")
            extent += (size - 1) * stride


def checked_reserved(reserved_slots: Iterable[int], num_slots: int) -> list[int]:
    slots = reserved_slots.tolist() if isinstance(reserved_slots, torch.Tensor) else reserved_slots
    if not isinstance(slots, Iterable):
        raise validation.error(f"reserved_slots must be a sequence of slots, got {type(slots).__name__}")
    return [validation.non_negative("reserved_slots", slot, maximum=num_slots - 1) for slot in slots]


def checked_device(
    device: torch.device | str | int | None, views: tuple[KVView, ...], constants: tuple[KVView, ...] = ()
) -> torch.device:
    """The device asked for, else that of the KV, else the current GPU, else the CPU."""
    if device is None and (views or constants):
        device = (views + constants)[0].tensor.device
    elif device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError):
        raise validation.error(f"device must name a torch device, got {device!r}") from None
    if found.type == "cuda":
        if (found.index or 0) >= torch.cuda.device_count():
            raise validation.error(f"device {found} is not available: torch sees {torch.cuda.device_count()} GPUs")
        found = torch.device("cuda", torch.cuda.current_device() if found.index is None else found.index)
    elif found.type == "cpu":
        found = torch.device("cpu")
    else:
        raise validation.error(f"device must be a CPU or a CUDA or ROCm GPU, got {found}")
    for name, each in (("kv", views), ("constants", constants)):
        validation.on_device({f"{name}[{index}]": view.tensor for index, view in enumerate(each)}, "the canary", found)
    return found


def new_state(
    checks: Checks,
    *,
    num_slots: int,
    device: torch.device,
    capacities: CanaryLaunchCapacities,
    kv: tuple[KVView, ...],
    shares: tuple[KVView, ...] = (),
    constants: tuple[KVView, ...] = (),
    reserved: Sequence[int] = (),
    padding_row: int = -1,
) -> CanaryState:
    """What a backend works on. The records are not initialised."""
    opaque = None
    if shares:
        opaque = OpaquePages(shares[0].page_size, len(kv), allocate_words((num_slots,), device))
        kv += shares
    audited_slots = 0
    if kv and checks.kv_audit_bytes:
        audited_slots = max(1, checks.kv_audit_bytes // sum(view.row_bytes for view in kv))
    searches_unowned = bool(checks.check_unowned and checks.check_finite and kv)
    searches_reserved = searches_unowned and checks.check_unowned is True and len(reserved) > 0
    return CanaryState(
        hot=allocate_words((num_slots, 2), device),
        cold=allocate_words((num_slots, 2), device),
        kv=kv,
        capacities=capacities,
        padding_row=padding_row,
        verify_budget=min(capacities.per_forward_verify_capacity, _UNLIMITED),
        audit_budget=min(audited_slots, _UNLIMITED),
        rotate=checks.on_overflow == "rotate",
        track_allocations=checks.track_allocations,
        check_finite=checks.check_finite,
        poison=checks.poison,
        reserved=torch.tensor(reserved, device=device) if searches_reserved else None,
        check_unowned=searches_unowned,
        constants=constants,
        opaque=opaque,
        audit_bytes=checks.kv_audit_bytes,
        audits_constants=bool(checks.kv_audit_bytes and constants),
    )


def choose_backend(backend: str, device: torch.device) -> BackendFactory:
    if backend == "reference" or (backend == "auto" and device.type == "cpu"):
        return ReferenceBackend
    if (obstacle := triton_obstacle(device)) is None:
        from .kernels.triton_backend import TritonBackend

        return TritonBackend
    if backend == "auto":
        logger.warning("kv-canary: using the slow reference backend on %s: %s", device, obstacle)
        return ReferenceBackend
    raise validation.error(f"backend='triton' cannot run on {device}: {obstacle}")


def triton_obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device` in this process, if they cannot."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed; for a CPU build of torch, the extra [triton] brings it"
    try:
        from .kernels import launch

        return launch.obstacle(device) or (None if launch.TESTED else _pass_trial(device))
    except Exception as error:  # the kernels lean on Triton's internals, which any release may change
        release = getattr(sys.modules.get("triton"), "__version__", "as installed")
        return f"Triton {release} does not run the kernels (tested: 3.6 to 3.9): {error!r}"


@functools.cache
def _pass_trial(device: torch.device) -> None:
    from .kernels.triton_backend import TritonBackend

    _trial.require_agreement(TritonBackend, device)


def blind_spots(pool: CanaryState) -> list[str]:
    """What this set-up cannot check, for the report."""
    if not pool.kv:
        return ["no kv was given, so only the bookkeeping is checked"]
    rows = pool.kv if pool.opaque is None else pool.kv[: pool.opaque.first_view]
    dtypes = {str(view.dtype) for view in rows if view.dtype not in FINITE_DTYPES}
    notes = [f"check_finite does not cover KV of type {dtype}" for dtype in sorted(dtypes) if pool.check_finite]
    if pool.opaque is not None:
        notes.append("opaque layers are not searched for NaN, and their bytes are checked once a page is full")
    if pool.poison and any(not poison_words(view.row_bytes) for view in pool.kv):
        notes.append("poison does not cover KV whose rows are under 4 bytes")
    if pool.poison and pool.check_unowned:
        notes.append("poison overwrites NaN that is left in a freed slot, so check_unowned does not see it")
    if pool.poison and not pool.track_allocations:
        notes.append("without track_allocations, poison does not cover a slot until it has been freed")
    return notes
