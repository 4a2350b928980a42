"""What the user of `attach` sees: where errors surface, what the report holds, and what is left behind."""

import gc
import logging
import weakref
from unittest.mock import Mock, patch

import pytest
import torch
from integrations.transformers import faults
from integrations.transformers.rig import (
    CPU,
    EVERY_CHECK,
    HAS_SECTORS,
    PROMPTS,
    ROOMY,
    Setup,
    decoding,
    running_on,
    tiny_model,
)
from torch.multiprocessing.reductions import StorageWeakRef
from transformers.generation.continuous_batching import continuous_api, model_runner

import kvcanary
from kvcanary import Canary, CanaryViolation, Reason
from kvcanary.integrations.transformers import attach

collect_garbage = gc.collect
PROMPT = [1, 2, 3, 4, 5]


@pytest.fixture
def model():
    with running_on(CPU):
        yield tiny_model("full")
        tiny_model("full").destroy_cached_continuous_batching_manager()


def run(model, prompts=(PROMPT,), setup=Setup(), **kwargs):  # noqa: B008
    return model.generate_batch(list(prompts), decoding(6), setup.config(num_pages=ROOMY), **kwargs)


def kept_cache(model):
    return model._cached_continuous_batching_manager.batch_processor.cache


def test_report_adds_up_over_calls_and_outlives_the_block(model):
    with kvcanary.integrations.transformers.attach(mode="raise") as canary:
        run(model)
        assert canary.report().steps == 6
        run(model)
    report = canary.report()
    # One prefill of 5 tokens, then 5 decode steps that read 5 to 9 entries.
    assert (report.steps, report.tokens_written, report.digests_checked) == (2 * 6, 2 * 10, 2 * 5)
    assert report.entries_verified == report.entries_audited == 2 * (5 + 6 + 7 + 8 + 9)
    assert "no violations" in str(report)


def test_a_hybrid_model_counts_each_forward_once(model):
    with attach() as canary:
        run(tiny_model("hybrid"), setup=Setup("hybrid"))
    assert canary.report().steps == 6


def test_generate_batch_raises_once_and_the_next_call_is_checked(model):
    with attach() as canary:
        with faults.flipped_bit(), pytest.raises(CanaryViolation, match="KV_CHANGED in step 3"):
            run(model)
        assert canary.report().steps == 4  # the engine was stopped
        assert run(model)["req_0"].error is None
    assert canary.report().steps == 10
    with pytest.raises(CanaryViolation, match="KV_CHANGED"):
        canary.assert_clean()


def serve_one_request(model):
    with model.continuous_batching_context_manager(decoding(6), continuous_batching_config=Setup().config()) as manager:
        manager.add_request(PROMPT)
        return manager.get_result(timeout=30)


def test_a_violation_outranks_the_error_that_it_causes(model):
    with pytest.raises(CanaryViolation) as caught, faults.flipped_bit(), attach():
        serve_one_request(model).generated_tokens[5]
    assert isinstance(caught.value.__context__, IndexError)


def test_log_mode_lets_the_engine_finish(model, caplog):
    with caplog.at_level(logging.ERROR, "kvcanary"), faults.flipped_bit(), attach(mode="log") as canary:
        outputs = run(model)
    assert len(outputs["req_0"].generated_tokens) == 6
    assert {violation.reason for violation in canary.report().violations} == {Reason.KV_CHANGED}
    assert "KV_CHANGED" in caplog.text


def test_none_mode_checks_nothing_and_says_so(model):
    with faults.flipped_bit(), attach(mode="none") as canary:
        run(model)
    assert "mode is 'none'" in str(canary.report())
    with pytest.raises(CanaryViolation, match="no step was checked"):
        canary.assert_clean()


def test_the_engines_own_crash_is_left_to_the_engine(model):
    with patch.object(model_runner.ModelRunner, "_sample", side_effect=RuntimeError("its own")), attach() as canary:
        outputs = run(model)
    assert outputs["req_0"].error == "its own"
    assert not canary.report().violations


