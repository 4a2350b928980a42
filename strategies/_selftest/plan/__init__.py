"""The cases that every campaign on kvcanary's own kernels runs. Their edges come from the kernels' tuning."""

from itertools import zip_longest
from random import Random

import torch

from ..._forward.wide import WideCase
from .edges import budgets, prefixes, short_steps, sizes, small, writes
from .kinds import alone, kinds
from .planner import Planner
from .pools import far, kv, long_states
from .spellings import spellings

# Each group, and how many of its cases it runs in a turn.
_GROUPS = {kinds: 1, prefixes: 1, alone: 6, sizes: 1, far: 1, writes: 2, kv: 1, budgets: 4, spellings: 2}
_GROUPS |= {short_steps: 2, small: 1, long_states: 1}


def planned_wide(random: Random, device: torch.device) -> list[WideCase]:
    """The groups take turns, so that a short run has the first of each."""
    plan = Planner(random, device)
    places = [cases for group, share in _GROUPS.items() for cases in [group(plan)] * share]
    return [case for turn in zip_longest(*places) for case in turn if case]
