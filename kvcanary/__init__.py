"""Catch silent KV-cache corruption in LLM engines.

Names load on first use, so that the pytest plugin and `kvcanary --help` do not import torch, and the command line can
choose Triton's mode before anything imports it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .batch import Batch, StateBatch
    from .canary import Canary
    from .capacities import CanaryLaunchCapacities
    from .digest import PrefixTracker, prefix_digest
    from .kv_view import KVView
    from .report import Report
    from .violations import CanaryViolation, Reason, Violation

__all__ = [
    "Batch",
    "Canary",
    "CanaryLaunchCapacities",
    "CanaryViolation",
    "KVView",
    "PrefixTracker",
    "Reason",
    "Report",
    "StateBatch",
    "Violation",
    "prefix_digest",
]

_HOMES = {
    "Batch": "batch",
    "Canary": "canary",
    "CanaryLaunchCapacities": "capacities",
    "CanaryViolation": "violations",
    "KVView": "kv_view",
    "PrefixTracker": "digest",
    "Reason": "violations",
    "Report": "report",
    "StateBatch": "batch",
    "Violation": "violations",
    "prefix_digest": "digest",
}
_SUBMODULES = ("engine", "integrations", "kernels", "reference", "simulator", "transport")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
