"""Tells whether a model's weights have changed, from a sample of each tensor."""

import hashlib
import time
from collections.abc import Callable, Iterable

import torch

_SAMPLES = 4096  # elements of each tensor. A step of training changes about one in a hundred, even in bfloat16
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_FREE_LOOKS = 16  # so many again, whenever one finds a change
_TIME_PER_LOOK = 500  # after those, a look takes no more than one part in so many of the time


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
