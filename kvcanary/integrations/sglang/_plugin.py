"""Hooks SGLang's classes, once in each of its processes.

SGLang's own registry of hooks is not used, since it only logs a hook that cannot be applied.
"""

from typing import Any

from kvcanary.serving import status_files
from kvcanary.serving.patches import Hook, Patches
from kvcanary.serving.reporter import announcing_failure
from kvcanary.serving.settings import Settings

from ._release import SGLANG

_patches = Patches()
_SHUTDOWN_SECONDS = 2
# /metrics is rendered by a process that runs one script and loads no plugin.
_AFTER_COLLECTOR = "multiprocess.MultiProcessCollector(registry)\n"
_OUR_COLLECTOR = """from kvcanary.serving import status_files, metrics
registry.register(metrics.Collector(status_files.folder()))
"""


def install(settings: Settings) -> None:
    if _patches:
        return
    status_files.folder()  # before any worker is started, so that all inherit it
    with announcing_failure(settings, SGLANG, "every worker"):
        _hook_classes(settings)


def _hook_classes(settings: Settings) -> None:
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
    from sglang.srt.observability import prometheus_exposition as exposition

    from ._busy import wait_for_schedulers
    from ._memory import less_our_share

    def set_memory_aside(original: Hook, configurator: Any, pre_model_load_memory: int) -> int:
        budget = original(configurator, pre_model_load_memory)
        with announcing_failure(settings, SGLANG, "a worker"):
            budget = less_our_share(configurator, budget)
        return budget

    # By now the pools have their size, and warm-up, with its made-up requests, is over.
    def init_scheduler(original: Hook, scheduler: Any, server_args: Any, port_args: Any) -> None:
        from ._scheduler import SchedulerWatch

        original(scheduler, server_args, port_args)
        scheduler.kvcanary = SchedulerWatch(scheduler, port_args.instance_id, settings)

    # It kills the schedulers, and a request's exit audit comes just after its last output.
    def shut_down(original: Hook, engine: Any) -> None:
        wait_for_schedulers(_SHUTDOWN_SECONDS)
        original(engine)

    _patches.wrap(Engine, "shutdown", shut_down)
    _patches.wrap(KVCacheConfigurator, "_profile_available_bytes", set_memory_aside)
    head, tail = exposition._HELPER_SOURCE.split(_AFTER_COLLECTOR)
    exposition._HELPER_SOURCE = head + _AFTER_COLLECTOR + _OUR_COLLECTOR + tail
    _patches.wrap(Scheduler, "__init__", init_scheduler)  # last, so that a failure leaves no canary attached
