"""Long healthy runs of mixed traffic. KVCANARY_SOAK_STEPS is how many forwards each engine runs."""

import itertools
import os
import random
from collections import deque

import pytest
from integrations.vllm.rig import BLOCK, ON_GPU, running
from tiny_models import tiny_model

STEPS = int(os.environ.get("KVCANARY_SOAK_STEPS", "0"))
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2, "prompt_lookup_min": 1}
BY_CHANCE = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [0.85, 0.6, 0.35]}
IN_TRITON = {"additional_config": {"gdn_prefill_backend": "triton"}}
ENGINES = {
    "plain": ("llama", "", {}),
    "every-check": ("llama", "track_allocations=1,poison=1,check_finite=1", {}),
    "sync": ("llama", "", {"async_scheduling": False}),
    "sliding": ("gemma3_text", "track_allocations=1", {}),
    "recurrent": ("lfm2", "", {}),
    "speculative": ("llama", "", {"speculative_config": NGRAM}),
    "drafted-states": ("lfm2", "track_allocations=1", {"speculative_config": NGRAM | BY_CHANCE}),
    "drafted-delta-rule": ("qwen3_5_text", "", {"speculative_config": NGRAM | BY_CHANCE} | IN_TRITON),
    "drafted-mamba": ("granitemoehybrid", "", {"speculative_config": NGRAM | BY_CHANCE}),
}


@pytest.mark.slow
@pytest.mark.skipif(not STEPS, reason="it takes minutes on a GPU: set KVCANARY_SOAK_STEPS")
@pytest.mark.parametrize("name", ENGINES)
def test_healthy_traffic_raises_no_alarm(name):
    kind, canary, options = ENGINES[name]
    if kind in ("qwen3_5_text", "granitemoehybrid") and not ON_GPU:
        pytest.skip("vLLM has this layer's kernels on a GPU only")
    size = {"max_num_seqs": 12, "max_num_batched_tokens": 128, "num_gpu_blocks_override": 64}
    with running(tiny_model(kind), "raise", canary, **size, **options) as engine:
        rng, core, numbers = random.Random(name), engine.llm.llm_engine, itertools.count()
        histories, live = deque([engine.text(3 * BLOCK)], maxlen=8), set()
        while engine.stats().get("steps", 0) < STEPS:
            crowd = rng.choice([1, 3, 8, 16])
            for _ in range(min(STEPS, 200)):
                if (len(live) < crowd and rng.random() < 0.3) or not live:
                    history = rng.choice(histories)  # a turn of an earlier conversation, or a fork of it
                    prompt = history[: rng.choice([0, rng.randrange(160), 160])] + engine.text(rng.randint(1, 8)) * 2
                    live.add(request := f"r{next(numbers)}")
                    engine.add(request, prompt, rng.randint(1, 70), salt=rng.choice([None, None, "a", "b"]))
                if rng.random() < 0.01:
                    live.remove(cancelled := rng.choice(sorted(live)))
                    core.abort_request([cancelled])
                for output in core.step() if live else ():
                    if output.finished:
                        live.remove(output.request_id)
                        histories.append([*output.prompt_token_ids, *output.outputs[0].token_ids])
        engine.drain()
        reached = {each: engine.metric(each) for each in ("prefix_cache_hits", "num_preemptions")}
        print(name, engine.stats(), reached)
        assert engine.findings() == []
        assert engine.stats()["identity_unchecked"] == engine.stats()["entries_skipped"] == 0
        assert all(reached.values())
