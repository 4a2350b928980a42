"""Hooks SGLang's classes, once in each of its processes. A scheduler's own hooks are in hooks.py.

SGLang's registry of hooks is not used, since it only logs a hook that cannot be applied.
"""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

from kvcanary.serving import status_files
from kvcanary.serving.patches import Hook, Patches
from kvcanary.serving.reporter import announcing_failure
from kvcanary.serving.settings import Settings

from . import shutdown
from .package import SGLANG

_patches = Patches()
_ray_patches = Patches()


def install(settings: Settings) -> None:
    if _patches:
        return
    status_files.folder()  # before any worker is started, so that all inherit it
    with announcing_failure(settings, SGLANG, "every worker"):
        _hook_classes(settings)


def _hook_classes(settings: Settings) -> None:
    # These import SGLang, whose internals may not be the expected ones.
    from . import release
    from .hooks import attach
    from .metrics import render_with_ours
    from .pools import less_our_share

    def set_memory_aside(original: Hook, configurator: Any, pre_model_load_memory: int) -> int:
        budget = original(configurator, pre_model_load_memory)
        with announcing_failure(settings, SGLANG, "a worker"):
            budget = less_our_share(configurator, budget)
        return budget

    def build_scheduler(original: Hook, scheduler: Any, server_args: Any, port_args: Any) -> None:
        original(scheduler, server_args, port_args)
        # By now the pools have their size, and warm-up, with its made-up requests, is over.
        attach(scheduler, port_args, settings)

    def reach_ray() -> None:
        """SGLang's server imports its launcher for Ray after the plugins, and a program may do so before."""
        if not _ray_patches and (launcher := release.ray_launcher()):
            with announcing_failure(settings, SGLANG, "every worker"):
                _ray_patches.wrap(*release.kill_ray_schedulers(launcher), _after(shutdown.wait_for_all))
                release.prepare_ray_schedulers(launcher, _switching_on(settings))

    reach_ray()
    _patches.wrap(*release.START_WORKERS, _after(reach_ray))
    for site in release.KILL_SCHEDULERS:
        _patches.wrap(*site, _after(shutdown.wait_for_children))
    _patches.wrap(*release.MEASURE_FREE_MEMORY, set_memory_aside)
    _patches.wrap(*release.RENDER_METRICS, render_with_ours)
    _patches.wrap(*release.BUILD_SCHEDULER, build_scheduler)  # last, so that a failure leaves no canary attached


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
