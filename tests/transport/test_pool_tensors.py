"""What a user may hand to a pool, or do to one: odd tensors, other GPUs, pickling and assignment."""

import copy
import itertools
import pickle
from contextlib import ExitStack

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from transport.fake_driver import GRANULE

from kvcanary.transport import CudaVmmMemoryPool, PoolConsumer, TransportError
from kvcanary.transport._layout import lay_out
from kvcanary.transport._region import Region


def with_storage_of(nbytes, tensor):
    tensor.untyped_storage().resize_(nbytes)
    return tensor


HOLLOW = {
    "fake": lambda: FakeTensorMode().from_tensor(torch.ones(4)),
    "meta": lambda: torch.ones(4, device="meta"),
    "wrapper": lambda: TwoTensor(torch.ones(4), torch.zeros(4)),
    "sparse": lambda: torch.ones(2, 2).to_sparse_csr(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(4)]),
    "lazy": torch.nn.UninitializedParameter,
    "functional": lambda: torch._to_functional_tensor(torch.ones(4)),
    "freed": lambda: with_storage_of(0, torch.ones(4)),
    "shrunk": lambda: with_storage_of(19, torch.ones(5)[1:]),
    "shrunk and strided": lambda: with_storage_of(27, torch.ones(8)[::2]),
}


@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
@pytest.mark.parametrize("kind", HOLLOW)
def test_a_tensor_without_its_elements_is_refused(pool, attach, kind):
    handle = pool.publish(with_storage_of(28, torch.ones(8)[::2]))
    consumer, before, tensor = attach(handle), pool.stats(), HOLLOW[kind]()
    with pytest.raises(ValueError, match=r"^kv-canary: tensors\[0\] "):
        pool.publish(tensor)
    with pytest.raises(ValueError, match=r"^kv-canary: out\[0\] "):
        consumer.read(handle, out=tensor)
    assert pool.stats() == before
    assert consumer.read(handle)[0].tolist() == [1] * 4


def test_transforms_fake_modes_and_expanded_targets_are_refused(pool, attach):
    handle = pool.publish(real := torch.ones(4))
    consumer = attach(handle)
    with pytest.raises(ValueError, match="such as vmap"):
        torch.vmap(pool.publish)(real)
    with pytest.raises(ValueError, match="must not be expanded"):
        consumer.read(handle, out=torch.zeros(1).expand(4))
    for call, argument in ((pool.publish, real), (consumer.read, handle)):
        with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(TransportError, match="makes a FakeTensor"):
            call(argument)
    assert pool.stats().chunks == 1
    assert consumer.read(handle)[0].tolist() == [1] * 4


def test_a_subclass_with_its_own_memory_travels_and_never_sees_the_pool(pool, attach):
    class Deaf(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            return (
                None
                if function.__name__ == "copy_"
                else super().__torch_function__(function, types, arguments, options)
            )

    handle = pool.publish([torch.ones(2).as_subclass(Deaf), torch.nn.Parameter(torch.full((2,), 2.0))])
    out = [torch.zeros(2).as_subclass(Deaf), torch.nn.Parameter(torch.zeros(2))]
    assert attach(handle).read(handle, out)[0] is out[0]
    assert [each.tolist() for each in out] == [[1, 1], [2, 2]]


def test_pools_and_consumers_cannot_be_copied_or_made_to_lie(pool, attach):
    handle = pool.publish(torch.ones(1))
    consumer = attach(handle)
    for owner, names in ((pool, ("size", "device", "sharing", "consumer_count")), (consumer, ("rank",))):
        for duplicate in (pickle.dumps, copy.copy, copy.deepcopy):
            with pytest.raises(TypeError, match=r"^kv-canary: .* cannot be pickled or copied"):
                duplicate(owner)
        for name in names:
            with pytest.raises(AttributeError):
                setattr(owner, name, 1)
        assert not [name for name in vars(owner) if not name.startswith("_")]
    with pytest.raises(ValueError, match="device must be the CPU or a visible CUDA device"):
        consumer.device = "meta"
    consumer.device = "cpu"
    assert consumer.read(handle)[0].device == consumer.device == torch.device("cpu")


class Pretend(torch.Tensor):
    """A tensor that says it is on a GPU, and records where each copy came from and went to."""

    @staticmethod
    def __new__(cls, gpu, copies, is_pool=False):
        self = torch.zeros(256, dtype=torch.uint8).as_subclass(cls)
        self.gpu, self.copies, self.place = gpu, copies, "pool" if is_pool else gpu
        return self

    def get_device(self):
        return self.gpu

    def copy_(self, source):
        self.copies.append((source.place, self.place))
        return self

    def clone(self):
        return Pretend(self.gpu, self.copies).copy_(self)

    def to(self, device):
        return Pretend(device.index, self.copies).copy_(self)

    @property
    def device(self):
        return torch.device("cuda", self.gpu)


@pytest.mark.parametrize(
    ("pools", "tensors", "route"),
    [(0, 1, [1, 0, "pool"]), (1, 0, [0, 1, "pool"]), (1, 1, [1, "pool"]), (0, -1, [-1, "pool"])],
)
def test_only_the_pools_gpu_touches_the_pool(monkeypatch, pools, tensors, route):
    copies = []
    memory, tensor = Pretend(pools, copies, is_pool=True), Pretend(tensors, copies)
    region, (placements, _) = Region(memory, ExitStack()), lay_out(((torch.uint8, (256,)),))
    monkeypatch.setattr(region, "_view", lambda offset, placement: memory)
    region.start_write(0, placements, [tensor])
    region.start_read(0, placements, [tensor])
    assert copies == [*itertools.pairwise(route), *itertools.pairwise(reversed(route))]


def test_a_mapping_that_belongs_to_another_gpu_is_refused(driver):
    driver.holder = 1
    with CudaVmmMemoryPool(GRANULE, 1, 1, 1, allow_posix_fallback=True) as pool:
        handle = pool.publish(torch.ones(1))
        with pytest.raises(TransportError, match=r"the pool is on GPU 1.*attach with device='cuda:1'"):
            PoolConsumer(handle, 0)
        assert pool.stats().attached_consumers == ()
    assert driver.holds_nothing()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("home", "away"), [(0, 1), (1, 0)])
def test_tensors_on_another_gpu_than_the_pool(closing, home, away):
    grid = torch.arange(1 << 16, device=f"cuda:{away}").view(256, 256)
    sent = [grid, grid.T, grid[::2, ::3]]  # one plain copy, and two that take a kernel
    pool = closing(CudaVmmMemoryPool(GRANULE, 1, home, 1, allow_posix_fallback=True))
    handle = pool.publish(sent)
    out = [torch.zeros_like(tensor) for tensor in sent]
    closing(PoolConsumer(handle, 0, device=f"cuda:{home}")).read(handle, out)
    assert all(map(torch.equal, out, sent))
