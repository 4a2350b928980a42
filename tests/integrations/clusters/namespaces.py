"""Two hosts on one machine. Each has its own network, name and temporary folders, and can reach only the other."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

DEVICE, TEMPORARY = "wire", "/var/tmp"
_APART = ["--net", "--mount", "--uts", "--ipc"]


class Host:
    def __init__(self, name, address, unshare):
        self.name, self.address, self._started = name, address, []
        self._keeper = subprocess.Popen(
            [*unshare, *_APART, "sh", "-c", "echo && exec sleep 1d"], stdout=subprocess.PIPE
        )
        if not self._keeper.stdout.readline():
            pytest.skip("this system does not let a user make namespaces")
        self.pid = self._keeper.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--user", "--preserve-credentials"]
        self.variables = {"TMPDIR": TEMPORARY, "HOME": TEMPORARY, "GLOO_SOCKET_IFNAME": DEVICE}
        self.variables |= {"VLLM_HOST_IP": address, "SGLANG_HOST_IP": address}
        self.shell(f"hostname {name} && mount -t tmpfs none {TEMPORARY} && mount -t tmpfs none /dev/shm")

    def path(self, name):
        """Where this process finds a file of that host's temporary folder."""
        return Path(f"/proc/{self.pid}/root{TEMPORARY}", name)

    def shell(self, script):
        subprocess.run([*self.enter, *_APART, "sh", "-c", script], check=True)

    def start(self, command, variables, log):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("KVCANARY")}
        with open(log, "a") as file:
            process = subprocess.Popen(
                [*self.enter, *_APART, *command],
                env=inherited | variables | self.variables,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self._started.append(process)
        return process

    def close(self):
        for process in self._started:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # Ray must end its workers, which have groups of their own
        for process in self._started:
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        self._keeper.kill()
        self._keeper.communicate()


def wait_for_text(log, text, process):
    while text not in log.read_text():
        assert process.poll() is None, log.read_text()[-3000:]
        time.sleep(0.2)


@contextmanager
def two_hosts():
    """Their addresses are of a range that is kept for documentation, and neither has a route to any other."""
    hosts = [Host("first", "192.0.2.1", ["unshare", "--user", "--map-root-user"])]
    try:
        hosts.append(Host("second", "192.0.2.2", [*hosts[0].enter, "unshare"]))
        hosts[0].shell(f"ip link add name {DEVICE} type veth peer name {DEVICE} netns {hosts[1].pid}")
        for host in hosts:
            host.shell(f"ip address add {host.address}/24 dev {DEVICE} && ip link set {DEVICE} up && ip link set lo up")
        yield hosts
    finally:
        for host in reversed(hosts):
            host.close()
