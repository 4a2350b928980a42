"""The cases that every campaign on kvcanary's own kernels runs. Their edges come from the kernels' tuning."""

from itertools import zip_longest
from random import Random

import torch

from ..._forward.step_case import StepCase
from .case_maker import CaseMaker
from .edges import budgets, prefixes, short_steps, sizes, small, writes
from .forms import forms
from .kinds import alone, kinds
from .pools import far, kv, long_states, opaque

# Each series of cases, and how many of them it runs in a turn.
_SERIES = {
    kinds: 1,
    prefixes: 1,
    alone: 6,
    sizes: 1,
    far: 1,
    writes: 2,
    kv: 1,
    budgets: 4,
    forms: 2,
    short_steps: 2,
    small: 1,
    long_states: 1,
    opaque: 1,
}


def planned_wide(random: Random, device: torch.device) -> list[StepCase]:
    """The series take turns, so that a short run has the first of each."""
    plan, places = CaseMaker(random, device), []
    for series, share in _SERIES.items():
        places += [series(plan)] * share  # It is one iterator, so each of its places takes the next case.
    return [case for turn in zip_longest(*places) for case in turn if case]
