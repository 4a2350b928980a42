"""The kernel gives the fingerprints that plain PyTorch gives, since a writer may have one and a reader the other."""

import pytest
import torch

from kvcanary import KVView
from kvcanary.opaque import ShareView
from kvcanary.serving.receipts import RUN, GroupReader
from kvcanary.serving.recompute import LayerGroup, Span

pytest.importorskip("triton", reason="Triton is not available on this platform")

PAGES = 6


def random_bytes(*shape, dtype, device):
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(256, size, dtype=torch.uint8, generator=torch.Generator().manual_seed(len(shape))).to(device)


def layers_of(count, *shape, dtype=torch.bfloat16, device):
    return list(random_bytes(count, *shape, dtype=dtype, device=device).view(dtype))


def readers(views):
    group = LayerGroup("attention", list(enumerate(views)))
    return GroupReader(group, "triton"), GroupReader(group, "reference")


def assert_they_agree(kernel, plain, lengths):
    first = plain.group.views[0][1]
    order = torch.randperm(first.num_slots, generator=torch.Generator().manual_seed(0)).to(first.tensor.device)
    spans = [Span(plain.group, order.roll(length)[:length]) for length in lengths]
    for ours, theirs in zip(kernel.read(spans), plain.read(spans), strict=True):
        assert ours.fingerprints().tobytes() == theirs.fingerprints().tobytes()
        assert ours.fingerprints()["whole"].all()


USUAL = {
    "K beside V, heads first": lambda **on: [KVView(each, 0, 2) for each in layers_of(3, PAGES, 2, 16, 256, **on)],
    "flat": lambda **on: [KVView(each) for each in layers_of(18, 16 * PAGES, 3, 8, **on)],
    "latent": lambda **on: [KVView(each, 0, 1) for each in layers_of(2, PAGES, 16, 576, **on)],
    "fp8": lambda **on: [KVView(each, 0, 1) for each in layers_of(2, PAGES, 12, 2, 80, dtype=torch.uint8, **on)],
    "padded": lambda **on: [KVView(each[:, :13, 1:, :24], 0, 1) for each in layers_of(2, PAGES, 16, 3, 32, **on)],
    "split tokens": lambda **on: [KVView(each, 1, (0, 3)) for each in layers_of(2, 3, PAGES, 2, 4, 16, **on)],
    "opaque": lambda **on: [ShareView(each, slots_per_page=16) for each in layers_of(2, PAGES, 4, 64, **on)],
}


@pytest.mark.parametrize("pool", USUAL)
def test_the_kernel_reads_the_usual_pools(pool, kvcanary_device):
    kernel, plain = readers(USUAL[pool](device=kvcanary_device))
    assert (kernel._kernel is not None, plain._kernel) == (True, None)
    assert_they_agree(kernel, plain, [RUN + 1, 1, RUN, RUN - 1])


def test_the_kernel_follows_a_pool_that_moves(kvcanary_device):
    views = [KVView(each.clone()) for each in layers_of(2, 2 * RUN, 2, 16, device=kvcanary_device)]
    kernel, plain = readers(views)
    assert_they_agree(kernel, plain, [RUN])
    old = views[1].tensor[:]  # so that its address is not used again
    views[1].tensor.set_(old.flip(0))
    assert_they_agree(kernel, plain, [RUN])


def test_the_kernel_reads_no_slot_outside_the_pool(kvcanary_device):
    (layer,) = layers_of(1, 3 * RUN, 1, 16, device=kvcanary_device)
    kernel, _ = readers([KVView(layer[RUN:-RUN])])
    (runs,) = kernel.read([Span(kernel.group, torch.tensor([-1, RUN], device=kvcanary_device))])
    assert runs.fingerprints().tobytes() == bytes(kernel.record.itemsize)
