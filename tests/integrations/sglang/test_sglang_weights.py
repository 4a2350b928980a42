"""KV from before an update of the weights: a finding for a new request, and none for one that was in flight."""

import pytest
import torch
from integrations.sglang.models import saved_model
from integrations.sglang.rig import ON_GPU, hicache, running

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_engine(_environment):
    with running("llama") as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    shared_engine.forget()
    return shared_engine


def cached_tokens(engine, name, prompt):
    return engine.generate({name: prompt}, 3)[name]["meta_info"]["cached_tokens"]


def test_only_a_hit_on_kv_from_old_weights_is_a_finding(engine):
    old, new = engine.text(20), engine.text(20)
    cached_tokens(engine, "before", old)
    assert engine.ask("new_weights", saved_model("llama", 1), False)
    assert [cached_tokens(engine, name, new) for name in ("cold", "warm")] == [0, 19]
    assert engine.findings() == []
    assert cached_tokens(engine, "stale", old) == 19
    assert engine.findings() == [("STALE_WEIGHTS", "stale")]


@pytest.mark.parametrize("update", ["flushes", "fails", "changes nothing"])
def test_an_update_that_leaves_no_old_kv_raises_no_alarm(engine, update, tmp_path):
    prompt = engine.text(20)
    assert engine.ask("new_weights", saved_model("llama"), True)
    cached_tokens(engine, "before", prompt)
    if update == "changes nothing":
        assert engine.ask("new_weights", saved_model("llama"), False)
    elif update == "flushes":
        assert engine.ask("new_weights", saved_model("llama", 2), True)
    else:
        assert not engine.ask("new_weights", str(tmp_path), False)
    assert [cached_tokens(engine, name, prompt) for name in ("first", "second")][-1] == 19
    assert engine.findings() == []


@pytest.mark.parametrize(("pause", "seed"), [("in_place", 1), ("retract", 2)])
def test_a_request_in_flight_carries_on_with_no_finding(engine, pause, seed):
    prompt = engine.text(20)
    request = engine.request("in flight", prompt, 200 if ON_GPU else 60)
    output = engine.ask("new_weights_while_busy", request, saved_model("llama", seed), pause)
    assert output["meta_info"]["num_retractions"] == (pause == "retract")
    assert engine.findings() == []
    cached_tokens(engine, "later", prompt)
    assert engine.findings() == [("STALE_WEIGHTS", "later")]


def test_an_update_in_parts(engine):
    prompt, part = engine.text(20), [("model.norm.weight", torch.full((128,), 3.0))]
    for name, findings in [("changed", [("STALE_WEIGHTS", "changed")]), ("same again", [])]:
        engine.forget()
        cached_tokens(engine, "before", prompt)
        assert engine.ask("new_weights_in_parts", part)
        assert (cached_tokens(engine, name, prompt), engine.findings()) == (19, findings)


def test_weights_that_a_trainer_writes_to_directly_give_no_mismatch(engine):
    engine.generate({"neighbour": engine.text(8), "victim:weights_written_directly": engine.text(8)}, 8)
    assert engine.findings() == []
    assert engine.statuses()[0].not_recomputed["across an update of the weights"] >= 2


def test_a_hit_on_kv_from_before_a_write_straight_into_the_parameters_is_found():
    with running("llama") as engine:
        assert hit_after_an_unseen_write(engine) == [("RECOMPUTE_MISMATCH", "hit")]


def hit_after_an_unseen_write(engine):
    prompt = engine.text(20)
    engine.generate({"before": prompt}, 1)
    assert engine.ask("write_into_the_weights")
    outputs = engine.generate({"miss": engine.text(3), "hit": prompt}, 1)
    assert outputs["hit"]["meta_info"]["cached_tokens"] == 19
    return engine.findings()


def test_kv_from_the_host_tier_is_as_old_as_it_was():
    with running("llama", **hicache()) as engine:
        for prompt in (prompts := [engine.text(60) for _ in range(6)]):  # the last ones push the first to the host
            cached_tokens(engine, "filler", prompt)
        assert engine.ask("new_weights", saved_model("llama", 1), False)
        output = engine.generate({"loaded": prompts[0]}, 2)["loaded"]
        assert output["meta_info"]["cached_tokens_details"]["host"]
        assert engine.findings() == [("STALE_WEIGHTS", "loaded")]


def test_a_trainer_may_allow_old_kv():
    with running("llama", canary="allow_stale_weights=1") as engine:
        prompt = engine.text(20)
        cached_tokens(engine, "before", prompt)
        assert engine.ask("new_weights", saved_model("llama", 1), False)
        assert (cached_tokens(engine, "after", prompt), engine.findings()) == (19, [])
        assert hit_after_an_unseen_write(engine) == []
