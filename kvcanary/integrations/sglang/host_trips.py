"""Follows KV and recurrent states to HiCache's host tier and back. Their records stay on the device meanwhile."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from kvcanary import Canary
from kvcanary.records import RECORD_WORDS, SAMPLED
from kvcanary.serving.patches import Hook

from .lifetimes import SlotLifetimes, TensorKeeper
from .pools import CacheSurvey, CheckedPool
from .release import SglangPool, SglangScheduler
from .release_transfers import HOST_KV, HOST_STATES, HostMove, HostTier, host_moves
from .storage import StoredPages


class _Landing(NamedTuple):
    """Loads of KV that the host has ended, and the device may not have."""

    slots: list[torch.Tensor]
    is_done: torch.cuda.Event


class HostTrips:
    def __init__(
        self,
        scheduler: SglangScheduler,
        tier: HostTier,
        found: CacheSurvey,
        canaries: Mapping[CheckedPool[SglangPool], Canary],
        lifetimes: SlotLifetimes,
    ) -> None:
        self._scheduler, self._tier, self._lifetimes = scheduler, tier, lifetimes
        self._device = canaries[found.full].device
        self._keeper = TensorKeeper(self._device)
        # For each pool on the host, the canaries whose slots it takes, with a record for each of its places.
        self._records: dict[str, dict[Canary, torch.Tensor]] = {HOST_KV: {}, HOST_STATES: {}}
        for name, pool in (HOST_KV, found.full), (HOST_KV, found.draft), (HOST_STATES, found.states):
            if pool:
                shape = (tier.num_places(name), RECORD_WORDS)
                self._records[name][canaries[pool]] = torch.zeros(shape, dtype=torch.int64, device=self._device)
        self.loads: list[HostMove] = []  # those under way, with their slots on the device
        self._landing: list[_Landing] = []
        self.stored: StoredPages | None = None

    def write(self, original: Hook, device_indices: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        places = original(device_indices, *args, **kwargs)
        for move in () if places is None else host_moves(device_indices, places, kwargs.get("extra_pools")):
            self._lifetimes.note(partial(self._save, move.pool), *map(self._on_device, (move.slots, move.places)))
            if self.stored:
                self.stored.overwritten(move)
        return places

    def expect(self, pool: str, places: torch.Tensor, saved: torch.Tensor) -> None:
        """A store has filled these places. `saved` says with what, and has no fingerprints."""
        if pool == HOST_STATES:
            saved[:, 3] |= SAMPLED
        self._lifetimes.note(partial(self._keep, pool), *map(self._on_device, (places, saved)))

    def note_loads(self) -> bool:
        """Note those that are about to start, and say if there are any. Until they end, no sweep reads their slots."""
        new = [load._replace(slots=self._on_device(load.slots)) for load in self._tier.queued_loads()]
        for load in new:
            for canary in self._records[load.pool]:
                self._lifetimes.note(canary.allocate, load.slots)
        self.loads += [load._replace(places=load.places.clone()) for load in new]
        return bool(new)

    def end_loads(self) -> None:
        """Call on the forward's stream, which then waits until all layers have arrived."""
        loads, self.loads = self.loads, []
        self._scheduler.hold_forward_stream_for(self._tier.load_stream)  # a forward waits only for those that it reads
        with self._keeper.keeping(loads):
            for load in loads:
                places = self._on_device(load.places)
                for canary, records in self._records[load.pool].items():
                    canary.restore(load.slots, records[places])
                if self.stored:  # what came from a store has only now got fingerprints
                    self._save(load.pool, load.slots, places)
            if self.stored:
                self.stored.loaded(loads)
        self._landing = [each for each in self._landing if not each.is_done.query()]
        if slots := [load.slots for load in loads if load.pool == HOST_KV]:
            self._landing.append(_Landing(slots, self._scheduler.mark_forward_stream()))

    def wait_for_loads_into(self, slots: torch.Tensor) -> None:
        """Call before the scheduler's stream reads these slots or their records. It seldom has to wait."""
        for loaded, is_done in self._landing:
            if not is_done.query() and torch.isin(slots, torch.cat(loaded)).any():
                is_done.synchronize()

    def _save(self, pool: str, slots: torch.Tensor, places: torch.Tensor) -> None:
        for canary, records in self._records[pool].items():
            records[places] = canary.save(slots)

    def _keep(self, pool: str, places: torch.Tensor, saved: torch.Tensor) -> None:
        for records in self._records[pool].values():
            records[places] = saved

    def _on_device(self, values: torch.Tensor) -> torch.Tensor:
        """A copy."""
        device = self._device
        return values.clone() if values.device == device else values.pin_memory().to(device, non_blocking=True)
