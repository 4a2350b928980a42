"""Says what a query read in place of what it should have. It costs launches, so it runs only after a failure.

With V the identity matrix, attention's output is its row of weights. A cell is one KV head of one slot.
"""

from collections import defaultdict

import numpy as np
import torch

from .bench import Bench
from .coding import AMPLITUDE, CodedInputs

_MAX_LAUNCHES, _MAX_POSITIONS_READ = 256, 1 << 21  # the second is over all launches
_NO_WEIGHT = 1e-9
_MAX_RUNS, _MAX_OWNERS = 6, 3


def _runs(numbers: np.ndarray) -> str:
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MAX_RUNS]]
    return ", ".join([*words, "..."] if len(runs) > _MAX_RUNS else words)


class WrongQuery:
    """One head of one query, whose output was wrong."""

    def __init__(self, bench: Bench, token: int, head: int) -> None:
        self._bench, self._token, self._head = bench, token, head
        self._kv_heads = bench.case.kv_heads
        self._kv_head = head // (bench.case.heads // self._kv_heads)
        self._reader = reader = next(each for each in bench.readers if token < each.tokens.stop)
        self._query = token - reader.first_token
        visible = bench.block(reader, slice(self._query, self._query + 1)).visible[0]
        self._columns = reader.start + np.flatnonzero(visible.cpu().numpy())
        self._all_cells = np.arange(bench.num_slots * self._kv_heads)
        self._gave_up_some = False  # of the cells that a search found too many

    def __str__(self) -> str:
        reader = self._reader
        return (
            f"request {reader.index}, query at position {reader.prefix + self._query}, head {self._head} must read "
            f"positions {_runs(self._columns)} of KV head {self._kv_head}"
        )

    def misreading(self, inputs: CodedInputs, far: bool = False) -> str:
        """For keys that are all equal. They become zeros, so that a slot weighs the same whoever's it is."""
        q, k = torch.zeros_like(inputs.q), torch.zeros_like(inputs.k)
        own, weights, others, untraced = self._trace(q, k, self._columns, far)
        if not np.isfinite(weights).all():
            return "the output is not finite, or was not written"
        read, findings = weights > _NO_WEIGHT, []
        if not read.all():
            findings.append(f"skipped {self._describe(own[~read])}")
        if read.any() and (heavy := weights > 1.5 * weights[read].min()).any():
            times = weights.max() / weights[read].min()
            findings.append(f"gave up to {times:.2g} times the weight to {self._describe(own[heavy])}")
        if len(others):
            findings.append(f"read {self._describe(others)}" + (", and perhaps more" if self._gave_up_some else ""))
        if not findings and not untraced:
            findings.append("it read just those values, so it counts a masked or unused key too, or sums wrongly")
        return "; ".join(findings + untraced)

    def wrong_keys(self, inputs: CodedInputs) -> str:
        colours = inputs.colours[:, self._kv_head].cpu().numpy()[self._reader.slots[self._columns]]
        due = self._columns[colours == int(inputs.asked[self._token, self._head])]
        own, weights, others, untraced = self._trace(inputs.q, inputs.k, due, far=False)
        if not np.isfinite(weights).all():
            return "the output is not finite when scores are far apart"
        wrong = np.concatenate([own[weights <= _NO_WEIGHT], others])
        found = f"a wrong key or query was used for {self._describe(wrong)}"
        return "; ".join([found if len(wrong) else "equal keys got unequal weights", *untraced])

    def leak(self, inputs: CodedInputs) -> str:
        unused = self._all_cells[~self._bench.live[self._all_cells // self._kv_heads]]
        cells = self._search(inputs.q, inputs.k, unused, torch.nan, far=False)
        if len(cells):
            return f"NaN reaches the output from V at {self._describe(cells)}, as when a mask multiplies by 0"
        return (
            "NaN reaches the output from the K of a slot that no query may read, a padding token, a gap between the "
            "arguments' rows, or memory that the kernel allocates and does not fill"
        )

    def _trace(
        self, q: torch.Tensor, k: torch.Tensor, columns: np.ndarray, far: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[str]]:
        """The cells of these columns, their weights, other cells that have any, and a note if some were left out."""
        width = self._bench.case.value_dim
        cells = self._reader.slots[columns] * self._kv_heads + self._kv_head
        own = cells[-min(_MAX_LAUNCHES, 1 + _MAX_POSITIONS_READ // max(1, len(cells))) * width :]
        weights = [self._weights(q, k, own[at : at + width], AMPLITUDE, far) for at in range(0, len(own), width)]
        others = self._search(q, k, np.setdiff1d(self._all_cells, cells), AMPLITUDE, far)
        untraced = [f"only the last {len(own):,} positions were traced"] if len(own) < len(cells) else []
        return own, np.concatenate(weights), others, untraced

    def _weights(self, q: torch.Tensor, k: torch.Tensor, cells: np.ndarray, value: float, far: bool) -> np.ndarray:
        """Parts the cells into as many groups as V has elements, and gives for each cell the weight of its group."""
        bench, width = self._bench, self._bench.case.value_dim
        groups = np.arange(len(cells)) // -(-len(cells) // width)
        v = k.new_zeros(len(self._all_cells), width)
        v[bench.tensor(cells), bench.tensor(groups)] = value
        out = bench.launch(q, k, v.view(-1, self._kv_heads, width), far=far).values
        return out[self._token, self._head].cpu().numpy()[groups] / AMPLITUDE

    def _search(self, q: torch.Tensor, k: torch.Tensor, cells: np.ndarray, value: float, far: bool) -> np.ndarray:
        """Those of `cells` that reach the output; or if they are many, some of them."""
        while len(cells):
            lit = cells[~(np.abs(self._weights(q, k, cells, value, far)) <= _NO_WEIGHT)]
            if len(cells) <= self._bench.case.value_dim:
                return lit
            self._gave_up_some |= len(lit) > len(cells) // 2
            cells = lit[: len(cells) // 2]
        return cells

    def _describe(self, cells: np.ndarray) -> str:
        bench, places = self._bench, defaultdict(list)
        numbers, owners = np.arange(bench.num_slots), np.full(bench.num_slots, -1)
        for reader in (*bench.readers, self._reader):  # a shared slot is named as this request's
            numbers[reader.slots], owners[reader.slots] = np.arange(len(reader.slots)), reader.index
        for slot, kv_head in zip(*np.divmod(cells, self._kv_heads), strict=True):
            owner = "positions" if owners[slot] == self._reader.index else f"request {owners[slot]}'s positions"
            if owners[slot] < 0:
                owner = "the null page's slots" if slot < bench.case.batch.page_size else "unused slots"
            places[owner, "" if kv_head == self._kv_head else f" of KV head {kv_head}"].append(numbers[slot])
        words = [f"{owner} {_runs(np.sort(found))}{head}" for (owner, head), found in places.items()]
        return " and ".join([*words[:_MAX_OWNERS], "more"] if len(words) > _MAX_OWNERS else words)
