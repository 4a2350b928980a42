"""What a request's own tokens are, where the ids that the model is fed do not say."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..records import TOKEN_MASK, mix


class StandIns(NamedTuple):
    """Ids for the positions whose input is an image or an embedding. Equal inputs get equal ids."""

    positions: np.ndarray
    ids: np.ndarray

    @classmethod
    def of(
        cls, media: Iterable[tuple[int, int, str]], embedded: torch.Tensor | None, is_token: Sequence[bool] | None
    ) -> "StandIns | None":
        """`media` are (offset, length, identifier). `embedded` is a prompt's `[tokens, hidden]` embeddings.

        In a prompt that also has text, `is_token` marks that, and its rows of `embedded` mean nothing.
        """
        parts = [
            (np.arange(start, start + length), np.full(length, _id_of(name.encode()))) for start, length, name in media
        ]
        if embedded is not None:
            positions = np.arange(len(embedded)) if is_token is None else np.flatnonzero(np.logical_not(is_token))
            halves = embedded.cpu()[positions].contiguous().view(torch.int16)
            keys = mix(torch.arange(halves.shape[1], device="cpu")) | 1
            sums = torch.cat([(part.long() * keys).sum(1) for part in halves.split(256)])
            parts.append((positions, (mix(sums) & TOKEN_MASK >> 1).numpy()))
        return cls(*map(np.concatenate, zip(*parts, strict=True))) if parts else None

    def within(self, start: int, stop: int) -> "StandIns":
        kept = (self.positions >= start) & (self.positions < stop)
        return StandIns(self.positions[kept], self.ids[kept])


def _id_of(name: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(name, digest_size=4).digest(), "little") >> 1


def own_tokens(tokens: Sequence[int], length: int, stand_ins: StandIns | None) -> Sequence[int] | np.ndarray:
    if stand_ins is None:
        return tokens[:length]
    own, part = np.array(tokens[:length], dtype=np.int64), stand_ins.within(0, length)
    own[part.positions] = part.ids
    return own


class TokenTable:
    """Reads what each new token ought to be from an engine's table of tokens by request, on the device.

    `rows` and `expected` stay where they are, for a captured step to read.
    """

    def __init__(
        self,
        table: torch.Tensor,
        known_lens: torch.Tensor,
        query_start_loc: torch.Tensor,
        seq_lens: torch.Tensor,
        most_tokens: int,
        compiled: bool,
    ) -> None:
        """`known_lens` says how much of each row of `table` is certain; drafts lie beyond."""
        self.rows = torch.zeros(len(seq_lens), dtype=torch.int64, device=seq_lens.device)
        self.expected = torch.full((most_tokens,), -1, device=seq_lens.device)
        self._given = (table, known_lens, query_start_loc, seq_lens)
        self.read: Callable[[torch.Tensor], None] = self._read
        if compiled:
            from ..kernels.token_table import reader

            self.read = reader(*self._given, self.rows, self.expected)

    def _read(self, rows: torch.Tensor) -> None:
        """Take in a step whose request `i` has row `rows[i]` of the table. The kernel's twin."""
        table, known_lens, starts, seq_lens = self._given
        self.rows[: len(rows)] = rows
        request = torch.repeat_interleave(starts[: len(rows) + 1].diff().long())
        position = torch.arange(len(request), device=rows.device) - starts[request + 1] + seq_lens[request]
        known = (position >= 0) & (position < known_lens[rows[request]].clamp(max=table.shape[1]))
        self.expected[: len(request)] = table[rows[request], position * known].masked_fill(~known, -1)
