"""Tells whether a model's weights have changed, from a sample of each tensor."""

import hashlib
from collections.abc import Iterable

import torch

_SAMPLES = 4096  # elements of each tensor. A step of training changes about one in a hundred, even in bfloat16
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def sample_digest(tensors: Iterable[torch.Tensor]) -> bytes | None:
    """None if a tensor is of a quantiser's own class, whose bytes cannot be read. This waits for the device."""
    digest = hashlib.blake2b(digest_size=16)
    for tensor in tensors:
        if type(tensor) is not torch.Tensor or tensor.is_meta:
            return None
        stride = tensor.numel() // _SAMPLES | 1  # an odd one does not stay in a few columns
        places = torch.arange(0, tensor.numel(), stride, device=tensor.device)
        digest.update(tensor.view(_INTEGERS[tensor.element_size()]).take(places).cpu().numpy().tobytes())
    return digest.digest()
