"""A far cache holds its pages past every narrow index, in little memory."""

import sys
from types import SimpleNamespace

import pytest
import torch

from kvcanary.strategies._kernels import far

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="far pages need Linux")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("page", [(1, 1, 18), (256, 8, 128)])
def test_the_pages_are_far_and_all_before_them_is_zero(dtype, page):
    pages = torch.rand(3, *page, device="cuda" if torch.cuda.is_available() else "cpu").to(dtype)
    skipped = far.pages_to_skip(pages[0].numel())
    cache = far.far_cache(pages, skipped, 0)
    assert cache.is_contiguous()
    assert skipped >= 2**16
    assert skipped * cache.stride(0) >= 2**32
    assert torch.equal(cache[skipped:].float(), pages.float())
    assert not any(cache[index].float().any() for index in (0, skipped // 2, skipped - 1))


def test_on_a_gpu_one_chunk_covers_all_but_the_tail(monkeypatch):
    """With the driver's real types and a record of its calls, which says nothing about a GPU's behaviour."""
    real, calls = pytest.importorskip("cuda.bindings.driver", reason="needs cuda-bindings' types"), []

    def recorded(name):
        def call(*arguments):
            calls.append((name, *arguments))
            return real.CUresult.CUDA_SUCCESS, real.CUdeviceptr(1 << 40) if "Reserve" in name else len(calls)

        return call

    functions = {name: recorded(name) for name in ("cuMemCreate", "cuMemAddressReserve", "cuMemMap", "cuMemSetAccess")}
    monkeypatch.setattr(far, "_driver", lambda: SimpleNamespace(**vars(real) | functions))
    monkeypatch.setattr(far, "_chunk_of_zeros", far._chunk_of_zeros.__wrapped__)
    assert far._map(3, 1 << 33, 1 << 27) == 1 << 40
    maps = sorted(call[1:] for call in calls if call[0] == "cuMemMap")
    assert [address for address, *_ in maps[1:]] == [address + size for address, size, *_ in maps[:-1]]
    assert (maps[0][0], maps[-1][:2]) == (1 << 40, ((1 << 40) + (1 << 33), 1 << 27))
    assert [(call[1], call[2].location.id) for call in calls if call[0] == "cuMemCreate"] == [
        (1 << 26, 3),
        (1 << 27, 3),
    ]
    assert calls[-1][:3] == ("cuMemSetAccess", 1 << 40, (1 << 33) + (1 << 27))
