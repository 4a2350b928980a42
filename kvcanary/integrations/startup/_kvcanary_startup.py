"""Runs as each Python starts with the switch on, through kvcanary.pth or sitecustomize.py. It needs no kvcanary.

It guards transformers, which has no plugins. It also tells `kvcanary run` that this process was reached, and that an
engine has started in it, so that one which runs with no canary cannot end in a clean verdict.
"""

import functools
import mmap
import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_FOLDER = os.environ.get("KVCANARY_BOARD")
# For each module, the method whose call means that an engine is starting in this process.
_STARTS = {
    "transformers.generation.continuous_batching.continuous_api": "ContinuousBatchingManager.__init__",
    "transformers.generation.utils": "GenerationMixin.generate",
    "vllm.v1.worker.worker_base": "WorkerWrapperBase.init_device",
    "sglang.srt.managers.scheduler": "Scheduler.__init__",
}


def _loaded(module: ModuleType) -> None:
    engine = module.__name__.partition(".")[0]
    is_hooked_here = engine == "transformers" and find_spec("kvcanary")
    if is_hooked_here and import_module("kvcanary.serving.settings").mode():
        import_module("kvcanary.integrations.plugins").transformers(module)
    elif _FOLDER:
        with suppress(AttributeError):  # in another release. If it has kvcanary, its adapter says so
            _note_starts(module, engine)


def _note_starts(module: ModuleType, engine: str) -> None:
    class_name, method = _STARTS[module.__name__].split(".")
    owner = getattr(module, class_name)

    @functools.wraps(original := getattr(owner, method))
    def start(*args: Any, **kwargs: Any) -> Any:
        with suppress(OSError):
            open(f"{_FOLDER}/{os.getpid()}.{engine}.started", "w").close()
        return original(*args, **kwargs)

    setattr(owner, method, start)


class _EngineFinder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> "ModuleSpec | None":
        if name not in _STARTS or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_hook(module: ModuleType) -> None:
            load(module)
            _loaded(module)

        loader.exec_module = load_and_hook
        return spec


sys.meta_path.insert(0, _EngineFinder())

# Linux lists what each process has mapped. A fork inherits this mapping, and another program does not.
if _FOLDER:
    with suppress(OSError), open(f"{_FOLDER}/reached", "rb") as _file:
        _mark = mmap.mmap(_file.fileno(), 0, access=mmap.ACCESS_READ)
