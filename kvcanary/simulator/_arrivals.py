"""KV that another engine computed, and that comes from a store or in a hand-over. Real receipts judge it."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch

from kvcanary import CanaryViolation, KVView, Violation
from kvcanary.digest import records_of
from kvcanary.records import SAMPLED
from kvcanary.serving.receipts import RUN, ArrivalChecker, ArrivalOutcome, ArrivedKV, HeldKV
from kvcanary.serving.recompute import LayerGroup, Span
from kvcanary.serving.settings import Settings
from kvcanary.violation_log import logger
from kvcanary.violations import summarise

from ._config import Blueprint
from ._faults import FaultInjector
from ._memory import Memory
from ._model import KV_SHAPE, LAYERS, Values, kv_values, same_bits
from ._sample import Stream


class Shipment(NamedTuple):
    """What is on its way for one layer group of one request."""

    stream: Stream
    positions: range  # of a state, only the last that it has seen
    slots: list[int]


def arriving_positions(config: Blueprint, computed: int, prompt_len: int) -> range:
    """A store has whole runs. The last token is always computed here, for its logits."""
    if config.arrivals == "none" or "ring" in config.groups or computed % RUN:
        return range(0)
    return range(computed, prompt_len - 1 if config.arrivals == "hand-over" else (prompt_len - 1) // RUN * RUN)


class ArrivalFindings:
    """Stands in for the guard of a live engine."""

    def __init__(self, mode: str) -> None:
        self.settings, self.lock, self.steps, self._mode = Settings("log"), threading.RLock(), 0, mode
        self.violations: list[Violation] = []

    def found(self, violation: Violation, pages: Iterable[int] = ()) -> None:
        self.violations.append(violation)
        if self._mode == "raise":
            raise CanaryViolation(summarise([violation]), [violation])
        logger.error("%s", summarise([violation]))

    def poll(self, may_raise: bool = True) -> None:
        """The other engine has no canary whose findings could be late."""

    def does_not_check(self, text: str) -> None:
        """An arrival's outcome says the same."""

    def add_to_totals(self, **counts: int) -> None:
        """Nothing shows them."""


def _layer_groups(config: Blueprint, kv: torch.Tensor) -> list[LayerGroup]:
    views = [(number % LAYERS, KVView(tensor)) for number, tensor in enumerate(kv)]
    return [LayerGroup(f"{kind} {group}", views, kind == "state") for group, kind in enumerate(config.groups)]


class SimulatedArrivals:
    """The other engine is only a pool. It computes what is asked for at once, and shares this engine's receipts."""

    def __init__(self, config: Blueprint, memory: Memory, injector: FaultInjector, reached: set[str]) -> None:
        self._config, self._memory, self._injector, self._reached = config, memory, injector, reached
        self._random, self._is_checked = Random(config.seed), memory.canary.mode != "none"
        self.findings = ArrivalFindings(memory.canary.mode)
        self.unverified = 0
        self._checker = ArrivalChecker(self.findings)
        self._theirs = torch.zeros(KV_SHAPE[0], config.sizing.max_seq_len, *KV_SHAPE[1:], dtype=torch.float32)
        self._their_groups, self._own_groups = _layer_groups(config, self._theirs), _layer_groups(config, memory.kv)

    def land(self, request_id: int, shipments: Sequence[Shipment], step: int) -> None:
        self.findings.steps = step
        arrivals = [self._land(request_id, shipment) for shipment in shipments]
        if self._is_checked:
            self._checker.arrived(arrivals)
            self.unverified += sum(outcome is ArrivalOutcome.UNVERIFIED for _, outcome in self._checker.settle())

    def _land(self, request_id: int, shipment: Shipment) -> ArrivedKV:
        (stream, positions, slots), memory = shipment, self._memory
        values, note = self._send(*self._mixed_up(shipment))
        self._damage(values, shipment)
        saved = records_of(
            stream.tokens[: positions.stop], (stream.salt, stream.group) if self._config.digests else None
        )
        if stream.kind == "state":
            saved[:, 3] |= SAMPLED
            self._reached.add("state-arrival")
        memory.adopt(slots, values, saved[positions.start :])
        self._reached.add("hand-over" if self._config.arrivals == "hand-over" else "store-load")
        span = Span(self._own_groups[stream.group], memory.indices(slots), positions.start)
        return ArrivedKV(request_id=request_id, **_identity(stream), spans=[span], start=positions.start, note=note)

    def _send(self, stream: Stream, positions: range) -> tuple[Values, list[str] | None]:
        """The other engine's KV, and the note that goes with a hand-over."""
        # A state of a few words is too small to tell other rounding from damage.
        values = kv_values([stream.states[at + 1] for at in positions], stream.kind != "state" and self._coin())
        self._theirs[:, : len(positions)] = torch.from_numpy(values)
        span = Span(self._their_groups[stream.group], torch.arange(len(positions)), positions.start)
        held = HeldKV(request_id="sender", **_identity(stream), spans=[span], start=positions.start)
        if self._config.arrivals == "open-store" and self._coin():
            self._reached.add("unguarded-writer")
        elif self._is_checked and self._config.arrivals == "hand-over":
            return values, self._checker.hand_over(held)()
        elif self._is_checked:
            self._checker.wrote([held])
        return values, None

    def _coin(self) -> bool:
        return self._random.random() < 0.5

    def _mixed_up(self, shipment: Shipment) -> tuple[Stream, range]:
        """Whose KV is sent, and of which positions."""
        (stream, positions, slots), config = shipment, self._config
        own = [0, *stream.tokens] if stream.kind == "draft" else stream.tokens  # as the request has them
        match config.arrivals, self._injector.armed:
            case ("store", "swapped-pages") | ("hand-over", "crossed-hand-over"):
                stream = Stream(config, stream.group, stream.salt, [token + 1 for token in own])
            case "store", "foreign-tenant-pages":
                stream = Stream(config, stream.group, f"not {stream.salt}", own)
            case "store", "wrong-state-stored" if stream.kind == "state":
                positions = range(positions.start - 1, positions.stop - 1)
            case _:
                return stream, positions
        self._injector.fire(slots)
        return stream, positions

    def _damage(self, values: Values, shipment: Shipment) -> None:
        random, is_state, sent = self._injector.random, shipment.stream.kind == "state", values.copy()
        match self._config.arrivals, self._injector.armed:
            case "store", "zeroed-pages" if not is_state:
                values[:, -RUN:] = 0
            case "store", "null-state-stored" if is_state:
                values[:] = 0
            case "store", "stored-bit":
                values.view(np.int32).flat[random.randrange(values.size)] ^= 1
            case "store", "failed-store" if not is_state:
                values[LAYERS:, -RUN:] = 0
            case "hand-over", "hand-over-cut-short":
                values[-1] = self._memory.read(shipment.slots)[-1]
        if not same_bits(values, sent).all():
            self._injector.fire(shipment.slots)


def _identity(stream: Stream) -> dict[str, Any]:
    return {"tokens": stream.tokens, "salt": stream.salt}
