"""A plain model under SGLang's defaults: the overlap scheduler, the radix cache and chunked prefill."""

from importlib.metadata import version

import pytest
from integrations.sglang.rig import ON_GPU, running

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_engine(_environment):
    options = {"max_total_tokens": 256, "schedule_conservativeness": 0.01, "enable_streaming_session": True}
    with running("llama", **options) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    shared_engine.forget()
    return shared_engine


def test_the_worker_says_what_it_covers(engine):
    (event,) = engine.events("attached")
    lists = ["the lists that the decode kernel reads"] if ON_GPU else []
    covered = [
        "full attention, 4 tensors",
        *lists,
        "that the KV is what its tokens give, in the requests that are recomputed",
    ]
    assert (event["engine"], event["mode"], event["covered"]) == (f"sglang {version('sglang')}", "log", covered)
    assert "derives from req_to_token" in engine.coverage("not_covered")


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
