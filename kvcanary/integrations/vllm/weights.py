"""Notices that the weights or an adapter have changed, and finds the new requests that hit KV from before."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from kvcanary.serving.patches import ReportingPatches
from kvcanary.serving.weights import IdleLooks, sample_digest

from . import needs
from .notes import StepNotes, allocated_blocks
from .release import NULL_BLOCK, CacheGroup, Lora, NewRequest, ScheduledStep, VllmWorker, adapter_of


class StaleHit(NamedTuple):
    request: NewRequest
    group: CacheGroup
    position: int
    block: int


class WeightsVersion(NamedTuple):
    """KV that is computed twice under equal versions is the same."""

    adapter: Lora | None
    of_model: int
    of_adapter: int


class Weights:
    """Gives each block an age: how many changes there had been when a request got it.

    Loading the same values again is no change. Until the first change, a step costs nothing here.
    """

    def __init__(
        self, worker: VllmWorker, groups: list[CacheGroup], patches: ReportingPatches, allows_stale: bool
    ) -> None:
        self._worker, self._groups, self._allows_stale = worker, groups, allows_stale
        self._digest = self._sample() if needs.is_on(needs.WEIGHTS) else None
        self.may_have_changed = False
        self.changes = 0
        self._changed_at = 0  # the count of changes when the model's own weights last changed
        self._version = 0  # of the model's own weights. It also counts the changes that no hook saw
        self._idle_looks = IdleLooks(self.look_for_unseen_change)
        self._ages = np.zeros(worker.num_blocks, dtype=np.int64)
        self._loaded: dict[int, bytes | None] = {}  # each adapter's digest, by its number
        self._reloads: Counter[int] = Counter()  # how often that digest has changed
        self._cached: dict[tuple[str, str], tuple[bytes | None, int]] = {}  # by name and path: a digest, and since when
        if needs.is_on(needs.WEIGHTS):
            for site in worker.weight_sites():
                patches.follow(*site, before=self._doubt)
        if worker.has_adapters and needs.is_on(needs.ADAPTERS):
            patches.follow(*worker.load_adapter, after=self._loaded_adapter)

    def _sample(self) -> bytes | None:
        """None if the weights cannot be read. Every update that a hook sees then counts as a change."""
        return None if self._worker.rotates_weights else sample_digest(self._worker.parameters())

    def _doubt(self, *args: Any, **kwargs: Any) -> None:
        self.may_have_changed = True

    def look_for_change(self) -> None:
        """Call it before a forward if `may_have_changed`. An update may come in hundreds of parts, and is whole now."""
        before, self._digest = self._digest, self._sample()
        self.may_have_changed = False
        if self._digest is None or self._digest != before:
            self.changes += 1
            self._changed_at = self.changes
            self._version += 1

    def look_for_unseen_change(self) -> bool:
        """A trainer may write straight into the parameters. Nothing then tells which blocks came before it did."""
        if (digest := self._sample()) == self._digest:
            return False
        if self._allows_stale:
            self.look_for_change()
        else:  # no block ages, so a rerun finds the requests that hit the old KV
            self._digest, self._version = digest, self._version + 1
        return True

    def look_after_idling(self) -> None:
        if self._digest is not None:
            self._idle_looks.take_one()

    def version(self, adapter: Lora | None) -> WeightsVersion:
        return WeightsVersion(adapter, self._version, self._reloads[adapter.number] if adapter else 0)

    @property
    def digest(self) -> bytes | None:
        return self._digest

    def has_loaded(self, adapter: Lora) -> bool:
        return adapter.number in self._loaded

    def adapter_digest(self, adapter: Lora) -> bytes | None:
        return self._loaded.get(adapter.number)

    def _loaded_adapter(self, loaded: Any, asked_for: Any) -> None:
        adapter, tensors = self._worker.read_adapter(loaded, asked_for)
        digest = sample_digest(tensors)
        if self._loaded.get(adapter.number, digest) != digest:
            self._reloads[adapter.number] += 1
        self._loaded[adapter.number] = digest
        self._valid_since(adapter)  # which counts a change now, before a load gets blocks

    def hold_old_kv(self, blocks: Iterable[int]) -> None:
        """A request that was in flight has loaded its KV from before a change into these."""
        self._ages[list(blocks)] = -1

    def follow(self, step: ScheduledStep, notes: StepNotes) -> list[StaleHit]:
        """Call it once the step's forward, which may load an adapter, has been launched."""
        valid_since = {new.req_id: self._valid_since(adapter_of(new)) for new in step.scheduled_new_reqs}
        if not self.changes:
            return []
        copied = [(target, self._ages[source]) for source, target in step.kv_cache_block_copies or ()]
        self._ages[list(self._new_blocks(step, notes))] = self.changes
        for target, age in copied:
            self._ages[target] = age
        hits = (self._stale_hit(new, valid_since[new.req_id]) for new in step.scheduled_new_reqs)
        return [hit for hit in hits if hit]

    def _valid_since(self, adapter: Lora | None) -> int:
        """The least age of the blocks that a request with this adapter may hit."""
        if adapter is None:
            return self._changed_at
        key, digest = (adapter.name, adapter.path), self._loaded.get(adapter.number)
        cached_digest, since = self._cached.setdefault(key, (digest, 0))
        if cached_digest != digest:
            self.changes += 1
            since = self.changes
            self._cached[key] = (digest, since)
        return max(since, self._changed_at)

    def _new_blocks(self, step: ScheduledStep, notes: StepNotes) -> Iterator[int]:
        """The notes name those of loads and checkpoints. In a plain pool they name none, and the step names all."""
        yield from allocated_blocks(notes)
        for by_group in filter(None, step.scheduled_cached_reqs.new_block_ids):
            for blocks in by_group:
                yield from blocks
        for new in step.scheduled_new_reqs:
            for group in self._groups:
                yield from new.block_ids[group.index][_blocks_for(new.num_computed_tokens, group) :]

    def _stale_hit(self, request: NewRequest, valid_since: int) -> StaleHit | None:
        for group in self._groups:
            hit = np.array(request.block_ids[group.index][: _blocks_for(request.num_computed_tokens, group)], dtype=int)
            if len(stale := np.flatnonzero((hit != NULL_BLOCK) & (self._ages[hit] < valid_since))):
                return StaleHit(request, group, int(stale[0]) * group.block_size, int(hit[stale[0]]))
        return None


def _blocks_for(tokens: int, group: CacheGroup) -> int:
    return -(-tokens // group.block_size)
