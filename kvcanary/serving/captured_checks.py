"""Captures a step's checks at start-up, so that a decode step costs the host one launch."""

from collections.abc import Callable
from typing import Any

import torch

Check = Callable[[int], None]

# The tokens of each graph. Kernels take padding in their stride, but their grids follow the size.
_SIZES = (4, 32, 128, 256, 512, 1024)


class CapturedChecks:
    """`before(tokens)` and `after(tokens)` are the checks on either side of a forward.

    They must use the same memory on every call, and treat all past the real tokens as padding. A step that is larger
    than any graph, or that has no GPU, calls them as they are.
    """

    def __init__(self, before: Check | None, after: Check, most_tokens: int, captures: bool) -> None:
        sizes = sorted({min(size, most_tokens) for size in _SIZES}) if captures else []
        graphs = [(size, before and _captured(before, size), _captured(after, size)) for size in sizes]
        self.before = _chooser(before, [(size, graph) for size, graph, _ in graphs]) if before else lambda tokens: None
        self.after = _chooser(after, [(size, graph) for size, _, graph in graphs])


def _captured(check: Check, size: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # the engine has threads of its own
        check(size)
    return graph


def _chooser(check: Check, graphs: list[tuple[int, Any]]) -> Check:
    def run(tokens: int) -> None:
        for size, graph in graphs:
            if tokens <= size:
                return graph.replay()
        check(tokens)

    return run
