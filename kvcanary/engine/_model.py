"""A model so small that the harness knows what every request must get from it."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate

import torch

from .. import validation
from ..batch import Batch
from ..records import MAX_POSITIONS
from . import _trace
from ._listed import ListedBatch, contents, link
from ._traffic import Request
from ._workloads import Sizing

# Saved workloads hold prompts made from this model's outputs, so its arithmetic must not change.
_PRIME = (1 << 31) - 1
_HARMLESS = ("kv_indptr", "carried_digests", "carried_rows")


def _first_layer(tokens: Sequence[int], start: int) -> list[int]:
    return [link(content) >> 33 for content in contents(tokens, start)]


def _second_layer(total: int) -> int:
    return total**3 % _PRIME


def _token(total: int, sample: int, vocab_size: int) -> int:
    return link(sample << 32 | total % _PRIME) % vocab_size


@lru_cache(maxsize=64)
def _totals(prompt: tuple[int, ...]) -> tuple[int, int]:
    first = list(accumulate(_first_layer(prompt, 0)))
    return first[-1], sum(map(_second_layer, first))


def continuation(request: Request, sample: int, vocab_size: int) -> tuple[int, ...]:
    """What a healthy engine gets from the model for one sample of a request, worked out with no cache."""
    first, second = _totals(request.prompt)
    tokens: list[int] = []
    for position in range(len(request.prompt), request.max_len):
        if len(tokens) + 1 == request.stop_after:
            return (*tokens, vocab_size)
        tokens.append(_token(second, sample, vocab_size))
        first += _first_layer(tokens[-1:], position)[0]
        second += _second_layer(first)
    return tuple(tokens)


class ToyModel:
    """Two layers of integer attention, whose next token depends on every slot that the request really read.

    An engine that builds one must `deliver` every sample of every request that is not cancelled. The harness then
    checks that each ended once, with the tokens that it would get alone and with no cache.

    Args:
        sizing: The engine's.
        num_slots: The pool's size, if it has dummy pages on top of the sizing's.

    Attributes:
        kv: `[num_slots, 2]`, int64. Copy and offload it wherever your engine would move KV.
        eos: The token that ends an output early. It is the sizing's `vocab_size`, which no other token is.
    """

    def __init__(self, sizing: Sizing, num_slots: int | None = None) -> None:
        validation.instance("sizing", sizing, Sizing)
        num_slots = sizing.num_slots if num_slots is None else validation.positive("num_slots", num_slots)
        self.kv = torch.zeros((num_slots, 2), dtype=torch.int64, device="cpu")
        self.eos = sizing.vocab_size
        self._layers = [self.kv.numpy()[:, layer].data for layer in (0, 1)]
        self._expect_outputs()

    def forward(self, batch: Batch) -> list[int]:
        """Write the KV of `batch`, attend, and return a hidden state for each of its tokens, to `sample` from.

        It attends to whole prefixes: a batch with a window, a tree or the like raises ValueError. It skips a slot
        outside the pool, which is the canary's to report.
        """
        validation.instance("batch", batch, Batch)
        rows = ListedBatch(batch)
        features = [name for name in rows.features if name not in _HARMLESS]
        if rows.window:
            features.append("a window")
        if features:
            raise validation.error(f"the toy model attends to whole prefixes, and cannot take {', '.join(features)}")
        tables = [row.slots() for row in rows.rows]
        values = [_first_layer(row.tokens, row.start) for row in rows.rows]
        hidden, size = [0] * rows.num_tokens, len(self.kv)
        for layer in self._layers:
            # All are written first, since a request may read what another writes in the same forward.
            for row, new in zip(rows.rows, values, strict=True):
                for slot, value in zip(row.written, new, strict=False):
                    if 0 <= slot < size:
                        layer[slot] = value
            totals = [
                list(accumulate([layer[slot] if 0 <= slot < size else 0 for slot in slots]))[row.start :]
                for row, slots in zip(rows.rows, tables, strict=True)
            ]
            values = [list(map(_second_layer, each)) for each in totals]
        for row, each in zip(rows.rows, totals, strict=True):
            for index, total in enumerate(each):
                hidden[row.offset + index] = total % _PRIME * MAX_POSITIONS + row.start + index
        return hidden

    def sample(self, hidden: int, request: Request, sample: int = 0) -> int:
        """The token after the one whose state is `hidden`, for that `sample` of `request`, counting from 0."""
        total, position = divmod(hidden, MAX_POSITIONS)
        return self.eos if position + 2 - len(request.prompt) == request.stop_after else _token(total, sample, self.eos)

    def deliver(self, request: Request, tokens: Iterable[int], sample: int = 0, *, aborted: bool = False) -> None:
        """That `sample` of `request` has ended with these new `tokens`, `eos` included.

        With `aborted`, the engine gave it up and told its client so: the tokens need only be right as far as they go.
        """
        validation.instance("request", request, Request)
        new = tuple(validation.integer("each token", token) for token in tokens)
        sample = validation.non_negative("sample", sample, maximum=request.samples - 1)
        if trace := self._expect_outputs():
            assert trace.outputs is not None
            trace.outputs.append(_trace.Output(trace.now(), request, sample, new, aborted))
            if not aborted:
                trace.checks.add("output check")

    def _expect_outputs(self) -> _trace.Trace | None:
        if (trace := _trace.current.get()) and trace.outputs is None:
            trace.outputs = []
        return trace
