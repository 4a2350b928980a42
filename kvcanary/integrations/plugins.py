"""The entry points that engines call in each of their processes. With the switch off, they change nothing."""

from importlib import import_module
from types import ModuleType

from kvcanary.serving import settings


def vllm() -> None:
    if chosen := settings.from_environment():
        import_module("kvcanary.integrations.vllm.plugin").install(chosen)


def sglang() -> None:
    try:
        if chosen := settings.from_environment():
            import_module("kvcanary.integrations.sglang.plugin").install(chosen)
    except Exception as error:  # SGLang would log it, and serve on unguarded
        raise SystemExit(str(error)) from error


def transformers(module: ModuleType) -> None:
    """It has no plugins, so the code in `startup/` calls this as each of its modules that generate is loaded."""
    if chosen := settings.from_environment():
        import_module("kvcanary.integrations.transformers.hooks").install(chosen, module)
