"""The command line, one module a command. Nothing else in kvcanary prints.

Each command has `HELP`, `add_arguments(parser)` and `run(options)`, which returns the exit status or raises ValueError
for bad use. They import torch only once they run, so that `--help` is quick.
"""

import argparse
import sys
import traceback
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version

from . import _doctor, _faults, _fuzz, _replay, _run, _server_options
from ._process import Interrupted, sturdy_output

_COMMANDS = {"run": _run, "fuzz": _fuzz, "replay": _replay, "faults": _faults, "doctor": _doctor}


def _parser() -> argparse.ArgumentParser:
    # No abbreviations, which any new option could break.
    new_parser = partial(argparse.ArgumentParser, allow_abbrev=False)
    parser = new_parser(
        prog="kvcanary",
        description="Catch silent KV-cache corruption.",
        epilog="Exit 0 is clean, 1 a finding, and 2 bad use or no verdict.",
    )
    parser.add_argument("--version", action="version", version=f"kvcanary {version('kvcanary')}")
    commands = parser.add_subparsers(dest="command", required=True, parser_class=new_parser)  # type: ignore[call-overload]
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.HELP, description=command.HELP))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    own, server_command = _server_options.split(sys.argv[1:] if arguments is None else list(arguments))
    options = _parser().parse_args(own, argparse.Namespace(server_command=server_command))
    with sturdy_output() as output:
        try:
            status = _COMMANDS[options.command].run(options)
        except ValueError as error:
            print(error, file=sys.stderr)
            return 2
        except KeyboardInterrupt as interrupt:
            return Interrupted.status(interrupt)
        except (Exception, SystemExit):  # Python's own status would claim a finding, or for a target's exit none
            traceback.print_exc()
            return 2
        if output.lost is not None:
            print(f"kv-canary: the output could not be written: {output.lost}", file=sys.stderr)
            return status or 2
        return status
