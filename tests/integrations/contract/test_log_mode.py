"""One engine under its own defaults and kvcanary's, which serves on whatever is found."""

import json
import socket
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from integrations.contract.driver import FACTORS_OF_V, PAGE, POOL_TOKENS, Ask
from live_workloads import for_each_workload

from kvcanary.serving.status_files import SIZES


@pytest.fixture(scope="module")
def trigger(tmp_path_factory):
    return tmp_path_factory.mktemp("plant") / "now"


@pytest.fixture(scope="module")
def shared_engine(driver, trigger):
    with driver.running(options=f"plant_on_file={trigger},incidents={trigger.parent}") as engine:
        engine.serve(Ask("first", engine.text(3), 2))
        yield engine


@pytest.fixture
def engine(shared_engine):
    shared_engine.forget()
    return shared_engine


def growth(engine, before):
    return Counter(engine.totals()) - Counter(before)


def situations(engine):
    return Counter(engine.status().situations)


@pytest.mark.short
def test_the_worker_says_who_it_is_and_what_it_covers(engine, request):
    package = request.node.callspec.params["driver"]
    (event,) = engine.events("attached")
    assert (event["version"], event["engine"], event["mode"]) == (1, f"{package} {version(package)}", "log")
    assert any("full attention" in line.replace("_", " ") for line in event["covered"])
    assert engine.failures() == []


@pytest.mark.short
def test_the_worker_says_what_it_runs_and_how_large_it_is(engine):
    (event,), sizes = engine.events("attached"), engine.status().sizes
    assert (event["setup"]["host"], bool(event["setup"]["gpu"])) == (socket.gethostname(), torch.cuda.is_available())
    assert "dtype" in event["setup"]["flags"]
    assert len(event["setup"]["flags"]) >= 5
    assert (sizes["pool_tokens"], PAGE % sizes["page_tokens"]) == (POOL_TOKENS, 0)
    assert min(sizes["max_requests"], sizes["max_step_tokens"]) > 1
    if engine.is_a_server:
        assert (sizes.keys(), bool(event["setup"]["model"])) == (SIZES.keys(), True)


@pytest.mark.short
def test_the_totals_are_those_of_the_traffic(engine):
    before = engine.totals()
    assert len(engine.serve(Ask("only", engine.text(5), 4))["only"].tokens) == 4
    counted = growth(engine, before)
    # One prefill of 5 tokens, and then decode steps that read 5, 6 and 7 entries.
    decodes = counted["steps"] - 1
    assert 3 <= decodes <= 3 + engine.steps_past_the_end
    assert (counted["tokens_written"], counted["digests_checked"]) == (5 + decodes, decodes)
    assert counted["entries_verified"] == sum(range(5, 5 + decodes))
    assert (counted["exit_audits"], counted["violations_found"], engine.findings()) == (1, 0, [])


@pytest.mark.short
def test_hits_chunks_and_evictions_raise_no_alarm(engine):
    before, earlier, stem = engine.totals(), situations(engine), engine.text(2 * PAGE + 1)
    engine.serve(Ask("stem", stem, 2))
    answers = engine.serve(*(Ask(f"branch{number}", stem + engine.text(2 * PAGE + 10), 4) for number in range(3)))
    assert [answer.cached_tokens >= 2 * PAGE for answer in answers.values()] == [True] * 3
    engine.serve(Ask("long", engine.text(POOL_TOKENS - PAGE - 4), 2))  # it leaves room for one page at most
    assert engine.serve(Ask("evicted", stem, 2))["evicted"].cached_tokens < 2 * PAGE
    counted = growth(engine, before)
    assert engine.findings() == []
    assert (counted["identity_unchecked"], counted["entries_skipped"], counted["exit_audits"]) == (0, 0, 6)
    reached = situations(engine) - earlier
    assert reached.keys() >= {"request", "batch", "prefix_hit", "chunked_prefill"}
    assert reached.keys() & {"preemption", "cancel", "salt", "adapter", "load", "speculation"} == set()
    assert (3 <= reached["prefix_hit"] <= 4, "eviction" in reached) == (True, engine.is_a_server)


