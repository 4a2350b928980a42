"""The hooks on transformers' classes. They give each engine a guard, and raise what its thread would swallow.

The switch and `attach` each install one `Hooks`, and differ only in their sinks.
"""

import atexit
import gc
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch

from kvcanary import CanaryViolation, Report
from kvcanary.report import merged
from kvcanary.serving.guard import Guard
from kvcanary.serving.patches import Hook, Patches
from kvcanary.serving.reporter import announcing_failure
from kvcanary.serving.settings import Settings
from kvcanary.serving.sinks import IncidentFilesSink, MemorySink, Sink, logger, sinks_of_the_switch
from kvcanary.serving.versions import unsupported
from kvcanary.violations import summarise

from . import release
from .generate import Decoding, GenerateAdapter
from .needs import BATCHING, GENERATE, RELEASE, checks_that_are_off
from .release import BatchingEngine
from .steps import BatchingAdapter
from .streams import ending_the_stream_afterwards

attach_is_open = threading.Lock()  # held for the length of the block
_all_hooks: "weakref.WeakSet[Hooks]" = weakref.WeakSet()


@dataclass
class _KnownEngine:
    processor: "weakref.ref[Any]"
    adapter: BatchingAdapter | None = None  # None if it was refused, or is left to `attach`
    is_left_to_attach: bool = False


class _ThisThread(threading.local):
    decoding: Decoding | None = None  # the innermost loop that is running, if it is watched
    loops = 0  # that it has begun


