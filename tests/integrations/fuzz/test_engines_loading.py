"""Refusals, tested with stand-in packages so that neither engine is needed."""

import sys
from pathlib import Path

import pytest
from integrations.fuzz.harness import run_offline

from kvcanary.engine import Request
from kvcanary.integrations import sglang, vllm
from kvcanary.integrations.bookkeeping import Script

FACTORIES = {"vllm": vllm.VllmFactory, "sglang": sglang.SglangFactory}


@pytest.fixture(params=FACTORIES)
def package(request, monkeypatch):
    """An engine's name, with whatever was imported of it put aside."""
    prefixes = (request.param, f"kvcanary.integrations.{request.param}.fuzz._")
    for name in [name for name in sys.modules if name.startswith(prefixes)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    yield request.param
    for name in [name for name in sys.modules if name.startswith(prefixes)]:
        del sys.modules[name]


@pytest.fixture
def install(package, tmp_path, monkeypatch):
    def write(source):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    return write


def test_a_missing_engine_is_named_with_the_tested_version(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"^kv-canary: {package} is not installed \(tested: \d.*docs/vllm-sglang"):
        FACTORIES[package]()


def test_a_missing_dependency_is_named(package, install):
    install("import a_light_dependency")
    with pytest.raises(ImportError, match=rf"^kv-canary: {package} needs the module a_light_dependency"):
        FACTORIES[package]()


@pytest.mark.parametrize("source", ["", "raise RuntimeError(__name__ + ' was built for another torch')"])
def test_other_internals_are_refused_and_leave_no_stand_ins(package, install, source):
    install(source)
    before = sys.modules.get("torchvision")
    with pytest.raises(ValueError, match=rf"^kv-canary: the internals of {package} .* \(tested: \d.*{package}"):
        FACTORIES[package]()
    assert sys.modules.get("torchvision") is before


@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (vllm.VllmFactory, {"prefix_caching": 1}),
        (vllm.VllmFactory, {"async_scheduling": None}),
        (vllm.VllmFactory, {"policy": "lifo"}),
        (vllm.VllmFactory, {"long_prefill_threshold": -1}),
        (vllm.VllmFactory, {"sliding_window": 0}),
        (vllm.VllmFactory, {"draft_tokens": 1.5}),
        (vllm.VllmFactory, {"draft_tokens": 1, "async_scheduling": True}),
        (sglang.SglangFactory, {"cache": "chunk"}),
    ],
)
def test_a_bad_option_is_named(factory, options):
    with pytest.raises(ValueError, match=f"^kv-canary: {next(iter(options))} "):
        factory(**options)


def test_the_recipe_installs_the_tested_versions():
    recipe = (Path(__file__).parents[3] / "scripts" / "engines.txt").read_text().splitlines()
    pinned = dict(line.split("==") for line in recipe if "==" in line)
    assert pinned["vllm"] in vllm.RELEASE.tested.split()
    assert pinned["sglang"] in sglang.RELEASE.tested.split()


def test_scripts_keep_salts_and_samples_apart():
    salts = [Script(Request(0, (1,), salt=salt), 0, 8).cache_salt for salt in (None, "", "a")]
    assert len({salt or None for salt in salts}) == 3
    request = Request(0, (5, 6), max_new_tokens=2, samples=2)
    first, second = (Script(request, sample, 8).tokens for sample in range(2))
    assert (first[:2], second[:2], len(first), len(second)) == ((5, 6), (5, 6), 4, 4)
    assert first != second


def test_the_offline_check_can_fail():
    result = run_offline("sys.audit('socket.connect', None, 'only an event')")
    assert result.returncode == 3
    assert "network call" in result.stderr
