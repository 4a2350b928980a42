"""What the adapters without a model share: each sequence's own truth, and a canary over a pool of pages."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from kvcanary.batch import Batch
from kvcanary.canary import Canary
from kvcanary.digest import prefix_digest
from kvcanary.engine import Request, Sizing, ToyModel, continuation


class Script:
    """All the tokens that one sample of a request will ever have, fixed before the engine sees it."""

    def __init__(self, request: Request, sample: int, vocab_size: int) -> None:
        self.request, self.sample = request, sample
        self.name = f"{request.id}.{sample}"
        # Both engines take "" to mean no salt, and workloads tell the two apart.
        self.cache_salt = None if request.salt is None else f"salt:{request.salt}"
        self.tokens = (*request.prompt, *continuation(request, sample, vocab_size))

    def token(self, position: int) -> int:
        """What the model samples there. An engine that runs ahead may ask past the end, and drops the answer."""
        return self.tokens[min(position, len(self.tokens) - 1)]


class ScheduledTokens(NamedTuple):
    """One sequence's share of a forward, as the engine describes it."""

    script: Script
    start: int
    tokens: Sequence[int]
    admitted: bool  # this is its first forward since it waited, so its prefix came from the cache
    drafts: int = 0  # so many of the last tokens are guesses


def _tensor(values: Iterable[int]) -> torch.Tensor:
    return torch.tensor(list(values), dtype=torch.int64, device="cpu")


class Bookkeeper:
    """Tells a canary of one engine's pages and forwards, and counts the situations that they reach.

    Page 0 is the dummy page in both engines, and `num_pages` more follow it.
    """

    def __init__(self, sizing: Sizing, num_pages: int, reached: Counter[str]) -> None:
        self._sizing = sizing
        self._reached = reached
        self._scripts: dict[int, list[Script]] = {}
        self._model = ToyModel(sizing)  # the scripts hold its tokens already; it checks those that come back
        self.eos = self._model.eos
        num_slots = (num_pages + 1) * sizing.page_size
        self.canary = Canary(
            num_slots=num_slots,
            capacities=sizing.capacities,
            reserved_slots=range(sizing.page_size),
            track_allocations=True,
            device="cpu",
        )

    def submitted(self, request: Request) -> list[Script]:
        self._scripts[request.id] = [Script(request, i, self._sizing.vocab_size) for i in range(request.samples)]
        return self._scripts[request.id]

    def scripts(self, request_id: int) -> list[Script]:
        return self._scripts[request_id]

    def ended(self, script: Script, tokens: Sequence[int], aborted: bool = False) -> None:
        self._model.deliver(script.request, tokens, script.sample, aborted=aborted)

    def count(self, situation: str, times: int = 1) -> None:
        if times:
            self._reached[situation] += times

    def allocated(self, pages: Sequence[int]) -> None:
        if pages:
            self.canary.allocate(_tensor(pages), page_size=self._sizing.page_size)

    def freed(self, pages: Sequence[int]) -> None:
        if pages:
            self.canary.free(_tensor(pages), page_size=self._sizing.page_size)

    def batch(self, works: Sequence[ScheduledTokens], group: int = 0, **addressing: Any) -> Batch:
        """Digests and expected tokens come from the scripts; everything else is the engine's word."""
        expected: list[int] = []
        for script, start, tokens, _, drafts in works:
            expected += [*map(script.token, range(start, start + len(tokens) - drafts)), *[-1] * drafts]
        return Batch(
            prefix_lens=_tensor(work.start for work in works),
            extend_seq_lens=_tensor(len(work.tokens) for work in works),
            input_ids=_tensor(token for work in works for token in work.tokens),
            expected_tokens=_tensor(expected),
            prefix_digests=_tensor(
                prefix_digest(work.script.tokens[: work.start], (work.script.request.salt, group)) for work in works
            ),
            **addressing,
        )

    def forward(self, works: Sequence[ScheduledTokens], *batches: Batch) -> None:
        for script, start, tokens, admitted, _ in works:
            self.count("cache hit", admitted and start > 0)
            self.count("salted cache hit", admitted and start > 0 and script.request.salt is not None)
            self.count("chunked prefill", start + len(tokens) < len(script.request.prompt))
        rows = batches[0].req_pool_indices.tolist()
        with self.canary.step(
            *batches, request_ids={row: work.script.request.id for row, work in zip(rows, works, strict=True)}
        ):
            pass  # there is no model
