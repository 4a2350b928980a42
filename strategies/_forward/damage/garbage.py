"""Any values in any place. The kernels must stay inside their buffers, and report what the reference does."""

import numpy as np
import torch

from kvcanary import Batch

from .registry import Affects, Need, damage
from .victim import Victim

# The variants of `garbage_written` and `garbage_added`.
GARBAGE_TENSORS = (
    "req_to_token",
    "out_cache_loc",
    "req_pool_indices",
    "prefix_lens",
    "extend_seq_lens",
    "input_ids",
    "prefix_digests",
    "positions",
    "expected_tokens",
    "parents",
)
# Those of `garbage_slots`.
GARBAGE_CALLS = ("kv", "free", "allocate")


def _aimed_elements(victim: Victim) -> torch.Tensor:
    """A run of as many elements as the damage has hits: in the victim's row of the table, or anywhere in a vector."""
    name, request = victim.choose(GARBAGE_TENSORS), victim.request
    if name != "req_to_token":
        tensor = getattr(victim.batch, name)
    elif isinstance(victim.batch, Batch):
        tensor = victim.table[request.row, : -(-len(request.slots) // victim.batch.page_size)]
    else:
        tensor = victim.batch.state_slots
    if tensor is None or not len(tensor):
        return torch.zeros(0)
    return tensor[victim.aim.place % len(tensor) :][: victim.aim.hits]


@damage(Need.NOTHING, variants=len(GARBAGE_TENSORS), affects=Affects.BATCH)
def garbage_written(victim: Victim) -> None:
    elements = _aimed_elements(victim)
    elements.copy_(torch.full_like(elements, victim.aim.value, dtype=torch.int64))


@damage(Need.NOTHING, variants=len(GARBAGE_TENSORS), affects=Affects.BATCH)
def garbage_added(victim: Victim) -> None:
    elements = _aimed_elements(victim)
    elements.copy_(elements.long() + victim.aim.value)


@damage(Need.NOTHING, variants=len(GARBAGE_CALLS), affects=Affects.BATCH)
def garbage_slots(victim: Victim) -> None:
    """A run of the victim's slots, which others may share, is freed or allocated, or has a byte of its KV changed."""
    harm, own = victim.choose(GARBAGE_CALLS), victim.request.slots[victim.request.slots >= 0]
    mask = np.uint8(victim.aim.value % 255 + 1)
    for slot in np.unique(own[victim.aim.place % max(1, len(own)) :][: victim.aim.hits]).tolist():
        if harm == "free":
            victim.free(slot)
        elif harm == "allocate":
            victim.allocate(slot)
        elif victim.kv:
            victim.edit(victim.layer, slot, lambda row: np.bitwise_xor.at(row, victim.aimed_byte(), mask))
