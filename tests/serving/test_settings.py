"""The switch's variables."""

import subprocess
import sys

import pytest

from kvcanary.serving.settings import Settings, from_environment


@pytest.mark.parametrize("value", ["", " ", "0", "off", "NONE"])
def test_it_is_off_whatever_the_options(monkeypatch, value):
    monkeypatch.setenv("KVCANARY", value)
    monkeypatch.setenv("KVCANARY_OPTIONS", "nonsense")
    assert from_environment() is None


def test_other_spacing_and_case_read_alike(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVCANARY", " Abort\r")
    monkeypatch.setenv("KVCANARY_OPTIONS", " poison = True, kv_audit_bytes=1_000,,exit_audit=0,poison=no\r")
    monkeypatch.setenv("KVCANARY_EVENTS", "events")
    canary = {"poison": False, "kv_audit_bytes": 1000}
    assert from_environment() == Settings("abort", canary, str(tmp_path / "events"), exit_audit=False)


@pytest.mark.parametrize(
    ("mode", "options", "text"),
    [
        ("1", "", "KVCANARY must be log, raise, abort or empty, got '1'"),
        ("log", "posion=1", "there is no option 'posion'"),
        ("log", "receipts=redis://user:12,secret@host", "there is no option of that name;"),
        ("log", f"incidents={__file__}", "incidents must be the path of a folder"),
        ("log", "poison", "poison must be true or false, got 'poison'"),
        ("log", "kv_audit_bytes=-1", "kv_audit_bytes must be a whole number"),
        ("log", "kv_audit_bytes=__import__('os')", "kv_audit_bytes must be a whole number"),
        ("log", "stats_seconds=nan", "stats_seconds must be a positive number"),
        ("log", "recompute=50%", "recompute must be a share from 0 to 1"),
        ("log", "recompute=2", "recompute must be a share from 0 to 1"),
        ("log", "check_unowned=pages", "check_unowned must be true or false or tails"),
        ("log", "backend=cuda", "backend must be auto or triton or reference"),
    ],
)
def test_a_bad_value_is_named(monkeypatch, mode, options, text):
    monkeypatch.setenv("KVCANARY", mode)
    monkeypatch.setenv("KVCANARY_OPTIONS", options)
    with pytest.raises(ValueError, match=text):
        from_environment()


def test_with_the_switch_off_the_plugins_import_nothing_heavy(monkeypatch):
    monkeypatch.delenv("KVCANARY", raising=False)
    program = """
import sys, importlib.metadata as m
plugins = [each for each in m.distribution("kvcanary").entry_points if each.group.startswith(("vllm", "sglang"))]
for each in plugins:
    each.load()()
assert plugins and not {"torch", "numpy", "vllm", "sglang", "triton"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
