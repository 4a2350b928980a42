"""What healthy engines do that a careless checker would report, and the evidence that a run really did it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ._config import Blueprint
from ._faults import HAND_OVER, HYBRID, SINKS, STORE
from ._memory import Memory
from ._plan import Entry, Plan
from ._sample import Stream


@dataclass(frozen=True)
class Behaviour:
    name: str
    description: str
    setting: Mapping[str, Any] = field(default_factory=dict)


_RING = {"groups": ("ring",), "window": 6}

BEHAVIOURS = {
    behaviour.name: behaviour
    for behaviour in (
        Behaviour(
            "tree-speculation", "Siblings share a position, and accepted KV moves", {"draft_tokens": 4, "tree": True}
        ),
        Behaviour("padding-rows", "Padding rows stand before real ones", {"padding": 4, "reserve_zero": True}),
        Behaviour("padding-tokens", "Padding tokens follow the last request", {"padding": 4}),
        Behaviour("only-padding", "A batch holds nothing but padding", {"padding": 2, "reserve_zero": True}),
        Behaviour("fork", "A fork copies the page it shares before writing", {"slot_table": True}),
        Behaviour("offload", "KV is offloaded, and reloaded into newly allocated slots", {"offload": True}),
        Behaviour("same-step-prefix", "A request reads a prefix that another writes in the same step"),
        Behaviour("same-slot-twice", "Two requests write the same token into one slot in the same step"),
        Behaviour("rewritten-token", "A full cache hit rewrites its last token, with other rounding"),
        Behaviour("partial-page-freed", "A page is freed whole though partly written"),
        Behaviour("partial-page-copied", "A page is copied whole though partly written"),
        Behaviour("groups-take-turns", "Layer groups take turns in one slot", {"groups": ("full", "sliding")}),
        Behaviour(
            "merged-pages", "Duplicate pages merge, so a live request's slots change", {"merge_duplicates": True}
        ),
        Behaviour("drafts-overwritten", "Rejected drafts are overwritten, with no free", {"draft_tokens": 3}),
        Behaviour("no-new-tokens", "A request has no new tokens", {"idle_rows": True}),
        Behaviour("preemption", "A request is preempted and starts again"),
        Behaviour("row-reused", "A row goes to another request in the very next step"),
        Behaviour("eviction", "A cached page is evicted and reused at once"),
        Behaviour("window-release", "Pages outside the sliding window are released", {"groups": ("sliding",)}),
        Behaviour("ring-wraps", "A ring wraps", _RING),
        Behaviour("chunk-past-ring", "A chunk is longer than the ring, so real tokens go to a dummy slot", _RING),
        Behaviour("slot-zero", "Slot 0 and row 0 are real"),
        Behaviour("draft-model", "A draft model stores token p + 1 at position p", {"groups": ("full", "draft")}),
        Behaviour("run-ahead", "The scheduler plans a step before the last one has run"),
        Behaviour("state-zeroed", "A new request loads a used slot, which was zeroed for it", HYBRID),
        Behaviour("state-checkpoint", "A cache hit goes on from a checkpoint", HYBRID),
        Behaviour("state-fork", "A fork copies the state that it shares", HYBRID),
        Behaviour(
            "state-rollback", "Drafts each leave a state, and the accepted one is kept", HYBRID | {"draft_tokens": 3}
        ),
        Behaviour("sinks-kept", "The window slides past the sinks, whose pages stay", SINKS),
        Behaviour("store-load", "A prompt's KV comes from a store, rounded as its writer did", STORE),
        Behaviour("unguarded-writer", "A store's pages have no receipt", {"arrivals": "open-store", "seed": 4}),
        Behaviour("hand-over", "Another engine prefills a prompt, and hands its KV over", HAND_OVER),
        Behaviour("state-arrival", "A state comes with the KV", HYBRID | HAND_OVER),
    )
}


class BehaviourSpotter:
    """Notes the behaviours that show in a plan; the scheduler and the allocator note the rest."""

    def __init__(self, config: Blueprint, memory: Memory, reached: set[str]) -> None:
        self._config, self._memory, self._reached = config, memory, reached
        self._rows: dict[int, Stream] = {}
        self._last_writes: dict[int, tuple[Stream, int, bool, bool]] = {}  # slot: by, position, rejected, rounding

    def observe(self, plan: Plan, round_up: bool) -> None:
        requests, batch = plan.requests, plan.batches[0]
        writes = [slot for entry, _, _ in requests for slot in entry.slots if slot not in (self._config.dummy, -1)]
        written = set(writes)
        rows = {row: stream for _, stream, row in requests if stream.group == 0}
        is_padding = [entry.stream is None for entry in batch]
        self._note(
            {
                "tree-speculation": plan.moves,
                "padding-rows": is_padding != sorted(is_padding),
                "padding-tokens": batch[-1].row is None,
                "only-padding": not requests,
                "fork": plan.copies,
                "same-slot-twice": len(written) < len(writes),
                "partial-page-copied": any(source not in self._memory.live for source, _ in plan.copies),
                "row-reused": any(self._rows.get(row, stream) is not stream for row, stream in rows.items()),
                "slot-zero": 0 in written and 0 in rows,
            }
        )
        self._rows = rows
        for entry, stream, _ in plan.attending:
            self._observe_entry(entry, stream, written, round_up)

    def _observe_entry(self, entry: Entry, stream: Stream, written: set[int], round_up: bool) -> None:
        ring, start = stream.kind == "ring", entry.true_prefix_len
        self._note(
            {
                "no-new-tokens": start and not entry.tokens,
                "same-step-prefix": not ring and not written.isdisjoint(entry.prefix_slots),
                "ring-wraps": ring and entry.tokens and start > self._config.window,
                "chunk-past-ring": ring and self._config.dummy in entry.slots,
                "draft-model": stream.kind == "draft" and start,
            }
        )
        for slot, token, position in zip(entry.slots, entry.true_tokens, entry.true_positions, strict=True):
            if slot in self._memory.live and slot in self._last_writes:
                by, at, rejected, rounding = self._last_writes[slot]
                same_token = at == position and by.states[at + 1] == stream.states[at + 1] and not rejected
                self._note(
                    {
                        "drafts-overwritten": by is stream and rejected,
                        "rewritten-token": by is not stream and same_token and rounding != round_up,
                    }
                )
            self._last_writes[slot] = stream, position, token != stream.tokens[position], round_up

    def _note(self, shown: Mapping[str, object]) -> None:
        self._reached.update(name for name, holds in shown.items() if holds)
