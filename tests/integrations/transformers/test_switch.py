"""transformers under `kvcanary run`, beyond what the contract suite asks of every engine."""

import gc
import os
import subprocess
import sys
import time
import uuid
import weakref
from types import ModuleType

import pytest
from integrations.transformers import faults
from integrations.transformers.rig import (
    HAS_SECTORS,
    PROMPTS,
    Setup,
    decoding,
    generate,
    running_on,
    switched_on,
    tiny_model,
)

from kvcanary import CanaryViolation
from kvcanary.integrations.transformers import attach
from kvcanary.integrations.transformers.hooks import install
from kvcanary.integrations.transformers.release import BATCHING_MODULE
from kvcanary.serving.settings import Settings


@pytest.mark.parametrize(
    ("mode", "error", "text"), [("raise", CanaryViolation, "KV_CHANGED"), ("abort", ValueError, "in abort mode")]
)
def test_what_stops_the_engine_reaches_its_caller(mode, error, text, kvcanary_device):
    model = tiny_model("full", kvcanary_device)
    with switched_on(mode, "plant_at_step=1"), running_on(kvcanary_device), pytest.raises(error, match=text):
        model.generate_batch(PROMPTS[:1], decoding(), Setup().config(), progress_bar=False)


def test_a_request_id_need_not_be_a_string():
    name = uuid.UUID(int=7)
    with switched_on(options="plant_at_step=1") as switch:
        manager = tiny_model("full").init_continuous_batching(decoding(3), Setup().config())
        manager.add_request([1, 2, 3], request_id=name)
        manager.start()
        manager.stop()
        assert (switch.findings()[0], switch.failures()) == (("KV_CHANGED", str(name)), [None])


def test_an_engine_inside_attach_is_checked_once_and_counts_in_the_verdict():
    with switched_on() as switch:
        with faults.flipped_bit(), attach("log") as canary:
            generate(Setup(), prompts=PROMPTS[:1])
        (status,) = switch.statuses()
    assert status.stats["steps"] == canary.report().steps == 8
    assert status.reasons["KV_CHANGED"] == len(canary.report().violations) > 0


def test_an_engine_that_outlives_attach_is_not_passed_over():
    model = tiny_model("full")
    with switched_on() as switch:
        with attach():
            model.generate_batch(PROMPTS, decoding(), Setup().config(), progress_bar=False, persistent_manager=True)
        model.generate_batch(PROMPTS, decoding(), Setup().config(), progress_bar=False, persistent_manager=True)
        model.destroy_cached_continuous_batching_manager()
        inside, outside = switch.failures()
    assert (inside, "holds KV" in outside) == (None, True)


@pytest.mark.skipif(not HAS_SECTORS, reason="5.17 crashes on an empty forward")
def test_a_fork_that_computes_nothing_is_no_unchecked_forward():
    with switched_on() as switch:
        manager = tiny_model("full").init_continuous_batching(decoding(2, samples=2), Setup().config())
        manager.start()
        for last in range(5):
            manager.add_request([1, 2, 3, 4, last])
            assert [manager.get_result(timeout=60).error for _ in range(2)] == [None, None]
        manager.stop()
        assert switch.failures() == [None]


@pytest.mark.parametrize("joins", [True, False])
def test_a_pool_is_let_go_after_a_stop_that_does_not_wait(joins):
    def start():
        return tiny_model("full").init_continuous_batching(decoding(), Setup().config())

    with switched_on():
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
    module = ModuleType(BATCHING_MODULE)
    module.ContinuousBatchingManager = type("Manager", (), {})
    monkeypatch.setenv("KVCANARY_BOARD", str(tmp_path))
    install(Settings("raise"), module)
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="the internals of transformers"):
        module.ContinuousBatchingManager()


@pytest.mark.slow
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
