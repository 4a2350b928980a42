"""What becomes of a finding, and of an engine that cannot be guarded."""

import runpy
from pathlib import Path
from unittest import mock

import pytest
from integrations.vllm import bugs
from integrations.vllm.loading import finish_transfers
from integrations.vllm.rig import BLOCK, running
from tiny_models import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow


def tokens(output):
    return list(output.outputs[0].token_ids)


def test_without_async_scheduling_abort_lets_out_exactly_the_tokens_before_the_damage():
    with running(tiny_model("llama"), "abort", async_scheduling=False) as engine:
        prompts = {"neighbour": engine.text(BLOCK + 3), "victim": engine.text(2 * BLOCK + 1)}
        healthy = engine.generate(prompts, 5)
        engine.forget()
        for name, prompt in prompts.items():
            engine.add(name, prompt, 5)
        with bugs.planted(engine.runner, bugs.stray_write, at_steps=[2]):
            outputs = engine.drain()
        assert outputs["victim"].outputs[0].finish_reason == "error"
        assert tokens(outputs["victim"]) == healthy["victim"][:2]
        assert tokens(outputs["neighbour"]) == healthy["neighbour"]
        assert ("KV_CHANGED", "victim") in engine.findings()

        engine.add("retry", prompts["victim"], 5)
        retry = engine.drain()["retry"]
        assert (retry.num_cached_tokens, tokens(retry)) == (0, healthy["victim"])
        assert [name for _, name in engine.findings() if name] == []


def prefilling_from_a_foreign_page(engine):
    """Gives the victim's prompt. Its first block is cached, and in its next step it reads another's in that place."""
    other, prompt = engine.text(BLOCK + 1), engine.text(3 * BLOCK + 1)
    engine.generate({"earlier": other, "head": prompt[: BLOCK + 1]}, 1)
    finish_transfers(engine)
    engine.add("other", other, 3)
    engine.add("victim", prompt, 4)
    prepare = engine.runner.prepare_attn

    def strike_once(batch):
        result, engine.runner.prepare_attn = prepare(batch), prepare
        places = {name.partition("-")[0]: place for place, name in enumerate(batch.req_ids)}
        table = engine.runner.block_tables.input_block_tables[0]
        table[places["victim"], 0] = table[places["other"], 0]
        return result

    engine.runner.prepare_attn = strike_once
    return prompt


def test_abort_keeps_what_a_victim_was_computing_from_everyone():
    with running(tiny_model("llama"), "abort", "recompute=0") as engine:
        prompt = prefilling_from_a_foreign_page(engine)
        engine.add("hits what it computes", prompt + engine.text(2), 4)
        engine.add("hits only its sound page", prompt[: BLOCK + 2], 4)
        failed = {name: tokens(each) for name, each in engine.drain().items() if len(tokens(each)) < 3}
        assert failed == {"victim": [], "hits what it computes": []}

        prompt = prefilling_from_a_foreign_page(engine)
        engine.core.step_fn()
        engine.llm.llm_engine.abort_request(["victim"])  # before its step has been judged
        engine.drain()
        engine.add("retry", prompt, 1)
        assert engine.drain()["retry"].num_cached_tokens == 0


def test_an_embedding_is_looked_at_before_it_leaves():
    from vllm import PoolingParams

    from kvcanary.integrations.vllm.release import _WatchedOutput

    options = {"runner": "pooling", "convert": "embed", "tokenizer": tiny_tokenizer(), "skip_tokenizer_init": False}
    with running(tiny_model("llama"), "abort", **options) as engine:
        engine.llm.llm_engine.add_request("only", {"prompt_token_ids": engine.text(5)}, PoolingParams(task="embed"))
        with mock.patch.object(
            _WatchedOutput, "get_output", autospec=True, side_effect=_WatchedOutput.get_output
        ) as out:
            assert engine.drain()["only"].finished
        assert (out.called, engine.findings(), engine.stats()["tokens_written"]) == (True, [], 5)


