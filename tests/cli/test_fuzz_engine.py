"""`kvcanary fuzz --engine` from end to end, on the example and on copies of it with a bug."""

import re
import shlex
import sys
from contextlib import chdir
from pathlib import Path

import psutil
import pytest
from engine import planted

from kvcanary import cli
from kvcanary.engine import Request, Sizing, Submit, Workload
from kvcanary.strategies import load_case, save_case
from kvcanary.strategies._engines import watching
from kvcanary.strategies._engines.configured import VllmWorkload
from kvcanary.strategies._fuzz import following, search


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with chdir(tmp_path):
        yield
    for name in [name for name in sys.modules if name.startswith(("planted_", "mine"))]:
        del sys.modules[name]


def mine(source):
    with open("mine.py", "w") as file:
        file.write(f"from engine.planted import Scheduler\n{source}")
    return "mine:Engine"


def fuzz(capsys, target, *options, status):
    assert cli.main(["fuzz", "--engine", target, "--seed", "1", "--device", "cpu", *(options or ("-n", "0"))]) == status
    return capsys.readouterr()


@pytest.fixture
def stop_after(monkeypatch):
    """Ends a search by its findings or its cases, so that a slow machine does not change what it finds."""

    def limit(findings=1, cases=1500):
        is_over = search.Search._is_over
        monkeypatch.setattr(search.Search, "_is_over", lambda self: len(self._reported) >= findings or is_over(self))
        return "-n", "0", "--cases", str(cases)

    return limit


def test_the_example_is_clean_and_its_glue_is_short(capsys, stop_after):
    output = fuzz(capsys, mine("Engine = Scheduler"), *stop_after(cases=100), status=0).out
    assert output.endswith(
        "Clean: 100 cases, no finding. This run is thin: some bugs take more cases to find. Try --cases 2000.\n"
        "Not reached: token check (give Batch expected_tokens), KV byte check (give Canary kv).\n"
    )
    glue = re.search(r"^class Scheduler.*?(?=^class )", planted.EXAMPLE, re.M | re.S)[0]
    assert len([line for line in glue.splitlines() if line]) < 25


# The one that is left out takes seconds to find. `planted.py` measures it.
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in planted.BUGS if name != "key_forgets_the_past_256"])
def test_a_planted_bug_is_found_shrunk_traced_to_its_function_and_replayed(name, capsys, stop_after, monkeypatch):
    monkeypatch.setattr(watching, "HANG_SECONDS", 0.5 if name == "preemption_never_ends" else 60)
    output = fuzz(capsys, planted.write(name, "."), *stop_after(), status=1).out
    named = re.findall(r" \S+:\d+ in (\w+): ", output, re.M)
    named += ", ".join(re.findall(r"^  before step.*?: (.*)", output, re.M)).split(", ")
    assert planted.BUGS[name].function in named
    command = shlex.split(re.search("To run it again: kvcanary (.*)", output)[1])
    assert len(load_case(command[1]).requests) <= 4
    assert cli.main(command) == 1
    assert cli.main([*command[:2], "--engine", mine("Engine = Scheduler")]) == 0


def test_it_goes_on_and_tells_two_bugs_apart(capsys, stop_after):
    source = planted.BUGS["key_has_no_salt"].source().replace("token == self.eos or ", "")
    output = fuzz(capsys, mine(f"{source}\nEngine = Scheduler"), *stop_after(findings=9, cases=150), status=1).out
    assert "2 findings in 150 cases" in output
    assert "WRONG_PREFIX in step 1, request 1," in output
    assert "request 0 went on past its end" in output


def test_an_engine_gets_only_what_its_bounds_allow_and_is_told_what_that_leaves_out(capsys, stop_after):
    source = """
class Engine(Scheduler):
    kvcanary_bounds = {"min_page_size": 16, "max_page_size": 32, "max_samples": 1, "salts": [None], "max_requests": 3}
    def __init__(self, sizing):
        assert sizing.page_size in (16, 32)
        super().__init__(sizing)
    def submit(self, request):
        assert (request.samples, request.salt, request.stop_after) == (1, None, None)
        super().submit(request)
    def cancel(self, request_id):
        assert not self.in_flight
        self.running = [seq for seq in self.running if seq.request.id != request_id]
        super().cancel(request_id)
"""
    output = fuzz(capsys, mine(source), *stop_after(findings=9, cases=60), status=1).out
    assert "AssertionError" not in output
    assert re.search(r"page_size=16.*\n.*\n  LEAK (.*\n)+  still held after cancel\(0\)", output)
    assert re.search("Not reached: .*cancel in flight, early stop", output)
    assert "cancel" not in re.search("Not reached: (.*)", output)[1].split(", ")  # though no such workload passed


