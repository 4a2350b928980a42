"""`kvcanary run`: run a command with the switch on, and give one verdict over all its workers."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..serving import board, settings
from ..serving.herald import describe
from ._process import printable

HELP = "run an engine, or its tests, with every worker's KV cache guarded"
_STARTUP = Path(__file__).parents[1] / "integrations" / "startup"
_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--mode",
        choices=settings.MODES,
        help="log (the default) reports, raise stops the engine, abort fails the victims",
    )
    add("--option", action="append", default=[], metavar="NAME=VALUE", help="one of Canary's options, or exit_audit")
    add("--events", type=Path, metavar="FILE", help="append JSON lines here: attached, violation and stats")
    add("program", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="such as: vllm serve MODEL")


def _switch(options: argparse.Namespace) -> dict[str, str]:
    """The flags add to the variables, and override them."""
    given = os.environ.get(settings.MODE, "").strip().lower()
    pairs = [*os.environ.get(settings.OPTIONS, "").split(","), *options.option]
    variables = {settings.MODE: options.mode or (given if given in settings.MODES else "log")}
    variables[settings.OPTIONS] = ",".join(filter(None, pairs))
    settings.parse_options(variables[settings.OPTIONS].split(","))
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    if events := options.events or os.environ.get(settings.EVENTS):
        try:
            open(events, "ab").close()
        except OSError as error:
            raise ValueError(
                f"kv-canary: the events file {str(events)!r} cannot be written: {error.strerror}"
            ) from None
        variables[settings.EVENTS] = os.path.abspath(events)
    return variables


@contextmanager
def _forwarding_signals(children: list[subprocess.Popen[bytes]]) -> Iterator[None]:
    def forward(number: int, frame: object) -> None:
        # A terminal's own keys signal the whole foreground group, and a second Ctrl-C makes a server quit uncleanly.
        if number in (signal.SIGINT, getattr(signal, "SIGQUIT", None)) and _in_the_foreground():
            return
        if not children:
            raise KeyboardInterrupt
        children[0].send_signal(number)

    numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
    before = {each: signal.signal(each, forward) for each in numbers if signal.getsignal(each) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _in_the_foreground() -> bool:
    with suppress(OSError, AttributeError), open("/dev/tty", "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def run(options: argparse.Namespace) -> int:
    command = options.program[options.program[:1] == ["--"] :]
    if not command:
        raise ValueError("kv-canary: give a command to run, as in: kvcanary run -- vllm serve MODEL")
    variables, children = _switch(options), list[subprocess.Popen[bytes]]()
    with (
        tempfile.TemporaryDirectory(prefix="kvcanary-", ignore_cleanup_errors=True) as folder,
        _forwarding_signals(children),
    ):
        try:
            children.append(subprocess.Popen(command, env=os.environ | variables | {board.VARIABLE: folder}))
        except OSError as error:
            raise ValueError(f"kv-canary: cannot run {command[0]!r}: {error.strerror}") from None
        status = children[0].wait()
        lines, verdict = _summarise(board.statuses(Path(folder)), status if status >= 0 else 128 - status)
        print(printable("\n".join(lines)), file=sys.stderr)  # the command's own output stays as it is
    return verdict


def _summarise(workers: list[dict[str, Any]], status: int) -> tuple[list[str], int]:
    attached = [each for each in workers if each["attached"]]
    totals, reasons = Counter[str](), Counter[str]()
    for each in workers:
        totals.update(each["stats"])
        reasons.update(each["reasons"])
    totals["violations_found"] = found = max(totals["violations_found"], reasons.total())
    lines = [f"kv-canary: {len(attached)} worker{'s' * (len(attached) != 1)} attached: {describe(totals)}"]
    lines += [f"  {each['worker']}: {text}" for each in workers for text in each["violations"]][:10]
    lines += [
        f"  not checked: {text}" for text in dict.fromkeys(text for each in workers for text in each["not_covered"])
    ]
    lines += (
        failures := [f"  {each['worker']} was not guarded: {each['failure']}" for each in workers if each["failure"]]
    )
    if found:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
        return [*lines, f"kv-canary: FOUND {counts or f'{found:,} violations'}."], 1
    if not attached:
        gap = "nothing attached. The command ran no vLLM, SGLang or transformers engine that loaded kvcanary"
    elif not totals["tokens_written"]:
        gap = "no step was checked"
    elif failures:
        gap = "a worker was not guarded"
    else:
        return [*lines, "kv-canary: clean."], status
    return [*lines, f"kv-canary: no verdict: {gap}." + f" The command's status was {status}." * bool(status)], 2
