"""Version 1 of receipts and notes. Release 0.3.0 wrote the sample, so never edit it, or the formulas here.

Two ranks of two heads each held `KV` and `STATE` of `TOKENS`, for the tenant `SALT` and the model `model(1)`.
"""

import json
from pathlib import Path

import pytest
import torch
from receipt_server import eventually, receipt_server
from serving.receipts.workers import Worker, flipped

from kvcanary import KVView
from kvcanary.serving.receipts import ArrivedKV, model_digest
from kvcanary.serving.recompute import LayerGroup, Span

SAMPLE = json.loads((Path(__file__).parents[2] / "samples/receipts-v1.json").read_text())


def numbers(*shape):
    """bfloat16 holds each exactly."""
    index = torch.arange(torch.Size(shape).numel())
    return ((index * index % 10007 % 251 - 125) / 64).bfloat16().view(shape)


def model(scale):
    """The digest of more norms than it samples."""
    norms = enumerate(numbers(3, 4096) * scale)
    return model_digest([(f"model.layers.{layer}.input_layernorm.weight", norm) for layer, norm in norms], 4096)


TOKENS, SALT = list(range(100, 120)), ("", "a tenant", None)  # a whole run, and a short one
KV, STATE = numbers(4, 20, 4, 32), numbers(2, 1, 3, 50)


def spans_of(worker, kv, state):
    group = LayerGroup("state", list(enumerate(map(KVView, state))), is_state=True)
    return [*worker.hold(kv), Span(group, torch.tensor([0]), len(TOKENS) - 1)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    redis = pytest.importorskip("redis", reason="the extra kvcanary[redis] is not installed")
    with receipt_server(tmp_path_factory.mktemp("redis")) as process, redis.Redis.from_url(process.url) as client:
        for name, values in SAMPLE["sets"].items():
            client.zadd(name, dict.fromkeys(map(bytes.fromhex, values), 0))
        yield process


def outcome(kv=KV, state=STATE, tokens=TOKENS, salt=SALT, scale=1, note=None, **options):
    reader = Worker(model=model(scale), **options)
    spans = spans_of(reader, kv, state)
    reader.checker.arrived([ArrivedKV(request_id="reader", tokens=tokens, salt=salt, spans=spans, note=note)])
    result = eventually(reader.settle)
    reader.checker.close()
    return result


ARRIVALS = {
    "unchanged": ({}, "GOOD"),
    "the second of four ranks": ({"rank": 1, "ranks": 4}, "GOOD"),
    "a bit of the first head": ({"kv": flipped(KV, 3)}, "ARRIVAL_CHANGED"),
    "a bit of the short run's last head": ({"kv": flipped(KV, KV.numel() - 1)}, "ARRIVAL_CHANGED"),
    "a bit of the state": ({"state": flipped(STATE, STATE.numel() - 1)}, "ARRIVAL_CHANGED"),
    "another prompt": ({"tokens": TOKENS[::-1]}, "FOREIGN_ARRIVAL"),
    "another tenant": ({"salt": None}, "FOREIGN_ARRIVAL"),
    "another model": ({"scale": 2}, "STALE_WEIGHTS"),
}


@pytest.mark.parametrize("arrival", ARRIVALS)
def test_stored_receipts_judge_as_they_did(server, arrival):
    changes, expected = ARRIVALS[arrival]
    assert outcome(receipts=server.url, **changes) == expected


def test_stored_receipts_still_tell_other_rounding_from_damage(server):
    """Only this reads their sampled words and their sums by position and by layer."""
    rounded, late = KV.clone(), KV.clone()
    rounded[1:] *= 1 + 2**-7
    late[2] = KV[1]
    assert [outcome(kv, receipts=server.url) for kv in (rounded, late)] == ["UNVERIFIED", "ARRIVAL_CHANGED"]


@pytest.mark.parametrize("arrival", ARRIVALS)
def test_a_note_judges_as_it_did(arrival):
    changes, expected = ARRIVALS[arrival]
    assert outcome(note=SAMPLE["note"], **changes) == expected
