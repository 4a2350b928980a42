"""Hooks vLLM's classes, once in each of its processes."""

import asyncio
import weakref
from typing import Any

from kvcanary.serving import status_files
from kvcanary.serving.metrics import Collector
from kvcanary.serving.patches import Hook, Patches
from kvcanary.serving.reporter import announcing_failure
from kvcanary.serving.settings import MODE, Settings, from_environment

from . import hosts, needs
from .needs import RELEASE

_patches = Patches()


def install(settings: Settings) -> None:
    if not _patches:
        hosts.note_folder()
        status_files.folder()  # before any worker is started, so that all inherit it
        with announcing_failure(settings, RELEASE, "every worker"):
            _hook_classes()


def _hook_classes() -> None:
    """vLLM loads plugins once, but a process may build many engines. Each goes by the switch as it then stands.

    `release` may be imported only once the probe has found its essential names.
    """
    needs.probe()
    from prometheus_client import REGISTRY, multiprocess

    from . import release, replicas
    from .core_reruns import CLOSING_SECONDS, CoreReruns
    from .hooks import WorkerHooks
    from .notes import ATTRIBUTE
    from .scheduler import SchedulerHooks

    def build_scheduler(original: Hook, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        if settings := from_environment():
            with announcing_failure(settings, RELEASE, "the scheduler"):
                setattr(scheduler, ATTRIBUTE, SchedulerHooks(release.VllmScheduler(scheduler), settings))

    def take_request(original: Hook, core: Any, *args: Any, **kwargs: Any) -> None:
        if not hasattr(core, ATTRIBUTE):
            setattr(core, ATTRIBUTE, None)
            scheduler = release.VllmCore.scheduler_of(core)
            if (settings := from_environment()) and hasattr(scheduler, ATTRIBUTE):  # else its workers will say so
                with announcing_failure(settings, RELEASE, "the scheduler"):
                    hook_core(release.VllmCore(core), getattr(scheduler, ATTRIBUTE), settings)
        original(core, *args, **kwargs)

    def hook_core(core: release.VllmCore, hooks: SchedulerHooks, settings: Settings) -> None:
        """News is fetched after the reruns, both after a step and at the end. A later hook wraps an earlier one."""
        has_remote_workers = hooks.scheduler.deployment.may_span_hosts and needs.is_on(needs.OTHER_HOSTS)
        carrier = hosts.NewsCarrier(core, hooks, settings) if has_remote_workers else None
        if needs.is_on(needs.RERUNS):
            CoreReruns(core, hooks, settings)
        if hooks.transfers:
            hooks.transfers.ask_through(core)
        if carrier:
            carrier.follow_steps()

    def end_processes(original: Hook, processes: Any, timeout: float | None = None) -> None:
        """An engine finishes its reruns before it ends, so it is given the time. One that has none ends at once."""
        if timeout is None and (settings := from_environment()) and settings.recompute != 0:
            timeout = release.USUAL_GRACE_SECONDS + CLOSING_SECONDS
        original(processes, timeout)

    def build_worker(original: Hook, wrapper: Any) -> None:
        original(wrapper)
        if settings := from_environment():
            with announcing_failure(settings, RELEASE, "a worker"):
                release.keep_on_worker(wrapper, ATTRIBUTE, WorkerHooks(wrapper, settings))

    def read_replicas(original: Hook, client: Any) -> Any:
        if not hasattr(client, ATTRIBUTE):
            setattr(client, ATTRIBUTE, None)
            if (settings := from_environment()) and release.is_first_server(client):
                setattr(client, ATTRIBUTE, asyncio.create_task(replicas.follow_engines(weakref.ref(client), settings)))
        return original(client)

    # With several API servers, each builds a registry of its own around this collector.
    def build_collector(original: Hook, collector: Any, registry: Any, *args: Any, **kwargs: Any) -> None:
        original(collector, registry, *args, **kwargs)
        if registry not in (None, REGISTRY):
            registry.register(Collector(status_files.folder()))

    if needs.is_on(needs.RAY):
        release.pass_on_to_ray(MODE)  # every variable of kvcanary's begins so
    _patches.wrap(*release.SCHEDULER_BUILT, build_scheduler)
    if any(map(needs.is_on, (needs.RERUNS, needs.OTHER_HOSTS, needs.RECEIPTS))):
        _patches.wrap(*release.core_takes_request(), take_request)
    if needs.is_on(needs.RERUNS):
        _patches.wrap(*release.ending_processes(), end_processes)
    if needs.is_on(needs.REPLICAS):
        release.keep_on_cores(replicas.STATUSES, replicas.statuses_for)
        _patches.wrap(*release.reading_replicas(), read_replicas)
    _patches.wrap(*release.WORKER_BUILT, build_worker)
    _patches.wrap(multiprocess.MultiProcessCollector, "__init__", build_collector)
    REGISTRY.register(Collector(status_files.folder()))
