"""`kvcanary replay`: run a saved case again."""

import argparse
import sys
from pathlib import Path

from . import _targets
from ._process import printable, signals_interrupt

HELP = "run a saved case again"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a finding, or a file from save_case")
    _targets.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    option, target = _targets.chosen(options)
    # A worker outlives a case that crashes or hangs. A caller that has torch already, such as a test or a debugger,
    # wants the case in its own process.
    seats = _targets.local_seats(options.device, 0 if "torch" in sys.modules else 1)
    from kvcanary.strategies.campaigns import CASE_TYPES, Campaign, Job, encode, read

    from ._drawing import brief
    from ._findings import show

    case, name = read(options.file)
    names = [name] if name else CASE_TYPES[type(case)]
    if not names:
        raise ValueError(f"kv-canary: a {type(case).__name__} runs in your own test: read it there with load_case")
    if (name := next((each for each in names if _targets.option_for(each) == option), None)) is None:
        needed = _targets.option_for(names[0])
        advice = f"name the code to run it on with {needed}" if needed else f"it takes no {option}"
        raise ValueError(f"kv-canary: this is a case of {names[0]!r}: {advice}")
    job = Job(0, 0, _targets.worker_device(options.device, seats), target, case=(name, encode(case)))
    campaign = Campaign(_targets.suite_maker(option), job, lambda results: None)
    with signals_interrupt():
        campaign.run(seats)
    results = campaign.results
    print(printable(f"Replayed on {'; '.join(results.ran_on)}."))
    for failure in results.failures:
        show(failure)
    if results.failures:
        return 1
    if results.errors:
        raise ValueError(printable(f"kv-canary: the worker failed: {results.errors[0]}"))
    print(f"{brief(case)}\nPassed: {name}.")
    return 0
