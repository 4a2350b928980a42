"""Hooks SGLang's classes, once in each of its processes. A scheduler's own hooks are in hooks.py.

SGLang's registry of hooks is not used, since it only logs a hook that cannot be applied.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from kvcanary.serving import status_files
from kvcanary.serving.patches import Hook, Patches
from kvcanary.serving.reporter import announcing_failure
from kvcanary.serving.settings import Settings
from kvcanary.serving.sinks import logger
from kvcanary.serving.versions import MISMATCHES

from . import needs, shutdown
from .needs import RELEASE

_patches = Patches()
_ray_patches = Patches()
_metrics_patches = Patches()


def install(settings: Settings) -> None:
    if _patches:
        return
    status_files.folder()  # before any worker is started, so that all inherit it
    with announcing_failure(settings, RELEASE, "every worker"):
        _hook_classes(settings)


def _hook_classes(settings: Settings) -> None:
    # These import SGLang, whose internals may not be the expected ones.
    from . import hosts, metrics, release
    from .hooks import attach, guard_for
    from .pools import less_our_share

    def set_memory_aside(original: Hook, *args: Any, **kwargs: Any) -> int:
        budget, (configurator, *_) = original(*args, **kwargs), args
        with _optional(needs.MEMORY):
            budget = less_our_share(configurator, budget)
        return budget

    def sign_in(original: Hook, scheduler: Any) -> None:
        original(scheduler)
        if release.spans_hosts():
            hosts.sign_in(settings)

    def build_scheduler(original: Hook, scheduler: Any, server_args: Any, port_args: Any) -> None:
        original(scheduler, server_args, port_args)
        # By now the pools have their size, and warm-up, with its made-up requests, is over.
        guard = None
        with announcing_failure(settings, RELEASE, "a worker"):
            guard = guard_for(port_args, settings)
        if guard:
            attach(scheduler, port_args, guard)

    def reach_ray() -> None:
        """SGLang's server imports its launcher for Ray after the plugins, and a program may do so before."""
        if not _ray_patches and (launcher := release.ray_launcher()):
            with announcing_failure(settings, RELEASE, "every worker"):
                _ray_patches.wrap(*release.kill_ray_schedulers(launcher), _after(shutdown.wait_for_all))
                release.prepare_ray_schedulers(launcher, _switching_on(settings))

    def start_workers(original: Hook, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        reach_ray()
        if not _metrics_patches and release.render_metrics() is None and "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            metrics.hook_application(_metrics_patches)

    reach_ray()
    with _optional(needs.RAY):
        _patches.wrap(*release.start_workers(), start_workers)
    with _optional(needs.METRICS):
        if renderer := release.render_metrics():
            _metrics_patches.wrap(*renderer, metrics.render_with_ours)
    with _optional(needs.SHUTDOWN):
        for site in release.kill_schedulers():
            _patches.wrap(*site, _after(shutdown.wait_for_children))
    with _optional(needs.MEMORY):
        _patches.wrap(*release.measure_free_memory(), set_memory_aside)
    with _optional(needs.HOSTS):
        _patches.wrap(*release.MEET_OTHER_RANKS, sign_in)
    _patches.wrap(*release.BUILD_SCHEDULER, build_scheduler)  # last, so that a failure leaves no canary attached


@contextmanager
def _optional(check: str) -> Iterator[None]:
    """Only the workers probe SGLang, since that takes a second. They announce the check, and here it is only logged."""
    try:
        yield
    except MISMATCHES as error:
        logger.warning("kv-canary: does not check: %s, since %s differs: %r", check, RELEASE.name(), error)


def _after(first: Callable[[], None]) -> Hook:
    """A hook that makes the engine's call after `first`."""

    def hook(original: Hook, *args: Any, **kwargs: Any) -> Any:
        first()
        return original(*args, **kwargs)

    return hook


def _switching_on(settings: Settings) -> Callable[[], None]:
    """A function for Ray to send to its actors, which inherit the cluster's environment and not this process's.

    It holds nothing of kvcanary's, so that in "log" mode a host without kvcanary can still serve.
    """
    variables = {name: value for name, value in os.environ.items() if name.startswith(("KVCANARY", "SGLANG_PLUGINS"))}
    must_be_guarded = settings.mode != "log"

    def switch_on() -> None:
        os.environ.update(variables)
        if must_be_guarded:
            import_module("kvcanary")

    return switch_on