def test_a_crash_of_the_canary_is_not_swallowed(model):
    with patch.object(Canary, "step", side_effect=MemoryError("ours")), attach(), pytest.raises(MemoryError):
        run(model)


@pytest.mark.parametrize("method", ["step", "allocate", "free"])
@pytest.mark.parametrize("kind", ["full", "sliding"])
def test_in_log_mode_a_crash_of_the_canary_leaves_the_engine_unharmed(kind, method):
    model, seen = tiny_model(kind), {}
    right = [output.generated_tokens for output in run(model, PROMPTS).values()]

    def generate():
        with attach("log") as seen["canary"], patch.object(Canary, method, side_effect=MemoryError("ours")):
            seen["outputs"] = run(model, PROMPTS)

    with pytest.raises(MemoryError, match="ours"):
        generate()
    assert [output.generated_tokens for output in seen["outputs"].values()] == right
    assert "an engine went unchecked after the canary failed: MemoryError('ours')" in seen["canary"].report().notes


def test_a_prompt_of_tensors_is_checked(model):
    with (
        attach() as canary,
        model.continuous_batching_context_manager(decoding(), continuous_batching_config=Setup().config()) as manager,
    ):
        assert manager.get_result(manager.add_request(list(torch.tensor(PROMPT))), timeout=60).error is None
    canary.assert_clean()


def test_poison_covers_the_first_use_of_a_page(model):
    def generate():
        with (
            patch.object(model_runner.ModelRunner, "compute_batch", lambda runner, model, inputs: None),
            attach(poison=True),
        ):
            run(model)

    with pytest.raises(CanaryViolation, match="KV_NOT_WRITTEN in step 0"):
        generate()


def test_a_kept_manager_shares_prefixes_across_calls_and_warm_ups(model):
    with attach(**EVERY_CHECK) as canary:
        run(model, setup=Setup(graphs=True), persistent_manager=True)
        run(model, persistent_manager=True)
        assert canary.report().tokens_written == 10 + 10 - 4  # the first page was cached
        model.init_continuous_batching().warmup()
        run(model, PROMPTS, persistent_manager=True)
        model.destroy_cached_continuous_batching_manager()
    canary.assert_clean()


def test_sweep_finds_damage_in_an_idle_prefix(model):
    def damage_and_sweep(canary):
        run(model, persistent_manager=True)
        pool = kept_cache(model)
        cached = faults.allocators(pool)[0].ledger.cached_blocks if HAS_SECTORS else pool._block_manager._init_block_ids
        canary.sweep()
        faults.flip_bit(pool, next(iter(cached)))
        canary.sweep()

    with pytest.raises(CanaryViolation, match="1 violation\n  KV_CHANGED"), attach() as canary:
        damage_and_sweep(canary)


def test_the_exit_audit_finds_what_no_step_looked_at(model):
    with faults.flipped_bit(), attach("log", kv_audit_bytes=0, recompute=0) as canary:
        run(model, setup=Setup(sharing=False), persistent_manager=True)
    first = canary.report().violations[0]
    assert (first.reason, first.request_id, first.row) == (Reason.KV_CHANGED, "req_0", None)


def test_inference_mode(model):
    with attach(**EVERY_CHECK) as canary, torch.inference_mode():
        run(model, warmup=False)  # 5.17 cannot share inference tensors with its own thread
    canary.assert_clean()


def test_a_stopped_engines_pool_is_let_go(model):
    """Its memory too, which a view of it would keep."""
    pools, storages = [], []

    def large_tensors(cache):
        values = [each for value in vars(cache).values() for each in (value if isinstance(value, list) else [value])]
        return [each for each in values if isinstance(each, torch.Tensor) and each.nbytes > 1024]

    def remember(original, runner, model, inputs):
        pools.append(weakref.ref(runner.cache))
        storages.extend(StorageWeakRef(each.untyped_storage()) for each in large_tensors(runner.cache))
        original(runner, model, inputs)

    watching = faults.wrapped(model_runner.ModelRunner, "compute_batch", remember)
    with watching, patch.object(gc, "collect", collect_garbage), attach():
        run(model)
        assert pools[0]() is None
        assert {each.expired() for each in storages} == {True}


