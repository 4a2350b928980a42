"""A stand-in for a CUDA stream, for an engine whose loop runs ahead of its GPU."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from ..validation import error
from . import _trace
from ._stacks import stack_of

T = TypeVar("T")


class ToyStream:
    """Runs work in order, as a GPU's stream does, and as late as one may: only when somebody waits for it.

    On a CPU a forward is over when its call returns, which hides every race between the loop and the GPU. Launched
    here, it reads its inputs and lands its writes after all that the loop does in the meantime.
    """

    def __init__(self) -> None:
        self._queue: deque[Launched[Any]] = deque()
        self._is_running = False
        if trace := _trace.current.get():
            trace.streams.append(self)

    def launch(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Launched[T]:
        """Queue `function(*args, **kwargs)` behind all that was launched here before."""
        if not callable(function):
            raise error(f"launch takes a function to call later, got {type(function).__name__}")
        self._queue.append(launched := Launched(self, partial(function, *args, **kwargs)))
        return launched

    def synchronize(self) -> None:
        """Run all that is queued."""
        while self._queue:
            self._run_next()

    def _run_next(self) -> None:
        if self._is_running:
            raise error("work on a stream waits for that stream, which on a GPU would never end")
        self._is_running = True
        try:
            self._queue.popleft()._run()
        finally:
            self._is_running = False


class Launched(Generic[T]):
    """Work on a `ToyStream`. It stands for a CUDA event that is recorded just after that work."""

    _result: T

    def __init__(self, stream: ToyStream, call: Callable[[], T]) -> None:
        self._stream, self._call, self._is_over = stream, call, False
        self._failure: BaseException | None = None
        self._trace = _trace.current.get() or _trace.Trace()
        self._moment = self._trace.now()

    def wait(self) -> T:
        """Run the stream as far as this work, and return what its function did."""
        while not self._is_over:
            self._stream._run_next()
        if self._failure:
            raise self._failure
        return self._result

    def _run(self) -> None:
        trace, outer = self._trace, self._trace.late
        trace.late = _trace.LateWork(self._moment, waiting_frames=len(stack_of(sys._getframe())))
        try:
            self._result = self._call()
        except BaseException as failure:
            self._failure = failure
            raise
        finally:
            trace.late, self._is_over = outer, True
