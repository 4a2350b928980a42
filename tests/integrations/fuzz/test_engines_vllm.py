import subprocess
import sys
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from integrations.fuzz.harness import (
    FOREIGN_KV,
    PAIRS,
    SITUATIONS,
    SMALL,
    assert_caught,
    assert_clean,
    fuzz,
    needs,
    reasons,
    run_offline,
)

from kvcanary import Reason, cli
from kvcanary.engine import Request, Sizing, Step, Submit, Workload, run_workload
from kvcanary.integrations.vllm import VllmFactory
from kvcanary.strategies import save_case
from kvcanary.strategies._engines.configured import VllmWorkload

pytestmark = needs("vllm")

SETUP = "kvcanary.integrations.vllm.fuzz._setup"
POOL = "vllm.v1.core.block_pool.BlockPool"
HASHING = "vllm.v1.core.kv_cache_utils"


def test_500_workloads_are_clean():
    assert_clean(VllmFactory(), default=500, crowded=100)


@pytest.mark.parametrize(
    ("options", "reaching"),
    [
        ({"async_scheduling": True}, SITUATIONS),
        ({"policy": "priority"}, SITUATIONS),
        ({"long_prefill_threshold": 3}, SITUATIONS),
        ({"sliding_window": 5}, SITUATIONS),
        ({"sliding_window": 2, "async_scheduling": True}, SITUATIONS),
        ({"draft_tokens": 3}, SITUATIONS | {"accepted draft", "rejected draft"}),
        ({"prefix_caching": False}, {"chunked prefill", "preemption", "cancel while running"}),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_other_modes_are_clean(options, reaching):
    assert_clean(VllmFactory(**options), default=20, crowded=40, reaching=reaching)


def shared_block_takes_no_reference(patch):
    from vllm.v1.core.block_pool import BlockPool

    touch = BlockPool.touch
    patch.setattr(BlockPool, "touch", lambda pool, blocks: touch(pool, [b for b in blocks if b.ref_cnt == 0]))


def salt_left_out_of_the_hash(patch):
    patch.setattr(f"{HASHING}.generate_block_hash_extra_keys", lambda request, start, end, index: (None, index))


def parent_left_out_of_the_hash(patch):
    patch.setattr(f"{HASHING}.hash_block_tokens", lambda digest, parent, tokens, extra: digest((tuple(tokens), extra)))


def evicted_block_stays_findable(patch):
    patch.setattr(f"{POOL}._maybe_evict_cached_block", lambda pool, block: block.reset_hash())


def abort_keeps_its_blocks(patch):
    from vllm.v1.core.kv_cache_manager import KVCacheManager

    free = KVCacheManager.free
    patch.setattr(
        KVCacheManager, "free", lambda self, request: request.status.name == "FINISHED_ABORTED" or free(self, request)
    )


def window_released_a_token_early(patch):
    from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager

    skipped = SlidingWindowManager.get_num_skipped_tokens
    patch.setattr(SlidingWindowManager, "get_num_skipped_tokens", lambda self, computed: skipped(self, computed + 1))


@pytest.mark.parametrize(
    ("plant", "options", "expected"),
    [
        (shared_block_takes_no_reference, {}, FOREIGN_KV | {Reason.DOUBLE_FREE}),
        (salt_left_out_of_the_hash, {}, {Reason.WRONG_PREFIX}),
        (parent_left_out_of_the_hash, {}, FOREIGN_KV),
        (evicted_block_stays_findable, {}, FOREIGN_KV),
        (abort_keeps_its_blocks, {}, {Reason.LEAK}),
        (window_released_a_token_early, {"sliding_window": 3, "prefix_caching": False}, FOREIGN_KV),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_bug_is_caught_and_shrunk(plant, options, expected):
    # Three requests that write a block, evict it and ask for it again are a case that the shrinker cannot make smaller.
    assert_caught(VllmFactory(**options), plant, expected, PAIRS if plant is evicted_block_stays_findable else SMALL)


def test_vllm_caches_blocks_of_a_chunk_that_it_preempts(monkeypatch):
    """A bug in vLLM itself. The same workload is clean if preemption uncaches the blocks that were not computed."""
    factory = VllmFactory(policy="priority", long_prefill_threshold=2)
    events = (Submit(Request(0, tuple(range(7)))), Step(), Submit(Request(1, (20,), max_new_tokens=2)))
    workload = Workload(Sizing(page_size=1, num_pages=8, chunk_size=3), events)
    assert reasons(factory, workload) == {Reason.UNWRITTEN}

    def uncaching(scheduler, preempt, request, *args, **kwargs):
        (blocks,) = scheduler.kv_cache_manager.get_block_ids(request.request_id)
        scheduler.kv_cache_manager.evict_blocks(set(blocks[request.num_computed_tokens // scheduler.block_size :]))
        preempt(request, *args, **kwargs)

    def repaired(sizing):
        engine = factory(sizing)
        scheduler = engine._scheduler
        monkeypatch.setattr(scheduler, "_preempt_request", partial(uncaching, scheduler, scheduler._preempt_request))
        return engine

    assert run_workload(repaired, workload).entries_verified


def test_a_campaign_finds_the_padded_prompt_that_is_cut_short(tmp_path, capsys):
    status, output = fuzz("vllm", tmp_path, capsys, cases=1500)
    assert status == 1
    assert "in schedule: assert num_new_tokens == 1 + self.num_spec_tokens" in output
    assert output.endswith("Not reached: position check, KV byte check.\n")


def test_the_report_of_the_preempted_chunk_names_the_preemption(tmp_path, capsys):
    events = (Submit(Request(0, tuple(range(7)))), Step(), Submit(Request(1, (20,), max_new_tokens=2)))
    workload = Workload(Sizing(page_size=1, num_pages=8, chunk_size=3), events)
    save_case(VllmWorkload(workload, policy="priority", long_prefill_threshold=2), tmp_path / "case.json")
    assert cli.main(["replay", str(tmp_path / "case.json"), "--engine", "vllm"]) == 1
    output = capsys.readouterr().out
    assert "UNWRITTEN in step 3, request 0," in output
    assert "_preempt_request" in output


def test_the_vllm_bugs_show_without_kvcanary():
    if version("vllm") == "0.34.0":
        pytest.skip("the script builds its layer groups as vLLM does from 0.35.0 on")
    result = subprocess.run([sys.executable, Path(__file__).with_name("vllm_bugs.py")], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "a resumes at token 96, but only 80 were ever computed" in result.stdout
    assert "b is still waiting after 100 steps with nothing running" in result.stdout
    assert "schedule() fails at: assert num_new_tokens == 1 + self.num_spec_tokens" in result.stdout


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.delattr(f"{POOL}.evict_blocks"),
        lambda patch: patch.setattr("vllm.v1.core.sched.scheduler.Scheduler.finish_requests", lambda self, ids: None),
        # Its configurations are pydantic's, which raises no TypeError for an unknown argument.
        lambda patch: patch.setattr(f"{SETUP}.CacheConfig", partial(import_module(SETUP).CacheConfig, renamed=1)),
    ],
    ids=["method removed", "signature changed", "setting renamed"],
)
def test_changed_internals_are_refused(monkeypatch, change):
    change(monkeypatch)
    cause = "evict_blocks|positional argument|renamed"
    with pytest.raises(ValueError, match=rf"(?s)^kv-canary: the internals of vllm .*({cause})"):
        VllmFactory()


def test_numpy_integers_are_taken():
    factory = VllmFactory(draft_tokens=np.int64(2), sliding_window=np.int32(3), long_prefill_threshold=np.int64(4))
    assert run_workload(factory, Workload(Sizing(), (Submit(Request(0, (1, 2, 3), 4)),))).entries_verified


def test_a_broken_engine_is_a_finding_and_not_a_refusal(monkeypatch):
    abort_keeps_its_blocks(monkeypatch)
    assert not VllmFactory().reached


def test_no_network_call_is_made():
    result = run_offline(
        "from kvcanary.integrations.vllm import VllmFactory\n"
        "VllmFactory(), VllmFactory(draft_tokens=1, sliding_window=2), VllmFactory(async_scheduling=True)\n"
        "from vllm.usage.usage_lib import is_usage_stats_enabled\n"
        "assert not is_usage_stats_enabled()"
    )
    assert result.returncode == 0, result.stderr
