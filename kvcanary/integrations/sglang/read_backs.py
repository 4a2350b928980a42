"""Brings slots' records to the host without waiting, for the checks that need what only the host knows."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from kvcanary import Canary, records


class SlotRecords(NamedTuple):
    """One entry for each slot that was asked for."""

    slots: np.ndarray
    is_live: np.ndarray
    positions: np.ndarray
    tokens: np.ndarray
    writer_steps: np.ndarray


class ReadBack(NamedTuple):
    slots: torch.Tensor
    check: Callable[[SlotRecords], None]


class _Copy(NamedTuple):
    reads: Sequence[ReadBack]
    words: torch.Tensor  # on the host, once `done` has happened: each slot, and then its saved record
    done: torch.cuda.Event | None


class ReadBacks:
    def __init__(self, canary: Canary) -> None:
        self._canary = canary
        self.under_way: deque[_Copy] = deque()

    def start(self, reads: Sequence[ReadBack]) -> None:
        """Call on the forward's stream. The records are read as they stand there."""
        if not reads:
            return
        slots = torch.cat([read.slots for read in reads]).long()
        # A slot outside the pool is for the canary's own checks to report, with its request.
        saved = self._canary.save(slots.masked_fill(slots >= self._canary.num_slots, -1))
        words = torch.cat([slots[:, None], saved], 1).to("cpu", non_blocking=True)
        self.under_way.append(
            _Copy(reads, words, torch.cuda.current_stream().record_event() if slots.is_cuda else None)
        )

    def check_arrived(self) -> None:
        while self.under_way and ((done := self.under_way[0].done) is None or done.query()):
            copy = self.under_way.popleft()
            columns, start = _unpacked(copy.words.numpy()), 0  # once for all: hundreds of requests may end together
            for read in copy.reads:
                end = start + read.slots.numel()
                read.check(SlotRecords(*[column[start:end] for column in columns]))
                start = end


def _unpacked(words: np.ndarray) -> SlotRecords:
    slots, heads, _chains, _fingerprints, writers = words.T
    return SlotRecords(
        slots=slots,
        is_live=heads >> records.STATE_SHIFT == records.State.LIVE,
        positions=(heads & records.CONTENT_MASK) >> 32,
        tokens=heads & records.TOKEN_MASK,
        writer_steps=writers >> records.ROW_BITS & records.STEP_MASK,
    )
