"""Workloads for vLLM and SGLang, each with the options of the factory that it runs on."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from kvcanary.engine import Workload
from kvcanary.integrations.vllm.fuzz.options import VllmOptions
from kvcanary.validation import error

from .._fields import Checked
from .._saved.registry import saved_as
from .sources import Source

_MAX_TOKENS = 1 << 16  # of an option


@saved_as("vllm workloads")
@dataclass(frozen=True)
class VllmWorkload(Checked, VllmOptions):
    workload: Workload

    def __post_init__(self) -> None:
        Checked.__post_init__(self)
        VllmOptions.__post_init__(self)
        if max(self.long_prefill_threshold, self.sliding_window or 0, self.draft_tokens) > _MAX_TOKENS:
            raise error(f"long_prefill_threshold, sliding_window and draft_tokens must be at most {_MAX_TOKENS}")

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
            draft_tokens=source.integer(1, 4) if ahead == "drafts" else 0,
        )


@saved_as("sglang workloads")
@dataclass(frozen=True)
class SglangWorkload(Checked):
    workload: Workload
    cache: Literal["radix", "unified"] = "radix"

    @classmethod
    def around(cls, workload: Workload, source: Source) -> "SglangWorkload":
        return cls(workload, source.choice(("radix", "unified")))


def options_of(case: VllmWorkload | SglangWorkload) -> dict[str, Any]:
    return {field.name: getattr(case, field.name) for field in fields(case) if field.name != "workload"}
