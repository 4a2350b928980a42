"""KV from before the weights, or an adapter, changed."""

import pytest
import torch
from integrations.vllm.rig import BLOCK, running, saved_adapter
from tiny_models import tiny_model

pytestmark = pytest.mark.slow


def train(engine):
    """As a trainer does it, past the runner. Doubling is a change that a narrow sum of the bytes would miss."""
    model, name = engine.runner.get_model(), "model.layers.0.input_layernorm.weight"
    with torch.inference_mode():
        model.load_weights([(name, 2 * model.get_parameter(name))])


def test_only_a_new_requests_hit_on_old_kv_is_a_finding():
    with running(tiny_model("llama"), async_scheduling=False) as engine:
        prompt, scheduler = engine.text(2 * BLOCK + 1), engine.core.scheduler
        engine.generate({"first": prompt}, 1)
        engine.llm.collective_rpc("reload_weights")
        engine.generate({"same-weights": prompt}, 1)
        assert engine.findings() == []

        engine.add("in-flight", prompt, 3)
        engine.llm.llm_engine.step()
        train(engine)
        scheduler._preempt_request(scheduler.running.pop(), 0.0)
        hits = engine.runner.req_states.num_computed_tokens_np
        engine.llm.llm_engine.step()
        assert hits[next(iter(engine.runner.req_states.req_id_to_index.values()))] == 2 * BLOCK
        engine.drain()
        fresh = engine.text(BLOCK + 1)
        engine.generate({"fresh": fresh, "twin": fresh}, 1)
        engine.generate({"after-fresh": fresh}, 1)
        assert engine.findings() == []

        engine.generate({"stale": prompt}, 1)
        assert engine.findings() == [("STALE_WEIGHTS", "stale")]
        assert "reset of the prefix cache" in engine.events("violation")[-1]["message"]

        engine.forget()
        for name in ("again", "and-again"):
            engine.generate({name: prompt}, 1)
        assert engine.findings() == []


def test_abort_drops_the_old_kv_of_a_hybrid_model():
    with running(tiny_model("lfm2"), "abort", enable_prefix_caching=True) as engine:
        prompt = engine.text(engine.runner.cache_config.block_size + 3)
        engine.generate({"first": prompt}, 1)
        with torch.inference_mode():
            next(engine.runner.get_model().parameters()).neg_()
        engine.runner.get_model().load_weights([])
        outputs = {}
        for name in ("stale", "retry", "later"):
            engine.add(name, prompt, 1)
            outputs |= engine.drain()
        assert [each.outputs[0].finish_reason for each in outputs.values()] == ["error", "length", "length"]
        assert (outputs["retry"].num_cached_tokens, outputs["later"].num_cached_tokens) == (0, len(prompt) - 3)
        assert engine.findings() == [("STALE_WEIGHTS", "stale")]


def test_every_update_counts_while_weights_take_turns_in_a_buffer():
    """vLLM offloads weights on a GPU only, so this gives the setting to an engine that is already running."""
    with running(tiny_model("llama")) as engine:
        engine.runner.vllm_config.offload_config.prefetch.offload_group_size = 2
        engine.llm.collective_rpc("reload_weights")
        engine.generate({"first": (prompt := engine.text(2 * BLOCK + 1))}, 1)
        engine.generate({"hit": prompt}, 1)
        assert engine.findings() == []

        engine.llm.collective_rpc("reload_weights")  # which no sample of the parameters would notice
        engine.generate({"stale": prompt}, 1)
        assert engine.findings() == [("STALE_WEIGHTS", "stale")]


def test_a_trainer_may_allow_old_kv():
    with running(tiny_model("llama"), canary="allow_stale_weights=1") as engine:
        engine.generate({"first": (prompt := engine.text(BLOCK + 1))}, 1)
        train(engine)
        engine.generate({"stale": prompt}, 1)
        assert (engine.metric("prefix_cache_hits"), engine.findings()) == (BLOCK, [])


def test_an_adapter_that_is_reloaded_in_place_spoils_its_own_kv_alone(tmp_path):
    with running(tiny_model("llama"), enable_lora=True, max_lora_rank=8) as engine:
        prompt, adapter = engine.text(BLOCK + 1), saved_adapter(tmp_path, seed=0)
        engine.generate({"base": prompt}, 1)
        engine.generate({"first": prompt}, 1, lora_request=adapter)
        engine.generate({"same": prompt}, 1, lora_request=saved_adapter(tmp_path, seed=0, load_inplace=True))
        assert engine.findings() == []

        engine.llm.llm_engine.add_lora(saved_adapter(tmp_path, seed=1, load_inplace=True))
        engine.generate({"base": prompt}, 1)
        engine.generate({"stale": prompt}, 1, lora_request=adapter)
        assert engine.findings() == [("STALE_WEIGHTS", "stale")]
