"""Workers that share their receipts through a real server."""

import signal
import time

import pytest
from receipt_server import eventually, receipt_server
from serving.receipts.workers import Worker, computed, flipped, rounded_otherwise, text

from kvcanary.serving.receipts import ledgers
from kvcanary.serving.settings import Settings, parse_options

redis = pytest.importorskip("redis", reason="the extra kvcanary[redis] is not installed")
TOKENS, KV = text(48), computed(48)


@pytest.fixture
def server(tmp_path_factory):
    with receipt_server(tmp_path_factory.mktemp("redis")) as process:
        yield process


def published(server, tokens, kv, ranks=1, **fields):
    for rank in range(ranks):
        writer = Worker(rank, ranks, receipts=server.url)
        writer.write(tokens, kv, **fields)
        writer.checker.close()


def load(worker, *args, **fields):
    return worker.load(*args, **fields) or eventually(worker.settle)


@pytest.mark.parametrize(("writers", "readers"), [(1, 2), (4, 1), (2, 2)])
def test_a_fleet_judges_by_each_others_receipts_across_shardings(server, writers, readers):
    published(server, TOKENS, KV, writers)
    published(server, TOKENS, again := rounded_otherwise(KV))
    reader = Worker(0, readers, page=64, layout="phte", receipts=server.url)
    assert load(reader, TOKENS, KV) == load(reader, TOKENS, again) == "GOOD"
    assert load(reader, TOKENS, flipped(KV, 3)) == load(reader, TOKENS, KV * 0) == "ARRIVAL_CHANGED"
    assert load(reader, TOKENS, KV, salt="b") == load(reader, text(48, 1), KV) == "FOREIGN_ARRIVAL"
    assert load(reader, text(48, 2), computed(48, 2)) == "UNVERIFIED"


def test_another_checkpoints_kv_is_stale(server):
    published(server, TOKENS, KV)
    assert load(Worker(model=b"another", receipts=server.url), TOKENS, KV) == "STALE_WEIGHTS"


def test_receipts_expire_and_what_is_not_a_receipt_is_passed_over(server):
    published(server, TOKENS, KV, salt="a secret")
    client, reader = redis.Redis.from_url(server.url), Worker(receipts=server.url)
    assert client.dbsize() == 6
    for key in client.keys():  # noqa: SIM118
        assert 0 < client.ttl(key) <= 24 * 3600
        client.zadd(key, {b"rubbish": 0})
    assert load(reader, TOKENS, KV, salt="a secret") == "GOOD"
    client.flushall()
    assert load(reader, TOKENS, KV, salt="a secret") == "UNVERIFIED"


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL], ids=["slow", "gone"])
def test_serving_neither_waits_nor_fails_with_the_server(server, fate, monkeypatch):
    published(server, TOKENS, KV)
    worker = Worker(receipts=server.url)
    server.send_signal(fate)
    began = time.monotonic()
    worker.write(text(48, 1), computed(48, 1))
    assert worker.load(text(48, 1), computed(48, 1)) == "GOOD"  # by its own receipts
    outcome = worker.load(TOKENS, KV)
    assert time.monotonic() - began < ledgers.ANSWER_SECONDS
    assert (outcome or eventually(worker.settle)) == "UNVERIFIED"
    assert "did not answer" in worker.gaps[-1]
    if fate == signal.SIGSTOP:
        server.send_signal(signal.SIGCONT)
        monkeypatch.setattr(ledgers, "_REST_SECONDS", 0)
        assert load(worker, TOKENS, KV) == "GOOD"


def test_a_password_reaches_no_message():
    with pytest.raises(ValueError, match="must be a URL that begins with redis://") as refusal:
        parse_options(["receipts=http://:hunter2@127.0.0.1"])
    given = Settings("log", **parse_options(["receipts=redis://:hunter2@127.0.0.1:1/0"]))
    assert "hunter2" in given.receipts
    assert "hunter2" not in f"{refusal.value} {given}"
