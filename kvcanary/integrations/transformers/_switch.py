"""The switch: every engine of this process is watched as by `attach`, with a `Guard` for its findings."""

import atexit
import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kvcanary import Canary, CanaryViolation, Violation
from kvcanary.serving.guard import Guard
from kvcanary.serving.patches import Hook, Patches
from kvcanary.serving.reporter import announcing_failure, logger
from kvcanary.serving.settings import Settings
from kvcanary.serving.uploads import upload
from kvcanary.serving.versions import unsupported

from ._attachment import Attachment, is_attached
from ._caches import TRANSFORMERS
from ._watch import Watch


class _GuardedWatch(Watch):
    def __init__(self, processor: Any, guard: Guard) -> None:
        self._guard, self._is_idle = guard, True
        if guard.settings.mode == "abort":
            raise unsupported("transformers in abort mode", "use raise or log")
        options = {"track_allocations": True, "poison": False} | guard.settings.canary
        super().__init__(processor, options, guard.patches)
        with TRANSFORMERS.expecting_internals():
            guard.patches.wrap(processor.cache, "free_blocks", self._audit_exit)
        groups = enumerate(self._layout.groups)
        guard.announce([f"layer group {index}: {group.layer_type}" for index, group in groups], [])

    def _canary(self, page_size: int, **arguments: Any) -> Canary:
        return self._guard.canary(page_size, **arguments)

    @contextmanager
    def _step(self, inputs: dict[str, Any]) -> Iterator[None]:
        requests = self._scheduled()
        self._guard.begin_step(lambda row: requests[row].state.request_id)
        with super()._step(inputs):
            yield
        if self._guard.wants_a_fault():
            group = self._layout.groups[0]
            page = group.tables[requests[0].state.request_id][0]
            self._guard.plant(self._canaries[group.pool], page * self._layout.pools[group.pool].page_size)

    def scheduled(self, anything: bool) -> None:
        if anything or not self._is_idle:
            self._is_idle = not anything
            self._patches.run(self._between_forwards)

    def _between_forwards(self) -> None:
        try:
            with self._exclusive():
                if self._is_idle:
                    self._guard.idle()
                else:
                    if any(request.query_length for request in self._scheduled()):  # a fork may compute nothing
                        self._guard.saw_forward()
                    self._guard.poll()
        except CanaryViolation as error:  # the engine's thread will swallow it
            self._found += error.violations
            raise

    def _audit_exit(self, original: Hook, request_id: str, *args: Any, **kwargs: Any) -> Any:
        pages: dict[Canary, dict[Any, list[Any]]] = {}
        with self._exclusive():
            for group in self._layout.groups if self._guard.settings.exit_audit else ():
                if table := group.tables.get(request_id):
                    own = pages.setdefault(self._canaries[group.pool], {request_id: []})
                    own[request_id] += upload([table], self._device)
            self._guard.audit_exits(pages)
        return original(request_id, *args, **kwargs)

    def undelivered(self) -> list[Violation]:
        self._is_idle = True
        with suppress(CanaryViolation):
            self._between_forwards()
        return super().undelivered()

    def disconnect(self) -> None:
        with self._exclusive():
            self._guard.close()


class _Switch(Attachment):
    def __init__(self, settings: Settings) -> None:
        super().__init__({"mode": "log" if settings.mode == "log" else "raise"})
        self._settings, self._numbers = settings, itertools.count()
        self._left_to_attach: weakref.WeakSet[Any] = weakref.WeakSet()

    def _before_scheduling(self, original: Hook, processor: Any) -> bool:
        if processor in self._left_to_attach and not is_attached():  # it has outlived that block
            self._left_to_attach.remove(processor)
            self._watch(processor)
        return super()._before_scheduling(original, processor)

    def _new_watch(self, processor: Any) -> Watch | None:
        if is_attached():
            logger.info("kv-canary: this engine is inside attach(), which checks it in place of the switch")
            self._left_to_attach.add(processor)
            return None
        guard = Guard(self._settings, TRANSFORMERS.name(), f"engine {next(self._numbers)}")
        with guard.attaching():
            return _GuardedWatch(processor, guard)
        return None


def install(settings: Settings, manager: type) -> None:
    """Other engines import transformers too, of any release. So a mismatch matters only once `manager` is used."""
    switch = _Switch(settings)
    try:
        switch._install()
    except (ImportError, ValueError) as error:
        switch._detach()

        def refuse(original: Hook, *args: Any, mismatch: Exception = error, **kwargs: Any) -> None:
            with announcing_failure(settings, TRANSFORMERS, "an engine"):
                raise mismatch
            original(*args, **kwargs)

        Patches().wrap(manager, "__init__", refuse)
    atexit.register(switch._detach)
