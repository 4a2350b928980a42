"""Workloads for vLLM and SGLang, each with the options of the factory that it runs on."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from kvcanary.engine import Workload
from kvcanary.validation import bounded_field, choice, error

from .._fields import check_types
from .sources import Source

_MAX_TOKENS = 1 << 16  # of an option


@dataclass(frozen=True)
class VllmWorkload:
    workload: Workload
    prefix_caching: bool = True
    async_scheduling: bool = False
    policy: Literal["fcfs", "priority"] = "fcfs"
    long_prefill_threshold: int = 0
    sliding_window: int | None = None
    draft_tokens: int = 0

    def __post_init__(self) -> None:
        check_types(self)
        choice("policy", self.policy, ("fcfs", "priority"))
        bounded_field("long_prefill_threshold", self.long_prefill_threshold, 0, _MAX_TOKENS)
        bounded_field("draft_tokens", self.draft_tokens, 0, _MAX_TOKENS)
        if self.sliding_window is not None:
            bounded_field("sliding_window", self.sliding_window, 1, _MAX_TOKENS)
        if self.draft_tokens and self.async_scheduling:
            raise error("draft_tokens needs async_scheduling=False")

    @classmethod
    def around(cls, workload: Workload, source: Source) -> "VllmWorkload":
        page, chunk = workload.sizing.page_size, workload.sizing.chunk_size
        threshold = source.integer(1, min(max(1, chunk - 1), 4 * page, _MAX_TOKENS))
        ahead = source.choice(("no", "no", "async", "drafts"))
        return cls(
            workload,
            prefix_caching=source.choice((True,) * 7 + (False,)),
            async_scheduling=ahead == "async",
            policy=source.choice(("fcfs", "priority")),
            long_prefill_threshold=source.choice((0, threshold, threshold)),
            sliding_window=source.choice((None, None, source.integer(1, min(2 * page + 2, _MAX_TOKENS)))),
            draft_tokens=source.integer(1, 4) * (ahead == "drafts"),
        )


@dataclass(frozen=True)
class SglangWorkload:
    workload: Workload
    cache: Literal["radix", "unified"] = "radix"

    def __post_init__(self) -> None:
        check_types(self)
        choice("cache", self.cache, ("radix", "unified"))

    @classmethod
    def around(cls, workload: Workload, source: Source) -> "SglangWorkload":
        return cls(workload, source.choice(("radix", "unified")))


def options_of(case: VllmWorkload | SglangWorkload) -> dict[str, Any]:
    return {field.name: getattr(case, field.name) for field in fields(case)[1:]}
