"""`kvcanary fuzz --server`, `kvcanary replay --server` and `kvcanary replay --script`."""

import argparse
import json
import shlex
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kvcanary.serving.traffic import PROPERTY, ServerTraffic
from kvcanary.strategies.campaigns import (
    LiveServer,
    ServerClient,
    ServerFinding,
    ServerResults,
    ServerSearch,
    script_for,
    without_the_key,
)

from ._findings import save_somewhere, show_unsaved
from ._numbers import counted
from ._process import Interrupted, printable, signals_interrupt
from ._saved import read_all
from ._server_process import ServerProcess
from ._server_verdict import ServerVerdict

_PROGRESS_SECONDS = 5


class _ServerRun:
    """From the server's start to the verdict. `fuzz` and `replay` differ only in what they send."""

    def __init__(self, options: argparse.Namespace, scratch: Path, output: Path | None = None) -> None:
        """A finding is saved in `output`, if that is given."""
        self._options, client, self._process = options, ServerClient(options.server), None
        if options.server_command:
            self._process = ServerProcess(options.server_command, options.option, scratch / "server.log")
        self.server = LiveServer(client, self._process, options.patience, options.startup)
        self.results = ServerResults()
        self.verdict = ServerVerdict(self.server, self._process, self.results)
        self.search = ServerSearch(self.server, self.results, self._on_change)
        self._saved: ServerTraffic | None = None
        self._output, self._files_from_before = output, set(output.glob("*.json") if output else ())
        self._shown_at = time.monotonic()

    def say(self, text: str) -> None:
        """With --json, the standard output has nothing but the verdict."""
        print(printable(text), file=sys.stderr if self._options.json else sys.stdout)

    def run(self, send: Callable[[], None], allows_refusals: bool) -> int:
        interrupt = None
        with signals_interrupt():
            try:
                try:
                    self._open()
                    send()
                    self._earn_the_verdict(allows_refusals)
                except ValueError as error:
                    self.verdict.why_none = str(error).removeprefix("kv-canary: ")
                finally:
                    if self._process:
                        self._process.stop()
            except KeyboardInterrupt as error:
                interrupt, self.verdict.why_none = error, "it was interrupted"
            except Exception as error:
                if not self.results.findings:
                    raise
                self.verdict.why_none = f"kvcanary failed: {error!r}"
        self._keep_the_log()
        if self._saved and not self.results.findings[0].file:
            show_unsaved(self._saved, PROPERTY)
        if self._options.json:
            print(json.dumps(self.verdict.to_dict(self._replay_command), indent=1))
        else:
            self.say("\n".join(self.verdict.lines(self._replay_command)))
        if self.results.findings:
            return 1
        return Interrupted.status(interrupt) if interrupt else 2 if self.verdict.why_none else 0

    def _open(self) -> None:
        if self._process:
            self.say(f"Starting the server. Its log is {self._process.log}, until the run ends.")
        self.server.open()
        self.verdict.is_open, self._shown_at = True, time.monotonic()
        self.say(self.verdict.describe_server())

    def _earn_the_verdict(self, allows_refusals: bool) -> None:
        if self.results.findings:
            return
        self.verdict.why_none = self.verdict.why_none or self.server.why_not_clean(allows_refusals)
        if self._process and not self.verdict.why_none:
            control = self.server.plant_a_fault(self._process)
            if failure := control.other_failure:
                self.results.findings.append(ServerFinding(control.traffic, failure))
                self._on_change()
                return
            self.verdict.found_control = control.is_found
            if not control.is_found:
                self.verdict.why_none = "the server did not report the control fault, so its checks may not work"

    def _on_change(self) -> None:
        if self._output and self.results.findings:
            self._save(self._output)
        elif (now := time.monotonic()) >= self._shown_at + _PROGRESS_SECONDS:
            self._shown_at = now
            self.say(
                f"{counted(self.results.cases.total(), 'case')}, {counted(self.server.tally.requests_sent, 'request')}"
            )

    def _save(self, folder: Path) -> None:
        """From the moment that it is found. Each simpler case replaces the file before it."""
        (finding,) = self.results.findings
        if finding.traffic == self._saved:
            return
        is_news = self._saved is None or len(self._saved.requests) != len(finding.traffic.requests)
        self._saved, before = finding.traffic, finding.file
        finding.file = save_somewhere(folder, finding.traffic, PROPERTY)
        if before and before != finding.file and before not in self._files_from_before:
            with suppress(OSError):
                before.unlink()
        if is_news:
            self.say(
                f"Found {', '.join(finding.failure.causes)} with {counted(len(finding.traffic.requests), 'request')}."
            )

    def _keep_the_log(self) -> None:
        if not (self._process and self._saved and (file := self.results.findings[0].file)):
            return
        with suppress(OSError):
            self._process.copy_log(file.with_suffix(".log"))
            self.verdict.log = file.with_suffix(".log")

    def _replay_command(self, file: Path) -> str:
        options = self._options
        flags = [each for pair in options.option for each in ("--option", pair)]
        command = ["--", *options.server_command] if options.server_command else []
        return without_the_key(
            shlex.join(["kvcanary", "replay", str(file), "--server", options.server, *flags, *command])
        )


