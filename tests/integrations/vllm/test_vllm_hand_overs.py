"""A prefill engine hands KV to a decode engine over real NIXL, on loopback. Nothing is recomputed."""

from importlib.util import find_spec

import pytest
import torch
from integrations.vllm.loading import load
from integrations.vllm.nixl_pair import over_nixl, prefilling
from integrations.vllm.rig import BLOCK, needs_gpu, on_request
from tiny_models import tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("nixl"), reason="nixl is not installed")]
needs_two_devices = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs, or none")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=[on_request, needs_two_devices])])
def test_a_hand_over_to_one_rank(ranks):
    model, sender = (
        tiny_model("llama"),
        {"tensor_parallel_size": ranks} | ({"distributed_executor_backend": "mp"} if ranks > 1 else {}),
    )
    with prefilling(model, **sender) as hand_over, over_nixl(model, "kv_consumer", "abort") as engine:
        prompt, other = engine.text(4 * BLOCK + 5), engine.text(4 * BLOCK + 5)  # of two chunks
        assert load(engine, prompt, transfer=hand_over(prompt)) == "good"
        longer = prompt + engine.text(BLOCK)  # which both engines hit in part
        assert load(engine, longer, keep_cache=True, transfer=hand_over(longer)) == "good"

        assert load(engine, prompt, transfer=hand_over(other)) == "FOREIGN_ARRIVAL"
        assert (engine.last.outputs[0].finish_reason, list(engine.last.outputs[0].token_ids)) == ("error", [])
        assert load(engine, prompt, salt="b", transfer=hand_over(prompt, salt="a")) == "FOREIGN_ARRIVAL"
        assert load(engine, other, transfer=hand_over(other, reused_layer=1)) == "ARRIVAL_CHANGED"

        from_an_unguarded_engine = hand_over(prompt)
        del from_an_unguarded_engine["kvcanary"]
        assert load(engine, prompt, transfer=from_an_unguarded_engine) == "unverified"


@on_request
@pytest.mark.parametrize("kind", ["lfm2", pytest.param("granitemoehybrid", marks=needs_gpu)])
def test_a_recurrent_state_is_handed_over_too(kind, monkeypatch):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    model = tiny_model(kind)  # whose first layer has the state
    with prefilling(model) as hand_over, over_nixl(model, "kv_consumer", "abort") as engine:
        prompt, other = engine.text(2 * BLOCK + 5), engine.text(2 * BLOCK + 5)
        assert load(engine, prompt, transfer=hand_over(prompt)) == "good"
        assert load(engine, prompt, transfer=hand_over(other)) == "FOREIGN_ARRIVAL"
        assert load(engine, other, transfer=hand_over(other, reused_layer=0)) == "ARRIVAL_CHANGED"
