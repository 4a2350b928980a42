"""Forwards over a pool of recurrent states, and the faults that they take."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from hypothesis import strategies as st

from kvcanary import validation

from .. import _journal
from .._bounds import check_flags, sizes
from .._fields import Checked
from .._saved.registry import saved_as
from .batch_case import BatchCase
from .batch_fields import RequestCase
from .batch_form import BatchForm, Span
from .batches import TILE_EDGES, batches, checked_batches
from .built_step import PlantedFault, plant_one
from .damage.registry import DAMAGE, Need
from .kv_layouts import KVLayout, LayerCase
from .layout import lay_out
from .state_placement import StateTensors
from .step_case import Damage, RequestGroup, StepCase

STATE_KINDS = tuple(name for name, kind in DAMAGE.items() if kind.public and Need.STATES in kind.needs)

_POOL = (LayerCase("bfloat16", 4, 3), LayerCase("float32", 2, 16))  # a convolution's state, and a temporal one


@saved_as("states")
@dataclass(frozen=True)
class StateCase(Checked):
    """One healthy forward over a pool of recurrent states, as plain data.

    A request loads its state, and its last token overwrites that slot. One with `parents` has drafts: each leaves a
    state, in the slots where the last step's drafts left theirs, and it loads the one of those that was accepted. One
    that `shares`, and has the prefix length of the request before it, is a fork: both load one slot, and write others.

    Args:
        batch: The requests, and the engine's conventions. It has no pages and no window.
        checkpoint_every: Outside drafts, a token that brings a request to a multiple of this length leaves a state too.
        zeroed: Whether a request with no prefix loads a slot of zeros, and not -1.
    """

    batch: BatchCase
    checkpoint_every: Span | None = None
    zeroed: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._form().check(self.batch)

    def build(self, device: torch.device | str = "cpu") -> StateTensors:
        """The batch's tensors on `device`, with what a canary needs to check them."""
        tensors = lay_out(self.batch, self._form(), torch.device(device))
        assert isinstance(tensors, StateTensors)
        _journal.note(self)
        return tensors

    def plant(self, kind: str, device: torch.device | str = "cpu", **options: Any) -> PlantedFault:
        """This forward on `device`, joined by a request with a fault. `options` are `Canary`'s, but for `kv`.

        Args:
            kind: "stale_state", "state_not_loaded", "early_checkpoint", "rejected_draft", "uncopied_fork",
                "changed_layer" or "unwritten_state".
        """
        planted = plant_one(self._with_a_victim(kind), device, options)
        _journal.note(self)
        return planted

    def _form(self) -> BatchForm:
        return BatchForm(kind="states", checkpoint_every=self.checkpoint_every, zeroed=self.zeroed)

    def _as_step(self, *more: RequestGroup) -> StepCase:
        groups, kv = (*map(RequestGroup.of, self.batch.requests), *more), KVLayout(_POOL, seed=self.batch.seed)
        return StepCase.of(self.batch, requests=groups, form=self._form(), kv=kv, check_finite=True)

    def _with_a_victim(self, kind: str) -> StepCase:
        validation.choice("kind", kind, STATE_KINDS)
        return self._as_step(RequestGroup(3, 1, (Damage(kind, layer=self.batch.seed % len(_POOL)),)))


def state_batches(
    *, batch: st.SearchStrategy[BatchCase] | None = None, checkpoints: bool = True
) -> st.SearchStrategy[StateCase]:
    """Healthy forwards over recurrent states: first tokens, checkpoints, forks, drafts after a rollback, and padding.

    Args:
        batch: The strategy for the requests, by default `batches`. Its pages and windows are left out. Its `sharing`
            gives forks, and its `trees` drafts.
        checkpoints: Whether to allow states that are left inside a chunk.
    """
    check_flags(checkpoints=checkpoints)
    intervals = st.none() | sizes(1, 16) | sizes(1, TILE_EDGES[-1], TILE_EDGES) if checkpoints else st.none()
    speculating = batches(min_extend_len=2, max_extend_len=9, windows=False).map(_with_drafts)
    drawn = batches(windows=False) | speculating if batch is None else checked_batches(batch)
    return st.builds(StateCase, drawn.map(_for_states), intervals, st.booleans())


def _with_drafts(batch: BatchCase) -> BatchCase:
    """Each request that has no tree of drafts gets a chain."""
    chains = (replace(each, parents=each.parents or tuple(range(-1, each.extend_len - 1))) for each in batch.requests)
    return replace(batch, requests=tuple(chains))


def _for_states(batch: BatchCase) -> BatchCase:
    """Sharing becomes a fork."""
    requests: list[RequestCase] = []
    for request in batch.requests:
        prefix = requests[-1].prefix_len if request.shares and requests else request.prefix_len
        requests.append(replace(request, prefix_len=prefix))
    return replace(batch, requests=tuple(requests), page_size=1, sliding_window=None, ring=False)
