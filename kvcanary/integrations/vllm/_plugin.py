"""Hooks vLLM's classes, once in each of its processes."""

from typing import Any

from kvcanary.serving import status_files
from kvcanary.serving.metrics import Collector
from kvcanary.serving.patches import Hook, Patches
from kvcanary.serving.reporter import announcing_failure
from kvcanary.serving.settings import Settings, from_environment

from ._release import VLLM

_patches = Patches()


def install(settings: Settings) -> None:
    if not _patches:
        status_files.folder()  # before any worker is started, so that all inherit it
        with announcing_failure(settings, VLLM, "every worker"):
            _hook_classes()


def _hook_classes() -> None:
    """vLLM loads plugins once, but a process may build many engines. Each goes by the switch as it then stands."""
    from prometheus_client import REGISTRY, multiprocess
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def init_scheduler(original: Hook, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        if settings := from_environment():
            with announcing_failure(settings, VLLM, "the scheduler"):
                from ._scheduler import SchedulerWatch

                SchedulerWatch(scheduler, settings)

    # Plugins are loaded inside `init_worker`, so this is the first call that has a worker.
    def init_device(original: Hook, wrapper: Any) -> None:
        original(wrapper)
        if settings := from_environment():
            with announcing_failure(settings, VLLM, "a worker"):
                from ._worker import WorkerWatch

                wrapper.worker.kvcanary = WorkerWatch(wrapper.worker, settings)

    # With several API servers, each builds a registry of its own around this collector.
    def init_collector(original: Hook, collector: Any, registry: Any, *args: Any, **kwargs: Any) -> None:
        original(collector, registry, *args, **kwargs)
        if registry not in (None, REGISTRY):
            registry.register(Collector(status_files.folder()))

    _patches.wrap(Scheduler, "__init__", init_scheduler)
    _patches.wrap(WorkerWrapperBase, "init_device", init_device)
    _patches.wrap(multiprocess.MultiProcessCollector, "__init__", init_collector)
    REGISTRY.register(Collector(status_files.folder()))
