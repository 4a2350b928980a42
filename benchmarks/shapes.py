"""The batches that are timed: random tokens, in pages in random order, behind a table of slots."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from kvcanary import Batch, Canary, CanaryLaunchCapacities, KVView, prefix_digest


@dataclass(frozen=True)
class Shape:
    prefix_lens: tuple[int, ...]
    extend_len: int = 1
    page_size: int = 16
    window: int | None = None
    page_table: bool = False

    def shrunk(self) -> "Shape":
        prefix_lens = tuple(min(length, 40) for length in self.prefix_lens[-3:])
        return replace(self, prefix_lens=prefix_lens, extend_len=min(self.extend_len, 20))

    @property
    def entries(self) -> int:
        return sum(min(length, self.window - 1) if self.window else length for length in self.prefix_lens)

    @property
    def tokens(self) -> int:
        return len(self.prefix_lens) * self.extend_len

    def floor_bytes(self) -> dict[str, int]:
        """The least that each kernel must move: indices, and 16 bytes of hot or cold record at a time."""
        table = 4 * self.entries // (self.page_size if self.page_table else 1)
        return {
            "begin": 32 * len(self.prefix_lens),
            "write": (16 + 32) * self.tokens,
            "verify": 16 * self.entries + table + (16 + 4) * self.tokens,
        }


SHAPES = {
    "256x4096+1": Shape((4096,) * 256),
    "256x4096+1-scattered": Shape((4096,) * 256, page_size=1),
    "256x4096+1-page-table": Shape((4096,) * 256, page_table=True),
    "1024x1024+1": Shape((1024,) * 1024),
    "1024x1024+1-page-table": Shape((1024,) * 1024, page_table=True),
    "32x32768+1": Shape((32768,) * 32),
    "ragged": Shape((2048,) * 252 + (133120,) * 4),
    "1x0+4096": Shape((0,), 4096),
    "1x12288+4096": Shape((12288,), 4096),
    "32x4096+128": Shape((4096,) * 32, 128),
    "1x5120+1": Shape((5120,)),
    "128x10240+1-window-128": Shape((10240,) * 128, window=128),
}


class Workbench:
    """A shape's tensors. Row 0 and page 0 are padding, as SGLang needs them to be."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape, self.device = shape, device
        generator, size, count = torch.Generator().manual_seed(0), shape.page_size, len(shape.prefix_lens)
        prefix = torch.tensor(shape.prefix_lens)
        pages = (prefix + shape.extend_len + size - 1) // size
        owned = torch.arange(int(pages.max())) < pages[:, None]
        page_table = torch.zeros((count + 1, owned.shape[1]), dtype=torch.int32)
        page_table[1:][owned] = torch.randperm(int(pages.sum()), generator=generator, dtype=torch.int32) + 1
        self.num_slots = (int(pages.sum()) + 1) * size
        self.slot_table = (
            (page_table.to(device)[:, :, None] * size + torch.arange(size, device=device)).flatten(1).int()
        )
        self._table = page_table.to(device) if shape.page_table else self.slot_table

        tokens = [
            torch.randint(128000, (length + shape.extend_len,), generator=generator) for length in shape.prefix_lens
        ]
        digests = [prefix_digest(each[: len(each) - shape.extend_len]) for each in tokens]
        self.past = self._arguments(tokens, torch.zeros_like(prefix), prefix, [prefix_digest([])] * count)
        self.arguments = self._arguments(tokens, prefix, torch.full_like(prefix, shape.extend_len), digests)
        self.batch = Batch(**self.arguments)

    def _arguments(
        self, tokens: list, prefix: torch.Tensor, extend: torch.Tensor, digests: list[int]
    ) -> dict[str, Any]:
        rows = torch.arange(1, len(tokens) + 1)
        spans = [range(start, start + length) for start, length in zip(prefix.tolist(), extend.tolist(), strict=True)]
        positions = torch.cat([torch.arange(span.start, span.stop) for span in spans]).to(self.device)
        tensors = {
            "req_pool_indices": rows,
            "prefix_lens": prefix,
            "extend_seq_lens": extend,
            "req_to_token": self._table,
            "input_ids": torch.cat([each[span.start : span.stop] for each, span in zip(tokens, spans, strict=True)]),
            "out_cache_loc": self.slot_table[rows.repeat_interleave(extend).to(self.device), positions].long(),
            "prefix_digests": torch.tensor(digests),
            "positions": positions,
        }
        addressing = {"page_size": self.shape.page_size if self.shape.page_table else 1}
        return (
            {name: t.to(self.device) for name, t in tensors.items()}
            | addressing
            | {"sliding_window": self.shape.window}
        )

    def canary(self, **options: Any) -> Canary:
        """One that knows the prefixes. Off the GPU it is on the reference, whose time is not a kernel's."""
        capacities = CanaryLaunchCapacities.from_args(
            req_to_token_pool_size=len(self.slot_table),
            max_seq_len_per_req=self.num_slots,
            pool_slot_count=self.num_slots,
        )
        reserved = range(self.shape.page_size)
        options |= {"num_slots": self.num_slots, "capacities": capacities, "reserved_slots": reserved, "padding_row": 0}
        canary = Canary(mode="log", device=self.device, **options)
        canary.allocate(torch.arange(self.num_slots, device=self.device))
        canary.write(Batch(**self.past))
        return canary

    def llama_pool(self, layout: str, layers: int = 32) -> list[KVView]:
        """Llama-3-8B's K and V: 8 heads of 128 in bf16."""
        pages, size = self.num_slots // self.shape.page_size, self.shape.page_size
        shape, token_dim = {"NHD": ((pages, size, 8, 128), 1), "HND": ((pages, 8, size, 128), 2)}[layout]
        tensors = [torch.randn(shape, dtype=torch.bfloat16, device=self.device) for _ in range(2 * layers)]
        return [KVView(tensor, page_dim=0, token_dim=token_dim) for tensor in tensors]
