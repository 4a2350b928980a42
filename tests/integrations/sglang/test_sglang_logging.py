"""A plain model under SGLang's defaults: the overlap scheduler, the radix cache and chunked prefill."""

import pytest
from integrations.sglang.rig import ON_GPU, running
from live_workloads import for_each_workload

from kvcanary.engine import Submit


@pytest.fixture(scope="module")
def shared_engine(_environment, tmp_path_factory):
    trigger = tmp_path_factory.mktemp("plant") / "now"
    options = {"max_total_tokens": 256, "schedule_conservativeness": 0.01, "enable_streaming_session": True}
    with running("llama", canary=f"plant_on_file={trigger}", **options) as engine:
        engine.trigger = trigger
        yield engine


@pytest.fixture
def engine(shared_engine):
    shared_engine.forget()
    return shared_engine


def test_the_worker_says_what_it_covers(engine):
    (event,) = engine.events("attached")
    covered = ["full attention, 4 tensors"] + ["the lists that the decode kernel reads"] * ON_GPU
    assert (event["engine"], event["mode"], event["covered"]) == ("sglang 1.0.1", "log", covered)
    assert "derives from req_to_token" in engine.coverage("not_covered")


def test_hits_chunks_tenants_and_evictions_raise_no_alarm(engine):
    before = engine.stats()
    assert engine.serve_a_mix(16)["cached_tokens"]
    assert engine.stats()["exit_audits"] - before.get("exit_audits", 0) >= 16


def test_retraction_raises_no_alarm(engine):
    unchecked = engine.stats().get("identity_unchecked", 0)
    outputs = engine.generate({f"r{number}": engine.text(30) for number in range(5)}, 40, ignore_eos=False)
    assert sum(each["meta_info"]["num_retractions"] for each in outputs.values())
    assert engine.findings() == []
    assert engine.stats()["identity_unchecked"] == unchecked


def test_beams_raise_no_alarm(engine):
    requests = [engine.request("beams", engine.text(10), 8, beam_width=3), engine.request("plain", engine.text(10), 8)]
    before = engine.stats().get("tokens_written", 0)
    engine.ask("staggered", requests, 2)
    assert engine.findings() == []
    assert engine.stats()["tokens_written"] - before >= 20 + 4 * 6


@pytest.mark.parametrize(("streaming", "salts"), [(False, [None] * 3), (True, [None] * 3), (True, ["a", None, "b"])])
def test_a_session_raises_no_alarm(engine, streaming, salts):
    turns = [engine.request(f"turn{number}", engine.text(10), 4, salt) for number, salt in enumerate(salts)]
    assert engine.ask("conversation", turns, streaming)["meta_info"]["cached_tokens"] >= 24
    assert engine.findings() == []


@pytest.mark.parametrize(
    ("bug", "reason"),
    [
        ("stray_write", "KV_CHANGED"),
        ("foreign_slot", "MISPLACED"),
        ("foreign_row", "WRONG_PREFIX"),
        ("early_free", "FREED"),
        ("wrong_write_slot", "WRITE_SLOT_MISMATCH"),
        ("wrong_prompt", "WRONG_TOKEN"),
        ("wrong_position", "WRONG_POSITION"),
    ],
)
def test_a_planted_bug_is_laid_at_its_request(engine, bug, reason):
    reasons, others = engine.strike(bug)
    assert reason in reasons
    assert not others


def test_a_salt_that_is_left_out_of_the_key_is_found(engine):
    prompt = engine.text(20)
    engine.generate({"first": prompt}, 1, salt="leaky a")
    engine.generate({"second": prompt}, 1, salt="leaky b")
    assert engine.findings() == [("WRONG_PREFIX", "second")]


def test_a_fault_can_be_planted_in_a_running_engine(engine):
    engine.trigger.touch()
    engine.generate({"long": engine.text(4)}, 70)  # the file is looked for every 64 steps
    assert ("KV_CHANGED", "long") in engine.findings()


def test_generated_workloads_raise_no_alarm(engine):
    """The engine steps by itself, so only the requests and their order are the workload's."""
    before = engine.stats().get("steps", 0)

    def run(workload):
        submitted = [event.request for event in workload.events if isinstance(event, Submit)]
        requests = [
            engine.request(f"{each.id}.{sample}", list(each.prompt), each.max_new_tokens, each.salt)
            for each in submitted
            for sample in range(each.samples)
        ]
        engine.ask("staggered", requests, 4)
        assert engine.findings() == []

    for_each_workload(8, run)
    assert engine.stats()["steps"] > before
