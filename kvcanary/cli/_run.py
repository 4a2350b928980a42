"""`kvcanary run`: run a command with the switch on, and give one verdict over all its workers."""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from ..serving import settings, status_files
from ..serving.sinks import open_events
from ..serving.status_files import WorkerStatus
from ._process import printable
from ._reach import ProcessWatch
from ._summary import Summary

HELP = "run an engine, or its tests, with every worker's KV cache guarded"
_STARTUP = Path(__file__).parents[1] / "integrations" / "startup"
_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_STRAGGLERS_SECONDS = 5
_LOOK_SECONDS = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--mode",
        choices=settings.MODES,
        help="log (the default) reports, raise stops the engine, abort fails the victims",
    )
    add("--option", action="append", default=[], metavar="NAME=VALUE", help=f"one of: {', '.join(settings.SYNTAX)}")
    add("--events", type=Path, metavar="FILE", help="append JSON lines here: attached, violation and stats")
    add("program", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="such as: vllm serve MODEL")


def switch_variables(mode: str, pairs: list[str], events: Path | str | None) -> dict[str, str]:
    """Of two `pairs` for one option, the later wins."""
    variables = {settings.MODE: mode, settings.OPTIONS: ",".join(filter(None, pairs))}
    settings.parse_options(variables[settings.OPTIONS].split(","))
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    if events:
        variables[settings.EVENTS] = os.path.abspath(events)
    return variables


def _switch(options: argparse.Namespace) -> dict[str, str]:
    """The flags add to the variables, and override them."""
    pairs = [os.environ.get(settings.OPTIONS, ""), *options.option]
    events = options.events or os.environ.get(settings.EVENTS)
    return switch_variables(options.mode or settings.mode() or "log", pairs, events)


@contextmanager
def _forwarding_signals(children: list[subprocess.Popen[bytes]]) -> Iterator[None]:
    def forward(number: int, frame: object) -> None:
        if not children:
            raise KeyboardInterrupt
        children[0].send_signal(number)

    numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
    before = {each: signal.signal(each, forward) for each in numbers if signal.getsignal(each) != signal.SIG_IGN}
    if hasattr(signal, "SIGCHLD"):  # if our own parent ignores it, the command's status would be lost
        before[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _wait(child: subprocess.Popen[bytes], watch: ProcessWatch) -> int:
    """A terminal's keys have signalled the child too, and a second Ctrl-C makes a server quit uncleanly."""
    if sys.platform == "linux":  # which says who sent a signal, and what each process has loaded
        before = signal.pthread_sigmask(signal.SIG_BLOCK, keys := {signal.SIGINT, signal.SIGQUIT})
        looks_at = time.monotonic() + _LOOK_SECONDS
        while child.poll() is None:
            # Not `sigtimedwait`: if it is interrupted past its deadline, Python returns a made-up signal.
            if keys.isdisjoint(signal.sigpending()):
                time.sleep(0.05)
            elif (sent := signal.sigwaitinfo(keys)).si_code <= 0:  # by a process, and not the kernel
                child.send_signal(sent.si_signo)
            if time.monotonic() >= looks_at:
                watch.look()
                looks_at = time.monotonic() + _LOOK_SECONDS
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    status = child.wait()
    return status if status >= 0 else 128 - status


def _is_running(worker: WorkerStatus) -> bool:
    with suppress(psutil.NoSuchProcess):
        is_open_here = worker.host is None and not worker.closed
        return is_open_here and psutil.Process(worker.pid).status() != psutil.STATUS_ZOMBIE
    return False


def _last_statuses(folder: Path) -> list[WorkerStatus]:
    """A command may end just before its workers do."""
    deadline = time.monotonic() + _STRAGGLERS_SECONDS
    while any(map(_is_running, status_files.statuses(folder))) and time.monotonic() < deadline:
        time.sleep(0.05)
    workers = status_files.statuses(folder)
    for each in workers:
        if _is_running(each):
            each.failure = each.failure or "it is still running, and what it finds from now on is only logged"
        elif not each.attached:
            each.failure = each.failure or "it ended before the canary was attached"
    return workers


def run(options: argparse.Namespace) -> int:
    command = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not command:
        raise ValueError("kv-canary: give a command to run, as in: kvcanary run -- vllm serve MODEL")
    variables, children = _switch(options), list[subprocess.Popen[bytes]]()
    with ExitStack() as stack:
        if events := variables.get(settings.EVENTS):
            try:  # It stays open, so that the reader of a named pipe sees no end of file before the end.
                stack.callback(os.close, open_events(events))
            except OSError as error:
                raise ValueError(f"kv-canary: the events file {events!r} cannot be written: {error.strerror}") from None
        stack.callback(status_files.remove_folder, folder := status_files.new_folder())
        stack.enter_context(_forwarding_signals(children))
        watch = ProcessWatch(folder)
        try:
            environment = os.environ | variables | {status_files.VARIABLE: str(folder)}
            children.append(subprocess.Popen(command, env=environment, close_fds=False))
        except OSError as error:
            raise ValueError(f"kv-canary: cannot run {command[0]!r}: {error.strerror}") from None
        status = _wait(children[0], watch)
        workers = _last_statuses(folder)
        summary = Summary(
            workers=workers,
            unreached=watch.unreached(workers),
            is_stale=status_files.is_stale(folder),
            command_status=status,
        )
        print(printable("\n".join(summary.lines())), file=sys.stderr)  # the command's own output stays as it is
    return summary.exit_status
