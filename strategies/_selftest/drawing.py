"""The batch that the command line draws for a finding."""

from typing import Any

from kvcanary import Batch

from .._forward.built_step import BuiltStep
from .._forward.memory import GuardBands
from .lifetimes import LifetimeCase
from .oracles.differential import CPU
from .steps import OneStep, as_step


def damaged_batch(case: Any) -> Batch | None:
    """The table that a case steps with, if it has one, and if its window alone says where each position lies."""
    if isinstance(case, LifetimeCase):
        case = case.as_step()
    if not isinstance(case, OneStep):
        return None
    built = BuiltStep(as_step(case), CPU)
    with GuardBands(lambda start, end: None).in_use():  # which leave a far pool's records untouched
        built.adopt(canary := built.canary(backend="reference"))
        built.plant(canary)
    batch = built.batch
    is_drawable = isinstance(batch, Batch) and not (batch.ring and (batch.ring_size or batch.pinned_lens is not None))
    return batch if is_drawable else None
