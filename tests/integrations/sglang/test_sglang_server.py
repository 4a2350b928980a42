"""`kvcanary run` around SGLang's own HTTP server, on loopback."""

import http.client
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress

import pytest
from integrations.sglang.models import saved_model
from integrations.sglang.rig import free_port, read_events, rendezvous, server_flags, small_engine

pytestmark = pytest.mark.slow


def ask(port, path, body=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request(
            "POST" if body else "GET", path, body and json.dumps(body), {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        return response.status, response.read().decode()


def eventually(condition, server):
    deadline = time.monotonic() + 240
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError):
            if condition():
                return True
        time.sleep(0.2)
    return False


def test_a_server_in_abort_mode(tmp_path):
    port, events, log = free_port(), tmp_path / "events.jsonl", tmp_path / "log"
    options = small_engine() | {"model_path": saved_model("llama"), "port": port, "enable_metrics": True}
    command = [sys.executable, "-m", "kvcanary", "run", "--mode", "abort", "--events", str(events), "--"]
    command += [sys.executable, "-m", "sglang.launch_server", *server_flags(options)]
    variables = os.environ | rendezvous(tmp_path)

    def generate(name, salt):
        sampling = {"temperature": 0, "max_new_tokens": 4}
        body = {"rid": name, "input_ids": list(range(100, 120)), "sampling_params": sampling, "cache_salt": salt}
        return ask(port, "/generate", body)

    with open(log, "w") as file:
        server = subprocess.Popen(command, env=variables, stdout=file, stderr=file, start_new_session=True)
    try:
        assert eventually(lambda: ask(port, "/health")[0] == 200, server)
        assert generate("first", "leaky a")[0] == 200
        status, text = generate("second", "leaky b")
        assert (status, "kv-canary" in text) == (503, True)
        assert generate("retry", "leaky b")[0] == 200
        assert eventually(lambda: 'kvcanary_violations_total{reason="WRONG_PREFIX"' in ask(port, "/metrics")[1], server)
        assert "sglang:num_requests_total" in ask(port, "/metrics")[1]
        server.terminate()
        assert server.wait(120) == 1
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        print(log.read_text()[-20000:])
    assert "kv-canary: FOUND" in log.read_text()
    found = [(each["reason"], each["request_id"]) for each in read_events(events) if each["event"] == "violation"]
    assert found[0] == ("WRONG_PREFIX", "second")
    assert {name for _, name in found} == {"second"}
