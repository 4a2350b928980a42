"""Constructors: their guards, the choice of handle type, and failures halfway."""

import _thread
import itertools
import math
import mmap
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from transport.fake_driver import GRANULE
from transport.peers import ONE_REGION, TIMEOUT, census, driver_holdings, new_pool, settled_census

from kvcanary.transport import CudaVmmMemoryPool, HostMemoryPool, PoolConsumer, TransportError, _channel

GOOD = {"memory_size": GRANULE, "recycle_interval": 1, "base_gpu_id": 0, "consumer_count": 1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"memory_size": 0, "consumer_count": 0, "recycle_interval": 0}, "memory_size must be positive"),
        ({"consumer_count": -1, "recycle_interval": 0, "base_gpu_id": -1}, "consumer_count must be positive"),
        ({"recycle_interval": 0}, "recycle_interval must be positive"),
        ({"recycle_interval": math.nan}, "recycle_interval must be positive"),
        ({"recycle_interval": "1"}, "kv-canary: recycle_interval must be a number of seconds, got '1'"),
        ({"memory_size": 1.5}, "kv-canary: memory_size must be an integer, got 1.5"),
        ({"memory_size": 1 << 70}, f"kv-canary: memory_size must be from 1 to {1 << 44}, got {1 << 70}"),
        ({"consumer_count": True}, "kv-canary: consumer_count must be an integer, got True"),
        ({"consumer_count": 1025}, "kv-canary: consumer_count must be from 1 to 1024, got 1025"),
        ({"base_gpu_id": -1}, "kv-canary: base_gpu_id must be non-negative, got -1"),
        ({"allow_posix_fallback": "no"}, "kv-canary: allow_posix_fallback must be True or False, got 'no'"),
    ],
)
def test_guards_come_before_cuda(driver, changes, message):
    with pytest.raises(ValueError, match="must be") as caught:
        CudaVmmMemoryPool(**GOOD | changes)
    assert str(caught.value) == message
    assert not driver.calls


