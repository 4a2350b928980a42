"""Lets a step's launches overlap, on GPUs with programmatic dependent launch (sm_90 and later).

Every launch of a step calls `await_previous`, and only then may the next one start. So a launch that has started knows
that all but the one just before it have ended, and it can load their results while that one still runs.
"""

import triton.language as tl
from triton.language.extra import cuda

from .launch import jit


@jit
def start_early(OVERLAP: tl.constexpr) -> None:
    """Call before any load that precedes `await_previous`: this multiprocessor's cache may be older than they are."""
    if OVERLAP:
        tl.inline_asm_elementwise("fence.acquire.gpu; // $0", "=r", [], dtype=tl.int32, is_pure=False, pack=1)


@jit
def await_previous(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()
