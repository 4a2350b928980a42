"""`kvcanary run`, around programs that stand in for an engine's workers."""

import json
import os
import pty
import signal
import subprocess
import sys
import time

import pytest

from kvcanary import cli

WORKER = """
import sys
from types import SimpleNamespace
from kvcanary.serving import reporter, settings, status_files
worker = reporter.Reporter(settings.from_environment(), "toy", "rank 0")
"""
ATTACHES = WORKER + "worker.attached(SimpleNamespace(covered=['KV'], not_covered=['drafts'], rank=0, ranks=1))\n"
CHECKS = ATTACHES + "worker.counted({'steps': 3, 'tokens_written': 7}, True)\n"
FINDING = "from kvcanary import Reason, Violation; worker.found(Violation(reason=Reason.FREED, step=2))\n"
FINDS = CHECKS + FINDING
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
NO_DESCRIPTORS = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (3, 1024))\n"
DESCRIPTORS_AGAIN = "resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))\n"
COUNTS_AGAIN = "worker.counted({'steps': 4, 'tokens_written': 8}, True)\n"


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
        (WORKER + "worker.failed('cannot check this')", 2, "a worker was not guarded: cannot check this."),
        (CHECKS.replace("ranks=1", "ranks=2"), 2, "only 1 of an engine's 2 ranks"),
        (CHECKS.replace("ranks=1", "ranks=2") + CHECKS.replace("rank=0, ranks=1", "rank=1, ranks=2"), 0, "clean."),
        (CHECKS + "worker.counted({'tokens_written': 7}, True, {status_files.UNSETTLED_SUSPECTS: 1})", 2, "differed"),
        (CHECKS + "worker.counted({'tokens_written': 7}, True, {status_files.ABANDONED_SUSPECTS: 1})", 2, "differed"),
        (CHECKS + "worker.counted({'tokens_written': 7}, True, {status_files.NOISY_SUSPECTS: 1})", 2, "differed"),
        (ATTACHES, 2, "no step was checked"),
        (CHECKS + WORKER + "worker.failed('it broke')", 2, "a worker was not guarded"),
        (CHECKS + WORKER, 2, "a worker was not guarded"),
        (CHECKS + FULL_DISK + FINDING, 2, "could not write its status"),
        (CHECKS + NO_DESCRIPTORS + COUNTS_AGAIN, 2, "could not write its status"),
        (CHECKS + NO_DESCRIPTORS + COUNTS_AGAIN + DESCRIPTORS_AGAIN + COUNTS_AGAIN, 0, "clean."),
    ],
    ids=range(18),
)
def test_the_verdict(program, status, last_line, capfd):
    assert run(program) == status
    assert last_line in capfd.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("ending", ["os._exit(0)", "worker.closed(); sys.exit()"])
def test_a_forked_child_is_a_worker_of_its_own(ending, capfd):
    child = "worker.counted({'steps': 4, 'tokens_written': 9}, True); " + FINDING.strip()
    assert run(CHECKS + f"import os\nif not os.fork(): {child}; {ending}\nos.wait(); worker.closed()") == 1
    assert "2 workers attached: 4 steps, 9 new tokens" in capfd.readouterr().err


def test_a_fork_that_never_serves_is_no_worker(capfd):
    child = "worker.counted({'steps': 3, 'tokens_written': 7}, True); worker.closed(); sys.exit()"
    assert run(CHECKS + f"import os\nif not os.fork(): {child}\nos.wait()") == 0
    assert "1 worker attached: 3 steps" in capfd.readouterr().err


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user")
@pytest.mark.parametrize("rest", ["", ATTACHES], ids=["the same worker", "a new one"])
def test_a_finding_after_a_change_of_user(rest):
    loads = "import os; from kvcanary import Reason, Violation\n"
    assert run(loads + CHECKS + "os.umask(0o77); os.setuid(65534)\n" + rest + FINDING) == 1


def test_an_engine_that_starts_with_no_canary_beside_a_guarded_one(tmp_path, capfd):
    (module := tmp_path / "vllm/v1/worker/worker_base.py").parent.mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").touch()
    module.write_text("class WorkerWrapperBase:\n    def init_device(self): pass")
    imports = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from vllm.v1.worker.worker_base import *\n"
    starts, spawn = imports + "WorkerWrapperBase().init_device()\n", "import subprocess; subprocess.run({!r})".format
    assert run(starts + CHECKS.replace('"toy"', '"vllm 1"') + spawn([sys.executable, "-c", imports])) == 0
    assert run(starts + CHECKS) == 2
    assert run(CHECKS + spawn([sys.executable, "-c", starts])) == 2
    assert "ran vllm with no canary" in capfd.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what a process has loaded")
