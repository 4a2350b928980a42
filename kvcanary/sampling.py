"""Which bytes of a recurrent state are fingerprinted. A state is too large to read whole on every forward."""

import functools

import torch

from .records import mix

RUN_BYTES = 32  # what the GPU fetches for any one byte
WHOLE_ROW_BYTES = 16 << 10  # a row up to this long is not sampled
_RUNS, _OF_BYTES = 64, 2 << 20


@functools.lru_cache(maxsize=64)
def sampled_runs(row_bytes: int) -> torch.Tensor | None:
    """The numbers of a row's sampled runs, or None for all of it: one at a fixed place in each of many equal parts."""
    if row_bytes <= WHOLE_ROW_BYTES:
        return None
    runs, count = row_bytes // RUN_BYTES, _RUNS * -(-row_bytes // _OF_BYTES)
    part = torch.arange(count, device="cpu")
    return part * runs // count + mix(part) % (runs // count)


def sampled_elements(row_bytes: int, element_bytes: int) -> torch.Tensor | None:
    """The same, as the numbers of elements of that size."""
    if (runs := sampled_runs(row_bytes)) is None:
        return None
    width = RUN_BYTES // element_bytes
    return (runs[:, None] * width + torch.arange(width, device="cpu")).flatten()
