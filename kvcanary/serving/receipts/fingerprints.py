"""Fingerprints of KV that do not depend on how it is sharded, paged or laid out.

The unit is one head's share of a *run*: `RUN` positions that begin at a multiple of `RUN`, or fewer at the end. A rank
fingerprints the heads that it holds, so no rank needs another. A recurrent state is one run, cut into `RUN` pieces.
docs/formats.md has the arithmetic.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ...configure import choose_backend
from ...kv_view import KVView
from ...reference import ReferenceBackend
from ...splitmix import mix
from ..recompute import LayerGroup, Span
from ..uploads import upload

RUN = 16
_HALVES = 2  # of a head's row, which may hold K and then V
_WORD_BYTES = 8
# These bound the memory that is taken on the device: the bytes that are read at once, and the runs that are summed.
_BATCH_BYTES, _MOST_RUNS = 32 << 20, 256


class Runs(NamedTuple):
    """The runs of one span. After a GPU's work, their fingerprints are there only once `is_copied` has happened."""

    reader: "GroupReader"
    starts: np.ndarray
    ends: np.ndarray
    slots: torch.Tensor  # `[runs, RUN]`, or `[1, 1]` for a state
    words: torch.Tensor  # on the host
    is_copied: "torch.cuda.Event | None"

    @property
    def is_ready(self) -> bool:
        return self.is_copied is None or self.is_copied.query()

    def wait(self) -> None:
        if self.is_copied is not None:
            self.is_copied.synchronize()

    def wholes(self) -> np.ndarray:
        """Only the field `whole` of `fingerprints`, in a fraction of the time. This waits for the device."""
        self.wait()
        return self.words.numpy()[:, :, :RUN].sum(2)

    def fingerprints(self) -> np.ndarray:
        """`[runs, heads]` of `reader.record`. This waits for the device."""
        self.wait()
        tokens, samples, cells = np.split(self.words.numpy(), [RUN, 2 * RUN], axis=2)
        records = np.empty(tokens.shape[:2], self.reader.record)
        records["whole"], records["samples"] = self.wholes(), samples
        records["tokens"], records["cells"] = tokens >> 32, cells >> 48
        return records


