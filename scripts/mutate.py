"""Scores the fuzzer: `python scripts/mutate.py [--mutants N] [--seed S] [-- OPTIONS OF kvcanary fuzz]`.

Each mutant of the kernels gets a copy of the package and one default `kvcanary fuzz` on the CPU, which is stopped at
its first saved finding. Those runs use every core, so they take turns, and the machine should be otherwise idle.
"""

import argparse
import importlib
import multiprocessing
import os
import resource
import secrets
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from mutants import KERNELS, Mutant, sample

ROOT = KERNELS.parents[1]


def _fuzz(folder: Path, arguments: list[str]) -> None:
    """In a child process. Its workers end with it."""
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(output, stream)
    cli = importlib.import_module("kvcanary.cli")
    assert Path(cli.__file__).is_relative_to(folder)
    sys.exit(cli.main(["fuzz", "--device", "cpu", "--output", str(folder / "found"), *arguments]))


def verdict(mutant: Mutant | None, arguments: list[str]) -> tuple[str, str]:
    """With the property that found it, or else the run's last line. "broken" is a mutant under which no case ran."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        for source, target in (("kvcanary", "kvcanary"), ("strategies", "kvcanary/strategies")):
            shutil.copytree(ROOT / source, folder / target)
        if mutant:
            (folder / "kvcanary" / "kernels" / mutant.file).write_text(mutant.source())
        (run := multiprocessing.get_context("fork").Process(target=_fuzz, args=(folder, arguments))).start()
        while run.is_alive() and not any(folder.glob("found/*.json")):
            run.join(0.05)
        run.kill()
        run.join()
        if found := next(folder.glob("found/*.json"), None):
            return "killed", found.name.rpartition("-")[0]
        return "SURVIVED" if run.exitcode == 0 else "broken", (folder / "output").read_text().splitlines()[-1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mutants", type=int, default=120)
    parser.add_argument("--seed", type=int, help="of the sample and of the runs (default: a fresh one)")
    parser.add_argument("--only", type=Path, help="run just the mutants that this earlier output lists as surviving")
    parser.add_argument("fuzz", nargs="*", help="options for kvcanary fuzz, after --")
    options = parser.parse_args()
    seed = secrets.randbits(32) if options.seed is None else options.seed
    os.environ.update(TRITON_INTERPRET="1", OMP_NUM_THREADS="1")
    for module in ("torch", "triton", "hypothesis"):  # once, for every child
        importlib.import_module(module)
    mutants = list(enumerate(sample(options.mutants, str(seed)), 1))
    if options.only:
        earlier = [line for line in options.only.read_text().splitlines() if line.startswith("SURVIVED")]
        mutants = [each for each in mutants if any(line.endswith(each[1].name) for line in earlier)]
    print(f"{len(mutants)} mutants with --seed {seed}.", flush=True)
    if (clean := verdict(None, ["--seed", str(seed), *options.fuzz]))[0] != "SURVIVED":
        sys.exit(f"The run is not clean with no mutant: {clean[1]}")
    print(f"With no mutant, the run is clean. {clean[1]}", flush=True)
    tally = Counter[str]()
    for number, mutant in mutants:
        began = time.monotonic()
        outcome, detail = verdict(mutant, ["--seed", str(seed + number), *options.fuzz])
        tally[outcome] += 1
        print(f"{outcome:<9}{time.monotonic() - began:3.0f} s  {mutant.kind:<11}{mutant.name}", flush=True)
        if outcome != "killed" and detail != clean[1]:
            print(f"{'':<16}{detail}", flush=True)
    print(
        f"{tally['killed']} killed and {tally['SURVIVED']} survived; {tally['broken']} ran no case, and do not count."
    )
    print("Some survivors change no behaviour. Read each before you give a score.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
