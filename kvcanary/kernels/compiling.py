"""Spreads the compiling of the kernels over a campaign's workers. A live engine never imports this."""

from collections.abc import Sequence
from pathlib import Path

import torch
import triton
from filelock import FileLock

from . import launch


def compile_a_share(variants: Sequence[launch.Variant], index: int, count: int, device: torch.device) -> None:
    """For one of `count` processes that start together. On return, Triton's cache has the others' shares too.

    Without the wait, each process would start on the slowest kernels again as soon as its own share was done.
    """
    folder = Path(triton.knobs.cache.dir)
    locks = [FileLock(folder / f"kvcanary-share-{number}-of-{count}.lock") for number in range(count)]
    with locks[index]:
        launch.load(variants[index::count], device)
    for lock in locks:
        with lock:
            pass
