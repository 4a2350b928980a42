"""Recurrent state under speculation: what is kept, and what is cached, must be the state of the accepted tokens."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from integrations.vllm.rig import ON_GPU, needs_gpu, on_request, running
from tiny_models import tiny_model

pytestmark = pytest.mark.slow
KINDS = ["lfm2", *(pytest.param(kind, marks=needs_gpu) for kind in ("qwen3_5_text", "granitemoehybrid"))]
MOST_DRAFTS = 3


def speculating(kind, canary="", **options):
    """Drafts are accepted by chance, so that every number of them is."""
    drafts = {"method": "draft_model", "model": tiny_model("llama", seed=1), "num_speculative_tokens": MOST_DRAFTS}
    drafts |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [0.85, 0.6, 0.35]}
    options |= {"additional_config": {"gdn_prefill_backend": "triton"}, "kv_cache_memory_bytes": 8 << 20}
    return running(tiny_model(kind), canary=f"recompute=0,{canary}", speculative_config=drafts, **options)


@contextmanager
def after_sampling(engine, spoil):
    """`spoil(original, rows, sampled, lengths)` takes the place of vLLM's handling of the accepted drafts."""
    state = engine.runner.model_state
    hooked = state.postprocess_state
    with mock.patch.object(state, "postprocess_state", lambda *args: spoil(hooked, *args)):
        yield


def converse(engine, name, short_of_the_edge=(2, 5)):
    """Two requests decode across the edge of a block. Their second turns hit the states that were cached there."""
    block = engine.runner.cache_config.mamba_block_size if engine.runner.cache_config.enable_prefix_caching else 16
    prompts = {f"{name} {each}": engine.text(block - each) for each in short_of_the_edge}
    answers = engine.generate(prompts, 14)
    engine.generate({f"{each} again": prompts[each] + answers[each] for each in prompts}, 3)


def reasons(engine):
    return {reason for reason, _ in engine.findings()}


@pytest.mark.parametrize("kind", KINDS)
def test_with_a_prefix_cache(kind):
    with speculating(kind, "track_allocations=1", enable_prefix_caching=True) as engine:
        (announced,) = engine.events("attached")
        assert "recurrent state" in " ".join(announced["covered"])
        assert "recurrent state with" not in " ".join(announced["not_covered"])
        accepted = set()

        def count(original, rows, sampled, lengths):
            accepted.update(sampled.tolist())
            original(rows, sampled, lengths)

        with after_sampling(engine, count):
            for turn in range(2):
                converse(engine, f"healthy {turn}")
        assert accepted >= set(range(1, MOST_DRAFTS + 2))
        assert engine.findings() == []
        assert engine.metric("prefix_cache_hits")
        assert engine.stats()["identity_unchecked"] == 0

        copies = type(engine.runner.model_state._mamba_ctx)
        with mock.patch.object(copies, "run_fused_postprocess_align"):  # a full block keeps what the drafts left
            converse(engine, "uncached")
        assert "KV_CHANGED" in reasons(engine)

        move = copies.run_fused_precopy

        def move_the_first(self, count, targets, sources, offsets, rows):
            move(self, count, targets, sources, torch.zeros_like(offsets), rows)

        with mock.patch.object(copies, "run_fused_precopy", move_the_first):
            converse(engine, "moved", short_of_the_edge=(5, 6, 7))  # so that drafts are accepted before the move
        assert "KV_CHANGED" in reasons(engine)


@pytest.mark.parametrize("kind", KINDS)
def test_with_no_prefix_cache(kind):
    with speculating(kind, "poison=1,track_allocations=1", enable_prefix_caching=False) as engine:
        converse(engine, "healthy")
        assert engine.metric("spec_decode_num_draft_tokens") > engine.metric("spec_decode_num_accepted_tokens") > 0
        assert engine.findings() == []

        def keep_a_rejected_draft(original, rows, sampled, lengths):
            was_verified = engine.runner.input_buffers.query_start_loc[: len(rows) + 1].diff() == MOST_DRAFTS + 1
            original(rows, (sampled + was_verified).clamp(max=MOST_DRAFTS + 1), lengths)

        def lose_the_accepted_drafts(original, rows, sampled, lengths):
            original(rows, sampled.clamp(max=1), lengths)

        for spoil in (keep_a_rejected_draft, lose_the_accepted_drafts):
            with after_sampling(engine, spoil):
                engine.generate({"victim": engine.text(9)}, 14)
            assert ("MISPLACED", "victim") in engine.findings()

        # The count is put right again before a kernel reads outside the state.
        counts, prepare = engine.runner.model_state.num_accepted_tokens_gpu, engine.runner.model_state.prepare_attn

        def count_none(original, rows, sampled, lengths):
            original(rows, sampled, lengths)
            counts.masked_fill_(counts == 1, 0)

        def put_right(*args, **kwargs):
            counts.clamp_(min=1)
            return prepare(*args, **kwargs)

        with (
            after_sampling(engine, count_none),
            mock.patch.object(engine.runner.model_state, "prepare_attn", put_right),
        ):
            engine.generate({"victim": engine.text(9)}, 2)
        assert engine.findings() == [("STATE_NOT_LOADED", "victim")]


def test_vllms_own_bug_of_a_prompt_of_one_token_whose_state_takes_in_its_padding():
    drafts = {"method": "ngram", "num_speculative_tokens": MOST_DRAFTS, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    options = {"speculative_config": drafts, "async_scheduling": True, "enable_prefix_caching": False}
    with running(tiny_model("lfm2"), canary="recompute=0,check_state_writes=0", **options) as engine:
        alone = engine.generate({"alone": [50]}, 8)["alone"]
        engine.add("neighbour", engine.text(9), 6)
        for _ in range(2):
            engine.llm.llm_engine.step()
        assert engine.generate({"padded": [50]}, 8)["padded"] != alone
        assert ("MISPLACED", "padded") in engine.findings()


@on_request
@pytest.mark.skipif(ON_GPU, reason="it needs two devices")
def test_an_early_stage_hears_of_accepted_drafts_a_step_late():
    drafts = {"method": "ngram", "num_speculative_tokens": MOST_DRAFTS, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    drafts |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [1, 1, 1]}
    options = {"pipeline_parallel_size": 2, "async_scheduling": True, "enable_prefix_caching": True}
    layers = {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2}  # each stage needs a state
    options |= {"hf_overrides": layers, "load_format": "dummy"}
    with running(
        tiny_model("lfm2"), canary="recompute=0,track_allocations=1", speculative_config=drafts, **options
    ) as engine:
        block = engine.core.vllm_config.cache_config.mamba_block_size
        prompt = engine.text(block - 2)
        engine.add("neighbour", engine.text(5), 12)
        engine.llm.llm_engine.step()
        answer = engine.generate({"first": prompt}, 4)["first"]
        engine.add("second", prompt + answer, 2)
        assert engine.drain()["second"].num_cached_tokens == block
        assert engine.findings() == []

        # With no neighbour, the step that frees its blocks is the one in which the early stage caches its state.
        prompt = engine.text(block - 1)
        answer = engine.generate({"alone": prompt}, 2)["alone"]
        engine.add("heir", prompt + answer, 1)
        assert engine.drain()["heir"].num_cached_tokens == block
        assert engine.findings() == []
