"""Three scheduling bugs in vLLM 0.35.0, shown with vLLM alone at its default block size. Run it with python."""

import json
import tempfile
import traceback
from pathlib import Path

import torch
from vllm import ModelRegistry, SamplingParams
from vllm.config import CacheConfig, DeviceConfig, ModelConfig, SchedulerConfig, SpeculativeConfig, VllmConfig
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

BLOCK = 16


class StubForCausalLM(torch.nn.Module):
    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


def build(blocks, speculation=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({"model_type": "llama", "architectures": ["Stub"]}))
        config = VllmConfig(
            model_config=ModelConfig(model=folder, skip_tokenizer_init=True, max_model_len=128),
            device_config=DeviceConfig("cpu"),
            cache_config=CacheConfig(block_size=BLOCK),
            speculative_config=speculation,
            scheduler_config=SchedulerConfig(
                max_model_len=128, max_num_seqs=2, is_encoder_decoder=False, async_scheduling=False, **options
            ),
        )
    config.cache_config.num_gpu_blocks = blocks + 1
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
    layout = KVCacheConfig(blocks + 1, [], [KVCacheGroup.from_layers({"0": FullAttentionManager.layer_config(spec)})])
    return config.scheduler_config.get_scheduler_cls()(config, layout, StructuredOutputManager(config), BLOCK)


def add(scheduler, name, prompt, new_tokens=1, priority=0):
    params, hasher = SamplingParams(max_tokens=new_tokens), get_request_block_hasher(BLOCK, sha256)
    scheduler.add_request(Request(name, list(prompt), params, None, priority=priority, block_hasher=hasher))


def step(scheduler):
    output = scheduler.schedule()
    names = list(output.num_scheduled_tokens)
    sampled = [[] if scheduler.requests[name].is_prefill_chunk else [0] for name in names]
    scheduler.update_from_output(output, ModelRunnerOutput(names, sampled))
    return output


def preempted_chunk_stays_cached():
    scheduler = build(8, policy="priority", max_num_batched_tokens=48, long_prefill_token_threshold=32)
    add(scheduler, "a", range(112), priority=1)
    computed = step(scheduler).num_scheduled_tokens["a"]
    add(scheduler, "b", range(200, 216), new_tokens=2, priority=0)
    while scheduler.has_unfinished_requests():
        output = step(scheduler)
        for new in output.scheduled_new_reqs:
            if new.req_id == "a" and new.num_computed_tokens > computed:
                print(f"a resumes at token {new.num_computed_tokens}, but only {computed} were ever computed")
        computed += output.num_scheduled_tokens.get("a", 0)


def cached_prompt_starves():
    scheduler = build(8, SpeculativeConfig(method="ngram", num_speculative_tokens=2), max_num_batched_tokens=2)
    for name in "ab":
        add(scheduler, name, range(BLOCK + 1))
        for _ in range(100):
            step(scheduler)
        if scheduler.waiting and not scheduler.running:
            print(f"{name} is still waiting after 100 steps with nothing running")


def padded_prompt_is_cut_short():
    speculation = SpeculativeConfig(method="ngram", num_speculative_tokens=4)
    scheduler = build(8, speculation, max_num_batched_tokens=64, long_prefill_token_threshold=4)
    add(scheduler, "a", range(BLOCK + 1))
    while scheduler.has_unfinished_requests():
        step(scheduler)
    # The threshold applies only where there is another request to make room for.
    add(scheduler, "b", range(BLOCK + 1))
    add(scheduler, "c", range(200, 216))
    try:
        step(scheduler)
    except AssertionError as error:
        print("schedule() fails at:", traceback.extract_tb(error.__traceback__)[-1].line)


if __name__ == "__main__":
    ModelRegistry.register_model("Stub", StubForCausalLM)
    init_none_hash(sha256)
    preempted_chunk_stays_cached()
    cached_prompt_starves()
    padded_prompt_is_cut_short()
