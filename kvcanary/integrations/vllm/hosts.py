"""Brings the news of workers on other hosts to the scheduler's, with vLLM's own calls to its workers."""

import atexit
import os
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from kvcanary.serving import relay, status_files
from kvcanary.serving.reporter import Reporter
from kvcanary.serving.settings import Settings

from .needs import RELEASE

if TYPE_CHECKING:
    from .release import Deployment, VllmCore
    from .scheduler import SchedulerHooks

NEWS = "kvcanary_news"  # what the core calls on each worker

_STEPS_BETWEEN_NEWS = 64  # in "log" mode. The other modes act on a finding, so they ask at every step
_LAST_CALL_SECONDS = 30

_found_no_folder: set[int] = set()  # holds this process's id, if so


def note_folder() -> None:
    """Call it before this process makes a status folder of its own."""
    if not os.path.isdir(os.environ.get(status_files.VARIABLE, "")):
        _found_no_folder.add(os.getpid())


def is_on_another_host(deployment: "Deployment") -> bool:
    """Ray hands a worker the launcher's variables, so there the launcher's folder is named, and is not to be found."""
    return deployment.is_on_a_further_node or (deployment.is_on_ray and os.getpid() in _found_no_folder)


class NewsCarrier:
    def __init__(self, core: "VllmCore", hooks: "SchedulerHooks", settings: Settings) -> None:
        self._core, self._hooks, self._settings = core, hooks, settings
        self._every = _STEPS_BETWEEN_NEWS if settings.mode == "log" else 1
        self._steps, self._has_heard_all = 0, True
        self._asked: Future[list[Any]] | None = None
        # With a host that has no kvcanary, the call would fail. The summary then says that ranks are missing.
        self._is_open = core.workers_have(NEWS)
        if self._is_open:
            self._receive(core.call_workers(NEWS, False))
            hooks.patches.follow(*core.shut_down, before=self._close)
            atexit.register(self._close)

    def follow_steps(self) -> None:
        if self._is_open:
            self._hooks.patches.follow(*self._core.take_step, after=self._after_step)

    def _after_step(self, _: Any) -> None:
        """While the engine is busy this never waits: the answer is there once the output of a later step is."""
        self._steps, self._has_heard_all = self._steps + 1, False
        if self._core.is_idle():
            self._collect()
            self._receive(self._core.call_workers(NEWS, False))
            self._has_heard_all = True
            self._hooks.fail_victims()
            return
        if self._asked is not None and self._asked.done():
            self._collect()
        if self._asked is None and self._steps % self._every == 0:
            self._asked = self._core.begin_to_call_workers(NEWS, False)

    def _collect(self) -> None:
        asked, self._asked = self._asked, None
        if asked is not None:
            self._receive(asked.result())

    def _receive(self, messages: list[relay.Message | None]) -> None:
        for message in filter(None, messages):
            relay.receive(message, self._settings, self._hooks.scheduler.deployment.key)

    def _close(self) -> None:
        atexit.unregister(self._close)
        try:
            messages = self._core.call_workers(NEWS, True, timeout=_LAST_CALL_SECONDS)
            self._collect()
            self._receive(messages)
        except Exception:  # a signal may have ended the workers first
            if not self._has_heard_all:
                why = "they ended before their last findings were fetched; see their own logs"
                Reporter(self._settings, RELEASE.name(), "the workers on other hosts").failed(why)
        self._has_heard_all = True