class Hooks:
    def __init__(self, settings: Settings, new_sinks: Callable[[], Sequence[Sink]], is_attach: bool) -> None:
        """`new_sinks` is called for each guard. The switch stands back while `attach` is open."""
        self._settings, self._new_sinks, self._is_attach = settings, new_sinks, is_attach
        self._patches, self._lock = Patches(), threading.RLock()
        self._memory = MemorySink()
        self._refusals: list[Exception] = []  # which `attach` raises even in "log" mode
        self._engines: dict[int, _KnownEngine] = {}
        self._numbers = itertools.count()
        self._retired = Report()
        self._generate: GenerateAdapter | None = None
        self._has_seen_generate = self._has_hooked_decoding = False
        self._thread = _ThisThread()
        _all_hooks.add(self)

    def install(self, module: ModuleType) -> None:
        """Hook one of the two modules that `release` names."""
        with RELEASE.expecting_internals():
            if module.__name__ == release.BATCHING_MODULE:
                release.hook_batching(
                    self._patches,
                    module,
                    starting=self._starting,
                    scheduling=self._scheduling,
                    stopping=self._stopping,
                    destroying=self._destroying,
                    batch=self._generate_batch,
                )
            else:
                release.hook_generate(self._patches, module, self._generating)

    def remove(self) -> None:
        with self._lock:
            self._patches.undo()
            for key in list(self._engines):
                self._retire(key)
            if self._generate:
                self._close(self._generate.guard)
                self._generate = None

    def start_in_a_fork(self) -> None:
        """Another thread of the parent may have been in the middle of a rerun, and will never finish it here."""
        self._lock = threading.RLock()
        self._generate, self._has_seen_generate = None, False
        for adapter in self._adapters():
            adapter.guard.lock = threading.RLock()

    # Results

    @property
    def breakdowns(self) -> list[Exception]:
        """The failures of kvcanary's own that no call has raised."""
        return self._memory.failures

    def report(self) -> Report:
        with self._lock:
            reports = [self._retired, *(adapter.report() for adapter in self._adapters())]
            if self._generate:
                reports.append(self._generate.guard.report())
            return merged(reports)

    def sweep(self) -> None:
        with self._lock:
            for adapter in self._adapters():
                adapter.sweep()

    def deliver(self) -> None:
        """Raise what has been found or has failed since the last call, if the mode asks for that."""
        with self._lock:
            for adapter in self._adapters():
                adapter.settle()
            self._raise_the_news()

    def _raise_the_news(self) -> None:
        with self._lock:
            found = _take(self._memory.violations)
            failures = _take(self._refusals if self._settings.mode == "log" else self._memory.failures)
        if found:
            raise CanaryViolation(summarise(found), found) from next(iter(failures), None)
        if failures:
            raise failures[0]

    # Guards

    def _stands_back(self) -> bool:
        return not self._is_attach and attach_is_open.locked()

    def _new_guard(self, worker: str, attach: Callable[[Guard], None]) -> Guard | None:
        """None if it is refused in "log" mode. In the other modes that raises."""
        guard = Guard(self._settings, RELEASE.name(), worker, sinks=[self._memory, *self._new_sinks()])
        with guard.attaching(), RELEASE.expecting_internals():
            if self._settings.mode == "abort":
                raise unsupported("transformers in abort mode", "use raise or log")
            attach(guard)
            return guard
        refusal = self._memory.failures.pop()
        if self._is_attach:
            self._refusals.append(refusal)
        return None

    def _close(self, guard: Guard) -> None:
        guard.close()
        self._retired = merged([self._retired, replace(guard.report(), notes=())])

    def _adapters(self) -> list[BatchingAdapter]:
        return [engine.adapter for engine in self._engines.values() if engine.adapter]

    # Continuous batching

    def _starting(self, original: Hook, *args: Any, **kwargs: Any) -> None:
        """A new engine sizes its pool by what is free, and one that was only told to stop may have ended since."""
        with self._lock:
            self._retire_the_gone()
        original(*args, **kwargs)

    def _scheduling(self, original: Hook, processor: Any) -> bool:
        """An engine is picked up at its first step under these hooks: after its warm-up, before it allocates."""
        engine = self._engines.get(release.engine_key(processor))
        is_known = engine is not None and engine.processor() is processor
        if engine is None or not is_known or (engine.is_left_to_attach and not self._stands_back()):
            engine = self._pick_up(processor)
        if adapter := engine.adapter:
            adapter.before_scheduling()
        anything = original(processor)
        if adapter:
            adapter.scheduled(anything)
        return anything

    def _pick_up(self, processor: Any) -> _KnownEngine:
        engine, key = _KnownEngine(weakref.ref(processor)), release.engine_key(processor)

        def attach(guard: Guard) -> None:
            if obstacle := checks_that_are_off().get(BATCHING):
                raise unsupported(obstacle, f"use a tested release ({RELEASE.tested}), or a newer kvcanary")
            adapter = BatchingAdapter(guard, BatchingEngine(processor))
            with adapter.exclusive():
                guard.attach(adapter)
            engine.adapter = adapter

        with self._lock:
            if not self._patches.active:  # another thread has just removed the hooks
                return engine
            self._retire_the_gone()
            if key in self._engines:
                self._retire(key)
            self._engines[key] = engine
            if self._stands_back():
                logger.info("kv-canary: this engine is inside attach(), which checks it in place of the switch")
                engine.is_left_to_attach = True
            else:
                self._new_guard(f"engine {next(self._numbers)}", attach)
        return engine

    def _generate_batch(self, original: Hook, *args: Any, **kwargs: Any) -> Any:
        outputs = original(*args, **kwargs)
        self.deliver()
        return outputs

    def _stopping(self, original: Hook, manager: Any, *args: Any, **kwargs: Any) -> None:
        with self._being_joined(manager):
            original(manager, *args, **kwargs)
        self._let_go(manager, even_if_kept=False)

    def _being_joined(self, manager: Any) -> AbstractContextManager[None]:
        engine = self._engines.get(release.engine_key(manager))
        return engine.adapter.being_joined() if engine and engine.adapter else nullcontext()

    def _destroying(self, original: Hook, manager: Any) -> None:
        original(manager)
        self._let_go(manager, even_if_kept=True)

    def _let_go(self, manager: Any, even_if_kept: bool) -> None:
        with self._lock:
            engine = self._engines.get(key := release.engine_key(manager))
            if engine is None or engine.adapter is None:
                return
            status = release.manager_status(manager)
            if status.is_running:
                return
            if status.is_kept and not even_if_kept:
                engine.adapter.settle()
                return
            self._retire(key, find_leaks=status.has_served_all)
        # The engine collects garbage to hand its pool back, but the adapter still held the pool then.
        del engine
        gc.collect()
        if status.device.type == "cuda":
            torch.cuda.empty_cache()

    def _retire_the_gone(self) -> None:
        for key in [key for key, engine in self._engines.items() if engine.processor() is None]:
            self._retire(key)

    def _retire(self, key: int, find_leaks: bool = False) -> None:
        if adapter := self._engines.pop(key).adapter:
            adapter.settle()
            if find_leaks:
                with suppress(Exception):  # the sinks have heard of it
                    adapter.guard.patches.run(adapter.find_leaks)
            with adapter.exclusive():
                self._close(adapter.guard)

    # Plain `generate`

    def _generating(self, original: Hook, *args: Any, **kwargs: Any) -> Any:
        if self._stands_back() or release.is_paged(kwargs) or torch.compiler.is_compiling():
            return original(*args, **kwargs)
        with self._lock:
            # A refusal is said once in "log" mode, and otherwise raised by every call.
            if self._generate is None and (self._settings.mode != "log" or not self._has_seen_generate):
                self._has_seen_generate = True
                self._start_on_generate()
        loops = self._thread.loops
        result = original(*args, **kwargs)
        if self._thread.loops == loops:
            cause = "in this release" if GENERATE in checks_that_are_off() else "with a decoding loop of their own"
            self._on_generate(lambda adapter: adapter.skip(1, 0, cause))
        self._raise_the_news()
        return result

    def _start_on_generate(self) -> None:
        def attach(guard: Guard) -> None:
            guard.attach(adapter := GenerateAdapter(guard))
            if not (self._has_hooked_decoding or GENERATE in checks_that_are_off()):
                self._has_hooked_decoding = True
                release.hook_decoding(
                    self._patches, decoding=self._decoding, stepped=self._stepped, beams_chosen=self._beams_chosen
                )
            self._generate = adapter

        try:
            self._new_guard("generate", attach)
        except Exception:
            self._memory.failures.pop()  # it reaches the caller now
            raise

    def _on_generate(self, work: Callable[[GenerateAdapter], None]) -> None:
        """The sinks hear of a failure, and `generate` then raises it if the mode asks for that."""
        if adapter := self._generate:
            with suppress(Exception):
                adapter.guard.patches.run(lambda: work(adapter))

    def _decoding(self, original: Hook, *args: Any, **kwargs: Any) -> Any:
        if self._generate is None or self._stands_back() or torch.compiler.is_compiling():
            return original(*args, **kwargs)
        thread = self._thread

        def start(adapter: GenerateAdapter) -> None:
            with RELEASE.expecting_internals():
                call = release.decoding_call(original, *args, **kwargs)
                if not call.is_draft:  # a wrong draft is only rejected
                    thread.decoding = Decoding.of(call)

        def finish(adapter: GenerateAdapter) -> None:
            if thread.decoding:
                with RELEASE.expecting_internals():
                    adapter.finished(thread.decoding, release.sequences_of(result))

        outer, thread.decoding = thread.decoding, None
        thread.loops += 1
        try:
            self._on_generate(start)
            with ending_the_stream_afterwards(kwargs) as keywords:
                result = original(*args, **keywords)
                self._on_generate(finish)
        finally:
            thread.decoding = outer
        return result

    def _stepped(self, arguments: dict[str, Any], new_tokens: int) -> None:
        if decoding := self._thread.decoding:
            decoding.last_arguments = arguments
            decoding.new_tokens += new_tokens

    def _beams_chosen(self, tokens: torch.Tensor) -> None:
        if decoding := self._thread.decoding:
            decoding.beams = tokens