def test_the_package_and_its_guards_need_neither_cuda_bindings_nor_a_gpu():
    script = """
import sys
sys.modules["cuda"] = None
import pytest, torch
from kvcanary.transport import CudaVmmMemoryPool, HostMemoryPool, TransportError
HostMemoryPool(1 << 20, 1, 1).publish(torch.ones(1))
pytest.raises(ValueError, CudaVmmMemoryPool, 0, 1, 0, 1).match("^memory_size must be positive$")
pytest.raises(TransportError, CudaVmmMemoryPool, 1 << 21, 1, 0, 1).match("needs an NVIDIA GPU")
torch.cuda.is_available = lambda: True
pytest.raises(TransportError, CudaVmmMemoryPool, 1 << 21, 1, 0, 1).match("needs cuda-bindings")
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, timeout=60, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )


def test_sizes_round_down_and_numpy_numbers_and_an_endless_interval_are_fine():
    with HostMemoryPool(np.int64(3 * mmap.PAGESIZE - 1), math.inf, np.int32(1)) as pool:
        assert (pool.size, pool.sharing) == (2 * mmap.PAGESIZE, "host")
    with pytest.raises(ValueError, match=f"at least one granule of {mmap.PAGESIZE} bytes, got 100"):
        HostMemoryPool(100, 1, 1)


def test_bad_arguments_to_a_pool_or_consumer_change_nothing(closing):
    pool = closing(new_pool("cpu"))
    handle, before = pool.publish(torch.ones(1)), pool.stats()
    for call, message in (
        (lambda: pool.publish([]), "tensors must hold from 1 to 4096 tensors, got 0"),
        (lambda: pool.publish(np.ones(1)), "tensors must be a tensor or a list of tensors, got ndarray"),
        (lambda: pool.publish([torch.ones(1), 1]), r"tensors\[1\] must be a tensor, got int"),
        (lambda: pool.publish(torch.ones(1).to_sparse()), "must be a dense tensor"),
        (lambda: pool.publish(torch.ones(1, device="meta")), "on a CPU or a CUDA device"),
        (lambda: pool.publish(torch.empty(1, dtype=torch.bits8)), "unsupported dtype torch.bits8"),
        (lambda: pool.publish(torch.ones([1] * 25)), "at most 24 dimensions"),
        (lambda: pool.cancel(handle.to_bytes()), "handle must be a Handle, got bytes"),
        (lambda: pool.reclaim(1), "rank must be from 0 to 0, got 1"),
        (lambda: pool.drain(math.nan), "timeout must be positive"),
        (lambda: PoolConsumer(handle, -1), "rank must be from 0"),
        (lambda: PoolConsumer(handle, 0, device="cuda:99"), "device must be the CPU or a visible CUDA device"),
        (lambda: PoolConsumer(handle, 0, device="gpu"), "device must be the CPU or a visible CUDA device"),
    ):
        with pytest.raises(ValueError, match=f"^kv-canary: .*{message}"):
            call()
    assert pool.stats() == before


def test_a_silent_or_garbled_client_holds_nobody_up(closing):
    pool = closing(new_pool("cpu"))
    handle = pool.publish(torch.ones(1))
    silent, garbled, gone = (closing(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)) for _ in range(3))
    for client in (silent, garbled, gone):
        client.settimeout(TIMEOUT)
        client.connect(_channel._address(handle.pool_id))
    gone.close()
    garbled.send(b"hello")
    answer, descriptors, _, _ = socket.recv_fds(garbled, 256, 2)
    assert (answer[0], descriptors) == (_channel._Answer.BAD_HELLO, [])
    assert closing(PoolConsumer(handle, 0)).read(handle)[0].item() == 1
    pool.close()
    assert silent.recv(1) == b""


@pytest.mark.parametrize(
    ("owner", "name", "successes"),
    [
        (os, "ftruncate", 0),
        (os, "memfd_create", 1),
        (torch, "from_file", 1),
        (socket, "socketpair", 0),
        (_thread, "start_new_thread", 0),
        (_thread, "start_new_thread", 1),
    ],
)
def test_a_host_pool_that_fails_halfway_leaks_nothing(monkeypatch, owner, name, successes):
    original, calls = getattr(owner, name), itertools.count()

    def failing(*arguments, **options):
        if next(calls) == successes:
            raise OSError("planted")
        return original(*arguments, **options)

    before = settled_census()
    monkeypatch.setattr(owner, name, failing)
    with pytest.raises(OSError, match="planted") as still_referenced:
        new_pool("cpu")
    assert census() == before, still_referenced


@pytest.mark.parametrize(("fabric", "sharing"), [(True, "fabric"), (False, "posix_fd")])
def test_fabric_is_preferred_and_a_consumer_maps_once(driver, fabric, sharing):
    driver.fabric_allowed = fabric
    before = settled_census()
    with CudaVmmMemoryPool(2 * GRANULE - 1, 1, 0, 1, allow_posix_fallback=True) as pool:
        assert (pool.sharing, pool.size, len(driver.allocations)) == (sharing, GRANULE, 1)
        handles = [pool.publish(torch.tensor(value)) for value in range(3)]
        with PoolConsumer(handles[0], 0) as consumer:
            assert [consumer.read(handle)[0].item() for handle in handles] == [0, 1, 2]
    assert driver.calls.count("cuMemImportFromShareableHandle") == 1
    assert driver.holds_nothing()
    assert census() == before


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({}, TransportError, r"FABRIC handle \(CUDA_ERROR_NOT_PERMITTED\).*allow_posix_fallback=True"),
        ({"memory_size": GRANULE - 1}, ValueError, f"at least one granule of {GRANULE} bytes"),
        ({"base_gpu_id": 64}, ValueError, "there is no GPU 64; this process sees 64"),
    ],
)
def test_the_drivers_refusals_are_explained(driver, changes, kind, message):
    with pytest.raises(kind, match=message):
        CudaVmmMemoryPool(**GOOD | changes)
    assert driver.holds_nothing()


@pytest.mark.parametrize("fabric", [True, False])
def test_a_failure_of_any_driver_call_leaks_nothing(driver, fabric):
    def connect():
        pool = CudaVmmMemoryPool(**GOOD, allow_posix_fallback=True)
        with pool, PoolConsumer(pool.publish(torch.ones(1)), 0):
            return list(driver.calls)

    driver.fabric_allowed = fabric
    set_up, before = connect(), settled_census()
    assert set_up.count("cuMemSetAccess") == 2
    for index, name in enumerate(set_up):
        if name != "cuCtxPopCurrent":
            driver.calls, driver.fail_at = [], index
            with pytest.raises(TransportError, match="CUDA_ERROR_OUT_OF_MEMORY"):
                connect()
            assert driver.holds_nothing(), name
            assert census() == before, name


@pytest.mark.gpu
def test_the_real_driver_shares_by_fabric_or_refuses_and_falls_back():
    gpu = torch.cuda.current_device()
    with CudaVmmMemoryPool(2 * GRANULE - 1, 1, gpu, 1, allow_posix_fallback=True) as pool:
        assert (pool.size, pool.device) == (GRANULE, torch.device("cuda", gpu))
    before = settled_census()
    if pool.sharing == "fabric":
        CudaVmmMemoryPool(GRANULE, 1, gpu, 1).close()
    else:
        assert pool.sharing == "posix_fd"
        with pytest.raises(TransportError, match=r"cannot share memory by FABRIC handle \(CUDA_ERROR_"):
            CudaVmmMemoryPool(GRANULE, 1, gpu, 1)
    with pytest.raises(ValueError, match=f"at least one granule of {GRANULE} bytes"):
        CudaVmmMemoryPool(GRANULE - 1, 1, gpu, 1, allow_posix_fallback=True)
    with pytest.raises(ValueError, match="there is no GPU 99"):
        CudaVmmMemoryPool(GRANULE, 1, 99, 1, allow_posix_fallback=True)
    assert census() == before


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_cuda_pool_that_fails_halfway_returns_its_memory(is_real, request, monkeypatch):
    if not is_real:
        request.getfixturevalue("driver")
    arguments = GOOD | {"base_gpu_id": torch.cuda.current_device() if is_real else 0, "allow_posix_fallback": True}
    CudaVmmMemoryPool(**arguments).close()  # a process's first use of the GPU opens descriptors that stay
    before, held_at_the_failure = settled_census(), []

    def failing():
        held_at_the_failure.append(held.copy())
        raise OSError("planted")

    monkeypatch.setattr(socket, "socketpair", failing)
    with driver_holdings() as held, pytest.raises(OSError, match="planted"):
        CudaVmmMemoryPool(**arguments)
    assert held_at_the_failure == [ONE_REGION]
    assert not any(held.values())
    assert census() == before
