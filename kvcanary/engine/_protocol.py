"""What the harness needs of an engine."""

from __future__ import annotations

from typing import Protocol, runtime_checkable

from ..report import Report
from ._traffic import Request


@runtime_checkable
class Checker(Protocol):
    """What speaks for an engine's checks: a `Canary`, or the `Attachment` of an integration."""

    def report(self) -> Report:
        """Describe everything so far."""

    def assert_clean(self) -> None:
        """Raise `CanaryViolation` if anything was found, or nothing was checked."""


class Engine(Protocol):
    """A scheduler that tells its own canary, in "raise" or "log" mode, about every forward.

    Two more methods are called where they exist. `finish()` runs once the engine is idle for the last time: the place
    to empty the prefix cache and call `canary.assert_empty()`. `close()` always runs last. A third,
    `launch()`, is called only for a `Launch` event: it starts a forward, whose results the next `step()` takes.
    """

    @property
    def canary(self) -> Checker: ...

    def submit(self, request: Request) -> None:
        """Queue a request. An engine that cannot fork may queue each sample as a request of its own."""

    def cancel(self, request_id: int) -> None:
        """Abort the request whose id is `request_id`, and all its samples. It may have finished already."""

    def step(self) -> bool:
        """Schedule and run one forward, if there is work. Return whether any request is still unfinished."""
