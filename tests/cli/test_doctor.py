"""`kvcanary doctor`, on a toy package that stands in for an engine."""

import os
import subprocess
import sys
from importlib import invalidate_caches
from importlib.metadata import version

import pytest
import torch

from kvcanary import cli
from kvcanary.cli import _doctor
from kvcanary.integrations.vllm import needs
from kvcanary.serving.versions import ESSENTIAL, Release

SOURCE = """
raise RuntimeError("the doctor must not import an engine")

class Scheduler:
    def schedule(self): ...
    def free(self, slots): ...
    def reload(self): ...
"""
NEEDS = {
    ESSENTIAL: ["toy_engine.core:Scheduler.schedule"],
    "freed slots": ["toy_engine.core:Scheduler.free(slots)"],
    "old weights": ["toy_engine.core:Scheduler.reload"],
}


@pytest.fixture
def doctor(tmp_path, monkeypatch, capfd):
    """Gives the status, and the lines about the engine."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    monkeypatch.setattr(needs, "RELEASE", Release("toy_engine", "1.0", "", NEEDS))
    monkeypatch.setattr(_doctor, "_ENGINES", {"vllm": "VLLM_PLUGINS"})

    def run(source):
        if source is not None:
            (tmp_path / "toy_engine").mkdir()
            (tmp_path / "toy_engine" / "__init__.py").touch()
            (tmp_path / "toy_engine" / "core.py").write_text(source)
            invalidate_caches()
        status, output = cli.main(["doctor"]), capfd.readouterr().out
        return status, [line.strip() for line in output[output.index("toy_engine") :].splitlines()]

    return run


def test_a_release_with_every_name_has_every_check(doctor):
    assert doctor(SOURCE) == (0, ["toy_engine (unknown version) (tested: 1.0)", *(f"checks: {each}" for each in NEEDS)])


def test_an_engine_that_is_not_installed_is_no_fault(doctor):
    assert doctor(None) == (0, ["toy_engine: not installed"])


def test_a_renamed_argument_ends_its_own_check_and_comes_with_advice(doctor):
    status, (_, essential, frees, weights, advice) = doctor(SOURCE.replace("slots", "indices"))
    assert (status, essential, weights) == (1, f"checks: {ESSENTIAL}", "checks: old weights")
    assert frees == "does not check: freed slots, since this release lacks toy_engine.core:Scheduler.free(slots)"
    assert "install a tested release" in advice


@pytest.mark.parametrize("source", [SOURCE.replace("def schedule", "def plan"), SOURCE + "def broken(:"])
def test_no_check_is_promised_without_the_essential_one(doctor, source):
    status, (_, verdict, _advice) = doctor(source)
    assert (status, verdict) == (1, "cannot be guarded, since this release lacks toy_engine.core:Scheduler.schedule")


@pytest.mark.parametrize(("plugins", "status"), [("other", 1), ("", 1), ("other,kvcanary", 0)])
def test_a_list_of_plugins_must_name_kvcanary(doctor, monkeypatch, plugins, status):
    monkeypatch.setenv("VLLM_PLUGINS", plugins)
    found, lines = doctor(SOURCE)
    assert (found, any("leaves kvcanary out" in line for line in lines)) == (status, bool(status))


@pytest.mark.slow
def test_it_names_what_is_really_installed():
    variables = {name: value for name, value in os.environ.items() if not name.endswith("_PLUGINS")}
    done = subprocess.run([sys.executable, "-m", "kvcanary", "doctor"], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for text in (f"torch {torch.__version__}", "\nTriton", "\nGPU", f"transformers {version('transformers')} (tested"):
        assert text in done.stdout
