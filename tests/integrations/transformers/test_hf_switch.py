"""transformers under `kvcanary run`, and under the same hooks in this process."""

import gc
import json
import os
import subprocess
import sys
import time
import weakref
from contextlib import contextmanager

import pytest

pytest.importorskip("transformers", reason="transformers is not installed")

from integrations.transformers import faults
from integrations.transformers.rig import HAS_SECTORS, PROMPTS, Setup, decoding, generate, running_on, tiny_model

from kvcanary import CanaryViolation
from kvcanary.integrations.transformers import attach
from kvcanary.integrations.transformers._switch import _Switch, install
from kvcanary.serving import status_files
from kvcanary.serving.settings import Settings


@pytest.fixture
def switched(tmp_path, monkeypatch):
    @contextmanager
    def on(mode="log", canary=None, **options):
        switch, events = _Switch(Settings(mode, canary or {}, str(tmp_path / "events"), **options)), []
        switch._install()
        try:
            yield events
        finally:
            switch._detach()
            events += map(json.loads, (tmp_path / "events").read_text().splitlines())

    (tmp_path / "events").touch()
    monkeypatch.setenv(status_files.VARIABLE, str(tmp_path))
    return on


def found(events):
    return {(each["reason"], each["request_id"]) for each in events if each["event"] == "violation"}


def failures():
    return [each["failure"] for each in status_files.statuses(status_files.folder())]


@pytest.mark.parametrize("mode", ["log", "raise"])
@pytest.mark.parametrize(
    "setup", [Setup(), Setup("hybrid", asynchronous=True, graphs=True), Setup("sliding", offload=True)], ids=str
)
def test_a_healthy_engine_is_clean_and_each_request_is_audited(switched, setup, mode, kvcanary_device):
    with switched(mode, canary={"poison": True, "check_finite": True}) as events:
        outputs = generate(setup, kvcanary_device)
    assert [output.error for output in outputs.values()] == [None] * len(PROMPTS)
    assert (events[0]["event"], found(events), failures()) == ("attached", set(), [None])
    assert events[-1]["exit_audits"] >= len(PROMPTS)
    assert events[-1]["tokens_written"] > 0 == events[-1]["violations_found"]


def test_the_exit_audit_finds_what_no_step_looked_at(switched, kvcanary_device):
    with switched(canary={"kv_audit_bytes": 0}, sweep_bytes=0) as events, faults.flipped_bit():
        generate(Setup(), kvcanary_device, PROMPTS[:1])
    assert found(events) == {("KV_CHANGED", "req_0")}


@pytest.mark.parametrize(
    ("mode", "error", "text"), [("raise", CanaryViolation, "KV_CHANGED"), ("abort", ValueError, "in abort mode")]
)
def test_what_stops_the_engine_reaches_its_caller(switched, mode, error, text, kvcanary_device):
    model = tiny_model("full", kvcanary_device)
    with switched(mode, plant_at_step=1), running_on(kvcanary_device), pytest.raises(error, match=text):
        model.generate_batch(PROMPTS[:1], decoding(), Setup().config(), progress_bar=False)


def test_an_engine_inside_attach_is_left_to_it(switched):
    with switched() as events, attach() as canary:
        generate(Setup())
    canary.assert_clean()
    assert events == []


def test_an_engine_that_outlives_attach_is_not_passed_over(switched):
    model = tiny_model("full")
    with switched():
        with attach():
            model.generate_batch(PROMPTS, decoding(), Setup().config(), progress_bar=False, persistent_manager=True)
        model.generate_batch(PROMPTS, decoding(), Setup().config(), progress_bar=False, persistent_manager=True)
        model.destroy_cached_continuous_batching_manager()
    assert ["holds KV" in each for each in failures()] == [True]


@pytest.mark.skipif(not HAS_SECTORS, reason="5.17 crashes on an empty forward")
def test_a_fork_that_computes_nothing_is_no_unchecked_forward(switched):
    with switched():
        manager = tiny_model("full").init_continuous_batching(decoding(2, samples=2), Setup().config())
        manager.start()
        for last in range(5):
            manager.add_request([1, 2, 3, 4, last])
            assert [manager.get_result(timeout=60).error for _ in range(2)] == [None, None]
        manager.stop()
    assert failures() == [None]


@pytest.mark.parametrize("joins", [True, False])
def test_a_pool_is_let_go_after_a_stop_that_does_not_wait(switched, joins):
    def start():
        return tiny_model("full").init_continuous_batching(decoding(), Setup().config())

    with switched():
        (manager := start()).start()
        manager.add_request([1, 2, 3])
        manager.get_result(timeout=60)
        pool, thread = weakref.ref(manager.batch_processor.cache), manager._generation_thread
        with manager.input_queue.mutex:  # so that the engine's thread outlasts the call
            manager.stop(block=False)
        manager.join(time.perf_counter()) if joins else thread.join()
        del manager, thread
        gc.collect()
        if not joins:
            start()
        gc.collect()
        assert pool() is None


def test_another_release_is_refused_only_when_its_engine_is_used(monkeypatch, tmp_path):
    class Manager:
        pass

    monkeypatch.setenv("KVCANARY_BOARD", str(tmp_path))
    monkeypatch.delattr("transformers.generation.continuous_batching.continuous_api.ContinuousBatchProcessor")
    install(Settings("raise", {}), Manager)
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="the internals of transformers"):
        Manager()


def test_run_reaches_a_program_that_has_never_heard_of_kvcanary(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('their own start-up')")
    program = """
import transformers as hf
size = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": 8}
model = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**size), attn_implementation="sdpa")
model._supports_flash_attn = False
batching = hf.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=8, use_cuda_graph=False)
model.generate_batch([[1, 2, 3]], hf.GenerationConfig(max_new_tokens=2, eos_token_id=-1), batching, progress_bar=False)
"""
    command = [sys.executable, "-m", "kvcanary", "run", "--", sys.executable, "-c", program]
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("their own start-up") >= 2
    assert "1 worker attached: 2 steps, 4 new tokens, 3 prefix entries" in done.stderr