def test_the_engine_runs_on_unwatched_after_the_block(model):
    classes = (continuous_api.ContinuousBatchProcessor, continuous_api.ContinuousBatchingManager)
    before = [dict(vars(cls)) for cls in (*classes, continuous_api.ContinuousMixin)]
    with attach(**EVERY_CHECK) as canary:
        inside = run(model, persistent_manager=True)
    assert [dict(vars(cls)) for cls in (*classes, continuous_api.ContinuousMixin)] == before
    assert run(model, persistent_manager=True)["req_1"].generated_tokens == inside["req_0"].generated_tokens
    assert canary.report().steps == 6


# Refusals


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("mode", "warn"),
        ("poison", 1),
        ("kv_audit_bytes", -1),
        ("backend", "cuda"),
        ("recompute", 2),
        ("allow_stale_weights", "yes"),
    ],
)
def test_a_bad_option_is_refused_at_once(option, value):
    with pytest.raises(ValueError, match=f"kv-canary: {option} must be"), attach(**{option: value}):
        pytest.fail("the block ran")


def test_attaching_twice_is_refused():
    with attach(), pytest.raises(ValueError, match="already active"), attach():
        pytest.fail("the block ran")


@pytest.mark.parametrize("mode", ["raise", "log"])
def test_kv_from_before_the_block_is_refused(model, mode):
    run(model, persistent_manager=True)
    with attach(mode=mode), pytest.raises(ValueError, match="cannot check an engine that holds KV from before attach"):
        run(model, persistent_manager=True)


def while_starting(change):
    """Change each engine as it is built."""

    def init(original, processor, *args, **kwargs):
        original(processor, *args, **kwargs)
        change(processor)

    return faults.wrapped(continuous_api.ContinuousBatchProcessor, "__init__", init)


def one_of_two_ranks(processor):
    processor.distributed_helper = Mock(wraps=processor.distributed_helper, tp_size=2)


def new_kind_of_layer(processor):
    allocator = faults.allocators(processor.cache)[0]
    allocator.__class__ = type("StateSpaceAllocator", (type(allocator),), {})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (new_kind_of_layer, "cannot check layers kept by StateSpaceAllocator"),
        (one_of_two_ranks, "cannot check tensor parallelism"),
        (lambda processor: delattr(processor, "max_batch_tokens"), "internals.*max_batch_tokens"),
        (
            lambda processor: setattr(processor.model_runner, "compute_batch", lambda model, data, plan: None),
            r"internals of transformers 5\.\d+.*takes 3 arguments, not 2",
        ),
    ],
)
def test_an_engine_that_cannot_be_checked_is_refused_by_name(model, change, message):
    with while_starting(change), attach() as canary, pytest.raises(ValueError, match=message):
        run(model)
    assert canary.report().steps == 0


def test_a_release_without_the_hooks_is_refused_before_the_block(monkeypatch):
    stop = continuous_api.ContinuousBatchingManager.stop
    monkeypatch.delattr(continuous_api.ContinuousMixin, "generate_batch")
    with pytest.raises(ValueError, match=r"internals of transformers.*generate_batch"), attach():
        pytest.fail("the block ran")
    assert continuous_api.ContinuousBatchingManager.stop is stop


@pytest.mark.skipif(HAS_SECTORS, reason="only releases before sectors misread a window of 1")
def test_a_window_of_one_is_refused(model):
    with attach(), pytest.raises(ValueError, match="cannot check sliding_window=1"):
        run(tiny_model("sliding", sliding_window=1))


@pytest.mark.skipif(
    not hasattr(continuous_api.PagedAttentionCache, "release_memory"), reason="this release cannot move its pool"
)
def test_releasing_the_pool_is_refused(model):
    def release():
        config = Setup().config()
        with model.continuous_batching_context_manager(decoding(), continuous_batching_config=config) as manager:
            manager.add_request(PROMPT)
            manager.get_result(timeout=30)
            with manager.pause(release_memory=True):
                pytest.fail("the pool was released")

    with pytest.raises(ValueError, match=r"cannot check pause\(release_memory=True\)"), attach():
        release()
