"""`kvcanary replay`: run saved cases again."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from . import _server_options, _targets
from ._process import printable, signals_interrupt

HELP = "run saved cases again"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="a finding, a file from save_case, or a folder of them"
    )
    _targets.add_arguments(parser)
    _server_options.add_for_replay(parser)


def run(options: argparse.Namespace) -> int:
    if _server_options.is_chosen(options):
        from . import _server

        return _server.write_script(options) if options.script else _server.replay(options)
    # A worker outlives a case that crashes or hangs. A caller that has torch already, such as a test or a debugger,
    # wants the case in its own process.
    seats = _targets.local_seats(options.device, 0 if "torch" in sys.modules else 1)
    from ._drawing import brief
    from ._findings import show
    from ._saved import read_all, replay

    files, verdicts = read_all(options.paths, list(_targets.given(options))), Counter[str]()
    for saved in files:
        if len(files) > 1:
            print(printable(f"\n== {saved.path}"))
        try:
            with signals_interrupt():
                results = replay(saved, options, seats)
        except ValueError as error:
            print(printable(str(error)), file=sys.stderr)
            verdicts["no verdict"] += 1
            continue
        except KeyboardInterrupt:
            if verdicts["failed"]:  # a finding outranks the signal
                break
            raise
        print(printable(f"Replayed on {'; '.join(results.ran_on)}."))
        if earlier := len(saved.trials) - 1:
            print(f"The file has {earlier} earlier {'case' if earlier == 1 else 'cases'}, which ran first.")
        for failure in results.failures:
            show(failure)
        if not results.failures:
            print(f"{brief(saved.trials[-1].case())}\nPassed: {saved.trials[-1].property_name}.")
        verdicts["failed" if results.failures else "passed"] += 1
    if len(files) > 1:
        unjudged = len(files) - verdicts["failed"] - verdicts["passed"]
        print(f"\nOf {len(files)} files, {verdicts['failed']} failed, {verdicts['passed']} passed", end="")
        print(f", and {unjudged} had no verdict." if unjudged else ".")
    if verdicts["failed"]:
        return 1
    return 2 if verdicts["no verdict"] else 0
