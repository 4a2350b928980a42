"""Runs faulty cases for a memory checker to watch:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 python scripts/sanitize.py [CASES]

With caching off each tensor is an allocation of its own, so an access just outside any of them is seen.
"""

import sys

import torch
from hypothesis import HealthCheck, given, settings

from kvcanary.strategies._selftest.properties import PROPERTIES
from kvcanary.violation_log import quiet

NAMES = ("planted faults", "garbage indices", "slot lifetimes")


def run(name: str, cases: int) -> None:
    device, ran = torch.device("cuda", torch.cuda.current_device()), []

    @settings(max_examples=cases, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(PROPERTIES[name].cases())
    def holds(case: object) -> None:
        PROPERTIES[name].run(case, device)
        ran.append(case)

    with quiet():
        holds()
    print(f"{name}: {len(ran)} cases", flush=True)


if __name__ == "__main__":
    for name in NAMES:
        run(name, int(sys.argv[1]) if sys.argv[1:] else 100)
