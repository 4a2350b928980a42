"""A plain model under vLLM's defaults: async scheduling, prefix caching and chunked prefill."""

from unittest import mock

import pytest
from integrations.vllm import bugs
from integrations.vllm.rig import BLOCK, running
from live_workloads import for_each_workload
from tiny_models import tiny_model

from kvcanary.engine import Cancel, Submit


@pytest.fixture(scope="module")
def shared_engine():
    with running(tiny_model("llama"), num_gpu_blocks_override=17) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    shared_engine.forget()
    return shared_engine


def test_the_worker_says_what_it_covers(engine):
    (event,) = engine.events("attached")
    assert event["covered"] == ["layer group 0: full attention, 2 tensors"]
    assert (event["version"], event["mode"], event["not_covered"]) == (1, "log", [])


@mock.patch("kvcanary.serving.guard._CHORE_STEPS", 1)  # the pool is swept while its blocks change hands
def test_hits_chunks_tenants_and_preemption_raise_no_alarm(engine):
    before, shared = engine.stats(), engine.text(2 * BLOCK + 1)
    for number in range(4):
        engine.add(f"r{number}", shared + engine.text(2 * BLOCK + 10), 8, salt="tenant" * (number == 3))
    engine.drain()
    assert engine.findings() == []
    assert engine.metric("num_preemptions")
    assert engine.metric("prefix_cache_hits")
    stats = engine.stats()
    assert stats["identity_unchecked"] == stats["entries_skipped"] == 0
    assert stats["digests_checked"] - before.get("digests_checked", 0) >= 4 * 6
    assert stats["exit_audits"] - before.get("exit_audits", 0) >= 4


@pytest.mark.parametrize(
    ("bug", "reason"),
    [
        (bugs.stray_write, "KV_CHANGED"),
        (bugs.foreign_block, "BROKEN_CHAIN"),
        (bugs.foreign_row, "WRONG_PREFIX"),
        (bugs.slot_off_by_one, "WRITE_SLOT_MISMATCH"),
        (bugs.wrong_input, "WRONG_TOKEN"),
        (bugs.wrong_position, "WRONG_POSITION"),
    ],
)
def test_a_planted_bug_is_laid_at_its_request(engine, bug, reason):
    with bugs.planted(engine.runner, bug):
        engine.generate({"neighbour": engine.text(2 * BLOCK), "victim": engine.text(2 * BLOCK)}, 3)
    found = engine.findings()
    assert (reason, "victim") in found
    assert {name for _, name in found} <= {"victim", None}  # a sweep of the pool names none


def test_a_salt_that_is_left_out_of_the_hash_is_found(engine):
    from vllm_rig import no_extra_keys

    prompt = engine.text(BLOCK + 2)
    with mock.patch("vllm.v1.core.kv_cache_utils.generate_block_hash_extra_keys", no_extra_keys):
        engine.generate({"first": prompt}, 1, salt="a")
        engine.generate({"second": prompt}, 1, salt="b")
    assert engine.findings() == [("WRONG_PREFIX", "second")]


def test_vllms_report_of_a_crash_holds_no_salt(engine):
    from vllm.logging_utils.dump_input import prepare_object_to_dump

    with mock.patch.object(
        engine.core.scheduler, "update_from_output", wraps=engine.core.scheduler.update_from_output
    ) as seen:
        engine.generate({"tenant": engine.text(3)}, 1, salt="a secret")
    report = prepare_object_to_dump([call.args[0] for call in seen.call_args_list])
    assert ("tenant" in report, "a secret" in report) == (True, False)


def test_generated_workloads_raise_no_alarm(engine):
    core, before = engine.llm.llm_engine, engine.stats().get("steps", 0)

    def run(workload):
        for event in workload.events:
            if isinstance(event, Submit):
                each = event.request
                engine.add(str(each.id), list(each.prompt), each.max_new_tokens, each.salt, each.samples)
            elif isinstance(event, Cancel):
                core.abort_request([str(event.id)])
            else:
                for _ in range(event.count):
                    core.has_unfinished_requests() and core.step()
        engine.drain()
        assert engine.findings() == []

    for_each_workload(BLOCK, run)
    assert engine.stats()["steps"] > before