def fuzz(options: argparse.Namespace, seed: int, seconds: float | None) -> int:
    def send() -> None:
        limits = [f"{seconds:g} s" if seconds else "", counted(options.cases, "case") if options.cases else ""]
        run.say(f"Fuzzing for {' or '.join(filter(None, limits))} with --seed {seed}.")
        run.search.search(seed, seconds, options.cases)
        if run.results.findings and options.shrink:
            run.say(f"Shrinking it for up to {options.shrink:g} s, and then confirming it.")
            run.search.investigate(run.results.findings[0], options.shrink)

    with tempfile.TemporaryDirectory(prefix="kvcanary-") as scratch:
        run = _ServerRun(options, Path(scratch), options.output)
        run.verdict.seed = seed
        return run.run(send, allows_refusals=True)


def _read_cases(options: argparse.Namespace) -> dict[Path, ServerTraffic]:
    cases = {}
    for saved in read_all(options.paths, ["--server"]):
        if len(saved.trials) > 1:
            raise ValueError(f"kv-canary: {saved.path}: a server's traffic has no earlier cases")
        cases[saved.path] = saved.trials[0].case()
    return cases


def replay(options: argparse.Namespace) -> int:
    cases = _read_cases(options)

    def send() -> None:
        for path, traffic in cases.items():
            if run.results.findings:  # what one case has damaged must not count against the next
                run.server.restart()
            run.say(f"Sending {path}, {counted(options.tries, 'time')}.")
            if not run.search.replay(traffic, path, options.tries):
                raise ValueError(f"the server no longer serves, so {path} was not sent")
            if not run.server.model.adapters and any(each.adapter is not None for each in traffic.requests):
                run.verdict.why_none = f"{path} uses an adapter, and the server has none"

    with tempfile.TemporaryDirectory(prefix="kvcanary-") as scratch:
        run = _ServerRun(options, Path(scratch))
        return run.run(send, allows_refusals=False)


def write_script(options: argparse.Namespace) -> int:
    (path, traffic), *others = _read_cases(options).items()
    if others:
        raise ValueError(f"kv-canary: --script writes one case, and was given {1 + len(others)}")
    if options.script.exists() and options.script.samefile(path):
        raise ValueError("kv-canary: --script would overwrite the case itself")
    try:
        options.script.write_text(script_for(traffic))
    except OSError as error:
        raise ValueError(f"kv-canary: cannot write {str(options.script)!r}: {error.strerror}") from None
    print(printable(f"To run it: {shlex.join(['python', str(options.script)])} URL"))
    return 0
