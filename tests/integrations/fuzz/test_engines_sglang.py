import re
from dataclasses import replace

import pytest
from integrations.fuzz.harness import FOREIGN_KV, assert_caught, assert_clean, fuzz, hurried, needs, run_offline

from kvcanary import Reason
from kvcanary.engine import Sizing, Submit
from kvcanary.integrations.sglang import SglangFactory
from kvcanary.strategies import workloads

pytestmark = needs("sglang")

CACHE = "sglang.srt.mem_cache"
RADIX = f"{CACHE}.radix_cache.RadixCache"
UNIFIED = f"{CACHE}.unified_radix_cache.UnifiedRadixCache"


def test_500_workloads_are_clean():
    assert_clean(SglangFactory(), default=500, crowded=100)


@pytest.mark.parametrize("core", ["rust", "python"])
def test_the_unified_cache_is_clean(monkeypatch, core):
    monkeypatch.setenv("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND", core)
    factory = SglangFactory(cache="unified")
    assert factory(Sizing())._cache._tree_core_backend == core
    assert_clean(factory, default=50, crowded=50)


def stretched(workload):
    """Every request runs as long as the longest, which the pool is sized for."""
    longest = max(request.max_len for request in workload.requests)
    events = (
        Submit(replace(event.request, max_new_tokens=longest - len(event.request.prompt)))
        if isinstance(event, Submit)
        else event
        for event in workload.events
    )
    return hurried(replace(workload, events=tuple(events)))


@pytest.mark.parametrize("cache", ["radix", "unified"])
def test_retraction_is_clean(cache):
    """SGLang admits with care, so other workloads seldom make it retract."""
    bounds = {"max_prompt_len": 4, "max_samples": 1, "max_page_size": 2, "min_spare_pages": 2, "max_spare_pages": 5}
    racing = workloads(min_requests=4, max_requests=5, cancels=False, **bounds).map(stretched)
    factory = SglangFactory(cache=cache)
    assert_clean(factory, default=0, crowded=50, crowding=racing, reaching={"cache hit", "eviction"})
    assert factory.reached["preemption"] >= 20


def prefix_is_not_locked(patch):
    for cache in (RADIX, UNIFIED):
        patch.setattr(f"{cache}.lock", lambda *args, **kwargs: None)


def salt_left_out_of_the_key(patch):
    from sglang.srt.mem_cache.radix_cache import RadixKey

    build = RadixKey.__init__

    def unsalted(key, *args, **kwargs):
        build(key, *args, **kwargs)
        key.cache_salt = None
        if hasattr(key, "request_cache_salt"):  # from 1.0 on
            key.request_cache_salt = None

    patch.setattr(RadixKey, "__init__", unsalted)


def split_swaps_the_slots(patch):
    from sglang.srt.mem_cache.radix_cache import RadixCache

    split = RadixCache._split_node

    def swapping(cache, key, child, length):
        child.value = child.value.roll(length)
        return split(cache, key, child, length)

    patch.setattr(RadixCache, "_split_node", swapping)


def request_frees_what_it_gave_the_cache(patch):
    from sglang.srt.mem_cache.radix_cache import RadixCache

    free = RadixCache.free_kv_row

    def from_the_start(cache, kv, ranges, **options):
        free(cache, kv, [(0, end) for _, end in ranges], **options)

    patch.setattr(RadixCache, "free_kv_row", from_the_start)


def allocator_frees_twice(patch):
    from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator as Allocator

    release = Allocator._release_page_ids
    patch.setattr(Allocator, "_release_page_ids", lambda allocator, *pages: release(allocator, *pages, *pages))


def last_page_is_never_freed(patch):
    patch.setattr(f"{RADIX}.free_kv_row", lambda *args, **kwargs: None)


@pytest.mark.parametrize(
    ("plant", "cache", "expected"),
    [
        (prefix_is_not_locked, "radix", FOREIGN_KV),
        (prefix_is_not_locked, "unified", FOREIGN_KV),
        (salt_left_out_of_the_key, "radix", {Reason.WRONG_PREFIX}),
        (salt_left_out_of_the_key, "unified", {Reason.WRONG_PREFIX}),
        (split_swaps_the_slots, "radix", FOREIGN_KV),
        (request_frees_what_it_gave_the_cache, "radix", {Reason.FREED}),
        (allocator_frees_twice, "radix", {Reason.DOUBLE_FREE}),
        (last_page_is_never_freed, "radix", {Reason.LEAK}),
    ],
    ids=lambda value: value if isinstance(value, str) else getattr(value, "__name__", ""),
)
def test_a_planted_bug_is_caught_and_shrunk(plant, cache, expected):
    assert_caught(SglangFactory(cache=cache), plant, expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.delattr(f"{CACHE}.allocator.PagedTokenToKVPoolAllocator.free_page_ids"),
        lambda patch: patch.setattr(f"{RADIX}.evict", lambda self: None),
    ],
    ids=["method removed", "signature changed"],
)
def test_changed_internals_are_refused(monkeypatch, change):
    SglangFactory()
    change(monkeypatch)
    with pytest.raises(ValueError, match=r"^kv-canary: the internals of sglang .*(free_page_ids|positional argument)"):
        SglangFactory()


def test_a_campaign_is_clean_and_names_the_line_of_a_planted_bug(tmp_path, capsys, monkeypatch):
    status, output = fuzz("sglang", tmp_path, capsys, cases=100)
    assert status == 0
    assert not {"cache hit", "early stop", "output check"} & set(re.split("[:,] ", output.splitlines()[-1]))
    allocator_frees_twice(monkeypatch)
    status, output = fuzz("sglang", tmp_path, capsys, cases=20)
    assert status == 1
    frame = r"\S*sglang/srt/mem_cache/\S+\.py:\d+ in "  # a release outside site-packages has its whole path
    assert re.search(rf"DOUBLE_FREE(.*\n)+  freed .*\n(      .*\n)*      {frame}", output)


def test_no_network_call_is_made_and_no_settings_are_published():
    result = run_offline(
        "from kvcanary.integrations.sglang import SglangFactory\n"
        "SglangFactory(), SglangFactory(cache='unified')\n"
        "from sglang.srt.runtime_context import publish_role\n"
        "assert publish_role() is None"
    )
    assert result.returncode == 0, result.stderr
