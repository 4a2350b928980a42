"""Drive vLLM's own `Scheduler` and `KVCacheManager` with workloads. No model, worker or GPU is involved."""

import os
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from kvcanary import validation
from kvcanary.engine import Engine, Sizing
from kvcanary.integrations.loading import refusing_mismatches, try_out

__all__ = ["TESTED_VERSION", "VllmFactory"]

TESTED_VERSION = "0.36.0"


@dataclass(frozen=True, kw_only=True, eq=False)
class VllmFactory:
    """Builds vLLM schedulers for `run_workload`. `reached` counts what they have all been through.

    Raises `ImportError` if vLLM cannot be imported, and `ValueError` if its internals are not the expected ones.

    Args:
        prefix_caching: Whether the prefix cache is on.
        async_scheduling: Whether each step is scheduled before the last one's tokens are known.
        policy: The scheduler's. With "priority", a higher request id is more urgent.
        long_prefill_threshold: The most tokens of one request in a forward. 0 is no limit.
        sliding_window: Adds a group of sliding layers beside the full ones.
        draft_tokens: Speculate so far ahead, with some wrong guesses.
    """

    prefix_caching: bool = True
    async_scheduling: bool = False
    policy: Literal["fcfs", "priority"] = "fcfs"
    long_prefill_threshold: int = 0
    sliding_window: int | None = None
    draft_tokens: int = 0
    reached: Counter[str] = field(default_factory=Counter, init=False, repr=False)

    def __post_init__(self) -> None:
        validation.flag("prefix_caching", self.prefix_caching)
        validation.flag("async_scheduling", self.async_scheduling)
        validation.choice("policy", self.policy, ("fcfs", "priority"))
        checks = {"long_prefill_threshold": validation.non_negative, "draft_tokens": validation.non_negative}
        if self.sliding_window is not None:
            checks["sliding_window"] = validation.positive
        for name, check in checks.items():  # vLLM asserts on a NumPy integer
            object.__setattr__(self, name, check(name, getattr(self, name)))
        if self.draft_tokens and self.async_scheduling:
            raise validation.error("draft_tokens needs async_scheduling=False: vLLM's workers would place the drafts")
        with refusing_mismatches("vllm", TESTED_VERSION):
            os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
            try_out(self)
        self.reached.clear()

    def __call__(self, sizing: Sizing) -> Engine:
        from .fuzz._bookkeeper import VllmEngine
        from .fuzz._setup import build_scheduler

        scheduler = build_scheduler(
            sizing,
            prefix_caching=self.prefix_caching,
            async_scheduling=self.async_scheduling,
            policy=self.policy,
            long_prefill_threshold=self.long_prefill_threshold,
            sliding_window=self.sliding_window,
            draft_tokens=self.draft_tokens,
        )
        return VllmEngine(scheduler, sizing, self.sliding_window, self.reached)
