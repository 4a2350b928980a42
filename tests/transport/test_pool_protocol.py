"""Publishing, reading and recycling, alike on the host pool and on the CUDA pool."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from transport.peers import MIB, TIMEOUT, census, eventually, new_pool, raw_bytes, settled_census

from kvcanary.transport import (
    PoolConsumer,
    PoolFullError,
    ProducerGoneError,
    StaleHandleError,
    TransportError,
    _chunks,
)
from kvcanary.transport._layout import DTYPES
from kvcanary.transport._region import Region


def filled(nbytes, value, device):
    return torch.full((nbytes,), value, dtype=torch.uint8, device=device)


def after(monkeypatch, method, action):
    """Run `action` once, when `Region.method` has started its copies."""
    original = getattr(Region, method)

    def interrupted(*arguments):
        monkeypatch.setattr(Region, method, original)
        original(*arguments)
        action()

    monkeypatch.setattr(Region, method, interrupted)


def test_every_dtype_arrives_bit_for_bit(pool, attach, device):
    noise = torch.randint(256, (3, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).to(device)
    sent = [noise > 127 if dtype is torch.bool else noise.view(dtype) for dtype in DTYPES.values()]
    handle = pool.publish(sent)
    found = attach(handle).read(handle)
    assert [(each.dtype, each.shape, each.device) for each in found] == [(x.dtype, x.shape, device) for x in sent]
    assert torch.equal(raw_bytes(found), raw_bytes(sent))


def test_awkward_tensors_arrive(pool, attach, device):
    grid = torch.arange(24.0, device=device).view(2, 3, 4)
    sent = [grid.permute(2, 0, 1), grid[:, 1, ::2], grid[0, 0].expand(5, 4), grid[1, 1, 1], grid[:, :0], grid.cpu()]
    sent += [grid.clone().requires_grad_() * 2, torch.complex(grid, grid).conj()]
    handle = pool.publish(sent)
    for found, expected in zip(attach(handle).read(handle), sent, strict=True):
        assert torch.equal(found.cpu(), expected.cpu())
        assert not found.requires_grad


def test_neither_side_keeps_a_view_of_the_pool(pool, attach, device):
    source = filled(2 * MIB, 1, device)
    handle = pool.publish(source)
    source.zero_()
    (found,) = attach(handle).read(handle)
    pool.publish(source)
    assert found.min().item() == 1


def test_reading_into_given_tensors_or_onto_the_cpu(pool, attach, device):
    sent = torch.arange(6, device=device).view(2, 3)
    first, second = pool.publish(sent), pool.publish(sent)
    consumer, out = attach(first, device="cpu"), torch.zeros_like(sent).view(3, 2).T
    for wrong, message in (([out, out], "out length must be 1, got 2"), (out.T, "shape"), (out.int(), "torch.int64")):
        with pytest.raises(ValueError, match=message):
            consumer.read(first, out=wrong)
    assert consumer.read(first, out=out)[0] is out
    assert torch.equal(out, sent)
    assert torch.equal(consumer.read(second)[0], sent.cpu())


def test_a_pool_made_in_inference_mode_works_outside_it(make_pool, attach, device):
    with torch.inference_mode():
        pool = make_pool()
        first = pool.publish(filled(4, 1, device))
        consumer = attach(first)
    assert consumer.read(pool.publish(filled(4, 2, device)))[0].tolist() == [2] * 4


def test_the_recycler_frees_a_chunk_once_all_have_acknowledged(make_pool, attach, device):
    pool = make_pool(interval=0.001, consumers=2)
    awaited, marker = pool.publish(filled(1, 5, device)), pool.publish(filled(1, 6, device))
    first, second = attach(awaited, 0), attach(awaited, 1)
    first.read(awaited)
    with pytest.raises(StaleHandleError, match="already acknowledged"):
        first.read(awaited)
    first.read(marker)
    second.acknowledge(marker)
    assert eventually(lambda: pool.stats().chunks == 1)
    assert not pool.drain(0.01)
    assert second.read(awaited)[0].item() == 5
    assert eventually(lambda: pool.stats().largest_gap == pool.size)


def test_a_full_pool_says_so_and_loses_nothing_and_freed_chunks_merge(pool, attach, device):
    quarter = pool.size // 4
    handles = [pool.publish(filled(quarter, value, device)) for value in range(4)]
    with pytest.raises(PoolFullError, match="no room for 256 bytes: 0 are free"):
        pool.publish(filled(1, 9, device))
    assert pool.cancel(handles[0])
    assert pool.cancel(handles[2])
    with pytest.raises(PoolFullError, match=f"{2 * quarter} are free, the largest gap is {quarter}"):
        pool.publish(filled(2 * quarter, 9, device))
    consumer = attach(handles[0])
    assert consumer.read(handles[1])[0].unique().tolist() == [1]
    assert pool.publish(filled(3 * quarter, 9, device)).offset == 0
    assert consumer.read(handles[3])[0].unique().tolist() == [3]
    with pytest.raises(ValueError, match=f"tensors take {pool.size + 256} bytes"):
        pool.publish(filled(pool.size + 1, 0, device))


def test_running_out_of_table_rows_is_a_full_pool(pool, monkeypatch, device):
    monkeypatch.setattr(_chunks, "MAX_CHUNKS", 2)
    handles = [pool.publish(filled(1, 0, device)) for _ in range(2)]
    with pytest.raises(PoolFullError, match="2 of at most 2 chunks"):
        pool.publish(filled(1, 0, device))
    pool.cancel(handles[1])
    assert pool.publish(filled(1, 0, device)).row == handles[1].row


def test_a_cancelled_handle_touches_nothing_of_its_successor(pool, attach, device):
    old = pool.publish(filled(8, 1, device))
    assert pool.cancel(old)
    new, consumer = pool.publish(filled(8, 2, device)), attach(old)
    assert (new.row, new.offset) == (old.row, old.offset)
    for use in (consumer.read, consumer.acknowledge):
        with pytest.raises(StaleHandleError, match="cancelled or recycled"):
            use(old)
    assert not pool.cancel(old)
    assert consumer.read(new)[0].tolist() == [2] * 8


def test_a_chunk_reused_during_the_read_is_an_error(pool, attach, monkeypatch, device):
    old, successors = pool.publish(filled(8, 1, device)), []
    consumer = attach(old)
    after(monkeypatch, "start_read", lambda: (pool.cancel(old), successors.append(pool.publish(filled(8, 2, device)))))
    with pytest.raises(StaleHandleError):
        consumer.read(old)
    assert pool.recycle() == 0
    assert consumer.read(successors[0])[0].tolist() == [2] * 8


def test_a_chunk_being_written_cannot_be_reclaimed(pool, attach, monkeypatch, device):
    after(monkeypatch, "start_write", lambda: (pool.reclaim(0), pool.publish(filled(8, 2, device))))
    handle = pool.publish(filled(8, 1, device))
    assert attach(handle).read(handle)[0].tolist() == [1] * 8


def test_a_publish_that_fails_gives_its_room_back(pool, monkeypatch, device):
    after(monkeypatch, "start_write", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pool.publish(filled(8, 1, device))
    assert pool.stats().largest_gap == pool.size


def test_an_altered_handle_is_refused(make_pool, attach, device):
    pool = make_pool()
    handle, neighbour = pool.publish(torch.ones(2, 3, device=device)), pool.publish(torch.zeros(2, 3, device=device))
    consumer = attach(handle)
    for change, message in (
        ({"offset": pool.size}, f"names bytes {pool.size} to {pool.size + 256}, and the pool has {pool.size}"),
        ({"tensors": (("float32", (1 << 40,)),)}, "and the pool has"),
        ({"offset": neighbour.offset}, "not those that were published"),
        ({"tensors": (("float32", (3, 2)),)}, "not those that were published"),
        ({"tensors": (("int32", (2, 3)),)}, "not those that were published"),
        ({"pool_id": "0" * 32}, "belongs to pool 0000"),
    ):
        with pytest.raises(ValueError, match=message):
            consumer.read(replace(handle, **change))
    with pytest.raises(StaleHandleError):
        consumer.read(replace(handle, row=65535))
    with pytest.raises(ValueError, match="belongs to pool"):
        make_pool().cancel(handle)
    assert consumer.read(handle)[0].sum().item() == 6


def test_only_the_secrets_holder_attaches_and_each_rank_once(make_pool, attach, device):
    pool = make_pool(consumers=2)
    handle = pool.publish(filled(1, 0, device))
    first = attach(handle, 0)
    for wrong, rank, message in (
        (replace(handle, secret="0" * 32), 1, "secret is wrong"),
        (handle, 2, "not below its consumer_count"),
        (handle, 0, "another consumer is attached"),
    ):
        with pytest.raises(TransportError, match=message):
            PoolConsumer(wrong, rank)
    assert pool.stats().attached_consumers == (0,)
    first.close()
    assert attach(handle, 0).read(handle)[0].item() == 0


def test_threads_share_a_pool_and_a_consumer(make_pool, attach, device):
    pool = make_pool(interval=0.0005)
    consumer = attach(pool.publish(filled(1, 0, device)))

    def round_trip(value):
        sent = filled(1000 * value, value, device)
        return torch.equal(consumer.read(pool.publish(sent))[0], sent)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(round_trip, range(200), timeout=TIMEOUT))
    assert eventually(lambda: pool.stats().chunks == 1)


@pytest.mark.parametrize("side", ["start_write", "start_read"])
def test_close_waits_for_a_copy_in_progress(pool, attach, monkeypatch, device, side):
    source, copying, resume = filled(8, 1, device), threading.Event(), threading.Event()
    handle = pool.publish(source)
    consumer = attach(handle)
    owner, use, argument = (pool, pool.publish, source) if side == "start_write" else (consumer, consumer.read, handle)
    after(monkeypatch, side, lambda: (copying.set(), resume.wait(TIMEOUT)))
    with ThreadPoolExecutor(3) as threads:
        copy = threads.submit(use, argument)
        assert copying.wait(TIMEOUT)
        closes = [threads.submit(owner.close) for _ in range(2)]
        assert eventually(lambda: owner._lifetime.closing)
        with pytest.raises(TransportError, match="is closed"):
            use(argument)
        assert not any(close.done() for close in closes)
        resume.set()
        assert copy.result(TIMEOUT)
        assert [close.result(TIMEOUT) for close in closes] == [None, None]


def test_close_releases_everything_and_tells_consumers(device):
    def cycle():
        with new_pool(device) as pool, PoolConsumer(handle := pool.publish(filled(1, 0, device)), 0) as consumer:
            during = census()
            pool.close()
            with pytest.raises(ProducerGoneError, match="is closed"):
                consumer.read(handle)
            consumer.close()
        return during, (pool, consumer)

    cycle()
    before = settled_census()
    during, _still_referenced = cycle()
    assert all(during[kind] > before[kind] for kind in before)
    assert census() == before


@pytest.mark.gpu
def test_copies_have_finished_before_a_handle_or_an_acknowledgement_exists(closing):
    """Each side's stream is kept busy, so a missing wait would let the other side's copy overtake it."""
    pool, slow = closing(new_pool("cuda")), torch.cuda.Stream()
    fast, ones, twos = torch.cuda.Stream(), filled(2 * MIB, 1, "cuda"), filled(2 * MIB, 2, "cuda")
    out = torch.zeros_like(ones)
    first = pool.publish(torch.zeros_like(ones))
    consumer = closing(PoolConsumer(first, 0))
    consumer.read(first, out=out)
    for producer_stream, consumer_stream, sent, following in ((slow, fast, ones, twos), (fast, slow, twos, ones)):
        torch.cuda.synchronize()
        with torch.cuda.stream(slow):
            torch.cuda._sleep(100_000_000)
        with torch.cuda.stream(producer_stream):
            handle = pool.publish(sent)
        with torch.cuda.stream(consumer_stream):
            consumer.read(handle, out=out)
        with torch.cuda.stream(producer_stream):
            pool.cancel(pool.publish(following))
        torch.cuda.synchronize()
        assert torch.equal(out, sent)
