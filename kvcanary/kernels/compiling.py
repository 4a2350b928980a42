"""Spreads the compiling of the kernels over a campaign's workers. A live engine never imports this."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
import triton
from filelock import FileLock, Timeout

from .. import environment
from . import launch


def compile_together(variants: Sequence[launch.Variant], workers: int, device: torch.device) -> None:
    """For one of several `workers` that start together. On return, Triton's cache has every variant.

    Between them they keep one thread for each core, which takes the next variant that nobody has. More threads would
    slow the longest compile, for which all must wait.
    """
    folder = Path(triton.knobs.cache.dir, "kvcanary-locks")
    locks = [FileLock(folder / f"{number}.lock") for number in range(len(variants))]

    def compile_unless_taken(variant: launch.Variant, lock: FileLock) -> None:
        with suppress(Timeout), lock.acquire(blocking=False):
            launch.load([variant], device)

    with ThreadPoolExecutor(triton.cdiv(environment.cores(), workers)) as threads:
        list(threads.map(compile_unless_taken, variants, locks))
    for lock in locks:
        with lock:
            pass
