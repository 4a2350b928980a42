"""The options of a vLLM scheduler that workloads are run with."""

from dataclasses import dataclass
from typing import Literal

from kvcanary import validation

ARGUMENTS = """
    Args:
        prefix_caching: Whether the prefix cache is on.
        async_scheduling: Whether each step is scheduled before the last one's tokens are known.
        policy: The scheduler's. With "priority", a higher request id is more urgent.
        long_prefill_threshold: The most tokens of one request in a forward. 0 is no limit.
        sliding_window: Adds a group of sliding layers beside the full ones.
        draft_tokens: Speculate so far ahead, with some wrong guesses.
    """


@dataclass(frozen=True, kw_only=True)
class VllmOptions:
    prefix_caching: bool = True
    async_scheduling: bool = False
    policy: Literal["fcfs", "priority"] = "fcfs"
    long_prefill_threshold: int = 0
    sliding_window: int | None = None
    draft_tokens: int = 0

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
