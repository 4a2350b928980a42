"""A case laid out for an attention kernel: what each query must read, and a way to launch the kernel."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._forward.batch_fields import RequestCase
from ..batches import has_queries, has_trees
from ..calling import WrongResult, takes
from ..case import KernelCase
from ..memory import CachePair, ReadOnlyArguments, bits, on_device
from ..paging import paged
from ..probing import Launcher
from ..strides import share_memory

_MAX_SCORES = 1 << 24  # that are worked out at a time
_MAX_KEPT_MASKS = 1 << 26  # in elements
_RUNS_IN_A_LIST = 3


@dataclass(frozen=True, eq=False)
class Reader:
    """A request that has queries. A token's column is its place in the table, and outside a tree its position."""

    index: int
    first_token: int
    prefix: int
    slots: np.ndarray  # by column, even where the table has given the page up
    positions: np.ndarray  # by column
    ancestry: np.ndarray | None  # in a tree, whether each node descends from each other, or is it
    parents: tuple[int, ...] | None
    # [queries, runs]: a query reads the positions from `first` to `last` of each run. Only a top-k list has several.
    first: np.ndarray
    last: np.ndarray

    @property
    def tokens(self) -> slice:
        return slice(self.first_token, self.first_token + len(self.first))

    @cached_property
    def start(self) -> int:
        """The first column that any query reads."""
        return min(self.prefix, int(self.first.min()))

    def read_columns(self) -> np.ndarray:
        """Whether any query reads each column."""
        edges = np.zeros(len(self.slots) + 1, dtype=np.int64)
        np.add.at(edges, self.first, 1)
        np.add.at(edges, self.last + 1, -1)
        return edges.cumsum()[self.positions] > 0


@dataclass(frozen=True, eq=False)
class QueryBlock:
    """Some queries of one request, and the columns from its `start` on."""

    tokens: slice
    slots: torch.Tensor
    query_positions: torch.Tensor
    key_positions: torch.Tensor
    visible: torch.Tensor  # [queries, columns]


@dataclass(frozen=True)
class Scoring:
    """All that shapes the scores but the queries and keys. By default, equal scores stay equal and others far apart."""

    sinks: torch.Tensor | float = -1e4
    alibi_slopes: torch.Tensor | float = 0.0
    soft_cap: float = 50.0
    softmax_factor: float = 1.0  # times head_dim ** -0.5
    kv_scales: dict[str, float] = field(default_factory=lambda: {"k_scale": 1.0, "v_scale": 1.0})


class AttentionOutput(NamedTuple):
    """For the real tokens, in float32."""

    values: torch.Tensor
    log_sum_exp: torch.Tensor | None


def _tree(parents: tuple[int, ...]) -> np.ndarray:
    ancestry = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            ancestry[node] |= ancestry[parent]
    return ancestry


def _sparse_runs(first: np.ndarray, last: np.ndarray, most: int, rng: np.random.Generator) -> list[np.ndarray]:
    """A few runs within each query's range, which may overlap. They hold `most` positions or fewer."""
    shape = (len(first), min(_RUNS_IN_A_LIST, most))
    longest = most // shape[1]
    starts = rng.integers(first, last + 1, shape)
    lengths = rng.integers(1, rng.choice([1, longest, longest], (len(first), 1)) + 1, shape)
    return [starts, np.minimum(starts + lengths - 1, last)]


