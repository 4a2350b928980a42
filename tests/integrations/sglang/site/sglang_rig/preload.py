"""What every engine on a CPU would import for itself."""

from importlib import import_module

from . import on_cpu

on_cpu.prepare()
for name in ("entrypoints.engine", "models.registry", "layers.attention.triton_backend"):
    import_module(f"sglang.srt.{name}")
