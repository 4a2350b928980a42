"""`kvcanary fuzz --server` around `vllm serve` and SGLang's own server."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest
from integrations.sglang.rig import very_slow
from ports import unclaimed_port

from kvcanary import cli
from kvcanary.strategies import load_case

pytestmark = pytest.mark.slow
SERVE = Path(__file__).with_name("serve.py")


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    def run(engine, *arguments, flags=(), bug=""):
        if importlib.util.find_spec(engine) is None:
            pytest.skip(f"{engine} is not installed; scripts/test-engines builds an environment with it")
        monkeypatch.setenv("RIG_PLANT", bug and f"server_bugs:{bug}")
        port = unclaimed_port()
        own = [*arguments, "--json", "--patience", 240, "--server", f"http://127.0.0.1:{port}"]
        status = cli.main(list(map(str, [*own, "--", sys.executable, SERVE, engine, port, *flags])))
        print(output := capsys.readouterr().out, file=sys.stderr)  # so that a second run does not read it too
        return status, json.loads(output)

    monkeypatch.chdir(tmp_path)
    return run


def test_vllm_is_clean_after_one_case(run):
    status, verdict = run("vllm", "fuzz", "--seed", 1, "--cases", 1)
    assert (status, verdict["control"]) == (0, "found")
    assert verdict["reached"].keys() >= {"prefix_hit", "batch", "salt", "samples"}
    assert verdict["checked"]["requests_recomputed"] >= verdict["requests"]


@pytest.mark.parametrize("engine", [pytest.param("vllm", marks=very_slow), "sglang"])
def test_three_cases_reach_all_that_a_plain_server_has(run, engine):
    """The third fills the prefix cache, so that its reruns must evict."""
    status, verdict = run(engine, "fuzz", "--seed", 1, "--cases", 3)
    assert (status, verdict["control"]) == (0, "found")
    wanted = {"prefix_hit", "chunked_prefill", "eviction", "preemption", "batch", "cancel", "salt", "samples"}
    assert verdict["reached"].keys() == wanted
    assert verdict["checked"]["requests_recomputed"] >= 0.7 * verdict["requests"]


@very_slow
def test_sglang_with_larger_pages_is_made_to_preempt(run):
    status, verdict = run("sglang", "fuzz", "--seed", 1, "--cases", 40, flags=["--page-size", 8])
    assert (status, "preemption" in verdict["reached"]) == (0, True)


@very_slow
def test_vllm_with_adapters_is_clean(run):
    status, verdict = run("vllm", "fuzz", "--seed", 1, "--cases", 2, flags=["--enable-lora", "--max-loras", 2])
    assert (status, verdict["server"]["adapters"], "adapter" in verdict["reached"]) == (0, 2, True)


@very_slow
def test_sglang_with_a_host_tier_is_clean_through_its_openai_api(run):
    from integrations.sglang.rig import hicache, server_flags
    from tiny_models import tiny_tokenizer

    flags = [*server_flags(hicache()), "--tokenizer-path", tiny_tokenizer()]
    status, verdict = run("sglang", "fuzz", "--seed", 1, "--cases", 5, flags=flags)
    assert (status, "load" in verdict["reached"]) == (0, True)
    assert any(gap.startswith("allocations and frees") for gap in verdict["not_checked"])


@very_slow
@pytest.mark.parametrize("bug", ["vllm_forgets_the_parent", "sglang_cuts_salts_short"])
def test_a_bug_is_found_shrunk_and_gone_once_it_is_mended(run, bug):
    engine = bug.partition("_")[0]
    status, verdict = run(engine, "fuzz", "--seed", 1, "--cases", 9, "--shrink", 120, bug=bug)
    (finding,) = verdict["findings"]
    assert (status, finding["recurrences"]) == (1, finding["tries"])
    assert finding["tries"] > 0
    assert len(load_case(finding["file"]).requests) <= 4
    assert run(engine, "replay", finding["file"], "--tries", 1)[0] == 0


@very_slow
@pytest.mark.parametrize("bug", ["vllm_forgets_the_parent", "sglang_cuts_salts_short"])
def test_the_case_that_a_server_saves_with_an_incident_brings_its_bug_back(run, bug, tmp_path):
    engine, saving = bug.partition("_")[0], ["--option", f"incidents={tmp_path / 'incidents'}"]
    assert run(engine, "fuzz", "--seed", 1, "--cases", 9, "--shrink", 0, *saving, bug=bug)[0] == 1
    first = min((tmp_path / "incidents").glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
    status, verdict = run(engine, "replay", first, "--tries", 1, bug=bug)
    (finding,) = verdict["findings"]
    assert status == 1
    assert first.with_suffix(".txt").read_text().split(": ")[1].split()[0] in finding["causes"]


@very_slow
def test_a_crash_is_found(run):
    status, verdict = run("vllm", "fuzz", "--seed", 1, "--cases", 3, "--shrink", 0, bug="vllm_dies_of_a_preemption")
    (finding,) = verdict["findings"]
    assert (status, finding["causes"]) == (1, ["crash"])
    assert "a planted crash" in Path(finding["log"]).read_text()
