"""`kvcanary fuzz` and `replay` from end to end, with sound backends and with broken ones."""

import os
import re
import shlex
import socket
import subprocess
import sys

import pytest

from kvcanary import cli
from kvcanary.strategies import load_case
from kvcanary.strategies._selftest.properties import PROPERTIES


def only(monkeypatch, *names):
    monkeypatch.setattr(
        "kvcanary.strategies._selftest.properties.PROPERTIES", {name: PROPERTIES[name] for name in names}
    )


def count(output, name):
    return int(re.search(rf"^  {name} +([\d,]+)$", output, re.M)[1].replace(",", ""))


@pytest.mark.slow
def test_a_clean_run_says_what_it_did(capsys, kvcanary_device, tmp_path):
    assert cli.main(["fuzz", "-n", "0", "--seconds", "2", "--seed", "7", "--output", str(tmp_path / "found")]) == 0
    output = capsys.readouterr().out
    assert all(count(output, name) for name in PROPERTIES)
    assert ("compiled for" if kvcanary_device.type == "cuda" else "interpreted on the CPU") in output
    assert output.splitlines()[-1].startswith("Not reached: ")
    assert not (tmp_path / "found").exists()


@pytest.mark.slow
def test_a_broken_backend_is_found_shrunk_drawn_saved_and_replayed(capsys, tmp_path, monkeypatch):
    backend = pytest.importorskip("kvcanary.kernels.triton_backend", reason="needs Triton").TritonBackend
    sound = backend.run

    def forgets_to_verify(self, jobs, advance):
        sound(self, [job._replace(verify=job.verify and job.batch.prefix_lens.max() < 1) for job in jobs], advance)

    only(monkeypatch, "planted faults")
    with monkeypatch.context() as patch:
        patch.setattr(backend, "run", forgets_to_verify)
        assert (
            cli.main(["fuzz", "-n", "0", "--seconds", "100", "--seed", "1", "--output", str(tmp_path / "my findings")])
            == 1
        )
        output = capsys.readouterr().out
        (path,) = (tmp_path / "my findings").iterdir()
        assert shlex.split(re.search("To run it again: (.*)", output)[1]) == ["kvcanary", "replay", str(path)]
        assert load_case(path).batch.requests == ()
        slot = re.search(r"only the reference reports:\n.* slot=(\d+)", output)[1]
        assert re.search(rf"│.*>{slot}<.*│", output)
        assert cli.main(["replay", str(path)]) == 1
        assert f">{slot}<" in capsys.readouterr().out
    assert cli.main(["replay", str(path)]) == 0


def test_a_store_outside_a_buffer_is_a_finding(capsys, tmp_path, monkeypatch):
    backend = pytest.importorskip("kvcanary.kernels.triton_backend", reason="needs Triton").TritonBackend

    def strays(self):
        self._counters.as_strided((1,), (1,), self._counters.storage_offset() - 1).zero_()
        return sound(self)

    sound = backend.news
    monkeypatch.setattr(backend, "news", strays)
    only(monkeypatch, "healthy steps")
    assert cli.main(["fuzz", "-n", "0", "--output", str(tmp_path)]) == 1
    assert "a kernel stored outside its buffers" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fuzz --seconds 0", "positive"),
        ("fuzz --seconds nan", "positive"),
        ("fuzz --sec 1", "unrecognized"),
        ("fuzz --cases 0", "whole number"),
        ("fuzz -n 0 --known nowhere.json", "No such file"),
        ("fuzz -n -1", "auto"),
        ("fuzz -n 0 --device tpu9", "device must name"),
        ("fuzz --tx popen --device cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("fuzz --tx popn", "cannot be started: ValueError: no gateway type found"),
        (f"fuzz --output {__file__}/below", "not a folder"),
        ("replay nowhere.json", "No such file"),
        ("faults gremlins", "gremlins"),
        ("", "required"),
    ],
)
def test_bad_use_exits_2(arguments, cause, capsys):
    with pytest.raises(SystemExit) as stopped:
        sys.exit(cli.main(arguments.split()))
    assert stopped.value.code == 2
    assert cause in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    script = "import sys, kvcanary.cli, kvcanary.pytest_plugin; assert not {'torch', 'hypothesis'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


BROKEN_CAPACITIES = "import kvcanary.capacities\nkvcanary.capacities.max = lambda *sizes: 1\n"
GATEWAY = """
import socket, sys
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver
socketserver.execmodel = get_execmodel("thread")
socketserver.startserver(socket.socket(fileno=int(sys.argv[1])), loop=False)
"""


@pytest.mark.slow
def test_workers_behind_gateways_send_their_findings_back(tmp_path):
    """A second worker cannot import kvcanary, and is missed."""
    (tmp_path / "sitecustomize.py").write_text(BROKEN_CAPACITIES)
    (remote := tmp_path / "remote").mkdir()
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "CUDA_VISIBLE_DEVICES": ""}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", GATEWAY, str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()], cwd=remote, env=environment) as server:
            gateway = f"socket=127.0.0.1:{listener.getsockname()[1]}"
            command = [sys.executable, "-m", "kvcanary", "fuzz", "--cases", "4000", "--seed", "0", "--tx", gateway]
            command += ["--tx", f"popen//python={sys.executable} -S"]
            try:
                run = subprocess.run(
                    command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300, check=False
                )
            finally:
                server.kill()
    assert run.returncode == 1, run.stdout + run.stderr
    assert "worker 1 lost its gateway: ModuleNotFoundError" in run.stdout
    assert run.stdout.count("FAILED: capacities") == 1
    assert len(list((tmp_path / "kvcanary-findings").iterdir())) == 1
