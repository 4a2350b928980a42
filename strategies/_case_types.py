"""Imports each module whose types of case register themselves, so that `load_case` knows them all."""

from kvcanary.engine import Workload
from kvcanary.simulator import Simulation

from ._engines.configured import SglangWorkload, VllmWorkload
from ._forward import lifetimes, limits, steps, wide  # noqa: F401
from ._kernels.case import KernelCase
from ._saved.registry import CASE_TYPES

CASE_TYPES.setdefault(KernelCase, ("attention", "kv writes"))

CASE_TYPES.setdefault(Simulation, ("healthy engines", "faulty engines"))
CASE_TYPES.setdefault(Workload, ("workloads",))
CASE_TYPES.setdefault(VllmWorkload, ("vllm workloads",))
CASE_TYPES.setdefault(SglangWorkload, ("sglang workloads",))
