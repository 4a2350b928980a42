"""`kvcanary run`: run a command with the switch on, and give one verdict over all its workers."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..serving import settings, status_files
from ..serving.reporter import describe
from ._process import printable

HELP = "run an engine, or its tests, with every worker's KV cache guarded"
_STARTUP = Path(__file__).parents[1] / "integrations" / "startup"
_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_STRAGGLERS_SECONDS = 5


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
    pairs = [*os.environ.get(settings.OPTIONS, "").split(","), *options.option]
    variables = {settings.MODE: options.mode or settings.mode() or "log"}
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


def _wait(child: subprocess.Popen[bytes]) -> int:
    """A terminal's keys have signalled the child too, and a second Ctrl-C makes a server quit uncleanly."""
    if sys.platform == "linux":  # which says who sent a signal
        before = signal.pthread_sigmask(signal.SIG_BLOCK, keys := {signal.SIGINT, signal.SIGQUIT})
        while child.poll() is None:
            if (sent := signal.sigtimedwait(keys, 0.05)) and sent.si_code <= 0:  # by a process, and not the kernel
                child.send_signal(sent.si_signo)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return child.wait()


def _is_running(worker: dict[str, Any]) -> bool:
    with suppress(OSError):
        state = Path(f"/proc/{worker['pid']}/stat").read_bytes().rpartition(b")")[2].split()[0]
        return not worker["closed"] and state != b"Z"
    return False


def _last_statuses(folder: Path) -> list[dict[str, Any]]:
    """A command may end just before its workers do."""
    deadline = time.monotonic() + _STRAGGLERS_SECONDS
    while any(map(_is_running, status_files.statuses(folder))) and time.monotonic() < deadline:
        time.sleep(0.05)
    workers = status_files.statuses(folder)
    for each in workers:
        if _is_running(each):
            each["failure"] = each["failure"] or "it is still running, and what it finds from now on is only logged"
        elif not each["attached"]:
            each["failure"] = each["failure"] or "it ended before the canary was attached"
    return workers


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
            environment = os.environ | variables | {status_files.VARIABLE: folder}
            children.append(subprocess.Popen(command, env=environment, close_fds=False))
        except OSError as error:
            raise ValueError(f"kv-canary: cannot run {command[0]!r}: {error.strerror}") from None
        status, workers = _wait(children[0]), _last_statuses(Path(folder))
        lines, verdict = _summarise(
            workers, status if status >= 0 else 128 - status, status_files.is_stale(Path(folder))
        )
        print(printable("\n".join(lines)), file=sys.stderr)  # the command's own output stays as it is
    return verdict


def _summarise(workers: list[dict[str, Any]], status: int, is_stale: bool) -> tuple[list[str], int]:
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
    lines += [f"  {each['worker']} checked no step" for each in attached if not each["stats"].get("tokens_written")]
    lines += (
        failures := [f"  {each['worker']} was not guarded: {each['failure']}" for each in workers if each["failure"]]
    )
    if found:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
        return [*lines, f"kv-canary: FOUND {counts or f'{found:,} violations'}."], 1
    if is_stale:
        gap = "a worker could not write its status to the temporary folder, so its findings are only in its log"
    elif not attached:
        gap = "nothing attached. The command ran no vLLM, SGLang or transformers engine that loaded kvcanary"
    elif not totals["tokens_written"]:
        gap = "no step was checked"
    elif failures:
        gap = "a worker was not guarded"
    else:
        return [*lines, "kv-canary: clean."], status
    return [*lines, f"kv-canary: no verdict: {gap}." + f" The command's status was {status}." * bool(status)], 2