def test_tenants_with_one_prompt_raise_no_alarm(engine):
    if not engine.has_salts:
        pytest.skip("this engine has no cache salts")
    prompt, earlier = engine.text(PAGE + 2), situations(engine)
    salts = [None, "a", "b", "a"]
    answers = [engine.serve(Ask(f"r{place}", prompt, 2, salt))[f"r{place}"] for place, salt in enumerate(salts)]
    assert [answer.cached_tokens > 0 for answer in answers] == [False, False, False, True]
    assert (engine.findings(), (situations(engine) - earlier)["salt"]) == ([], 3)


def test_preemption_raises_no_alarm(engine):
    before, earlier = engine.totals(), situations(engine)
    preemptions = engine.serve_a_crowd(*(Ask(f"r{number}", engine.text(30), 40) for number in range(5)))
    resumed = (situations(engine) - earlier)["preemption"]
    assert min(preemptions, resumed) > 0
    assert resumed == preemptions or not engine.is_a_server  # transformers' driver counts rounds of them
    counted = growth(engine, before)
    assert (engine.findings(), counted["identity_unchecked"]) == ([], 0)
    assert counted["exit_audits"] >= 5


def test_generated_workloads_raise_no_alarm(engine):
    before = engine.totals()

    def play(workload):
        engine.play(workload)
        assert engine.findings() == []

    for_each_workload(PAGE, play)
    assert growth(engine, before)["steps"] > 0


def serve_a_pair(engine, bug):
    if bug in FACTORS_OF_V and engine.decodes_in_graphs:
        pytest.skip("the bug is a hook on the model, which a CUDA graph does not replay")
    return engine.serve(*engine.pair(), bug=bug)


def assert_laid_at_the_victim(engine, bug, reason):
    answers = serve_a_pair(engine, bug)
    found = engine.findings()
    assert (reason, "victim") in found
    assert {name for _, name in found} <= {"victim", None}  # a sweep of the pool names none
    assert [(len(answer.tokens), answer.failed) for answer in answers.values()] == [(3, False)] * 2


@pytest.mark.parametrize(
    ("bug", "reason"),
    [
        ("stray_write", "KV_CHANGED"),
        ("foreign_row", "WRONG_PREFIX"),
        ("wrong_write_slot", "WRITE_SLOT_MISMATCH"),
        ("wrong_token", "WRONG_TOKEN"),
        ("wrong_position", "WRONG_POSITION"),
        ("nan_written", "NON_FINITE"),
    ],
)
def test_a_planted_bug_is_laid_at_its_request(engine, bug, reason):
    assert_laid_at_the_victim(engine, bug, reason)


def test_nan_in_the_dummy_slot_raises_no_alarm(engine):
    engine.serve(*engine.pair(), bug="nan_in_the_dummy_slot")
    engine.serve(*engine.pair())
    assert engine.findings() == []


@pytest.mark.short
def test_every_request_of_a_test_sized_run_is_recomputed_and_counted(engine):
    before, stem = engine.totals(), engine.text(2 * PAGE)
    engine.serve(Ask("stem", stem, 4))
    engine.serve(Ask("hit", stem + engine.text(3), 4), Ask("short", engine.text(1), 1))
    counted = growth(engine, before)
    assert (counted["requests_recomputed"], counted["requests_not_recomputed"], engine.findings()) == (3, 0, [])
    fed = (2 * PAGE + 3) + (2 * PAGE + 3 + 3) + 1  # a request's last token is not, unless the engine runs past its end
    assert fed <= counted["tokens_recomputed"] <= fed + 3 * engine.steps_past_the_end


@pytest.mark.short
def test_recomputation_finds_kv_that_the_cache_kept_just_as_it_was_given(engine):
    serve_a_pair(engine, "wrong_kv_written")
    assert engine.findings() == [("RECOMPUTE_MISMATCH", "victim")]
    event = engine.events("violation")[-1]
    assert (event["layer"], event["position"], event["origin"]) == (1, 2 * PAGE, "decode")
    assert event["error"] > event["limit"] > 0


@pytest.mark.short
def test_a_hit_on_kv_from_old_weights_is_found(engine):
    old, new = engine.text(2 * PAGE + 1), engine.text(2 * PAGE + 1)
    engine.serve(Ask("before", old, 2))
    engine.load_other_weights()
    engine.serve(Ask("miss", new, 2))
    assert engine.serve(Ask("fresh hit", new, 2))["fresh hit"].cached_tokens > 0
    assert engine.findings() == []
    assert engine.serve(Ask("stale hit", old, 2))["stale hit"].cached_tokens > 0
    assert set(engine.findings()) == {("STALE_WEIGHTS", "stale hit")}


