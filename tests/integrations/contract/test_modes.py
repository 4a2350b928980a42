"""What `abort` and `raise` do with a finding, and what each mode does when kvcanary cannot check."""

from dataclasses import replace

import pytest
import torch
from integrations.contract.driver import BREAKDOWN, PAGE, Ask, EngineStoppedError


def tokens(answers):
    return {name: answer.tokens for name, answer in answers.items()}


def test_abort_fails_the_victim_alone_and_its_retry_is_computed_afresh(driver):
    if not driver.has_abort:
        with pytest.raises(EngineStoppedError, match="in abort mode"), driver.running("abort") as engine:
            engine.serve(*engine.pair())
        return
    # A sweep would find the damage again in its freed page, and drop the pages of a request that has just ended.
    with driver.running("abort", "sweep_bytes=0") as engine:
        neighbour, victim = engine.pair(6)
        healthy = tokens(engine.serve(neighbour, victim))
        engine.forget()
        answers = engine.serve(neighbour, victim, bug="stray_write")
        assert (answers["victim"].failed, answers["neighbour"].failed) == (True, False)
        # No token of the damaged step gets out. Nor does that of the step before, if it is still in flight.
        assert answers["victim"].tokens in (healthy["victim"][:1], [])
        assert answers["neighbour"].tokens == healthy["neighbour"]
        assert {name for _, name in engine.findings()} - {None} == {"victim"}

        retry = engine.serve(replace(victim, name="retry"))["retry"]
        assert (retry.cached_tokens, retry.failed) == (0, False)
        assert torch.cuda.is_available() or retry.tokens == healthy["victim"]  # a GPU's sums depend on the batch
        assert engine.serve(replace(victim, name="again"))["again"].cached_tokens > 0
        assert [name for _, name in engine.findings() if name] == []


def test_raise_stops_the_engine_before_it_answers_and_names_the_request(driver):
    with driver.running("raise") as engine:
        engine.serve(*engine.pair(2))
        with pytest.raises(EngineStoppedError, match=r"(?s)CanaryViolation.*KV_CHANGED.*victim"):
            engine.serve(*engine.pair(2), bug="stray_write")  # in the last step
        assert engine.findings()[0] == ("KV_CHANGED", "victim")


def test_a_fault_is_planted_at_the_step_that_was_asked_for(driver):
    with driver.running(options="plant_at_step=2") as engine:
        engine.serve(Ask("only", engine.text(5), 5))
        assert engine.findings()[0] == ("KV_CHANGED", "only")


def test_in_log_mode_the_engine_outlives_a_canary_that_fails(driver):
    with driver.running() as engine:
        healthy = tokens(engine.serve(*(asks := engine.pair())))
        engine.forget()
        assert tokens(engine.serve(*asks, bug="broken_canary")) == healthy
        assert len(engine.serve(Ask("later", engine.text(5), 2))["later"].tokens) == 2
        assert [BREAKDOWN in failure for failure in engine.failures()] == [True]


def test_in_raise_mode_a_canary_that_fails_stops_the_engine(driver):
    with driver.running("raise") as engine:
        with pytest.raises(EngineStoppedError, match=BREAKDOWN):
            engine.serve(*engine.pair(), bug="broken_canary")
        assert [BREAKDOWN in failure for failure in engine.failures()] == [True]


def test_in_log_mode_an_engine_that_cannot_be_guarded_says_so_and_serves(driver):
    with driver.running(unguardable=True) as engine:
        assert len(engine.serve(Ask("only", engine.text(5), 2))["only"].tokens) == 2
        assert engine.events("attached") == []
        assert [driver.refusal in failure for failure in engine.failures()] == [True]


def test_in_raise_mode_an_engine_that_cannot_be_guarded_serves_nothing(driver):
    with pytest.raises(EngineStoppedError, match=driver.refusal), driver.running("raise", unguardable=True) as engine:
        engine.serve(Ask("only", engine.text(5), 2))


def serve_with_hits_and_new_weights(engine):
    first, second = engine.pair(4)
    answers = engine.serve(first, second)
    answers |= engine.serve(Ask("next turn", first.prompt + answers[first.name].tokens + engine.text(PAGE), 2))
    engine.load_other_weights()
    return answers | engine.serve(replace(second, name="stale hit"))


def test_clients_get_the_same_with_the_switch_off_as_with_every_request_recomputed(driver):
    """That includes how much of each prompt was cached. A hit on KV from old weights is allowed here."""
    with driver.running("off") as engine:
        alone = serve_with_hits_and_new_weights(engine)
        assert engine.events("attached") == []
    with driver.running("raise", "recompute=1,allow_stale_weights=1") as engine:
        assert serve_with_hits_and_new_weights(engine) == alone
        assert engine.totals()["requests_recomputed"] >= 3
    assert alone["stale hit"].cached_tokens > 0
