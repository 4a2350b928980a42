"""Knows which requests compute from KV that is known to be bad. No receipt or note may vouch for what they write."""

from collections.abc import Iterable

from .notes import RequestKV, StepNotes, allocated_blocks, holds_any
from .release import ScheduledStep


class SpoiledRequests:
    """In "log" mode a bad arrival stays in the prefix cache, and no violation names those that hit it there."""

    def __init__(self) -> None:
        self._blocks: set[int] = set()  # until they are allocated again
        self._names: set[str] = set()  # until they give up their KV

    def add_blocks(self, blocks: Iterable[int]) -> None:
        self._blocks.update(blocks)

    def add(self, name: str) -> None:
        self._names.add(name)

    def follow(self, step: ScheduledStep, notes: StepNotes) -> None:
        self._names.difference_update(step.finished_req_ids, step.preempted_req_ids or ())
        if self._blocks:
            self._blocks -= allocated_blocks(notes)

    def __contains__(self, kv: RequestKV) -> bool:
        if holds_any(kv.block_ids, self._blocks):
            self._names.add(kv.name)  # for a window lets go of its blocks
        return kv.name in self._names
