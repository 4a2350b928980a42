"""What `attach` costs transformers' continuous batching: python benchmarks/live_transformers.py. It needs a GPU.

A Llama of 1B's shape, with random weights, is started with the checks and without, in turns. Each start-up serves one
batch to capture its graphs, and is then timed on others. Recomputation's opening allowance is left out.
"""

import argparse
import itertools
import random
import time
from typing import Any
from unittest.mock import patch

import torch
import transformers as hf
from intervals import loss_in_pairs
from live_vllm import MODELS

from kvcanary.integrations.transformers import attach

REQUESTS, PROMPT_TOKENS, NEW_TOKENS, BATCHES = 32, 256, 64, 2
_TINY = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 256, "vocab_size": 1000}
_names = itertools.count()


def serve(manager: Any, prompts: list[list[int]]) -> None:
    for prompt in prompts:
        manager.add_request(prompt, request_id=str(next(_names)))
    for _ in prompts:
        result = manager.get_result(timeout=600)
        assert result.error is None, result.error


def tokens_a_second(model: Any, is_async: bool, is_guarded: bool, requests: int, new_tokens: int) -> float:
    rng = random.Random(0)
    first, *timed = [[rng.choices(range(1000), k=PROMPT_TOKENS) for _ in range(requests)] for _ in range(1 + BATCHES)]
    generation = hf.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
    batching = hf.ContinuousBatchingConfig(
        num_blocks=8 * requests,
        max_batch_tokens=2048,
        use_async_batching=is_async,
        use_cuda_graph=model.device.type == "cuda",
    )
    with (
        patch("kvcanary.serving.recompute.planner.OPENING_TOKENS", 0),
        attach(mode="raise" if is_guarded else "none") as canary,
        model.continuous_batching_context_manager(generation, continuous_batching_config=batching) as manager,
    ):
        serve(manager, first)
        began = time.perf_counter()
        for prompts in timed:
            serve(manager, prompts)
        seconds = time.perf_counter() - began
    if is_guarded:
        canary.assert_clean()
    return BATCHES * requests * new_tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--tiny", action="store_true", help="one small layer on a CPU, to try the script out")
    arguments = parser.parse_args()
    sizes = (2, 4) if arguments.tiny else (REQUESTS, NEW_TOKENS)
    with torch.device("cpu" if arguments.tiny else "cuda"):
        config = hf.LlamaConfig(**MODELS["1b"] | (_TINY if arguments.tiny else {}))
        model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    for is_async in [False] if arguments.tiny else [True, False]:
        rates = {True: list[float](), False: list[float]()}
        for turn in range(arguments.rounds):
            for is_guarded in (turn % 2 == 0, turn % 2 == 1):
                rates[is_guarded].append(tokens_a_second(model, is_async, is_guarded, *sizes))
        plain, loss = sum(rates[False]) / arguments.rounds, loss_in_pairs(rates[True], rates[False])
        print(f"{'async' if is_async else 'sync'}: {plain:,.0f} tokens a second unguarded, {loss} lost", flush=True)


if __name__ == "__main__":
    main()
