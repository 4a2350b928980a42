"""Adapters for real engines, one engine a module. Nothing else in the package imports an engine."""

from importlib import import_module
from types import ModuleType

_ENGINES = ("sglang", "transformers", "vllm")


def __getattr__(name: str) -> ModuleType:
    if name not in _ENGINES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
