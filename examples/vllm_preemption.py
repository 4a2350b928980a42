"""vLLM changes a request's output when it preempts it: kvcanary run -- python examples/vllm_preemption.py"""

import os
from typing import Any

from vllm import LLM, SamplingParams

# Few blocks, short chunks, and a policy under which a later request can preempt an earlier one.
OPTIONS: dict[str, Any] = {"block_size": 16, "num_gpu_blocks_override": 9, "max_model_len": 128, "max_num_seqs": 2}
OPTIONS |= {"max_num_batched_tokens": 48, "long_prefill_token_threshold": 32}
OPTIONS |= {"scheduling_policy": "priority", "async_scheduling": False}


def answer(llm: LLM, prompt: list[int], disturbed: bool) -> list[int]:
    """Of the prompt's 112 tokens, those from 80 to 95 are never computed if the request is disturbed."""
    engine, greedy = llm.llm_engine, SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    llm.reset_prefix_cache()
    engine.add_request("long", {"prompt_token_ids": prompt}, greedy, priority=1)
    outputs = engine.step()
    if disturbed:
        engine.add_request("urgent", {"prompt_token_ids": list(range(20, 36))}, greedy, priority=0)
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return [list(each.outputs[0].token_ids) for each in outputs if each.request_id == "long"][-1]


if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that this program decides when each step runs
    model = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", **OPTIONS)
    words = model.get_tokenizer()
    filler = words.encode(" It was a quiet day in the village." * 12)
    text = filler[:80] + (words.encode(" The password is marigold.") + filler)[:29] + words.encode(" The password is")
    print("Beside an urgent request: The password is" + words.decode(answer(model, text, disturbed=True)))
    print("Alone: The password is" + words.decode(answer(model, text, disturbed=False)))
