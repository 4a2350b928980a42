"""`attach`: the hooks for the length of a block, with their results kept in memory."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from typing import Literal

from kvcanary import CanaryViolation, Report, validation
from kvcanary.checks import Checks
from kvcanary.report import require_clean
from kvcanary.serving.settings import Settings, from_environment
from kvcanary.serving.sinks import Sink, sinks_of_the_switch
from kvcanary.serving.status_files import NO_VERDICT_ON_A_SUSPECT, WorkerStatus
from kvcanary.violation_log import logger

from .hooks import Hooks, attach_is_open
from .needs import RELEASE, checks_that_are_off
from .release import BATCHING_MODULE, GENERATE_MODULE


class _NotesSink(Sink):
    """Keeps what a report should say beyond the canaries' totals."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.statuses: dict[str, WorkerStatus] = {}  # which their guards keep up to date

    def attached(self, status: WorkerStatus) -> None:
        self.statuses[status.worker] = status

    def failed(self, status: WorkerStatus, error: Exception) -> None:
        if status.mode != "log":  # it will be raised
            return
        if status.attached:
            self.notes.append(f"an engine went unchecked after the canary failed: {error!r}")
            logger.error("kv-canary: %s", self.notes[-1], exc_info=error)
        else:
            logger.error("%s", error)


class Attachment:
    """What `attach` yields. It speaks for every engine that ran in the block, during the block and after it."""

    def __init__(self, settings: Settings) -> None:
        self._mode, self._sink = settings.mode, _NotesSink()
        self._hooks = Hooks(settings, self._new_sinks, is_attach=True)

    def _new_sinks(self) -> list[Sink]:
        """If the switch is on too, what this block finds must count in its verdict."""
        switch = from_environment()
        return [self._sink] if switch is None else [self._sink, *sinks_of_the_switch(switch)]

    def report(self) -> Report:
        """Wait for the device and describe everything so far. Never raises, and does not stop the block raising."""
        if self._mode == "none":
            return Report(notes=("mode is 'none', so nothing is checked",))
        report = self._hooks.report()
        causes = sum((Counter(status.not_recomputed) for status in list(self._sink.statuses.values())), Counter[str]())
        gaps = [f"requests not recomputed: {count:,} {cause}" for cause, count in causes.most_common()]
        gaps += [f"does not check {text}" for text in self._gaps_of_the_release()]
        return replace(report, notes=(*report.notes, *gaps, *self._sink.notes))

    def _gaps_of_the_release(self) -> list[str]:
        announced = {text for status in list(self._sink.statuses.values()) for text in status.not_covered}
        return [text for text in checks_that_are_off().values() if text in announced] if announced else []

    def assert_clean(self) -> None:
        """Raise `CanaryViolation` if anything was ever found, a suspect was never cleared, or nothing was checked."""
        require_clean(self.report(), "did the model generate inside attach()?")
        if any(status.has_uncleared_suspects for status in list(self._sink.statuses.values())):
            raise CanaryViolation(f"kv-canary: {NO_VERDICT_ON_A_SUSPECT}")

    def sweep(self) -> None:
        """Check the KV bytes of every live slot, cached prefixes included, in each engine that has not stopped."""
        self._hooks.sweep()


@contextmanager
def attach(
    mode: Literal["raise", "log", "none"] = "raise",
    *,
    recompute: float | None = None,
    allow_stale_weights: bool = False,
    track_allocations: bool = True,
    check_finite: bool = Checks.check_finite,
    poison: bool = Checks.poison,
    kv_audit_bytes: int = Checks.kv_audit_bytes,
    on_overflow: Literal["rotate", "skip"] = Checks.on_overflow,
    backend: Literal["auto", "triton", "reference"] = Checks.backend,
) -> Iterator[Attachment]:
    """Check every continuous-batching engine and every call of `generate` inside the block, in any thread.

    In "raise" mode a violation stops the engine, and is raised once: by `generate` or `generate_batch`, or else as the
    block ends. What cannot be checked raises `ValueError` in the same places, in "log" mode too. If the canary itself
    fails in "log" mode, the engine runs on unchecked, and the failure is raised as the block ends.

    Args:
        recompute: The share of the served tokens to compute again with no cache, from 0 to 1. By default that is all
            of a test-sized run, and after it a share that costs next to nothing.
        allow_stale_weights: Whether a new request may read KV that was computed before the weights changed.
        mode, track_allocations, check_finite, poison, kv_audit_bytes, on_overflow, backend: As in `Canary`.
    """
    checks = {
        "track_allocations": track_allocations,
        "check_finite": check_finite,
        "poison": poison,
        "kv_audit_bytes": kv_audit_bytes,
        "on_overflow": on_overflow,
        "backend": backend,
    }
    # Bad options are refused here, and not later in the engine's thread.
    validation.choice("mode", mode, ("raise", "log", "none"))
    validation.flag("allow_stale_weights", allow_stale_weights)
    if recompute is not None and (type(recompute) not in (int, float) or not 0 <= recompute <= 1):
        raise validation.error(f"recompute must be a share from 0 to 1, or None, got {recompute!r}")
    settings = Settings(mode, checks, recompute=recompute, allow_stale_weights=allow_stale_weights)
    settings.checks()

    attachment = Attachment(settings)
    if mode == "none":
        yield attachment
        return
    RELEASE.require()
    if not attach_is_open.acquire(blocking=False):
        raise validation.error("attach() is already active in this process; one block checks every engine")
    hooks = attachment._hooks
    try:
        with ExitStack() as stack:
            stack.callback(attach_is_open.release)
            stack.callback(hooks.remove)
            # Both load first, so that the switch's hooks lie beneath these, which come off again.
            with RELEASE.expecting_internals():
                modules = [import_module(name) for name in (BATCHING_MODULE, GENERATE_MODULE)]
            for module in modules:
                hooks.install(module)
            yield attachment
    except CanaryViolation:
        raise
    except Exception:
        hooks.deliver()  # the block may have failed because the engine was stopped
        raise
    hooks.deliver()
    if hooks.breakdowns:
        raise hooks.breakdowns[0]
