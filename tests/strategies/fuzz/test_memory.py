"""A campaign gives GPU memory back between cases, but only when that can help."""

from types import SimpleNamespace

import torch

from kvcanary.strategies._fuzz import suite

GIB = 1 << 30


def test_memory_that_something_else_holds_is_collected_once(monkeypatch):
    gpu = SimpleNamespace(held=4 * GIB, cached=0, collections=0)

    def empty_cache():
        gpu.cached, gpu.collections = 0, gpu.collections + 1

    def collections_after(cached):
        gpu.cached += cached
        suite._give_memory_back(torch.device("cuda:0"))
        return gpu.collections

    monkeypatch.setattr(suite, "_bytes_in_use", {})
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: gpu.held + gpu.cached)
    monkeypatch.setattr(torch.cuda, "empty_cache", empty_cache)
    assert [collections_after(cached) for cached in (0, 0, GIB, 1, 0)] == [1, 1, 1, 2, 2]
    gpu.held = 0
    assert [collections_after(cached) for cached in (0, GIB + 1)] == [2, 3]
