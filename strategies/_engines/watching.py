"""Looks over an engine's shoulder: for a call that never returns, and at which of its functions run."""

import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from kvcanary.engine import current, engine_frames, is_engines, stack_lines, stack_of

HANG_SECONDS = 10
_TICK = 0.05
# Shrinking a hang means hanging again and again. A function that has hung before gets only this many ticks, or ten
# times what the slowest call that returned took.
_TICKS_AGAIN = 4
_MOST_FUNCTIONS = 30


class Hang(BaseException):
    """Not an Exception, which the engine might catch."""

    def __init__(self, message: str, function: str) -> None:
        super().__init__(message)
        self.function = function


class HangTimer:
    """Interrupts a call that is still running after `seconds`, by default `HANG_SECONDS`.

    It needs the main thread and Python's attention. Any other hang is left to the campaign, which kills the worker.
    """

    def __init__(self, seconds: float | None = None) -> None:
        self._seconds = seconds or HANG_SECONDS
        self._ages: Counter[FrameType] = Counter()  # in ticks, innermost first
        self._slowest = 0
        self._hung: set[str] = set()

    @contextmanager
    def running(self) -> Iterator[None]:
        if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
            yield
            return
        handler = signal.signal(signal.SIGALRM, self._tick)
        timer = signal.setitimer(signal.ITIMER_REAL, _TICK, _TICK)
        try:
            yield
            self._slowest = max([self._slowest, *self._ages.values()])
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, *timer)
            self._ages.clear()

    def _tick(self, number: int, frame: FrameType | None) -> None:
        before = self._ages
        self._ages = Counter({each: before[each] + 1 for each in engine_frames(frame)} if current.get() else {})
        self._slowest = max([self._slowest, *(age for each, age in before.items() if each not in self._ages)])
        for each, age in self._ages.items():
            function = each.f_code.co_qualname
            if age * _TICK >= self._seconds or (
                function in self._hung and age >= max(_TICKS_AGAIN, 10 * self._slowest)
            ):
                self._hung.add(function)
                self._ages = Counter()
                text = f"kv-canary: the engine hangs: {each.f_code.co_name} has not returned"
                raise Hang("\n".join([text, *stack_lines(stack_of(each))]), function)


def functions_before(forwards: Sequence[int], run: Callable[[], object]) -> list[str]:
    """Run a failing workload again, and name the engine's functions that lead up to each of some forwards.

    A wrong key or a missing lock tells the canary nothing, so it is in no slot's history. It is among these.
    """
    ran: dict[int, dict[str, None]] = {}

    def profile(frame: FrameType, event: str, argument: Any) -> None:
        code, trace = frame.f_code, current.get()
        is_named = event == "call" and not code.co_name.startswith(("<", "__")) and code.co_filename != __file__
        if is_named and trace and is_engines(code.co_filename):
            ran.setdefault(trace.forwards, {})[code.co_name] = None

    before = sys.getprofile()
    sys.setprofile(profile)
    try:
        with suppress(Exception):
            run()
    finally:
        sys.setprofile(before)
    groups = {f"step {forward}": list(ran[forward]) for forward in sorted(ran.keys() & forwards)}
    if len(groups) > 2:
        together = dict.fromkeys(name for names in groups.values() for name in names)
        groups = {f"steps {min(forwards)} to {max(forwards)}": list(together)}
    uses = Counter(name for names in ran.values() for name in names)
    return [f"before {when}: {_rarest(names, uses)}" for when, names in groups.items()]


def _rarest(names: list[str], uses: Counter[str]) -> str:
    """A large engine runs hundreds of functions in a step. Those that it runs in every step say the least."""
    kept = set(sorted(names, key=uses.__getitem__)[:_MOST_FUNCTIONS])
    more = f", and {len(names) - len(kept)} that run more often" if len(names) > len(kept) else ""
    return ", ".join(name for name in names if name in kept) + more
