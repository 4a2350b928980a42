"""The scratch memory that the launches of a step pass to each other."""

import torch

from ..backend import allocate_words
from . import const
from .arguments import PlanArgs, WatchArgs, WorkArgs


class _Buffers:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: list[torch.Tensor] = []

    def _allocate(self, words: int) -> int:
        """The address of an uninitialised buffer that lives as long as this object."""
        self._tensors.append(tensor := allocate_words((words,), self._device))
        return tensor.data_ptr()


class Workspace(_Buffers):
    """One batch's plans and scratch. The plan and the write fill all of it that is read."""

    def __init__(self, requests: int, tokens: int, tile: int, device: torch.device) -> None:
        super().__init__(device)
        self.requests, self.tokens = requests, tokens
        rows = requests + 1
        rows_in_whole_blocks = rows + -rows % const.REQUEST_BLOCK.value
        self.plan = PlanArgs(
            entry_offsets=self._allocate(rows),
            tile_offsets=self._allocate(rows),
            token_offsets=self._allocate(rows),
            rows=self._allocate(rows),
            tile_shift=tile.bit_length() - 1,
        )
        self.work = WorkArgs(
            step=self._allocate(1),
            requests=self._allocate(rows_in_whole_blocks * const.REQUEST_WORDS.value),
            tokens=self._allocate(tokens * const.TOKEN_WORDS.value),
            token_capacity=tokens,
        )
        self.recalled_pins, self.passed_on_pins = self._allocate(rows), self._allocate(rows)


class WatchList(_Buffers):
    """The states that one forward must change."""

    def __init__(self, tokens: int, device: torch.device) -> None:
        super().__init__(device)
        self.tokens = tokens
        self.args = WatchArgs(
            size=self._allocate(1),
            slots=self._allocate(tokens),
            token_ids=self._allocate(tokens),
            old_chains=self._allocate(tokens),
            sums_before=self._allocate(tokens),
            sums_after=self._allocate(tokens),
        )