def _after_fork() -> None:
    for hooks in _all_hooks:
        hooks.start_in_a_fork()


os.register_at_fork(after_in_child=_after_fork)


def _take(news: list[Any]) -> list[Any]:
    """Empty a list to which another thread may be adding."""
    taken = news[:]
    del news[: len(taken)]
    return taken


def install(settings: Settings, module: ModuleType) -> None:
    """The switch calls this as each of the two modules loads.

    Other engines import transformers too, of any release. So a mismatch matters only once the module is used.
    """
    incidents = IncidentFilesSink(settings.incidents)
    hooks = Hooks(settings, lambda: sinks_of_the_switch(settings, incidents), is_attach=False)
    try:
        hooks.install(module)
    except (ImportError, ValueError) as error:
        hooks.remove()
        _refuse_on_use(settings, module, error)
    else:
        atexit.register(hooks.remove)


def _refuse_on_use(settings: Settings, module: ModuleType, mismatch: Exception) -> None:
    def refuse(original: Hook, *args: Any, **kwargs: Any) -> Any:
        with announcing_failure(settings, RELEASE, "an engine"):
            raise mismatch
        patches.undo()  # it has been said, and the engine may run
        return original(*args, **kwargs)

    patches = Patches()
    owner, method = release.entry_point(module)
    if owner is not None:
        patches.wrap(owner, method, refuse)
