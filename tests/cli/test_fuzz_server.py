"""`fuzz --server` and `replay --server`, against a fake server on loopback."""

import asyncio
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from ports import unclaimed_port

from kvcanary import cli
from kvcanary.cli import _process, _server_process
from kvcanary.serving.traffic import UNTIL_IDLE, Passage, ServerTraffic, TimedRequest
from kvcanary.strategies import check_server, load_case, save_case

FAKE = Path(__file__).parents[1] / "fake_server.py"
TEXT = (Passage(1, 0, 9),)
TWO_TENANTS = ServerTraffic((TimedRequest(0, TEXT, 3, salt=0), TimedRequest(1, TEXT, 3, wait=UNTIL_IDLE, salt=1)))


class Fake:
    def __init__(self, folder, capsys):
        self.folder, self._capsys, self._children = folder, capsys, []
        self.port = unclaimed_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def command(self, *quirks):
        return ["--", sys.executable, str(FAKE), str(self.port), f"notes={self.folder}", *quirks]

    def start(self, *quirks):
        self._children.append(subprocess.Popen(self.command(*quirks)[1:]))
        while self._children[-1].poll() is None:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.02)

    def stop(self):
        for child in self._children:
            child.kill()
            child.wait()

    def run(self, *arguments):
        status = cli.main(list(map(str, arguments)))
        captured = self._capsys.readouterr()
        return status, captured.out if "--json" in arguments and captured.out else captured.out + captured.err

    def fuzz(self, *arguments, cases=3):
        own = ["--seed", 1, "--cases", cases, "--output", self.folder / "found"]
        return self.run("fuzz", "--server", self.url, *own, *arguments)

    def replay(self, *arguments, traffic=TWO_TENANTS):
        save_case(traffic, self.folder / "case.json")
        return self.run("replay", self.folder / "case.json", "--server", self.url, *arguments)

    def notes(self, name):
        return (self.folder / name).read_text().splitlines() if (self.folder / name).exists() else []

    def survivors(self):
        found = [psutil.Process(int(pid)) for pid in self.notes("pids") if psutil.pid_exists(int(pid))]
        return [each for each in found if each.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture
def fake(tmp_path, capsys, monkeypatch):
    for name in ("KVCANARY_API_KEY", "KVCANARY_OPTIONS", "KVCANARY_BOARD"):
        monkeypatch.delenv(name, raising=False)
    yield (fake := Fake(tmp_path, capsys))
    fake.stop()
    assert fake.survivors() == []


def test_a_clean_verdict_says_what_it_rests_on(fake):
    status, output = fake.fuzz("--json", "--option", "sweep_bytes=5", *fake.command("adapter"), cases=9)
    verdict = json.loads(output)
    assert (status, verdict["verdict"], verdict["control"], verdict["cases"]) == (0, "clean", "found", 9)
    assert verdict["reached"].keys() == {"prefix_hit", "cancel", "salt", "samples", "adapter"}
    assert verdict["not_reached"]["speculation"] == "add --speculative-config"
    assert "anything at all, being a fake" in verdict["not_checked"]
    assert not any("themes" in gap for gap in verdict["not_checked"])
    assert (verdict["server"]["page_size"], verdict["server"]["pool_tokens"]) == (4, 256)
    bodies = [json.loads(line) for line in fake.notes("requests")]
    assert max(len(body["prompt"]) + body["max_tokens"] for body in bodies) <= 128
    options = json.loads(*fake.notes("options"))
    assert (options["recompute"], options["track_allocations"], options["sweep_bytes"]) == (1, True, 5)


def test_a_short_search_names_the_themes_that_it_did_not_get_to(fake):
    status, output = fake.fuzz(*fake.command(), cases=7)
    assert (status, "which the run did not get to: queue, rush." in output) == (0, True), output


def test_a_pool_that_cannot_be_filled_is_named(fake):
    status, output = fake.fuzz(*fake.command("pool=100000000"))
    assert status == 0
    assert "preemption: no traffic can fill a pool of 100,000,000 tokens: lower --kv-cache-memory-bytes." in output
    assert output.endswith("Clean: 3 cases, no finding. The control fault was found.\n")


def test_a_finding_is_shrunk_saved_and_replayed(fake):
    status, output = fake.fuzz("--json", *fake.command("bug=leak"))
    (finding,) = json.loads(output)["findings"]
    assert (status, finding["causes"], finding["recurrences"], finding["tries"]) == (1, ["WRONG_PREFIX"], 5, 5)
    assert finding["message"].startswith("WRONG_PREFIX in kvcanary-")
    first, second = load_case(finding["file"]).requests
    assert first.salt != second.salt
    assert second.prompt_len <= 8
    assert {path.suffix for path in (fake.folder / "found").iterdir()} == {".json", ".log"}
    assert len(list((fake.folder / "found").iterdir())) == len(fake.notes("pids")) == 2

    replay = ["replay", finding["file"], "--server", fake.url]
    status, output = fake.run(*replay, "--tries", 6, *fake.command("bug=leak", "every=2"))
    assert (status, "It came back in 3 of 6 tries." in output) == (1, True)
    status, output = fake.run(*replay, *fake.command())
    assert (status, output.splitlines()[-1]) == (0, "Clean: 5 replays, no finding. The control fault was found.")


def test_a_case_that_fails_only_on_a_damaged_server_is_not_kept(fake):
    status, output = fake.fuzz("--json", *fake.command("bug=leak", "lasting"))
    (finding,) = json.loads(output)["findings"]
    assert (status, finding["recurrences"]) == (1, 5)
    assert len({request.salt for request in load_case(finding["file"]).requests}) > 1


@pytest.mark.parametrize(
    ("bug", "cause", "message"),
    [
        ("crash", "crash", "its status was 3. Its log ends:\n  the fake has had enough"),
        ("hang", "hang", "No token came for 1 s, and these requests never ended: "),
        ("endless", "failed request", "it sent more tokens than were asked for"),
        ("cut", "failed request", "it closed the stream before the answer had ended"),
        ("garbage", "failed request", "it sent an event that cannot be read: b'[1'"),
        ("error", "failed request", "it answered HTTP 500 no"),
    ],
)
def test_a_server_that_breaks_is_a_finding(fake, bug, cause, message):
    status, output = fake.fuzz("--json", "--patience", 1, "--shrink", 0, *fake.command(f"bug={bug}"))
    (finding,) = json.loads(output)["findings"]
    assert (status, finding["causes"], finding["tries"]) == (1, [cause], 0)
    assert message in finding["message"]
    assert load_case(finding["file"]).requests


@pytest.mark.slow
def test_a_request_that_outlives_its_client_for_good_is_a_finding(fake):
    status, output = fake.fuzz("--patience", 1, "--shrink", 0, *fake.command("keeps_cancelled"))
    assert (status, "after every client had left, the server still ran" in output) == (1, True)


def test_a_server_that_crashes_is_restarted_for_each_try(fake):
    status, output = fake.replay("--tries", 2, *fake.command("bug=crash"))
    assert (status, "It came back in 2 of 2 tries." in output, len(fake.notes("pids"))) == (1, True, 2)


@pytest.mark.parametrize(
    ("quirks", "flags", "why"),
    [
        (["dies"], [], "the server never came up: its status was 1. Its log ends:\n  no such model"),
        (["never_up"], ["--startup", 1], "within 1 s. Check that the command uses that port"),
        (["unguarded"], [], "the server is not guarded: no worker loaded kvcanary"),
        (["bug=unguard"], [], "the server is not guarded: the canary fell over"),
        (["no_tracking"], ["--option", "track_allocations=1"], "not guarded: HiCache with track_allocations"),
        (["checks_nothing"], [], "answers requests, but no guarded worker has checked them"),
        (["blind"], [], "the server did not report the control fault"),
        (["refuses"], [], "the server refused"),
        (["key=right"], [], "with HTTP 401: put its API key in KVCANARY_API_KEY"),
        (["redirect=/v1/completions"], [], "no redirect is followed"),
    ],
)
def test_no_verdict(fake, quirks, flags, why):
    status, output = fake.fuzz("--json", *flags, *fake.command(*quirks))
    verdict = json.loads(output)
    assert (status, verdict["verdict"], fake.notes("followed")) == (2, "no verdict", [])
    assert why in verdict["why"]


@pytest.mark.parametrize(
    ("quirk", "why"), [("checks_nothing", "no guarded worker checks them any more"), ("gives_up", "the engine is dead")]
)
def test_a_running_server_that_stops_checking_or_serving_gets_no_verdict(fake, quirk, why):
    fake.start(quirk, "after=2")  # those of the warm-up
    status, output = fake.fuzz()
    assert (status, why in output.splitlines()[-1]) == (2, True)


def test_a_running_server_that_cannot_clear_a_suspect_gets_no_verdict(fake):
    fake.start("noisy", "after=2")
    status, output = fake.fuzz()
    assert (status, "never confirmed or cleared" in output.splitlines()[-1]) == (2, True)


def test_a_crash_before_the_control_fault_is_planted_is_a_finding(fake):
    status, output = fake.fuzz("--json", *fake.command("dies_of_the_control"))
    (finding,) = json.loads(output)["findings"]
    assert (status, finding["causes"], Path(finding["log"]).exists()) == (1, ["crash"], True)


def test_a_finding_that_cannot_be_saved_is_written_out(fake, monkeypatch):
    def no_room(*arguments):
        raise OSError("no room")

    monkeypatch.setattr("kvcanary.cli._findings.save_finding", no_room)
    fake.start("bug=leak")
    status, output = fake.fuzz("--shrink", 0)
    (fake.folder / "copied.json").write_text(output.partition("here is its file:\n")[2])
    assert (status, len(load_case(fake.folder / "copied.json").requests) > 1) == (1, True)


def test_a_check_that_the_engine_refuses_is_dropped_and_listed(fake):
    status, output = fake.fuzz(*fake.command("no_tracking"))
    assert (status, "Not checked: allocations and frees, since HiCache" in output) == (0, True)


def test_a_port_that_is_taken_is_left_alone(fake):
    fake.start()
    status, output = fake.fuzz(*fake.command())
    assert (status, "something already listens" in output) == (2, True)
    assert (len(fake.notes("pids")), fake.notes("requests")) == (1, [])


def test_a_running_server_gives_its_own_verdict(fake, monkeypatch):
    assert "nothing listens at" in fake.fuzz()[1]
    fake.start("key=right", "bug=error")
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("KVCANARY_API_KEY", "wrong")
        status, output = fake.fuzz("--patience", 1)
        assert (status, "the key in KVCANARY_API_KEY is wrong" in output) == (2, True), output
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()

    monkeypatch.setenv("KVCANARY_API_KEY", "right\n")
    status, output = fake.replay(traffic=ServerTraffic(TWO_TENANTS.requests[:1]))
    assert (status, "Not checked: that the server's checks find a fault" in output) == (0, True)
    status, output = fake.replay("--tries", 1, "--patience", 1)
    assert (status, "no, \\x1b[2JBearer $KVCANARY_API_KEY" in output) == (1, True)
    assert "right" not in output + fake.replay("--json", "--tries", 1, "--patience", 1)[1]


@pytest.mark.parametrize(
    ("quirk", "status", "text"),
    [
        ("unguarded", 2, "its /metrics has no kvcanary_guarded"),
        ("redirect=/metrics", 2, "no redirect is followed"),
        ("old_damage", 2, "keeps finding damage from before this run"),
        ("bug=leak", 1, "The server counted WRONG_PREFIX. Its log has the incident.\nIt came back in 5 of 5 tries."),
        ("bug=crash", 1, "The server has died: nothing listens at its address.\nIt was not sent again"),
    ],
)
def test_a_running_server_that_is_not_clean(fake, quirk, status, text):
    fake.start(quirk)
    got, output = fake.fuzz()
    assert (got, text in output.replace("\nThe same traffic gave 1 more.", "")) == (status, True), output
    assert (fake.notes("requests") == []) == (quirk in ("unguarded", "redirect=/metrics"))


def test_a_replay_says_what_the_server_could_not_take(fake):
    fake.start()
    status, output = fake.replay(traffic=ServerTraffic((TimedRequest(0, (Passage(0, 0, 999),)),)))
    assert (status, "Not checked: the ends of 5 requests, cut to 112 tokens." in output) == (0, True)
    status, output = fake.replay(traffic=ServerTraffic((TimedRequest(0, TEXT, adapter=0),)))
    assert (status, "uses an adapter, and the server has none" in output) == (2, True)


@pytest.mark.parametrize(
    ("number", "quirk", "once"),
    [
        (signal.SIGINT, "stubborn", "requests"),
        (signal.SIGTERM, "adapter", "requests"),
        (signal.SIGINT, "never_up", "pids"),
    ],
)
def test_a_signal_stops_all_that_was_started(fake, monkeypatch, caplog, number, quirk, once):
    def interrupt():
        while len(fake.notes(once)) < (20 if once == "requests" else 1):
            time.sleep(0.01)
        os.kill(os.getpid(), number)

    monkeypatch.setattr(_server_process, "_GRACE_SECONDS", 0.5)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    threading.Thread(target=interrupt, daemon=True).start()
    status, output = fake.fuzz(*fake.command(quirk), cases=10**6)
    signal.signal(signal.SIGINT, before)
    assert (status, output.splitlines()[-1]) == (128 + number, "No verdict: it was interrupted.")
    assert (fake.survivors(), len(fake.notes("pids")), caplog.text) == ([], 1 + (quirk == "stubborn"), "")


def test_a_signal_inside_a_task_that_nobody_awaits_ends_the_run_quietly(caplog):
    async def gets_the_signal():
        signal.raise_signal(signal.SIGTERM)

    async def main():
        task = asyncio.create_task(gets_the_signal())
        await asyncio.sleep(60)
        return task

    with pytest.raises(_process.Interrupted), _process.signals_interrupt():
        asyncio.run(main())
    gc.collect()
    assert caplog.text == ""


def test_the_script_sends_the_same_requests_with_no_kvcanary(fake):
    leaves = TimedRequest(2, (Passage(300, 253, 6),), 100, UNTIL_IDLE, steers_from_eos=True, hang_up_tokens=1)
    turn = TimedRequest(3, (*TEXT, Passage(0, 1, 2, is_answer=True)), 2, UNTIL_IDLE, 0, 0, samples=2, may_stop=True)
    traffic, script = ServerTraffic((*TWO_TENANTS.requests, leaves, turn), seed=7), fake.folder / "repro.py"
    save_case(traffic, fake.folder / "case.json")
    assert fake.run("replay", fake.folder / "case.json", "--script", script)[0] == 0

    def sent_by(send, *quirks):
        fake.start("adapter", *quirks)
        result = send()
        fake.stop()
        bodies = [json.loads(line) for line in fake.notes("requests")[2:6]]  # after the two that time a step
        (fake.folder / "requests").unlink()
        return result, [{name: value for name, value in body.items() if name != "request_id"} for body in bodies]

    def run_script():
        return subprocess.run([sys.executable, "-I", "-S", script, fake.url], capture_output=True, text=True)

    healthy, bodies = sent_by(run_script)
    assert (healthy.returncode, healthy.stdout.count(": ok\n"), healthy.stderr) == (0, 4, "")
    assert bodies == sent_by(lambda: check_server(traffic, fake.url))[1]
    assert "request 1: FAILED: RuntimeError" in sent_by(run_script, "bug=error")[0].stdout
    leaky, _ = sent_by(run_script, "bug=leak")
    assert (leaky.returncode, "request 0: DIFFERS" in leaky.stdout) == (1, True)
    fake.start("bug=leak", "no_ids")
    assert "no token ids" in run_script().stderr


def test_no_id_begins_with_another(fake):
    """When a client hangs up, SGLang would abort the other too."""
    fake.start()
    check_server(ServerTraffic((TimedRequest(1, TEXT), TimedRequest(10, TEXT))), fake.url)
    shorter, longer = sorted((json.loads(line)["request_id"] for line in fake.notes("requests")[2:4]), key=len)
    assert ("request1" in shorter, "request10" in longer, longer.startswith(shorter)) == (True, True, False)


def test_check_server(fake):
    fake.start("bug=leak")
    with pytest.raises(AssertionError, match="WRONG_PREFIX"):
        check_server(TWO_TENANTS, fake.url + "/v1/")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fuzz --json", "--json needs --server URL"),
        ("fuzz -- vllm serve", "a command after -- needs --server URL"),
        ("fuzz --server URL --engine vllm", "--engine does not go with --server"),
        ("fuzz --server URL -n 0", "-n does not go with --server"),
        ("fuzz --server URL --", "give the server's command after --"),
        ("fuzz --server URL --option poison=1", "--option is for a server that kvcanary starts"),
        ("fuzz --server URL --option poisson=1 -- true", "there is no option 'poisson'"),
        ("fuzz --server URL -- no-such-program", "cannot run 'no-such-program'"),
        ("fuzz --server 127.0.0.1:1", "must be like http://127.0.0.1:8000"),
        ("fuzz --server http://127.0.0.1:port", "must be like http://127.0.0.1:8000"),
        ("fuzz --server http://me:secret@127.0.0.1:1", "must hold no password"),
        ("replay CASE", "name the server to run it on with --server"),
        ("replay CASE --server URL --script a.py", "--script sends nothing"),
        ("replay CASE --script CASE", "would overwrite the case"),
    ],
)
def test_bad_use(fake, arguments, message):
    save_case(TWO_TENANTS, case := fake.folder / "case.json")
    status, output = fake.run(*({"URL": fake.url, "CASE": case}.get(each, each) for each in arguments.split()))
    assert (status, message in output, "secret" in output) == (2, True, False), output
