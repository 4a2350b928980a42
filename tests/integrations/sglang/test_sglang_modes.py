"""What abort and raise do with a finding, and what each mode does with an engine that cannot be checked."""

import pytest
from integrations.sglang.rig import ON_GPU, EngineDiedError, needs_two, running, storage, two_cores, very_slow

pytestmark = pytest.mark.slow


def assert_only_the_victim_fails(engine, bug):
    name, stem = f"victim:{bug}", engine.text(16)
    # SGLang's own abort would also take the second, whose id begins with the victim's.
    prompts = {name: stem + engine.text(8), f"{name}:neighbour": engine.text(24)}
    healthy = engine.generate({f"healthy{number}": each for number, each in enumerate(prompts.values())}, 12)
    engine.forget()
    (victim, neighbour), (expected, unchanged) = engine.generate(prompts, 12).values(), healthy.values()
    assert {who for _, who in engine.findings()} - {None} == {name}
    finish = victim["meta_info"]["finish_reason"]
    assert (finish["type"], finish["status_code"], finish["message"][:10]) == ("abort", 503, "kv-canary:")
    assert neighbour["output_ids"] == unchanged["output_ids"]

    retry = engine.generate({"retry": prompts[name]}, 12)["retry"]
    assert retry["meta_info"]["cached_tokens"] == 0
    assert ON_GPU or retry["output_ids"] == expected["output_ids"]  # a GPU's sums depend on the batch
    assert engine.generate({"again": prompts[name]}, 2)["again"]["meta_info"]["cached_tokens"]
    assert engine.findings() == []
    return victim["output_ids"]


def test_abort_fails_the_victim_alone_and_a_retry_is_computed_afresh():
    with running("llama", "abort") as engine:
        # These strike before the second token is computed, and before the first.
        assert len(assert_only_the_victim_fails(engine, "stray_write")) <= 1
        assert assert_only_the_victim_fails(engine, "wrong_prompt") == []

        # Its prefill is found out while the step before it is still being answered, and it has no later step.
        busy = engine.request("busy", engine.text(4), 100 if ON_GPU else 24)
        late = engine.request("victim:wrong_prompt", engine.text(8), 1)
        busy, late = engine.ask("while_busy", busy, late)
        assert [each["meta_info"]["finish_reason"]["type"] for each in (busy, late)] == ["length", "abort"]

        # SGLang has taken a request off all its lists by the time that it hands out the last token.
        last = engine.generate({"victim:wrong_prompt": engine.text(8)}, 1)["victim:wrong_prompt"]
        assert (last["meta_info"]["finish_reason"]["type"], last["output_ids"]) == ("abort", [])


def test_after_a_violation_a_streaming_session_computes_its_kv_again():
    """Its KV may be the damaged one. And under the new key, a turn that is cut short would cache it a second time."""
    strict = {"SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "1"}
    with running("llama", "abort", enable_streaming_session=True, variables=strict) as engine:
        session = engine.ask("open_streaming_session")

        def cached_tokens(way, name, new_tokens):
            request = engine.request(name, engine.text(6), new_tokens) | session
            output = engine.ask("hang_up", request) if way == "cut short" else engine.ask("each_alone", [request])[0]
            return output["meta_info"]["cached_tokens"]

        assert [cached_tokens("whole", name, 3) > 0 for name in ("first", "second")] == [False, True]
        engine.generate({"victim:wrong_prompt": engine.text(8)}, 2)
        assert engine.findings() == [("WRONG_TOKEN", "victim:wrong_prompt")]
        assert cached_tokens("cut short", "third", 100) == 0
        assert cached_tokens("whole", "fourth", 3) > 0
        assert engine.findings() == []


@needs_two
def test_two_ranks_agree_on_a_victim_that_only_one_has_seen():
    with running("llama", "abort", variables=two_cores(), tp_size=2) as engine:
        assert len(engine.events("attached")) == 2
        assert len(assert_only_the_victim_fails(engine, "stray_write_on_the_last_rank")) <= 2


def test_the_engine_outlives_a_cleaner_of_temporary_files(tmp_path):
    (folder := tmp_path / "board").mkdir()
    with running("llama", "abort", variables={"KVCANARY_BOARD": str(folder)}) as engine:
        engine.generate({"before": engine.text(5)}, 2)
        folder.rename(tmp_path / "gone")
        assert len(engine.generate({"after": engine.text(5)}, 2)["after"]["output_ids"]) == 2


@pytest.mark.parametrize("sleeps", [True, False])
def test_the_exit_audit_is_delivered_though_the_engine_is_shut_down_at_once(sleeps):
    with running("llama", canary="kv_audit_bytes=0,sweep_bytes=0", sleep_on_idle=sleeps) as engine:
        engine.generate({"neighbour": engine.text(8), "victim:stray_write": engine.text(8)}, 3, settle=False)
        engine.shut_down()
        assert engine.findings() == [("KV_CHANGED", "victim:stray_write")]


def test_the_exit_audit_is_delivered_though_the_engine_is_paused_and_never_goes_on():
    """Only a waiting rerun would otherwise make it look."""
    options = {"variables": {"RIG_PLANT": "sglang_rig.timings:never_idle"}, "sleep_on_idle": False}
    with running("llama", canary="kv_audit_bytes=0,sweep_bytes=0,recompute=0", **options) as engine:
        engine.ask("pause_after", [engine.request(name, engine.text(8), 3) for name in ("other", "victim:stray_write")])
        engine.shut_down()
        assert engine.findings() == [("KV_CHANGED", "victim:stray_write")]


def test_storage_that_cannot_be_checked_is_refused(tmp_path):
    refusal = pytest.raises(
        EngineDiedError, match="cannot check HiCache's storage with a host tier that is only a buffer"
    )
    with refusal, running("llama", "raise", hicache_host_memory_mode="buffer_only", **storage(tmp_path)):
        pass


@very_slow
def test_checks_that_stop_running_are_an_alarm():
    with running("llama", "raise") as engine:
        engine.generate({"neighbour": engine.text(4), "victim:hook_replaced": engine.text(4)}, 200)
        assert engine.statuses()[0].failure.endswith("forwards went unchecked")  # said as soon as it is idle
        with pytest.raises(EngineDiedError):
            engine.generate({"later": engine.text(4)}, 200)
        assert "the checks have stopped running" in engine.log()