class Bench:
    def __init__(self, launcher: Launcher, case: KernelCase) -> None:
        self.launcher, self.case, self.device = launcher, case, launcher.device
        self._paged = paged(case.batch)
        self.pages = self._paged.pages + 1  # the last is nobody's, like the first
        self.num_slots, self.num_tokens = self.pages * case.batch.page_size, self._paged.tokens
        self.real_tokens = int(self._paged.query_start_loc[-1])
        self._rng = np.random.default_rng([case.seed, 100])
        self.readers = [self._reader(*pair) for pair in enumerate(case.batch.requests) if has_queries(pair[1])]
        self.live = np.zeros(self.num_slots, dtype=bool)  # whether any query may read the slot
        for reader in self.readers:
            self.live[reader.slots[reader.read_columns()]] = True
        self._top_k_slots = self._list_slots(case.top_k) if case.top_k else None
        self._kept_blocks: list[QueryBlock] | None = None

    def _reader(self, index: int, request: RequestCase) -> Reader:
        case, prefix, slots = self.case, request.prefix_len, self._paged.slots[index]
        positions, ancestry = np.arange(len(slots)), _tree(request.parents) if request.parents else None
        if ancestry is not None:
            positions[prefix:] = prefix + ancestry.sum(1) - 1
        own = positions[prefix:, None]
        first, last = np.zeros_like(own), own if case.causal else np.full_like(own, len(slots) - 1)
        if case.batch.sliding_window:
            first = np.maximum(0, own - case.batch.sliding_window + 1)
        if case.chunk_size:
            first = own - own % case.chunk_size
        if case.top_k:
            first, last = _sparse_runs(first, last, case.top_k, self._rng)
        first_token = int(self._paged.query_start_loc[index])
        return Reader(index, first_token, prefix, slots, positions, ancestry, request.parents, first, last)

    def _list_slots(self, width: int) -> np.ndarray:
        """Each query's slots in any order. The holes are among them, after them or before them."""
        lists = np.full((self.num_tokens, width), -1, dtype=np.int32)
        for reader in self.readers:
            for token, runs in enumerate(np.stack([reader.first, reader.last + 1], -1), reader.first_token):
                slots = reader.slots[np.unique(np.concatenate([np.arange(*run) for run in runs]))]
                scattered, packed = self._rng.permutation(width)[: len(slots)], self._rng.permutation(len(slots))
                lists[token, (scattered, packed, width - 1 - packed)[self._rng.integers(3)]] = slots
        return lists

    def tensor(self, values: np.ndarray) -> torch.Tensor:
        return on_device(values, self.device)

    def block(self, reader: Reader, queries: slice) -> QueryBlock:
        keys, own = self.tensor(reader.positions[reader.start :]), reader.positions[reader.prefix :][queries]
        first, last = (self.tensor(bound[queries, :, None]) for bound in (reader.first, reader.last))
        visible = ((keys >= first) & (keys <= last)).any(1)
        if reader.ancestry is not None:
            visible[:, reader.prefix - reader.start :] &= self.tensor(reader.ancestry[queries])
        first_token = reader.first_token + queries.start
        tokens = slice(first_token, first_token + len(own))
        return QueryBlock(tokens, self.tensor(reader.slots[reader.start :]), self.tensor(own), keys, visible)

    def _new_blocks(self) -> Iterator[QueryBlock]:
        for reader in self.readers:
            step = max(1, _MAX_SCORES // (self.case.heads * (len(reader.slots) - reader.start)))
            for first in range(0, len(reader.first), step):
                yield self.block(reader, slice(first, first + step))

    def blocks(self) -> Iterable[QueryBlock]:
        """They cover the real tokens, in order."""
        if sum(len(reader.first) * len(reader.slots) for reader in self.readers) > _MAX_KEPT_MASKS:
            return self._new_blocks()
        self._kept_blocks = self._kept_blocks or list(self._new_blocks())
        return self._kept_blocks

    @property
    def has_unequal_lengths(self) -> bool:
        return len({len(reader.slots) for reader in self.readers}) > 1

    def launch(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scoring: Scoring | None = None,
        *,
        far: bool = False,
        poisoned: bool = False,
        rotated: bool = False,
    ) -> AttentionOutput:
        """`k` and `v` are by slot. The kernel gets copies of everything.

        With `poisoned`, NaN lies between the arguments and in all that the kernel allocates. With `rotated`, each
        request has the pages and the length of the one before it, and the output means nothing.
        """
        case, filler = self.case, torch.nan if poisoned else 3.0
        read_only = ReadOnlyArguments(case.strides)
        caches, first_page = self._caches(read_only, k, v, filler, far)
        table, lengths = self._rotated() if rotated else (self._paged.block_table, self._paged.seq_lens)
        table = np.where(table > 0, table + first_page, 0).astype(np.int32)
        arguments = (
            read_only.tokens("q", q.to(case.query_type), filler),
            *caches,
            read_only.table("block_table", self.tensor(table), first_page + self.pages - 1),
            read_only.plain("query_start_loc", self.tensor(self._paged.query_start_loc)),
            read_only.plain("seq_lens", self.tensor(lengths)),
            case.batch.sliding_window,
        )
        keywords = {
            name: read_only.plain(name, value) if torch.is_tensor(value) else value
            for name, value in self._keywords(scoring or Scoring(), first_page).items()
        }
        return self._output(self.launcher.launch(read_only, arguments, keywords, far=far, dirty=poisoned))

    def _rotated(self) -> tuple[np.ndarray, np.ndarray]:
        table, lengths = self._paged.block_table.copy(), self._paged.seq_lens.copy()
        rows = [reader.index for reader in self.readers]
        table[rows], lengths[rows] = table[np.roll(rows, 1)], lengths[np.roll(rows, 1)]
        return table, np.maximum(lengths, np.diff(self._paged.query_start_loc))

    def _caches(
        self, read_only: ReadOnlyArguments, k: torch.Tensor, v: torch.Tensor, filler: float, far: bool
    ) -> tuple[list[torch.Tensor], int]:
        """Both caches, and the number that the kernel knows their first page by."""
        case, page = self.case, self.case.page_shape
        fill = torch.tensor([filler]).to(case.cache_type)
        pair = CachePair(page, case.value_dim, case.strides, self.pages, fill, self.device, far)
        sides = [torch.cat([v, k[..., case.latent_dim :]], -1)] if case.latent_dim else [k, v]
        for memory, layout, rows in zip(pair.memories, pair.layouts, sides, strict=False):
            memory.contents(layout).copy_(bits(rows.to(case.cache_type)).unflatten(0, (-1, case.batch.page_size)))
        k_cache, v_cache = pair.caches()
        if case.latent_dim or share_memory(case.strides):
            read_only.watch("k_cache or v_cache", pair.memories[0].rows)
        else:
            for name, memory in zip(("k_cache", "v_cache"), pair.memories, strict=True):
                read_only.watch(name, memory.rows)
        return [k_cache, k_cache[..., : case.latent_dim] if case.latent_dim else v_cache], pair.first_page

    def _keywords(self, scoring: Scoring, first_page: int) -> dict[str, Any]:
        case, kernel, keywords = self.case, self.launcher.kernel, dict[str, Any]()
        per_head = torch.zeros(case.heads, dtype=torch.float32, device=self.device)
        for name in case.extras:
            keywords[name] = scoring.soft_cap if name == "soft_cap" else per_head + getattr(scoring, name)
        if takes(kernel, "softmax_scale"):
            keywords["softmax_scale"] = scoring.softmax_factor * case.head_dim**-0.5
        if takes(kernel, *scoring.kv_scales):
            keywords |= scoring.kv_scales
        if has_trees(case.batch):
            parents = np.full(self.num_tokens, -1, dtype=np.int32)
            for reader in self.readers:
                parents[reader.tokens] = reader.parents or np.arange(-1, len(reader.first) - 1)
            keywords["parents"] = self.tensor(parents)
        if (lists := self._top_k_slots) is not None:
            shifted = np.where(lists < 0, -1, lists + first_page * case.batch.page_size)
            keywords["top_k_slots"] = self.tensor(shifted.astype(np.int32))
        if not case.causal or takes(kernel, "causal"):
            keywords["causal"] = case.causal
        if case.chunk_size:
            keywords["chunk_size"] = case.chunk_size
        return keywords

    def _output(self, result: Any) -> AttentionOutput:
        heads = self.case.heads
        if isinstance(result, tuple) and len(result) == 2:
            values = self._real_rows("a tensor", result[0], heads, self.case.value_dim)
            return AttentionOutput(values, self._real_rows("a log-sum-exp", result[1], heads))
        return AttentionOutput(self._real_rows("a tensor", result, heads, self.case.value_dim), None)

    def _real_rows(self, what: str, out: Any, *row: int) -> torch.Tensor:
        if not torch.is_tensor(out) or out.shape[1:] != row or not self.real_tokens <= len(out) <= self.num_tokens:
            got = f"shape {tuple(out.shape)}" if torch.is_tensor(out) else type(out).__name__
            raise WrongResult("output", f"the kernel must return {what} of shape {(self.num_tokens, *row)}, got {got}")
        return out.detach()[: self.real_tokens].to(self.device, torch.float32)
