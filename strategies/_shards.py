"""A campaign on pytest-xdist. This module is the plugin and the one test, which every worker runs with its own seed."""

import contextlib
import io
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import pytest

from kvcanary import _environment, validation
from kvcanary.configure import checked_device

from . import _journal
from ._campaign import Failure, Results, run_campaign


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--campaign", type=json.loads)


def test_shard(pytestconfig: pytest.Config, worker_id: str, record_property: Callable[[str, object], None]) -> None:
    campaign = pytestconfig.getoption("campaign")
    device = checked_device(campaign["device"], ())
    if device.type == "cpu":
        _environment.interpret_kernels()
    results = run_campaign(campaign["seconds"], f"{campaign['seed']} {worker_id}", device)
    _journal.forget()  # the controller saves failures; the plugin need not
    failures = [asdict(failure) for failure in results.failures]
    record_property("results", json.dumps([sorted(results.ran_on), results.cases, results.edges, failures]))


class _Collector:
    def __init__(self) -> None:
        self.results = Results()
        self.started = self.finished = 0
        self.errors: list[str] = []
        self.interrupted = False

    def pytest_configure_node(self) -> None:
        self.started += 1

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.interrupted = excinfo.type is KeyboardInterrupt  # pytest and xdist stop themselves with subclasses

    def pytest_runtest_logreport(self, report: Any) -> None:
        payload = dict(report.user_properties).get("results")
        if payload and report.when == "call":
            ran_on, cases, edges, failures = json.loads(payload)
            self.results.merge(Results(set(ran_on), Counter(cases), Counter(edges), [Failure(**x) for x in failures]))
            self.finished += 1
        elif report.failed and not payload:
            self.errors.append(str(report.longrepr))


def _cause(output: str) -> str:
    """From pytest's output, the last exception's own line, without the frames."""
    lines = re.findall(r"\b\w*(?:Error|Exception|HostNotFound)\b.*", output) or output.strip().splitlines()
    return lines[-1] if lines else "pytest printed nothing"


def run_shards(seconds: float, seed: int, device: str | None, gateways: Sequence[str]) -> tuple[Results, list[str]]:
    """The merged results, and what went wrong with any worker that gave none. `gateways` are xdist's `--tx` specs."""
    arguments = [
        "--pyargs",
        __name__,
        f"--config-file={os.devnull}",
        "--noconftest",
        "--disable-plugin-autoload",
        "--tb=short",
        "-q",
    ]
    for plugin in ("xdist.plugin", "kvcanary.pytest_plugin", __name__, "no:cacheprovider"):
        arguments += ["-p", plugin]
    arguments += ["--kvcanary-profile=thorough", "--dist=each", "--max-worker-restart=0", "--assert=plain"]
    arguments += [f"--campaign={json.dumps({'seconds': seconds, 'seed': seed, 'device': device})}"]
    collector, output = _Collector(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output), pytest.MonkeyPatch.context() as patch:
        for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):  # they are meant for the user's own tests
            patch.delenv(name, raising=False)
        pytest.main([*arguments, *(f"--tx={spec}" for spec in gateways)], plugins=[collector])
    if collector.interrupted:
        raise KeyboardInterrupt
    if not collector.finished:
        cause = _cause(collector.errors[0] if collector.errors else output.getvalue())
        raise validation.error(f"no worker finished: {cause}")
    if collector.finished < collector.started and not collector.errors:
        collector.errors.append(f"only {collector.finished} of {collector.started} workers gave results")
    return collector.results, collector.errors
