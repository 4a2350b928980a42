"""A finding is never lost and an exit status never lies, whatever happens to the output or the process."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from kvcanary import cli
from kvcanary.strategies import Lengths, load_case, prefix_extend_lengths, save_case
from kvcanary.strategies._fuzz.campaign import Campaign
from kvcanary.strategies._fuzz.suite import Property, Suite, WorkerConfig

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these tests use fork, signals and /dev/full")

# One server imports torch, and forks a command for each line that it is given.
SERVER = """
import json, os, signal, sys, time
import kvcanary.cli._findings
from kvcanary import cli
from kvcanary.strategies import prefix_extend_lengths
from kvcanary.strategies._fuzz import suite

def check(case, device):
    if sum(case.prefix_lens) > 40:
        exec(bug)

plans = suite.Property("plans", prefix_extend_lengths, check, 1)
kvcanary.strategies.campaigns.own_suite = lambda *_: suite.Suite([plans], "a stand-in", ["the moon"], patience=2)
for line in sys.stdin:
    folder, arguments, before, bug = json.loads(line)
    if not (child := os.fork()):
        os.chdir(folder)
        for descriptor, name in ((1, "out"), (2, "err")):
            os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), descriptor)
        exec(before)
        sys.exit(cli.main(arguments))
    print(child, flush=True)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""
FAILS = "assert False, 'too long \\u2014 \\x1b[2J'"
CLOSED_PIPE = "reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 1)"
FULL_DISK = "os.dup2(os.open('/dev/full', os.O_WRONLY), 1)"


@pytest.fixture(scope="module")
def server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen([sys.executable, "-c", SERVER], env=environment, **pipes) as process:
        yield process


class Command:
    def __init__(self, server, folder, bug, before="", arguments="fuzz --seconds 60 -n 2 --seed 1 --device cpu"):
        self.server, self.folder = server, folder
        print(json.dumps([str(folder), arguments.split(), before, bug]), file=server.stdin, flush=True)
        self.pid = int(server.stdout.readline())

    def status(self):
        return int(self.server.stdout.readline())

    def saved(self):
        return [load_case(path) for path in self.folder.glob("kvcanary-findings/*.json")]

    def text(self, name="out"):
        return (self.folder / name).read_text()


@pytest.fixture
def command(server, tmp_path):
    return lambda *arguments, **options: Command(server, tmp_path, *arguments, **options)


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


@pytest.mark.parametrize(
    "before", ["", CLOSED_PIPE, FULL_DISK, "sys.stdout.reconfigure(encoding='ascii'); os.environ['COLUMNS'] = '10'"]
)
def test_a_finding_is_saved_once_and_exits_1_whatever_the_output(command, before):
    run = command(FAILS, before)
    assert run.status() == 1
    assert [sum(case.prefix_lens) for case in run.saved()] == [41]
    assert "Traceback" not in run.text("err")
    if "dup2" not in before:
        assert "too long " in run.text()
        assert "\x1b" not in run.text()
        assert run.text().endswith("Not reached: the moon.\n")


@pytest.mark.parametrize(("before", "status"), [("", 0), (CLOSED_PIPE, 0), (FULL_DISK, 2)])
def test_a_pass_is_never_a_finding(command, before, status):
    assert command("", before, "fuzz --seconds 0.1 -n 1 --device cpu").status() == status


def test_a_finding_is_saved_elsewhere_if_its_folder_has_gone(command, tmp_path):
    run = command(f"open('kvcanary-findings', 'a').close(); {FAILS}", "import tempfile; tempfile.tempdir = folder")
    assert run.status() == 1
    path = run.text().split("kvcanary replay ")[1].splitlines()[0]
    assert sum(load_case(path).prefix_lens) == 41


@pytest.mark.parametrize(
    ("bug", "text"),
    [("os.kill(os.getpid(), signal.SIGKILL)", "killed by SIGKILL"), ("os._exit(0)", "exited with status 0")],
)
def test_a_case_that_kills_its_worker_is_a_finding_and_is_shrunk(command, bug, text):
    run = command(bug)
    assert run.status() == 1
    assert [sum(case.prefix_lens) for case in run.saved()] == [41]
    assert text in run.text()


@pytest.mark.slow
def test_a_hang_is_a_finding(command):
    run = command("time.sleep(600)")
    assert run.status() == 1
    assert "did not finish this case in 2 s" in run.text()
    assert len(run.saved()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
@pytest.mark.parametrize("found", [False, True])
def test_a_signal_ends_the_workers_and_loses_nothing(command, number, found):
    bug = "open('busy', 'a').close(); time.sleep(1)" + f"; {FAILS}" * found
    run = command(bug, "[signal.signal(*each) for each in ((1, signal.SIG_DFL), (2, signal.default_int_handler))]")
    until(run.saved if found else (run.folder / "busy").exists)
    workers = psutil.Process(run.pid).children()
    os.kill(run.pid, number)
    assert run.status() == (-number if number == signal.SIGKILL else 1 if found else 128 + number)
    assert bool(run.saved()) == found
    assert workers
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(workers, timeout=3)[1])


def test_a_crash_of_kvcanary_itself_is_no_finding(monkeypatch, tmp_path, capsys):
    save_case(Lengths(()), tmp_path / "case.json")
    monkeypatch.setattr(Campaign, "run", lambda *arguments: {}["gone"])
    assert cli.main(["replay", str(tmp_path / "case.json")]) == 2
    assert "KeyError" in capsys.readouterr().err


def test_a_campaign_may_go_on_and_groups_failures_by_their_cause():
    def check(case, device):
        assert max(case.prefix_lens, default=0) < 100
        assert max(case.extend_seq_lens, default=0) < 50, "a text that varies: " + repr(case)
        return ["the moon"]

    wide = Lengths(((7, 7),) * 40 + ((0, 300),))
    plans = Property("plans", prefix_extend_lengths, check, 1, planned=lambda random, device: [wide])
    suite = Suite([plans], "a stand-in", ["the moon", "the sun"], goes_on=True)
    campaign = Campaign(lambda job, device: suite, WorkerConfig(None, 0, "cpu", cases=200))
    campaign.run()
    assert sorted(failure.trial.case().pairs for failure in campaign.results.failures) == [((0, 50),), ((100, 0),)]
    assert campaign.results.not_reached == ["the sun"]