class GroupReader:
    """Fingerprints one layer group. The first dimension of each row counts heads, unless it is the only one.

    With the Triton `backend`, one kernel reads the usual pools: those whose views are all alike, and in which a head's
    row is whole words with no gap. Plain PyTorch reads the others, and gives the same fingerprints.

    Attributes:
        form: Equal for the groups whose fingerprints can be compared.
        record: One head's fingerprint of one run. `whole` changes with any word. The others say how it has changed:
            `tokens` and `cells` in which positions and half layers, and `samples`, a word of each position, how much.
        cell_layers: The layer of each cell.
        sampled_layers, sampled_types: The layer of each sample, and what it holds.
    """

    def __init__(self, group: LayerGroup, backend: str = "reference") -> None:
        self.group, self._views = group, [view for _, view in group.views]
        counts = {1 if group.is_state or len(view.row_shape) < 2 else view.row_shape[0] for view in self._views}
        if len(counts) != 1:
            raise ValueError(f"kv-canary: the layers of {group.name} must have one number of heads, got {counts}")
        (self.heads,) = counts
        shapes = [(layer, str(view.dtype), view.row_bytes // self.heads) for layer, view in group.views]
        self.form = hashlib.blake2b(repr((group.name, group.is_state, shapes)).encode(), digest_size=8).digest()
        cells = _HALVES * len(self._views)
        self.record = np.dtype(
            [("whole", "<i8"), ("samples", "<i8", RUN), ("tokens", "<i4", RUN), ("cells", "<i2", cells)]
        )
        # Spread over the layers. Where K and V are views of their own, both get a turn.
        sampled = [min(at * len(self._views) // RUN | at % 2, len(self._views) - 1) for at in range(RUN)]
        self.cell_layers = np.repeat([layer for layer, _ in group.views], _HALVES)
        self.sampled_layers = [group.views[index][0] for index in sampled]
        self.sampled_types = [self._views[index].dtype for index in sampled]
        self._sampled, self._offsets = upload([sampled, range(RUN)], self._views[0].tensor.device)
        self._cell_keys = _keys(cells * RUN, 1 << 32, self._offsets.device).view(-1, 1, RUN, 1, _HALVES)
        self._rows: dict[KVView, tuple[int, torch.Tensor]] = {}  # each with the address that its tensor had
        self._addresses: tuple[list[int], torch.Tensor] | None = None  # on the host and on the device
        has_triton = choose_backend(backend, self._offsets.device) is not ReferenceBackend
        self._kernel = self._load_kernel() if has_triton else None

    def _load_kernel(self) -> Callable[..., torch.Tensor] | None:
        first = self._views[0]
        is_usual = len({*map(_kind_of, self._views)}) == 1 and len(first.row_shape) <= 2 and _holds_whole_words(first)
        if self.group.is_state or not is_usual or first.row_bytes // self.heads % (_HALVES * _WORD_BYTES):
            return None
        from ...kernels.run_sums import summer

        rows = self._rows_of(first) if len(first.row_shape) == 2 else self._rows_of(first).unsqueeze(3)
        return summer(rows, _keys(rows.shape[-1] // _HALVES, 0, rows.device), self._cell_keys, self._sampled)

    @torch.inference_mode()
    def read(self, spans: Sequence[Span]) -> list[Runs]:
        """Each span must begin a run, and not be empty. This launches work on the current stream, and does not wait."""
        bounds = [_bounds(span) for span in spans]
        slots = [self._by_run(span.slots.long()) for span in spans]
        all_slots = torch.cat(slots)
        lengths = np.concatenate([ends - starts for starts, ends in bounds])
        (filled,) = upload([[RUN] * len(lengths) if self.group.is_state else lengths.tolist()], all_slots.device)
        shape = (len(all_slots), self.heads, 2 * RUN + _HALVES * len(self._views))
        words = torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=all_slots.is_cuda)
        widest = all_slots.shape[1] * max(view.row_bytes for view in self._views)
        chunk = _MOST_RUNS if self._kernel else max(1, min(_MOST_RUNS, _BATCH_BYTES // widest))
        for some, counts, target in zip(all_slots.split(chunk), filled.split(chunk), words.split(chunk), strict=True):
            target.copy_(self._sum_up(some, counts), non_blocking=True)
        is_copied = torch.cuda.current_stream(all_slots.device).record_event() if all_slots.is_cuda else None
        pieces = words.split([len(each) for each in slots])
        return [
            Runs(self, *ends, own, piece, is_copied) for ends, own, piece in zip(bounds, slots, pieces, strict=True)
        ]

    def _by_run(self, slots: torch.Tensor) -> torch.Tensor:
        if self.group.is_state:
            return slots.view(1, 1)
        if missing := -len(slots) % RUN:
            slots = torch.cat([slots, slots[-1:].expand(missing)])
        return slots.view(-1, RUN)

    def _sum_up(self, slots: torch.Tensor, filled: torch.Tensor) -> torch.Tensor:
        """`[runs, heads, words]`: a sum for each position, a sample of each, and a sum for each half of each view."""
        if self._kernel:
            return self._kernel(self._addresses_now(), slots, filled)
        sums, samples = [], []
        for words in self._batches(slots):
            samples.append(words[..., 1, words.shape[-1] // 2].clone())
            sums.append(words.mul_(_keys(words.shape[-1], 0, words.device)).sum(-1))
        is_filled = (self._offsets < filled[:, None])[:, :, None]
        parts = torch.cat(sums)  # [views, runs, RUN, heads, halves]
        # A product carries changes only upwards, so the top bits of two parts would cancel unless they are folded down.
        parts ^= parts >> 32 & 0xFFFFFFFF
        parts *= self._cell_keys * is_filled[..., None]
        sampled = torch.cat(samples)[self._sampled, :, self._offsets].transpose(0, 1) * is_filled
        by_cell = parts.sum(2).permute(1, 2, 0, 3).flatten(2)
        return torch.cat([parts.sum((0, 4)).transpose(1, 2), sampled.transpose(1, 2), by_cell], 2)

    def _addresses_now(self) -> torch.Tensor:
        """An engine may move a pool's storage, as when it wakes from sleep."""
        addresses = [view.tensor.data_ptr() for view in self._views]
        if self._addresses is None or addresses != self._addresses[0]:
            self._addresses = addresses, upload([addresses], self._offsets.device)[0]
        return self._addresses[1]

    def _batches(self, slots: torch.Tensor) -> Iterator[torch.Tensor]:
        """Copies of the rows, as `[views, runs, RUN, heads, halves, words]`. Views that are alike share launches."""
        pieces = RUN // slots.shape[1]  # into which a head's row is cut
        for _, alike in itertools.groupby(self._views, _kind_of):
            views = list(alike)
            places = views[0]._places(slots.flatten())
            count = max(1, _BATCH_BYTES // (slots.numel() * views[0].row_bytes))
            for first in range(0, len(views), count):
                rows = torch.stack([self._rows_of(view)[places] for view in views[first : first + count]])
                data = rows.contiguous().view(len(rows), len(slots), slots.shape[1] * self.heads, -1).view(torch.uint8)
                if spare := -data.shape[-1] % (pieces * _HALVES * _WORD_BYTES):
                    data = torch.nn.functional.pad(data, (0, spare))
                yield data.view(torch.int64).view(len(rows), len(slots), RUN, self.heads, _HALVES, -1)

    def _rows_of(self, view: KVView) -> torch.Tensor:
        """As whole words where the layout allows it, since a GPU gathers those several times as fast."""
        address, rows = self._rows.get(view, (None, None))
        if rows is None or address != view.tensor.data_ptr():
            rows = view._raw()
            if _holds_whole_words(view):
                rows = rows.view(torch.int64)
            self._rows[view] = view.tensor.data_ptr(), rows
        return rows


def _kind_of(view: KVView) -> tuple[object, ...]:
    tensor = view.tensor
    return tensor.shape, tensor.stride(), tensor.dtype, view.page_dim, view.token_dim, tensor.storage_offset() % 8


def _holds_whole_words(view: KVView) -> bool:
    raw = view._raw()
    in_a_word = math.gcd(raw.shape[-1], raw.storage_offset(), *raw.stride()[:-1]) * raw.element_size()
    return bool(view.row_shape) and raw.stride(-1) == 1 and in_a_word % _WORD_BYTES == 0


def _bounds(span: Span) -> tuple[np.ndarray, np.ndarray]:
    """The start and the end of each run. A state stands for all the positions that it has seen."""
    if span.group.is_state:
        return np.array([0]), np.array([span.start + 1])
    end = span.start + len(span.slots)
    starts = np.arange(span.start, end, RUN)
    return starts, np.minimum(starts + RUN, end)


@functools.lru_cache(maxsize=64)
def _keys(count: int, first: int, device: torch.device) -> torch.Tensor:
    """Odd, so that a change to any one word changes the sum."""
    return mix(torch.arange(first, first + count, device=device)) | 1
