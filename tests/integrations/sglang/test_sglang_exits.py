"""What a request's records show once its forwards have run: NaN in its new KV, and the tokens that it was fed."""

import pytest
from integrations.sglang.rig import running

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_engine(_environment):
    with running("llama", canary="recompute=0") as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    shared_engine.forget()
    return shared_engine


def test_a_decode_step_that_is_fed_another_token_is_found(engine):
    assert engine.strike("wrong_fed_token") == ({"WRONG_TOKEN"}, set())
    violation = engine.events("violation")[-1]
    assert (violation["position"], violation["found"] ^ violation["expected"]) == (24, 1)


def test_nan_in_memory_that_nobody_reads_raises_no_alarm(engine):
    engine.generate({"neighbour": engine.text(8), "victim:nan_in_unread_memory": engine.text(8)}, 4)
    assert engine.findings() == []


def test_nan_in_new_kv_is_laid_at_its_request(engine):
    assert engine.strike("nan_in_new_kv", new_tokens=2) == ({"NON_FINITE"}, set())
