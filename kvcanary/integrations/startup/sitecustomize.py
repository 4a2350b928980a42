"""`kvcanary run` puts this folder on the path, so that it hears even of a Python that has no kvcanary installed."""

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

import_module("_kvcanary_startup")

# Python runs only the first module of this name, so this one runs the one that it hides.
sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
if (_hidden := PathFinder.find_spec(__name__)) and _hidden.loader:
    sys.modules[__name__] = module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules[__name__])
