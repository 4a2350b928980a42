"""What `fuzz` and `replay` share: the choice of what to test, and of where."""

from __future__ import annotations

import argparse
import re
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from .. import environment
from ..kernel_kinds import KERNEL_KINDS

if TYPE_CHECKING:
    from kvcanary.strategies.campaigns import SuiteMaker


class _TargetOption(NamedTuple):
    """An option that names a user's code."""

    help: str
    module: str
    suite_maker: str  # a function in that module
    properties: tuple[str, ...]


_CAMPAIGNS = "kvcanary.strategies.campaigns"
_ENGINE_PROPERTIES = ("workloads", "vllm workloads", "sglang workloads")
_TARGETS = {
    "--engine": _TargetOption(
        "a scheduler, as module:name, or vllm or sglang", _CAMPAIGNS, "engine_suite", _ENGINE_PROPERTIES
    ),
    **{
        kind.option: _TargetOption(f"{kind.description}, as module:name", kind.module, "suite", (kind.property_name,))
        for kind in KERNEL_KINDS
    },
}
# More processes than this only take turns on one GPU.
_WORKERS_A_GPU = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="D", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    for option, target in _TARGETS.items():
        parser.add_argument(option, metavar="TARGET", dest=option, help=target.help)


def given(options: argparse.Namespace) -> dict[str, str]:
    """Each target, by the option that names it."""
    return {option: target for option in _TARGETS if (target := getattr(options, option)) is not None}


def chosen(options: argparse.Namespace) -> tuple[str | None, str | None]:
    """The one option that names a target, and the target."""
    if len(targets := given(options)) > 1:
        raise ValueError(f"kv-canary: give only one of {' and '.join(targets)}")
    return targets.popitem() if targets else (None, None)


def suite_maker(option: str | None) -> SuiteMaker:
    if option is None:
        return import_module(_CAMPAIGNS).own_suite
    return getattr(import_module(_TARGETS[option].module), _TARGETS[option].suite_maker)


def option_for(property_name: str) -> str | None:
    if property_name == "server traffic":
        return "--server"
    return next((option for option, target in _TARGETS.items() if property_name in target.properties), None)


def local_seats(device: str | None, count: int | None) -> list[int | None]:
    """A GPU, or None, for each of `count` workers: by default one a core, as far as the GPUs' memory allows.

    This also imports the harness, for the workers to inherit. It leaves CUDA alone, which they could not.
    """
    environment.use_one_thread()  # cases are small, and threads only slow them down
    with ThreadPoolExecutor(1) as beside:
        probe = beside.submit(list if device == "cpu" or count == 0 else environment.free_gpu_memory)
        import_module(_CAMPAIGNS)
        free = probe.result()
    if (numbered := re.fullmatch(r"cuda:(\d+)", device or "")) and count != 0:
        gpu = int(numbered[1])
        if gpu >= len(free):
            raise ValueError(f"kv-canary: device {device} is not available: torch sees {len(free)} GPUs")
        free = [0] * gpu + [max(1, free[gpu])]
    seats = environment.gpu_seats(free)
    if count is None:
        cores = environment.cores()
        count = min(cores, len(seats), _WORKERS_A_GPU * len(set(seats))) if seats else cores
    return [seats[number % len(seats)] if seats else None for number in range(count)]


def worker_device(device: str | None, seats: list[int | None]) -> str | None:
    """A local worker sees only its own GPU."""
    return "cuda" if seats and (device or "").startswith("cuda:") else device
