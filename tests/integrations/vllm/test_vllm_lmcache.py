"""Real LMCache, as a server on loopback whose memory is shared with this test."""

import mmap
import secrets
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from integrations.vllm.loading import load
from integrations.vllm.rig import BLOCK, running
from tiny_models import tiny_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("lmcache"), reason="scripts/test-engines --older runs it"),
]


@pytest.fixture
def server():
    """Its port, and the name of its memory."""
    from vllm.v1 import kv_cache_interface

    if not hasattr(kv_cache_interface, "get_kv_cache_spec_kind"):
        pytest.skip("LMCache 0.5.7 imports a name that vLLM has not had since 0.34")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, name = free.getsockname()[1], f"kvcanary_{secrets.token_hex(4)}"
    command = [sys.executable, "-m", "lmcache.v1.multiprocess.server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--chunk-size", str(BLOCK), "--l1-size-gb", "0.01", "--no-l1-use-lazy", "--eviction-policy", "LRU"]
    command += ["--supported-transfer-mode", "engine_driven", "--shm-name", name, "--disable-observability"]
    with subprocess.Popen(command) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            assert process.poll() is None
            yield port, name
        finally:
            process.terminate()


def test_lmcache(server, monkeypatch):
    port, name = server
    monkeypatch.setenv("LMCACHE_MP_TRANSFER_MODE", "engine_driven")
    # LMCache still reads this field. In vLLM 0.34 a request that resumes comes as a new one.
    monkeypatch.setattr("vllm.v1.core.sched.output.CachedRequestData.resumed_req_ids", frozenset(), raising=False)
    transfer = {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both"}
    transfer["kv_connector_extra_config"] = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
    with running(tiny_model("llama"), "abort", "recompute=0", kv_transfer_config=transfer) as engine:
        prompt = engine.text(3 * BLOCK + 3)
        answer = engine.generate({"writer": prompt}, 2)["writer"]
        assert load(engine, prompt) == "good"
        assert (engine.last.num_cached_tokens, list(engine.last.outputs[0].token_ids)) == (3 * BLOCK, answer)

        (path,) = Path("/dev/shm").glob(f"*{name}")
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
            memory[int(np.flatnonzero(np.frombuffer(memory[: len(memory) // 4 * 4], np.uint32))[100]) * 4] ^= 1
        assert load(engine, prompt) == "ARRIVAL_CHANGED"
        assert load(engine, prompt) is None
        assert list(engine.last.outputs[0].token_ids) == answer
