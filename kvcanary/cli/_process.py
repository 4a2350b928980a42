"""Keeps a command going, and its exit status true, whatever happens to its terminal, its pipe or itself."""

import io
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from a user's code or files, with what would steer a terminal escaped."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


class _SturdyStream(io.TextIOBase):
    """Escapes what the stream cannot encode, and drops what it cannot take."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()
        self.lost: OSError | None = None  # unless the reader only left

    def __getattr__(self, name: str) -> Any:
        """A user's code may want its `buffer`, or to `reconfigure` it."""
        return getattr(self._stream, name)

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding or "utf-8"

    def isatty(self) -> bool:
        return self._stream.isatty()

    def fileno(self) -> int:
        return self._stream.fileno()

    def write(self, text: str) -> int:
        try:
            self._stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
            self._stream.flush()
        except OSError as error:
            self.lost = None if isinstance(error, BrokenPipeError) else error
            with suppress(OSError), open(os.devnull, "w") as nowhere:  # or Python's last flush would fail too
                os.dup2(nowhere.fileno(), self.fileno())
        return len(text)


@contextmanager
def sturdy_output() -> Iterator[_SturdyStream]:
    output = _SturdyStream(sys.stdout)
    with redirect_stdout(output), redirect_stderr(_SturdyStream(sys.stderr)):  # type: ignore[type-var]
        yield output


class Interrupted(KeyboardInterrupt):
    """By the signal whose number it holds."""

    @staticmethod
    def status(interrupt: KeyboardInterrupt) -> int:
        return 128 + (interrupt.args[0] if isinstance(interrupt, Interrupted) else signal.SIGINT)


@contextmanager
def signals_interrupt() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP as Ctrl-C, unless they are being ignored, as under nohup."""
    import asyncio  # here, so that the commands which need none start sooner

    def interrupt(number: int, frame: object) -> None:
        try:
            task = asyncio.current_task()
        except RuntimeError:  # no event loop is running
            task = None
        if task:
            # Raised here, it would be left in a task that nobody awaits, and asyncio would log it as an error.
            task.get_loop().call_soon_threadsafe(interrupt, number, None)
        else:
            raise Interrupted(number)

    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    if threading.current_thread() is not threading.main_thread():  # the only one that may set a handler
        numbers = []
    before = {each: signal.signal(each, interrupt) for each in numbers if signal.getsignal(each) == signal.SIG_DFL}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