@pytest.mark.short
def test_new_weights_with_an_emptied_prefix_cache_raise_no_alarm(engine):
    prompt = engine.text(2 * PAGE + 1)
    engine.serve(Ask("before", prompt, 2))
    engine.load_other_weights()
    assert engine.findings() == []
    engine.forget()
    answers = [engine.serve(Ask(name, prompt, 2))[name] for name in ("miss", "hit")]
    assert ([answer.cached_tokens > 0 for answer in answers], engine.findings()) == ([False, True], [])


@pytest.mark.short
def test_a_hit_on_another_requests_prefix_is_found_and_no_salt_gets_out(engine):
    engine.serve_with_one_cache_key("first", "second")
    found = engine.findings()
    assert found[0] == ("WRONG_PREFIX", "second")
    assert {name for _, name in found} == {"second"}
    assert "secret" not in json.dumps(engine.events("violation"))


@pytest.mark.short
def test_a_violations_event_says_where_and_who(engine):
    earlier = len(engine.events("violation"))
    engine.serve(*engine.pair(), bug="stray_write")
    (attached,), event = engine.events("attached"), engine.events("violation")[earlier]
    for field in ("version", "engine", "worker", "mode"):
        assert event[field] == attached[field]
    assert (event["reason"], event["time"] > attached["time"]) == ("KV_CHANGED", True)
    assert 0 <= event["position"] < 2 * PAGE
    assert event["writer_step"] < event["step"]
    assert event["expected"] != event["found"]


@pytest.mark.short
def test_a_stray_write_is_one_incident_that_names_its_writer_and_saves_its_traffic(engine):
    earlier, stem = len(engine.events("violation")), engine.text(2 * PAGE)
    cancels = situations(engine)["cancel"]
    engine.hang_up_on(Ask("impatient", engine.text(5), 200))
    engine.serve(Ask("author", [*stem, 1], 2))
    engine.serve(Ask("neighbour", engine.text(2 * PAGE + 3), 4), Ask("victim", [*stem, 2, 3, 4], 4), bug="stray_write")
    (event,) = engine.events("violation")[earlier:]
    incident = event["incident"]
    reader, writer = incident["reader"], incident["writer"]
    assert (reader["request_id"][:6], writer["request_id"][:6]) == ("victim", "author")
    assert (reader["prompt_tokens"], reader["cached_tokens"]) == (2 * PAGE + 3, 2 * PAGE)
    assert (incident["layers"], incident["setup"]["engine"]) == ([*engine.stray_layers], event["engine"])
    history = [(each["event"], each["request_id"][:6]) for each in incident["history"]]
    assert history[-3:] == [("written", "author"), ("released", "author"), ("found", "victim")]

    case = json.loads(Path(incident["case"]).read_text())["case"]
    author, victim = (case["requests"][each["id_in_case"]] for each in (writer, reader))
    lengths = [[passage["length"] for passage in each["prompt"]] for each in (author, victim)]
    assert (sum(lengths[0]), lengths[1][-1], sum(lengths[1])) == (2 * PAGE + 1, 3, 2 * PAGE + 3)
    assert victim["prompt"][-2]["text"] == author["prompt"][-1]["text"]
    assert (author["new_tokens"], victim["new_tokens"]) == (2, 4)
    impatient = case["requests"][author["id"] - 1]
    assert 1 <= impatient["hang_up_tokens"] < impatient["new_tokens"] < 200
    assert (author["hang_up_tokens"], situations(engine)["cancel"]) == (None, cancels + 1)


def test_a_file_plants_a_fault_in_a_running_engine(engine, trigger):
    trigger.touch()
    engine.serve(Ask("long", engine.text(4), 70))  # the file is looked for every 64 steps
    assert ("KV_CHANGED", "long") in engine.findings()
    assert not trigger.exists()


def test_the_bugs_that_are_this_engines_own(engine):
    """These come last, since one may leave the engine's allocator unsound."""
    for bug, reason in engine.own_bugs.items():
        assert_laid_at_the_victim(engine, bug, reason)
