"""`attach`: find every engine that runs inside the block, watch it, and deliver what the engine would swallow."""

import gc
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Literal

import torch

from kvcanary import Canary, CanaryLaunchCapacities, CanaryViolation, Report, Violation, validation
from kvcanary.configure import BACKENDS
from kvcanary.report import merged, require_clean
from kvcanary.serving.patches import Hook, Patches, ReportingPatches
from kvcanary.violation_log import logger
from kvcanary.violations import summarise

from ._caches import TRANSFORMERS
from ._watch import Watch

_attached = threading.Lock()
is_attached = _attached.locked


@dataclass
class _Engine:
    processor: "weakref.ref[Any]"
    watch: Watch | None  # None once it was refused


class Attachment:
    """What `attach` yields. It speaks for every engine that ran in the block, during the block and after it."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._raises = options["mode"] == "raise"
        self._lock = threading.RLock()
        self._engines: dict[int, _Engine] = {}  # by the id of the output router, which a manager shares with it
        self._finished = Report(notes=("mode is 'none', so nothing is checked",) if options["mode"] == "none" else ())
        self._undelivered: list[Violation] = []
        self._failure: Exception | None = None
        self._breakdown: Exception | None = None  # of a canary in "log" mode, which waits for the block's end
        self._patches = Patches()

    def report(self) -> Report:
        """Wait for the device and describe everything so far. Never raises, and does not stop the block raising."""
        with self._lock:
            return merged([self._finished, *(watch.report() for watch in self._watches())])

    def assert_clean(self) -> None:
        """Raise `CanaryViolation` if anything was ever found, or if no step was checked."""
        require_clean(self.report(), "did continuous batching run inside attach()?")

    def sweep(self) -> None:
        """Check the KV bytes of every live slot, cached prefixes included, in each engine that has not stopped."""
        with self._lock:
            for watch in self._watches():
                watch.sweep()

    def _watches(self) -> list[Watch]:
        return [engine.watch for engine in self._engines.values() if engine.watch]

    def _install(self) -> None:
        with TRANSFORMERS.expecting_internals():
            api = import_module("transformers.generation.continuous_batching.continuous_api")
            self._patches.wrap(api.ContinuousBatchProcessor, "prepare_next_batch", self._before_scheduling)
            self._patches.wrap(api.ContinuousBatchingManager, "__init__", self._make_room)
            self._patches.wrap(api.ContinuousBatchingManager, "stop", self._stop)
            self._patches.wrap(api.ContinuousBatchingManager, "join", self._stop)
            self._patches.wrap(api.ContinuousBatchingManager, "destroy", self._destroy)
            self._patches.wrap(api.ContinuousMixin, "generate_batch", self._generate)

    def _before_scheduling(self, original: Hook, processor: Any) -> bool:
        """An engine is picked up at its first step in the block: after its warm-up, before it allocates."""
        engine = self._engines.get(id(processor.output_router))
        if engine is None or engine.processor() is not processor:
            self._watch(processor)
            engine = self._engines.get(id(processor.output_router))
        anything = original(processor)
        if engine and (watch := engine.watch):
            watch.scheduled(anything)
        return anything

    def _new_watch(self, processor: Any) -> Watch | None:
        return Watch(processor, self._options, ReportingPatches(self._stop_watching, harmless=not self._raises))

    def _watch(self, processor: Any) -> None:
        with self._lock:
            if not self._patches.active:
                return
            self._retire_the_gone(key := id(processor.output_router))
            engine = self._engines[key] = _Engine(weakref.ref(processor), None)
            try:
                engine.watch = self._new_watch(processor)
            except Exception as error:
                self._fail(error)
                if self._raises:
                    raise
                logger.error("%s", error)

    def _retire_the_gone(self, replaced: int | None = None) -> None:
        for key in [key for key, engine in self._engines.items() if key == replaced or engine.processor() is None]:
            self._retire(key)

    def _make_room(self, original: Hook, *args: Any, **kwargs: Any) -> None:
        """A new engine sizes its pool by what is free, and one that was only told to stop may have ended since."""
        with self._lock:
            self._retire_the_gone()
        original(*args, **kwargs)

    def _fail(self, error: Exception) -> None:
        if self._failure is None and not isinstance(error, CanaryViolation):  # violations are kept by their canary
            self._failure = error

    def _stop_watching(self, error: Exception) -> None:
        if self._raises:
            self._fail(error)
        else:
            self._breakdown = self._breakdown or error
            note = f"an engine went unchecked after the canary failed: {error!r}"
            self._finished = replace(self._finished, notes=(*self._finished.notes, note))
            logger.error("kv-canary: %s", note, exc_info=error)

    def _stop(self, original: Hook, manager: Any, *args: Any, **kwargs: Any) -> None:
        original(manager, *args, **kwargs)
        if manager.batch_processor is None:  # else it is kept for another session
            self._let_go(manager)

    def _destroy(self, original: Hook, manager: Any) -> None:
        original(manager)
        self._let_go(manager)

    def _let_go(self, manager: Any) -> None:
        with self._lock:
            if manager.is_running() or id(manager.output_router) not in self._engines:
                return
            busy = manager.batch_processor is not None and manager.batch_processor.has_pending_requests()
            crashed = manager.background_thread_status.fatal_error is not None
            self._retire(id(manager.output_router), find_leaks=not busy and not crashed)
        if manager.model.device.type == "cuda":
            # The engine does this to hand its pool back, but the canary still held it then.
            gc.collect()
            torch.cuda.empty_cache()

    def _retire(self, key: int, find_leaks: bool = False) -> None:
        if watch := self._engines.pop(key).watch:
            try:
                if find_leaks:
                    watch.find_leaks()
            except Exception as error:
                self._stop_watching(error)
            watch.disconnect()
            self._collect(watch)
            self._finished = merged([self._finished, replace(watch.report(), notes=())])

    def _collect(self, watch: Watch) -> None:
        if self._raises:
            self._undelivered += watch.undelivered()

    def _generate(self, original: Hook, *args: Any, **kwargs: Any) -> Any:
        outputs = original(*args, **kwargs)
        self._deliver()
        return outputs

    def _deliver(self) -> None:
        with self._lock:
            for watch in self._watches():
                self._collect(watch)
            found, failure, self._undelivered, self._failure = self._undelivered, self._failure, [], None
        if found:
            named = (each for each in found[:10] if each.request_id and each.row is not None)
            names = {f"\n  row {v.row} of step {v.step} is request {v.request_id!r}": None for v in named}
            raise CanaryViolation(summarise(found) + "".join(names), found) from failure
        if failure is not None:
            raise failure

    def _detach(self) -> None:
        with self._lock:
            self._patches.undo()
            for key in list(self._engines):
                self._retire(key)


@contextmanager
def attach(
    mode: Literal["raise", "log", "none"] = "raise",
    *,
    track_allocations: bool = True,
    check_finite: bool = False,
    poison: bool = False,
    kv_audit_bytes: int = 64 << 20,
    on_overflow: Literal["rotate", "skip"] = "rotate",
    backend: Literal["auto", "triton", "reference"] = "auto",
) -> Iterator[Attachment]:
    """Check every continuous-batching engine that runs inside the block, in any thread.

    In "raise" mode a violation stops the engine, and is raised once: by `generate_batch`, or else as the block ends.
    What cannot be checked raises `ValueError` in the same places, in "log" mode too. If the canary itself fails in
    "log" mode, the engine runs on unchecked, and the failure is raised as the block ends.

    Args:
        mode, track_allocations, check_finite, poison, kv_audit_bytes, on_overflow, backend: As in `Canary`.
    """
    options: dict[str, Any] = {
        "mode": mode,
        "track_allocations": track_allocations,
        "check_finite": check_finite,
        "poison": poison,
        "kv_audit_bytes": kv_audit_bytes,
        "on_overflow": on_overflow,
    }
    # Refuse bad options here, not later in the engine's thread.
    validation.choice("backend", backend, BACKENDS)
    capacities = CanaryLaunchCapacities.from_args(req_to_token_pool_size=1, max_seq_len_per_req=1, pool_slot_count=1)
    Canary(num_slots=1, capacities=capacities, device="cpu", **options)
    attachment = Attachment({**options, "backend": backend})
    if mode == "none":
        yield attachment
        return
    TRANSFORMERS.require()
    if not _attached.acquire(blocking=False):
        raise validation.error("attach() is already active in this process; one block checks every engine")
    try:
        with ExitStack() as stack:
            stack.callback(_attached.release)
            stack.callback(attachment._detach)
            attachment._install()
            yield attachment
    except CanaryViolation:
        raise
    except Exception:
        attachment._deliver()  # the block may have failed because the engine was stopped
        raise
    attachment._deliver()
    if attachment._breakdown is not None:
        raise attachment._breakdown
