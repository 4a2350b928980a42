"""A request's KV and its canary records, from one engine's slots to another's."""

import operator
from itertools import accumulate

import torch

from .. import validation
from ..canary import Canary
from ..records import RECORD_WORDS
from ._consumer import PoolConsumer
from ._handle import Handle, require_handle
from ._layout import DTYPE_NAMES
from ._pool import MemoryPool


def send_kv(pool: MemoryPool, canary: Canary, slots: torch.Tensor) -> Handle:
    """Publish every layer's KV in `slots` to `pool`, with the records that `canary` took when it was written."""
    validation.instance("pool", pool, MemoryPool)
    _check_slots(canary, slots)
    return pool.publish([canary.save(slots), *(view.read(slots) for view in canary.kv)])


def receive_kv(consumer: PoolConsumer, handle: Handle, canary: Canary, slots: torch.Tensor) -> None:
    """Have `consumer` read what `send_kv` published as `handle` into `slots`, and have `canary` check its bytes.

    Damage is raised or logged, as the canary's mode says, before this returns. Any other error leaves `slots` alone.
    """
    validation.instance("consumer", consumer, PoolConsumer)
    require_handle(handle)
    _check_slots(canary, slots)
    if len(slots.unique()) != len(slots):
        raise validation.error("slots must not repeat")
    canary.save(slots[:0])  # a closed canary refuses now, before anything is stored
    _check_contents(handle, canary, len(slots))
    # Staged, so that a chunk which is cancelled during the read never reaches the engine's pool.
    dtypes = (torch.int64, *(view.row_dtype for view in canary.kv))
    staged = [
        torch.empty(shape, dtype=dtype, device=canary.device)
        for dtype, (_, shape) in zip(dtypes, handle.tensors, strict=True)
    ]
    records, *layers = consumer.read(handle, out=staged)
    for view, rows in zip(canary.kv, layers, strict=True):
        view.write(slots, rows.view(len(slots), *view.row_shape))
    canary.restore(slots, records)
    canary.wait()


def _check_slots(canary: Canary, slots: torch.Tensor) -> None:
    validation.instance("canary", canary, Canary)
    if canary.slot_bytes != sum(view.row_bytes for view in canary.kv):
        raise validation.error("canary must have no opaque_kv, in which a slot's own bytes are unknown")
    if not canary.kv:
        raise validation.error("canary must have been given kv")
    validation.index_tensor("slots", slots)
    validation.on_device({"slots": slots}, "the canary", canary.device)
    extremes = torch.stack(slots.aminmax()).tolist() if len(slots) else []
    for slot in extremes:
        if not 0 <= slot < canary.num_slots:
            raise validation.error(f"slots must be from 0 to {canary.num_slots - 1}, got {slot}")


def _same_order(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether one row shape only splits dimensions of the other. (2, 8) and (2, 2, 4) do; (2, 8) and (8, 2) do not."""
    ours, theirs = (set(accumulate(shape, operator.mul, initial=1)) for shape in (first, second))
    return max(ours) == max(theirs) and (ours <= theirs or theirs <= ours)


def _check_contents(handle: Handle, canary: Canary, count: int) -> None:
    (dtype, shape), *layers = handle.tensors
    if (
        dtype != "int64"
        or shape[1:] != (RECORD_WORDS,)
        or any(sent[:1] != shape[:1] or 0 in sent[1:] for _, sent in layers)
    ):
        raise validation.error("handle must come from send_kv")
    if shape[0] != count:
        raise validation.error(f"slots length must be {shape[0]}, got {count}")
    if len(layers) != len(canary.kv):
        raise validation.error(f"canary.kv length must be {len(layers)}, got {len(canary.kv)}")
    for index, ((dtype, shape), view) in enumerate(zip(layers, canary.kv, strict=True)):
        if dtype != DTYPE_NAMES.get(view.row_dtype) or not _same_order(shape[1:], view.row_shape):
            raise validation.error(
                f"canary.kv[{index}] must have rows of torch.{dtype} and shape {shape[1:]}, "
                f"got {view.row_dtype} and {view.row_shape}"
            )
