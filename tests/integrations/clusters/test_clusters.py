"""Engines on two hosts that share no network, shared memory or temporary folder, by themselves and on a Ray cluster.

Each test takes a minute or two, so all but the damaged runs on Ray are run only on request.
"""

import json
import re
import secrets
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from integrations.clusters.namespaces import TEMPORARY, two_hosts, wait_for_text
from integrations.sglang import rig as sglang_rig
from integrations.sglang.models import saved_model
from integrations.vllm import rig as vllm_rig
from tiny_models import tiny_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(vllm_rig.ON_GPU, reason="each host would need a GPU of its own"),
    pytest.mark.skipif(not (find_spec("vllm") and find_spec("sglang")), reason="scripts/test-engines installs them"),
]
needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="needs scripts/test-engines --with ray")
both_ways = pytest.mark.parametrize("is_damaged", [True, False], ids=["damaged", "healthy"])
# The damaged run has a healthy request too.
healthy_on_request = pytest.mark.parametrize(
    "is_damaged", [pytest.param(True, id="damaged"), pytest.param(False, id="healthy", marks=vllm_rig.on_request)]
)

PROGRAMS = str(Path(__file__).with_name("programs.py"))
PLANT = f"plant_on_file={TEMPORARY}/plant"
SWITCH = {"KVCANARY": "abort", "KVCANARY_OPTIONS": PLANT}
# With these Ray finds no address by way of a public one. With a configuration of its own, it asks no cloud where it is.
RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
RAY |= {"RAY_worker_niceness": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
RAY["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] = "0"  # else the head waits 30 seconds before it ends
RAY_CONFIGURATION = "ray_bootstrap_config.yaml"


class Cluster:
    def __init__(self, hosts, folder):
        self.first, self.second = self.hosts = hosts
        self._folder = folder

    def start(self, host, program, options, variables, before=()):
        log = self._folder / f"{host.name}-{program}.log"
        return host.start([*before, sys.executable, PROGRAMS, program, json.dumps(options)], variables, log), log

    def start_ray(self, variables, *resources):
        """It has no switch. Gives what a program needs to join it."""
        head = f"{self.first.address}:6379"
        roles = [["--head", "--port=6379", "--include-dashboard=false"], [f"--address={head}"]]
        for host, role in zip(self.hosts, roles, strict=True):
            host.path(RAY_CONFIGURATION).write_text("provider: {type: local}")
            node = [f"--node-ip-address={host.address}", "--num-cpus=1", "--object-store-memory=100000000", "--block"]
            process, log = self.start(host, "ray_node", [*role, *node, *resources], variables | RAY)
            wait_for_text(log, "Ray runtime started", process)
        return variables | RAY | {"RAY_ADDRESS": head}

    def run(self, program, options, variables, is_damaged=False):
        """Under `kvcanary run` on the first host. Gives its status and its output. Any damage is on the second."""
        if is_damaged:
            self.second.path("plant").touch()
        run = [sys.executable, "-m", "kvcanary", "run", "--mode=abort", "--option", PLANT, "--"]
        process, log = self.start(self.first, program, options, variables, before=run)
        return process.wait(1500), log.read_text()


@pytest.fixture
def cluster(tmp_path):
    with two_hosts() as hosts:
        yield Cluster(hosts, tmp_path)
    for log in sorted(tmp_path.glob("*.log")):
        print(f"{log.name}:\n{log.read_text()[-6000:]}")


def assert_one_summary(status, output, is_damaged):
    """The second host's damage fails its victim alone, and counts in the first host's verdict."""
    assert re.findall(r"^ended by (\w+)", output, re.M) == ["error" if is_damaged else "length", "length"]
    assert "kv-canary: 2 workers attached" in output
    assert "checked no step" not in output
    assert f"  recomputed: {'1 request' if is_damaged else '2 requests'}," in output
    verdict = re.findall(r"^kv-canary: (clean|FOUND|no verdict)(.*)", output, re.M)[-1]
    assert (status, verdict[0], "KV_CHANGED" in verdict[1]) == (
        (1, "FOUND", True) if is_damaged else (0, "clean", False)
    )


def assert_one_set_of_metrics(output, is_damaged):
    assert re.findall(r"^kvcanary_guarded\{.*\} (.*)", output, re.M) == ["1.0", "1.0"]
    found = re.findall(r'^kvcanary_violations_total\{reason="KV_CHANGED".*\} (.*)', output, re.M)
    assert sorted(count != "0.0" for count in found) == [False, is_damaged]


def vllm_options(**more):
    return vllm_rig.small_engine() | {"model": tiny_model("llama"), "skip_tokenizer_init": True} | more


def vllm_variables():
    return vllm_rig.environment() | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}  # so that each host imports vLLM once


@vllm_rig.on_request
@both_ways
@pytest.mark.parametrize("parallelism", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_vllm_ranks(cluster, parallelism, is_damaged):
    nodes = {"nnodes": 2, "master_addr": cluster.first.address, "distributed_executor_backend": "mp"}
    options = vllm_options(**nodes, **{parallelism: 2})
    cluster.start(cluster.second, "vllm_headless", options | {"node_rank": 1}, vllm_variables() | SWITCH)
    status, output = cluster.run("vllm_engine", options, vllm_variables(), is_damaged)
    assert_one_summary(status, output, is_damaged)
    assert_one_set_of_metrics(output, is_damaged)


def run_vllm_replicas(cluster, second_switch, is_damaged):
    options = vllm_options(data_parallel_size=2, data_parallel_size_local=1)
    options["data_parallel_address"] = cluster.first.address
    variables = vllm_variables() | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    cluster.start(cluster.second, "vllm_headless", options | {"data_parallel_start_rank": 1}, variables | second_switch)
    return cluster.run("vllm_replicas", options, variables, is_damaged)


@vllm_rig.on_request
@both_ways
def test_vllm_replicas(cluster, is_damaged):
    status, output = run_vllm_replicas(cluster, SWITCH, is_damaged)
    assert_one_summary(status, output, is_damaged)
    assert_one_set_of_metrics(output, is_damaged)


@vllm_rig.on_request
def test_vllm_replicas_give_no_verdict_if_one_has_no_switch(cluster):
    status, output = run_vllm_replicas(cluster, {}, is_damaged=False)
    assert (status, output.count("ended by length")) == (2, 2)
    assert "a data-parallel engine (pid" in output


@needs_ray
@healthy_on_request
def test_vllm_on_ray(cluster, is_damaged):
    variables = cluster.start_ray(vllm_variables(), '--resources={"NPU": 1}')
    options = vllm_options(tensor_parallel_size=2, distributed_executor_backend="ray")
    status, output = cluster.run("vllm_engine", options, variables, is_damaged)
    assert_one_summary(status, output, is_damaged)
    assert_one_set_of_metrics(output, is_damaged)


def sglang_options():
    return sglang_rig.small_engine() | {"model_path": saved_model("llama"), "tp_size": 2, "nnodes": 2}


def sglang_variables():
    return sglang_rig.environment() | sglang_rig.two_cores()


@sglang_rig.very_slow
@both_ways
def test_sglang_ranks(cluster, is_damaged):
    options = sglang_options() | {"dist_init_addr": f"{cluster.first.address}:29500"}
    cluster.start(cluster.second, "sglang_engine", options | {"node_rank": 1}, sglang_variables() | SWITCH)
    assert_one_summary(*cluster.run("sglang_engine", options, sglang_variables(), is_damaged), is_damaged)


@needs_ray
@healthy_on_request
def test_sglang_on_ray(cluster, is_damaged):
    variables = cluster.start_ray(sglang_variables(), "--num-gpus=1")
    assert_one_summary(*cluster.run("sglang_engine", sglang_options(), variables, is_damaged), is_damaged)
