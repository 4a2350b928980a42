"""`kvcanary run` puts this folder on the path, to reach transformers, which has no plugins.

Every Python that the command starts runs this file, whether or not it has kvcanary.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_ENGINE = "transformers.generation.continuous_batching.continuous_api"


class _AfterTheEngineLoads:
    def find_spec(self, name: str, path: Any, target: Any = None) -> "ModuleSpec | None":
        if name != _ENGINE or not find_spec("kvcanary") or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_hook(module: ModuleType) -> None:
            load(module)
            from kvcanary.integrations import plugins

            plugins.transformers(module)

        loader.exec_module = load_and_hook
        return spec


sys.meta_path.insert(0, _AfterTheEngineLoads())

# Python runs only the first module of this name, so this one runs the one that it hides.
sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
if (_hidden := PathFinder.find_spec(__name__)) and _hidden.loader:
    sys.modules[__name__] = module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules[__name__])
