"""What every engine on a CPU would import for itself."""

from importlib import import_module

from kvcanary.serving import optional_checks, probing

from . import on_cpu

on_cpu.prepare()
for name in ("entrypoints.engine", "models.registry", "layers.attention.triton_backend"):
    import_module(f"sglang.srt.{name}")

# Each engine would also probe the same source anew.
_missing = probing.missing_names(import_module("kvcanary.integrations.sglang.needs").RELEASE.needs)
optional_checks.missing_names = lambda needs: _missing