@pytest.mark.slow
@pytest.mark.parametrize(
    "workers", [("-n", "2"), ("--tx", f"popen//python={sys.executable}")], ids=["forks", "gateway"]
)
def test_workers_find_it_too(workers, capsys):
    if "--tx" in workers:
        pytest.importorskip("execnet", reason="needs pytest-xdist")
    output = fuzz(capsys, planted.write("chunk_starts_its_page", "."), "--seconds", "0.5", *workers, status=1).out
    assert "WRITE_SLOT_MISMATCH in step 1, request 0" in output


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import nowhere", "cannot load 'mine:Engine': ModuleNotFoundError"),
        ("Engine = 3", "factory must be a class or function"),
        (
            "def Engine(sizing): 1 / 0",
            r"being built.*ZeroDivisionError.* at mine.py:2 in Engine(.*\n)+.*kvcanary_bounds",
        ),
        ("class Engine(Scheduler): cancel = None", "has no 'cancel'"),
        ("class Engine(Scheduler): launch = None", "have in_flight, and the engine has no 'launch'"),
        ("class Engine(Scheduler): step = lambda self: None", r"step\(\) must return whether"),
        ("class Engine(Scheduler): kvcanary_bounds = [1]", "kvcanary_bounds must be a dict"),
        ("class Engine(Scheduler): kvcanary_bounds = {'forks': 0}", "'forks' is not a bound; there are min_requests"),
        ("class Engine(Scheduler): kvcanary_bounds = {'salts': []}", "kvcanary_bounds: salts must be"),
    ],
)
def test_a_target_that_cannot_be_run_is_bad_use(source, message, capsys):
    assert re.search(f"^kv-canary: .*{message}", fuzz(capsys, mine(source), status=2).err)


def test_a_missing_engine_is_bad_use(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert "vllm is not installed" in fuzz(capsys, "vllm", status=2).err


def test_a_saved_workload_is_replayed_only_on_a_target_that_suits_it(capsys):
    workload = Workload(Sizing(), (Submit(Request(0, (1, 2))),))
    save_case(workload, "plain.json")
    save_case(VllmWorkload(workload), "vllm.json")
    target = mine("Engine = Scheduler")
    assert cli.main(["replay", "plain.json", "--engine", target]) == 0
    assert cli.main(["replay", "plain.json"]) == 2
    assert "name the code to run it on with --engine" in capsys.readouterr().err
    assert cli.main(["replay", "vllm.json", "--engine", target]) == 2
    assert "replay it with --engine vllm" in capsys.readouterr().err


@pytest.mark.parametrize(("method", "status"), [("step", 1), ("__init__", 2)])
def test_an_engine_that_exits_is_never_clean(capsys, stop_after, method, status):
    target = mine(f"import sys\nclass Engine(Scheduler):\n    def {method}(*arguments): sys.exit()")
    assert "SystemExit" in "".join(fuzz(capsys, target, *stop_after(), status=status))


forks = pytest.mark.skipif(sys.platform != "linux", reason="a worker must inherit this test's patches")


@forks
def test_an_engine_may_leave_threads_and_processes_running(capsys):
    source = """
import subprocess, threading
threading.Thread(target=threading.Event().wait).start()
open("pid", "w").write(str(subprocess.Popen(["sleep", "600"]).pid))
Engine = Scheduler
"""
    assert "Clean: 3 cases" in fuzz(capsys, mine(source), "-n", "1", "--cases", "3", status=0).out
    pid = int(Path("pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@forks
@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("time.sleep(600)", "hung while its target was imported and set up: it did nothing"),
        ("while True: pass", "hung while its target was imported and set up: it was not done"),
        ("def Engine(sizing): time.sleep(600)", "it did nothing"),
        ("class Engine(Scheduler):\n  def close(self):\n    while True: pass", "close has not returned"),
    ],
    ids=["a blocked import", "a busy import", "the constructor", "close"],
)
def test_a_hang_before_the_first_case_has_no_verdict(source, said, capsys, monkeypatch):
    monkeypatch.setattr(following, "IDLE_SECONDS", 1.5)
    monkeypatch.setattr(following, "SET_UP_SECONDS", 4 if "not done" in said else 60)
    monkeypatch.setattr(watching, "HANG_SECONDS", 0.5)
    assert said in fuzz(capsys, mine(f"import time\n{source}"), "-n", "1", "--cases", "3", status=2).err


@pytest.mark.slow
def test_a_hang_in_closing_an_engine_that_has_failed_is_interrupted(capsys, monkeypatch):
    source = """
class Engine(Scheduler):
    def submit(self, request):
        self.broken = 1
        raise KeyError
    def close(self):
        while hasattr(self, "broken"): pass
"""
    monkeypatch.setattr(watching, "HANG_SECONDS", 0.5)
    monkeypatch.setattr(search, "SHRINK_SECONDS", 0)
    assert "close has not returned" in fuzz(capsys, mine(source), "-n", "0", "--cases", "1", status=1).out


def test_what_a_second_canary_only_logs_is_a_finding(capsys):
    target = mine("""
import torch
from kvcanary import Canary

class Engine(Scheduler):
    def __init__(self, sizing):
        super().__init__(sizing)
        self.draft = Canary(num_slots=8, capacities=sizing.capacities, track_allocations=True, mode="log")

    def submit(self, request):
        self.draft.free(torch.tensor([3], device=self.draft.device))
        self.draft.poll()
        super().submit(request)
""")
    assert "DOUBLE_FREE" in fuzz(capsys, target, "-n", "0", "--cases", "3", status=1).out
