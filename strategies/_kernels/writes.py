"""Runs a KV-write kernel, and compares every byte that it could reach."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from .bench import lay_out
from .calling import WrongResult, call
from .case import KernelCase
from .far import NoFarPages, far_cache, launch_far, pages_to_skip

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_OLD_ROWS = 251
# Slots on each side of a cache, which a store to slot -1 or past the end lands in. So many keep it aligned.
_MARGIN = 128


def _palette(case: KernelCase, rng: np.random.Generator, low: float, high: float) -> torch.Tensor:
    """256 values that both types hold exactly, with all the digits that they can."""
    values = torch.from_numpy(rng.uniform(low, high, 256) * rng.choice([-1, 1], 256)).float()
    if case.query_type == case.cache_type == torch.bfloat16 and low >= 1:
        values[::2] *= 2**20  # fp16 has all of bf16's digits, but not its range
    return values.to(case.query_type).float().to(case.cache_type).float()


def _bits(values: torch.Tensor) -> torch.Tensor:
    return values.view(_BITS[values.itemsize])


class _Write:
    def __init__(self, kernel: Callable[..., Any], case: KernelCase, device: torch.device) -> None:
        self._kernel, self._case, self._device = kernel, case, device
        _, tensors, pages = lay_out(case.batch)
        self.slots, size = tensors["slot_mapping"].to(device), case.batch.page_size
        self._margin = _MARGIN * size // np.gcd(_MARGIN, size).item()
        rng, row = np.random.default_rng([case.batch.seed, 3]), (case.kv_heads, case.head_dim)

        def pick(table: torch.Tensor, *shape: int) -> torch.Tensor:
            picks = rng.integers(0, len(table), shape, dtype=np.uint8)
            return table.to(device)[torch.from_numpy(picks).to(device).long()]

        # No new value equals an old one. Tokens that share a slot hold the same, so it does not matter which wins.
        old_rows = pick(_bits(_palette(case, rng, 0.1, 0.7).to(case.cache_type)), _OLD_ROWS, *row)
        self._old = pick(old_rows, 2, pages * size + 2 * self._margin)
        slots = tensors["slot_mapping"].numpy()
        _, sharers = np.unique(np.where(slots < 0, -1 - np.arange(len(slots)), slots), return_inverse=True)
        self._new = pick(_palette(case, rng, 1, 16), 2, len(slots), *row)[:, torch.from_numpy(sharers).to(device)]
        self._stored = _bits(self._new.to(case.cache_type))
        self._wanted, real = self._old.clone(), self.slots >= 0
        self._wanted[:, self.slots[real] + self._margin] = self._stored[:, real]

    def run(self, far: bool) -> None:
        case, size, margin, probe = self._case, self._case.batch.page_size, self._margin, "far" if far else "values"
        pools = [rows.clone().view(case.cache_type).unflatten(0, (-1, size)) for rows in self._old]
        shift, edge = 0, margin // size
        if far:
            skipped = pages_to_skip(size * case.kv_heads * case.head_dim)
            whole = [far_cache(pages, skipped, side) for side, pages in enumerate(pools)]
            caches, pools = [each[:-edge] for each in whole], [each[skipped:] for each in whole]
            shift = skipped * size + margin
        else:
            caches = [pages[edge:-edge] for pages in pools]
        given = {"k": self._new[0].to(case.query_type), "v": self._new[1].to(case.query_type)}
        given["slot_mapping"] = torch.where(self.slots < 0, self.slots, self.slots + shift)
        k, v, slots = copies = [each.clone() for each in given.values()]
        launch = partial(call, self._kernel, self._device, k, v, *caches, slots)
        launch_far(launch, self._device) if far else launch()
        for side, pages in enumerate(pools):
            if not torch.equal(found := _bits(pages).flatten(0, 1), self._wanted[side]):
                raise WrongResult(probe, self._explain(side, found, shift))
        for (name, before), after in zip(given.items(), copies, strict=True):
            if not torch.equal(before, after):
                raise WrongResult(probe, f"the kernel changed its input {name}")

    def _explain(self, side: int, found: torch.Tensor, shift: int) -> str:
        wrong = found != self._wanted[side]
        rows = wrong.flatten(1).any(1).nonzero().flatten()
        row = int(rows[0])
        (head, element), slot = wrong[row].nonzero()[0].tolist(), row - self._margin
        owners = ((self.slots == slot) & (self.slots >= 0)).nonzero().flatten().tolist()
        whose = f"token {owners[0]}'s" if owners else "no token's"
        whose = whose if 0 <= slot < len(found) - 2 * self._margin else "outside the cache"
        what = "holds a wrong value" if owners else "was overwritten"
        if found[row, head, element] == self._old[side, row, head, element]:
            what = "was not written"
        elif len(sources := (self._stored == found[row, head]).all(-1).nonzero()):
            source_side, token, source_head = sources[0].tolist()
            its_slot = int(self.slots[token]) + shift * int(self.slots[token] >= 0)
            what = f"holds {'KV'[source_side]} of token {token}, head {source_head}, whose slot is {its_slot}"
        text = f"{'KV'[side]} of slot {slot + shift} ({whose}), head {head}, element {element} {what}"
        text += f"; {len(rows):,} slots differ" * (len(rows) > 1)
        return text + "; the slots lie past element 2 ** 32, where a narrow index overflows" * bool(shift)


def probe_kv_write(kernel: Callable[..., Any], case: KernelCase, device: torch.device) -> dict[str, str | None]:
    """Raises WrongResult, or returns for each probe why it could not be run, or None if it passed."""
    write, outcomes = _Write(kernel, case, device), dict[str, str | None]()
    for name in (["values", "far"] if "far" in case.probes else ["values"]) * bool(len(write.slots)):
        try:
            write.run(far=name == "far")
            outcomes[name] = None
        except NoFarPages as reason:
            outcomes[name] = str(reason)
    return outcomes
