"""Engines of several processes, under `kvcanary run`."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from importlib.util import find_spec

import pytest
from commands import run_engine_command
from integrations.vllm.rig import ON_GPU, read_events, small_engine
from tiny_models import tiny_model

pytestmark = pytest.mark.slow

RUN = [sys.executable, "-m", "kvcanary", "run"]
SEPARATE = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}

PROGRAM = """
import json, sys
from vllm import LLM, SamplingParams
if __name__ == "__main__":
    llm = LLM(sys.argv[1], skip_tokenizer_init=True, **json.loads(sys.argv[2]))
    llm.generate([{"prompt_token_ids": [9] * 20}], SamplingParams(max_tokens=2, detokenize=False))
"""
TENANT = """
    prompt = {"prompt_token_ids": [9] * 20, "cache_salt": "a secret"}
    print("answered", llm.generate([prompt], SamplingParams(max_tokens=1, detokenize=False)))
"""


def test_each_rank_is_guarded_and_the_last_request_is_audited_and_recomputed(tmp_path):
    ranks = 1 if ON_GPU else 2
    (tmp_path / "program.py").write_text(PROGRAM)
    options = small_engine() | {"tensor_parallel_size": ranks, "distributed_executor_backend": "mp"}
    command = [sys.executable, tmp_path / "program.py", tiny_model("llama"), json.dumps(options)]
    done = run_engine_command([*RUN, "--", *command], os.environ | SEPARATE)
    assert done.returncode == 0, done.stderr[-3000:]
    assert f"attached: {2 * ranks} steps, {21 * ranks} new tokens" in done.stderr
    assert f"{ranks} exit audits, " in done.stderr
    assert done.stderr.endswith("  recomputed: 1 request, 21 tokens\nkv-canary: clean.\n"), done.stderr[-3000:]


def test_raise_stops_an_engine_that_only_logs_what_a_worker_raises(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM + TENANT)
    options = small_engine() | {"distributed_executor_backend": "mp", "async_scheduling": True}
    command = [sys.executable, tmp_path / "program.py", tiny_model("llama"), json.dumps(options)]
    environment = os.environ | SEPARATE | {"RIG_DROPS_SALTS": "1"}
    done = run_engine_command([*RUN, "--mode=raise", "--", *command], environment)
    assert (done.returncode, "kv-canary: FOUND 1 WRONG_PREFIX.\n" in done.stderr) == (1, True), done.stderr[-3000:]
    assert "EngineDeadError" in done.stderr
    assert "answered" not in done.stdout


@pytest.mark.skipif(not find_spec("uvicorn"), reason="vLLM's HTTP server is not installed")
def test_a_server_fails_one_request_counts_it_and_serves_on(tmp_path):
    import requests

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client = requests.Session()
    client.trust_env = False

    def complete(salt):
        body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "cache_salt": salt}
        return client.post(f"http://127.0.0.1:{port}/v1/completions", json=body, timeout=300)

    def get(path):
        try:
            return client.get(f"http://127.0.0.1:{port}/{path}", timeout=60)
        except requests.ConnectionError:
            return None

    prompt = "The capital of Germany is Berlin. The capital of Italy is Rome. The capital of France is"
    options = small_engine() | {
        "host": "127.0.0.1",
        "port": port,
        "max_model_len": 64,
        "kv_cache_memory_bytes": 8 << 20,
    }
    (tmp_path / "options.yaml").write_text(json.dumps({name.replace("_", "-"): each for name, each in options.items()}))
    serve = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    switch = [
        "--mode",
        "abort",
        "--events",
        tmp_path / "events",
        "--option",
        "backend=" + ("auto" if ON_GPU else "reference"),
    ]
    with open(tmp_path / "log", "w") as log:
        command = [*RUN, *switch, "--", *serve, "--config", tmp_path / "options.yaml"]
        server = subprocess.Popen(command, env=os.environ | SEPARATE | {"RIG_DROPS_SALTS": "1"}, stdout=log, stderr=log)
    try:
        while not get("health"):
            assert server.poll() is None, (tmp_path / "log").read_text()[-3000:]
            time.sleep(0.5)
        assert complete("first tenant").json()["choices"][0]["text"] == " Paris"
        assert complete("second tenant").status_code == 500
        assert complete("second tenant").json()["choices"][0]["text"] == " Paris"
        metrics = get("metrics").text
    finally:
        server.send_signal(signal.SIGTERM)
        status = server.wait(120)

    (violation,) = (each for each in read_events(tmp_path / "events") if each["event"] == "violation")
    assert (violation["reason"], violation["request_id"][:5]) == ("WRONG_PREFIX", "cmpl-")
    assert f'kvcanary_violations_total{{reason="WRONG_PREFIX",worker="{violation["worker"]}"}} 1.0' in metrics
    assert status == 1
    assert "\nkv-canary: FOUND 1 WRONG_PREFIX.\n" in (tmp_path / "log").read_text()
    assert "capital" not in (tmp_path / "log").read_text() + (tmp_path / "events").read_text() + metrics


SECOND_NODE = """
import json, sys
from vllm import EngineArgs
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
if __name__ == "__main__":  # as `vllm serve --headless` does
    arguments = EngineArgs(sys.argv[1], skip_tokenizer_init=True, node_rank=1, **json.loads(sys.argv[2]))
    MultiprocExecutor(arguments.create_engine_config(headless=True), monitor_workers=False).start_worker_monitor(True)
"""
TWO_REQUESTS = """
    for length in (12, 2):
        sampling = SamplingParams(max_tokens=length, detokenize=False, ignore_eos=True)
        print("ended by", llm.generate([{"prompt_token_ids": [7] * 20}], sampling)[0].outputs[0].finish_reason)
"""


@pytest.mark.skipif(ON_GPU, reason="it needs two devices")
@pytest.mark.parametrize("parallelism", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_damage_on_a_node_that_shares_no_folder_fails_the_request(tmp_path, parallelism):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        nodes = {"nnodes": 2, "master_addr": "127.0.0.1", "master_port": probe.getsockname()[1]}
    options = small_engine() | nodes | {parallelism: 2, "distributed_executor_backend": "mp"}
    arguments = [tiny_model("llama"), json.dumps(options)]
    (tmp_path / "first.py").write_text(PROGRAM + TWO_REQUESTS)
    (tmp_path / "second.py").write_text(SECOND_NODE)
    (tmp_path / "second").mkdir()
    forks = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}  # so that each node imports vLLM once
    elsewhere = {name: value for name, value in os.environ.items() if not name.startswith("KVCANARY")}
    elsewhere |= {"KVCANARY": "abort", "KVCANARY_OPTIONS": "plant_at_step=3", "TMPDIR": str(tmp_path / "second")}
    with open(tmp_path / "log", "w") as log:
        command = [sys.executable, tmp_path / "second.py", *arguments]
        second = subprocess.Popen(command, env=elsewhere | forks, stdout=log, stderr=log, start_new_session=True)
    try:
        command = [*RUN, "--mode=abort", "--", sys.executable, tmp_path / "first.py", *arguments]
        done = run_engine_command(command, os.environ | forks)
    finally:
        os.killpg(second.pid, signal.SIGKILL)
        second.wait()
    logs = done.stdout[-3000:] + done.stderr[-3000:] + (tmp_path / "log").read_text()[-3000:]
    endings = [line.split()[-1] for line in done.stdout.splitlines() if line.startswith("ended by")]
    assert endings == ["error", "length"], logs
    assert (done.returncode, "KV_CHANGED" in done.stderr.splitlines()[-1]) == (1, True), logs
    assert "recomputed: 2 requests" in done.stderr, logs
