"""Follows updates of the weights, and finds the new requests that read KV from before one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kvcanary import Canary, Reason, Violation
from kvcanary.serving.guard import Guard
from kvcanary.serving.weights import IdleLooks, sample_digest

from . import release
from .read_backs import ReadBack, SlotRecords
from .release import SglangRequest, SglangScheduler
from .requests import RequestNote, ServedRequests


class WeightUpdates:
    """A slot's record has the step that wrote it, also after a trip to the host, and that tells old KV from new."""

    def __init__(self, scheduler: SglangScheduler, served: ServedRequests, guard: Guard, canary: Canary) -> None:
        self._scheduler, self._served, self._guard, self._canary = scheduler, served, guard, canary
        self.version = 0  # it counts every update, so it is the same on every rank
        self.unseen_changes = 0  # those that no hook saw. Each rank finds them in its own time
        self.first_fresh_step = 0  # KV from before this step is stale
        self.is_updating = False  # between the beginning and the end of an update in parts
        self.may_have_new_scales = False
        self.digest: bytes | None = None
        self._fresh_before_parts = 0
        self._idle_looks = IdleLooks(self.look_for_unseen_change)

    def hook(self, settle: Callable[[], None]) -> None:
        """`settle` finishes the checks that are under way."""
        sites, follow = self._scheduler.weight_sites(), self._guard.patches.follow
        self.digest = sample_digest(self._scheduler.weights())
        for site in sites.whole_updates:
            follow(*site, after=self._after_whole_update)
        follow(*sites.begin, before=self._before_first_part)
        for site in sites.parts:
            follow(*site, after=self._after_part)
        follow(*sites.end, after=self._after_last_part)
        for site in (*sites.whole_updates, sites.begin, *sites.departures):
            follow(*site, before=lambda *args, **kwargs: settle())
        for site in (*sites.whole_updates, *sites.parts, sites.end, *sites.departures, sites.returns):
            follow(*site, after=self._after_any_change)

    def _after_any_change(self, *args: Any, **kwargs: Any) -> None:
        self.may_have_new_scales = True

    def _after_whole_update(self, outcome: tuple[bool, str], updater: Any, *args: Any, **kwargs: Any) -> None:
        succeeded, _message = outcome
        if succeeded and self._scheduler.updates_served_model(updater):
            self.version += 1
            if self._differ_from_the_last_seen() is not False:
                self.first_fresh_step = self._guard.steps

    def _before_first_part(self, updater: Any) -> None:
        if self._scheduler.updates_served_model(updater):
            self.is_updating, self._fresh_before_parts = True, self.first_fresh_step

    def _after_part(self, outcome: tuple[bool, str], updater: Any, *args: Any, **kwargs: Any) -> None:
        """The weights are unpacked until the last part, so whether they differ cannot be told yet."""
        succeeded, _message = outcome
        if succeeded and self._scheduler.updates_served_model(updater):
            self.version += 1
            self.first_fresh_step = self._guard.steps

    def _after_last_part(self, error: str | None, updater: Any, *, run_post_load: bool) -> None:
        if not self._scheduler.updates_served_model(updater):
            return
        self.is_updating = False
        self.version += 1
        if self._differ_from_the_last_seen() is False:
            self.first_fresh_step = self._fresh_before_parts
        elif run_post_load:  # no part came through SGLang, so the trainer has written to the weights itself
            self.first_fresh_step = self._guard.steps

    def _differ_from_the_last_seen(self) -> bool | None:
        """None if their bytes cannot be read. An update may well bring the values that were there."""
        last, self.digest = self.digest, sample_digest(self._scheduler.weights())
        return None if self.digest is None else self.digest != last

    def look_for_unseen_change(self) -> bool:
        """A trainer that shares the GPU may write straight into the parameters. Nothing then tells when it did."""
        if self.is_updating or not self._differ_from_the_last_seen():
            return False
        self.unseen_changes += 1
        if self._guard.settings.allow_stale_weights:  # else a rerun is to find the requests that hit the old KV
            self.first_fresh_step = self._guard.steps
        return True

    def look_after_idling(self) -> None:
        if self.digest is not None:
            self._idle_looks.take_one()

    def computed_all_of(self, note: RequestNote) -> bool:
        """Whether the weights that are loaded now gave all of a request's KV, as far as is known."""
        is_same = (note.weights_version, note.unseen_changes) == (self.version, self.unseen_changes)
        return is_same and not (note.read_stale_kv or self.is_updating)

    def accept_scales(self) -> None:
        """Call on the forward's stream, before a step."""
        self.may_have_new_scales = False
        self._canary.accept_constants()

    def cache_flushed(self) -> None:
        self.first_fresh_step = self._fresh_before_parts = 0

    def could_read_stale_kv(self, request: SglangRequest) -> bool:
        """A request that began before the update carries on from its old KV, and that is no fault."""
        if not self.first_fresh_step:
            return False
        note = self._served.note(request)
        return note.weights_version == self.version and not note.read_stale_kv

    def check_of(self, request: SglangRequest, slots: torch.Tensor) -> ReadBack:
        """`slots` are the request's, from position 0 on."""
        name, note = release.request_name(request), self._served.note(request)
        return ReadBack(slots, partial(self._check, name, note, self.first_fresh_step, self._guard.steps))

    def _check(self, name: str, note: RequestNote, first_fresh_step: int, step: int, records: SlotRecords) -> None:
        (stale,) = (records.is_live & (records.writer_steps < first_fresh_step)).nonzero()
        if not len(stale) or note.read_stale_kv:
            return
        note.read_stale_kv = True
        if not self._guard.settings.allow_stale_weights:
            position = int(stale[0])
            slot = int(records.slots[position])
            violation = Violation(
                reason=Reason.STALE_WEIGHTS, step=step, position=position, slot=slot, count=len(stale), request_id=name
            )
            self._guard.found(violation, pages=[slot])
