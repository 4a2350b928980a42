"""A real Valkey or Redis server, on a Unix socket."""

import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest


def eventually(answer):
    deadline = time.monotonic() + 20
    while not (result := answer()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


@contextmanager
def receipt_server(folder):
    """Its process, with its address as `url`."""
    pytest.importorskip("redis", reason="the extra kvcanary[redis] is not installed")
    if not (program := shutil.which("valkey-server") or shutil.which("redis-server")):
        pytest.skip("neither valkey-server nor redis-server is installed")
    path = folder / "socket"
    command = [program, "--port", "0", "--unixsocket", path, "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=folder) as process:
        try:
            eventually(path.exists)
            process.url = f"unix://{path}"
            yield process
        finally:
            process.kill()
