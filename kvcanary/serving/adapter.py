"""What an engine's adapter gives a `Guard`: a survey of the engine's pools, and hooks that describe each forward."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from ..canary import Canary
from ..kv_view import KVView
from .setups import EngineSetup


@dataclass(frozen=True, kw_only=True, eq=False)
class PoolSpec:
    """One space of slots, which gets a canary of its own.

    Attributes:
        num_slots, kv, reserved_slots, padding_row, constants: As for `Canary`. With no `kv`, no bytes are read.
        opaque_kv, opaque_page_size: As for `Canary`: layers whose tokens are not rows. The size is by default the next.
        layers: For each view of `kv`, the model's layers that lie there: one, unless layer groups share their memory.
        page_size: How many slots the engine hands out at once. Exit audits and evictions name such pages.
        max_requests, max_new_tokens: The most that one forward brings.
        max_tokens: How many tokens the pool holds, if that is not `num_slots`, as in a pool of recurrent states.
        device: Where the records lie, if there is no `kv` to say so.
        default_checks: Fields of `Checks` that suit this engine better than the usual ones. The user's options win.
        fixed_checks: Fields of `Checks` that are the only ones to work in this pool. They win over the user's options.
    """

    num_slots: int
    page_size: int
    max_requests: int
    max_new_tokens: int
    kv: Sequence[KVView] = ()
    layers: Sequence[Sequence[int]] = ()
    opaque_kv: Sequence[torch.Tensor] = ()
    opaque_page_size: int | None = None
    reserved_slots: Iterable[int] = ()
    padding_row: int | None = None
    constants: Sequence[torch.Tensor] = ()
    max_tokens: int | None = None
    device: torch.device | None = None
    default_checks: Mapping[str, Any] = field(default_factory=dict)
    fixed_checks: Mapping[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class Survey:
    """What an adapter found in one worker.

    Attributes:
        pools: Empty for a model that keeps no paged cache, which is no failure.
        covered, not_covered: Phrases that complete "checks:" and "does not check:" in the worker's announcement.
        rank, ranks: This worker's number, among all those of the engine on every host. `kvcanary run` gives no clean
            verdict unless it has heard from each.
        setup: The model, the flags and the sizes, for incidents and metrics.
    """

    pools: list[PoolSpec] = field(default_factory=list)
    covered: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)
    rank: int = 0
    ranks: int = 1
    setup: EngineSetup = field(default_factory=EngineSetup)


class Adapter(Protocol):
    """`Guard.attach` calls these two in turn, once the pools have their final size and hold no KV.

    The hooks then call the guard directly, in the engine's own order of streams. `Guard` lists those calls.
    """

    def survey(self) -> Survey:
        """Read the engine, and change nothing. Raise `unsupported(...)` if it cannot be guarded."""

    def connect(self, canaries: Sequence[Canary]) -> None:
        """Hook the engine through `guard.patches`. There is one canary for each of the survey's pools, in order."""
