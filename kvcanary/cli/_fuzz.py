"""`kvcanary fuzz`: run a campaign, and say what it found and what it never got to."""

from __future__ import annotations

import argparse
import os
import secrets
import time
from pathlib import Path
from typing import TYPE_CHECKING

from .. import environment
from . import _server_options, _targets
from ._numbers import counted, positive_count, positive_seconds
from ._process import Interrupted, printable, signals_interrupt

if TYPE_CHECKING:
    from kvcanary.strategies.campaigns import Cause, Results

HELP = "search for bugs in a live server, in a scheduler, in a kernel, or in kvcanary's own kernels"
_DEFAULT_SECONDS = 30.0
_PROGRESS_SECONDS = 5


def _workers(text: str) -> int | str:
    if text == "auto" or (text.isdecimal() and int(text) <= environment.MAX_WORKERS):
        return text if text == "auto" else int(text)
    raise argparse.ArgumentTypeError(f"must be 'auto' or a number from 0 to {environment.MAX_WORKERS}, got {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--seconds",
        type=positive_seconds,
        metavar="N",
        help="how long to search (default: 30, or no limit with --cases)",
    )
    add("--cases", type=positive_count, metavar="N", help="how many cases to try, however busy the machine is")
    add("--seed", type=int, metavar="S", help="draw the same cases again (default: a fresh one)")
    known = "a finding, or a folder of them: set aside each failure with the same cause"
    add("--known", type=Path, nargs="+", action="extend", default=[], metavar="PATH", help=known)
    add("-n", type=_workers, metavar="N", help="local workers; 0 is this process (default: auto, or none with --tx)")
    add("--tx", action="append", default=[], metavar="SPEC", help="a pytest-xdist gateway, such as ssh=HOST")
    add("--output", type=Path, default=environment.FINDINGS, metavar="DIR", help="for findings (default: %(default)s)")
    _targets.add_arguments(parser)
    _server_options.add_for_fuzz(parser)


def _check_options(options: argparse.Namespace) -> None:
    folder = options.output
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK):
        raise ValueError(f"kv-canary: --output {str(folder)!r} is not a folder that can be written")
    if options.tx and options.device not in (None, "cpu", "cuda"):
        raise ValueError("kv-canary: with --tx, --device is cpu or cuda; choose GPUs with CUDA_VISIBLE_DEVICES")


def _local_workers(options: argparse.Namespace) -> int | None:
    """None is as many as the machine has room for."""
    if options.n is None and options.tx:
        return 0
    return None if options.n == "auto" else options.n


def _known_causes(options: argparse.Namespace, seats: list[int | None]) -> tuple[Cause, ...]:
    """A cause may name a line of the target, which moves. So it is not stored, but learnt from a replay."""
    from ._saved import read_all, replay

    causes: list[Cause] = []
    for saved in read_all(options.known, list(_targets.given(options))):
        failures = replay(saved, options, seats, options.tx).failures
        causes += [failure.cause for failure in failures]
        verdict = "; ".join(", ".join(failure.cause) for failure in failures) or "it passes now, and sets nothing aside"
        print(printable(f"Known: {saved.path}: {verdict}."))
    return tuple(causes)


def run(options: argparse.Namespace) -> int:
    _check_options(options)
    option, target = _targets.chosen(options)
    seed = secrets.randbits(32) if options.seed is None else options.seed
    seconds = options.seconds or (None if options.cases else _DEFAULT_SECONDS)
    if _server_options.is_chosen(options):
        from ._server import fuzz

        return fuzz(options, seed, seconds)
    limits = [f"{seconds:g} s" if seconds else "", counted(options.cases, "case") if options.cases else ""]
    print(f"Fuzzing for {' or '.join(filter(None, limits))} with --seed {seed}.")
    began = shown_at = time.monotonic()
    seats = _targets.local_seats(options.device, _local_workers(options))
    if any(seat is not None for seat in seats):
        print("A first run on a GPU compiles its kernels before its first case.")
    from kvcanary.strategies.campaigns import Campaign, WorkerConfig

    from ._findings import FindingFiles

    files = FindingFiles(options.output)

    def on_change(results: Results) -> None:
        nonlocal shown_at
        files.update(failures := results.failures)
        if (now := time.monotonic()) >= shown_at + _PROGRESS_SECONDS:
            shown_at, found = now, f", {len(failures)} found" if failures else ""
            print(f"{now - began:4.0f} s  {results.cases.total():,} cases{found}")

    with signals_interrupt():
        known = _known_causes(options, seats)
    device = _targets.worker_device(options.device, seats)
    config = WorkerConfig(seconds, seed, device, target, cases=options.cases, known=known)
    campaign, interrupt = Campaign(_targets.suite_maker(option), config, on_change), None
    try:
        with signals_interrupt():
            campaign.run(seats, options.tx)
    except KeyboardInterrupt as error:
        interrupt = error
    except Exception as error:
        if not campaign.results.findings:
            raise
        campaign.results.errors.append(repr(error))

    results = campaign.results
    files.update(results.failures)
    _print_counts(results)
    files.show([option, target] if option and target else [])
    for reason in results.errors:
        print(printable(f"\nA worker failed:\n{reason}"))
    print(f"\n{_verdict(results, interrupted=interrupt is not None)}")
    print(printable(f"Not reached: {', '.join(results.not_reached) or 'nothing'}."))
    if results.findings or results.errors:
        return 1
    return Interrupted.status(interrupt) if interrupt else 0


def _print_counts(results: Results) -> None:
    print(f"\nRan on: {printable('; '.join(sorted(results.ran_on)))}\n\nCases per property:")
    for name, cases in results.cases.items():
        print(f"  {name:<20}{cases:>10,}")
    if (planted := results.reached["planted faults"]) and not results.findings:
        print(f"\n{planted:,} planted faults were each reported in the right place.")


def _verdict(results: Results, interrupted: bool) -> str:
    total = results.cases.total()
    cases = counted(total, "case")
    aside = (
        f" {results.set_aside:,} more failed as a known finding does, and were set aside." if results.set_aside else ""
    )
    if results.findings:
        return f"{counted(len(results.failures), 'finding')} in {cases}.{aside}"
    if interrupted or results.errors:
        return f"{'Interrupted' if interrupted else 'Incomplete'}: {cases}, no finding.{aside}"
    thin = ""
    if wanted := results.cases_wanted:
        thin = f" This run is thin: some bugs take more cases to find. Try --cases {wanted}."
    return f"Clean: {cases}, no finding.{aside}{thin}"
