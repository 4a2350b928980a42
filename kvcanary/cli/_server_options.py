"""The options of `fuzz --server` and `replay --server`."""

import argparse
from pathlib import Path

from . import _targets
from ._numbers import positive_count, positive_seconds

_DEFAULTS = {"patience": 60.0, "startup": 1800.0, "shrink": 60.0, "tries": 5, "option": [], "json": False}
_OF_WORKERS = {"device": "--device", "n": "-n", "tx": "--tx", "known": "--known"}


def split(arguments: list[str]) -> tuple[list[str], list[str] | None]:
    """kvcanary's own arguments, and the server's command. argparse would take that for more files to replay."""
    if "--" not in arguments or arguments[0] not in ("fuzz", "replay"):
        return arguments, None
    own, command = arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 :]
    is_for_a_server = own[0] == "fuzz" or any(each.partition("=")[0] == "--server" for each in own)
    return (own, command) if is_for_a_server else (arguments, None)


def _seconds_or_none(text: str) -> float:
    return 0.0 if text == "0" else positive_seconds(text)


def _add_shared(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group(
        "a live server", "End with `-- COMMAND`, such as `-- vllm serve MODEL`, to have the server started and stopped."
    )
    add = group.add_argument
    add("--server", metavar="URL", help="vLLM or SGLang, such as http://127.0.0.1:8000; its key is in KVCANARY_API_KEY")
    add("--option", action="append", metavar="NAME=VALUE", help="for the command, as in `kvcanary run`")
    add(
        "--startup",
        type=positive_seconds,
        metavar="N",
        help="seconds that the command may take to serve (default: 1800)",
    )
    add("--patience", type=positive_seconds, metavar="N", help="seconds with no token that make a hang (default: 60)")
    add("--json", action="store_true", default=None, help="print the verdict as one JSON object")
    return group


def add_for_fuzz(parser: argparse.ArgumentParser) -> None:
    text = "seconds to shrink a finding, and as many to confirm it; 0 does neither (default: 60)"
    _add_shared(parser).add_argument("--shrink", type=_seconds_or_none, metavar="N", help=text)


def add_for_replay(parser: argparse.ArgumentParser) -> None:
    add = _add_shared(parser).add_argument
    add("--tries", type=positive_count, metavar="N", help="how many times to send each case (default: 5)")
    add(
        "--script",
        type=Path,
        metavar="FILE",
        help="send nothing, but write the case as a script that needs no kvcanary",
    )


def is_chosen(options: argparse.Namespace) -> bool:
    """If so, this fills in the defaults. Raises ValueError for options that do not go together."""
    given = [f"--{name}" for name in _DEFAULTS if getattr(options, name, None) is not None]
    has_script = getattr(options, "script", None) is not None
    if options.server is None:
        if given or options.server_command is not None:
            raise ValueError(f"kv-canary: {given[0] if given else 'a command after --'} needs --server URL")
        if not has_script:
            return False
    elif has_script:
        raise ValueError("kv-canary: --script sends nothing, so it takes no --server; give the URL to the script")
    others = [flag for name, flag in _OF_WORKERS.items() if getattr(options, name, None) not in (None, [])]
    if other := _targets.chosen(options)[0] or next(iter(others), None):
        raise ValueError(f"kv-canary: {other} does not go with {'--script' if has_script else '--server'}")
    if options.server_command == []:
        raise ValueError("kv-canary: give the server's command after --, as in: -- vllm serve MODEL")
    for flag in ("--option", "--startup"):
        if flag in given and options.server_command is None:
            raise ValueError(f"kv-canary: {flag} is for a server that kvcanary starts: give its command after --")
    for name, default in _DEFAULTS.items():
        if getattr(options, name, None) is None:
            setattr(options, name, default)
    return True