def test_the_engines_of_a_dense_model_do_not_share_their_victims():
    from vllm.config import ParallelConfig

    from kvcanary.integrations.vllm.release import Deployment

    def key(index):
        parallel = ParallelConfig(data_parallel_size=2, data_parallel_rank=index, data_parallel_master_ip="127.0.0.1")
        parallel.reconfigure_for_independent_dp_rank()
        return Deployment(mock.Mock(instance_id="one", parallel_config=parallel)).key

    assert key(0) == key(0) != key(1)


def test_a_pause_settles_the_step_in_flight_and_leaves_the_exit_audit_for_later():
    from vllm.v1.core.sched.interface import PauseState

    with running(tiny_model("llama"), canary="kv_audit_bytes=0,sweep_bytes=0") as engine:
        scheduler, step = engine.core.scheduler, engine.llm.llm_engine.step
        engine.add("neighbour", engine.text(3), 12)
        engine.add("victim", engine.text(2 * BLOCK), 12)
        for _ in range(5):
            step()
        scheduler.set_pause_state(PauseState.PAUSED_ALL)
        step()
        assert (engine.stats()["steps"], engine.stats()["exit_audits"]) == (5, 0)
        scheduler.set_pause_state(PauseState.UNPAUSED)
        with bugs.planted(engine.runner, bugs.stray_write):
            engine.drain()
        assert engine.findings() == [("KV_CHANGED", "victim")]


def test_changed_internals_stop_the_start_up_unless_the_mode_is_log():
    from kvcanary.serving import status_files

    with mock.patch("kvcanary.integrations.vllm.hooks.plan_pools", side_effect=AttributeError("kv_caches_by_layer")):
        with (
            pytest.raises(ValueError, match=r"internals of vllm .*kv_caches_by_layer"),
            running(tiny_model("llama"), "abort"),
        ):
            pass
        with running(tiny_model("llama")) as engine:
            assert len(engine.generate({"only": engine.text(3)}, 2)["only"]) == 2
            assert engine.events("attached") == []
            assert "kv_caches_by_layer" in status_files.statuses(status_files.folder())[-1].failure


def test_vllms_own_preemption_bug_changes_the_output_and_is_found():
    """A chunk that is preempted in the step that scheduled it stays in the prefix cache, though it never ran."""
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/vllm_preemption.py"))
    with running(tiny_model("llama"), **example["OPTIONS"]) as engine:
        prompt = [index * 37 % 241 + 9 for index in range(112)]
        disturbed = example["answer"](engine.llm, prompt, disturbed=True)
        assert ("UNWRITTEN", "long") in engine.findings()
        assert example["answer"](engine.llm, prompt, disturbed=False) != disturbed
        assert [name for _, name in engine.findings() if name] == []


def test_vllms_own_recovery_from_a_failed_load_is_found_where_it_changes_the_output(monkeypatch):
    """0.36.0 mends it: the request is preempted, and computed again."""
    import vllm

    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    import vllm_failed_load as example

    with running(tiny_model("llama"), **example.OPTIONS) as engine:
        right = example.answer(engine.llm, prompt := engine.text(2 * BLOCK + 4), offered=0)
        assert engine.findings() == []
        answer = example.answer(engine.llm, prompt, offered=2 * BLOCK)
        if vllm.__version__ == "0.35.0":
            assert answer != right
            assert "WRONG_TOKEN" in {reason for reason, _ in engine.findings()}
        else:
            assert (answer, engine.findings()) == (right, [])


@pytest.mark.parametrize("is_idle", [True, False])
def test_a_busy_engine_whose_last_call_for_other_hosts_news_fails_says_so(is_idle, tmp_path, monkeypatch):
    from kvcanary.integrations.vllm.hosts import NewsCarrier
    from kvcanary.serving import status_files
    from kvcanary.serving.settings import Settings

    monkeypatch.setenv(status_files.VARIABLE, str(tmp_path))
    core = mock.MagicMock(is_idle=lambda: is_idle)
    carrier = NewsCarrier(core, mock.Mock(), Settings("log"))
    carrier._after_step(None)
    core.call_workers.side_effect = TimeoutError
    carrier._close()
    assert ["last findings" in each.failure for each in status_files.statuses(tmp_path)] == ([] if is_idle else [True])
