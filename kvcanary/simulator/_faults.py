"""The fault model, and what injects one fault into an engine."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, TypeVar

from kvcanary.validation import error

from ._config import SimulatorConfig

T = TypeVar("T")


@dataclass(frozen=True)
class Fault:
    name: str
    kind: int | None  # its row in the fault model
    description: str
    needs: Mapping[str, Any] = field(default_factory=dict)  # what the canary must be told, to see it
    setting: Mapping[str, Any] = field(default_factory=dict)  # engine features that give it a chance to happen
    unread: bool = False  # must be reported even if nobody reads the damage
    repeats: bool = False  # stays on after it first fires

    def unmet_needs(self, config: SimulatorConfig) -> dict[str, Any]:
        needs = {"digests": True, **self.needs}
        if needs.get("lifetimes") == "freed" and config.lifetimes == "tracked":  # which reports frees too
            del needs["lifetimes"]
        return {name: value for name, value in needs.items() if getattr(config, name) != value}

    def enable(self, config: SimulatorConfig) -> SimulatorConfig:
        """The configuration in which this fault can happen, and the canary can see it."""
        config = replace(config, **self.setting, **self.unmet_needs(config))
        # A digest is compared with the last slot of a prefix, which a window of 1 never reads.
        return replace(config, window=2) if "sinks" in config.groups and config.window == 1 else config


_FREED = {"lifetimes": "freed"}
_TRACKED = {"lifetimes": "tracked"}
_FINITE = {"check_finite": True}
_CACHE = {"prefix_cache": True}
_UNCACHED = {"prefix_cache": False}
_UNEXPECTED = {"expected_tokens": False}
_OFFLOAD = {"offload": True}
_DRAFTS = {"draft_tokens": 3}
_PADDING = {"padding": 4}
_SLIDING = {"groups": ("sliding",), "window": 8, "prefix_cache": False}
_SLIDING_TO_DUMMY = {"groups": ("sliding",), "window": 8, "reserve_zero": True}
HYBRID: dict[str, Any] = {"groups": ("full", "state")}
_SURVIVING = HYBRID | _OFFLOAD  # a preempted request keeps its state, and so goes on to load it
SINKS = {"groups": ("sinks",)}
STORE: dict[str, Any] = {"arrivals": "store"}
HAND_OVER = {"arrivals": "hand-over"}
_STORE = STORE | _UNCACHED  # so that the store is asked for prefixes that were seen before, too

FAULTS = {
    fault.name: fault
    for fault in (
        Fault("live-slot-reused", 1, "A live page is given to a second request, in a later step"),
        Fault("slot-given-twice", 1, "One page is given to two requests in the same step"),
        Fault("foreign-entry", 2, "A table entry points at another request's page"),
        Fault("swapped-entries", 3, "Two table entries are swapped"),
        Fault("reserved-entry", 4, "An entry inside the prefix names the dummy page", {}, {"reserve_zero": True}),
        Fault("entry-past-end", 5, "A table entry is past the end of the pool"),
        Fault("row-past-end", 5, "A request's row is past the end of the table", unread=True),
        Fault("length-past-end", 5, "A prefix length is past the end of the row", unread=True),
        Fault("negative-entry", 6, "A table entry is negative"),
        Fault("key-collision", 7, "The prefix cache returns the pages of other tokens", {}, _CACHE, repeats=True),
        Fault("salt-ignored", 8, "The prefix cache leaves the salt out of its key", {}, _CACHE, repeats=True),
        Fault("freed-prefix", 9, "A prefix page is freed and not yet reused", _FREED),
        Fault("freed-in-flight", 9, "A cancel frees pages that a queued forward still uses", _FREED),
        Fault("unwritten-prefix", 10, "The prefix length covers a token that was never computed"),
        Fault("stale-row", 10, "A cache hit is not written to the table, so the row's leftovers are read", {}, _CACHE),
        Fault("reload-not-awaited", 10, "A request runs before its reload has landed", {}, _OFFLOAD),
        Fault("first-chunk-position", 11, "Positions are off by one in the first chunk", unread=True),
        Fault("chunk-edge-position", 11, "Positions are off by one from a chunk edge on", unread=True),
        Fault("first-key-bit", 12, "One bit flips in the first layer's K"),
        Fault("last-value-bit", 13, "One bit flips in the last layer's V"),
        Fault("swapped-layers", 14, "Two middle layers are swapped"),
        Fault("stale-layer", 15, "A reload leaves one layer stale", {}, _OFFLOAD, unread=True),
        Fault("no-copy-on-write", 16, "Forks write different tokens into the page they share", repeats=True),
        Fault("foreign-salt-write", 16, "A request with another salt writes its KV into a cached page", {}, _CACHE),
        Fault("write-slot-mismatch", 17, "A write slot disagrees with the table", unread=True),
        Fault("last-write-mismatch", 17, "A write slot disagrees with the table in a request's last step", unread=True),
        Fault("padding-write", 18, "Padding is written into a real slot", {}, _PADDING, unread=True),
        Fault("rejected-draft-kept", 19, "A rejected draft token stays in the prefix", {}, _DRAFTS),
        Fault("window-page-freed", 20, "A page is freed while inside the sliding window", _FREED, _SLIDING),
        Fault("window-page-unmapped", 20, "A page inside the window gives way to the dummy", {}, _SLIDING_TO_DUMMY),
        Fault("nan-written", 21, "The model writes NaN", _FINITE, unread=True),
        Fault("infinity-written", 21, "The model writes infinity", _FINITE, unread=True),
        Fault("idle-damage", 23, "One bit flips in a cached page that no request holds", {}, _CACHE, unread=True),
        Fault("double-free", None, "A page is freed twice", _TRACKED, unread=True),
        Fault("double-allocation", None, "A page is allocated while it is held", _TRACKED, unread=True),
        Fault("leak", None, "A finished request keeps a page", _TRACKED, unread=True),
        Fault("wrong-token", None, "The model is fed a wrong token", {"expected_tokens": True}, unread=True),
        Fault("wrong-token-later", None, "The model is fed a wrong token, with no expected_tokens", {}, _UNEXPECTED),
        Fault("skipped-copy", None, "A fork's copy is skipped altogether"),
        Fault("lost-copy", None, "A fork's copy is reported to the canary, but moves no bytes", unread=True),
        Fault("skipped-write", None, "A token's KV is never written", {**_FREED, "poison": True}, unread=True),
        Fault(
            "stale-state", None, "A new request loads the state that its slot's last owner left", {}, HYBRID | _UNCACHED
        ),
        Fault("state-not-loaded", None, "A request with a prefix starts from no state", {}, HYBRID),
        Fault("state-not-written", None, "A forward leaves a state or a checkpoint as it was", {}, HYBRID, unread=True),
        Fault("early-checkpoint", None, "A checkpoint is taken a token early", {}, HYBRID | _CACHE, repeats=True),
        Fault("state-not-copied", None, "Forks go on in the one state that they share", {}, _SURVIVING, repeats=True),
        Fault("rejected-state-kept", None, "A rollback keeps a rejected draft's state", {}, HYBRID | _DRAFTS),
        Fault("sink-page-freed", None, "A page of sinks behind the window is freed, and not yet reused", _FREED, SINKS),
        Fault("swapped-pages", 24, "A store gives one prompt the pages of another", {}, _STORE, unread=True),
        Fault("foreign-tenant-pages", 24, "A store leaves the salt out of its key", {}, _STORE, unread=True),
        Fault("crossed-hand-over", 24, "A request is handed the KV of another", {}, HAND_OVER, unread=True),
        Fault("zeroed-pages", 25, "A store returns zeros", {}, _STORE, unread=True),
        Fault("stored-bit", 25, "One bit flips in a stored page", {}, _STORE, unread=True),
        Fault("failed-store", 25, "A write to a store fails half way, and its key stays", {}, _STORE, unread=True),
        Fault("hand-over-cut-short", 25, "A hand-over's last layer never lands", {}, HAND_OVER, unread=True),
        Fault("null-state-stored", 26, "Zeros are stored as a prefix's state", {}, HYBRID | _STORE, unread=True),
        Fault("wrong-state-stored", 26, "The state that is stored is a token early", {}, HYBRID | _STORE, unread=True),
    )
}


class FaultInjector:
    """Once turned on, a fault fires at its first chance. The injector remembers when, and on which slots."""

    def __init__(self) -> None:
        self.fault: Fault | None = None
        self.random = Random(0)
        self.fired_at: int | None = None
        self.slots: set[int] = set()
        self.now = 0  # the forward being planned or run

    def turn_on(self, fault: Fault, seed: int) -> None:
        if self.fault:
            raise error(f"an engine takes one Inject, and {self.fault.name} is on already")
        self.fault, self.random = fault, Random(seed)

    @property
    def armed(self) -> str | None:
        """The name of the fault that is waiting for its chance."""
        return self.fault.name if self.fault and (self.fired_at is None or self.fault.repeats) else None

    def fire(self, slots: Iterable[int]) -> None:
        if self.fired_at is None:
            self.fired_at = self.now
        self.slots.update(slots)

    def fires(self, name: str, slots: Iterable[int]) -> bool:
        if self.armed != name:
            return False
        self.fire(slots)
        return True

    def pick(self, candidates: Sequence[T]) -> T | None:
        return self.random.choice(candidates) if candidates else None
