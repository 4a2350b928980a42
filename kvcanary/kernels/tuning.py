"""Tile sizes and grids. No result depends on them, which tests prove by shrinking them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Chosen on an H100 with `benchmarks/tune.py`."""

    # (requests a program, warps). A batch gets the first that one program can take, else the last.
    plan_blocks: tuple[tuple[int, int], ...] = ((32, 1), (128, 4), (256, 8))
    # The same, for a batch with no more tokens than requests, whose records are stored in the same launch.
    short_blocks: tuple[tuple[int, int], ...] = ((32, 1), (256, 8))
    write_tile: int = 256
    write_warps: int = 8
    carry_block: int = 2048
    verify_tile: int = 512
    verify_warps: int = 4
    verify_registers: int | None = 64
    slow_tile: int = 128  # read-back and diagnosis, which would otherwise set verify's register count
    search_fan: int = 256
    slots_tile: int = 256
    kv_tile_words: int = 512
    kv_widths: tuple[int, ...] = (32, 128, 256, 512)
    kv_batch: int = 6  # loads in flight a thread
    kv_warps: int = 4
    state_batch: int = 9  # the same for a sample of a long state
    state_split: int = 4  # how many sets of `kv_warps` share its pieces
    part_pieces: int = 48  # of a state that many programs read whole. It has not been tuned
    constant_pieces: int = 1  # a program
    kv_registers: int | None = 96
    overlap: bool = True
    # Programs a multiprocessor. The interpreter counts as one multiprocessor.
    write_programs: int = 2
    verify_programs: int = 8
    audit_programs: int = 8
    max_programs: int = 1 << 20


_tuning: ContextVar[Tuning] = ContextVar("tuning", default=Tuning())  # noqa: B039  frozen


def current_tuning() -> Tuning:
    return _tuning.get()


@contextmanager
def tuned(tuning: Tuning) -> Iterator[None]:
    """Canaries made inside the block keep this tuning."""
    token = _tuning.set(tuning)
    try:
        yield
    finally:
        _tuning.reset(token)
