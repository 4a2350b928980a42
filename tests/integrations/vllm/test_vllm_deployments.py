"""Set-ups in which vLLM does something other than the plain engine does."""

import os
import pickle
import pickletools
import subprocess
import sys
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from integrations.vllm.rig import BLOCK, ON_GPU, running
from tiny_models import tiny_model, tiny_tokenizer


@pytest.mark.slow
def test_a_retry_does_not_load_what_the_victim_stored(tmp_path):
    transfer = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    transfer["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path)}
    with running(tiny_model("llama"), "abort", "sweep_bytes=0", kv_transfer_config=transfer) as engine:
        stem, other = engine.text(BLOCK + 2), engine.text(BLOCK + 2)
        engine.generate({"first": stem}, 1)
        (block,) = (
            each.block_id for each in engine.core.scheduler.kv_cache_manager.block_pool.blocks if each.block_hash
        )
        engine.generate({"other": other}, 1)
        with torch.inference_mode():
            engine.runner.kv_caches[0][block] *= -3
        prompt, outputs = stem + engine.text(BLOCK + 2), {}
        for name in ("victim", "retry"):
            engine.add(name, prompt, 2)
            outputs |= engine.drain()
        assert [each.outputs[0].finish_reason for each in outputs.values()] == ["error", "length"]
        assert (outputs["retry"].num_cached_tokens, engine.metric("external_prefix_cache_hits")) == (0, 0)

        engine.forget()
        engine.generate({"other": other}, 1)
        assert engine.metric("external_prefix_cache_hits") == BLOCK


@pytest.mark.slow
def test_a_step_can_be_unpickled_without_kvcanary_and_logged_without_its_salts():
    from vllm.logging_utils.dump_input import prepare_object_to_dump

    with running(tiny_model("llama")) as engine:
        (attached,) = engine.events("attached")
        assert (attached["covered"][0], attached["not_covered"]) == ("layer group 0: full attention, 2 tensors", [])
        scheduler = engine.core.scheduler
        with mock.patch.object(scheduler, "update_from_output", wraps=scheduler.update_from_output) as seen:
            engine.generate({"tenant": engine.text(3)}, 2, salt="a secret")
    steps = [call.args[0] for call in seen.call_args_list]
    report = prepare_object_to_dump(steps)
    assert ("tenant" in report, "a secret" in report) == (True, False)
    opcodes = pickletools.genops(pickle.dumps(steps))
    names = [argument for _, argument, _ in opcodes if isinstance(argument, str)]
    assert "a secret" in names
    assert [name for name in names if name.startswith("kvcanary.")] == []


@pytest.mark.slow
def test_waits_for_the_device_are_allowed_under_vllms_own_check(monkeypatch):
    from kvcanary import Canary

    allowance, waits = mock.MagicMock(), []
    monkeypatch.setattr("vllm.utils.gpu_sync_debug.gpu_sync_allowed", lambda: allowance)
    monkeypatch.setenv("VLLM_GPU_SYNC_CHECK", "warn")
    with running(tiny_model("llama")) as engine:
        engine.generate({"only": engine.text(3)}, 1)

        def wait():
            waits.append(allowance.__enter__.call_count > allowance.__exit__.call_count)

        with mock.patch.object(Canary, "wait", side_effect=wait):
            step = engine.core.scheduler.schedule()  # the empty one, which a server's loop takes by itself
            engine.core.model_executor.execute_model(step)
    assert waits == [True]


@pytest.mark.slow
def test_a_block_that_vllm_should_have_zeroed_is_found_and_nan_in_the_null_block_is_not():
    with running(tiny_model("lfm2"), enable_prefix_caching=False) as engine:

        def serve_over_nan(name):
            with torch.inference_mode():
                next(cache for cache in engine.runner.kv_caches if cache.is_floating_point()).fill_(torch.nan)
            engine.generate({name: engine.text(3)}, 2)
            return engine.findings()

        assert serve_over_nan("healthy") == []
        with mock.patch.object(engine.runner.kv_block_zeroer, "zero_block_ids"):
            assert {reason for reason, _ in serve_over_nan("victim")} == {"NON_FINITE", "NOT_ZEROED"}


def test_a_scheduler_that_leaves_blocks_dirty_is_found_though_they_hold_no_nan():
    with running(tiny_model("lfm2"), enable_prefix_caching=False) as engine:

        def serve_over_ones(name):
            with torch.inference_mode():
                next(cache for cache in engine.runner.kv_caches if cache.is_floating_point()).fill_(1)
            engine.generate({name: engine.text(3)}, 2)
            return engine.findings()

        assert serve_over_ones("healthy") == []
        scheduler, listed = engine.core.scheduler, engine.core.scheduler._get_new_block_ids_to_zero
        with mock.patch.object(scheduler, "_get_new_block_ids_to_zero", side_effect=lambda: listed() and None):
            assert serve_over_ones("victim") == [("NOT_ZEROED", None)]


def test_the_allocators_cap_rises_by_the_memory_that_is_set_aside():
    from kvcanary.integrations.vllm.release import VllmWorker

    class WarmedUp(NamedTuple):
        num_kv_blocks: int

    pool = mock.Mock(bytes_per_block=100, torch_memory_limit=5000, physical_bytes_for=lambda blocks: 100 * blocks)
    worker = object.__new__(VllmWorker)
    worker._runner = SimpleNamespace(extensible_kv_cache=pool, kv_cache_config=SimpleNamespace(kv_cache_groups=[None]))
    assert worker.shrink_measured_pool(WarmedUp(50), lambda size: size - 750) == WarmedUp(42)
    pool.set_torch_memory_limit.assert_called_once_with(5800)


def test_an_engine_on_a_ray_cluster_gets_the_switch(monkeypatch):
    from vllm.ray.ray_env import get_env_vars_to_copy

    from kvcanary.integrations import plugins

    monkeypatch.setenv("KVCANARY", "raise")
    monkeypatch.setenv("KVCANARY_OPTIONS", "poison=1")
    plugins.vllm()
    assert {"KVCANARY", "KVCANARY_OPTIONS"} <= get_env_vars_to_copy()


@pytest.mark.slow
def test_elastic_expert_parallelism_is_refused_at_start_up():
    from kvcanary.integrations.vllm.release import VllmWorker

    read = VllmWorker.features_beyond_reach

    def as_if_elastic(worker):
        with mock.patch.object(worker._config.parallel_config, "enable_elastic_ep", True):
            return read(worker)

    with (
        mock.patch.object(VllmWorker, "features_beyond_reach", as_if_elastic),
        pytest.raises(ValueError, match="cannot check elastic expert parallelism"),
        running(tiny_model("llama"), "raise"),
    ):
        pass


@pytest.mark.slow
def test_an_encoder_has_nothing_to_check_and_is_no_failure(tmp_path):
    import transformers as hf
    from vllm import PoolingParams

    shape = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    hf.BertModel(hf.BertConfig(vocab_size=256, **shape)).save_pretrained(tmp_path)
    options = {"runner": "pooling", "max_model_len": 64, "tokenizer": tiny_tokenizer(), "skip_tokenizer_init": False}
    with running(str(tmp_path), "raise", **options) as engine:
        engine.llm.llm_engine.add_request("only", {"prompt_token_ids": engine.text(5)}, PoolingParams(task="embed"))
        assert engine.drain()["only"].finished
        assert (engine.events("attached")[0]["covered"], engine.findings()) == ([], [])


ONE_RANK = """
import os, sys, torch
from integrations.vllm import bugs
from integrations.vllm.rig import BLOCK, running

rank = int(os.environ["RANK"])
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}/ranks", rank=rank, world_size=2)
options = {"tensor_parallel_size": 2, "distributed_executor_backend": "external_launcher", "seed": 0}
with running(sys.argv[1], "abort", **options) as engine:
    for name in ("neighbour", "victim"):
        engine.add(name, engine.text(BLOCK + 4), 4)
    with bugs.planted(engine.runner, bugs.stray_write if rank else lambda *given: None):
        outputs = engine.drain()
    print("ended:", {name: each.outputs[0].finish_reason for name, each in sorted(outputs.items())})
"""


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="its two ranks meet over gloo, on a CPU")
def test_under_torchrun_every_rank_fails_the_victim_that_one_has_found(tmp_path):
    environment = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    environment |= {"TORCHDYNAMO_DISABLE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", ONE_RANK, tiny_model("llama"), tmp_path]
    ranks = [
        subprocess.Popen(
            command, env=environment | {"RANK": rank, "LOCAL_RANK": rank}, stdout=subprocess.PIPE, text=True
        )
        for rank in "01"
    ]
    try:
        for rank in ranks:
            assert "ended: {'neighbour': 'length', 'victim': 'error'}" in rank.communicate(timeout=400)[0]
    finally:
        for rank in ranks:
            rank.kill()
