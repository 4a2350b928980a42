"""The benchmark gate, fed made-up samples on a made-up GPU."""

import json
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def run(pytester, monkeypatch):
    pytester.makeconftest((BENCHMARKS / "conftest.py").read_text())
    pytester.syspathinsert(BENCHMARKS)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "Some GPU/80GB")

    def run(*arguments, name="step", microseconds=100):
        pytester.makepyfile(test_speed=f"def test_{name}(measure): measure([{microseconds}e-6] * 5)")
        return pytester.runpytest_inprocess(
            "-p", "no:cacheprovider", "--assert=plain", "--import-mode=importlib", *arguments
        )

    monkeypatch.setattr("sys.dont_write_bytecode", True)
    return run


@pytest.mark.filterwarnings("ignore:Benchmarks are automatically disabled")
def test_the_gate(run, pytester):
    assert run("--gate").ret == pytest.ExitCode.USAGE_ERROR
    assert run("--save-baseline").ret == 0
    saved = json.loads((pytester.path / "baselines" / "Some-GPU-80GB.json").read_text())
    assert saved["results"] == {"test_speed::test_step": {"median_us": 100}}
    assert run("--gate", microseconds=105).ret == 0
    run("--gate", microseconds=120).stdout.fnmatch_lines(["*20% over its baseline*", "*1 failed*"])
    run("--gate", name="renamed").stdout.fnmatch_lines(["*has no baseline*", "*1 failed*"])
    for silencer in (["-n", "2"], ["--benchmark-disable"], ["--benchmark-skip"], ["--tiny"], ["-k", "nothing"]):
        assert run("--gate", *silencer).ret != 0


def test_the_committed_baselines_open():
    from gate import Baseline

    paths = list((BENCHMARKS / "baselines").glob("*.json"))
    assert paths
    assert all(Baseline.load(path).results for path in paths)
