"""What checking adds to a hand-over of 2,048 tokens of Llama 8B's shape, beside vLLM's own checksum.

Each figure is wall time, from the host's first call until the result is on the host, on an otherwise idle device.
vLLM's is of its kernel and copies alone, without its scheduler's part. It needs vLLM 0.36 and a GPU.
"""

import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from timing import microseconds

from kvcanary import KVView
from kvcanary.serving.guard import Guard
from kvcanary.serving.receipts import ArrivalChecker, ArrivalOutcome, ArrivedKV, HeldKV
from kvcanary.serving.recompute import LayerGroup, Span
from kvcanary.serving.settings import Settings
from kvcanary.serving.uploads import slots_of, upload

_BLOCK, _HEADS, _HEAD_SIZE = 16, 8, 128


@pytest.fixture
def pool(tiny, kvcanary_device):
    """Layers as vLLM lays them out, and a request whose blocks are scattered over them."""
    layers, tokens = (2, 64) if tiny else (32, 2048)
    shape = (4 * tokens // _BLOCK, _HEADS, _BLOCK, 2 * _HEAD_SIZE)
    caches = [torch.randn(shape, dtype=torch.bfloat16, device=kvcanary_device) for _ in range(layers)]
    blocks = torch.randperm(shape[0])[: tokens // _BLOCK].tolist()
    return SimpleNamespace(
        caches=caches, blocks=blocks, tokens=np.arange(tokens), device=caches[0].device, rounds=2 if tiny else 50
    )


def both_sides(pool, send, receive):
    """The times of whole hand-overs, and each side's median."""
    sides = []
    for _ in range(1 + pool.rounds):  # the first warms up
        if pool.device.type == "cuda":
            torch.cuda.synchronize()
        began = time.perf_counter()
        note = send()
        sent = time.perf_counter()
        receive(note)
        sides.append((sent - began, time.perf_counter() - sent))
    sending, receiving = zip(*sides[1:], strict=True)
    return [sum(each) for each in sides[1:]], {"send_us": microseconds(sending), "receive_us": microseconds(receiving)}


@pytest.mark.parametrize("way", ["note", "receipts"])
def test_kvcanary(way, pool, measure):
    """A hand-over goes by its note. A store goes by receipts, which the writer files and the reader looks up."""
    guard, outcomes = Guard(Settings("log"), "a benchmark", "rank 0", sinks=[]), Counter()
    checker = ArrivalChecker(guard)
    group = LayerGroup("attention", [(number, KVView(cache, 0, 2)) for number, cache in enumerate(pool.caches)])

    def held(kind, **fields):
        (slots,) = upload([slots_of(pool.blocks, _BLOCK)], pool.device)
        return kind(request_id="request", tokens=pool.tokens, spans=[Span(group, slots)], **fields)

    def send():
        if way == "note":
            return checker.hand_over(held(HeldKV))()
        checker.wrote([held(HeldKV)])
        checker.drain()
        return None

    def receive(note):
        checker.arrived([held(ArrivedKV, note=note)])
        outcomes.update(outcome for _, outcome in checker.settle())

    samples, sides = both_sides(pool, send, receive)
    note = send()
    pool.caches[-1][pool.blocks[-1], 0, 0, :1].view(torch.int16).bitwise_xor_(1)
    receive(note)
    guard.close()
    assert outcomes == {ArrivalOutcome.GOOD: 1 + pool.rounds, ArrivalOutcome.BAD: 1}
    measure(samples, tolerance=0.5, note_bytes=sum(map(len, note or ())), **sides)


@pytest.mark.gpu
def test_vllms_checksum(pool, measure):
    vllm = pytest.importorskip("vllm.distributed.kv_transfer.kv_checksum.worker", reason="vLLM 0.36 is not installed")
    views = [
        vllm._LayerView(vllm._as_pieces(cache, len(cache)), number * vllm.MAX_KV_HEADS_PER_LAYER, (1, 0))
        for number, cache in enumerate(pool.caches)
    ]
    layers = vllm._FusedLayers(views, [0] * len(views), vllm._NO_DCP)

    def checksums():
        count = len(pool.blocks)
        rows = upload([pool.blocks, range(0, count * _BLOCK, _BLOCK), [_BLOCK] * count], pool.device)
        layers.accumulate(*rows, sums := torch.zeros((count, 1), dtype=torch.int64, device=pool.device))
        return sums.cpu()

    matches = []
    samples, sides = both_sides(pool, checksums, lambda sent: matches.append(torch.equal(sent, checksums())))
    assert all(matches)
    assert checksums().all()
    measure(samples, tolerance=0.5, **sides)
