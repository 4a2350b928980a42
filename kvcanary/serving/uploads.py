"""Sends lists from the host to the device."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch


def upload(lists: Sequence[Sequence[int]], device: torch.device) -> tuple[torch.Tensor, ...]:
    """Send lists to the device in one copy, without waiting. torch holds a pinned block until its copy is done."""
    words = array("q")
    for values in lists:
        words.extend(values)
    tensor = torch.frombuffer(words, dtype=torch.int64) if words else torch.empty(0, dtype=torch.int64, device="cpu")
    if device.type == "cuda":
        tensor = tensor.pin_memory().to(device, non_blocking=True)
    return tensor.split_with_sizes([len(values) for values in lists])


def slots_of(pages: Sequence[int], page_size: int) -> "array[int]":
    return array("q", (np.asarray(pages, dtype=np.int64)[:, None] * page_size + np.arange(page_size)).tobytes())
