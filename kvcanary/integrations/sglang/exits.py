"""Checks each request as it gives up its KV: every byte, the tokens that it was fed, and the weights that wrote it."""

from array import array
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch

from kvcanary import Canary, Reason, Violation
from kvcanary.serving.guard import Guard

from . import release
from .lifetimes import TensorKeeper
from .pools import CacheSurvey, CheckedPool
from .read_backs import ReadBack, ReadBacks, SlotRecords
from .release import SglangPool, SglangRequest, SglangScheduler
from .weights import WeightUpdates


class ExitChecks:
    """An exit is noted on the scheduler's stream, and checked on the forward's before the next forward writes."""

    def __init__(
        self,
        scheduler: SglangScheduler,
        found: CacheSurvey,
        canaries: Mapping[CheckedPool[SglangPool], Canary],
        guard: Guard,
        weights: WeightUpdates,
        read_backs: ReadBacks,
    ) -> None:
        self._scheduler, self._guard, self._weights, self._read_backs = scheduler, guard, weights, read_backs
        self._full = canaries[found.full]
        self._draft = canaries[found.draft] if found.draft else None
        self._window = canaries[found.window] if found.window else None
        self._keeper = TensorKeeper(self._full.device)
        self.noted: defaultdict[Canary, defaultdict[str | int, list[torch.Tensor]]] = _no_slots()
        self._reads: list[ReadBack] = []

    def note(self, request: SglangRequest) -> None:
        """Call before its row is rewritten: the prefix cache may swap its slots for equal ones."""
        audits, could_be_stale = self._guard.settings.exit_audit, self._weights.could_read_stale_kv(request)
        if not (audits or could_be_stale):
            return
        name = release.request_name(request)
        slots = self._scheduler.table[release.table_row(request), : release.cached_length(request)].clone()
        self.noted[self._full][name].append(slots)
        if self._draft:
            self.noted[self._draft][name].append(slots)
        if self._window:
            self.noted[self._window][name].append(self._scheduler.window_slots()[slots])
        if could_be_stale:
            self._reads.append(self._weights.check_of(request, slots))
        if audits and not release.has_beams(request) and (sampled := release.fed_output(request)):
            first = release.prompt_length(request)
            check = partial(self._check_fed_tokens, name, self._guard.steps, first, sampled)
            self._reads.append(ReadBack(slots[first : first + len(sampled)], check))

    def check(self) -> None:
        noted, reads, self.noted, self._reads = self.noted, self._reads, _no_slots(), []
        with self._keeper.keeping(noted):
            self._guard.audit_exits(noted)
            self._read_backs.start(reads)

    def _check_fed_tokens(self, name: str, step: int, first: int, sampled: "array[int]", records: SlotRecords) -> None:
        """A decode step is fed on the device, before its token reaches the host. Its record says what it was given."""
        count = len(records.slots)
        expected = np.asarray(sampled)[:count]
        if records.tokens.tobytes() == expected.tobytes():  # the usual case, in a fraction of the time
            return
        in_place = records.is_live & (records.positions == np.arange(first, first + count))  # else a step has said so
        (wrong,) = (in_place & (records.tokens != expected)).nonzero()
        if len(wrong):
            index = int(wrong[0])
            slot = int(records.slots[index])
            violation = Violation(
                reason=Reason.WRONG_TOKEN,
                step=step,
                position=first + index,
                slot=slot,
                expected=int(expected[index]),
                found=int(records.tokens[index]),
                count=len(wrong),
                request_id=name,
            )
            self._guard.found(violation, pages=[slot])


def _no_slots() -> defaultdict[Canary, defaultdict[str | int, list[torch.Tensor]]]:
    return defaultdict(lambda: defaultdict(list))
