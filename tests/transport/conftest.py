import sys
from contextlib import ExitStack

import pytest
import torch
from transport.fake_driver import FakeDriver
from transport.peers import new_pool

from kvcanary.transport import PoolConsumer

GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def _linux_only():
    if sys.platform != "linux":
        pytest.skip("the transport needs Linux")


@pytest.fixture(params=["cpu", GPU])
def device(request):
    """Each test that takes this runs on the host pool and on the CUDA pool."""
    return torch.device("cuda", torch.cuda.current_device()) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def driver(monkeypatch):
    return FakeDriver(monkeypatch)


@pytest.fixture
def closing():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def make_pool(device, closing):
    return lambda **arguments: closing(new_pool(device, **arguments))


@pytest.fixture
def pool(make_pool):
    return make_pool()


@pytest.fixture
def attach(closing):
    return lambda handle, rank=0, **options: closing(PoolConsumer(handle, rank, **options))
