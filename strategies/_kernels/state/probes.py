"""Holds a state kernel to itself: the same sequences must give the same results, however they are run.

Each request's old state is one that the kernel made, from the tokens of its prefix. So it is a valid state, whatever
the kernel keeps in it. The plain run then takes every request's new tokens in one launch, in the plainest arrangement.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import ClassVar

import numpy as np
import torch

from ..batches import has_queries
from ..calling import Kernel, WrongResult
from ..far import FAR_ADVICE
from ..probing import Probes
from ..support import support_of
from .bench import Arrangement, RowResult, StateBench, StateRow
from .case import StateKernelCase

_PLAIN = Arrangement()
_MAX_PREFIX = 9  # tokens, which is more than a convolution remembers
_LATER_TOKENS = 8
_ROWS_ALONE = 3
_OLD_STATE = 8.0
_EXTREME_GAIN = 16
# The least tolerance. A GPU may multiply float32 as TF32.
_ROOM_ON_A_CPU, _ROOM_ON_A_GPU = 0.0005, 0.005


@dataclass(frozen=True, eq=False)
class _Sequence:
    index: int  # in the batch
    prefix: torch.Tensor
    new: torch.Tensor


class StateProbes(Probes):
    FOLLOWS: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "neighbours": (),
        "slots": ("neighbours",),
        "fresh": ("neighbours",),
        "chunks": ("neighbours",),
        "poison": ("neighbours", "slots", "fresh"),
        "far": ("neighbours", "slots"),
        "extreme": ("neighbours", "chunks"),
    }
    case: StateKernelCase

    def __init__(self, kernel: Kernel, case: StateKernelCase, device: torch.device) -> None:
        super().__init__(kernel, case, device)
        support, rng = support_of(kernel), self.rng(0)
        self._bench = bench = StateBench(self.launcher, case, support.slot_zero)
        self._sequences = [
            _Sequence(index, bench.tokens(min(each.prefix_len, _MAX_PREFIX), rng), bench.tokens(each.extend_len, rng))
            for index, each in enumerate(case.batch.requests)
            if has_queries(each)
        ]
        # The most tokens that a row may have in one launch.
        self._most = max([support.long.extend, *(len(each.new) for each in self._sequences)])
        rounding = max(torch.finfo(each).eps for each in (case.input_type, case.state_type))
        self._tolerance = max(_ROOM_ON_A_CPU if device.type == "cpu" else _ROOM_ON_A_GPU, 6 * rounding)
        self._engine_like = Arrangement(case.strides, shuffled=True, trailing_padding=case.batch.trailing_padding)

    def chosen(self) -> Collection[str]:
        return self.case.probes if self._sequences else ()

    def _in_pieces(
        self, probe: str, rows: Sequence[StateRow], cuts: Sequence[Collection[int]] | None = None
    ) -> list[RowResult]:
        """Runs each row in the pieces between its cuts, and in more if the kernel takes fewer tokens at once."""
        pieces = []
        for row, own in zip(rows, cuts or [()] * len(rows), strict=True):
            ends = sorted({*range(0, len(row.x), self._most), *own, len(row.x)})
            pieces.append([row.x[start:end] for start, end in pairwise(ends)])
        states, outputs = [row.state for row in rows], [list[torch.Tensor]() for _ in rows]
        for step in range(max(map(len, pieces), default=0)):
            running = [index for index, own in enumerate(pieces) if step < len(own)]
            results = self._bench.launch(probe, [StateRow(pieces[i][step], states[i]) for i in running], _PLAIN)
            for index, result in zip(running, results, strict=True):
                outputs[index].append(result.out)
                states[index] = result.state
        return [RowResult(torch.cat(out), state) for out, state in zip(outputs, states, strict=True)]  # type: ignore[arg-type]

    @cached_property
    def _rows(self) -> list[StateRow]:
        """Each sequence's new tokens, with the state that its prefix leaves."""
        begun = [each for each in self._sequences if len(each.prefix)]
        results = self._in_pieces("neighbours", [StateRow(each.prefix) for each in begun])
        states = {each: result.state for each, result in zip(begun, results, strict=True)}
        return [StateRow(each.new, states.get(each)) for each in self._sequences]

    @cached_property
    def _plain(self) -> list[RowResult]:
        results = self._bench.launch("neighbours", self._rows, _PLAIN)
        if not torch.cat([result.out for result in results]).isfinite().all():
            raise WrongResult("output", "the output is not finite, or was not written, in the plainest launch")
        if not torch.stack([result.state for result in results]).any():
            raise WrongResult("output", "the kernel must update `states` in place, but it left them at zero")
        if not (any(result.out.any() for result in results) or self._usual_output):  # which would hide any wrong state
            raise WrongResult("output", "the output is all zeros, or was not written, in the plainest launch")
        return results

    @cached_property
    def _usual_output(self) -> float:
        """Of other tokens. A token's whole output can be small by chance, as when its query misses every key."""
        (result,) = self._in_pieces("neighbours", [StateRow(self._bench.tokens(_LATER_TOKENS, self.rng(5)))])
        return float(result.out.float().nan_to_num(0, 0, 0).square().mean().sqrt())

    def _errors(self, found: torch.Tensor, wanted: torch.Tensor, least_size: float = 0) -> torch.Tensor:
        """Each element's error, over the largest element of its row or the usual size of all, whichever is more."""
        found, wanted = found.float(), wanted.float()
        scale = torch.maximum(wanted.abs().amax(-1, keepdim=True), wanted.square().mean().sqrt().clamp(min=least_size))
        return torch.where(found == wanted, 0, (found - wanted).abs() / scale).nan_to_num(torch.inf)

    def _wrong_output(self, found: torch.Tensor, wanted: torch.Tensor) -> str | None:
        if found.shape != wanted.shape:
            return f"an output of {found.shape[1]} elements, and not {wanted.shape[1]}"
        if not (self._errors(found, wanted) > self._tolerance).any():  # which spares most cases one launch
            return None
        if not len(wrong := (self._errors(found, wanted, self._usual_output) > self._tolerance).nonzero()):
            return None
        token, element = wrong[0].tolist()
        values = f"{float(found[token, element]):.4g}, and not {float(wanted[token, element]):.4g}"
        return f"{values}, in element {element} of its token {token} of {len(wanted)}"

    def _compare(self, probe: str, results: Mapping[int, RowResult], circumstance: str) -> None:
        """`results` are by place among the sequences."""
        doubtful = {}
        for place, found in results.items():
            wanted = self._plain[place]
            if torch.equal(found.out, wanted.out) and torch.equal(found.state, wanted.state):
                continue
            if wrong := self._wrong_output(found.out, wanted.out):
                raise WrongResult(probe, f"request {self._sequences[place].index} gives {wrong}, {circumstance}")
            if self._errors(found.state, wanted.state).max() > self._tolerance:
                doubtful[place] = found.state
        # A state may have parts that mean nothing, so it is wrong only if later tokens show it.
        later = self._bench.tokens(_LATER_TOKENS, self.rng(1))
        for place, state in list(doubtful.items())[:_ROWS_ALONE]:
            found, wanted = self._in_pieces(probe, [StateRow(later, state), StateRow(later, self._plain[place].state)])
            if wrong := self._wrong_output(found.out, wanted.out):
                index = self._sequences[place].index
                raise WrongResult(
                    probe, f"request {index} leaves a wrong state {circumstance}: the next launch gives {wrong}"
                )

    def _whole_batch(self, probe: str, how: Arrangement, circumstance: str) -> None:
        """With the batch's padding and its rows that have no token."""
        working = {each.index: row for each, row in zip(self._sequences, self._rows, strict=True)}
        rows, rng, any_state = [], self.rng(2), self._plain[0].state
        for index, request in enumerate(self.case.batch.requests):
            if index in working:
                rows.append(working[index])
            elif request.padding:  # its flag in `has_state` may be anything
                state = any_state if rng.integers(2) else None
                rows.append(StateRow(self._bench.tokens(request.extend_len, rng), state, padding=True))
            else:
                rows.append(StateRow(self._bench.tokens(0, rng), any_state))
        self._compare(probe, dict(enumerate(self._bench.launch(probe, rows, how))), circumstance)

    def neighbours(self) -> None:
        count = len(self._plain)
        places = [count - 1, *self.rng(3).permutation(count - 1)[: _ROWS_ALONE - 1].tolist()]
        alone = {place: self._bench.launch("neighbours", [self._rows[place]], _PLAIN)[0] for place in places}
        self._compare("neighbours", alone, "when it runs alone, and not in its batch")

    def slots(self) -> None:
        self._whole_batch("slots", self._engine_like, "with other slots, and with the case's strides and padding")

    def fresh(self) -> None:
        results = self._bench.launch("fresh", self._rows, Arrangement(fresh_states=_OLD_STATE))
        self._compare("fresh", dict(enumerate(results)), "when a slot whose `has_state` is false holds an old state")

    def chunks(self) -> None:
        rng = self.rng(4)
        whole = [StateRow(torch.cat([each.prefix, each.new])) for each in self._sequences]
        joined = {
            place: replace(result, out=result.out[len(each.prefix) :])
            for place, (each, result) in enumerate(zip(self._sequences, self._in_pieces("chunks", whole), strict=True))
        }
        self._compare("chunks", joined, "when its prefix runs in the same launch")
        cuts = [_cuts(len(row.x), rng) for row in self._rows]
        if any(cuts):
            for_a_message = "when its tokens are cut into chunks" + (f" at {cuts[0]}" if len(cuts) == 1 else "")
            self._compare("chunks", dict(enumerate(self._in_pieces("chunks", self._rows, cuts))), for_a_message)

    def poison(self) -> None:
        how = replace(self._engine_like, fresh_states=torch.nan, poisoned=True)
        self._whole_batch("poison", how, "when unused states, padding tokens and new allocations hold NaN")

    def far(self) -> None:
        self._whole_batch("far", replace(self._engine_like, far=True), f"when {FAR_ADVICE.replace('pages', 'slots')}")

    def extreme(self) -> None:
        """A chunk's decays, taken together, can overflow where no one token's does. Only that is judged."""
        sequence = max(self._sequences, key=lambda each: len(each.new))
        if len(sequence.new) == 1:
            return
        row = StateRow(sequence.new * _EXTREME_GAIN)
        if _is_finite(*self._in_pieces("extreme", [row])):
            return
        if _is_finite(*self._in_pieces("extreme", [row], [range(len(row.x))])):
            text = f"with x {_EXTREME_GAIN} times as large, request {sequence.index}'s result is not finite"
            raise WrongResult("extreme", f"{text}, though it is when its tokens run one at a time")


def _is_finite(result: RowResult) -> bool:
    return bool(result.out.isfinite().all() and result.state.isfinite().all())


def _cuts(length: int, rng: np.random.Generator) -> list[int]:
    """Anywhere, then one token later, then two more: so one chunk is a decode, and one is shorter than most filters."""
    first = int(rng.integers(1, max(2, length - 2)))
    return [cut for cut in (first, first + 1, first + 3) if cut < length]
