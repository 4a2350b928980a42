"""Runs a KV-write kernel, and compares every byte that it could reach."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from ..calling import Kernel, WrongResult, takes
from ..case import KernelCase
from ..far import FAR_ADVICE
from ..memory import CachePair, ReadOnlyArguments, bits, first_difference, noise, on_device
from ..paging import paged
from ..probing import Probes

# The second is a power of two, so that dividing by it is exact, and a tie stays a tie.
_SCALES = {"k_scale": 0.3, "v_scale": 4.0}
_TABLE_PARAMETERS = ("block_table", "query_start_loc", "seq_lens")
_PALETTE_SIZE = 256


class _NewRows(NamedTuple):
    """K or V of the new tokens."""

    given: torch.Tensor
    stored: torch.Tensor  # the bits that the cache must hold


class WriteProbes(Probes):
    FOLLOWS: ClassVar[Mapping[str, tuple[str, ...]]] = {"values": (), "far": ("values",), "extreme": ("values",)}
    case: KernelCase

    def __init__(self, kernel: Kernel, case: KernelCase, device: torch.device) -> None:
        super().__init__(kernel, replace(case, latent_dim=None), device)  # MLA's view of V is attention's alone
        self._paged = paged(case.batch)
        self._table_parameters = [name for name in _TABLE_PARAMETERS if takes(kernel, name)]
        self._slots = self._slot_mapping()
        self._takes_scales = takes(kernel, *_SCALES)
        is_scaled = self._takes_scales and case.cache_type.itemsize == 1
        self._scales = _SCALES if is_scaled else dict.fromkeys(_SCALES, 1.0)

    def _slot_mapping(self) -> np.ndarray:
        """A padding request's tokens stay in mid-batch, unless the kernel finds tokens by their request."""
        parts = [np.zeros(0, dtype=np.int64)]
        for request, slots in zip(self.case.batch.requests, self._paged.slots, strict=True):
            if not request.padding:
                parts.append(slots[request.prefix_len :])
            elif not self._table_parameters:
                parts.append(np.full(request.extend_len, -1))
        slots = np.concatenate(parts)
        return np.pad(slots, (0, self._paged.tokens - len(slots)), constant_values=-1)

    def chosen(self) -> Collection[str]:
        return ("values", *self.case.probes) if len(self._slots) else ()

    def values(self) -> None:
        self._write("values", self.rng(0).uniform(1, 16, _PALETTE_SIZE))

    def far(self) -> None:
        self._write("far", self.rng(0).uniform(1, 16, _PALETTE_SIZE))

    def extreme(self) -> None:
        """From the smallest numbers that the cache holds to the largest, and for fp8 past those."""
        cache, rng = torch.finfo(self.case.cache_type), self.rng(2)
        if self.case.cache_type.itemsize == 1:
            low, high = cache.tiny * cache.eps, cache.max * 16
        else:  # a GPU may flush subnormal numbers
            low, high = 2 * max(cache.tiny, torch.finfo(self.case.query_type).tiny), cache.max / 2
        anywhere = np.exp(rng.uniform(np.log(low), np.log(high), _PALETTE_SIZE // 2))
        self._write("extreme", np.concatenate([anywhere, high / 2 ** rng.uniform(0, 6, _PALETTE_SIZE // 2)]))

    def _rounded(self, values: torch.Tensor) -> torch.Tensor:
        """To the nearest that the cache holds."""
        most = torch.finfo(self.case.cache_type).max
        return bits(values.clamp(-most, most).to(self.case.cache_type))

    def _new_rows(self, sizes: np.ndarray, scale: float, dim: int, rng: np.random.Generator) -> _NewRows:
        """`sizes` are those that the values have once they are divided by `scale`."""
        case, query = self.case, torch.finfo(self.case.query_type)
        signed = torch.from_numpy(sizes * scale * rng.choice([-1, 1], len(sizes)))
        palette = signed.clamp(-query.max, query.max).to(case.query_type)
        if not np.log2(scale).is_integer():
            # A kernel may divide in the inputs' type, or multiply by the inverse. Keep what rounds alike either way.
            below, above = (
                self._rounded(palette.float() / scale * (1 + off)) for off in (-2 * query.eps, 2 * query.eps)
            )
            palette = palette[below == above]
        # Tokens that share a slot hold the same, so it does not matter which wins.
        slots = self._slots
        _, sharers = np.unique(np.where(slots < 0, -1 - np.arange(len(slots)), slots), return_inverse=True)
        picks = rng.integers(0, len(palette), (len(slots), case.kv_heads, dim), dtype=np.uint8)[sharers]
        indices = on_device(picks, self.device).int()
        stored = self._rounded(palette.float() / scale)
        return _NewRows(palette.to(self.device)[indices], stored.to(self.device)[indices])

    def _keywords(self, read_only: ReadOnlyArguments, first_page: int) -> dict[str, Any]:
        keywords: dict[str, Any] = dict(self._scales) if self._takes_scales else {}
        for name in self._table_parameters:
            values = getattr(self._paged, name)
            if name == "block_table":
                shifted = np.where(values > 0, values + first_page, 0).astype(np.int32)
                keywords[name] = read_only.table(name, on_device(shifted, self.device), 0)
            else:
                keywords[name] = read_only.plain(name, on_device(values, self.device))
        return keywords

    def _write(self, probe: str, sizes: np.ndarray) -> None:
        case, size, far, rng = self.case, self.case.batch.page_size, probe == "far", self.rng(3)
        old = torch.from_numpy(rng.uniform(0.1, 0.7, _PALETTE_SIZE)).float().to(case.cache_type)  # below the usual new
        pair = CachePair(
            case.page_shape, case.value_dim, case.strides, self._paged.pages, noise(old, rng), self.device, far
        )
        dims = (case.head_dim, case.value_dim)
        new = [self._new_rows(sizes, scale, dim, rng) for scale, dim in zip(self._scales.values(), dims, strict=True)]
        before = {memory: memory.rows.clone() for memory in pair.memories}
        wanted = {memory: rows.clone() for memory, rows in before.items()}
        tokens = np.flatnonzero(self._slots >= 0)
        pages, offsets = (on_device(part, self.device) for part in np.divmod(self._slots[tokens], size))
        for memory, layout, rows in zip(pair.memories, pair.layouts, new, strict=True):
            memory.contents(layout, wanted[memory])[pages, offsets] = rows.stored[on_device(tokens, self.device)]

        read_only = ReadOnlyArguments(case.strides)
        slots = np.where(self._slots < 0, -1, self._slots + pair.first_page * size)
        k, v = (read_only.tokens(name, rows.given, 0.75) for name, rows in zip("kv", new, strict=True))
        arguments = (k, v, *pair.caches(), read_only.plain("slot_mapping", on_device(slots, self.device)))
        self.launcher.launch(read_only, arguments, self._keywords(read_only, pair.first_page), far=far)

        for side, (memory, layout) in enumerate(zip(pair.memories, pair.layouts, strict=True)):
            found, due, was = (memory.contents(layout, rows) for rows in (memory.rows, wanted[memory], before[memory]))
            if place := first_difference(found, due):
                text = self._wrong_element(side, place, found, due, was, new, slots, pair.first_page)
                raise WrongResult(probe, f"{text}; {FAR_ADVICE}" if far else text)
        for side, memory in enumerate(pair.memories):
            if place := first_difference(memory.rows, wanted[memory]):
                raise WrongResult(probe, f"the kernel wrote {memory.describe_gap(place[0])} of {'KV'[side]}")

    def _wrong_element(
        self,
        side: int,
        place: list[int],
        found: torch.Tensor,
        due: torch.Tensor,
        was: torch.Tensor,
        new: list[_NewRows],
        slots: np.ndarray,
        first_page: int,
    ) -> str:
        page, offset, head, element = place
        slot, at = (first_page + page) * self.case.batch.page_size + offset, tuple(place)
        owners = np.flatnonzero(slots == slot).tolist()
        what = "was overwritten"
        if found[at] == was[at]:
            what = "was not written"
        elif source := _source_of(found[page, offset, head], new, slots):
            what = f"holds {source}"
        elif owners:
            held, wanted = (float(each[at].view(self.case.cache_type).float()) for each in (found, due))
            given, scale = float(new[side].given[owners[0], head, element]), list(self._scales.values())[side]
            what = f"holds a wrong value: {held:g}, where {given:g} with a scale of {scale:g} gives {wanted:g}"
        whose = f"token {owners[0]}'s" if owners else "no token's"
        text = f"{'KV'[side]} of slot {slot} ({whose}), head {head}, element {element} {what}"
        count = int((found != due).flatten(2).any(-1).sum())
        return f"{text}; {count:,} slots differ" if count > 1 else text


def _source_of(row: torch.Tensor, new: list[_NewRows], slots: np.ndarray) -> str | None:
    """Which head of which token has these bits."""
    for name, rows in zip("KV", new, strict=True):
        if rows.stored.shape[-1] == len(row) and len(matches := (rows.stored == row).all(-1).nonzero()):
            token, head = matches[0].tolist()
            return f"{name} of token {token}, head {head}, whose slot is {slots[token]}"
    return None
