"""Holds vLLM to its promise to zero each new attention block, in a pool whose blocks also hold other types.

Leftover state is NaN only by chance, and a rerun may overwrite that one NaN. So the promise is checked where it shows
for certain, and costs a served request nothing: in the unwritten rest of a rerun's last block.
"""

from collections.abc import Iterable

import torch

from kvcanary import Reason, Violation
from kvcanary.serving.guard import Guard

from .notes import Holding
from .release import CacheGroup


class ZeroingCheck:
    def __init__(self, guard: Guard, groups: Iterable[CacheGroup]) -> None:
        self._guard = guard
        self._groups = [group for group in groups if not (group.is_state or group.window or group.chunk) and group.kv]

    def look_at(self, rerun: Holding) -> None:
        """This waits for the device. One violation is enough, since every block would give the same."""
        for group in self._groups:
            column, written = divmod(rerun.length, group.block_size)
            if not written:
                continue
            start = rerun.block_ids[group.index][column] * group.block_size
            rest = torch.arange(start + written, start + group.block_size, device=group.kv[0].tensor.device)
            if torch.stack([view.read(rest).view(torch.uint8).any() for view in group.kv]).any():
                self._groups = []
                self._guard.found(Violation(Reason.NOT_ZEROED, self._guard.steps - 1, slot=start + written))
                return
