"""Reruns in SGLang: what they find, that nothing else sees them, and when they run. Each feature's test has more."""

import pytest
from integrations.sglang.models import saved_model
from integrations.sglang.rig import ON_GPU, needs_two, running, two_cores

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_engine(_environment):
    with running("llama") as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    shared_engine.forget()
    return shared_engine


def tokens_recomputed(engine):
    return engine.stats().get("tokens_recomputed", 0)


def test_a_mismatch_says_where_the_kv_came_from(engine):
    prompt = engine.text(100)  # it takes two chunks
    outputs = engine.generate({"neighbour": engine.text(8), "victim:wrong_scale": prompt}, 24)
    engine.generate({"heir": prompt + outputs["victim:wrong_scale"]["output_ids"]}, 2)
    found = [
        (each["request_id"], each["origin"], each["layer"], each["position"]) for each in engine.events("violation")
    ]
    assert found[-2:] == [("victim:wrong_scale", "decode", 1, 100), ("heir", "prefix hit", 1, 100)]
    assert [reason for reason, _ in engine.findings()] == ["RECOMPUTE_MISMATCH"] * 2


def test_a_request_is_recomputed_though_an_earlier_one_with_its_id_was_reported(engine):
    name = "victim:wrong_scale"
    for _ in range(2):
        engine.generate({"neighbour": engine.text(8), name: engine.text(8)}, 8)
        assert engine.findings() == [("RECOMPUTE_MISMATCH", name)]


def test_the_step_that_overlap_runs_past_a_stop_token_is_recomputed_too(engine):
    prompt, before = engine.text(20), tokens_recomputed(engine)
    output = engine.generate({"by length": prompt}, 6)["by length"]["output_ids"]
    assert tokens_recomputed(engine) - before == 20 + 5
    engine.generate({"by token": prompt}, 6, ignore_eos=False, stop_token_ids=[output[2]])
    assert tokens_recomputed(engine) - before == 20 + 5 + 20 + 3
    assert engine.findings() == []


def test_the_engine_counts_nothing_of_a_rerun_and_caches_nothing():
    def serve(share):
        with running("llama", canary=f"recompute={share}") as engine:
            prompts = [engine.text(30), engine.text(90)]
            outputs = [engine.generate({"only": prompt}, 4)["only"] for prompt in prompts * 2]
            answers = [(each["output_ids"], each["meta_info"]["cached_tokens"]) for each in outputs]
            return engine.recomputed(), (answers, engine.ask("own_accounts"), engine.stats()["steps"])

    (none, without), (all_four, with_reruns) = serve(0), serve(1)
    assert (none, all_four) == (0, 4)
    assert with_reruns == without


def test_a_flush_and_an_update_succeed_while_reruns_wait(engine):
    before = engine.recomputed()
    assert engine.ask("at_once_after", engine.request("flushed", engine.text(20), 1), "flush_cache")
    update = ("update_weights_from_disk", saved_model("llama", 1))
    assert engine.ask("at_once_after", engine.request("updated", engine.text(20), 1), *update)
    assert (engine.recomputed() - before, engine.findings()) == (2, [])


def test_a_busy_engine_makes_time_for_them():
    with running("llama", variables={"RIG_DUE_FORWARDS": "1"}) as engine:
        busy, short = (
            engine.request("busy", engine.text(4), 200 if ON_GPU else 100),
            engine.request("short", engine.text(70), 2),
        )
        assert engine.ask("recomputed_while_busy", busy, short) == 1
        assert (engine.recomputed(), engine.findings()) == (2, [])


def test_a_busy_engine_leaves_a_long_one_for_when_it_is_idle():
    with running("llama", variables={"RIG_DUE_FORWARDS": "1"}) as engine:
        busy, long = engine.request("busy", engine.text(4), 100), engine.request("long", engine.text(140), 2)
        assert engine.ask("recomputed_while_busy", busy, long) == 0
        assert (engine.recomputed(), engine.findings()) == (2, [])


@pytest.mark.parametrize("sleeps", [True, False])
def test_what_waits_is_recomputed_though_the_engine_is_shut_down_at_once(sleeps):
    with running("llama", sleep_on_idle=sleeps) as engine:
        engine.generate({"neighbour": engine.text(8), "victim:wrong_scale": engine.text(8)}, 8, settle=False)
        engine.shut_down()
        assert (engine.findings(), engine.recomputed()) == ([("RECOMPUTE_MISMATCH", "victim:wrong_scale")], 2)


def test_in_abort_mode_the_wrong_kv_leaves_the_cache():
    with running("llama", "abort") as engine:
        prompt = engine.text(8)
        engine.generate({"neighbour": engine.text(8), "victim:wrong_scale": prompt}, 8)
        assert engine.findings() == [("RECOMPUTE_MISMATCH", "victim:wrong_scale")]
        assert engine.generate({"retry": prompt}, 8)["retry"]["meta_info"]["cached_tokens"] == 0
        assert engine.findings() == []


@needs_two
def test_two_ranks_keep_step_when_only_one_suspects_or_fails():
    with running("llama", variables=two_cores(), tp_size=2) as engine:
        engine.serve_a_mix(4)
        assert engine.strike("wrong_scale_on_the_last_rank", new_tokens=8) == ({"RECOMPUTE_MISMATCH"}, set())

        engine.generate({"neighbour": engine.text(8), "victim:guard_fails_on_the_last_rank": engine.text(8)}, 4)
        assert len(engine.generate({"later": engine.text(8)}, 4)["later"]["output_ids"]) == 4
        healthy, failed = sorted(engine.statuses(), key=lambda status: status.rank)
        assert (healthy.failure, bool(failed.failure)) == (None, True)
        assert healthy.not_recomputed == {"since a rank is not guarded": 3}
