"""`kvcanary doctor`: what is installed here, which checks will work with it, and what to do about the rest."""

import argparse
import os
import platform
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import distribution, version
from importlib.util import find_spec
from typing import NamedTuple

from ..serving.probing import missing_names
from ..serving.versions import ESSENTIAL, Release
from ._process import printable

HELP = "say which engines, torch, Triton and GPU are here, and which checks will work with them"
# Each engine, and the variable that lists the only plugins that it may load.
_ENGINES = {"vllm": "VLLM_PLUGINS", "sglang": "SGLANG_PLUGINS", "transformers": None}
_SHOWN = 3  # missing names of one check


class _Line(NamedTuple):
    text: str
    is_fault: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(options: argparse.Namespace) -> int:
    """1 if some check will not work with what is installed."""
    lines = [_Line(f"kvcanary {version('kvcanary')}, on Python {platform.python_version()}"), *_platform()]
    for package, plugins_variable in _ENGINES.items():
        lines += _engine(import_module(f"kvcanary.integrations.{package}.needs").RELEASE, plugins_variable)
    print(printable("\n".join(line.text for line in lines)))
    return 1 if any(line.is_fault for line in lines) else 0


def _platform() -> Iterator[_Line]:
    import torch

    from ..configure import triton_obstacle

    yield _Line(f"torch {torch.__version__}")
    yield _Line(f"Triton {import_module('triton').__version__}" if find_spec("triton") else "Triton: not installed")
    if not torch.cuda.is_available():
        yield _Line("GPU: none that torch can use. Engines are checked by the PyTorch reference, which is slow")
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        yield _Line(f"GPU {index}: {torch.cuda.get_device_name(index)}")
        if obstacle := triton_obstacle(torch.device("cuda", index)):
            yield _Line(f"  the kernels cannot run, so the slow reference would: {obstacle}", is_fault=True)
    if not any(file.name == "kvcanary.pth" for file in distribution("kvcanary").files or ()):
        yield _Line("kvcanary.pth is missing, so KVCANARY alone does not reach transformers: reinstall kvcanary", True)


def _engine(release: Release, plugins_variable: str | None) -> Iterator[_Line]:
    if find_spec(release.package) is None:
        yield _Line(f"{release.package}: not installed")
        return
    yield _Line(f"{release.name()} (tested: {release.tested})")
    if plugins_variable and "kvcanary" not in os.environ.get(plugins_variable, "kvcanary").replace(" ", "").split(","):
        yield _Line(f"  cannot be guarded while {plugins_variable} leaves kvcanary out: add it to that list", True)
    missing = missing_names(release.needs)
    for check in [ESSENTIAL] if ESSENTIAL in missing else release.needs:
        if check not in missing:
            yield _Line(f"  checks: {check}")
            continue
        names = ", ".join(missing[check][:_SHOWN]) + (", and more" if missing[check][_SHOWN:] else "")
        verdict = "cannot be guarded" if check == ESSENTIAL else f"does not check: {check}"
        yield _Line(f"  {verdict}, since this release lacks {names}", is_fault=True)
    if missing:
        yield _Line(f"  For every check, install a tested release of {release.package}, or a newer kvcanary.")
