"""`kvcanary fuzz`: run a campaign, and say what it found and what it never got to."""

from __future__ import annotations

import argparse
import math
import os
import secrets
import time
from pathlib import Path
from typing import TYPE_CHECKING

from .. import environment
from . import _targets
from ._process import Interrupted, printable, signals_interrupt

if TYPE_CHECKING:
    from kvcanary.strategies.campaigns import Results

HELP = "hold the kernels to the reference on planned and random cases"
_PROGRESS_SECONDS = 5


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number, got {text!r}")


def _workers(text: str) -> int | str:
    if text == "auto" or (text.isdecimal() and int(text) <= environment.MAX_WORKERS):
        return text if text == "auto" else int(text)
    raise argparse.ArgumentTypeError(f"must be 'auto' or a number from 0 to {environment.MAX_WORKERS}, got {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seconds", type=_seconds, default=30.0, metavar="N", help="how long to search (default: 30)")
    add("--seed", type=int, metavar="S", help="draw the same cases again (default: a fresh one)")
    add("-n", type=_workers, metavar="N", help="local workers; 0 is this process (default: auto, or none with --tx)")
    add("--tx", action="append", default=[], metavar="SPEC", help="a pytest-xdist gateway, such as ssh=HOST")
    add("--output", type=Path, default=environment.FINDINGS, metavar="DIR", help="for findings (default: %(default)s)")
    _targets.add_arguments(parser)


def _check_folder(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK):
        raise ValueError(f"kv-canary: --output {str(folder)!r} is not a folder that can be written")


def run(options: argparse.Namespace) -> int:
    _check_folder(options.output)
    option, target = _targets.chosen(options)
    if options.tx and options.device not in (None, "cpu", "cuda"):
        raise ValueError("kv-canary: with --tx, --device is cpu or cuda; choose GPUs with CUDA_VISIBLE_DEVICES")
    seed, began = secrets.randbits(32) if options.seed is None else options.seed, time.monotonic()
    print(f"Fuzzing for {options.seconds:g} s with --seed {seed}.")
    print("Starting. On a GPU, kernels are compiled first, which can take a minute.")
    count = 0 if options.n is None and options.tx else None if options.n == "auto" else options.n
    seats = _targets.local_seats(options.device, count)
    from kvcanary.strategies.campaigns import Campaign, Job

    from ._findings import Findings

    findings, shown_at = Findings(options.output), began

    def on_change(results: Results) -> None:
        nonlocal shown_at
        findings.update(results)
        if (now := time.monotonic()) >= shown_at + _PROGRESS_SECONDS:
            shown_at, found = now, f", {len(findings.saved)} found" * bool(findings.saved)
            print(f"{now - began:4.0f} s  {results.cases.total():,} cases{found}")

    job = Job(options.seconds, seed, _targets.worker_device(options.device, seats), target)
    campaign, interrupt = Campaign(_targets.suite_maker(option), job, on_change), None
    try:
        with signals_interrupt():
            campaign.run(seats, options.tx)
    except KeyboardInterrupt as error:
        interrupt = error
    except Exception as error:
        if not campaign.results.failures:
            raise
        campaign.results.errors.append(repr(error))
    findings.update(results := campaign.results)
    print(f"\nRan on: {printable('; '.join(sorted(results.ran_on)))}\n\nCases per property:")
    for name, cases in results.cases.items():
        print(f"  {name:<20}{cases:>10,}")
    if planted := results.reached["planted faults"]:
        print(f"\n{planted:,} planted faults were each reported in the right place.")
    findings.show([option, target] if option and target else [])
    return _conclude(results, interrupt)


def _conclude(results: Results, interrupt: KeyboardInterrupt | None) -> int:
    for error in results.errors:
        print(printable(f"\nA worker failed:\n{error}"))
    cases, found = f"{results.cases.total():,} cases", len(results.findings)
    if found:
        print(f"\n{found} finding{'s' * (found > 1)} in {cases}.")
    else:
        print(f"\n{'Interrupted' if interrupt else 'Incomplete' if results.errors else 'Clean'}: {cases}, no finding.")
    skipped = [f"{results.skipped} cases that the device had no room for"] * bool(results.skipped)
    skipped += [f"{results.unrun} planned cases that there was no time for"] * bool(results.unrun)
    print(printable(f"Not reached: {', '.join(results.not_reached + skipped) or 'nothing'}."))
    return 1 if found or results.errors else Interrupted.status(interrupt) if interrupt else 0
