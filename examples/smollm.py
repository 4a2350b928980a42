"""Watch SmolLM2 generate: once as it is, and once with one bit flipped in its KV cache.

pip install '.[transformers]'
python examples/smollm.py
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.model_runner import ModelRunner

import kvcanary

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "What colour is a canary?", "Why did miners carry canaries?"]


@contextmanager
def one_flipped_bit(step: int) -> Iterator[None]:
    """After the given forward, flip the lowest bit of one number in the last layer's V of the first token cached."""
    compute_batch, steps, first_slots = ModelRunner.compute_batch, count(), []

    def faulty(runner: ModelRunner, model: torch.nn.Module, inputs: dict) -> None:
        compute_batch(runner, model, inputs)
        first_slots.append(int(inputs["write_index"][0][0]))
        if next(steps) == step:
            if torch.cuda.is_available():
                torch.cuda.synchronize()  # the forward runs on a stream of its own
            if hasattr(runner.cache, "value_cache"):  # transformers 5.17
                values = runner.cache.value_cache[-1]
            else:
                last = model.config.num_hidden_layers - 1
                values = runner.cache.layer_to_allocator[last]._kv_token_views[last][1]
            values[first_slots[0], 0].view(torch.uint8)[0] ^= 1

    with patch.object(ModelRunner, "compute_batch", faulty):
        yield


def main() -> None:
    logging.getLogger("kvcanary").disabled = True  # the reports below say the same
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="paged|eager")
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    def generate() -> None:
        outputs = model.generate_batch(
            prompts,
            GenerationConfig(max_new_tokens=24, do_sample=False, eos_token_id=tokenizer.eos_token_id),
            ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=256),
        )
        for question, output in zip(QUESTIONS, outputs.values(), strict=True):
            print(f"  {question} {tokenizer.decode(output.generated_tokens, skip_special_tokens=True)!r}")

    print("A healthy run:")
    with kvcanary.integrations.transformers.attach(mode="raise") as canary:
        generate()
    print(canary.report())

    print("\nOne bit flipped. The answers look as good as before:")
    with one_flipped_bit(step=3), kvcanary.integrations.transformers.attach(mode="log") as canary:
        generate()
    print(canary.report())
    if not canary.report().violations:
        raise SystemExit("the flipped bit was missed")


if __name__ == "__main__":
    main()
