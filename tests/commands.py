"""Runs a command that starts an engine of several processes."""

import os
import signal
import subprocess
from contextlib import suppress
from tempfile import TemporaryFile


def run_engine_command(command, env, timeout=500):
    """As `subprocess.run` with its output captured, but whatever the command leaves behind is killed.

    A vLLM worker can hang in its own shutdown after its engine has died. It would hold a pipe open for ever.
    """
    with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        process = subprocess.Popen(command, env=env, stdout=stdout, stderr=stderr, start_new_session=True)
        try:
            process.wait(timeout)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, process.returncode, stdout.read(), stderr.read())
