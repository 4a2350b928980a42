"""The digest by which a change of weights is seen."""

import pytest
import torch

from kvcanary.serving.weights import sample_digest


def parameters(device):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator) for shape in [(), (0, 3), (7,), (300, 200), (200, 300), (9, 9)]]
    tensors[3:] = tensors[3].bfloat16(), tensors[4].bfloat16().T, tensors[5].to(torch.float8_e4m3fn)
    return [each.to(device) for each in tensors]


def test_it_depends_on_the_values_and_not_on_where_they_lie(kvcanary_device):
    here = parameters(kvcanary_device)
    elsewhere = [each.contiguous().cpu() if number % 2 == 0 else each for number, each in enumerate(here)]
    assert sample_digest(here) == sample_digest(iter(elsewhere)) != sample_digest(here[1:])


@pytest.mark.parametrize("changed", [0, 2, 3, 4, 5])
def test_a_change_to_any_one_tensor_shows(changed, kvcanary_device):
    tensors = parameters(kvcanary_device)
    before = sample_digest(tensors)
    tensors[changed].copy_(tensors[changed].float() * 2)
    assert sample_digest(tensors) != before


def test_there_is_none_if_a_tensor_cannot_be_read():
    assert sample_digest([torch.ones(2), torch.ones(2, device="meta")]) is None
