"""Drive vLLM's own `Scheduler` and `KVCacheManager` with workloads. No model, worker or GPU is involved."""

import os
from collections import Counter
from dataclasses import dataclass, field

from kvcanary.engine import Engine, Sizing
from kvcanary.integrations.loading import refusing_mismatches, try_out

from .fuzz.options import ARGUMENTS, VllmOptions
from .needs import RELEASE

__all__ = ["VllmFactory"]


@dataclass(frozen=True, kw_only=True, eq=False)
class VllmFactory(VllmOptions):
    __doc__ = f"""Builds vLLM schedulers for `run_workload`. `reached` counts what they have all been through.

    Raises `ImportError` if vLLM cannot be imported, and `ValueError` if its internals are not the expected ones.
    {ARGUMENTS}"""

    reached: Counter[str] = field(default_factory=Counter, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        with refusing_mismatches(RELEASE):
            os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
            try_out(self)
        self.reached.clear()

    def __call__(self, sizing: Sizing) -> Engine:
        from .fuzz._bookkeeper import VllmEngine
        from .fuzz._setup import build_scheduler

        return VllmEngine(build_scheduler(sizing, self), sizing, self.sliding_window, self.reached)
