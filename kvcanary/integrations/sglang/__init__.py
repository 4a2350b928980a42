"""Drive SGLang's own radix caches, allocators and batch bookkeeping with workloads. No model or GPU is involved."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from kvcanary import validation
from kvcanary.engine import Engine, Sizing
from kvcanary.integrations.loading import refusing_mismatches, try_out

from .fuzz._import import import_sglang
from .needs import RELEASE

__all__ = ["SglangFactory"]


@dataclass(frozen=True, kw_only=True, eq=False)
class SglangFactory:
    """Builds SGLang pools and caches for `run_workload`. `reached` counts what they have all been through.

    Raises `ImportError` if SGLang cannot be imported, and `ValueError` if its internals are not the expected ones.

    Args:
        cache: "radix" for `RadixCache`, or "unified" for `UnifiedRadixCache`, which SGLang's server builds.
    """

    cache: Literal["radix", "unified"] = "radix"
    reached: Counter[str] = field(default_factory=Counter, init=False, repr=False)

    def __post_init__(self) -> None:
        validation.choice("cache", self.cache, ("radix", "unified"))
        with refusing_mismatches(RELEASE):
            import_sglang()
            try_out(self)
        self.reached.clear()

    def __call__(self, sizing: Sizing) -> Engine:
        from .fuzz._bookkeeper import SglangEngine

        return SglangEngine(sizing, self.cache == "unified", self.reached)
