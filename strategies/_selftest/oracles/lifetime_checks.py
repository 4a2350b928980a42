"""What the kernels must do with calls on slots: all that the reference does."""

import torch

from ..lifetimes import LifetimeCase
from .differential import BackendPair, Discrepancy


def check_lifetimes(case: LifetimeCase, device: torch.device) -> None:
    pair = BackendPair(case.as_step(), device, constants=case.constants)
    for call in case.calls:
        # Mentions of one destination have one source, so they store the same record and no race shows.
        ours, theirs = pair.run(call.apply)
        if ours is not None and theirs is not None and not torch.equal(ours, theirs):
            raise Discrepancy(f"save differs in {call}:\n  reference {ours.tolist()}\n  kernels   {theirs.tolist()}")
        pair.compare()
