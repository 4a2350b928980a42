"""Remembers the case that this process is running, so that it can be saved if it takes the CUDA context with it.

Once a context is lost, every later case fails while its tensors are built, before it is noted here.
"""

from collections.abc import Iterator
from contextlib import contextmanager

latest: object | None = None
_pinned = False


def note(case: object) -> None:
    global latest
    if not _pinned:
        latest = case


def forget() -> None:
    global latest
    latest = None


@contextmanager
def pinned(case: object) -> Iterator[None]:
    """Note `case`, and not the parts of it that are built inside the block."""
    global _pinned
    note(case)
    outer, _pinned = _pinned, True
    try:
        yield
    finally:
        _pinned = outer
