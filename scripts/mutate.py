"""Scores the fuzzer against one-line mutants of the kernels.

    python scripts/mutate.py [--mutants N] [--seed S] [--jobs N] [-- OPTIONS OF kvcanary fuzz]
    python scripts/mutate.py --write sample.json      # only draw a sample, which needs cosmic-ray
    python scripts/mutate.py --sample sample.json     # run that sample, which does not

Each mutant gets a copy of the package and one default `kvcanary fuzz` with two workers on the CPU, which is stopped at
its first saved finding. A search is limited by time, so leave two idle cores for each of the `--jobs`.
"""

import argparse
import importlib
import multiprocessing
import os
import resource
import secrets
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mutants import KERNELS, Mutant, Sample, draw, typical_mutants

ROOT = KERNELS.parents[1]
WORKERS = 2


class Verdict(NamedTuple):
    mutant: Mutant | None
    outcome: str  # "killed", "SURVIVED", or "broken" if no case ran
    detail: str  # the property that found it, or else the run's last line
    seconds: float


def _fuzz(folder: Path, arguments: list[str]) -> None:
    """In a child process, which leads a process group of its own with its workers."""
    os.setsid()
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    os.environ["PYTHONPATH"] = str(folder)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(output, stream)
    cli = importlib.import_module("kvcanary.cli")
    assert Path(cli.__file__).is_relative_to(folder)
    sys.exit(cli.main(["fuzz", "--device", "cpu", "-n", str(WORKERS), "--output", str(folder / "found"), *arguments]))


class Run:
    """One campaign on a copy of the package."""

    def __init__(self, mutant: Mutant | None, arguments: list[str]) -> None:
        self._mutant, self._began = mutant, time.monotonic()
        self._folder = Path(tempfile.mkdtemp(prefix="mutant-")).resolve()
        for source, target in (("kvcanary", "kvcanary"), ("strategies", "kvcanary/strategies")):
            shutil.copytree(ROOT / source, self._folder / target)
        if mutant:
            (self._folder / "kvcanary" / "kernels" / mutant.file).write_text(mutant.source())
        self._process = multiprocessing.get_context("fork").Process(target=_fuzz, args=(self._folder, arguments))
        self._process.start()

    def verdict(self) -> Verdict | None:
        """None while it has none."""
        is_running, seconds = self._process.is_alive(), time.monotonic() - self._began
        if found := next(self._folder.glob("found/*.json"), None):
            return Verdict(self._mutant, "killed", found.name.rpartition("-")[0], seconds)
        if is_running:
            return None
        last_line = "".join((self._folder / "output").read_text().splitlines()[-1:])
        return Verdict(self._mutant, "SURVIVED" if self._process.exitcode == 0 else "broken", last_line, seconds)

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # It may not have made its group yet.
        self._process.join()
        shutil.rmtree(self._folder, ignore_errors=True)


def verdicts(waiting: list[tuple[Mutant | None, list[str]]], jobs: int) -> Iterator[Verdict]:
    """Of each mutant under its arguments, as they come."""
    waiting, running = waiting[::-1], list[Run]()
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                running.append(Run(*waiting.pop()))
            time.sleep(0.05)
            for run in running[:]:
                if verdict := run.verdict():
                    running.remove(run)
                    run.close()
                    yield verdict
    finally:
        for run in running:
            run.close()


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mutants", type=int, default=120, help="how many to draw (default: 120)")
    parser.add_argument("--seed", type=int, help="of the sample and of the runs (default: a fresh one)")
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--write", type=Path, metavar="FILE", help="draw a sample into this file, and run nothing")
    files.add_argument("--sample", type=Path, metavar="FILE", help="run the sample in this file")
    parser.add_argument("--jobs", type=int, default=1, help="how many mutants to run side by side (default: 1)")
    parser.add_argument("--only", type=Path, help="run just the mutants that this earlier output lists as surviving")
    parser.add_argument("fuzz", nargs="*", help="options for kvcanary fuzz, after --")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.sample and options.seed is not None:
        parser.error("a sample has its own seed")
    return options


def _sample(options: argparse.Namespace) -> Sample:
    if options.sample:
        return Sample.read(options.sample)
    from general_mutants import general_mutants

    seed = secrets.randbits(32) if options.seed is None else options.seed
    return draw(options.mutants, seed, [general_mutants, typical_mutants])


def _score(sample: Sample, options: argparse.Namespace) -> None:
    numbered = list(enumerate(sample.mutants, 1))
    if options.only:
        survivors = [line for line in options.only.read_text().splitlines() if line.startswith("SURVIVED")]
        numbered = [(number, each) for number, each in numbered if any(line.endswith(each.name) for line in survivors)]
    print(f"{len(numbered)} mutants with --seed {sample.seed}.", flush=True)
    os.environ.update(TRITON_INTERPRET="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    for module in ("torch", "triton", "hypothesis", "pydantic"):  # once, for every child
        importlib.import_module(module)
    runs = [(each, ["--seed", str(sample.seed + number), *options.fuzz]) for number, each in [(0, None), *numbered]]
    tally = Counter[str]()
    for mutant, outcome, detail, seconds in verdicts(runs, options.jobs):
        if mutant is None:
            if outcome != "SURVIVED":
                sys.exit(f"The run is not clean with no mutant: {detail}")
            print(f"With no mutant, the run is clean. {detail}", flush=True)
            continue
        tally[outcome] += 1
        print(f"{outcome:<9}{seconds:3.0f} s  {mutant.kind:<11}{mutant.name}", flush=True)
        if outcome != "killed":
            print(f"{'':<16}{detail}", flush=True)
    print(
        f"{tally['killed']} killed and {tally['SURVIVED']} survived; {tally['broken']} ran no case, and do not count."
    )
    print("Some survivors change no behaviour. Read each before you give a score.")


def main() -> None:
    options = _options()
    try:
        sample = _sample(options)
        for mutant in sample.mutants:
            mutant.source()  # A stale sample is refused before anything runs.
    except (OSError, ValueError) as error:
        sys.exit(f"mutate.py: {error}")
    if options.write:
        sample.write(options.write)
        print(f"Wrote {len(sample.mutants)} mutants with --seed {sample.seed}.")
    else:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the runs are stopped too
        _score(sample, options)


if __name__ == "__main__":
    main()
