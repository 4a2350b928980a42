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
            import_module("kvcanary.integrations.sglang._plugin").install(chosen)
    except Exception as error:  # SGLang would log it, and serve on unguarded
        raise SystemExit(str(error)) from error


def transformers(engine: ModuleType) -> None:
    """It has no plugins. Under `kvcanary run`, `startup/sitecustomize.py` calls this as the engine's module loads."""
    if (chosen := settings.from_environment()) and hasattr(engine, "ContinuousBatchingManager"):
        import_module("kvcanary.integrations.transformers._switch").install(chosen, engine.ContinuousBatchingManager)
