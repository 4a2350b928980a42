"""Holds a backend to the reference on a few small steps, before a canary trusts it."""

from collections.abc import Callable

import torch

from .backend import Backend, CanaryState, Counters, Job, Mark
from .batch import Batch
from .capacities import CanaryLaunchCapacities
from .digest import prefix_digest
from .kv_view import KVView
from .reference import ReferenceBackend

_SLOTS, _PROMPT = 640, 600  # more than a tile of any kernel


def _outcome(make_backend: Callable[[CanaryState], Backend], device: torch.device) -> list[object]:
    """A prefill, then a step that reads one freed slot and one with changed bytes, then a copy."""
    slots = torch.arange(_SLOTS, device=device)
    kv = (slots[:, None] * torch.arange(1, 9, device=device)).float()
    hot, cold = torch.zeros((2, _SLOTS, 2), dtype=torch.int64, device=device)
    capacities = CanaryLaunchCapacities.from_args(
        req_to_token_pool_size=1, max_seq_len_per_req=_SLOTS, pool_slot_count=_SLOTS
    )
    checks = {"rotate": True, "track_allocations": False, "check_finite": True, "poison": False}
    sizes = {"padding_row": -1, "verify_budget": _SLOTS, "audit_budget": _SLOTS}
    backend = make_backend(CanaryState(hot=hot, cold=cold, kv=(KVView(kv),), capacities=capacities, **sizes, **checks))  # type: ignore[arg-type]
    backend.reset(Counters())
    for start, end in ((0, _PROMPT), (_PROMPT, _PROMPT + 1)):
        batch = Batch(
            req_pool_indices=slots[:1],
            prefix_lens=slots[start : start + 1],
            extend_seq_lens=slots[end - start : end - start + 1],
            req_to_token=slots[None],
            input_ids=slots[start:end],
            out_cache_loc=slots[start:end],
            prefix_digests=torch.tensor([prefix_digest(range(start))], device=device),
        )
        backend.run([Job(batch, write=True, verify=True)], advance=True)
        backend.mark(slots[550:551], Mark.FREE)
        kv[3] += 1
    backend.restore(slots[-8:], backend.save(slots[:8]), check_bytes=True)
    return [backend.counters(), set(backend.news().violations), hot.tolist(), cold.tolist()]


def require_agreement(make_backend: Callable[[CanaryState], Backend], device: torch.device) -> None:
    """Raise whatever the backend does, or RuntimeError if its results are not the reference's."""
    with torch.inference_mode(False):
        if _outcome(make_backend, device) != _outcome(ReferenceBackend, torch.device("cpu")):
            raise RuntimeError("the kernels' results differ from the reference's")
