"""A case laid out for an attention kernel: what each query must read, and a way to launch the kernel."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from .._forward.batch_case import BatchCase, vllm_tensors
from .._forward.placement import BatchTensors
from .calling import WrongResult, call
from .case import KernelCase, has_trees
from .far import far_cache, launch_far, pages_to_skip

_MAX_SCORES = 1 << 24  # that are worked out at a time
# With these, the extras leave equal scores equal, and unequal ones far apart.
_NO_SINK, _HIGH_CAP = -1e4, 50.0


def lay_out(batch: BatchCase) -> tuple[BatchTensors, dict[str, torch.Tensor], int]:
    """On the CPU: the batch, its tensors by vLLM's names, and the number of pages. The first and last are nobody's."""
    requests = tuple(replace(request, digest=False) for request in batch.requests)  # which would take most of the time
    batch = replace(batch, requests=requests, convention="vllm", ring=False, positions=True)
    built = batch.build()
    return built, vllm_tensors(batch, built.batch), built.num_slots // batch.page_size + 1


@dataclass(frozen=True, eq=False)
class Reader:
    """A request that has queries. A token's column is its place in the table, and outside a tree its position."""

    index: int
    first_token: int
    prefix: int
    slots: np.ndarray  # by column, even where the table has given the page up
    positions: np.ndarray  # by column
    parents: tuple[int, ...] | None
    window: int

    @property
    def tokens(self) -> slice:
        return slice(self.first_token, self.first_token + len(self.slots) - self.prefix)

    @property
    def start(self) -> int:
        """The first column that any query reads."""
        return max(0, self.prefix - self.window + 1)

    @cached_property
    def ancestry(self) -> np.ndarray:
        """Whether each node of the tree descends from each other, or is it."""
        ancestry = np.eye(len(self.parents or ()), dtype=bool)
        for node, parent in enumerate(self.parents or ()):
            ancestry[node] |= parent >= 0 and ancestry[parent]
        return ancestry


@dataclass(frozen=True, eq=False)
class Block:
    """Some queries of one request, and the columns from its `start` on."""

    tokens: slice
    slots: torch.Tensor
    distance: torch.Tensor  # [queries, columns]
    visible: torch.Tensor


class Bench:
    def __init__(self, kernel: Callable[..., Any], case: KernelCase, device: torch.device) -> None:
        self.kernel, self.case, self.device = kernel, case, device
        batch = case.batch
        built, tensors, pages = lay_out(batch)
        self.num_slots, self.num_tokens = pages * batch.page_size, len(tensors["positions"])
        self.skipped_pages = pages_to_skip(batch.page_size * case.kv_heads * case.head_dim)
        self.readers: list[Reader] = []
        self.live = np.zeros(self.num_slots, dtype=bool)  # whether any query may read the slot
        starts, parents = tensors["query_start_loc"].tolist(), np.full(self.num_tokens, -1, dtype=np.int32)
        for index, laid in built._sequences.items():
            if (request := batch.requests[index]).extend_len:
                positions = np.concatenate([np.arange(laid.prefix_len), laid.prefix_len + laid.depths])
                window = batch.sliding_window or len(positions)
                reader = Reader(index, starts[index], laid.prefix_len, laid.slots, positions, request.parents, window)
                self.readers.append(reader)
                self.live[reader.slots[reader.start :]] = True
                parents[reader.tokens] = request.parents or np.arange(-1, request.extend_len - 1)
        self.real_tokens = starts[-1]
        # As an engine's, the table is wider than it need be. Its stride is then no cause for Triton to compile again.
        table, unit = tensors["block_table"], 128 if batch.page_size < 8 else 16
        table = torch.nn.functional.pad(table, (0, -table.shape[1] % unit))
        self._indices = [self.tensor(each.numpy()) for each in (table, tensors["query_start_loc"], tensors["seq_lens"])]
        self._parents = {"parents": self.tensor(parents)} if has_trees(batch) else {}

    def tensor(self, values: np.ndarray) -> torch.Tensor:
        """Without waiting for the GPU, which other workers may hold. CUDA has its own copy when this returns."""
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.device, non_blocking=True)

    def block(self, reader: Reader, first: int, count: int) -> Block:
        positions = self.tensor(reader.positions[reader.start :])
        new = reader.prefix - reader.start
        distance = positions[new + first : new + first + count, None] - positions
        visible = (distance >= 0) & (distance < reader.window)
        if reader.parents:
            visible[:, new:] &= self.tensor(reader.ancestry[first : first + count])
        tokens = slice(reader.first_token + first, reader.first_token + first + len(distance))
        return Block(tokens, self.tensor(reader.slots[reader.start :]), distance, visible)

    def blocks(self) -> Iterator[Block]:
        for reader in self.readers:
            step = max(1, _MAX_SCORES // (self.case.heads * (len(reader.slots) - reader.start)))
            yield from (self.block(reader, first, step) for first in range(0, len(reader.slots) - reader.prefix, step))

    def neutral_extras(self) -> dict[str, Any]:
        per_head = torch.zeros(self.case.heads, dtype=torch.float32, device=self.device)
        return {"sinks": per_head + _NO_SINK, "alibi_slopes": per_head, "soft_cap": _HIGH_CAP}

    def launch(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, far: bool = False, extras: dict[str, Any] | None = None
    ) -> torch.Tensor:
        """The real tokens' output, in float32. `k` and `v` are by slot. The kernel gets copies of everything."""
        case, (table, *lengths) = self.case, (each.clone() for each in self._indices)
        sides = [torch.cat([v, k[..., case.latent_dim :]], -1)] if case.latent_dim else [k, v]
        caches = [rows.to(case.cache_type, copy=True).unflatten(0, (-1, case.batch.page_size)) for rows in sides]
        if far:
            caches = [far_cache(pages, self.skipped_pages, side) for side, pages in enumerate(caches)]
            table += (table > 0).int() * self.skipped_pages
        if case.latent_dim:
            caches.append(caches[0][..., : case.latent_dim])
        extras = extras or self.neutral_extras()
        keywords = {name: extras[name] for name in case.extras} | self._parents
        keywords = {name: each.clone() if torch.is_tensor(each) else each for name, each in keywords.items()}
        arguments = (q.to(case.query_type, copy=True), *caches, table, *lengths, case.batch.sliding_window)
        run = partial(call, self.kernel, self.device, *arguments, **keywords)
        out, shape = launch_far(run, self.device) if far else run(), (case.heads, case.value_dim)
        if not torch.is_tensor(out) or out.shape[1:] != shape or not self.real_tokens <= len(out) <= len(q):
            got = f"shape {tuple(out.shape)}" if torch.is_tensor(out) else type(out).__name__
            raise WrongResult("output", f"the kernel must return a tensor of shape {(len(q), *shape)}, got {got}")
        return out.detach()[: self.real_tokens].to(self.device, torch.float32)
