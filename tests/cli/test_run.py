"""`kvcanary run`, around programs that stand in for an engine's workers."""

import json
import signal
import subprocess
import sys

import pytest

from kvcanary import cli

WORKER = """
import sys
from kvcanary.serving import herald, settings
worker = herald.Herald(settings.from_environment(), "toy", "rank 0")
"""
ATTACHES = WORKER + "worker.attached(['KV'], ['drafts'])\n"
CHECKS = ATTACHES + "worker.counted({'steps': 3, 'tokens_written': 7}, True)\n"
FINDS = CHECKS + "from kvcanary import Reason, Violation; worker.found(Violation(reason=Reason.FREED, step=2))\n"


def run(program, *flags):
    return cli.main(["run", *flags, "--", sys.executable, "-c", program])


@pytest.mark.parametrize(
    ("program", "status", "last_line"),
    [
        (CHECKS, 0, "clean."),
        (CHECKS + "sys.exit(7)", 7, "clean."),
        (CHECKS + "import os; os.kill(os.getpid(), 9)", 137, "clean."),
        (FINDS + "import os; os.kill(os.getpid(), 9)", 1, "FOUND 1 FREED."),
        ("pass", 2, "nothing attached"),
        ("raise SystemExit(5)", 2, "The command's status was 5."),
        (ATTACHES, 2, "no step was checked"),
        (CHECKS + WORKER + "worker.failed('it broke')", 2, "a worker was not guarded"),
    ],
    ids=range(8),
)
def test_the_verdict(program, status, last_line, capfd):
    assert run(program) == status
    assert last_line in capfd.readouterr().err.splitlines()[-1]


def test_workers_are_summed_and_output_passes_through(capfd, tmp_path):
    assert run(CHECKS * 2 + "print('its own output')", "--mode", "abort", "--events", str(tmp_path / "events")) == 0
    out, err = capfd.readouterr()
    assert out == "its own output\n"
    assert "2 workers attached: 6 steps, 14 new tokens" in err
    assert "not checked: drafts" in err
    events = [json.loads(line) for line in (tmp_path / "events").read_text().splitlines()]
    assert [(each["event"], each["mode"]) for each in events] == [("attached", "abort"), ("stats", "abort")] * 2


@pytest.mark.parametrize(
    ("flags", "text"),
    [(["--option", "posion=1"], "no option 'posion'"), (["--events", "missing/events"], "cannot be written")],
)
def test_bad_use_starts_nothing(flags, text, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("print('started')", *flags) == 2
    out, err = capfd.readouterr()
    assert (out, text in err) == ("", True)


@pytest.mark.parametrize(("command", "text"), [([], "give a command"), (["--", "no-such-engine"], "cannot run")])
def test_a_missing_command(command, text, capfd):
    assert cli.main(["run", *command]) == 2
    assert text in capfd.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_command_and_the_summary_still_comes(number):
    program = CHECKS + f"import signal, time; signal.signal({number:d}, lambda *_: sys.exit(3)); print(flush=True)\n"
    # Python runs no handler for a signal that comes just before a blocking call, until that call returns.
    program += "for _ in range(1200): time.sleep(0.1)"
    command = [sys.executable, "-m", "kvcanary", "run", "--", sys.executable, "-c", program]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == 3
        assert process.stderr.read().endswith(b"kv-canary: clean.\n")
