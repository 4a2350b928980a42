"""Tells whether a model's weights have changed, from a sample of each tensor."""

import hashlib
import time
from collections.abc import Callable, Iterable
from itertools import groupby
from operator import attrgetter

import torch

_SAMPLES = 4096  # elements of each tensor. A step of training changes about one in a hundred, even in bfloat16
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_FREE_LOOKS = 16  # so many again, whenever one finds a change
_TIME_PER_LOOK = 500  # after those, a look takes no more than one part in so many of the time


def sample_digest(tensors: Iterable[torch.Tensor], samples: int = _SAMPLES) -> bytes | None:
    """Of about `samples` elements of each tensor, or None if one cannot be read. This waits for the device."""
    tensors = list(tensors)
    if not all(map(is_readable, tensors)):
        return None
    # One wait serves all those of a type, though a quantised model's types alternate from tensor to tensor.
    by_size = sorted(tensors, key=torch.Tensor.element_size)
    digest, taken = hashlib.sha256(), (_sample_of(tensor, samples) for tensor in by_size)
    for _, alike in groupby(taken, key=attrgetter("device", "dtype")):
        digest.update(torch.cat(list(alike)).cpu().numpy().data)
    return digest.digest()


def is_readable(tensor: torch.Tensor) -> bool:
    """A tensor of a quantiser's own class does not show its bytes."""
    return type(tensor) is torch.Tensor and not tensor.is_meta


def _sample_of(tensor: torch.Tensor, samples: int) -> torch.Tensor:
    stride = tensor.numel() // samples | 1  # an odd one does not stay in a few columns
    bits = tensor.view(_INTEGERS[tensor.element_size()])
    if bits.is_contiguous():
        return bits.as_strided((-(-tensor.numel() // stride),), (stride,))
    return bits.take(torch.arange(0, tensor.numel(), stride, device=tensor.device))


class IdleLooks:
    """Looks for a write straight into the parameters as an idle engine gets work, as often as that is cheap.

    Otherwise such a write is found only when a rerun differs, and then excuses the requests that began after it too.
    """

    def __init__(self, finds_a_change: Callable[[], bool]) -> None:
        self._finds_a_change = finds_a_change
        self._free, self._next = _FREE_LOOKS, 0.0

    def take_one(self) -> None:
        began = time.monotonic()
        if self._free or began >= self._next:
            self._free = _FREE_LOOKS if self._finds_a_change() else max(0, self._free - 1)
            self._next = began + _TIME_PER_LOOK * (time.monotonic() - began)
