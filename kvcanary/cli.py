"""The command line. Exit 0 is clean, 1 is a finding, 2 is bad use."""

from __future__ import annotations

import argparse
import math
import os
import secrets
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _environment

if TYPE_CHECKING:
    import torch


_MAX_WORKERS = 1024


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number, got {text!r}")


def _workers(text: str) -> int:
    if text == "auto":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(cores, len(_environment.gpu_seats(_environment.free_gpu_memory())) or cores)
    if text.isdecimal() and int(text) <= _MAX_WORKERS:
        return int(text)
    raise argparse.ArgumentTypeError(f"must be 'auto' or a number from 0 to {_MAX_WORKERS}, got {text!r}")


class _Parser(argparse.ArgumentParser):
    """Takes no abbreviations, which any new option could break."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="kvcanary",
        description="Catch silent KV-cache corruption.",
        epilog="Exit 0 is clean, 1 a finding, 2 bad use.",
    )
    parser.add_argument("--version", action="version", version=f"kvcanary {version('kvcanary')}")
    commands = parser.add_subparsers(dest="command", required=True)
    fuzz = commands.add_parser("fuzz", help="hold the kernels to the reference on random cases")
    fuzz.add_argument("--seconds", type=_seconds, default=30.0, metavar="N", help="how long to search (default: 30)")
    fuzz.add_argument("--seed", type=int, metavar="S", help="draw the same cases again (default: a fresh one)")
    fuzz.add_argument("-n", type=_workers, default=0, metavar="N", help="local worker processes, or 'auto'")
    fuzz.add_argument(
        "--tx", action="append", default=[], metavar="SPEC", help="a pytest-xdist gateway, such as ssh=HOST"
    )
    fuzz.add_argument(
        "--output",
        type=Path,
        default=_environment.FINDINGS,
        metavar="DIR",
        help="where findings are saved (default: %(default)s)",
    )
    replay = commands.add_parser("replay", help="run a saved case again")
    replay.add_argument("file", type=Path, help="a finding, or a file from save_case")
    faults = commands.add_parser("faults", help="plant each fault in a simulated engine, and show what is caught")
    faults.add_argument("name", nargs="?", help="show the report of this fault or healthy behaviour")
    faults.add_argument("--json", action="store_true", help="print JSON")
    for command in (fuzz, replay, faults):
        command.add_argument("--device", metavar="D", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    return parser


def _device(name: str | None) -> torch.device:
    from .configure import checked_device

    device = checked_device(name, ())
    if device.type == "cpu":
        _environment.interpret_kernels()
    return device


def _check_folder(folder: Path) -> None:
    """Before the search, so that a finding is not lost after it."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK):
        raise ValueError(f"kv-canary: --output {str(folder)!r} is not a folder that can be written")


def _fuzz(options: argparse.Namespace) -> int:
    _check_folder(options.output)
    gateways = [f"{options.n}*popen"] * bool(options.n) + options.tx
    if gateways and options.device not in (None, "cpu", "cuda"):
        raise ValueError("kv-canary: with workers, --device is cpu or cuda; choose GPUs with CUDA_VISIBLE_DEVICES")
    if gateways and options.device and not options.tx:
        from .configure import checked_device

        checked_device(options.device + ":0", ())
    device = options.device if gateways else _device(options.device)
    from kvcanary.strategies._commands import fuzz

    seed = secrets.randbits(32) if options.seed is None else options.seed
    return fuzz(options.seconds, seed, device, gateways, options.output)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    # Cases are small, and threads only slow them down.
    _environment.use_one_thread()
    try:
        if options.command == "fuzz":
            return _fuzz(options)
        if options.command == "replay":
            device = _device(options.device)
            from kvcanary.strategies._commands import replay

            return replay(options.file, device)
        from .simulator._command import run

        return run(options.name, options.json, _device(options.device))
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