@pytest.mark.parametrize(
    ("prefix", "status"), [([], 0), (["env", "PYTHONPATH=."], 0), (["env", "-i"], 2)], ids=["plain", "path", "bare"]
)
def test_a_process_that_loads_an_engines_libraries_must_have_been_reached(prefix, status, tmp_path):
    (tmp_path / "tokenizers").mkdir()
    libraries = [str(tmp_path / name) for name in ("libtorch.so", "tokenizers/tokenizers.so")]
    loads = f"import numpy, time; held = [numpy.memmap(each, mode='w+', shape=1) for each in {libraries}]"
    command = [*prefix, sys.executable, "-c", loads + "; time.sleep(1.5)"]
    assert run(CHECKS + f"import subprocess; subprocess.run({command!r}, check=True)") == status


def test_a_named_pipe_gets_every_event_and_never_holds_a_worker_up(tmp_path, capfd):
    os.mkfifo(pipe := tmp_path / "events")
    assert run(CHECKS, "--events", str(pipe)) == 2
    assert "cannot be written" in capfd.readouterr().err  # it has no reader
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        floods = "for n in range(150): worker.does_not_check(str(n) * 9)\n"
        assert run(CHECKS + floods + FINDING, "--events", str(pipe)) == 1
        assert [json.loads(reader.readline())["event"] for _ in range(2)] == ["attached", "stats"]
    assert "cannot write what rank 0" in capfd.readouterr().err


def test_the_summary_says_what_was_recomputed_and_why_the_rest_was_not(capfd):
    totals = {"requests_recomputed": 2, "tokens_recomputed": 1500, "tokens_not_recomputed": 40}
    assert run(ATTACHES + f"worker.counted({totals}, True, {{'with beams': 3}})") == 0
    err = capfd.readouterr().err
    assert "recomputed: 2 requests, 1,500 tokens\n  not recomputed: 3 requests, 40 tokens (3 with beams)" in err


def test_a_fault_that_lasts_is_shown_once_and_counted(capfd):
    assert run(FINDS + FINDING * 6 + "worker.closed()") == 1
    err = capfd.readouterr().err
    assert (err.count("Likely cause"), err.splitlines()[-1]) == (1, "kv-canary: FOUND 7 FREED.")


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


def test_a_mistyped_mode_starts_nothing(capfd, monkeypatch):
    monkeypatch.setenv("KVCANARY", "rasie")
    assert run("print('started')") == 2
    out, err = capfd.readouterr()
    assert (out, "got 'rasie'" in err) == ("", True)


@pytest.mark.parametrize(
    ("rest", "status"), [("time.sleep(0.3)\n" + FINDING, 1), ("os.read(pipe, 1)", 2)], ids=range(2)
)
def test_a_worker_that_outlives_the_command(rest, status, monkeypatch):
    """The second also needs the descriptor that it inherits."""
    monkeypatch.setattr("kvcanary.cli._run._STRAGGLERS_SECONDS", 60 if status == 1 else 0.2)
    pipe, end = os.pipe()
    os.set_inheritable(pipe, True)
    forks = f"import os, time; pipe = {pipe}; wait, go = os.pipe()\nif os.fork(): os.read(wait, 1), os._exit(0)\n"
    assert run(forks + CHECKS + "os.write(go, b'.')\n" + rest) == status
    os.close(pipe), os.close(end)


def test_the_commands_status_is_kept_under_a_parent_that_ignores_its_children():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert (run(CHECKS + "sys.exit(7)"), signal.getsignal(signal.SIGCHLD)) == (7, signal.SIG_IGN)
    finally:
        signal.signal(signal.SIGCHLD, before)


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


def test_being_stopped_and_continued_sends_the_command_no_signal():
    program = CHECKS + "print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-m", "kvcanary", "run", "--", sys.executable, "-c", program]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        process.stdout.readline()
        for number in [signal.SIGSTOP, signal.SIGCONT] * 20:
            process.send_signal(number)
            time.sleep(0.07)
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors.endswith(b"kv-canary: clean.\n")) == (0, True), errors


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says who sent a signal")
@pytest.mark.parametrize("sender", ["keyboard", "program"])
def test_in_a_terminal_an_interrupt_reaches_the_command_once(sender):
    program = CHECKS + "import signal, time; got = []; signal.signal(signal.SIGINT, lambda *_: got.append(1))\n"
    program += "time.sleep(0.2); print('ready')\nfor _ in range(600): got or time.sleep(0.1)\n"
    program += "time.sleep(0.3); sys.exit(10 + len(got))"
    terminal, theirs = pty.openpty()
    command = ["setsid", "--ctty", sys.executable, "-m", "kvcanary", "run", "--", sys.executable, "-c", program]
    with (
        subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process,
        open(terminal, "rb") as lines,
    ):
        os.close(theirs)
        assert b"ready\r\n" in lines
        os.write(terminal, b"\x03") if sender == "keyboard" else process.send_signal(signal.SIGINT)
        assert process.wait(90) == 11
