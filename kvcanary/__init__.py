"""Catch silent KV-cache corruption in LLM engines.

The names in `__init__.pyi` load on first use, so that the pytest plugin and `kvcanary --help` do not import torch, and
the command line can choose Triton's mode before anything imports it.
"""

import pkgutil
from importlib import import_module
from typing import Any

import lazy_loader

_load, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)

# `import *` leaves the subpackages out, since some of them need Triton.
__all__ = sorted(set(_names) - {module.name for module in pkgutil.iter_modules(__path__)})


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    return _load(name)
