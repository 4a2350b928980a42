"""A request's KV and its canary records, from one engine's slots to another's."""

import torch

from .. import validation
from ..canary import Canary
from .consumer import PoolConsumer
from .handle import Handle, require_handle
from .layout import DTYPE_NAMES
from .pool import MemoryPool


def send_kv(pool: MemoryPool, canary: Canary, slots: torch.Tensor) -> Handle:
    """Publish every layer's KV in `slots`, with the records that `canary` took when it was written."""
    validation.instance("pool", pool, MemoryPool)
    _check_slots(canary, slots)
    return pool.publish([canary.save(slots), *(view.read(slots) for view in canary.kv)])


def receive_kv(consumer: PoolConsumer, handle: Handle, canary: Canary, slots: torch.Tensor) -> None:
    """Store what `send_kv` published into `slots`, and check the stored bytes against the sender's fingerprints.

    Damage is raised or logged, as the canary's mode says, before this returns. Any other error leaves `slots` alone.
    """
    validation.instance("consumer", consumer, PoolConsumer)
    require_handle(handle)
    _check_slots(canary, slots)
    if len(slots.unique()) != len(slots):
        raise validation.error("slots must not repeat")
    backend = canary._active()
    expected = [(torch.int64, (len(slots), 4)), *((view._dtype, (len(slots), *view.row_shape)) for view in canary.kv)]
    _check_contents(handle, expected)
    # Staged, so that a chunk which is cancelled during the read never reaches the engine's pool.
    staged = [torch.empty(shape, dtype=dtype, device=canary.device) for dtype, shape in expected]
    records, *layers = consumer.read(handle, out=staged)
    for view, rows in zip(canary.kv, layers, strict=True):
        view.write(slots, rows)
    canary.restore(slots, records)
    if backend:
        canary._deliver(canary._settle(backend)[1])


def _check_slots(canary: Canary, slots: torch.Tensor) -> None:
    validation.instance("canary", canary, Canary)
    if not canary.kv:
        raise validation.error("canary must have been given kv")
    validation.index_tensor("slots", slots)
    validation.on_device({"slots": slots}, "the canary", canary.device)
    for slot in torch.stack(slots.aminmax()).tolist() if len(slots) else ():
        if not 0 <= slot < canary.num_slots:
            raise validation.error(f"slots must be from 0 to {canary.num_slots - 1}, got {slot}")


def _check_contents(handle: Handle, expected: list[tuple[torch.dtype, tuple[int, ...]]]) -> None:
    dtype, shape = handle.tensors[0]
    if dtype != "int64" or shape[1:] != (4,):
        raise validation.error("handle must come from send_kv")
    if shape != expected[0][1]:
        raise validation.error(f"slots length must be {shape[0]}, got {expected[0][1][0]}")
    if len(handle.tensors) != len(expected):
        raise validation.error(f"canary.kv length must be {len(handle.tensors) - 1}, got {len(expected) - 1}")
    for index, (sent, (own_dtype, own_shape)) in enumerate(zip(handle.tensors[1:], expected[1:], strict=True)):
        if sent != (DTYPE_NAMES.get(own_dtype), own_shape):
            raise validation.error(
                f"canary.kv[{index}] must have rows of torch.{sent[0]} and shape {sent[1][1:]}, "
                f"got {own_dtype} and {own_shape[1:]}"
            )
