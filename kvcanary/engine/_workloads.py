"""How large an engine is, and traffic together with an engine that it fits."""

from __future__ import annotations

from dataclasses import dataclass, fields

from ..capacities import CanaryLaunchCapacities
from ..validation import bounded_field, error, instance
from ._traffic import MAX_SIZE, Event, Request, Submit, Traffic


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """How large to build the engine.

    Args:
        page_size: Slots in a page.
        num_pages: Usable pages. Add your own dummy pages on top.
        chunk_size: New tokens in one forward.
        max_running: Sequences in one forward. Each sample is a sequence.
        max_seq_len: A prompt and its new tokens together.
        vocab_size: Every token of a prompt is below it.
    """

    page_size: int = 1
    num_pages: int = 64
    chunk_size: int = 16
    max_running: int = 4
    max_seq_len: int = 64
    vocab_size: int = 32

    def __post_init__(self) -> None:
        for each in fields(self):
            bounded_field(each.name, getattr(self, each.name), 1, MAX_SIZE)
        bounded_field("num_pages * page_size", self.num_slots, 1, MAX_SIZE)

    @property
    def num_slots(self) -> int:
        return self.num_pages * self.page_size

    @property
    def capacities(self) -> CanaryLaunchCapacities:
        """Enough for a `Canary` to check all of any batch of `max_running` sequences."""
        tokens = self.max_running * self.max_seq_len
        return CanaryLaunchCapacities(
            per_forward_verify_capacity=tokens,
            per_forward_write_req_capacity=self.max_running,
            per_forward_write_entry_capacity=tokens,
        )


@dataclass(frozen=True)
class Workload:
    """What happens to one engine.

    Args:
        sizing: The engine's size. Each request fits it alone.
        events: In order. After the last, the engine is stepped until it is idle.
    """

    sizing: Sizing
    events: tuple[Event, ...]

    def __post_init__(self) -> None:
        instance("sizing", self.sizing, Sizing)
        for request in Traffic(self.events).requests:
            self._check_fits(request)

    def _check_fits(self, request: Request) -> None:
        needs = {
            "max_seq_len": request.max_len,
            "num_pages": request.pages_needed(self.sizing.page_size),
            "max_running": request.samples,
            "vocab_size": max(request.prompt) + 1,
        }
        for name, need in needs.items():
            if need > (have := getattr(self.sizing, name)):
                raise error(f"request {request.id} needs {name} >= {need}, got {have}")

    @property
    def traffic(self) -> Traffic:
        """Its events, apart from the engine's size."""
        return Traffic(self.events)

    @property
    def requests(self) -> tuple[Request, ...]:
        """Those that it submits, in order."""
        return tuple(event.request for event in self.events if isinstance(event, Submit))
