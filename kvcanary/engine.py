"""The protocol that lets the harness drive any engine, the workloads it is driven with, and the verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Protocol, TypeVar

from .canary import Canary
from .report import Report, merged, require_clean
from .validation import bounded_field, error, instance
from .violations import CanaryViolation

__all__ = ["Cancel", "Engine", "EngineCrash", "Request", "Sizing", "Step", "Submit", "Workload", "run_workload"]

T = TypeVar("T")

_MAX_SIZE = 1 << 20  # of any length, count or pool in a workload
_MAX_ID = (1 << 31) - 1  # of a token or a request


@dataclass(frozen=True)
class Request:
    """Continue `prompt` by `max_new_tokens` tokens, `samples` times over. Only equal salts may share KV."""

    id: int
    prompt: tuple[int, ...]
    max_new_tokens: int = 1
    salt: str | None = None
    samples: int = 1

    def __post_init__(self) -> None:
        bounded_field("id", self.id, 0, _MAX_ID)
        instance("prompt", self.prompt, tuple)
        bounded_field("the length of prompt", len(self.prompt), 1, _MAX_SIZE)
        for token in self.prompt:
            bounded_field("a token of prompt", token, 0, _MAX_ID)
        bounded_field("max_new_tokens", self.max_new_tokens, 1, _MAX_SIZE)
        bounded_field("samples", self.samples, 1, _MAX_SIZE)
        if not isinstance(self.salt, str | None):
            raise error(f"salt must be a str or None, got {self.salt!r}")

    @property
    def max_len(self) -> int:
        return len(self.prompt) + self.max_new_tokens

    def pages_needed(self, page_size: int) -> int:
        """Pages that hold every sample at full length, with nothing shared."""
        return self.samples * -(-self.max_len // page_size)


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """How large to build the engine. `num_pages` counts usable pages: add your own dummy pages on top."""

    page_size: int = 1
    num_pages: int = 64
    chunk_size: int = 16  # new tokens in one forward
    max_running: int = 4  # sequences in one forward; each sample is a sequence
    max_seq_len: int = 64  # prompt and new tokens together
    vocab_size: int = 32

    def __post_init__(self) -> None:
        for field in fields(self):
            bounded_field(field.name, getattr(self, field.name), 1, _MAX_SIZE)
        bounded_field("num_pages * page_size", self.num_slots, 1, _MAX_SIZE)

    @property
    def num_slots(self) -> int:
        return self.num_pages * self.page_size


@dataclass(frozen=True)
class Submit:
    request: Request

    def __post_init__(self) -> None:
        instance("request", self.request, Request)


@dataclass(frozen=True)
class Cancel:
    id: int

    def __post_init__(self) -> None:
        bounded_field("id", self.id, 0, _MAX_ID)


@dataclass(frozen=True)
class Step:
    count: int = 1

    def __post_init__(self) -> None:
        bounded_field("count", self.count, 1, _MAX_SIZE)


@dataclass(frozen=True)
class Workload:
    """Events in order; after the last, the engine is stepped until it is idle. Each request fits the engine alone."""

    sizing: Sizing
    events: tuple[Submit | Cancel | Step, ...]

    def __post_init__(self) -> None:
        instance("sizing", self.sizing, Sizing)
        instance("events", self.events, tuple)
        bounded_field("the length of events", len(self.events), 0, _MAX_SIZE)
        submitted: set[int] = set()
        for event in self.events:
            if isinstance(event, Submit):
                if event.request.id in submitted:
                    raise error(f"events submit request {event.request.id} twice")
                submitted.add(event.request.id)
                self._check_fits(event.request)
            elif not isinstance(event, Cancel | Step):
                raise error(f"events must hold Submit, Cancel or Step, got {type(event).__name__}")
            elif isinstance(event, Cancel) and event.id not in submitted:
                raise error(f"events cancel request {event.id} before it is submitted")

    def _check_fits(self, request: Request) -> None:
        needs = {
            "max_seq_len": request.max_len,
            "num_pages": request.pages_needed(self.sizing.page_size),
            "max_running": request.samples,
            "vocab_size": max(request.prompt) + 1,
        }
        for name, need in needs.items():
            if need > (have := getattr(self.sizing, name)):
                raise error(f"request {request.id} needs {name} >= {need}, got {have}")

    @property
    def requests(self) -> tuple[Request, ...]:
        return tuple(event.request for event in self.events if isinstance(event, Submit))


class Engine(Protocol):
    """A scheduler that tells its own canary, in "raise" or "log" mode, about every forward.

    Two more methods are called where they exist. `finish()` runs once the engine is idle for the last time: the place
    to empty the prefix cache and call `canary.assert_empty()`. `close()` always runs last.
    """

    @property
    def canary(self) -> Canary: ...

    def submit(self, request: Request) -> None:
        """Queue a request. An engine that cannot fork may queue each sample as a request of its own."""

    def cancel(self, request_id: int) -> None:
        """Abort a request and all its samples. It may have finished already."""

    def step(self) -> bool:
        """Schedule and run one forward, if there is work. Return whether any request is still unfinished."""


class EngineCrash(Exception):
    """The engine raised, or stopped making progress, and the canary had seen nothing wrong."""


class _Patience:
    """How many steps an engine may take over the requests so far, preemptions included, before it counts as stuck."""

    def __init__(self) -> None:
        self.steps = 100

    def allow_for(self, request: Request) -> None:
        self.steps += 100 + 16 * request.samples * request.max_len

    def exhausted(self) -> EngineCrash:
        return EngineCrash(f"kv-canary: the engine still had work after {self.steps} more steps")


def _shared(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def _require_checked(requests: Iterable[Request], report: Report) -> None:
    """However well an engine caches, it computes each distinct prefix of its prompts at least once."""
    require_clean(report, "is the canary attached to the forward, in 'raise' or 'log' mode?")
    if not report.steps:
        raise CanaryViolation("kv-canary: no step was checked; the engine calls write, but neither step nor verify")
    prompts = sorted(request.prompt for request in requests)
    least = sum(len(prompt) - _shared(before, prompt) for before, prompt in pairwise([(), *prompts]))
    if report.tokens_written < least:
        raise CanaryViolation(
            f"kv-canary: a request was not checked: the prompts need at least {least} tokens to be computed, and the "
            f"canary saw {report.tokens_written}. The engine dropped a request, or ran a forward without the canary"
        )


class _Driver:
    """Feeds one engine its events one at a time, and tells a violation from a crash."""

    def __init__(self, factory: Callable[[Sizing], Engine], sizing: Sizing) -> None:
        if not callable(factory):
            raise error(f"factory must be a class or function that takes a Sizing, got {factory!r}")
        try:
            self.engine = factory(sizing)
        except Exception as crash:
            raise EngineCrash(f"kv-canary: the engine crashed while being built for {sizing}: {crash!r}") from crash
        self._uncancelled: dict[int, Request] = {}
        self._patience = _Patience()
        self._closing_canary: Canary | None = None  # kept because an engine may let go of it in `close`
        self._failed = False  # an event or `finish` raised
        try:
            self._check_wiring()
        except Exception:
            self._close_quietly()
            raise

    def _check_wiring(self) -> None:
        for member in ("canary", "submit", "cancel", "step"):
            if getattr(self.engine, member, None) is None:
                raise error(f"the engine, a {type(self.engine).__name__}, has no {member!r}")
        canary = self.engine.canary
        if not (hasattr(canary, "report") and hasattr(canary, "assert_clean")):  # transformers' Attachment will do
            raise error(f"the engine's canary must be a Canary, got {type(canary).__name__}")

    def _judged(self, doing: object, call: Callable[[], T]) -> T:
        """Corruption often ends in a crash, so whatever the canary saw first is the verdict.

        Every violation is raised from one place, with no context, so that Hypothesis takes them all for one bug.
        """
        try:
            return call()
        except Exception as crash:
            failure = crash
        self._raise_violations()
        if isinstance(failure, CanaryViolation):
            raise failure
        raise EngineCrash(f"kv-canary: the engine crashed in {doing}: {failure!r}") from failure

    def _raise_violations(self) -> None:
        canary = self._closing_canary or self.engine.canary
        if (report := merged([canary.report()])).violations:  # a reset hides nothing here
            require_clean(report, "")

    def apply(self, event: Submit | Cancel | Step) -> None:
        self._failed = True
        if isinstance(event, Submit):
            self._uncancelled[event.request.id] = event.request
            self._patience.allow_for(event.request)
            self._judged(f"submit({event.request})", lambda: self.engine.submit(event.request))
        elif isinstance(event, Cancel):
            self._uncancelled.pop(event.id, None)
            self._judged(f"cancel({event.id})", lambda: self.engine.cancel(event.id))
        else:
            self._step(event.count)
        self._failed = False

    def _step(self, limit: int) -> bool:
        """Step until idle, at most `limit` times. Return whether work remains."""
        for _ in range(limit):
            if (busy := self._judged("step()", self.engine.step)) is None:
                raise error("step() must return whether any request is unfinished, got None")
            if not busy:
                return False
        return True

    def finish(self) -> Report:
        self._failed = True
        if self._step(self._patience.steps):
            self._raise_violations()
            raise self._patience.exhausted()
        self._judged("finish()", getattr(self.engine, "finish", lambda: None))
        self._raise_violations()
        report = self.engine.canary.report()
        if self._uncancelled:
            _require_checked(self._uncancelled.values(), merged([report]))
        self._failed = False
        return report

    def close(self) -> None:
        if self._failed:
            self._close_quietly()
        else:
            self._closing_canary = self.engine.canary
            self._judged("close()", getattr(self.engine, "close", lambda: None))
            self._raise_violations()

    def _close_quietly(self) -> None:
        """A broken engine often fails to close too, which must not hide why it broke."""
        with suppress(Exception):
            getattr(self.engine, "close", lambda: None)()


def run_workload(factory: Callable[[Sizing], Engine], workload: Workload) -> Report:
    """Run `workload` to its end on a new engine, `factory(workload.sizing)`, and return its canary's clean report.

    Raises `CanaryViolation` if the canary saw a violation, or did not see every request that was not cancelled. Raises
    `EngineCrash`, which is no `AssertionError`, if the engine raised or got stuck with no violation.
    """
    instance("workload", workload, Workload)
    with closing(_Driver(factory, workload.sizing)) as driver:
        for event in workload.events:
            driver.apply(event)
        return driver.finish()
