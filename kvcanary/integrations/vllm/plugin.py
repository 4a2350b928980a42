"""Hooks vLLM's classes, once in each of its processes."""

from typing import Any

from kvcanary.serving import status_files
from kvcanary.serving.metrics import Collector
from kvcanary.serving.patches import Hook, Patches
from kvcanary.serving.reporter import announcing_failure
from kvcanary.serving.settings import MODE, Settings, from_environment

from .version import VLLM

_patches = Patches()


def install(settings: Settings) -> None:
    if not _patches:
        status_files.folder()  # before any worker is started, so that all inherit it
        with announcing_failure(settings, VLLM, "every worker"):
            _hook_classes()


def _hook_classes() -> None:
    """vLLM loads plugins once, but a process may build many engines. Each goes by the switch as it then stands.

    Importing `release` is what fails if vLLM's modules have changed, so that is done here, where it is announced.
    """
    from prometheus_client import REGISTRY, multiprocess

    from . import release
    from .core_reruns import CLOSING_SECONDS, CoreReruns
    from .hooks import WorkerHooks
    from .notes import ATTRIBUTE
    from .scheduler import SchedulerHooks

    def build_scheduler(original: Hook, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        if settings := from_environment():
            with announcing_failure(settings, VLLM, "the scheduler"):
                setattr(scheduler, ATTRIBUTE, SchedulerHooks(release.VllmScheduler(scheduler), settings))

    def build_core(original: Hook, core: Any) -> None:
        original(core)
        scheduler = release.VllmCore.scheduler_of(core)
        if (settings := from_environment()) and hasattr(scheduler, ATTRIBUTE):  # else its workers will say so
            with announcing_failure(settings, VLLM, "the scheduler"):
                CoreReruns(release.VllmCore(core), getattr(scheduler, ATTRIBUTE), settings)

    def end_processes(original: Hook, processes: Any, timeout: float | None = None) -> None:
        """An engine finishes its reruns before it ends, so it is given the time. One that has none ends at once."""
        if timeout is None and (settings := from_environment()) and settings.recompute != 0:
            timeout = release.USUAL_GRACE_SECONDS + CLOSING_SECONDS
        original(processes, timeout)

    def build_worker(original: Hook, wrapper: Any) -> None:
        original(wrapper)
        if settings := from_environment():
            with announcing_failure(settings, VLLM, "a worker"):
                release.keep_on_worker(wrapper, ATTRIBUTE, WorkerHooks(wrapper, settings))

    # With several API servers, each builds a registry of its own around this collector.
    def build_collector(original: Hook, collector: Any, registry: Any, *args: Any, **kwargs: Any) -> None:
        original(collector, registry, *args, **kwargs)
        if registry not in (None, REGISTRY):
            registry.register(Collector(status_files.folder()))

    release.pass_on_to_ray(MODE)  # every variable of kvcanary's begins so
    _patches.wrap(*release.SCHEDULER_BUILT, build_scheduler)
    _patches.wrap(*release.CORE_BUILT, build_core)
    _patches.wrap(*release.ENDING_PROCESSES, end_processes)
    _patches.wrap(*release.WORKER_BUILT, build_worker)
    _patches.wrap(multiprocess.MultiProcessCollector, "__init__", build_collector)
    REGISTRY.register(Collector(status_files.folder()))
