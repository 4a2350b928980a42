"""What a worker runs, and on what: the facts that someone needs to set the same server up again."""

import operator
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from importlib.metadata import version
from typing import Any

import torch

from .settings import Settings

# Fields of `Settings` that say nothing of what is checked, or that are given apart.
_NOT_OPTIONS = ("mode", "chosen_checks", "events", "incidents", "stats_seconds")


@dataclass(frozen=True, kw_only=True)
class EngineSetup:
    """What an adapter can say of its engine.

    Attributes:
        model: Its name or path.
        flags: The settings that bear on the KV cache, by the engine's names. No other is ever read: one may be a key.
        sizes: Those of `status_files.SIZES` that the engine has.
    """

    model: str | None = None
    flags: Mapping[str, Any] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)


def read_settings(root: object, paths: Mapping[str, str]) -> dict[str, Any]:
    """The value at each dotted path, as a JSON value. One that is None, or that this release lacks, is left out."""
    values = {}
    for name, path in paths.items():
        with suppress(AttributeError):
            if (value := operator.attrgetter(path)(root)) is not None:
                values[name] = value if type(value) in (bool, int, float, str) else _in_words(value)
    return values


def _in_words(value: object) -> str:
    return str(getattr(value, "name", value)).removeprefix("torch.")  # the name is that of an enum's member


def describe_worker(setup: EngineSetup, settings: Settings, device: torch.device | None) -> dict[str, Any]:
    """For `WorkerStatus.setup`."""
    gpu = None
    if device is not None and device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        gpu = f"{properties.name} (GPU-{properties.uuid})"  # as nvidia-smi and DCGM name it
    chosen = {
        each.name: "(given)" if isinstance(value, str) else value  # a URL may hold a password
        for each in fields(settings)
        if (value := getattr(settings, each.name)) != each.default and each.name not in _NOT_OPTIONS
    }
    return {
        "host": socket.gethostname(),
        "gpu": gpu,
        "model": setup.model,
        "flags": dict(setup.flags),
        "options": {**settings.chosen_checks, **chosen},
        "releases": {"kvcanary": version("kvcanary"), "torch": str(torch.__version__)},
    }
