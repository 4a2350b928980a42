"""What speculation adds to the served model's KV: the draft model's own, and a recurrent state for each draft."""

from typing import Any

import torch

from kvcanary import Canary, CanaryLaunchCapacities
from kvcanary.records import SAMPLED

from . import release_transfers
from .release_transfers import CommittedDrafts, StateCommits
from .steps import PoolBatches


class DraftKV:
    """The draft model writes the same slots as the served one, later in each step and within graphs of its own.

    So its prefixes are verified with the served model's batch, and its new slots get the served model's records.
    """

    def __init__(self, batches: PoolBatches, canary: Canary) -> None:
        self._batches, self._canary, self._full = batches, canary, batches.canaries[batches.found.full]

    def record(self, result: Any, *args: Any, **kwargs: Any) -> None:
        """Call on the forward's stream, once both models have run."""
        slots, self._batches.new_slots = self._batches.new_slots, None
        if slots is None:
            return
        saved = self._full.save(slots.masked_fill(slots >= self._full.num_slots, -1))
        if (accepted := release_transfers.accepted_counts(result)) is not None:
            # The next drafts overwrite the rejected ones before any step is told of it.
            by_request = saved.view(len(accepted), -1, saved.shape[1])
            is_rejected = torch.arange(by_request.shape[1], device=slots.device) >= accepted[:, None]
            by_request.masked_fill_(is_rejected[:, :, None], 0)
        self._canary.restore(slots, saved, check_bytes=False)


class AcceptedStates:
    """Follows each state that is kept after a verify step, from the draft that left it.

    Its slot gets that draft's record and fingerprint. So a copy that goes astray is found at once, and the state of a
    rejected draft when it is next read.
    """

    def __init__(self, batches: PoolBatches, commits: StateCommits) -> None:
        assert batches.found.states
        self._batches, self._full = batches, batches.canaries[batches.found.full]
        self._states, views = batches.canaries[batches.found.states], commits.draft_views()
        self._most_drafts = views[0].page_size
        # It takes no step, and only gives fingerprints that the pool's own canary can compare.
        self._of_drafts = Canary(
            num_slots=views[0].num_slots,
            capacities=CanaryLaunchCapacities(
                per_forward_verify_capacity=1, per_forward_write_req_capacity=1, per_forward_write_entry_capacity=1
            ),
            kv=views,
            mode="log",
            check_finite=False,
            backend=self._states.backend,
        )

    def follow(self, committed: CommittedDrafts) -> None:
        """Call on the forward's stream, before the accepted path of a tree is moved."""
        self._copy(committed.last, self._batches.own_states(len(committed.last)))
        if committed.checkpoint_slots is not None and committed.checkpoints is not None:
            self._copy(committed.checkpoints, committed.checkpoint_slots[: len(committed.checkpoints)])

    def _copy(self, drafts: torch.Tensor, targets: torch.Tensor) -> None:
        assert self._batches.new_slots is not None
        kv_slots = self._batches.new_slots.view(len(drafts), -1)
        is_none, places = drafts < 0, torch.arange(len(drafts), device=drafts.device)
        drafts = drafts.long().clamp(0, kv_slots.shape[1] - 1)
        saved = self._full.save(kv_slots[places, drafts].masked_fill(is_none, -1))
        saved[:, 3] |= SAMPLED * (saved[:, 3] != 0)
        sources = (places * self._most_drafts + drafts).masked_fill(is_none, -1)
        self._of_drafts.restore(sources, saved, check_bytes=False)
        self._states.restore(targets.masked_fill(is_none, -1), self._of_drafts.save(sources))
