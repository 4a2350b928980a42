"""Reruns find what was computed wrongly, are seen by nobody, and give way to real requests."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from integrations.vllm import bugs
from integrations.vllm.rig import BLOCK, running, saved_adapter, saved_adapter_files
from tiny_models import tiny_model

pytestmark = pytest.mark.slow

PLANNER = "kvcanary.serving.recompute.planner"


def mismatches(engine):
    """The request, layer, position and origin of each finding so far."""
    found = engine.events("violation")
    assert {each["reason"] for each in found} <= {"RECOMPUTE_MISMATCH"}
    return [(each["request_id"].rpartition("-")[0], each["layer"], each["position"], each["origin"]) for each in found]


def hidden_names(engine):
    return [name for name in engine.runner.req_states.req_id_to_index if name.startswith("kvcanary")]


@contextmanager
def scaled_as_written(engine, when):
    """The second layer's new KV comes out wrong, before any canary has seen it, in forwards that `when` picks."""
    runner = engine.runner
    finish = runner.kv_connector.finish_forward
    prepare, batches = runner.prepare_attn, []

    def spoil():
        if when(batches[-1]):
            slots = runner.block_tables.slot_mappings[0, : batches[-1].num_tokens]
            runner.kv_caches[1][slots // BLOCK, :, slots % BLOCK] *= 2
        finish()

    with (
        mock.patch.object(runner, "prepare_attn", lambda batch: batches.append(batch) or prepare(batch)),
        mock.patch.object(runner.kv_connector, "finish_forward", spoil),
    ):
        yield


def of_request(name):
    return lambda batch: any(each.startswith(name) for each in batch.req_ids)


def test_a_mismatch_names_its_place_and_origin_and_abort_drops_that_kv():
    with running(tiny_model("llama"), "abort") as engine:
        prompt = engine.text(BLOCK + 2)
        with scaled_as_written(engine, lambda batch: not batch.has_prefill):
            engine.generate({"decoder": engine.text(5)}, 6)
        with scaled_as_written(engine, of_request("writer")):
            engine.add("writer", prompt, 1)
            engine.add("reader", prompt, 1)
            engine.drain()
        assert sorted(mismatches(engine)) == [
            ("decoder", 1, 5, "decode"),
            ("reader", 1, 0, "prefix hit"),
            ("writer", 1, 0, "prefill"),
        ]
        engine.add("retry", prompt, 1)
        assert engine.drain()["retry"].num_cached_tokens == 0
        assert (len(mismatches(engine)), engine.stats()["requests_recomputed"]) == (3, 4)


def test_nobody_sees_a_rerun():
    events = {"enable_kv_cache_events": True, "publisher": "null"}

    def observe(share):
        with running(tiny_model("llama"), canary=f"recompute={share}", kv_events_config=events, seed=0) as engine:
            scheduler, outputs = engine.core.scheduler, []
            with mock.patch.object(scheduler.kv_event_publisher, "publish") as publish:
                for name in ("first", "second"):
                    engine.add(name, engine.text(4 * BLOCK + 3), 2, samples=2)  # longer than a forward
                    while engine.llm.llm_engine.has_unfinished_requests():
                        step = engine.llm.llm_engine.step()
                        outputs.append([sample.token_ids for each in step for sample in each.outputs])
            pool = scheduler.kv_cache_manager.block_pool
            seen = {
                "outputs of each step": outputs,
                "events": [event.token_ids for call in publish.call_args_list for event in call.args[0].events],
                "metrics": [
                    engine.metric(name) for name in ("prompt_tokens", "request_success", "prefix_cache_queries")
                ],
                "blocks": (len(pool.cached_block_hash_to_block), pool.get_num_free_blocks()),
                "steps": engine.stats()["steps"],
            }
            assert (hidden_names(engine), engine.findings()) == ([], [])
            return seen, engine.stats()["requests_recomputed"]

    (without, none), (with_reruns, four) = observe(0), observe(1)
    assert (with_reruns, none, four) == (without, 0, 4)
    assert without["events"]


@pytest.mark.parametrize("short_of", ["blocks", "rows"])
def test_an_unfinished_rerun_gives_way_to_a_request(short_of):
    room = {"num_gpu_blocks_override": 6} if short_of == "blocks" else {"max_num_seqs": 2}
    options = {"max_num_batched_tokens": 2 * BLOCK, "max_model_len": 4 * BLOCK, "async_scheduling": False}
    with running(tiny_model("llama"), **options, **room) as engine, mock.patch(f"{PLANNER}._DUE_TOKENS", 1):
        step = engine.llm.llm_engine.step
        engine.add("stayer", engine.text(2), 7)
        engine.add("long", engine.text(3 * BLOCK - 2), 1)
        while not any(each.request_id == "long" for each in step()):
            pass
        engine.add("newcomer", engine.text(2 * BLOCK + 1), 1)
        with mock.patch.object(engine.runner, "add_requests", wraps=engine.runner.add_requests) as added:
            step()
        begun = [request.req_id[:8] for call in added.call_args_list for request in call.args[0].scheduled_new_reqs]
        assert (begun, hidden_names(engine)) == (["kvcanary", "newcomer"], [])
        engine.drain()
        assert (engine.metric("num_preemptions"), engine.findings()) == (0, [])
        assert engine.stats()["requests_recomputed"] == 3


def test_what_a_program_leaves_unfinished_is_recomputed_when_the_engine_ends():
    from kvcanary.serving import status_files

    with running(tiny_model("llama")) as engine, scaled_as_written(engine, of_request("left")):
        folder = status_files.folder()
        engine.add("left", engine.text(8), 9)
        for _ in range(3):
            engine.llm.llm_engine.step()
    status = status_files.statuses(folder)[-1]
    assert (status.closed, status.reasons["RECOMPUTE_MISMATCH"], status.stats["violations_found"]) == (True, 1, 1)


def test_a_state_is_compared_after_a_stop_that_the_next_step_has_already_passed():
    from vllm import SamplingParams

    with running(tiny_model("lfm2"), enable_prefix_caching=True, async_scheduling=True) as engine:
        prompt = engine.text(engine.runner.cache_config.block_size - 2)
        answer = engine.generate({"first": prompt}, 3)["first"]
        stops = SamplingParams(temperature=0, max_tokens=9, stop_token_ids=answer[-1:], detokenize=False)
        engine.llm.llm_engine.add_request("stopped", {"prompt_token_ids": prompt}, stops)
        engine.drain()
        assert engine.findings() == []
        assert engine.stats()["tokens_recomputed"] == 2 * len(prompt) + 2 + answer.index(answer[-1]) + 1


def test_a_request_may_leave_the_very_state_that_a_rerun_left_in_its_block():
    with running(tiny_model("lfm2"), canary="recompute=1", enable_prefix_caching=False) as engine:
        engine.generate({f"earlier {each}": engine.text(5) for each in range(4)}, 1)  # so that its blocks have records
        prompt = engine.text(6)
        for turn in range(3):
            engine.generate({f"turn {turn}": prompt}, 1)
        assert (engine.findings(), engine.stats()["requests_recomputed"]) == ([], 7)


def test_a_request_is_left_out_if_its_weights_or_its_adapter_have_gone(tmp_path):
    from kvcanary.serving import status_files

    with running(tiny_model("llama"), enable_lora=True, max_lora_rank=8) as engine:
        step, adapter = engine.llm.llm_engine.step, saved_adapter(tmp_path, seed=0)
        engine.generate({"tuned": engine.text(6)}, 1, lora_request=adapter)
        engine.add("in-flight", engine.text(6), 4)
        engine.add("unloaded", engine.text(6), 1, lora_request=adapter)
        step(), step()
        engine.llm.llm_engine.remove_lora(1)
        with torch.inference_mode():  # as a trainer may, past every hook
            next(engine.runner.get_model().parameters()).neg_()
        engine.drain()
        assert (engine.findings(), engine.stats()["requests_recomputed"]) == ([], 1)
        causes = status_files.statuses(status_files.folder())[-1].not_recomputed
        assert causes == {"whose adapter was unloaded": 1, "whose weights changed": 1}


def test_a_hit_on_kv_from_before_a_write_straight_into_the_parameters_is_found():
    with running(tiny_model("llama")) as engine:
        prompt = engine.text(BLOCK + 1)
        engine.generate({"before": prompt}, 1)
        with torch.inference_mode():
            next(engine.runner.get_model().parameters()).neg_()
        engine.generate({"miss": engine.text(3), "hit": prompt}, 1)
        assert engine.findings() == [("RECOMPUTE_MISMATCH", "hit")]


def test_a_sampler_that_keeps_a_drafts_kv_but_answers_with_another_token_is_found():
    """No later step is fed that token, so only a rerun sets the answer against its KV."""
    drafts = {"method": "draft_model", "model": tiny_model("llama"), "num_speculative_tokens": 2}
    with running(tiny_model("llama"), speculative_config=drafts) as engine:
        engine.generate({"healthy": engine.text(5)}, 10)
        sample, changed = engine.runner.sample, []

        def change_one_accepted_draft(hidden_states, batch, grammar):
            output, sampled, rejected = sample(hidden_states, batch, grammar)
            if not changed and batch.req_ids[0].startswith("victim") and sampled[0] > 1:
                changed.append(int(engine.runner.input_buffers.positions[1]))
                output.sampled_token_ids[0, 0] ^= 1
            return output, sampled, rejected

        with mock.patch.object(engine.runner, "sample", change_one_accepted_draft):
            engine.generate({"victim": engine.text(5)}, 10)
        assert mismatches(engine) == [("victim", 0, changed[0], "decode")]


def test_a_convolutions_wrong_state_is_found_in_the_few_tokens_that_it_spoils():
    with running(tiny_model("lfm2"), enable_prefix_caching=False) as engine:
        state, load, steps = engine.runner.model_state, engine.runner.model_state.prepare_attn, []

        def forget_the_state(*args, **kwargs):  # after its check, as a kernel that read another would
            steps.append(None)
            if len(steps) == 4:
                states, table, _ = bugs.states_of(engine.runner)
                states[table[0, 0]] = 0
            return load(*args, **kwargs)

        with mock.patch.object(state, "prepare_attn", forget_the_state):
            engine.generate({"victim": engine.text(5)}, 20)
        assert mismatches(engine) == [("victim", 1, 7, "decode")]


def test_a_rerun_leaves_a_streamed_request_its_row_between_two_inputs():
    from vllm import SamplingParams
    from vllm.v1.request import Request

    def send(name, new_tokens, resumable=False):
        sampling = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
        engine.core.add_request(Request(name, engine.text(5), sampling, None, resumable=resumable))

    def step(count):
        for _ in range(count):
            engine.core.post_step(engine.core.step_fn()[1])

    with running(tiny_model("llama"), "abort", max_num_seqs=2, enable_prefix_caching=False) as engine:
        send("session", 1, resumable=True), send("short", 2), send("takes its row", 12)
        step(6)
        send("session", 1, resumable=True)
        with mock.patch(f"{PLANNER}._DUE_TOKENS", 1):
            step(20)
        assert (engine.findings(), engine.stats()["requests_recomputed"]) == ([], 2)


def test_a_request_is_left_out_if_other_adapters_are_pinned_in_every_slot(tmp_path):
    from vllm.lora.request import LoRARequest

    own, pinned = (LoRARequest(str(seed), seed, saved_adapter_files(tmp_path / str(seed), seed)) for seed in (1, 2))
    options = {"enable_lora": True, "max_lora_rank": 8, "max_loras": 1, "max_cpu_loras": 2}
    with running(tiny_model("llama"), "abort", **options) as engine:
        engine.add("keeps the engine busy", engine.text(4), 6)
        engine.add("adapted", engine.text(4), 1, lora_request=own)
        for _ in range(3):
            engine.llm.llm_engine.step()
        engine.llm.llm_engine.add_lora(pinned), engine.llm.llm_engine.pin_lora(2)
        engine.drain()
        assert engine.statuses()[-1].not_recomputed == {"whose adapter has no slot, since all are pinned": 1}


def test_a_rerun_that_raises_leaves_no_row_behind():
    with running(tiny_model("llama")) as engine:
        prepare = engine.runner.prepare_attn

        def fail_in_a_rerun(batch):
            if batch.req_ids[0].startswith("kvcanary"):
                raise MemoryError
            return prepare(batch)

        with mock.patch.object(engine.runner, "prepare_attn", fail_in_a_rerun):
            engine.generate({"served": engine.text(4)}, 1)
        assert (hidden_names(engine), "MemoryError()" in [each.failure for each in engine.statuses()]) == ([], True)


def test_a_request_that_is_cancelled_while_the_engine_sleeps_is_forgotten():
    with running(tiny_model("llama")) as engine:
        llm = engine.llm.llm_engine
        engine.add("kept", engine.text(5), 6)
        llm.step(), llm.step()
        engine.llm.sleep(level=1, mode="keep")
        llm.abort_request(["kept"])
        llm.step(), llm.step()
        engine.llm.wake_up()
        engine.generate({"before": (prompt := engine.text(BLOCK + 1))}, 1)
        with torch.inference_mode():
            next(engine.runner.get_model().parameters()).neg_()
        engine.generate({"hit": prompt}, 1)  # which is found only if the engine is known to have been idle
        assert engine.findings() == [("RECOMPUTE_MISMATCH", "hit")]
