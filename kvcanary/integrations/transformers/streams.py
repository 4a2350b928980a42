"""Holds back the end of a call's stream until the call has been checked.

A thread that reads the stream goes on at its end. It may then change the model, leave `attach`'s block, or exit.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import release


class _LateEnding:
    """Passes all else on to a streamer at once."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._is_due, self._lock = streamer, False, threading.Lock()
        self._timer: threading.Timer | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)

    def end(self) -> None:
        self._is_due = True
        if (patience := release.patience_of(self._streamer)) is not None:  # past which its reader would raise
            self._timer = threading.Timer(patience / 2, self.end_now)
            self._timer.start()

    def end_now(self) -> None:
        with self._lock:
            is_due, self._is_due = self._is_due, False
        if self._timer:
            self._timer.cancel()
        if is_due:
            self._streamer.end()


@contextmanager
def ending_the_stream_afterwards(loop_keywords: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Gives keywords with which a decoding loop leaves it to this block to end its streamer."""
    if (streamer := loop_keywords.get(release.STREAMER)) is None:
        yield loop_keywords
        return
    late = _LateEnding(streamer)
    try:
        yield loop_keywords | {release.STREAMER: late}
    finally:
        late.end_now()
