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


@jit
def prefetch(pointers: tl.tensor, mask: tl.tensor) -> None:
    """Start bringing memory into L2. Unlike a load, this may precede the writes that are awaited. It needs OVERLAP."""
    code: tl.constexpr = "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0"
    tl.inline_asm_elementwise(code, "=r,l,r", [pointers.to(tl.int64), mask.to(tl.int32)], tl.int32, False, 1)
